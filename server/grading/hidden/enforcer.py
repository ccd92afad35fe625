"""Makes a draft obey the declared rules. A row is changed if it can be, and otherwise dropped."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from sql_env.server.engines.contract import ScratchDatabase
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.result import QueryError, Row, Value
from sql_env.server.grading.hidden.draft import Draft, Record, cells_of
from sql_env.server.grading.hidden.facts import Declared, Facts
from sql_env.server.grading.hidden.mends import Fix, Part, names_in, parts_of_table

_ROUNDS = 6
_GREEDY_ROUNDS = 3
"""In these rounds a change may break another rule, if that spares a column that the gold needs."""
_OPTIONS_A_FIX = 3

_Cell = tuple[str, Value]


class _Option(NamedTuple):
    """New cells with which a row would obey."""

    cells: Record
    is_odd: bool
    """One is NULL, or has a sign that its column never has."""
    weight: tuple[bool, ...]
    others_broken: int


def broken_rules(facts: Facts, scratch: ScratchDatabase, table: str) -> list[str]:
    """List a table's rules that the rows held break. Raises QueryError if one fails on them."""
    rules, source = facts.declared[table].conditions, quote(facts.tables[table].name)
    counts = [f"count(CASE WHEN NOT {holds} THEN 1 END)" for holds in rules]
    try:
        [found] = scratch.run(f"SELECT {', '.join(counts)} FROM {source}").rows
    except QueryError:  # Together they may be past the budget.
        found = tuple(scratch.run(f"SELECT {count} FROM {source}").rows[0][0] for count in counts)
    return [holds for holds, count in zip(rules, found, strict=True) if count]


def with_fewer_rules(facts: Facts) -> Facts:
    """Keep the rules that are easiest to obey, on a row's own cells and no id, or else none."""
    fewer = {}
    for table, declared in facts.declared.items():
        hard = {"select", *(column for key in facts.tables[table].keys for column in key)}
        hard.update(
            column for link in facts.links if link.child == table for column in link.columns
        )
        if easy := tuple(each for each in declared.conditions if hard.isdisjoint(names_in(each))):
            fewer[table] = Declared(easy, (table,))
    return replace(facts, declared={} if fewer == facts.declared else fewer)


class Enforcer:
    """Checks the drafts that one scratch database holds, and changes those that break a rule."""

    def __init__(self, scratch: ScratchDatabase) -> None:
        self._scratch = scratch
        self._obeying: dict[str, list[list[Record]]] = {}
        """For each table, the rows on which its rules last held. Most edits leave most alone."""

    def amend(self, draft: Draft, round_: int) -> bool:
        """Bring the draft that is held nearer to its rules. False if it needs no change.

        After some rounds it only drops rows, so loading and amending in turn comes to an end.
        """
        if not (broken := dict(self._broken(draft))):
            return False
        for table in broken:
            self._read_back(draft, table)
        # All is asked before anything changes, since a change to one table may reach another.
        asked = broken.items() if round_ < _ROUNDS else ()
        mends = [mend for each in asked for mend in self._mends(draft, *each, round_)]
        for mend in mends:
            mend()
        if not mends:
            self._drop(draft, broken)
        draft.repair(keep=draft.kept)
        draft.settled.clear()
        return True

    def _broken(self, draft: Draft) -> Iterator[tuple[str, list[str]]]:
        facts = draft.plan.facts
        for table, declared in facts.declared.items():
            rows = [draft.tables.get(name, []) for name in declared.tables]
            if rows[0] and rows != self._obeying.get(table):
                if rules := broken_rules(facts, self._scratch, table):
                    yield table, rules
                else:
                    self._obeying[table] = list(map(list, rows))

    def _read_back(self, draft: Draft, table: str) -> None:
        """Spell a table's rows as the engine does, so that its results can be found among them."""
        facts = draft.plan.facts.tables[table]
        own = {tuple(record.values()): record for record in draft.tables[table]}
        draft.tables[table] = [
            own.get(row) or dict(zip(facts.columns, row, strict=True))
            for row in self._scratch.run(facts.all_rows_sql).rows
        ]

    def _breaking(self, facts: Facts, table: str, holds: str) -> set[Row]:
        return set(self._scratch.run(f"{facts.tables[table].all_rows_sql} WHERE NOT {holds}").rows)

    def _drop(self, draft: Draft, broken: Mapping[str, list[str]]) -> None:
        for table, rules in broken.items():
            gone = set().union(*(self._breaking(draft.plan.facts, table, rule) for rule in rules))
            rows = draft.tables[table]
            draft.tables[table] = [row for row in rows if tuple(row.values()) not in gone]
            if len(draft.tables[table]) == len(rows):
                raise QueryError("sql", "The rows that break a rule cannot be found.")
        draft.drop_orphans(list(broken))

    def _mends(
        self, draft: Draft, table: str, broken: Collection[str], round_: int
    ) -> Iterator[Callable[[], None]]:
        """Yield changes to a draft that mend a table's rows. No two to one row overlap."""

        def cost(option: _Option) -> tuple:
            harm = option.weight, option.others_broken
            return option.is_odd, *(harm if round_ < _GREEDY_ROUNDS else reversed(harm))

        plan, records = draft.plan, draft.tables[table]
        rows = [tuple(record.values()) for record in records]
        changed: list[set[str]] = [set() for _ in rows]
        unique = [key[0] for key in plan.unique[table] if len(key) == 1]
        for part in (part for part in parts_of_table(plan.facts, table) if part.rule in broken):
            try:
                breaking = self._breaking(plan.facts, table, part.holds)
            except QueryError:
                continue
            numbers = [n for n, row in enumerate(rows) if row in breaking]
            numbers = [n for n in numbers if changed[n].isdisjoint(part.columns)]
            # A unique value may be taken only from a row that is to change too.
            others = (record for n, record in enumerate(records) if n not in numbers)
            taken = {(column, record[column]) for record in others for column in unique}
            options = self._options(draft, part, {rows[n] for n in numbers}, taken)
            # The tables that are filled last may not change what the gold finds.
            is_free = table in plan.tables_needed or part.partner_table not in plan.gold_tables
            for number in numbers:
                record = records[number]
                free = [o for o in options[rows[number]] if taken.isdisjoint(o.cells.items())]
                cells = min(free, key=cost).cells if free else {}
                if part.partner and is_free and _is_for_partner(draft, part, record, cells, round_):
                    yield partial(_give_partner, draft, record, *part.partner)
                elif cells:
                    changed[number].update(cells)
                    taken.update(cell for cell in cells.items() if cell[0] in unique)
                    yield partial(_put, draft, table, number, cells)

    def _options(
        self, draft: Draft, part: Part, rows: Collection[Row], taken: Set[_Cell]
    ) -> Mapping[Row, list[_Option]]:
        """Try the fixes, the lightest first, until each row has an option that does no harm."""
        options: dict[Row, list[_Option]] = defaultdict(list)
        waiting, width = set(rows), len(draft.plan.facts.tables[part.table].columns)
        for fix in sorted(part.fixes, key=lambda fix: _weight(draft, part.table, fix.columns)):
            results: dict[Row, list[Row]] = defaultdict(list)
            try:
                for result in self._scratch.run(fix.sql).rows if waiting else ():
                    results[result[:width]].append(result[width:])
            except QueryError:  # A value may not suit the column, or the rule.
                continue
            for row in sorted(waiting.intersection(results), key=repr):
                own = sorted(results[row], key=repr)  # The engine's order may vary.
                own.sort(key=lambda result: (result[0], draft.random.random()))
                found = (_option(draft, part.table, fix, row, result, taken) for result in own)
                options[row] += islice(filter(None, found), _OPTIONS_A_FIX)
                if any(not each.is_odd and not each.others_broken for each in options[row]):
                    waiting.remove(row)
        return options


