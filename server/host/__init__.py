"""Sessions, HTTP episodes, the gate and metrics, for any OpenEnv environment.

The names here are stable, and docs/deployment.md describes them. They load on first use, so that a
program can read its settings before it imports OpenEnv.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sql_env.errors import validated

if TYPE_CHECKING:
    from sql_env.server.host.base import base_app
    from sql_env.server.host.launch import serve
    from sql_env.server.host.service import Service
    from sql_env.server.host.settings import ServerSettings

__all__ = ["ServerSettings", "Service", "base_app", "serve", "validated"]

_HOMES = {
    "ServerSettings": "settings",
    "Service": "service",
    "base_app": "base",
    "serve": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
