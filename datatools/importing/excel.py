"""Reads an Excel workbook's sheets as rows of text, which are then typed as a CSV file's are.

A number in a format such as `00000` keeps its zeros, and other number formats are ignored. Text
cells become numbers, unless the column may hold versions such as `1.10`. It then stays text until
`--decimal` is given. A lone `Sheet1` takes the file's name.
"""

import json
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, time, timedelta
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from sql_env.datatools.importing.from_csv import Formatting
from sql_env.datatools.importing.inputs import chosen, require_extra
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.external.source import clock_text
from sql_env.server.tasks.csv_file import SAMPLE_ROWS, CsvOptions, CsvRow, find_header

logger = logging.getLogger(__name__)

_DEFAULT_TITLE = re.compile(r"(Sheet|Tabelle|Feuil|Hoja|Foglio|Blad|Planilha) ?\d*")
_PADDED = re.compile("00+")
_DECIMAL = re.compile(r"-?\d+\.\d+")
# Excel's built-in formats for East Asian and Thai dates, which openpyxl does not know.
_LOCAL_DATE_FORMATS = frozenset([*range(27, 37), *range(50, 59), *range(71, 82)])
_MOST_SPELLINGS = 100_000


class Sheet:
    """A sheet's rows. Parsing them is slow, so it is done once, into `spool`."""

    delimiter = ""

    def __init__(self, path: Path, title: str, spool: IO[str], options: CsvOptions) -> None:
        self.name, self.place = title, f"{path}, sheet {title!r}"
        self._spool, self._options, self._width = spool, options, 0
        self.header = CsvRow(0, [])
        self.formatting = Formatting()
        self._spellings: dict[tuple[int, float], str] = {}
        self.has_blank_cells = False
        """Whether any cell is stored with no value, as a formula that was never worked out is."""

    def fill(self, worksheet: Any) -> None:
        merges, merged = _merged_cells(worksheet), list[tuple[int, int, str]]()
        for number, cells in enumerate(_cells(worksheet), start=1):
            texts = [_text(cell, self._options.decimal or ".") for cell in cells]
            merged = [(n, last, text) for n, last, text in merged if last >= number]
            if any(texts):  # A cell that is merged down over rows is a value of each.
                starting = [(s, last) for s, last in merges.get(number, ()) if s[0] < len(texts)]
                merged += [(span[0], last, texts[span[0]]) for span, last in starting]
                if across := [span for span, _ in starting if len(span) > 1]:
                    self.formatting.merged[number] = across
                for position, _, text in merged:
                    texts += [""] * (position + 1 - len(texts))
                    texts[position] = text
            self.has_blank_cells |= any(c.value is None and hasattr(c, "row") for c in cells)
            while texts and not texts[-1].strip():
                texts.pop()
            if texts and number > (self._options.skip_lines or 0):
                self._width = max(self._width, len(texts))
                self._note_types(cells)
                print(json.dumps([number, texts]), file=self._spool)
        if sample := list(islice(self._all_rows(), SAMPLE_ROWS)):
            self.header = self._find_header(sample)
            if self._options.has_header and not self._options.header_rows:
                self._count_header_rows(sample[sample.index(self.header) :])

    def rows(self) -> Iterator[CsvRow]:
        first = self.header.line + self._options.has_header
        return (row for row in self._all_rows() if row.line >= first)

    def _all_rows(self) -> Iterator[CsvRow]:
        self._spool.seek(0)
        for number, texts in map(json.loads, self._spool):
            yield CsvRow(number, texts + [""] * (self._width - len(texts)))

    def _note_types(self, cells: Sequence[Any]) -> None:
        """Note real fractions, and text such as the version 1.10, which is not the number 1.1."""
        for position, cell in enumerate(cells):
            if isinstance(text := cell.value, float):
                self.formatting.fractions.add(position)
            elif isinstance(text, str) and _DECIMAL.fullmatch(text):
                if len(self._spellings) < _MOST_SPELLINGS:
                    self._spellings.setdefault((position, float(text)), text)
                is_marked = cell.number_format == "@" or cell.style_array.quotePrefix
                other = self._spellings.get((position, float(text)), text)
                if other != text or (is_marked and text.endswith("0")):
                    self.formatting.texts.setdefault(position, max(text, other, key=len))

    def _count_header_rows(self, table: list[CsvRow]) -> None:
        """Add to the header each row that names the columns of a merged cell, and no others."""
        for row, below in pairwise(table[:-1]):
            spanned = {n for span in self.formatting.merged.get(row.line, ()) for n in span}
            if not spanned or not all(
                under if n in spanned else name in ("", under) or not under
                for n, (name, under) in enumerate(zip(row.cells, below.cells, strict=True))
            ):
                break
            self.formatting.header_rows += 1
        if self.formatting.header_rows > 1:
            logger.warning(
                "%s: joined the names in %d rows. If only row %d has names, add --header-rows 1",
                self.place,
                self.formatting.header_rows,
                self.header.line,
            )

    def _find_header(self, sample: list[CsvRow]) -> CsvRow:
        if self._options.starts_at_once:
            return sample[0]
        # A table need not start in column A.
        margin = min(next(n for n, text in enumerate(row.cells) if text.strip()) for row in sample)
        line = find_header([CsvRow(row.line, row.cells[margin:]) for row in sample]).line
        if line != sample[0].line:
            logger.warning(
                "%s: ignored what stands above the header on row %d. If row %d is the header, "
                "add --skip-lines %d",
                self.place,
                line,
                sample[0].line,
                sample[0].line - 1,
            )
        return next(row for row in sample if row.line == line)


