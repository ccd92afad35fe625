"""Finds which of an answer's columns is which of the gold's, and applies the published rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product

from sql_env.server.engines.result import Result, Value
from sql_env.server.grading.compare.values import Cells, bag_of

# Only contrived, highly symmetric tables backtrack at all. This bounds what they can cost.
_MAX_WASTED_CELLS = 2_000_000
_MOST_PAIRS = 10_000
_RARE_VALUES = 4
_SPIDER_2_TOLERANCE = 0.01
_NO_VALUE = frozenset({"", "None", "NULL", "null", "NA", "N/A", "n/a", "NaN", "nan"})


def likely_pairs(
    gold_names: Sequence[str],
    gold: Sequence[Mapping[Value, int]],
    names: Sequence[str],
    answer: Sequence[Mapping[Value, int]],
) -> Iterable[tuple[int, int]]:
    """Pair the gold's and the answer's columns that are worth comparing, given their values.

    That is every pair, unless both results are very wide. Then a gold column is paired only by its
    position, its name, its whole content and each of its rarest values.
    """
    if len(gold) * len(answer) <= _MOST_PAIRS or not answer:
        return product(range(len(gold)), range(len(answer)))

    def marks(name: str, bag: Mapping[Value, int]) -> list[Hashable]:
        return [(name.lower(),), frozenset(bag.items())]

    holders: dict[Hashable, list[int]] = defaultdict(list)
    for a, bag in enumerate(answer):
        for mark in (*marks(names[a], bag), *bag):
            holders[mark].append(a)
    pairs = {(n, n) for n in range(min(len(gold), len(answer)))}
    asked: Counter[Hashable] = Counter()
    for g, bag in enumerate(gold):
        rare = sorted(filter(holders.__contains__, bag), key=lambda value: len(holders[value]))
        for mark in (*marks(gold_names[g], bag), *rare[:_RARE_VALUES]):
            if found := holders.get(mark):  # Columns with the same mark are handed out in turn.
                pairs.add((g, found[asked[mark] % len(found)]))
                asked[mark] += 1
    return pairs


def find_order(
    gold: Sequence[Cells],
    gold_tags: Sequence[int],
    answer: Sequence[Cells],
    answer_tags: Sequence[int],
) -> list[int] | None:
    """Find an order of the answer's columns under which its rows are a sub-bag of the gold's.

    A row matches only a row with the same tag, which is how order and ties are expressed.
    Columns are placed one at a time, and each placement splits the rows into finer classes, so a
    wrong one is noticed at once. Identical columns are tried once.
    """
    if len(gold) == len(answer) == 1:
        wanted = bag_of(list(zip(answer_tags, answer[0], strict=True)))
        held = bag_of(list(zip(gold_tags, gold[0], strict=True)))
        return [0] if all(held.get(cell, 0) >= count for cell, count in wanted.items()) else None
    spare: dict[Cells, list[int]] = {}
    for position, column in reversed(list(enumerate(answer))):
        spare.setdefault(column, []).append(position)
    choices = _choices(gold, list(spare), complete=len(gold_tags) == len(answer_tags))
    wasted = 0

    def placements(
        depth: int, gold_classes: Sequence[int], answer_classes: Sequence[int]
    ) -> Iterator[tuple[int, list[int], list[int]]]:
        nonlocal wasted
        ids: dict[Hashable, int] = {}
        pairs = zip(gold_classes, gold[depth], strict=True)
        finer = [ids.setdefault(pair, len(ids)) for pair in pairs]
        available = Counter(finer)
        for column in choices[depth]:
            if spare[column] and wasted < _MAX_WASTED_CELLS:
                classes = [ids.get(pair, -1) for pair in zip(answer_classes, column, strict=True)]
                if Counter(classes) <= available:
                    position = spare[column].pop()
                    yield position, finer, classes
                    spare[column].append(position)
                wasted += len(column)

    # An explicit stack, because a result may have more columns than Python has frames.
    order: list[int] = []
    stack = [placements(0, gold_tags, answer_tags)] if all(choices) else []
    while stack:
        del order[len(stack) - 1 :]
        placed = next(stack[-1], None)
        if placed is None:
            stack.pop()
            continue
        order.append(placed[0])
        if len(order) == len(gold):
            return order
        stack.append(placements(len(order), placed[1], placed[2]))
    return None


def _choices(
    gold: Sequence[Cells], answer: Sequence[Cells], *, complete: bool
) -> list[list[Cells]]:
    """List for each gold column the answer's columns that hold its values, in whatever rows."""
    if len(answer) == 1:
        return [list(answer)] * len(gold)
    if not complete:
        return [[c for c in answer if values.issuperset(c)] for values in map(set, gold)]
    by_bag: dict[Hashable, list[Cells]] = {}
    for column in answer:
        by_bag.setdefault(frozenset(bag_of(column).items()), []).append(column)
    return [by_bag.get(frozenset(bag_of(column).items()), []) for column in gold]


def spider_accepts(gold_sql: str, gold: Result, answer: Result) -> bool:
    """Spider's rule: equal bags under some column order, in order if the gold has "order by"."""
    if answer.rows == gold.rows:
        return True
    if len(answer.rows) != len(gold.rows) or len(answer.columns) != len(gold.columns):
        return False
    count = len(gold.rows)
    tags = range(count) if spider_is_ordered(gold_sql) else [0] * count
    gold_columns, columns = (list(zip(*r.rows, strict=True)) for r in (gold, answer))
    return find_order(gold_columns, tags, columns, tags) is not None


def spider_is_ordered(gold_sql: str) -> bool:
    return "order by" in gold_sql.lower()


def bird_accepts(gold: Result, answer: Result) -> bool:
    """BIRD's rule: equal sets of rows."""
    return set(answer.rows) == set(gold.rows)


def spider_2_accepts(gold: Result, answer: Result, *, ordered: bool) -> bool:
    """Spider 2.0's rule: each of the gold's columns is, by itself, one of the answer's."""
    if len(answer.rows) != len(gold.rows) or answer.left_out:
        return False
    wanted, given = (
        [_as_read(cells, ordered) for cells in zip(*r.rows, strict=True)] for r in (gold, answer)
    )
    return all(any(all(map(_is_near, column, other)) for other in given) for column in wanted)


def _as_read(column: Sequence[Value], ordered: bool) -> Sequence[float | str | None]:
    """Type a column as pandas does, through whose CSV files that rule sees both results."""
    texts = [None if str(cell) in _NO_VALUE else str(cell) for cell in column]
    cells: Sequence[float | str | None] = texts
    with suppress(ValueError):
        cells = [text and float(text) for text in texts]
    return cells if ordered else sorted(cells, key=lambda cell: (cell is None, cell))


def _is_near(one: float | str | None, other: float | str | None) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, abs_tol=_SPIDER_2_TOLERANCE)
    return one == other
