import asyncio
import json
import os
import sys
from pathlib import Path

import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client
from typer.testing import CliRunner

from sql_env.cli.main import app

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"


async def play_two_episodes(*flags):
    command = StdioServerParameters(
        command=str(Path(sys.executable).with_name("sql-env")),
        args=["mcp", "--task=ecommerce/1", "--max-steps=3", *flags],
        env=dict(os.environ),
    )
    async with stdio_client(command, sys.__stderr__) as pipes, ClientSession(*pipes) as session:

        async def call(name, **arguments):
            result = await session.call_tool(name, arguments)
            return result.structuredContent | {"failed": result.isError}

        assert "`question`" in (await session.initialize()).instructions
        assert len((await session.list_tools()).tools) == 6
        assert "How many orders" in (await call("question"))["text"]
        assert (await call("query", query=RIGHT))["failed"]  # and costs no step

        explored, refused = await asyncio.gather(
            call("query", sql=RIGHT), call("query", sql="DROP TABLE orders")
        )
        assert (explored["failed"], explored["correct"], explored["reward"]) == (False, None, 0)
        assert (refused["failed"], refused["error"]["kind"]) == (True, "forbidden")
        assert {explored["steps_left"], refused["steps_left"]} == {2, 1}
        assert (await call("answer", sql=RIGHT))["final_score"] == 1
        assert "call next_question" in (await call("describe"))["text"]

        assert "No split 'nope'" in (await call("next_question", split="nope"))["text"]
        assert "Students" in (await call("next_question", split="school"))["text"]
        assert (await call("describe"))["steps_left"] == 2

        assert "1 of 2" in (await call("next_question", task_id="dialogues/1"))["text"]
        assert (await call("answer", sql="SELECT 'zebra'"))["turn"] == 1
        await call("describe")
        asked = (await call("question"))["text"]
        assert "\n\nNext question: How many different customers" in asked and "2 of 2" in asked
        assert "zebra" not in asked


@pytest.mark.full
def test_a_real_client_plays_in_process():
    asyncio.run(play_two_episodes())


@pytest.mark.full
def test_a_real_client_plays_against_a_server(server):
    asyncio.run(play_two_episodes(f"--url={server.url}"))


def test_each_request_gets_one_line_and_nothing_is_logged(caplog):
    messages = [
        {"id": 1, "method": "server/discover"},
        {"method": "notifications/initialized"},
        {"id": 2, "result": {}},
        {"id": 3, "method": "resources/list"},
        {"id": 4, "method": "tools/call", "params": {"name": "query", "arguments": {"sql": "é"}}},
    ]
    lines = [json.dumps({"jsonrpc": "2.0", **message}) for message in messages]
    result = CliRunner().invoke(app, ["mcp"], input="\r\n".join(["{", "", *lines]))
    broken, found, unknown, called = map(json.loads, result.stdout.splitlines())
    assert (broken["error"]["code"], unknown["error"]["code"]) == (-32700, -32601)
    assert "2026-07-28" in found["result"]["supportedVersions"]
    assert called["result"]["structuredContent"]["steps_left"] == 9
    assert (result.exit_code, result.stderr, caplog.text) == (0, "", "")


def test_a_wrong_option_stops_it_before_it_serves():
    result = CliRunner().invoke(app, ["mcp", "--split", "nope"])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "No split 'nope'" in result.stderr
