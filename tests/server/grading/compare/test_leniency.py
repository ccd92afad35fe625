import json

import pytest

from sql_env import SQLEnvironment
from sql_env.errors import DataError, UsageError

SCRIPT = """
CREATE TABLE p (id INTEGER PRIMARY KEY, name TEXT, city TEXT, score REAL, boss INT);
WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 20)
INSERT INTO p SELECT x, 'name ' || x, 'city ' || (x % 3), 1 + x / 7.0, 21 - x FROM c;
"""
AVERAGES = "SELECT city, avg(score) FROM p GROUP BY city"
ROUNDED = "SELECT city, round(avg(score), 2) FROM p GROUP BY city"


@pytest.fixture(scope="module")
def play(make_database):
    file = make_database(SCRIPT).with_name("own.jsonl")

    def for_task(gold, options=None, **fields):
        file.write_text(json.dumps({"db": "db.sqlite", "question": "?", "query": gold, **fields}))
        env = SQLEnvironment(data=file)

        def answer(sql):
            env.reset(task_id="own/0", **options or {})
            return env.step(sql)

        return answer

    return for_task


@pytest.mark.parametrize(
    ("gold", "answer", "allowed"),
    [
        (AVERAGES, ROUNDED, {"decimals": 2}),
        (ROUNDED, AVERAGES, {"decimals": 2}),
        (ROUNDED, "SELECT city, printf('%.2f', avg(score)) FROM p GROUP BY 1", {"decimals": 2}),
        (
            "SELECT name, score FROM p ORDER BY score",
            "SELECT name, round(score) FROM p ORDER BY 2, 1 DESC",
            {"decimals": 0},
        ),
        ("SELECT name FROM p", "SELECT * FROM p", {"allow_extra_columns": True}),
        ("SELECT name, boss FROM p", "SELECT id, name, boss FROM p", {"allow_extra_columns": True}),
        (
            AVERAGES,
            "SELECT count(*), city, round(avg(score), 1) FROM p GROUP BY city",
            {"decimals": 1, "allow_extra_columns": True},
        ),
    ],
)
def test_what_a_task_or_a_reset_allows_passes_there_alone(play, gold, answer, allowed):
    assert not play(gold)(answer).correct
    assert play(gold, **allowed)(answer).reward == 1.0
    assert play(gold, allowed)(answer).reward == 1.0
    assert play(gold, allowed | {"verifier": "bird"})(answer).reward == 1.0


def test_decimals_allow_no_coarser_rounding(play):
    assert play(AVERAGES, decimals=3)(ROUNDED).miss == "rounding"


def test_extra_columns_cannot_offer_every_answer(play):
    grade = play("SELECT count(*) FROM p WHERE city = 'city 1'", allow_extra_columns=True)
    every_count = ", ".join(map(str, range(60)))
    for sql in (f"SELECT {every_count}", f"SELECT {every_count}, max(name) FROM p"):
        assert grade(sql).reward == 0


def test_an_answer_must_match_one_and_the_same_gold_everywhere(play):
    names, ids = "SELECT name FROM p WHERE id > 5", "SELECT id FROM p WHERE id > 5"
    grade = play(names, alternatives=[ids], version=2)
    assert [grade(sql).reward for sql in (names, ids)] == [1.0, 1.0]
    mixed = "SELECT iif((SELECT count(*) FROM p) = 20, name, id) FROM p WHERE id > 5"
    assert grade(mixed).miss == "hidden_data"
    assert 0.2 < grade("SELECT id, city FROM p WHERE id > 5").reward < 0.8


def test_a_broken_alternative_is_named_and_not_passed_over(play):
    with pytest.raises(UsageError, match="no such column: nope"):
        play("SELECT name FROM p", alternatives=["SELECT nope"], version=2)("SELECT name FROM p")


@pytest.mark.parametrize(
    "fields",
    [
        {"decimals": -1},
        {"decimals": "two"},
        {"allow_extra_columns": "maybe"},
        {"alternatives": [1]},
        {"alternatives": {"a": "SELECT 1"}},
        {"alternatives": "['SELECT 1']"},
        {"alternatives": ["SELECT 1"] * 65},
    ],
)
def test_a_bad_allowance_names_its_field_and_line(play, fields):
    with pytest.raises(DataError, match=f"line 1: .*{next(iter(fields))}"):
        play("SELECT name FROM p", version=2, **fields)
