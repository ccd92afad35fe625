"""The rules that a task's variants obey: which tables matter, how they link, what is unique."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice, product

from sql_env.server.engines.profile import sounds_like_key
from sql_env.server.engines.quoting import quote, quote_all, sql_literal
from sql_env.server.engines.result import QueryError, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.boundaries import BoundaryValues
from sql_env.server.grading.hidden.clues import Clues
from sql_env.server.grading.hidden.facts import Facts, Link, TableFacts
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.relations import Order, RowRule, Same, TableRules

Key = tuple[str, ...]

_STRAY_SHARE = 0.03
"""Real data has its errors, so columns that repeat in no more of the rows count as a key."""
_REPEATS_BY_CHANCE = 4
_MAX_PARTNERS = 40
_MAX_ANCHORS = 12


def evident_keys(
    table: TableFacts,
    used: Sequence[str],
    together: Sequence[Sequence[str]],
    may_repeat: Collection[str],
) -> list[Key]:
    """The declared keys, and those that the data shows.

    In a short table nearly any two columns are unique together. So a set counts if the gold treats
    it as one (`together`), or if it has a `used` column and would repeat were it left to chance.
    """
    keys = [*table.keys]
    keys += [(c,) for c, column in table.columns.items() if column.unique and c not in may_repeat]

    def is_new(columns: Key) -> bool:
        return not any(set(key) <= set(columns) for key in keys)

    repeating = [name for name, column in table.columns.items() if not column.unique]
    used = [name for name in used if name in repeating]
    sets = {tuple(sorted((a, b))) for a in used for b in repeating[:_MAX_PARTNERS] if a != b}
    triples = combinations(sorted(used), 3) if len(used) <= 6 else ()
    for columns in (*sorted(sets), *triples):
        if is_new(columns) and _could_be_key(table, columns):
            found = table.repeats(columns)
            is_rare = found.seen <= min(_STRAY_SHARE * found.rows, found.by_chance / 4)
            if is_rare and found.by_chance >= _REPEATS_BY_CHANCE:
                keys.append(columns)
    for columns in (tuple(sorted(set(columns))) for columns in together):
        if len(columns) > 1 and is_new(columns) and not any(c in may_repeat for c in columns):
            found = table.repeats(columns)
            if found.rows > 1 and found.seen <= _STRAY_SHARE * found.rows:
                keys.append(columns)
    return list(dict.fromkeys(keys))


def _could_be_key(table: TableFacts, columns: Key) -> bool:
    """A quick test: there must be about as many combinations as rows."""
    combinations = 1
    for name in columns:
        combinations *= len(table.columns[name].counts)
    return combinations >= 0.9 * min(sum(table.columns[name].counts) for name in columns) > 0


def anchors(
    facts: Facts,
    name: str,
    keys: Sequence[Key],
    literals: Mapping[ColumnRef, Sequence[Value]],
    clues: Clues,
    wording: Wording,
) -> Iterator[dict[str, Value]]:
    """Cells of a real row that stay together, since the task ties an id to a name.

    It does so if the gold picks the row by its name and the prompt states its id, or if the gold
    picks it by its id. A code in capitals, as FRA is for France, says what it stands for, and is
    tied too. A column that the gold shows is never tied, or the result would be fixed.
    """
    table = facts.tables[name]
    free = [key[0] for key in keys if len(key) == 1 and (name, key[0]) not in clues.shown]
    ids = [c for c in free if (c,) in table.keys or sounds_like_key(f"_{c}")]
    labels = [c for c in free if all(isinstance(v, str) for v in table.columns[c].values[:1])]
    labels = [c for c in labels if (name, c) not in literals]
    for key in keys:
        is_id = len(key) == 1 and (key in table.keys or sounds_like_key(f"_{key[0]}"))
        others = [c for c in dict.fromkeys(ids + labels if is_id else ids) if c not in key]
        has_codes = any(str(table.columns[c].values[:1]).isupper() for c in others)
        if not others or not (is_id or has_codes or wording.stated):
            continue
        for values in islice(product(*(literals.get((name, c), ()) for c in key)), _MAX_ANCHORS):
            picked = dict(zip(key, values, strict=True))
            tied = {
                column: value
                for column, value in _real_row(facts, table, picked, others).items()
                if str(value) in wording.stated
                or (is_id and column in labels and value)
                or (
                    column in ids and isinstance(value, str) and value.isalpha() and value.isupper()
                )
            }
            if tied:
                yield picked | tied


def _real_row(
    facts: Facts, table: TableFacts, picked: Mapping[str, Value], columns: Sequence[str]
) -> dict[str, Value]:
    """These columns of the one real row that has the picked values, if there is exactly one."""

    def real(name: str) -> str:
        return table.columns[name].name

    where = " AND ".join(f"{quote(real(c))} = {sql_literal(v)}" for c, v in picked.items())
    sql = f"SELECT {quote_all(map(real, columns))} FROM {quote(table.name)} WHERE {where} LIMIT 2"
    with suppress(QueryError):
        rows = facts.database.run_trusted(sql).rows
        if len(rows) == 1:
            return {c: v for c, v in zip(columns, rows[0], strict=True) if len(str(v)) < 100}
    return {}


_MAX_RELATIONS = 60


@dataclass(frozen=True, slots=True)
class Plan:
    """The facts of the database and the clues of the gold, weighed against each other."""

    facts: Facts
    clues: Clues
    reads: frozenset[ColumnRef]
    gold_tables: tuple[str, ...]
    needed: tuple[str, ...]
    """The gold's tables and those that they refer to. Only these affect the choice of variants."""
    links: tuple[Link, ...]
    """A link comes after any that fills the columns it refers to."""
    referred_to: frozenset[ColumnRef]
    parents_first: tuple[str, ...]
    """Every table, after those that it refers to."""
    sides: dict[ColumnRef, list[BoundaryValues]]
    """A filter on a foreign key is also one on its parent, where the values must first exist."""
    unique: dict[str, list[Key]]
    rules: dict[str, TableRules]
    bound_to: dict[str, set[str]]
    """For each table, itself and the parents whose cells its rules involve."""
    anchors: dict[str, list[dict[str, Value]]]
    """Cells of real rows that every variant has, in rows that no edit may change."""

    def weight(self, place: ColumnRef) -> tuple[bool, ...]:
        """How much a column matters. Of two cells that disagree, the lighter is changed."""
        return place in self.referred_to, place in self.sides, place in self.reads

    def is_a_name(self, place: ColumnRef, value: Value) -> bool:
        """Whether the gold uses this value to pick out one row, so that no second may have it."""
        return any(sides.once and sides.literal == value for sides in self.sides.get(place, ()))

    def anchor_of(self, table: str, cells: Mapping[str, Value]) -> Mapping[str, Value]:
        """The anchor whose id or name is among these cells. It is empty if there is none."""
        for anchor in self.anchors[table]:
            if any(cells.get(c) == v and (c,) in self.unique[table] for c, v in anchor.items()):
                return anchor
        return {}

    def may_be_null(self, place: ColumnRef) -> bool:
        """A gold that shows no thought for a column's NULLs is not trusted to be right on them."""
        if any(None in sides.passing for sides in self.sides.get(place, ())):
            return True
        is_safe = place not in self.reads or place in self.clues.null_aware
        return is_safe and self.facts.column(place).has_nulls


