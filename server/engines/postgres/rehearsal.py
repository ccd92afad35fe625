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
from sql_env.server.engines.postgres.relations import Relation
from sql_env.server.engines.postgres.stage import CHANGED


class Rehearsal:
    """The changes of one try of a write."""

    def __init__(self, relations: Sequence[Relation], limits: Limits) -> None:
        self._relations, self._limits = relations, limits
        self._noted: dict[int, list[tuple[str | None, str | None]]] = defaultdict(list)
        self._count = self._bytes = 0

    def note(self, notice: PGresult) -> None:
        """Raises QueryError past a limit."""
        if field_of(notice, DiagnosticField.SQLSTATE) != CHANGED:
            return
        before = field_of(notice, DiagnosticField.MESSAGE_DETAIL)
        after = field_of(notice, DiagnosticField.MESSAGE_HINT)
        if before != after:
            self._count, self._bytes = self._count + 1, self._bytes + len(before) + len(after)
            check_size(self._count, self._bytes, self._limits)
            number = int(field_of(notice, DiagnosticField.MESSAGE_PRIMARY))
            self._noted[number].append((before or None, after or None))

    def changes(self, seconds: float) -> Changes:
        tables = {}
        for number, noted in sorted(self._noted.items()):
            table = self._relations[number]
            decoders = [decoder_of(field.type_id) for field in table.fields]
            changes = (
                cast(Change, tuple(row and read_record(row, decoders) for row in change))
                for change in joined(noted)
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
