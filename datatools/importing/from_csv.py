"""Makes a table from rows of text, which are read once to learn their types and once to store."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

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
        kept = self._choose_formats(on_rows)
        table = Table(self.name, tuple(Column(self.columns[n], f.type) for n, f in kept.items()))
        snapshot.create(table, staged=True)
        for _, cells in self._batches(on_rows):
            values = [form.convert(cells[position]) for position, form in kept.items()]
            snapshot.insert(table, zip(*values, strict=True))
        return table

    def _choose_formats(self, on_rows: OnRows) -> dict[int, CellFormat]:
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
        for batch, cells in self._batches(on_rows):
            lines, last = [row.line for row in batch], batch[-1]
            for position, (survey, column) in enumerate(zip(surveys, cells, strict=True)):
                survey.add(lines, column)
                for marker in filter(column.__contains__, _NULL_WORDS):
                    null_words[position] = marker
            unused = {position for position in unused if not "".join(cells[position]).strip()}
        if last and not self._total and _TOTAL.fullmatch(label := _label(last)):
            if _ONLY_TOTAL.fullmatch(label) and self._adds_up(last, surveys):
                logger.warning(
                    "%s is the total of the rows above, and is left out", self._at(last.line)
                )
                self._total = last
                return self._choose_formats(on_rows)
            logger.warning("%s looks like a total, but is kept as a row", self._at(last.line))
        # pandas leaves the first column unnamed.
        if options.has_header and options.skip_lines is None and (made := unnamed - unused - {0}):
            logger.warning(
                "%s has no name for the column that is now %r. If the header is further down, "
                "give the --skip-lines above it. If it has two rows, add --header-rows 2",
                self._at(self._source.header.line),
                self.columns[min(made)],
            )

        chosen, fractions = {}, self._formatting.fractions
        written = [survey for position, survey in enumerate(surveys) if position not in fractions]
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

    def _adds_up(self, last: CsvRow, surveys: Sequence[ColumnSurvey]) -> bool:
        """Tell whether each number in the last row is the sum of two or more above it."""
        sums = {
            (position, form): 0.0
            for position, survey in enumerate(surveys)
            for form in survey.candidates
            if form.decimal and form.accepts(last.cells[position].strip())
        }
        count = 0
        for batch, cells in self._batches(lambda table, rows: None):
            count += len(batch)
            for position, form in sums:
                sums[position, form] += sum(map(float, filter(None, form.convert(cells[position]))))
        matching = {
            position
            for (position, form), whole in sums.items()  # Each includes the last row.
            if whole
            and math.isclose(whole / 2, float(form.parse(last.cells[position].strip()) or 0))
        }
        return count > 2 and bool(matching) and matching == {position for position, _ in sums}

    def _batches(self, on_rows: OnRows) -> Iterator[tuple[list[CsvRow], list[Sequence[str]]]]:
        """Yield rows, and the same cells by column. There, a marker of NULL is an empty cell."""
        done, nulls = 0, set(self._options.nulls)
        below_header = islice(self._source.rows(), self._header_rows - 1, None)
        rows = (row for row in below_header if row != self._total)
        while batch := list(islice(rows, batch_rows(len(self.columns)))):
            columns: list[Sequence[str]] = list(zip(*(row.cells for row in batch), strict=True))
            if nulls:
                columns = [["" if c.strip() in nulls else c for c in cells] for cells in columns]
            yield batch, columns
            done += len(batch)
            on_rows(self.name, done)

    def _at(self, line: int) -> str:
        return f"{self.place}, {self._unit} {line}"


def _joined(header: Sequence[CsvRow], merged: dict[int, list[range]]) -> list[str]:
    """Join each column's names in several rows. An upper name may stand over several columns."""
    rows = [[cell.strip() for cell in row.cells] for row in header]
    for (line, _), cells in zip(header[:-1], rows, strict=False):
        for n in range(1, len(cells)):
            # Saved as CSV, a merged cell leaves only blanks to its right.
            is_covered = not merged or any(n in span[1:] for span in merged.get(line, ()))
            if is_covered and rows[-1][n]:
                cells[n] = cells[n] or cells[n - 1]
    return [" ".join(dict.fromkeys(filter(None, names))) for names in zip(*rows, strict=True)]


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
