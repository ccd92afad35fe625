"""Where a draft is loaded, and the gold and its mutants are run on it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from sqlglot import exp

from sql_env.server.engines.contract import ScratchDatabase
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.grading.expected import Expected, is_blank
from sql_env.server.grading.gold import Gold
from sql_env.server.grading.variants.draft import Draft
from sql_env.server.grading.variants.mending import drop_orphans
from sql_env.server.grading.variants.mutants import Mutant

_YES_OR_NO = (exp.Predicate, exp.Connector, exp.Not, exp.Case, exp.If)


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A draft on which the gold's result is firm, and the mutants that give another."""

    draft: Draft
    expected: Expected
    exposed: frozenset[Mutant]
    is_blank: bool


class Bench:
    """It counts the drafts that it loads, which is how a search is kept within a budget."""

    def __init__(
        self,
        scratch: ScratchDatabase,
        gold: Gold,
        rewrites: Sequence[str],
        mutants: Sequence[Mutant],
    ) -> None:
        """`rewrites` are other right queries. A draft is unfair if one differs from the gold."""
        self.scratch = scratch
        self.mutants = mutants
        self.fewest_rows = 0
        """A draft is unfair, too, if the gold gives fewer rows than this."""
        self.allows_choices = False
        """For a gold that is never firm: keep the draft, and check only what its readings share."""
        self.admits: Callable[[ScratchDatabase], bool] | None = None
        """A draft is unfair, too, if this says so of the rows that are held."""
        self.must_run: str | None = None
        """A draft is unfair, too, if this query fails on it."""
        self.loads = 0
        self.broken: set[Mutant] = set()
        """Mutants that are not valid SQL, or that run away."""
        self._gold = gold
        self._rewrites = (*gold.readings, *rewrites)

    @contextmanager
    def holding(self, draft: Draft) -> Iterator[None]:
        """Hold its rows. Those that break a constraint, or then refer to nothing, leave it."""
        self.loads += 1
        while True:
            with self.scratch.holding(draft.rows()) as has_all:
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
                columns = tables[name].columns
                draft.tables[name] = [
                    dict(zip(columns, row, strict=True)) for row in held[name].rows
                ]
            drop_orphans(draft, fewer)

    def finds_nothing(self, expected: Expected) -> bool:
        """To a yes/no question, 0 is an answer like any other."""
        tree, result = self._gold.tree, expected.gold
        outputs = [output.unalias().unnest() for output in tree.selects] if tree else []
        is_yes_or_no = len(outputs) == 1 and isinstance(outputs[0], _YES_OR_NO)
        return is_blank(result) and not (is_yes_or_no and result.rows == [(0,)])

    def judged(self, draft: Draft, *, even_blank: bool = False) -> Candidate | None:
        """None if the draft is unfair. Mutants are not usually run where the gold finds nothing."""
        with suppress(QueryError), self.holding(draft):
            if (expected := self.firm_result()) is not None:
                blank = self.finds_nothing(expected)
                exposed = self.exposed(expected, self.mutants if even_blank or not blank else ())
                return Candidate(draft, expected, frozenset(exposed), blank)
        return None

    def exposes_any(self, draft: Draft, mutants: Iterable[Mutant]) -> bool:
        """A quick look, before the dearer question of whether the draft is fair."""
        with suppress(QueryError), self.holding(draft):
            return any(self.exposed(self.result(), mutants))
        return False

    def rows(self, draft: Draft, sql: str) -> list[Row]:
        """A query's rows on a draft, or none if it fails."""
        try:
            with self.holding(draft):
                return self.scratch.run(sql).rows
        except QueryError:
            return []

    def result(self) -> Expected:
        """The gold's result on the rows held, without a thought for ties."""
        return Expected(self.scratch.run(self._gold.sql), self._gold.ordered, any_blank=True)

    def firm_result(self) -> Expected | None:
        """The gold's result, unless another right query could fairly give a different one."""
        gold, scratch = self._gold, self.scratch
        expected = replace(gold.expect(scratch.run), any_blank=True)
        ties = expected.ties
        if len(expected.gold.rows) < self.fewest_rows:
            return None
        if self.admits and not self.admits(scratch):
            return None
        if ties is None:
            if gold.has_probe and len(expected.gold.rows) > 1:
                return None
        elif (expected.cuts_tie and ties.all_allowed) or ties.picks_null:
            return None
        others = [scratch.run_reversed(gold.sql)]
        others += [scratch.run(self.must_run)] if self.must_run else []
        for sql in self._rewrites:
            with suppress(QueryError):  # A rewrite that does not run shows nothing.
                others.append(scratch.run(sql))
        readings = tuple(other for other in others if not expected.accepts(other))
        if readings and self.allows_choices:
            return replace(expected, readings=readings, any_choice=True)
        return None if readings else expected

    def exposed(self, expected: Expected, mutants: Iterable[Mutant]) -> Iterator[Mutant]:
        """Those that give another result than the gold on the rows held."""
        for mutant in mutants:
            if mutant not in self.broken:
                try:
                    if _differs(expected, self.scratch.run(mutant.sql)):
                        yield mutant
                except QueryError:
                    self.broken.add(mutant)


def _differs(expected: Expected, result: Result) -> bool:
    """As `not accepts`, but quicker, since a mutant keeps the order of the gold's columns."""
    gold = expected.gold
    if result.rows == gold.rows or (is_blank(gold) and is_blank(result)):
        return False
    is_open = expected.cuts_tie or expected.lists or expected.readings
    if is_open or Counter(result.rows) == Counter(gold.rows):
        return not expected.accepts(result)
    return True
