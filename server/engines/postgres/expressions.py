"""SQLite's casts and functions, in PostgreSQL's terms."""

import re
from collections.abc import Callable, Iterable

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.postgres.scope import (
    ARITHMETIC,
    Scope,
    is_date_shift,
    operands_of,
    options_of,
)

_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In, exp.Nullif)
_OF_NUMBERS = (*ARITHMETIC, exp.Sum, exp.Avg, exp.Round, exp.Abs, exp.Neg)
_OF_TEXT = (
    *(exp.ILike, exp.DPipe, exp.Substring, exp.Lower, exp.Upper, exp.Length, exp.Trim),
    *(exp.Replace, exp.StrPosition, exp.GroupConcat, exp.Right),
)
_NUMBERS = ("integer", "number")
_NUMERAL = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", re.ASCII)
_LEADING_NUMBER = r"^\s*[-+]?[0-9]*\.?[0-9]+"

_SHIFT = re.compile(r"[-+]?[\d.]+ (second|minute|hour|day|month|year)s?", re.IGNORECASE)
_START = re.compile(r"start of (day|month|year)", re.IGNORECASE)
_SECONDS_A_DAY = 86_400
_JULIAN_DAY_OF_1970 = 2_440_587.5
_EXTRACTED = {"%s": "EPOCH", "%w": "DOW"}  # to_char has no pattern for these.


