"""A PostgreSQL database, or one of its hidden variants."""

import hashlib
import json
from collections.abc import Callable
from functools import partial

from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database, Engine, ScratchDatabase, Source
from sql_env.server.engines.excerpt import Excerpt
from sql_env.server.engines.limits import Budget, check_length
from sql_env.server.engines.postgres import survey
from sql_env.server.engines.postgres.loaded import HeldRows, Loaded
from sql_env.server.engines.postgres.scratch import PostgresScratch
from sql_env.server.engines.result import Result, Row
from sql_env.server.engines.schema import Table

_SCAN_BYTES_PER_SECOND = 20_000_000


class PostgresDatabase(Database):
    """PostgreSQL counts no steps, so a budget here is only seconds of CPU."""

    def __init__(
        self, engine: Engine, source: Source, loaded: Loaded, rows: HeldRows | None = None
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
        tables = loaded.inspect(partial(survey.reflect, relations=loaded.relations))
        return tuple(self.counted(loaded.origin.completed(table)) for table in tables)

    def sample(self, table: Table, count: int, value_chars: int) -> list[Row]:
        [relation] = (each for each in self._loaded.relations if each.name == table.name)
        sql = survey.sampling(relation, table.row_count or 0, count, value_chars)
        rows = self._loaded.query(sql, self._rows, survey.ANY_SIZE, self.trusted_budget).rows
        self._check_unchanged()
        return rows

    def empty_copy(self, longest_value: int = 0) -> ScratchDatabase:
        return PostgresScratch(self._loaded, self._variant, longest_value)

    def _variant(self, rows: HeldRows) -> Database:
        return self.open_snapshot(json.dumps(rows, ensure_ascii=False).encode())

    def open_snapshot(self, source: Source) -> Database:
        assert isinstance(source, bytes)
        return PostgresDatabase(self.engine, source, self._loaded, json.loads(source))
