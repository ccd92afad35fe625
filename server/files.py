"""Reading and writing files: their text, their state, the cache's folder, and whole writes.

Pydantic refuses it in actions and reset options. Text that enters another way passes through here.
"""

import codecs
import json
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import chardet
from platformdirs import user_cache_path

from sql_env.errors import DataError, UsageError

logger = logging.getLogger(__name__)

# Given more to choose from, chardet misreads short Windows-1252 files.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet takes a file that starts with BMI for a bitmap. ASCII letters say nothing of an encoding,
# so they are masked before it looks.
_MASK_ASCII = bytes.maketrans(bytes(range(0x11, 0x80)), b"x" * 0x6F)
_BLOCK_BYTES = 1 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PGDMP": "a PostgreSQL archive. Restore it, and import that server by its URL",
    b"PAR1\x15": "a Parquet file. Save it as CSV",
    b"SQLite format 3\0": "a database. `sql-env data generate` writes tasks for one",
}
# What Cyrillic, Greek or stray UTF-8 turns into when it is read as Windows-1252.
_GARBLED = re.compile("[¡-ÿ]{4}|Ã[¡-º]")
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\0-\x7f]\w{0,20}")

# No text holds half of a surrogate pair, so one can mark the line on which decoding failed.
_UNDECODED = "\ud800"
codecs.register_error("sql_env.mark", lambda error: (_UNDECODED, error.end))


class NulError(DataError):
    """A line holds a NUL byte, and is otherwise text."""


def guess_encoding(data: bytes) -> str:
    found = chardet.detect(
        data.translate(_MASK_ASCII), max_bytes=_BLOCK_BYTES, include_encodings=_ENCODINGS
    )
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def read_start(path: Path, size: int = 2**16) -> str:
    """Return enough of a file to tell what it holds, even if it is not text."""
    with path.open("rb") as file:
        start = file.read(size)
    return start.decode(guess_encoding(start), errors="replace")


def file_encoding(path: Path) -> str:
    """Guess from the first block that is not ASCII, which may lie deep in a large file."""
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES)
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise DataError(f"{path} is not a text file: it is {what}")
        file.seek(0)
        blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
        encoding = guess_encoding(next((b for b in blocks if not b.isascii()), start))
    if encoding == "Windows-1252":
        _report_windows_text(path)
    return encoding


def read_lines(
    path: Path, encoding: str, newline: str | None = None, *, drop_nul: bool = False
) -> Generator[str, None, None]:
    """Yield a file's lines, or raise a DataError that names the first that is not text."""
    number = 1
    with path.open(encoding=encoding, errors="sql_env.mark", newline=newline) as file:
        try:
            for number, line in enumerate(file, start=1):
                if _UNDECODED in line:
                    raise UnicodeError
                if "\0" in line:
                    if not drop_nul:
                        raise _has_nul(path, number)
                    line = line.replace("\0", "")
                yield line.lstrip("\ufeff")  # Joining files leaves byte order marks in the middle.
        except UnicodeError:
            raise _not_text(path, number, encoding) from None


def read_dump(path: Path, encoding: str | None = None) -> Generator[str, None, None]:
    """The lines of a file of SQL, in whose values a carriage return may stand."""
    codec = encoding or file_encoding(path)
    # It is part of a value, unless Windows has put one at each line's end.
    is_from_unix = next(read_lines(path, codec, newline=""), "")[-2:].count("\r") == 0
    return read_lines(path, codec, newline="\n" if is_from_unix else None)


def read_blocks(path: Path, encoding: str) -> Generator[str, None, None]:
    """As `read_lines`, for a format in which one line may be the whole of a huge file."""
    number = 1
    with path.open(encoding=encoding, errors="sql_env.mark") as file:
        try:
            while block := file.read(_BLOCK_BYTES):
                text = block.partition(_UNDECODED)[0].partition("\0")[0]
                number += text.count("\n")
                if block.startswith("\0", len(text)):
                    raise _has_nul(path, number)
                if len(text) < len(block):
                    raise UnicodeError
                yield block
        except UnicodeError:
            raise _not_text(path, number, encoding) from None


def _has_nul(path: Path, line: int) -> NulError:
    return NulError(f"{path}, line {line}: this holds a NUL byte, which is not text")


def _not_text(path: Path, line: int, encoding: str) -> DataError:
    return DataError(
        f"{path}, line {line}: this is not valid {encoding.upper()} text. Save the file as UTF-8"
    )


def _report_windows_text(path: Path) -> None:
    """Any bytes pass for Windows-1252, so show the user a word as it was read."""
    example = None
    for number, line in enumerate(read_lines(path, "cp1252", drop_nul=True), start=1):
        if not line.isascii() and (word := _ACCENTED_WORD.search(line)):
            if _GARBLED.search(line):
                raise DataError(
                    f"{path}, line {number}: this is neither UTF-8 nor Windows-1252 throughout. "
                    "Save the file as UTF-8"
                )
            example = example or f"line {number} has {word[0]!r}"
    logger.warning("%s is not UTF-8, and was read as Windows-1252: %s", path, example)


def without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield the path of a draft, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".sql-env-draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)


class Stamp(NamedTuple):
    """What any write changes."""

    size: int
    modified: int
    changed: int
    """Unlike `modified`, `cp -p` and `rsync` cannot set it back."""


def stamp(path: Path) -> Stamp | None:
    """None if there is nothing at the path that can be seen."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Watch:
    """The paths that something was loaded from. Add each before it is read."""

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp | None] = {}

    def add(self, *paths: Path) -> None:
        for path in paths:
            self._stamps.setdefault(path, stamp(path))

    def has_changed(self) -> bool:
        return any(stamp(path) != seen for path, seen in self._stamps.items())


def cache_folder() -> Path:
    configured = os.environ.get("SQL_ENV_CACHE")
    return Path(configured).expanduser() if configured else user_cache_path("sql-env")


def spider_folder() -> Path:
    return cache_folder() / "spider"


@contextmanager
def new_file(
    out: Path, *, force: bool, suffix: str = "", sources: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a draft that becomes `out`. A bad destination is refused before the work starts."""
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Name a file in it")
    if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
        raise UsageError(f"{out} is a source, so it cannot be the output too. Name another file")
    if suffix and out.suffix.lower() != suffix:
        raise UsageError(f"{out} must end in {suffix}, as that is the format that is written")
    _refuse_to_replace(out, force)
    with atomic_write(out) as draft:
        yield draft
        _refuse_to_replace(out, force)  # It may have appeared meanwhile.


def write_json_lines(path: Path, records: Iterable[Mapping[str, object]]) -> int:
    """Write a record a line, and return how many there were."""
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for record in records:
            print(json.dumps(record, ensure_ascii=False), file=file)
            count += 1
    return count


def _refuse_to_replace(out: Path, force: bool) -> None:
    if out.exists() and not force:
        raise UsageError(f"{out} already exists. Add --force to replace it")
