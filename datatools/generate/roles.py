"""What a column is for, judged by its name and its values."""

import re
from collections.abc import Sequence
from datetime import date

from sql_env.datatools.generate.english import is_id, words_of
from sql_env.datatools.generate.entities import Role
from sql_env.server.engines.result import Value

_AMOUNTS = frozenset({
    "amount", "area", "attendance", "balance", "bonus", "budget", "bytes", "capacity", "clicks",
    "cost", "count", "credits", "earnings", "enrollment", "fee", "freight", "goals", "hours",
    "income", "injured", "killed", "losses", "minutes", "passengers", "points", "population",
    "profit", "quantity", "revenue", "salary", "sales", "seats", "spent", "stock", "tax", "total",
    "units", "views", "votes", "wins", "worth",
})  # fmt: skip
_MEASURES = frozenset({
    "age", "average", "cylinders", "days", "depth", "discount", "distance", "duration",
    "elevation", "grade", "height", "highest", "horsepower", "length", "level", "lowest", "max",
    "milliseconds", "min", "mpg", "pages", "percent", "percentage", "position", "price", "rank",
    "rate", "rating", "ratio", "score", "seconds", "share", "size", "speed", "temperature",
    "weight", "width", "years",
})  # fmt: skip
_LABELS = frozenset({
    "address", "email", "fax", "isbn", "lat", "latitude", "lng", "lon", "longitude", "mobile",
    "phone", "postal", "postcode", "street", "url", "zip",
})  # fmt: skip
_PROSE = frozenset({"comment", "comments", "description", "details", "note", "notes", "text"})
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:[\d.]+)?(Z|\+00:00)?)?")
_MAX_CATEGORIES = 100


def role_of(name: str, values: Sequence[Value], *, is_key: bool, is_numeric: bool) -> Role:
    words = words_of(name)
    lowered = {word.lower() for word in words}
    if all(map(_is_date, values)):
        return Role.DATE
    if is_numeric and "year" in lowered and all(1000 <= float(str(v)) <= 2200 for v in values):
        return Role.YEAR
    variety = len(set(values))
    repeats = 1 < variety <= min(_MAX_CATEGORIES, 0.8 * len(values))
    if words[-1:] in (["ID"], ["UUID"]):
        return Role.ID
    if is_key:  # A textual key, such as `state` or `breed_code`, can still be grouped by.
        return Role.CATEGORY if repeats and not is_numeric else Role.ID
    if lowered & (_LABELS | _PROSE):
        return Role.OTHER
    if is_numeric and not is_id(words) and len(set(values)) > 1:
        # A whole number whose name says nothing may well be a code, and codes have no average.
        if lowered & _MEASURES:
            return Role.MEASURE
        if lowered & _AMOUNTS or words[:1] == ["number"]:
            return Role.AMOUNT
        if any(isinstance(value, float) for value in values):
            return Role.MEASURE
    if not is_numeric and words[-1:] in (["name"], ["title"]):
        return Role.NAME
    return Role.CATEGORY if repeats else Role.OTHER


def _is_date(value: Value) -> bool:
    if not (isinstance(value, str) and _ISO_DATE.fullmatch(value)):
        return False
    try:
        date.fromisoformat(value[:10])
    except ValueError:
        return False
    return True
