"""Values and errors as PostgreSQL sends them."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from psycopg import errors
from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

from sql_env.errors import DataError
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.postgres.cluster import UnreachableError
from sql_env.server.engines.render import clip
from sql_env.server.engines.result import ONE_STATEMENT, READ_ONLY, QueryError, Row, Value

Decoder = Callable[[bytes], Value]

_MOST_DIGITS = 100
_FIELD = re.compile(r'[(,](?:"((?:[^"\\]|""|\\.)*+)"|([^,)]*))', re.DOTALL)
_ESCAPED = re.compile(r'["\\](.)', re.DOTALL)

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


class TypeId(IntEnum):
    """The ids of the built-in types whose values are not plain text."""

    BOOLEAN, BYTEA, CHAR = 16, 17, 1042
    BIGINT, SMALLINT, INTEGER = 20, 21, 23
    REAL, DOUBLE, NUMERIC = 700, 701, 1700
    TIMESTAMPTZ, MONEY, JSON = 1184, 790, 114


def _float(text: bytes) -> Value:
    """NaN stays text, since as a number it would not equal itself."""
    number = float(text)
    return "NaN" if math.isnan(number) else number


def _numeric(text: bytes) -> Value:
    return int(text) if text.lstrip(b"-").isdigit() and len(text) < _MOST_DIGITS else _float(text)


def _json(text: bytes) -> Value:
    """Space and order JSON as jsonb does, so that an answer may use either type."""

    def as_jsonb(members: list[tuple[str, object]]) -> dict[str, object]:
        return dict(sorted(members, key=lambda member: (len(member[0].encode()), member[0])))

    try:
        spelt = json.dumps(json.loads(text, object_pairs_hook=as_jsonb), ensure_ascii=False)
        return spelt.encode().decode()  # It fails on half of a surrogate pair.
    except (ValueError, RecursionError):
        return text.decode()


# A value of any other type is the text that psql shows.
_DECODERS: dict[int, Decoder] = {
    TypeId.BOOLEAN: lambda text: text == b"t",
    TypeId.BYTEA: lambda text: bytes.fromhex(text[2:].decode()),
    **dict.fromkeys((TypeId.SMALLINT, TypeId.INTEGER, TypeId.BIGINT), int),
    **dict.fromkeys((TypeId.REAL, TypeId.DOUBLE), _float),
    TypeId.NUMERIC: _numeric,
    TypeId.MONEY: lambda text: float(text.translate(None, b"$,")),
    TypeId.JSON: _json,
    TypeId.CHAR: lambda text: text.rstrip(b" ").decode(),  # Its padding means nothing.
    TypeId.TIMESTAMPTZ: lambda text: text.removesuffix(b"+00").decode(),  # The zone is always UTC.
}


def decoder_of(type_id: int) -> Decoder:
    return _DECODERS.get(type_id, bytes.decode)


def record_text(row: Row) -> str:
    return "(" + ",".join("" if cell is None else _quoted(cell_text(cell)) for cell in row) + ")"


def array_text(items: Iterable[str]) -> str:
    return "{" + ",".join(map(_quoted, items)) + "}"


def read_record(text: str, decoders: Sequence[Decoder]) -> Row:
    """Read a row from the text of a composite value."""
    fields = (
        _ESCAPED.sub(r"\1", found[1]) if found[1] is not None else found[2] or None
        for found in _FIELD.finditer(text)
    )
    return tuple(
        None if field is None else decode(field.encode())
        for field, decode in zip(fields, decoders, strict=True)
    )


def cell_text(value: int | float | str | bytes) -> str:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # An integer column does not read 5.0.
    return str(value).replace("\0", "\\x00")  # No text in PostgreSQL holds a NUL.


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def is_stopped(code: str) -> bool:
    """Say whether something outside stopped a query. We never cancel one, but hang up."""
    return code.startswith(_OPERATOR_INTERVENTION)


def field_of(result: PGresult, field: DiagnosticField) -> str:
    return (result.error_field(field) or b"").decode(errors="replace")


def failure_of(result: PGresult, budget: Budget) -> Exception:
    """Turn a server's error into ours, which says whose fault it is."""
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
