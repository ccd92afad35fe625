"""The rows that a query needs in order to be tested, and how its conditions are read for them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden import boundaries
from sql_env.server.grading.hidden.boundaries import BoundaryValues
from sql_env.server.grading.hidden.cells import number, with_dashes
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.names import Mention, Names

_OPERATORS: dict[type[exp.Expr], str] = {
    exp.EQ: "=",
    exp.NEQ: "=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.LT: "<",
    exp.LTE: "<=",
}
_STARTS_A_DATE = re.compile(r"(19|20)(\d\d){1,3}", re.ASCII)
_MIRRORED = str.maketrans("<>", "><")
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Length)


@dataclass(frozen=True, slots=True, eq=False)
class Filter:
    """A condition on one column. An IN list is one for each member, and BETWEEN is two."""

    node: exp.Expr
    subject: exp.Expr
    """The side of the condition that holds the column, as it is written."""
    mention: Mention
    sides: BoundaryValues
    """For `<>` and NOT LIKE, these are the sides of `=` and LIKE."""


@dataclass(frozen=True, slots=True, eq=False)
class Match:
    """A comparison of two columns. `=` is a join, and `~` is a join on a part of each."""

    node: exp.Expr
    left: Mention
    operator: str
    right: Mention

    @property
    def keeps_unmatched(self) -> bool:
        """Whether it is in an outer join, an EXCEPT or a negation."""
        nodes = [self.node, *filter(None, [self.node.find_ancestor(exp.Join, exp.Not)])]
        return any(isinstance(n, (exp.Not, exp.Except)) or n.args.get("side") for n in nodes)


@dataclass(frozen=True, slots=True, eq=False)
class Threshold:
    """A comparison whose boundary is no single value of a column, such as `price * amount > 30`."""

    node: exp.Expr
    left: exp.Expr
    right: exp.Expr


@dataclass(frozen=True, slots=True)
class AbsentNull:
    """A test for NULL in a column that has none. It is a filter only if the column is loosened."""

    filter: Filter


@dataclass(frozen=True, slots=True)
class GroupSize:
    """A number that a count is compared with."""

    count: int


@dataclass(frozen=True, slots=True)
class MoreRows:
    """A number of rows to reach or exceed, because of a LIMIT."""

    count: int


@dataclass(frozen=True, slots=True)
class DeepHierarchy:
    """Long chains of rows that refer to each other, for a recursive query."""


class Use(IntEnum):
    """What a query does with some columns."""

    SHOWN = auto()
    GROUPED = auto()
    SORTED = auto()
    """The query sorts by them under a LIMIT."""
    EXTREME = auto()
    """The query picks the row with their least or greatest value."""
    LISTED = auto()
    """The query lists their distinct values after a join, to name each row once."""
    TOGETHER = auto()
    """The query treats them as naming a row: it shows them, or a window orders by them."""
    REPEATING = auto()
    """The query expects repeats: it counts their distinct values, or groups a lone table."""
    NULL_AWARE = auto()
    """The query expects NULLs, as by IS NULL, avg() or an outer join."""
    PERIOD = auto()
    """The query takes a part of these dates, such as the month."""


@dataclass(frozen=True, slots=True)
class ColumnUse:
    """One use of some columns, which decides what values they are given."""

    use: Use
    places: list[ColumnRef]


Need = Filter | Match | Threshold | AbsentNull | GroupSize | MoreRows | DeepHierarchy | ColumnUse
N = TypeVar("N", bound=Need)


class Needs:
    """The needs of any number of queries, by kind. Each kind keeps its order."""

    def __init__(self, needs: Iterable[Need]) -> None:
        self.all = list(needs)
        self._by_kind: dict[type, list[Any]] = defaultdict(list)
        self._by_use: dict[Use, list[ColumnRef]] = defaultdict(list)
        for need in self.all:
            self._by_kind[type(need)].append(need)
            if isinstance(need, ColumnUse):
                self._by_use[need.use] += need.places

    def of(self, kind: type[N]) -> list[N]:
        return self._by_kind[kind]

    def columns(self, use: Use) -> list[ColumnRef]:
        """List the columns that have this use, once for each time that they do."""
        return self._by_use[use]


class ConditionReader:
    """Finds the needs of comparisons, patterns, tests for NULL and joins."""

    def __init__(self, names: Names, facts: Facts) -> None:
        self._names = names
        self._facts = facts

    def read(self, node: exp.Expr) -> Iterator[Need]:
        """Yield what one node needs. A node that is no condition needs nothing."""
        names = self._names
        if operator := _OPERATORS.get(type(node)):
            if (array := _array_under(node.expression)) is not None:
                yield from self._among(node, operator, array)
            elif names.constant(node.this) is None:
                yield from self._compare(node, node.this, operator, node.expression)
            else:
                mirrored = operator.translate(_MIRRORED)
                yield from self._compare(node, node.expression, mirrored, node.this)
            return
        match node:
            case exp.Between():
                yield from self._compare(node, node.this, ">=", node.args["low"])
                yield from self._compare(node, node.this, "<=", node.args["high"])
            case exp.In():
                for option in filter(None, [*node.expressions, node.args.get("query")]):
                    yield from self._compare(node, node.this, "=", option)
            case exp.If(parent=exp.Case(this=exp.Expr() as subject)):
                yield from self._compare(node, subject, "=", node.this)
            case exp.Like() | exp.ILike() | exp.Glob():
                pattern = names.constant(node.expression)
                if isinstance(node, exp.Glob) and isinstance(pattern, str):
                    pattern = pattern.replace("*", "%").replace("?", "_")
                yield from self._like(node, pattern)
            case exp.ArrayContainsAll() | exp.ArrayOverlaps() | exp.JSONBContains():
                yield from self._contains(node, node.this, names.constant(node.expression))
            case exp.StrPosition():
                if (part := names.constant(node.args.get("substr"))) is not None:
                    yield from self._like(node, f"%{part!s}%")
            case exp.Is(expression=exp.Null()):
                yield from self._null(node)
            case exp.Intersect() | exp.Except():
                for left, right in zip(node.this.selects, node.expression.selects, strict=False):
                    yield from self._match(node, left, "=", right)
            case exp.Join(parent=exp.Select() as select):
                for name in node.args.get("using") or ():
                    pairs = pairwise(names.namesakes(select, name.name))
                    yield from (Match(node, left, "=", right) for left, right in pairs)

    def _compare(
        self, node: exp.Expr, subject: exp.Expr, operator: str, other: exp.Expr
    ) -> Iterator[Need]:
        names = self._names
        value, meant = names.constant(other), names.meaning(subject)
        if meant is None or meant.find(exp.Window):
            return
        if value is None:
            yield from self._match(node, subject, operator, other)
            if operator != "=":
                yield Threshold(node, subject, other)
            return
        if meant.find(exp.Count) and isinstance(count := number(value), int):
            yield GroupSize(count)
        is_plain = names.mention(subject) is not None
        if not is_plain and isinstance(value, (int, float)):
            yield Threshold(node, subject, other)
        mentions = names.mentions_in(meant)
        # The literal says something of a column only so far as the subject is that column.
        if len(mentions) == 1 and not meant.find(exp.Predicate, exp.Case, exp.If, exp.Count):
            sides = self._sides(meant, mentions[0], operator, value)
            if is_plain and self._facts.column(mentions[0].place).type == "INTERVAL":
                sides = boundaries.around(operator, *self._durations_around(value))
            reads_clock = any(map(syntax.reads_clock, other.walk()))
            if reads_clock and self._facts.column(mentions[0].place).is_past:
                sides = sides.in_the_past(self._facts.database.now)
            yield from _filter(node, subject, mentions[0], sides)

    def _sides(
        self, subject: exp.Expr, mention: Mention, operator: str, value: Value
    ) -> BoundaryValues:
        column = self._facts.column(mention.place)
        is_plain = self._names.mention(subject.this if syntax.is_aggregate(subject) else subject)
        if column.has_compact_dates and _STARTS_A_DATE.fullmatch(str(value)):
            # Whatever the subject does, a year or a month that it gives is the date's.
            day = with_dashes(value)
            find = partial(boundaries.transformed, operator=operator, literal=day, start=0)
            if is_plain:
                find = partial(boundaries.compared, operator=operator, literal=day)
            return boundaries.on_compact_dates(column, find)
        if is_plain:
            return boundaries.compared(column, operator, value)
        if path := boundaries.path_of(subject):
            return boundaries.member(column, path, operator, value)
        if subject.find(*_ARITHMETIC):
            return boundaries.containing(column, value)
        start = syntax.integer(subject.args.get("start")) or 1
        return boundaries.transformed(column, operator, value, start - 1)

    def _durations_around(self, length: Value) -> list[tuple[Value, ...]]:
        """Have the engine add and subtract a minute, as only it knows how durations are written."""
        start = exp.cast(exp.Literal.string(length), "interval")
        steps = (exp.cast(exp.Literal.string(f"{n} minutes"), "interval") for n in (-1, 0, 1))
        return [tuple(filter(None, [self._names.constant(start + step)])) for step in steps]

    def _among(self, node: exp.Expr, operator: str, array: exp.Expr) -> Iterator[Need]:
        """`x = ANY (ARRAY[...])` is an IN list, and `'a' = ANY (column)` looks for an item."""
        if isinstance(array, exp.Array):
            for option in array.expressions:
                yield from self._compare(node, node.this, operator, option)
        elif operator == "=" and (item := self._names.constant(node.this)) is not None:
            yield from self._contains(node, array, boundaries.as_array(item))

    def _contains(self, node: exp.Expr, whole: exp.Expr, part: Value) -> Iterator[Need]:
        if (mention := self._names.mention(whole)) and isinstance(part, str):
            column = self._facts.column(mention.place)
            if column.type.endswith("[]"):
                needs_all = not isinstance(node, exp.ArrayOverlaps)
                sides = boundaries.with_items(column, part, needs_all=needs_all)
            else:
                sides = boundaries.with_members(column, part)
            yield from _filter(node, whole, mention, sides)

    def _match(
        self, node: exp.Expr, left: exp.Expr, operator: str, right: exp.Expr
    ) -> Iterator[Need]:
        names = self._names
        if isinstance(left, exp.Subquery) and operator == "=":
            left, right = right, left
        inner = right.unnest() if isinstance(right, exp.Subquery) else None
        outputs = [s.expressions[0] for s in syntax.branches(inner)] if inner else [right]
        for output in map(names.meaning, outputs):
            if isinstance(output, (exp.Min, exp.Max)) and operator == "=":
                yield ColumnUse(Use.EXTREME, names.places_in(output))
                output = output.this
            first, second = names.mention(left), names.mention(output)
            if first and second and first != second:
                yield Match(node, first, operator, second)
            elif operator == "=" and not inner:
                parts = [names.mentions_in(side) for side in (left, output)]
                if len(parts[0]) == len(parts[1]) == 1 and parts[0] != parts[1]:
                    yield Match(node, parts[0][0], "~", parts[1][0])

    def _like(self, node: exp.Expr, pattern: Value) -> Iterator[Need]:
        for mention in self._names.mentions_in(node.this) if pattern is not None else ():
            column, start = self._facts.column(mention.place), str(pattern).rstrip("%_")
            if column.has_compact_dates and _STARTS_A_DATE.fullmatch(start):
                find = partial(boundaries.like, pattern=f"{with_dashes(start)}%")
                sides = boundaries.on_compact_dates(column, find)
            else:
                sides = boundaries.like(column, str(pattern))
            yield from _filter(node, node.this, mention, sides)

    def _null(self, node: exp.Is) -> Iterator[Need]:
        if mention := self._names.mention(node.this):
            column = self._facts.column(mention.place)
            found = Filter(node, node.this, mention, BoundaryValues((None,), column.examples[:3]))
            if not self._facts.is_key(mention.place):
                has_none = column.values and not column.has_nulls
                yield AbsentNull(found) if has_none else found


def _filter(
    node: exp.Expr, subject: exp.Expr, mention: Mention, sides: BoundaryValues
) -> Iterator[Filter]:
    if sides.passing:
        yield Filter(node, subject, mention, sides)


def _array_under(node: exp.Expr) -> exp.Expr | None:
    """Give the array that ANY or ALL goes through, unless that is a subquery."""
    inner = node.this.unnest() if isinstance(node, (exp.Any, exp.All)) else None
    return None if isinstance(inner, exp.Query) else inner
