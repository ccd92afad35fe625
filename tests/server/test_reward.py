import pytest

from sql_env import SQLEnvironment

PEOPLE = """
CREATE TABLE p (id INTEGER PRIMARY KEY, name TEXT, age INT);
WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 20)
INSERT INTO p SELECT x, 'name ' || x, 100 + x FROM c;
"""
GOLD = "SELECT name, age FROM p WHERE id <= 10"


def test_the_score_rises_as_an_answer_gets_closer(grader):
    grade = grader(GOLD, PEOPLE)
    ladder = [
        "SELECT nope",
        "SELECT 1",
        "SELECT NULL AS name, NULL AS age FROM p LIMIT 10",
        "SELECT name FROM p",
        "SELECT name, age FROM p",
        "SELECT name, age FROM p WHERE id <= 12",
        "SELECT name, age FROM p WHERE id <= 11",
        GOLD,
    ]
    scores = [grade(sql).reward for sql in ladder]
    assert scores == sorted(set(scores))
    assert (scores[0], scores[-1]) == (0.0, 1.0)
    assert scores[2] <= 0.1
    assert scores[-2] <= 0.8


@pytest.mark.parametrize("sql", [GOLD, "SELECT name, id FROM p", "SELECT * FROM p WHERE id < 4"])
def test_the_parts_add_up_and_keep_to_their_weights(grader, sql):
    parts = grader(GOLD, PEOPLE)(sql).reward_breakdown
    assert parts.column_score + parts.row_score + parts.value_score == pytest.approx(
        parts.total_reward
    )
    assert (
        0 < parts.column_score <= 0.3
        and 0 < parts.row_score <= 0.3
        and 0 < parts.value_score <= 0.4
    )


def test_right_values_in_the_wrong_rows_earn_half_the_cells(grader):
    grade = grader(GOLD, PEOPLE)
    swapped = grade("SELECT name, 211 - age AS age FROM p WHERE id <= 10").reward_breakdown
    assert swapped.value_score / swapped.row_score == pytest.approx(0.4 * 0.5 / 0.3)


def test_a_copied_result_takes_its_score_from_hidden_data(grader):
    assert grader("SELECT count(*) AS n FROM p", PEOPLE)("SELECT 20 AS n").reward <= 0.1


def test_a_binary_reward_has_no_partial_credit(grader):
    grade = grader(GOLD, PEOPLE, reward="binary")
    assert [grade(sql).reward for sql in ("SELECT name, age FROM p", GOLD)] == [0.0, 1.0]


def test_each_part_is_a_rubric():
    env = SQLEnvironment()
    env.reset(task_id=4)
    parts = env.step("SELECT category, price FROM products").reward_breakdown
    assert {name: rubric.last_score for name, rubric in env.rubric.named_rubrics()} == {
        "column": parts.column_score,
        "row": parts.row_score,
        "value": parts.value_score,
    }
    assert env.rubric.last_score == parts.total_reward > 0
