"""Keys, links and anchors, and the plan of which constraints one task's variants keep.

What is unique is decided here alone: by `looks_unique` for a column, and by `Unique` for a task.

- Links are the declared foreign keys, the gold's joins, and columns whose values all occur in
  another table's unique column. Orphans occur only where 5% to 95% of the real rows are orphans,
  or where some are and the gold looks for them.
- A column that the gold reads gets NULLs only if the gold expects them: `age` may be NULL for
  `avg(age)`, `age IS NULL` or an outer join, but not for `ORDER BY age`.
- If the gold's result never varies, the columns that it reads lose all their rules.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, filterfalse, islice, product
from math import prod
from typing import Self

from sql_env.server.engines.lexer import quote, quote_all, sql_literal
from sql_env.server.engines.profile import Link, plain_name, sounds_like_key
from sql_env.server.engines.result import QueryError, Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.boundaries import BoundaryValues
from sql_env.server.grading.hidden.cells import position
from sql_env.server.grading.hidden.draft import Constraint, Draft, Key, Plan, Record, keys_of
from sql_env.server.grading.hidden.facts import ColumnFacts, Facts, TableFacts
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.needs import AbsentNull, ColumnUse, Filter, Match, Needs, Use
from sql_env.server.grading.hidden.relations import Dependency, Mirror, StoredTotal, TableRules
from sql_env.server.grading.hidden.row_rules import Order, RowRule, RowRules, Same

STRAY_SHARE = 0.03
"""Real data has its errors, so columns that repeat in no more of the rows count as a key."""
_REPEATS_BY_CHANCE = 4
_MAX_PARTNERS = 40
_MAX_ANCHORS = 12
_MAX_ROW_RULES = 60
MANY_ROWS = 30
_ORPHAN_SHARES = 0.05, 0.95
"""With fewer orphans than this they are slips, and with more the two columns are spelt apart."""
_KIND = re.compile(
    "type|kind|status|state|categor|genre|class|gender|sex|colou?r|city|country|region|nationality",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TaskEvidence:
    """What a task's constraints are learnt from: the real data, the gold and the wording."""

    facts: Facts
    rules: Mapping[str, TableRules]
    needs: Needs
    wording: Wording
    tables: Sequence[str]
    """The tables that the gold reads."""
    reads: Sequence[ColumnRef]
    loosened: Collection[ColumnRef] = ()
    """These columns may do what the real ones never do: repeat, be NULL or break a rule."""

    def loosening(self, places: Collection[ColumnRef]) -> Self:
        """Loosen these columns, which turns the gold's tests for NULL in them into filters."""
        absent = (need.filter for need in self.needs.of(AbsentNull))
        filters = [found for found in absent if found.mention.place in places]
        return replace(self, needs=Needs([*self.needs.all, *filters]), loosened=places)

    @cached_property
    def references(self) -> list["Reference"]:
        return list(Reference.learn(self))

    @cached_property
    def looks_for_orphans(self) -> set[ColumnRef]:
        """The columns by which the gold keeps rows that have no partner, as NOT IN does."""
        matches = (match for match in self.needs.of(Match) if match.keeps_unmatched)
        return {side.place for match in matches for side in (match.left, match.right)}

    @cached_property
    def links(self) -> tuple[Link, ...]:
        return tuple(reference.link for reference in self.references)

    @cached_property
    def referred_to(self) -> frozenset[ColumnRef]:
        return frozenset((link.parent, column) for link in self.links for column in link.referred)

    @cached_property
    def keys(self) -> dict[str, list["Unique"]]:
        keys: dict[str, list[Unique]] = {name: [] for name in self.facts.tables}
        for key in Unique.learn(self):
            keys[key.table].append(key)
        return keys

    @cached_property
    def sides(self) -> dict[ColumnRef, list[BoundaryValues]]:
        return self.sides_through(self.links)

    def sides_through(self, links: Sequence[Link]) -> dict[ColumnRef, list[BoundaryValues]]:
        """Gather each column's filters. One on a foreign key is also one on its parent."""
        sides: dict[ColumnRef, dict[BoundaryValues, None]] = defaultdict(dict)
        for found in self.needs.of(Filter):
            sides[found.mention.place][found.sides] = None
        for link in reversed(links):
            for column, referred in zip(link.columns, link.referred, strict=True):
                for own in list(sides.get((link.child, column), ())):
                    if None not in own.passing:
                        sides[link.parent, referred][own] = None
        return {place: list(found) for place, found in sides.items()}

    @cached_property
    def literals(self) -> dict[ColumnRef, Sequence[Value]]:
        """The values that the gold asks each column to equal."""
        return {
            place: values
            for place, found in self.sides.items()
            if (values := [sides.literal for sides in found if sides.literal is not None])
        }


