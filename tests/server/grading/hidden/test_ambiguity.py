"""A result is definite only if no other right query could differ from it."""

from contextlib import closing

import pytest

from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.ambiguity import Standard, definite_result
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

DISTINCT = [("a", 1), ("b", 2)]
TIED = [("a", 1), ("b", 1)]


@pytest.fixture
def result_on(make_tasks):
    script = "CREATE TABLE t (name TEXT, n INT); INSERT INTO t VALUES ('z', 9)"
    task = load_catalogue([make_tasks(script, "SELECT n FROM t")]).get("own/0")
    database = PreparedTasks().open_for(task).database

    def result(rows, sql, standard=None):
        with closing(database.empty_copy()) as scratch, scratch.holding({"t": rows}):
            return definite_result(Gold(sql, database.engine), scratch, standard)

    return result


@pytest.mark.parametrize("standard", [None, Standard()])
@pytest.mark.parametrize(
    ("sql", "ambiguous"),
    [
        ("SELECT name FROM t ORDER BY n LIMIT 1", TIED),
        ("SELECT name FROM t ORDER BY n LIMIT 1", [("a", None), ("b", 1)]),
        ("SELECT name FROM t GROUP BY n", TIED),
    ],
    ids=["tie", "NULL sort key", "bare column"],
)
def test_rows_that_leave_the_gold_a_choice_are_refused(result_on, sql, ambiguous, standard):
    assert result_on(DISTINCT, sql, standard).gold.rows[0] == ("a",)
    assert result_on(ambiguous, sql, standard) is None


def test_any_rows_may_fill_an_unordered_limit_in_grading_but_not_in_an_example(result_on):
    sql = "SELECT name FROM t LIMIT 1"
    assert result_on(DISTINCT, sql, Standard()).cuts_tie
    assert result_on(DISTINCT, sql) is None


@pytest.mark.parametrize(
    ("standard", "is_met"),
    [
        (Standard(fewest_rows=3), False),
        (Standard(rewrites=["SELECT name FROM t WHERE n > 1"]), False),
        (Standard(rewrites=["SELECT name FROM t WHERE n > 0", "SELECT nothing"]), True),
        (Standard(admits=lambda _: False), False),
    ],
)
def test_a_standard_asks_more_of_the_rows(result_on, standard, is_met):
    assert (result_on(DISTINCT, "SELECT name FROM t", standard) is not None) == is_met