def make_plan(
    facts: Facts,
    rules: Mapping[str, TableRules],
    clues: Clues,
    wording: Wording,
    tables: Sequence[str],
    reads: Sequence[ColumnRef],
    loosened: Collection[ColumnRef],
) -> Plan:
    """`loosened` columns may do what the real ones never do: repeat, be NULL or break a rule."""
    if nulls := [found for found in clues.absent_nulls if found.mention.place in loosened]:
        clues = replace(clues, filters=clues.filters + nulls)
    links = _in_filling_order([*facts.links, *_joined_links(facts, clues)])
    sides = _sides_by_column(clues, links)
    kept = {
        name: _kept_rules(name, rules[name], clues, reads, sides, loosened) for name in facts.tables
    }

    needed = list(tables)
    for name in needed:  # grows as it goes
        others = [link.parent for link in links if link.child == name]
        others += [t.link.child for t in kept[name].tallies if (name, t.column) in reads]
        needed += [other for other in dict.fromkeys(others) if other not in needed]

    literals = {
        place: values
        for place, found in sides.items()
        if (values := [s.literal for s in found if s.literal is not None])
    }
    referred_to = {(link.parent, column) for link in links for column in link.referred}
    may_repeat = {*clues.repeating, *loosened} - referred_to
    extremes = set() if wording.asks_for_ties else clues.extremes - set(clues.grouped)
    unique, anchored = {}, {}
    for name, table in facts.tables.items():
        foreign = [column for link in links if link.child == name for column in link.columns]
        together = [_of(name, places) for places in clues.together]
        together.append(_full_name(table, _of(name, literals)))
        has_own_id = any(len(key) == 1 for key in table.keys)
        if not has_own_id or len(table.columns) <= len(foreign) + 1:  # It only pairs other rows.
            together.append(foreign)
        used = [c for c in (*_of(name, reads), *foreign) if (name, c) not in loosened]
        repeating = [*_of(name, may_repeat), *_unique_by_chance(facts, name)]
        unique[name] = evident_keys(table, used if name in tables else (), together, repeating)
        # The gold treats these as naming a row: it joins on them, or lists them without repeats.
        unique[name] += [
            (c,)
            for c, column in table.columns.items()
            if (c,) not in unique[name] and (name, c) not in loosened
            if ((name, c) in referred_to and 2 < len(column.counts) == sum(column.counts))
            or ((name, c) in clues.listed and len(column.counts) >= 0.9 * len(column.codes) >= 9)
        ]
        found = list(anchors(facts, name, unique[name], literals, clues, wording))
        anchored[name] = [row for n, row in enumerate(found) if not _overlaps(row, found[:n])]
        unique[name] += [(c,) for c in sorted(_of(name, extremes)) if (c,) not in unique[name]]
    return Plan(
        facts,
        clues,
        frozenset(reads),
        tuple(tables),
        tuple(needed),
        tuple(links),
        frozenset(referred_to),
        _parents_first(facts.tables, links),
        sides,
        unique,
        kept,
        {name: {name, *_parents_in(found)} for name, found in kept.items()},
        anchored,
    )


