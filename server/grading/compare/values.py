"""When two cells are equal, how they round, and a short name for a result."""

import hashlib
import math
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal
from functools import cache
from itertools import chain
from operator import add, itemgetter
from typing import TypeVar, cast

from sql_env.server.engines.result import Changes, Result, Row, Value, net_of

T = TypeVar("T")
Cells = Sequence[Value]

TOLERANCE = 1e-9
SINGLE_TOLERANCE = 1e-5
"""For what a single-precision float has touched. It is sure of only six digits."""
_NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(\.[0-9]{0,16}[1-9])?")
_AFTER_NUMERALS = ":"  # Digits and the minus sign sort before it.
_LONG_FRACTION = re.compile(r"[0-9]{1,15}\.[0-9]{10,20}(?![0-9])")
_MIDNIGHT = " 00:00:00"

Lists = tuple[tuple[int, str], ...]
"""Columns whose cells are lists in no set order, each with the text between its items."""
ARRAY = "{,}"
"""In `Lists`, it stands for the braces and commas of an array."""

MOST_PLACES = 8
_FEW_ROWS = 50


def close(a: float, b: float, tolerance: float = TOLERANCE) -> bool:
    return math.isclose(a, b, rel_tol=tolerance, abs_tol=TOLERANCE)


def bag_of(cells: Sequence[T]) -> dict[T, int]:
    """Count the cells. `Counter` takes several times as long over a variant's few."""
    bag = dict.fromkeys(cells, 1)
    if len(bag) < len(cells):
        bag = dict.fromkeys(bag, 0)
        for cell in cells:
            bag[cell] += 1
    return bag


def as_number(value: Value) -> Value:
    """Read text that plainly spells a number as that number: '1' is 1, and '01' stays text."""
    if type(value) is not str or value >= _AFTER_NUMERALS:
        return value
    if (numeral := _NUMERAL.fullmatch(value)) and value != "-0":
        return float(value) if numeral[1] else int(value)
    return value


def plain_kind(cells: Row) -> type | None:
    """Return int if all cells are ints, str if all are text that is no number, or else None."""
    kinds = set(map(type, cells))
    if kinds == {int}:
        return int
    return str if kinds == {str} and min(cast(Sequence[str], cells)) >= _AFTER_NUMERALS else None


class Canon:
    """Maps cells that count as equal to one value, so that rows can be hashed and counted.

    Closeness is not transitive, so it is always judged against the gold's own numbers.
    """

    __slots__ = ("_floats", "_has_dates", "_known", "_lists", "_numbers", "_tolerance")

    def __init__(
        self,
        gold: Sequence[Row],
        lists: Lists = (),
        *,
        has_dates: bool = False,
        tolerance: float = TOLERANCE,
    ) -> None:
        self._has_dates, self._tolerance = has_dates, tolerance
        cells = {as_number(cell) for row in gold for cell in row if type(cell) is not float}
        exact = {cell for cell in cells if type(cell) is int}
        floats = {cell for cell in cells if type(cell) is float}
        floats.update(cell for row in gold for cell in row if type(cell) is float)

        self._known: dict[float, float] = {number: number for number in exact}
        integers = sorted(exact)
        self._floats = sorted(floats)
        previous = math.nan
        for number in self._floats:
            if number not in exact:
                is_same = close(number, previous, tolerance)
                same = previous if is_same else self._near(number, integers)
                self._known[number] = number if same is None else same
            previous = self._known[number]
        self._numbers = sorted(self._known)

        self._lists: dict[str, dict[Row, str]] = {separator: {} for _, separator in lists}
        for position, separator in lists:
            for row in gold:
                if isinstance(text := row[position], str):
                    self._lists[separator].setdefault(_items(text, separator), text)

    def cell(self, value: Value) -> Value:
        if type(value) is str:
            value = self._text(value)
        if not isinstance(value, (int, float)):
            return value
        if value in self._known:
            return self._known[value]
        near = self._near(value, self._numbers if type(value) is float else self._floats)
        return value if near is None else self._known[near]

    def _near(self, number: float, ascending: Sequence[float]) -> float | None:
        """Return the nearest of the numbers, if it is close."""
        position = bisect_left(ascending, number)
        neighbours = ascending[max(position - 1, 0) : position + 1]
        nearest = min(neighbours, key=lambda neighbour: abs(neighbour - number), default=math.nan)
        return nearest if close(number, nearest, self._tolerance) else None

    def _text(self, text: str) -> Value:
        for separator, known in self._lists.items():
            text = known.get(_items(text, separator), text)
        if self._has_dates and text[10:] == _MIDNIGHT:
            return text[:10]
        number = as_number(text)
        if type(number) is str and "." in text:
            # A float that was joined to text keeps its last, noisy digits.
            return _LONG_FRACTION.sub(lambda found: repr(float(f"{float(found[0]):.12g}")), text)
        return number

    def columns(self, rows: Sequence[Row]) -> list[Cells]:
        return list(map(self._column, zip(*rows, strict=True)))

    def _column(self, cells: Row) -> Cells:
        """Most columns hold only whole numbers or only words, and are as they should be."""
        kind = plain_kind(cells)
        if kind is int and not self._floats:
            return cells
        if kind is str and not self._lists and "." not in "".join(cast(Sequence[str], cells)):
            return cells
        return tuple(map(self.cell, cells))


