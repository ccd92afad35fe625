"""Values that pass a filter, and values that just miss it.

Each keeps the column's type and format. An answer may rely on those, as by reading a year from a
date with strftime() where the gold uses LIKE.
"""

import fnmatch
import glob
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import cycle
from typing import Any

from sqlglot import exp

from sql_env.server.engines.result import Value
from sql_env.server.grading.hidden.cells import (
    day_of,
    is_after,
    moved,
    number,
    position,
    with_dashes,
    years_later,
)
from sql_env.server.grading.hidden.facts import ColumnFacts

_FLAGS = (-1, 0, 1, 2)
_PERIOD = re.compile(r"\d{4}(-\d\d){0,2}")
_ITEM = re.compile(r'"(?:[^"\\]|\\.)*"|[^,{}]+')
_EXTRACTS = (exp.JSONExtract, exp.JSONExtractScalar)

Document = dict[str, Any]


@dataclass(frozen=True, slots=True)
class BoundaryValues:
    """Values on both sides of one filter, the nearest to its boundary first."""

    passing: tuple[Value, ...]
    missing: tuple[Value, ...] = ()
    literal: Value = None
    """The one value that passes, if the filter is an equality."""
    once: bool = False
    """The literal names one row of the real data, and an answer may count on that."""

    def in_the_past(self, now: datetime) -> "BoundaryValues":
        """Leave out dates after the clock, unless only those pass."""
        passing, missing = (
            tuple(value for value in side if not is_after(value, now))
            for side in (self.passing, self.missing)
        )
        return BoundaryValues(passing, missing, self.literal, self.once) if passing else self


