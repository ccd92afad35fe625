"""Small changes to a draft, each aimed at a mutant that no variant has exposed yet."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from random import Random
from typing import TypeVar

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.cells import day_of, moved, position
from sql_env.server.grading.hidden.draft import Draft, Record, cells_of
from sql_env.server.grading.hidden.goals import Aim, AtThreshold, AtValue
from sql_env.server.grading.hidden.names import Mention, Names
from sql_env.server.grading.hidden.needs import Filter, Match, MoreRows, Threshold, Use

T = TypeVar("T")

_PLANTINGS = 3
_SECANT_STEPS = 7
_HUGE = 1e15
_ROWS_TRIED = 8
_TWINS_TRIED = 8
_MAX_LIMIT = 120
_MAX_TWIN_ROWS = 60


class Editor:
    """Offers edited copies of a draft. Whether one has worked is for the gold and mutant to say."""

    def __init__(
        self, queries: Mapping[str, exp.Query], names: Names, run: Callable[[Draft, str], list[Row]]
    ) -> None:
        """`queries` holds the gold under "", and its WITH queries and views under their names."""
        self._queries = queries
        self._names = names
        self._run = run
        self._gap_queries: dict[Threshold, str] = {}

    def edits(self, draft: Draft, aim: Aim) -> Iterator[Draft]:
        """Yield copies that may have the rows which a mutant needs."""
        if isinstance(aim, AtValue):
            return self._at_value(draft, aim)
        if isinstance(aim, AtThreshold):
            return self._at_threshold(draft, aim)
        if isinstance(aim, MoreRows):
            return (self._planted(draft, aim.count) for _ in range(2 * (aim.count <= _MAX_LIMIT)))
        return _twins(draft)

    def _planted(
        self,
        draft: Draft,
        count: int = 1,
        target: exp.Expr | None = None,
        aim: tuple[Mention, Value] | Match | None = None,
    ) -> Draft:
        """Copy a draft, and add rows that the gold will find."""
        draft = draft.copy()
        for _ in range(count if self._queries else 0):
            _plant(draft, _Route(self._queries, self._names, draft, target), self._names, aim)
        return draft.repair(keep=aim[0].place if isinstance(aim, tuple) else None)

    def rescues(self, draft: Draft) -> Iterator[Draft]:
        """Yield copies in which a gold that found nothing may find something."""
        yield (planted := self._planted(draft, count=3))
        trees = set(map(id, self._queries.values()))  # The plan may be of other queries too.
        own = (each for each in draft.plan.needs.of(Threshold) if id(each.node.root()) in trees)
        for threshold in islice(own, 2):
            is_below = isinstance(threshold.node, (exp.LT, exp.LTE))
            side = draft.random.randint(1, 9) * (-1 if is_below else 1)
            yield from islice(self._at_threshold(planted, AtThreshold(threshold, side)), 2)

    def _at_value(self, draft: Draft, aim: AtValue) -> Iterator[Draft]:
        """New rows are best where all rows count. Under a LIMIT or HAVING, old ones are changed."""
        found, value = aim.filter, aim.value
        if aim.is_any_miss:
            options = _missing_values(draft, found)
            if not options:
                return
            value = options[0]
        place, cell = found.mention.place, (found.mention, value)
        planted = (self._planted(draft, 1, found.node, cell) for _ in range(_PLANTINGS))
        yield from islice(planted, 1)
        rows = draft.tables[place[0]]
        is_named = draft.plan.is_a_name(place, value)
        is_taken = is_named and any(row[place[1]] == value for row in rows)
        numbers = range(0 if is_taken else len(rows))
        changed = (_with_cell(draft, place, row, value) for row in _some(draft, numbers))
        yield from chain(changed, planted)
        if not is_named and (place[1],) not in draft.plan.unique[place[0]]:
            # "Is there any?" notices one row only when no other passes.
            alike = draft.copy()
            for row in range(len(rows)):
                alike.put(place[0], row, place[1], value)
            yield self._planted(alike, 1, found.node, cell)
        if aim.is_any_miss and draft.plan.anchors[place[0]]:
            # An anchor cannot be changed, but "is there such a row?" needs a draft without it.
            fewer = draft.copy()
            fewer.tables[place[0]] = [r for r in rows if r[place[1]] not in found.sides.passing]
            yield fewer.repair(place[:1])

    def _at_threshold(self, draft: Draft, aim: AtThreshold) -> Iterator[Draft]:
        threshold, node = aim.threshold, aim.threshold.node
        operator = "<" if aim.side < 0 else ">" if aim.side > 0 else "="
        for match in (m for m in draft.plan.needs.of(Match) if m.node is node):
            for _ in range(_PLANTINGS):
                yield self._planted(draft, 1, node, replace(match, operator=operator))
        sides = threshold.left, threshold.right
        if any(self._names.meaning(side).find(exp.Count) for side in sides):  # type: ignore[union-attr]
            counts = (count for count in map(self._names.constant, sides) if isinstance(count, int))
            for count in (n + aim.side for n in counts if 0 < n + aim.side <= _MAX_LIMIT):
                yield from _with_group_of(draft, count)
            yield from _twins(draft)
        linked = draft.plan.foreign_keys()
        places = dict.fromkeys(p for side in sides for p in self._names.places_in(side))
        levers = [p for p in places if p not in linked and p not in draft.plan.referred_to]
        if levers and (gaps := self._gaps(draft, threshold)):
            options = [(p, row) for p in levers for row in range(len(draft.tables[p[0]]))]
            for place, row in _some(draft, options):
                yield from self._close_gap(draft, aim, gaps, place, row)

    def _close_gap(
        self, draft: Draft, aim: AtThreshold, gaps: list[float | None], place: ColumnRef, row: int
    ) -> Iterator[Draft]:
        """Move one cell, see how far the two sides move, and so find the value where they meet."""
        column, start = draft.plan.facts.column(place), draft.tables[place[0]][row][place[1]]
        step = 1 if day_of(start) else 10**-column.places
        distances = [0.0, -365.0 if day_of(start) else 1.0]

        def at(distance: float) -> Draft | None:
            value = moved(start, distance, column.places)
            is_fit = column.has_usual_sign(value) and not column.is_too_late(value)
            is_fit &= not column.has_compact_dates or column.format.fits(value)
            return _with_cell(draft, place, row, value) if is_fit else None

        for _ in range(_SECANT_STEPS):
            nudged = at(distances[-1])
            after = self._gaps(nudged, aim.threshold) if nudged else []
            stride = distances[-1] - distances[-2]
            # For each row that has moved: how many more steps it needs, and which way is up.
            needs = [
                (-new * stride / (new - old) / step, (new - old) * stride)
                for old, new in zip(gaps, after, strict=False)
                if old is not None and new is not None and 0 < abs(new - old) < _HUGE > abs(new)
            ]
            if not needs or len(after) != len(gaps):
                return
            steps, upward = min(needs, key=lambda need: abs(need[0]))
            if abs(steps) <= 0.5:
                if edit := at(distances[-1] + aim.side * math.copysign(step, upward)):
                    yield edit
                return
            gaps = after
            distances.append(distances[-1] + step * round(max(min(steps, _HUGE), -_HUGE)))

    def _gaps(self, draft: Draft, threshold: Threshold) -> list[float | None]:
        """How far the threshold's left side is above its right, for each row or group."""
        if threshold not in self._gap_queries:
            query = _both_sides(threshold)
            self._gap_queries[threshold] = syntax.text(query, draft.plan.facts.database.engine)
        pairs = (map(position, row) for row in self._run(draft, self._gap_queries[threshold]))
        return [None if a is None or b is None else a - b for a, b in pairs]


