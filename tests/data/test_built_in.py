import hashlib
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.resources import files

import pytest

from sql_env import SQLEnvironment, data
from sql_env.data import BUILT_IN
from sql_env.server.grading.audit import audit
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.vocabulary import DIFFICULTIES


def run(name, sql):
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(BUILT_IN[name]())
        cursor = db.execute(sql)
        return [column[0] for column in cursor.description], cursor.fetchall()


def rows(name, sql):
    return run(name, sql)[1]


def tables(name):
    return sorted(
        table for (table,) in rows(name, "SELECT name FROM sqlite_master WHERE type = 'table'")
    )


def tasks(name):
    lines = (files("sql_env.data") / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return {task["id"]: task for task in map(json.loads, lines)}


@pytest.mark.parametrize(
    ("name", "digest"), [("ecommerce", "d2a7180ea29736d8"), ("school", "f1ec1393a6f57613")]
)
def test_the_rows_never_change(name, digest):
    """Scores are only comparable between releases and machines while this holds."""
    content = repr([rows(name, f"SELECT * FROM {table} ORDER BY rowid") for table in tables(name)])
    assert hashlib.sha256(content.encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_table_has_a_key_and_every_reference_holds(name):
    assert rows(name, "PRAGMA foreign_key_check") == []
    for table in tables(name):
        assert rows(name, f"SELECT name FROM pragma_table_info('{table}') WHERE pk")


def test_a_database_is_built_once():
    assert BUILT_IN["school"]() is BUILT_IN["school"]()


def test_the_shop_is_built_without_loading_the_orm(tmp_path, monkeypatch):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path))
    code = "import sys, sql_env.data as d; d.BUILT_IN['ecommerce'](); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "sql_env.data.ecommerce" in loaded
    assert "sqlalchemy.orm" not in loaded


def test_the_shop_has_its_documented_size():
    assert rows("ecommerce", "SELECT count(*) FROM customers") == [(100,)]
    assert rows("ecommerce", "SELECT count(*), count(DISTINCT category) FROM products") == [
        (30, 10)
    ]
    by_year = "SELECT substr(order_date, 1, 4), count(*) FROM orders GROUP BY 1"
    assert rows("ecommerce", by_year) == [("2024", 600)]


def test_nobody_orders_before_signing_up():
    early = "SELECT 1 FROM orders JOIN customers USING (customer_id) WHERE order_date < signup_date"
    assert rows("ecommerce", early) == []


def test_the_school_has_nine_tables_with_rows():
    assert len(tables("school")) == 9
    assert {"Students", "Courses"} <= set(tables("school"))
    assert all(rows("school", f"SELECT 1 FROM {table}") for table in tables("school"))


@pytest.mark.parametrize(("name", "count"), [("ecommerce", 40), ("school", 50)])
def test_tasks_are_numbered_distinct_hinted_and_of_every_difficulty(name, count):
    found = tasks(name)
    assert list(found) == [str(number) for number in range(1, count + 1)]
    assert {task["difficulty"] for task in found.values()} == set(DIFFICULTIES)
    assert len({task["query"] for task in found.values()}) == count
    assert all(task["hint"] and "SELECT" not in task["hint"] for task in found.values())


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_question_mentions_the_rounding_and_the_text_values_of_its_gold(name):
    for task in tasks(name).values():
        for value in re.findall(r"'([A-Za-z][^%]*?)'(?!')", task["query"].replace("''", "~")):
            assert value.replace("~", "'") in task["question"], task["id"]
        assert ("ROUND(" in task["query"]) == ("round" in task["question"].lower()), task["id"]


@pytest.mark.parametrize(
    ("number", "difficulty", "columns"),
    [
        ("1", "easy", "total_orders"),
        ("2", "medium", "first_name last_name total_revenue"),
        ("3", "hard", "category total_revenue revenue_rank"),
        ("4", "medium", "category avg_price"),
        ("5", "hard", "customer_id first_name"),
        ("6", "expert", "month total_revenue prev_revenue growth_pct"),
        ("7", "expert", "city product_name total_quantity"),
        ("8", "expert", "customer_id first_name last_name h1_revenue h2_revenue"),
    ],
)
def test_the_first_shop_tasks_return_the_columns_that_they_name(number, difficulty, columns):
    task = tasks("ecommerce")[number]
    assert task["difficulty"] == difficulty
    assert run("ecommerce", task["query"])[0] == columns.split()
    assert all(column in task["question"] for column in columns.split())


