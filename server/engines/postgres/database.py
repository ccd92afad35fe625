"""A PostgreSQL database, its hidden variants and its empty copies, and which copy runs what.

A variant's rows stay in this process, and go to the server with each query.
"""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypeVar

from psycopg import errors

from sql_env.server.blocking import may_block
from sql_env.server.engines.contract import (
    SCRATCH_ROWS,
    Database,
    Engine,
    ScratchDatabase,
    Source,
    TableRows,
    scratch_value_bytes,
)
from sql_env.server.engines.limits import Budget, Limits, check_length
from sql_env.server.engines.postgres import writes
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.connection import Transaction, TransactionResult
from sql_env.server.engines.postgres.copies import (
    Copy,
    Origin,
    Use,
    rows_command,
    views_can_replace_tables,
)
from sql_env.server.engines.postgres.pool import POOL
from sql_env.server.engines.postgres.relations import (
    ANY_SIZE,
    Relation,
    columns_read,
    read_relations,
    reflect,
    sampling,
)
from sql_env.server.engines.postgres.statements import as_query, as_writes, statements_in
from sql_env.server.engines.postgres.wire import ServerQueryError, array_text, record_text
from sql_env.server.engines.postgres.writes import ChangeCollector
from sql_env.server.engines.result import Changes, Excerpt, QueryError, Result, Row
from sql_env.server.engines.schema import ColumnRef, Table

T = TypeVar("T")
_HeldRows = Mapping[str, str]
"""A variant: for every table, by its name in lower case, its rows as the text of an array."""

_COPIES_FOR_WRITES = 4
_SECONDS_BEFORE_VACUUM = 0.5
_ROWS_BEFORE_VACUUM = 200
# What a variant's view raises if its setting has never been set, or is not set now.
_NOT_GIVEN = (errors.UndefinedObject.sqlstate, errors.InvalidTextRepresentation.sqlstate)

_BUDGET = Budget(0, seconds=0.5)
_PLANS_KEPT = 100

_SCAN_BYTES_PER_SECOND = 20_000_000


