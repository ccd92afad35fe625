"""A program written against release 5412a9d. It must run on that release and on every later one.

It uses what that release's docs, examples and envs/cache_env showed. Never adapt it to a change.
Run it in an empty folder, with the address of a server: `python program.py URL`.
"""

import inspect
import json
import subprocess
import sys
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import httpx
import yaml
from typer.main import get_command
from typer.testing import CliRunner
from websockets.sync.client import connect

GOLD = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"

IMPORTS = {
    "sql_env": "SQLEnvironment SQLEnvClient SqlEnv SQLAction SQLObservation SQLState rollout "
    "Rollouts TransformersGenerate",
    "sql_env.errors": "UsageError NotFoundError DataError TokenizerError ServerError "
    "RefusedError ReplayError",
    "sql_env.server.app": "main create_app app",
    "sql_env.integrations.trl": "task_dataset make_rollout_func episode_reward SQLToolEnv",
    "sql_env.integrations.ray_cluster": "ray_cluster",
    "sql_env.integrations.ray_serve": "application",
    "sql_env.agents.heuristic": "heuristic_reply",
    "sql_env.agents.local_server": "local_server",
    "sql_env.agents.log_lines": "start_line step_line end_line",
    "sql_env.cli.main": "main",
    "sql_env.data": "BUILT_IN",
    "sql_env.server.verifier": "verify",
    "sql_env.startup": "skip_stock_web_ui",
}
ARGUMENTS = {
    "sql_env:SQLEnvironment": "system_prompt tokenizer data return_tensors",
    "sql_env:SQLEnvClient": "base_url return_tensors api_key retry_timeout_s",
    "sql_env:rollout": "generate tokenizer episodes url api_key data system_prompt return_tensors",
    "sql_env:TransformersGenerate": "model tokenizer max_new_tokens temperature batch_size",
    "sql_env.integrations.trl:task_dataset": "split difficulty db_id url api_key data",
    "sql_env.integrations.trl:make_rollout_func": "generate",
    "sql_env.integrations.trl:SQLToolEnv": "url api_key data",
    "sql_env.integrations.ray_cluster:ray_cluster": "address cpus",
}
_PLAY = "task split difficulty seed mode max-steps data url"
FLAGS = {
    "": "version",
    "play": _PLAY,
    "mcp": _PLAY,
    "grade": "split data json explain",
    "demos": "split out data difficulty db-id limit schema hints no-hints max-steps "
    "system-prompt force",
    "eval": "split out policy model base-url temperature max-new-tokens timeout retries samples "
    "difficulty limit mode verifier schema hints no-hints max-steps data url concurrency ray "
    "json force",
    "report": "out force",
    "data list": "data",
    "data check": "split data json strict",
    "data fetch": "from sha256 force",
    "data import": "out force table schema delimiter encoding decimal date-format text",
    "data generate": "out count seed force",
}


def find(path):
    module, name = path.split(":")
    return getattr(import_module(module), name)


def names_and_arguments(url):
    find("sql_env.startup:skip_stock_web_ui")()
    for module, names in IMPORTS.items():
        for name in names.split():
            find(f"{module}:{name}")
    for path, names in ARGUMENTS.items():
        assert set(names.split()) <= inspect.signature(find(path)).parameters.keys(), path
    manifest = yaml.safe_load(files("sql_env").joinpath("openenv.yaml").read_text())
    assert {task["grader_callable"] for task in manifest["tasks"]} == {
        "sql_env.server.verifier:verify"
    }
    assert callable(find("sql_env.server.verifier:verify"))
    assert callable(find(manifest["app"]))


def episodes(url):
    from sql_env import SQLAction, SQLEnvClient, SQLEnvironment
    from sql_env.agents.heuristic import heuristic_reply
    from sql_env.errors import UsageError

    env = SQLEnvironment(return_tensors="np")
    options = {"reward": "binary", "verifier": "spider", "schema": "tables", "hints": False}
    seen = env.reset(task_id=1, mode="exam", max_steps=5, max_tokens=9999, **options)
    assert heuristic_reply(seen).split()[0] in ("DESCRIBE", "SAMPLE")
    seen = env.step(SQLAction(action_type="sample", action_description="orders"))
    assert (len(seen.result_preview), seen.steps_left) == (5, 4)
    assert env.step("QUERY DELETE FROM orders").error.kind == "forbidden"
    seen = env.step(env.message_to_action({"role": "assistant", "content": f"ANSWER {GOLD}"}))
    assert (seen.correct, seen.final_score, seen.stop_reason) == (True, 1.0, "answered")
    assert (env.state.step_count, env.state.best_score) == (3, 1.0)
    assert env.reset(split="school", difficulty="hard", db_id="school", seed=7).difficulty == "hard"

    with SQLEnvClient(base_url=url).sync() as client:
        client.reset(split="ecommerce", index=0)
        result = client.step(SQLAction(action_type="query", action_description=GOLD))
        assert (result.reward, result.done) == (1.0, True)
        assert result.observation.tokens.shape == result.observation.loss_mask.shape
        try:
            client.reset(task_id="no/such")
        except UsageError:
            return
    raise AssertionError("an unknown task was played")


