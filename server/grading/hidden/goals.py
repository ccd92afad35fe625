"""Near misses of a gold query. Good variants tell them all from the gold."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.quoting import sql_literal
from sql_env.server.engines.result import Value
from sql_env.server.grading.hidden.cells import number
from sql_env.server.grading.hidden.clues import Clues, Filter, Threshold
from sql_env.server.grading.hidden.facts import Facts, some
from sql_env.server.grading.hidden.names import Names

_MAX_REWRITES = 40
_OTHER_COLUMNS = 4
_MAX_BOUNDARIES = 150
_CONDITIONS = (exp.Predicate, exp.ArrayContainsAll, exp.ArrayOverlaps, exp.JSONBContains)
_HOLE = "\0"

_OTHER_AGGREGATES: dict[type[exp.Expr], tuple[type[exp.Expr], ...]] = {
    exp.Min: (exp.Avg,),
    exp.Max: (exp.Avg, exp.Sum),
    exp.Avg: (exp.Max, exp.Min, exp.Sum),
    exp.Sum: (exp.Max, exp.Avg),
}
_RANKINGS = (exp.Rank, exp.DenseRank, exp.RowNumber)


@dataclass(frozen=True, slots=True)
class AtValue:
    """Wanted: a row that has this value, and that only this filter keeps in or out."""

    filter: Filter
    value: Value
    is_any_miss: bool = False
    """In place of `value`, any that fails the filter will do."""


@dataclass(frozen=True, slots=True)
class AtThreshold:
    """Wanted: a row or a group that is on a threshold, or so many steps above or below it."""

    threshold: Threshold
    side: int


@dataclass(frozen=True, slots=True)
class Twins:
    """Wanted: two rows or groups that are alike, and so tie or repeat."""


@dataclass(frozen=True, slots=True)
class MoreRows:
    """Wanted: more rows than a LIMIT keeps."""

    count: int


Aim = AtValue | AtThreshold | Twins | MoreRows


@dataclass(frozen=True, slots=True, eq=False)
class Mutant:
    """The gold with one change, and the kind of rows that would expose it, if that is known."""

    sql: str
    aim: Aim | None = None


class Mutator:
    """Writes the mutants of one gold."""

    def __init__(self, gold: exp.Query, names: Names, clues: Clues, facts: Facts) -> None:
        self._gold = gold
        self._names = names
        self._clues = clues
        self._facts = facts
        # Writing SQL may alter a tree, so a copy is written, node for node like the gold.
        self._copy = gold.copy()
        self._in_copy = dict(zip(map(id, gold.walk()), self._copy.walk(), strict=True))
        self._frames: dict[int, str] = {}

    def mutants(self) -> list[Mutant]:
        """Every part of the gold gets a mutant before any gets a second."""
        clues = self._clues
        conditions = [
            *map(self._of_filter, clues.filters),
            *map(self._of_threshold, clues.thresholds),
        ]
        tested = {id(found.node) for found in clues.filters}
        others = [self._of_node(node) for node in self._gold.walk() if id(node) not in tested]
        found = [*islice(_in_turn(conditions), _MAX_BOUNDARIES)]
        found += islice(_in_turn(others), _MAX_REWRITES)
        return list({mutant.sql: mutant for mutant in reversed(found)}.values())[::-1]

    def _text(self, node: exp.Expr) -> str:
        return syntax.text(node.copy(), self._facts.database.engine)

    def _with(self, node: exp.Expr, replacement: exp.Expr) -> str:
        """The gold's text, with one node replaced."""
        engine = self._facts.database.engine
        if node is self._gold:
            return syntax.text(replacement, engine)
        own = self._in_copy[id(node)]
        own.replace(replacement)
        sql = syntax.text(self._copy, engine)
        replacement.replace(own)
        return sql

    def _with_text(self, node: exp.Expr, replacement: str) -> str:
        if id(node) not in self._frames:
            self._frames[id(node)] = self._with(node, exp.Var(this=_HOLE))
        return self._frames[id(node)].replace(_HOLE, f"({replacement})")

    def _flipped(self, node: exp.Expr, text: str, where: str) -> str:
        """The gold, with a condition turned round for the rows that `where` picks."""
        return self._with_text(node, f"CASE WHEN {where} THEN NOT ({text}) ELSE ({text}) END")

    def _is_condition(self, node: exp.Expr) -> bool:
        return id(node) in self._in_copy and isinstance(node, _CONDITIONS)

    def _of_filter(self, found: Filter) -> Iterator[Mutant]:
        node, sides, names = found.node, found.sides, self._names
        if not self._is_condition(node):
            return
        text, subject = self._text(node), found.subject
        if sides.passing == (None,) or not sides.missing or sides.literal is not None:
            always = "1 = 0" if isinstance(node, exp.NEQ) or node.args.get("negate") else "1 = 1"
            yield Mutant(self._with_text(node, always), AtValue(found, None, is_any_miss=True))
        if sides.passing == (None,):
            yield Mutant(self._with_text(node, "1 = 0"), AtValue(found, None))
            return
        is_whole = names.mention(subject.this if syntax.is_aggregate(subject) else subject)
        columns = (c for c in subject.find_all(exp.Column) if names.mention(c) == found.mention)
        cell = subject if is_whole else next(columns, None)
        if cell is None or (not is_whole and subject.find(exp.AggFunc)):
            return
        # Any id stands for another, so the ids beside the gold's say nothing more.
        is_id = sides.literal is not None and self._is_id(found)
        passing = sides.passing[: 4 if isinstance(node, (exp.Like, exp.ILike)) else 3]
        missing = () if is_id else sides.missing[:3]
        written = self._text(cell)
        for value in filter(lambda v: v is not None, chain(*zip_longest(missing, passing))):
            sql = self._flipped(node, text, f"{written} = {sql_literal(value)}")
            yield Mutant(sql, AtValue(found, value))

    def _is_id(self, found: Filter) -> bool:
        _, table, column = found.mention
        is_foreign = any((k.child, k.columns) == (table, (column,)) for k in self._facts.links)
        return is_foreign or self._facts.is_key((table, column))

    def _of_threshold(self, threshold: Threshold) -> Iterator[Mutant]:
        if not self._is_condition(node := threshold.node):
            return
        text = self._text(node)
        left, right = (f"({self._text(side)})" for side in (threshold.left, threshold.right))
        yield Mutant(self._flipped(node, text, f"{left} = {right}"), AtThreshold(threshold, 0))
        # Steps of 1 suit counts and amounts, but not shares.
        unit = f"CASE WHEN abs({right}) < 2 AND {left} <> round({left}) THEN 0.02 ELSE 1 END"
        near, fairly_near = (f"{unit} + abs({right}) / {part}" for part in (100.0, 10.0))
        for side, gap in ((1, f"{left} - {right}"), (-1, f"{right} - {left}")):
            bands = [(f"{gap} > 0 AND {gap} <= {width}", side) for width in (near, fairly_near)]
            # The last tells `count(*) > 1` from `count(*) = 2`.
            for where, steps in (*bands, (f"{gap} > {near}", 3 * side)):
                yield Mutant(self._flipped(node, text, where), AtThreshold(threshold, steps))

    def _of_node(self, node: exp.Expr) -> Iterator[Mutant]:
        for replacement, aim in _replacements(node, self._names, self._facts):
            yield Mutant(self._with(node, replacement), aim)


