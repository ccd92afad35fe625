"""Translates SQLite's SQL for PostgreSQL, with the forms of a SELECT that only SQLite takes.

sqlglot does most of it. We add what needs knowledge of the data: casts where SQLite mixes types,
`ILIKE` for `LIKE`, grouping for bare columns, and the date functions.
"""

from collections.abc import Iterator
from itertools import count

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.postgres.expressions import Coercion, replace_functions
from sql_env.server.engines.postgres.scope import ColumnType, Schema, Scope
from sql_env.server.engines.sqlite.engine import SQLite

_ColumnId = tuple[int, str]
"""A column, as the identity of its source and its name."""


class DialectTranslator:
    """Translates SQL on one database. One thread uses it."""

    def __init__(self, schema: Schema, target: Engine) -> None:
        self._scope, self._target = Scope(schema), target

    def script(self, sql: str) -> str:
        """Translate statements. A text that cannot be parsed is left for the server to judge."""
        try:
            trees = [self._translated(tree) for tree in parse(sql)]
            return ";\n".join(syntax.text(tree, self._target) for tree in trees) or sql
        except (SqlglotError, RecursionError):
            return sql

    def expression(self, node: exp.Expr, table: str) -> str:
        query = exp.select(node.copy()).from_(exp.table_(table, quoted=True))
        return syntax.text(self._translated(query).expressions[0], self._target)

    def _translated(self, tree: exp.Expr) -> exp.Expr:
        self._lower_names(tree)
        _restructure(tree, self._scope)
        replace_functions(tree, self._scope)
        Coercion(self._scope).apply(tree)
        for name in tree.find_all(exp.Identifier):
            name.set("quoted", self._target.name_text(name.name) != name.name)
        return tree

    def _lower_names(self, tree: exp.Expr) -> None:
        """To SQLite, a double-quoted name that matches no column is a string."""
        maybe_strings = [
            (column, column.name)
            for column in tree.find_all(exp.Column)
            if column.this.args.get("quoted") and not column.table
        ]
        for name in tree.find_all(exp.Identifier):
            name.set("this", name.name.lower())
        for column, spelling in maybe_strings:
            # The scope cannot look up the sort key of a UNION.
            is_sort_key = isinstance(column.parent, exp.Ordered)
            if not (self._scope.find(column) or self._scope.alias_named(column) or is_sort_key):
                column.replace(exp.Literal.string(spelling))


def parse(sql: str) -> list[exp.Expr]:
    """Parse SQLite's statements, or return none if sqlglot cannot read them all."""
    try:
        return list(filter(None, sqlglot.parse(sql, SQLite.dialect)))
    except (SqlglotError, RecursionError):
        return []


def _restructure(tree: exp.Expr, scope: Scope) -> None:
    numbers = count(1)
    for select in reversed(list(tree.find_all(exp.Select))):
        for source in syntax.sources(select):
            if isinstance(source, exp.Subquery) and not source.alias:
                source.set("alias", exp.TableAlias(this=exp.to_identifier(f"rows{next(numbers)}")))
        _expand_aliases(select, scope)
        _move_early_conditions(select, scope)
        _group_distinct(select, scope)
        if select.args.get("group") or syntax.aggregates(select):
            _settle_bare_columns(select, scope)
        _take_first_row(select)
        _drop_idle_null_orders(select, scope)
    for cte in tree.find_all(exp.CTE):
        if cte.parent and cte.alias in syntax.tables_read(cte.this) and cte.find(exp.Union):
            cte.parent.set("recursive", True)  # SQLite does not need the word.


def _expand_aliases(select: exp.Select, scope: Scope) -> None:
    """PostgreSQL knows an output's name only as a whole term of ORDER BY or GROUP BY."""
    for column in list(select.find_all(exp.Column)):
        is_term = isinstance(column.parent, (exp.Ordered, exp.Group))
        if column.parent_select is select and not is_term and (meant := scope.alias_named(column)):
            column.replace(exp.paren(meant) if isinstance(meant, exp.Binary) else meant.copy())


