"""Connections that behave the same on every machine, and that cannot change a served database.

Each runs on one of our own file systems (SQLite's VFS), all of which have a stopped clock.
"""

import operator
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import apsw

from sql_env.errors import DataError
from sql_env.server.engines.contract import SNAPSHOT_LABEL, Source, log_version
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import DEFAULT_NOW
from sql_env.server.engines.result import Value

HEADER = b"SQLite format 3\0"
SNAPSHOT_INDEXES = f"""
SELECT name FROM sqlite_master WHERE type = 'index' AND name GLOB '{SNAPSHOT_LABEL}*'
"""

_COLLATION = re.compile(r"""\bCOLLATE\s+["'`\[]?(\w+)""", re.IGNORECASE)

DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "strftime", "unixepoch")

_UNIX_EPOCH_IN_JULIAN_MS = 210_866_760_000_000
# Each thread's connection whose date functions are still SQLite's own.
_stock = threading.local()
_now = ContextVar("now", default=DEFAULT_NOW)

_CHANGE_COUNTER = 24
_PAGE_BYTES = 512

_NO_LOCKS = "unix-none"  # The name of one of SQLite's own file systems.
_WRITING = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE


class StoppedAt:
    """Gives a time to the queries that this thread runs within a `with` block."""

    __slots__ = ("_now", "_token")

    def __init__(self, now: datetime) -> None:
        self._now = now

    def __enter__(self) -> None:
        self._token = _now.set(self._now)

    def __exit__(self, *_: object) -> None:
        _now.reset(self._token)


class SwappableDatabaseFile:
    """A read-only file in memory, whose `image` may be replaced between queries.

    Opening a hidden variant parses its schema and compiles the query, which costs far more than
    running the query. SQLite takes each new image for new rows, so it keeps both.
    """

    __slots__ = ("image",)

    def __init__(self, image: bytes) -> None:
        self.image = image

    def xRead(self, amount: int, offset: int) -> bytes:
        if offset == _CHANGE_COUNTER:
            # SQLite reads this before each query, and drops its pages unless it is as it was.
            return b"\xff" * amount
        return self.image[offset : offset + amount]

    def xFileSize(self) -> int:
        return len(self.image)

    # SQLite cannot fail these three, so a signal handler's exception in one would be lost.
    # Handlers run only between lines of Python, and built-in functions have none.
    xFileControl = staticmethod(operator.is_)  # False: an operation is never its own pointer.
    xSectorSize = staticmethod(partial(int, _PAGE_BYTES))
    xDeviceCharacteristics = staticmethod(int)

    def xClose(self) -> None:
        pass


class _StoppedClock(apsw.VFS):
    """A file system that gives SQLite the time of `StoppedAt` when SQLite asks it for the time."""

    def __init__(self, base: str, name: str = "") -> None:
        self.name = f"sql-env-{name or base}"
        super().__init__(self.name, base)

    def xCurrentTimeInt64(self) -> int:
        return _UNIX_EPOCH_IN_JULIAN_MS + 1000 * int(_now.get().replace(tzinfo=UTC).timestamp())


class _Swappable(_StoppedClock):
    """A file system whose only file is the `SwappableDatabaseFile` that is being opened."""

    _opening = threading.local()

    @contextmanager
    def holding(self, file: SwappableDatabaseFile) -> Iterator[None]:
        self._opening.file = file
        try:
            yield
        finally:
            del self._opening.file

    def xOpen(self, name: object, flags: list[int]) -> Any:
        return self._opening.file

    def xFullPathname(self, name: str) -> str:
        return name

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False


class _Unwritten(_StoppedClock):
    """A file system that opens every file for reading only, and tells SQLite that it may write.

    SQLite begins no write on a read-only file, not even one that it will undo. Here it may begin,
    and the operating system would refuse any byte of it.
    """

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        path = name.filename() if isinstance(name, apsw.URIFilename) else name
        if not flags[0] & apsw.SQLITE_OPEN_MAIN_DB and not (path and os.path.exists(path)):
            return SwappableDatabaseFile(b"")  # A write-ahead log that SQLite would create.
        reading = flags[0] & ~_WRITING | apsw.SQLITE_OPEN_READONLY
        return apsw.VFSFile(_NO_LOCKS, name, [reading, 0])

    def xAccess(self, pathname: str, flags: int) -> bool:
        """A journal is passed over, as it is when the file is read."""
        return not pathname.endswith("-journal") and super().xAccess(pathname, flags)

    def xDelete(self, filename: str, syncdir: bool) -> None:
        pass


_WITH_LOCKS, _WITHOUT_LOCKS = _StoppedClock("unix"), _StoppedClock(_NO_LOCKS)
_SWAPPABLE, _UNWRITTEN = _Swappable(_NO_LOCKS, "swappable"), _Unwritten(_NO_LOCKS, "unwritten")


def connect(
    source: Source | SwappableDatabaseFile, *, cached_statements: int = 0, writes: bool = False
) -> apsw.Connection:
    """Open a database with its schema loaded. Bytes may be compressed with zlib.

    The connection is read-only, unless `writes` asks for one that a `DryRun` can use.
    """
    try:
        if isinstance(source, bytes):
            connection = in_memory(cached_statements)
            connection.deserialize("main", image_of(source))
        elif isinstance(source, SwappableDatabaseFile):
            connection = _open_swappable(source, cached_statements, writes)
        elif writes:
            connection = _open_unwritten(source.resolve(), cached_statements)
        else:
            connection = _open_file(source.resolve(), cached_statements)  # apsw follows no link.
        if writes:
            _keep_writes_in_memory(connection)
        else:
            connection.execute("PRAGMA query_only = ON")
        _connect_virtual_tables(connection)
        add_missing_collations(connection, collated_definitions(connection))
    except apsw.Error as error:
        name = source.name if isinstance(source, Path) else "a built-in database"
        raise DataError(f"{name} cannot be opened as a SQLite database: {error}") from error
    return connection


