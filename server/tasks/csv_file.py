"""Reads CSV as people and spreadsheets save it, a row at a time."""

import csv
import logging
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import dropwhile, islice, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sql_env.errors import DataError, UsageError
from sql_env.server.files import NulError, file_encoding, read_lines

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 50
"""How many rows decide the delimiter and the header."""

_VALUE_LIKE = re.compile(r"\s*-?\d[\d.,:/-]*\s*")
_YEAR = re.compile(r"(19|20)\d\d")

_DELIMITERS = (",", ";", "\t", "|")
_LIST_MARKS = (";", "|")
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_BLANKS = " \t\xa0\x1a"  # Ctrl-Z ends files from DOS.
_MAX_CELL_CHARACTERS = 16 * 2**20

Quotes = Literal["double", "backslash", "none"]
DecimalMark = Literal[".", ","]


class CsvRow(NamedTuple):
    """A row's cells, and the line on which it starts."""

    line: int
    cells: list[str]


_new_row = partial(tuple.__new__, CsvRow)  # A call of CsvRow takes half as long as parsing the row.


@dataclass(frozen=True, slots=True)
class CsvOptions:
    """The options of `data import` that say how to read cells. What is None is detected."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    date_formats: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    nulls: tuple[str, ...] = ()
    latest_year: int | None = None
    quotes: Quotes | None = None
    skip_lines: int | None = None
    has_header: bool = True
    header_rows: int | None = None
    drop_nul: bool = False

    @property
    def starts_at_once(self) -> bool:
        """Whether the options say where the table starts, so that no title is looked for."""
        return self.skip_lines is not None or not self.has_header or (self.header_rows or 1) > 1

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"--delimiter takes one character or `tab`, not {self.delimiter!r}")
        if self.delimiter == "\\" and self.quotes == "backslash":
            raise UsageError("--quotes backslash needs another --delimiter")
        if self.header_rows and not self.has_header:
            raise UsageError("--no-header and --header-rows contradict each other")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding does not know {self.encoding!r}") from None
        for pattern in self.date_formats:
            try:
                datetime.strptime(datetime.now(UTC).strftime(pattern), pattern)
            except (ValueError, re.error):
                raise UsageError(f"--date-format {pattern!r} is no format like %d/%m/%Y") from None


def allow_long_cells() -> None:
    """Raise the csv module's limit, which is process-wide and less than a document in a cell."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))


