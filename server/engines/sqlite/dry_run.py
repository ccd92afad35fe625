"""A dry run makes a write, notes each row that it changes, and undoes it.

The transaction is never committed and its pages never leave memory. So a write costs what it
touches, and the file, which is open only for reading, stays as it is.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, cast

import apsw

from sql_env.server.engines.lexer import quote, quote_all, sql_literal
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
    net_of,
    row_bytes,
)
from sql_env.server.engines.sqlite.connection import virtual_tables
from sql_env.server.engines.sqlite.statement import refusal, run_statement

_LAST_ROWID = 2**63 - 1
_NO_ROWID = "{} is WITHOUT ROWID, so a row with a virtual column or invalid UTF-8 cannot be graded."
_FOREIGN_KEY = "FOREIGN KEY constraint failed"
_KEY_CHARS = 200
# Each column of each foreign key, with the column that it refers to, and the positions of both.
_KEYS = """
SELECT child.name, k.id, parent.name, own.name, own.cid, referred.name, referred.cid
FROM sqlite_master child, pragma_foreign_key_list(child.name) k
JOIN sqlite_master parent ON parent.type = 'table' AND parent.name = k."table" COLLATE NOCASE
JOIN pragma_table_xinfo(child.name) own ON own.name = k."from" COLLATE NOCASE
JOIN pragma_table_xinfo(parent.name) referred
    ON coalesce(referred.name = k."to" COLLATE NOCASE, referred.pk = k.seq + 1)
WHERE child.type = 'table' ORDER BY child.name, k.id DESC, k.seq
"""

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
        self._statements: list[str] = []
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
        self._statements.clear()
        try:
            return self._run(sql)
        except apsw.ConstraintError as error:
            if str(error) == _FOREIGN_KEY and (broken := self._broken_key()):
                raise QueryError("sql", f"{_FOREIGN_KEY}: {broken}") from None
            raise

    def _run(self, sql: str) -> Changes:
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
            raise apsw.ConstraintError(_FOREIGN_KEY)

    def _broken_key(self) -> str | None:
        """Say which key the last write broke, as SQLite does not.

        Its statements, up to the one that failed, run again with the keys deferred.
        """
        try:
            self._own("BEGIN; PRAGMA defer_foreign_keys = ON")
            for sql in self._statements:
                # A statement that is compiled now skips some checks, so it must not be cached.
                deque(self._connection.execute(sql, can_cache=False), maxlen=0)
            if self._failure:
                return None
            changes = self._log.changes(undo=self._undo)
            return next(_orphans(self._connection, self._own(_KEYS), changes), None)
        except (apsw.ConstraintError, apsw.InterruptError, QueryError, UnicodeDecodeError):
            return None
        finally:
            self._undo()

    def _undo(self) -> None:
        if self._connection.in_transaction:
            self._own("ROLLBACK")
        self._start()

    def _own(self, sql: str) -> list[Any]:
        # Were it cached, the same text from an agent would run without being authorized.
        try:
            self._is_own_statement = True
            return self._connection.execute(sql, can_cache=False).fetchall()
        finally:
            self._is_own_statement = False

    def _before_statement(self, cursor: apsw.Cursor, text: str, bindings: object) -> bool:
        if cursor.is_explain:
            self._failure = QueryError("forbidden", "EXPLAIN is not available for a write.")
        self._statements.append(text)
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


def _orphans(before: apsw.Connection, key_columns: list[Any], changes: Changes) -> Iterator[str]:
    """Describe the references that `changes` would leave with no row to refer to."""

    def count(table: str, columns: Sequence[str], key: Row) -> int:
        where = f"({quote_all(columns)}) = ({', '.join('?' * len(key))})"
        return int(before.execute(f"SELECT count(*) FROM {quote(table)} WHERE {where}", key).get)

    nets = defaultdict(dict, {table: net_of(own) for table, own in changes.tables.items()})
    for (child, _, parent), parts in groupby(key_columns, key=lambda part: part[:3]):
        *_, columns, positions, referred, referred_positions = zip(*parts, strict=True)
        keys: dict[Row, Row] = {}
        children = _net_keys(nets[child], positions, keys)
        parents = _net_keys(nets[parent], referred_positions, keys)
        for text, key in keys.items():
            is_at_risk = children[text] > 0 or parents[text] < 0
            if not is_at_risk or count(parent, referred, key) + parents[text] > 0:
                continue
            if children[text] > 0 or count(child, columns, key) + children[text] > 0:
                pairs = zip(columns, map(sql_literal, key), strict=True)
                cells = ", ".join(f"{name} = {value[:_KEY_CHARS]}" for name, value in pairs)
                yield f"a row of {child} with {cells} would refer to no row of {parent}."


def _net_keys(net: dict[Row, int], positions: Sequence[int], keys: dict[Row, Row]) -> Counter[Row]:
    """Count how many more rows hold each key, and note it in `keys`.

    Keys are counted by their text, as 7 in one table may refer to '7' in another.
    """
    counts = Counter[Row]()
    for row, count in net.items():
        if None not in (key := tuple(row[n] for n in positions)):
            keys[text := tuple(map(str, key))] = key
            counts[text] += count
    return counts
