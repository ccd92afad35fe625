from collections import Counter
from random import Random

import pytest

from sql_env.server.engines.result import Changes, Result
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.columns import bird_accepts, spider_accepts
from sql_env.server.grading.compare.difference import of_changes, of_results
from sql_env.server.grading.compare.expected import Expected, Ties
from sql_env.vocabulary import RULES

CELLS = (0, 1, "1", 2, 0.1 + 0.2, 0.3, "a", None)


def result(rows, width=None):
    return Result(tuple("abcdefghij"[: width or len(rows[0])]), list(rows))


def differ(gold, answer, rule="robust", ordered=False):
    return of_results(Expected(result(gold), ordered), result(answer), rule, ordered)


def marked(difference):
    return [(row.mark, *row.cells) for row in difference.rows]


def near(random, rows, pool):
    """The rows after a few slips, of which some are none under some rules."""
    rows, order = list(rows), random.sample(range(len(rows[0])), len(rows[0]))
    slips = [
        lambda: random.shuffle(rows),
        lambda: rows.append(random.choice(pool)),
        lambda: rows.__setitem__(-1, random.choice(pool)),
        lambda: rows.__setitem__(0, (random.choice(CELLS), *rows[0][1:])),
    ]
    for slip in random.sample(slips, random.randrange(3)):
        slip()
    rows = rows[random.random() < 0.1 :]
    return [tuple(row[n] for n in order) for row in rows] if random.random() < 0.5 else rows


@pytest.mark.parametrize("rule", RULES)
def test_rows_are_marked_exactly_when_the_rule_rejects_them(rule):
    random, verdicts = Random(0), Counter()
    for _ in range(600):
        width, size, ordered = (
            random.choice([1, 2, 3, 8]),
            random.randint(1, 5),
            random.random() < 0.5,
        )
        pool = [tuple(random.choices(CELLS, k=width)) for _ in range(size + random.randrange(3))]
        ranks = sorted(random.choices(range(3), k=size))
        ranks += ranks[-1:] * (len(pool) - size)
        gold = result(pool[:size])
        answer = result(near(random, gold.rows, pool), width)
        expected = Expected(gold, ordered, Ties(pool, ranks))
        accepted = {
            "robust": expected.accepts(answer),
            "spider": spider_accepts("order by" * ordered, gold, answer),
            "bird": bird_accepts(gold, answer),
        }[rule]
        found = of_results(expected, answer, rule, ordered and rule != "bird")
        assert (not found.rows) == accepted == (not (found.missing or found.extra or found.moved))
        if rule == "spider":
            assert found.missing - found.extra == size - len(answer.rows)
        verdicts[accepted] += 1
    assert min(verdicts[True], verdicts[False]) > 100


@pytest.mark.parametrize("size", [300, 4000])
def test_a_late_row_is_found_under_any_order_of_columns_and_set_beside_its_like(size):
    gold = [(n, f"name {n}", n / 4) for n in range(size)]
    answer = [(price, n, name) for n, name, price in gold[:-2]] + [(0.5, size - 1, gold[-1][1])]
    found = differ(gold, answer[::-1])
    assert [(row.mark, row.cells[0], row.differing) for row in found.rows] == [
        ("missing", f"{size - 2}", ()),
        ("missing", f"{size - 1}", (2,)),
        ("extra", f"{size - 1}", (2,)),
    ]
    assert "Similar rows differ in c." in found.summary


def test_a_wholly_wrong_column_is_named_though_the_others_are_in_another_order():
    found = differ([(n, f"n{n}", 0.5) for n in range(9)], [(f"n{n}", 0.7, n) for n in range(9)])
    assert found.summary.endswith("Similar rows differ in c.")


def test_all_rows_are_counted_though_few_are_shown():
    found = differ([(n,) for n in range(500)], [(n,) for n in range(400, 530)])
    assert (found.missing, found.extra, len(found.rows), found.left_out) == (400, 30, 40, 390)


def test_repeats_are_counted_unless_the_rule_ignores_them():
    gold, answer = [("a",), ("b",), ("c",)], [("a",)] * 3 + [("b",)]
    found = differ(gold, answer)
    assert [(row.mark, row.remark) for row in found.rows] == [
        ("missing", ""),
        ("extra", "1 in the gold, 3 in the answer"),
    ]
    assert (found.extra, found.left_out) == (2, 0)
    assert marked(differ(gold, answer, "bird")) == [("missing", "'c'")]


