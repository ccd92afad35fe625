"""Reads a task file's records one at a time, from JSON Lines, JSON, CSV or Parquet."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from importlib.util import find_spec
from math import isinf
from pathlib import Path
from typing import Any, NamedTuple

from sql_env.errors import DataError
from sql_env.server.files import read_blocks, read_start
from sql_env.server.tasks.csv_file import CsvFile

NEEDS_EXTRA = "Parquet needs pyarrow: install this package's parquet extra"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_RECORD_CHARACTERS = 64 * 2**20

_PARQUET_BATCH_ROWS = 512
_MAX_LITERAL_CHARACTERS = 2**17  # Python takes far more memory over one than JSON does.
# Commas count as space, so a missing or trailing one between two tasks does no harm.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\n]*)*")
_WRAPPER = re.compile(r'\{\s*"(?:tasks|data|questions)"\s*:\s*\[')


class Record(NamedTuple):
    """One task as its file has it, before its fields are recognised."""

    line: int
    """The line, or in Parquet the row. Both count from 1."""
    names: tuple[str, ...]
    """The names as the file spells them, repeats included."""
    values: Sequence[object]


class Skip(NamedTuple):
    """Stands for the record of a published task that cannot be graded here."""

    cause: str
    """The words that follow "because" in a message."""
    id: str | None = None


class _Object(list[tuple[str, object]]):
    """A JSON object's pairs. A dict would silently drop one of two with the same name."""


class _Number(str):
    """A JSON number with a fraction or an exponent, as it was written."""

    __slots__ = ()


# Numbers stay as they were written: an id of 1.10 is not 1.1. Raw tabs in a string are harmless.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_Object, parse_float=_Number, parse_constant=lambda _: None, strict=False
)


def read_records(path: Path) -> Iterator[Record]:
    """Yield a file's records, or raise a DataError that names the line at fault."""
    if is_parquet(path):
        return _parquet_records(path)
    if is_json(path):
        return read_json_records(path)
    file = CsvFile(path)
    names = tuple(file.header.cells)
    return (Record(row.line, names, row.cells) for row in file.rows())


def read_json_records(path: Path) -> Iterator[Record]:
    return _JsonReader(path).records()


def is_json(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES or read_start(path).lstrip().startswith(("{", "["))


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def place(path: Path, line: int) -> str:
    """Name a record's place as its file's format does: "line 3" or "row 3"."""
    return f"{'row' if is_parquet(path) else 'line'} {line}"


def error_at(path: Path, line: int, cause: object) -> DataError:
    """Make the error that names a record's file and place."""
    return DataError(f"{path}, {place(path, line)}: {cause}")


def member(value: object, name: str) -> object:
    """Return what an object holds under `name`, or None if it lacks that or is no object."""
    return dict(value).get(name) if isinstance(value, _Object | dict) else None


def inner_record(value: object, line: int) -> Record | None:
    """Return an object inside a record as a record of its own, or None if it is no object."""
    if not isinstance(value, _Object | dict):
        return None
    pairs = list(value.items()) if isinstance(value, dict) else value
    return Record(line, tuple(str(name) for name, _ in pairs), [each for _, each in pairs])


def as_list(value: object) -> list[object] | None:
    """Return a list, or the one that a cell holds as JSON or as pandas writes it, or else None."""
    if isinstance(value, str) and (text := value.strip()).startswith("["):
        try:
            value = _DECODER.decode(text)
        except (ValueError, RecursionError):
            with (
                suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                value = ast.literal_eval(text) if len(text) < _MAX_LITERAL_CHARACTERS else None
    return value if type(value) is list else None


def json_text(value: object) -> str:
    """Write a record's value as JSON, with every digit. What JSON has no type for becomes text."""
    if isinstance(value, _Object | dict):
        pairs = value.items() if isinstance(value, dict) else value
        members = [f"{json_text(str(name))}: {json_text(each)}" for name, each in pairs]
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(json_text, value))}]"
    if isinstance(value, _Number | Decimal):
        return str(value)
    if isinstance(value, float) and isinf(value):
        value = str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


