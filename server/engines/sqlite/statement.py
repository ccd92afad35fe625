"""Running exactly one statement. Left to itself, apsw runs all that it is given."""

import re
from collections.abc import Callable, Iterator

import apsw

from sql_env.server.engines.result import NO_QUERY, ONE_STATEMENT, QueryError, Result, Row

Fetch = Callable[[Iterator[Row], int], list[Row]]
"""Takes the rows that it wants from a running query, given how many columns they have."""

_SHOWS_BYTECODE = 1  # It holds memory addresses, which differ from run to run.
_NO_STATEMENT = re.compile(r"(?:[\s;]|--[^\n]*+|/\*.*?(?:\*/|\Z))*+", re.DOTALL | re.ASCII)


def run_statement(connection: apsw.Connection, sql: str, fetch: Fetch) -> Result:
    """Raises QueryError unless `sql` is one query, and otherwise whatever SQLite raises."""
    if "\0" in sql:  # apsw's own ValueError could not be told from a signal handler's.
        raise QueryError("sql", "null character in query")
    statement = ""
    columns: tuple[str, ...] = ()

    def check(cursor: apsw.Cursor, text: str, bindings: object) -> bool:
        nonlocal statement, columns
        if not statement:
            if len(text) < len(sql) and not _NO_STATEMENT.fullmatch(sql, len(text)):
                raise QueryError("forbidden", ONE_STATEMENT)
            if cursor.is_explain == _SHOWS_BYTECODE:
                raise QueryError("forbidden", "EXPLAIN is not available. EXPLAIN QUERY PLAN is.")
            statement, columns = text, tuple([name for name, _ in cursor.get_description()])
        return True

    cursor = connection.cursor()
    cursor.exec_trace = check
    try:
        rows = cursor.execute(sql)
        if not columns:
            raise QueryError("sql", NO_QUERY)
        return Result(columns, fetch(rows, len(columns)))
    except UnicodeDecodeError:
        if not columns:
            raise
        cursor.close(force=True)
        cursor = connection.cursor()
        rows = cursor.execute(_with_text_as_bytes(statement, len(columns)))
        return Result(columns, fetch(map(_decoded, rows), len(columns)))
    finally:
        cursor.close(force=True)


def _with_text_as_bytes(statement: str, width: int) -> str:
    """The same query, for a result that holds invalid UTF-8, which apsw cannot give as text.

    Text comes as bytes, and a real BLOB as hexadecimal text, so that the two can be told apart.
    """
    while apsw.complete(statement):  # It ends in a semicolon, perhaps before a comment.
        statement = statement[: statement.rindex(";")]
    if not apsw.complete(f"{statement}\n;"):  # It ends in a comment that is not closed.
        statement += "*/"
    names = [f"c{position}" for position in range(width)]
    cells = (
        f"CASE typeof({c}) WHEN 'text' THEN CAST({c} AS BLOB)"
        f" WHEN 'blob' THEN hex({c}) ELSE {c} END"
        for c in names
    )
    return (
        f'WITH "the result"({", ".join(names)}) AS ({statement}\n)'
        f' SELECT {", ".join(cells)} FROM "the result"'
    )


def _decoded(row: Row) -> Row:
    return tuple(
        cell.decode(errors="backslashreplace")
        if isinstance(cell, bytes)
        else (bytes.fromhex(cell) if isinstance(cell, str) else cell)
        for cell in row
    )
