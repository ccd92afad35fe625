"""The rows that a wrong answer lacks or adds, as its rule finds them. No agent may see them."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import permutations, takewhile
from typing import Any, Literal, NamedTuple

from sql_env.server.engines.render import literal
from sql_env.server.engines.result import Change, Changes, Result, Row, Value
from sql_env.server.engines.schema import Table
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.columns import find_order
from sql_env.server.grading.compare.expected import Expected, meant_columns
from sql_env.server.grading.compare.values import Cells
from sql_env.vocabulary import Rule

Mark = Literal["missing", "extra", "moved"]

_SHOWN = 20
"""How many rows are shown with each mark. All are counted."""
_MOST_ROWS_PERMUTED = 20_000
_CHARS_BEFORE = 20


@dataclass(frozen=True, slots=True)
class MarkedRow:
    """A row that differs, with its cells spelt as in SQL."""

    mark: Mark
    cells: tuple[str, ...]
    differing: tuple[int, ...] = ()
    """The cells in which a missing row differs from the extra one that follows it."""
    remark: str = ""


@dataclass(frozen=True, slots=True)
class Difference:
    """What differs between two results, or between two writes to one table."""

    summary: str
    columns: tuple[str, ...]
    rows: tuple[MarkedRow, ...]
    missing: int
    extra: int
    moved: int = 0
    left_out: int = 0
    """How many of the rows that differ are not among `rows`."""


class _Entry(NamedTuple):
    """A row to show. `key` is what the rule compares, and `times` how many rows it stands for."""

    mark: Mark
    row: Row
    key: Row
    remark: str = ""
    times: int = 1
    differing: tuple[int, ...] = ()
    before: Row | None = None
    """The stored row that a write updates or deletes."""


def of_results(expected: Expected, answer: Result, rule: Rule, ordered: bool) -> Difference:
    """Compare a whole answer with the right result that is nearest to it.

    Both are as the grader compared them, and `ordered` says if this rule counts the order.
    """
    matches = (
        _Match(right, answer, rule, columns)
        for right in _right_results(replace(expected, ordered=ordered), rule)
        for columns in _column_pairings(right, answer, rule)
    )
    match = min(matches, key=lambda m: (len(m.missing) + len(m.extra), len(m.moved)), default=None)
    if match is None:
        summary = "No column of the answer shares a name or a value with one of the gold's."
        return Difference(summary, (), (), len(expected.gold.rows), len(answer.rows))
    entries = match.entries()
    names = tuple(expected.gold.columns[g] for g, _ in match.columns)
    sentences = [*match.on_columns(), match.on_rows(), *_on_cells(entries, names)]
    if rule != "robust" and expected.accepts(answer):
        sentences.append("The robust rule allows this difference.")
    counts = len(match.missing), len(match.extra), len(match.moved)
    left_out = sum(counts) - sum(entry.times for entry in entries)
    return Difference(" ".join(sentences), names, _spelt(entries), *counts, left_out)


def _right_results(expected: Expected, rule: Rule) -> Iterator[Expected]:
    """Yield the gold's result, and any other that the rule takes for it."""
    alone = replace(expected, ties=None, readings=())
    if rule != "robust":
        yield alone
        return
    yield expected
    if expected.ties and expected.cuts_tie and expected.ties.all_allowed:
        every_tied_row = Result(expected.gold.columns, expected.pool)
        yield replace(alone, gold=every_tied_row, ties=replace(expected.ties, start=0))
    yield from (replace(alone, gold=reading) for reading in expected.readings)


def _column_pairings(right: Expected, answer: Result, rule: Rule) -> list[list[tuple[int, int]]]:
    """List the ways to pair the gold's columns with the answer's, the likeliest first."""
    width, answer_width = len(right.gold.columns), len(answer.columns)
    if answer_width != width:
        return [pairs] if (pairs := _shared_columns(right, answer)) else []
    orders: list[Sequence[int]] = [range(width)]
    if rule != "bird" and width > 1 and right.pool and answer.rows:
        orders.insert(0, meant_columns([(right, answer)]))
        size = len(right.pool), len(answer.rows)
        if math.factorial(width) * sum(size) <= _MOST_ROWS_PERMUTED:
            orders += permutations(range(width))
        else:
            pool, given = (_compared(right, rows, rule) for rows in (right.pool, answer.rows))
            orders.append(find_order(pool, [0] * size[0], given, [0] * size[1]) or orders[0])
    return [list(enumerate(order)) for order in dict.fromkeys(map(tuple, orders))]


