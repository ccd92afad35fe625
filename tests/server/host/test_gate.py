import re
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
import uvicorn
from fastapi.testclient import TestClient
from websockets.exceptions import InvalidStatus

from sql_env import SQLEnvClient
from sql_env.server.app import create_app

PROXIED = {"X-Forwarded-For": "203.0.113.1"}


@contextmanager
def served(**settings):
    """Serve on loopback from a thread, which saves the seconds that a new process takes."""
    app = create_app(**settings)
    server = uvicorn.Server(uvicorn.Config(app, proxy_headers=False, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            httpx.get(f"http://{address}/health", timeout=120)
            yield SimpleNamespace(url=f"http://{address}", ws_url=f"ws://{address}/ws")
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def locked():
    with served(api_key="s3cret", allowed_origins="https://a.example") as server:
        yield server


def test_every_route_that_reaches_data_needs_the_key(locked, open_socket):
    with httpx.Client(base_url=locked.url) as http:
        paths = http.get("/openapi.json").json()["paths"] | {"/web": ["get"], "/": ["get"]}
        answered = {
            path
            for path, methods in paths.items()
            for method in methods
            for headers in ({}, {"X-API-Key": "wrong"}, {"Authorization": b"Bearer \xe9"})
            if http.request(method, path, headers=headers, follow_redirects=True).status_code != 401
        }
        assert answered == {"/health", "/schema", "/metadata"}
        for headers in ({"X-API-Key": "s3cret"}, {"Authorization": "Bearer s3cret"}):
            assert http.post("/reset", headers=headers).status_code == 200
    with pytest.raises(InvalidStatus, match="401"):
        open_socket(locked)


def test_the_client_sends_the_key(locked):
    with SQLEnvClient(locked.url, api_key="s3cret", return_tensors=None).sync() as env:
        assert env.reset(task_id=1).observation.task_id == "ecommerce/1"
    with pytest.raises(ConnectionError, match="401"):
        SQLEnvClient(locked.url, return_tensors=None).sync().connect()


@pytest.mark.parametrize("origin", ["https://b.example", "null", "http://127.0.0.1:1", "http://["])
def test_another_origins_page_cannot_open_a_session_or_post(server, http, open_socket, origin):
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(server, origin=origin)
    assert http.post("/reset", headers={"Origin": origin}).status_code == 403


def test_a_domain_pointed_at_loopback_is_another_origin(http):
    headers = {"Origin": "http://b.example", "Host": "b.example"}
    assert http.post("/reset", headers=headers).status_code == 403


def test_the_servers_own_page_and_an_allowed_origin_can(server, locked, open_socket):
    key = {"X-API-Key": "s3cret"}
    assert "observation" in open_socket(server, origin=server.url).ask("reset")
    assert "observation" in open_socket(
        locked, origin="https://a.example", additional_headers=key
    ).ask("reset")


@pytest.fixture
def own(make_tasks, small):
    return make_tasks(small, "SELECT n FROM t")


def printed_key(capfd):
    [key] = re.findall(r"^API key: (\w+)$", capfd.readouterr().err, re.MULTILINE)
    return {"X-API-Key": key}


def test_own_data_on_loopback_needs_the_printed_key_of_all_but_local_callers(
    request, own, capfd, open_socket
):
    stack = ExitStack()
    request.addfinalizer(stack.close)
    server = stack.enter_context(served(data=[own]))
    key = printed_key(capfd)
    with httpx.Client(base_url=server.url, timeout=120) as http:
        assert http.get("/tasks", headers={"Origin": server.url}).json()["splits"]["own"] == 1
        for sign in (
            PROXIED,
            {"Forwarded": "for=203.0.113.1"},
            {"X-Real-IP": "203.0.113.1"},
            {"Host": "b.example"},
            {"Host": "b.example", "Origin": "https://b.example"},
        ):
            refusal = http.get("/tasks", headers=sign)
            assert (refusal.status_code, "printed it" in refusal.text) == (401, True)
            assert http.post("/reset", headers=sign | key).status_code == 200
    with pytest.raises(InvalidStatus, match="401"):
        open_socket(server, additional_headers=PROXIED)
    assert open_socket(server).ask("reset")["observation"]["task_id"] == "own/0"


@pytest.mark.full
def test_workers_share_one_made_key(start_server, own, capfd, eventually):
    server = start_server("--data", str(own), "--workers", "2")
    key, served_by = printed_key(capfd), set()
    workers = psutil.Process(server.process.pid).children()

    def both_have_served():
        with httpx.Client(base_url=server.url, headers=PROXIED, timeout=120) as http:
            assert http.get("/tasks").status_code == 401
            reply = http.get("/tasks", headers=key).raise_for_status()
            ours = reply.extensions["network_stream"].get_extra_info("client_addr")
            served_by.update(w.pid for w in workers for c in w.net_connections() if c.raddr == ours)
        return len(served_by) == 2

    eventually(both_have_served)
    assert "API key" not in capfd.readouterr().err


@pytest.mark.full
def test_the_public_flag_opens_own_data(start_server, own, capfd):
    server = start_server("--data", str(own), "--public")
    assert httpx.get(f"{server.url}/tasks", headers=PROXIED).json()["splits"]["own"] == 1
    assert "API key" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("host", "peer", "status"),
    [
        ("0.0.0.0", "127.0.0.1", 401),
        ("::", "::1", 401),
        ("127.0.0.1", "198.51.100.1", 401),  # Another ASGI host listens where it likes.
        ("127.0.0.1", "::ffff:127.0.0.1", 200),
    ],
)
def test_own_data_beyond_loopback_needs_the_printed_key(own, capfd, host, peer, status):
    with TestClient(
        create_app(data=[own], host=host), "http://localhost", client=(peer, 1)
    ) as http:
        assert http.post("/reset").status_code == status
        reply = http.post("/reset", headers=printed_key(capfd))
        assert reply.json()["observation"]["task_id"] == "own/0"


def test_no_key_is_made_for_public_data_or_beside_a_chosen_one(
    own, make_spider, tmp_path, monkeypatch, capfd
):
    def status(**settings):
        app = create_app(host="0.0.0.0", **settings)
        return TestClient(app, client=("198.51.100.1", 1)).post("/reset").status_code

    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path))
    fetched = make_spider(tmp_path / "spider")
    assert status() == status(data=[fetched]) == 200
    monkeypatch.setenv("SQL_ENV_PUBLIC", "1")
    assert (status(data=[own]), status(data=[own], api_key="chosen")) == (200, 401)
    assert "API key" not in capfd.readouterr().err


def test_no_keyless_route_names_own_data(own):
    tasks = own.rename(own.with_name("payroll.jsonl"))
    http = TestClient(create_app(data=[tasks], api_key="s3cret"))
    for route in "/health", "/metadata", "/schema", "/openapi.json", "/docs":
        assert "payroll" not in http.get(route).raise_for_status().text
    own.with_name("db.sqlite").write_text("overwritten " * 1000)
    without, keyed = (http.get("/health", headers={"X-API-Key": key}) for key in ("", "s3cret"))
    assert (without.status_code, without.json()["unusable_databases"]) == (503, [])
    assert (keyed.json()["splits"]["payroll"], keyed.json()["unusable_databases"]) == (1, ["db"])
