import json
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from sql_env import SQLEnvClient, SQLEnvironment
from sql_env.errors import ServerError
from sql_env.server.engines.sqlite.worker import SandboxJob
from sql_env.server.tasks.catalogue import load_catalogue

COUNT_TO = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c {})"
ENDLESS = COUNT_TO.format("") + " SELECT count(*) FROM c"
RUNAWAYS = [
    ENDLESS,
    "SELECT count(*) FROM orders a, orders b, orders c, orders d WHERE a.quantity > 0",
    "SELECT length(printf('%.*c', 2000000000, 'a'))",
    "SELECT instr(printf('%.*c', 900000, 'a'), printf('%.*c', 450000, 'a') || 'b')",
    "SELECT printf('%.*c', 200000, 'a') LIKE '%' || printf('%.*c', 20000, 'a') || 'b'",
    "SELECT zeroblob(400000000)",
    "SELECT * FROM orders a, orders b, orders c",
    "SELECT hex(zeroblob(400000)), a.order_id FROM orders a, orders b ORDER BY 1, 2",
]


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ("{", "INVALID_JSON"),
        (b"\xff", "INVALID_JSON"),
        ('{"type": "step", "data": {"action_description": "\\ud800"}}', "INVALID_JSON"),
        ("[]", "VALIDATION_ERROR"),
        ('{"type": ["step"]}', "UNKNOWN_TYPE"),
        ('{"type": "step"}', "VALIDATION_ERROR"),
        ('{"type": "step", "data": {"tokens": [-1]}}', "VALIDATION_ERROR"),
        ('{"type": "step", "data": {"tokens": [true]}}', "VALIDATION_ERROR"),
        ('{"type": "reset", "data": {"self": 1}}', "VALIDATION_ERROR"),
        ('{"type": "reset", "data": {"task_id": "school/0"}}', "NOT_FOUND"),
        (json.dumps({"type": "step", "data": "x" * 1_000_000}), "MESSAGE_TOO_LARGE"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_message_is_refused_and_the_episode_goes_on(server, open_socket, frame, code):
    session = open_socket(server)
    session.ask("reset", {"task_id": 1})
    session.connection.send(frame)
    assert session.receive()["code"] == code
    assert session.ask("step", "DESCRIBE")["observation"]["steps_left"] == 9


def test_sessions_at_once_are_each_graded_on_their_own_task(server, open_socket):
    tasks = load_catalogue().splits["ecommerce"][:4]
    sessions = [open_socket(server) for _ in tasks]
    for session, task in zip(sessions, tasks, strict=True):
        session.send("reset", {"task_id": task.id})
        session.send("step", tasks[task.index - 1].gold)
        session.send("step", task.gold)
    for session in sessions:
        assert [session.receive()["observation"]["correct"] for _ in range(3)] == [
            None,
            False,
            True,
        ]


def test_messages_sent_during_a_long_query_are_answered_in_order(server, open_socket):
    session = open_socket(server)
    session.ask("reset", {"task_id": 1, "mode": "exam"})
    session.send("step", COUNT_TO.format("LIMIT 100000") + " SELECT count(*) AS n FROM c")
    session.send("step", "SELECT 2 AS n")
    previews = [session.receive()["observation"]["result_preview"] for _ in range(2)]
    assert previews == [[{"n": 100000}], [{"n": 2}]]


@pytest.mark.full
def test_runaway_queries_change_nothing_for_other_sessions(start_server, open_socket):
    server, env = start_server(), SQLEnvironment()
    honest = [
        "SELECT count(*) FROM orders",
        "SELECT count(*) FROM orders a, orders b WHERE a.total_amount > b.total_amount",
        "SELECT count(*) FROM orders WHERE instr(status, 'completed')",
    ]
    env.reset(task_id=1)
    idle = [(step.reward, step.result_preview) for step in map(env.step, honest)]

    runaways = [open_socket(server) for _ in RUNAWAYS]
    for session, sql in zip(runaways, RUNAWAYS, strict=True):
        session.ask("reset", {"task_id": 1})
        session.send("step", sql)
    other, rounds = open_socket(server), 0
    with ThreadPoolExecutor(len(runaways)) as pool:
        replies = [pool.submit(session.receive) for session in runaways]
        while not all(reply.done() for reply in replies):
            other.ask("reset", {"task_id": 1})
            steps = [other.ask("step", sql) for sql in honest]
            assert [(s["reward"], s["observation"]["result_preview"]) for s in steps] == idle
            rounds += 1
    assert rounds > 1
    assert {reply.result()["observation"]["error"]["kind"] for reply in replies} == {"limit"}
    assert psutil.Process(server.process.pid).memory_info().rss < 400_000_000


@pytest.fixture(scope="module")
def patient(start_lasting_server):
    """One slot, and no limit that would end a query first."""
    return start_lasting_server(
        SQL_ENV_MAX_SESSIONS=1, SQL_ENV_VM_STEPS=10**12, SQL_ENV_CPU_SECONDS=200
    )


def sandboxes_of(server):
    """Its other children prepare tasks, and stay for a minute."""
    children = psutil.Process(server.process.pid).children()
    commands = (child.as_dict(["cmdline"])["cmdline"] or () for child in children)
    return [command for command in commands if SandboxJob.__module__ in command]


@pytest.mark.full
def test_a_dead_clients_query_stops_and_its_slot_is_freed(patient, open_socket, eventually, metric):
    sandboxes = partial(sandboxes_of, patient)
    session = open_socket(patient)
    session.ask("reset", {"task_id": 1})
    session.send("step", ENDLESS)
    eventually(sandboxes)
    assert open_socket(patient).receive()["code"] == "CAPACITY_REACHED"

    raw = session.connection.socket
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    raw.shutdown(socket.SHUT_RDWR)
    eventually(lambda: not sandboxes() and not metric(patient, "sessions"))
    assert "observation" in open_socket(patient).ask("reset")


@pytest.mark.full
def test_an_http_query_stops_when_its_client_gives_up(patient, eventually):
    httpx.post(f"{patient.url}/reset", json={"task_id": 1}, timeout=60)
    body = json.dumps({"action": ENDLESS})
    with closing(HTTPConnection("127.0.0.1", httpx.URL(patient.url).port)) as client:
        client.request("POST", "/step", body)
        eventually(lambda: sandboxes_of(patient))
    eventually(lambda: not sandboxes_of(patient))
    assert httpx.get(f"{patient.url}/state").json()["step_count"] == 0


@pytest.mark.full
def test_at_capacity_the_client_waits_for_a_slot_or_says_why_not(
    patient, open_socket, eventually, metric
):
    eventually(lambda: not metric(patient, "sessions"))
    holder = open_socket(patient)
    holder.ask("reset")
    with (
        SQLEnvClient(patient.url, retry_timeout_s=0.1).sync() as hasty,
        pytest.raises(ServerError, match="at capacity"),
    ):
        hasty.reset()
    refusals = 'errors_total{kind="capacity_reached",source="caller"}'
    before = metric(patient, refusals)
    with SQLEnvClient(patient.url).sync() as waiting, ThreadPoolExecutor() as pool:
        result = pool.submit(waiting.reset, task_id=2)
        eventually(lambda: metric(patient, refusals) > before + 1)
        holder.connection.close()
        assert result.result().observation.task_id == "ecommerce/2"


@pytest.mark.full
def test_idle_episodes_expire_and_say_so(start_server, open_socket, eventually, metric):
    server = start_server(SQL_ENV_IDLE_SECONDS=0.5)
    session = open_socket(server)
    with SQLEnvClient(server.url).sync() as typed:
        httpx.post(f"{server.url}/reset", timeout=60)
        session.ask("reset")
        typed.reset()
        eventually(lambda: not metric(server, "sessions"))
        time.sleep(0.1)
        assert typed.step("DESCRIBE").observation.steps_left == 9
    assert session.ask("step", "DESCRIBE")["code"] == "SESSION_EXPIRED"
    assert "observation" in session.ask("reset")
    assert httpx.post(f"{server.url}/step", json={"action": "DESCRIBE"}).status_code == 410
