"""Gathering the rows that a write changes, as the server tells of each one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

from sql_env.server.engines.changes import Change, Changes, check_size, joined
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres.cells import decoder_of, read_record
from sql_env.server.engines.postgres.failures import field_of
from sql_env.server.engines.postgres.relations import Relation, tag_of
from sql_env.server.engines.postgres.stage import CHANGED, WRITING
from sql_env.server.engines.result import QueryError

_DISK_MULTIPLE = 4
_ROW_OVERHEAD_BYTES = 100


class Rehearsal:
    """The changes of one write."""

    def __init__(self, relations: Sequence[Relation], limits: Limits) -> None:
        self._tables = {tag_of(table.name): table for table in relations}
        self._limits = limits
        self.begin()

    def begin(self) -> None:
        """A write starts again if its connection is lost."""
        self._noted: dict[str, list[tuple[str | None, str | None]]] = defaultdict(list)
        self._count = self._bytes = self._bytes_written = self.rows_written = 0

    def note(self, notice: PGresult) -> None:
        """Raises QueryError past a limit."""
        code = field_of(notice, DiagnosticField.SQLSTATE)
        message = field_of(notice, DiagnosticField.MESSAGE_PRIMARY)
        if code == WRITING:
            self._spend_disk(int(message))
        elif code == CHANGED:
            before = field_of(notice, DiagnosticField.MESSAGE_DETAIL)
            after = field_of(notice, DiagnosticField.MESSAGE_HINT)
            if before != after:
                self._count, self._bytes = self._count + 1, self._bytes + len(before) + len(after)
                check_size(self._count, self._bytes, self._limits)
                self._noted[message].append((before or None, after or None))

    def _spend_disk(self, size: int) -> None:
        """Changes are told only at a statement's end, by when it could have filled the disk."""
        self.rows_written += 1
        self._bytes_written += size + _ROW_OVERHEAD_BYTES
        if self._bytes_written > (most := _DISK_MULTIPLE * self._limits.max_result_bytes):
            raise QueryError("limit", f"The write stores over {most:,} bytes.")

    def changes(self, seconds: float) -> Changes:
        tables = {}
        for tag, table in self._tables.items():
            decoders = [decoder_of(field.type_id) for field in table.fields]
            changes = (
                cast(Change, tuple(row and read_record(row, decoders) for row in change))
                for change in joined(self._noted.get(tag, ()))
            )
            # The order in which they came depends on what earlier writes have left on the disk.
            if differing := sorted((c for c in changes if c[0] != c[1]), key=_place):
                tables[table.name] = differing
        return Changes(tables, seconds=seconds)


def _place(change: Change) -> list[tuple[bool, float, str]]:
    cells = (*(change[0] or ()), *(change[1] or ()))
    return [
        (change[0] is None, cell if isinstance(cell, int | float) else 0, repr(cell))
        for cell in cells
    ]