def test_a_row_out_of_place_has_both_its_positions():
    gold = [(n,) for n in range(100)]
    found = differ(gold, [*gold[:98], gold[99], gold[98]], ordered=True)
    assert marked(found) == [("moved", "99"), ("moved", "98")]
    assert found.rows[0].remark == "is row 99, should be 100"


def test_columns_that_differ_are_named():
    rows = [(1, "x", 2.5), (2, "y", 3.5)]
    narrow = [(c, a) for a, _, c in rows]
    assert differ(rows, narrow).summary.startswith("Missing column: b.")
    assert differ(narrow, rows).summary.startswith("Extra column: b.")
    assert not differ(rows, narrow).rows
    assert differ(rows, [(7, 9)]).summary.startswith("Missing column: c.")
    unrelated = of_results(Expected(result(rows)), Result(("total",), [(9,)]), "robust", False)
    assert (unrelated.summary[:9], unrelated.missing, unrelated.extra) == ("No column", 2, 1)
    swapped = differ(rows, [(b, c, a) for a, b, c in rows], "bird")
    assert "would match in this order: c, a, b." in swapped.summary


def test_another_reading_of_the_gold_is_used_if_it_is_nearer():
    expected = Expected(result([("a", 1), ("b", 2)]), readings=(result([("z", 1), ("b", 2)]),))
    found = of_results(expected, result([("z", 1)]), "robust", False)
    assert marked(found) == [("missing", "'b'", "2")]


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("x" * 300 + "a", "x" * 300 + "b"),
        (b"x" * 300 + b"a", b"x" * 300 + b"b"),
        ("caf\u00e9", "cafe\u0301"),
        ("a b", "a\u00a0b"),
        ("ab", "a\u200bb"),
    ],
)
def test_cells_that_look_alike_are_spelt_apart(gold, answer):
    ours, theirs = (row.cells[0] for row in differ([(gold,)], [(answer,)]).rows)
    assert ours != theirs and (ours + theirs).isascii() and len(ours) < 60


def write_differs(gold, answer, decimals=None, **more):
    expected = ExpectedChanges(Changes({"t": gold}), **more)
    found = list(of_changes(expected, Changes({"t": answer}), {}, decimals))
    assert (not found) == expected.accepts(Changes({"t": answer}), decimals)
    return [row for each in found for row in marked(each)]


def test_a_write_differs_only_where_it_leaves_another_table():
    raised = [((n, 1.0), (n, 2.0)) for n in range(100)]
    replaced = [change for old, new in raised for change in ((old, None), (None, new))]
    assert write_differs(raised, replaced) == []
    assert write_differs(raised, replaced[:-2]) == [("missing", "update", "99", "2.0")]
    off = [*raised[:-1], ((99, 1.0), (99, 2.001))]
    assert write_differs(raised, off, decimals=2) == []
    assert [row[-1] for row in write_differs(raised, off)] == ["2.0", "2.001"]
    both = write_differs([((1, 5), None)], [((1, 5), (1, 6))])
    assert [row[:2] for row in both] == [("missing", "delete"), ("extra", "update")]


def test_new_rows_may_have_each_others_ids():
    def added(*names, first=1):
        return [(None, row) for row in enumerate(names, first)]

    ids = {"numbered": {"t": 0}}
    assert write_differs(added(*"abc"), added(*"cba"), **ids) == []
    assert write_differs(added(*"abc"), added(*"bc"), **ids) == [("missing", "insert", "1", "'a'")]
    assert [row[2] for row in write_differs(added("a"), added("a", first=9), **ids)] == ["1", "9"]


def test_changes_are_marked_exactly_when_the_tables_end_up_otherwise():
    random = Random(0)

    def write():
        old = [((n, 0), random.choice([None, (n, 1)])) for n in range(2) if random.random() < 0.7]
        return old + [(None, (n, random.randrange(2))) for n in range(2, random.randint(2, 4))]

    found = [write_differs(write(), write(), numbered={"t": 0}) for _ in range(500)]
    assert 5 < found.count([]) < 400