class CsvFile:
    """A CSV file, with its encoding, delimiter and header worked out.

    A task file is read with no `options`. No message then names one.
    """

    def __init__(self, path: Path, options: CsvOptions | None = None) -> None:
        allow_long_cells()
        self.path, self._has_options = path, options is not None
        self._options = options or CsvOptions()
        self._encoding = self._options.encoding or file_encoding(path)
        self._skipped = self._options.skip_lines or 0
        self._has_warned_of_quote = False
        with closing(self._lines()) as lines:
            if stated := _EXCEL_DELIMITER_LINE.fullmatch(next(lines, "")):
                self._skipped += 1
        self._stated_delimiter = self._options.delimiter or (stated[1] if stated else None)

        candidates = (self._stated_delimiter,) if self._stated_delimiter else _DELIMITERS
        samples = {each: self._sample(each, spaced=True) for each in candidates}
        self.delimiter = max(samples, key=lambda each: self._regularity(each, samples[each]))
        sample = samples[self.delimiter]
        if not sample:
            next(self._read(self.delimiter, spaced=False), None)  # A broken header says why.
            raise DataError(
                f"{path} is empty{f' below line {self._skipped}' * bool(self._skipped)}"
            )
        self.header = self._find_header(self.delimiter, sample)
        """The header, or the first row of a file that has none."""
        self._report_choice(samples)
        verbatim = {row.line: row.cells for row in self._sample(self.delimiter, spaced=False)}
        # A space follows each delimiter when a file is typed by hand.
        self._spaced = any(cell.startswith(" ") for cell in verbatim.get(self.header.line, [])[1:])

    def rows(self) -> Iterator[CsvRow]:
        """Yield the rows below the header, each as wide as it, less blank ones."""
        (header_line, names), has_header = self.header, self._options.has_header
        width = len(names)
        rows: Iterator[CsvRow] = self._read(self.delimiter, self._spaced, width=width)
        if has_header:
            rows = dropwhile(lambda row: row.line <= header_line, rows)
        # Joining files with `cat` repeats the header.
        repeated = names if has_header and width > 1 else None
        first, is_regular = None, False
        for row in rows:
            if (cells := row.cells) == repeated:
                continue
            if first is None:
                first, is_regular = row, len(cells) == width
            yield row if is_regular and len(cells) == width else self._fitted(row, first)

    def _fitted(self, row: CsvRow, first: CsvRow) -> CsvRow:
        """Allow for a delimiter that ends every row, or only the header."""
        width = len(self.header.cells)
        surplus = row.cells[width:] + self.header.cells[len(row.cells) :]
        if len(row.cells) == len(first.cells) and not "".join(surplus).strip():
            return CsvRow(row.line, (row.cells + [""] * width)[:width])
        odd = first if len(row.cells) == width else row
        advice = "Complete the row or remove it"
        if len(odd.cells) > width:
            advice = f"Put a value that holds {self.delimiter!r} in double quotes"
        if any(cell.endswith("\\") or '\\"' in cell for cell in odd.cells):
            advice += self._hint("If a backslash escapes what follows it, add --quotes backslash")
        elif odd.line < self.header.line + SAMPLE_ROWS:
            advice += self._hint(f"If the table starts here, add --skip-lines {odd.line - 1}")
        model = "header" if self._options.has_header else "first row"
        raise DataError(
            f"{self.path}, line {odd.line}: the {model} has {width} cells, "
            f"but this row has {len(odd.cells)}. {advice}"
        )

    def _hint(self, text: str) -> str:
        return f". {text}" if self._has_options else ""

    def _sample(self, delimiter: str, *, spaced: bool) -> list[CsvRow]:
        sample: list[CsvRow] = []
        # An error means the wrong delimiter, or a fault that reading the rows will report.
        with closing(self._read(delimiter, spaced, strict=False)) as rows, suppress(DataError):
            sample.extend(islice(rows, SAMPLE_ROWS))
        return sample

    def _regularity(self, delimiter: str, sample: list[CsvRow]) -> tuple[bool, int, int]:
        """Rate a delimiter: it should split the header, and split every row alike."""
        if not sample:
            return False, 0, 0
        width = len(self._find_header(delimiter, sample).cells)
        return width > 1, sum(len(row.cells) == width for row in sample), width

    def _find_header(self, delimiter: str, sample: list[CsvRow]) -> CsvRow:
        if self._options.starts_at_once:
            return sample[0]
        if not self._has_options or self._stated_delimiter:
            return find_header(sample)
        # As in "Doe, Jane", a space after each comma may be that of ordinary writing.
        verbatim = self._sample(delimiter, spaced=False)
        is_prose = all(cell.startswith(" ") for row in verbatim for cell in row.cells[1:])
        return find_header(sample, may_be_lists=delimiter in _LIST_MARKS or is_prose)

    def _report_choice(self, samples: dict[str, list[CsvRow]]) -> None:
        """Say where the file could have been read in another way."""
        first = samples[self.delimiter][0]
        if self.header is not first:
            logger.warning(
                "%s: ignored what stands above the header on line %d%s",
                self.path,
                self.header.line,
                self._hint(
                    f"If line {first.line} is the header, add --skip-lines {first.line - 1}"
                ),
            )
        elif len(first.cells) == 1 and self._options.skip_lines is None:
            for delimiter, sample in samples.items():
                if 2 * sum(len(row.cells) > 1 for row in sample) > len(sample):
                    logger.warning(
                        "%s was read as one column, though most values hold %r%s",
                        self.path,
                        delimiter,
                        self._hint(
                            f"If line {first.line} is a title, add --skip-lines {first.line}"
                        ),
                    )
                    break

    def _lines(self) -> Generator[str, None, None]:
        lines = read_lines(self.path, self._encoding, newline="", drop_nul=self._options.drop_nul)
        try:
            with closing(lines):
                yield from islice(lines, self._skipped, None)
        except NulError as error:
            hint = self._hint("To leave such bytes out, add --drop-nul")
            raise DataError(f"{error}{hint}") from None

    def _read(
        self, delimiter: str, spaced: bool, *, strict: bool = True, width: int = 0
    ) -> Generator[CsvRow, None, None]:
        quotes = self._options.quotes
        with closing(self._lines()) as lines:
            reading = partial(
                csv.reader,
                delimiter=delimiter,
                skipinitialspace=spaced,
                strict=strict,
                quoting=csv.QUOTE_NONE if quotes == "none" else csv.QUOTE_MINIMAL,
                escapechar="\\" if quotes == "backslash" else None,
            )
            source = _with_plain_backslashes(lines, delimiter) if quotes == "backslash" else lines
            reader = reading(source) if self._has_options else _Mending(self.path, reading, source)
            line = self._skipped + 1
            try:
                for cells in reader:
                    last = self._skipped + reader.line_num
                    if last > line and width > 1 and quotes is None:
                        self._check_for_swallowed_rows(CsvRow(line, cells), last, width)
                    if cells and (cells[0].strip(_BLANKS) or "".join(cells).strip(_BLANKS)):
                        yield _new_row((line, cells))
                    line = last + 1
            except csv.Error as error:
                hint = self._hint(
                    'If the file writes it as \\", add --quotes backslash. '
                    "If its quotes are ordinary characters, add --quotes none"
                )
                raise DataError(
                    f"{self.path}, line {line}: a quoted value is not closed properly ({error}). "
                    f'Write a quote inside one as ""{hint}'
                ) from None

    def _check_for_swallowed_rows(self, row: CsvRow, last: int, width: int) -> None:
        """Report a stray quote that has joined several lines, each of which is a whole row."""
        lines = [each for each in re.split("[\r\n]", self.delimiter.join(row.cells)) if each]
        if len(lines) < 2 or any(each.count(self.delimiter) != width - 1 for each in lines):
            return
        message = (
            f"{self.path}, line {row.line}: a quote makes one row of all up to line {last}, though "
            "each line could be a row"
        ) + self._hint(
            "If quotes are ordinary characters here, add --quotes none. "
            "If it is one row, add --quotes double"
        )
        # An address of two lines often has just that many commas, but seldom that many tabs.
        if self._has_options and self.delimiter != ",":
            raise DataError(message)
        if not self._has_warned_of_quote:
            self._has_warned_of_quote = True
            logger.warning("%s", message)


