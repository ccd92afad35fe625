import json

import pytest
from typer.testing import CliRunner

from sql_env import SQLEnvironment
from sql_env.cli.main import app

SCRIPT = """
CREATE TABLE pets (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE "Vet Visits" (pet INTEGER, cost INTEGER);
CREATE TABLE unused (n INTEGER);
INSERT INTO pets VALUES (1, 'Rex'), (2, 'Zoë');
INSERT INTO "Vet Visits" VALUES (1, 30), (2, 45);
"""
JOIN = 'SELECT name, cost FROM PETS JOIN "vet visits" ON pet = id'


@pytest.fixture(scope="module")
def own(make_tasks):
    unsound = "SELECT missing FROM pets", "SELECT random() FROM pets"
    return make_tasks(SCRIPT, *unsound, JOIN, "SELECT name\nFROM pets;")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "demos.jsonl"


def run(own, out, *flags):
    split = [] if any(flag.startswith("--split") for flag in flags) else [f"--split={own.stem}"]
    return CliRunner().invoke(app, ["demos", f"--data={own}", *split, f"--out={out}", *flags])


def read(out):
    return [json.loads(line) for line in out.read_text().splitlines()]


def replies(demo):
    return [message["content"] for message in demo["messages"] if message["role"] == "assistant"]


def test_a_demonstration_replays_as_an_exam_with_full_marks(own, out):
    result = run(own, out)
    assert result.stdout == f"Wrote 2 demonstrations to {out}\n"
    assert "own/0, own/1" in result.stderr
    assert [(demo["version"], demo["task_id"]) for demo in read(out)] == [
        (1, "own/2"),
        (1, "own/3"),
    ]
    env = SQLEnvironment(data=own, return_tensors=None)
    for demo in read(out):
        env.reset(task_id=demo["task_id"], mode="exam")
        *_, last = map(env.step, replies(demo))
        assert last.final_score == 1
        assert last.messages[:-1] == demo["messages"]


@pytest.mark.parametrize(
    ("flags", "before_answer"),
    [
        ([], [f"QUERY {JOIN}"]),
        (["--schema=tables"], ["DESCRIBE pets", "DESCRIBE Vet Visits", f"QUERY {JOIN}"]),
        (["--schema=tables", "--max-steps=3"], ["DESCRIBE pets", "DESCRIBE Vet Visits"]),
        (["--schema=tables", "--max-steps=2"], ["DESCRIBE"]),
        (["--schema=tables", "--max-steps=1"], []),
    ],
)
def test_it_explores_what_the_prompt_hides_as_far_as_steps_allow(own, out, flags, before_answer):
    run(own, out, "--limit=1", *flags)
    [demo] = read(out)
    assert replies(demo) == [*before_answer, f"ANSWER {JOIN}"]


def test_the_prompt_follows_the_options(out):
    flags = "--split=ecommerce", "--difficulty=easy", "--limit=1", "--system-prompt=Hi", "--force"
    for hints, shown in ("--hints", True), ("--no-hints", False):
        CliRunner().invoke(app, ["demos", f"--out={out}", hints, *flags])
        system, question, *_ = read(out)[0]["messages"]
        assert system["content"] == "Hi"
        assert ("Hint:" in question["content"]) is shown


def test_no_file_is_lost(own, out, make_tasks):
    out.write_text("mine")
    tasks = own.read_text()
    assert "--force" in run(own, out).stderr
    assert "is a source" in run(own, own, "--force").stderr
    assert "full marks" in run(make_tasks(SCRIPT, "SELECT missing"), out, "--force").stderr
    assert (out.read_text(), own.read_text()) == ("mine", tasks)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("style", ["commands", "tags", "tools"])
def test_every_kind_is_played_to_full_marks(every_kind, out, style):
    run(every_kind, out, "--schema=tables", f"--style={style}")
    talk, chat, fix, drop = read(out)
    # A table is described once in a dialogue. Each turn then has its query and its answer.
    assert [len(replies(demo)) for demo in (talk, chat, fix, drop)] == [8, 5, 3, 3]
    assert "sum(cost)" in json.dumps(talk["messages"][-1])


@pytest.mark.full
def test_one_reply_demonstrates_a_write_but_no_dialogue(every_kind, out):
    assert "asks 3 questions" in run(every_kind, out, "--split=vets", "--style=single_turn").stderr
    assert not out.exists()
    run(every_kind, out, "--split=writes", "--style=single_turn", "--limit=1")
    assert replies(read(out)[0])[0].startswith("```sql")


def test_every_split_that_is_named_is_played(own, every_kind, out):
    run(own, out, f"--data={every_kind}", "--split=own", "--split=vets")
    assert [demo["task_id"].partition("/")[0] for demo in read(out)] == ["own"] * 2 + ["vets"] * 4
