"""SQLite's functions and clauses that sqlglot would pass on unchanged, or with another meaning."""

import re

from sqlglot import exp

from sql_env.server.engines.postgres.translation.scope import Scope

_SHIFT = re.compile(r"[-+]?\d+ (second|minute|hour|day|month|year)s?", re.IGNORECASE)
_START = re.compile(r"start of (day|month|year)", re.IGNORECASE)
_SECONDS_A_DAY = 86_400
_JULIAN_DAY_OF_1970 = 2_440_587.5


def replace_functions(tree: exp.Expr, scope: Scope) -> None:
    for node in reversed(list(tree.walk())):
        if (replacement := _replacement(node, scope)) is not None:
            node.replace(replacement)


def _replacement(node: exp.Expr, scope: Scope) -> exp.Expr | None:
    match node:
        case exp.Like():
            return exp.ILike(**node.args)
        case exp.Div() | exp.Mod() if node.right.is_number:
            node.set("safe", None)  # A guard against dividing by zero would only be in the way.
        case exp.Substring() if isinstance(start := node.args.get("start"), exp.Neg):
            tail = exp.Right(this=node.this, expression=start.this)
            length = node.args.get("length")
            return (
                exp.Substring(this=tail, start=exp.Literal.number(1), length=length)
                if length
                else tail
            )
        case exp.Collate() if node.expression.name.lower() == "nocase":
            _ignore_case(node)
        case exp.Date() if node.this:
            return exp.cast(node.this, "date")
        case exp.Insert() if node.args.get("alternative"):
            _settle_conflicts(node, scope)
        case exp.Anonymous() if node.expressions:
            return _call(node.name.lower(), node.expressions)
    return None


def _call(name: str, arguments: list[exp.Expr]) -> exp.Expr | None:
    if name == "total":
        return exp.Coalesce(
            this=exp.Sum(this=arguments[0]), expressions=[exp.Literal.number("0.0")]
        )
    if name not in ("date", "datetime", "julianday") or not (moment := _moment(*arguments)):
        return None
    if name != "julianday":
        return exp.cast(moment, "date" if name == "date" else "timestamp")
    seconds = exp.Extract(this=exp.var("EPOCH"), expression=moment)
    days = exp.Div(this=seconds, expression=exp.Literal.number(_SECONDS_A_DAY), typed=True)
    return exp.paren(days + exp.Literal.number(_JULIAN_DAY_OF_1970))


def _moment(start: exp.Expr, *modifiers: exp.Expr) -> exp.Expr | None:
    """A timestamp, or None if one of the modifiers has no simple equal."""
    is_now = start.is_string and start.name.lower() == "now"
    moment: exp.Expr = exp.cast(exp.CurrentTimestamp() if is_now else start, "timestamp")
    for text in (modifier.name if modifier.is_string else "" for modifier in modifiers):
        if _SHIFT.fullmatch(text):
            moment = exp.paren(moment + exp.Interval(this=exp.Literal.string(text)))
        elif unit := _START.fullmatch(text):
            moment = exp.TimestampTrunc(this=moment, unit=exp.var(unit[1].upper()))
        else:
            return None
    return exp.cast(moment, "timestamp")


def _ignore_case(collate: exp.Collate) -> None:
    comparison = collate.parent
    collate.replace(lowered := exp.Lower(this=collate.this))
    for side in list(comparison.iter_expressions()) if isinstance(comparison, exp.Binary) else ():
        if side is not lowered and isinstance(comparison, exp.Predicate):
            side.replace(exp.Lower(this=side.copy()))


def _settle_conflicts(insert: exp.Insert, scope: Scope) -> None:
    """INSERT OR IGNORE, and INSERT OR REPLACE as far as the primary key goes."""
    way, target = str(insert.args.pop("alternative")).lower(), insert.this.find(exp.Table)
    table = scope.schema.tables.get(target.name)
    if way == "ignore":
        insert.set("conflict", exp.OnConflict(action=exp.var("DO NOTHING")))
    elif way == "replace" and table and table.primary_key:
        names = [column.name.lower() for column in table.stored_columns]
        conflict = exp.OnConflict(
            conflict_keys=[exp.column(name.lower()) for name in table.primary_key],
            action=exp.var("DO UPDATE"),
            expressions=[exp.column(name).eq(exp.column(name, "excluded")) for name in names],
        )
        insert.set("conflict", conflict)
