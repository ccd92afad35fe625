"""Load drafts into an empty copy of the database, and run the gold and its mutants on them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

from sqlglot import exp

from sql_env.server.engines.contract import ScratchDatabase
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.grading.compare.expected import Expected, is_blank
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.ambiguity import Standard, definite_result
from sql_env.server.grading.hidden.draft import Draft
from sql_env.server.grading.hidden.enforcer import Enforcer
from sql_env.server.grading.hidden.goals import Mutant

_YES_OR_NO = (exp.Predicate, exp.Connector, exp.Not, exp.Case, exp.If)


@dataclass(frozen=True, slots=True, eq=False)
class FairDraft:
    """A draft on which the gold's result is definite, and the mutants that it exposes."""

    draft: Draft
    expected: Expected
    exposed: frozenset[Mutant]
    is_blank: bool


class Bench:
    """Runs the gold and its mutants on drafts. It counts the drafts loaded, which is the budget."""

    def __init__(self, scratch: ScratchDatabase, gold: Gold, mutants: Sequence[Mutant]) -> None:
        self.scratch = scratch
        self.gold = gold
        self.mutants = mutants
        self.loads = 0
        outputs = [output.unalias().unnest() for output in gold.tree.selects] if gold.tree else []
        self._is_yes_or_no = len(outputs) == 1 and isinstance(outputs[0], _YES_OR_NO)
        self._enforcer = Enforcer(scratch)
        self._broken: set[Mutant] = set()
        """Mutants that are not valid SQL, or that run away."""

    def survivors(self, drafts: Iterable[FairDraft]) -> list[Mutant]:
        """List the mutants that run, and that none of these drafts exposes."""
        exposed = self._broken.union(*(draft.exposed for draft in drafts))
        return [mutant for mutant in self.mutants if mutant not in exposed]

    @contextmanager
    def holding(self, draft: Draft) -> Iterator[None]:
        """Load a draft. It loses the rows that the engine rejects, and their children.

        It is changed until it obeys the declared rules.
        """
        self.loads += 1
        for round_ in count():
            with self.scratch.holding(draft.rows()) as has_all:
                if has_all and self._enforcer.amend(draft, round_):
                    continue
                if has_all:
                    yield
                    return
                tables = draft.plan.facts.tables
                held = {
                    name: self.scratch.run(tables[name].all_rows_sql)
                    for name, rows in draft.tables.items()
                    if rows
                }
            fewer = [name for name in held if len(held[name].rows) < len(draft.tables[name])]
            if not fewer:
                raise QueryError("sql", "The rows cannot be held.")
            for name in fewer:
                draft.tables[name] = tables[name].records(held[name].rows)
            draft.drop_orphans(fewer)

    def finds_nothing(self, expected: Expected) -> bool:
        """Whether the result is blank. To a yes/no question, 0 is an answer like any other."""
        return is_blank(expected.gold) and not (self._is_yes_or_no and expected.gold.rows == [(0,)])

    def judged(
        self, draft: Draft, standard: Standard, *, even_blank: bool = False
    ) -> FairDraft | None:
        """None if the draft is unfair. Mutants are not usually run where the gold finds nothing."""
        with suppress(QueryError), self.holding(draft):
            if (expected := definite_result(self.gold, self.scratch, standard)) is not None:
                blank = self.finds_nothing(expected)
                mutants = self.mutants if even_blank or not blank else ()
                exposed = frozenset(each for each in mutants if self.exposes(expected, each))
                return FairDraft(draft, expected, exposed, blank)
        return None

    def exposes_any(self, draft: Draft, mutants: Iterable[Mutant]) -> bool:
        """Whether a draft exposes a mutant, which is quicker to ask than whether it is fair."""
        with suppress(QueryError), self.holding(draft):
            expected = self.result()
            return any(self.exposes(expected, mutant) for mutant in mutants)
        return False

    def rows(self, draft: Draft, sql: str) -> list[Row]:
        """Give a query's rows on a draft, or none if it fails."""
        try:
            with self.holding(draft):
                return self.scratch.run(sql).rows
        except QueryError:
            return []

    def result(self) -> Expected:
        """Run the gold on the rows held, ignoring ties."""
        return Expected(self.scratch.run(self.gold.sql), self.gold.ordered, any_blank=True)

    def exposes(self, expected: Expected, mutant: Mutant) -> bool:
        """Whether a mutant gives another result than the gold on the rows held."""
        try:
            return mutant not in self._broken and _differs(expected, self.scratch.run(mutant.sql))
        except QueryError:
            self._broken.add(mutant)
            return False


def _differs(expected: Expected, result: Result) -> bool:
    """Compare more quickly than `accepts`, since a mutant keeps the order of the gold's columns."""
    gold = expected.gold
    if result.rows == gold.rows or (is_blank(gold) and is_blank(result)):
        return False
    is_open = expected.cuts_tie or expected.lists or expected.readings
    is_as_long = len(result.rows) == len(gold.rows)
    if is_open or (is_as_long and Counter(result.rows) == Counter(gold.rows)):
        return not expected.accepts(result)
    return True
