"""What a gold query leaves open: the order of tied rows, and choices that the engine makes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.result import QueryError, Result, Row, Value
from sql_env.server.grading import choices
from sql_env.server.grading.expected import Expected, Ties
from sql_env.server.grading.values import Lists, close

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
        self._open_columns: tuple[Lists, tuple[int, ...]] | None = None

    def expect(self, run: RunQuery) -> Expected:
        """Run the gold on one database, and find its ties."""
        result = run(self.sql)
        if self._open_columns is None:
            outputs = choices.outputs_by_name(self.tree, result.columns) if self.tree else []
            lists = choices.unordered_lists(outputs, self.engine)
            self._open_columns = lists, choices.row_numbers(outputs)
        lists, numbered = self._open_columns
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
        return choices.readings(self.tree, self.engine) if self.tree else ()

    @property
    def has_ordered_window(self) -> bool:
        return self.tree is not None and bool(choices.ordered_windows(self.tree))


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
    """The output column that a sort key names, if that is certain."""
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
    """A column in lower case where it was declared COLLATE NOCASE, which only SQLite can tell."""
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
