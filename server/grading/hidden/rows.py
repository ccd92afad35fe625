"""Draw the random rows of one draft."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TypeVar

from sql_env.server.engines.profile import Link
from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.boundaries import BoundaryValues
from sql_env.server.grading.hidden.cells import years_later
from sql_env.server.grading.hidden.draft import Draft, Plan, Record
from sql_env.server.grading.hidden.needs import DeepHierarchy, GroupSize, MoreRows, Use

T = TypeVar("T")

_NULL_SHARE = 0.15
_ORPHAN_SHARE = 0.25
_MAX_GROUP_SIZE = 500
_MAX_LIMIT = 20


@dataclass(frozen=True, slots=True)
class Recipe:
    """How one draft differs from the next."""

    size: int
    """About how many rows a table has; one that refers to others has more."""
    passing: float
    """How often a filtered column passes its filter."""
    skew: float
    """How strongly foreign keys favour the first rows, which hold the gold's literals."""
    whole_rows: bool = False
    """Keep real rows together, for a gold that relies on one column determining another."""
    alike: bool = False
    """Start from only two real rows, so that the columns that the gold ignores repeat."""
    single_rows: bool = False
    """Make groups of one row, for a gold that shows a column that it does not group by."""
    sized_groups: bool = False
    """Make groups just above, at and below a count that the gold compares with."""


RECIPES = (
    Recipe(size=6, passing=0.55, skew=0.3),
    Recipe(size=5, passing=0.7, skew=0.4, sized_groups=True),
    Recipe(size=8, passing=0.45, skew=0.2),
    Recipe(size=3, passing=0.6, skew=0.4),
    Recipe(size=6, passing=0.9, skew=0.5, sized_groups=True),
    Recipe(size=7, passing=0.35, skew=0.15),
    Recipe(size=5, passing=0.6, skew=0.3, whole_rows=True),
    Recipe(size=4, passing=1.0, skew=0.7, sized_groups=True),
    Recipe(size=1, passing=0.8, skew=0.0, whole_rows=True),
    Recipe(size=4, passing=0.7, skew=0.0, alike=True),
    Recipe(size=5, passing=0.9, skew=0.1, alike=True, sized_groups=True),
    Recipe(size=3, passing=0.5, skew=0.0),
)
# These are for a gold that the others do not suit. "Those who took every course"
# needs few rows to pass.
RARE_RECIPES = (
    Recipe(size=2, passing=0.0, skew=0.5),
    Recipe(size=4, passing=0.1, skew=0.5),
    Recipe(size=3, passing=0.7, skew=0.0, single_rows=True),
)