def _move_early_conditions(select: exp.Select, scope: Scope) -> None:
    """An ON clause may name a table that is joined only later."""
    joins = select.args.get("joins") or []
    for position, join in enumerate(joins):
        later, on = {id(other.this) for other in joins[position + 1 :]}, join.args.get("on")
        ids = (_column_id(each, scope) for each in on.find_all(exp.Column)) if on else ()
        if on and not join.side and any(source in later for source, _ in ids):
            join.set("on", exp.true())
            select.where(on, copy=False)


def _group_distinct(select: exp.Select, scope: Scope) -> None:
    """SELECT DISTINCT may be sorted only by what it shows, and a grouped query by anything."""
    order = select.args.get("order")
    if not (order and select.args.get("distinct")) or select.is_star:
        return
    shown = [output.unalias() for output in select.expressions]
    keys = (_shape(_meant(term.this, select, scope), scope) for term in order.expressions)
    if all(key in [_shape(output, scope) for output in shown] for key in keys):
        return
    select.set("distinct", None)
    if not select.args.get("group") and not syntax.aggregates(select):
        select.group_by(*(output.copy() for output in shown), copy=False)


def _settle_bare_columns(select: exp.Select, scope: Scope) -> None:
    """A column that is neither grouped nor aggregated is grouped, if it has one value a group."""
    _expand_stars(select, scope)
    group = select.args.get("group")
    terms = [_meant(term, select, scope) for term in group.expressions] if group else []
    keys = [_shape(term, scope) for term in terms]
    grouped = {_column_id(term, scope) for term in terms if isinstance(term, exp.Column)}
    known_to_server = _columns_of_keyed(select, scope, grouped)
    fixed = _fixed_by(select, scope, grouped) if group else set()
    extremes = [each for each in syntax.aggregates(select) if isinstance(each, (exp.Min, exp.Max))]
    for column in list(_ungrouped(select, scope, keys)):
        if (column_id := _column_id(column, scope)) in known_to_server:
            continue
        if column_id in fixed:
            select.group_by(column.copy(), copy=False)
            known_to_server.add(column_id)
        else:
            pick = (
                _of_extreme_row(column, extremes[-1])
                if extremes
                else exp.AnyValue(this=column.copy())
            )
            column.replace(exp.alias_(pick, column.this) if column.parent is select else pick)


def _ungrouped(select: exp.Select, scope: Scope, keys: list[object]) -> Iterator[exp.Column]:
    def is_settled(node: exp.Expr) -> bool:
        is_own_total = syntax.is_aggregate(node) or isinstance(node, exp.Filter)
        return (is_own_total and node.parent_select is select) or _shape(node, scope) in keys

    own = {id(source) for source in syntax.sources(select)}
    for clause in filter(None, [*select.expressions, *map(select.args.get, ("having", "order"))]):
        for node in clause.walk(prune=is_settled):
            is_column = isinstance(node, exp.Column) and not is_settled(node)
            if is_column and _column_id(node, scope)[0] in own and not scope.alias_named(node):
                yield node


def _of_extreme_row(column: exp.Column, extreme: exp.Expr) -> exp.Expr:
    """Beside min() or max(), SQLite shows the row that has that value."""
    term = exp.Ordered(this=extreme.this.copy(), desc=isinstance(extreme, exp.Max))
    rows = exp.ArrayAgg(this=exp.Order(this=column.copy(), expressions=[term]))
    return exp.Bracket(this=exp.paren(rows), expressions=[exp.Literal.number(1)], offset=1)


