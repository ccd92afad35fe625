"""SQLite as an engine. apsw carries the library, so its version is the same on every machine."""

import re
from contextlib import closing, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import apsw

from sql_env.errors import DataError
from sql_env.server.blocking import may_block
from sql_env.server.engines.contract import Database, Engine, Source, Version
from sql_env.server.engines.limits import DEFAULT_NOW, Limits
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.sqlite.connection import (
    HEADER,
    add_missing_collations,
    collated_definitions,
    connect,
    in_memory,
    missing_collations,
)
from sql_env.server.engines.sqlite.database import SQLiteDatabase
from sql_env.server.engines.version import file_version, first_bytes

_MOST_REINDEXED_BYTES = 100_000_000


class SQLite(Engine):
    """Opens SQLite files, and their content as bytes."""

    name = "SQLite"
    dialect = "sqlite"
    suffixes = (".sqlite", ".db")

    json_separator = ","
    has_bare_columns = True
    nulls_sort_first = True
    has_case_blind_columns = True
    dividing_by_zero_fails = False
    has_date_types = False
    has_double_quoted_strings = True

    @property
    def version(self) -> str:
        return apsw.sqlite_lib_version()

    def check_file(self, path: Path) -> None:
        start = first_bytes(path)
        if start.startswith(HEADER):
            return
        if not start:
            cause = "the file is empty"
        elif start.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer, which `git lfs pull` replaces with the database"
        elif path.suffix.lower() == ".sql":
            cause = (
                "`sql-env data import` makes one from a SQLite dump or a server's URL. "
                'To name a PostgreSQL dump as it is, a task needs "engine": "postgres"'
            )
        else:
            cause = "`sql-env data import` makes one from CSV files or another database"
        raise DataError(f"{path} is not a SQLite database: {cause}")

    def file_version(self, path: Path) -> Version:
        return file_version(path)

    def open(
        self, source: Source, limits: Limits | None = None, now: datetime = DEFAULT_NOW
    ) -> Database:
        source = _with_sound_indexes(source) if isinstance(source, Path) else source
        return SQLiteDatabase(self, source, limits or Limits(), now)

    def name_text(self, name: str) -> str:
        return name if _can_be_bare(name) else quote(name)


def _with_sound_indexes(path: Path) -> Source:
    """Return the file, or a copy in memory if its indexes must be sorted again.

    An index that a missing collation sorted otherwise than its stand-in does would miss rows.
    """
    with closing(connect(path)) as file, suppress(apsw.SQLError):
        definitions = collated_definitions(file)
        if not missing_collations(definitions):
            return path
        may_block()
        if file.execute("PRAGMA integrity_check(1)").get == "ok":
            return path
        if path.stat().st_size > _MOST_REINDEXED_BYTES:
            raise DataError(
                f"{path.name} has an index in the order of a collation that only its own program "
                "has, so queries would miss rows. Drop that index in a copy of the file"
            )
        with closing(in_memory()) as copy:
            copy.pragma("page_size", file.pragma("page_size"))
            with copy.backup("main", file, "main") as backup:
                backup.step()
            add_missing_collations(copy, definitions)
            copy.execute("REINDEX")
            image = copy.serialize("main")
            return image[:18] + b"\x01\x01" + image[20:]  # These bytes say that it has no log.
    return path


@lru_cache(maxsize=20_000)
def _can_be_bare(name: str) -> bool:
    """Many of SQLite's keywords also work as names, so SQLite itself is asked."""
    if not re.fullmatch(r"[^\W\d]\w*", name):
        return False
    if name.upper() not in apsw.keywords:
        return name.upper() not in ("TRUE", "FALSE")
    with closing(in_memory()) as probe, suppress(apsw.SQLError):
        return probe.execute(f"SELECT {name} FROM (SELECT 'bare' AS {quote(name)})").get == "bare"
    return False
