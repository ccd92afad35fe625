"""SQLEnv: an RL environment in which a language model answers questions by writing SQL.

Names load on first use, so that importing the package is cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sql_env.agents.generation import TransformersGenerate
    from sql_env.agents.rollouts import Rollouts, rollout, rollout_async
    from sql_env.agents.scorer import Scorer
    from sql_env.agents.served_generation import SGLangGenerate, VLLMGenerate
    from sql_env.client import SqlEnv, SQLEnvClient
    from sql_env.grades import Grade
    from sql_env.models import SQLAction, SQLObservation, SQLState
    from sql_env.server.sql_environment import SQLEnvironment

__all__ = [
    "Grade",
    "Rollouts",
    "SGLangGenerate",
    "SQLAction",
    "SQLEnvClient",
    "SQLEnvironment",
    "SQLObservation",
    "SQLState",
    "Scorer",
    "SqlEnv",
    "TransformersGenerate",
    "VLLMGenerate",
    "rollout",
    "rollout_async",
]

_HOMES = {
    "Scorer": "sql_env.agents.scorer",
    "Grade": "sql_env.grades",
    "rollout": "sql_env.agents.rollouts",
    "rollout_async": "sql_env.agents.rollouts",
    "Rollouts": "sql_env.agents.rollouts",
    "TransformersGenerate": "sql_env.agents.generation",
    "SGLangGenerate": "sql_env.agents.served_generation",
    "VLLMGenerate": "sql_env.agents.served_generation",
    "SQLAction": "sql_env.models",
    "SQLObservation": "sql_env.models",
    "SQLState": "sql_env.models",
    "SQLEnvClient": "sql_env.client",
    "SqlEnv": "sql_env.client",
    "SQLEnvironment": "sql_env.server.sql_environment",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
