"""An empty copy of a PostgreSQL database, in which hidden variants are tried.

The rows that it holds stay in this process, and go to the server with each query.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import (
    SCRATCH_ROWS,
    Database,
    ScratchDatabase,
    TableRows,
    scratch_value_bytes,
)
from sql_env.server.engines.limits import Budget, Limits
from sql_env.server.engines.postgres import survey
from sql_env.server.engines.postgres.cells import array_text, record_text
from sql_env.server.engines.postgres.loaded import HeldRows, Loaded
from sql_env.server.engines.postgres.relations import Relation
from sql_env.server.engines.result import Result, Row
from sql_env.server.engines.schema import ColumnRef

_BUDGET = Budget(0, seconds=0.5)
_PLANS_KEPT = 100


class PostgresScratch(ScratchDatabase):
    """Its queries' plans are kept, as a gold's mutants run on one set of rows after another."""

    def __init__(
        self, loaded: Loaded, open_variant: Callable[[HeldRows], Database], longest: int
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

    def _reversed(self) -> HeldRows:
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
        self.run(sql)
        return self._loaded.inspect(partial(survey.columns_read, sql=sql))

    def snapshot(self) -> Database:
        return self._open_variant(self._rows)

    def close(self) -> None:
        self._hold({})


def _whole(row: Row, table: Relation) -> Row:
    """With a NULL for each generated column, which the server then fills."""
    if len(row) == len(table.fields):
        return row
    cells = iter(row)
    return tuple(None if field.is_generated else next(cells) for field in table.fields)
