"""SQLEnv beside vLLM or SGLang. Neither is installed: its metadata is read, and its mcp is used."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).resolve().parents[2]
LINES = re.findall(
    r"^(?:echo '(.*)' \| )?uv pip install (?(1)--overrides - )(.*(?:vllm|sglang).*)$",
    (ROOT / "docs/training.md").read_text(),
    re.MULTILINE,
)
COMMAND = str(Path(sys.executable).with_name("sql-env"))
SERVER = [Path(sys.executable).with_name("server"), "--host=127.0.0.1"]

TRAIN = """
import sys
from importlib.metadata import version

from sql_env import Scorer, SQLAction, SQLEnvClient, SQLEnvironment, rollout
from sql_env.integrations.rewards import SQLReward, compute_score
from sql_env.integrations.trl import SQLToolEnv, make_rollout_func, task_dataset

assert (version("mcp")[0], version("fastmcp")[0]) == ("2", "3")
url, gold = sys.argv[1:]
task, answer = "ecommerce/1", SQLAction(action_type="answer", action_description=gold)

assert Scorer().score(gold, task).correct
assert SQLReward()([gold], task_id=[task]) == [1]
assert compute_score("sql_env", gold, task)["score"] == 1
with SQLEnvClient(url).sync() as client:
    for env in (SQLEnvironment(return_tensors=None), client):
        env.reset(task_id=task)
        assert env.step(answer).reward == 1

generate = lambda prompts: [([*f"ANSWER {gold}".encode()], [0.0] * (len(gold) + 7))] * len(prompts)
assert rollout(generate, None, [task], return_tensors="np").rewards.tolist() == [1]
assert task_dataset("dialogues")[0]["task_id"].startswith("dialogues/")
assert callable(make_rollout_func())
tools = SQLToolEnv()
tools.reset(task_id=task)
tools.answer(gold)
assert tools.get_reward() == 1
"""

USE_TOOLS = """
import asyncio, os, sys
from mcp import Client, StdioServerParameters, stdio_client

where, mode, gold = sys.argv[1:]

async def play():
    command = StdioServerParameters(command=where, args=["mcp"], env=dict(os.environ))
    async with Client(where if "://" in where else stdio_client(command), mode=mode) as client:
        assert len((await client.list_tools()).tools) == 6
        opening = await client.call_tool("next_question", {"task_id": "ecommerce/1"})
        named = {k: v for k, v in opening.structured_content.items() if k == "episode_id"}
        result = await client.call_tool("answer", {"sql": gold, **named})
        print(client.protocol_version, bool(named), result.structured_content["final_score"])

asyncio.run(play())
"""


@pytest.fixture
def resolve(run, tmp_path):
    def resolve(requirements, override=""):
        wanted, overrides = tmp_path / "wanted.txt", tmp_path / "overrides.txt"
        wanted.write_text("\n".join(requirements))
        overrides.write_text(override)
        # Some source packages fetch gigabytes as they are built.
        flags = ["--no-build", "--python-platform=x86_64-manylinux_2_36", "--python-version=3.12"]
        pins = run("uv", "pip", "compile", wanted, "--overrides", overrides, *flags, cwd=ROOT)
        return dict(re.findall(r"^([\w-]+)==(\S+)", pins, re.MULTILINE))

    return resolve


@pytest.mark.parametrize("wanted", ["vllm", "trl[vllm]", "sglang"])
def test_the_docs_line_gives_the_release_that_the_model_server_alone_would(resolve, wanted):
    [(override, line)] = [pair for pair in LINES if wanted in re.split("[ '>]", pair[1])]
    name = "sglang" if wanted == "sglang" else "vllm"
    beside = resolve(shlex.split(line), override)
    assert beside[name] == resolve([wanted])[name]
    assert "openenv" in beside


@pytest.fixture(scope="module")
def with_packages(run, tmp_path_factory):
    """with_packages(*requirements) gives the variables that put those over this environment's."""

    def install(*requirements):
        folder = tmp_path_factory.mktemp("packages")
        # What is installed already keeps its version, as it would in one environment.
        plan = subprocess.run(
            ["uv", "pip", "install", "--dry-run", "--python", sys.executable, *requirements],
            capture_output=True,
            text=True,
            check=True,
        )
        changed = re.findall(r"^ \+ (\S+)", plan.stderr, re.MULTILINE)
        where = ["--python", sys.executable, "--target", folder]
        run("uv", "pip", "install", "--no-deps", *where, *changed)
        return {"PYTHONPATH": str(folder)}

    return install


def test_after_vllm_is_installed_all_works_but_the_server_which_says_what_to_do(
    with_packages, run, server, gold, tmp_path
):
    variables = with_packages("mcp>=2")
    run(sys.executable, "-c", TRAIN, server.url, gold, cwd=tmp_path, **variables)
    for mode in ("auto", "2026-07-28"):
        played = run(sys.executable, "-c", USE_TOOLS, COMMAND, mode, gold, **variables)
        assert played == "2026-07-28 False 1.0\n"

    done = subprocess.run(SERVER, env=os.environ | variables, capture_output=True, text=True)
    [message] = done.stderr.splitlines()
    assert done.returncode == 1 and f"pip install '{LINES[0][0]}'" in message


def test_with_the_docs_override_the_server_works_too(with_packages, run, serving, gold):
    variables = with_packages("mcp>=2", LINES[0][0])

    def start(port):
        return subprocess.Popen([*SERVER, f"--port={port}"], env=os.environ | variables)

    with serving(start) as (_, url):
        for mode, expected in [("auto", "2025-11-25 False"), ("2026-07-28", "2026-07-28 True")]:
            played = run(sys.executable, "-c", USE_TOOLS, f"{url}/mcp", mode, gold, **variables)
            assert played == f"{expected} 1.0\n"