def _both_sides(threshold: Threshold) -> exp.Expr:
    """Select a comparison's two sides, wherever the conditions around it let it matter."""
    node = threshold.node
    select = node.parent_select or exp.Select()
    sides = [threshold.left, threshold.right]
    if not isinstance(node.find_ancestor(exp.Where, exp.Select), exp.Where):
        sides = [syntax.without_aliases(side, select) for side in sides]
    query = select.copy()
    for own, copied in zip(select.walk(), list(query.walk()), strict=True):
        if own is node:
            copied.replace(exp.true())
    group = query.args.get("group")
    for key in list(group.expressions) if group else ():
        key.replace(syntax.without_aliases(syntax.without_position(key, select), select))
    query.set("expressions", [side.copy() for side in sides])
    for part in ("order", "limit", "offset", "distinct", "having"):
        query.set(part, None)
    if not syntax.aggregates(query):
        query.set("group", None)
    if shared := node.root().args.get("with_"):
        query.set("with_", shared.copy())
    return query


def _some(draft: Draft, options: Sequence[T]) -> list[T]:
    return draft.random.sample(options, min(len(options), _ROWS_TRIED))


def _with_cell(draft: Draft, place: ColumnRef, row: int, value: Value) -> Draft:
    draft = draft.copy()
    draft.put(place[0], row, place[1], value)
    return draft.repair(keep=place)


