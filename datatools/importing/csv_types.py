"""Chooses a column's type: a number or a date only if every value is one, so nothing is lost."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache, partial
from itertools import filterfalse

from sql_env.server.engines.result import Value
from sql_env.server.tasks.csv_file import DecimalMark

_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?(?:\s?(?P<half>[AP]M))?"
    r"(?: ?(?:Z|UTC|GMT)| ?(?:UTC|GMT)?(?P<sign>[-+])(?P<hours>[01]\d)"
    r"(?::?(?P<minutes>[0-5]\d))?(?: UTC)?)?)?"
)
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<year>[12]\d{3})"
_NAME = r"(?P<month>[a-z]{3,9})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number
    for number, name in enumerate(_NAMES.split(), start=1)
    for spelling in (name, name[:3], name[:4])
}

_DAY_FIRST = re.compile(rf"(?i){_DAY}(?P<mark>[-/.]){_MONTH}(?P=mark){_YEAR}{_TIME}")
_MONTH_FIRST = re.compile(rf"(?i){_MONTH}(?P<mark>[-/.]){_DAY}(?P=mark){_YEAR}{_TIME}")
# With points and no padding, 2024.1.2 is as likely to be a version.
_YEAR_FIRST = re.compile(
    rf"(?i)(?P<year>\d{{4}})(?P<mark>[-/]|\.(?=\d\d\.\d\d)){_MONTH}(?P=mark){_DAY}{_TIME}"
)
_UNAMBIGUOUS = (
    _YEAR_FIRST,
    re.compile(rf"(?i){_WEEKDAY}{_DAY}[ -]{_NAME},?[ -]{_YEAR}{_TIME}"),
    re.compile(rf"(?i){_WEEKDAY}{_NAME} {_DAY},? {_YEAR}{_TIME}"),
)
_ZONE = re.compile(r":.*(Z|UTC|GMT|[-+][\d:]+)$", re.IGNORECASE)
_SUGGESTIONS = [
    mark.join(order) + time
    for mark in "/.- "
    for year in ("%Y", "%y")
    for order in (("%d", "%m", year), ("%m", "%d", year), ("%d", "%b", year))
    for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]

# These mean NULL only among numbers or dates. Among text, NA may be Namibia.
_GAPS = frozenset({"", "NULL", "null", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "None", "\\N"})
_SYMBOLS = "$€£¥₹%"
_GROUP_MARKS = " \xa0\u202f'\u2019"
_NUMBER_LIKE = re.compile(r"[-+\u2212(]?[$€£¥]? ?\d[\d.,' \xa0\u202f]*[%$€£¥)-]?")
_MARK = re.compile("[.,]")
_CODE = re.compile(r"0\d+|\+\d[\d ]*|\d{19,}")
_LOCAL_DATE = re.compile(
    r"(\d\d?[./-]\d\d?[./-](\d\d){1,2}|\d{4}[./-]\d\d?[./-]\d\d?"
    r"|(\d\d?[ -][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[ -](\d\d){1,2})(,? .*|T.*)?"
)
_SMALL_INT = re.compile(r"-?(?:0|[1-9][0-9]{0,14})")
_ISO_DAY = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_ISO_TIME = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_SURE_DAY = r"[12]\d{3}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
_SURE_TIME = r"[T ](?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?"


@dataclass(frozen=True, slots=True)
class CellFormat:
    """One way to read a column's values."""

    type: str
    accepts: Callable[[str], object]
    parse: Callable[[str], Value]
    decimal: DecimalMark | None = None
    usual: re.Pattern[str] | None = None
    """Matches most of what `accepts` does, without a call into Python for each value."""
    spelling: re.Pattern[str] | None = None
    """The pattern of a date that is read with no option."""
    doubts_century: bool = False
    """Whether its years have two digits, some of which could be past or future."""
    built_in: Callable[[str], Value] | None = None
    """Parses an accepted value as `parse` does but faster, or else raises ValueError."""
    symbol: str = ""
    """The currency or percent sign that every value has, and that `parse` drops."""

    @property
    def is_plain_number(self) -> bool:
        return bool(self.decimal and not self.symbol)

    def first_misfit(self, values: Sequence[str]) -> str | None:
        if self.usual and _list_of(self.usual).fullmatch("\0".join(values)):
            return None
        doubtful = filterfalse(self.usual.fullmatch, values) if self.usual else values
        return next(filterfalse(self.accepts, doubtful), None)

    def convert(self, cells: Sequence[str]) -> Sequence[Value]:
        if self is TEXT:
            return cells if all(cells) else [cell or None for cell in cells]
        if self.built_in is int:
            with suppress(ValueError):  # It takes spaces as they are, and refuses every gap.
                return list(map(int, cells))
        try:
            return _parsed(cells, self.built_in or self.parse)
        except ValueError:
            return _parsed(cells, self.parse)