class _JsonReader:
    """Reads objects one by one, alone or in an array. It holds only a window of the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = read_blocks(path)
        self._text, self._position = "", 0
        self._line = 1  # The line of `_position`.
        self._indent = 0  # How much of the window's first line lies before it.

    def records(self) -> Iterator[Record]:
        self._skip_gap()
        closers = ""
        if wrapper := _WRAPPER.match(self._text, self._position):
            closers = "]}"
            self._move_to(wrapper.end())
        elif self._text.startswith("[", self._position):
            closers = "]"
            self._move_to(self._position + 1)

        while first := self._skip_gap():
            if closers.startswith(first):
                closers = closers[1:]
                self._move_to(self._position + 1)
            elif first == "{":
                yield self._record()
            else:
                found = self._text[self._position : self._position + 30].splitlines()[0]
                raise self._error(f"expected a task in {{...}}, not {found!r}")
        if closers:
            raise self._error(f"the file ends before its closing {closers[0]}")

    def _skip_gap(self) -> str:
        """Move to the next character that counts, and return it. At the end there is none."""
        while True:
            gap = _GAP.match(self._text, self._position)
            end = gap.end() if gap else self._position
            # The window may end inside a comment, or between its two slashes.
            if end + 1 < len(self._text) or not self._widen():
                self._move_to(end)
                return self._text[end : end + 1]

    def _record(self) -> Record:
        while True:
            try:
                pairs, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # A window that ends inside a task gives an error at its end, or in its last string.
                is_cut = error.pos > len(self._text) - 20 or error.msg.startswith("Unterminated")
                if not (is_cut and self._widen()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise self._error("a value is too long or too deeply nested") from None
            else:
                names, values = zip(*pairs, strict=True) if pairs else ((), ())
                record = Record(self._line, names, values)
                self._move_to(end)
                return record

    def _widen(self) -> bool:
        """Drop what has been read, and at least double what is left. False at the file's end."""
        left = len(self._text) - self._position
        if left > MAX_RECORD_CHARACTERS:
            raise self._error("this task is longer than 64 MB, the limit for one")
        blocks = []
        for block in self._blocks:
            blocks.append(block)
            if (left := left - len(block)) <= 0:
                break
        if not blocks:
            return False
        self._indent = self._column(self._position) - 1
        self._text, self._position = "".join([self._text[self._position :], *blocks]), 0
        return True

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _column(self, position: int) -> int:
        newline = self._text.rfind("\n", 0, position)
        return position - newline + (self._indent if newline < 0 else 0)

    def _error(self, cause: str) -> DataError:
        return DataError(f"{self._path}, line {self._line}: {cause}")

    def _invalid(self, error: json.JSONDecodeError) -> DataError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        start = "" if line == self._line else f", in the task that starts on line {self._line}"
        column = self._column(error.pos)
        return DataError(
            f"{self._path}, line {line}: not valid JSON at column {column}{start}: "
            f"{error.msg.removesuffix(' at').removesuffix(' starting')}"
        )


def has_pyarrow() -> bool:
    return find_spec("pyarrow") is not None


def parquet_columns(path: Path) -> list[str]:
    with open_parquet(path) as file:
        return list(file.schema_arrow.names)


def _parquet_records(path: Path) -> Iterator[Record]:
    with open_parquet(path) as file:
        batches = file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Record(number, tuple(row), tuple(map(_plain, row.values())))


def _plain(value: object) -> object:
    """Turn bytes into text, and NaN, which pandas stores for a gap, into None."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # A field that we use is then refused.
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return None if value != value else value


@contextmanager
def open_parquet(path: Path, int96_unit: str = "us") -> Iterator[Any]:
    """Yield a `pyarrow.parquet.ParquetFile`, whose errors become DataErrors.

    Spark's old INT96 timestamps are read in `int96_unit`. Nanoseconds overflow after 2262.
    """
    if not has_pyarrow():
        raise DataError(f"{path} cannot be read. {NEEDS_EXTRA}")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    # Given a name, pyarrow would take one that looks like a URL for an address to fetch.
    with path.open("rb") as file:
        try:
            yield ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
            )
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise DataError(f"{path} is not a whole Parquet file: {error}") from None
