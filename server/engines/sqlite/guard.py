"""What a query may do. SQLite asks while it compiles, so no spelling gets around the answer."""

import apsw

from sql_env.errors import DataError
from sql_env.server.engines.result import READ_ONLY, QueryError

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


def refusal(action: int, first: str | None, second: str | None) -> str | None:
    """Why an authorizer request is refused, or None if it is allowed."""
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


def is_fault(error: Exception) -> bool:
    """Whether the file or the machine failed, so that the error says nothing of the query."""
    if isinstance(error, apsw.ReadOnlyError):  # Its other codes mean that a log needs repair.
        return getattr(error, "extendedresult", None) != apsw.SQLITE_READONLY
    return isinstance(error, _FAULTS)


def failure_of(error: Exception) -> QueryError | DataError:
    """An error of SQLite's as ours, which says whether the query or the database is at fault."""
    text = str(error)
    if is_fault(error):
        return DataError(f"the database cannot be read: {text}")
    if isinstance(error, apsw.ReadOnlyError) or "may not be modified" in text:
        return QueryError("forbidden", READ_ONLY)
    if isinstance(error, apsw.TooBigError) or "pattern too complex" in text:
        return QueryError("limit", f"A value is too large: {text}.")
    if "nested too deep" in text:
        return QueryError("limit", f"The query is too complex: {text}.")
    return QueryError("sql", text)
