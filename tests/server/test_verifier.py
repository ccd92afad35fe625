import json
import os
import random
import subprocess
import sys

import pytest

from sql_env import SQLAction, SQLEnvironment

TIED = "SELECT name FROM t ORDER BY n LIMIT 1"

RIGHT = [
    (
        "SELECT n, count(*) FROM t GROUP BY n",
        "SELECT count(name), n FROM t GROUP BY n ORDER BY n DESC",
    ),
    ("SELECT name FROM (SELECT * FROM t ORDER BY n)", "SELECT name FROM t ORDER BY name DESC"),
    ("SELECT name, n FROM t ORDER BY n DESC", "SELECT name, n FROM t ORDER BY n DESC, name DESC"),
    ("SELECT name FROM t ORDER BY n", "SELECT name FROM t ORDER BY n, name DESC"),
    ("SELECT name, -n AS m FROM t ORDER BY m", "SELECT name, -n FROM t ORDER BY 2, 1 DESC"),
    (
        "SELECT n, name FROM t UNION SELECT 1, 'd' ORDER BY n",
        "SELECT n, name FROM t UNION SELECT 1, 'd' ORDER BY 1, 2 DESC",
    ),
    (TIED, "SELECT name FROM t ORDER BY n, name DESC LIMIT 1"),
    (TIED, "SELECT name FROM t WHERE n = (SELECT min(n) FROM t)"),
    (
        "SELECT name FROM t ORDER BY n LIMIT 1 OFFSET 1",
        "SELECT name FROM t ORDER BY n, name DESC LIMIT 1, 1",
    ),
    ("SELECT name FROM t LIMIT 2", "SELECT name FROM t ORDER BY name DESC LIMIT 2"),
    (f"SELECT upper(({TIED}))", "SELECT upper(name) FROM t ORDER BY n, name DESC LIMIT 1"),
    (
        "SELECT sum(value) FROM t",
        "SELECT sum(value) FROM (SELECT * FROM t ORDER BY value DESC LIMIT 9999)",
    ),
    ("SELECT sum(value) FROM t", "SELECT round(sum(value), 10) FROM t"),
    ("SELECT count(*) FROM t", "SELECT count(*) * 1.0 AS total FROM t"),
    ("SELECT n FROM t", "SELECT CAST(n AS TEXT) FROM t"),
    ("SELECT n - 1 FROM t", "SELECT n - 1 FROM t"),
    ("SELECT name FROM t WHERE n > 1", "SELECT name FROM t WHERE n >= 2"),
    ("SELECT n FROM t WHERE name = 'z'", "SELECT n FROM t WHERE name IN ('z')"),
]
WRONG = [
    ("SELECT DISTINCT n FROM t", "SELECT n FROM t"),
    ("SELECT name FROM t ORDER BY name", "SELECT name FROM t ORDER BY name DESC"),
    ("SELECT name, n FROM t WHERE name < 'c'", "SELECT name, 4 - n FROM t WHERE name < 'c'"),
    ("SELECT value FROM t", "SELECT coalesce(value, 0) FROM t"),
    ("SELECT count(*) FROM t", "SELECT 3"),
    ("SELECT count(*) FROM t", "SELECT 3 FROM t LIMIT 1"),
    ("SELECT n FROM t WHERE name = 'z'", "SELECT n FROM t WHERE 0"),
    ("SELECT name, n FROM t", "SELECT name, n, value FROM t"),
    ("SELECT n FROM t", "SELECT '0' || n FROM t"),
    ("SELECT name FROM t", "SELECT upper(name) FROM t"),
    ("SELECT n + 1000000000000 FROM t", "SELECT n + 1000000000001 FROM t"),
    ("SELECT name FROM t WHERE n > 2", "SELECT name FROM t WHERE n >= 2"),
    ("SELECT name FROM t WHERE name LIKE '%a%'", "SELECT name FROM t WHERE name LIKE 'a%'"),
    ("SELECT name FROM t WHERE n = 3 AND value < 0.15", "SELECT name FROM t WHERE n = 3"),
    (TIED, "SELECT name FROM t ORDER BY n DESC LIMIT 1"),
    (TIED, "SELECT name FROM t ORDER BY n LIMIT 2"),
    ("SELECT name FROM t LIMIT 2", "SELECT name FROM t"),
]


@pytest.mark.parametrize(("gold", "answer"), RIGHT)
def test_a_right_answer_scores_exactly_one(grader, gold, answer):
    observation = grader(gold)(answer)
    assert (observation.correct, observation.reward) == (True, 1.0)


