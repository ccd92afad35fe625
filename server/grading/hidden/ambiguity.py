"""Whether the gold's result on some rows is definite, or another right query could differ.

A draft is fair if the result is definite. Only fair drafts become variants.

It must not hang on a tie, a bare column, a NULL sort key, the order of a scan or the rounding of an
exact half. A gold that is ambiguous on every draft keeps some, on which only the row count and the
columns that never depend on the choice are checked.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Database, ScratchDatabase
from sql_env.server.engines.result import Changes, QueryError, Result
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.names import Names, Wording

_SHORT_LIST = 10


@dataclass(frozen=True, slots=True)
class Standard:
    """What a task's variants must meet, beyond what makes any result definite."""

    rewrites: Sequence[str] = ()
    """Other right queries, which must agree with the gold."""
    fewest_rows: int = 0
    must_run: str | None = None
    """A right query that must not fail."""
    limited: Sequence[Gold] = ()
    """Subqueries with a LIMIT. Where one cuts a tie, a right answer may keep all that tie."""
    admits: Callable[[ScratchDatabase], bool] | None = None
    """A further check of the rows, where the gold only stands for a write."""
    allows_choices: bool = False
    """For a gold that is never definite: accept the rows, and check what its readings share."""


def definite_result(
    gold: Gold, scratch: ScratchDatabase, standard: Standard | None = None
) -> Expected | None:
    """Run the gold on the rows that are held. None if another right query could fairly differ.

    With a `standard`, the result is for grading: any blank result matches a blank one, and a LIMIT
    with no ORDER BY may cut the rows. Without one, it is to be shown, and no cut is allowed.
    Raises QueryError.
    """
    is_for_grading, standard = standard is not None, standard or Standard()
    expected = replace(gold.expect(scratch.run), any_blank=is_for_grading)
    ties, count = expected.ties, len(expected.gold.rows)
    if count < standard.fewest_rows or (standard.admits and not standard.admits(scratch)):
        return None
    if ties is None:
        if is_for_grading and gold.has_probe and count > 1:
            return None
    elif ties.picks_null or (expected.cuts_tie and (ties.all_allowed or not is_for_grading)):
        return None
    if not standard.allows_choices and any(_cuts_tie(each, scratch) for each in standard.limited):
        return None
    results = [scratch.run_reversed(gold.sql)]
    results += [scratch.run(standard.must_run)] if standard.must_run else []
    others = [result for result in results if not expected.accepts(result)]
    others += _other_results(expected, scratch, [*gold.readings, *standard.rewrites])
    if others and standard.allows_choices:
        return replace(expected, readings=tuple(others), any_choice=True)
    return None if others else expected


def _cuts_tie(subquery: Gold, scratch: ScratchDatabase) -> bool:
    with suppress(QueryError):  # It may not run alone.
        return subquery.expect(scratch.run).cuts_tie
    return False


def _other_results(
    expected: Expected, scratch: ScratchDatabase, queries: Iterable[str]
) -> list[Result]:
    """Run right queries, and list the results that are not the gold's."""
    results = []
    for sql in queries:
        with suppress(QueryError):  # A rewrite that does not run shows nothing.
            results.append(scratch.run(sql))
    return [result for result in results if not expected.accepts(result)]


class Fairness:
    """Checks that every right answer would change a draft's rows as a gold write does."""

    def __init__(self, sql: str, real: ExpectedChanges, probes: list[Gold]) -> None:
        self._sql, self._real = sql, real
        self._nulls = _new_nulls(real.gold)
        self._open = [probe for probe in probes if probe.readings]

    def admits(self, scratch: ScratchDatabase) -> bool:
        try:
            changes = scratch.write(self._sql)
            # Where a lookup finds nothing, one right answer writes NULL and another no row.
            if self._real.gold.tables and not (
                changes.tables and _new_nulls(changes) <= self._nulls
            ):
                return False
            expected = ExpectedChanges(changes, self._real.numbered)
            return expected.accepts(scratch.write(self._sql, reverse=True)) and not any(
                _other_results(probe.expect(scratch.run), scratch, probe.readings)
                for probe in self._open
            )
        except QueryError:
            return False


