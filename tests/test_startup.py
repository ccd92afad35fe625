"""What each way in loads. Each program runs in a new process, as a trainer's worker does."""

import subprocess
import sys

WEB = "{'gradio', 'fastapi', 'fastmcp', 'mcp', 'openai'}"


def run(program):
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_scoring_loads_no_openenv_and_no_tokenizer(monkeypatch):
    monkeypatch.setenv("SQL_ENV_TOKENIZER", "/no/such/folder")
    program = f"""
import sys
from sql_env import Grade, Scorer
from sql_env.integrations.rewards import SQLReward, compute_score
assert isinstance(Scorer().score("SELECT 1", "ecommerce/1"), Grade)
assert SQLReward()(["SELECT 1"], task_id=["ecommerce/1"]) == [0]
assert compute_score("sql_env", "SELECT 1", "ecommerce/1")["score"] == 0
print(({WEB} | {{'openenv', 'httpx'}}) & set(sys.modules))
"""
    assert run(program) == "set()"


def test_an_episode_loads_part_of_openenv_and_leaves_the_rest_to_the_host_program():
    program = f"""
import pickle, sys
from sql_env import SQLEnvClient, SQLEnvironment, rollout
env = SQLEnvironment(return_tensors=None)
env.reset(seed=0)
pickle.loads(pickle.dumps(env)).step("DESCRIBE")
print({WEB} & set(sys.modules))

sys.modules["gradio"] = None  # It would only make this test slow.
import openenv.core
from openenv.core import *
from openenv.core.env_server import create_app
from openenv.core.rubrics import WeightedSum
assert isinstance(env, Environment) and issubclass(SQLEnvClient, EnvClient)
assert "LLMJudge" in dir(openenv.core.rubrics) and not hasattr(openenv.core.rubrics, "nothing")
"""
    assert run(program) == "set()"
