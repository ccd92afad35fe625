"""What a gold query leaves open: the order of tied rows, and choices that the engine makes.

Under a window, any order of tied rows is right. So on the real database only the row count, row
numbers and what no order changes are checked, and hidden databases have no such ties.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.result import QueryError, Result, Row, Value
from sql_env.server.grading.compare.expected import Expected, Ties
from sql_env.server.grading.compare.values import ARRAY, Lists, close

_SEPARATORS: dict[type[exp.Expr], str] = {exp.ArrayAgg: ARRAY, exp.GroupConcat: ","}
_BY_POSITION = (exp.RowNumber, exp.Ntile, exp.Lag, exp.Lead)
_BY_POSITION_IN_FRAME = (exp.FirstValue, exp.LastValue, exp.NthValue)


RunQuery = Callable[[str], Result]

_MAX_TIED_ROWS = 10_000


@dataclass(frozen=True, slots=True)
class _Probe:
    """The gold without its LIMIT, and with its sort keys as columns."""

    sql: str
    keys: tuple[tuple[int, bool], ...]
    """Each key's column, from the end if negative, and whether it ignores case."""
    offset: int
    limit: int | None


class Gold:
    """A gold query, parsed, which can say what it leaves open."""

    def __init__(self, sql: str, engine: Engine, ordered: bool | None = None) -> None:
        self.sql = sql
        self.engine = engine
        self.tree = syntax.parse(sql, engine)
        asked = syntax.asks_for_order(sql, engine)
        self.ordered = asked if ordered is None else ordered
        self._probe = _probe(self.tree, engine, self.ordered) if self.tree else None
        self._open_columns: dict[tuple[str, ...], tuple[Lists, tuple[int, ...]]] = {}

    def expect(self, run: RunQuery) -> Expected:
        """Run the gold on one database, and find its ties."""
        result = run(self.sql)
        if result.columns not in self._open_columns:
            outputs = _outputs_by_name(self.tree, result.columns) if self.tree else []
            lists = _unordered_lists(outputs, self.engine)
            self._open_columns[result.columns] = lists, _row_numbers(outputs)
        lists, numbered = self._open_columns[result.columns]
        dates = self.engine.has_date_types
        found = Expected(result, self.ordered, lists=lists, numbered=numbered, has_dates=dates)
        if self._probe is not None and result.rows:
            try:
                ties = _find_ties(self._probe, run, result)
            except QueryError:
                ties = None
            # The probe is our rewrite, so it is believed only if it accounts for the gold's rows.
            if ties and _accounts_for(ties, result, lists):
                return replace(found, ties=ties)
        return found

    @property
    def has_probe(self) -> bool:
        return self._probe is not None

    @property
    def is_random(self) -> bool:
        return self.tree is not None and any(map(syntax.is_random, self.tree.walk()))

    @cached_property
    def readings(self) -> tuple[str, ...]:
        """The gold with its open choices made one way, then the other; none if it has none.

        The choices are which row a bare column or any_value() comes from, which tied rows an inner
        LIMIT or a DISTINCT ON keeps, and how a window or array_agg() orders tied rows. Where the
        readings agree with the gold, none matters.
        """
        return readings(self.tree, self.engine) if self.tree else ()

    @property
    def has_ordered_window(self) -> bool:
        return self.tree is not None and bool(_ordered_windows(self.tree))


def _probe(gold: exp.Query, engine: Engine, ordered: bool) -> _Probe | None:
    order, limit, offset = (gold.args.get(name) for name in ("order", "limit", "offset"))
    if isinstance(limit, exp.Fetch):  # WITH TIES cuts no tie, so only the order is left open.
        limit = offset = None
    count = syntax.integer(limit.expression) if limit else None
    skipped = syntax.integer(offset.expression) if offset else 0
    if (limit and count is None) or skipped is None:
        return None
    if not (order or limit) or (ordered and not order) or not (ordered or limit):
        return None

    tree = gold.copy()
    if limit or offset:
        tree.set("limit", None)
        tree.set("offset", None)
    keys, added = [], []
    for term in order.expressions if order else []:
        key = term.this
        ignores_case = isinstance(key, exp.Collate) and key.expression.name.lower() == "nocase"
        key = key.this if isinstance(key, exp.Collate) else key
        position = _position(key, gold)
        if position is None:
            if not isinstance(tree, exp.Select):
                return None
            key = syntax.without_aliases(key, gold)
            added.append(_as_collated(key) if engine.has_case_blind_columns else key)
        keys.append((position, len(added), ignores_case))
    for key in added:
        tree.append("expressions", key)
    return _Probe(
        syntax.text(tree, engine),
        tuple((nth - 1 - len(added) if at is None else at, fold) for at, nth, fold in keys),
        skipped,
        count,
    )


def _position(key: exp.Expr, query: exp.Query) -> int | None:
    """Find the output column that a sort key names, if that is certain."""
    if (ordinal := syntax.integer(key)) is not None:
        return ordinal - 1
    if isinstance(query, exp.SetOperation):
        for branch in query.find_all(exp.Select):
            for position, output in enumerate(branch.expressions):
                same_name = isinstance(key, exp.Column) and (
                    key.name.lower() == output.alias_or_name.lower()
                )
                if same_name or key == output.unalias():
                    return position
    return None


