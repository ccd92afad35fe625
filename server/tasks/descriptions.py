"""BIRD's column descriptions: a CSV file a table."""

import csv
import io
import logging
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)


def read_descriptions(folder: Path) -> dict[tuple[str, str], str]:
    """Return one line of text for each described column, by lower-cased (table, column).

    Descriptions are optional help, so a file that cannot be read is passed over with a warning.
    """
    descriptions = {}
    for path in sorted(folder.glob("*")):
        if path.suffix.lower() != ".csv" or path.name.startswith("."):
            continue
        try:
            for column, text in _read_table(path):
                descriptions[path.stem.strip().lower(), column.lower()] = text
        except (OSError, csv.Error) as error:
            logger.warning("Ignored the column descriptions in %s: %s", path, error)
    return descriptions


def _read_table(path: Path) -> Iterator[tuple[str, str]]:
    rows = csv.reader(io.StringIO(_decode(path.read_bytes()), newline=""))
    header = [name.strip().lower() for name in next(rows, [])]
    if "original_column_name" not in header:
        raise csv.Error("its header has no original_column_name")
    for row in rows:
        cells = {name: " ".join(cell.split()) for name, cell in zip(header, row, strict=False)}
        column = cells.get("original_column_name", "")
        # The expanded name and the description often only repeat what came before them.
        parts = {_essence(column): "", "": ""}
        for name in ("column_name", "column_description", "value_description"):
            parts.setdefault(_essence(cells.get(name, "")), cells.get(name, ""))
        if column and (text := "; ".join(filter(None, parts.values()))):
            yield column, text


def _decode(content: bytes) -> str:
    content = content.removeprefix(b"\xef\xbb\xbf")
    try:
        return content.decode()
    except UnicodeDecodeError:  # Some of BIRD's files were saved on Windows.
        return content.decode("cp1252", errors="replace")


def _essence(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
