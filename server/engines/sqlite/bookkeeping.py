"""SQLite databases for this package's own records. No agent's SQL runs in them."""

from pathlib import Path

import apsw

Connection = apsw.Connection
BookkeepingError = apsw.Error


def open_bookkeeping(file: Path | None) -> Connection:
    """Open one in memory, or in a file that processes share. `with` it is a transaction."""
    connection = apsw.Connection(str(file or ":memory:"))
    connection.set_busy_timeout(30_000)
    # The records do not outlive the server, so nothing waits for the disk.
    connection.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF").fetchall()
    return connection


def open_draft(file: Path) -> Connection:
    """Open a new file that only this connection writes, and so needs no locks."""
    return apsw.Connection(str(file.absolute()), vfs="unix-none")


def open_immutable(file: Path) -> Connection:
    """Open a finished file. It takes no locks, so the connection outlives a fork and its name."""
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    return apsw.Connection(f"{file.absolute().as_uri()}?immutable=1", flags)
