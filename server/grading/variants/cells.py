"""Values for a column: ones like its own, ones that pass a filter, and ones that just miss.

Each keeps the column's type and format. An answer may rely on those, as by reading a year from a
date with strftime() where the gold uses LIKE.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import count, islice

from sql_env.server.grading.variants.profile import ColumnProfile
from sql_env.server.sql.result import Value

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMERAL = re.compile(r"-?\d{1,18}(\.\d+)?", re.ASCII)
_NUMERIC_TYPE = re.compile("INT|REAL|FLOA|DOUB|NUM|DEC|BOOL")
_FEW = 12


@dataclass(frozen=True, slots=True)
class Test:
    """Values on both sides of one filter."""

    passing: tuple[Value, ...]
    missing: tuple[Value, ...] = ()
    once: bool = False
    """It names one row of the real data, and an answer may count on that."""


def number(value: Value) -> int | float | None:
    if isinstance(value, str):
        numeral = _NUMERAL.fullmatch(value)
        return None if numeral is None else float(value) if numeral[1] else int(value)
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def some(column: ColumnProfile) -> tuple[Value, ...]:
    """The column's own values, or ones of its type if it has none."""
    if column.values:
        return column.values
    if "BOOL" in column.type:
        return 0, 1
    first: Value = f"{column.name} a"
    if "DATE" in column.type or "TIME" in column.type:
        first = "2020-01-01"
    elif _NUMERIC_TYPE.search(column.type):
        first = 1
    return first, *islice(_successors(first), _FEW)


def distinct(column: ColumnProfile, wanted: int) -> list[Value]:
    """At least this many different values: its own, then more like them."""
    values = dict.fromkeys(some(column))
    if len(values) < wanted:
        for value in _successors(next(reversed(values))):
            values[value] = None
            if len(values) == wanted:
                break
    return list(values)


def _successors(value: Value) -> Iterator[Value]:
    for step in count(1):
        if isinstance(value, bytes):
            yield value + str(step).encode()
        elif isinstance(value, (int, float)):
            yield value + step if abs(value) < 2**52 else type(value)(step)
        elif (later := _days_later(str(value), 11 * step)) is not None:
            yield later
        elif isinstance(numeric := number(value), int):
            yield str(numeric + step).zfill(len(str(value)))
        else:
            yield f"{value}{step}"


def _days_later(text: str, days: int) -> str | None:
    if not _DATE.match(text):
        return None
    try:
        return (date.fromisoformat(text[:10]) + timedelta(days)).isoformat() + text[10:]
    except (ValueError, OverflowError):
        return None


def compared(column: ColumnProfile, operator: str, literal: Value) -> Test:
    """For `column <operator> literal`."""
    below, at, above = _neighbours(column, literal)
    if operator == "=":
        others = tuple(value for value in some(column) if value not in at)
        # `flag != 0` is as right as `flag = 1`, so a closed set of values gains no new member.
        is_closed = 0 < len(column.values) <= 2 or number(literal) is None
        return Test(
            at, () if is_closed and others else below + above, column.names_one_row(literal)
        )
    near, far = (above, below) if operator[0] == ">" else (below, above)
    beyond = tuple(value for value in some(column) if _beyond(value, operator, literal))[:2]
    if operator[-1] == "=":
        return Test(at + near + beyond, far)
    return Test(near + beyond, at + far)


def _beyond(value: Value, operator: str, literal: Value) -> bool:
    if isinstance(value, str):
        return value > str(literal) if operator[0] == ">" else value < str(literal)
    own, limit = number(value), number(literal)
    return own is not None and limit is not None and (own > limit) == (operator[0] == ">")


