import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cache_env import CacheInvalidationEnvironment, inference
from cache_env.policies import UnusableReplyError, heuristic, read_action
from sql_env.errors import UsageError

STEP = r"\[STEP\] step=\d+ action=\S+ reward=-?\d\.\d\d done=(true|false) error=null\n"
END = r"\[END\] success=(true|false) steps=10 score=\d\.\d{3} rewards=[-\d.,]+\n"
FAILED = "[END] success=false steps=0 score=0.000 rewards="
REFRESH = '{"type":"refresh","key":"item_1"}'


def heuristic_score(task, seed):
    env = CacheInvalidationEnvironment()
    seen = env.reset(seed, task_id=task)
    while not seen.done:
        seen = env.step(heuristic(seen))
    return f"{seen.final_score:.3f}"


@pytest.fixture
def run(url, monkeypatch, capsys):
    def run(**variables):
        for name, value in ({"ENV_URL": url} | variables).items():
            monkeypatch.setenv(name, value)
        return asyncio.run(inference.main()), *capsys.readouterr()

    return run


@pytest.fixture
def model():
    """The variables of a loopback model, its replies to come, and the requests that it has had."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers["Authorization"], body))
            self.send_response_only(200 if replies else 401)
            self.end_headers()
            message = {"content": replies.pop(0) if replies else None}
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}/v1"
        yield {"API_BASE_URL": address, "MODEL_NAME": "m", "HF_TOKEN": "key"}, replies, requests
        server.shutdown()


def test_with_no_variables_the_script_plays_easy_on_its_own_server(project):
    command = [sys.executable, "inference.py"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    start = r"\[START\] task=easy env=cache_env model=heuristic\n"
    assert re.fullmatch(f"{start}({STEP}){{10}}{END}", done.stdout)
    assert f"score={heuristic_score('easy', 42)}" in done.stdout


def test_the_variables_choose_the_tasks_and_the_seed(run):
    _, out, _ = run(TASK_ID="hard", EPISODE_SEED="7")
    assert re.findall(r"score=(\S+)", out) == [heuristic_score("hard", 7)]
    _, out, _ = run(RUN_ALL_TASKS="1")
    assert re.findall(r"task=(\S+)", out) == ["easy", "medium", "hard"]
    with pytest.raises(UsageError, match="EPISODE_SEED"):
        run(EPISODE_SEED="soon")


def test_a_model_plays_and_loses_the_turn_of_an_unusable_reply(run, model):
    variables, replies, requests = model
    replies += ["I am not sure.", *[REFRESH] * 9]
    finished, out, _ = run(**variables)
    start, first, *steps, _ = out.splitlines()
    assert finished and start.endswith("model=m")
    assert '"keep"' in first and first.endswith("error=The reply holds no valid action")
    assert len(steps) == 9 and all(f"action={REFRESH}" in step for step in steps)
    key, request = requests[0]
    assert key == "Bearer key"
    assert json.loads(request["messages"][-1]["content"]).keys() == {"step", "items"}


def test_without_a_token_the_heuristic_plays_and_says_why(run, model):
    _, out, err = run(**model[0] | {"HF_TOKEN": ""})
    assert "model=heuristic" in out and "needs HF_TOKEN" in err


def test_a_failure_is_named_and_still_ends_the_log(run, model):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        failures = {
            "HTTP 401": model[0],
            "No task 'nope'": {"TASK_ID": "nope"},
            "connect": {"ENV_URL": f"http://127.0.0.1:{reserved.getsockname()[1]}"},
        }
        for cause, variables in failures.items():
            finished, out, err = run(**variables)
            assert not finished and out.splitlines()[-1] == FAILED and cause in err


def test_an_action_is_read_from_the_end_of_a_reply_and_never_from_its_reasoning():
    seen = CacheInvalidationEnvironment().reset(task_id="easy")
    thought = '<think>{"type": "keep", "key": "item_0"}'
    assert read_action(f"{thought}</think>Sure:\n```json\n{REFRESH}\n```", seen).key == "item_1"
    for reply in (thought, f"{thought}</think>", REFRESH.replace("item_1", "item_7")):
        with pytest.raises(UnusableReplyError):
            read_action(reply, seen)
