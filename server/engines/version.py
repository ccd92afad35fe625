"""Telling, without reading it all, what a database's file is and whether it has changed."""

import os
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.contract import Source, Version


def first_bytes(path: Path) -> bytes:
    """Enough to tell what kind of file it is."""
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error


def file_version(path: Path) -> Version:
    """Raises DataError if the file has gone or is empty, which SQLite would take for no tables."""
    name = str(path)
    try:
        file = os.stat(name)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise DataError(f"the database {path.name} cannot be read: {error.strerror}") from error
    if not file.st_size:
        raise DataError(f"the database {path.name} cannot be read: the file is empty")
    # Unlike the time of modification, the time of change cannot be set back, as `cp -p` does.
    return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, *log_version(name)


def check_version(source: Source, version: Version) -> None:
    if isinstance(source, Path) and file_version(source) != version:
        raise DataError(f"the database {source.name} has changed while it was in use")


def log_version(database: str) -> Version:
    """That of its write-ahead log. It is empty if there is none, or the log holds nothing."""
    try:
        log = os.stat(f"{database}-wal")
    except FileNotFoundError:
        return ()
    # A reader that runs as root sets the log's owner, so its time of change says nothing.
    return (log.st_ino, log.st_size, log.st_mtime_ns) if log.st_size else ()
