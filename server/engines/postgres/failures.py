"""PostgreSQL's errors as ours, which say whether the query or the cluster is at fault."""

import re

from psycopg import errors
from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

from sql_env.errors import DataError
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.postgres.cluster import UnreachableError
from sql_env.server.engines.render import clip
from sql_env.server.engines.result import ONE_STATEMENT, READ_ONLY, QueryError

# The first two characters of a SQLSTATE are its class.
_PROGRAM_LIMIT, _OPERATOR_INTERVENTION, _SYSTEM_ERROR = "54", "57", "58"
_BAD_DISK = [e.sqlstate for e in (errors.DiskFull, errors.DataCorrupted, errors.IndexCorrupted)]
# A dump's function that runs dynamic SQL can meddle with the plans that a connection keeps.
_BAD_PLANS = (errors.InvalidSqlStatementName.sqlstate, errors.DuplicatePreparedStatement.sqlstate)

_MESSAGE_CHARS = 2000
_REPEATABLE = "is not available: a query must give the same result every time."
_DENIED = re.compile(r"permission denied for (function|table|view) (.*)")
_RANDOM = re.compile("random|uuid|setseed|array_(shuffle|sample)|gen_salt")


class LostError(UnreachableError):
    """A connection failed while a job ran on it."""


class OutOfMemoryError(QueryError):
    """The connection's process reached its limit."""


class ServerQueryError(QueryError):
    """A query's error that the server found. `code` is its SQLSTATE."""

    code = ""


def is_stopped(code: str) -> bool:
    """Whether something outside stopped the query. We never cancel one, but hang up."""
    return code.startswith(_OPERATOR_INTERVENTION)


def field_of(result: PGresult, field: DiagnosticField) -> str:
    return (result.error_field(field) or b"").decode(errors="replace")


def failure_of(result: PGresult, budget: Budget) -> Exception:
    code = field_of(result, DiagnosticField.SQLSTATE)
    message, *more = (
        clip(field_of(result, DiagnosticField[f"MESSAGE_{part}"]), _MESSAGE_CHARS)
        for part in ("PRIMARY", "DETAIL", "HINT")
    )
    is_fatal = field_of(result, DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR"
    if is_fatal or is_stopped(code) or code in _BAD_PLANS:
        return LostError(message or "the connection was lost")
    if code.startswith(_SYSTEM_ERROR) or code in _BAD_DISK:
        return DataError(f"the database cannot be read: {message}")
    if code in (errors.OutOfMemory.sqlstate, errors.ConfigurationLimitExceeded.sqlstate):
        kind = OutOfMemoryError if code == errors.OutOfMemory.sqlstate else QueryError
        advice = budget.advice("query_memory_bytes")
        return kind("limit", f"The query needs too much memory.{advice}")
    if code.startswith(_PROGRAM_LIMIT) or "invalid memory alloc request" in message:
        return QueryError("limit", f"The query is past a limit of PostgreSQL: {message}.")
    if refusal := _refusal(code, message):
        return QueryError("forbidden", refusal)
    error = ServerQueryError("sql", ". ".join(p.rstrip(".") for p in (message, *more) if p))
    error.code = code
    return error


def _refusal(code: str, message: str) -> str | None:
    if code == errors.ReadOnlySqlTransaction.sqlstate:
        return READ_ONLY
    if "cannot insert multiple commands" in message:
        return ONE_STATEMENT
    if "must return type tsm_handler" in message:
        return f"TABLESAMPLE {_REPEATABLE}"
    if code != errors.InsufficientPrivilege.sqlstate:
        return None
    denied = _DENIED.fullmatch(message)
    if denied is None:
        return f"This is not available: {message}."
    kind, name = denied.groups()
    if kind == "function":
        return f"{name}() {_REPEATABLE if _RANDOM.search(name) else 'is not available.'}"
    return (
        f"This use of {name} is not available. The task's tables can be read, but not their "
        "partitions or system columns. So can information_schema.tables and .columns."
    )