@pytest.mark.parametrize(("gold", "answer"), WRONG)
def test_a_wrong_answer_is_not_correct(grader, gold, answer):
    grade = grader(gold)
    assert grade(gold).correct
    observation = grade(answer)
    assert (observation.correct, observation.error) == (False, None)
    assert observation.reward <= 0.8


@pytest.mark.parametrize(
    ("gold", "answer", "passes"),
    [
        ("SELECT count(*) FROM t", "SELECT 3", {"spider", "bird"}),
        ("SELECT DISTINCT n FROM t", "SELECT n FROM t", {"bird"}),
        ("SELECT name, n FROM t", "SELECT n, name FROM t", {"robust", "spider"}),
        (
            "SELECT name FROM t ORDER BY n",
            "SELECT name FROM t ORDER BY n, 1 DESC",
            {"robust", "bird"},
        ),
    ],
)
def test_the_published_rules_keep_their_own_quirks(grader, gold, answer, passes):
    rules = ("robust", "spider", "bird")
    assert {rule for rule in rules if grader(gold, verifier=rule)(answer).correct} == passes


def test_a_task_can_override_what_its_gold_implies_about_order(make_database, small):
    file = make_database(small).with_name("own.jsonl")
    task = {"db": "db.sqlite", "question": "?"}
    lines = [
        task | {"query": "SELECT name FROM t ORDER BY n DESC, name LIMIT 2", "ordered": False},
        task
        | {"query": "SELECT name FROM (SELECT * FROM t ORDER BY name LIMIT 99)", "ordered": True},
    ]
    file.write_text("\n".join(map(json.dumps, lines)))
    env = SQLEnvironment(data=file)
    verdicts = []
    for index, line in enumerate(lines):
        env.reset(split="own", index=index)
        verdicts.append(env.step(f"SELECT * FROM ({line['query']}) ORDER BY 1 DESC").correct)
    assert verdicts == [True, False]


def test_aliases_column_order_row_order_and_history_never_change_a_grade():
    rng = random.Random(0)
    env = SQLEnvironment()
    columns = ["category", "round(avg(price), 2)"]
    grades = {2: set(), 1: set()}
    for _ in range(40):
        threshold = rng.choice([2, 1])
        shown = [f"{c} AS c{rng.randrange(99)}" for c in rng.sample(columns, 2)]
        order = rng.choice(["1", "2 DESC", "length(category), 1 DESC"])
        env.reset(seed=rng.randrange(100))
        env.step("SELECT 1")
        env.reset(task_id=4)
        sql = f"SELECT {', '.join(shown)} FROM products GROUP BY category"
        unordered = f"SELECT * FROM ({sql} HAVING count(*) > {threshold} ORDER BY {order})"
        by_price = (
            f"{unordered} ORDER BY {1 + shown.index(next(c for c in shown if 'avg' in c))} DESC"
        )
        if len({c.split()[-1] for c in shown}) == 2:
            observation = env.step(by_price if threshold == 2 else unordered)
            grades[threshold].add((observation.correct, observation.reward))
    assert grades[2] == {(True, 1.0)}
    assert len(grades[1]) == 1


@pytest.mark.full
def test_variants_are_the_same_whatever_the_hash_seed_or_the_order_of_tasks():
    program = """
import hashlib, sys
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.grading.prepared.tasks import PreparedTasks
prepared, catalogue = PreparedTasks(), load_catalogue()
tasks = [*catalogue.splits["ecommerce"][:8], *catalogue.splits["school"][::6]][:: int(sys.argv[1])]
images = {task.id: [h.database.source for h in prepared.hidden(task)] for task in tasks}
assert all(images.values())
print(hashlib.sha256(repr(sorted(images.items())).encode()).hexdigest())
"""
    digests = {
        subprocess.check_output(
            [sys.executable, "-Pc", program, step], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, step in (("1", "1"), ("2", "-1"))
    }
    assert len(digests) == 1


def test_an_answer_that_fails_only_on_hidden_data_reveals_none_of_it(grader):
    observation = grader("SELECT count(*) FROM t")(
        "SELECT iif(count(*) = 3, 3, json(group_concat(name))) FROM t"
    )
    assert (observation.correct, observation.reward, observation.error) == (False, 0.0, None)
    assert list(observation.result_preview[0].values()) == [3]


def test_a_gold_that_calls_random_can_be_played_but_not_matched(make_tasks, small):
    gold = "SELECT name, random() FROM t"
    env = SQLEnvironment(data=make_tasks(small, gold))
    env.reset(task_id="own/0")
    assert env.step(SQLAction(action_description=gold)).error.kind == "forbidden"
