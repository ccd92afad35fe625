"""The typed WebSocket client."""

import asyncio
import hashlib
import logging
import random
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from openenv.core.client_types import StepResult
from openenv.core.env_client import EnvClient, _is_localhost_ws_url
from pydantic_core import to_json
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus
from websockets.frames import CloseCode
from websockets.protocol import State

from sql_env.errors import RefusedError, ReplayError, ServerError, UsageError
from sql_env.models import Message, SQLAction, SQLObservation, SQLState
from sql_env.return_tensors import ReturnTensors, converter

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_DRAW_OPTIONS = ("task_id", "task_name", "split", "index", "difficulty", "db_id", "seed")
_PASSING_ERRORS = ("CAPACITY_REACHED", "SESSION_EXPIRED")


@dataclass
class _Episode:
    """What the server has confirmed: enough to rebuild observations, and to replay them."""

    stitches: bool
    log: list[tuple[Json, bytes]] = field(default_factory=list)
    """Each request, with a digest of its reply."""
    messages: list[Message] = field(default_factory=list)
    tokens: array = field(default_factory=lambda: array("q"))
    loss_mask: bytearray = field(default_factory=bytearray)


class SQLEnvClient(EnvClient[SQLAction, SQLObservation, SQLState]):
    """Plays episodes on a server. Use it with `async with`, or call `.sync()`.

    If the connection is lost, the client reconnects, replays the episode, checks that every
    observation is as it was, and goes on. If one is not, it raises ReplayError.

    Args:
        base_url: The server's address.
        return_tensors: "pt", "np", None for lists, or "auto": torch if installed, else NumPy.
        api_key: The server's `SQL_ENV_API_KEY`, if it has one.
        retry_timeout_s: How long to keep trying a server that is full or has gone.
        **options: Those of OpenEnv's `EnvClient`, such as `message_timeout_s`.
    """

    def __init__(
        self,
        base_url: str | None = None,
        *,
        return_tensors: ReturnTensors = "auto",
        api_key: str | None = None,
        retry_timeout_s: float = 60.0,
        **options: Any,
    ) -> None:
        if api_key:
            options["headers"] = {**(options.get("headers") or {}), "X-API-Key": api_key}
        # A trainer may hold the event loop through a long generation, and miss its own pong.
        options.setdefault("websocket_ping_timeout_s", None)
        super().__init__(base_url, **options)
        self._convert = converter(return_tensors)
        self._retry_timeout_s = retry_timeout_s
        self._ws: Any = None
        self._episode: _Episode | None = None
        self._socket_with_episode: object = None
        self._turn = asyncio.Lock()

    def _create_session_client(self) -> "SQLEnvClient":
        sibling = super()._create_session_client()
        sibling._convert, sibling._retry_timeout_s = self._convert, self._retry_timeout_s
        return sibling

    async def _reset_async(self, **options: Any) -> StepResult[SQLObservation]:
        # A dataset's columns often arrive as NumPy or torch scalars.
        options = {k: v.item() if hasattr(v, "item") else v for k, v in options.items()}
        episode = _Episode(stitches="view" not in options)
        options.setdefault("view", "delta")
        async with self._turn:
            reply = await self._request({"type": "reset", "data": options}, continues=False)
            resolved = {k: v for k, v in options.items() if k not in _DRAW_OPTIONS}
            resolved |= {name: reply["observation"][name] for name in ("task_id", "episode_id")}
            episode.log.append(({"type": "reset", "data": resolved}, _digest(reply)))
            self._episode, self._socket_with_episode = episode, self._ws
            return self._parse_result(reply)

    async def _step_async(self, action: SQLAction | str, **_: Any) -> StepResult[SQLObservation]:
        request = {"type": "step", "data": self._step_payload(action)}
        async with self._turn:
            if self._episode is None:
                raise RefusedError("There is no episode to step: call reset first", "USAGE_ERROR")
            reply = await self._request(request, continues=True)
            self._episode.log.append((request, _digest(reply)))
            return self._parse_result(reply)

    async def _state_async(self) -> SQLState:
        async with self._turn:
            return self._parse_state(await self._request({"type": "state"}, continues=True))

    def _step_payload(self, action: SQLAction | str) -> Json:
        if not isinstance(action, SQLAction):
            action = SQLAction.model_validate(
                {"action_description": action} if isinstance(action, str) else action
            )
        return action.model_dump(mode="json", exclude_defaults=True)

    def _parse_result(self, payload: Json) -> StepResult[SQLObservation]:
        fields = payload["observation"] | {"reward": payload["reward"], "done": payload["done"]}
        if (episode := self._episode) and episode.stitches:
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

    async def _request(self, request: Json, *, continues: bool) -> Json:
        """Send a request, through a full server, a lost connection or an expired session."""
        if self._ws is None and self._episode is None:
            await self._connect_async()  # a server that was never reached is not waited for
        give_up, pause = None, 0.05
        while True:
            try:
                if self._ws is None or self._ws.state is not State.OPEN:
                    await self._reconnect()
                if continues and self._socket_with_episode is not self._ws:
                    await self._replay()
                return await self._exchange(request)
            except (ConnectionError, ServerError) as error:
                if isinstance(error, ServerError) and error.code not in _PASSING_ERRORS:
                    raise
                self._drop_socket()
                if give_up is None:
                    give_up = time.monotonic() + self._retry_timeout_s
                    logger.warning("%s; retrying for %g s", error, self._retry_timeout_s)
                if time.monotonic() + pause > give_up:
                    raise
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 2.0)

    async def _replay(self) -> None:
        for position, (request, digest) in enumerate(self._episode.log if self._episode else ()):
            try:
                same = _digest(await self._exchange(request)) == digest
            except RefusedError as error:
                raise ReplayError(f"The server refuses to replay the episode: {error}") from error
            if not same:
                raise ReplayError(
                    f"On reconnection, observation {position} of the episode differs. The "
                    "server's data, tokenizer or settings have changed: call reset"
                )
        self._socket_with_episode = self._ws

    async def _exchange(self, request: Json) -> Json:
        """One request and its reply. OpenEnv's own would reconnect to a blank environment."""
        try:
            text = to_json(request).decode()
        except ValueError as error:
            raise UsageError(f"The request cannot be sent as JSON: {error}") from error
        try:
            try:
                await self._ws.send(text)
            except ConnectionClosed:
                logger.debug("the socket is closed; the server may have said why")
            reply = await self._receive()
        except ConnectionClosed as error:
            if error.rcvd and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG:
                raise RefusedError("The message is too large", "MESSAGE_TOO_LARGE") from error
            raise ConnectionError(f"The connection to {self._ws_url} was lost") from error
        except BaseException:
            self._drop_socket()  # or the reply, when it came, would answer the next request
            raise
        data = reply["data"]
        if reply["type"] != "error":
            return data
        ours = data["code"] in (*_PASSING_ERRORS, "EXECUTION_ERROR")
        raise (ServerError if ours else RefusedError)(data["message"], data["code"])

    async def _reconnect(self) -> None:
        """Unlike OpenEnv's connect, a failure here leaves the client and its container open."""
        self._start_provider_if_needed()
        try:
            self._ws = await connect(
                self._ws_url,
                open_timeout=self._connect_timeout,
                max_size=self._max_message_size,
                ping_interval=self._websocket_ping_interval_s,
                ping_timeout=self._websocket_ping_timeout_s,
                additional_headers=self._headers,
                proxy=None if _is_localhost_ws_url(self._ws_url) else True,
            )
        except (OSError, EOFError, InvalidHandshake) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                raise RefusedError(f"{self._ws_url} refuses the API key", "UNAUTHORIZED") from error
            raise ConnectionError(f"{self._ws_url} cannot be reached: {error}") from error
        self._ws_loop = asyncio.get_running_loop()

    def _drop_socket(self) -> None:
        if self._ws is not None:
            self._schedule_socket_close(self._ws)
        self._ws = None


def _digest(reply: Json) -> bytes:
    return hashlib.blake2b(to_json(reply), digest_size=16).digest()


SqlEnv = SQLEnvClient
"""The name under which OpenEnv's AutoEnv looks for the client."""
