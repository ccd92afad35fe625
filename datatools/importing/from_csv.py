"""Makes a table from rows of text, which are surveyed for their types and then stored."""

import logging
import marshal
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Protocol

from sql_env.datatools.importing.csv_types import (
    TEXT,
    WHOLE_ID,
    CellFormat,
    ColumnSurvey,
    cell_formats,
)
from sql_env.datatools.importing.inputs import OnRows, batch_rows, column_names, is_named
from sql_env.datatools.importing.secrets import Secrets
from sql_env.server.engines.schema import Column, Table
from sql_env.server.engines.sqlite.writer import SnapshotWriter
from sql_env.server.tasks.csv_file import CsvOptions, CsvRow, DecimalMark, values_in

logger = logging.getLogger(__name__)

_NULL_WORDS = ("NULL", "\\N")
_ID_NAME = re.compile(r"(^|[_ ])id$|I[Dd]$")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum)\b.{0,20}", re.IGNORECASE)
_ONLY_TOTAL = re.compile(r"\s*(grand )?(totals?|sum)\W*", re.IGNORECASE)

_Columns = list[Sequence[str]]
"""A batch of rows, by column. A marker of NULL is an empty cell, and no cell holds a NUL."""


class TextRows(Protocol):
    """A CSV file, or a sheet of a workbook."""

    delimiter: str
    header: CsvRow

    def rows(self) -> Iterator[CsvRow]: ...


@dataclass(slots=True)
class Formatting:
    """What a workbook says of its cells, which their text does not show. Columns count from 0."""

    header_rows: int = 1
    merged: dict[int, list[range]] = field(default_factory=dict)
    """By a row's number, the columns of each cell that is merged across."""
    fractions: set[int] = field(default_factory=set)
    """The columns that store a number with a fraction, so that their point is a decimal one."""
    texts: dict[int, str] = field(default_factory=dict)
    """The columns that store text which would be another value as a number, with an example."""


