"""The results that count as the gold's, and what a task or a caller may allow besides."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from operator import and_

from sql_env.server.engines.result import Result, Row
from sql_env.server.grading.compare.columns import find_order, likely_pairs
from sql_env.server.grading.compare.values import TOLERANCE, Canon, Cells, Lists, round_cell


def is_blank(result: Result) -> bool:
    """Whether it is empty, zero or NULL, as from a query that matches nothing."""
    return not result.rows or (len(result.rows) == 1 and not any(result.rows[0]))


@dataclass(frozen=True, slots=True)
class Ties:
    """The gold's rows, with any that tie with them but fall outside its LIMIT.

    Rows with the same rank tie. The gold returns `len(its rows)` of them, from `start`.
    """

    rows: list[Row]
    ranks: list[int]
    start: int = 0
    all_allowed: bool = True
    """False when the gold has no ORDER BY: "any three" is not answered by the whole table."""
    picks_null: bool = False
    """The first row has a NULL sort key, which min() and max() would have passed over."""


@dataclass(frozen=True)
class Expected:
    """The gold's result on one database, and the other results that are as right."""

    gold: Result
    ordered: bool = False
    ties: Ties | None = None
    """Without it, an ordered result must come in exactly the gold's order."""
    lists: Lists = ()
    readings: tuple[Result, ...] = ()
    """The gold's other results, when the engine's arbitrary choices go another way."""
    any_choice: bool = False
    """There are more right results than `readings` can list, as when rows tie under a window."""
    numbered: tuple[int, ...] = ()
    """Columns of row numbers, which hold the same numbers however the ties fall."""
    any_blank: bool = False
    """Where the gold finds nothing, no rows, zero and NULL are all right."""
    has_dates: bool = False
    """A date equals the timestamp of its midnight."""
    tolerance: float = TOLERANCE
    imprecise: tuple[str, ...] = ()
    """On the real database, the names of the types and columns that have single precision."""

    @property
    def cuts_tie(self) -> bool:
        return self.ties is not None and len(self.ties.rows) > len(self.gold.rows)

    @property
    def pool(self) -> list[Row]:
        """Every row that a right answer may hold."""
        return self.ties.rows if self.ties else self.gold.rows

    @cached_property
    def canon(self) -> Canon:
        return Canon(self.pool, self.lists, has_dates=self.has_dates, tolerance=self.tolerance)

    @cached_property
    def pool_columns(self) -> list[Cells]:
        return self.canon.columns(self.pool)

    def accepts(self, answer: Result) -> bool:
        """Whether the rows are right, under some order of the columns."""
        if self.any_blank and is_blank(self.gold):
            return is_blank(answer)
        if len(answer.columns) != len(self.gold.columns):
            return False
        if answer.rows == self.gold.rows or self._has_rows_of_pool(answer):
            return True
        if not self.readings or not self._has_row_numbers(answer):
            return False
        is_a_reading = any(other.accepts(answer) for other in self._others)
        return is_a_reading or (self.any_choice and self._is_a_choice(answer))

    def _has_row_numbers(self, answer: Result) -> bool:
        bags = [Counter(column) for column in self.canon.columns(answer.rows)]
        return all(Counter(row[at] for row in self.gold.rows) in bags for at in self.numbered)

    @cached_property
    def _others(self) -> list["Expected"]:
        alone = replace(self, ties=None, readings=(), any_blank=False)
        return [replace(alone, gold=reading) for reading in self.readings]

    def _is_a_choice(self, answer: Result) -> bool:
        """Whether it has the gold's row count, and each row and column that all readings share."""
        if len(answer.rows) != len(self.gold.rows):
            return False
        columns = self.canon.columns(answer.rows)
        results = [self.canon.columns(result.rows) for result in (self.gold, *self.readings)]
        bags = list(map(Counter, columns))
        for versions in zip(*filter(None, results), strict=True):
            first = Counter(versions[0])
            if all(Counter(cells) == first for cells in versions) and first not in bags:
                return False
        sure = reduce(and_, (Counter(zip(*result, strict=True)) for result in results))
        sure_columns = list(zip(*sure.elements(), strict=True))
        tags = [0] * len(answer.rows), [0] * sure.total()
        return not sure or find_order(columns, tags[0], sure_columns, tags[1]) is not None

    def _has_rows_of_pool(self, answer: Result) -> bool:
        window = self._window(len(answer.rows))
        if window is None:
            return False
        ranks: Sequence[int] = self.ties.ranks if self.ties else range(len(self.pool))
        columns = self.canon.columns(answer.rows)
        if self.ordered:
            return find_order(self.pool_columns, ranks, columns, ranks[window]) is not None
        order = find_order(self.pool_columns, [0] * len(self.pool), columns, [0] * len(answer.rows))
        return order is not None and self._has_sure_rows([columns[i] for i in order], window)

    def _window(self, count: int) -> slice | None:
        """Find the positions in the pool that an answer of this many rows stands for."""
        if count == len(self.gold.rows):
            start = self.ties.start if self.ties else 0
            return slice(start, start + count)
        if self.ties and self.ties.all_allowed and count == len(self.pool):
            return slice(0, count)
        return None

    def _has_sure_rows(self, columns: list[Cells], window: slice) -> bool:
        """An unordered answer may choose among tied rows, but not in place of the others."""
        if self.ties is None or not self.cuts_tie:
            return True
        ranks = self.ties.ranks
        cut = {*ranks[: window.start], *ranks[window.stop :]}
        pool = zip(*self.pool_columns, strict=True)
        sure = Counter(row for row, rank in zip(pool, ranks, strict=True) if rank not in cut)
        return sure <= Counter(zip(*columns, strict=True))