def _option(
    draft: Draft, table: str, fix: Fix, row: Row, result: Row, taken: Set[_Cell]
) -> _Option | None:
    """Read one result of a fix. None if it repeats a key, or has a NULL that may not be."""
    columns = draft.plan.facts.tables[table].columns
    old = dict(zip(columns, row, strict=True))
    new = fix.cells(result[1:], draft.plan.facts, table)
    cells = {column: value for column, value in new.items() if value != old[column]}
    nulls = [(table, column) for column, value in cells.items() if value is None]
    if (
        not cells
        or not taken.isdisjoint(cells.items())
        or not all(map(draft.plan.may_be_null, nulls))
    ):
        return None
    is_odd = not all(columns[column].has_usual_sign(value) for column, value in cells.items())
    return _Option(cells, is_odd, _weight(draft, table, cells), int(str(result[0])))


def _is_for_partner(draft: Draft, part: Part, record: Record, cells: Record, round_: int) -> bool:
    """Whether to change the other table, where the row itself could take these cells, if any.

    A row keeps its id, and at first any value that the gold asks for.
    """
    plan, table = draft.plan, part.table
    if not cells or any((table, column) in plan.referred_to for column in cells):
        return True
    asked = [
        column
        for column in part.columns
        if any(record[column] in sides.passing for sides in plan.sides.get((table, column), ()))
    ]
    if round_ or not asked:
        return False
    return not cells.keys().isdisjoint(asked) or draft.random.random() < 0.5


def _weight(draft: Draft, table: str, columns: Collection[str]) -> tuple[bool, ...]:
    return max(draft.weight((table, column)) for column in columns)


def _put(draft: Draft, table: str, number: int, cells: Record) -> None:
    for column, value in cells.items():
        draft.put(table, number, column, value)
        draft.settled.add((table, column))


def _give_partner(draft: Draft, record: Record, table: str, columns: Mapping[str, str]) -> None:
    """Give a table a row with a record's values: a new one, or the one that has their key."""
    cells, rows = {theirs: record[own] for theirs, own in columns.items()}, draft.tables[table]
    keys = [key for key in draft.plan.unique[table] if cells.keys() >= set(key)]
    for number, row in enumerate(rows):
        if any(cells_of(row, key) == cells_of(cells, key) for key in keys):
            _put(draft, table, number, cells)
            return
    if rows and not any(cells.items() <= row.items() for row in rows):
        draft.add(table, draft.random.choice(rows), cells)
        draft.settled.update((table, column) for column in cells)
