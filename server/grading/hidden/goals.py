"""What must be tested in a query: each SQL construct yields mutants, and the rows that it needs.

Each condition and IN member needs a row that only it keeps in, and one that only it keeps out. A
constant or threshold needs rows on it and on either side, and a LIKE pattern its text at the start,
middle and end. A shown rank or second sort key needs a tie, and a LIMIT of up to 120 more rows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from math import ceil
from typing import NamedTuple

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.lexer import sql_literal
from sql_env.server.engines.result import Result, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.cells import day_of, number
from sql_env.server.grading.hidden.constraints import looks_unique
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.names import Names
from sql_env.server.grading.hidden.needs import (
    ColumnUse,
    ConditionReader,
    DeepHierarchy,
    Filter,
    MoreRows,
    Need,
    Needs,
    Threshold,
    Use,
)

_MAX_REWRITES = 40
_OTHER_COLUMNS = 4
_MAX_BOUNDARIES = 150
_MANY_SOURCES = 30
"""A gold that names more tables gets fewer mutants, as each scans them all, and on more rows."""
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
    """A row that has this value, and that only this filter keeps in or out."""

    filter: Filter
    value: Value
    is_any_miss: bool = False
    """In place of `value`, any that fails the filter will do."""


@dataclass(frozen=True, slots=True)
class AtThreshold:
    """A row or a group that is on a threshold, or so many steps above or below it."""

    threshold: Threshold
    side: int


@dataclass(frozen=True, slots=True)
class Twins:
    """Two rows or groups that are alike, and so tie or repeat."""


Aim = AtValue | AtThreshold | Twins | MoreRows
"""The rows that would expose one mutant."""


@dataclass(frozen=True, slots=True, eq=False)
class Mutant:
    """The gold with one change, and the kind of rows that would expose it, if that is known."""

    sql: str
    aim: Aim | None = None


_Change = tuple[exp.Expr, Aim | None]
"""What a mutant has in place of a node, and the mutant's aim."""


class _Goal(NamedTuple):
    """What one construct needs, and the changes to it. Those are made only if they are used."""

    needs: Iterable[Need] = ()
    changes: Iterable[_Change] = ()


class Analysis:
    """What one query reads, and the rows that it needs."""

    def __init__(
        self,
        tree: exp.Query | None,
        facts: Facts,
        run: Callable[[str], Result],
        touched: Sequence[ColumnRef] | None = None,
    ) -> None:
        """`run` evaluates constants. `touched` has the columns that the engine says are read."""
        self._facts = facts
        self.trees, self.queries = _with_views(tree, facts)
        # SQLite does not report a table that is only joined with USING, nor a view only counted.
        named = [table for tree in self.trees for table in syntax.tables_read(tree)]
        named[:0] = [table for table, _ in touched or ()]
        self.tables = [table for table in dict.fromkeys(named) if table in facts.tables]
        every = [(table, c) for table in self.tables for c in facts.tables[table].columns]
        self.reads = every if touched is None else list(filter(facts.has, touched))
        self.names = names = Names(facts, self.reads, self.trees, run)
        conditions, constructs = ConditionReader(names, facts), _Constructs(names, facts)
        self._goals = [(node, constructs.goal(node)) for tree in self.trees for node in tree.walk()]
        found = (n for node, goal in self._goals for n in chain(conditions.read(node), goal.needs))
        self.needs = Needs(chain(found, constructs.shown(tree) if tree else ()))

    def mutants(self) -> list[Mutant]:
        """Write the query's mutants. This can be done once only."""
        if not self.trees:
            return []
        return _Mutator(self.trees[0], self.names, self._facts).mutants(self.needs, self._goals)


