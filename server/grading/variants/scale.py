"""Numbers and dates as points on a line, so that a cell can be moved and keep its form."""

import math
import re
from datetime import date, datetime, timedelta

from sql_env.server.engines.result import Value

DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMERAL = re.compile(r"-?\d{1,18}(\.\d+)?", re.ASCII)


def number(value: Value) -> int | float | None:
    if isinstance(value, str):
        numeral = _NUMERAL.fullmatch(value)
        return None if numeral is None else float(value) if numeral[1] else int(value)
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def day_of(value: Value) -> date | None:
    """The day of an ISO date or timestamp."""
    if isinstance(value, str) and DATE.match(value):
        try:
            return date.fromisoformat(value[:10])
        except ValueError:
            return None
    return None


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
    day = day_of(value)
    text = day and f"{day.year + years:04}{str(value)[4:]}"
    return text if text and day_of(text) else None


def is_after(value: Value, now: datetime) -> bool:
    """Whether this is a date, and later than `now`."""
    return day_of(value) is not None and str(value)[:19].replace("T", " ") > now.isoformat(" ")