def _parsed(cells: Sequence[str], parse: Callable[[str], Value]) -> list[Value]:
    texts = list(map(str.strip, cells))
    if _GAPS.isdisjoint(texts):
        return list(map(parse, texts))
    return [None if text in _GAPS else parse(text) for text in texts]


@cache
def _list_of(one: re.Pattern[str]) -> re.Pattern[str]:
    """Match values that are joined by NUL, which no cell holds. That is one call for a batch."""
    return re.compile(rf"(?:(?:{one.pattern})(?:\0|\Z))++", one.flags)


def _matching(kind: str, pattern: str, parse: Callable[[str], Value] = str) -> CellFormat:
    return CellFormat(kind, re.compile(pattern).fullmatch, parse, usual=re.compile(pattern))


TEXT = CellFormat("TEXT", bool, str)
WHOLE_ID = replace(
    _matching("INTEGER", r"(?:0|[1-9][0-9]{0,14})(?:\.0)?", lambda text: int(float(text))),
    built_in=int,
)
"""pandas writes the ids of a column that has gaps as 1.0, 2.0."""


@dataclass(frozen=True, slots=True)
class _Example:
    """A cell to quote in a warning."""

    place: str
    text: str

    def __str__(self) -> str:
        return f"{self.place} has {self.text[:40]!r}"


class ColumnSurvey:
    """What a column's values have in common, learnt a batch at a time."""

    def __init__(self, candidates: Sequence[CellFormat], unit: str) -> None:
        self._unit = unit
        self._numbers = [form for form in candidates if form.decimal]
        self.candidates = list(candidates)
        self.marked: _Example | None = None
        """The first value with a point or a comma in it."""
        self._first: list[str] = []
        self._misfit: _Example | None = None
        self._example: _Example | None = None
        self._zoned: dict[bool, _Example] = {}
        """A time that has a zone, and one that has none."""

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        if not self.candidates:
            return
        texts = list(map(str.strip, cells))
        distinct = dict.fromkeys(texts)
        for gap in _GAPS:
            distinct.pop(gap, None)
        values = list(distinct)

        def example(text: str) -> _Example:
            return _Example(f"{self._unit} {lines[texts.index(text)]}", text)

        self._first += values[: 20 - len(self._first)]
        self._example = self._example or next(map(example, values), None)
        if self.marked is None and _MARK.search("".join(values)):
            self.marked = next(map(example, filter(_MARK.search, values)), None)

        # Every format of plain numbers takes small integers, so one look at them will do.
        are_small = _list_of(_SMALL_INT).fullmatch("\0".join(values))
        misfits = {
            form: None if are_small and form.is_plain_number else form.first_misfit(values)
            for form in self.candidates
        }
        self.candidates = [form for form, misfit in misfits.items() if misfit is None]
        if not self.candidates:
            self._misfit = example(max(filter(None, misfits.values()), key=texts.index))
        elif self.candidates[0].type == "DATETIME":
            for has_zone, among in ((True, filter), (False, filterfalse)):
                if text := next(among(_ZONE.search, values), None):
                    self._zoned.setdefault(has_zone, example(text))

    def decimal_marks(self) -> set[DecimalMark]:
        """Return the decimal marks under which this column's points and commas make sense."""
        marks = {form.decimal for form in self.candidates if form.decimal}
        return marks if self.marked else set()

    def decide(self, decimal: DecimalMark | None) -> tuple[CellFormat, str | None]:
        """Choose a format. Where the file's author may have meant another, add a warning."""
        if not self._first:
            return TEXT, None
        spellings = {form.spelling for form in self.candidates}
        for form in self.candidates:
            if form.doubts_century:
                why = "its years of two digits may be past or to come"
                return TEXT, f"stays text, as {why}. To convert it, add --latest-year"
            if form.spelling and {_DAY_FIRST, _MONTH_FIRST} <= spellings:
                advice = _date_format_advice(self._first)
                why = f"{self._example}, which may be day or month first. To convert it, {advice}"
                return TEXT, f"stays text, as {why}"
            if form.decimal in (None, decimal) or self.marked is None:
                return form, self._caveat()
        if self.candidates:
            options = " or ".join(f"--decimal {m!r}" for m in sorted(self.decimal_marks()))
            return TEXT, f"stays text, as {self.marked}. To read it as a number, add {options}"
        why_text = self._why_text()
        return TEXT, why_text and f"stays text, as {why_text}"

    def _caveat(self) -> str | None:
        if len(self._zoned) == 2:
            return f"has times with a zone, and takes those without for UTC: {self._zoned[False]}"
        return None

    def _why_text(self) -> str | None:
        def mostly(pattern: re.Pattern[str]) -> bool:
            return 2 * len(list(filter(pattern.fullmatch, self._first))) >= len(self._first)

        if mostly(_LOCAL_DATE):
            advice = _date_format_advice(self._first)
            return f"{self._misfit}, which SQLite cannot read as a date. To convert it, {advice}"
        if self._misfit and mostly(_NUMBER_LIKE) and not _CODE.fullmatch(self._misfit.text):
            if any(form.accepts(self._misfit.text) for form in self._numbers):
                return f"{self._misfit}, whose unit, marks or precision differ from those above"
            return f"{self._misfit}, which is not a plain number"
        return None