def _with_views(
    query: exp.Query | None, facts: Facts
) -> tuple[list[exp.Query], dict[str, exp.Query]]:
    """Give the trees of a query and its views, then those and its WITH queries by name."""
    trees = [query] if query else []
    named = dict(zip([""], trees, strict=False))
    for tree in trees:  # The list grows as it is read.
        named |= {cte.alias.lower(): cte.this for cte in tree.find_all(exp.CTE)}
        for name in syntax.tables_read(tree):
            is_new_view = name not in named and name in facts.views
            if is_new_view and (view := syntax.parse(facts.views[name], facts.database.engine)):
                trees.append(view)
                named[name] = view
    return trees, named


class _Constructs:
    """Finds the goal of each construct. A condition's boundary is left to `ConditionReader`."""

    def __init__(self, names: Names, facts: Facts) -> None:
        self._names = names
        self._facts = facts

    def goal(self, node: exp.Expr) -> _Goal:
        match node:
            case exp.Is() | exp.Exists():
                return _Goal(self._use(Use.NULL_AWARE, node), self._without_condition(node))
            case exp.Predicate():
                return _Goal(changes=self._without_condition(node))
            case exp.Column():
                return _Goal(self._period(node), self._other_column(node))
            case exp.Coalesce():
                return _Goal(self._use(Use.NULL_AWARE, node))
            case exp.Count(this=exp.Distinct() as distinct):
                return _Goal(self._use(Use.REPEATING, distinct), self._other_counts(node))
            case exp.Count():
                return _Goal(self._use(Use.NULL_AWARE, node), self._other_counts(node))
            case exp.Avg():
                return _Goal(self._use(Use.NULL_AWARE, node), _other_aggregates(node))
            case exp.Min() | exp.Max() | exp.Sum():
                return _Goal(changes=_other_aggregates(node))
            case exp.Rank() | exp.DenseRank() | exp.RowNumber():
                return _Goal(changes=[(r(), Twins()) for r in _RANKINGS if not isinstance(node, r)])
            case exp.Window():
                parts = [*node.args.get("partition_by", []), node.args.get("order")]
                return _Goal(self._use(Use.TOGETHER, *parts))
            case exp.Div():
                return _Goal(changes=_whole_division(node))
            case exp.Join():
                return _Goal(
                    self._use(Use.NULL_AWARE, node) if node.side else (), _other_join(node)
                )
            case exp.Group():
                return _Goal(self._grouping(node), self._finer_groups(node))
            case exp.Ordered():
                return _Goal(changes=_other_direction(node))
            case exp.Limit() | exp.Fetch():
                return _Goal(self._limiting(node), _higher_limit(node))
            case exp.Select():
                return _Goal(self._selecting(node), _other_selects(node))
            case exp.Except():
                return _Goal(self._use(Use.NULL_AWARE, node), _part_of_set(node))
            case exp.SetOperation():
                return _Goal(changes=_part_of_set(node))
            case exp.With() if node.args.get("recursive"):
                return _Goal([DeepHierarchy()])
        return _Goal()

    def shown(self, query: exp.Query) -> Iterator[Need]:
        """Yield the columns that go into a query's result."""
        outputs = [output for select in syntax.branches(query) for output in select.expressions]
        yield from self._use(Use.SHOWN, *outputs)
        if any(output.is_star for output in outputs):
            for table in (source.name.lower() for source in self._names.sources):
                yield ColumnUse(Use.SHOWN, [(table, c) for c in self._facts.tables[table].columns])

    def _use(self, use: Use, *nodes: exp.Expr | None) -> list[Need]:
        return [ColumnUse(use, [place for node in nodes for place in self._names.places_in(node)])]

    def _without_condition(self, node: exp.Expr) -> Iterator[_Change]:
        names, select = self._names, node.parent_select
        is_join = names.mention(node.this) and names.mention(node.args.get("expression"))
        is_correlation = select is not None and len(syntax.sources(select)) <= 1
        # Without a join the product is huge, and any variant would notice.
        if is_correlation or not (is_join and isinstance(node, exp.EQ)):
            yield exp.false() if isinstance(node.parent, (exp.Or, exp.Not)) else exp.true(), None

    def _period(self, node: exp.Column) -> Iterator[Need]:
        if isinstance(node.parent, exp.Func) and not syntax.is_aggregate(node.parent):
            place = self._names.place(node)
            if place and day_of(self._facts.column(place).examples[0]):
                yield ColumnUse(Use.PERIOD, [place])

    def _other_column(self, node: exp.Column) -> Iterator[_Change]:
        """Take the column of the same table that is most easily mistaken for this one."""
        place = self._names.place(node)
        if place is None or place[1] != node.name.lower():
            return
        column = self._facts.column(place)
        own = set(column.examples)
        siblings = [c for c in self._facts.tables[place[0]].columns.values() if c is not column]
        if siblings:
            other = max(siblings, key=lambda c: (len(own & set(c.examples)), c.type == column.type))
            yield _changed(node, this=exp.to_identifier(other.name, quoted=True)), None

    def _other_counts(self, node: exp.Count) -> Iterator[_Change]:
        if isinstance(node.this, exp.Distinct):
            yield exp.Count(this=node.this.expressions[0].copy()), Twins()
        elif isinstance(node.this, exp.Column):
            yield exp.Count(this=exp.Distinct(expressions=[node.this.copy()])), Twins()
        select = node.parent_select
        options = [
            (syntax.column_of(source, column.name), column)
            for source in (syntax.sources(select)[::-1] if select else ())
            if (table := self._facts.tables.get(source.name.lower()))
            for column in table.columns.values()
            if not looks_unique(table, column)
        ]
        # Counting rows is easily confused with counting distinct values, or with adding amounts.
        for name, _ in options[:_OTHER_COLUMNS]:
            yield exp.Count(this=exp.Distinct(expressions=[name])), Twins()
        if node.find_ancestor(exp.Ordered, exp.Having):
            amounts = [name for name, column in options if number(column.examples[0]) is not None]
            yield from ((exp.Sum(this=name.copy()), None) for name in amounts[-2:])

    def _grouping(self, node: exp.Group) -> Iterator[Need]:
        if isinstance(select := node.parent, exp.Select):
            keys = [syntax.without_position(key, select) for key in node.expressions]
            yield from self._use(Use.GROUPED, *keys)
            stored = [self._names.source_number(source) for source in syntax.sources(select)]
            if len(stored) == 1 and None not in stored:
                yield from self._use(Use.REPEATING, *keys)

    def _finer_groups(self, node: exp.Group) -> Iterator[_Change]:
        """Group by a table's key too, as when a city's airports are taken for the city."""
        facts = self._facts
        for key in node.expressions[:1]:
            place = self._names.place(key) if isinstance(key, exp.Column) else None
            if place and not facts.is_key(place):
                for column, *_ in facts.tables[place[0]].keys[:1]:
                    name = facts.column((place[0], column)).name
                    finer = _changed(key, this=exp.to_identifier(name, quoted=True))
                    keys = [*(each.copy() for each in node.expressions), finer]
                    yield _changed(node, expressions=keys), Twins()

    def _limiting(self, node: exp.Expr) -> Iterator[Need]:
        if isinstance(select := node.parent, exp.Select):
            clauses = filter(None, (node, select.args.get("offset")))
            yield MoreRows(sum(syntax.integer(clause.expression) or 0 for clause in clauses))
            yield from self._use(Use.SORTED, select.args.get("order"))

    def _selecting(self, select: exp.Select) -> Iterator[Need]:
        outputs = list(filter(None, map(self._names.place, select.expressions)))
        yield ColumnUse(Use.TOGETHER, outputs)
        if select.args.get("distinct") and len(select.selects) == 1 and select.args.get("joins"):
            yield ColumnUse(Use.LISTED, outputs)
        if syntax.picks_extreme_row(select) and syntax.bare_columns(select):
            extremes = (a for a in syntax.aggregates(select) if isinstance(a, (exp.Min, exp.Max)))
            yield from self._use(Use.EXTREME, *extremes)


