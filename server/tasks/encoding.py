"""Telling a text file's encoding from its bytes, without holding the file in memory."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from sql_env.errors import DataError

logger = logging.getLogger(__name__)

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Save it as CSV",
    b"SQLite format 3\0": "a database. `sql-env data generate` writes tasks for one",
}
# Western text has an accent here and there. Cyrillic, Greek or CJK has whole words of high bytes.
_NOT_WESTERN = re.compile(rb"[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")
_WORD_WITH_HIGH_BYTE = re.compile(rb"\w{0,20}[\x80-\xff][\w\x80-\xff]{0,20}")
_BLOCK_BYTES = 1 << 20


def detect_encoding(path: Path, stated: str | None = None) -> str:
    """Return an encoding in which the whole file decodes, or raise a DataError."""
    with path.open("rb") as file:
        start = file.read(4096)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise DataError(f"{path} is not a text file: it is {what}")
    declared = stated or _declared_encoding(start)
    encoding = declared or "utf-8"
    try:
        line = _first_bad_line(path, encoding)
    except UnicodeError:  # UTF-16 was stated, and the file lacks its mark.
        line = 1
    if line is None:
        return encoding
    if declared:
        name = encoding.removesuffix("-sig").upper()
        raise DataError(f"{path}, line {line}: this is not valid {name}. Save the file as UTF-8")
    _accept_as_windows_text(path)
    return "cp1252"


def _declared_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if start[1::2].count(0) > len(start) / 4:
        return "utf-16-le"
    if start[0::2].count(0) > len(start) / 4:
        return "utf-16-be"
    return None


def _first_bad_line(path: Path, encoding: str) -> int | None:
    line = 1
    with path.open(encoding=encoding, errors="sql_env.nul") as file:
        while block := file.read(_BLOCK_BYTES):
            before, bad, _ = block.partition("\0")
            line += before.count("\n")
            if bad:
                return line
    return None


# No text file holds NUL, so it can stand for whatever else does not belong in one.
codecs.register_error("sql_env.nul", lambda error: ("\0", error.end))


def _accept_as_windows_text(path: Path) -> None:
    """Nothing marks a legacy encoding, so refuse what looks wrong and say how the rest was read."""
    example = None
    for number, line in _unusual_lines(path):
        if b"\0" in line:
            raise DataError(f"{path}, line {number}: a NUL byte, which does not belong in text")
        if line.decode(errors="ignore").encode() == line:
            raise DataError(
                f"{path}, line {number}: this line is UTF-8, but others are not. "
                "Save the whole file as UTF-8"
            )
        if _NOT_WESTERN.search(line):
            raise DataError(
                f"{path}, line {number}: this is neither UTF-8 nor Windows-1252. "
                "Save the file as UTF-8"
            )
        if example is None and (word := _WORD_WITH_HIGH_BYTE.search(line)):
            example = f"line {number} has {word[0].decode('cp1252')!r}"
    logger.warning("%s is not UTF-8, and was read as Windows-1252: %s", path, example)


def _unusual_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open(encoding="latin-1") as file:  # Bytes as they are, with any kind of line end.
        for number, line in enumerate(file, start=1):
            if not line.isascii() or "\0" in line:
                yield number, line.encode("latin-1")