class RowGenerator:
    """Draws tables column by column. Rows start as real ones, and the gold's columns vary."""

    def __init__(self, plan: Plan, recipe: Recipe, random: Random) -> None:
        self._plan = plan
        self._recipe = recipe
        self._random = random
        # A sort key that ignores its item, as a lambda would, in a third of the time.
        self._random_key = partial(next, iter(random.random, None))
        self._columns: dict[ColumnRef, list[Value]] = {}
        self._sizes: dict[str, int] = {}
        counts = [n.count for n in plan.needs.of(GroupSize) if 0 < n.count <= _MAX_GROUP_SIZE]
        self._group_size = random.choice(counts) if counts and recipe.sized_groups else 0
        self._grouped_by: dict[str, str] = {}
        """For each table that has groups of that size, the column that groups it."""
        self._limit = min(max((n.count for n in plan.needs.of(MoreRows)), default=0), _MAX_LIMIT)
        self._is_recursive = bool(plan.needs.of(DeepHierarchy))

    def fill(self, draft: Draft, names: Sequence[str]) -> Draft:
        """Add these tables to a draft. Their parents must be among them, or in the draft."""
        links = [link for link in self._plan.links if link.child in names]
        for link in links:
            for column in link.referred if link.parent in draft.tables else ():
                rows = draft.tables[link.parent]
                self._columns[link.parent, column] = [row[column] for row in rows]
        for name in names:
            self._sizes[name] = self._size(name) + len(self._plan.anchors[name])
            self._draw_table(name)
        for link in links:
            self._draw_link(link)
        made = {name: self._records(name) for name in names}
        return Draft(self._plan, self._random, draft.tables | made).repair(names)

    def _size(self, name: str) -> int:
        plan, random = self._plan, self._random
        size = self._recipe.size + random.randrange(3)
        if name not in plan.tables_needed:
            return size
        counted = plan.needs.columns(Use.REPEATING)
        if any(k.parent == name and (k.child, k.columns[0]) in counted for k in plan.links):
            size += self._group_size  # A group needs as many parents as it has distinct values.
        if name not in plan.gold_tables:
            return size + min(self._group_size, _MAX_LIMIT)
        filters = [found for (table, _), found in plan.sides.items() if table == name]
        size += max(map(len, filters), default=0)
        if self._limit > 1:
            size += self._limit
        groupable = [
            column
            for table, column in (*plan.needs.columns(Use.GROUPED), *self._joined(name))
            if table == name and (column,) not in plan.unique[name]
        ]
        if self._group_size and groupable:
            self._grouped_by[name] = random.choice([groupable[0], *groupable])
            return 3 * self._group_size + self._recipe.size // 2
        if groupable or filters:
            size += size * random.randint(1, 3) // 2
        return size + min(self._group_size, _MAX_LIMIT)

    def _joined(self, name: str) -> list[ColumnRef]:
        return [
            (name, link.columns[0])
            for link in self._plan.links
            if link.child == name and (name, link.columns[0]) in self._plan.reads
        ]

    def _draw_table(self, name: str) -> None:
        plan, size = self._plan, self._sizes[name]
        table = plan.facts.tables[name]
        edges = self._shuffled(table.rows[: table.edge_rows])
        others = [*edges[size // 2 :], *table.rows[table.edge_rows :]]
        real = self._shuffled([*edges[: size // 2], *self._shuffled(others)][:size])
        real = real[: 2 if self._recipe.alike else None]
        count = len(real)
        real = (real * (size // len(real) + 1))[:size] if real else []
        for position, column in enumerate(table.columns):
            place = name, column
            varies = place in plan.sides or (place in plan.reads and not self._recipe.whole_rows)
            is_single = self._recipe.single_rows and place in plan.needs.columns(Use.GROUPED)
            is_unique = is_single or (column,) in plan.unique[name]
            if is_unique and (place in plan.reads or varies or plan.facts.is_key(place)):
                values = self._unique_values(place, size)
            elif is_unique and count < size:
                values = table.columns[column].distinct(size)[:size]
            elif varies or not real or self._grouped_by.get(name) == column:
                values = self._repeating_values(place, size)
            else:
                values = [row[position] for row in real]
            if None in values and place not in plan.sides and not plan.may_be_null(place):
                own = table.columns[column].examples
                spare = [value for value in own if value not in values] or own
                values = [self._random.choice(spare) if v is None else v for v in values]
            self._columns[place] = self._anchored(place, values) if plan.anchors[name] else values

    def _anchored(self, place: ColumnRef, values: list[Value]) -> list[Value]:
        """Put the anchors in the first rows. A row that had an anchor's value swaps with it."""
        for row, anchor in enumerate(self._plan.anchors[place[0]][: len(values)]):
            if (value := anchor.get(place[1])) is not None:
                if value in values[row:]:
                    values[values.index(value, row)] = values[row]
                values[row] = value
        return values

    def _unique_values(self, place: ColumnRef, size: int) -> list[Value]:
        column, filters = self._plan.facts.column(place), self._plan.sides.get(place, [])
        planted = [self._random.choice(sides.passing) for sides in self._shuffled(filters)]
        planted += self._shuffled([v for sides in filters for v in sides.passing + sides.missing])
        # Few enough to choose from that unrelated ids collide, as they do in real tables.
        own = column.distinct(size + 1)
        own = own[: size + 4] if self._plan.facts.is_key(place) else own
        values = list(dict.fromkeys([*planted[: max(size - 1, 1)], *self._shuffled(own)]))[:size]
        if self._plan.may_be_null(place) and size > 2:
            values[-1] = None
        return values

    def _repeating_values(self, place: ColumnRef, size: int) -> list[Value]:
        plan, random = self._plan, self._random
        column, filters = plan.facts.column(place), plan.sides.get(place, [])
        in_key = any(place[1] in key for key in plan.facts.tables[place[0]].keys)
        own = self._shuffled(column.distinct(6 if in_key else 2))
        if self._grouped_by.get(place[0]) == place[1]:
            return self._in_groups([sides.passing[0] for sides in filters] + own, size)
        must_vary = any(place[1] in key for key in plan.unique[place[0]])
        is_counted = place in plan.needs.columns(Use.REPEATING)
        if self._group_size and (must_vary or is_counted) and not filters:
            # Give the group enough distinct values to cross its HAVING count.
            return (column.distinct(self._group_size + 1) * size)[:size]
        if place in plan.needs.columns(Use.SORTED) and place not in plan.needs.columns(Use.GROUPED):
            values = (own * size)[:size]
        else:
            varieties = [1, 2, 2, 3, 3, size // 2 + 1, size, size]
            variety = size if must_vary or filters else random.choice(varieties)
            own = own[: variety + self._limit]
            values = random.choices(own, self._weights(len(own), random.random() / 2), k=size)
        if place in plan.needs.columns(Use.PERIOD):
            # The same month in another year tells a month from a year and month.
            values = [(random.random() < 0.25 and years_later(v, -1)) or v for v in values]
        if plan.may_be_null(place):
            values = [None if random.random() < _NULL_SHARE else value for value in values]
        if filters:
            values = [self._filtered(filters, value) for value in values]
            once = {value for sides in filters if sides.once for value in sides.passing}
            others = [value for value in column.distinct(len(once) + 2) if value not in once]
            values = [random.choice(others) if value in once else value for value in values]
            for row, sides in enumerate(self._shuffled(filters)[: max(size - 1, 1)]):
                values[row] = random.choice(sides.passing)
        return values

    def _filtered(self, filters: Sequence[BoundaryValues], otherwise: Value) -> Value:
        sides = self._random.choice(filters)
        if self._random.random() < self._recipe.passing:
            return self._random.choice(sides.passing)
        if sides.missing and self._random.random() < 0.6:
            return self._random.choice(sides.missing)
        return otherwise

    def _draw_link(self, link: Link) -> None:
        plan, random = self._plan, self._random
        size = len(self._columns[link.child, link.columns[0]])
        referred = zip(*(self._columns[link.parent, c] for c in link.referred), strict=True)
        parents = [key for key in referred if None not in key]
        nothing = (None,) * len(link.columns)
        nullable = all(plan.may_be_null((link.child, column)) for column in link.columns)
        if not parents:
            return
        is_one_to_one = any(set(key) <= set(link.columns) for key in plan.unique[link.child])
        if is_one_to_one or self._recipe.single_rows:
            # Rows beyond the parents repeat a key, and are dropped for it.
            chosen = [key for key in parents if random.random() < 0.8] or parents
            keys = (chosen * size)[:size]
            if self._recipe.single_rows:
                self._sizes[link.child] = min(size, len(chosen))
        elif self._grouped_by.get(link.child) in link.columns:
            keys = self._in_groups(parents, size)
        elif link.child in self._grouped_by and random.random() < 0.7:
            # A group's rows take parents in turn, so none meets a parent twice. Taking them
            # from a few parents makes the groups share some.
            keys = (parents[: random.choice([self._group_size + 1, len(parents)])] * size)[:size]
        elif link.child == link.parent:
            keys = self._hierarchy(link, parents, size)
            nullable &= not self._is_recursive
        else:
            keys = random.choices(parents, self._weights(len(parents), self._recipe.skew), k=size)
            keys[0] = parents[0] if random.random() < self._recipe.passing else keys[0]
        if link in plan.optional:
            keys = self._with_orphans(link, keys, parents)
        if nullable:
            keys = [nothing if random.random() < _NULL_SHARE else key for key in keys]
        for column, values in zip(link.columns, zip(*keys, strict=True), strict=True):
            self._columns[link.child, column] = list(values)

    def _with_orphans(self, link: Link, keys: list[Row], parents: Sequence[Row]) -> list[Row]:
        """Make some rows refer to a parent that is not there."""
        own = self._plan.facts.column((link.child, link.columns[0])).distinct(len(parents) + 4)
        absent = [value for value in own if all(value != key[0] for key in parents)]
        random = self._random
        return [
            (random.choice(absent), *key[1:]) if random.random() < _ORPHAN_SHARE else key
            for key in keys
        ]

    def _hierarchy(self, link: Link, parents: Sequence[Row], size: int) -> list[Row]:
        """Refer each row to one above it, with no cycle. A recursive gold gets long chains."""
        random, is_deep = self._random, self._is_recursive
        order = self._shuffled(range(size)) if is_deep else list(range(size))
        own = list(zip(*(self._columns[link.parent, c] for c in link.referred), strict=True))
        has_root = all(self._plan.facts.column((link.child, c)).has_nulls for c in link.columns)
        keys = [(None,) * len(link.columns) if has_root else own[order[0]]] * size
        for depth, row in enumerate(order[1:], 1):
            above = depth - 1 if is_deep and random.random() < 0.8 else random.randrange(depth)
            keys[row] = own[order[above]]
        return keys

    def _in_groups(self, options: Sequence[T], size: int) -> list[T]:
        options = list(dict.fromkeys(options))
        counts = [self._group_size + 1, self._group_size, self._group_size - 1]
        if self._random.random() < 0.3:
            self._random.shuffle(counts)
        groups = [o for o, count in zip(options, counts, strict=False) for _ in range(count)]
        return groups + self._random.choices(options[3:] or options[:1], k=size - len(groups))

    def _records(self, name: str) -> list[Record]:
        table = self._plan.facts.tables[name]
        rows = zip(*[self._columns[name, column] for column in table.columns], strict=True)
        records = table.records(rows)[: self._sizes[name]]
        # An anchor's cell may be a foreign key, which has been drawn again since.
        for record, anchor in zip(records, self._plan.anchors[name], strict=False):
            record.update(anchor)
        return records

    @staticmethod
    def _weights(count: int, skew: float) -> list[float]:
        return [(1 - skew) ** row for row in range(count)]

    def _shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=self._random_key)
