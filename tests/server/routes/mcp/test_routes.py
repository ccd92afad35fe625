import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from openenv.core.env_server.mcp_types import CallToolAction, ListToolsAction
from openenv.core.mcp_client import MCPToolClient

from sql_env import SQLAction, SQLEnvironment
from sql_env.server.app import create_app

ACTIONS = ["describe", "sample", "query", "answer"]
RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def rpc(http, method, **params):
    response = http.post("/mcp", json=request(method, **params))
    assert response.status_code == 200
    assert response.json()["id"] == 7
    return response.json()


def create(http, **options):
    reply = rpc(http, "openenv/session/create", task_id="ecommerce/1", **options)
    return reply["result"]["session_id"]


def call(http, session_id, name, **arguments):
    return rpc(http, "tools/call", session_id=session_id, name=name, arguments=arguments)


def steps_played(http):
    return float(re.search(r"^sql_env_steps_total (\S+)", http.get("/metrics").text, re.M)[1])


@pytest.fixture(scope="module")
def http():
    with TestClient(create_app()) as client:
        yield client


def test_an_agent_in_training_gets_the_four_actions_and_no_way_to_reset(http):
    assert [tool["name"] for tool in rpc(http, "tools/list")["result"]["tools"]] == ACTIONS
    assert "No tool" in call(http, create(http), "next_question")["error"]["message"]


def test_tool_calls_make_the_very_episode_that_steps_do(http):
    moves = [("describe", "table", "orders"), ("sample", "table", "nope"), ("answer", "sql", RIGHT)]
    environment = SQLEnvironment(return_tensors=None)
    environment.reset(task_id="ecommerce/1", mode="exam")
    session_id, before = create(http), steps_played(http)
    for name, field, text in moves:
        result = call(http, session_id, name, **{field: text})["result"]
        step = environment.step(SQLAction(action_type=name, action_description=text))
        assert result["content"][0]["text"].startswith(step.messages[-1]["content"])
        assert result["isError"] == (step.error is not None)
        assert (result["data"]["reward"], result["data"]["done"]) == (step.reward, step.done)
    state = http.get("/state", params={"episode_id": session_id}).json()
    assert state["history_tokens"] == environment.state.history_tokens
    assert (state["step_count"], state["best_score"]) == (3, 1.0)
    assert steps_played(http) == before + 3


def test_a_session_is_an_exam_unless_it_asks_to_practise(http):
    exam = call(http, create(http), "query", sql=RIGHT)["result"]["data"]
    assert (exam["reward"], exam["correct"], exam["done"]) == (0, None, False)
    practice = call(http, create(http, mode="practice"), "query", sql=RIGHT)["result"]["data"]
    assert (practice["reward"], practice["stop_reason"]) == (1, "solved")


def test_the_step_limit_ends_the_episode(http):
    session_id = create(http, max_steps=1)
    assert call(http, session_id, "describe")["result"]["data"]["stop_reason"] == "max_steps"
    assert "is over" in call(http, session_id, "answer", sql=RIGHT)["error"]["message"]


@pytest.mark.parametrize(
    ("sql", "kind"),
    [("DELETE FROM orders", "forbidden"), ("SELECT " + "1," * 30_000, "limit")],
    ids=["write", "long"],
)
def test_a_query_past_the_rules_is_an_error_that_costs_a_step(http, sql, kind):
    outcome = call(http, create(http), "query", sql=sql)["result"]["data"]
    assert (outcome["error"]["kind"], outcome["steps_left"]) == (kind, 9)


def test_wrong_arguments_are_named_and_cost_no_step(http):
    session_id = create(http)
    assert "sql" in call(http, session_id, "query", text="SELECT 1")["error"]["message"]
    assert call(http, session_id, "describe")["result"]["data"]["steps_left"] == 9


