import json
import os
import subprocess
import sys

import httpx
import psutil
import pytest
from fastapi.testclient import TestClient
from websockets.sync.client import connect

from sql_env import SQLAction, SQLEnvClient
from sql_env.server.app import create_app
from sql_env.server.tasks.catalogue import load_catalogue

ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"


def test_the_app_can_be_made_for_another_host():
    with TestClient(create_app(mode="exam")) as http:
        http.post("/reset", json={"task_id": 1})
        assert (
            http.post("/step", json={"action": "SELECT 1"}).json()["observation"]["correct"] is None
        )


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"SQL_ENV_MAX_SESSIONS": "many"}, "SQL_ENV_MAX_SESSIONS"),
        pytest.param({"SQL_ENV_DATA": "no-such-folder"}, "no-such-folder", marks=pytest.mark.full),
        pytest.param({"SQL_ENV_TOKENIZER": "./no-such"}, "no-such", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_a_bad_setting_stops_the_server_with_its_cause(variables, cause):
    command = [sys.executable, "-Pm", "sql_env.server.app", "--port=0"]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.full
def test_sigterm_ends_the_server_and_its_queries(start_server):
    server = start_server(SQL_ENV_VM_STEPS=10**12, SQL_ENV_CPU_SECONDS=200)
    with connect(server.ws_url) as session:
        for message in ({"type": "reset"}, {"type": "step", "data": "SELECT trim(1)"}):
            session.send(json.dumps(message))
            session.recv()
        session.send(json.dumps({"type": "step", "data": ENDLESS}))
        sandboxes = psutil.Process(server.process.pid).children()
        assert server.stop() == 0
    assert sandboxes and not psutil.wait_procs(sandboxes, timeout=10)[1]


@pytest.mark.full
def test_workers_end_and_leave_nothing_when_their_parent_is_killed(start_server, tmp_path):
    server = start_server("--workers", "2", TMPDIR=tmp_path)
    with connect(server.ws_url) as session:
        for message in ({"type": "reset"}, {"type": "step", "data": "SELECT trim(1)"}):
            session.send(json.dumps(message))
            session.recv()
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert list(tmp_path.glob("sql-env-*"))
        server.process.kill()
        left = psutil.wait_procs(family, timeout=15)[1]
    running = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    for process in running:
        process.kill()
    assert not running and not list(tmp_path.glob("sql-env-*"))
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{server.url}/health")


@pytest.mark.full
def test_a_proxy_that_is_named_is_believed(start_server):
    url = start_server(FORWARDED_ALLOW_IPS="127.0.0.1").url
    httpx.post(f"{url}/reset", headers={"X-Forwarded-For": "203.0.113.1"})
    states = [
        httpx.get(f"{url}/state", headers={"X-Forwarded-For": f"203.0.113.{n}"}) for n in "12"
    ]
    assert [state.status_code for state in states] == [200, 422]


@pytest.mark.full
def test_two_workers_share_http_episodes_and_metrics(start_server):
    server = start_server("--workers", "2")
    workers = psutil.Process(server.process.pid).children()
    episode = {"episode_id": "shared"}
    httpx.post(f"{server.url}/reset", json=episode | {"max_steps": 1000}, timeout=60)
    served_by, steps = set(), 0
    while len(served_by) < 2 and steps < 999:
        with httpx.Client(base_url=server.url, timeout=60) as http:
            reply = http.post("/step", json=episode | {"action": "SELECT 0"})
            steps += 1
            assert reply.json()["observation"]["steps_left"] == 1000 - steps
            ours = reply.extensions["network_stream"].get_extra_info("client_addr")
            served_by |= {w.pid for w in workers for c in w.net_connections() if c.raddr == ours}
    assert len(served_by) == 2
    with SQLEnvClient(server.url).sync() as env:
        env.reset(task_id=1)
        assert env.step(load_catalogue().get("ecommerce/1").gold).reward == 1.0
    assert f"sql_env_steps_total {steps + 1}.0" in httpx.get(f"{server.url}/metrics").text
    assert server.stop() == 0


@pytest.mark.full
def test_spider_golds_score_one_over_a_websocket_with_a_real_tokenizer(start_server, spider):
    server = start_server(
        SQL_ENV_DATA=spider, SQL_ENV_TOKENIZER="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    catalogue = load_catalogue([spider])
    tasks = [*catalogue.splits["spider-dev"], *catalogue.select(db_id="student_assessment")]
    assert len(tasks) == 972 + 53
    with SQLEnvClient(server.url).sync() as env:
        for task in tasks:
            env.reset(task_id=task.id)
            step = env.step(SQLAction(action_type="query", action_description=task.gold))
            assert (step.reward, step.done) == (1.0, True), task.id


@pytest.mark.full
def test_schemathesis_finds_no_fault_in_the_openapi_document(start_server, tmp_path):
    checks = (
        "not_a_server_error,status_code_conformance,"
        "content_type_conformance,response_schema_conformance"
    )
    url = f"{start_server().url}/openapi.json"
    command = ["run", url, f"--checks={checks}", "--max-examples=25", "--seed=0", "--no-color"]
    command.append("--request-timeout=120")  # `/tasks?drawn=true` prepares a page of tasks.
    tool = os.path.join(os.path.dirname(sys.executable), "schemathesis")
    done = subprocess.run([tool, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
