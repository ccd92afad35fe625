"""The moment at which `data import` took a snapshot, kept inside the file that it wrote.

A PostgreSQL dump has it in a comment on its first line. A SQLite file has it in the name of an
index that holds no row, which is no table or view, and outlasts VACUUM and `.dump`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import apsw

from sql_env.errors import DataError
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.result import Row
from sql_env.server.engines.sqlite.connection import HEADER, connect

_LABEL = "sql-env snapshot "
_MARK = re.compile(_LABEL + r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)")
_INDEXES = f"SELECT name FROM sqlite_master WHERE type = 'index' AND name GLOB '{_LABEL}*'"
# A virtual table takes no index, so it is left to one of the tables that hold its rows.
_INDEXABLE = (
    "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'shadow')"
    " AND name NOT LIKE 'sqlite!_%' ESCAPE '!' ORDER BY type = 'shadow', wr, name LIMIT 1"
)


def snapshot_time(path: Path) -> datetime | None:
    """Return the moment in UTC, or None for a file that has none or cannot be read."""
    with suppress(OSError, DataError, apsw.Error):
        with path.open("rb") as file:
            start = file.readline(100)
        if not start.startswith(HEADER):
            return _moment_in([start.decode("utf-8-sig", "replace").removeprefix("-- ")])
        with closing(connect(path)) as connection:
            return _moment_in(str(name) for (name,) in connection.execute(_INDEXES))
    return None


def dump_heading(moment: datetime) -> str:
    """Return the first line for a PostgreSQL dump."""
    return f"-- {_mark(moment)}\n"


def record_time(run: Callable[[str], Sequence[Row]], moment: datetime) -> None:
    """Mark the SQLite database on which `run` runs SQL. One that has a moment keeps it."""
    if not run(_INDEXES):
        for (table,) in run(_INDEXABLE):
            run(f"CREATE INDEX main.{quote(_mark(moment))} ON {quote(str(table))} (0) WHERE 0")


def _mark(moment: datetime) -> str:
    return f"{_LABEL}{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _moment_in(texts: Iterable[str]) -> datetime | None:
    for found in filter(None, map(_MARK.match, texts)):
        with suppress(ValueError):
            return datetime.fromisoformat(found[1])
    return None