@pytest.mark.parametrize(
    ("task_id", "right", "wrong"),
    [
        ("ecommerce/1", "status = 'completed'", "status <> 'cancelled'"),
        ("ecommerce/2", "GROUP BY c.customer_id", "GROUP BY c.first_name"),
        ("ecommerce/3", "o.total_amount", "o.quantity * p.price"),
        ("ecommerce/4", "> 2", ">= 2"),
        ("ecommerce/5", "DISTINCT ", ""),
        ("ecommerce/7", "SUM(o.quantity) DESC", "COUNT(*) DESC"),
        ("ecommerce/8", " ELSE 0", ""),
        ("ecommerce/15", "BETWEEN 50 AND 100", "> 50 AND price < 100"),
        ("ecommerce/27", "LEFT JOIN", "JOIN"),
        ("school/15", "WHERE major IS NOT NULL", ""),
        ("school/23", "AND pa.date_to IS NULL", ""),
        ("school/26", "COUNT(grade)", "COUNT(*)"),
        ("school/41", "RANK()", "ROW_NUMBER()"),
        ("school/48", "LEFT JOIN", "JOIN"),
    ],
)
def test_a_plausible_mistake_changes_the_result(task_id, right, wrong):
    name, number = task_id.split("/")
    gold = tasks(name)[number]["query"]
    assert sorted(map(repr, rows(name, gold.replace(right, wrong)))) != sorted(
        map(repr, rows(name, gold))
    )


@pytest.mark.full
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_gold_passes_the_audit(name):
    prepared = PreparedTasks()
    findings = {task.id: audit(prepared, task) for task in load_catalogue().splits[name]}
    assert len(findings) == len(tasks(name))
    faults = {(task_id, one.fault) for task_id, found in findings.items() for one in found}
    assert faults <= {("ecommerce/7", "tie")}  # The next test shows that it costs no right answer.


@pytest.mark.full
@pytest.mark.parametrize("tie_break", ["p.product_name", "p.product_id DESC"])
def test_any_of_a_citys_tied_best_sellers_is_right(tie_break):
    gold = load_catalogue().get("ecommerce/7").gold
    answer = gold.replace("DESC)", f"DESC, {tie_break})")
    env = SQLEnvironment()
    env.reset(task_id=7)
    assert answer != gold and env.step(answer).reward == 1.0


def test_the_dialogues_cover_both_databases_and_every_difficulty():
    dialogues = load_catalogue().splits["dialogues"]
    assert len(dialogues) == 20
    assert {task.database.name for task in dialogues} == set(BUILT_IN)
    assert {task.difficulty for task in dialogues} == set(DIFFICULTIES)
    for task in dialogues:
        results = [rows(task.database.name, turn.gold) for turn in task.turns()]
        assert 2 <= len(results) <= 4
        assert len(set(map(repr, results))) == len(results), task.id


@pytest.mark.full
def test_every_turn_of_a_dialogue_passes_the_audit():
    prepared = PreparedTasks()
    turns = [turn for task in load_catalogue().splits["dialogues"] for turn in task.turns()]
    assert [(turn.question, found) for turn in turns if (found := audit(prepared, turn))] == []


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        (1, "SELECT count(*) FROM orders WHERE status = 'completed'"),
        (
            2,
            "SELECT first_name, last_name, sum(total_amount) FROM orders JOIN customers"
            " USING (customer_id) WHERE status = 'completed' GROUP BY customer_id"
            " ORDER BY 3 DESC LIMIT 5",
        ),
    ],
)
def test_the_plain_answer_to_a_shop_task_is_right(task, answer):
    env = SQLEnvironment()
    env.reset(task_id=task)
    assert env.step(answer).reward == 1.0


def test_a_database_in_the_cache_is_built_again_only_if_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path))
    build = data._build.__wrapped__
    image, [kept] = build("ecommerce"), tmp_path.glob("built-in/*")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert build("ecommerce") == image
    monkeypatch.setattr(data, "build_image", None)
    assert build("ecommerce") == image
