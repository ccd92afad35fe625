"""An empty copy of a SQLite database, in memory, in which hidden variants are tried."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from itertools import islice
from typing import TypeVar

import apsw

from sql_env.server.engines.contract import (
    SCRATCH_ROWS,
    Database,
    ScratchDatabase,
    TableRows,
    scratch_value_bytes,
)
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.result import Changes, QueryError, Result, Row
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.engines.sqlite.connection import (
    StoppedAt,
    SwappableDatabaseFile,
    add_missing_collations,
    collated_definitions,
    connect,
    in_memory,
    virtual_tables,
)
from sql_env.server.engines.sqlite.dry_run import DryRun
from sql_env.server.engines.sqlite.statement import run_statement

T = TypeVar("T")

_CHECK_EVERY = 10_000
_MAX_STEPS = 500_000


class SQLiteScratch(ScratchDatabase):
    """One connection serves every set of rows, so that each query is compiled once."""

    def __init__(
        self, empty: bytes, open_image: Callable[[bytes], Database], longest: int, now: datetime
    ) -> None:
        self._now = now
        self._value_bytes = scratch_value_bytes(longest)
        self._open_image = open_image
        self._steps = 0
        self._connection = connection = in_memory(cached_statements=500)
        # A copy, because a deserialized database would not serialize its uncommitted rows.
        with closing(in_memory()) as source:
            source.deserialize("main", empty)
            with connection.backup("main", source, "main") as backup:
                backup.step()
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
        # This loads the schema before values are limited, as a definition may be longer than one.
        add_missing_collations(connection, collated_definitions(connection))
        connection.set_progress_handler(self._is_over_budget, _CHECK_EVERY)
        self._has_virtual_tables = False
        self._file = SwappableDatabaseFile(empty)
        self._reversed: apsw.Connection | None = None
        """A second connection, on `_file`. Reversing the first would recompile every query."""

    def _is_over_budget(self) -> bool:
        self._steps += _CHECK_EVERY
        return self._steps > _MAX_STEPS

    def close(self) -> None:
        self._connection.close()
        if self._reversed:
            self._reversed.close()

    @contextmanager
    def holding(self, rows: TableRows) -> Iterator[bool]:
        self._steps = -10 * _MAX_STEPS  # Loading has a larger budget than a query.
        self._connection.execute("BEGIN")
        try:
            loaded = [self._load(table, own) for table, own in rows.items() if own]
            self._connection.execute("SAVEPOINT loaded")  # Full-text tables then write their index.
            yield all(loaded)
        finally:
            self._steps = 0
            if self._connection.in_transaction:
                self._connection.execute("ROLLBACK")

    def _load(self, table: str, rows: Sequence[Row]) -> bool:
        connection = self._connection
        insert = f"INSERT OR IGNORE INTO {quote(table)} VALUES ({', '.join('?' * len(rows[0]))})"
        before, waiting = connection.total_changes(), iter(rows)
        # An index or a generated column may fail on a row. The next try goes on after that row.
        for _ in rows:
            with suppress(apsw.Error):
                connection.executemany(insert, waiting)
                break
        return connection.total_changes() - before >= len(rows)  # A virtual table adds its own.

    def columns_read(self, sql: str) -> list[ColumnRef]:
        found: dict[ColumnRef, None] = {}

        def note(action: int, table: str | None, column: str | None, *_: object) -> int:
            if action == apsw.SQLITE_READ:
                found[str(table).lower(), str(column).lower()] = None
            return apsw.SQLITE_OK

        self._connection.authorizer = note
        try:
            self.run(sql)
        finally:
            self._connection.authorizer = None
        return list(found)

    def snapshot(self, *, compress: bool = True) -> Database:
        image = self._connection.serialize("main")
        # Compression saves three quarters, so that all of Spider train fits in the default cache.
        return self._open_image(zlib.compress(image, 1) if compress else image)

    def run(self, sql: str) -> Result:
        return self._run(self._connection, sql)

    def run_reversed(self, sql: str) -> Result:
        self._file.image = self._connection.serialize("main")
        if self._reversed and self._has_virtual_tables:
            self._reversed.close()  # A virtual table keeps data of its own between queries.
            self._reversed = None
        if self._reversed is None:
            self._reversed = connect(self._file, cached_statements=4)
            self._reversed.pragma("reverse_unordered_selects", True)
            self._reversed.set_progress_handler(self._is_over_budget, _CHECK_EVERY)
            self._has_virtual_tables = bool(virtual_tables(self._reversed))
        return self._run(self._reversed, sql)

    def write(self, sql: str, *, reverse: bool = False) -> Changes:
        with closing(connect(self._connection.serialize("main"), writes=True)) as connection:
            connection.pragma("reverse_unordered_selects", reverse)
            connection.set_progress_handler(self._is_over_budget, _CHECK_EVERY)
            dry_run = DryRun(connection, Limits(max_result_rows=SCRATCH_ROWS))
            return self._budgeted(connection, lambda: dry_run.run(sql))

    def _run(self, connection: apsw.Connection, sql: str) -> Result:
        return self._budgeted(connection, lambda: run_statement(connection, sql, _few_rows))

    def _budgeted(self, connection: apsw.Connection, work: Callable[[], T]) -> T:
        self._steps = 0
        usual = connection.limit(apsw.SQLITE_LIMIT_LENGTH, self._value_bytes)
        try:
            with StoppedAt(self._now):
                return work()
        except (apsw.Error, UnicodeError) as error:
            if isinstance(error, apsw.NoMemError):
                raise MemoryError from error
            raise QueryError("sql", str(error)) from error
        finally:
            connection.limit(apsw.SQLITE_LIMIT_LENGTH, usual)


def empty_image(real: apsw.Connection) -> bytes:
    """Serialize a database with the same tables, indexes, triggers and views, and no rows."""
    definitions = real.execute(
        "SELECT type, name, sql FROM sqlite_master"
        " WHERE sql IS NOT NULL AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
    ).fetchall()
    with closing(in_memory()) as empty:
        empty.execute("PRAGMA page_size = 512")
        empty.execute("PRAGMA user_version = 1")  # A database with no page cannot be serialized.
        add_missing_collations(empty, (str(sql) for _, _, sql in definitions))
        for kind, name, sql in definitions:
            try:
                empty.execute(str(sql))
            except apsw.SQLError:
                # A constraint may call a function that only the database's own program has.
                with suppress(apsw.SQLError):  # A virtual table has made its shadow tables.
                    if kind == "table":
                        empty.execute(_without_constraints(real, str(name)))
        return empty.serialize("main")


def _without_constraints(real: apsw.Connection, table: str) -> str:
    columns = real.execute("SELECT name, type FROM pragma_table_info(?)", [table])
    listed = ", ".join(f"{quote(str(name))} {kind!s}" for name, kind in columns)
    return f"CREATE TABLE {quote(table)} ({listed})"


def _few_rows(rows: Iterator[Row], width: int) -> list[Row]:
    taken = list(islice(rows, SCRATCH_ROWS))
    if len(taken) == SCRATCH_ROWS:
        raise QueryError("limit", "The result has too many rows for a variant.")
    return taken
