"""SQLite as an engine: its budgets, and the choice between the quick path and a sandbox."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import cast

import apsw

from sql_env.errors import DataError
from sql_env.server.blocking import may_block
from sql_env.server.engines.contract import (
    Database,
    Engine,
    ScratchDatabase,
    Source,
    check_version,
    file_version,
    first_bytes,
    snapshot_time_in,
)
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import DEFAULT_NOW, Budget, Limits, check_length
from sql_env.server.engines.result import Changes, Excerpt, QueryError, Result, Row
from sql_env.server.engines.schema import Table
from sql_env.server.engines.sqlite import quick, sandbox, survey
from sql_env.server.engines.sqlite.connection import (
    HEADER,
    SNAPSHOT_INDEXES,
    StoppedAt,
    add_missing_collations,
    collated_definitions,
    connect,
    in_memory,
    missing_collations,
    virtual_tables,
)
from sql_env.server.engines.sqlite.quoted_names import as_written, with_strict_names
from sql_env.server.engines.sqlite.scratch import SQLiteScratch, empty_image
from sql_env.server.engines.sqlite.worker import SandboxJob

_STEPS_PER_BYTE = 100
_GOLD_MULTIPLE = 20
_SCAN_BYTES_PER_SECOND = 100_000_000
_BRIEF_BYTES = 1_000_000
_MOST_REINDEXED_BYTES = 100_000_000
_COLLATED_INDEXES = """
SELECT t.name, upper(coll) FROM sqlite_master t, pragma_index_list(t.name) i,
    pragma_index_xinfo(i.name) WHERE t.type = 'table' AND t.rootpage > 0
"""

_files = quick.Connections(200)  # Each holds a file descriptor.
_images = quick.Connections(500)  # Each holds about 60 kB.
_variants = quick.Connections(500, swaps=True)


class SQLite(Engine):
    """Opens SQLite files, and their content as bytes."""

    name = "SQLite"
    dialect = "sqlite"
    suffixes = (".sqlite", ".db")

    json_separator = ","
    has_bare_columns = True
    nulls_sort_first = True
    has_case_blind_columns = True
    dividing_by_zero_fails = False
    has_date_types = False
    single_float_types = ()
    has_double_quoted_strings = True

    @property
    def version(self) -> str:
        return apsw.sqlite_lib_version()

    def check_file(self, path: Path) -> None:
        start = first_bytes(path)
        if start.startswith(HEADER):
            return
        if not start:
            cause = "the file is empty"
        elif start.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer, which `git lfs pull` replaces with the database"
        elif path.suffix.lower() == ".sql":
            cause = (
                "`sql-env data import` makes one from a SQLite dump or a server's URL. "
                'To name a PostgreSQL dump as it is, a task needs "engine": "postgres"'
            )
        else:
            cause = "`sql-env data import` makes one from CSV files or another database"
        raise DataError(f"{path} is not a SQLite database: {cause}")

    def snapshot_time(self, path: Path) -> datetime | None:
        with suppress(OSError, DataError, apsw.Error), closing(connect(path)) as connection:
            return snapshot_time_in(str(name) for (name,) in connection.execute(SNAPSHOT_INDEXES))
        return None

    def open(
        self, source: Source, limits: Limits | None = None, now: datetime = DEFAULT_NOW
    ) -> Database:
        source = _with_sound_indexes(source) if isinstance(source, Path) else source
        return SQLiteDatabase(self, source, limits or Limits(), now)

    def source_of(self, script: str, now: datetime) -> bytes:
        from sql_env.server.engines.sqlite.writer import script_image  # It is slow to import.

        may_block()
        with StoppedAt(now):
            return script_image(script)

    def name_text(self, name: str) -> str:
        return name if _can_be_bare(name) else quote(name)


class SQLiteDatabase(Database):
    """Small queries run in this process, and all others in a sandbox."""

    def __init__(self, engine: Engine, source: Source, limits: Limits, now: datetime) -> None:
        self.engine = engine
        self.source = source
        self.limits = limits
        self.now = now
        self._version = () if isinstance(source, bytes) else file_version(source)
        self.size = len(source) if isinstance(source, bytes) else source.stat().st_size
        self._connections = _images if isinstance(source, bytes) else _files
        self._original: SQLiteDatabase | None = None
        self._has_virtual_tables: bool | None = None
        self._stall_seconds = limits.cpu_seconds / 10 + self.size / _SCAN_BYTES_PER_SECOND
        self._empty_image: bytes | None = None
        self.budget = Budget(limits.vm_steps + _STEPS_PER_BYTE * self.size, limits.cpu_seconds)
        self.trusted_budget = Budget(
            _GOLD_MULTIPLE * self.budget.steps,
            3 * limits.cpu_seconds + self._stall_seconds,
            trusted=True,
        )

    def budget_beside(self, gold: Result | Changes) -> Budget:
        # Whether a small gold needed a sandbox depends on the load, so its cost must not count.
        steps = gold.steps if gold.steps > quick.MAX_STEPS else 0
        return Budget(
            max(self.budget.steps, _GOLD_MULTIPLE * steps),
            max(self.budget.seconds, 5 * gold.seconds),
        )

    def run(self, sql: str, budget: Budget | None = None, excerpt: Excerpt | None = None) -> Result:
        result = cast(Result, self._execute(sql, budget or self.budget, excerpt, writes=False))
        if '"' in sql and "`" in "".join(result.columns):
            return replace(result, columns=tuple(as_written(c, sql) for c in result.columns))
        return result

    def write(self, sql: str, budget: Budget | None = None) -> Changes:
        return cast(Changes, self._execute(sql, budget or self.budget, None, writes=True))

    def digest(self, sql: str, budget: Budget, function: Callable[[Result], str]) -> str:
        try:
            return cast(str, sandbox.run(replace(self._job(sql, budget), digest=function)))
        finally:
            self._check_unchanged()

    def _execute(self, sql: str, budget: Budget, excerpt: Excerpt | None, writes: bool) -> object:
        """Run a query or a write on the quick path, or else in a sandbox."""
        check_length(sql, self.limits, budget)
        strict = _strict(sql)
        try:
            outcome = self._run_quickly(strict, budget, writes)
            if outcome is None:
                return sandbox.run(replace(self._job(strict, budget, excerpt), writes=writes))
            if excerpt and isinstance(outcome, Result) and len(outcome.rows) > excerpt.rows:
                rows, left_out = excerpt.take(outcome.rows, len(outcome.columns))
                return Result(outcome.columns, rows, left_out=left_out)
            return outcome
        except QueryError as error:
            raise QueryError(error.kind, as_written(error.message, sql)) from None
        finally:
            self._check_unchanged()

    def _run_quickly(self, sql: str, budget: Budget, writes: bool) -> Result | Changes | None:
        if self.size > quick.MAX_DATABASE_BYTES or not quick.compiles_briefly(sql):
            return None
        owner = self._original or self
        with StoppedAt(self.now):
            return self._connections.run(owner, self.source, sql, self.limits, budget, writes)

    def _job(self, sql: str, budget: Budget, excerpt: Excerpt | None = None) -> SandboxJob:
        return SandboxJob(
            self.source, sql, self.limits, budget, self.now, self._stall_seconds, excerpt
        )

    def _check_unchanged(self) -> None:
        """Check after each read, whose rows and error are void if the file has changed."""
        check_version(self.source, self._version)

    @contextmanager
    def _connected(self) -> Iterator[apsw.Connection]:
        try:
            with closing(connect(self.source)) as connection, StoppedAt(self.now):
                yield connection
        finally:
            self._check_unchanged()

    def fingerprint(self) -> str:
        if isinstance(self.source, bytes):
            return hashlib.sha256(self.source).hexdigest()
        digest = hashlib.sha256()
        for path in filter(Path.exists, (self.source, Path(f"{self.source}-wal"))):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        self._check_unchanged()
        return digest.hexdigest()

    def read_schema(self) -> tuple[Table, ...]:
        with self._connected() as connection:
            return tuple(map(self.counted, survey.read_schema(connection)))

    def sample(self, table: Table, count: int, value_chars: int) -> list[Row]:
        if self.size > _BRIEF_BYTES:
            may_block()
        with self._connected() as connection:
            return survey.sample(connection, table, count, value_chars)

    def empty_copy(self, longest_value: int = 0) -> ScratchDatabase:
        if self._empty_image is None:
            with self._connected() as connection:
                image = empty_image(connection)
            self._empty_image = image
        return SQLiteScratch(self._empty_image, self.open_snapshot, longest_value, self.now)

    def open_snapshot(self, source: Source) -> Database:
        snapshot = SQLiteDatabase(self.engine, source, self.limits, self.now)
        if self._has_virtual_tables is None:
            with closing(connect(source)) as connection:
                self._has_virtual_tables = bool(virtual_tables(connection))
        if not self._has_virtual_tables:  # One keeps data of its own between queries.
            snapshot._connections, snapshot._original = _variants, self
        return snapshot


def _strict(sql: str) -> str:
    """Keep a text's double-quoted names from running as strings."""
    if '"' not in sql:
        return sql
    if not quick.compiles_briefly(sql):
        may_block()
    return with_strict_names(sql)