def on_compact_dates(
    column: ColumnFacts, find: Callable[[ColumnFacts], BoundaryValues]
) -> BoundaryValues:
    """Find values as if a column of dates such as 20180430 held ISO dates, and write them back."""
    days = tuple(map(with_dashes, column.values))
    sides = find(replace(column, values=days, least=None, greatest=None))
    kind = str if isinstance(column.values[0], str) else int

    def compact(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(kind(str(value).replace("-", "")) for value in values if day_of(value))

    literal = next(iter(compact([sides.literal])), None)
    return BoundaryValues(compact(sides.passing), compact(sides.missing), literal)


def compared(column: ColumnFacts, operator: str, literal: Value) -> BoundaryValues:
    """Find values for `column <operator> literal`."""
    below, at, above = _neighbours(column, literal)
    if operator == "=":
        others = tuple(value for value in column.examples if value not in at)
        # `flag != 0` is as right as `flag = 1`, so a closed set of values gains no new member.
        is_flag = len(column.values) in (1, 2) and all(number(v) in _FLAGS for v in column.values)
        is_closed = is_flag or (number(literal) is None and not day_of(literal))
        missing = () if is_closed and others else _fitting(column, below + above)
        missing = tuple(value for value in missing if column.is_on_scale(value))
        return BoundaryValues(at, missing, at[0] if at else None, column.names_one_row(literal))

    is_upward, is_inclusive = operator[0] == ">", operator[-1] == "="
    if is_upward != is_inclusive and _cuts_a_day(column, literal):
        at = ()  # `<= '2012-09-30'` leaves out that day's times, which its author seldom means.
    below, at, above = (_fitting(column, side) for side in (below, at, above))
    near, far = (above, below) if is_upward else (below, above)
    if is_inclusive and number(literal) == column.scale[is_upward]:
        near = ()  # `rating >= 5` is `rating = 5`, on a scale that ends at 5.
    beyond = tuple(value for value in column.examples if _beyond(value, operator, literal))
    if beyond:  # The furthest comes first, as it tells an open range from a closed one.
        furthest = (max if is_upward else min)(beyond, key=lambda value: position(value) or 0)
        beyond = furthest, beyond[0]
    if near and not beyond and isinstance(literal, (int, float)) and column.values:
        further = moved(near[0], (2 + abs(literal) / 10) * (1 if is_upward else -1), column.places)
        beyond = (
            (further,) if column.has_usual_sign(further) and column.is_on_scale(further) else ()
        )
    near, far = (
        _with_other_times(column, side, way if is_upward else -way)
        for side, way in ((near, 1), (far, -1))
    )
    if is_inclusive:
        return BoundaryValues(tuple(dict.fromkeys(at + near + beyond)), far)
    return BoundaryValues(tuple(dict.fromkeys(near + beyond)), at + far)


def _cuts_a_day(column: ColumnFacts, literal: Value) -> bool:
    is_day = day_of(literal) is not None and len(str(literal)) == 10
    return is_day and len(str(column.examples[0])) > 10


def _with_other_times(column: ColumnFacts, side: tuple[Value, ...], way: int) -> tuple[Value, ...]:
    """Add the same date in another year, which exposes an answer that ignores the year."""
    day = day_of(side[0]) if side else None
    if day is None:
        return side
    # Start from the boundary's own month, which the day beside it may have left.
    other = years_later(moved(side[0], -way * 2), way)
    return side if other is None or column.is_too_late(other) else (*side, other)


def _fitting(column: ColumnFacts, values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(filter(column.format.fits, values)))


def _beyond(value: Value, operator: str, literal: Value) -> bool:
    if isinstance(value, str):
        return value > str(literal) if operator[0] == ">" else value < str(literal)
    own, limit = number(value), number(literal)
    return own is not None and limit is not None and (own > limit) == (operator[0] == ">")


def _neighbours(column: ColumnFacts, literal: Value) -> tuple[tuple[Value, ...], ...]:
    """The column's nearest possible values below, at and above a literal. Any may be absent."""
    own = column.examples
    holds_text, holds_dates = isinstance(own[0], str), bool(column.values and day_of(own[0]))
    pivot = number(literal)
    if pivot is not None and not holds_dates:
        nearest = _numbers_around(column, pivot)
        if holds_text:
            width = len(str(literal))
            below, _, above = (tuple(str(n).zfill(width) for n in side) for side in nearest)
            return below, (str(literal),), above
        return nearest
    if not holds_text and column.values and not any(isinstance(value, str) for value in own):
        return (), (), ()

    text = str(literal)
    if holds_dates and _PERIOD.fullmatch(text):
        text = (text + "-01-01")[:10] + str(own[0])[10:]
    elif holds_dates and day_of(text):
        text = text[: len(str(own[0]))]
    earlier, later = (moved(text, days) if day_of(text) else None for days in (-1, 1))
    return (earlier or text[:-1] or " ",), (text,), (later or f"{text}s",)


def _numbers_around(column: ColumnFacts, pivot: float) -> tuple[tuple[Value, ...], ...]:
    numbers = [n for n in map(number, column.examples) if n is not None]
    whole = all(n == int(n) for n in numbers) and (bool(column.values) or pivot == int(pivot))
    if whole and abs(pivot) < 2**52:
        at = int(pivot) if pivot == int(pivot) else None
        options: tuple[float | None, ...] = math.ceil(pivot) - 1, at, math.floor(pivot) + 1
    else:
        step = 10 ** -max(column.places, 1) if abs(pivot) >= 1 or not pivot else 0.01
        options = round(pivot - step, 8), round(pivot, 10), round(pivot + step, 8)
    signed = pivot <= 0 and (not column.values or pivot < 0 or (column.least or 0) < 0)
    return tuple(() if n is None or (n < 0 <= pivot and not signed) else (n,) for n in options)


def containing(column: ColumnFacts, literal: Value) -> BoundaryValues:
    """Find values for a comparison whose literal may be a part of the column's text."""
    part = literal.lower() if isinstance(literal, str) else None
    return BoundaryValues(
        tuple(v for v in column.values if part and isinstance(v, str) and part in v.lower())[:3]
    )


def transformed(column: ColumnFacts, operator: str, literal: Value, start: int) -> BoundaryValues:
    """Find values for a comparison on a function of the column, such as its year or initial."""
    own, text = column.examples, str(literal)
    samples = [str(value) for value in own[:3]]
    if day_of(samples[0]):
        if period := _period(samples[0], operator, text[:10], column.now):
            return period
        if len(text) <= 2 and text.isdigit():
            return _overlays(column, operator, text.zfill(2), start or 5)
    elif not isinstance(own[0], str) or (
        number(own[0]) is not None and not isinstance(literal, str)
    ):
        return compared(column, operator, literal)
    if text.isdecimal() and all(s[start : start + len(text)].isdecimal() for s in samples):
        return _overlays(column, operator, text, start)
    if (real := containing(column, literal)).passing:
        return real
    return BoundaryValues(_fitting(column, [text, *_overlaid(samples, text, start)]))


def _overlays(column: ColumnFacts, operator: str, digits: str, start: int) -> BoundaryValues:
    """Write these digits, and the numbers on either side, into real texts, as for a month."""
    samples = [str(value) for value in column.examples[:3]]
    below, at, above = (
        _fitting(column, _overlaid(samples, str(int(digits) + step).zfill(len(digits)), start))
        for step in (-1, 0, 1)
    )
    return around(operator, below, at, above)


def around(operator: str, *sides: tuple[Value, ...]) -> BoundaryValues:
    """Sort the values just below, at and just above a boundary into passing and missing."""
    below, at, above = sides
    passing, missing = {
        "=": (at, below[:1] + above[:1]),
        ">=": (at[:1] + above, below[:1]),
        ">": (above, at[:1] + below[:1]),
        "<=": (at[:1] + below, above[:1]),
        "<": (below, at[:1] + above[:1]),
    }[operator]
    return BoundaryValues(passing, missing)


def _period(sample: str, operator: str, text: str, now: datetime) -> BoundaryValues | None:
    """Find a period's first and last day, the days beside them, and its middle a year earlier."""
    first = (text + "-01-01")[:10] + sample[10:]
    if not _PERIOD.fullmatch(text) or not day_of(first):
        return None
    lengths = (365, 364) if len(text) == 4 else (30, 29, 28, 27, 0)
    length = next(n for n in (*lengths, 0) if str(moved(first, n)).startswith(text))
    inside = [first, moved(first, length), moved(first, length // 2), moved(first, length // 3)]
    before, after = [moved(first, -1), years_later(inside[2], -1)], [moved(first, length + 1)]
    long_before, long_after = (years_later(inside[2], years) for years in (-4, 4))
    long_after = None if is_after(long_after, now) else long_after
    passing, missing = {
        "=": (inside, [before[0], *after, before[1]]),
        ">=": ([first, *after, long_after, inside[2]], before),
        ">": ([*after, long_after], [inside[1], before[0]]),
        "<=": ([inside[1], before[0], long_before, before[1]], after),
        "<": ([before[0], long_before, before[1]], [first, *after]),
    }[operator]
    return BoundaryValues(_present(passing), _present(missing))


def _present(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(filter(None, values)))


def _overlaid(samples: Iterable[str], text: str, start: int) -> list[str]:
    return [sample[:start] + text + sample[start + len(text) :] for sample in samples]


def like(column: ColumnFacts, pattern: str) -> BoundaryValues:
    """Put a LIKE pattern's text at the start of a value, in the middle, at the end and alone."""
    own = column.examples
    first, core = str(own[0]), pattern.strip("%").replace("%", " ").replace("_", "x")
    is_prefix = pattern.endswith("%")
    is_of_dates = is_prefix and day_of(first)
    if is_of_dates and (period := _period(first, "=", core.rstrip("-"), column.now)):
        return period
    # Unlike a plain regular expression, this one never backtracks far.
    wildcards = glob.escape(pattern).replace("%", "*").replace("_", "?")
    matches = re.compile(fnmatch.translate(wildcards), re.IGNORECASE).match
    real = [value for value in own if matches(str(value)[:80])][:2]
    # LIKE ignores case, and an answer that uses = or instr() would follow the data's.
    if real and (as_stored := re.search(re.escape(core), str(real[0]), re.IGNORECASE)):
        core = as_stored[0]
    if "%" not in pattern and "_" not in pattern:
        return compared(column, "=", core)

    words = [word for value in own for word in re.findall(r"\w+", str(value))[:2]]
    before, after, *_ = [word for word in words if core.lower() not in word.lower()] + ["xq", "jz"]
    gap = " " if any(" " in str(value) for value in own) else ""
    made = [gap.join(p) for p in ((before, core, after), (core, after), (before, core), (core,))]
    fitting = _fitting(column, made)
    if len(fitting) < len(made):
        # Where made-up text would break the format, a real match is altered at either end.
        for text in map(str, real[:1]):
            spoilt = re.sub(re.escape(core[-1:]) + "(?=[^a-z]*$)", "q", text, flags=re.IGNORECASE)
            fitting += _fitting(column, [f"{text}x", f"x{text}", spoilt])
        starts = 0, 4, 5, max(len(first) - len(core), 0)
        fitting += _fitting(column, [v for at in starts for v in _overlaid([first], core, at)])
    passing = (*(value for value in fitting if matches(str(value))), *real)
    return BoundaryValues(
        tuple(dict.fromkeys(passing)) or tuple(value for value in made if matches(value)),
        tuple(value for value in fitting if not matches(str(value))),
    )


def path_of(subject: exp.Expr) -> list[str]:
    """List the JSON keys of a plain member of a column, such as `(doc -> 'a' ->> 'b')::int`."""
    keys: list[str] = []
    while isinstance(subject, (exp.Cast, exp.Paren, *_EXTRACTS)):
        if isinstance(subject, _EXTRACTS):
            steps = subject.expression.expressions[1:]
            if not steps or not all(isinstance(step, exp.JSONPathKey) for step in steps):
                return []
            keys[:0] = [step.name for step in steps]
        subject = subject.this
    return keys if isinstance(subject, exp.Column) else []


def member(
    column: ColumnFacts, path: Sequence[str], operator: str, literal: Value
) -> BoundaryValues:
    """Change one member of real documents, for `<member> <operator> literal`."""
    documents = _documents(column)
    own = [v for d in documents if isinstance(v := _read(d, path), (int, float, str))]
    if own and isinstance(own[0], bool):
        is_true = str(literal).lower() in ("true", "1")
        sides = BoundaryValues((is_true,), (not is_true,))
    else:
        numbers = [value for value in own if not isinstance(value, str)]
        least, greatest = min(numbers, default=None), max(numbers, default=None)
        values = tuple(dict.fromkeys(own))
        part = replace(column, type="", values=values, least=least, greatest=greatest, codes=())
        sides = compared(part, operator, literal)
    passing, missing = (
        _texts(_changed(d, path, value) for value, d in zip(side, cycle(documents)))
        for side in (sides.passing, sides.missing)
    )
    return BoundaryValues(passing, missing)


def with_members(column: ColumnFacts, wanted: str) -> BoundaryValues:
    """Add members to real documents, for `column @> '{"key": value}'`."""
    documents, members = _documents(column)[:2], _documents(replace(column, values=(wanted,)))
    return BoundaryValues(_texts(document | each for document in documents for each in members))


def with_items(column: ColumnFacts, wanted: str, *, needs_all: bool) -> BoundaryValues:
    """Make arrays that hold all, or any, of the wanted items: after another item, and alone."""
    items = _ITEM.findall(wanted)
    plain = {item.strip('"') for item in items}
    known = (item for value in column.values for item in _ITEM.findall(str(value)))
    others = [item for item in dict.fromkeys(known) if item.strip('"') not in plain][:1]
    enough = [items] if needs_all else [[item] for item in items]
    passing = [[*start, *some] for start in (others, []) for some in enough]
    missing = [[*others, *items[1:]], [*others, *items[:-1]]] if needs_all else [others]
    return BoundaryValues(_arrays(passing), _arrays(filter(None, missing)))


def as_array(item: Value) -> str:
    return "{" + json.dumps(str(item), ensure_ascii=False) + "}"


def _arrays(lists: Iterable[list[str]]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys("{" + ",".join(items) + "}" for items in lists))


def _documents(column: ColumnFacts) -> list[Document]:
    found = []
    for text in column.values:
        with suppress(ValueError, RecursionError):
            found.append(json.loads(str(text)))
    return [document for document in found if isinstance(document, dict)]


def _read(document: Any, path: Sequence[str]) -> Any:
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _changed(document: Any, path: Sequence[str], value: Value) -> Any:
    if not path:
        return value
    own = document if isinstance(document, dict) else {}
    return own | {path[0]: _changed(own.get(path[0]), path[1:], value)}


def _texts(documents: Iterable[Document]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(json.dumps(each, ensure_ascii=False) for each in documents))
