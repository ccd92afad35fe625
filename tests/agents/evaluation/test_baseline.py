import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sql_env.agents.evaluation import baseline

SCRIPT = Path(__file__).parents[3] / "inference.py"
EPISODES = re.compile(
    r"(\[START\] task=\S+ env=sql_env model=\S+\n"
    r"(\[STEP\] step=\d+ action=.+ reward=\d\.\d\d done=(true|false) error=.+\n)*"
    r"\[END\] success=(true|false) steps=\d+ score=\d\.\d{3} rewards=(\d\.\d\d,?)*\n)+"
)
NOT_GRADED = "[END] success=false steps=0 score=0.000 rewards=\n"


@pytest.fixture
def infer(server, no_variables, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(**variables):
        for name, value in ({"ENV_URL": server.url} | variables).items():
            monkeypatch.setenv(name, value)
        return baseline.main(), *capsys.readouterr()

    return run


def tasks_in(stdout):
    assert EPISODES.fullmatch(stdout)
    return re.findall(r"^\[START\] task=(\S+)", stdout, re.M)


def test_with_no_model_the_heuristic_plays_and_says_so(infer):
    status, stdout, stderr = infer(TASK_ID="1")
    assert (status, tasks_in(stdout)) == (0, ["ecommerce/1"])
    assert "heuristic policy" in stderr
    assert "practice mode: 1 of 1 episodes graded" in stderr
    results = json.loads(Path("results.json").read_text())
    assert f"score={results['episodes'][0]['score']:.3f}" in stdout
    assert (results["version"], results["summary"]["graded"]) == (1, 1)


def test_a_model_is_sent_the_transcript_and_its_mistakes_are_logged(infer, model_server):
    model_server.script("QUERY SELECT\nnobody", "ANSWER SELECT 1")
    _, stdout, _ = infer(API_BASE_URL=model_server.url, MODEL_NAME="m", HF_TOKEN="k3y", TASK_ID="1")
    assert stdout.splitlines()[:2] == [
        "[START] task=ecommerce/1 env=sql_env model=m",
        "[STEP] step=1 action=QUERY SELECT nobody reward=0.00 done=false"
        " error=no such column: nobody",
    ]
    roles = [message["role"] for message in model_server.requests[1]["messages"]]
    assert roles == ["system", "user", "assistant", "user"]
    assert "k3y" not in Path("results.json").read_text()


def test_episodes_and_replies_can_be_kept_short(infer, model_server):
    model_server.script("DESCRIBE")
    limits = {"MAX_STEPS": "2", "MAX_NEW_TOKENS": "9"}
    infer(API_BASE_URL=model_server.url, MODEL_NAME="m", TASK_ID="1", **limits)
    assert [request["max_tokens"] for request in model_server.requests] == [9, 9]


def test_a_seed_draws_the_same_task_again(infer):
    first, second = (tasks_in(infer(EPISODE_SEED="5")[1]) for _ in range(2))
    assert len(first) == 1
    assert first == second


def test_an_endpoint_that_fails_in_mid_episode_still_ends_it(infer, model_server):
    model_server.script("DESCRIBE", (401, "expired", {}))
    status, stdout, stderr = infer(API_BASE_URL=model_server.url, MODEL_NAME="m", TASK_ID="1,2")
    assert (status, tasks_in(stdout)) == (1, ["ecommerce/1", "ecommerce/2"])
    assert "[END] success=false steps=1 score=0.000 rewards=0.00" in stdout
    assert "0 of 2 episodes graded" in stderr


def test_an_unknown_task_is_named_and_ended(infer):
    status, stdout, stderr = infer(TASK_ID="ecommerce/999")
    assert (status, stdout.endswith(NOT_GRADED)) == (1, True)
    assert "No task 'ecommerce/999'" in stderr


@pytest.mark.parametrize(("everything", "count"), [("0", 8), ("1", 90)])
def test_every_task_is_ended_when_the_server_is_down(infer, everything, count):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        status, stdout, _ = infer(ENV_URL=url, RUN_ALL_TASKS=everything)
    assert (status, len(set(tasks_in(stdout))), stdout.count(NOT_GRADED)) == (1, count, count)


@pytest.mark.parametrize(
    "variables",
    [
        {"EPISODE_SEED": "-1"},
        {"RUN_ALL_TASKS": "maybe"},
        {"RUN_ALL_TASKS": "1", "TASK_ID": "1"},
        {"SQL_ENV_MODE": "easy"},
        {"MAX_STEPS": "0"},
    ],
)
def test_a_bad_variable_is_named_before_anything_is_played(infer, variables):
    status, stdout, stderr = infer(**variables)
    assert (status, stdout) == (2, "")
    assert next(iter(variables)) in stderr


@pytest.mark.full
def test_the_script_starts_its_own_server_and_plays_the_first_eight_tasks(no_variables, tmp_path):
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert tasks_in(done.stdout) == [f"ecommerce/{n}" for n in range(1, 9)]


@pytest.mark.full
def test_a_terminated_script_ends_its_episode_and_stops_its_server(model_server, tmp_path):
    model_server.script("DESCRIBE", model_server.SILENCE)
    variables = os.environ | {"API_BASE_URL": model_server.url, "MODEL_NAME": "m"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SCRIPT], cwd=tmp_path, env=variables, **pipes) as script:
        while len(model_server.requests) < 2 and script.poll() is None:
            time.sleep(0.05)
        script.terminate()
        stdout, _ = script.communicate(timeout=60)  # A server left running would hold the pipe.
    assert tasks_in(stdout) == ["ecommerce/1"]
    assert stdout.endswith("[END] success=false steps=1 score=0.000 rewards=0.00\n")
    assert json.loads((tmp_path / "results.json").read_text())["summary"]["failures"] == {
        "interrupted": 1
    }
