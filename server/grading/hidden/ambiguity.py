"""Running the gold, its mutants and other right queries on a draft, to see if the draft is fair.

A variant is used only if they all agree with the gold on it, so none of them is marked wrong.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Database, ScratchDatabase
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.grading.compare.expected import Expected, is_blank
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.draft import Draft, drop_orphans
from sql_env.server.grading.hidden.goals import Mutant
from sql_env.server.grading.hidden.names import Names, Wording

_YES_OR_NO = (exp.Predicate, exp.Connector, exp.Not, exp.Case, exp.If)


@dataclass(frozen=True, slots=True, eq=False)
class FairDraft:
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

    def judged(self, draft: Draft, *, even_blank: bool = False) -> FairDraft | None:
        """None if the draft is unfair. Mutants are not usually run where the gold finds nothing."""
        with suppress(QueryError), self.holding(draft):
            if (expected := self.firm_result()) is not None:
                blank = self.finds_nothing(expected)
                exposed = self.exposed(expected, self.mutants if even_blank or not blank else ())
                return FairDraft(draft, expected, frozenset(exposed), blank)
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


_SHORT_LIST = 10


def fair_rewrites(gold: Gold, names: Names, wording: Wording, real: Result) -> list[str]:
    if gold.tree is None:
        return []
    trees = [*_rounded_either_way(gold.tree), *_without_zero_defaults(gold.tree)]
    count = wording.row_count
    if not wording.asks_for_ties:
        trees += _one_of_each_tie(gold.tree)
        count = 1 if _picks_best_group(gold.tree, names) else count
    # "The best" with one best in the data, or "list five" with no more, may be given a LIMIT.
    if count and len(real.rows) <= count and not gold.tree.args.get("limit"):
        trees.append(gold.tree.limit(count))
    return [syntax.text(tree, gold.engine) for tree in trees]


def without_needless_guards(gold: Gold, real: Database) -> str | None:
    """The gold without its `/ NULLIF(x, 0)`, if the real rows let an answer leave that out.

    Where dividing by zero is an error, such an answer must not meet a zero in a variant.
    """
    if gold.tree is None or not gold.engine.dividing_by_zero_fails:
        return None
    tree = gold.tree.copy()
    guards = [each for each in tree.find_all(exp.Nullif) if each.find_ancestor(exp.Div, exp.Mod)]
    for guard in guards:
        if syntax.integer(guard.expression) == 0:
            guard.replace(exp.paren(guard.this, copy=False))
    with suppress(QueryError):
        if guards and real.run(sql := syntax.text(tree, gold.engine)):
            return sql
    return None


def rows_taken_for_granted(gold: Gold, real: Result) -> int:
    """A top three assumes that there are three. Where there are not, right answers differ."""
    if gold.tree is None or not gold.tree.find(exp.Limit, exp.Min, exp.Max, exp.Window):
        return 0
    limit = gold.tree.args.get("limit")
    count = syntax.integer(limit.expression) if limit else None
    return count if count and count == len(real.rows) <= _SHORT_LIST else min(len(real.rows), 1)


def _rounded_either_way(gold: exp.Query) -> Iterator[exp.Query]:
    """A number that is exactly a half may round up or down, as the order of its arithmetic goes."""
    for factor in ("1.0000000001", "0.9999999999") if gold.find(exp.Round) else ():
        tree = gold.copy()
        for call in list(tree.find_all(exp.Round)):
            call.set(
                "this",
                exp.Mul(
                    this=exp.paren(call.this, copy=False), expression=exp.Literal.number(factor)
                ),
            )
        yield tree


def _without_zero_defaults(gold: exp.Query) -> Iterator[exp.Query]:
    """`sum(iif(id = 7, price, 0))` takes for granted that row 7 is there, and so may an answer."""
    tree, is_changed = gold.copy(), False
    for total in tree.find_all(exp.Sum):
        case, select = total.this, total.parent_select
        branch, default = (
            (case, "false") if isinstance(case, exp.If) else (case.find(exp.If), "default")
        )
        picks_rows = (
            branch and isinstance(branch.this, exp.EQ) and branch.args["true"].find(exp.Column)
        )
        is_zero = syntax.integer(case.args.get(default)) == 0
        if picks_rows and is_zero and select and not select.args.get("group"):
            case.set(default, exp.null())
            is_changed = True
    if is_changed:
        yield tree


def _one_of_each_tie(gold: exp.Query) -> Iterator[exp.Query]:
    """A rank that only picks the top rows, and is not shown, may as well be a row number."""
    tree = gold.copy()
    shown = {name.lower() for name in tree.named_selects}
    ranks = [
        rank
        for rank in tree.find_all(exp.Rank, exp.DenseRank)
        if (alias := rank.find_ancestor(exp.Alias)) and shown.isdisjoint([alias.alias.lower(), "*"])
    ]
    for rank in ranks:
        rank.replace(exp.RowNumber())
    if ranks:
        yield tree


def _picks_best_group(gold: exp.Query, names: Names) -> bool:
    """Whether it keeps the groups whose total or count equals a subquery's value."""
    return any(
        isinstance(other, exp.Subquery)
        and (meant := names.meaning(side))
        and syntax.is_aggregate(meant)
        for equality in gold.find_all(exp.EQ)
        for side, other in (
            (equality.this, equality.expression),
            (equality.expression, equality.this),
        )
    )
