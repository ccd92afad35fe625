"""Small changes to a draft, each aimed at a mutant that no variant has exposed yet."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.variants import cells
from sql_env.server.grading.variants.bench import Bench
from sql_env.server.grading.variants.clues import Match, Threshold
from sql_env.server.grading.variants.draft import Draft, Record, cells_of
from sql_env.server.grading.variants.mending import settle
from sql_env.server.grading.variants.mutants import Aim, AtThreshold, AtValue, MoreRows
from sql_env.server.grading.variants.names import Mention, Names
from sql_env.server.grading.variants.scale import day_of, moved, position
from sql_env.server.grading.variants.witness import Route, missing_values, plant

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

    def __init__(self, queries: Mapping[str, exp.Query], names: Names, bench: Bench) -> None:
        self._queries = queries
        self._names = names
        self._bench = bench
        self._gap_queries: dict[Threshold, str] = {}

    def edits(self, draft: Draft, aim: Aim) -> Iterator[Draft]:
        if isinstance(aim, AtValue):
            return self._at_value(draft, aim)
        if isinstance(aim, AtThreshold):
            return self._at_threshold(draft, aim)
        if isinstance(aim, MoreRows):
            return (self.planted(draft, aim.count) for _ in range(2 * (aim.count <= _MAX_LIMIT)))
        return _twins(draft)

    def planted(
        self,
        draft: Draft,
        count: int = 1,
        target: exp.Expr | None = None,
        aim: tuple[Mention, Value] | Match | None = None,
    ) -> Draft:
        """A copy with rows that the gold will find."""
        draft = draft.copy()
        for _ in range(count if self._queries else 0):
            plant(draft, Route(self._queries, self._names, draft, target), self._names, aim)
        return settle(draft, keep=aim[0].place if isinstance(aim, tuple) else None)

    def rescues(self, draft: Draft) -> Iterator[Draft]:
        """Copies in which a gold that found nothing may find something."""
        yield (planted := self.planted(draft, count=3))
        for threshold in draft.plan.clues.thresholds[:2]:
            is_below = isinstance(threshold.node, (exp.LT, exp.LTE))
            side = draft.random.randint(1, 9) * (-1 if is_below else 1)
            yield from islice(self._at_threshold(planted, AtThreshold(threshold, side)), 2)

    def _at_value(self, draft: Draft, aim: AtValue) -> Iterator[Draft]:
        """New rows are best where all rows count. Under a LIMIT or HAVING, old ones are changed."""
        found, value = aim.filter, aim.value
        if aim.is_any_miss:
            options = missing_values(draft, found)
            if not options:
                return
            value = options[0]
        place, cell = found.mention.place, (found.mention, value)
        planted = (self.planted(draft, 1, found.node, cell) for _ in range(_PLANTINGS))
        yield from islice(planted, 1)
        rows = draft.tables[place[0]]
        is_named = draft.plan.is_a_name(place, value)
        numbers = (
            [] if is_named and any(row[place[1]] == value for row in rows) else range(len(rows))
        )
        changed = (_with_cell(draft, place, row, value) for row in _some(draft, numbers))
        yield from chain(changed, planted)
        if not is_named and (place[1],) not in draft.plan.unique[place[0]]:
            # "Is there any?" notices one row only when no other passes.
            alike = draft.copy()
            for row in range(len(rows)):
                alike.put(place[0], row, place[1], value)
            yield self.planted(alike, 1, found.node, cell)
        if aim.is_any_miss and draft.plan.anchors[place[0]]:
            # An anchor cannot be changed, but "is there such a row?" needs a draft without it.
            fewer = draft.copy()
            fewer.tables[place[0]] = [r for r in rows if r[place[1]] not in found.sides.passing]
            yield settle(fewer, place[:1])

    def _at_threshold(self, draft: Draft, aim: AtThreshold) -> Iterator[Draft]:
        threshold, node = aim.threshold, aim.threshold.node
        for match in (m for m in draft.plan.clues.matches if m.node is node):
            for _ in range(_PLANTINGS):
                yield self.planted(
                    draft,
                    1,
                    node,
                    replace(match, operator="<" if aim.side < 0 else "=>"[aim.side > 0]),
                )
        sides = threshold.left, threshold.right
        if any(self._names.meaning(side).find(exp.Count) for side in sides):  # type: ignore[union-attr]
            yield from _twins(draft)
        linked = {(link.child, column) for link in draft.plan.links for column in link.columns}
        places = dict.fromkeys(p for side in sides for p in self._names.places_in(side))
        levers = [p for p in places if p not in linked and p not in draft.plan.referred_to]
        if levers and (gaps := self._gaps(draft, threshold)):
            options = [(p, row) for p in levers for row in range(len(draft.tables[p[0]]))]
            for place, row in _some(draft, options):
                yield from self._closing(draft, aim, gaps, place, row)

    def _closing(
        self, draft: Draft, aim: AtThreshold, gaps: list[float | None], place: ColumnRef, row: int
    ) -> Iterator[Draft]:
        """Move one cell, see how far the two sides move, and so find the value where they meet."""
        column, start = draft.plan.facts.column(place), draft.tables[place[0]][row][place[1]]
        step = 1 if day_of(start) else 10**-column.places
        distances = [0.0, -365.0 if day_of(start) else 1.0]

        def at(distance: float) -> Draft | None:
            value = moved(start, distance, column.places)
            is_fit = cells.has_usual_sign(column, value) and not column.is_too_late(value)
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
        pairs = (
            map(position, row) for row in self._bench.rows(draft, self._gap_queries[threshold])
        )
        return [None if a is None or b is None else a - b for a, b in pairs]


def _both_sides(threshold: Threshold) -> exp.Expr:
    """A query for a comparison's two sides, wherever the conditions around it let it matter."""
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
        ordinal = syntax.integer(key) or 0
        named = select.selects[ordinal - 1].unalias() if 0 < ordinal <= len(select.selects) else key
        key.replace(syntax.without_aliases(named, select))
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
    return settle(draft, keep=place)


def _twins(draft: Draft) -> Iterator[Draft]:
    """Copies in which a group, or a row, has a double: with all that refers to it, or without."""
    plan, random = draft.plan, draft.random
    tables = [table for table in plan.gold_tables if draft.tables[table]]
    options: list[tuple[str, str | None]] = [p for p in plan.clues.grouped if p[0] in tables]
    options += [(table, None) for table in random.sample(tables, len(tables))]
    for attempt in range(_TWINS_TRIED if options else 0):
        table, column = options[attempt % len(options)]
        copy, row = draft.copy(), random.choice(draft.tables[table])
        if column is None:
            _add_twins(copy, table, [row], {}, is_deep=random.random() < 0.7)
        else:
            group = [other for other in draft.tables[table] if other[column] == row[column]]
            _add_twins(copy, table, group, {column: copy.new_value((table, column))}, is_deep=True)
        yield settle(copy)


def _add_twins(
    draft: Draft, table: str, rows: list[Record], changes: Record, *, is_deep: bool
) -> None:
    waiting = [(table, row, changes) for row in rows]
    for table, row, changes in islice(waiting, _MAX_TWIN_ROWS):  # grows as it goes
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
