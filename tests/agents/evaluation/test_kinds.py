"""Runs and reports of dialogues, repairs and writes."""

import json
import re

import pytest
from typer.testing import CliRunner

from sql_env.agents.runs.run_file import read_run
from sql_env.cli.main import app

NAMES = "ANSWER SELECT name FROM pets WHERE 5 < age"
COUNT = "ANSWER SELECT count(*) FROM pets WHERE 5 < age"
TOTAL = "ANSWER SELECT sum(cost) FROM visits"
LUCKY = "ANSWER SELECT 2"
BY_ID = "ANSWER DELETE FROM pets WHERE id IN (2, 4)"


@pytest.fixture
def play(evaluate, model_server, every_kind):
    """play(tasks, replies, *flags) gives the summary."""

    def run(tasks, replies, *flags):
        model_server.script(*replies)
        flags = "--data", every_kind, "--split", "vets", f"--task={tasks}", *flags
        return json.loads(evaluate(*flags).stdout)

    return run


def values(rates):
    return {name: pytest.approx(rate["value"]) for name, rate in rates.items()}


def report(*words):
    """What it prints, and the data of its page."""
    out = words[0].with_name("report.html")
    result = CliRunner().invoke(app, ["report", *map(str, words), f"--out={out}"])
    return result.stdout, json.loads(re.search('id="data">(.*?)</script>', out.read_text())[1])


@pytest.mark.parametrize("verifier", ["robust", "spider"])
def test_a_dialogue_needs_every_turn_and_each_turn_counts_once(play, evaluate, verifier):
    replies = NAMES, "SAMPLE pets", LUCKY, TOTAL, NAMES, COUNT
    summary = play("talk,chat", replies, "--verifier", verifier)
    assert values(summary["accuracy"]) == {"robust": 1 / 2, "spider": 1, "bird": 1}
    assert values(summary["question_match"]) == {"robust": 4 / 5, "spider": 1, "bird": 1}
    by_turn = {
        n: (r["robust"]["value"], r["robust"]["tasks"]) for n, r in summary["by_turn"].items()
    }
    assert by_turn == {"1": (1, 2), "2": (0.5, 2), "3": (1, 1)}
    talk = read_run(evaluate.out).episodes["vets/talk", 0]
    assert [step.turn for step in talk.steps] == [0, 1, 1, 2]
    assert (talk.turns[1].question, talk.turns[1].answer) == (
        "How many of those are there?",
        "SELECT 2",
    )
    assert talk.miss == ("hidden_data" if verifier == "robust" else None)


@pytest.mark.parametrize("mode", ["exam", "practice"])
@pytest.mark.full
def test_the_other_rules_reach_the_turns_after_one_with_no_answer(play, evaluate, mode):
    summary = play("talk", ["DESCRIBE", "DESCRIBE", LUCKY, TOTAL], "--max-steps=2", "--mode", mode)
    assert values(summary["question_match"]) == {"robust": 1 / 3, "spider": 2 / 3, "bird": 2 / 3}
    assert summary["reasons"] == {"no_answer": 1}


@pytest.mark.full
def test_turns_that_a_model_never_reached_are_wrong(play, evaluate):
    cut = {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}
    summary = play("talk", [NAMES, (200, json.dumps(cut), {})])
    assert values(summary["question_match"])["bird"] == 1 / 3
    assert (summary["reasons"], summary["cut_short"]) == ({"out_of_tokens": 1},) * 2
    talk = read_run(evaluate.out).episodes["vets/talk", 0]
    assert (talk.stop_reason, talk.turns[2].question) == ("max_tokens", "")


@pytest.mark.full
def test_a_dialogue_that_failed_midway_is_played_again_from_its_start(play):
    assert play("chat", [NAMES, (500, "no", {})])["failures"] == {"server_error": 1}
    assert values(play("chat", [NAMES, COUNT])["accuracy"])["robust"] == 1


