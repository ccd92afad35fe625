"""Reads column descriptions: BIRD's CSV file for each table, and LiveSQLBench's one JSON file."""

import csv
import io
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.profile import plain_name
from sql_env.server.engines.schema import Table
from sql_env.server.files import guess_encoding
from sql_env.server.tasks.records import inner_record, read_json_records

logger = logging.getLogger(__name__)

MEANINGS_SUFFIX = "_column_meaning_base.json"

_KEY = "originalcolumnname"
# Maps each byte that `surrogateescape` sets aside to its character in Windows-1252.
_AS_WINDOWS = dict(enumerate(bytes(range(0x80, 0x100)).decode("cp1252", "replace"), start=0xDC80))


def read_descriptions(place: Path, tables: Sequence[Table] = ()) -> dict[tuple[str, str], str]:
    """Return one line of text for each described column, by lower-cased (table, column).

    Descriptions are optional help, so a file that cannot be read is passed over with a warning.
    A description of a table or column that `tables` lacks gets a warning too.
    """
    columns = {table.name.lower(): {c.name.lower() for c in table.columns} for table in tables}
    descriptions: dict[tuple[str, str], str] = {}
    files = (
        p for p in place.glob("*") if p.suffix.lower() == ".csv" and not p.name.startswith(".")
    )
    for path in [place] if place.is_file() else sorted(files):
        try:
            found = _read_meanings(path) if path is place else {path.stem: dict(_read_table(path))}
        except (OSError, csv.Error, DataError, RecursionError) as error:
            logger.warning("Ignored the column descriptions in %s: %s", path, error)
            continue
        for name, described in found.items():
            table, texts = name.strip().lower(), {c.lower(): text for c, text in described.items()}
            descriptions |= {(table, column): text for column, text in texts.items()}
            if table in columns:
                for column in sorted(texts.keys() - columns[table]):
                    _warn_of_unknown(path, "column", column, columns[table])
            elif tables:
                _warn_of_unknown(path, "table", table, columns)
    return descriptions


def _read_meanings(path: Path) -> dict[str, dict[str, str]]:
    """Read an object whose keys are `db|table|column`, by table and then by column."""
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    for record in read_json_records(path):
        for key, meaning in zip(record.names, record.values, strict=True):
            *_, table, column = ["", *key.split("|")]
            tables[table][column] = _meaning_text(meaning)
    return tables


def _meaning_text(meaning: object) -> str:
    """Write a meaning as one line. That of a JSON column also has one for each of its members."""
    if not (parts := inner_record(meaning, 0)):
        return " ".join(str(meaning or "").split())
    texts = zip(parts.names, map(_meaning_text, parts.values), strict=True)
    return " ".join(
        text if name.endswith("_meaning") else f"{name}: {text}" for name, text in texts
    )


def _warn_of_unknown(path: Path, kind: str, name: str, known: Collection[str]) -> None:
    advice = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name[:100], known, n=1))
    logger.warning("%s: ignored the %s %r, which the database lacks.%s", path, kind, name, advice)


def _read_table(path: Path) -> Iterator[tuple[str, str]]:
    header, rows = _find_header(_decode(path.read_bytes()))
    for row in rows:
        cells = {name: " ".join(cell.split()) for name, cell in zip(header, row, strict=False)}
        column = cells.get(_KEY, "")
        # The expanded name and the description often only repeat what came before them.
        parts = {plain_name(column): "", "": ""}
        for name in ("columnname", "columndescription", "valuedescription"):
            parts.setdefault(plain_name(cells.get(name, "")), cells.get(name, ""))
        if column and (text := "; ".join(filter(None, parts.values()))):
            yield column, text


def _decode(content: bytes) -> str:
    if b"\0" in content:  # UTF-16 or UTF-32
        return content.decode(guess_encoding(content), errors="replace")
    # Some of BIRD's files mix UTF-8 with Windows-1252, under UTF-8's mark.
    return content.decode("utf-8-sig", errors="surrogateescape").translate(_AS_WINDOWS)


def _find_header(text: str) -> tuple[list[str], Iterator[list[str]]]:
    """Find the header. This forgives more than `CsvFile`: nobody can mend a published file."""
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        for row in rows:
            header = [plain_name(name) for name in row]
            if _KEY in header:
                return header, rows
    raise csv.Error("it has no original_column_name in a header")
