"""An RL environment in which an agent keeps a cache fresh from noisy clues.

Names load on first use, so that the server can keep OpenEnv from loading its own web page.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cache_env.client import CacheInvalidationEnvClient
    from cache_env.models import CacheAction, CacheObservation, CacheState
    from cache_env.server.environment import CacheInvalidationEnvironment

__all__ = [
    "CacheAction",
    "CacheInvalidationEnvClient",
    "CacheInvalidationEnvironment",
    "CacheObservation",
    "CacheState",
]

_HOMES = {
    "CacheInvalidationEnvClient": "client",
    "CacheInvalidationEnvironment": "server.environment",
}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"cache_env.{_HOMES.get(name, 'models')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