def _with_group_of(draft: Draft, count: int) -> Iterator[Draft]:
    """Yield copies in which the largest group has this many rows."""
    plan = draft.plan
    joined = [(link.child, link.columns[0]) for link in plan.links]
    places = (*plan.needs.columns(Use.GROUPED), *(p for p in joined if p in plan.reads))
    for table, column in dict.fromkeys(places):
        if (rows := draft.tables.get(table)) and (column,) not in plan.unique[table]:
            [(value, _)] = Counter(row[column] for row in rows).most_common(1)
            group, copy = [row for row in rows if row[column] == value], draft.copy()
            copy.tables[table] = [row for row in rows if row[column] != value] + group[:count]
            counted = [
                c for t, c in plan.needs.columns(Use.REPEATING) if t == table and c != column
            ]
            for row in islice(cycle(group), max(count - len(group), 0)):
                cells = {c: copy.new_value((table, c)) for c in counted}
                copy.add(table, row, cells | {column: value})
            yield copy.repair([table])


def _twins(draft: Draft) -> Iterator[Draft]:
    """Yield copies in which a group or a row is doubled, with or without all that refers to it."""
    plan, random = draft.plan, draft.random
    tables = [table for table in plan.gold_tables if draft.tables[table]]
    options: list[tuple[str, str | None]] = [
        p for p in plan.needs.columns(Use.GROUPED) if p[0] in tables
    ]
    options += [(table, None) for table in random.sample(tables, len(tables))]
    for attempt in range(_TWINS_TRIED if options else 0):
        table, column = options[attempt % len(options)]
        copy, row = draft.copy(), random.choice(draft.tables[table])
        if column is None:
            _add_twins(copy, table, [row], {}, is_deep=random.random() < 0.7)
        else:
            group = [other for other in draft.tables[table] if other[column] == row[column]]
            _add_twins(copy, table, group, {column: copy.new_value((table, column))}, is_deep=True)
        yield copy.repair()


def _add_twins(
    draft: Draft, table: str, rows: list[Record], changes: Record, *, is_deep: bool
) -> None:
    waiting = [(table, row, changes) for row in rows]
    for table, row, changes in islice(waiting, _MAX_TWIN_ROWS):  # The list grows as it is read.
        twin = draft.add(table, row, changes)
        for link in draft.plan.links if is_deep else ():
            if link.parent == table != link.child and link.child in draft.plan.gold_tables:
                old, new = (cells_of(record, link.referred) for record in (row, twin))
                relinked = dict(zip(link.columns, new, strict=True))
                children = draft.tables[link.child] if old != new else []
                waiting += [
                    (link.child, child, relinked)
                    for child in children
                    if cells_of(child, link.columns) == old
                ]


