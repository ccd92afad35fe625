import pytest

from sql_env import Scorer, SQLEnvironment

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
        "SELECT -id FROM p",
        "SELECT -id AS name, -age AS age FROM p WHERE id <= 10",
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


COPY = "SELECT * FROM (VALUES " + ", ".join(f"('name {n}', {100 + n})" for n in range(1, 11)) + ")"
MOVING = "(SELECT count(*) FROM p)"


@pytest.mark.parametrize(
    "disguise",
    [
        "{}",
        "SELECT *, NULL FROM ({})",
        f"SELECT *, {MOVING} FROM ({{}})",
        "SELECT column1 AS name FROM ({})",
        "SELECT * FROM ({}) LIMIT 9",
        "SELECT c.* FROM ({}) c, (VALUES (1), (2))",
        "{} UNION ALL SELECT NULL, NULL",
        f"{{}} UNION ALL SELECT 'x', {MOVING}",
        f"SELECT * FROM ({{}}) WHERE {MOVING} = 20",
    ],
)
def test_a_copy_earns_nothing_however_it_is_spoilt(grader, disguise):
    assert grader(GOLD, PEOPLE)(disguise.format(COPY)).reward == 0


@pytest.mark.parametrize(
    ("gold", "near_miss"),
    [
        (GOLD, "SELECT name, age, id FROM p WHERE id <= 10"),
        (f"{GOLD} ORDER BY age", f"{GOLD} ORDER BY age DESC"),
        ("SELECT avg(age) / 7 FROM p", "SELECT round(avg(age) / 7, 2) FROM p"),
        ("SELECT round(avg(age) / 7, 1) FROM p", "SELECT avg(age) / 7 FROM p"),
        ("SELECT count(*) FROM p", "SELECT count(*), 'people' FROM p"),
    ],
)
def test_an_honest_near_miss_earns_about_half_or_more(grader, gold, near_miss):
    assert 0.45 <= grader(gold, PEOPLE)(near_miss).reward <= 0.8


def test_a_pasted_ranking_earns_little_though_its_values_are_always_right():
    gold = "SELECT status FROM orders GROUP BY 1 ORDER BY count(*) DESC"
    pasted = "VALUES ('completed'), ('pending'), ('cancelled')"
    moving = f"SELECT *, (SELECT count(*) FROM orders) FROM ({pasted})"
    answers = pasted, f"{pasted}, ('x')", moving
    rewards = [Scorer().score(sql, db_id="ecommerce", gold=gold).reward for sql in answers]
    assert rewards[:2] == [0, 0]
    assert rewards[2] <= 0.2


def test_zero_is_no_rounding_of_a_small_number(grader):
    grade = grader("SELECT avg(age) / 700 FROM p", PEOPLE)
    assert grade("SELECT iif(count(*) = 20, 0.2, 0) FROM p").reward == 0
    assert grade("SELECT 0").miss == "values"


def test_an_extra_column_that_holds_the_real_answer_does_not_make_a_copy(grader):
    grade = grader("SELECT count(*) FROM p", PEOPLE)
    assert grade("SELECT count(*), 20 FROM p").reward > 0.45
