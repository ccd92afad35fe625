"""Running exactly one statement, and deciding what it may do."""

import re
from collections.abc import Callable, Iterator

import apsw

from sql_env.errors import DataError
from sql_env.server.engines.result import (
    NO_QUERY,
    ONE_STATEMENT,
    READ_ONLY,
    QueryError,
    Result,
    Row,
)

Fetch = Callable[[Iterator[Row], int], list[Row]]
"""Takes the rows that it wants from a running query, given how many columns they have."""

_SHOWS_BYTECODE = 1  # It holds memory addresses, which differ from run to run.
_NO_STATEMENT = re.compile(r"(?:[\s;]|--[^\n]*+|/\*.*?(?:\*/|\Z))*+", re.DOTALL | re.ASCII)

RANDOM_FUNCTIONS = frozenset({"random", "randomblob"})
_UNSAFE_FUNCTIONS = frozenset(
    {"load_extension", "fts3_tokenizer", "sqlite_log"}
    | {"sqlite_compileoption_get", "sqlite_compileoption_used"}  # These differ by machine.
)
_SCHEMA_PRAGMAS = frozenset(
    {"table_info", "table_xinfo", "table_list", "foreign_key_list"}
    | {"index_list", "index_info", "index_xinfo"}
)
# Full-text tables read these two for themselves.
_READABLE_PRAGMAS = frozenset({"data_version", "page_size"})
_FAULTS = (
    *(apsw.CorruptError, apsw.IOError, apsw.NotADBError, apsw.CantOpenError, apsw.PermissionsError),
    *(apsw.BusyError, apsw.ProtocolError, apsw.NoMemError, apsw.FullError),
)


def run_statement(connection: apsw.Connection, sql: str, fetch: Fetch) -> Result:
    """Run one query. Raises QueryError for any other text, and whatever SQLite raises."""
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


def refusal(action: int, first: str | None, second: str | None) -> str | None:
    """Say why an authorizer's request is refused, or return None if it is allowed."""
    match action:
        case apsw.SQLITE_READ | apsw.SQLITE_SELECT | apsw.SQLITE_RECURSIVE:
            return None
        case apsw.SQLITE_FUNCTION if second in RANDOM_FUNCTIONS:
            return f"{second}() is not available: a query must give the same result every time."
        case apsw.SQLITE_FUNCTION:
            return f"{second}() is not available." if second in _UNSAFE_FUNCTIONS else None
        case apsw.SQLITE_PRAGMA:
            name = (first or "").lower()
            if name in _SCHEMA_PRAGMAS or (name in _READABLE_PRAGMAS and second is None):
                return None
            return f"PRAGMA {first} is not available. Those that describe tables are."
        case apsw.SQLITE_UPDATE if first == "sqlite_master":
            # Asked when a table-valued function is first used. A real update fails on its own.
            return None
    return READ_ONLY


def failure_of(error: Exception) -> QueryError | DataError:
    """Turn SQLite's error into ours, which says whether the query or the database is at fault."""
    text = str(error)
    if _is_fault(error):
        return DataError(f"the database cannot be read: {text}")
    if isinstance(error, apsw.ReadOnlyError) or "may not be modified" in text:
        return QueryError("forbidden", READ_ONLY)
    if isinstance(error, apsw.TooBigError) or "pattern too complex" in text:
        return QueryError("limit", f"A value is too large: {text}.")
    if "nested too deep" in text:
        return QueryError("limit", f"The query is too complex: {text}.")
    return QueryError("sql", text)


def _with_text_as_bytes(statement: str, width: int) -> str:
    """Rewrite a query whose result holds invalid UTF-8, which apsw cannot give as text.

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


def _is_fault(error: Exception) -> bool:
    """Say whether the file or the machine failed, and not the query."""
    if isinstance(error, apsw.ReadOnlyError):  # Its other codes mean that a log needs repair.
        return getattr(error, "extendedresult", None) != apsw.SQLITE_READONLY
    return isinstance(error, _FAULTS)
