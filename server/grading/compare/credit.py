"""What a wrong answer earns, by column, row and value. It is judged on every database at once."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import TypeVar

from sql_env.server.engines.result import Result, Row, Value
from sql_env.server.grading.compare.columns import likely_pairs
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.texts import Texts
from sql_env.server.grading.compare.values import Cells, bag_of, rounded_alike

T = TypeVar("T")

_NUMBERS = (int, float)
_ROUNDED_CELL = 0.8
_MATCHES_NOTHING = b"\0a value that the answer gives whatever the data\0"

COLUMN_WEIGHT, ROW_WEIGHT, VALUE_WEIGHT = 0.3, 0.3, 0.4

_MOST_FOR_SHAPE = 0.01
_MOST_FOR_SIZE = 0.1
_MOST_FOR_OVERLAP = 0.75
_FOR_ONE_FAILURE, _MOST_WHEN_WRONG = 0.76, 0.8
_FEWEST_PASSES = 3
_MOST_CELLS_WHEN_WRONG = 0.95
"""Right cells in a wrong order are worth less than a pass."""


@dataclass(frozen=True, slots=True)
class Overlap:
    """Four shares, each from 0 to 1."""

    columns: float = 0.0
    """Of the gold's columns, those matched by name or by content."""
    rows: float = 0.0
    """The smaller row count over the larger."""
    cells: float = 0.0
    """F1 over cells, with each answer row paired with at most one gold row."""
    size: float = 0.0
    """What ranks answers with no right cell: how near their numbers are, or a write's rows."""


_PASS = Overlap(1.0, 1.0, 1.0, 1.0)


@dataclass(frozen=True, slots=True)
class Score:
    """The three parts of a score, each already weighted."""

    column: float = 0.0
    row: float = 0.0
    value: float = 0.0
    overlap: Overlap | None = field(default=None, compare=False)
    """The shares from which partial credit was made. Any other score has none."""

    @property
    def total(self) -> float:
        return round(self.column + self.row + self.value, 6)


def overlap(expected: Expected, answer: Result, places: Collection[int] = ()) -> Overlap:
    """Measure an answer's overlap. A number that rounding to `places` mends is mostly right."""
    exact = _exact_overlap(expected, answer)
    if exact.cells < 1 and (alike := rounded_alike(expected.gold, answer, places)):
        near = _exact_overlap(Expected(alike[0]), alike[1])
        if near.cells > exact.cells:
            return replace(near, cells=exact.cells + _ROUNDED_CELL * (near.cells - exact.cells))
    return exact


def _exact_overlap(expected: Expected, answer: Result) -> Overlap:
    gold = expected.gold
    gold_count, count = len(gold.rows), answer.row_count
    rows = min(gold_count, count) / max(gold_count, count) if gold_count or count else 1.0
    if not gold_count or not count:
        named = Counter(map(str.lower, gold.columns)) & Counter(map(str.lower, answer.columns))
        return Overlap(named.total() / len(gold.columns), rows)

    canon = expected.canon
    gold_columns = canon.columns(gold.rows) if expected.ties else expected.pool_columns
    columns = canon.columns(answer.rows)
    pairs, matched = _pair_columns(gold.columns, gold_columns, answer.columns, columns)
    right = _right_cells([gold_columns[g] for g, _ in pairs], [columns[a] for _, a in pairs])
    cells = gold_count * len(gold.columns) + count * len(answer.columns)
    size = _size(gold_columns, columns)
    return Overlap(matched / len(gold.columns), rows, 2 * right / cells, size)


def _size(gold: list[Cells], answer: list[Cells]) -> float:
    """Divide the smaller total by the larger, for each column of numbers and the nearest to it."""
    if not (wanted := _totals(gold)) or not (given := sorted(_totals(answer))):
        return 0.0

    def nearness(total: float) -> float:
        at = bisect_left(given, total)
        return max(min(total, n) / max(total, n) for n in given[max(at - 1, 0) : at + 1])

    return fmean(list(map(nearness, wanted)))


def _totals(columns: list[Cells]) -> list[float]:
    totals = []
    for cells in columns:
        if numbers := [abs(cell) for cell in cells if isinstance(cell, _NUMBERS)]:
            # Sorted, so that the order of the rows cannot change the last digit.
            totals.append(sum(sorted(numbers)))
    return [total for total in totals if 0 < total < math.inf]