class _Route:
    """One way through the gold: which of its tables hold a row, and which conditions are true.

    With a target, every other condition is such that the target alone decides the outcome.
    """

    def __init__(
        self,
        queries: Mapping[str, exp.Query],
        names: Names,
        draft: Draft,
        target: exp.Expr | None,
    ) -> None:
        self._queries = dict(queries)
        self._names = names
        self._random = draft.random
        self._target = target
        self._above_target = {id(node) for node in _with_ancestors(target)}
        self.sources: list[int] = []
        self.truths: dict[int, bool] = {}
        self._enter(self._queries.pop(""))

    def _holds_target(self, node: exp.Expr) -> bool:
        return id(node) in self._above_target

    def _enter(self, query: exp.Expr) -> None:
        query = query.unnest()
        if isinstance(query, exp.SetOperation):
            left, right = query.this, query.expression
            if isinstance(query, exp.Union):
                aimed = [side for side in (left, right) if self._holds_target(side)]
                self._enter(self._random.choice(aimed or [left, right]))
                return
            self._enter(left)
            if isinstance(query, exp.Intersect) or self._holds_target(right):
                self.truths[id(query)] = True
                self._enter(right)
        elif isinstance(query, exp.Select):
            self._enter_select(query)

    def _enter_select(self, select: exp.Select) -> None:
        for source in syntax.sources(select):
            if isinstance(source, exp.Subquery):
                self._enter(source)
            elif source.name.lower() in self._queries:
                self._enter(self._queries.pop(source.name.lower()))
            elif (number := self._names.source_number(source)) is not None:
                self.sources.append(number)
        for join in select.args.get("joins", []):
            self.truths[id(join)] = True
            self._want(join.args.get("on"), True)
        for clause in filter(None, map(select.args.get, ("where", "having"))):
            self._want(clause.this, True)
        for output in select.expressions:
            self._want(output, True)

    def _want(self, node: exp.Expr | None, truth: bool) -> None:
        if node is None:
            return
        if isinstance(node, (exp.Paren, exp.Not)):
            self._want(node.this, truth != isinstance(node, exp.Not))
        elif isinstance(node, exp.Connector):
            parts, needs_all = list(node.flatten()), isinstance(node, exp.And)
            if self._holds_target(node):
                truth = needs_all
            for part in parts if truth == needs_all else [self._random.choice(parts)]:
                self._want(part, truth)
        elif isinstance(node, exp.Query):
            self._enter(node)
        else:
            is_negated = isinstance(node, exp.NEQ) or bool(node.args.get("negate"))
            is_aimed = self._holds_target(node)
            self.truths[id(node)] = is_aimed or truth != is_negated
            # Rows in the subquery of NOT IN or NOT EXISTS would only get in the way.
            if truth or is_aimed or not isinstance(node, (exp.In, exp.Exists)):
                for child in node.iter_expressions():
                    if not isinstance(child, (exp.Column, exp.Literal, exp.Identifier)):
                        self._want(child, True)


def _with_ancestors(node: exp.Expr | None) -> Iterator[exp.Expr]:
    while node is not None:
        yield node
        node = node.parent


def _plant(
    draft: Draft, route: _Route, names: Names, aim: tuple[Mention, Value] | Match | None = None
) -> None:
    """Add a row for each of the route's tables, joined as the gold joins them.

    `aim` is a cell that must have a given value, or two columns that are to compare as it says.
    """
    plan, random = draft.plan, draft.random
    matches = [m for m in plan.needs.of(Match) if route.truths.get(id(m.node))]
    if isinstance(aim, Match):
        matches = [aim, *(m for m in matches if m.node is not aim.node)]
    groups = _joined_groups(matches)
    values = _filtered_values(draft, route, groups)
    if isinstance(aim, tuple):
        values[groups.get(aim[0], aim[0])] = aim[1]

    depth = {name: n for n, name in enumerate(plan.parents_first)}
    for source in sorted(route.sources, key=lambda s: depth[names.sources[s].name.lower()]):
        table = names.sources[source].name.lower()
        if not draft.tables.get(table):
            continue
        own = {c: Mention(source, table, c) for c in plan.facts.tables[table].columns}
        own = {column: groups.get(mention, mention) for column, mention in own.items()}
        template = random.choice(draft.tables[table])
        changes = {column: values[group] for column, group in own.items() if group in values}
        for match in (m for m in matches if m.operator != "="):
            _compare(match, _distance(match, random), source, template, changes, values, groups)
        record = _row_for(draft, table, template, changes)
        for column, group in own.items():
            values.setdefault(group, record[column])


