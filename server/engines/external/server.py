"""A database that SQLAlchemy can reflect, read in one transaction. No error shows its password."""

import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib import parse

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError, SAWarning, SQLAlchemyError

from sql_env.errors import DataError, UsageError
from sql_env.server.engines.external.source import (
    decimal_type,
    may_overflow,
    selected,
    snapshot_type,
    whole_number_type,
)
from sql_env.server.engines.external.stand_ins import Flow, query_flows, table_flows, trigger_flows
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.schema import Column, Table, reflect_table, with_partition_keys

_MYSQL = ("mysql", "mariadb")
_TRIGGERS = """
SELECT DISTINCT relname, prosrc FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal
"""
# A child table has its parent's columns, and a built-in trigger fills a column for text search.
_OTHER_FLOWS = r"""
SELECT p.relname, attname, c.relname, attname FROM pg_inherits
JOIN pg_class p ON p.oid = inhparent JOIN pg_class c ON c.oid = inhrelid AND NOT c.relispartition
JOIN pg_attribute ON attrelid = inhparent AND attnum > 0
UNION SELECT relname, source, relname, arguments[1] FROM pg_trigger
JOIN pg_class c ON c.oid = tgrelid
JOIN pg_proc p ON p.oid = tgfoid AND proname ~ '^tsvector_update_trigger',
string_to_array(encode(tgargs, 'escape'), E'\\000') AS arguments, unnest(arguments[3:]) AS source
"""

_CONNECT_SECONDS = 10
_SECRET_OPTION = re.compile(r"pass|pwd|secret|token|key|credential|connect$", re.IGNORECASE)
_MALFORMED = (
    "The source is not a valid database URL, such as postgresql://user:password@host:5432/name. "
    "In a password, write @ as %40"
)

_NAMES = {"postgresql": "PostgreSQL", "mysql": "MySQL", "mariadb": "MariaDB", "sqlite": None}


