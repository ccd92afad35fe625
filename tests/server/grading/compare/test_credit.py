import pytest

from sql_env import Scorer, SQLEnvironment
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.verifier import DEFAULT_GRADING, Trial, judge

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
    assert swapped.value_score / swapped.row_score == pytest.approx(0.4 * 0.5 / 0.3, 1e-4)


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


@pytest.mark.parametrize("shown", ["name", "count(*)", "sum(id)", "id, age"])
def test_a_slip_at_a_boundary_outscores_no_condition_and_the_reversed_one(grader, shown):
    grade = grader(f"SELECT {shown} FROM p WHERE age > 112", PEOPLE)
    conditions = "age >= 112", "1", "age < 112"
    slip, *worse = (grade(f"SELECT {shown} FROM p WHERE {each}").reward for each in conditions)
    assert 1 > slip > max(worse)


def scores_on(answers):
    """The score of a count whose gold gives 10, 11 and so on. None stands for an error."""
    task, trials = load_catalogue([]).get("ecommerce/1"), []
    for wanted, count in enumerate(answers, 10):
        given = (
            QueryError("sql", "division by zero") if count is None else Result(("n",), [(count,)])
        )
        trials.append(Trial(Expected(Result(("n",), [(wanted,)])), given))
    return judge(task, "SELECT count(*) FROM t", trials, DEFAULT_GRADING).score.total


@pytest.mark.parametrize("wrong", [99, 0, None])
def test_failing_one_database_scores_high_and_each_further_failure_lower(wrong):
    right = [10, 11, 12, 13, 14, 15]
    scores = [scores_on(right[:-n] + [wrong] * n) for n in (1, 2, 3)]
    assert 0.8 >= scores[0] > 0.75 > scores[1] > scores[2] > 0
    assert scores[0] > scores_on([99, *right[1:-1], wrong])
    assert scores_on([99, *right[1:]]) > 0.75


def test_a_nearer_number_scores_higher_though_it_is_never_right():
    scores = [scores_on([n + error for n in range(10, 16)]) for error in (1, 3, 20)]
    assert 0.1 > scores[0] > scores[1] > scores[2] > 0


STAFF = f"""{PEOPLE}
ALTER TABLE p ADD city TEXT;
UPDATE p SET city = CASE WHEN id = 1 THEN 'Bath' WHEN id < 4 THEN 'Sale' ELSE 'York' END;
"""


@pytest.mark.parametrize(
    "gold",
    [
        "SELECT city FROM p GROUP BY city HAVING count(*) > 1",
        "SELECT upper(name) FROM p WHERE age > (SELECT min(age) FROM p)",
    ],
)
def test_an_honest_query_is_no_copy_though_some_values_are_on_every_variant(grader, gold):
    assert grader(gold, STAFF)(gold.replace(">", ">=")).reward > 0.3


@pytest.mark.parametrize(
    "spelt", ["'Sa' || 'le'", "char(83, 97, 108, 101)", '"char"(83, 97, 108, 101)', "trim(' Sale')"]
)
def test_a_copy_earns_nothing_however_its_text_is_spelt(grader, spelt):
    grade = grader("SELECT city FROM p GROUP BY city HAVING count(*) = 2", STAFF)
    assert grade(f"SELECT {spelt}").reward == 0


@pytest.mark.parametrize("elsewhere", ["SELECT name, age FROM p", f"{GOLD} - 3"])
def test_pasting_the_result_on_the_real_database_gains_nothing(grader, elsewhere):
    grade = grader(GOLD, PEOPLE)
    is_real = "((SELECT count(*) * sum(age) FROM p) = 44200)"
    both = f"{COPY} WHERE {is_real} UNION ALL SELECT * FROM ({elsewhere}) WHERE NOT {is_real}"
    assert grade(both).miss == "hidden_data"
    assert 0 < grade(both).reward <= grade(elsewhere).reward


@pytest.mark.parametrize(
    ("gold", "answer", "miss"),
    [
        ("round(x, 2)", "round(x + 0.01, 2)", "values"),
        ("round(x + 0.01, 2)", "round(x, 2)", "values"),
        ("round(x, 2)", "x + 0.013", "values"),
        ("x", "x + 0.01", "values"),
        ("round(x + 0.01, 1)", "round(x + 0.01, 2)", "rounding"),
        ("x", "CAST(x AS INTEGER)", "rounding"),
        ("x + 0.013", "printf('%.2f', x + 0.013)", "rounding"),
        ("round(x / 7, 2), round(x / 3, 2)", "round(x / 7, 2), x / 3", "rounding"),
    ],
)
def test_only_rounding_otherwise_is_called_rounding(grader, gold, answer, miss):
    query = "SELECT {} FROM (SELECT avg(age) - 59.3 AS x FROM p)"
    graded = grader(query.format(gold), PEOPLE)(query.format(answer))
    assert graded.miss == miss
    assert miss == "rounding" or graded.reward <= 0.1