class Coercion:
    """Adds the casts that SQLite makes silently, from a tree's leaves up."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._kind = scope, scope.kind

    def apply(self, tree: exp.Expr) -> None:
        for node in reversed(list(tree.walk())):
            self._visit(node)

    def _visit(self, node: exp.Expr) -> None:
        if isinstance(node, exp.EQ) and node.arg_key == "expressions" and _sets(node.parent):
            if self._kind(node.left) in ("text", "mixed", "boolean"):
                self._assign(node.right, self._kind(node.left))
        elif isinstance(node, (*_ORDERINGS, *_EQUALITIES)):
            self._compare(list(node.iter_expressions()), orders=isinstance(node, _ORDERINGS))
        elif isinstance(node, _OF_NUMBERS) and not is_date_shift(node):
            _each(operands_of(node), self._as_number)
        elif isinstance(node, _OF_TEXT):
            _each([*operands_of(node), node.args.get("substr")], self._as_text)
        elif isinstance(node, exp.Cast):
            self._cast(node)
        elif isinstance(node, exp.SetOperation) and not isinstance(node.parent, exp.SetOperation):
            selects = syntax.branches(node)
            for outputs in zip(*(select.expressions for select in selects), strict=False):
                self._unite([output.unalias() for output in outputs])
        elif isinstance(node, (exp.Ordered, exp.Min)) and self._kind(node.this) == "mixed":
            self._as_number(node.this, or_zero=False)
            if isinstance(node, exp.Ordered):  # SQLite sorts text after all numbers.
                node.set("nulls_first", bool(node.args.get("desc")))
        elif isinstance(node, exp.Case) and node.this:
            self._compare([node.this, *(branch.this for branch in node.args["ifs"])], orders=False)
        if not isinstance(node, exp.Query):
            self._unite(list(options_of(node)))
        for condition in _conditions_of(node):
            if self._kind(condition) in _NUMBERS:
                condition.replace(condition.neq(0))

    def _compare(self, sides: list[exp.Expr], *, orders: bool) -> None:
        """A literal takes the type of what it is compared with, as far as it can."""
        literals = [side for side in sides if side.is_string or side.is_number]
        others = [side for side in sides if not (side.is_string or side.is_number)]
        kinds = {self._kind(side) for side in others} - {None}
        texts = [side.name if side.is_string else side.sql() for side in literals]
        has_numbers = bool(kinds & {*_NUMBERS}) or (
            "mixed" in kinds and not any(s.is_string for s in literals)
        )
        if kinds == {"boolean"} and set(texts) <= {"0", "1"}:
            for literal, text in zip(literals, texts, strict=True):
                literal.replace(exp.Boolean(this=text == "1"))
        elif kinds == {"date"} and all(map(_DATE.fullmatch, texts)):
            return
        elif kinds <= {*_NUMBERS, "boolean"} and all(map(_NUMERAL.fullmatch, texts)):
            _each(sides if kinds else (), self._as_number)
        elif orders and has_numbers and all(map(_NUMERAL.fullmatch, texts)):
            _each(sides, lambda side: self._as_number(side, or_zero=False))
        elif kinds:
            _each(sides, self._as_text)

    def _unite(self, options: list[exp.Expr]) -> None:
        """One column, or one CASE, has one type."""
        kinds = {self._kind(option) for option in options} - {None}
        if len(kinds) > 1:
            is_numeric = kinds <= {*_NUMBERS, "boolean"}
            _each(options, self._as_number if is_numeric else self._as_text)

    def _assign(self, value: exp.Expr, kind: str | None) -> None:
        if kind == "boolean" and value.name in ("0", "1") and value.is_number:
            value.replace(exp.Boolean(this=value.name == "1"))
        elif kind != "boolean":
            self._as_text(value)

    def _cast(self, cast: exp.Cast) -> None:
        wanted = self._kind(cast)
        if wanted in _NUMBERS:
            self._as_number(cast.this)
            if wanted == "integer" and self._kind(cast.this) == "number":
                cast.set("this", exp.Trunc(this=cast.this))  # A cast would round.
            # round() takes only a numeric, and PostgreSQL's INT is narrower than SQLite's.
            cast.set("to", exp.DataType.build("bigint" if wanted == "integer" else "decimal"))

    def _as_number(self, node: exp.Expr, *, or_zero: bool = True) -> None:
        """Text counts as the number that it starts with, or else as 0 if `or_zero` says so."""
        kind = self._kind(node)
        if options := list(options_of(node)):
            for option in options:
                self._as_number(option.unalias(), or_zero=or_zero)
        elif node.is_string and _NUMERAL.fullmatch(node.name):
            node.replace(exp.Literal.number(node.name))
        elif kind == "boolean" or isinstance(node, exp.TimeToStr):
            node.replace(exp.cast(node, "int"))
        elif (column := self._scope.stored(node)) and column.holds_numerals and kind == "text":
            node.replace(exp.cast(node, "decimal"))
        elif kind in ("text", "mixed", "date"):
            text = exp.cast(node, "text") if kind == "date" else node
            start = exp.Substring(this=text.copy(), start=exp.Literal.string(_LEADING_NUMBER))
            zero_unless_null = exp.Literal.number(0) * exp.Length(this=text.copy())
            number = exp.cast(start, "decimal")
            node.replace(exp.func("coalesce", number, zero_unless_null) if or_zero else number)

    def _as_text(self, node: exp.Expr) -> None:
        kind = self._kind(node)
        if isinstance(node, exp.Query):
            for output in list(options_of(node)):
                self._as_text(output.unalias())
        elif node.is_number:
            node.replace(exp.Literal.string(node.sql()))
        elif kind == "boolean":
            node.replace(exp.cast(exp.cast(node, "int"), "text"))
        elif kind in (*_NUMBERS, "date"):
            node.replace(exp.cast(node, "text"))


def _each(nodes: Iterable[exp.Expr | None], change: Callable[[exp.Expr], None]) -> None:
    for node in filter(None, nodes):
        change(node)


def _sets(statement: exp.Expr | None) -> bool:
    return isinstance(statement, (exp.Update, exp.OnConflict))


def _conditions_of(node: exp.Expr) -> list[exp.Expr]:
    if isinstance(node, exp.Connector):
        return [node.left, node.right]
    is_simple_case = isinstance(node.parent, exp.Case) and node.parent.this
    is_test = isinstance(node, exp.If) and not is_simple_case
    return [node.this] if is_test or isinstance(node, (exp.Where, exp.Having, exp.Not)) else []


def replace_functions(tree: exp.Expr, scope: Scope) -> None:
    """Replace SQLite's functions and operators with PostgreSQL's."""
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
        case exp.Insert() if node.args.get("alternative"):
            _settle_conflicts(node, scope)
        case exp.Anonymous() if node.name.lower() == "total" and node.expressions:
            total = exp.Sum(this=node.expressions[0])
            return exp.Coalesce(this=total, expressions=[exp.Literal.number("0.0")])
    return _date_replacement(node)


def _ignore_case(collate: exp.Collate) -> None:
    """A collation on either side of a comparison holds for all of it."""
    comparison = collate.parent
    collate.replace(bare := collate.this)
    sides = comparison.iter_expressions() if isinstance(comparison, exp.Predicate) else [bare]
    for side in list(sides):
        for value in list(options_of(side)) if isinstance(side, exp.Query) else [side]:
            value.unalias().replace(exp.Lower(this=value.unalias().copy()))


def _settle_conflicts(insert: exp.Insert, scope: Scope) -> None:
    """Translate INSERT OR IGNORE, and INSERT OR REPLACE as far as the primary key goes."""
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


def _date_replacement(node: exp.Expr) -> exp.Expr | None:
    """Translate a date function, or return None if it is none or has no simple equal."""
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