def cell_formats(
    decimal: DecimalMark | None, date_formats: Sequence[str], latest_year: int | None
) -> list[CellFormat]:
    """List the formats to try, the most specific first."""
    found = [form for each in date_formats for form in _stated_date_formats(each, latest_year)]
    marks: tuple[DecimalMark, ...] = (decimal,) if decimal else (".", ",")
    numbers = [form for mark in marks for form in _number_formats(mark)]
    found += numbers + [_with_symbol(form, symbol) for symbol in _SYMBOLS for form in numbers]
    # What SQLite already reads and sorts rightly is stored as written.
    found.append(_matching("DATE", _ISO_DAY))
    for gap in " T":
        found.append(_matching("DATETIME", f"{_ISO_DAY}(?:{gap}{_ISO_TIME})?"))
    for spelling in _spellings(date_formats):
        for kind, usual in (("DATE", _SURE_DAY), ("DATETIME", f"{_SURE_DAY}(?:{_SURE_TIME})?")):
            parse = partial(_to_iso, spelling=spelling, timed=kind == "DATETIME")
            quick = re.compile(usual, re.ASCII) if spelling is _YEAR_FIRST else None
            found.append(CellFormat(kind, parse, parse, usual=quick, spelling=spelling))
    return found


def _number_formats(decimal: DecimalMark) -> tuple[CellFormat, CellFormat]:
    groups = _GROUP_MARKS + ("," if decimal == "." else ".")
    plain = str.maketrans({decimal: ".", "\u2212": "-"} | dict.fromkeys(groups))
    # A leading zero or plus marks a code or a phone number, and so does the E in 12E3.
    whole = rf"[-\u2212]?(0|[1-9]\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)"
    point = re.escape(decimal)
    is_whole = re.compile(whole, re.ASCII).fullmatch
    is_real = re.compile(
        rf"({whole}|-?(?={point}))({point}\d+([eE]\d+)?)?(?<=\d)([eE][-+]\d+)?", re.ASCII
    ).fullmatch

    def to_int(text: str) -> int:
        return int(text.translate(plain))

    def to_float(text: str) -> float:
        return float(text.translate(plain))

    def fits_int(text: str) -> object:
        return is_whole(text) and (len(text) < 19 or (len(text) < 30 and abs(to_int(text)) < 2**63))

    def fits_float(text: str) -> object:
        if not is_real(text) or not math.isfinite(value := to_float(text)):
            return False
        # Excess decimals may be rounded, but no digit before the mark may change.
        return abs(value) < 2**53 or (
            not is_whole(text) and Decimal(repr(value)) == Decimal(text.translate(plain))
        )

    usual_real = re.compile(rf"{_SMALL_INT.pattern}(?:{point}[0-9]+)?")
    as_float = float if decimal == "." else None  # It would misread the point in 1.234,5.
    return (
        CellFormat("INTEGER", fits_int, to_int, decimal, _SMALL_INT, built_in=int),
        CellFormat("REAL", fits_float, to_float, decimal, usual_real, built_in=as_float),
    )