def make_plan(task: TaskEvidence) -> Plan:
    """Weigh the constraints of the real data against what the gold needs."""
    anchors = {found.table: found for found in Anchors.learn(task)}
    kinds = list(Kinds.learn(task))
    relations, bound_to, totals = {}, {}, {}
    final_checks: dict[str, list[Constraint]] = {}
    for name in task.facts.tables:
        kept = [*(each for each in kinds if each.table == name), *_kept_relations(task, name)]
        totals[name] = [relation for relation in kept if isinstance(relation, StoredTotal)]
        relations[name] = [relation for relation in kept if not isinstance(relation, StoredTotal)]
        bound_to[name] = {name}.union(*(relation.tables for relation in relations[name]))
        anchored = [anchors[name]] if name in anchors else []
        mirrors = [relation for relation in kept if isinstance(relation, Mirror)]
        final_checks[name] = [*anchored, *task.keys[name], *mirrors]

    needed = list(task.tables)
    for name in needed:  # The list grows as it is read.
        others = [link.parent for link in task.links if link.child == name]
        others += [t.link.child for t in totals[name] if (name, t.column) in task.reads]
        others += task.facts.declared[name].tables if name in task.facts.declared else ()
        needed += [other for other in dict.fromkeys(others) if other not in needed]
    return Plan(
        task.facts,
        task.needs,
        reads=frozenset(task.reads),
        gold_tables=tuple(task.tables),
        tables_needed=tuple(needed),
        links=task.links,
        optional=frozenset(each.link for each in task.references if each.is_optional),
        referred_to=task.referred_to,
        parents_first=_parents_first(task.facts.tables, task.links),
        sides=task.sides,
        unique={name: [key.columns for key in keys] for name, keys in task.keys.items()},
        anchors={name: anchors[name].rows if name in anchors else [] for name in task.keys},
        relations=relations,
        bound_to=bound_to,
        references=task.references,
        final_checks=final_checks,
        totals=totals,
    )


def _kept_relations(task: TaskEvidence, name: str) -> Iterator[Constraint]:
    """Leave out relations that would fix the gold's answer, as `start < end` if it asks that."""
    loosened = task.loosened
    compared = [{match.left.place, match.right.place} for match in task.needs.of(Match)]

    def is_asked(rule: RowRule) -> bool:
        places = rule.columns(name)
        is_comparison = isinstance(rule, (Order, Same))
        return (is_comparison and places in compared) or not places.isdisjoint(loosened)

    def is_unread(rule: RowRule) -> bool:
        return not any((name, column) in task.reads for _, column in rule.fields)

    def partners(column: str) -> set[ColumnRef]:
        return {other for pair in compared if (name, column) in pair for other in pair}

    for relation in task.rules[name]:
        match relation:
            case RowRules(rules=rules):
                # A wide table may have thousands. Rows start as real ones, so unread rules can go.
                if kept := sorted(filterfalse(is_asked, rules), key=is_unread):
                    yield RowRules(name, tuple(kept[:_MAX_ROW_RULES]))
            case Dependency(dependent=column) if (name, column) in loosened:
                pass
            case StoredTotal(column=column) if (name, column) in task.sides:
                pass
            case Mirror(columns=(first, second)) if partners(first) & partners(second):
                pass  # A gold that looks in both columns does not rely on mirrored pairs.
            case _:
                yield relation


def _parents_first(tables: Collection[str], links: Sequence[Link]) -> tuple[str, ...]:
    parents = {name: {k.parent for k in links if k.child == name} - {name} for name in tables}
    ordered: dict[str, None] = {}
    while waiting := [name for name in tables if name not in ordered]:
        ready = [name for name in waiting if parents[name] <= ordered.keys()]
        ordered |= dict.fromkeys(ready or waiting[:1])  # A circle may be entered anywhere.
    return tuple(ordered)


