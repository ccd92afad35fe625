"""The changes that leave every table as the gold does, and how close a wrong write comes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from sql_env.server.engines.result import Change, Changes, Value, net_of
from sql_env.server.grading.compare.credit import Overlap
from sql_env.server.grading.compare.values import TOLERANCE, Canon, round_cell
from sql_env.vocabulary import Miss

_WHOLE_ROW = (-1, None)
"""The one cell of a change that writes no value, as a deletion does."""


@dataclass(frozen=True)
class ExpectedChanges:
    """The gold's changes on one database."""

    gold: Changes
    numbered: Mapping[str, int] = field(default_factory=dict)
    """Tables whose new rows the engine numbers as they come, each with the position of that id."""
    spared: Mapping[str, int] = field(default_factory=dict)
    """How many rows it leaves alone, in each table where it updates or deletes."""
    written: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """On the real database, the tables that its statements name, and the columns that they set."""
    tolerance: float = TOLERANCE
    imprecise: tuple[str, ...] = ()
    """As in `Expected`."""

    def accepts(self, answer: Changes, decimals: int | None = None) -> bool:
        if answer.tables == self.gold.tables or self.state(answer) == self._gold_state:
            return True
        if decimals is None:
            return False
        return self.state(answer, decimals) == self.state(self.gold, decimals)

    @property
    def changes_nothing(self) -> bool:
        return not self._gold_state

    def cell(self, value: Value) -> Value:
        """Replace a number with the gold's, if they differ only in their last digits."""
        return self._canon.cell(value) if isinstance(value, float) else value

    @cached_property
    def _canon(self) -> Canon:
        changes = (change for own in self.gold.tables.values() for change in own)
        return Canon([row for change in changes for row in change if row], tolerance=self.tolerance)

    @cached_property
    def _gold_state(self) -> dict[tuple, int]:
        return self.state(self.gold)

    def state(self, changes: Changes, decimals: int | None = None) -> dict[tuple, int]:
        """Count how many more of each row, and of each new id, the changes leave in each table."""

        def rounded(value: Value) -> Value:
            return round_cell(value, decimals or 0) if isinstance(value, float) else value

        state, cell = Counter[tuple](), self.cell if decimals is None else rounded
        for table, own in changes.tables.items():
            at = self.numbered.get(table)
            for row, count in net_of(own).items():
                cells = tuple(map(cell, row))
                if at is not None and count > 0:  # Any new row may have any of the new ids.
                    state[table, cells[at]] += count
                    cells = cells[:at] + cells[at + 1 :]
                state[table, cells] += count
        return {key: count for key, count in state.items() if count}


Pair = tuple[ExpectedChanges, Changes]


@dataclass(slots=True)
class _Touched:
    """The rows that a write changes, and what it puts in them."""

    rows: Counter[tuple] = field(default_factory=Counter)
    cells: dict[tuple, list[tuple[int, Value]]] = field(default_factory=lambda: defaultdict(list))
    """For each of `rows`, its new values by position."""
    columns: set[tuple] = field(default_factory=set)


def overlap(pairs: Sequence[Pair], positions: Sequence[int]) -> Overlap:
    """Measure the overlap on these databases together, less what the gold sets off by itself.

    A variant changes so few rows that one wrong row would leave a near miss with nothing.
    """
    golds = [expected for expected, _ in pairs]
    naming, effects = _naming_columns(golds), _side_effects(golds)
    touched = [
        (
            _touched(expected.gold, expected, naming, effects),
            _touched(ours, expected, naming, effects),
        )
        for expected, ours in (pairs[n] for n in positions)
    ]
    spared = sum(
        golds[n].spared.get(table, 0)
        for n, (gold, _) in zip(positions, touched, strict=True)
        for table in {row[0] for row in gold.rows}
    )
    return _overlap(touched, spared)


def _side_effects(golds: Sequence[ExpectedChanges]) -> set[tuple]:
    """Find the columns that triggers, keys and defaults write for the gold, and not its own text.

    Any write to the same rows sets those off, so they show nothing of how near it is.
    """
    written = golds[0].written
    columns = set().union(*(_touched(each.gold, each, {}).columns for each in golds))
    own = {
        (t, how, n) for t, how, n in columns if t in written and n in (*written[t], _WHOLE_ROW[0])
    }
    return columns - own if own else set()


