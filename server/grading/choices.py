"""Choices that a gold leaves to the engine. An answer may make them in any way."""

from collections.abc import Sequence

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Engine
from sql_env.server.grading.values import ARRAY, Lists

_SEPARATORS: dict[type[exp.Expr], str] = {exp.ArrayAgg: ARRAY, exp.GroupConcat: ","}
_BY_POSITION = (exp.RowNumber, exp.Ntile, exp.Lag, exp.Lead)
_BY_POSITION_IN_FRAME = (exp.FirstValue, exp.LastValue, exp.NthValue)


def readings(tree: exp.Query, engine: Engine) -> tuple[str, ...]:
    """The query with its choices made one way, then the other; none if it has none."""
    low = tree.copy()
    if not _settle(low, engine, highest=False):
        return ()
    high = tree.copy()
    _settle(high, engine, highest=True)
    return syntax.text(low, engine), syntax.text(high, engine)


def ordered_windows(tree: exp.Query) -> list[exp.Window]:
    """Windows whose values depend on the order of rows that tie under their ORDER BY."""

    def counts_rows(window: exp.Window) -> bool:
        frame = window.args.get("spec")
        is_positional = isinstance(window.this, (*_BY_POSITION, *_BY_POSITION_IN_FRAME))
        return is_positional or (frame is not None and frame.text("kind").upper() == "ROWS")

    return [w for w in tree.find_all(exp.Window) if w.args.get("order") and counts_rows(w)]


def outputs_by_name(tree: exp.Query, names: Sequence[str]) -> list[exp.Expr]:
    """What each column of a query's result is, as far as its aliases tell."""
    named = {alias.alias.lower(): alias.this for alias in tree.find_all(exp.Alias)}
    own = [output.unalias() for output in tree.selects]
    if len(own) != len(names) or any(output.is_star for output in own):
        own = [exp.column(name) for name in names]
    return [named.get(o.name.lower(), o) if isinstance(o, exp.Column) else o for o in own]


def unordered_lists(outputs: Sequence[exp.Expr], engine: Engine) -> Lists:
    """The outputs that join a group's values into one text, in no order that the query sets."""
    found = []
    for position, output in enumerate(outputs):
        call = next(filter(_makes_list, output.walk()), None)
        if call and not _sets_order(call):
            separator = call.args.get("separator")
            usual = _SEPARATORS.get(type(call), engine.json_separator)
            found.append((position, separator.name if separator else usual))
    return tuple(found)


def _makes_list(node: exp.Expr) -> bool:
    is_jsonb = isinstance(node, exp.Anonymous) and node.name.lower() == "jsonb_agg"
    return is_jsonb or isinstance(node, (exp.GroupConcat, exp.JSONArrayAgg, exp.ArrayAgg))


def row_numbers(outputs: Sequence[exp.Expr]) -> tuple[int, ...]:
    windows = ((at, output) for at, output in enumerate(outputs) if isinstance(output, exp.Window))
    return tuple(at for at, window in windows if isinstance(window.this, exp.RowNumber))


def _sets_order(call: exp.Expr) -> bool:
    """By an ORDER BY of its own, or in the older way, by reading from a sorted subquery."""
    select = call.parent_select
    sorted_queries = {
        cte.alias.lower() for cte in call.root().find_all(exp.CTE) if cte.this.args.get("order")
    }
    return bool(call.find(exp.Order) or call.find_ancestor(exp.Window)) or any(
        source.unnest().args.get("order") or source.name.lower() in sorted_queries
        for source in (syntax.sources(select) if select else ())
    )


def _settle(tree: exp.Query, engine: Engine, *, highest: bool) -> bool:
    windows = ordered_windows(tree)
    changed = bool(windows)
    for window in windows:
        _settle_window(window, engine, highest=highest)
    for call in list(tree.find_all(exp.AnyValue)):
        call.replace((exp.Max if highest else exp.Min)(this=call.this))
        changed = True
    for order in (call.this for call in tree.find_all(exp.ArrayAgg)):
        if isinstance(order, exp.Order) and not isinstance(order.this, exp.Distinct):
            order.append("expressions", _sort_term(order.this.copy(), engine, highest))
            changed = True
    for query in list(tree.find_all(exp.Select, exp.SetOperation)):
        # Beside a lone min() or max(), SQLite defines a bare column as that row's.
        if (
            engine.has_bare_columns
            and isinstance(query, exp.Select)
            and not syntax.picks_extreme_row(query)
        ):
            for column in syntax.bare_columns(query):
                pick: exp.Expr = (exp.Max if highest else exp.Min)(this=column.copy())
                keeps_name = column.parent is query and query is not tree
                column.replace(exp.alias_(pick, column.this) if keeps_name else pick)
                changed = True
        distinct = query.args.get("distinct")
        picks_rows = isinstance(distinct, exp.Distinct) and distinct.args.get("on")  # DISTINCT ON
        if picks_rows and not query.args.get("order"):
            query.order_by(*(key.copy() for key in picks_rows.expressions), copy=False)
        if picks_rows or (query is not tree and query.args.get("limit")):
            for position in range(1, len(query.selects) + 1):
                query.order_by(
                    _sort_term(exp.Literal.number(position), engine, highest), copy=False
                )
            changed = True
    return changed


def _settle_window(window: exp.Window, engine: Engine, *, highest: bool) -> None:
    if isinstance(window.this, exp.RowNumber):
        # Tied rows all get the first of their numbers, or all the last.
        window.set("this", exp.Count(this=exp.Star()) if highest else exp.Rank())
        window.set("spec", None)
        return
    select = window.parent_select
    outputs = [output.unalias() for output in select.expressions] if select else []
    for key in (window.this.this, *outputs):
        is_usable = isinstance(key, exp.Expr) and key.find(exp.Column) and not key.is_star
        if is_usable and not key.find(exp.Window):
            window.args["order"].append("expressions", _sort_term(key.copy(), engine, highest))


def _sort_term(key: exp.Expr, engine: Engine, descending: bool) -> exp.Ordered:
    return exp.Ordered(this=key, desc=descending, nulls_first=engine.nulls_sort_first != descending)