@contextmanager
def read_sheets(path: Path, wanted: Sequence[str], options: CsvOptions) -> Iterator[list[Sheet]]:
    """Yield the sheets that are `wanted`, or else all that are shown and hold anything."""
    require_extra(path, "openpyxl", "excel")
    with ExitStack() as spools:
        sheets = []
        with _workbook(path, formulas=False) as book:
            if not (titles := [worksheet.title for worksheet in book.worksheets]):
                raise DataError(
                    f"{path} has no sheet that can be read. If it is in the Strict Open XML "
                    "format, save it as a plain .xlsx"
                )
            shown = [title for title in titles if book[title].sheet_state == "visible"]
            if not wanted and shown != titles:
                logger.warning(
                    "%s: left out these hidden sheets: %s. To copy them, name all that you want "
                    "with --table",
                    path,
                    ", ".join(title for title in titles if title not in shown),
                )
            for title in dict.fromkeys(chosen(name, titles, "sheet") for name in wanted or shown):
                spool = spools.enter_context(TemporaryFile("w+", encoding="ascii"))
                sheet = Sheet(path, title, spool, options)
                sheet.fill(book[title])
                if sheet.has_blank_cells:
                    _check_formulas(path, sheet, book[title])
                if sheet.header.cells:
                    sheets.append(sheet)
        if not sheets:
            raise DataError(f"{path} is empty")
        if len(sheets) == 1 and _DEFAULT_TITLE.fullmatch(sheets[0].name):
            sheets[0].name = path.stem
        yield sheets


@contextmanager
def _workbook(path: Path, *, formulas: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles that it drops.
        try:
            book = load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            styles = enumerate(book._cell_styles)
            local = {n for n, style in styles if style.numFmtId in _LOCAL_DATE_FORMATS}
            book._date_formats = {*book._date_formats, *local}
            with closing(book):
                yield book
        except (DataError, UsageError):
            raise
        except Exception as error:  # A damaged workbook may raise anything, from zip or from XML.
            raise DataError(f"{path} cannot be read as an Excel workbook: {error}") from None


def _cells(worksheet: Any) -> Iterator[Sequence[Any]]:
    worksheet.reset_dimensions()  # Some programs state too small a size, which would cut rows off.
    return iter(worksheet.iter_rows())


def _merged_cells(worksheet: Any) -> dict[int, list[tuple[range, int]]]:
    """Map a row's number to the columns and the last row of each merged range that starts in it.

    openpyxl lists these only for a sheet that it holds whole in memory.
    """
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    merges = defaultdict(list)
    with worksheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                left, first, right, last = range_boundaries(element.get("ref"))
                merges[first].append((range(left - 1, right), last))
            element.clear()
    return merges


def _check_formulas(path: Path, sheet: Sheet, values: Any) -> None:
    """Refuse a formula that has no saved result, as when a script wrote it."""
    with _workbook(path, formulas=True) as book:
        for row, results in zip(_cells(book[values.title]), _cells(values), strict=True):
            for cell, result in zip(row, results, strict=True):
                if cell.data_type == "f" and result.value is None and result.data_type == "n":
                    raise DataError(
                        f"{sheet.place}: the formula in {cell.coordinate} has no saved result. "
                        "Open the workbook in a spreadsheet, and save it again"
                    )


def _text(cell: Any, decimal: str) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(int(value))
        case int() if _PADDED.fullmatch(cell.number_format):  # A postcode, shown with its zeros.
            return str(value).zfill(len(cell.number_format))
        case float():
            return repr(value).removesuffix(".0").replace(".", decimal)
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case timedelta():
            return clock_text(value)
    return str(value).replace("_x000D_", "\r")  # openpyxl leaves this escape of Excel's as it is.
