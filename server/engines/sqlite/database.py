"""A SQLite database: its budgets, and the choice between the quick lane and a sandbox."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import cast

import apsw

from sql_env.server.blocking import may_block
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database, Engine, ScratchDatabase, Source
from sql_env.server.engines.excerpt import Excerpt
from sql_env.server.engines.limits import Budget, Limits, check_length
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.engines.schema import Table
from sql_env.server.engines.sqlite import quick, sandbox, survey
from sql_env.server.engines.sqlite.clock import StoppedAt
from sql_env.server.engines.sqlite.connection import connect, virtual_tables
from sql_env.server.engines.sqlite.quoted_names import as_written, with_strict_names
from sql_env.server.engines.sqlite.scratch import SQLiteScratch, empty_image
from sql_env.server.engines.sqlite.worker import Job
from sql_env.server.engines.version import check_version, file_version

_STEPS_PER_BYTE = 100
_GOLD_MULTIPLE = 20
_SCAN_BYTES_PER_SECOND = 100_000_000
_BRIEF_BYTES = 1_000_000

_files = quick.Lanes(200)  # Each holds a file descriptor.
_images = quick.Lanes(500)  # Each holds about 60 kB.
_reels = quick.Lanes(500, reels=True)


class SQLiteDatabase(Database):
    """Small queries run in this process, and all others in a sandbox."""

    def __init__(self, engine: Engine, source: Source, limits: Limits, now: datetime) -> None:
        self.engine = engine
        self.source = source
        self.limits = limits
        self.now = now
        self._version = () if isinstance(source, bytes) else file_version(source)
        self.size = len(source) if isinstance(source, bytes) else source.stat().st_size
        self._lanes = _images if isinstance(source, bytes) else _files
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
        budget = budget or self.budget
        strict = self._strict(sql, budget)
        try:
            result = self._run(strict, budget, excerpt)
            if strict != sql and "`" in "".join(result.columns):
                return replace(result, columns=tuple(as_written(c, sql) for c in result.columns))
            return result
        except QueryError as error:
            raise QueryError(error.kind, as_written(error.message, sql)) from None
        finally:
            self._check_unchanged()

    def write(self, sql: str, budget: Budget | None = None) -> Changes:
        budget = budget or self.budget
        sql = self._strict(sql, budget)
        try:
            changes = self._run_quickly(sql, budget, writes=True)
            return cast(
                Changes, changes or sandbox.run(replace(self._job(sql, budget), writes=True))
            )
        finally:
            self._check_unchanged()

    def digest(self, sql: str, budget: Budget, function: Callable[[Result], str]) -> str:
        try:
            return cast(str, sandbox.run(replace(self._job(sql, budget), digest=function)))
        finally:
            self._check_unchanged()

    def _strict(self, sql: str, budget: Budget) -> str:
        """Refuse a text that is too long, and keep its quoted names from running as strings."""
        check_length(sql, self.limits, budget)
        if '"' not in sql:
            return sql
        if not quick.compiles_briefly(sql):
            may_block()
        return with_strict_names(sql)

    def _job(self, sql: str, budget: Budget, excerpt: Excerpt | None = None) -> Job:
        return Job(self.source, sql, self.limits, budget, self.now, self._stall_seconds, excerpt)

    def _check_unchanged(self) -> None:
        """Called after a read, as neither its rows nor its error count if the file has changed."""
        check_version(self.source, self._version)

    @contextmanager
    def _connected(self) -> Iterator[apsw.Connection]:
        try:
            with closing(connect(self.source)) as connection:
                yield connection
        finally:
            self._check_unchanged()

    def _run(self, sql: str, budget: Budget, excerpt: Excerpt | None) -> Result:
        result = self._run_quickly(sql, budget, writes=False)
        if not isinstance(result, Result):
            return cast(Result, sandbox.run(self._job(sql, budget, excerpt)))
        if excerpt is None or len(result.rows) <= excerpt.rows:
            return result
        rows, left_out = excerpt.take(result.rows, len(result.columns))
        return Result(result.columns, rows, left_out=left_out)

    def _run_quickly(self, sql: str, budget: Budget, writes: bool) -> Result | Changes | None:
        if self.size > quick.MAX_DATABASE_BYTES or not quick.compiles_briefly(sql):
            return None
        owner = self._original or self
        with StoppedAt(self.now):
            return self._lanes.run(owner, self.source, sql, self.limits, budget, writes)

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
            snapshot._lanes, snapshot._original = _reels, self
        return snapshot