class Server:
    """A `SourceDatabase` behind a SQLAlchemy connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection, self._dialect = connection, connection.dialect.name
        self._begin_consistent_read()
        self._inspector = sa.inspect(connection)
        self.other_engine = _NAMES.get(self._dialect, self._dialect)
        self.default_schema = self._inspector.default_schema_name or ""

    def schemas(self) -> Sequence[str]:
        return self._inspector.get_schema_names()

    def own_schemas(self) -> Sequence[str]:
        if self._dialect != "postgresql":  # In MySQL, each schema is another database.
            return []
        return [name for name in self.schemas() if name != "information_schema"]

    def tables(self, schema: str) -> Sequence[str]:
        if not schema and self._dialect in _MYSQL:
            raise UsageError("The URL names no database. End it with /NAME, or give a --schema")
        return self._inspector.get_table_names(self._named(schema))

    def views(self, schema: str) -> Sequence[str]:
        return _view_names(self._inspector, self._named(schema))

    def partitions(self, schema: str) -> Collection[str]:
        if self._dialect != "postgresql":
            return set()
        query = sa.text(
            "SELECT relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE relispartition AND nspname = :schema"
        )
        return set(self._connection.scalars(query, {"schema": schema}))

    def declared(self, schema: str, name: str) -> Table:
        """Reflect a table with the server's own types."""
        table = reflect_table(self._inspector, name, self._named(schema))
        if self._dialect == "postgresql":
            table = with_partition_keys(self._connection, table, schema)
        return table

    def reflect(self, schema: str, name: str) -> Table:
        table = self.declared(schema, name)
        columns = (replace(c, type=self._type(schema, name, c)) for c in table.columns)
        return replace(table, columns=tuple(columns))

    def flows(self, schema: str, names: Collection[str]) -> Iterable[Flow]:
        return flows(self._connection, self._inspector, self._named(schema), names)

    def comment(self, schema: str, name: str) -> str | None:
        if not self._connection.dialect.supports_comments:
            return None
        text = self._inspector.get_table_comment(name, self._named(schema))["text"]
        return None if text == "VIEW" else text  # MySQL's comment on every view.

    def case_blind(self, schema: str, table: Table) -> Collection[str]:
        rows = sa.table(table.name, schema=self._named(schema))
        if self._dialect in _MYSQL:  # Reflection omits a collation that is the table's own.
            query = sa.text(
                "SELECT column_name FROM information_schema.columns WHERE table_name = :name AND "
                "table_schema = coalesce(:schema, database()) AND right(collation_name, 3) = '_ci'"
            )
            return list(self._connection.scalars(query, {"name": rows.name, "schema": rows.schema}))
        if self._dialect == "sqlite":
            return [c.name for c in table.columns if _ignores_case(self._connection, rows, c.name)]
        # SQLAlchemy 2.0.0 has no class for CITEXT, and `_CI_` marks SQL Server's collations.
        return [
            column.name
            for column in table.columns
            if type(column.reflected_type).__name__ == "CITEXT"
            or "_CI_" in (getattr(column.reflected_type, "collation", None) or "")
        ]

    def batches(self, schema: str, table: Table, size: int) -> Iterator[Sequence[Sequence[object]]]:
        query = sa.select(
            *(selected(c.name, c.reflected_type, self._dialect).label(None) for c in table.columns)
        ).select_from(sa.table(table.name, schema=self._named(schema)))
        return self._connection.execute(query, execution_options={"yield_per": size}).partitions()

    def _begin_consistent_read(self) -> None:
        """Read every table as of one instant, so that keys agree while others write."""
        if self._dialect == "postgresql":
            self._connection.execution_options(isolation_level="REPEATABLE READ")
            self._connection.exec_driver_sql("SET TRANSACTION READ ONLY")
            self._connection.exec_driver_sql("SET LOCAL DateStyle = ISO")
        elif self._dialect in _MYSQL:
            self._connection.execution_options(isolation_level="REPEATABLE READ")
            # A TIMESTAMP is shown in the session's zone.
            self._connection.exec_driver_sql("SET time_zone = '+00:00'")
            self._connection.exec_driver_sql(
                "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"
            )

    def _named(self, schema: str) -> str | None:
        return None if schema == self.default_schema else schema

    def _type(self, schema: str, table: str, column: Column) -> str:
        declared = snapshot_type(column.reflected_type, self._dialect)
        if declared not in ("INTEGER", "REAL") or not may_overflow(column.reflected_type):
            return declared
        value = selected(column.name, column.reflected_type, self._dialect)
        size: sa.ColumnElement[Any] = sa.func.abs(value, type_=sa.types.NullType)
        query = sa.select(sa.func.max(size)).select_from(
            sa.table(table, schema=self._named(schema))
        )
        if declared == "REAL":  # NaN and Infinity have no digits to lose.
            largest = self._connection.scalar(query.where(size < sa.literal_column("1e99")))
            return decimal_type(f"{table}.{column.name}", largest or 0)
        largest = self._connection.scalar(query)
        return whole_number_type(f"{table}.{column.name}", largest or 0)


@contextmanager
def open_server(engine: sa.Engine) -> Iterator[Server]:
    try:
        connection = engine.connect()
    except Exception as error:  # A driver may raise anything at an option that it does not know.
        raise failure(engine.url, error) from None
    try:
        with connection, warnings.catch_warnings():
            # It warns of types that it does not know, and those are copied as text.
            warnings.simplefilter("ignore", SAWarning)
            yield Server(connection)
    except SQLAlchemyError as error:
        raise failure(engine.url, error) from None


def may_hold_password(text: str) -> bool:
    """Tell a URL or a connection string, even a mistyped one, from a path that is safe to show."""
    return bool(re.search(r"://|:.*@|(password|pwd)\s*=", text, re.IGNORECASE | re.DOTALL))


def parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text.strip())
    except (ArgumentError, ValueError):
        raise UsageError(_MALFORMED) from None
    # After a bare @, the rest of a password would be taken for the host, and be shown as one.
    if url.password is not None and text.split(":", 2)[2].count("@") > 1:
        raise UsageError(_MALFORMED)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.drivername == "postgresql+psycopg" and "connect_timeout" not in url.query:
        url = url.update_query_dict({"connect_timeout": str(_CONNECT_SECONDS)})
    return url