def _shared_columns(right: Expected, answer: Result) -> list[tuple[int, int]]:
    """Pair the columns of results of unequal width, where they have a value or a name in common."""
    gold, columns = right.gold, right.canon.columns(answer.rows)
    if len(answer.columns) > len(gold.columns):
        likely = list(enumerate(meant_columns([(right, answer)])))
    else:
        likely = [(g, a) for a, g in enumerate(meant_columns([(Expected(answer), gold)]))]
    pairs = {
        g: a
        for g, a in likely
        if columns and right.pool and not set(columns[a]).isdisjoint(right.pool_columns[g])
    }
    free = {name.lower(): a for a, name in enumerate(answer.columns) if a not in pairs.values()}
    for g, name in enumerate(gold.columns):
        if g not in pairs and name.lower() in free:
            pairs[g] = free.pop(name.lower())
    return sorted(pairs.items())


class _Match:
    """An answer's rows set against one right result, with their columns paired in one way."""

    def __init__(
        self, right: Expected, answer: Result, rule: Rule, columns: list[tuple[int, int]]
    ) -> None:
        self.columns, self._right, self._answer, self._rule = columns, right, answer, rule
        golds, answers = zip(*columns, strict=True)
        pool, self._given = _projected(right.pool, golds), _projected(answer.rows, answers)
        if rule == "bird":
            pool, self._given = list(dict.fromkeys(pool)), list(dict.fromkeys(self._given))
        pool_keys, self._given_keys = (
            list(zip(*_compared(right, rows, rule), strict=True)) for rows in (pool, self._given)
        )
        chosen = _nearest_rows(right, pool_keys, self._given_keys)
        self._wanted, self._wanted_keys = [pool[n] for n in chosen], [pool_keys[n] for n in chosen]

        self.missing = _unmatched(self._wanted_keys, self._given_keys)
        self.extra = _unmatched(self._given_keys, self._wanted_keys)
        self.moved: list[tuple[int, int]] = []
        if right.ordered and not (self.missing or self.extra):
            self.moved = self._out_of_place(
                [right.ties.ranks[n] if right.ties else n for n in chosen]
            )

    def _out_of_place(self, ranks: Sequence[int]) -> list[tuple[int, int]]:
        """Give the answer's position and the gold's for each such row. Tied rows may swap."""
        wanted, given = (
            list(zip(ranks, keys, strict=True)) for keys in (self._wanted_keys, self._given_keys)
        )
        places = defaultdict(list)
        for n in reversed(_unmatched(wanted, given)):
            places[self._wanted_keys[n]].append(n)
        return [(n, places[self._given_keys[n]].pop()) for n in _unmatched(given, wanted)]

    def entries(self) -> list[_Entry]:
        if self.moved:
            where = "is row {}, should be {}".format
            return [
                _Entry("moved", self._given[n], self._given_keys[n], where(n + 1, place + 1))
                for n, place in self.moved[:_SHOWN]
            ]
        wanted, given = Counter(self._wanted_keys), Counter(self._given_keys)

        def once_each(mark: Mark, rows: list[Row], keys: list[Row], at: list[int]) -> list[_Entry]:
            entries = []
            for key, row in {keys[n]: rows[n] for n in at}.items():
                ours, theirs = wanted[key], given[key]
                remark = f"{ours} in the gold, {theirs} in the answer" * (ours + theirs > 1)
                entries.append(_Entry(mark, row, key, remark, abs(ours - theirs)))
            return entries

        return _side_by_side(
            once_each("missing", self._wanted, self._wanted_keys, self.missing),
            once_each("extra", self._given, self._given_keys, self.extra),
        )

    def on_columns(self) -> Iterator[str]:
        gold, answer = self._right.gold, self._answer
        golds, answers = zip(*self.columns, strict=True)
        for word, result, paired in (("Missing", gold, golds), ("Extra", answer, answers)):
            if others := [name for n, name in enumerate(result.columns) if n not in paired]:
                yield f"{word} column{'s' * (len(others) > 1)}: {', '.join(others)}."
        if len(gold.columns) != len(answer.columns):
            yield "Rows are compared on the other columns."
        elif list(answers) != sorted(answers):
            yield "The answer's columns are shown in the gold's order."
        elif self._rule == "bird" and self.missing and len(self._wanted) == len(self._given):
            tags = [0] * len(self._wanted)
            wanted, given = (list(zip(*rows, strict=True)) for rows in (self._wanted, self._given))
            if order := find_order(wanted, tags, given, tags):
                names = ", ".join(answer.columns[n] for n in order)
                yield f"The columns would match in this order: {names}."

    def on_rows(self) -> str:
        if self.moved:
            return f"Out of place: {len(self.moved):,} of {len(self._given):,} rows."
        if not (self.missing or self.extra):
            return "The rows are right."
        noun = "distinct row" if self._rule == "bird" else "row"
        return _on_counts(noun, (self.missing, self._wanted), (self.extra, self._given))


