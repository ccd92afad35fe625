"""One way to play episodes, whether the environment is in this process or behind a URL."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

from sql_env.client import SQLEnvClient
from sql_env.errors import UsageError
from sql_env.models import Connection, SQLAction, SQLObservation
from sql_env.server.episode.resources import Paths
from sql_env.server.sql_environment import SQLEnvironment


@dataclass(frozen=True, slots=True)
class Target:
    """Where episodes are played: on the server at `url`, or else in this process.

    `data`, `tokenizer`, `system_prompt` and `styles` are those of `SQLEnvironment`. A server has
    its own, so against one `tokenizer` is not used and the others are refused.
    """

    url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    data: Paths | None = None
    tokenizer: object = None
    system_prompt: str | None = None
    styles: Paths | None = None

    def __post_init__(self) -> None:
        if self.url is None:
            return
        if self.data:
            raise UsageError("Give a URL or data, not both: a server reads its own SQL_ENV_DATA")
        if self.styles:
            raise UsageError("Give a URL or a style's file, not both: a server has its own styles")
        if self.system_prompt is not None:
            raise UsageError("Give a URL or a system prompt, not both: a server has its own")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        """Open one connection for each episode that is played at the same time."""
        if self.url is None:
            env = SQLEnvironment(
                self.system_prompt,
                self.tokenizer,
                self.data,
                styles=self.styles,
                return_tensors=None,
            )
            yield SimpleNamespace(reset=env.reset_async, step=env.step_async)
            return
        async with SQLEnvClient(self.url, api_key=self.api_key, return_tensors=None) as client:
            yield _Remote(client)


@dataclass(frozen=True, slots=True)
class _Remote:
    client: SQLEnvClient

    async def reset(self, **options: Any) -> SQLObservation:
        return (await self.client.reset(**options)).observation

    async def step(self, action: SQLAction | str) -> SQLObservation:
        return (await self.client.step(action)).observation


T = TypeVar("T")


class BlockingConnection:
    """A connection that any thread may use, even inside an event loop. It closes when dropped."""

    def __init__(self, target: Target) -> None:
        self._loop = _shared_loop(os.getpid())
        self._stack = AsyncExitStack()
        self._connection = self._run(self._stack.enter_async_context(target.connect()))
        weakref.finalize(self, _close_soon, self._stack, self._loop).atexit = False

    def reset(self, **options: Any) -> SQLObservation:
        return self._run(self._connection.reset(**options))

    def step(self, action: SQLAction | str) -> SQLObservation:
        return self._run(self._connection.step(action))

    def close(self) -> None:
        self._run(self._stack.aclose())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _close_soon(stack: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    """It must not wait, since the garbage collector may call it on the loop's own thread."""
    asyncio.run_coroutine_threadsafe(stack.aclose(), loop)


@cache
def _shared_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop keeps every connection alive while the trainer computes. A fork needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sql-env-connections", daemon=True).start()
    return loop