@pytest.mark.full
def test_dialogues_vote_by_all_their_turns_and_writes_by_their_changes(play, evaluate):
    talks = [NAMES, "ANSWER SELECT 0", NAMES, COUNT, NAMES, COUNT, NAMES, "ANSWER SELECT nope"]
    right = "ANSWER DELETE FROM pets WHERE NOT age <= 5"
    writes = [right, right.replace("NOT ", ""), right, "ANSWER DELETE FROM pets"]
    summary = play("chat,drop", talks + writes, "--samples=4")
    assert (summary["majority"]["value"], summary["majority"]["tasks"]) == (1, 2)
    assert values(summary["pass_at"])["1"] == 0.5
    keys = [episode.result_key for episode in read_run(evaluate.out).in_order()]
    assert [keys.index(key) for key in keys] == [0, 1, 1, 3, 4, 5, 4, 7] and keys[3] is None


def test_one_reply_cannot_answer_a_dialogue(evaluate, every_kind, model_server):
    result = evaluate("--data", every_kind, "--split=vets", "--style=single_turn")
    assert (result.exit_code, "vets/talk is a dialogue" in result.stderr) == (2, True)
    assert not model_server.requests and not evaluate.out.exists()


def test_a_run_of_questions_has_no_field_of_the_other_kinds(evaluate, model_server):
    model_server.script(LUCKY)
    written = evaluate("--limit=1").stdout + evaluate.out.read_text().splitlines()[1]
    assert not re.search(r'"(kind|faulty_\w+|turns?|by_kind|by_turn|question_match)"', written)


@pytest.mark.full
def test_a_report_explains_each_turn_a_repair_and_a_write(play, evaluate, every_kind):
    play("talk,fix,drop", [NAMES, LUCKY, TOTAL, NAMES, BY_ID])
    assert "age > 5" not in json.dumps(report(evaluate.out)[1])
    text, page = report(evaluate.out, "--data", every_kind)
    assert re.search(r"\nturn 2 +1 +0.0 .* 100.0 ", text) and re.search(r"\nrepair +1 +100.0", text)
    drop, fix, talk = page["tasks"]
    turns, texts = talk["episodes"][0]["turns"], page["texts"]
    assert [turn.get("reason") for turn in turns] == [None, "hidden_data", None]
    assert talk["golds"][2] == ["SELECT sum(cost) FROM visits"]
    assert texts[dict(turns[1]["sections"])["The answer returns"]].split()[1] == "2"
    assert texts[fix["episodes"][0]["faulty"][0]].endswith("age < 5")
    [write] = drop["episodes"][0]["turns"]
    assert "copies an id" in texts[write["why"]]
    assert "delete pets" in texts[dict(write["sections"])["The gold changes"]]
    assert "declare a rule in db.rules.toml" in texts[write["advice"]]


@pytest.mark.full
def test_runs_are_compared_on_turns_too_unless_a_later_question_differs(play, evaluate, tmp_path):
    play("talk,chat", [NAMES, LUCKY, TOTAL, NAMES, COUNT])
    first = evaluate.out.rename(tmp_path / "first.jsonl")
    play("talk,chat", [NAMES, COUNT, TOTAL, NAMES, COUNT])
    assert re.search(r"on 2 dialogues: A 80.0 .*, B 100.0", report(first, evaluate.out)[0])
    first.write_text(first.read_text().replace("the total cost", "the mean cost"))
    assert "differ in 1 task, left out: vets/talk" in report(first, evaluate.out)[0]


@pytest.mark.full
def test_a_server_gives_the_run_that_this_process_does(start_server, every_kind, tmp_path):
    server = start_server(SQL_ENV_DATA=every_kind)
    for name, where in (("here", f"--data={every_kind}"), ("there", f"--url={server.url}")):
        words = ["eval", "--split=vets", "--samples=2", "--max-steps=3", where]
        assert CliRunner().invoke(app, [*words, f"--out={tmp_path / name}"]).exit_code == 0
    run = read_run(tmp_path / "here")
    assert run == read_run(tmp_path / "there") and run.summary().majority.tasks == 4
    refused = CliRunner().invoke(app, [*words, "--style=single_turn", f"--out={tmp_path / 'no'}"])
    assert "is a dialogue" in refused.stderr
