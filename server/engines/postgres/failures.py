"""PostgreSQL's errors as ours, which say whether the query or the cluster is at fault."""

import re

from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

from sql_env.errors import DataError
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.postgres.cluster import UnreachableError
from sql_env.server.engines.result import ONE_STATEMENT, READ_ONLY, QueryError

_REPEATABLE = "is not available: a query must give the same result every time."
_DENIED = re.compile(r"permission denied for (function|table|view) (.*)")
_RANDOM = re.compile("random|uuid|setseed|array_(shuffle|sample)|gen_salt")


class ServerQueryError(QueryError):
    """A query's error that the server found. `code` is its SQLSTATE."""

    code = ""


def field_of(result: PGresult, field: DiagnosticField) -> str:
    return (result.error_field(field) or b"").decode(errors="replace")


def failure_of(result: PGresult, budget: Budget) -> Exception:
    code = field_of(result, DiagnosticField.SQLSTATE)
    message = field_of(result, DiagnosticField.MESSAGE_PRIMARY)
    is_fatal = field_of(result, DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR"
    if is_fatal or code.startswith("57"):  # Someone has stopped it, and we only ever hang up.
        return UnreachableError(message or "the connection was lost")
    if code.startswith(("58", "53100", "XX001", "XX002")):
        return DataError(f"the database cannot be read: {message}")
    if code in ("53200", "53400"):
        advice = budget.advice("query_memory_bytes")
        return QueryError("limit", f"The query needs too much memory.{advice}")
    if code.startswith("54") or "invalid memory alloc request" in message:
        return QueryError("limit", f"The query is past a limit of PostgreSQL: {message}.")
    if refusal := _refusal(code, message):
        return QueryError("forbidden", refusal)
    more = (field_of(result, DiagnosticField[f"MESSAGE_{part}"]) for part in ("DETAIL", "HINT"))
    error = ServerQueryError("sql", ". ".join(p.rstrip(".") for p in (message, *more) if p))
    error.code = code
    return error


def _refusal(code: str, message: str) -> str | None:
    if code == "25006":
        return READ_ONLY
    if "cannot insert multiple commands" in message:
        return ONE_STATEMENT
    if "must return type tsm_handler" in message:
        return f"TABLESAMPLE {_REPEATABLE}"
    if code != "42501":
        return None
    denied = _DENIED.fullmatch(message)
    if denied is None:
        return f"This is not available: {message}."
    kind, name = denied.groups()
    if kind == "function":
        return f"{name}() {_REPEATABLE if _RANDOM.search(name) else 'is not available.'}"
    return (
        f"This use of {name} is not available. The task's tables can be read, without their "
        "system columns, and so can information_schema.tables and information_schema.columns."
    )
