"""Reads BIRD's column descriptions, which are one CSV file for each table."""

import csv
import io
import logging
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from sql_env.server.engines.profile import plain_name
from sql_env.server.engines.schema import Table
from sql_env.server.files import guess_encoding

logger = logging.getLogger(__name__)

_KEY = "originalcolumnname"
# Maps each byte that `surrogateescape` sets aside to its character in Windows-1252.
_AS_WINDOWS = dict(enumerate(bytes(range(0x80, 0x100)).decode("cp1252", "replace"), start=0xDC80))


def read_descriptions(folder: Path, tables: Sequence[Table] = ()) -> dict[tuple[str, str], str]:
    """Return one line of text for each described column, by lower-cased (table, column).

    Descriptions are optional help, so a file that cannot be read is passed over with a warning.
    A description of a table or column that `tables` lacks gets a warning too.
    """
    columns = {table.name.lower(): {c.name.lower() for c in table.columns} for table in tables}
    descriptions: dict[tuple[str, str], str] = {}
    for path in sorted(folder.glob("*")):
        if path.suffix.lower() != ".csv" or path.name.startswith("."):
            continue
        try:
            texts = {column.lower(): text for column, text in _read_table(path)}
        except (OSError, csv.Error) as error:
            logger.warning("Ignored the column descriptions in %s: %s", path, error)
            continue
        table = path.stem.strip().lower()
        descriptions |= {(table, column): text for column, text in texts.items()}
        if table in columns:
            for column in sorted(texts.keys() - columns[table]):
                _warn_of_unknown(path, "column", column, columns[table])
        elif tables:
            _warn_of_unknown(path, "table", table, columns)
    return descriptions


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
