"""A variant's rows while they are being made, the plan that they obey, and the repair loop."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import itemgetter
from random import Random
from typing import Generic, Self, TypeVar

from sql_env.server.engines.profile import Link
from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.boundaries import BoundaryValues
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.needs import Needs, Use

_PASSES = 3

Evidence = TypeVar("Evidence")
Key = tuple[str, ...]
Record = dict[str, Value]
"""A row by column name. It is replaced and never changed, so drafts can share it."""


@dataclass(frozen=True)
class Constraint(ABC, Generic[Evidence]):
    """Something true of one table of the real data, which its variants keep."""

    table: str

    @classmethod
    @abstractmethod
    def learn(cls, evidence: Evidence) -> Iterator[Self]:
        """Yield the constraints of this kind that the evidence shows."""

    @abstractmethod
    def holds(self, draft: "Draft") -> Iterator[bool]:
        """Say of each of the table's rows, in order, whether it obeys."""

    def repair(self, draft: "Draft") -> None:
        """Make the rows obey. Unless a kind knows how to change them, the others are dropped."""
        draft.drop_violations(self)

    @cached_property
    def tables(self) -> set[str]:
        """The tables in which an edit may break the constraint."""
        return {self.table}


@dataclass(frozen=True, slots=True)
class Plan:
    """The constraints that one task's variants keep, and the rows that its gold needs."""

    facts: Facts
    needs: Needs
    reads: frozenset[ColumnRef]
    gold_tables: tuple[str, ...]
    tables_needed: tuple[str, ...]
    """The gold's tables and those that they refer to. Only these affect the choice of variants."""
    links: tuple[Link, ...]
    """A link comes after any that fills the columns it refers to."""
    optional: frozenset[Link]
    """The links through which a row may refer to a parent that is not there."""
    referred_to: frozenset[ColumnRef]
    parents_first: tuple[str, ...]
    """Every table, after those that it refers to."""
    sides: dict[ColumnRef, list[BoundaryValues]]
    """A filter on a foreign key is also one on its parent, where the values must first exist."""
    unique: dict[str, list[Key]]
    anchors: dict[str, list[dict[str, Value]]]
    """Cells of real rows that every variant has, in rows that no edit may change."""
    relations: Mapping[str, Sequence[Constraint]]
    bound_to: dict[str, set[str]]
    """For each table, itself and the parents whose cells its relations involve."""
    references: Sequence[Constraint]
    """One for each of `links`."""
    final_checks: Mapping[str, Sequence[Constraint]]
    """A row that breaks one of these, once the others are repaired, is dropped."""
    totals: Mapping[str, Sequence[Constraint]]

    def foreign_keys(self) -> set[ColumnRef]:
        """Give the columns that refer to a parent."""
        return {(link.child, column) for link in self.links for column in link.columns}

    def weight(self, place: ColumnRef) -> tuple[bool, ...]:
        """How much a column matters. Of two cells that disagree, the lighter is changed."""
        return place in self.referred_to, place in self.sides, place in self.reads

    def is_a_name(self, place: ColumnRef, value: Value) -> bool:
        """Whether the gold uses this value to pick out one row, so that no second may have it."""
        return place in self.sides and any(s.once and s.literal == value for s in self.sides[place])

    def anchor_of(self, table: str, cells: Mapping[str, Value]) -> Mapping[str, Value]:
        """Find the anchor whose id or name is among these cells, or else give an empty one."""
        for anchor in self.anchors[table]:
            if any(cells.get(c) == v and (c,) in self.unique[table] for c, v in anchor.items()):
                return anchor
        return {}

    def may_be_null(self, place: ColumnRef) -> bool:
        """Allow NULLs in a column that the gold reads only if it shows that it expects them."""
        if place in self.sides and any(None in sides.passing for sides in self.sides[place]):
            return True
        return self.facts.column(place).has_nulls and (
            place not in self.reads or place in self.needs.columns(Use.NULL_AWARE)
        )