def round_result(result: Result, places: int) -> Result:
    return replace(result, rows=_round_rows(result.rows, places))


def round_expected(expected: Expected, places: int) -> Expected:
    ties = expected.ties
    return replace(
        expected,
        gold=round_result(expected.gold, places),
        ties=ties and _round_ties(ties, places),
        readings=tuple(round_result(reading, places) for reading in expected.readings),
    )


def _round_rows(rows: Sequence[Row], places: int) -> list[Row]:
    return [tuple([round_cell(cell, places) for cell in row]) for row in rows]


def _round_ties(ties: Ties, places: int) -> Ties:
    """Neighbours that rounding makes equal now tie, as an answer may sort by rounded numbers."""
    rows = _round_rows(ties.rows, places)

    def stays_apart(i: int, j: int) -> bool:
        cells = zip(ties.rows[i], ties.rows[j], rows[i], rows[j], strict=True)
        return ties.ranks[i] != ties.ranks[j] and not any(a != b and c == d for a, b, c, d in cells)

    steps = (stays_apart(i, j) for i, j in pairwise(range(len(rows))))
    return replace(ties, rows=rows, ranks=list(accumulate(steps, initial=0)))


def meant_columns(pairs: Sequence[tuple[Expected, Result]]) -> list[int]:
    """Find the answer's columns that stand for the gold's, judged on every database at once.

    Chosen on each database by itself, `SELECT 'YES', 'NO'` would answer any yes/no question.
    """
    width, answer_width = len(pairs[0][0].gold.columns), len(pairs[0][1].columns)
    shared = [[0] * answer_width for _ in range(width)]
    for expected, answer in pairs:
        bags = [Counter(column) for column in expected.canon.columns(answer.rows)]
        gold_bags = list(map(Counter, expected.pool_columns))
        for g, a in likely_pairs(expected.gold.columns, gold_bags, answer.columns, bags):
            shared[g][a] += (gold_bags[g] & bags[a]).total()

    # Columns that hold the same values in different rows are told apart by whole rows.
    most = list(map(max, shared))
    best = sorted({a for g, row in enumerate(shared) for a, n in enumerate(row) if n == most[g]})
    expected, answer = max(pairs, key=lambda pair: len(pair[0].gold.rows))
    if answer.rows and expected.pool and len(best) > width:
        columns = expected.canon.columns(keep_columns(answer, best).rows)
        tags = [0] * len(expected.pool), [0] * len(answer.rows)
        order = find_order(expected.pool_columns, tags[0], columns, tags[1]) or []
        if order and all(shared[g][best[a]] == most[g] for g, a in enumerate(order)):
            return [best[a] for a in order]

    chosen: dict[int, int] = {}
    free = list(range(answer_width))
    for g in sorted(range(width), key=lambda g: -most[g]):
        chosen[g] = max(free, key=shared[g].__getitem__)
        free.remove(chosen[g])
    return [chosen[g] for g in range(width)]


def narrowed(expected: Expected, positions: Sequence[int]) -> Expected:
    """Keep only the gold's columns that count. With no positions, all do."""
    if not positions:
        return expected
    ties, moved = expected.ties, {old: new for new, old in enumerate(positions)}
    return replace(
        expected,
        gold=keep_columns(expected.gold, positions),
        ties=ties and replace(ties, rows=[tuple(row[p] for p in positions) for row in ties.rows]),
        lists=tuple((moved[at], between) for at, between in expected.lists if at in moved),
        readings=tuple(keep_columns(reading, positions) for reading in expected.readings),
        numbered=tuple(moved[at] for at in expected.numbered if at in moved),
    )


def keep_columns(result: Result, positions: Sequence[int]) -> Result:
    rows = [tuple([row[p] for p in positions]) for row in result.rows]
    return replace(result, columns=tuple(result.columns[p] for p in positions), rows=rows)
