"""Make the rows of one candidate variant."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.boundaries import BoundaryValues
from sql_env.server.grading.hidden.cells import years_later
from sql_env.server.grading.hidden.constraints import Plan
from sql_env.server.grading.hidden.draft import Draft, Record, settle
from sql_env.server.grading.hidden.facts import Link, distinct, some

T = TypeVar("T")

_NULL_SHARE = 0.15
_MAX_CROWD = 500
_MAX_LIMIT = 20


@dataclass(frozen=True, slots=True)
class Recipe:
    """How one candidate differs from the next."""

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
    lonely: bool = False
    """Make groups of one row, for a gold that shows a column that it does not group by."""
    crowded: bool = False
    """Make groups just above, at and below a count that the gold compares with."""


RECIPES = (
    Recipe(size=6, passing=0.55, skew=0.3),
    Recipe(size=5, passing=0.7, skew=0.4, crowded=True),
    Recipe(size=8, passing=0.45, skew=0.2),
    Recipe(size=3, passing=0.6, skew=0.4),
    Recipe(size=6, passing=0.9, skew=0.5, crowded=True),
    Recipe(size=7, passing=0.35, skew=0.15),
    Recipe(size=5, passing=0.6, skew=0.3, whole_rows=True),
    Recipe(size=4, passing=1.0, skew=0.7, crowded=True),
    Recipe(size=1, passing=0.8, skew=0.0, whole_rows=True),
    Recipe(size=4, passing=0.7, skew=0.0, alike=True),
    Recipe(size=5, passing=0.9, skew=0.1, alike=True, crowded=True),
    Recipe(size=3, passing=0.5, skew=0.0),
)
# For a gold that the others do not suit. "Those who took every course" needs few rows to pass.
RARE_RECIPES = (
    Recipe(size=2, passing=0.0, skew=0.5),
    Recipe(size=4, passing=0.1, skew=0.5),
    Recipe(size=3, passing=0.7, skew=0.0, lonely=True),
)


class RowGenerator:
    """Tables are dealt column by column. Rows start as real ones, and the gold's columns vary."""

    def __init__(self, plan: Plan, recipe: Recipe, random: Random) -> None:
        self._plan = plan
        self._recipe = recipe
        self._random = random
        self._columns: dict[ColumnRef, list[Value]] = {}
        self._sizes: dict[str, int] = {}
        counts = [count for count in plan.clues.counts if 0 < count <= _MAX_CROWD]
        self._crowd = random.choice(counts) if counts and recipe.crowded else 0
        self._crowded: dict[str, str] = {}

    def fill(self, draft: Draft, names: Sequence[str]) -> Draft:
        """The draft with these tables too. Any that they refer to is among them, or in it."""
        links = [link for link in self._plan.links if link.child in names]
        for link in links:
            for column in link.referred if link.parent in draft.tables else ():
                rows = draft.tables[link.parent]
                self._columns[link.parent, column] = [row[column] for row in rows]
        for name in names:
            self._sizes[name] = self._size(name) + len(self._plan.anchors[name])
            self._deal_table(name)
        for link in links:
            self._deal_link(link)
        made = {name: self._records(name) for name in names}
        return settle(Draft(self._plan, self._random, draft.tables | made), names)

    def _size(self, name: str) -> int:
        plan, random = self._plan, self._random
        size = self._recipe.size + random.randrange(3)
        if name not in plan.needed:
            return size
        if name not in plan.gold_tables:
            return size + min(self._crowd, _MAX_LIMIT)
        filters = [found for (table, _), found in plan.sides.items() if table == name]
        size += max(map(len, filters), default=0)
        if plan.clues.limit > 1:
            size += min(plan.clues.limit, _MAX_LIMIT)
        groupable = [
            column
            for table, column in (*plan.clues.grouped, *self._joined(name))
            if table == name and (column,) not in plan.unique[name]
        ]
        if self._crowd and groupable:
            self._crowded[name] = random.choice([groupable[0], *groupable])
            return 3 * self._crowd + self._recipe.size // 2
        if groupable or filters:
            size += size * random.randint(1, 3) // 2
        return size + min(self._crowd, _MAX_LIMIT)

    def _joined(self, name: str) -> list[ColumnRef]:
        return [
            (name, link.columns[0])
            for link in self._plan.links
            if link.child == name and (name, link.columns[0]) in self._plan.reads
        ]

    def _deal_table(self, name: str) -> None:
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
            is_lonely = self._recipe.lonely and place in plan.clues.grouped
            is_unique = is_lonely or (column,) in plan.unique[name]
            if is_unique and (place in plan.reads or varies or plan.facts.is_key(place)):
                values = self._unique_values(place, size)
            elif is_unique and count < size:
                values = distinct(table.columns[column], size)[:size]
            elif varies or not real or self._crowded.get(name) == column:
                values = self._repeating_values(place, size)
            else:
                values = [row[position] for row in real]
            if None in values and place not in plan.sides and not plan.may_be_null(place):
                own = some(table.columns[column])
                spare = [value for value in own if value not in values] or own
                values = [self._random.choice(spare) if v is None else v for v in values]
            self._columns[place] = self._anchored(place, values)

    def _anchored(self, place: ColumnRef, values: list[Value]) -> list[Value]:
        """The first rows are the anchors. A row that had an anchor's value gets the one it left."""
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
        own = distinct(column, size + 1)
        own = own[: size + 4] if self._plan.facts.is_key(place) else own
        values = list(dict.fromkeys([*planted[: max(size - 1, 1)], *self._shuffled(own)]))[:size]
        if self._plan.may_be_null(place) and size > 2:
            values[-1] = None
        return values

    def _repeating_values(self, place: ColumnRef, size: int) -> list[Value]:
        plan, random = self._plan, self._random
        column, filters = plan.facts.column(place), plan.sides.get(place, [])
        in_key = any(place[1] in key for key in plan.facts.tables[place[0]].keys)
        own = self._shuffled(distinct(column, 6 if in_key else 2))
        if self._crowded.get(place[0]) == place[1]:
            return self._in_crowds([sides.passing[0] for sides in filters] + own, size)
        must_vary = any(place[1] in key for key in plan.unique[place[0]])
        if self._crowd and (must_vary or place in plan.clues.repeating) and not filters:
            # A crowd is to have that many different values too.
            return (distinct(column, self._crowd + 1) * size)[:size]
        if place in plan.clues.sorted and place not in plan.clues.grouped:
            values = (own * size)[:size]
        else:
            variety = (
                size
                if must_vary or filters
                else random.choice([1, 2, 2, 3, 3, size // 2 + 1, size, size])
            )
            own = own[: variety + min(plan.clues.limit, _MAX_LIMIT)]
            values = random.choices(own, self._weights(len(own), random.random() / 2), k=size)
        if place in plan.clues.periods:
            # The same month in another year tells a month from a year and month.
            values = [(random.random() < 0.25 and years_later(v, -1)) or v for v in values]
        if plan.may_be_null(place):
            values = [None if random.random() < _NULL_SHARE else value for value in values]
        if filters:
            values = [self._filtered(filters, value) for value in values]
            once = {value for sides in filters if sides.once for value in sides.passing}
            others = [value for value in distinct(column, len(once) + 2) if value not in once]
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

    def _deal_link(self, link: Link) -> None:
        plan, random = self._plan, self._random
        size = len(self._columns[link.child, link.columns[0]])
        referred = zip(*(self._columns[link.parent, c] for c in link.referred), strict=True)
        parents = [key for key in referred if None not in key]
        nothing = (None,) * len(link.columns)
        nullable = all(plan.may_be_null((link.child, column)) for column in link.columns)
        if not parents:
            return
        if self._recipe.lonely or any(
            set(key) <= set(link.columns) for key in plan.unique[link.child]
        ):
            # One to one. Rows beyond the parents repeat a key, and are dropped for it.
            chosen = [key for key in parents if random.random() < 0.8] or parents
            keys = (chosen * size)[:size]
            if self._recipe.lonely:
                self._sizes[link.child] = min(size, len(chosen))
        elif self._crowded.get(link.child) in link.columns:
            keys = self._in_crowds(parents, size)
        elif link.child in self._crowded and random.random() < 0.7:
            # A group's rows take parents in turn, so none meets a parent twice. Taking them
            # from a few parents makes the groups share some.
            keys = (parents[: random.choice([self._crowd + 1, len(parents)])] * size)[:size]
        elif link.child == link.parent:
            keys = self._hierarchy(link, parents, size)
            nullable &= not plan.clues.is_recursive
        else:
            keys = random.choices(parents, self._weights(len(parents), self._recipe.skew), k=size)
            keys[0] = parents[0] if random.random() < self._recipe.passing else keys[0]
        if nullable:
            keys = [nothing if random.random() < _NULL_SHARE else key for key in keys]
        for column, values in zip(link.columns, zip(*keys, strict=True), strict=True):
            self._columns[link.child, column] = list(values)

    def _hierarchy(self, link: Link, parents: Sequence[Row], size: int) -> list[Row]:
        """A row refers to one above it, so a recursive query ends. For one, the chains are long."""
        random, is_deep = self._random, self._plan.clues.is_recursive
        order = self._shuffled(range(size)) if is_deep else list(range(size))
        own = list(zip(*(self._columns[link.parent, c] for c in link.referred), strict=True))
        has_root = all(self._plan.facts.column((link.child, c)).has_nulls for c in link.columns)
        keys = [(None,) * len(link.columns) if has_root else own[order[0]]] * size
        for depth, row in enumerate(order[1:], 1):
            above = depth - 1 if is_deep and random.random() < 0.8 else random.randrange(depth)
            keys[row] = own[order[above]]
        return keys

    def _in_crowds(self, options: Sequence[T], size: int) -> list[T]:
        options = list(dict.fromkeys(options))
        counts = [self._crowd + 1, self._crowd, self._crowd - 1]
        if self._random.random() < 0.3:
            self._random.shuffle(counts)
        crowds = [o for o, count in zip(options, counts, strict=False) for _ in range(count)]
        return crowds + self._random.choices(options[3:] or options[:1], k=size - len(crowds))

    def _records(self, name: str) -> list[Record]:
        columns = list(self._plan.facts.tables[name].columns)
        rows = zip(*(self._columns[name, column] for column in columns), strict=True)
        records = [dict(zip(columns, row, strict=True)) for row in rows][: self._sizes[name]]
        # An anchor's cell may be a foreign key, which has been dealt again since.
        for record, anchor in zip(records, self._plan.anchors[name], strict=False):
            record.update(anchor)
        return records

    @staticmethod
    def _weights(count: int, skew: float) -> list[float]:
        return [(1 - skew) ** row for row in range(count)]

    def _shuffled(self, items: Sequence[T]) -> list[T]:
        random = self._random.random
        return sorted(items, key=lambda _: random())
