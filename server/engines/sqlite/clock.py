"""SQLite with its clock stopped and its time zone fixed at UTC."""

import threading
import time
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial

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