def _as_collated(key: exp.Expr) -> exp.Expr:
    """Lower-case a column if it was declared COLLATE NOCASE, which only SQLite can tell."""
    if not isinstance(key.unnest(), exp.Column):
        return key
    ignores_case = exp.and_(
        exp.func("typeof", key).eq("text"),
        key.eq(exp.func("upper", key)),
        key.eq(exp.func("lower", key)),
    )
    return exp.case().when(ignores_case, exp.func("lower", key)).else_(key)


def _find_ties(probe: _Probe, run: RunQuery, gold: Result) -> Ties | None:
    end = probe.offset + len(gold.rows)
    rows = run(f"{probe.sql} LIMIT {end + 1}" if probe.limit else probe.sql).rows
    ranks = _ranks(rows, probe)
    if len(rows) < end or (len(rows) > end and not probe.limit):
        return None
    if len(rows) > end and ranks[end] == ranks[end - 1]:
        rows = run(f"{probe.sql} LIMIT {end + _MAX_TIED_ROWS}").rows
        ranks = _ranks(rows, probe)
    first = ranks.index(ranks[probe.offset])
    last = len(ranks) - ranks[::-1].index(ranks[end - 1])
    return Ties(
        rows=[row[: len(gold.columns)] for row in rows[first:last]],
        ranks=ranks[first:last],
        start=probe.offset - first,
        all_allowed=bool(probe.keys),
        picks_null=bool(probe.limit and probe.keys) and rows[0][probe.keys[0][0]] is None,
    )


def _ranks(rows: list[Row], probe: _Probe) -> list[int]:
    ranks = [0] * len(rows)
    for i in range(1, len(rows)):
        tied = all(_tied(rows[i - 1][at], rows[i][at], fold) for at, fold in probe.keys)
        ranks[i] = ranks[i - 1] + (not tied)
    return ranks


def _tied(a: Value, b: Value, ignores_case: bool) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return close(a, b)
    if ignores_case and isinstance(a, str) and isinstance(b, str):
        return a.lower() == b.lower()
    return a == b


def _accounts_for(ties: Ties, gold: Result, lists: Lists) -> bool:
    probed = Result(gold.columns, ties.rows[ties.start : ties.start + len(gold.rows)])
    return Expected(probed, ordered=True, ties=ties, lists=lists).accepts(gold)


def readings(tree: exp.Query, engine: Engine) -> tuple[str, ...]:
    """Write the query with its open choices made one way, then the other, if it has any."""
    low = tree.copy()
    if not _settle(low, engine, highest=False):
        return ()
    high = tree.copy()
    _settle(high, engine, highest=True)
    return syntax.text(low, engine), syntax.text(high, engine)


def _ordered_windows(tree: exp.Query) -> list[exp.Window]:
    """Find the windows whose values depend on the order of rows that tie under their ORDER BY."""

    def counts_rows(window: exp.Window) -> bool:
        frame = window.args.get("spec")
        is_positional = isinstance(window.this, (*_BY_POSITION, *_BY_POSITION_IN_FRAME))
        return is_positional or (frame is not None and frame.text("kind").upper() == "ROWS")

    return [w for w in tree.find_all(exp.Window) if w.args.get("order") and counts_rows(w)]


def _outputs_by_name(tree: exp.Query, names: Sequence[str]) -> list[exp.Expr]:
    """Find what each column of a query's result is, as far as its aliases tell."""
    named = {alias.alias.lower(): alias.this for alias in tree.find_all(exp.Alias)}
    own = [output.unalias() for output in tree.selects]
    if len(own) != len(names) or any(output.is_star for output in own):
        own = [exp.column(name) for name in names]
    return [named.get(o.name.lower(), o) if isinstance(o, exp.Column) else o for o in own]


def _unordered_lists(outputs: Sequence[exp.Expr], engine: Engine) -> Lists:
    """Find the outputs that join a group's values into one text, in no set order."""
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


def _row_numbers(outputs: Sequence[exp.Expr]) -> tuple[int, ...]:
    windows = ((at, output) for at, output in enumerate(outputs) if isinstance(output, exp.Window))
    return tuple(at for at, window in windows if isinstance(window.this, exp.RowNumber))


def _sets_order(call: exp.Expr) -> bool:
    """Whether a call has an ORDER BY of its own, or reads from a sorted subquery."""
    select = call.parent_select
    sorted_queries = {
        cte.alias.lower() for cte in call.root().find_all(exp.CTE) if cte.this.args.get("order")
    }
    return bool(call.find(exp.Order) or call.find_ancestor(exp.Window)) or any(
        source.unnest().args.get("order") or source.name.lower() in sorted_queries
        for source in (syntax.sources(select) if select else ())
    )


def _settle(tree: exp.Query, engine: Engine, *, highest: bool) -> bool:
    windows = _ordered_windows(tree)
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