class _Mending:
    """A `csv.reader` that also takes a pair of quotes inside a quoted value, not doubled.

    A task file has no options to say how it is quoted, and a published one cannot be corrected.
    """

    def __init__(self, path: Path, reading: Callable[..., Any], lines: Iterator[str]) -> None:
        self._path, self._reading, self._lines = path, reading, lines
        self._row: list[str] = []
        self.line_num = 0

    def __iter__(self) -> Iterator[list[str]]:
        lines = self._noted()
        reader = self._reading(lines)
        while True:
            self._row.clear()
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error:
                is_open, first = "".join(self._row).count('"') % 2, self.line_num - len(self._row)
                while is_open and (line := next(lines, "")):
                    is_open ^= line.count('"') % 2
                cells = next(
                    self._reading([_doubled("".join(self._row), reader.dialect.delimiter)])
                )
                logger.warning(
                    "%s, line %d: kept quotes that are not doubled", self._path, first + 1
                )
            yield cells

    def _noted(self) -> Iterator[str]:
        for line in self._lines:
            self._row.append(line)
            self.line_num += 1
            yield line


def _doubled(row: str, delimiter: str) -> str:
    """Double the quotes that stand in pairs, on one line, inside a quoted value."""
    mark = re.escape(delimiter)
    pair = rf'"(?![{mark}\r\n])[^"\r\n]*+"'
    value = rf'(?<![^{mark}])( *")((?:[^"]|{pair})*+)(?="(?:[{mark}\r\n]|\Z))'

    def doubled(found: re.Match[str]) -> str:
        return found[1] + re.sub(pair, lambda p: p[0] if p[0] == '""' else f'"{p[0]}"', found[2])

    return re.sub(value, doubled, row)