def _with_symbol(number: CellFormat, symbol: str) -> CellFormat:
    """Make the format of numbers such as -$5 or 5 €. Accountants write the first as ($5)."""
    sign = re.escape(symbol)
    written = re.compile(rf"([-\u2212]?){sign}\s*(.+)|(.+?)\s?{sign}")

    def bare(text: str) -> str:
        is_debit = text[:1] + text[-1:] == "()"
        found = symbol in text and written.fullmatch(text[1:-1] if is_debit else text)
        return "-" * is_debit + "".join(found.groups("")) if found else ""

    return CellFormat(
        number.type,
        lambda text: number.accepts(bare(text)),
        lambda text: number.parse(bare(text)),
        number.decimal,
        symbol=symbol,
    )


def _stated_date_formats(pattern: str, latest_year: int | None) -> list[CellFormat]:
    timed = bool(re.search("%[HIXc]", pattern))
    parse = partial(_formatted_to_iso, pattern=pattern, timed=timed, latest_year=latest_year)
    form = CellFormat("DATETIME" if timed else "DATE", parse, parse)
    if "%y" not in pattern or latest_year:
        return [form]
    next_year = str(date.today().year + 1)
    past = replace(form, accepts=lambda text: (parse(text) or next_year) < next_year)
    return [past, replace(form, doubts_century=True)]


def _spellings(date_formats: Sequence[str]) -> list[re.Pattern[str]]:
    """List the spellings of dates that need no option, less an order that the user contradicts."""
    by_start = {"%d": _DAY_FIRST, "%m": _MONTH_FIRST}
    stated = [order for start, order in by_start.items() if start in (f[:2] for f in date_formats)]
    return [*_UNAMBIGUOUS, *(stated or by_start.values())]


def _to_iso(text: str, spelling: re.Pattern[str], timed: bool) -> str | None:
    """Convert a date to ISO 8601, in UTC if it has a zone. None if it is spelt in another way."""
    found = spelling.fullmatch(text)
    if not found or (found["hour"] and not timed):
        return None

    def number(name: str) -> int:
        return int(found[name] or 0)

    month = number("month") if found["month"].isdigit() else _MONTHS.get(found["month"].lower(), 0)
    hour = number("hour")
    if found["half"] and hour <= 12:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    try:
        moment = datetime(
            number("year"), month, number("day"), hour, number("minute"), number("second")
        )
        if found["sign"]:
            offset = timedelta(hours=number("hours"), minutes=number("minutes"))
            moment += offset if found["sign"] == "-" else -offset
    except (ValueError, OverflowError):
        return None
    if not timed:
        return moment.date().isoformat()
    return moment.isoformat(" ") + f".{found['fraction'] or ''}".rstrip("0").rstrip(".")


def _formatted_to_iso(text: str, pattern: str, timed: bool, latest_year: int | None) -> str | None:
    """Convert a date by a `strptime` format. No year of two digits comes after `latest_year`."""
    try:
        moment = datetime.strptime(text, pattern)
        if latest_year and "%y" in pattern:
            moment = moment.replace(year=latest_year - (latest_year - moment.year) % 100)
        if timed and moment.tzinfo:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        return None
    return moment.isoformat(" ") if timed else moment.date().isoformat()


def _date_format_advice(texts: Sequence[str]) -> str:
    """Name the option with each common format that fits all of `texts`."""
    fitting = []
    for pattern in _SUGGESTIONS:
        with suppress(ValueError):
            for text in texts:
                datetime.strptime(text, pattern)
            fitting.append(f"--date-format {pattern!r}")
    return f"add {' or '.join(fitting)}" if fitting else "give its --date-format, as for strptime"