def _in_turn(groups: list[Iterator[Mutant]]) -> Iterator[Mutant]:
    while groups:
        remaining = []
        for group in groups:
            if (mutant := next(group, None)) is not None:
                remaining.append(group)
                yield mutant
        groups = remaining


def _replacements(
    node: exp.Expr, names: Names, facts: Facts
) -> Iterator[tuple[exp.Expr, Aim | None]]:
    if isinstance(node, exp.Predicate):
        # Without a join the product is huge, and any variant would notice.
        is_join = names.mention(node.this) and names.mention(node.args.get("expression"))
        if not (is_join and isinstance(node, exp.EQ) and _is_outermost(node)):
            yield exp.false() if isinstance(node.parent, (exp.Or, exp.Not)) else exp.true(), None
    elif isinstance(node, exp.Column):
        yield from ((other, None) for other in _other_column(node, names, facts))
    elif isinstance(node, exp.Count):
        yield from _other_counts(node, facts)
    elif others := _OTHER_AGGREGATES.get(type(node)):
        yield from ((other(this=node.this.copy()), Twins()) for other in others)
        if isinstance(node, (exp.Sum, exp.Avg)) and not isinstance(node.this, exp.Distinct):
            yield _changed(node, this=exp.Distinct(expressions=[node.this.copy()])), Twins()
    elif isinstance(node, _RANKINGS):
        yield from ((ranking(), Twins()) for ranking in _RANKINGS if not isinstance(node, ranking))
    elif isinstance(node, exp.Div):
        yield exp.cast(node.copy(), "INTEGER"), Twins()
    elif isinstance(node, exp.Join) and (node.args.get("on") or node.args.get("using")):
        yield (
            _changed(node, side=None if node.side else "LEFT", kind=None),
            Twins() if node.side else None,
        )
    elif isinstance(node, exp.Group):
        yield from ((finer, Twins()) for finer in _finer_groups(node, names, facts))
    elif isinstance(node, exp.Ordered):
        flipped = _changed(node, desc=not node.args.get("desc"), nulls_first=node.args.get("desc"))
        yield flipped, Twins() if node.index else None
    elif isinstance(node, exp.Limit) and (count := syntax.integer(node.expression)):
        yield _changed(node, expression=exp.Literal.number(count + 1)), MoreRows(count + 1)
    elif isinstance(node, exp.Select):
        is_distinct = bool(node.args.get("distinct"))
        aim = Twins() if is_distinct else None
        yield _changed(node, distinct=None if is_distinct else exp.Distinct()), aim
        if not node.args.get("limit") and node.parent is None:
            is_one_row = syntax.aggregates(node) and not node.args.get("group")
            yield from () if is_one_row else [(node.limit(1), Twins())]
    elif isinstance(node, exp.SetOperation):
        if isinstance(node.parent, exp.CTE) and node.parent.parent.args.get("recursive"):  # type: ignore[union-attr]
            yield _changed(node, limit=exp.Limit(expression=exp.Literal.number(4))), None
        else:
            yield from ((side.copy(), None) for side in (node.this, node.expression))


