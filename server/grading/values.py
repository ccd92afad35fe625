"""When two cells are equal."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeVar, cast

from sql_env.server.engines.result import Row, Value

T = TypeVar("T")
Cells = Sequence[Value]

TOLERANCE = 1e-9
_NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(\.[0-9]{0,16}[1-9])?")
_AFTER_NUMERALS = ":"  # Digits and the minus sign sort before it.
_LONG_FRACTION = re.compile(r"[0-9]{1,15}\.[0-9]{10,20}(?![0-9])")
_MIDNIGHT = " 00:00:00"

Lists = tuple[tuple[int, str], ...]
"""Columns whose cells are lists in no set order, each with the text between its items."""
ARRAY = "{,}"
"""In `Lists`, it stands for the braces and commas of an array."""


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def bag_of(cells: Sequence[T]) -> dict[T, int]:
    """As `Counter`, which takes several times as long over the few cells of a variant's column."""
    bag = dict.fromkeys(cells, 1)
    if len(bag) < len(cells):
        bag = dict.fromkeys(bag, 0)
        for cell in cells:
            bag[cell] += 1
    return bag


def as_number(value: Value) -> Value:
    """Text that is the plain spelling of a number is that number: '1' is 1, and '01' is not."""
    if type(value) is not str or value >= _AFTER_NUMERALS:
        return value
    if (numeral := _NUMERAL.fullmatch(value)) and value != "-0":
        return float(value) if numeral[1] else int(value)
    return value


def plain_kind(cells: Row) -> type | None:
    """int if all the cells are, str if all are text that spells no number, and otherwise None."""
    kinds = set(map(type, cells))
    if kinds == {int}:
        return int
    return str if kinds == {str} and min(cast(Sequence[str], cells)) >= _AFTER_NUMERALS else None


class Canon:
    """Maps cells that count as equal to one value, so that rows can be hashed and counted.

    Closeness is not transitive, so it is always judged against the gold's own numbers.
    """

    __slots__ = ("_floats", "_has_dates", "_known", "_lists", "_numbers")

    def __init__(self, gold: Sequence[Row], lists: Lists = (), *, has_dates: bool = False) -> None:
        self._has_dates = has_dates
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
                same = previous if close(number, previous) else _near(number, integers)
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
        near = _near(value, self._numbers if type(value) is float else self._floats)
        return value if near is None else self._known[near]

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


def _near(number: float, ascending: Sequence[float]) -> float | None:
    """The nearest of the numbers, if it is close."""
    position = bisect_left(ascending, number)
    neighbours = ascending[max(position - 1, 0) : position + 1]
    nearest = min(neighbours, key=lambda neighbour: abs(neighbour - number), default=math.nan)
    return nearest if close(number, nearest) else None