def _other_aggregates(node: exp.Expr) -> Iterator[_Change]:
    for other in _OTHER_AGGREGATES[type(node)]:
        yield other(this=node.this.copy()), Twins()
    if isinstance(node, (exp.Sum, exp.Avg)) and not isinstance(node.this, exp.Distinct):
        yield _changed(node, this=exp.Distinct(expressions=[node.this.copy()])), Twins()


def _whole_division(node: exp.Div) -> Iterator[_Change]:
    yield exp.cast(node.copy(), "INTEGER"), Twins()


def _other_join(node: exp.Join) -> Iterator[_Change]:
    if node.args.get("on") or node.args.get("using"):
        side, aim = (None, Twins()) if node.side else ("LEFT", None)
        yield _changed(node, side=side, kind=None), aim


def _other_direction(node: exp.Ordered) -> Iterator[_Change]:
    descends = node.args.get("desc")
    yield _changed(node, desc=not descends, nulls_first=descends), Twins() if node.index else None


def _higher_limit(node: exp.Expr) -> Iterator[_Change]:
    if count := syntax.integer(node.expression):
        yield _changed(node, expression=exp.Literal.number(count + 1)), MoreRows(count + 1)


def _other_selects(node: exp.Select) -> Iterator[_Change]:
    if node.args.get("distinct"):
        yield _changed(node, distinct=None), Twins()
    else:
        yield _changed(node, distinct=exp.Distinct()), None
    is_one_row = syntax.aggregates(node) and not node.args.get("group")
    if node.parent is None and not node.args.get("limit") and not is_one_row:
        yield node.limit(1), Twins()


