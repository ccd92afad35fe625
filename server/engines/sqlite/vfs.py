"""The file systems that SQLite runs on: with a stopped clock, in memory, or never written to.

Opening a hidden variant parses its schema, and each query is then compiled for it, which together
cost far more than running the query. Here SQLite reads a file that exists only in Python, and
takes each variant for new rows in that file. So it keeps the schema and the compiled query.

SQLite begins no write on a read-only file, not even one that it will undo. Here it may begin, and
the operating system would refuse any byte of it.
"""

import operator
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any

import apsw

from sql_env.server.engines.limits import DEFAULT_NOW
from sql_env.server.engines.result import Value

DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "strftime", "unixepoch")

_UNIX_EPOCH_IN_JULIAN_MS = 210_866_760_000_000
# Each thread's connection whose date functions are still SQLite's own.
_stock = threading.local()
_now = ContextVar("now", default=DEFAULT_NOW)


class StoppedAt:
    """Gives a time to the queries that this thread runs within a `with` block."""

    __slots__ = ("_now", "_token")

    def __init__(self, now: datetime) -> None:
        self._now = now

    def __enter__(self) -> None:
        self._token = _now.set(self._now)

    def __exit__(self, *_: object) -> None:
        _now.reset(self._token)


class StoppedClock(apsw.VFS):
    """SQLite asks its file system layer for the time. This one gives that of `StoppedAt`."""

    def __init__(self, base: str, name: str = "") -> None:
        self.name = f"sql-env-{name or base}"
        super().__init__(self.name, base)

    def xCurrentTimeInt64(self) -> int:
        return _UNIX_EPOCH_IN_JULIAN_MS + 1000 * int(_now.get().replace(tzinfo=UTC).timestamp())


def ignore_time_zone(connection: apsw.Connection) -> None:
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


_CHANGE_COUNTER = 24
_PAGE_BYTES = 512


class Reel:
    """A read-only file, as SQLite calls on one. Set `image` between queries."""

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


class _Reels(StoppedClock):
    """The file system in which the only file is the reel that is being opened."""

    def __init__(self) -> None:
        super().__init__("unix-none", "reels")
        self._opening = threading.local()

    @contextmanager
    def holding(self, reel: Reel) -> Iterator[None]:
        self._opening.reel = reel
        try:
            yield
        finally:
            del self._opening.reel

    def xOpen(self, name: object, flags: list[int]) -> Any:
        return self._opening.reel

    def xFullPathname(self, name: str) -> str:
        return name

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False


REELS = _Reels()


_BASE = "unix-none"
_WRITING = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE


class _Unwritten(StoppedClock):
    def xOpen(self, name: Any, flags: list[int]) -> Any:
        path = name.filename() if isinstance(name, apsw.URIFilename) else name
        if not flags[0] & apsw.SQLITE_OPEN_MAIN_DB and not (path and os.path.exists(path)):
            return Reel(b"")  # A write-ahead log that SQLite would create.
        reading = flags[0] & ~_WRITING | apsw.SQLITE_OPEN_READONLY
        return apsw.VFSFile(_BASE, name, [reading, 0])

    def xAccess(self, pathname: str, flags: int) -> bool:
        """A journal is passed over, as it is when the file is read."""
        return not pathname.endswith("-journal") and super().xAccess(pathname, flags)

    def xDelete(self, filename: str, syncdir: bool) -> None:
        pass


UNWRITTEN = _Unwritten(_BASE, "unwritten")
