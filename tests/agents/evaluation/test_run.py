"""Whole runs, through `sql-env eval`, against an endpoint on loopback."""

import json
import threading

import pytest

from sql_env.agents.runs.run_file import read_run

RIGHT = "ANSWER SELECT count(name) FROM pets WHERE NOT age <= 5"
LUCKY = "ANSWER SELECT 2"
TWICE = "ANSWER SELECT 2 UNION ALL SELECT 2"
WRONG = "ANSWER SELECT 0"


def accuracy(result):
    return {rule: rate["value"] for rule, rate in json.loads(result.stdout)["accuracy"].items()}


@pytest.mark.parametrize("verifier", ["robust", "bird"])
def test_each_answer_is_graded_under_each_rule(evaluate, model_server, verifier):
    model_server.script(RIGHT, LUCKY, TWICE)
    result = evaluate("--verifier", verifier)
    assert accuracy(result) == pytest.approx({"robust": 1 / 3, "spider": 2 / 3, "bird": 1})
    assert json.loads(result.stdout)["mode"] == "exam"
    lucky = read_run(evaluate.out).episodes["own/1", 0]
    assert (lucky.answer, lucky.miss) == (
        "SELECT 2",
        "hidden_data" if verifier == "robust" else None,
    )
    assert (result.exit_code, len(model_server.requests)) == (0, 3)


def test_in_practice_mode_the_rules_judge_the_last_graded_query(evaluate, model_server):
    model_server.script("QUERY SELECT 0", "QUERY SELECT 2", "DESCRIBE")
    result = evaluate("--mode", "practice", "--limit", 1, "--max-steps", 3)
    assert accuracy(result) == {"robust": 0, "spider": 1, "bird": 1}


def test_an_exam_with_no_answer_is_wrong_under_every_rule(evaluate, model_server):
    model_server.script("QUERY SELECT nobody", RIGHT.replace("ANSWER", "QUERY"))
    result = evaluate("--max-steps", 2, "--limit", 1)
    assert accuracy(result) == {"robust": 0, "spider": 0, "bird": 0}
    summary = json.loads(result.stdout)
    assert (summary["mistakes"], summary["stop_reasons"]) == ({"sql": 1}, {"max_steps": 1})


def test_the_model_never_sees_the_gold(evaluate, model_server):
    model_server.script("DESCRIBE", "QUERY SELECT 1", WRONG)
    evaluate("--mode", "practice")
    assert "age > 5" not in json.dumps([request["messages"] for request in model_server.requests])


def test_samples_give_pass_at_k_and_are_sampled(evaluate, model_server):
    model_server.script(RIGHT, WRONG)
    pass_at = json.loads(evaluate("--samples", 2).stdout)["pass_at"]
    assert (pass_at["1"]["value"], pass_at["2"]["value"]) == pytest.approx((1 / 6, 1 / 3))
    assert model_server.requests[0]["temperature"] == 1


def test_samples_vote_by_their_results_and_not_by_their_text(evaluate, model_server):
    model_server.script(
        WRONG, RIGHT, "ANSWER SELECT sum(1) FROM pets WHERE 5 < age", "ANSWER SELECT x"
    )
    summary = json.loads(evaluate("--samples", 4, "--limit", 1).stdout)
    assert (summary["majority"]["value"], summary["accuracy"]["robust"]["value"]) == (1, 0.5)
    assert summary["reasons"] == {"did_not_run": 1, "values": 1}


def test_episodes_run_at_the_same_time(evaluate, model_server):
    together = threading.Barrier(3, timeout=30)
    model_server.respond = lambda _: (together.wait(), RIGHT)[1]
    assert evaluate("--concurrency", 3).exit_code == 0


def test_a_failure_is_no_wrong_answer_and_only_it_is_played_again(evaluate, model_server):
    model_server.script(RIGHT, (503, "busy", {}), RIGHT, WRONG)
    result = evaluate()
    assert (result.exit_code, accuracy(result)["robust"]) == (1, 1)
    assert json.loads(result.stdout)["failures"] == {"server_error": 1}

    result = evaluate()
    assert (result.exit_code, accuracy(result)["robust"]) == (0, pytest.approx(2 / 3))
    assert (json.loads(result.stdout)["failures"], len(model_server.requests)) == ({}, 4)


@pytest.mark.parametrize(("status", "requests"), [(401, 1), (500, 20), (400, 21)])
def test_a_run_stops_once_the_rest_can_only_fail(evaluate, model_server, status, requests):
    model_server.script((status, "no", {}))
    assert evaluate("--samples", 7).exit_code == 1
    assert len(model_server.requests) == requests


def test_a_broken_gold_is_reported_and_the_run_is_still_complete(
    evaluate, model_server, make_tasks
):
    file = make_tasks("CREATE TABLE t (n)", "SELECT nobody", "SELECT 0")
    model_server.script(WRONG)
    result = evaluate("--data", file.rename(file.with_stem("broken")), "--split", "broken")
    assert (result.exit_code, json.loads(result.stdout)["failures"]) == (0, {"unplayable": 1})


def test_a_run_cut_anywhere_resumes_to_the_same_file(evaluate, model_server):
    model_server.script(f"<think>é</think>{RIGHT}")
    evaluate()
    whole = evaluate.out.read_bytes()
    header = whole.index(b"\n")
    for cut in (0, 9, header - 1, header, whole.rindex("é".encode()) + 1, len(whole) - 1):
        evaluate.out.write_bytes(whole[:cut])
        assert evaluate().exit_code == 0
        assert evaluate.out.read_bytes() == whole


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mode", "practice"], "mode was 'exam', not 'practice'"),
        (["--model", "other"], "model was 'm', not 'other'"),
        (["--extra-body", '{"top_k": 2}'], "extra_body was None, not {'top_k': 2}"),
        (["--limit", 1], "tasks was 3, not 1"),
    ],
)
def test_another_configuration_is_refused_unless_forced(evaluate, model_server, flags, message):
    model_server.script(RIGHT)
    evaluate()
    before = evaluate.out.read_bytes()
    result = evaluate(*flags)
    assert (result.exit_code, evaluate.out.read_bytes()) == (2, before)
    assert message in result.stderr
    assert evaluate(*flags, "--force").exit_code == 0
    assert evaluate.out.read_bytes() != before


def test_a_run_that_graded_nothing_gives_way_to_a_corrected_one(evaluate, model_server):
    model_server.script((404, "no such model", {}), RIGHT)
    evaluate("--model", "misspelt")
    assert evaluate().exit_code == 0
    assert read_run(evaluate.out).config.policy.model == "m"


def test_a_file_that_is_no_run_is_left_alone(evaluate):
    evaluate.out.write_text("my notes")
    assert "is not a run" in evaluate().stderr
    assert evaluate.out.read_text() == "my notes"