@dataclass(frozen=True)
class Unique(Constraint[TaskEvidence]):
    """No two rows agree in all these columns, unless one is NULL."""

    columns: Key
    only_avoids_ties: bool = False
    """The real rows may repeat here, but the gold picks one extreme row and expects no tie."""

    @classmethod
    def learn(cls, task: TaskEvidence) -> Iterator[Self]:
        extremes = set(task.needs.columns(Use.EXTREME)) - set(task.needs.columns(Use.GROUPED))
        for name in task.facts.tables:
            keys = _evident_keys(task, name)
            keys += [(column,) for column in _naming_columns(task, name) if (column,) not in keys]
            yield from (cls(name, key) for key in keys)
            for column in () if task.wording.asks_for_ties else sorted(_of(name, extremes)):
                if (column,) not in keys:
                    yield cls(name, (column,), only_avoids_ties=True)

    def holds(self, draft: Draft) -> Iterator[bool]:
        seen = set()
        for values in keys_of(draft.tables[self.table], self.columns):
            yield values not in seen or None in values
            seen.add(values)


def looks_unique(table: TableFacts, column: ColumnFacts) -> bool:
    """Whether no value repeats, among enough rows to show a rule.

    Three different names suggest a rule. Ten different prices, dates or cities are chance.
    """
    if column.has_repeats or not column.values:
        return False
    name, count, schema = column.name, len(column.counts), table.schema
    is_part_of_key = len(schema.primary_key) > 1 and name in schema.primary_key
    if sounds_like_key(f"_{name}"):
        return count >= (MANY_ROWS if is_part_of_key else 3)
    is_measure = position(column.values[0]) is not None
    if is_measure and count**2 < 2 * _REPEATS_BY_CHANCE * column.span:
        return False
    # A table of cities lists each once, whatever the column is called.
    is_subject = plain_name(name)[:4] in plain_name(table.name) or len(schema.columns) < 3
    is_kind = _KIND.search(name) and not is_subject
    return count >= (MANY_ROWS if is_measure or is_kind else 6 if is_part_of_key else 2)


def _evident_keys(task: TaskEvidence, name: str) -> list[Key]:
    """List the declared keys, and those that the data shows.

    In a short table nearly any two columns are unique together. So a set counts only if the gold
    treats it as one, or if it has a column that the gold uses and would repeat were it random.
    """
    table = task.facts.tables[name]
    freed = {*task.needs.columns(Use.REPEATING), *task.loosened} - task.referred_to
    may_repeat = {*_of(name, freed), *_unique_by_chance(task.facts, name)}
    unique = [c for c, column in table.columns.items() if looks_unique(table, column)]
    keys = [*table.keys, *((c,) for c in unique if c not in may_repeat)]

    def is_new(columns: Key) -> bool:
        return not any(set(key) <= set(columns) for key in keys)

    foreign = [column for link in task.links if link.child == name for column in link.columns]
    repeating = [c for c in table.columns if c not in unique]
    used = [*_of(name, task.reads), *foreign] if name in task.tables else []
    used = [c for c in used if c in repeating and (name, c) not in task.loosened]
    sets = {tuple(sorted((a, b))) for a in used for b in repeating[:_MAX_PARTNERS] if a != b}
    triples = combinations(sorted(used), 3) if len(used) <= 6 else ()
    for columns in (*sorted(sets), *triples):
        if is_new(columns) and _could_be_key(table, columns):
            found = table.repeats(columns)
            is_rare = found.seen <= min(STRAY_SHARE * found.rows, found.by_chance / 4)
            if is_rare and found.by_chance >= _REPEATS_BY_CHANCE:
                keys.append(columns)
    for columns in (tuple(sorted(set(each))) for each in _used_together(task, name, foreign)):
        if len(columns) > 1 and is_new(columns) and may_repeat.isdisjoint(columns):
            found = table.repeats(columns)
            if found.rows > 1 and found.seen <= STRAY_SHARE * found.rows:
                keys.append(columns)
    return list(dict.fromkeys(keys))


def _could_be_key(table: TableFacts, columns: Key) -> bool:
    """Whether there are about as many combinations as rows, which is quick to test."""
    counts = [table.columns[name].counts for name in columns]
    return prod(map(len, counts)) >= 0.9 * min(map(sum, counts)) > 0