def _items(text: str, separator: str) -> Row:
    if separator == ARRAY:
        text, separator = text.strip("{}"), ","
    return tuple(sorted(text.strip("[]").split(separator) if separator else text))


def round_cell(cell: Value, places: int) -> Value:
    """Round as SQLite's round() does. Text such as '2.50' is rounded as the number it spells."""
    number = _number(cell)
    if not isinstance(number, float) or not abs(number) < 1e15 / 10**places:
        return cell
    return float(Decimal(number).quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP))


def _number(cell: Value) -> Value:
    if isinstance(cell, str) and "." in cell:
        number = as_number(cell.rstrip("0").removesuffix("."))
        return cell if isinstance(number, str) else float(number or 0)
    return cell


def places_of(cells: Cells) -> int | None:
    """Find the fewest decimal places that hold these numbers, or None if they are not rounded."""
    numbers = {n for n in map(_number, cells) if isinstance(n, (int, float)) and math.isfinite(n)}
    for places in range(MOST_PLACES + 1) if numbers else ():
        if all(round(n, places) == n for n in numbers):
            return places
    return None


def rounded_alike(
    gold: Result, answer: Result, places: Collection[int]
) -> tuple[Result, Result] | None:
    """Round each column to whichever of `places` suits the other result. None if none changes."""
    if not places or float not in map(type, chain(*gold.rows, *answer.rows)):
        return None
    golds, answers = (list(zip(*result.rows, strict=True)) for result in (gold, answer))
    both = _rounded_like(golds, answers, places), _rounded_like(answers, golds, places)
    if both == (golds, answers):
        return None
    gold_rows, answer_rows = (list(zip(*columns, strict=True)) for columns in both)
    return replace(gold, rows=gold_rows), replace(answer, rows=answer_rows)


def _rounded_like(
    columns: Sequence[Cells], others: Sequence[Cells], tried: Collection[int]
) -> list[Cells]:
    exact = set(chain(*others))
    if all(map(exact.issuperset, columns)):
        return list(columns)
    numbers = set(map(_number, exact))

    def closest(column: Cells) -> Cells:
        best, most = column, sum(cell in exact for cell in column)
        for places in sorted(tried, reverse=True):
            if most < len(column):
                # A number that rounds to zero has lost all that made it right.
                rounded = tuple([round_cell(cell, places) for cell in column])
                if (count := sum(bool(c) and c in numbers for c in rounded)) > most:
                    best, most = rounded, count
        return best

    return [closest(column) for column in columns]


def result_key(result: Result) -> str:
    """Name a result by its rows, whatever their order and their columns' order and names.

    Only the gold knows whether order counts, and the key must tell nothing of the gold.
    """
    spelling = cache(_spelling) if len(result.rows) > _FEW_ROWS else _spelling
    columns = [
        tuple(map(repr if plain_kind(column) else spelling, column))
        for column in zip(*result.rows, strict=True)
    ]
    ordered = _in_order(columns) if len(columns) > 1 else columns
    rows = sorted(map(" ".join, zip(*ordered, strict=True)))
    return _digest([str(len(result.columns)), *rows])


def changes_key(changes: Changes) -> str:
    """Name a write by the tables that it leaves."""
    return _digest(
        sorted(
            " ".join([repr(table), str(count), *map(_spelling, row)])
            for table, own in changes.tables.items()
            for row, count in net_of(own).items()
        )
    )


def _in_order(columns: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Sort columns by their cells. Two that hold the same cells are sorted by their whole rows."""
    bags = [_digest(sorted(column)) for column in columns]
    if len(set(bags)) < len(bags):
        around = [_digest(sorted(row)) for row in zip(*columns, strict=True)]
        bags = [_digest(sorted(map(add, around, column))) for column in columns]
    return [column for _, column in sorted(zip(bags, columns, strict=True), key=itemgetter(0))]


def _spelling(cell: Value) -> str:
    """Drop a number's last, noisy digits, and spell 2, 2.0 and '2' alike."""
    value = as_number(cell)
    if isinstance(value, float) and math.isfinite(value):
        return str(round(value)) if close(value, round(value)) else f"{value:.9g}"
    return repr(value)


def _digest(texts: Iterable[str]) -> str:
    """No spelling holds a line break, so the texts stay apart."""
    return hashlib.blake2b("\n".join(texts).encode(), digest_size=16).hexdigest()
