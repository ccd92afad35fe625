"""Connections that behave the same on every machine, and that cannot change a served database."""

import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import apsw

from sql_env.errors import DataError
from sql_env.server.engines.contract import Source, log_version
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.sqlite.vfs import REELS, UNWRITTEN, Reel, StoppedClock, ignore_time_zone

HEADER = b"SQLite format 3\0"

_COLLATION = re.compile(r"""\bCOLLATE\s+["'`\[]?(\w+)""", re.IGNORECASE)

_WITH_LOCKS, _WITHOUT_LOCKS = StoppedClock("unix"), StoppedClock("unix-none")


def _open(name: str, flags: int, vfs: StoppedClock, cached_statements: int) -> apsw.Connection:
    connection = apsw.Connection(name, flags, vfs.name, cached_statements)
    connection.config(apsw.SQLITE_DBCONFIG_DQS_DML, 1)  # Spider's golds quote strings with "
    ignore_time_zone(connection)
    return connection


def in_memory(cached_statements: int = 100) -> apsw.Connection:
    """A new database that can be written."""
    connection = _open(":memory:", apsw.SQLITE_OPEN_READWRITE, _WITH_LOCKS, cached_statements)
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def connect(
    source: Source | Reel, *, cached_statements: int = 0, writes: bool = False
) -> apsw.Connection:
    """Open with the schema loaded. Bytes may be compressed with zlib.

    It is read-only, unless `writes` asks for a connection that a `Rehearsal` can use.
    """
    try:
        if isinstance(source, bytes):
            connection = in_memory(cached_statements)
            connection.deserialize("main", image_of(source))
        elif isinstance(source, Reel):
            connection = _open_reel(source, cached_statements, writes)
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


def image_of(source: bytes) -> bytes:
    return source if source.startswith(HEADER) else zlib.decompress(source)


def add_missing_collations(connection: apsw.Connection, definitions: Iterable[str]) -> None:
    """Stand in for collations that only the database's own program has, as Android's LOCALIZED."""
    for name in missing_collations(definitions):
        connection.create_collation(name, _alphabetical)


def collated_definitions(connection: apsw.Connection) -> list[str]:
    found = connection.execute("SELECT sql FROM sqlite_master WHERE sql LIKE '%collate%'")
    return [str(sql) for (sql,) in found]


def missing_collations(definitions: Iterable[str]) -> set[str]:
    named = {name.upper() for sql in definitions for name in _COLLATION.findall(sql)}
    return named - {"BINARY", "NOCASE", "RTRIM"}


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
    connection = _open(str(path), apsw.SQLITE_OPEN_READWRITE, UNWRITTEN, cached_statements)
    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY").fetchall()
    return connection


def _keep_writes_in_memory(connection: apsw.Connection) -> None:
    if connection.pragma("journal_mode") != "wal":  # A log gets nothing before a commit.
        connection.pragma("journal_mode", "MEMORY")
    connection.execute("PRAGMA cache_spill = OFF; PRAGMA foreign_keys = ON")
    connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)  # A virtual table's own are not written.


def _open_reel(reel: Reel, cached_statements: int, writes: bool) -> apsw.Connection:
    access = apsw.SQLITE_OPEN_READWRITE if writes else apsw.SQLITE_OPEN_READONLY
    flags = access | apsw.SQLITE_OPEN_URI
    with REELS.holding(reel):
        connection = _open("file:reel?nolock=1", flags, REELS, cached_statements)
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def virtual_tables(connection: apsw.Connection) -> list[str]:
    virtual = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage = 0"
    return [str(name) for (name,) in connection.execute(virtual)]


def _connect_virtual_tables(connection: apsw.Connection) -> None:
    """On first use these prepare statements of their own, which an authorizer would refuse."""
    for name in virtual_tables(connection):
        with suppress(apsw.SQLError):  # Its module is absent, as a query of it will say.
            connection.execute(f"SELECT * FROM {quote(name)} LIMIT 0")
