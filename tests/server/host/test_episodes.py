import json
import subprocess

import httpx
import pytest
from fastapi.testclient import TestClient

from sql_env import SQLEnvironment
from sql_env.server.app import create_app

COUNT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"


def forwarded(chain):
    return {"X-Forwarded-For": chain}


def test_a_step_gives_equal_fields_in_process_over_websocket_and_over_http(
    server, http, open_socket
):
    options = {"task_id": 1, "episode_id": "parity"}
    env, socket = SQLEnvironment(return_tensors=None), open_socket(server)
    env.reset(**options)
    socket.ask("reset", options)
    http.post("/reset", json=options)
    for text in (
        "SAMPLE orders",
        "SELECT x'ff' a, 1e999 a, 9223372036854775807",
        "SELECT nope",
        COUNT,
    ):
        fields = env.step(text).model_dump().items()
        local = {name: list(value) if name == "overlap" else value for name, value in fields}
        expected = {"reward": local.pop("reward"), "done": local.pop("done"), "observation": local}
        assert socket.ask("step", {"action_description": text}) == expected
        reply = http.post("/step", json={"action": text, "episode_id": "parity"}).json()
        assert reply == expected | {"episode_id": "parity"}
    state = http.get("/state", params={"episode_id": "parity"}).json()
    assert state == socket.ask("state") == env.state.model_dump()


def test_curl_alone_can_reset_step_and_read_the_state(server):
    def curl(path, *flags):
        return json.loads(subprocess.check_output(["curl", "-sf", server.url + path, *flags]))

    assert curl("/reset", "-X", "POST")["done"] is False
    assert curl("/step", "-d", '{"action": "DESCRIBE"}')["done"] is False
    started = curl("/reset", "-d", '{"task_id": 1}')
    assert curl("/step", "-d", json.dumps({"action": COUNT}))["reward"] == 1.0
    assert (curl("/state")["episode_id"], curl("/state")["step_count"]) == (
        started["episode_id"],
        1,
    )


def test_a_named_episode_is_out_of_reach_of_calls_that_name_none(http):
    unnamed = http.post("/reset").json()["episode_id"]
    named = http.post("/reset").json()["episode_id"]
    http.post("/step", json={"action": "DESCRIBE", "episode_id": named})
    assert http.post("/step", json={"action": "DESCRIBE"}).json()["episode_id"] == unnamed


def test_a_forwarding_header_is_not_believed_where_no_proxy_is_known(server, http):
    ours = httpx.post(f"{server.url}/reset", json={"task_id": 1}).json()["episode_id"]
    assert http.get("/state", headers=forwarded("203.0.113.9")).json()["episode_id"] == ours
    stranger = TestClient(create_app(), client=("198.51.100.1", 1))
    stranger.post("/reset", headers=forwarded("203.0.113.9"))
    other = TestClient(stranger.app, client=("198.51.100.2", 1))
    for claimed in "203.0.113.9", "198.51.100.1":
        reply = other.get("/state", headers=forwarded(claimed))
        assert (reply.status_code, "POST /reset first" in reply.text) == (422, True)