def _compared(right: Expected, rows: Sequence[Row], rule: Rule) -> Sequence[Cells]:
    """Give the columns as the rule compares them. The published rules take cells as they are."""
    return right.canon.columns(rows) if rule == "robust" else list(zip(*rows, strict=True))


def _projected(rows: Sequence[Row], positions: Sequence[int]) -> list[Row]:
    columns = list(zip(*rows, strict=True))
    return list(zip(*(columns[n] for n in positions), strict=True)) if rows else []


def _nearest_rows(right: Expected, pool: Sequence[Row], given: Sequence[Row]) -> Sequence[int]:
    """Choose the positions of the gold's rows. Where its LIMIT cuts a tie, follow the answer."""
    if right.ties is None or not right.cuts_tie:
        return range(len(pool))
    ranks, start = right.ties.ranks, right.ties.start
    own = range(start, start + len(right.gold.rows))
    room, tied, held, chosen = Counter(ranks[n] for n in own), Counter(ranks), Counter(given), set()
    for n in sorted(range(len(pool)), key=lambda n: tied[ranks[n]] > room[ranks[n]]):
        if room[ranks[n]] and held[pool[n]]:
            chosen.add(n)
            room[ranks[n]] -= 1
            held[pool[n]] -= 1
    for n in own:
        if room[ranks[n]] and n not in chosen:
            chosen.add(n)
            room[ranks[n]] -= 1
    return sorted(chosen)


