"""Reading and writing files: their text, their state, the cache's folder, and whole writes."""

import io
import json
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TextIO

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
_GARBLED = re.compile("[¡-ÿ]{4}|Ã[¡-º]|\ufffd")


class EncodingError(DataError):
    """A file is not in the encoding that it was read in."""


class NulError(DataError):
    """A line holds a NUL byte, and is otherwise text."""


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, newline: str | None = None
) -> Iterator[TextIO]:
    """Open a file in its own encoding. Bytes that cannot be decoded raise an EncodingError."""
    encoding = encoding or file_encoding(path)
    with path.open(encoding=encoding, newline=newline) as file:
        try:
            yield file
        except UnicodeError:
            raise EncodingError(
                f"{path}, line {_undecodable_line(path, encoding)}: this is not valid "
                f"{encoding.upper()} text. Save the file as UTF-8"
            ) from None


def read_lines(
    path: Path, encoding: str | None = None, newline: str | None = None, *, drop_nul: bool = False
) -> Generator[str, None, None]:
    """Yield a file's lines, or raise a DataError that names one which is not text."""
    with open_text(path, encoding, newline) as file:
        done = 0
        while lines := file.readlines(io.DEFAULT_BUFFER_SIZE):
            if "\0" not in (text := "".join(lines)) and "\ufeff" not in text:
                yield from lines
            else:
                for number, line in enumerate(lines, start=done + 1):
                    if "\0" in line and not drop_nul:
                        raise _has_nul(path, number)
                    # Joining files leaves byte order marks in the middle.
                    yield line.replace("\0", "").lstrip("\ufeff")
            done += len(lines)


def read_blocks(path: Path) -> Generator[str, None, None]:
    """Yield a file's text in blocks, for a format in which one line may be a whole huge file."""
    number = 1
    with open_text(path) as file:
        while block := file.read(_BLOCK_BYTES):
            text, nul, _ = block.partition("\0")
            number += text.count("\n")
            if nul:
                raise _has_nul(path, number)
            yield block


def read_dump(path: Path, encoding: str | None = None) -> Generator[str, None, None]:
    """Yield the lines of a file of SQL, in whose values a carriage return may stand."""
    encoding = encoding or file_encoding(path)
    # A carriage return is part of a value, unless Windows has put one at each line's end.
    is_from_unix = "\r" not in next(read_lines(path, encoding, newline=""), "")[-2:]
    return read_lines(path, encoding, newline="\n" if is_from_unix else None)


def read_start(path: Path, size: int = 2**16) -> str:
    """Return enough of a file to tell what it holds, even if it is not text."""
    with path.open("rb") as file:
        start = file.read(size)
    return start.decode(guess_encoding(start), errors="replace")


def file_encoding(path: Path, declared: str | None = None) -> str:
    """Return a file's encoding. Windows-1252 gets a warning, so ask only once for a file.

    What the file `declared` counts unless it is in Unicode, as after an editor has saved it again.
    """
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES)
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise DataError(f"{path} is not a text file: it is {what}")
        # The first accent may lie deep in a large file.
        blocks = chain([start], iter(partial(file.read, _BLOCK_BYTES), b""))
        encoding = guess_encoding(block := next(filterfalse(bytes.isascii, blocks), start))
    if declared:
        is_unicode = encoding.lower().startswith("utf") and "\ufffd" not in block.decode(
            encoding, "replace"
        ).rstrip("\ufffd")
        return encoding if is_unicode else declared
    if encoding == "Windows-1252":
        _check_windows_text(path)
    return encoding


