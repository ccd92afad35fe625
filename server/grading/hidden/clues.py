"""What a gold query says about the rows that would test it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden import boundaries
from sql_env.server.grading.hidden.boundaries import (
    BoundaryValues,
    as_array,
    member,
    path_of,
    with_items,
    with_members,
)
from sql_env.server.grading.hidden.cells import day_of, number
from sql_env.server.grading.hidden.facts import Facts, some
from sql_env.server.grading.hidden.names import Mention, Names

_OPERATORS: dict[type[exp.Expr], str] = {
    exp.EQ: "=",
    exp.NEQ: "=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.LT: "<",
    exp.LTE: "<=",
}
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
    """A comparison of two columns. With `=` it is a join, and `~` is one on a part of each."""

    node: exp.Expr
    left: Mention
    operator: str
    right: Mention


@dataclass(frozen=True, slots=True, eq=False)
class Threshold:
    """A comparison whose boundary is no single value of a column, such as `price * amount > 30`."""

    node: exp.Expr
    left: exp.Expr
    right: exp.Expr


@dataclass
class Clues:
    """The gold's conditions, and what it does with each column."""

    filters: list[Filter] = field(default_factory=list)
    absent_nulls: list[Filter] = field(default_factory=list)
    """The gold's tests for NULL in columns that have none."""
    matches: list[Match] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    grouped: list[ColumnRef] = field(default_factory=list)
    sorted: set[ColumnRef] = field(default_factory=set)
    shown: set[ColumnRef] = field(default_factory=set)
    """These go into the gold's result."""
    listed: set[ColumnRef] = field(default_factory=set)
    """The gold lists this column's distinct values after a join, to name each row once."""
    extremes: set[ColumnRef] = field(default_factory=set)
    """The gold picks the row with this column's least or greatest value."""
    repeating: set[ColumnRef] = field(default_factory=set)
    """The gold expects repeats here: it counts distinct values, or groups a lone table."""
    null_aware: set[ColumnRef] = field(default_factory=set)
    """The gold shows that it expects NULLs here."""
    periods: set[ColumnRef] = field(default_factory=set)
    """Dates of which the gold takes a part, such as the month."""
    together: list[list[ColumnRef]] = field(default_factory=list)
    """Columns that the gold treats as naming a row: it shows them, or a window orders by them."""
    counts: list[int] = field(default_factory=list)
    """Numbers that a count is compared with."""
    limit: int = 0
    is_recursive: bool = False


def read_clues(trees: Sequence[exp.Query], names: Names, facts: Facts) -> Clues:
    reader = _Reader(names, facts)
    for tree in trees:
        for node in tree.walk():
            reader.read_condition(node)
            reader.read_use(node)
    for tree in trees[:1]:
        for select in syntax.branches(tree):
            for output in select.expressions:
                reader.clues.shown.update(names.places_in(output))
                if output.is_star:
                    reader.clues.shown.update(_every_column(names, facts))
    return reader.clues


def _array_under(node: exp.Expr) -> exp.Expr | None:
    """What ANY or ALL goes through, unless that is a subquery."""
    inner = node.this.unnest() if isinstance(node, (exp.Any, exp.All)) else None
    return None if isinstance(inner, exp.Query) else inner


def _every_column(names: Names, facts: Facts) -> list[ColumnRef]:
    tables = (source.name.lower() for source in names.sources)
    return [(table, column) for table in tables for column in facts.tables[table].columns]