def _unmatched(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[int]:
    """List the positions of those of our items that are left once each of theirs has taken one."""
    left, positions = dict(Counter(theirs)), []
    for position, item in enumerate(ours):
        if left.get(item):
            left[item] -= 1
        else:
            positions.append(position)
    return positions


def of_changes(
    expected: ExpectedChanges, answer: Changes, tables: Mapping[str, Table], decimals: int | None
) -> Iterator[Difference]:
    """Compare two writes, table by table. A change counts only if it leaves a table otherwise."""
    gap = Counter(expected.state(expected.gold, decimals))
    gap.subtract(expected.state(answer, decimals))
    # A new row's id is at fault only if its other cells do not explain the difference.
    with_other_rows = {name for (name, key), n in gap.items() if n and isinstance(key, tuple)}

    def at_fault(name: str, own: list[Change], others: list[Change], sign: int) -> list[Change]:
        found = []
        for change in (own[n] for n in _unmatched(own, others)):
            effects = expected.state(Changes({name: [change]}), decimals)
            keys = [
                key
                for key, count in effects.items()
                if sign * count * gap[key] > 0
                and (isinstance(key[1], tuple) or name not in with_other_rows)
            ]
            gap.subtract({key: sign * effects[key] for key in keys})
            found += [change] * bool(keys)
        return found

    for name in expected.gold.tables | answer.tables:
        wanted, given = expected.gold.tables.get(name, []), answer.tables.get(name, [])
        missing, extra = at_fault(name, wanted, given, 1), at_fault(name, given, wanted, -1)
        # Where one write deletes a row and the other updates it, both changes are shown.
        rows = {before for before, _ in (*missing, *extra) if before}
        for found, own in ((missing, wanted), (extra, given)):
            known = set(found)
            found += [change for change in own if change[0] in rows and change not in known]
        if missing or extra:
            summary = f"Table {name}. {_on_counts('change', (missing, wanted), (extra, given))}"
            yield _of_table(summary, missing, extra, tables.get(name))


def _of_table(
    summary: str, missing: list[Change], extra: list[Change], table: Table | None
) -> Difference:
    """Show each changed row as it ends up, or as it was if it is deleted."""

    def entry(mark: Mark, change: Change) -> _Entry:
        before, after = change
        verb = "insert" if before is None else "delete" if after is None else "update"
        row = (verb, *(after or before or ()))
        was = (
            f"{names[n]} was {literal(old)}"
            for n, (old, new) in enumerate(zip(before or (), after or (), strict=False), 1)
            if old != new
        )
        return _Entry(mark, row, row, ", ".join(was), before=before)

    width = len(next(filter(None, [*missing, *extra][0])))
    names = ["change", *(column.name for column in (table.columns if table else ()))]
    names += [f"column {n}" for n in range(len(names), width + 1)]
    entries = _side_by_side(
        [entry("missing", change) for change in missing[:_SHOWN]],
        [entry("extra", change) for change in extra],
    )
    rows = tuple(
        replace(row, cells=(row.cells[0].strip("'"), *row.cells[1:])) for row in _spelt(entries)
    )
    summary, left_out = " ".join([summary, *_on_cells(entries, names)]), len(missing) + len(extra)
    return Difference(
        summary, tuple(names), rows, len(missing), len(extra), 0, left_out - len(rows)
    )


def _on_counts(noun: str, missing: tuple[Sized, Sized], extra: tuple[Sized, Sized]) -> str:
    """Count the missing and extra rows. Each comes with all the rows of its side."""
    return " ".join(
        f"{word}: the {side}'s only {noun}."
        if len(whole) == 1
        else f"{word}: {len(some):,} of the {side}'s {len(whole):,} {noun}s."
        for word, side, (some, whole) in (("Missing", "gold", missing), ("Extra", "answer", extra))
        if some
    )


def _on_cells(entries: Sequence[_Entry], names: Sequence[str]) -> Iterator[str]:
    differing = sorted({n for entry in entries for n in entry.differing})
    if 0 < len(differing) < len(names):
        yield f"Similar rows differ in {', '.join(names[n] for n in differing)}."


def _side_by_side(missing: Sequence[_Entry], extra: Sequence[_Entry]) -> list[_Entry]:
    """List the first rows of each kind. An extra row follows the missing one that it resembles."""
    shown, holders = missing[:_SHOWN], defaultdict(list)
    values = {value for entry in shown for value in entry.key}
    for n, entry in enumerate(extra):
        for value in values.intersection(entry.key):
            holders[value].append(n)

    entries, taken = [], set[int]()
    for entry in shown:
        rarest = sorted((holders[value] for value in entry.key if holders[value]), key=len)
        near = {n for some in rarest[:3] for n in some[: 2 * _SHOWN]} - taken
        likely = [n for n in sorted(near) if extra[n].before == entry.before]
        shared = {n: (Counter(entry.key) & Counter(extra[n].key)).total() for n in likely}
        partner = max(likely, key=shared.__getitem__, default=None)
        if partner is None or (2 * shared[partner] < len(entry.key) and not entry.before):
            entries.append(entry)
            continue
        taken.add(partner)
        cells = enumerate(zip(entry.key, extra[partner].key, strict=True))
        differing = tuple(n for n, (ours, theirs) in cells if ours != theirs)
        entries += [each._replace(differing=differing) for each in (entry, extra[partner])]
    others = [entry for n, entry in enumerate(extra[: 2 * _SHOWN]) if n not in taken]
    return entries + others[: _SHOWN - len(taken)]


def _spelt(entries: Sequence[_Entry]) -> tuple[MarkedRow, ...]:
    columns = map(_spelt_apart, zip(*(entry.row for entry in entries), strict=True))
    return tuple(
        MarkedRow(entry.mark, cells, entry.differing, entry.remark)
        for entry, cells in zip(entries, zip(*columns, strict=True), strict=True)
    )


def _spelt_apart(column: Sequence[Value]) -> list[str]:
    """Spell a column's cells so that no two that differ look the same.

    Long texts are shown from where they part, and characters that look alike are escaped.
    """

    def look(value: Value) -> str:
        return "".join(filter(str.isprintable, unicodedata.normalize("NFKC", literal(value))))

    def spelling(value: Value) -> str:
        alike: list[Any] = [other for other in groups[look(value)] if type(other) is type(value)]
        if len(alike) < 2 or not isinstance(value, str | bytes):
            return literal(value)
        common = takewhile(lambda chars: len(set(chars)) == 1, zip(*alike, strict=False))
        start = max(len(list(common)) - _CHARS_BEFORE, 0)
        escaped = literal(value[start:]).encode("ascii", "backslashreplace").decode()
        return f"...{escaped}" if start else escaped

    groups = defaultdict(set)
    for value in column:
        groups[look(value)].add(value)
    return list(map(spelling, column))
