import asyncio
import pkgutil
import shutil

import httpx
import pytest
import uvicorn
import yaml
from openenv.cli._validation import validate_running_environment
from openenv.validation import run_validation
from openenv.validation.graders import Subject, runtime
from openenv.validation.parsers.openenv_yaml import OpenEnvYamlParser
from openenv.validation.runtime.collector import collect_runtime_evidence
from openenv.validation.runtime.contracts import RuntimePlan

from cache_env import CacheAction, CacheInvalidationEnvClient, CacheInvalidationEnvironment
from cache_env.app import CacheSettings
from cache_env.policies import heuristic
from cache_env.server.tasks import TASKS

KEEP = {"type": "keep", "key": "item_0"}


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client


def test_concurrent_sessions_each_play_what_the_environment_plays_in_process(url):
    async def play(seed):
        local = CacheInvalidationEnvironment()
        async with CacheInvalidationEnvClient(url) as remote:
            seen = (await remote.reset(seed=seed, episode_id=f"e{seed}")).observation
            assert seen == local.reset(seed, f"e{seed}")
            while not seen.done:
                action = heuristic(seen)
                seen = (await remote.step(action)).observation
                assert seen == local.step(action)
            assert await remote.state() == local.state

    async def play_all():
        await asyncio.gather(*map(play, range(16)))

    asyncio.run(play_all())


def test_a_session_outlives_a_mistake(url):
    with CacheInvalidationEnvClient(url).sync() as env:
        env.reset(task_name="easy")
        with pytest.raises(RuntimeError, match="No key 'nope'"):
            env.step(CacheAction(type="keep", key="nope"))
        with pytest.raises(RuntimeError, match="No task 'nope'"):
            env.reset(task_id="nope")
        assert env.step(CacheAction(**KEEP)).observation.step == 1


def test_callers_at_one_address_are_told_apart_by_cookie_or_refused(url, http):
    with httpx.Client(base_url=url, timeout=60) as other:
        callers = {"easy": http, "hard": other}
        for task, caller in callers.items():
            caller.post("/reset", json={"task_id": task})
        assert httpx.post(f"{url}/step", json={"action": KEEP}).status_code == 409
        for task, caller in callers.items():
            seen = caller.post("/step", json={"action": KEEP}).json()["observation"]
            assert (seen["task_id"], seen["step"]) == (task, 1)


def test_http_keeps_episodes_apart(http):
    local = CacheInvalidationEnvironment()
    local.reset(3, task_id="hard")
    named = http.post("/reset", json={"seed": 3, "task_id": "hard"}).json()["episode_id"]
    opening = http.post("/reset", json={"task_id": "easy"}).json()
    assert (opening["reward"], opening["info"]) == (0.0, {"message": "Task easy loaded."})
    for _ in range(10):
        reply = http.post("/step", json={"action": KEEP, "episode_id": named}).json()
        assert reply["reward"] == local.step(KEEP).reward
    assert reply["done"] and reply["observation"]["final_score"] == local.state.final_score
    assert http.get("/state").json()["step_count"] == 0


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/step", {"action": KEEP | {"key": "nope"}}, 422, "No key 'nope'"),
        ("/step", {"action": KEEP | {"type": "evict"}}, 422, "'invalidate', 'refresh' or 'keep'"),
        ("/reset", {"task_id": "nope"}, 404, "easy, medium, hard"),
    ],
)
def test_an_http_mistake_is_named_and_the_episode_goes_on(http, path, body, status, cause):
    http.post("/reset")
    refusal = http.post(path, json=body)
    assert refusal.status_code == status and cause in refusal.json()["detail"]
    assert http.post("/step", json={"action": KEEP}).json()["observation"]["step"] == 1


def test_the_manifest_and_the_server_list_each_tasks_own_grader(http, project):
    listed = http.get("/tasks").json()
    assert listed["tasks"] == yaml.safe_load((project / "openenv.yaml").read_text())["tasks"]
    assert listed["graders"] == ["grade_easy", "grade_medium", "grade_hard"]
    found = {task: pkgutil.resolve_name(name) for task, name in listed["grader_registry"].items()}
    assert found == {name: task.grader for name, task in TASKS.items()}


def test_uvicorn_finds_the_app_in_the_projects_folder(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    assert uvicorn.importer.import_from_string("app:app").title == "cache_env"


def test_the_settings_are_apart_from_sql_envs(monkeypatch):
    monkeypatch.delenv("PORT", raising=False)
    monkeypatch.setenv("SQL_ENV_MAX_SESSIONS", "1")
    monkeypatch.setenv("CACHE_ENV_WORKERS", "2")
    settings = CacheSettings.load()
    assert (settings.port, settings.workers, settings.max_sessions) == (7860, 2, 16_384)


def test_openenv_validates_the_package_and_the_server(project, url, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    results = run_validation(copy).results
    assert {result.status.value for result in results} == {"pass", "skip"}
    assert validate_running_environment(url, timeout_s=60)["passed"]


def test_openenvs_runtime_graders_pass(project, url):
    plan = RuntimePlan(
        plan_schema_version="1",
        reset={"episode_id": "probe", "seed": 0},
        actions=[KEEP | {"type": "invalidate"}] * 10,
    )
    evidence = collect_runtime_evidence(url, plan, episode_timeout_s=60)
    subject = Subject(project, OpenEnvYamlParser().parse(project), None, None, project, evidence)
    graders = (
        runtime.RewardWellFormedGrader(),
        runtime.ObservationSchemaGrader(),
        runtime.StateContractGrader(),
    )
    assert [grader.run(subject).status.value for grader in graders] == ["pass"] * 3