def _pair_columns(
    gold_names: Sequence[str], gold: list[Cells], names: Sequence[str], answer: list[Cells]
) -> tuple[list[tuple[int, int]], int]:
    """Pair the columns that share values, most first, and count the gold columns matched."""
    gold_bags, bags = list(map(bag_of, gold)), list(map(bag_of, answer))
    options = []
    for g, a in likely_pairs(gold_names, gold_bags, names, bags):
        shared = _shared(gold_bags[g], bags[a])
        same_name = gold_names[g].lower() == names[a].lower()
        if shared or same_name:
            options.append((-shared, not same_name, g, a))

    enough = min(len(gold[0]), len(answer[0])) / 2
    pairs, matched, taken_gold, taken = [], 0, set(), set()
    for minus_shared, other_name, g, a in sorted(options):
        if g not in taken_gold and a not in taken:
            taken_gold.add(g)
            taken.add(a)
            matched += not other_name or -minus_shared >= enough
            if minus_shared:
                pairs.append((g, a))
    return pairs, matched


def _shared(one: Mapping[T, int], other: Mapping[T, int]) -> int:
    if one == other:
        return sum(one.values())
    both = one.keys() & other.keys()
    return sum([min(one[value], other[value]) for value in both]) if both else 0


def _right_cells(gold: list[Cells], answer: list[Cells]) -> int:
    """Pair equal rows, then the rest by their most telling column, and count the equal cells."""
    if gold == answer:
        return sum(map(len, gold))
    if len(gold) == 1:
        return _shared(bag_of(gold[0]), bag_of(answer[0]))
    gold_rows, rows = Counter(zip(*gold, strict=True)), Counter(zip(*answer, strict=True))
    right = _shared(gold_rows, rows) * len(gold)
    # Sorted, so that the order in which a query returns its rows cannot change the pairing.
    missing = sorted((gold_rows - rows).elements(), key=repr)
    extra = sorted((rows - gold_rows).elements(), key=repr) if missing else []
    for column in sorted(range(len(gold)), key=lambda c: -len(set(gold[c]))):
        waiting: dict[Value, list[Row]] = defaultdict(list)
        for row in reversed(missing):
            waiting[row[column]].append(row)
        unpaired = []
        for row in extra:
            if partners := waiting.get(row[column]):
                right += sum([a == b for a, b in zip(row, partners.pop(), strict=True)])
            else:
                unpaired.append(row)
        missing, extra = [row for left in waiting.values() for row in left], unpaired
    return right


class Credit:
    """Measures a wrong query's overlap, with no credit for values that it did not compute.

    A value was not computed if the query's text could spell it, and a column holds it on every
    variant while the gold does not, unless that column's other values follow the gold's. An answer
    is a copy if all its right values are of that kind, or if it could spell rows that never change
    while the gold's do. What it gives on the real database cannot disguise that.
    """

    def __init__(
        self, pairs: Sequence[tuple[Expected, Result]], failed: Collection[int], texts: Texts
    ) -> None:
        """`pairs` holds the gold's result and the answer's, on the real database first."""
        (real, answer), hidden = pairs[0], pairs[1:] if len(pairs) > 2 else pairs
        golds = [expected.gold.rows for expected, _ in hidden if expected.gold.rows]
        answers = [result.rows for _, result in hidden if result.rows]
        self._pairs, self._failed, self._texts = pairs, failed, texts
        self._measured: dict[int, Overlap] = {}
        self._unearned: list[set[Value]] = []
        self.is_copy = False
        if len(pairs) == 1:
            return
        if len(answers) < 2:  # One result cannot show what is fixed, so the real one is asked too.
            answers += [answer.rows] * bool(answer.rows)
        always_right = _common([set(chain.from_iterable(rows)) for rows in golds])
        by_database = ([set(cells) for cells in zip(*rows, strict=True)] for rows in answers)
        for position, fixed in enumerate(map(_common, zip(*by_database, strict=True))):
            unearned = set(filter(texts.may_spell, fixed - always_right))
            is_read = unearned and _follows_gold(hidden, position, fixed)
            self._unearned.append(set() if is_read else unearned)

        wanted = set(chain.from_iterable(real.gold.rows)) - always_right
        right = [wanted.intersection(cells) for cells in zip(*answer.rows, strict=True)]
        is_pasted = any(right) and all(map(set.issubset, right, self._unearned))
        is_frozen = all(rows == answers[0] for rows in answers) and all(
            texts.may_spell(cell) for rows in answers[:1] for row in rows for cell in row
        )
        self.is_copy = is_pasted or (is_frozen and any(rows != golds[0] for rows in golds))

    def on(self, position: int) -> Overlap:
        """Measure the answer's overlap with the gold on one of the databases."""
        if position not in self._measured:
            is_wrong = position in self._failed
            self._measured[position] = self._measure(*self._pairs[position]) if is_wrong else _PASS
        return self._measured[position]

    def over(self, positions: Sequence[int]) -> Overlap:
        """Take each share halfway between its mean and that of the worst of these databases.

        By the worst alone a near miss ties with a lazy answer, and by the mean alone luck pays.
        """
        found = [self.on(position) for position in positions]
        shares = [(each.columns, each.rows, each.cells, each.size) for each in found]
        worst = shares[positions.index(self.worst(positions))]
        means = map(fmean, zip(*shares, strict=True))
        return Overlap(*[(mean + least) / 2 for mean, least in zip(means, worst, strict=True)])

    def worst(self, positions: Sequence[int]) -> int:
        """Find the database, among these, on which the answer earns least."""
        return min(positions, key=lambda position: _worth(self.on(position)))

    def _measure(self, expected: Expected, answer: Result) -> Overlap:
        if self.is_copy:
            return Overlap()
        if any(self._unearned) and answer.rows:
            columns = (
                [_MATCHES_NOTHING if cell in fixed else cell for cell in cells] if fixed else cells
                for cells, fixed in zip(zip(*answer.rows, strict=True), self._unearned, strict=True)
            )
            answer = Result(answer.columns, [*zip(*columns, strict=True)], left_out=answer.left_out)
        found = overlap(expected, answer, self._texts.places)
        if found.cells > _MOST_CELLS_WHEN_WRONG:
            return replace(found, cells=_MOST_CELLS_WHEN_WRONG)
        return found


