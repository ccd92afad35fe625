"""Spider 2.0-lite's layout, with made-up tasks, and the `condition_cols` of any task."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from sql_env import Scorer, SQLEnvironment
from sql_env.cli.main import app
from sql_env.errors import DataError, NotFoundError, UsageError
from sql_env.server.tasks.catalogue import load_catalogue

SHOP = """
CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT, price REAL, kind TEXT, zip TEXT);
INSERT INTO items VALUES (1, 'Lamp', 20.5, 'home', '007'), (2, 'Desk', 120, 'office', NULL),
    (3, 'O''Mug', 6.333, 'home', '12');
"""
HOME = "SELECT name, price FROM items WHERE kind = 'home'"
FILES = {
    "resource/documents/kinds.md": "Cosy means home.",
    "evaluation_suite/gold/sql/local1.sql": f"-- The cosy ones\r\n{HOME};\r\n",
    "evaluation_suite/gold/exec_result/local1.csv": "name,price\nLamp,20.5\n",
    "evaluation_suite/gold/sql/local2.sql": "SELECT id, name, price FROM items WHERE kind = 'home'",
    "evaluation_suite/gold/exec_result/local2_a.csv": "id,name,price\n1,Lamp,20.5\n3,O'Mug,6.33\n",
    "evaluation_suite/gold/exec_result/local2_b.csv": "n\r\n2\r\n",
    "evaluation_suite/gold/exec_result/local3.csv": 'zip\n7.0\n""\n12.0\n',
    "evaluation_suite/gold/exec_result/local4.csv": "n\n" + "".join(f"{n}\n" for n in range(9000)),
}
RULES = {
    "local1": ([0], True),
    "local2": ([[1, 2], []], True),
    "local3": ([], False),
    "local4": ([], True),
}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Spider2") / "spider2-lite"
    task = {"db": "shop", "question": "Which are cosy?", "external_knowledge": "kinds.md"}
    rules = (
        {"instance_id": n, "condition_cols": c, "ignore_order": i} for n, (c, i) in RULES.items()
    )
    for name, text in {
        **FILES,
        "spider2-lite.jsonl": lines(
            task | {"instance_id": n} for n in (*RULES, "sf_bq1", "local9")
        ),
        "evaluation_suite/gold/spider2lite_eval.jsonl": lines(rules),
        "resource/databases/spider2-localdb/shop.sqlite": "",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    with closing(sqlite3.connect(folder / name)) as connection:
        connection.executescript(SHOP)
    return folder


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_tasks_for_sqlite_load_with_their_documents(lite):
    catalogue = load_catalogue([lite.parent])
    tasks = catalogue.select("spider2-lite")
    assert [task.has_only_result for task in tasks] == [False, True, True, True]
    assert {task.evidence for task in tasks} == {"Cosy means home."}
    assert list(catalogue.split("spider2-lite").ungraded) == [
        "it is written for 'Snowflake'",
        "it has no gold in evaluation_suite/gold",
    ]


@pytest.mark.parametrize(
    ("task", "sql", "correct"),
    [
        (1, "SELECT name FROM items WHERE kind = 'home'", True),
        (1, "SELECT id, 0, name FROM items WHERE kind = 'home'", True),
        (1, "SELECT price FROM items WHERE kind = 'home'", False),
        (1, "SELECT name FROM items WHERE price < 50", False),
        (2, f"{HOME} ORDER BY price", True),
        (2, "SELECT price + 0.005, zip, name FROM items WHERE id <> 2", True),
        (2, "SELECT price + 0.02, name FROM items WHERE id <> 2", False),
        (2, "SELECT name FROM items WHERE id <> 2", False),
        (2, "SELECT count(*) FROM items WHERE kind = 'home'", True),
        (3, "SELECT zip FROM items ORDER BY id", True),
        (3, "SELECT zip FROM items ORDER BY id DESC", False),
        (4, "WITH c(n) AS (SELECT 0 UNION SELECT n + 1 FROM c LIMIT 9000) SELECT n FROM c", True),
    ],
)
def test_only_the_columns_that_count_are_graded(lite, task, sql, correct):
    grade = Scorer(lite).score(sql, f"spider2-lite/local{task}")
    assert (grade.correct, grade.reward == 1, grade.error) == (correct, correct, None)


def test_a_gold_that_is_only_a_result_is_in_no_draw_or_data_set(lite, tmp_path):
    env = SQLEnvironment(data=lite, return_tensors=None)
    drawn = {env.reset(split="spider2-lite", seed=seed).task_id for seed in range(10)}
    assert drawn == {"spider2-lite/local1"}
    with pytest.raises(NotFoundError, match="No matching task"):
        env.reset(split="spider2-lite", difficulty="expert")
    assert "other data" not in env.reset(task_id="spider2-lite/local2").messages[0]["content"]

    out = tmp_path / "some.jsonl"
    result = command(
        "data", "select", "--data", lite, "--split", "spider2-lite", "--quick", "--out", out
    )
    assert "3 whose gold is only a result" in result.output
    [task] = load_catalogue([out]).select("some")
    assert (task.condition_cols, task.evidence) == ((0,), "Cosy means home.")


def test_a_held_out_set_does_not_turn_a_result_into_a_gold_query(lite, own, tmp_path):
    other = own(query="SELECT max(price) FROM items")
    splits = ("--data", lite, "--data", other, "--split", "spider2-lite", "--split", "own")
    assert "3 whose gold is only" in command("data", "split", *splits, "--out", tmp_path).output
    written = (tmp_path / "train.jsonl").read_text() + (tmp_path / "test.jsonl").read_text()
    assert (written.count("\n"), "VALUES" in written) == (2, False)


@pytest.mark.parametrize(
    ("text", "is_usable"),
    [("", False), ("a,b\n1\n", False), ("a\n", True), ("a\n" + "x" * 200_000, True)],
    ids=["empty", "cut short", "no rows", "a long cell"],
)
def test_a_damaged_result_skips_only_its_task(lite, tmp_path, request, text, is_usable):
    limit = csv.field_size_limit(2**17)  # As in a process that has read no other CSV file.
    request.addfinalizer(lambda: csv.field_size_limit(limit))
    folder = shutil.copytree(lite, tmp_path / lite.name)
    (folder / "evaluation_suite/gold/exec_result/local3.csv").write_text(text)
    assert len(load_catalogue([folder]).select("spider2-lite")) == 3 + is_usable


def test_a_folder_of_answers_is_graded(lite, tmp_path, caplog):
    (tmp_path / "local2.sql").write_text(HOME, "utf-8-sig")
    (tmp_path / "local3.sql").write_text(HOME)
    (tmp_path / "sf_bq1.sql").write_text(HOME)
    result = command("grade", tmp_path, "--data", lite, "--split", "spider2-lite", "--json")
    assert not result.exit_code, result.output
    assert json.loads(result.stdout)["rules"]["robust"]["all"]["accuracy"] == 1 / 4
    assert "no file for 2 tasks" in result.output + caplog.text


@pytest.fixture
def own(lite, tmp_path):
    def write(**fields):
        db = str(lite / "resource/databases/spider2-localdb/shop.sqlite")
        record = {"version": 4, "db": db, "question": "Which?", "query": HOME}
        (tmp_path / "own.jsonl").write_text(lines([record | fields]))
        return tmp_path / "own.jsonl"

    return write


def test_a_task_whose_counted_column_is_constant_is_not_drawn(own):
    path = own(query="SELECT max(price), 'most' FROM items", condition_cols=[1])
    assert "constant" in command("data", "check", "--data", path, "--split", "own").output


def test_columns_that_the_gold_lacks_are_refused(own):
    with pytest.raises(UsageError, match="condition_cols has 2"):
        Scorer(own(condition_cols=[2])).score(HOME, "own/0")
    with pytest.raises(DataError, match="line 1: 'condition_cols' must list positions"):
        load_catalogue([own(condition_cols=["name"])])
    with pytest.raises(DataError, match="because its 'gold_result' must be a list of results"):
        load_catalogue([own(query=None, gold_result=[[[1], [1, 2]]])])