def create_engine(url: sa.URL) -> sa.Engine:
    try:
        return sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True)
    except NoSuchModuleError:
        raise UsageError(
            f"SQLAlchemy has no dialect for {url.drivername}://. Check the spelling, or install one"
        ) from None
    except ImportError as error:
        remedy = (
            "Install the `postgres` extra: uv sync --extra postgres"
            if url.drivername == "postgresql+psycopg"
            else "Install it, or name another driver in the URL, as in mysql+pymysql://"
        )
        raise UsageError(
            f"{url.get_backend_name()} needs the driver {error.name or url.get_driver_name()}, "
            f"which is not installed. {remedy}"
        ) from None
    except (ArgumentError, ValueError) as error:
        raise failure(url, error) from None


def failure(url: sa.URL, error: Exception) -> DataError:
    """Describe a driver's error. Raise it `from None`: the original may quote the password."""
    cause = str(error.orig if isinstance(error, DBAPIError) else error)
    for secret in sorted(_secrets(url), key=len, reverse=True):
        cause = cause.replace(secret, "***")
    place = sa.URL.create(
        url.get_backend_name(), host=url.host, port=url.port, database=url.database
    )
    return DataError(f"Cannot read {place}: {' '.join(cause.split())}")


def _secrets(url: sa.URL) -> set[str]:
    secrets = [url.password, os.environ.get("PGPASSWORD")]
    for option, values in url.query.items():
        if _SECRET_OPTION.search(option):
            secrets += [values] if isinstance(values, str) else values
    return {
        spelling
        for secret in filter(None, secrets)
        for spelling in (secret, parse.quote(secret, safe=""), parse.quote_plus(secret))
    }


def flows(
    connection: sa.Connection, inspector: sa.Inspector, schema: str | None, names: Collection[str]
) -> Iterator[Flow]:
    """Yield what the columns of these tables and views are made from, and perhaps of others."""
    dialect, run = connection.dialect.name, connection.exec_driver_sql

    def columns_of(table: str) -> list[str]:
        for each in (schema, *inspector.get_schema_names()):
            with suppress(sa.exc.NoSuchTableError):
                return [column["name"] for column in inspector.get_columns(table, each)]
        return []

    if dialect == "sqlite":
        for kind, table, sql in run("SELECT type, tbl_name, sql FROM sqlite_master").all():
            if kind == "trigger":
                yield from trigger_flows(table, sql, dialect, columns_of)
            elif kind == "table":
                yield from table_flows(table, sql, dialect)
            elif kind == "view" and table in names:
                yield from query_flows(table, sql, dialect)
        return
    parsed_as = "postgres" if dialect == "postgresql" else "mysql" * (dialect in _MYSQL)
    views = _view_names(inspector, schema)
    for name in names:
        for column in inspector.get_columns(name, schema):
            if formula := column.get("computed", {}).get("sqltext"):
                sql = f"SELECT {formula} AS {quote(column['name'])}"
                yield from query_flows(name, sql, parsed_as)
        if name in views:
            with suppress(sa.exc.NoSuchTableError):  # A foreign table has no definition.
                sql = inspector.get_view_definition(name, schema)
                yield from query_flows(name, sql or "", parsed_as)
    if dialect == "postgresql":
        for table, body in run(_TRIGGERS).all():
            yield from trigger_flows(table, body, parsed_as, columns_of)
        for row in run(_OTHER_FLOWS):
            yield (row[0].lower(), row[1].lower()), (row[2].lower(), row[3].lower())


def _view_names(inspector: sa.Inspector, schema: str | None) -> list[str]:
    names = inspector.get_view_names(schema)
    if inspector.dialect.name == "postgresql":
        assert isinstance(inspector, postgresql.base.PGInspector)
        foreign = inspector.get_foreign_table_names(schema)
        return names + inspector.get_materialized_view_names(schema) + foreign
    return names


def _ignores_case(connection: sa.Connection, rows: sa.TableClause, column: str) -> bool:
    """SQLite lists no collations, but a value takes that of a column that it joins."""
    nothing: sa.Select = sa.select(sa.column(column).label("x")).select_from(rows).where(sa.false())
    joined = sa.union_all(nothing, sa.select(sa.literal("a"))).subquery()
    return bool(connection.scalar(sa.select(joined.c.x == "A")))
