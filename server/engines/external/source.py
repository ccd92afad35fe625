"""What an import needs of another database, and its types and values as SQLite can hold them."""

import json
import logging
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.dialects import mssql, mysql, postgresql
from sqlalchemy.types import TypeEngine

from sql_env.server.engines.external.stand_ins import Flow
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import Table

logger = logging.getLogger(__name__)

_Type = TypeEngine[Any] | None

_SQLITE_TYPES: tuple[tuple[Any, str], ...] = (
    (sa.Boolean, "BOOLEAN"),
    ((sa.Integer, mysql.YEAR), "INTEGER"),
    # Not NUMERIC, which would store 10.00 as an integer, and then divide it as one.
    ((sa.Float, sa.Numeric, postgresql.MONEY, mssql.MONEY, mssql.SMALLMONEY), "REAL"),
    (sa.DateTime, "DATETIME"),
    (sa.Date, "DATE"),
    (sa.Time, "TIME"),
    ((sa.LargeBinary, sa.BINARY, sa.VARBINARY), "BLOB"),
)


class SourceDatabase(Protocol):
    """A database that is open for reading. Its errors are DataErrors."""

    other_engine: str | None
    """The engine's name, unless it is the snapshot's own."""
    default_schema: str

    def schemas(self) -> Sequence[str]: ...

    def own_schemas(self) -> Sequence[str]:
        """List the schemas that hold this database's data: not the system's, nor another's."""

    def tables(self, schema: str) -> Sequence[str]: ...

    def views(self, schema: str) -> Sequence[str]:
        """List all that can be read like a table, but whose rows are kept elsewhere."""

    def partitions(self, schema: str) -> Collection[str]:
        """List the tables whose rows are also read through their parent."""

    def reflect(self, schema: str, name: str) -> Table:
        """Read a table, with the types that its columns get in the snapshot."""

    def flows(self, schema: str, names: Collection[str]) -> Iterable[Flow]:
        """Tell what the columns of these tables and views are made from."""

    def comment(self, schema: str, name: str) -> str | None: ...

    def case_blind(self, schema: str, table: Table) -> Collection[str]:
        """List the columns in which 'a' equals 'A'."""

    def batches(self, schema: str, table: Table, size: int) -> Iterator[Sequence[Sequence[object]]]:
        """Yield the rows of a reflected table, as the driver gives them."""


class Converter:
    """Turns one column's values into SQLite's, and warns once if any had to change."""

    def __init__(self, column: str, snapshot_type: str) -> None:
        self._column, self._type = column, snapshot_type
        self._warned: set[str] = set()

    def each(self, values: Sequence[Any]) -> Iterable[Value]:
        """Convert a batch. Most are SQLite's own already, and are passed on as they are."""
        own = {NoneType, str, bytes, float, *[int] * (self._type != "TEXT")}
        # Only NaN differs from itself.
        is_own = own.issuperset(map(type, values)) and all(map(operator.eq, values, values))
        return values if is_own else map(self, values)

    def __call__(self, value: object) -> Value:
        match value:
            case None | str() | bytes():
                return value
            case int() | Decimal() if self._type == "TEXT":
                return format(value, "f" if isinstance(value, Decimal) else "d")
            case int():
                return value
            case float() | Decimal():
                return self._number(value)
            case datetime():
                in_utc = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
                return in_utc.isoformat(" ")
            case date() | time():
                return value.isoformat()
            case timedelta() if self._type == "TIME":
                return clock_text(value)
            case memoryview() | bytearray():
                return bytes(value)
            case dict() | list():
                return json.dumps(value, ensure_ascii=False, default=str)
        return str(value)

    def _number(self, value: float | Decimal) -> Value:
        if math.isnan(value):
            self._warn("SQLite has no NaN, so it is stored as the text 'NaN'")
            return "NaN"
        if isinstance(value, float):
            return value
        if self._type == "INTEGER" and value.is_finite():
            return int(value)
        if Decimal(repr(float(value))) != value:
            self._warn("some values have more digits than a REAL holds, and were rounded")
        return float(value)

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            logger.warning("%s: %s", self._column, what)


def snapshot_type(source: _Type, dialect: str) -> str:
    """Choose the SQLite type for a source's column."""
    source = _without_domain(source)
    if dialect == "sqlite":
        return "" if isinstance(source, sa.types.NullType) else str(source)
    if isinstance(source, sa.Numeric) and not isinstance(source, sa.Float) and source.scale == 0:
        return "INTEGER"
    if isinstance(source, mysql.BIT):
        return "INTEGER" if (source.length or 1) > 1 else "BOOLEAN"
    if type(source).__name__.endswith("BLOB"):  # MySQL's other sizes have no public base class.
        return "BLOB"
    return next((name for kind, name in _SQLITE_TYPES if isinstance(source, kind)), "TEXT")


def may_overflow(source: _Type) -> bool:
    """Say whether a type of exact numbers reaches beyond what its INTEGER or REAL holds."""
    source = _without_domain(source)
    if isinstance(source, sa.Numeric | sa.Float) and getattr(source, "scale", None) != 0:
        return not isinstance(source, sa.Float) and (source.precision or 99) > 15
    if isinstance(source, mysql.BIT):
        return source.length == 64
    return getattr(source, "unsigned", False) or (getattr(source, "precision", 0) or 0) > 18


def whole_number_type(column: str, largest: int | Decimal) -> str:
    """Choose the type for whole numbers whose size reaches `largest`."""
    if math.isnan(largest) or largest >= 2**63:
        logger.warning("%s: some values exceed 64 bits, so it is TEXT", column)
        return "TEXT"
    return "INTEGER"


def decimal_type(column: str, largest: float | Decimal) -> str:
    """Choose a type for decimals up to `largest`, so that no digit before the point changes."""
    if largest > 2**53:
        logger.warning("%s: some values have more whole digits than a REAL, so it is TEXT", column)
        return "TEXT"
    return "REAL"


def clock_text(span: timedelta) -> str:
    """Write a span as a time of day, though it may be negative, or 800 hours."""
    hours, rest = divmod(abs(span), timedelta(hours=1))
    return f"{'-' if span.days < 0 else ''}{hours:02}:{str(rest).partition(':')[2]}"


def selected(name: str, source: _Type, dialect: str) -> sa.ColumnElement[Any]:
    """Return the expression that reads a column. It is untyped, to get the driver's own values."""
    column: sa.ColumnElement[Any] = sa.column(name)
    if isinstance(source, mysql.BIT):  # Drivers give its bytes.
        return sa.type_coerce(column.op("+")(sa.literal_column("0")), sa.types.NullType)
    if dialect != "postgresql":
        return column
    source = _without_domain(source)
    if isinstance(source, postgresql.MONEY):
        return sa.type_coerce(sa.cast(column, sa.Numeric), sa.types.NullType)
    if isinstance(source, sa.ARRAY):
        column = sa.func.to_json(column)
    elif isinstance(source, sa.DateTime) and source.timezone:
        column = sa.func.timezone("UTC", column)
    elif snapshot_type(source, dialect) in ("BOOLEAN", "INTEGER", "REAL", "BLOB"):
        return column
    # PostgreSQL can print what Python cannot hold: infinite dates, months, its extensions' types.
    return sa.cast(column, sa.Text)


def _without_domain(source: _Type) -> _Type:
    while isinstance(source, postgresql.DOMAIN):
        source = source.data_type
    return source
