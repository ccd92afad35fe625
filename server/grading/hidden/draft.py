"""A variant's rows while they are being made, and mending them after an edit."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from random import Random

from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.constraints import Key, Plan
from sql_env.server.grading.hidden.facts import Link, distinct
from sql_env.server.grading.hidden.relations import Dependency, Order, RowRule, StoredTotal

Record = dict[str, Value]
"""A row by column name. It is replaced and never changed, so drafts can share it."""


def cells_of(record: Mapping[str, Value], columns: Sequence[str]) -> Row:
    if len(columns) == 1:  # Most keys have one column, and this is the generator's inner loop.
        return (record[columns[0]],)
    return tuple([record[column] for column in columns])


class Draft:
    """Edits may break the plan's rules. `mending.settle` then mends the rows, or drops them."""

    def __init__(self, plan: Plan, random: Random, tables: dict[str, list[Record]]) -> None:
        self.plan = plan
        self.random = random
        self.tables = tables
        self.edited: set[str] = set()

    def copy(self) -> "Draft":
        copy = Draft(self.plan, self.random, {t: list(rows) for t, rows in self.tables.items()})
        copy.edited = set(self.edited)
        return copy

    @property
    def links(self) -> list[Link]:
        """The plan's links between the tables that are made so far."""
        return [k for k in self.plan.links if k.child in self.tables and k.parent in self.tables]

    def rows(self) -> dict[str, list[Row]]:
        return {t: [tuple(row.values()) for row in rows] for t, rows in self.tables.items()}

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
            taken = {cells_of(row, key) for row in rows}
            if free and cells_of(record, key) in taken and None not in cells_of(record, key):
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
        own = distinct(plan.facts.column(place), len(taken) + len(asked) + 1)
        start = self.random.randrange(len(own))
        options = (*parents, *own[start:], *own[:start])
        return next(
            value
            for value in options
            if value not in asked and cells_of(record | {place[1]: value}, key) not in taken
        )

    def new_value(self, place: ColumnRef, avoid: Collection[Value] = ()) -> Value:
        """A value that the column does not hold yet."""
        taken = {(row[place[1]],) for row in self.tables[place[0]]} | {(v,) for v in avoid}
        return self._unused(place, {}, place[1:], taken)


_PASSES = 3


def settle(draft: Draft, names: Collection[str] = (), keep: ColumnRef | None = None) -> Draft:
    """Mend these tables and any that were edited, in place.

    Where two cells disagree, the one that matters less to the gold gives way, and never `keep`.
    """
    plan, mender = draft.plan, _Mender(draft, keep)
    draft.edited.update(names)
    for _ in range(_PASSES):  # Mending a row may move a cell of its parent.
        mender.moved_parent = False
        for name in plan.parents_first:
            if name in draft.tables and not draft.edited.isdisjoint(plan.bound_to[name]):
                mender.mend(name)
        if not mender.moved_parent:
            break
    for link in reversed(draft.links):
        if link.child in draft.edited:
            mender.add_parents(link)
    for name in plan.parents_first:
        if name in draft.edited:
            _drop_repeats(draft, name)
    drop_orphans(draft, draft.edited)
    for name in draft.tables:
        for tally in plan.rules[name].tallies:
            if tally.link.child in draft.tables:
                _count(draft, tally)
    draft.edited.clear()
    return draft