def test_a_call_that_names_no_session_goes_to_the_last_plain_reset(http):
    http.post("/reset", json={"task_id": "school/1"})
    assert call(http, None, "describe")["result"]["data"]["task_id"] == "school/1"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", -32700),
        (b"{", -32700),
        (b"\xff", -32700),
        (b"[" * 5000, -32700),
        (b'{"jsonrpc": "2.0", "id": NaN, "method": "ping"}', -32700),
        (b'{"jsonrpc": "2.0", "id": "\\ud800", "method": "ping"}', -32700),
        (b"{}", -32600),
        (b"[]", -32600),
        (b"null", -32600),
        (b'{"jsonrpc": "2.0", "id": 1e999, "method": "ping"}', -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "ping", "params": []}', -32600),
        (request("resources/list"), -32601),
        (request("tools/call"), -32602),
        (request("tools/call", name=["query"]), -32602),
        (request("tools/call", name="query", arguments="SELECT 1"), -32602),
        (request("tools/call", name="query", arguments={"sql": 1}), -32602),
        (request("tools/call", name="describe", session_id={}), -32602),
        (request("tools/call", name="describe", session_id="no\0such"), -32602),
        (request("openenv/session/create", task_id="no/such"), -32602),
        (request("openenv/session/create", colour="red"), -32602),
        (request("openenv/session/close"), -32602),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_malformed_input_gets_its_json_rpc_error(http, body, code):
    response = http.post("/mcp", content=body if isinstance(body, bytes) else json.dumps(body))
    is_invalid = code in (-32700, -32600) and body != b"{}"  # OpenEnv's validator sends that
    assert response.status_code == (400 if is_invalid else 200)
    assert (response.json()["jsonrpc"], response.json()["error"]["code"]) == ("2.0", code)


def test_initialize_agrees_on_a_version_and_a_deleted_session_is_gone(http):
    for wanted, agreed in [("2025-06-18", "2025-06-18"), ({"odd": 1}, "2025-11-25")]:
        response = http.post("/mcp", json=request("initialize", protocolVersion=wanted))
        assert response.json()["result"]["protocolVersion"] >= agreed
    session = {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}
    note = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    assert http.post("/mcp", json=note, headers=session).status_code == 202
    assert http.get("/mcp", headers=session).status_code == 405
    assert http.delete("/mcp", headers=session).status_code == 204
    assert http.post("/mcp", json=request("ping"), headers=session).status_code == 404
    assert http.delete("/mcp", headers=session).status_code == 404


@pytest.mark.parametrize(
    ("version", "message", "status"),
    [
        ("2025-11-25", request("ping"), 200),
        ("2025-03-26", request("ping"), 200),
        ("1999-01-01", request("ping"), 400),
        ("", request("ping"), 400),
        ("2025-11-25", {}, 400),
        ("2025-11-25", {"jsonrpc": "2.0", "id": 1}, 400),
        ("2025-11-25", {"jsonrpc": "2.0", "id": 1, "result": {}}, 202),
        ("2025-11-25", {"jsonrpc": "2.0", "method": "any/notification"}, 202),
    ],
)
def test_a_standard_client_gets_the_status_that_the_transport_requires(
    http, version, message, status
):
    response = http.post("/mcp", json=message, headers={"MCP-Protocol-Version": version})
    assert (response.status_code, bool(response.content)) == (status, status != 202)


def test_a_client_with_no_session_names_its_episode_in_each_call(http):
    def ask(method, **params):
        meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
        reply = http.post("/mcp?max_steps=5", json=request(method, _meta=meta, **params))
        return reply.json()["result"]

    def use(name, **arguments):
        result = ask("tools/call", name=name, arguments=arguments)
        return result["structuredContent"] | {"failed": result["isError"]}

    assert "2026-07-28" not in ask("server/discover")["supportedVersions"]
    required = {
        tool["name"]: tool["inputSchema"]["required"] for tool in ask("tools/list")["tools"]
    }
    assert (required["query"], required["question"]) == (["sql", "episode_id"], [])
    assert "episode_id" not in str(rpc(http, "tools/list"))

    first, second = use("next_question", task_id="ecommerce/1"), use("question")
    one, other = ({"episode_id": opening["episode_id"]} for opening in (first, second))
    assert first["text"].endswith(one["episode_id"]) and one != other
    assert [use("describe", **named)["steps_left"] for named in (one, one, other)] == [4, 3, 4]
    assert use("question", **one) == first
    assert use("answer", sql=RIGHT, **one)["final_score"] == 1
    for unknown in ({}, {"episode_id": "lost"}, {"episode_id": 3}):
        assert use("describe", **unknown)["failed"]


def test_an_unknown_revision_is_told_the_known_ones(http):
    error = rpc(http, "ping", _meta={"io.modelcontextprotocol/protocolVersion": "2099"})["error"]
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099")
    assert {"2025-11-25", "2026-07-28"} < set(error["data"]["supported"])


def test_a_session_is_not_ended_under_an_unsupported_version(http):
    session = {"Mcp-Session-Id": create(http)}
    assert http.delete("/mcp", headers=session | {"MCP-Protocol-Version": "0"}).status_code == 400
    assert http.delete("/mcp").status_code == 400
    assert http.delete("/mcp", headers=session).status_code == 204


