"""What every source of an import shares: telling its kind, naming its tables, and batching rows."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from importlib.util import find_spec
from itertools import chain, takewhile
from pathlib import Path

from sql_env.errors import DataError, UsageError
from sql_env.server.engines.sqlite.writer import MAX_COLUMNS

logger = logging.getLogger(__name__)

_OTHER_FORMATS = (".json", ".jsonl", ".ndjson", ".xml", ".html")
# A table in one of these formats keeps the files of its earlier versions, which only its log tells.
_LOGS = {
    "_delta_log": "Delta Lake",
    "metadata/*.metadata.json": "Apache Iceberg",
    ".hoodie": "Apache Hudi",
}
_OLE_MARK = b"\xd0\xcf\x11\xe0"

OnRows = Callable[[str, int], None]
"""A callback that gets a table's name, and how many of its rows are done."""


class Kind(Enum):
    """A format that can be imported. Its value is its name in messages."""

    CSV = "CSV files"
    EXCEL = "Excel workbooks"
    PARQUET = "Parquet files"
    DUMP = "SQL dumps"
    SQLITE = "SQLite files"
    DUCKDB = "DuckDB files"
    SERVER = "database servers"


_MARKS = (
    (0, b"SQLite format 3\0", Kind.SQLITE),
    (8, b"DUCK", Kind.DUCKDB),
    (0, b"PAR1\x15", Kind.PARQUET),
    (0, b"PRAGMA foreign_keys=OFF;", Kind.DUMP),
    (0, b"BEGIN TRANSACTION;", Kind.DUMP),
)
_SUFFIXES = {
    **dict.fromkeys((".sqlite", ".db"), Kind.SQLITE),
    **dict.fromkeys((".duckdb", ".ddb"), Kind.DUCKDB),
    **dict.fromkeys((".parquet", ".pq"), Kind.PARQUET),
    **dict.fromkeys((".xlsx", ".xlsm"), Kind.EXCEL),
    **dict.fromkeys((".sql", ".dump"), Kind.DUMP),
}


def kind_of(path: Path) -> Kind:
    """Tell a file's format by its first bytes, or else by its suffix."""
    if path.is_dir():  # Any other folder has been replaced by its files.
        return Kind.PARQUET
    with path.open("rb") as file:
        start = file.read(32)
    for offset, mark, kind in _MARKS:
        if start.startswith(mark, offset) and (not offset or b"\0" in start):
            return kind
    suffix = path.suffix.lower()
    if start.startswith(_OLE_MARK) or suffix in (".xlsb", ".ods"):
        raise DataError(
            f"{path} is a workbook in another format, or has a password. Save it as a plain .xlsx"
        )
    if suffix in _OTHER_FORMATS:
        raise DataError(f"{path} is in a format that cannot be imported. Save it as CSV")
    return _SUFFIXES.get(suffix, Kind.CSV)


def is_parquet_folder(path: Path) -> bool:
    """Tell whether a folder holds one table as parts or as folders like year=2024."""
    parts = chain(path.glob("part[-.]*.parquet"), path.glob("*=*/**/*.parquet"))
    return path.is_dir() and (path.suffix.lower() == ".parquet" or any(parts))


def refuse_logged_table(folder: Path) -> None:
    """Refuse a table that has a log, or one of its folders, as deleted rows would come back."""
    table = folder.resolve()
    inside = takewhile(
        lambda each: "=" in each.name or each.name == "data", (table, *table.parents)
    )
    for place in (table, *(each.parent for each in inside)):
        for log, name in _LOGS.items():
            if any(place.glob(log)):
                raise DataError(
                    f"{place} is a table of {name}, whose files also hold the rows that it has "
                    "deleted. Export it as plain Parquet, and import that"
                )


def require_extra(path: Path, package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise UsageError(
            f"{path} needs {package}, which is not installed. "
            f"Install the `{extra}` extra: uv sync --extra {extra}"
        )


def table_name(title: str) -> str:
    return re.sub(r"\W+", "_", title).strip("_") or "data"


def column_names(header: Sequence[str], place: str) -> list[str]:
    """Name the columns, making up a name in place of one that is blank or repeated."""
    names = [" ".join(cell.split()) for cell in header]
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{place}: {len(names)} columns, but SQLite allows {MAX_COLUMNS}")
    taken = {name.lower() for name in names}
    seen: set[str] = set()
    for position, name in enumerate(names):
        if not name or name.lower() in seen:
            new = f"{name or 'column'}_{position + 1}"
            while new.lower() in taken:
                new += "_"
            if name:
                logger.warning("%s has two columns named %r. The second is %r", place, name, new)
            names[position] = new
        seen.add(name.lower())
    return names


def is_named(wanted: str, table: str, column: str) -> bool:
    """Tell whether an option's COLUMN or TABLE.COLUMN means this column."""
    return wanted.lower() in (column.lower(), f"{table}.{column}".lower())


def chosen(wanted: str, known: Collection[str], kind: str) -> str:
    """Return the known name that the user means, whatever its case."""
    if wanted in known:
        return wanted
    for name in known:
        if name.lower() == wanted.lower():
            return name
    raise UsageError(f"There is no {kind} {wanted!r}. Choose from: {', '.join(known) or 'none'}")


def batch_rows(width: int) -> int:
    """Return how many rows of this width to handle at a time."""
    return max(1, min(1000, 20_000 // width))