class _Mender:
    def __init__(self, draft: Draft, keep: ColumnRef | None) -> None:
        self._draft = draft
        self._plan = draft.plan
        self._keep = keep
        self._parent_rows: dict[Link, dict[Row, int]] = {}
        self.moved_parent = False

    def _weight(self, place: ColumnRef) -> tuple[bool, ...]:
        return place == self._keep, *self._plan.weight(place)

    def mend(self, name: str) -> None:
        draft, rules = self._draft, self._plan.rules[name]
        draft.edited.add(name)
        for dependency in rules.dependencies:
            self._follow(name, dependency)
        if rules.relations:
            self._parent_rows = {
                link: {
                    cells_of(r, link.referred): n for n, r in enumerate(draft.tables[link.parent])
                }
                for link in {link for rule in rules.relations for link, _ in rule.fields if link}
            }
            mended = [self._mended(name, row) for row in draft.tables[name]]
            draft.tables[name] = [row for row in mended if row is not None]
        if rules.mirrored:
            first, second = rules.mirrored
            pairs = {(row[first], row[second]): row for row in draft.tables[name]}
            for (a, b), row in pairs.items():
                if (b, a) not in pairs:
                    draft.add(name, row, {first: b, second: a})

    def _follow(self, name: str, dependency: Dependency) -> None:
        """Make one column follow another. If it is the one that matters, the other follows it."""
        draft, source, dependent = self._draft, dependency.source, dependency.dependent
        if (name, dependent) in self._plan.referred_to:
            return
        source_yields = self._weight((name, source)) < self._weight((name, dependent))
        known, rows = dict(dependency.pairs), draft.tables[name]
        for n, row in enumerate(rows):
            own = row[dependent]
            if row[source] is None or known.setdefault(row[source], own) == own:
                continue
            if source_yields:
                options = [key for key, value in known.items() if value == own]
                value = (
                    draft.random.choice(options)
                    if options
                    else draft.new_value((name, source), known)
                )
                if known.setdefault(value, own) == own:
                    rows[n] = row | {source: value}
                    continue
            rows[n] = row | {dependent: known[row[source]]}

    def _mended(self, name: str, record: Record) -> Record | None:
        """The row, changed as little as it takes to obey every relation. None if it cannot."""
        for _ in range(_PASSES):
            before = record
            for relation in self._plan.rules[name].relations:
                values = [
                    record[column] if link is None else self._parent(record, link).get(column)
                    for link, column in relation.fields
                ]
                if not relation.is_kept(values):
                    mended = self._obeying(name, record, relation, values)
                    if mended is None:
                        return None
                    record = mended
            if record is before:
                return record
        return None

    def _parent(self, record: Record, link: Link) -> Record:
        number = self._parent_rows[link].get(cells_of(record, link.columns))
        return {} if number is None else self._draft.tables[link.parent][number]

    def _obeying(
        self, name: str, record: Record, relation: RowRule, values: list[Value]
    ) -> Record | None:
        """Change the lightest cell that can make the relation hold.

        A parent's cell is changed only to restore an order, which its other children then keep.
        """
        draft, random = self._draft, self._draft.random
        options = [
            (self._weight(place), link is not None, random.random(), at, place)
            for at, (link, column) in enumerate(relation.fields)
            if link is None or (isinstance(relation, Order) and link.parent != name)
            if (place := (link.parent if link else name, column)) not in self._plan.referred_to
        ]
        for *_, at, place in sorted(options):
            offered = relation.mends(values, at, self._plan.facts.column(place))
            fitting = [v for v in offered if relation.is_kept([*values[:at], v, *values[at + 1 :]])]
            if not fitting:
                continue
            change = {place[1]: random.choice(fitting)}
            if (link := relation.fields[at][0]) is None:
                return record | change
            rows, number = (
                draft.tables[link.parent],
                self._parent_rows[link][cells_of(record, link.columns)],
            )
            rows[number] = rows[number] | change
            draft.edited.add(link.parent)
            self.moved_parent = True
            return record
        return None

    def add_parents(self, link: Link) -> None:
        """Give a parent to each row that refers to one that is not there."""
        draft = self._draft
        parents = list(draft.tables[link.parent])
        keys = dict.fromkeys(cells_of(row, link.columns) for row in draft.tables[link.child])
        known = {cells_of(row, link.referred) for row in parents}
        missing = [key for key in keys if key not in known and None not in key] if parents else []
        for key in missing:
            changes = dict(zip(link.referred, key, strict=True))
            draft.add(link.parent, draft.random.choice(parents), changes)
        if missing:
            self.mend(link.parent)
            self.mend(link.child)


def _drop_repeats(draft: Draft, name: str) -> None:
    rows = draft.tables[name]
    if draft.plan.anchors[name]:  # No other row may take an anchor's id or name.
        rows = [row for row in rows if draft.plan.anchor_of(name, row).items() <= row.items()]
    for key in draft.plan.unique[name]:
        first: dict[Row | int, Record] = {}
        for number, row in enumerate(rows):
            values = cells_of(row, key)
            first.setdefault(number if None in values else values, row)  # NULLs may repeat.
        rows = list(first.values())
    if mirrored := draft.plan.rules[name].mirrored:
        pairs = {cells_of(row, mirrored) for row in rows}
        rows = [row for row in rows if cells_of(row, mirrored[::-1]) in pairs]
    draft.tables[name] = rows


def drop_orphans(draft: Draft, changed: Collection[str]) -> None:
    """Drop rows that refer to nothing, now that these tables have changed."""
    links = draft.links
    while changed:
        affected = [link for link in links if link.child in changed or link.parent in changed]
        shrunk = set()
        for link in affected:
            rows = draft.tables[link.child]
            known = _keys_of_parents(draft, link)
            kept = [r for r in rows if (key := cells_of(r, link.columns)) in known or None in key]
            if len(kept) < len(rows):
                draft.tables[link.child] = kept
                shrunk.add(link.child)
        changed = shrunk


def _keys_of_parents(draft: Draft, link: Link) -> set[Row]:
    """In a hierarchy, only rows that lead up to a root count, so that a recursive query ends."""
    rows = draft.tables[link.parent]
    if link.parent != link.child:
        return {cells_of(row, link.referred) for row in rows}
    above = {cells_of(row, link.referred): cells_of(row, link.columns) for row in rows}
    has_nulls = all(draft.plan.facts.column((link.child, c)).has_nulls for c in link.columns)
    rooted = {key for key, up in above.items() if None in up or (up == key and not has_nulls)}
    while below := {key for key, up in above.items() if up in rooted} - rooted:
        rooted |= below
    return rooted


def _count(draft: Draft, tally: StoredTotal) -> None:
    link = tally.link
    totals: dict[Row, float] = defaultdict(int)
    for row in draft.tables[link.child]:
        amount = 1 if tally.summed is None else row[tally.summed]
        totals[cells_of(row, link.columns)] += amount if isinstance(amount, (int, float)) else 0
    draft.tables[link.parent] = [
        row | {tally.column: round(totals[cells_of(row, link.referred)], 8)}
        for row in draft.tables[link.parent]
    ]