def _overlap(pairs: Sequence[tuple[_Touched, _Touched]], spared: int) -> Overlap:
    """Subtract from the share of right rows for each row that should have stayed.

    If the gold changes 90 rows of 100, each of the other 10 cancels 9 right ones. So changing every
    row earns nothing.
    """
    wanted = right = wrong = equal_cells = cells = 0
    for gold, answer in pairs:
        both = gold.rows & answer.rows
        wanted += gold.rows.total()
        right += both.total()
        wrong += answer.rows.total() - both.total()
        for row in both:
            ours, theirs = gold.cells[row], answer.cells[row]
            equal = len(ours) if ours == theirs else (Counter(ours) & Counter(theirs)).total()
            equal_cells, cells = equal_cells + 2 * equal, cells + len(ours) + len(theirs)
    rows = wanted and right / wanted - wrong / min(wanted, spared or wanted)
    if rows <= 0:
        return Overlap()
    asked, given = (set().union(*(t.columns for t in side)) for side in zip(*pairs, strict=True))
    columns = len(asked & given) / len(asked | given)
    return Overlap(columns, rows, rows * equal_cells / cells, size=rows)


def _touched(
    changes: Changes,
    expected: ExpectedChanges,
    naming: Mapping[str, int],
    ignored: Collection[tuple] = (),
) -> _Touched:
    touched = _Touched()
    cells: list[tuple[int, Value]]
    for table, own in changes.tables.items():
        for before, after in own:
            if after is None:
                row, cells = (table, "delete", before), []
            elif before is None:
                row = table, "insert", (after[naming[table]],) if table in naming else None
                ids = expected.numbered.get(table)
                cells = [(n, v) for n, v in enumerate(after) if v is not None and n != ids]
            else:
                row = table, "update", before
                cells = [(n, v) for n, v in enumerate(after) if v != before[n]]
            cells = [(n, v) for n, v in cells or [_WHOLE_ROW] if (table, row[1], n) not in ignored]
            if not cells:
                continue
            touched.rows[row] += 1
            touched.cells[row] += [(n, expected.cell(v)) for n, v in cells]
            touched.columns.update((table, row[1], n) for n, _ in cells)
    return touched


def _naming_columns(golds: Sequence[ExpectedChanges]) -> dict[str, int]:
    """Choose the column that names each table's new rows: the one in which they vary most."""
    values: dict[tuple[str, int], set[Value]] = defaultdict(set)
    for expected in golds:
        for table, own in expected.gold.tables.items():
            for row in (after for before, after in own if before is None and after):
                for n, value in enumerate(row):
                    if n != expected.numbered.get(table) and not isinstance(value, float):
                        values[table, n].add(value)
    by_variety = sorted(values, key=lambda place: (len(values[place]), -place[1]))
    return dict(place for place in by_variety if len(values[place]) > 1)


def find_miss(expected: ExpectedChanges, answer: Changes, places: Collection[int] = ()) -> Miss:
    """Name the first difference that applies, for a write that is wrong on this database.

    The tables that the gold names come first, as what triggers and keys do follows from them.
    """
    wanted, given = expected.gold.tables, answer.tables
    if not (wanted and given):
        return "row_count"
    named = wanted.keys() & expected.written.keys() or wanted.keys()
    if not named <= given.keys():
        return "table"
    if any(_kinds(wanted[table]).isdisjoint(_kinds(given[table])) for table in named):
        return "change_kind"
    narrow = replace(expected, gold=Changes({table: wanted[table] for table in named}))
    if not narrow.accepts(part := Changes({table: given[table] for table in named})):
        return _miss_in_rows(narrow, part, places)
    return "table" if given.keys() - wanted.keys() else _miss_in_rows(expected, answer, places)


def _miss_in_rows(expected: ExpectedChanges, answer: Changes, places: Collection[int]) -> Miss:
    gold, ours = (_touched(changes, expected, {}) for changes in (expected.gold, answer))
    if gold.rows == ours.rows:
        if gold.columns < ours.columns:
            return "extra_columns"
        if gold.columns > ours.columns:
            return "missing_columns"
        if any(expected.accepts(answer, each) for each in places):
            return "rounding"
    wanted, given = (
        {table: _row_counts(own) for table, own in changes.tables.items()}
        for changes in (expected.gold, answer)
    )
    return "values" if wanted == given else "row_count"


def _row_counts(changes: Sequence[Change]) -> tuple[int, int]:
    """Count the rows that go and those that come. An updated row does both."""
    return sum(old is not None for old, _ in changes), sum(new is not None for _, new in changes)


def _kinds(changes: Sequence[Change]) -> set[str]:
    """Name the kinds of change. A deletion and an insertion may be an update, as in REPLACE."""
    kinds = {"insert" if not old else "update" if new else "delete" for old, new in changes}
    return kinds | {"update"} if kinds >= {"insert", "delete"} else kinds