def _parents_first(tables: Collection[str], links: Sequence[Link]) -> tuple[str, ...]:
    parents = {name: {k.parent for k in links if k.child == name} - {name} for name in tables}
    ordered: dict[str, None] = {}
    while waiting := [name for name in tables if name not in ordered]:
        ready = [name for name in waiting if parents[name] <= ordered.keys()]
        ordered |= dict.fromkeys(ready or waiting[:1])  # A circle may be entered anywhere.
    return tuple(ordered)


def _parents_in(rules: TableRules) -> list[str]:
    return [link.parent for relation in rules.relations for link, _ in relation.fields if link]


def _of(name: str, places: Collection[ColumnRef]) -> list[str]:
    return [column for table, column in places if table == name]


def _full_name(table: TableFacts, picked: list[str]) -> list[str]:
    """Columns that the gold picks a row by, if they may be the parts of a name."""
    columns = [table.columns[name] for name in picked]
    is_varied = any(2 * len(column.counts) > len(column.codes) >= 8 for column in columns)
    return picked if is_varied else []


def _unique_by_chance(facts: Facts, name: str) -> list[str]:
    """Foreign keys with so few rows that none need repeat, though a parent may have many."""
    rows = len(facts.tables[name].rows)
    return [
        link.columns[0]
        for link in facts.links
        if link.child == name
        and rows * (rows - 1) < 3 * min(len(facts.tables[link.parent].rows), 10)
    ]