class _Spool:
    """Keeps batches of columns in a file, which is far quicker to read again than their source."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._sizes = file, list[int]()

    def clear(self) -> None:
        self._file.seek(0)
        self._sizes.clear()

    def add(self, columns: _Columns) -> None:
        self._sizes.append(self._file.write(marshal.dumps(list(map("\0".join, columns)))))

    def __iter__(self) -> Iterator[_Columns]:
        self._file.seek(0)
        for size in self._sizes:
            yield [text.split("\0") for text in marshal.loads(self._file.read(size))]


class TextTable:
    """Rows that are to be the table `name`. Only a sheet has `formatting`."""

    def __init__(
        self,
        name: str,
        place: str,
        source: TextRows,
        options: CsvOptions,
        secrets: Secrets,
        formatting: Formatting | None = None,
    ) -> None:
        self.name, self.place, self._secrets = name, place, secrets
        self._source, self._options, self._unit = source, options, "row" if formatting else "line"
        self._formatting = formatting or Formatting()
        self._header_rows = options.header_rows or self._formatting.header_rows
        self._total: CsvRow | None = None
        line, cells = source.header
        if self._header_rows > 1:
            below = islice(source.rows(), self._header_rows - 1)
            cells = _joined([source.header, *below], self._formatting.merged)
        self._header = cells if options.has_header else [""] * len(cells)
        self.columns = column_names(self._header, self._at(line))
        if options.has_header and (values := values_in(CsvRow(line, cells))):
            logger.warning(
                "%s was read as the header, though %r looks like a value. "
                "To keep it as a row, add --no-header",
                self._at(line),
                values[0],
            )

    def stage(self, snapshot: SnapshotWriter, on_rows: OnRows) -> Table:
        """Store the typed rows in a table that has no keys yet."""
        with TemporaryFile() as file:
            spool = _Spool(file)
            kept = self._choose_formats(spool, on_rows)
            columns = (_column(self.columns[position], form) for position, form in kept.items())
            table, done = Table(self.name, tuple(columns)), 0
            snapshot.create(table, staged=True)
            for cells in spool:
                values = [form.convert(cells[position]) for position, form in kept.items()]
                snapshot.insert(table, values)
                on_rows(self.name, done := done + len(cells[0]))
        return table

    def _choose_formats(self, spool: _Spool, on_rows: OnRows) -> dict[int, CellFormat]:
        """Return each column's format by position, less those with neither a name nor a value."""
        options = self._options
        candidates = cell_formats(options.decimal, options.date_formats, options.latest_year)
        surveys = [
            ColumnSurvey([WHOLE_ID] * bool(_ID_NAME.search(name)) + candidates, self._unit)
            for name in self.columns
        ]
        unnamed = {position for position, cell in enumerate(self._header) if not cell.strip()}
        unused = unnamed if options.has_header else set()
        null_words: dict[int, str] = {}
        last = None
        spool.clear()
        for lines, cells, last_of_batch in self._batches(on_rows):
            spool.add(cells)
            last = last_of_batch
            for position, (survey, column) in enumerate(zip(surveys, cells, strict=True)):
                survey.add(lines, column)
                for marker in filter(column.__contains__, _NULL_WORDS):
                    null_words[position] = marker
            unused = {position for position in unused if not "".join(cells[position]).strip()}
        if last and not self._total and _TOTAL.fullmatch(label := _label(last)):
            if _ONLY_TOTAL.fullmatch(label) and self._adds_up(last, surveys, spool):
                logger.warning(
                    "%s is the total of the rows above, and is left out", self._at(last.line)
                )
                self._total = last
                return self._choose_formats(spool, on_rows)
            logger.warning("%s looks like a total, but is kept as a row", self._at(last.line))
        # pandas leaves the first column unnamed.
        if options.has_header and options.skip_lines is None and (made := unnamed - unused - {0}):
            logger.warning(
                "%s has no name for the column that is now %r. If the header is further down, "
                "skip to it with --skip-lines. If it has two rows, add --header-rows 2",
                self._at(self._source.header.line),
                self.columns[min(made)],
            )

        chosen, fractions = {}, self._formatting.fractions
        # Neither a stored number nor a version such as 1.10 shows how numbers are written.
        others = fractions | self._formatting.texts.keys()
        written = [survey for position, survey in enumerate(surveys) if position not in others]
        for position, (name, survey) in enumerate(zip(self.columns, surveys, strict=True)):
            if any(is_named(wanted, self.name, name) for wanted in options.text_columns):
                chosen[position] = TEXT
            elif position not in unused:
                shown = _decimal_mark(survey, written, self._source.delimiter)
                decimal = options.decimal or ("." if position in fractions else shown)
                chosen[position], warning = survey.decide(decimal)
                text = None if options.decimal else self._formatting.texts.get(position)
                if text and chosen[position].type == "REAL":
                    why = f"its cells are text, such as {text!r}. To read it as a number"
                    chosen[position], warning = TEXT, f"stays text, as {why}, add --decimal '.'"
                if chosen[position] is TEXT and not warning and (word := null_words.get(position)):
                    warning = f"keeps {word} as text. If it means no value, add --null '{word}'"
                if warning and not self._secrets.covers(self.name, name):  # It quotes a value.
                    logger.warning("%s: the column %r %s", self.place, name, warning)
        return chosen

    def _adds_up(self, last: CsvRow, surveys: Sequence[ColumnSurvey], spool: _Spool) -> bool:
        """Tell whether each number in the last row is the sum of two or more above it."""
        sums = {
            (position, form): 0.0
            for position, survey in enumerate(surveys)
            for form in survey.candidates
            if form.decimal and form.accepts(last.cells[position].strip())
        }
        count = 0
        for cells in spool:
            count += len(cells[0])
            for position, form in sums:
                sums[position, form] += sum(map(float, filter(None, form.convert(cells[position]))))
        matching = {
            position
            for (position, form), whole in sums.items()  # Each includes the last row.
            if whole
            and math.isclose(whole / 2, float(form.parse(last.cells[position].strip()) or 0))
        }
        return count > 2 and bool(matching) and matching == {position for position, _ in sums}

    def _batches(self, on_rows: OnRows) -> Iterator[tuple[Sequence[int], _Columns, CsvRow]]:
        """Yield the lines of some rows, their cells, and the last of them as it was read."""
        done, nulls = 0, set(self._options.nulls)
        rows: Iterator[CsvRow] = islice(self._source.rows(), self._header_rows - 1, None)
        rows = filter(self._total.__ne__, rows) if self._total else rows
        while batch := list(islice(rows, batch_rows(len(self.columns)))):
            lines, by_row = zip(*batch, strict=True)
            columns: _Columns = list(zip(*by_row, strict=True))
            if nulls:
                columns = [["" if c.strip() in nulls else c for c in cells] for cells in columns]
            yield lines, columns, batch[-1]
            on_rows(self.name, done := done + len(batch))

    def _at(self, line: int) -> str:
        return f"{self.place}, {self._unit} {line}"


def _joined(header: Sequence[CsvRow], merged: dict[int, list[range]]) -> list[str]:
    """Join each column's names in several rows. An upper name may stand over several columns."""
    rows = [[cell.strip() for cell in row.cells] for row in header]
    has_merges = any(row.line in merged for row in header)
    for (line, _), cells in zip(header[:-1], rows, strict=False):
        for n in range(1, len(cells)):
            # Saved as CSV, a merged cell leaves only blanks to its right.
            is_covered = not has_merges or any(n in span[1:] for span in merged.get(line, ()))
            if is_covered and rows[-1][n]:
                cells[n] = cells[n] or cells[n - 1]
    return [" ".join(dict.fromkeys(filter(None, names))) for names in zip(*rows, strict=True)]


def _column(name: str, form: CellFormat) -> Column:
    """A symbol that the values lose is kept in the column's description."""
    return Column(name, form.type, description=f"In {form.symbol}" if form.symbol else None)


def _label(row: CsvRow) -> str:
    return next((cell for cell in row.cells if any(map(str.isalpha, cell))), "")


def _decimal_mark(
    column: ColumnSurvey, columns: Sequence[ColumnSurvey], delimiter: str
) -> DecimalMark | None:
    """Say how to read 1.234 or 1,234 in a column, or None where that would be a guess."""
    own, may_be_list = column.decimal_marks(), delimiter in (",", "")
    if own == {"."}:
        return "."
    if own == {","}:  # Between commas, "1,2" may as well be a list.
        return None if may_be_list else ","
    proven = {
        mark for other in columns if len(marks := other.decimal_marks()) == 1 for mark in marks
    }
    if "," in proven:
        return None if may_be_list or "." in proven else ","
    has_point = column.marked is not None and "." in column.marked.text
    # Only where the comma is the decimal mark do spreadsheets delimit with semicolons.
    return "." if proven or (has_point and delimiter not in (";", "")) else None