class Loaded:
    """Runs SQL on the right copy of one origin. A database and its variants share one.

    Threads may share one too.
    """

    def __init__(self, origin: Origin, limits: Limits, now: datetime) -> None:
        self.origin, self.limits, self.now = origin, limits, now
        self._copies: dict[Use, list[Copy]] = {}
        self._surveyed: tuple[list[Relation], bool] | None = None
        self._bloat = defaultdict[str, float](float)

    @property
    def relations(self) -> list[Relation]:
        return self._survey()[0]

    def inspect(self, work: Callable[[Session], T]) -> T:
        """Run our own SQL as the owner of the real rows."""
        copy = self._copies_for(Use.READ)[0]
        return POOL.retrying(copy, lambda: POOL.as_owner(copy, work))

    def query(
        self,
        sql: str,
        rows: _HeldRows | None,
        limits: Limits,
        budget: Budget,
        excerpt: Excerpt | None = None,
        plans_kept: int = 1,
    ) -> Result:
        """Run a query on a variant's rows, or on the real ones if `rows` is None."""
        job = Transaction([as_query(sql)], limits, budget, excerpt)
        if rows is None:
            outcome = self._shared(Use.READ, job)
        elif self._survey()[1]:
            outcome = self._on_views(sql, rows, replace(job, plans_kept=plans_kept))
        else:
            commands = [writes.REWIND, b"SET transaction_read_only = on", *job.commands]
            outcome = self._on_own_copy(rows, replace(job, commands=commands))
        if not outcome.results[-1].columns:
            raise QueryError("sql", "The query gives no columns: name some after SELECT.")
        return outcome.results[-1]

    def write(self, sql: str, rows: _HeldRows | None, limits: Limits, budget: Budget) -> Changes:
        """Find what a write would change in a variant's rows, or in the real ones."""
        statements, collector = as_writes(sql), ChangeCollector(self.relations, limits)
        commands = [
            writes.REWIND,
            b"DISCARD SEQUENCES",
            *statements,
            b"SET CONSTRAINTS ALL IMMEDIATE",
        ]
        job = Transaction(commands, limits, budget, Excerpt(1, 0), collector=collector)
        return collector.changes(self._on_own_copy(rows, job).seconds)

    def hold(self, rows: _HeldRows) -> dict[str, list[str]]:
        """Return the rows that each table's constraints allow, as PostgreSQL writes them."""
        names = _filled(rows)
        job = Transaction([], Limits(), Budget(0, self.limits.cpu_seconds))
        results = self._on_own_copy(rows, job).results[-len(names) :] if names else []
        return {
            name: [str(text) for (text,) in result.rows]
            for name, result in zip(names, results, strict=True)
        }

    def _copies_for(self, use: Use) -> list[Copy]:
        """Name the copies by their content, so that every process finds the same ones."""
        if not self._copies:
            may_block()
            name = hashlib.sha256(self.origin.fingerprint().encode()).hexdigest()[:20]
            copy = partial(Copy, self.origin, limits=self.limits, now=self.now)
            self._copies = {
                each: [copy(each, f"{each.value}{n}_{name}") for n in range(_COPIES_FOR_WRITES)]
                for each in Use
            }
        return self._copies[use]

    def _survey(self) -> tuple[list[Relation], bool]:
        """Read the tables and views once, and whether views can replace the tables."""
        if self._surveyed is None:
            self._surveyed = self.inspect(
                lambda s: (read_relations(s), views_can_replace_tables(s))
            )
        return self._surveyed

    def _shared(self, use: Use, job: Transaction) -> TransactionResult:
        copy = self._copies_for(use)[0]
        return POOL.retrying(copy, lambda: POOL.run(copy, job))

    def _on_views(self, sql: str, rows: _HeldRows, job: Transaction) -> TransactionResult:
        def given(tables: Sequence[str]) -> TransactionResult:
            commands = [*(rows_command(name, rows[name]) for name in tables), *job.commands]
            return self._shared(Use.VIEWS, replace(job, commands=commands))

        # Most queries name every table that they read, and the others need not be sent.
        text = sql.lower()
        named = [name for name in rows if name in text]
        try:
            return given(named)
        except ServerQueryError as error:
            if error.code not in _NOT_GIVEN or len(named) == len(rows):
                raise
        return given(list(rows))

    def _on_own_copy(self, rows: _HeldRows | None, job: Transaction) -> TransactionResult:
        """Run a job in a copy that it has to itself, once that holds a variant's rows.

        A job with no commands gives the rows that are held.
        """
        given = rows or {}
        empty = Use.BLANK if job.commands else Use.TRIAL
        copies = self._copies_for(Use.WRITE if rows is None else empty)

        def loading(*, is_clear: bool) -> Transaction:
            holds = (
                writes.insert_command(name, given[name], is_clear=is_clear, shows=not job.commands)
                for name in _filled(given)
            )
            return replace(job, commands=[*writes.CLEAR * is_clear, *holds, *job.commands])

        def work() -> TransactionResult:
            with POOL.alone(copies) as copy:
                started = time.monotonic()
                try:
                    return POOL.run(copy, loading(is_clear=False))
                except ServerQueryError as error:
                    if error.code != writes.NEEDS_CLEARING:
                        raise
                    return POOL.run(copy, loading(is_clear=True))
                finally:
                    if job.collector:
                        self._vacuum_if_bloated(
                            copy, job.collector.rows_written, time.monotonic() - started
                        )

        return POOL.retrying(copies[0], work)

    def _vacuum_if_bloated(self, copy: Copy, rows: int, seconds: float) -> None:
        """Undone rows stay on the disk, where they take room and sway the planner."""
        self._bloat[copy.name] += rows / _ROWS_BEFORE_VACUUM + seconds / _SECONDS_BEFORE_VACUUM
        if self._bloat[copy.name] >= 1:
            self._bloat[copy.name] = 0
            tables = ", ".join(each.full_name for each in self.relations if each.is_table)
            vacuum = f"VACUUM (INDEX_CLEANUP ON) {tables}".encode()
            command = writes.CLEAR[0] if copy.use is Use.BLANK else vacuum
            POOL.as_owner(copy, lambda owner: owner.execute(command))