class _Reader:
    def __init__(self, names: Names, facts: Facts) -> None:
        self._names = names
        self._facts = facts
        self.clues = Clues()

    def read_condition(self, node: exp.Expr) -> None:
        names = self._names
        if operator := _OPERATORS.get(type(node)):
            if (array := _array_under(node.expression)) is not None:
                self._among(node, operator, array)
            elif names.constant(node.this) is None:
                self._compare(node, node.this, operator, node.expression)
            else:
                self._compare(node, node.expression, operator.translate(_MIRRORED), node.this)
            return
        match node:
            case exp.Between():
                self._compare(node, node.this, ">=", node.args["low"])
                self._compare(node, node.this, "<=", node.args["high"])
            case exp.In():
                for option in filter(None, [*node.expressions, node.args.get("query")]):
                    self._compare(node, node.this, "=", option)
            case exp.If(parent=exp.Case(this=exp.Expr() as subject)):
                self._compare(node, subject, "=", node.this)
            case exp.Like() | exp.ILike() | exp.Glob():
                pattern = names.constant(node.expression)
                if isinstance(node, exp.Glob) and isinstance(pattern, str):
                    pattern = pattern.replace("*", "%").replace("?", "_")
                self._like(node, pattern)
            case exp.ArrayContainsAll() | exp.ArrayOverlaps() | exp.JSONBContains():
                self._contains(node, node.this, names.constant(node.expression))
            case exp.StrPosition():
                if (part := names.constant(node.args.get("substr"))) is not None:
                    self._like(node, f"%{part!s}%")
            case exp.Is(expression=exp.Null()):
                self._null(node)
            case exp.Intersect() | exp.Except():
                for left, right in zip(node.this.selects, node.expression.selects, strict=False):
                    self._match(node, left, "=", right)
            case exp.Join(parent=exp.Select() as select):
                for name in node.args.get("using") or ():
                    pairs = pairwise(names.namesakes(select, name.name))
                    self.clues.matches += [Match(node, left, "=", right) for left, right in pairs]

    def _compare(self, node: exp.Expr, subject: exp.Expr, operator: str, other: exp.Expr) -> None:
        names = self._names
        value, meant = names.constant(other), names.meaning(subject)
        if meant is None or meant.find(exp.Window):
            return
        if value is None:
            self._match(node, subject, operator, other)
            if operator != "=":
                self.clues.thresholds.append(Threshold(node, subject, other))
            return
        if meant.find(exp.Count) and isinstance(count := number(value), int):
            self.clues.counts.append(count)
        is_plain = names.mention(subject) is not None
        if not is_plain and isinstance(value, (int, float)):
            self.clues.thresholds.append(Threshold(node, subject, other))
        mentions = names.mentions_in(meant)
        # The literal says something of a column only so far as the subject is that column.
        if len(mentions) == 1 and not meant.find(exp.Predicate, exp.Case, exp.If, exp.Count):
            sides = self._sides(meant, mentions[0], operator, value)
            if is_plain and self._facts.column(mentions[0].place).type == "INTERVAL":
                sides = boundaries.around(operator, *self._durations_around(value))
            reads_clock = any(map(syntax.reads_clock, other.walk()))
            if reads_clock and self._facts.column(mentions[0].place).is_past:
                sides = sides.in_the_past(self._facts.database.now)
            self._add(Filter(node, subject, mentions[0], sides))

    def _sides(
        self, subject: exp.Expr, mention: Mention, operator: str, value: Value
    ) -> BoundaryValues:
        column = self._facts.column(mention.place)
        if self._names.mention(subject.this if syntax.is_aggregate(subject) else subject):
            return boundaries.compared(column, operator, value)
        if path := path_of(subject):
            return member(column, path, operator, value)
        if subject.find(*_ARITHMETIC):
            return boundaries.containing(column, value)
        start = syntax.integer(subject.args.get("start")) or 1
        return boundaries.transformed(column, operator, value, start - 1)

    def _durations_around(self, length: Value) -> list[tuple[Value, ...]]:
        """The engine does the sums, as only it knows how they are written."""
        start = exp.cast(exp.Literal.string(length), "interval")
        steps = (exp.cast(exp.Literal.string(f"{n} minutes"), "interval") for n in (-1, 0, 1))
        return [tuple(filter(None, [self._names.constant(start + step)])) for step in steps]

    def _among(self, node: exp.Expr, operator: str, array: exp.Expr) -> None:
        """`x = ANY (ARRAY[...])` is an IN list, and `'a' = ANY (column)` looks for an item."""
        if isinstance(array, exp.Array):
            for option in array.expressions:
                self._compare(node, node.this, operator, option)
        elif operator == "=" and (item := self._names.constant(node.this)) is not None:
            self._contains(node, array, as_array(item))

    def _contains(self, node: exp.Expr, whole: exp.Expr, part: Value) -> None:
        if (mention := self._names.mention(whole)) and isinstance(part, str):
            column, needs_all = (
                self._facts.column(mention.place),
                not isinstance(node, exp.ArrayOverlaps),
            )
            if column.type.endswith("[]"):
                sides = with_items(column, part, needs_all=needs_all)
            else:
                sides = with_members(column, part)
            self._add(Filter(node, whole, mention, sides))

    def _match(self, node: exp.Expr, left: exp.Expr, operator: str, right: exp.Expr) -> None:
        names = self._names
        if isinstance(left, exp.Subquery) and operator == "=":
            left, right = right, left
        inner = right.unnest() if isinstance(right, exp.Subquery) else None
        outputs = [s.expressions[0] for s in syntax.branches(inner)] if inner else [right]
        for output in map(names.meaning, outputs):
            if isinstance(output, (exp.Min, exp.Max)) and operator == "=":
                self.clues.extremes.update(names.places_in(output))
                output = output.this
            first, second = names.mention(left), names.mention(output)
            if first and second and first != second:
                self.clues.matches.append(Match(node, first, operator, second))
            elif operator == "=" and not inner:
                parts = [names.mentions_in(side) for side in (left, output)]
                if len(parts[0]) == len(parts[1]) == 1 and parts[0] != parts[1]:
                    self.clues.matches.append(Match(node, parts[0][0], "~", parts[1][0]))

    def _like(self, node: exp.Expr, pattern: Value) -> None:
        for mention in self._names.mentions_in(node.this) if pattern is not None else ():
            sides = boundaries.like(self._facts.column(mention.place), str(pattern))
            self._add(Filter(node, node.this, mention, sides))

    def _null(self, node: exp.Is) -> None:
        if mention := self._names.mention(node.this):
            column = self._facts.column(mention.place)
            found = Filter(node, node.this, mention, BoundaryValues((None,), some(column)[:3]))
            if not self._facts.is_key(mention.place):
                has_none = column.values and not column.has_nulls
                (self.clues.absent_nulls if has_none else self.clues.filters).append(found)

    def _add(self, found: Filter) -> None:
        if found.sides.passing:
            self.clues.filters.append(found)

    def read_use(self, node: exp.Expr) -> None:
        names, clues = self._names, self.clues
        match node:
            case exp.Count(this=exp.Distinct() as distinct):
                clues.repeating.update(names.places_in(distinct))
            case exp.Is() | exp.Coalesce() | exp.Count() | exp.Avg() | exp.Exists() | exp.Except():
                clues.null_aware.update(names.places_in(node))
            case exp.Join() if node.side:
                clues.null_aware.update(names.places_in(node))
            case exp.Window():
                parts = [*node.args.get("partition_by", []), node.args.get("order")]
                clues.together.append([p for part in parts for p in names.places_in(part)])
            case exp.Column(parent=exp.Func() as call) if not syntax.is_aggregate(call):
                place = names.place(node)
                if place and day_of(some(self._facts.column(place))[0]):
                    clues.periods.add(place)
            case exp.With():
                clues.is_recursive |= bool(node.args.get("recursive"))
            case exp.Select():
                self._select(node)

    def _select(self, select: exp.Select) -> None:
        names, clues = self._names, self.clues
        clues.together.append(list(filter(None, map(names.place, select.expressions))))
        if select.args.get("distinct") and len(select.selects) == 1 and select.args.get("joins"):
            clues.listed.update(clues.together[-1])
        if group := select.args.get("group"):
            for key in group.expressions:
                ordinal = syntax.integer(key) or 0
                is_ordinal = 0 < ordinal <= len(select.selects)
                places = names.places_in(select.selects[ordinal - 1] if is_ordinal else key)
                clues.grouped += places
                stored = [names.source_number(source) for source in syntax.sources(select)]
                clues.repeating.update(places if len(stored) == 1 and None not in stored else ())
        if limit := select.args.get("limit"):
            offset = select.args.get("offset")
            skipped = syntax.integer(offset.expression) if offset else 0
            clues.limit = max(clues.limit, (syntax.integer(limit.expression) or 0) + (skipped or 0))
            clues.sorted.update(names.places_in(select.args.get("order")))
        if syntax.picks_extreme_row(select) and syntax.bare_columns(select):
            for node in syntax.aggregates(select):
                if isinstance(node, (exp.Min, exp.Max)):
                    clues.extremes.update(names.places_in(node))
