"""A dry run makes a write, notes each row that it changes, and undoes it.

The transaction is never committed and its pages never leave memory. So a write costs what it
touches, and the file, which is open only for reading, stays as it is.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

import apsw

from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import Limits, check_size
from sql_env.server.engines.result import (
    NO_WRITE,
    ONLY_ROWS,
    READ_ONLY,
    Change,
    Changes,
    QueryError,
    Row,
    joined,
    row_bytes,
)
from sql_env.server.engines.sqlite.connection import virtual_tables
from sql_env.server.engines.sqlite.statement import refusal, run_statement

_LAST_ROWID = 2**63 - 1
_NO_ROWID = "{} is WITHOUT ROWID, so a row with a virtual column or invalid UTF-8 cannot be graded."

_Noted = Row | int | None
"""A row, or its rowid. apsw cannot announce one that has invalid UTF-8 or a virtual column."""

_WRITES = (apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE)
# A script is often wrapped in these, which ask for what is so already.
_HARMLESS = {
    (apsw.SQLITE_TRANSACTION, "begin"),
    (apsw.SQLITE_TRANSACTION, "commit"),
    (apsw.SQLITE_PRAGMA, "foreign_keys"),
}


class DryRun:
    """Takes over a connection that `connect` opened for writes.

    What a statement reads is still up to the authorizer that the connection has.
    """

    def __init__(self, connection: apsw.Connection, limits: Limits) -> None:
        self._connection, self._limits = connection, limits
        self._may_read, connection.authorizer = connection.authorizer, None
        self._virtual = frozenset(virtual_tables(connection))
        self._internal: frozenset[object] = frozenset()
        if self._virtual:
            shadows = "SELECT name FROM pragma_table_list WHERE type = 'shadow'"
            self._internal = frozenset(name for (name,) in connection.execute(shadows))
        self._is_own_statement = False
        self._start()
        connection.authorizer = self._authorize
        connection.preupdate_hook(self._note)
        connection.set_commit_hook(lambda: True)  # That turns a commit into a rollback.

    def _start(self) -> None:
        self._log = _ChangeLog(self._connection, self._limits)
        self._has_written = False
        self._failure: QueryError | None = None

    def run(self, sql: str) -> Changes:
        """Raises QueryError unless `sql` writes only rows, and otherwise whatever SQLite raises."""
        if "\0" in sql:
            raise QueryError("sql", "null character in query")
        self._undo()  # An interrupt may have fallen before the last run could.
        cursor = self._connection.cursor()
        cursor.exec_trace = self._before_statement
        try:
            self._own("BEGIN")
            for _ in cursor.execute(sql):  # The rows of a RETURNING or a SELECT are passed over.
                pass
            self._check()
            return self._log.changes(undo=self._undo)
        except apsw.Error as error:
            if getattr(error, "extendedresult", None) == apsw.SQLITE_CORRUPT_VTAB:
                # The write set a full-text index against its table. The file is not at fault.
                raise QueryError("sql", "A full-text index no longer matches its table.") from None
            if "may not be modified" in str(error):
                raise QueryError("forbidden", str(error)) from None
            raise self._failure or error from None
        except UnicodeDecodeError:
            raise QueryError("sql", "A row that is returned is not valid UTF-8.") from None
        finally:
            cursor.close(force=True)
            self._undo()

    def _check(self) -> None:
        if self._failure:
            raise self._failure
        if not self._has_written:
            raise QueryError("forbidden", NO_WRITE)
        if self._connection.status(apsw.SQLITE_DBSTATUS_DEFERRED_FKS)[0]:
            raise QueryError("sql", "FOREIGN KEY constraint failed")

    def _undo(self) -> None:
        if self._connection.in_transaction:
            self._own("ROLLBACK")
        self._start()

    def _own(self, sql: str) -> None:
        # Were it cached, the same text from an agent would run without being authorized.
        try:
            self._is_own_statement = True
            self._connection.execute(sql, can_cache=False)
        finally:
            self._is_own_statement = False

    def _before_statement(self, cursor: apsw.Cursor, text: str, bindings: object) -> bool:
        if cursor.is_explain:
            self._failure = QueryError("forbidden", "EXPLAIN is not available for a write.")
        self._has_written |= not cursor.is_readonly
        return self._failure is None

    def _authorize(
        self, action: int, first: str | None, second: str | None, schema: str | None, by: str | None
    ) -> int:
        if self._is_own_statement or action == apsw.SQLITE_READ:
            return apsw.SQLITE_OK
        name = (first or "").lower()
        if (action, name) in _HARMLESS:
            return apsw.SQLITE_IGNORE
        if action in _WRITES and not name.startswith("sqlite_"):
            if by is not None or first not in self._virtual:
                return apsw.SQLITE_OK
            reason: str | None = f"{first} is a virtual table, whose changes cannot be graded."
        else:
            reason = refusal(action, first, second and second.lower())
        if reason is None:
            asked = action, first, second, schema, by
            return self._may_read(*asked) if self._may_read else apsw.SQLITE_OK
        self._failure = QueryError("forbidden", ONLY_ROWS if reason == READ_ONLY else reason)
        return apsw.SQLITE_DENY

    def _note(self, update: apsw.PreUpdate) -> None:
        """SQLite goes on whatever happens here, so a failure is kept until the write ends."""
        if self._failure is None and update.table_name not in self._internal:
            try:
                self._log.note(update)
            except QueryError as error:
                self._failure = error


class _ChangeLog:
    """The changes of one write. Several to one row are joined into one."""

    def __init__(self, connection: apsw.Connection, limits: Limits) -> None:
        self._connection, self._limits = connection, limits
        self._noted: dict[str, list[tuple[_Noted, _Noted]]] = defaultdict(list)
        self._count = self._bytes = 0

    def note(self, update: apsw.PreUpdate) -> None:
        """Record one row's change. Raises QueryError past a limit."""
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
        """Read the changed rows as they are, call `undo`, and read them as they were."""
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
