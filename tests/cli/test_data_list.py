import json
import os

from typer.testing import CliRunner

from sql_env.cli.main import app


def write_tasks(path):
    tasks = [("school", "easy"), ("school", "hard"), ("ecommerce", "hard"), ("gone", "hard")]
    fields = {"question": "Q?", "query": "SELECT 1"}
    path.write_text(json.dumps([{"db": db, "difficulty": d, **fields} for db, d in tasks]))
    return str(path)


def test_each_split_has_its_counts(tmp_path):
    result = CliRunner().invoke(app, ["data", "list", "--data", write_tasks(tmp_path / "[b].json")])
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert rows[0] == "split tasks easy medium hard expert databases skipped kinds"
    assert "[b] 3 1 0 2 0 2 1" in rows
    assert "sql-env data fetch spider" in rows[-1]


def test_data_comes_from_the_environment_unless_it_is_given(tmp_path):
    a, b, c = (write_tasks(tmp_path / f"{name}.json") for name in "abc")
    runner = CliRunner(env={"SQL_ENV_DATA": os.pathsep.join(["", a, b])})
    assert "picked from: a, b\n" in runner.invoke(app, ["data", "list"]).stdout
    given = runner.invoke(app, ["data", "list", "--data", c, "--data", a])
    assert "picked from: c, a\n" in given.stdout


def test_kinds_and_the_causes_of_skips_are_shown(tmp_path, write_database):
    write_database(tmp_path / "pets/pets_template.sqlite")
    task = {"selected_database": "pets", "query": "Q?"}
    golds = ["SELECT n FROM t", "DELETE FROM t", "DROP TABLE t"]
    tasks = [task | {"instance_id": n, "sol_sql": [gold]} for n, gold in enumerate(golds)]
    (tmp_path / "live.json").write_text(json.dumps(tasks))
    runner = CliRunner(env={"COLUMNS": "120"})
    result = runner.invoke(app, ["data", "list", "--data", str(tmp_path)])
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "live 2 2 0 0 0 1 1 question, write" in rows
    assert "live: skipped 1 because its gold changes the schema" in rows