def test_on_a_space_a_caller_keeps_its_episode_though_the_proxys_address_changes(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/name")
    app, proxies = create_app(), (f"10.0.0.{n}" for n in range(256))

    def post(route, chain, **body):
        through = TestClient(app, client=(next(proxies), 1))
        return through.post(route, json=body, headers=chain and forwarded(chain)).json()

    def reached(chain):
        return post("/step", chain, action="DESCRIBE").get("episode_id")

    first, second, bare = (
        post("/reset", c)["episode_id"] for c in ("203.0.113.1", "2001:db8::2", None)
    )
    assert reached("203.0.113.1") == reached("203.0.113.1, 10.1.1.1, 172.16.0.2") == first
    assert reached("203.0.113.1, 2001:db8::2") == second, "a forged start changes nothing"
    assert reached(None) == bare
    post("/reset", "203.0.113.3", episode_id="named")
    assert reached("203.0.113.3") is None


def test_a_reset_says_which_task_it_loaded(http):
    reply = http.post("/reset", json={"task_id": 2}).json()
    assert reply["info"] == {"message": "Task ecommerce/2 loaded."}
    assert http.get("/state").json()["episode_id"] == reply["episode_id"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/reset", b"{", 400, "not valid JSON"),
        ("/reset", b'{"episode_id": "\\ud800"}', 400, "not valid JSON"),
        ("/reset", b'{"seed": NaN}', 400, "not valid JSON"),
        ("/reset", b"[" * 5000, 400, "not valid JSON"),
        ("/reset", b"\xff\xfe", 400, "not valid JSON"),
        ("/reset", b'{"data": "/etc"}', 422, "data: unknown name"),
        ("/reset", b'{"seed": "x"}', 422, "seed"),
        ("/reset", b'{"task_id": "nope/1"}', 404, "No split 'nope'"),
        ("/reset", b'{"task_id": "\xc2\xb2"}', 404, "No task"),
        ("/step", b'{"action": 5}', 422, "action"),
        ("/step", b'{"action": {"tokens": [-1]}}', 422, "greater than or equal to 0"),
        ("/step", b'{"action": {"tokens": [[1], [2]]}}', 422, "tokens"),
        ("/step", b'{"action": {"action_type": "drop"}}', 422, "'describe'"),
        ("/step", b'{"action": "x", "episode": "typo"}', 422, "episode: unknown name"),
        ("/step", b'{"action": "x", "episode_id": "nope"}', 404, "No episode 'nope'"),
        ("/step", b'{"action": "' + b"x" * 1_000_000 + b'"}', 413, "over 1,000,000 bytes"),
        ("/sql_env/task", b'{"split": "school", "index": -1}', 404, "No index"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(http, path, body, status, cause):
    reply = http.post(path, content=body)
    assert reply.status_code == status
    assert cause in reply.json()["detail"]


def test_a_step_after_done_is_refused_and_the_state_remains(http):
    step = {
        "action": COUNT,
        "episode_id": http.post("/reset", json={"task_id": 1}).json()["episode_id"],
    }
    assert [http.post("/step", json=step).status_code for _ in range(2)] == [200, 422]
    assert http.get("/state", params={"episode_id": step["episode_id"]}).json()["best_score"] == 1.0


def test_tasks_are_paged_and_filtered_and_hold_no_gold(http):
    everything = http.get("/tasks", params={"limit": 1000}).json()
    page = http.get(
        "/tasks", params={"split": "school", "difficulty": "hard", "offset": 1, "limit": 2}
    )
    hard = [t for t in everything["tasks"] if (t["split"], t["difficulty"]) == ("school", "hard")]
    assert (page.json()["tasks"], page.json()["total"]) == (hard[1:3], len(hard))
    assert everything["graders"] == ["robust", "spider", "bird"]
    assert "SELECT" not in json.dumps(everything)
    assert http.get("/tasks", params={"split": "nope"}).status_code == 404


def test_openenvs_task_api_and_metadata_are_served(http):
    assert [split["name"] for split in http.get("/sql_env/splits").json()] == [
        "ecommerce",
        "school",
        "dialogues",
        "repairs",
        "writes",
    ]
    task = http.post("/sql_env/task", json={"split": "ecommerce", "index": 2}).json()["task"]
    observation = http.post("/reset", json={"split": "ecommerce", "index": 2}).json()["observation"]
    assert (task["task_id"], task["question"]) == ("ecommerce/3", observation["task_description"])
    assert http.get("/metadata").json()["tokenizer_id"] == observation["tokenizer_id"]


def test_metrics_count_steps_errors_and_rewards(server, http, metric):
    names = ("steps_total", 'errors_total{kind="sql",source="agent"}', "episode_reward_sum")
    before = [metric(server, name) for name in names]
    http.post("/reset", json={"task_id": 1})
    for action in ("SELECT nope", COUNT):
        http.post("/step", json={"action": action})
    grown = [metric(server, name) - was for name, was in zip(names, before, strict=True)]
    assert grown == pytest.approx([2, 1, 1])


@pytest.mark.full
def test_when_data_goes_bad_health_fails_and_a_step_is_not_scored(start_server, make_tasks, small):
    file = make_tasks(small, "SELECT n FROM t")
    with httpx.Client(base_url=start_server("--data", str(file)).url, timeout=120) as http:
        healthy = http.get("/health")
        assert (healthy.status_code, healthy.json()["splits"]["own"]) == (200, 1)
        http.post("/reset")
        file.with_name("db.sqlite").write_text("overwritten " * 1000)
        health, step = (
            http.get("/health"),
            http.post("/step", json={"action": "SELECT trim(n) FROM t"}),
        )
        assert (health.status_code, health.json()["db_exists"]) == (503, False)
        assert (step.status_code, "db.sqlite" in step.text) == (500, True)
        assert http.get("/state").json()["step_count"] == 0
