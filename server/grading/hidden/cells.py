"""Arithmetic and formats of single values, so that a value can be changed and keep its form."""

import json
import math
import re
import string
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import count

from sql_env.server.engines.result import Value

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMERAL = re.compile(r"-?\d{1,18}(\.\d+)?", re.ASCII)
_LAST_DIGITS = re.compile(r"[0-9]{1,18}(?=[^0-9]*$)")
_CLASSES = str.maketrans(
    string.digits + string.ascii_uppercase + string.ascii_lowercase, "9" * 10 + "A" * 26 + "a" * 26
)
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)?", re.ASCII)
_ENOUGH_WORDS = 8

_Trait = Callable[[str], Hashable]


def number(value: Value) -> int | float | None:
    """Read a finite number, or text that spells one."""
    if isinstance(value, str):
        numeral = _NUMERAL.fullmatch(value)
        return None if numeral is None else float(value) if numeral[1] else int(value)
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def day_of(value: Value) -> date | None:
    """The day of an ISO date or timestamp."""
    if isinstance(value, str) and _DATE.match(value):
        try:
            return date.fromisoformat(value[:10])
        except ValueError:
            return None
    return None


def with_dashes(value: Value) -> str:
    """Write a date such as 20180430, or the start of one, as an ISO date."""
    text = str(value)
    return "-".join(filter(None, (text[:4], text[4:6], text[6:])))


def position(value: Value) -> int | float | None:
    """A number's value, or a date's count of days."""
    day = day_of(value)
    return day.toordinal() if day else number(value)


def moved(value: Value, distance: float, places: int = 0) -> Value:
    """A number that much larger, or a date that many days later. None if there is none."""
    if day := day_of(value):
        try:
            return (day + timedelta(round(distance))).isoformat() + str(value)[10:]
        except OverflowError:
            return None
    start = number(value)
    if start is None or not abs(start + distance) < 2**52:
        return None
    end = round(start + distance, places) if places else round(start + distance)
    return str(end) if isinstance(value, str) else float(end) if type(value) is float else end


def years_later(value: Value, years: int) -> str | None:
    """Move a date by whole years. None if it is no date, or that year lacks the day."""
    day = day_of(value)
    text = day and f"{day.year + years:04}{str(value)[4:]}"
    return text if text and day_of(text) else None


def is_after(value: Value, now: datetime) -> bool:
    """Whether this is a date, and later than `now`."""
    return day_of(value) is not None and str(value)[:19].replace("T", " ") > now.isoformat(" ")


def successors(value: Value) -> Iterator[Value]:
    """Make up values like this one, all different, without end."""
    for step in count(1):
        if isinstance(value, bytes):
            yield value + str(step).encode()
        elif isinstance(value, (int, float)):
            yield value + step if abs(value) < 2**52 else type(value)(step)
        elif day_of(value) and (earlier := moved(value, -11 * step)):
            yield earlier
        elif str(value).endswith(("}", "]")):
            yield f"{value}{' ' * step}"  # still JSON
        elif digits := _LAST_DIGITS.search(text := str(value)):
            counted = str(int(digits[0]) + step).zfill(len(digits[0]))
            yield text[: digits.start()] + counted + text[digits.end() :]
        else:
            yield _respelt(text, step)


def _respelt(text: str, step: int) -> str:
    """A short code with other last letters, or a word with letters added."""
    letters = ""
    while step:
        step, letter = divmod(step, 26)
        letters += string.ascii_lowercase[letter]
    if text.isupper():
        return text[: -len(letters)] + letters.upper()
    return text + letters


@dataclass(frozen=True, slots=True)
class Format:
    """The traits that a column's real values share, and that a new value must have."""

    traits: tuple[tuple[_Trait, Hashable], ...]

    def fits(self, value: Value) -> bool:
        text = str(value)
        return all(trait(text) == shared for trait, shared in self.traits)


def format_of(values: tuple[Value, ...]) -> Format:
    """Each trait on which all the values agree, and that is more than the absence of something."""
    texts = [str(value) for value in values]
    traits: list[_Trait] = [_is_date, _is_compact_date, _is_json] if texts else []
    if len(texts) > 1 and all(isinstance(value, str) for value in values):
        traits += [_has_letter, _is_numeral]
        traits += [_counter(mark) for mark in sorted(set(texts[0]) & set(string.punctuation))]
        if (len(texts) >= _ENOUGH_WORDS and len(texts[0]) > 1) or "9" in _shape(texts[0]):
            traits.append(_shape)
    found = ((trait, set(map(trait, texts))) for trait in traits)
    shared = [(trait, seen.pop()) for trait, seen in found if len(seen) == 1 and all(seen)]
    return Format(tuple(shared))


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text[:10]).isoformat() == text[:10]
    except ValueError:
        return False


def _is_compact_date(text: str) -> bool:
    parts = _COMPACT_DATE.fullmatch(text)
    return parts is not None and _is_date("-".join(parts.groups("01")))


def _is_json(text: str) -> bool:
    try:
        return text.startswith(("{", "[")) and json.loads(text) is not None
    except ValueError:
        return False


def _has_letter(text: str) -> bool:
    return any(map(str.isalpha, text))


def _is_numeral(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdigit()


def _counter(mark: str) -> _Trait:
    return lambda text: text.count(mark)


def _shape(text: str) -> str:
    """Give a pattern such as 99/99/9999. Short numerals have none, since 9 and 10 are alike."""
    return "" if _is_numeral(text) and len(text) < 4 else text.translate(_CLASSES)
