"""The typed WebSocket client.

Besides the three methods that OpenEnv asks of every client, this uses private names, because
OpenEnv's sync wrapper bypasses the public methods: `_send_and_receive` to replay,
`_create_session_client` to set up a new session or a copy, `_sync_client` and `_run` for the
wrapper, and `_connect_async` and `_ws` for the socket.
"""

import asyncio
import hashlib
import logging
import random
import threading
import time
from array import array
from collections.abc import Coroutine
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Self

from pydantic_core import from_json, to_json
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import CloseCode

from sql_env.errors import RefusedError, ReplayError, ServerError, UsageError
from sql_env.models import Message, ReturnTensors, SQLAction, SQLObservation, SQLState, converter
from sql_env.startup import openenv_in_part

with openenv_in_part():
    from openenv.core.client_types import StepResult
    from openenv.core.env_client import EnvClient
    from openenv.core.sync_client import SyncEnvClient

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_DRAW_OPTIONS = ("task_id", "task_name", "split", "index", "difficulty", "db_id", "seed")
_TEMPORARY_ERRORS = ("CAPACITY_REACHED", "SESSION_EXPIRED")

_reconnecting = ContextVar("reconnecting", default=False)


@dataclass
class _Episode:
    """What the server has confirmed: enough to rebuild observations, and to replay them."""

    joins_deltas: bool
    """The server sends only what each step adds, and the client joins those parts."""
    log: list[tuple[Json, bytes]] = field(default_factory=list)
    """Each request, with a digest of its reply."""
    messages: list[Message] = field(default_factory=list)
    tokens: array = field(default_factory=lambda: array("q"))
    loss_mask: bytearray = field(default_factory=bytearray)