def in_memory(cached_statements: int = 100) -> apsw.Connection:
    """Open a new, writable database in memory."""
    connection = _open(":memory:", apsw.SQLITE_OPEN_READWRITE, _WITH_LOCKS, cached_statements)
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def image_of(source: bytes) -> bytes:
    """Return a database file's content, decompressing it if need be."""
    return source if source.startswith(HEADER) else zlib.decompress(source)


def virtual_tables(connection: apsw.Connection) -> list[str]:
    virtual = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage = 0"
    return [str(name) for (name,) in connection.execute(virtual)]


def add_missing_collations(connection: apsw.Connection, definitions: Iterable[str]) -> None:
    """Stand in for collations that only the database's own program has, as Android's LOCALIZED."""
    for name in missing_collations(definitions):
        connection.create_collation(name, _alphabetical)


def collated_definitions(connection: apsw.Connection) -> list[str]:
    """Return the CREATE statements that may name a collation."""
    found = connection.execute("SELECT sql FROM sqlite_master WHERE sql LIKE '%collate%'")
    return [str(sql) for (sql,) in found]


def missing_collations(definitions: Iterable[str]) -> set[str]:
    """Name the collations in these CREATE statements that SQLite does not have."""
    named = {name.upper() for sql in definitions for name in _COLLATION.findall(sql)}
    return named - {"BINARY", "NOCASE", "RTRIM"}


def _open(name: str, flags: int, vfs: _StoppedClock, cached_statements: int) -> apsw.Connection:
    connection = apsw.Connection(name, flags, vfs.name, cached_statements)
    connection.config(apsw.SQLITE_DBCONFIG_DQS_DML, 1)  # Spider's golds quote strings with "
    _ignore_time_zone(connection)
    return connection


def _alphabetical(one: str, other: str) -> int:
    first, second = (one.casefold(), one), (other.casefold(), other)
    return (first > second) - (first < second)


def _open_file(path: Path, cached_statements: int) -> apsw.Connection:
    """No file is created beside the database, as its folder may be read-only."""
    if not log_version(str(path)):
        option, vfs = "immutable=1", _WITH_LOCKS
    elif os.access(f"{path}-shm", os.F_OK):
        option, vfs = "readonly_shm=1", _WITH_LOCKS
    else:
        option, vfs = "", _WITHOUT_LOCKS
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    connection = _open(f"{path.absolute().as_uri()}?{option}", flags, vfs, cached_statements)
    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    if vfs is _WITHOUT_LOCKS:  # With no writer's index of the log to share, keep one in memory.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _open_unwritten(path: Path, cached_statements: int) -> apsw.Connection:
    connection = _open(str(path), apsw.SQLITE_OPEN_READWRITE, _UNWRITTEN, cached_statements)
    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY").fetchall()
    return connection


def _keep_writes_in_memory(connection: apsw.Connection) -> None:
    if connection.pragma("journal_mode") != "wal":  # A log gets nothing before a commit.
        connection.pragma("journal_mode", "MEMORY")
    connection.execute("PRAGMA cache_spill = OFF; PRAGMA foreign_keys = ON")
    connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)  # A virtual table's own are not written.


def _open_swappable(
    file: SwappableDatabaseFile, cached_statements: int, writes: bool
) -> apsw.Connection:
    access = apsw.SQLITE_OPEN_READWRITE if writes else apsw.SQLITE_OPEN_READONLY
    flags = access | apsw.SQLITE_OPEN_URI
    with _SWAPPABLE.holding(file):
        connection = _open("file:variant?nolock=1", flags, _SWAPPABLE, cached_statements)
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _connect_virtual_tables(connection: apsw.Connection) -> None:
    """On first use these prepare statements of their own, which an authorizer would refuse."""
    for name in virtual_tables(connection):
        with suppress(apsw.SQLError):  # Its module is absent, as a query of it will say.
            connection.execute(f"SELECT * FROM {quote(name)} LIMIT 0")


def _ignore_time_zone(connection: apsw.Connection) -> None:
    """Make 'localtime' and 'utc' do nothing, as they already do on a machine that keeps UTC."""
    if time.tzname != ("UTC", "UTC"):
        for name in DATE_FUNCTIONS:
            connection.create_scalar_function(
                name,
                partial(_call_in_utc, connection.open_vfs, name),
                deterministic=True,
                flags=apsw.SQLITE_INNOCUOUS,
            )


def _call_in_utc(vfs: str, name: str, *arguments: Value) -> Value:
    first_modifier = 2 if name == "strftime" else 1
    kept = [
        argument
        for position, argument in enumerate(arguments)
        if position < first_modifier or _word(argument) not in ("localtime", "utc")
    ]
    if not hasattr(_stock, "connection"):
        _stock.connection = apsw.Connection(":memory:", vfs=vfs)
    return _stock.connection.execute(f"SELECT {name}({', '.join('?' * len(kept))})", kept).get


def _word(value: Value) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.partition("\0")[0].lower()
