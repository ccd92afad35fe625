import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import islice

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.data import BUILT_IN
from sql_env.datatools.generate.generator import generate_tasks
from sql_env.server.episode.resources import store_for
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue


def generate(*arguments):
    return CliRunner().invoke(app, ["data", "generate", *map(str, arguments)])


def make_database(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return path


@pytest.fixture
def shop(tmp_path):
    path = tmp_path / "my shop?#.sqlite"
    path.write_bytes(BUILT_IN["ecommerce"]())
    return path


def test_the_tasks_load_from_another_folder_and_the_database_is_untouched(shop, tmp_path):
    out = tmp_path / "new" / "shop.jsonl"
    result = generate(shop, "--count", 8, "--out", out)
    assert result.stdout == f"Wrote 8 tasks to {out}: 2 easy, 2 medium, 2 hard, 2 expert\n"
    assert result.stderr == ""
    tasks = load_catalogue([out]).splits["shop"]
    assert [task.id for task in tasks] == [f"shop/{number}" for number in range(1, 9)]
    assert {task.database.location for task in tasks} == {shop}
    assert shop.read_bytes() == BUILT_IN["ecommerce"]()
    assert set(tmp_path.rglob("*")) == {shop, out.parent, out}


def test_a_file_is_replaced_only_with_force(shop, tmp_path):
    out = tmp_path / "tasks.jsonl"
    out.write_text("mine")
    result = generate(shop, "--count", 1, "--out", out)
    assert (result.exit_code, out.read_text()) == (2, "mine")
    assert "already exists. Add --force" in result.stderr
    assert generate(shop, "--count", 1, "--out", out, "--force").exit_code == 0
    assert '"question"' in out.read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("my shop?#.sqlite", "is a source"), (".", "is a folder"), ("t.csv", ".jsonl")],
)
def test_a_wrong_destination_is_refused_even_with_force(shop, tmp_path, name, cause):
    result = generate(shop, "--out", tmp_path / name, "--force")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert shop.read_bytes() == BUILT_IN["ecommerce"]()


def test_a_small_database_gives_what_it_can_and_says_so(tmp_path):
    tiny = make_database(
        tmp_path / "tiny.db", "CREATE TABLE notes (x); INSERT INTO notes VALUES (1)"
    )
    result = generate(tiny, "--out", tmp_path / "tasks.jsonl")
    assert result.exit_code == 0
    assert "gave only 1 of the 500 tasks" in result.stderr
    assert len((tmp_path / "tasks.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("a,b\n1,2\n"), "is not a SQLite database"),
        (lambda path: path.write_bytes(BUILT_IN["ecommerce"]()[:5000]), "malformed"),
        (lambda path: make_database(path, "CREATE TABLE t (x)"), "no table with rows"),
    ],
)
def test_an_unusable_database_is_named_and_nothing_is_written(tmp_path, prepare, cause):
    prepare(tmp_path / "bad.sqlite")
    result = generate(tmp_path / "bad.sqlite", "--out", tmp_path / "tasks.jsonl")
    assert result.exit_code == 1
    assert "bad.sqlite" in result.stderr
    assert cause in result.stderr
    assert not (tmp_path / "tasks.jsonl").exists()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["question", "repair", "write"])
def test_the_file_is_the_same_under_any_hash_seed(shop, tmp_path, kind):
    command = [
        sys.executable,
        "-P",
        "-m",
        "sql_env.cli.main",
        "data",
        "generate",
        shop,
        f"--kind={kind}",
        "--count=12",
    ]
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run(
            [*command, "--out", tmp_path / f"{hash_seed}.jsonl"], env=environment, check=True
        )
    assert (tmp_path / "1.jsonl").read_bytes() == (tmp_path / "2.jsonl").read_bytes()


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_tasks_keep_to_the_tables_and_columns_that_are_chosen(shop, tmp_path):
    out, flags = tmp_path / "t.jsonl", ["--table", "PRODUCTS", "--exclude", "products.price"]
    assert generate(shop, *flags, "--count", 6, "--out", out).exit_code == 0
    golds = [record["query"] for record in records(out)]
    assert all("FROM products" in gold for gold in golds)
    assert not re.search("JOIN|price", " ".join(golds))
    for flag, cause in ("--table", "There is no table"), ("--exclude", "which no table has"):
        assert cause in generate(shop, flag, "nope", "--out", tmp_path / "u.jsonl").stderr


def test_a_table_that_no_task_reads_is_named(shop, tmp_path):
    result = generate(shop, "--count", 1, "--out", out := tmp_path / "t.jsonl")
    [warned] = re.findall(r"no task reads (.*?)\.", result.stderr)
    read = re.findall(r"(?:FROM|JOIN) (\w+)", records(out)[0]["query"])
    assert sorted([*warned.split(", "), *read]) == ["customers", "orders", "products"]
    assert not generate(shop, "--table", "orders", "--count", 1, "--out", out, "--force").stderr


def test_a_column_does_not_hide_an_unread_table_of_its_name(shop, tmp_path):
    make_database(shop, "CREATE TABLE status (image BLOB); INSERT INTO status VALUES (x'00')")
    result = generate(
        shop, "--table=orders", "--table=status", "--count=12", "--out", tmp_path / "t.jsonl"
    )
    assert "status" in (tmp_path / "t.jsonl").read_text()
    assert "no task reads status." in result.stderr


