"""Where a schema copies one column's values into another: generated columns, views, triggers."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import SqlglotError

from sql_env.server.engines.schema import ColumnRef, Table

Flow = tuple[ColumnRef, ColumnRef]
"""A column, and another that is made from it."""
Chooser = Callable[[Sequence[Table], Collection[Flow]], set[ColumnRef]]
"""Picks the columns to hide."""

_WRITE = re.compile(
    r"""\b(?:INSERT\s+(?:OR\s+\w+\s+)?|REPLACE\s+)(?P<insert>INTO\b(?:'[^']*'|[^';])*)
    | \bUPDATE\s+(?P<update>\S+\s+SET\b(?:'[^']*'|[^';])*)
    | (?:;|\b(?:BEGIN|THEN|ELSE))\s*NEW\.(?P<column>\S+?)\s*:?=(?P<value>(?:'[^']*'|[^';])*)""",
    re.IGNORECASE | re.VERBOSE,
)
_DEPTHS = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
_ROWS = ("old", "new")


def table_flows(name: str, sql: str, dialect: str) -> Iterator[Flow]:
    """Read a CREATE TABLE for its generated columns. It goes by tokens, as few would parse."""
    depth, column, is_formula = 0, "", False
    with suppress(SqlglotError):
        for before, token in pairwise(sqlglot.tokenize(sql, dialect)):
            depth += _DEPTHS.get(before.token_type, 0)
            if depth == 1 and before.token_type in (TokenType.L_PAREN, TokenType.COMMA):
                column, is_formula = token.text.lower(), False
            elif depth == 1 and before.token_type != TokenType.ALIAS:
                is_formula = token.token_type == TokenType.ALIAS
            elif depth > 1 and is_formula:
                yield (name.lower(), token.text.lower()), (name.lower(), column)


def query_flows(name: str, sql: str, dialect: str) -> Iterator[Flow]:
    """Read a view's definition, or a query that gives some columns of the table `name`."""
    with suppress(SqlglotError):
        tree = sqlglot.parse_one(sql, dialect=dialect)
        tables = {name.lower(), *(table.name.lower() for table in tree.find_all(exp.Table))}
        for value in (each for select in tree.find_all(exp.Select) for each in select.expressions):
            for table, column in product(tables, _copied(value)):
                yield (table, column.name.lower()), (name.lower(), value.alias_or_name.lower())


def trigger_flows(
    table: str, body: str, dialect: str, columns_of: Callable[[str], Sequence[str]]
) -> Iterator[Flow]:
    """Read a trigger on `table` for the columns into which it writes OLD or NEW."""
    for found in _WRITE.finditer(body):
        if found["column"]:
            sql = f"UPDATE {exp.to_identifier(table, quoted=True)} SET {found['column']} = "
            sql += found["value"]
        else:
            sql = f"INSERT {found['insert']}" if found["insert"] else f"UPDATE {found['update']}"
        with suppress(SqlglotError):
            for target, value in _written(sqlglot.parse_one(sql, dialect=dialect), columns_of):
                for column in _copied(value):
                    name, row = column.name.lower(), column.table.lower()
                    is_whole_row = name in _ROWS or (name == "*" and row in _ROWS)
                    for each in columns_of(table) if is_whole_row else [name] * (row in _ROWS):
                        yield (table.lower(), each.lower()), target


def _written(
    write: exp.Expr, columns_of: Callable[[str], Sequence[str]]
) -> Iterator[tuple[ColumnRef, exp.Expr]]:
    """Yield each column that an INSERT or an UPDATE fills, with its value."""
    if not isinstance(write, exp.Insert | exp.Update):
        return
    table = write.this.this.name if isinstance(write.this, exp.Schema) else write.this.name
    if isinstance(write, exp.Update):
        pairs = [(each.this.name, each.expression) for each in write.expressions if each.expression]
    else:
        names = [each.name for each in write.this.expressions] or columns_of(table)
        rows = write.find_all(exp.Tuple, exp.Select)
        pairs = [pair for row in rows for pair in zip(names, row.expressions, strict=False)]
    for name, value in pairs:
        yield (table.lower(), name.lower()), value


def _copied(value: exp.Expr) -> Iterator[exp.Column]:
    """Yield the columns that an expression shows. To count or test one is not to show it."""
    parts = value.walk(prune=lambda part: isinstance(part, exp.Count | exp.Predicate))
    return (part for part in parts if isinstance(part, exp.Column))