def _fixed_by(select: exp.Select, scope: Scope, grouped: set[_ColumnId]) -> set[_ColumnId]:
    """Find the columns with one value a group, through equalities in joins and primary keys."""
    clauses = [join.args.get("on") for join in select.args.get("joins") or () if not join.side]
    clauses += [where.this for where in [select.args.get("where")] if where]
    parts = (
        p for c in filter(None, clauses) for p in (c.flatten() if isinstance(c, exp.And) else [c])
    )
    equal = [
        {_column_id(part.left, scope), _column_id(part.right, scope)}
        for part in parts
        if isinstance(part, exp.EQ)
        and all(isinstance(s, exp.Column) for s in part.iter_expressions())
    ]
    fixed, before = set(grouped), None
    while fixed != before:
        before = set(fixed)
        fixed.update(*(pair for pair in equal if pair & before))
        fixed |= _columns_of_keyed(select, scope, fixed)
    return fixed


def _columns_of_keyed(select: exp.Select, scope: Scope, ids: set[_ColumnId]) -> set[_ColumnId]:
    """Find every column of each table whose primary key is among `ids`."""
    found = set()
    for source in syntax.sources(select):
        columns, table = scope.columns_of(source), scope.schema.tables.get(source.name)
        key = [name.lower() for name in table.primary_key] if table else []
        is_held = all(isinstance(c := columns.get(n), ColumnType) and not c.has_nulls for n in key)
        if key and is_held and all((id(source), name) in ids for name in key):
            found |= {(id(source), name) for name in columns}
    return found


def _expand_stars(select: exp.Select, scope: Scope) -> None:
    outputs: list[exp.Expr] = []
    for output in select.expressions:
        starred = (
            s for s in syntax.sources(select) if output.text("table") in ("", s.alias_or_name)
        )
        columns = (exp.column(n, s.alias_or_name) for s in starred for n in scope.columns_of(s))
        outputs += columns if output.is_star else [output]
    select.set("expressions", outputs)


def _take_first_row(select: exp.Select) -> None:
    """Of a subquery that stands for one value, SQLite takes the first row."""
    wrapper = select.parent
    is_value = isinstance(wrapper, exp.Subquery) and (
        isinstance(wrapper.parent, (exp.Binary, exp.Func, exp.Between, exp.Alias, exp.Select))
        and not isinstance(wrapper.parent, exp.Exists)
    )
    is_one_row = syntax.aggregates(select) and not select.args.get("group")
    if is_value and not is_one_row and not select.args.get("limit"):
        select.limit(1, copy=False)


def _drop_idle_null_orders(select: exp.Select, scope: Scope) -> None:
    """sqlglot keeps SQLite's place for NULL with NULLS FIRST, which no one writes without need."""
    has_outer_join = any(join.side for join in select.args.get("joins") or ())
    for term in select.find_all(exp.Ordered):
        if term.parent_select is select:
            key = _meant(term.this, select, scope)
            if isinstance(key, exp.Count) or not (has_outer_join or _may_be_null(key, scope)):
                term.set("nulls_first", bool(term.args.get("desc")))


def _may_be_null(key: exp.Expr, scope: Scope) -> bool:
    is_full = all(c and not c.has_nulls for c in map(scope.stored, key.find_all(exp.Column)))
    return not is_full or bool(
        key.find(exp.Div, exp.Case, exp.If, exp.Nullif, exp.Query, exp.Window)
    )


def _meant(term: exp.Expr, select: exp.Select, scope: Scope) -> exp.Expr:
    """Return the output that a sorting or grouping term names or numbers, or else the term."""
    if 0 < (position := syntax.integer(term) or 0) <= len(select.expressions):
        return select.expressions[position - 1].unalias()
    return (isinstance(term, exp.Column) and scope.alias_named(term)) or term


def _column_id(column: exp.Expr, scope: Scope) -> _ColumnId:
    found = scope.find(column) if isinstance(column, exp.Column) else None
    return id(found.source) if found else 0, column.name


def _shape(node: exp.Expr, scope: Scope) -> object:
    """Return a value that is equal for expressions that only spell their columns differently."""
    node = node.unnest()
    if isinstance(node, exp.Column):
        return _column_id(node, scope)
    parts = [_shape(part, scope) for part in node.iter_expressions()]
    return (type(node), parts) if parts else node