@pytest.mark.parametrize("query", ["split=nope", "colour=red", "max_steps=0"])
def test_initialize_names_a_bad_option_in_the_url(http, query):
    response = http.post(f"/mcp?{query}", json=request("initialize"))
    assert query.partition("=")[0] in response.json()["error"]["message"]


def test_sessions_share_the_capacity_of_episodes_and_closing_frees_a_place():
    http = TestClient(create_app(max_sessions=1))
    session_id = create(http)
    for method in ("openenv/session/create", "initialize"):
        assert rpc(http, method)["error"]["data"]["code"] == "CAPACITY_REACHED"
    assert http.post("/reset").status_code == 503
    assert rpc(http, "openenv/session/close", session_id=session_id)["result"]["closed"]
    assert "error" in call(http, session_id, "describe")
    assert "result" in call(http, create(http), "describe")


def test_an_idle_session_expires():
    http = TestClient(create_app(idle_seconds=1e-9))
    assert call(http, create(http), "describe")["error"]["data"]["code"] == "SESSION_EXPIRED"


def test_the_key_the_origin_and_the_size_limit_guard_it():
    http = TestClient(create_app(api_key="sesame", max_message_bytes=200))
    key, ping = {"Authorization": "Bearer sesame"}, request("ping")
    assert http.post("/mcp", json=ping).status_code == 401
    assert http.post("/mcp", json=ping, headers=key).status_code == 200
    elsewhere = key | {"Origin": "http://elsewhere.test"}
    assert http.post("/mcp", json=ping, headers=elsewhere).status_code == 403
    assert http.post("/mcp", json=request("ping", pad="x" * 200), headers=key).status_code == 413


@pytest.fixture(scope="module")
def two_workers(start_lasting_server):
    return start_lasting_server("--workers=2")


@pytest.mark.full
def test_openenvs_client_resets_and_calls_tools_on_one_episode(two_workers):
    with MCPToolClient(two_workers.url).sync() as client:
        assert client.reset(task_id="ecommerce/1").observation.task_id == "ecommerce/1"
        assert [tool.name for tool in client.list_tools()] == ACTIONS
        assert "order_id" in client.call_tool("sample", table="orders")["text"]
        assert [tool.name for tool in client.step(ListToolsAction()).observation.tools] == ACTIONS
        result = client.step(CallToolAction(tool_name="answer", arguments={"sql": RIGHT}))
        assert (result.reward, result.done, client.state().step_count) == (1, True, 2)
        with pytest.raises(RuntimeError, match="is over"):
            client.call_tool("describe")


@pytest.mark.full
def test_any_worker_can_take_a_sessions_next_call(two_workers):
    def play(_):
        with httpx.Client(base_url=two_workers.url, headers={"Connection": "close"}) as http:
            http.timeout = 60
            session_id = create(http)
            calls = [call(http, session_id, "describe") for _ in range(10)]
        return [reply["result"]["data"]["steps_left"] for reply in calls]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(play, range(6))) == [list(range(9, -1, -1))] * 6


@pytest.mark.full
def test_a_standard_client_plays_over_http_with_calls_in_parallel(server):
    slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 200000) SELECT max(i) FROM n"  # noqa: E501

    async def play():
        async with (
            streamable_http_client(f"{server.url}/mcp?split=school&max_steps=5") as (
                read,
                write,
                _,
            ),
            ClientSession(read, write) as session,
        ):
            assert "next_question" in (await session.initialize()).instructions
            tools = (await session.list_tools()).tools
            assert [tool.name for tool in tools] == [*ACTIONS, "question", "next_question"]
            assert "You have 5 steps" in (await session.call_tool("question")).content[0].text
            calls = [session.call_tool("query", {"sql": slow}) for _ in range(3)]
            outcomes = [result.structuredContent for result in await asyncio.gather(*calls)]
            assert sorted(outcome["steps_left"] for outcome in outcomes) == [2, 3, 4]
            assert outcomes[0]["task_id"].startswith("school/")
            await session.call_tool("next_question", {"task_id": "ecommerce/1"})
            return await session.call_tool("answer", {"sql": RIGHT})

    assert asyncio.run(play()).structuredContent["final_score"] == 1


@pytest.mark.full
def test_openenvs_validator_accepts_the_running_server(server):
    command = [Path(sys.executable).with_name("openenv"), "validate", "--url", server.url]
    report = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    assert "PASS  mcp_endpoint" in report