def training(url):
    from sql_env import SQLEnvironment, rollout
    from sql_env.integrations.trl import SQLToolEnv, episode_reward

    env = SQLEnvironment()
    env.reset(task_id=1)
    ids = list(env.message_to_action({"role": "assistant", "content": f"ANSWER {GOLD}"}).tokens)
    for address in (None, url):
        batch = rollout(
            lambda prompts: [(ids, [-0.5] * len(ids)) for _ in prompts],
            None,
            ["ecommerce/1", {"task_id": "ecommerce/1", "reward": "binary"}],
            url=address,
            max_steps=2,
        )
        assert batch.rewards.tolist() == [1.0, 1.0]
        assert batch.loss_mask.sum(1).tolist() == [len(ids)] * 2
        assert batch.tokens.shape == batch.attention_mask.shape == batch.logprobs.shape
        assert batch.observations[0].stop_reason == "answered"

    tools = SQLToolEnv(max_steps=6)
    assert "How many orders" in tools.reset(task_id="ecommerce/1")
    for shown in (tools.describe(), tools.sample(table="orders"), tools.query(sql=GOLD)):
        assert not shown.startswith("Error")
    tools.answer(sql=GOLD)
    assert episode_reward(final_score=[tools.get_reward()]) == [1.0]


def routes(url):
    with httpx.Client(base_url=url, follow_redirects=True, trust_env=False) as http:

        def get(route, **query):
            return http.get(route, params=query).raise_for_status()

        def post(route, **body):
            return http.post(route, json=body).raise_for_status().json()

        episode = post("/reset", task_id=1, view="text")["episode_id"]
        assert post("/step", action=GOLD, episode_id=episode)["reward"] == 1.0
        assert get("/state", episode_id=episode).json()["step_count"] == 1
        assert http.post("/reset", json={"task_id": "no/such"}).json()["code"] == "NOT_FOUND"
        query = {"split": "school", "difficulty": "easy", "db_id": "school", "offset": 1}
        assert len(get("/tasks", **query, limit=2).json()["tasks"]) == 2
        assert get("/health").json()["db_exists"]
        assert {"name", "version", "tokenizer_id"} <= get("/metadata").json().keys()
        metrics = get("/metrics").text
        for name in (
            "sessions",
            "steps_total",
            "latency_seconds",
            "errors_total",
            "episode_reward",
        ):
            assert f"sql_env_{name}" in metrics
        for route in ("/", "/web", "/schema", "/docs", "/openapi.json", "/list_environments"):
            get(route)
        assert "school" in get("/sql_env/splits").text
        assert post("/sql_env/num_tasks", split="school")["num_tasks"] == 50
        assert len(post("/sql_env/tasks", split="school")["tasks"]) == 50
        assert post("/sql_env/task", split="school", index=0)["task"]["task_id"] == "school/1"
        assert len(post("/sql_env/task_range", split="school", start=1, stop=3)["tasks"]) == 2

        rpc = {"jsonrpc": "2.0", "id": 1}
        hello = {"protocolVersion": "2025-03-26", "capabilities": {}}
        hello["clientInfo"] = {"name": "program", "version": "1"}
        opened = http.post("/mcp", json=rpc | {"method": "initialize", "params": hello})
        session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
        http.delete("/mcp", headers=session).raise_for_status()

    sockets = url.replace("http", "ws", 1)
    with connect(f"{sockets}/mcp", proxy=None) as socket:
        socket.send(json.dumps(rpc | {"method": "tools/list"}))
        tools = {tool["name"] for tool in json.loads(socket.recv())["result"]["tools"]}
        assert tools >= {"describe", "sample", "query", "answer", "question", "next_question"}
    with connect(f"{sockets}/ws", proxy=None) as socket:
        socket.send(json.dumps({"type": "reset", "data": {"task_id": 1}}))
        assert json.loads(socket.recv())["data"]["observation"]["task_id"] == "ecommerce/1"


def commands(url):
    from sql_env.cli.main import app

    for words, flags in FLAGS.items():
        command = get_command(app)
        for word in words.split():
            command = command.commands[word]
        known = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert {f"--{flag}" for flag in flags.split()} <= known, words
    server = Path(sys.executable).with_name("server")
    usage = subprocess.run([server, "--help"], capture_output=True, text=True, check=True).stdout
    assert all(f"--{flag} " in usage for flag in ("host", "port", "workers", "data", "tokenizer"))

    def run(line):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == 0, (line, result.output)
        return result.stdout

    Path("pets.csv").write_text("id,name,age\n1,Rex,3\n2,Tom,5\n3,Kit,5\n4,Bo,9\n")
    run("data import pets.csv --out pets.sqlite")
    run("data generate pets.sqlite --count 1 --seed 1 --out own.jsonl")
    assert "own" in run("data list --data own.jsonl")
    run("data check --data own.jsonl --split own --json")
    run("demos --data own.jsonl --split own --out demos.jsonl")
    Path("answers.sql").write_text(json.loads(Path("own.jsonl").read_text())["query"])
    assert "1 (100.0%)" in run("grade answers.sql --data own.jsonl --split own")
    assert json.loads(run(f"eval --url {url} --limit 2 --out run.jsonl --json"))["graded"] == 2
    run("report run.jsonl --out report.html")
    assert "How many orders" in Path("report.html").read_text()


PARTS = (names_and_arguments, episodes, training, routes, commands)

if __name__ == "__main__":
    for part in PARTS:
        part(sys.argv[1])
        print(part.__name__, "works")