def _new_nulls(changes: Changes) -> set[tuple[str, int]]:
    return {
        (table, position)
        for table, own in changes.tables.items()
        for before, after in own
        for position, value in enumerate(after or ())
        if value is None and (before is None or before[position] is not None)
    }


def standard_for(
    gold: Gold, names: Names, wording: Wording, database: Database, real: Result
) -> Standard:
    """Work out what a right answer may assume, given the gold's result on the real database."""
    if gold.tree is None:
        return Standard()
    return Standard(
        [
            syntax.text(tree, gold.engine)
            for tree in _fair_rewrites(gold.tree, names, wording, real)
        ],
        _rows_taken_for_granted(gold.tree, real),
        _without_needless_guards(gold.tree, database),
        [
            Gold(syntax.text(query.copy(), gold.engine), gold.engine)
            for query in syntax.limited_queries(gold.tree)
            if query is not gold.tree and query.args.get("order")
        ],
    )


def _fair_rewrites(
    gold: exp.Query, names: Names, wording: Wording, real: Result
) -> list[exp.Query]:
    trees = [*_rounded_either_way(gold), *_without_zero_defaults(gold)]
    count = wording.row_count
    if not wording.asks_for_ties:
        trees += _one_of_each_tie(gold)
        count = 1 if _picks_best_group(gold, names) else count
    # "The best" with one best in the data, or "list five" with no more, may be given a LIMIT.
    if count and len(real.rows) <= count and not gold.args.get("limit"):
        trees.append(gold.limit(count))
    return trees


def _without_needless_guards(gold: exp.Query, real: Database) -> str | None:
    """Remove the gold's `/ NULLIF(x, 0)`, if the real rows let an answer leave that out.

    Where dividing by zero is an error, such an answer must not meet a zero in a variant.
    """
    if not real.engine.dividing_by_zero_fails:
        return None
    tree = gold.copy()
    guards = [each for each in tree.find_all(exp.Nullif) if each.find_ancestor(exp.Div, exp.Mod)]
    for guard in guards:
        if syntax.integer(guard.expression) == 0:
            guard.replace(exp.paren(guard.this, copy=False))
    with suppress(QueryError):
        if guards and real.run(sql := syntax.text(tree, real.engine)):
            return sql
    return None


def _rows_taken_for_granted(gold: exp.Query, real: Result) -> int:
    """A top three assumes that there are three. Where there are not, right answers differ."""
    if not gold.find(exp.Limit, exp.Min, exp.Max, exp.Window):
        return 0
    limit = gold.args.get("limit")
    count = syntax.integer(limit.expression) if limit else None
    return count if count and count == len(real.rows) <= _SHORT_LIST else min(len(real.rows), 1)


def _rounded_either_way(gold: exp.Query) -> Iterator[exp.Query]:
    """A number that is exactly a half may round up or down, as the order of its arithmetic goes."""
    for factor in ("1.0000000001", "0.9999999999") if gold.find(exp.Round) else ():
        tree = gold.copy()
        for call in list(tree.find_all(exp.Round)):
            number = exp.paren(call.this, copy=False)
            call.set("this", exp.Mul(this=number, expression=exp.Literal.number(factor)))
        yield tree


def _without_zero_defaults(gold: exp.Query) -> Iterator[exp.Query]:
    """`sum(iif(id = 7, price, 0))` takes for granted that row 7 is there, and so may an answer."""
    if not gold.find(exp.If):
        return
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
    if not gold.find(exp.Rank, exp.DenseRank):
        return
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
    """Whether the gold keeps the groups whose total or count equals a subquery's value."""
    return any(
        isinstance(other, exp.Subquery)
        and (meant := names.meaning(side))
        and syntax.is_aggregate(meant)
        for equality in gold.find_all(exp.EQ)
        for side, other in permutations((equality.this, equality.expression))
    )