def _used_together(task: TaskEvidence, name: str, foreign: list[str]) -> Iterator[list[str]]:
    """Yield the sets of a table's columns that may name a row between them."""
    table = task.facts.tables[name]
    yield from (_of(name, n.places) for n in task.needs.of(ColumnUse) if n.use is Use.TOGETHER)
    # The columns that the gold picks a row by may be the parts of a name.
    picked = _of(name, task.literals)
    if any(2 * len(c.counts) > len(c.codes) >= 8 for c in map(table.columns.__getitem__, picked)):
        yield picked
    has_own_id = any(len(key) == 1 for key in table.keys)
    if not has_own_id or len(table.columns) <= len(foreign) + 1:  # The table only pairs other rows.
        yield foreign


def _naming_columns(task: TaskEvidence, name: str) -> Iterator[str]:
    """Yield the columns that the gold takes to name a row, by joining on them or listing them."""
    listed = task.needs.columns(Use.LISTED)
    for c, column in task.facts.tables[name].columns.items():
        is_joined = (name, c) in task.referred_to and 2 < len(column.counts) == sum(column.counts)
        is_listed = (name, c) in listed and len(column.counts) >= 0.9 * len(column.codes) >= 9
        if (is_joined or is_listed) and (name, c) not in task.loosened:
            yield c


def _unique_by_chance(facts: Facts, name: str) -> list[str]:
    """List foreign keys with so few rows that none need repeat, though a parent may have many."""
    rows = facts.tables[name].schema.row_count or 0
    return [
        link.columns[0]
        for link in facts.links
        if link.child == name
        and rows * (rows - 1) < 3 * (facts.tables[link.parent].schema.row_count or 0)
    ]


def _of(name: str, places: Collection[ColumnRef]) -> list[str]:
    return [column for table, column in places if table == name]


@dataclass(frozen=True)
class Kinds(Constraint[TaskEvidence]):
    """A column of a few kinds holds no others, but for those that the gold asks about."""

    column: str
    kinds: tuple[Value, ...]

    @classmethod
    def learn(cls, task: TaskEvidence) -> Iterator[Self]:
        for place in task.reads:
            column = task.facts.column(place)
            if column.has_few_kinds and place not in {*task.loosened, *task.referred_to}:
                filters = task.sides.get(place, ())
                unmet = (s for s in filters if not set(s.passing) & set(column.values))
                yield cls(*place, (*column.values, *(v for s in unmet for v in s.passing)))

    def holds(self, draft: Draft) -> Iterator[bool]:
        return (row[self.column] in (None, *self.kinds) for row in draft.tables[self.table])

    def repair(self, draft: Draft) -> None:
        rows = zip(draft.tables[self.table], self.holds(draft), strict=True)
        draft.tables[self.table] = [
            row if obeys else row | {self.column: draft.random.choice(self.kinds)}
            for row, obeys in rows
        ]


@dataclass(frozen=True)
class Anchors(Constraint[TaskEvidence]):
    """Cells of real rows that stay together, since the task ties an id to a name.

    A task does so if the gold picks the row by its name and the prompt states its id, or if the
    gold picks it by its id. A code in capitals, as FRA is for France, says what it stands for, and
    is tied too. A column that the gold shows is never tied, or the result would be fixed.
    """

    rows: list[Record]

    @classmethod
    def learn(cls, task: TaskEvidence) -> Iterator[Self]:
        for name in dict.fromkeys(table for table, _ in task.literals):
            if found := list(_tied_cells(task, name)):
                yield cls(
                    name, [row for n, row in enumerate(found) if not _overlaps(row, found[:n])]
                )

    def holds(self, draft: Draft) -> Iterator[bool]:
        """No other row may take an anchor's id or name."""
        rows = draft.tables[self.table]
        return (draft.plan.anchor_of(self.table, row).items() <= row.items() for row in rows)