class SQLEnvClient(EnvClient[SQLAction, SQLObservation, SQLState]):
    """Plays episodes on a server. Use it with `async with`, or call `.sync()`.

    If the connection is lost, the client reconnects, replays the episode, checks that every
    observation is as it was, and goes on. If one is not, it raises ReplayError. A copy, a pickle
    or a forked child goes on in the same way, in a session of its own.

    Args:
        base_url: The server's address.
        return_tensors: "pt", "np", None for lists, or "auto": torch if installed, else NumPy.
        api_key: The server's `SQL_ENV_API_KEY`, if it has one.
        retry_timeout_s: How long to keep trying a server that is full or has gone.
        message_timeout_s: How long to wait for one reply.
        **options: Those of OpenEnv's `EnvClient`, such as `connect_timeout_s`.
    """

    def __init__(
        self,
        base_url: str | None = None,
        *,
        return_tensors: ReturnTensors = "auto",
        api_key: str | None = None,
        retry_timeout_s: float = 60.0,
        message_timeout_s: float = 60.0,
        **options: Any,
    ) -> None:
        if api_key:
            options["headers"] = {**(options.get("headers") or {}), "X-API-Key": api_key}
        # A trainer may hold the event loop through a long generation, and miss its own pong.
        options.setdefault("websocket_ping_timeout_s", None)
        super().__init__(base_url, message_timeout_s=message_timeout_s, **options)
        self._convert = converter(return_tensors)
        self._retry_timeout_s = retry_timeout_s
        self._reply_timeout_s = message_timeout_s
        self._ws: Any = None
        self._sync_client: Any = None
        self._episode: _Episode | None = None
        self._socket_with_episode: object = None
        self._turn = asyncio.Lock()

    def _create_session_client(self) -> "SQLEnvClient":
        sibling = super()._create_session_client()
        sibling._convert, sibling._retry_timeout_s = self._convert, self._retry_timeout_s
        return sibling

    def __getstate__(self) -> Json:
        """Keep the options and the episode so far, but not the socket, its loop or a container."""
        if self.base_url is None:
            raise UsageError("This client has no URL to copy until its provider has started")
        blank = vars(self._create_session_client())
        return vars(self) | blank | {"_episode": self._episode, "_turn": None}

    def __setstate__(self, state: Json) -> None:
        self.__dict__.update(state, _turn=asyncio.Lock())

    def __copy__(self) -> Self:
        return deepcopy(self)

    def sync(self) -> SyncEnvClient[SQLAction, SQLObservation, SQLState]:
        """Wrap this client in methods that wait for their replies."""
        if self._sync_client is None:
            self._sync_client = _SyncClient(self)
        return self._sync_client

    def close(self) -> Any:
        """Close the connection and those of `new_session`, and stop a container that it began."""
        # OpenEnv closes a client that fails to connect, but one that will try again must stay open.
        return asyncio.sleep(0) if _reconnecting.get() else super().close()

    async def _send_and_receive(self, message: Json) -> Json:
        async with self._turn:
            if message["type"] == "reset":
                return {"data": await self._start_episode(message["data"])}
            if message["type"] != "step":
                return {"data": await self._request(message)}
            if self._episode is None:
                raise RefusedError("There is no episode to step: call reset first", "USAGE_ERROR")
            reply = await self._request(message)
            self._episode.log.append((message, _digest(reply)))
            return {"data": reply}

    async def _start_episode(self, options: Json) -> Json:
        # A dataset's columns often arrive as NumPy or torch scalars.
        options = {k: v.item() if hasattr(v, "item") else v for k, v in options.items()}
        episode = _Episode(joins_deltas="view" not in options)
        options.setdefault("view", "delta")
        reply = await self._request({"type": "reset", "data": options})
        # A replay names the task that was drawn, so that it does not draw another.
        resolved = {k: v for k, v in options.items() if k not in _DRAW_OPTIONS}
        resolved |= {name: reply["observation"][name] for name in ("task_id", "episode_id")}
        episode.log.append(({"type": "reset", "data": resolved}, _digest(reply)))
        self._episode, self._socket_with_episode = episode, self._ws
        return reply

    def _step_payload(self, action: SQLAction | str) -> Json:
        if not isinstance(action, SQLAction):
            action = SQLAction.model_validate(
                {"action_description": action} if isinstance(action, str) else action
            )
        return action.model_dump(mode="json", exclude_defaults=True)

    def _parse_result(self, payload: Json) -> StepResult[SQLObservation]:
        fields = payload["observation"] | {"reward": payload["reward"], "done": payload["done"]}
        if (episode := self._episode) and episode.joins_deltas:
            episode.messages += fields["messages"]
            episode.tokens.extend(fields["tokens"])
            episode.loss_mask.extend(fields["loss_mask"])
            fields.update(
                messages=episode.messages,
                tokens=episode.tokens,
                loss_mask=episode.loss_mask,
                token_offset=0,
            )
        for name in ("tokens", "loss_mask"):
            if fields[name] is not None:
                fields[name] = self._convert(fields[name])
        # A newer server may send fields that this client does not know.
        observation = SQLObservation.model_validate(fields, extra="ignore")
        return StepResult(observation, payload["reward"], payload["done"])

    def _parse_state(self, payload: Json) -> SQLState:
        return SQLState(**payload | {"history_tokens": self._convert(payload["history_tokens"])})

    async def _request(self, request: Json) -> Json:
        """Send a request, through a full server, a lost connection or an expired session."""
        if self._ws is None and self._episode is None:
            await self._connect_async()  # a server that was never reached is not waited for
        give_up, pause = None, 0.05
        while True:
            try:
                socket = await self._open_socket()
                if request["type"] != "reset" and socket is not self._socket_with_episode:
                    await self._replay(socket)
                return await self._exchange(socket, request)
            except (ConnectionError, ServerError) as error:
                if isinstance(error, ServerError) and error.code not in _TEMPORARY_ERRORS:
                    raise
                self._drop_socket()
                if give_up is None:
                    give_up = time.monotonic() + self._retry_timeout_s
                    logger.warning("%s; retrying for %g s", error, self._retry_timeout_s)
                if time.monotonic() + pause > give_up:
                    raise
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 2.0)

    async def _replay(self, socket: ClientConnection) -> None:
        for position, (request, digest) in enumerate(self._episode.log if self._episode else ()):
            try:
                same = _digest(await self._exchange(socket, request)) == digest
            except RefusedError as error:
                raise ReplayError(f"The server refuses to replay the episode: {error}") from error
            if not same:
                raise ReplayError(
                    f"On reconnection, observation {position} of the episode differs. The "
                    "server's data, tokenizer or settings have changed: call reset"
                )
        self._socket_with_episode = socket

    async def _exchange(self, socket: ClientConnection, request: Json) -> Json:
        """Send a request and read its reply. OpenEnv's way would reconnect to a blank episode."""
        try:
            text = to_json(request).decode()
        except ValueError as error:
            raise UsageError(f"The request cannot be sent as JSON: {error}") from error
        try:
            try:
                await socket.send(text)
            except ConnectionClosed:
                logger.debug("the socket is closed; the server may have said why")
            async with asyncio.timeout(self._reply_timeout_s):
                reply = from_json(await socket.recv(decode=False))
        except ConnectionClosed as error:
            if error.rcvd and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG:
                raise RefusedError("The message is too large", "MESSAGE_TOO_LARGE") from error
            raise ConnectionError(f"The connection to {self.base_url} was lost") from error
        except BaseException:
            self._drop_socket()  # or the reply, when it came, would answer the next request
            raise
        data = reply["data"]
        if reply["type"] != "error":
            return data
        ours = data["code"] in (*_TEMPORARY_ERRORS, "EXECUTION_ERROR")
        raise (ServerError if ours else RefusedError)(data["message"], data["code"])

    async def _open_socket(self) -> ClientConnection:
        """Return the socket, or a new one if it has closed or belongs to another event loop."""
        token = _reconnecting.set(True)
        try:
            await self._connect_async()
        except ConnectionError as error:
            cause = error.__cause__
            if isinstance(cause, InvalidStatus) and cause.response.status_code in (401, 403):
                raise RefusedError(
                    f"{self.base_url} refuses the API key", "UNAUTHORIZED"
                ) from error
            raise
        finally:
            _reconnecting.reset(token)
        return self._ws

    def _drop_socket(self) -> None:
        if self._ws is not None:
            self._ws.transport.abort()
        self._ws = None


class _SyncClient(SyncEnvClient[SQLAction, SQLObservation, SQLState]):
    """OpenEnv's wrapper, whose copies wrap a copy of the client."""

    def _run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Wait on a bare lock. OpenEnv's two chained futures add a tenth to a step."""
        self._claim_sync_mode()
        loop, finished = self._ensure_loop(), threading.Lock()
        tasks: list[asyncio.Task[Any]] = []

        def start() -> None:
            tasks.append(loop.create_task(work))
            tasks[0].add_done_callback(lambda _: finished.release())

        finished.acquire()
        loop.call_soon_threadsafe(start)
        finished.acquire()
        return tasks[0].result()

    def __reduce__(self) -> tuple[Any, ...]:
        return methodcaller("sync"), (self.async_client,)

    def __copy__(self) -> Self:
        return deepcopy(self)


def _digest(reply: Json) -> bytes:
    return hashlib.blake2b(to_json(reply), digest_size=16).digest()


SqlEnv = SQLEnvClient
"""The name under which OpenEnv's AutoEnv looks for the client."""
