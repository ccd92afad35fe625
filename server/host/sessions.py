"""OpenEnv's WebSocket protocol.

The stock route gives each session a thread, cannot stop a query whose client has gone, and drops
an idle session without a word. This one speaks the same messages.
"""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from openenv.core.env_server.types import Action, Observation, State
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from sql_env.errors import UsageError
from sql_env.server.host.failures import (
    CapacityError,
    ExpiredError,
    UnknownTypeError,
    check_size,
    parse_json,
)
from sql_env.server.host.service import HostedEnvironment, Service, envelope_fields

_MAX_BACKLOG = 16


class Sessions:
    """The ASGI endpoint of WebSockets. Each session takes one of its `max_sessions` slots."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "websocket.accept"})
        with suppress(OSError):  # the client has gone
            await self.session_type(scope)(self, scope, receive, send).serve()

    def session_type(self, scope: Scope) -> type["Session"]:
        """Choose a socket's kind of session. A subclass may give one that knows more messages."""
        return Session

    def take_slot(self) -> HostedEnvironment:
        """Make a session's environment, or raise CapacityError."""
        limit = self.service.settings.max_sessions
        if self._count >= limit:
            raise CapacityError(f"The server is at capacity, with {limit} sessions. Try again soon")
        environment = self.service.environment()
        self._count += 1
        self.service.metrics.sessions.inc()
        return environment

    def free_slot(self) -> None:
        self._count -= 1
        self.service.metrics.sessions.dec()


class Session:
    """One WebSocket. It answers messages in order, and keeps its episode in memory."""

    reset_name = "reset"
    """What an error tells this client to call for a new episode."""

    def __init__(self, sessions: Sessions, scope: Scope, receive: Receive, send: Send) -> None:
        self._sessions, self._service = sessions, sessions.service
        self._scope, self._receive, self._send = scope, receive, send
        self._environment: HostedEnvironment | None = None
        self._backlog: list[Message] = []
        self._arriving: asyncio.Future[Message] | None = None
        self._idle_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def serve(self) -> None:
        """Answer messages until the socket closes."""
        try:
            self._open()
        except CapacityError as error:
            await self._reply(self.refusal(error))
            await self._send({"type": "websocket.close", "code": 1013})
            return
        try:
            while True:
                self._idle_since = time.monotonic()
                frame = self._backlog.pop(0) if self._backlog else await self._next_frame()
                self._idle_since = None
                if frame["type"] == "websocket.disconnect":
                    return
                try:
                    raw = frame.get("bytes") or (frame.get("text") or "").encode()
                    check_size(raw, self._service.settings.max_message_bytes)
                    reply = await self.answer(parse_json(raw))
                except ConnectionAbortedError:
                    return
                except Exception as error:
                    reply = self.refusal(error)
                if reply is None:
                    break
                await self._reply(reply)
        finally:
            self._close()
            if self._arriving is not None:
                self._arriving.cancel()
        await self._send({"type": "websocket.close", "code": 1000})

    async def answer(self, message: object) -> bytes | None:
        """Return the reply to a message: empty if there is none, and None to close the socket."""
        if not isinstance(message, dict):
            raise UsageError('A message is an object, such as {"type": "reset", "data": {}}')
        service, data = self._service, message.get("data")
        match message.get("type"):
            case "step":
                return observation_message(await self.step(service.read_action(data)))
            case "reset":
                return observation_message(await self.reset(service.read_options(data)))
            case "state":
                return b'{"type":"state","data":%b}' % to_json(self.state())
            case "close":
                return None
        raise UnknownTypeError("A message's type must be reset, step, state or close")

    def refusal(self, error: Exception) -> bytes:
        """Write the reply that reports an error."""
        failure = self._service.report(error)
        problem = {"message": failure.message, "code": failure.code}
        return to_json({"type": "error", "data": problem})

    async def reset(self, options: Mapping[str, Any]) -> Any:
        work = partial(self._open().reset, **options)
        return await self._service.play("reset", work, self._departure)

    async def step(self, action: Action) -> Any:
        work = partial(self._current().step, action)
        return await self._service.play("step", work, self._departure)

    def state(self) -> State:
        return self._current().state

    def _next_frame(self) -> Awaitable[Message]:
        arriving, self._arriving = self._arriving, None
        return arriving or self._receive()

    async def _departure(self) -> None:
        """Return when the client has gone, keeping any messages that it sends until then."""
        while len(self._backlog) < _MAX_BACKLOG:
            # This is cancelled when the step ends, and a cancelled receive may drop its frame.
            self._arriving = self._arriving or asyncio.ensure_future(self._receive())
            await asyncio.wait([self._arriving])
            frame = await self._next_frame()
            if frame["type"] == "websocket.disconnect":
                return
            self._backlog.append(frame)
        await asyncio.Future()

    async def _reply(self, reply: bytes) -> None:
        if reply:
            await self._send({"type": "websocket.send", "text": reply.decode()})

    def _current(self) -> HostedEnvironment:
        if self._environment is None:
            seconds = self._service.settings.idle_seconds
            cause = f"The session expired after {seconds:g} idle seconds"
            raise ExpiredError(f"{cause}: call {self.reset_name}")
        return self._environment

    def _open(self) -> HostedEnvironment:
        """Return the session's environment. A new or expired session takes a slot first."""
        if self._environment is None:
            self._environment = self._sessions.take_slot()
            self._expire_if_idle()
        return self._environment

    def _expire_if_idle(self) -> None:
        """Free an idle session's slot. Its socket stays open, to tell the next message why."""
        idle = 0.0 if self._idle_since is None else time.monotonic() - self._idle_since
        left = self._service.settings.idle_seconds - idle
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._expire_if_idle)
        else:
            self._close()

    def _close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._environment is not None:
            self._sessions.free_slot()
        self._environment = self._timer = None


def observation_message(observation: Observation) -> bytes:
    return b'{"type":"observation","data":{%b}}' % envelope_fields(observation)