def _overlaps(row: Mapping[str, Value], others: Sequence[Mapping[str, Value]]) -> bool:
    return any(row.items() <= other.items() or other.items() <= row.items() for other in others)


def _sides_by_column(clues: Clues, links: Sequence[Link]) -> dict[ColumnRef, list[BoundaryValues]]:
    sides: dict[ColumnRef, dict[BoundaryValues, None]] = defaultdict(dict)
    for found in clues.filters:
        sides[found.mention.place][found.sides] = None
    for link in reversed(links):
        for column, referred in zip(link.columns, link.referred, strict=True):
            for own in list(sides.get((link.child, column), ())):
                if None not in own.passing:
                    sides[link.parent, referred][own] = None
    return {place: list(found) for place, found in sides.items()}


def _kept_rules(
    name: str,
    rules: TableRules,
    clues: Clues,
    reads: Collection[ColumnRef],
    filtered: Collection[ColumnRef],
    loosened: Collection[ColumnRef],
) -> TableRules:
    """A rule gives way where the gold asks about just what it would settle."""
    compared = [{m.left.place, m.right.place} for m in clues.matches]

    def is_asked(relation: RowRule) -> bool:
        places = {(link.parent if link else name, column) for link, column in relation.fields}
        is_comparison = isinstance(relation, (Order, Same))
        return (is_comparison and places in compared) or not places.isdisjoint(loosened)

    # A gold that looks in both columns of a pair does not count on its being there both ways.
    partners = [
        {other for pair in compared if (name, column) in pair for other in pair}
        for column in rules.mirrored or ()
    ]
    looks_both_ways = bool(partners and partners[0] & partners[1])
    # A wide table may have thousands. Rows start as real ones, so those on unread columns can go.
    relations = sorted(
        (relation for relation in rules.relations if not is_asked(relation)),
        key=lambda relation: not any((name, column) in reads for _, column in relation.fields),
    )
    return replace(
        rules,
        mirrored=None if looks_both_ways else rules.mirrored,
        relations=tuple(relations[:_MAX_RELATIONS]),
        dependencies=tuple(d for d in rules.dependencies if (name, d.dependent) not in loosened),
        tallies=tuple(t for t in rules.tallies if (name, t.column) not in filtered),
    )


def _joined_links(facts: Facts, clues: Clues) -> list[Link]:
    """Links that only the gold knows of."""
    parent_of: dict[ColumnRef, ColumnRef] = {
        (link.child, column): (link.parent, referred)
        for link in facts.links
        for column, referred in zip(link.columns, link.referred, strict=True)
    }

    def origin(place: ColumnRef) -> ColumnRef:
        seen = set()
        while place in parent_of and place not in seen:
            seen.add(place)
            place = parent_of[place]
        return min(seen) if place in seen else place

    def standing(place: ColumnRef) -> tuple[bool, bool, bool, ColumnRef]:
        return place in parent_of, facts.is_key(place), facts.column(place).unique, place

    links = []
    for pair in ((m.left.place, m.right.place) for m in clues.matches if m.operator == "="):
        if origin(pair[0]) != origin(pair[1]):
            child, parent = sorted(pair, key=standing)
            child = origin(child)
            if child not in parent_of:
                parent_of[child] = parent
                links.append(Link(child[0], (child[1],), parent[0], (parent[1],)))
    return links


def _in_filling_order(links: list[Link]) -> list[Link]:
    # Where links share a column, the widest is filled last, so that it is the one that holds.
    waiting, ordered = sorted(links, key=lambda link: len(link.columns)), []
    while waiting:
        unfilled = {(link.child, column) for link in waiting for column in link.columns}
        ready = [
            link
            for link in waiting
            if not any((link.parent, column) in unfilled for column in link.referred)
        ] or waiting[:1]  # a circle, which may be entered anywhere
        ordered += ready
        waiting = [link for link in waiting if link not in ready]
    return ordered