def _follows_gold(
    pairs: Sequence[tuple[Expected, Result]], position: int, fixed: set[Value]
) -> bool:
    """Whether a column has several values besides its fixed ones, and on two databases right ones.

    One more value may be a count that was added to a pasted list.
    """
    others = [{row[position] for row in answer.rows} - fixed for _, answer in pairs]
    golds = (chain.from_iterable(expected.gold.rows) for expected, _ in pairs)
    missed = sum(map(set.isdisjoint, others, golds))
    return max(map(len, others)) >= 2 and len(pairs) - missed >= 2


def _common(sets: Sequence[set[Value]]) -> set[Value]:
    return set.intersection(*sets) if sets else set()


FULL_MARKS = Score(COLUMN_WEIGHT, ROW_WEIGHT, VALUE_WEIGHT)


NO_MARKS = Score()


def score_of(
    telling: Sequence[int], failed: Sequence[int], measure: Callable[[Sequence[int]], Overlap]
) -> Score:
    """Score a wrong answer, given the trials that tell anything and those that it fails.

    Trial 0 is the real database. An agent can recognise it and paste its result, so it is not
    measured where a variant fails. An answer that fails just one trial outscores all others.
    """
    if len(failed) == 1 and len(set(telling) - set(failed)) >= _FEWEST_PASSES:
        found = measure(failed)
        rest = (_MOST_WHEN_WRONG - _FOR_ONE_FAILURE) * _worth(found) / _MOST_FOR_OVERLAP
        return _weighted(_FOR_ONE_FAILURE + rest, _PASS, found)
    counted = [n for n in telling if n] if any(failed) else telling
    return partial_credit(measure(failed if set(failed).isdisjoint(counted) else counted))


def partial_credit(overlap: Overlap) -> Score:
    """Score an overlap. Its cells scale every part, so shape alone earns little."""
    return _weighted(_scale(overlap), overlap, overlap)


def _scale(overlap: Overlap) -> float:
    least = _MOST_FOR_SHAPE + (_MOST_FOR_SIZE - _MOST_FOR_SHAPE) * overlap.size**4
    return least + (_MOST_FOR_OVERLAP - least) * overlap.cells


def _worth(overlap: Overlap) -> float:
    shares = COLUMN_WEIGHT * overlap.columns + ROW_WEIGHT * overlap.rows
    return _scale(overlap) * (shares + VALUE_WEIGHT * overlap.cells)


def _weighted(scale: float, shares: Overlap, measured: Overlap) -> Score:
    return Score(
        round(scale * COLUMN_WEIGHT * shares.columns, 6),
        round(scale * ROW_WEIGHT * shares.rows, 6),
        round(scale * VALUE_WEIGHT * shares.cells, 6),
        measured,
    )


def gain_over(score: Score, start: float) -> Score:
    """Scale a score to the share that it covers of the way from `start` to full marks."""
    if score.total <= start:
        return NO_MARKS
    scale = (score.total - start) / (1 - start) / score.total
    column, row, value = (round(scale * part, 6) for part in (score.column, score.row, score.value))
    return Score(column, row, value, score.overlap)