class Draft:
    """A candidate variant. Edits may break its constraints, until `repair` is called."""

    def __init__(self, plan: Plan, random: Random, tables: dict[str, list[Record]]) -> None:
        self.plan = plan
        self.random = random
        self.tables = tables
        self.edited: set[str] = set()
        self.has_moved_parent = False
        """A row was repaired by changing its parent, which must then be checked again."""
        self.kept: ColumnRef | None = None
        """The column that the last repair had to leave as it was."""
        self.settled: set[ColumnRef] = set()
        """Columns that were just set to obey a declared rule, which no mined one should undo."""

    def copy(self) -> "Draft":
        copy = Draft(self.plan, self.random, {t: list(rows) for t, rows in self.tables.items()})
        copy.edited = set(self.edited)
        return copy

    def rows(self) -> dict[str, list[Row]]:
        return {t: list(map(tuple, map(dict.values, rows))) for t, rows in self.tables.items()}

    def put(self, table: str, row: int, column: str, value: Value) -> None:
        """Set one cell. If that value must be unique, the row that had it takes the old one."""
        rows = self.tables[table]
        old = rows[row][column]
        if old == value or self._is_anchor(table, rows[row], column):
            return
        self.edited.add(table)
        if value is not None and (column,) in self.plan.unique[table]:
            for other, record in enumerate(rows):
                if record[column] == value:
                    if not self._is_anchor(table, record, column):
                        rows[other], rows[row] = record | {column: old}, rows[row] | {column: value}
                    return
        rows[row] = rows[row] | {column: value}
        for link in self.plan.links:
            if (link.parent, link.referred) == (table, (column,)) and link.child in self.tables:
                self.edited.add(link.child)
                self.tables[link.child][:] = [
                    child | {link.columns[0]: value} if child[link.columns[0]] == old else child
                    for child in self.tables[link.child]
                ]

    def _is_anchor(self, table: str, record: Record, column: str) -> bool:
        return any(column in a and a.items() <= record.items() for a in self.plan.anchors[table])

    def add(self, table: str, template: Record, changes: Mapping[str, Value]) -> Record:
        """Add a row like another. Beside these changes, it differs only where it must be unique."""
        plan, rows = self.plan, self.tables[table]
        changes = {**plan.anchor_of(table, changes), **changes}
        record = {**template, **changes}
        for column in record:
            if column not in changes and plan.is_a_name((table, column), record[column]):
                record[column] = self.new_value((table, column))
        for key in plan.unique[table]:
            free = [column for column in key if column not in changes]
            taken = set(keys_of(rows, key) if free else ())
            if cells_of(record, key) in taken and None not in cells_of(record, key):
                column = min(free, key=lambda column: plan.weight((table, column)))
                record[column] = self._unused((table, column), record, key, taken)
        rows.append(record)
        self.edited.add(table)
        return record

    def _unused(self, place: ColumnRef, record: Record, key: Key, taken: Collection[Row]) -> Value:
        plan = self.plan
        parents = [
            row[link.referred[0]]
            for link in plan.links
            if (link.child, link.columns) == (place[0], place[1:])
            for row in self.tables[link.parent]
        ]
        asked = {sides.literal for sides in plan.sides.get(place, ())}
        own = plan.facts.column(place).distinct(len(taken) + len(asked) + 1)
        start = self.random.randrange(len(own))
        options = (*parents, *own[start:], *own[:start])
        return next(
            value
            for value in options
            if value not in asked and cells_of(record | {place[1]: value}, key) not in taken
        )

    def new_value(self, place: ColumnRef, avoid: Collection[Value] = ()) -> Value:
        """A value that the column does not hold yet."""
        taken = {*keys_of(self.tables[place[0]], place[1:]), *zip(avoid)}
        return self._unused(place, {}, place[1:], taken)

    def weight(self, place: ColumnRef) -> tuple[bool, ...]:
        """Give the plan's weight of a column, except that those being kept outweigh all."""
        return place == self.kept, place in self.settled, *self.plan.weight(place)

    def repair(self, tables: Collection[str] = (), keep: ColumnRef | None = None) -> Self:
        """Restore the constraints of these tables and of any that were edited, in place.

        Where two cells disagree, the one that matters less to the gold changes, and never `keep`.
        """
        plan, self.kept = self.plan, keep
        self.edited.update(tables)
        for _ in range(_PASSES):
            self.has_moved_parent = False
            for name in plan.parents_first:
                if name in self.tables and not self.edited.isdisjoint(plan.bound_to[name]):
                    self.repair_relations(name)
            if not self.has_moved_parent:
                break
        for reference in reversed(plan.references):
            if reference.table in self.edited:
                self._enforce(reference)
        for name in self.edited:
            for constraint in plan.final_checks[name]:
                self.drop_violations(constraint)
        self.drop_orphans(self.edited)
        for name in self.tables:
            for total in plan.totals[name]:
                self._enforce(total)
        self.edited.clear()
        return self

    def repair_relations(self, table: str) -> None:
        self.edited.add(table)
        for relation in self.plan.relations[table]:
            self._enforce(relation)

    def _enforce(self, constraint: Constraint) -> None:
        if constraint.tables <= self.tables.keys() and not all(constraint.holds(self)):
            constraint.repair(self)

    def drop_violations(self, constraint: Constraint) -> bool:
        """Drop the rows that break a constraint, and say whether there were any."""
        rows = self.tables[constraint.table]
        self.tables[constraint.table] = kept = list(compress(rows, constraint.holds(self)))
        return len(kept) < len(rows)

    def drop_orphans(self, changed: Collection[str]) -> None:
        """Drop rows that refer to nothing, now that these tables have changed."""
        references = [each for each in self.plan.references if each.tables <= self.tables.keys()]
        while changed:
            affected = [each for each in references if not each.tables.isdisjoint(changed)]
            changed = {each.table for each in affected if self.drop_violations(each)}


def cells_of(record: Mapping[str, Value], columns: Sequence[str]) -> Row:
    if len(columns) == 1:  # Most keys have one column, and this is the generator's inner loop.
        return (record[columns[0]],)
    return tuple([record[column] for column in columns])


def keys_of(records: Sequence[Record], columns: Sequence[str]) -> Iterator[Row]:
    """Give `cells_of` each record, without a call for each."""
    cells = map(itemgetter(*columns), records)
    return zip(cells) if len(columns) == 1 else cells
