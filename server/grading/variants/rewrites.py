"""Other queries that a careful person could write for the same question.

A variant is used only if they all agree with the gold on it, so none of them is marked wrong.
"""

from collections.abc import Iterator
from contextlib import suppress

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Database
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.gold import Gold
from sql_env.server.grading.variants.names import Names
from sql_env.server.grading.variants.wording import Wording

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