def _tied_cells(task: TaskEvidence, name: str) -> Iterator[Record]:
    table, literals, stated = task.facts.tables[name], task.literals, task.wording.stated
    keys = [key.columns for key in task.keys[name] if not key.only_avoids_ties]
    shown = task.needs.columns(Use.SHOWN)
    free = [key[0] for key in keys if len(key) == 1 and (name, key[0]) not in shown]
    ids = [c for c in free if (c,) in table.keys or sounds_like_key(f"_{c}")]
    labels = [c for c in free if all(isinstance(v, str) for v in table.columns[c].values[:1])]
    labels = [c for c in labels if (name, c) not in literals]
    for key in keys:
        is_id = len(key) == 1 and (key in table.keys or sounds_like_key(f"_{key[0]}"))
        others = [c for c in dict.fromkeys(ids + labels if is_id else ids) if c not in key]
        has_codes = any(str(table.columns[c].values[:1]).isupper() for c in others)
        if not others or not (is_id or has_codes or stated):
            continue
        for values in islice(product(*(literals.get((name, c), ()) for c in key)), _MAX_ANCHORS):
            picked = dict(zip(key, values, strict=True))
            tied = {
                column: value
                for column, value in _real_row(task.facts, table, picked, others).items()
                if str(value) in stated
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
    """Read these columns of the real row that has the picked values, if there is exactly one."""

    def real(name: str) -> str:
        return table.columns[name].name

    where = " AND ".join(f"{quote(real(c))} = {sql_literal(v)}" for c, v in picked.items())
    sql = f"SELECT {quote_all(map(real, columns))} FROM {quote(table.name)} WHERE {where} LIMIT 2"
    with suppress(QueryError):
        rows = facts.database.run_trusted(sql).rows
        if len(rows) == 1:
            return {c: v for c, v in zip(columns, rows[0], strict=True) if len(str(v)) < 100}
    return {}


def _overlaps(row: Mapping[str, Value], others: Sequence[Mapping[str, Value]]) -> bool:
    return any(row.items() <= other.items() or other.items() <= row.items() for other in others)


@dataclass(frozen=True)
class Reference(Constraint[TaskEvidence]):
    """Each row has the parent that it refers to through a link, or refers to none."""

    link: Link
    is_optional: bool
    """Real rows refer to a parent that is not there, so a variant's rows may too."""

    @classmethod
    def learn(cls, task: TaskEvidence) -> Iterator[Self]:
        facts, (fewest, most) = task.facts, _ORPHAN_SHARES
        for link in _in_filling_order([*facts.links, *_joined_links(facts, task.needs)]):
            place, is_optional = (link.child, link.columns[0]), False
            if link.child in task.tables and link.child != link.parent:
                share, is_sought = facts.orphan_share(link), place in task.looks_for_orphans
                is_common = share >= fewest or (is_sought and share > 0)
                is_optional = place in task.loosened or (is_common and share <= most)
            yield cls(link.child, link, is_optional)

    @cached_property
    def tables(self) -> set[str]:
        return {self.table, self.link.parent}

    def holds(self, draft: Draft) -> Iterator[bool]:
        known = self._parent_keys(draft)
        keys = keys_of(draft.tables[self.table], self.link.columns)
        return (self.is_optional or key in known or None in key for key in keys)

    def repair(self, draft: Draft) -> None:
        """Add the parents that are missing."""
        link = self.link
        parents = list(draft.tables[link.parent])
        keys = dict.fromkeys(keys_of(draft.tables[link.child], link.columns))
        known = set(keys_of(parents, link.referred))
        missing = [key for key in keys if key not in known and None not in key] if parents else []
        for key in missing:
            changes = dict(zip(link.referred, key, strict=True))
            draft.add(link.parent, draft.random.choice(parents), changes)
        if missing:
            draft.repair_relations(link.parent)
            draft.repair_relations(link.child)

    def _parent_keys(self, draft: Draft) -> set[Row]:
        """In a hierarchy, only rows that lead up to a root count, so that recursion ends."""
        link = self.link
        rows = draft.tables[link.parent]
        if link.parent != link.child:
            return set(keys_of(rows, link.referred))
        above = dict(zip(keys_of(rows, link.referred), keys_of(rows, link.columns), strict=True))
        has_nulls = all(draft.plan.facts.column((link.child, c)).has_nulls for c in link.columns)
        rooted = {key for key, up in above.items() if None in up or (up == key and not has_nulls)}
        while below := {key for key, up in above.items() if up in rooted} - rooted:
            rooted |= below
        return rooted


def _joined_links(facts: Facts, needs: Needs) -> list[Link]:
    """Find the links that only the gold's joins show."""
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

    def standing(place: ColumnRef) -> tuple[bool, bool, bool, int, ColumnRef]:
        column = facts.column(place)
        is_unique = looks_unique(facts.tables[place[0]], column)
        return place in parent_of, facts.is_key(place), is_unique, len(column.counts), place

    links = []
    for pair in ((m.left.place, m.right.place) for m in needs.of(Match) if m.operator == "="):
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
        ] or waiting[:1]  # A circle may be entered anywhere.
        ordered += ready
        waiting = [link for link in waiting if link not in ready]
    return ordered