def _with_sound_indexes(path: Path) -> Source:
    """Return the file, or a copy in memory if its indexes must be sorted again.

    An index misses rows if a missing collation sorted it in another order than the stand-in does.
    """
    with closing(connect(path)) as file:
        definitions = collated_definitions(file)
        if not (missing := missing_collations(definitions)):
            return path
        may_block()
        indexes = [row for row in file.execute(_COLLATED_INDEXES).fetchall() if row[1] in missing]
        if all(_is_sound(file, str(table)) for table in {table for table, _ in indexes}):
            return path
        if path.stat().st_size <= _MOST_REINDEXED_BYTES:
            with closing(in_memory()) as copy, suppress(apsw.SQLError):
                copy.pragma("page_size", file.pragma("page_size"))
                with copy.backup("main", file, "main") as backup:
                    backup.step()
                add_missing_collations(copy, definitions)
                for collation in missing:
                    copy.execute(f"REINDEX {quote(collation)}")
                image = copy.serialize("main")
                return image[:18] + b"\x01\x01" + image[20:]  # These bytes say that it has no log.
    raise DataError(
        f"{path.name} has an index in the order of a collation that only its own program "
        "has, so queries would miss rows. Drop that index in a copy of the file"
    )


def _is_sound(file: apsw.Connection, table: str) -> bool:
    """Check a table's indexes. Its CHECKs may call functions that only its own program has."""
    file.pragma("ignore_check_constraints", True)
    with suppress(apsw.SQLError):
        return file.execute(f"PRAGMA integrity_check({quote(table)})").get == "ok"
    return False


@lru_cache(maxsize=20_000)
def _can_be_bare(name: str) -> bool:
    """Many of SQLite's keywords also work as names, so SQLite itself is asked."""
    if not re.fullmatch(r"[^\W\d]\w*", name):
        return False
    if name.upper() not in apsw.keywords:
        return name.upper() not in ("TRUE", "FALSE")
    with closing(in_memory()) as probe, suppress(apsw.SQLError):
        return probe.execute(f"SELECT {name} FROM (SELECT 'bare' AS {quote(name)})").get == "bare"
    return False
