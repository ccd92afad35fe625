"""openenv.yaml is true, and OpenEnv's own tools accept the package and the server."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml

from sql_env import SQLAction, SQLEnvironment, models
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.verifier import verify
from sql_env.vocabulary import DIFFICULTIES, RULES

OPENENV = Path(sys.executable).with_name("openenv")

AUTO = """
import sys
from openenv import AutoAction, AutoEnv
Action = AutoAction.from_env("sql")
with AutoEnv.from_env("sql", base_url=sys.argv[1]).sync() as env:
    env.reset(task_id="ecommerce/1")
    result = env.step(Action(action_type="answer", action_description=sys.argv[2]))
print(Action.__name__, type(result.observation).__name__, result.reward)
"""

OLD_CLIENT = """
import sys
from importlib.metadata import version
sys.modules["gradio"] = None
from openenv.core.generic_client import GenericEnvClient
with GenericEnvClient(base_url=sys.argv[1]).sync() as env:
    env.reset(task_id="ecommerce/1")
    env.step({"action_type": "describe", "action_description": "orders"})
    result = env.step({"action_description": "ANSWER " + sys.argv[2]})
    print(version("openenv-core"), result.reward, result.done, env.state()["step_count"])

from openenv.core.mcp_client import MCPToolClient
with MCPToolClient(base_url=sys.argv[1]).sync() as env:
    print(*[tool.name for tool in env.list_tools()])
    env.reset(task_id="ecommerce/1")
    print(env.call_tool("answer", sql=sys.argv[2])["reward"])
"""


@pytest.fixture(scope="module")
def manifest(root):
    return yaml.safe_load((root / "openenv.yaml").read_text())


def test_the_manifest_names_this_release_and_its_classes(manifest, root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert manifest["version"] == project["version"]
    assert getattr(models, manifest["action"]) is models.SQLAction
    assert getattr(models, manifest["observation"]) is models.SQLObservation


def test_the_manifest_counts_the_built_in_tasks(manifest):
    catalogue = load_catalogue()
    counts = [(task["id"], task["built_in"]) for task in manifest["tasks"]]
    assert counts == [(name, len(catalogue.select(difficulty=name))) for name in DIFFICULTIES]
    splits = {name: len(tasks) for name, tasks in catalogue.splits.items()}
    assert manifest["validation"]["capabilities"]["declared_task_count"] == splits


def test_each_declared_task_spans_its_score_range_under_each_declared_grader(manifest):
    env, catalogue = SQLEnvironment(return_tensors=None), load_catalogue()
    for task in manifest["tasks"]:
        assert task["grader"] and pkgutil.resolve_name(task["grader_callable"]) is verify
        assert tuple(task["graders"]) == RULES
        assert task["score_range"] == manifest["validation"]["reward"]["range"]
        for grader in task["graders"]:
            scores = []
            for right in (False, True):
                seen = env.reset(task_id=task["id"], seed=0, verifier=grader)
                assert seen.difficulty == task["difficulty"]
                sql = catalogue.get(seen.task_id).gold if right else "SELECT nothing"
                scores += [env.step(SQLAction(action_type="answer", action_description=sql)).reward]
            assert scores == task["score_range"]


@pytest.mark.full
def test_the_declared_app_serves_the_declared_tools(manifest, serving, tmp_path):
    command = [sys.executable, "-m", "uvicorn", manifest["app"], "--port"]
    with serving(lambda port: subprocess.Popen([*command, port], cwd=tmp_path)) as (_, url):
        reply = httpx.post(f"{url}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    tools = [tool["name"] for tool in reply.json()["result"]["tools"]]
    assert tools == manifest["validation"]["capabilities"]["declared_tools"]


@pytest.mark.full
def test_openenv_validates_a_checkout_that_has_environments_in_it(checkout, run, tmp_path):
    folder = shutil.copytree(checkout, tmp_path / "clone")
    for project in (folder, folder / "envs/cache_env"):
        run("uv", "venv", "--no-project", "--python", sys.executable, project / ".venv")
    report = json.loads(run(OPENENV, "validate", "--json", cwd=folder))
    ran = {r["check_id"]: r["status"] for r in report["results"] if r["status"] != "skip"}
    assert ran == {"static.manifest": "pass"}


@pytest.mark.full
def test_openenv_validates_the_running_server(server, run):
    report = json.loads(run(OPENENV, "validate", "--json", "--timeout=60", "--url", server.url))
    assert report["passed"] and all(criterion["passed"] for criterion in report["criteria"])


@pytest.mark.full
@pytest.mark.parametrize("mode", ["practice", "exam"])
def test_openenvs_runtime_graders_pass(mode, server, root, gold):
    from openenv.validation.graders import Subject, runtime
    from openenv.validation.parsers.openenv_yaml import OpenEnvYamlParser
    from openenv.validation.runtime.collector import collect_runtime_evidence
    from openenv.validation.runtime.contracts import RuntimePlan

    replies = ["DESCRIBE orders", "SAMPLE orders", "SELECT 1", "SELECT oops", f"ANSWER {gold}"]
    plan = RuntimePlan(
        plan_schema_version="1",
        reset={"episode_id": "probe", "seed": 0, "options": {"task_id": 1, "mode": mode}},
        actions=[{"action_description": reply} for reply in replies],
    )
    evidence = collect_runtime_evidence(server.url, plan, episode_timeout_s=120)
    assert sum(exchange.operation == "step" for exchange in evidence.exchanges) == len(replies)
    subject = Subject(root, OpenEnvYamlParser().parse(root), None, None, root, evidence)
    for grader in (
        runtime.RewardWellFormedGrader,
        runtime.ObservationSchemaGrader,
        runtime.StateContractGrader,
    ):
        result = grader().run(subject)
        assert result.status.value == "pass", result.evidence


@pytest.mark.full
def test_auto_env_finds_the_client_and_plays(server, run, gold, tmp_path):
    command = [sys.executable, "-c", AUTO, server.url, gold]
    output = run(*command, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path))
    assert output.splitlines()[-1] == "SQLAction SQLObservation 1.0"


@pytest.mark.full
def test_an_openenv_core_client_plays_an_episode(server, run, gold, tmp_path):
    python = tmp_path / "venv/bin/python"
    run("uv", "venv", "--no-project", "--python", sys.executable, tmp_path / "venv")
    run("uv", "pip", "install", "--python", python, "openenv-core==0.3.0", cwd=tmp_path)
    lines = run(python, "-c", OLD_CLIENT, server.url, gold, cwd=tmp_path).splitlines()
    assert lines == ["0.3.0 1.0 True 2", "describe sample query answer", "1.0"]


@pytest.mark.full
def test_the_manuals_mcp_example_also_runs_on_mcp_2(server, root, run, tmp_path):
    page = (root / "docs/integrations.md").read_text().replace("http://localhost:7860", server.url)
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    newer = tmp_path / "venv/bin/python"
    run("uv", "venv", "--no-project", "--python", sys.executable, tmp_path / "venv")
    run("uv", "pip", "install", "--python", newer, "mcp>=2,<3", cwd=tmp_path)
    assert "(5 rows)" in run(newer, "-c", example, cwd=tmp_path)