def _joined_groups(matches: list[Match]) -> dict[Mention, Mention]:
    """Map each joined column to one that stands for all that must equal it."""
    groups: dict[Mention, Mention] = {}
    for match in (m for m in matches if m.operator == "="):
        left, right = (groups.setdefault(side, side) for side in (match.left, match.right))
        groups = {mention: left if group == right else group for mention, group in groups.items()}
    return groups


def _filtered_values(
    draft: Draft, route: _Route, groups: Mapping[Mention, Mention]
) -> dict[Mention, Value]:
    """Pick a value for each filtered column. One that must pass outranks one that must miss."""
    random, values = draft.random, {}
    filters = [f for f in draft.plan.needs.of(Filter) if id(f.node) in route.truths]
    for found in sorted(filters, key=lambda f: (route.truths[id(f.node)], random.random())):
        group = groups.get(found.mention, found.mention)
        if route.truths[id(found.node)]:
            values[group] = found.sides.passing[0]
        elif options := _missing_values(draft, found):
            values[group] = options[0]
    return values


def _missing_values(draft: Draft, found: Filter) -> list[Value]:
    """List values that fail a filter: its near misses, or else others of the column's own."""
    plan = draft.plan
    asked = {v for sides in plan.sides[found.mention.place] for v in sides.passing}
    own = plan.facts.column(found.mention.place).distinct(2)
    return [value for value in (*found.sides.missing, *own) if value not in asked]


def _distance(match: Match, random: Random) -> int:
    """How far the left side is to be above the right."""
    if match.operator == "~":
        return random.choice([0, 0, 0, -2, -40, -365])  # The same day, month or month of the year.
    return 1 if match.operator[0] == ">" else -1


def _compare(
    match: Match,
    step: int,
    source: int,
    template: Record,
    changes: Record,
    values: Mapping[Mention, Value],
    groups: Mapping[Mention, Mention],
) -> None:
    """Put this row's side of a comparison a step from the other side, once that is known."""
    for own, other, way in ((match.left, match.right, step), (match.right, match.left, -step)):
        known = values.get(groups.get(other, other))
        if other.source == source:
            known = changes.get(other.column, template[other.column])
        if own.source == source and own.column not in changes and known is not None:
            value = moved(known, way, places=2 * isinstance(known, float))
            if value is not None or match.operator == "~":
                changes[own.column] = known if value is None else value
            return


def _row_for(draft: Draft, table: str, template: Record, changes: Record) -> Record:
    """Give a row these cells: the one that a key or a name picks out, or else a new one."""
    plan, rows = draft.plan, draft.tables[table]
    keys = [key for key in plan.unique[table] if set(key) <= set(changes)]
    keys += [(c,) for c, value in changes.items() if plan.is_a_name((table, c), value)]
    for key in keys:
        for number, row in enumerate(rows):
            if all(row[column] == changes[column] is not None for column in key):
                for column, value in changes.items():
                    draft.put(table, number, column, value)
                return rows[number]
    # New rows get sort keys of their own, so that they do not tie with the row they were made from.
    sort_keys = sorted(set(plan.needs.columns(Use.SORTED)))
    sorted_by = [c for t, c in sort_keys if t == table and c not in changes]
    linked = {column for link in plan.links if link.child == table for column in link.columns}
    fresh = {c: draft.new_value((table, c)) for c in sorted_by if c not in linked}
    return draft.add(table, template, fresh | changes)
