"""Running writes, noting each row that they change, and undoing them.

The transaction is never committed and its pages never leave memory. So a write costs what it
touches, and the file, which is open only for reading, stays as it is.
"""

import apsw

from sql_env.server.engines.changes import Changes
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.result import NO_WRITE, ONLY_ROWS, READ_ONLY, QueryError
from sql_env.server.engines.sqlite import guard
from sql_env.server.engines.sqlite.change_log import ChangeLog
from sql_env.server.engines.sqlite.connection import virtual_tables

_WRITES = (apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE)
# A script is often wrapped in these, which ask for what is so already.
_HARMLESS = {
    (apsw.SQLITE_TRANSACTION, "begin"),
    (apsw.SQLITE_TRANSACTION, "commit"),
    (apsw.SQLITE_PRAGMA, "foreign_keys"),
}


class Rehearsal:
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
        self._log = ChangeLog(self._connection, self._limits)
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
            reason = guard.refusal(action, first, second and second.lower())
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
