"""Reads SQL with sqlglot. An agent's is read only within a number of nodes, and runs as written."""

import logging
from collections.abc import Iterator

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from sql_env.server.engines.contract import Engine

# Syntax that sqlglot does not know is ordinary here, and its warnings would quote an agent's SQL.
logging.getLogger("sqlglot").setLevel(logging.ERROR)

_DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "strftime", "unixepoch", "timediff")
_CLOCKS = (
    exp.CurrentDate,
    exp.CurrentTime,
    exp.CurrentTimestamp,
    exp.Localtime,
    exp.Localtimestamp,
)
_CLOCK_CALLS = {
    ("age", 1),
    *((f"{of}_timestamp", 0) for of in ("clock", "statement", "transaction")),
}
_DAYS = ("now", "today", "tomorrow", "yesterday")


def parse(sql: str, engine: Engine, most_nodes: int = -1) -> exp.Query | None:
    """Return a query's tree, or None where sqlglot does not know the syntax."""
    try:
        tree = sqlglot.parse(sql, engine.dialect, max_nodes=most_nodes)[0]
    except (SqlglotError, RecursionError):
        return None
    if isinstance(tree, exp.Create):
        tree = tree.expression
    if not isinstance(tree, exp.Query):
        return None
    for fetch in list(tree.find_all(exp.Fetch)):  # FETCH FIRST is the standard's LIMIT.
        options = fetch.args.get("limit_options")
        if not (options and options.args.get("with_ties")):
            fetch.replace(exp.Limit(expression=fetch.args.get("count") or exp.Literal.number(1)))
    return tree


def statements(sql: str, engine: Engine, most_nodes: int = -1) -> list[exp.Expr]:
    """Parse a query or a write's statements, or return none if sqlglot cannot read them all."""
    if query := parse(sql, engine, most_nodes):
        return [query]
    try:
        trees = [tree for tree in sqlglot.parse(sql, engine.dialect, max_nodes=most_nodes) if tree]
    except (SqlglotError, RecursionError):
        return []
    return [] if any(isinstance(tree, exp.Command) for tree in trees) else trees


def text(tree: exp.Expr, engine: Engine) -> str:
    """Write a tree as SQL. Generating may alter the tree, so pass one that can be spared."""
    return tree.sql(engine.dialect, copy=False, comments=False, unsupported_level=ErrorLevel.IGNORE)


def tables_read(tree: exp.Expr) -> list[str]:
    """List the tables, views and WITH queries that a tree names, in lower case."""
    return list(dict.fromkeys(table.name.lower() for table in tree.find_all(exp.Table)))


def asks_for_order(sql: str, engine: Engine) -> bool:
    """Say whether the outermost query has an ORDER BY."""
    if "order" not in sql.lower():
        return False
    try:
        tokens = sqlglot.tokenize(sql, engine.dialect)
    except SqlglotError:
        return "order by" in sql.lower()
    depth = 0
    for token in tokens:
        kind = token.token_type
        depth += (kind is sqlglot.TokenType.L_PAREN) - (kind is sqlglot.TokenType.R_PAREN)
        if kind is sqlglot.TokenType.ORDER_BY and depth == 0:
            return True
    return False


def limited_queries(tree: exp.Expr) -> list[exp.Query]:
    """List the queries in a tree that have a LIMIT, the outer ones first."""
    queries = (limit.parent for limit in tree.find_all(exp.Limit))
    return [query for query in queries if isinstance(query, exp.Query)]


def is_random(node: exp.Expr) -> bool:
    is_blob = isinstance(node, exp.Anonymous) and node.name.lower() == "randomblob"
    return is_blob or isinstance(node, exp.Rand)


def reads_clock(node: exp.Expr) -> bool:
    name = node.name.lower()
    if isinstance(node, _CLOCKS) or (node.is_string and name in _DAYS and _is_used_as_date(node)):
        return True
    if isinstance(node, exp.Anonymous) and (name, len(node.expressions)) in _CLOCK_CALLS:
        return True
    if isinstance(node, (exp.Literal, exp.Column)) and name == "now" and node.parent:
        return _is_date_function(node.parent)
    return _is_date_function(node) and not any(node.iter_expressions())