class PostgresDatabase(Database):
    """A database in the cluster. PostgreSQL counts no steps, so a budget is only CPU time."""

    def __init__(
        self, engine: Engine, source: Source, loaded: Loaded, rows: _HeldRows | None = None
    ) -> None:
        """With `rows`, it is a variant of the loaded database."""
        self.engine, self.source, self.limits = engine, source, loaded.limits
        self.now = loaded.now
        self._loaded, self._rows = loaded, rows
        # A variant is held twice, as its source and as its rows.
        self.size = loaded.origin.size if rows is None else 2 * sum(map(len, rows.values()))
        self.budget = Budget(0, self.limits.cpu_seconds)
        seconds = 3 * self.limits.cpu_seconds + self.size / _SCAN_BYTES_PER_SECOND
        self.trusted_budget = Budget(0, seconds, trusted=True)

    def budget_beside(self, gold: Result | Changes) -> Budget:
        return Budget(0, max(self.budget.seconds, 5 * gold.seconds))

    def run(self, sql: str, budget: Budget | None = None, excerpt: Excerpt | None = None) -> Result:
        check_length(sql, self.limits, budget := budget or self.budget)
        try:
            return self._loaded.query(sql, self._rows, self.limits, budget, excerpt)
        finally:
            self._check_unchanged()

    def write(self, sql: str, budget: Budget | None = None) -> Changes:
        check_length(sql, self.limits, budget := budget or self.budget)
        try:
            return self._loaded.write(sql, self._rows, self.limits, budget)
        finally:
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._rows is None:
            self._loaded.origin.check_unchanged()

    def digest(self, sql: str, budget: Budget, function: Callable[[Result], str]) -> str:
        return function(self.run(sql, budget))

    def fingerprint(self) -> str:
        origin = self._loaded.origin.fingerprint()
        return hashlib.sha256(ascii((origin, self._rows)).encode()).hexdigest()

    def translate(self, sql: str) -> str:
        return self._loaded.origin.translate(sql)

    def read_schema(self) -> tuple[Table, ...]:
        loaded = self._loaded
        tables = loaded.inspect(partial(reflect, relations=loaded.relations))
        return tuple(self.counted(loaded.origin.completed(table)) for table in tables)

    def sample(self, table: Table, count: int, value_chars: int) -> list[Row]:
        [relation] = (each for each in self._loaded.relations if each.name == table.name)
        sql = sampling(relation, table.row_count or 0, count, value_chars)
        rows = self._loaded.query(sql, self._rows, ANY_SIZE, self.trusted_budget).rows
        self._check_unchanged()
        return rows

    def empty_copy(self, longest_value: int = 0) -> ScratchDatabase:
        return _Scratch(self._loaded, self._variant, longest_value)

    def _variant(self, rows: _HeldRows) -> Database:
        return self.open_snapshot(json.dumps(rows, ensure_ascii=False).encode())

    def open_snapshot(self, source: Source) -> Database:
        assert isinstance(source, bytes)
        return PostgresDatabase(self.engine, source, self._loaded, json.loads(source))


class _Scratch(ScratchDatabase):
    """An empty copy that keeps its plans, as a gold's mutants run on many sets of rows."""

    def __init__(
        self, loaded: Loaded, open_variant: Callable[[_HeldRows], Database], longest: int
    ) -> None:
        self._loaded, self._open_variant = loaded, open_variant
        self._limits = Limits(
            max_value_bytes=scratch_value_bytes(longest), max_result_rows=SCRATCH_ROWS
        )
        self._tables = {each.name.lower(): each for each in loaded.relations if each.is_table}
        self._hold({})

    def _hold(self, records: dict[str, list[str]]) -> None:
        self._records = {name: records.get(name, []) for name in self._tables}
        self._rows = {name: array_text(own) for name, own in self._records.items()}

    def _reversed(self) -> _HeldRows:
        return {name: array_text(reversed(own)) for name, own in self._records.items()}

    @contextmanager
    def holding(self, rows: TableRows) -> Iterator[bool]:
        given = {
            name: array_text(record_text(_whole(row, self._tables[name])) for row in own)
            for name, own in rows.items()
        }
        try:
            self._hold(self._loaded.hold(given))
            yield all(len(self._records[name]) == len(own) for name, own in rows.items())
        finally:
            self._hold({})

    def run(self, sql: str) -> Result:
        return self._loaded.query(sql, self._rows, self._limits, _BUDGET, None, _PLANS_KEPT)

    def run_reversed(self, sql: str) -> Result:
        return self._loaded.query(sql, self._reversed(), self._limits, _BUDGET, None, _PLANS_KEPT)

    def write(self, sql: str, *, reverse: bool = False) -> Changes:
        rows = self._reversed() if reverse else self._rows
        return self._loaded.write(sql, rows, self._limits, _BUDGET)

    def columns_read(self, sql: str) -> list[ColumnRef]:
        query = "".join(statement.text for statement in statements_in(sql))
        # This shows that an agent may run it. With no rows, the query itself may divide by zero.
        self.run(f"SELECT 1 FROM ({query}\n) AS query LIMIT 0")
        return self._loaded.inspect(partial(columns_read, query=query))

    def snapshot(self, *, compress: bool = True) -> Database:
        return self._open_variant(self._rows)

    def close(self) -> None:
        self._hold({})


def _filled(rows: _HeldRows) -> list[str]:
    return [name for name, own in rows.items() if own != "{}"]


def _whole(row: Row, table: Relation) -> Row:
    """Add a NULL for each generated column, which the server then fills."""
    if len(row) == len(table.fields):
        return row
    cells = iter(row)
    return tuple(None if field.is_generated else next(cells) for field in table.fields)
