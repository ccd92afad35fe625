"""An MCP session over HTTP is a stored episode, with the same capacity, expiry and metrics."""

import asyncio
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from openenv.core.env_server.types import Action

from sql_env.server.host.episodes import StoredEpisode
from sql_env.server.routes.mcp.asked import Asked
from sql_env.server.routes.service import SQLService

_locks: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()


class QueuedEpisode(StoredEpisode):
    """A stored episode whose calls take turns.

    Models call tools in parallel, and all but one of those calls would otherwise meet a conflict.
    """

    service: SQLService

    async def reset(self, options: Mapping[str, Any]) -> Any:
        async with self._lock():
            return await super().reset(options)

    async def step(self, action: Action) -> Any:
        async with self._lock():
            return await super().step(action)

    def asked(self) -> Asked:
        stored = self.service.store.get(self.id, self.caller)
        return Asked.of(self.service.resources, stored.episode)

    def _lock(self) -> asyncio.Lock:
        caller_id = self.caller.id if self.caller else None
        return _locks.setdefault(self.id or caller_id, asyncio.Lock())
