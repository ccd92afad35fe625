"""A database that SQLAlchemy can reflect, read in one transaction."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import SAWarning, SQLAlchemyError

from sql_env.errors import UsageError
from sql_env.server.engines.external import session
from sql_env.server.engines.external.flows import Flow
from sql_env.server.engines.external.types import (
    decimal_type,
    may_overflow,
    selected,
    snapshot_type,
    whole_number_type,
)
from sql_env.server.engines.external.url import failure
from sql_env.server.engines.schema import Column, Table, reflect_table

_NAMES = {"postgresql": "PostgreSQL", "mysql": "MySQL", "mariadb": "MariaDB", "sqlite": None}


class Server:
    """A `SourceDatabase` behind a SQLAlchemy connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection, self._dialect = connection, connection.dialect.name
        session.begin_consistent_read(connection)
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
        if not schema and self._dialect in session.MYSQL:
            raise UsageError("The URL names no database. End it with /NAME, or give a --schema")
        return self._inspector.get_table_names(self._named(schema))

    def views(self, schema: str) -> Sequence[str]:
        return session.view_names(self._inspector, self._named(schema))

    def partitions(self, schema: str) -> Collection[str]:
        return session.partition_names(self._connection, schema)

    def declared(self, schema: str, name: str) -> Table:
        """Reflect a table with the server's own types."""
        table = reflect_table(self._inspector, name, self._named(schema))
        if self._dialect == "postgresql":
            table = session.with_partition_keys(self._connection, table, schema)
        return table

    def reflect(self, schema: str, name: str) -> Table:
        table = self.declared(schema, name)
        columns = (replace(c, type=self._type(schema, name, c)) for c in table.columns)
        return replace(table, columns=tuple(columns))

    def flows(self, schema: str, names: Collection[str]) -> Iterable[Flow]:
        return session.flows(self._connection, self._inspector, self._named(schema), names)

    def comment(self, schema: str, name: str) -> str | None:
        if not self._connection.dialect.supports_comments:
            return None
        text = self._inspector.get_table_comment(name, self._named(schema))["text"]
        return None if text == "VIEW" else text  # MySQL's comment on every view.

    def case_blind(self, schema: str, table: Table) -> Collection[str]:
        rows = sa.table(table.name, schema=self._named(schema))
        return session.case_blind_columns(self._connection, rows, table)

    def batches(self, schema: str, table: Table, size: int) -> Iterator[Sequence[Sequence[object]]]:
        query = sa.select(
            *(selected(c.name, c.reflected_type, self._dialect).label(None) for c in table.columns)
        ).select_from(sa.table(table.name, schema=self._named(schema)))
        return self._connection.execute(query, execution_options={"yield_per": size}).partitions()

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
