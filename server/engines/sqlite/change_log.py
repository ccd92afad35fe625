"""The rows that a write changes, as SQLite announces each one."""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

import apsw

from sql_env.server.engines.changes import Change, Changes, check_size, joined
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.result import QueryError, Row, row_bytes
from sql_env.server.engines.sqlite.statement import run_statement

_LAST_ROWID = 2**63 - 1
_NO_ROWID = "{} is WITHOUT ROWID, so a row with a virtual column or invalid UTF-8 cannot be graded."

_Noted = Row | int | None
"""A row, or its rowid. apsw cannot announce one that has invalid UTF-8 or a virtual column."""


class ChangeLog:
    """The changes of one write. Several to one row are joined into one."""

    def __init__(self, connection: apsw.Connection, limits: Limits) -> None:
        self._connection, self._limits = connection, limits
        self._noted: dict[str, list[tuple[_Noted, _Noted]]] = defaultdict(list)
        self._count = self._bytes = 0

    def note(self, update: apsw.PreUpdate) -> None:
        """Raises QueryError past a limit."""
        table = update.table_name
        before, after = _noted(update, "old", "rowid"), _noted(update, "new", "rowid_new")
        if after is not None and update.rowid_new == _LAST_ROWID:  # The next id would be random.
            raise QueryError("limit", "A row's id is too large.")
        if before == after and not isinstance(before, int):
            return
        self._count += 1
        self._spend(before)
        self._spend(after)
        self._noted[table].append((before, after))

    def changes(self, undo: Callable[[], None]) -> Changes:
        """It undoes the write, between reading rows as they are and as they were."""
        tables = {table: joined(own) for table, own in self._noted.items()}
        self._read_by_rowid(tables, side=1)
        undo()
        self._read_by_rowid(tables, side=0)
        changed = {
            table: [cast(Change, (before, after)) for before, after in own if before != after]
            for table, own in tables.items()
        }
        return Changes({table: own for table, own in changed.items() if own})

    def _read_by_rowid(self, tables: dict[str, list[list[_Noted]]], side: int) -> None:
        for table, own in tables.items():
            for change in own:
                if isinstance(rowid := change[side], int):
                    sql = f"SELECT * FROM {quote(table)} WHERE _rowid_ = {rowid}"
                    try:
                        result = run_statement(self._connection, sql, lambda rows, _: list(rows))
                    except apsw.SQLError as error:
                        if "_rowid_" not in str(error):
                            raise
                        raise QueryError("sql", _NO_ROWID.format(table)) from None
                    [change[side]] = result.rows
                    self._spend(change[side])

    def _spend(self, row: _Noted) -> None:
        self._bytes += row_bytes(row) if isinstance(row, tuple) else 0
        check_size(self._count, self._bytes, self._limits)


def _noted(update: apsw.PreUpdate, row: str, rowid: str) -> _Noted:
    try:
        return getattr(update, row)
    except (apsw.RangeError, UnicodeDecodeError):
        return getattr(update, rowid)