def guess_encoding(data: bytes) -> str:
    """Choose among UTF-8, UTF-16, UTF-32 and Windows-1252."""
    if data.isascii() and b"\0" not in data:  # chardet's first call takes a tenth of a second.
        return "utf-8"
    found = chardet.detect(
        data.translate(_MASK_ASCII), max_bytes=_BLOCK_BYTES, include_encodings=_ENCODINGS
    )
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def _check_windows_text(path: Path) -> None:
    """Refuse garbled text, and warn of any other: almost any bytes pass for Windows-1252."""
    example = None
    with path.open(encoding="cp1252", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            if line.isascii():
                continue
            if _GARBLED.search(line):
                raise EncodingError(
                    f"{path}, line {number}: this is neither UTF-8 nor Windows-1252 throughout. "
                    "Save the file as UTF-8"
                )
            if not example:  # It shows no word, since that could be a password.
                letters = sorted(set(filterfalse(str.isascii, line)))
                example = f"line {number} has {', '.join(map(repr, letters[:5]))}"
    logger.warning("%s is not UTF-8, and was read as Windows-1252: %s", path, example)


def _undecodable_line(path: Path, encoding: str) -> int:
    """Find the first line that differs between marking bad bytes and dropping them."""
    number = 1
    with (
        path.open(encoding=encoding, errors="replace") as marked,
        path.open(encoding=encoding, errors="ignore") as dropped,
        suppress(UnicodeError),  # UTF-16 with no byte order mark fails under any handler.
    ):
        while (text := marked.readline(_BLOCK_BYTES)) and text == dropped.readline(_BLOCK_BYTES):
            number += text.endswith("\n")
    return number


def _has_nul(path: Path, line: int) -> NulError:
    return NulError(f"{path}, line {line}: this holds a NUL byte, which is not text")


def without_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair, which UTF-8 cannot hold, by a question mark."""
    return text.encode(errors="replace").decode()


class Stamp(NamedTuple):
    """A file's state, which any write changes."""

    size: int
    modified: int
    changed: int
    """Unlike `modified`, `cp -p` and `rsync` cannot set it back."""


def raise_if_interrupt(error: OSError) -> None:
    """A signal handler's TimeoutError is an OSError too, but has no number from the system."""
    if error.errno is None:
        raise error


def stamp(path: Path) -> Stamp | None:
    """Return a file's state, or None if nothing can be seen at the path."""
    if "\0" in str(path):
        return None
    try:
        status = os.stat(path)
    except UnicodeError:
        return None
    except OSError as error:
        raise_if_interrupt(error)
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


def visible_entries(folder: Path) -> list[Path]:
    """List a folder, less hidden files, macOS litter and Office lock files."""
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith((".", "__MACOSX", "~$"))]


def cache_folder() -> Path:
    """Return `SQL_ENV_CACHE`, or else the user's cache folder."""
    configured = os.environ.get("SQL_ENV_CACHE")
    return Path(configured).expanduser() if configured else user_cache_path("sql-env")


def spider_folder() -> Path:
    return cache_folder() / "spider"


@contextmanager
def new_file(
    out: Path, *, force: bool, suffix: str = "", sources: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a draft that becomes `out`. A bad destination is refused before the work starts."""
    check_destination(out, suffix, sources)
    _refuse_to_replace(out, force)
    with atomic_write(out) as draft:
        yield draft
        _refuse_to_replace(out, force)  # It may have appeared meanwhile.


def check_destination(out: Path, suffix: str = "", sources: Iterable[Path] = ()) -> None:
    """Raise UsageError for a path that not even --force may write to."""
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Name a file in it")
    if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
        raise UsageError(f"{out} is a source, so it cannot be the output too. Name another file")
    if suffix and out.suffix.lower() != suffix:
        raise UsageError(f"{out} must end in {suffix}, as that is the format that is written")


def _refuse_to_replace(out: Path, force: bool) -> None:
    if out.exists() and not force:
        raise UsageError(f"{out} already exists. Add --force to replace it")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield the path of a draft, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".sql-env-draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)


def write_json_lines(path: Path, records: Iterable[Mapping[str, object]]) -> int:
    """Write a record a line, and return how many there were."""
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for record in records:
            print(json.dumps(record, ensure_ascii=False), file=file)
            count += 1
    return count