def _is_outermost(node: exp.Expr) -> bool:
    """Whether a condition is not one that ties a subquery to the query around it."""
    select = node.parent_select
    return select is None or len(syntax.sources(select)) > 1


def _other_counts(node: exp.Count, facts: Facts) -> Iterator[tuple[exp.Expr, Aim | None]]:
    if isinstance(node.this, exp.Distinct):
        yield exp.Count(this=node.this.expressions[0].copy()), Twins()
    elif isinstance(node.this, exp.Column):
        yield exp.Count(this=exp.Distinct(expressions=[node.this.copy()])), Twins()
    select = node.parent_select
    options = [
        (syntax.column_of(source, column.name), column)
        for source in (syntax.sources(select)[::-1] if select else ())
        if (table := facts.tables.get(source.name.lower()))
        for column in table.columns.values()
        if not column.unique
    ]
    # Rows are easily taken for the different things in them, and "most orders" for "most sold".
    for name, _ in options[:_OTHER_COLUMNS]:
        yield exp.Count(this=exp.Distinct(expressions=[name])), Twins()
    if node.find_ancestor(exp.Ordered, exp.Having):
        amounts = [name for name, column in options if number(some(column)[0]) is not None]
        yield from ((exp.Sum(this=name.copy()), None) for name in amounts[-2:])


def _finer_groups(node: exp.Group, names: Names, facts: Facts) -> Iterator[exp.Expr]:
    """By a table's key too, as when a city's airports are taken for the city."""
    for key in node.expressions[:1]:
        if isinstance(key, exp.Column) and (place := names.place(key)) and not facts.is_key(place):
            for column, *_ in facts.tables[place[0]].keys[:1]:
                name = facts.column((place[0], column)).name
                finer = _changed(key, this=exp.to_identifier(name, quoted=True))
                yield _changed(node, expressions=[*(e.copy() for e in node.expressions), finer])


def _other_column(node: exp.Column, names: Names, facts: Facts) -> Iterator[exp.Expr]:
    """The column of the same table that is most easily mistaken for it."""
    place = names.place(node)
    if place is None or place[1] != node.name.lower():
        return
    column = facts.column(place)
    own = set(some(column))
    siblings = [c for c in facts.tables[place[0]].columns.values() if c is not column]
    if siblings:
        sibling = max(siblings, key=lambda c: (len(own & set(some(c))), c.type == column.type))
        yield _changed(node, this=exp.to_identifier(sibling.name, quoted=True))


def _changed(node: exp.Expr, **arguments: object) -> exp.Expr:
    copy = node.copy()
    for name, value in arguments.items():
        copy.set(name, value)
    return copy
