"""Cited question answering over a workspace of PDFs, as a verifiers environment."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from long_context_retrieval.config import Config
    from long_context_retrieval.environment import (
        RetrievalEnv,
        create_environment,
        load_environment,
    )
    from long_context_retrieval.errors import RetrievalError
    from long_context_retrieval.harness import RetrievalHarness
    from long_context_retrieval.taskset import RetrievalTaskset

__all__ = [
    "Config",
    "RetrievalEnv",
    "RetrievalError",
    "RetrievalHarness",
    "RetrievalTaskset",
    "create_environment",
    "load_environment",
]

_MODULES = {
    "Config": "config",
    "RetrievalEnv": "environment",
    "RetrievalError": "errors",
    "RetrievalHarness": "harness",
    "RetrievalTaskset": "taskset",
    "create_environment": "environment",
    "load_environment": "environment",
}


def __getattr__(name: str) -> object:
    # Lazy, because each rollout starts a worker process that imports this package, and
    # verifiers and Chroma would add seconds to that.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