def _neighbours(column: ColumnProfile, literal: Value) -> tuple[tuple[Value, ...], ...]:
    """The column's nearest possible values below, at and above a literal. Any may be absent."""
    own = some(column)
    holds_text = isinstance(own[0], str)
    pivot = number(literal)
    if pivot is not None and not (holds_text and _DATE.match(str(own[0])) and column.values):
        numbers = [n for n in map(number, own) if n is not None]
        whole = all(n == int(n) for n in numbers) and (bool(column.values) or pivot == int(pivot))
        around = (
            (
                math.ceil(pivot) - 1,
                int(pivot) if pivot == int(pivot) else None,
                math.floor(pivot) + 1,
            )
            if whole and abs(pivot) < 2**52
            else (round(pivot - 0.01, 6), pivot, round(pivot + 0.01, 6))
        )
        signed = pivot <= 0 and (not column.values or pivot < 0 or min(numbers, default=0) < 0)
        kept = [() if n is None or (n < 0 <= pivot and not signed) else (n,) for n in around]
        if holds_text:
            width = len(str(literal))
            below, _, above = (tuple(str(n).zfill(width) for n in side) for side in kept)
            return below, (str(literal),), above
        return tuple(kept)
    if not holds_text and column.values and not any(isinstance(value, str) for value in own):
        return (), (), ()

    text = str(literal)
    template = str(own[0])
    if _DATE.match(template) and re.fullmatch(r"\d{4}(-\d\d){0,2}", text) and column.values:
        text = (text + "-01-01")[:10] + template[10:]
    earlier, later = _days_later(text, -1), _days_later(text, 1)
    return (earlier or text[:-1] or " ",), (text,), (later or f"{text}s",)


def transformed(column: ColumnProfile, operator: str, literal: Value, start: int) -> Test:
    """For a comparison on a function of the column, such as its year or its first letter."""
    own, text = some(column), str(literal)
    if not isinstance(own[0], str) or (number(own[0]) is not None and number(literal) is not None):
        return compared(column, operator, literal)
    samples = [str(value) for value in own]
    if alike := tuple(value for value in samples if value.strip().lower() == text.lower()):
        return Test(alike)
    if not _DATE.match(samples[0]):
        return Test((text, *_overlaid(samples[:2], text, start)))
    if len(text) <= 2 and text.isdigit():
        text, start = text.zfill(2), start or 5
    passing = _overlaid(samples[:3], text, start)
    days = 365 if len(text) == 4 else 1 if len(text) >= 10 else 30
    shifted = (_days_later(value, sign * days) for value in passing[:2] for sign in (-1, 1))
    return Test(passing, tuple(filter(None, shifted)))


def _overlaid(samples: Iterable[str], text: str, start: int) -> tuple[str, ...]:
    made = (sample[:start] + text + sample[start + len(text) :] for sample in samples)
    return tuple(value for value in made if not _DATE.match(value) or _days_later(value, 0))


def like(column: ColumnProfile, pattern: str) -> Test:
    """For `column LIKE pattern`: its text at the start, in the middle, at the end and alone."""
    own = some(column)
    parts = [re.escape(part).replace("_", ".") for part in pattern.split("%")[:8]]
    matches = re.compile(".*".join(parts), re.IGNORECASE | re.DOTALL).fullmatch
    core = pattern.strip("%").replace("%", " ").replace("_", "x")
    real = [value for value in own if matches(str(value)[:80])][:2]
    # LIKE ignores case, and an answer that uses = or instr() would follow the data's.
    if real and (as_stored := re.search(re.escape(core), str(real[0]), re.IGNORECASE)):
        core = as_stored[0]
    first = str(own[0])
    if column.values and (_DATE.match(first) or number(own[0]) is not None):
        starts = (0, 4, 5, max(len(first) - len(core), 0))
        made = [value for start in starts for value in _overlaid([first], core, start)]
        made = [v for v in made if _DATE.match(v) or number(v) is not None] or [core]
    else:
        words = [word for value in own for word in str(value).split()[:2]]
        before, after, *_ = [word for word in words if core.lower() not in word.lower()] + [
            "xq",
            "jz",
        ]
        made = [f"{before} {core} {after}", f"{core} {after}", f"{before} {core}", core]
    return Test(
        (*real, *(value for value in made if matches(value))),
        tuple(value for value in made if not matches(value)),
    )
