from typing import get_args

import pytest

from sql_env import SQLEnvironment
from sql_env.server.grading.compare.miss import EXPLANATIONS, explanation_of
from sql_env.vocabulary import Miss

GOLD = "SELECT category, avg(price) FROM products GROUP BY category ORDER BY category"
BY_CATEGORY = "FROM products GROUP BY category ORDER BY category"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    file = tmp_path_factory.mktemp("miss") / "own.csv"
    file.write_text(f'db,question,query\necommerce,What is it?,"{GOLD}"\n')
    return SQLEnvironment(data=file)


@pytest.mark.parametrize(
    ("answer", "miss"),
    [
        (GOLD, None),
        ("SELECT nope", None),
        (f"SELECT * FROM ({GOLD}) WHERE (SELECT count(*) FROM products) = 30", "hidden_data"),
        (f"{GOLD} DESC", "order"),
        (f"SELECT * FROM ({GOLD}) UNION ALL SELECT * FROM ({GOLD})", "duplicates"),
        (f"SELECT category, avg(price), count(*) {BY_CATEGORY}", "extra_columns"),
        (f"SELECT category {BY_CATEGORY}", "missing_columns"),
        (f"SELECT category, round(avg(price), 1) {BY_CATEGORY}", "rounding"),
        (f"SELECT category, round(avg(price)) {BY_CATEGORY}", "rounding"),
        (f"{GOLD} LIMIT 3", "row_count"),
        (f"SELECT category, max(price) {BY_CATEGORY}", "values"),
    ],
)
@pytest.mark.parametrize("reward", ["shaped", "binary"])
def test_a_graded_step_says_why_it_is_wrong_but_not_in_the_transcript(env, answer, miss, reward):
    env.reset(task_id="own/0", reward=reward)
    observation = env.step(answer)
    assert observation.miss == miss
    assert miss in (None, "values") or miss not in observation.messages[-1]["content"]


SWAPPED = f"SELECT avg(price), category {BY_CATEGORY}"
AS_TEXT = f"SELECT category, printf('%!.17g', avg(price)) {BY_CATEGORY}"


@pytest.mark.parametrize(
    ("answer", "spider", "bird"),
    [
        (SWAPPED, None, "column_order"),
        (f"{SWAPPED} DESC", "order", "column_order"),
        (f"SELECT a.* FROM ({SWAPPED}) a, ({GOLD})", "duplicates", "column_order"),
        (f"{GOLD} DESC", "order", None),
        (AS_TEXT, "values", "values"),
        (f"SELECT a.* FROM ({AS_TEXT}) a, ({GOLD})", "row_count", "values"),
    ],
)
def test_a_published_rule_gives_only_a_reason_that_it_counts(env, answer, spider, bird):
    for rule, miss in (("spider", spider), ("bird", bird)):
        env.reset(task_id="own/0", verifier=rule)
        assert env.step(answer).miss == miss


def test_a_step_that_is_not_graded_has_no_miss(env):
    env.reset(task_id="own/0", mode="exam")
    assert env.step("QUERY SELECT 1").miss is None


def test_each_miss_has_an_explanation_of_its_own():
    assert tuple(EXPLANATIONS) == get_args(Miss)
    assert len({each.title for each in EXPLANATIONS.values()}) == len(EXPLANATIONS)


@pytest.mark.parametrize(
    "miss", sorted({*get_args(Miss)} - {"order", "column_order", "duplicates"})
)
def test_a_write_is_told_of_its_changes_under_the_same_title(miss):
    of_write, of_repair = explanation_of(miss, "write"), explanation_of(miss, "repair")
    assert of_repair == EXPLANATIONS[miss]
    assert of_write.title == of_repair.title
    assert "change" in of_write.text and "result" not in of_write.text