def _is_used_as_date(node: exp.Expr) -> bool:
    user = node.parent
    if isinstance(user, exp.Cast):
        return user.to.this in exp.DataType.TEMPORAL_TYPES
    return isinstance(user, (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between))


def _is_date_function(node: exp.Expr) -> bool:
    if isinstance(node, exp.Anonymous):
        return node.name.lower() in _DATE_FUNCTIONS
    return isinstance(
        node, (exp.Date, exp.Time, exp.Datetime, exp.TsOrDsToTimestamp, exp.TimeToStr)
    )


def integer(node: exp.Expr | None) -> int | None:
    return int(node.name) if isinstance(node, exp.Literal) and node.is_int else None


def aliases(select: exp.Query) -> dict[str, exp.Expr]:
    return {e.alias.lower(): e.this for e in select.selects if isinstance(e, exp.Alias)}


def sources(select: exp.Select) -> list[exp.Expr]:
    """List the tables and subqueries of a FROM clause."""
    clauses = [select.args.get("from_"), *select.args.get("joins", [])]
    return [clause.this for clause in clauses if clause]


def column_of(source: exp.Expr, name: str) -> exp.Column:
    """Name a source's column. The source keeps its spelling, since quotes would fix its case."""
    label = (source.args.get("alias") or source).this
    return exp.Column(this=exp.to_identifier(name, quoted=True), table=label.copy())


def branches(query: exp.Expr) -> list[exp.Select]:
    """List the SELECTs of a UNION or the like, or the query itself."""
    if isinstance(query, exp.SetOperation):
        return branches(query.this) + branches(query.expression)
    return [query] if isinstance(query, exp.Select) else []


def without_position(key: exp.Expr, select: exp.Select) -> exp.Expr:
    """Give a key of GROUP BY or ORDER BY itself, or the output that it names by position."""
    position = integer(key) or 0
    return select.selects[position - 1].unalias() if 0 < position <= len(select.selects) else key


def without_aliases(node: exp.Expr, query: exp.Query) -> exp.Expr:
    """Copy an expression, with each of the query's aliases replaced by what it stands for."""
    named = aliases(query)

    def expand(part: exp.Expr) -> exp.Expr:
        is_alias = isinstance(part, exp.Column) and not part.table and part.name.lower() in named
        # Inside an aggregate, `sum(x) AS x` means the table's x.
        if is_alias and not part.find_ancestor(exp.AggFunc):
            return exp.paren(named[part.name.lower()])
        return part

    return node.transform(expand)


def is_aggregate(node: exp.Expr) -> bool:
    if isinstance(node, exp.Anonymous):
        known = node.name.lower() == "total"
    else:
        # min(a, b) is the scalar function.
        known = isinstance(node, exp.AggFunc) and not node.args.get("expressions")
    call = node.parent if isinstance(node.parent, exp.Filter) else node
    return known and not (isinstance(call.parent, exp.Window) and call.arg_key == "this")


def output_nodes(select: exp.Select) -> Iterator[exp.Expr]:
    """Yield what is evaluated once a group, without looking inside aggregates or subqueries."""
    clauses = [*select.expressions, select.args.get("having"), select.args.get("order")]
    for clause in filter(None, clauses):
        yield from clause.walk(
            prune=lambda node: (
                is_aggregate(node) or isinstance(node, exp.Query) or node.arg_key == "where"
            )
        )


def aggregates(select: exp.Select) -> list[exp.Expr]:
    return [node for node in output_nodes(select) if is_aggregate(node)]


def picks_extreme_row(select: exp.Select) -> bool:
    """Say whether a query has a min() or max(), whose row SQLite shows in bare columns."""
    return any(isinstance(node, (exp.Min, exp.Max)) for node in aggregates(select))


def bare_columns(select: exp.Select) -> list[exp.Column]:
    """List the columns of a grouped query that are neither grouped nor aggregated."""
    group = select.args.get("group")
    if not group and not aggregates(select):
        return []
    keys = group.expressions if group else []
    grouped = {(key.table.lower(), key.name.lower()) for key in keys if isinstance(key, exp.Column)}
    named = aliases(select)
    return [
        node
        for node in output_nodes(select)
        if isinstance(node, exp.Column)
        and not node.is_star
        and not node.find_ancestor(exp.Filter)
        and (node.table.lower(), node.name.lower()) not in grouped
        and (node.table or node.name.lower() not in named)
    ]
