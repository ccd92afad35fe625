"""Tasks that hold their database as SQL. The records are made up, in the published sets' forms."""

import json

import pytest
from typer.testing import CliRunner

from sql_env import Scorer, SQLEnvironment
from sql_env.cli.main import app
from sql_env.errors import UsageError
from sql_env.server.engines.sqlite import writer
from sql_env.server.tasks.catalogue import load_catalogue

TABLE = "CREATE TABLE items (id INTEGER PRIMARY KEY, name VARCHAR(20), price INTEGER);"
ROWS = "INSERT INTO items VALUES (1, 'Lamp', 20), (2, 'Desk', 120);"
GOLD = "SELECT name FROM items WHERE price < 50"
GRETEL = {"sql_prompt": "Which cost under 50?", "sql_context": TABLE + ROWS, "sql": GOLD}


@pytest.fixture
def write(tmp_path):
    def write(*records):
        (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, records)))
        return tmp_path

    return write


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments))).output


@pytest.mark.parametrize(
    "record",
    [
        GRETEL,
        GRETEL | {"sql_dialect": "sqlite", "sql_context": TABLE},
        {"question": "Which cost under 50?", "context": TABLE, "answer": GOLD},
        {"version": 4, "question": "Which cost under 50?", "db_sql": TABLE, "query": GOLD},
        pytest.param(GRETEL | {"sql_dialect": "postgresql"}, marks=pytest.mark.full),
    ],
)
def test_an_answer_is_graded_with_rows_or_without(write, record):
    scorer = Scorer(write(record))
    assert scorer.score("SELECT name FROM items WHERE NOT price >= 50", "own/0").reward == 1
    for wrong in (GOLD.replace("<", "<="), "SELECT 'Lamp'", "SELECT name FROM items WHERE 0"):
        assert not scorer.score(wrong, "own/0").correct


def test_each_task_has_its_own_database_which_loading_does_not_make(write, monkeypatch):
    folder = write(*(GRETEL | {"sql_context": f"{TABLE} CREATE TABLE t{n} (a)"} for n in range(3)))
    with monkeypatch.context() as patch:
        patch.delattr(writer, "script_image")
        assert len({task.database for task in load_catalogue([folder]).select()}) == 3
        assert load_catalogue([folder]).split("own").count_databases() == 3
    env = SQLEnvironment(data=folder, return_tensors=None)
    assert [f"t{n}" in str(env.reset(index=n).messages) for n in range(3)] == [True] * 3
    with pytest.raises(UsageError, match="its own database"):
        Scorer(folder).score(GOLD, db_id="own", gold=GOLD)


def test_a_gold_that_writes_is_a_write_and_any_other_statement_is_skipped(write):
    golds = ["DELETE FROM items WHERE price < 50;", "DROP TABLE items", f"{GOLD}; {GOLD}", ""]
    records = [*(GRETEL | {"sql": gold} for gold in golds), GRETEL | {"sql_context": " "}]
    records.append({"question": "Which?", "context": "", "answer": GOLD})
    split = load_catalogue([write(*records)]).split("own")
    assert (split.at(0).kind, sum(split.ungraded.values())) == ("write", 5)


def test_a_context_beside_a_database_is_the_users_own_field(write):
    [task] = load_catalogue([write(GRETEL | {"db": "school", "context": TABLE})]).select()
    assert task.database.name == "school"


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("CREATE SCHEMA shop", "syntax error"),
        ("ATTACH '{folder}/made' AS other", "may not open or write a file"),
        ("VACUUM INTO '{folder}/made'", "may not open or write a file"),
        ("INSERT INTO items (name) VALUES (randomblob(1e12))", "over 1 MB"),
        ("WITH c(n) AS (SELECT 1 UNION ALL SELECT 1 FROM c) SELECT max(n) FROM c", "s of CPU"),
        ("BEGIN", "before its COMMIT"),
        pytest.param(
            "COPY items TO '{folder}/made'", "may not touch files", marks=pytest.mark.full
        ),
    ],
)
def test_sql_that_fails_spoils_only_its_task(write, tmp_path, monkeypatch, sql, cause):
    monkeypatch.setattr(writer, "_SCRIPT_SECONDS", 0.05 if "CPU" in cause else 5)
    broken = GRETEL | {"sql_context": TABLE + sql.format(folder=tmp_path)}
    folder = write(broken | {"sql_dialect": "postgresql" if "COPY" in sql else "sqlite"}, GRETEL)
    env = SQLEnvironment(data=folder, return_tensors=None)
    assert {env.reset(seed=seed).task_id for seed in range(4)} == {"own/1"}
    with pytest.raises(UsageError, match=f"the SQL of its database fails: .*{cause}"):
        env.reset(index=0)
    assert "own/0  broken" in command("data", "check", "--data", folder, "--split", "own")
    assert not (tmp_path / "made").exists()


def test_the_database_is_the_same_each_time_and_at_the_tasks_time(write):
    rows = "INSERT INTO items VALUES (random(), date('now'), hex(randomblob(4)))"
    [task] = load_catalogue(
        [write(GRETEL | {"sql_context": TABLE + rows, "now": "2030-02-03"})]
    ).select()
    assert task.database.location() == task.database.location()
    assert b"2030-02-03" in task.database.location()


def test_selected_tasks_keep_their_databases(write, tmp_path):
    folder = write(
        GRETEL | {"domain": "retail"}, GRETEL | {"sql": "DELETE FROM items WHERE id = 1"}
    )
    out = tmp_path / "chosen/some.jsonl"
    command("data", "select", "--data", folder, "--split", "own", "--out", out)
    before, after = (load_catalogue([path]).select() for path in (folder, out))
    assert [(t.kind, t.gold, t.database.location) for t in after] == [
        (t.kind, t.gold, t.database.location) for t in before
    ]
    assert '"domain": "retail"' in out.read_text()


@pytest.mark.full
@pytest.mark.parametrize("by", ["shape", "db"])
def test_failing_sql_does_not_stop_the_search_for_leaks(write, tmp_path, by):
    path = write(GRETEL, GRETEL | {"sql_context": "CREATE SCHEMA shop"}) / "own.jsonl"
    parts = tmp_path / "parts"
    said = command("data", "split", "--data", path, "--split", "own", "--by", by, "--out", parts)
    assert "Wrote 1 task" in said
    against = ("--data", path, "--data", parts, "--split", "own", "--against")
    said = [command("data", "check", *against, half) for half in ("train", "test")]
    assert sum("1  leaked" in each for each in said) == 1


def test_neither_no_rows_nor_failing_sql_is_an_error_of_a_command(write):
    folder = write(GRETEL | {"sql_context": TABLE}, GRETEL | {"sql_context": "CREATE SCHEMA a"})
    arguments = "--data", folder, "--split", "own"
    assert "2 tasks: 1 with a fault" in command("data", "check", *arguments)
    assert "1 left out, as the gold query fails" in command("data", "prepare", *arguments)