def test_generated_tasks_are_already_prepared(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    assert generate(shop, "--count", 4, "--out", tmp_path / "t.jsonl").exit_code == 0
    prepared, tasks = PreparedTasks(store=store_for()), load_catalogue([tmp_path / "t.jsonl"])
    assert [prepared.is_stored(task) for task in tasks.splits["t"]] == [True] * 4


def test_notes_become_evidence_and_those_that_no_task_uses_are_named(shop, tmp_path):
    notes, out = tmp_path / "notes.md", tmp_path / "t.jsonl"
    notes.write_bytes(
        "# Terms\r\n- takings = total_amount * 0.8\r\nWe shut in May.".encode("utf-16")
    )
    result = generate(shop, "--notes", notes, "--table", "orders", "--count", 6, "--out", out)
    assert f"no task uses these lines of {notes}: 3." in result.stderr
    using = [record for record in records(out) if "takings" in record["question"]]
    assert using
    for record in using:
        assert "takings = total_amount * 0.8" in record["evidence"]
        assert "total_amount * 0.8" in record["query"]


def test_ctrl_c_keeps_the_tasks_that_were_made(shop, tmp_path, monkeypatch):
    def two_then_stop(*arguments):
        yield from islice(generate_tasks(*arguments), 2)
        raise KeyboardInterrupt

    monkeypatch.setattr("sql_env.datatools.generate.generator.generate_tasks", two_then_stop)
    assert generate(shop, "--out", tmp_path / "t.jsonl").exit_code == 130
    assert len(records(tmp_path / "t.jsonl")) == 2


def test_writes_load_as_writes_and_the_database_is_untouched(shop, tmp_path):
    out = tmp_path / "new" / "mine.jsonl"
    result = generate(shop, "--kind", "write", "--count", 2, "--out", out)
    assert result.stdout == f"Wrote 2 tasks to {out}: 1 easy, 1 medium, 0 hard, 0 expert\n"
    tasks = load_catalogue([out]).splits["mine"]
    assert {(task.kind, task.database.location) for task in tasks} == {("write", shop)}
    assert shop.read_bytes() == BUILT_IN["ecommerce"]()


def test_repairs_of_a_built_in_split_load_and_say_where_they_came_from(tmp_path):
    out = tmp_path / "mine.jsonl"
    result = generate("--kind", "repair", "--split", "school", "--count", 2, "--out", out)
    assert (result.stdout.splitlines()[1], result.stderr) == (
        "Faults: 1 join_key, 1 missing_filter",
        "",
    )
    catalogue = load_catalogue([out])
    for task, record in zip(catalogue.splits["mine"], records(out), strict=True):
        source = catalogue.get(record["made_from"])
        assert (task.kind, task.gold, task.database) == ("repair", source.gold, source.database)


@pytest.mark.full
@pytest.mark.parametrize("way", ["database", "file", "folder", "--data", "variable"])
def test_repairs_find_their_database_from_another_folder(shop, tmp_path, monkeypatch, way):
    questions, out = tmp_path / "questions.jsonl", tmp_path / "a" / "b" / "mine.jsonl"
    generate(shop, "--count", 4, "--out", questions)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SQL_ENV_DATA", questions.name if way == "variable" else "not there")
    sources = {"database": [shop.name], "file": [questions.name], "folder": ["."], "variable": []}
    source = sources.get(way, ["--data", questions])
    assert generate(*source, "--kind", "repair", "--count", 4, "--out", out).exit_code == 0
    tasks = load_catalogue([out]).splits["mine"]
    assert [(task.kind, task.database.location) for task in tasks] == [("repair", shop)] * 4
    assert {task.gold for task in tasks} <= {record["query"] for record in records(questions)}


@pytest.mark.full
def test_what_gives_no_repair_is_counted_and_a_source_is_never_replaced(tmp_path):
    turn = {"question": "Which cost over 50?", "query": "SELECT * FROM products WHERE price > 50"}
    lines = [{"turns": [turn] * 3}, {"question": "One?", "query": "SELECT no FROM orders"}]
    source = tmp_path / "mine.jsonl"
    source.write_text("\n".join(json.dumps({"db": "ecommerce", **line}) for line in lines))
    result = generate(source, "--kind", "repair", "--out", tmp_path / "out.jsonl")
    assert "Skipped 1 task with" in result.stdout
    assert "Skipped 2 later turns" in result.stdout
    assert "of the 500 repairs asked for" in result.stderr
    assert "is a source" in generate(source, "--kind", "repair", "--out", source, "--force").stderr


@pytest.mark.full
def test_a_file_that_would_stand_in_for_a_built_in_database_is_pointed_out(shop, tmp_path):
    shop.rename(tmp_path / "school.sqlite")
    out = tmp_path / "mine.jsonl"
    result = generate("--kind", "repair", "--split", "school", "--count", 1, "--out", out)
    assert "school.sqlite in place of the built-in school" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.sqlite --kind dialogue", "Dialogues cannot be generated"),
        ("--kind write", "Name the SQLite file"),
        ("--kind repair", "Name a database, a task file or a --split"),
        ("a.sqlite --from-queries log.sql", "need --model"),
        ("a.sqlite --model m --kind write", "--model does not go with --kind write"),
        ("--kind repair --split school --table Students", "need a database"),
        ("--split school", "need --kind repair"),
        ("a.sqlite --kind repair --data b.jsonl", "and no database"),
        ("a.sqlite --kind repair", "a.sqlite cannot be read"),
        ("a.jsonl --kind repair", "a.jsonl does not exist"),
        ("--kind repair --split shcool", "Did you mean school?"),
    ],
)
def test_a_source_that_does_not_fit_the_kind_is_refused(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = generate(*arguments.split())
    assert result.exit_code != 0
    assert cause in result.stderr
    assert not (tmp_path / "tasks.jsonl").exists()
