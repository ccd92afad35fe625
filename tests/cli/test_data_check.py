"""`data check` beside other tasks and runs, and `select` and `split`, which act on the same."""

import json

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app

PETS = """
CREATE TABLE pets (id INTEGER PRIMARY KEY, name TEXT, age INT);
CREATE TABLE visits (pet INT REFERENCES pets, cost INT);
INSERT INTO pets VALUES (1, 'Rex', 3), (2, 'Tom', 9), (3, 'Kit', 1), (4, 'Max', 7);
INSERT INTO visits VALUES (1, 30), (2, 45), (2, 10);
"""
OLD, YOUNGEST = "SELECT name FROM pets WHERE age > 5", "SELECT min(age) FROM pets"
NOTHING = "SELECT name FROM pets WHERE 0"
# Each task's question and gold, and three samples' answers.
TASKS = [
    ("Which pets are over 5?", OLD, [OLD, YOUNGEST, YOUNGEST]),
    ("which pets are  over 5", OLD, [NOTHING] * 3),
    ("What is the lowest age?", "SELECT max(age) FROM pets", [YOUNGEST, f"{YOUNGEST} p", None]),
    (
        "Add up the ages of pets seen.",
        "SELECT sum(age) FROM pets JOIN visits ON pet = id",
        [None] * 3,
    ),
    ("Which ids are over 2?", "SELECT id FROM pets WHERE age > 2", [OLD, YOUNGEST, "SELECT"]),
]


def sql_env(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def own(make_database):
    path = make_database(PETS).with_name("own.jsonl")
    tasks = ({"db": "db.sqlite", "question": q, "query": sql, "by": "me"} for q, sql, _ in TASKS)
    path.write_text("\n".join(map(json.dumps, tasks)))
    return path


@pytest.fixture(scope="module")
def run(own, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.jsonl"
    assert not sql_env("eval", "--data", own, "--split=own", "--samples=3", "--out", path).exit_code
    header, *episodes = records(path)
    for episode in episodes:
        episode["answer"] = TASKS[int(episode["task_id"][-1])][2][episode["sample"]]
    path.write_text("".join(json.dumps(line) + "\n" for line in [header, *episodes]))
    return path


def test_check_finds_repeats_inflated_sums_and_golds_that_the_samples_outvote(own, run):
    found = json.loads(sql_env("data", "check", "--data", own, "--run", run, "--json").stdout)
    faults = {task: [each["fault"] for each in own] for task, own in found["tasks"].items()}
    assert faults == {"own/1": ["duplicate"], "own/2": ["outvoted"], "own/3": ["fan_out"]}
    result = sql_env("data", "check", "--data", own, "--run", run, "--strict")
    assert result.exit_code == 1
    assert "2 of 3 agree on another result" in result.stdout
    assert f"    Gold:  SELECT max(age) FROM pets\n    Rival: {YOUNGEST}\n" in result.stdout


@pytest.mark.parametrize(
    ("drop", "kept"), [("all", "04"), ("outvoted", "0134"), ("duplicate,outvoted", "034")]
)
def test_select_drops_what_check_finds(own, run, tmp_path, drop, kept):
    out = tmp_path / "clean.jsonl"
    result = sql_env("data", "select", "--data", own, "--run", run, "--drop", drop, "--out", out)
    assert "".join(record["id"][-1] for record in records(out)) == kept
    assert "1 with the fault `outvoted`" in result.stderr


def test_a_split_has_no_leak_and_check_and_select_find_one_that_does(own, tmp_path):
    parts = tmp_path / "parts"
    result = sql_env("data", "split", "--data", own, "--split=own", "--test=0.6", "--out", parts)
    assert result.exit_code == 0
    halves = [records(parts / f"{name}.jsonl") for name in ("train", "test")]
    ids = sorted("".join(record["id"][-1] for record in half) for half in halves)
    assert ids == ["014", "23"]
    assert {record["by"] for half in halves for record in half} == {"me"}

    def leaks(other):
        flags = ["--data", parts, "--data", own, "--split=test", "--against", other, "--json"]
        return json.loads(sql_env("data", "check", *flags).stdout)["counts"].get("leaked", 0)

    assert (leaks("train"), leaks("own")) == (0, len(halves[1]))
    out = tmp_path / "rest.jsonl"
    sql_env(
        "data",
        "select",
        "--data",
        parts,
        "--data",
        own,
        "--split=own",
        "--against=test",
        "--out",
        out,
    )
    assert [record["id"] for record in records(out)] == [record["id"] for record in halves[0]]


def test_a_split_by_database_keeps_each_whole_and_replaces_nothing_unasked(tmp_path):
    command = ["data", "split", "--split=ecommerce", "--split=school", "--by=db", "--out", tmp_path]
    (tmp_path / "test.jsonl").write_text("mine")
    assert "already exists" in sql_env(*command).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["test.jsonl"]
    assert sql_env(*command, "--force").exit_code == 0
    databases = [{r["db"] for r in records(tmp_path / f"{n}.jsonl")} for n in ("train", "test")]
    assert databases == [{"school"}, {"ecommerce"}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("split --split school --by db --out p", "all of them are on one database"),
        ("split --split school --test 20 --out p", "between 0 and 1"),
        ("split --split school --test nan --out p", "between 0 and 1"),
        ("check --split school --against school", "against itself"),
        ("check --split school --against shcool", "Did you mean school?"),
        ("select --split school --drop fanout --out a.jsonl", "There is no fault 'fanout'"),
        ("select --split school --drop outvoted --out a.jsonl", "needs --run"),
        ("select --split school --drop leaked --out a.jsonl", "needs --against"),
    ],
)
def test_a_request_that_cannot_be_met_names_the_cause(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = sql_env("data", *arguments.split())
    assert result.exit_code
    assert cause in result.stderr
    assert not list(tmp_path.rglob("*.jsonl"))
