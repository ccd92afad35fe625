import random
from collections import Counter
from itertools import permutations

import pytest

from sql_env.server.engines.result import Result
from sql_env.server.grading.compare.credit import overlap
from sql_env.server.grading.compare.expected import Expected, Ties


def result(rows):
    return Result(tuple(f"c{n}" for n in range(len(rows[0]))), rows)


def shuffled(rng, rows):
    order = rng.sample(range(len(rows[0])), len(rows[0]))
    return [tuple(row[c] for c in order) for row in rng.sample(rows, len(rows))]


def test_the_search_agrees_with_trying_every_column_order():
    rng, verdicts = random.Random(0), Counter()
    for _ in range(1500):
        width, height = rng.randint(1, 4), rng.randint(1, 5)
        gold = [tuple(rng.choice([0, 1, None]) for _ in range(width)) for _ in range(height)]
        # Shuffling one column keeps every column's values, so only alignment can tell.
        moved = rng.sample([row[0] for row in gold], height)
        answer = shuffled(rng, [(cell, *row[1:]) for cell, row in zip(moved, gold, strict=True)])
        ordered = rng.random() < 0.3
        form = list if ordered else Counter
        truth = any(
            form(tuple(row[c] for c in order) for row in answer) == form(gold)
            for order in permutations(range(width))
        )
        assert Expected(result(gold), ordered).accepts(result(answer)) == truth
        verdicts[truth] += 1
    assert min(verdicts.values()) > 300


def test_a_wide_result_with_many_equal_columns_is_decided():
    rng = random.Random(1)
    gold = [
        (*[0] * 700, *[n % 2] * 700, *(rng.randint(0, 1) for _ in range(100))) for n in range(20)
    ]
    answer = shuffled(rng, gold)
    assert Expected(result(gold)).accepts(result(answer))
    answer[0] = (1 - answer[0][0], *answer[0][1:])
    assert not Expected(result(gold)).accepts(result(answer))


@pytest.mark.parametrize(
    ("gold", "answer", "equal"),
    [
        (1, 1.0, True),
        (1, "1", True),
        (2.5, "2.5", True),
        (0.3, 0.1 + 0.2, True),
        (0, 1e-12, True),
        (1e15, 1e15 + 1, True),
        (float("inf"), float("inf"), True),
        (1, "01", False),
        ("1", "1.0", False),
        ("a", "a ", False),
        ("a", b"a", False),
        (None, 0, False),
        (1.0, 1.00001, False),
        (2**62, 2**62 + 1, False),
    ],
)
def test_cells_are_equal_as_documented(gold, answer, equal):
    for first, second in ((gold, answer), (answer, gold)):
        assert Expected(result([(first, "x")])).accepts(result([("x", second)])) == equal


def test_floats_that_differ_only_by_noise_match_in_any_row():
    gold = [(0.3, "a"), (0.1 + 0.2, "b")]
    assert Expected(result(gold)).accepts(result([(0.3, "b"), (0.1 + 0.2, "a")]))


def test_without_order_tied_rows_still_cannot_replace_sure_ones():
    ties = Ties([("a",), ("b",), ("c",)], ranks=[0, 1, 1])
    expected = Expected(result([("a",), ("b",)]), ordered=False, ties=ties)
    assert expected.accepts(result([("c",), ("a",)]))
    assert not expected.accepts(result([("b",), ("c",)]))


def test_overlap_does_not_depend_on_the_order_of_rows():
    rng = random.Random(2)
    for _ in range(200):
        gold, answer = ([tuple(rng.choices(range(3), k=3)) for _ in range(6)] for _ in range(2))
        expected = Expected(result(gold))
        assert overlap(expected, result(answer)) == overlap(expected, result(answer[::-1]))
