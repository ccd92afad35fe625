"""PostgreSQL as an engine. Nothing is imported or started until one of its databases is opened."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.contract import Database, Engine, Source, first_bytes, snapshot_time_in
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import DEFAULT_NOW, Limits
from sql_env.server.engines.postgres.programs import find_clock_library, find_programs
from sql_env.server.engines.sqlite.connection import HEADER
from sql_env.server.engines.sqlite.engine import SQLite

_SCRIPT_MARK = b"/**/"  # An empty comment, with which no SQLite database starts.
_MAKE_PLAIN = "`pg_restore --file NEW.sql` makes it plain"
_NOT_PLAIN = {
    b"PGDMP": f"it is in pg_dump's custom format. {_MAKE_PLAIN}",
    b"toc.dat": f"it is in pg_dump's tar format. {_MAKE_PLAIN}",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer, which `git lfs pull` replaces",
}
# No table or column can be called these without quotes.
_RESERVED = """all analyse analyze and any array as asc asymmetric authorization binary both case
cast check collate collation column concurrently constraint create cross current_catalog
current_date current_role current_schema current_time current_timestamp current_user default
deferrable desc distinct do else end except false fetch for foreign freeze from full grant group
having ilike in initially inner intersect into is isnull join lateral leading left like limit
localtime localtimestamp natural not notnull null offset on only or order outer overlaps placing
primary references returning right select session_user similar some symmetric system_user table
tablesample then to trailing true union unique user using variadic verbose when where window with"""
_RESERVED_WORDS = frozenset(_RESERVED.split())
_PLAIN_NAME = re.compile(r"[^\W\dA-Z][^\WA-Z]*")


class PostgreSQL(Engine):
    """Opens plain SQL dumps, and SQLite databases, which it converts."""

    name = "PostgreSQL"
    dialect = "postgres"
    suffixes = (".sql", ".sqlite", ".db")

    json_separator = ", "
    has_bare_columns = False
    nulls_sort_first = False
    has_case_blind_columns = False
    dividing_by_zero_fails = True
    has_date_types = True
    single_float_types = ("real", "float4")
    has_double_quoted_strings = False

    @property
    def version(self) -> str:
        programs = find_programs()
        find_clock_library(programs)
        return programs.version

    def check_file(self, path: Path) -> None:
        if (path / "toc.dat").is_file():
            raise DataError(f"{path} is in pg_dump's directory format. {_MAKE_PLAIN}")
        start = first_bytes(path)
        causes = (cause for magic, cause in _NOT_PLAIN.items() if start.startswith(magic))
        if cause := next(causes, "") if start else "the file is empty":
            raise DataError(f"{path} is not a plain SQL dump: {cause}")

    def snapshot_time(self, path: Path) -> datetime | None:
        """Read a dump's first line, where the time is a comment, or else ask SQLite."""
        with suppress(OSError), path.open("rb") as file:
            if not (line := file.readline(100)).startswith(HEADER):
                return snapshot_time_in([line.decode("utf-8-sig", "replace").removeprefix("-- ")])
        return SQLite().snapshot_time(path)

    def open(
        self, source: Source, limits: Limits | None = None, now: datetime = DEFAULT_NOW
    ) -> Database:
        find_programs()  # It says what to install, which a failed import would not.
        from sql_env.server.engines.postgres.conversion import Conversion
        from sql_env.server.engines.postgres.database import Loaded, PostgresDatabase
        from sql_env.server.engines.postgres.dump import Dump

        limits = limits or Limits()
        is_file = isinstance(source, Path)
        start = first_bytes(source) if isinstance(source, Path) else source
        if start.startswith(_SCRIPT_MARK) or (is_file and not start.startswith(HEADER)):
            return PostgresDatabase(self, source, Loaded(Dump(source), limits, now))
        return PostgresDatabase(self, source, Loaded(Conversion(source, self, limits), limits, now))

    def source_of(self, script: str, now: datetime) -> bytes:
        return _SCRIPT_MARK + script.encode()

    def name_text(self, name: str) -> str:
        return name if _PLAIN_NAME.fullmatch(name) and name not in _RESERVED_WORDS else quote(name)
