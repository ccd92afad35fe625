"""What a wrong answer earns, by column, row and value. It is judged on every database at once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

from sql_env.server.engines.result import Result, Row, Value
from sql_env.server.grading.compare.columns import likely_pairs
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.values import Cells, bag_of, rounded_alike

T = TypeVar("T")

_ROUNDED_CELL = 0.8
_MATCHES_NOTHING = b"\0a value that the answer gives whatever the data\0"

COLUMN_WEIGHT, ROW_WEIGHT, VALUE_WEIGHT = 0.3, 0.3, 0.4

_MOST_FOR_SHAPE = 0.1
_MOST_WHEN_WRONG = 0.8


@dataclass(frozen=True, slots=True)
class Overlap:
    """Three shares, each from 0 to 1."""

    columns: float = 0.0
    """Of the gold's columns, those matched by name or by content."""
    rows: float = 0.0
    """The smaller row count over the larger."""
    cells: float = 0.0
    """F1 over cells, with each answer row paired with at most one gold row."""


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


def overlap(expected: Expected, answer: Result) -> Overlap:
    """Measure an answer's overlap. A number that is only rounded otherwise is mostly right."""
    exact = _exact_overlap(expected, answer)
    if exact.cells < 1 and (alike := rounded_alike(expected.gold, answer)):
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
    return Overlap(matched / len(gold.columns), rows, 2 * right / cells)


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

    A value was not computed if a column holds it on every variant while the gold does not. An
    answer is a copy if all its right values are of that kind, or if its rows never change while the
    gold's do. What it gives on the real database cannot disguise that.
    """

    def __init__(self, pairs: Sequence[tuple[Expected, Result]]) -> None:
        """`pairs` holds the gold's result and the answer's, on the real database first."""
        (real, answer), hidden = pairs[0], pairs[1:] if len(pairs) > 2 else pairs
        golds = [expected.gold.rows for expected, _ in hidden if expected.gold.rows]
        answers = [result.rows for _, result in hidden if result.rows]
        self._unearned: list[set[Value]] = []
        self._is_copy = False
        if len(pairs) == 1:
            return
        if len(answers) < 2:  # One result cannot show what is fixed, so the real one is asked too.
            answers += [answer.rows] * bool(answer.rows)
        always_right = _common([set(chain.from_iterable(rows)) for rows in golds])
        by_database = ([set(cells) for cells in zip(*rows, strict=True)] for rows in answers)
        self._unearned = [_common(sets) - always_right for sets in zip(*by_database, strict=True)]

        wanted = set(chain.from_iterable(real.gold.rows)) - always_right
        right = [wanted.intersection(cells) for cells in zip(*answer.rows, strict=True)]
        is_pasted = any(right) and all(map(set.issubset, right, self._unearned))
        is_frozen = all(rows == answers[0] for rows in answers)
        self._is_copy = is_pasted or (is_frozen and any(rows != golds[0] for rows in golds))

    def on(self, expected: Expected, answer: Result) -> Overlap:
        """Measure the answer's overlap with the gold on one of the databases."""
        if self._is_copy:
            return Overlap()
        if any(self._unearned):
            pairs = (zip(row, self._unearned, strict=True) for row in answer.rows)
            rows = [tuple([_MATCHES_NOTHING if c in fixed else c for c, fixed in p]) for p in pairs]
            answer = Result(answer.columns, rows, left_out=answer.left_out)
        return overlap(expected, answer)


def _common(sets: Sequence[set[Value]]) -> set[Value]:
    return set.intersection(*sets) if sets else set()


FULL_MARKS = Score(COLUMN_WEIGHT, ROW_WEIGHT, VALUE_WEIGHT)


NO_MARKS = Score()


def partial_credit(overlap: Overlap) -> Score:
    """Score a wrong answer. Its cells scale every part, so shape alone earns little."""
    scale = _MOST_FOR_SHAPE + (_MOST_WHEN_WRONG - _MOST_FOR_SHAPE) * overlap.cells
    return Score(
        round(scale * COLUMN_WEIGHT * overlap.columns, 6),
        round(scale * ROW_WEIGHT * overlap.rows, 6),
        round(scale * VALUE_WEIGHT * overlap.cells, 6),
        overlap,
    )


def gain_over(score: Score, start: float) -> Score:
    """Scale a score to the share that it covers of the way from `start` to full marks."""
    if score.total <= start:
        return NO_MARKS
    scale = (score.total - start) / (1 - start) / score.total
    column, row, value = (round(scale * part, 6) for part in (score.column, score.row, score.value))
    return Score(column, row, value)
