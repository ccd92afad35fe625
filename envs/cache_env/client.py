"""The typed WebSocket client."""

from typing import Any

from openenv.core.client_types import StepResult
from openenv.core.env_client import EnvClient

from cache_env.models import CacheAction, CacheObservation, CacheState

Json = dict[str, Any]


class CacheInvalidationEnvClient(EnvClient[CacheAction, CacheObservation, CacheState]):
    """Plays episodes on a server. Use it with `async with`, or call `.sync()`.

    A call that the server refuses raises RuntimeError, and leaves the episode as it was.
    """

    def _step_payload(self, action: CacheAction | Json) -> Json:
        return CacheAction.model_validate(action).model_dump(exclude_defaults=True)

    def _parse_result(self, payload: Json) -> StepResult[CacheObservation]:
        reward, done = payload["reward"], payload["done"]
        observation = CacheObservation(**payload["observation"], reward=reward, done=done)
        return StepResult(observation, reward, done)

    def _parse_state(self, payload: Json) -> CacheState:
        return CacheState(**payload)


CacheEnv = CacheInvalidationEnvClient
"""The name under which OpenEnv's AutoEnv looks for the client."""
