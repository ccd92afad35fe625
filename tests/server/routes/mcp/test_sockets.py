import asyncio
import json
import time

import pytest
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse

from sql_env.server.app import create_app

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"


def call(name, **arguments):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def ask(socket, message):
    socket.send_json(message)
    return socket.receive_json()


@pytest.fixture(scope="module")
def http():
    with TestClient(create_app()) as client:
        yield client


def test_an_mcp_message_steps_the_sockets_own_episode(http):
    with http.websocket_connect("/ws") as socket:
        early = ask(socket, {"type": "mcp", "data": call("describe")})
        assert "call reset" in early["data"]["error"]["message"]
        assert ask(socket, {"type": "mcp", "data": 3})["data"]["error"]["code"] == -32600
        ask(socket, {"type": "reset", "data": {"task_id": "ecommerce/1", "view": "delta"}})
        ask(socket, {"type": "step", "data": "SAMPLE orders"})
        reply = ask(socket, {"type": "mcp", "data": call("answer", sql=RIGHT)})
        assert (reply["type"], reply["data"]["result"]["data"]["reward"]) == ("mcp", 1)
        assert ask(socket, {"type": "state"})["data"]["step_count"] == 2
        assert ask(socket, {"type": "dance"})["data"]["code"] == "UNKNOWN_TYPE"


def test_a_plain_socket_takes_the_steps_of_openenvs_tool_clients(http):
    with http.websocket_connect("/ws") as socket:
        listed = ask(socket, {"type": "step", "data": {"type": "list_tools"}})["data"]
        assert "answer" in [tool["name"] for tool in listed["observation"]["tools"]]
        opening = ask(socket, {"type": "reset", "data": {"task_id": 1}})["data"]
        assert "tools" not in opening["observation"], "those clients would take it for a list"
        step = {"type": "call_tool", "tool_name": "answer", "arguments": {"sql": RIGHT}}
        assert ask(socket, {"type": "step", "data": step})["data"]["reward"] == 1


def test_an_attached_socket_shares_its_episode_with_http(http):
    create = {"jsonrpc": "2.0", "id": 1, "method": "openenv/session/create"}
    session_id = http.post("/mcp", json=create).json()["result"]["session_id"]
    with http.websocket_connect(f"/ws?session_id={session_id}") as socket:
        ask(socket, {"type": "reset", "data": {"task_id": "school/2"}})
        ask(socket, {"type": "step", "data": "DESCRIBE"})
        ask(socket, {"type": "mcp", "data": call("describe")})
        assert ask(socket, {"type": "step", "data": {"type": "x"}})["type"] == "error"
    state = http.get("/state", params={"episode_id": session_id}).json()
    assert (state["task_id"], state["step_count"]) == ("school/2", 2)


@pytest.mark.parametrize("session_id", ["unknown", "", "x" * 300], ids=["unknown", "empty", "long"])
def test_a_socket_cannot_attach_to_what_is_no_session(http, session_id):
    with http.websocket_connect(f"/ws?session_id={session_id}") as socket:
        assert ask(socket, {"type": "reset"})["data"]["code"] == "NOT_FOUND"


def test_each_mcp_socket_has_an_episode_of_its_own(http):
    with (
        http.websocket_connect("/mcp?split=school") as first,
        http.websocket_connect("/mcp?split=ecommerce") as second,
    ):
        first.send_json({"jsonrpc": "2.0", "method": "notifications/initialized"})
        assert "Question:" in ask(first, call("question"))["result"]["data"]["text"]
        for socket, split in [(first, "school"), (second, "ecommerce")]:
            outcome = ask(socket, call("describe"))["result"]["data"]
            assert (outcome["task_id"].partition("/")[0], outcome["steps_left"]) == (split, 9)


def test_a_message_that_arrives_as_a_step_ends_is_not_lost():
    slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000) "
    messages = [call("query", sql=slow + "SELECT max(i) FROM n"), call("describe")]
    frames = [{"type": "websocket.receive", "text": json.dumps(each)} for each in messages]
    frames = [{"type": "websocket.connect"}, *frames, {"type": "websocket.disconnect"}]
    replies = []

    async def receive():
        frame = frames.pop(0)
        while len(replies) < 2 - len(frames):  # It is handed over once the one before is answered.
            await asyncio.sleep(0.01)
        return frame

    async def send(frame):
        replies.extend(filter(None, [frame.get("text")]))

    scope = {"type": "websocket", "path": "/mcp", "query_string": b"", "headers": []}
    asyncio.run(asyncio.wait_for(create_app()(scope, receive, send), 30))
    assert [json.loads(each)["result"]["data"]["steps_left"] for each in replies] == [9, 8]


def test_an_mcp_socket_outlives_malformed_messages(http):
    with http.websocket_connect("/mcp") as socket:
        for raw, code in [(b"\xff", -32700), (b"[]", -32600), (b" " * 1_000_001, -32600)]:
            socket.send_bytes(raw)
            assert socket.receive_json()["error"]["code"] == code
        assert not ask(socket, call("describe"))["result"]["isError"]


def test_both_kinds_of_socket_share_one_capacity_and_need_the_key():
    with TestClient(create_app(max_sessions=1, api_key="sesame")) as http:
        key = {"X-API-Key": "sesame"}
        with pytest.raises(WebSocketDenialResponse), http.websocket_connect("/mcp"):
            pass
        with http.websocket_connect("/ws", headers=key) as first:
            ask(first, {"type": "state"})
            with http.websocket_connect("/mcp", headers=key) as second:
                assert second.receive_json()["error"]["data"]["code"] == "CAPACITY_REACHED"


def test_an_idle_mcp_socket_is_told_how_to_go_on():
    with TestClient(create_app(idle_seconds=0.1)) as http, http.websocket_connect("/mcp") as socket:
        ask(socket, call("question"))
        time.sleep(0.4)
        assert "call next_question" in ask(socket, call("describe"))["result"]["data"]["text"]
        assert not ask(socket, call("next_question"))["result"]["isError"]