def _part_of_set(node: exp.SetOperation) -> Iterator[_Change]:
    clause = node.parent.parent if isinstance(node.parent, exp.CTE) else None
    if clause and clause.args.get("recursive"):
        yield _changed(node, limit=exp.Limit(expression=exp.Literal.number(4))), None
    else:
        yield from ((side.copy(), None) for side in (node.this, node.expression))


def _changed(node: exp.Expr, **arguments: object) -> exp.Expr:
    copy = node.copy()
    for name, value in arguments.items():
        copy.set(name, value)
    return copy


class _Mutator:
    """Writes the SQL of one gold's mutants."""

    def __init__(self, gold: exp.Query, names: Names, facts: Facts) -> None:
        self._gold = gold
        self._names = names
        self._facts = facts
        # Writing SQL may alter a tree, so a copy is written, node for node like the gold.
        self._copy = gold.copy()
        self._in_copy = dict(zip(map(id, gold.walk()), self._copy.walk(), strict=True))
        self._frames: dict[int, str] = {}

    def mutants(self, needs: Needs, goals: Sequence[tuple[exp.Expr, _Goal]]) -> list[Mutant]:
        """Give every part of the gold a mutant before any gets a second."""
        filters, thresholds = needs.of(Filter), needs.of(Threshold)
        conditions = [*map(self._of_filter, filters), *map(self._of_threshold, thresholds)]
        untested = self._in_copy.keys() - {id(found.node) for found in filters}
        others = [self._of_goal(node, goal) for node, goal in goals if id(node) in untested]
        share = _MANY_SOURCES / max(len(self._names.sources), _MANY_SOURCES)
        found = [*islice(_in_turn(conditions), ceil(share * _MAX_BOUNDARIES))]
        found += islice(_in_turn(others), ceil(share * _MAX_REWRITES))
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

    def _of_goal(self, node: exp.Expr, goal: _Goal) -> Iterator[Mutant]:
        for replacement, aim in goal.changes:
            yield Mutant(self._with(node, replacement), aim)


def _in_turn(groups: list[Iterator[Mutant]]) -> Iterator[Mutant]:
    while groups:
        remaining = []
        for group in groups:
            if (mutant := next(group, None)) is not None:
                remaining.append(group)
                yield mutant
        groups = remaining
