"""Whose episode an HTTP call reaches when it names none."""

import json
import subprocess
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import httpx
import pytest

from sql_env.server.host import store
from sql_env.server.host.failures import ConflictError
from sql_env.server.host.store import Caller
from sql_env.server.tasks.catalogue import load_catalogue

ADDRESSES = (f"2001:db8::{n}" for n in count(1))
GOLD = {n: load_catalogue().get(f"ecommerce/{n}").gold for n in (1, 2)}


@pytest.fixture(scope="module", params=["1", pytest.param("2", marks=pytest.mark.full)])
def space(request, start_lasting_server):
    """It believes `X-Forwarded-For`, so that each test can call from an address of its own."""
    server = start_lasting_server("--workers", request.param, SPACE_ID="owner/name")
    yield server
    server.stop()


@pytest.fixture
def caller(space):
    """caller(cookies) gives a client at this test's address. Each call has a new connection."""
    headers = {"X-Forwarded-For": next(ADDRESSES), "Connection": "close"}
    with ExitStack() as stack:

        def make(cookies):
            http = httpx.Client(base_url=space.url, headers=headers, timeout=120)
            if not cookies:
                http.event_hooks["response"] = [lambda _: http.cookies.clear()]
            return stack.enter_context(http)

        # A worker's first reset of a task is slow, and the rivals' must follow each other closely.
        warm = make(cookies=False)
        for task in (1, 2) * 4:
            warm.post("/reset", json={"task_id": task, "episode_id": "warm"})
        yield make


def reset(http, task):
    return http.post("/reset", json={"task_id": task, "mode": "exam"}).json()["episode_id"]


def answer(http, task, **more):
    return http.post("/step", json={"action": f"ANSWER {GOLD[task]}", **more})


def call_tool(http, task):
    params = {"name": "answer", "arguments": {"sql": GOLD[task]}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return http.post("/mcp", json=request).json()


def test_callers_that_return_the_cookie_each_have_their_own_episode(caller):
    first, second = caller(cookies=True), caller(cookies=True)
    for _ in range(2):
        ids = [reset(first, 1), reset(second, 2)]
        assert [http.get("/state").json()["episode_id"] for http in (first, second)] == ids
        assert answer(first, 1).json()["reward"] == 1.0
        assert call_tool(second, 2)["result"]["data"]["reward"] == 1.0


def test_a_caller_with_the_cookie_may_start_again_at_once(caller):
    http = caller(cookies=True)
    reset(http, 1)
    reset(http, 2)
    assert answer(http, 2).json()["reward"] == 1.0
    assert answer(caller(cookies=False), 1).status_code == 422, "neither is left at the address"


def test_an_episode_leaves_its_address_once_its_cookie_is_returned(caller):
    without, keeper = caller(cookies=False), caller(cookies=True)
    reset(without, 1)
    reset(keeper, 2)
    assert answer(keeper, 2).json()["reward"] == answer(without, 1).json()["reward"] == 1.0


def test_one_caller_with_no_cookie_may_leave_an_episode_unfinished(caller):
    http = caller(cookies=False)
    reset(http, 1)
    assert http.post("/step", json={"action": "SAMPLE orders"}).json()["done"] is False
    reset(http, 2)
    newest = reset(http, 2)
    reply = answer(http, 2).json()
    assert (reply["episode_id"], reply["reward"]) == (newest, 1.0)


def test_a_call_that_could_mean_either_of_two_tasks_is_refused_and_nothing_is_lost(caller):
    http = caller(cookies=False)
    first, _ = reset(http, 1), reset(http, 2)
    for reply in answer(http, 1), answer(http, 1), http.get("/state"):
        assert (reply.status_code, reply.json()["code"]) == (409, "CONFLICT")
        assert "Send the episode_id" in reply.json()["detail"]
    assert call_tool(http, 1)["error"]["data"]["code"] == "CONFLICT"
    assert answer(http, 1, episode_id=first).json()["reward"] == 1.0
    assert answer(http, 2).json()["reward"] == 1.0


@pytest.mark.parametrize(("gap", "is_refused"), [(1.9, True), (2.1, False)])
def test_resets_are_rivals_only_within_two_seconds(monkeypatch, gap, is_refused):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(store, "time", clock)
    episodes, address = store.EpisodeStore(5, 3600), Caller("192.0.2.1", new_cookie="unreturned")
    for name, now in ("left", 100), ("newest", 100 + gap):  # noqa: B007
        episodes.add(SimpleNamespace(id=name), address, done=False, task=name)
    now += 60
    if is_refused:
        with pytest.raises(ConflictError):
            episodes.get(None, address)
    else:
        assert episodes.get(None, address).episode.id == "newest"


def test_one_cookie_jar_serves_two_ports_of_a_host(server, space, tmp_path):
    def curl(url, body):
        jar = ["-b", tmp_path / "jar", "-c", tmp_path / "jar"]
        return json.loads(subprocess.check_output(["curl", "-sf", *jar, url, "-d", body]))

    urls = [server.url, space.url]
    ids = [curl(f"{url}/reset", "{}")["episode_id"] for url in urls]
    assert [curl(f"{url}/step", '{"action": "DESCRIBE"}')["episode_id"] for url in urls] == ids
    cookies = [line for line in (tmp_path / "jar").read_text().splitlines() if "caller" in line]
    assert len({line.split()[-1] for line in cookies}) == 2


def test_a_cookie_that_the_server_did_not_write_is_passed_over(space, caller):
    http = caller(cookies=False)
    http.headers["Cookie"] = f'caller_{httpx.URL(space.url).port}="x\\073 Domain=example.org"'
    assert "example" not in http.post("/reset", json={"task_id": 1}).headers["Set-Cookie"]
    assert answer(http, 1).json()["reward"] == 1.0


def test_the_cookie_works_in_a_frame_and_gives_another_site_nothing(space, caller):
    def attributes(**headers):
        reply = caller(cookies=False).post("/reset", headers=headers)
        return set(reply.headers["Set-Cookie"].split("; ")[1:]) - {"Path=/"}

    assert attributes() == attributes(origin=space.url) == {"HttpOnly", "SameSite=Strict"}
    framed = attributes(origin=space.url.replace("http", "https"))
    assert framed == {"HttpOnly", "SameSite=None", "Secure", "Partitioned"}
    http = caller(cookies=True)
    reset(http, 1)
    foreign = http.post("/step", json={"action": "ANSWER"}, headers={"Origin": "https://b.example"})
    assert (foreign.status_code, http.get("/state").json()["step_count"]) == (403, 0)