def _with_plain_backslashes(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Double each backslash that escapes nothing, as in a Windows path. `csv` would drop it."""
    escaped = f'"\\\r\n{delimiter}'
    for line in lines:
        yield _ESCAPE.sub(lambda found: found[0] if found[1] in escaped else f"\\{found[0]}", line)


def find_header(sample: Sequence[CsvRow], *, may_be_lists: bool = False) -> CsvRow:
    """Choose the header among a table's first rows that are not blank.

    With `may_be_lists`, the delimiter may instead separate the items of a single column's values.
    """
    if not sample[0].cells[0].strip() and _extent(sample[0]) == 2:
        return sample[0]  # pandas leaves the index column unnamed, so `,value` is no title.
    return _below_preamble(sample) or _below_titles(sample, may_be_lists) or sample[0]


def _below_preamble(sample: Sequence[CsvRow]) -> CsvRow | None:
    """Pass over a preamble, which ends in a blank line and is narrower than the table."""
    gaps = [
        row.line > above.line + 1 + "".join(above.cells).count("\n")
        for above, row in pairwise(sample)
    ]
    if all(gaps):  # The whole file is double-spaced.
        return None
    for position in range(len(sample) - 2, 0, -1):
        row, above, below = sample[position], sample[:position], sample[position + 1 :]
        if (
            gaps[position - 1]
            and _filled(row) > max(map(_extent, above))
            and all(len(each.cells) == len(row.cells) for each in below)
            and (not values_in(row) or all(len(each.cells) == 1 for each in above))
        ):
            return row
    return None


def _below_titles(sample: Sequence[CsvRow], may_be_lists: bool) -> CsvRow | None:
    """Pass over titles and comments: leading rows of one cell, above a table of several."""
    for position, row in enumerate(sample):
        if _filled(row) < 2 or _is_comment(row, sample[-1]):
            continue
        table = sample[position:]
        if sum(len(each.cells) > 1 for each in table) <= 0.8 * len(table):
            return None
        return None if position and _is_header(sample[0], table, may_be_lists) else row
    return None


def _is_header(first: CsvRow, table: Sequence[CsvRow], may_be_lists: bool) -> bool:
    """Tell whether a first row with one name heads the rows below it, and so is no title."""
    row, below = table[0], table[1:]
    if first.cells[0].startswith("#"):
        return False
    is_sentence = len(first.cells[0].split()) > 2
    if values := values_in(row):
        return not (is_sentence and all(map(_YEAR.fullmatch, values)))
    if any(map(values_in, below)):  # Words above numbers are names.
        return False
    words = set(row.cells) - {""}
    if any(each.cells != row.cells and words.intersection(each.cells) for each in below):
        return True
    if is_sentence:
        return False
    if len(first.cells) > 1:  # `name,` lacks one name. `Sales,,,` would lack nearly all.
        return len(first.cells) == len(row.cells) == 2
    is_wide_table = len(row.cells) > 3 and all(len(each.cells) == len(row.cells) for each in below)
    return may_be_lists and not is_wide_table


def values_in(row: CsvRow) -> list[str]:
    """List the cells that look like numbers or dates. A run of years counts as names."""
    values = [cell.strip() for cell in row.cells if _VALUE_LIKE.fullmatch(cell)]
    are_years = len(values) > 1 and all(map(_YEAR.fullmatch, values))
    return [] if are_years and values == sorted(set(values)) else values


def _is_comment(row: CsvRow, last: CsvRow) -> bool:
    return row.cells[0].startswith("# ") and len(row.cells) != len(last.cells)


def _filled(row: CsvRow) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _extent(row: CsvRow) -> int:
    """Measure a row's width without the empty cells that a spreadsheet pads it with."""
    return max((n for n, cell in enumerate(row.cells, start=1) if cell.strip()), default=0)
