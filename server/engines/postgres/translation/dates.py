"""SQLite's date functions, as arithmetic on PostgreSQL's timestamps."""

import re

from sqlglot import exp

_SHIFT = re.compile(r"[-+]?[\d.]+ (second|minute|hour|day|month|year)s?", re.IGNORECASE)
_START = re.compile(r"start of (day|month|year)", re.IGNORECASE)
_SECONDS_A_DAY = 86_400
_JULIAN_DAY_OF_1970 = 2_440_587.5
_EXTRACTED = {"%s": "EPOCH", "%w": "DOW"}  # to_char has no pattern for these.


def date_replacement(node: exp.Expr) -> exp.Expr | None:
    """None if it is no date function, or has no simple equal."""
    match node:
        case exp.Date() if node.this:
            return exp.cast(node.this, "date")
        case exp.TimeToStr() if node.text("format") in _EXTRACTED:
            return _formatted(node.this, node.args["format"])
        case exp.Anonymous() if node.expressions:
            return _call(node.name.lower(), node.expressions)
    return None


def _call(name: str, arguments: list[exp.Expr]) -> exp.Expr | None:
    if name == "strftime":
        moment = _moment(*arguments[1:]) if len(arguments) > 1 else None
        return moment and _formatted(moment, arguments[0])
    if name not in ("date", "datetime", "julianday") or not (moment := _moment(*arguments)):
        return None
    if name != "julianday":
        return exp.cast(moment, "date" if name == "date" else "timestamp")
    seconds = exp.Extract(this=exp.var("EPOCH"), expression=moment)
    days = exp.Div(this=seconds, expression=exp.Literal.number(_SECONDS_A_DAY), typed=True)
    return exp.paren(days + exp.Literal.number(_JULIAN_DAY_OF_1970))


def _formatted(moment: exp.Expr, pattern: exp.Expr) -> exp.Expr:
    if part := _EXTRACTED.get(pattern.name):
        return exp.cast(exp.Extract(this=exp.var(part), expression=moment), "bigint")
    return exp.TimeToStr(this=moment, format=pattern)


def _moment(start: exp.Expr, *modifiers: exp.Expr) -> exp.Expr | None:
    if start.is_string and start.name.lower() == "now":
        start = exp.CurrentTimestamp()
    elif modifiers and modifiers[0].name.lower() == "unixepoch":
        start, modifiers = exp.UnixToTime(this=start), modifiers[1:]
    moment: exp.Expr = exp.cast(start, "timestamp")
    for modifier in modifiers:
        if unit := _START.fullmatch(modifier.name):
            moment = exp.TimestampTrunc(this=moment, unit=exp.var(unit[1].upper()))
        elif not modifier.is_string or _SHIFT.fullmatch(modifier.name):
            moment = exp.paren(moment + exp.cast(modifier, "interval"))
        else:
            return None
    return moment
