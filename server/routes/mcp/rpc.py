"""JSON-RPC for `/mcp`: MCP's own methods, and OpenEnv's for sessions.

The `mcp` library's HTTP server keeps each session in one process and knows nothing of OpenEnv's
conventions. Here a session is a stored episode, which any worker can pick up.
"""

import asyncio
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakValueDictionary

from mcp import types
from mcp.shared.version import SUPPORTED_PROTOCOL_VERSIONS
from openenv.core.env_server.types import Action
from pydantic import BaseModel, ConfigDict, StrictInt, StrictStr
from pydantic_core import to_json

from sql_env.errors import UsageError, validated
from sql_env.options import Name, ResetOptions
from sql_env.server.blocking import Departure
from sql_env.server.host.episodes import StoredEpisode
from sql_env.server.host.failures import CapacityError, MalformedError, TooLargeError
from sql_env.server.host.service import Service
from sql_env.server.routes.api import SQLService
from sql_env.server.routes.mcp.tools import SERVER, Asked, EpisodeTools
from sql_env.vocabulary import Difficulty, Mode

_SERVER_ERROR = -32000
_locks: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()


class InvalidRequestError(UsageError):
    """The message is JSON, but not a JSON-RPC request."""


class UnknownMethodError(UsageError):
    """The request names a method that this server does not have."""


_CODES = (
    (MalformedError, types.PARSE_ERROR),
    ((InvalidRequestError, TooLargeError), types.INVALID_REQUEST),
    (UnknownMethodError, types.METHOD_NOT_FOUND),
    (CapacityError, _SERVER_ERROR),
    (UsageError, types.INVALID_PARAMS),
    (Exception, types.INTERNAL_ERROR),
)


class RpcRequest(BaseModel):
    """One JSON-RPC request or notification."""

    jsonrpc: Literal["2.0"]
    method: Name
    params: dict[str, Any] | None = None
    id: StrictInt | StrictStr | None = None

    @property
    def is_notification(self) -> bool:
        """Whether it gets no reply. OpenEnv answers any request with no id but MCP's own."""
        return self.id is None and self.method.startswith("notifications/")


class _SessionName(BaseModel):
    session_id: Name


class _InSession(BaseModel):
    session_id: Name | None = None


class _ToolCall(_InSession):
    name: Name
    arguments: dict[str, Any] | None = None


class _UrlOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    split: Name | None = None
    difficulty: Difficulty | None = None
    mode: Mode | None = None
    max_steps: int | None = None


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


@dataclass(frozen=True, slots=True)
class Responder:
    """Answers one client's requests."""

    service: SQLService
    tools: EpisodeTools
    """The tools for a call that names no session."""
    departure: Departure

    async def answer(self, request: RpcRequest) -> bytes:
        """Return the reply, which is empty for a notification."""
        if request.is_notification:
            return b""
        try:
            result = await self._result(request.method, request.params or {})
        except ConnectionAbortedError:
            raise
        except Exception as error:
            return refusal(self.service, error, request.id)
        reply = {"jsonrpc": "2.0", "id": request.id, "result": result}
        return to_json(reply, by_alias=True)

    async def _result(self, method: str, params: Mapping[str, Any]) -> Mapping[str, Any]:
        match method:
            case "initialize":
                return _as_json(self._introduction(params.get("protocolVersion")))
            case "ping":
                return {}
            case "tools/list":
                tools = self._tools_of(validated(_InSession, params)).tools(
                    self.service.usual_engine
                )
                return _as_json(types.ListToolsResult(tools=tools))
            case "tools/call":
                return await self._call(validated(_ToolCall, params))
            case "openenv/session/create":
                return {"session_id": await self._create(validated(ResetOptions, params))}
            case "openenv/session/close":
                session_id = validated(_SessionName, params).session_id
                self.service.store.expire(session_id)
                return {"session_id": session_id, "closed": True}
        raise UnknownMethodError(f"No method {method!r}")

    def _introduction(self, wanted: object) -> types.InitializeResult:
        agreed = wanted if wanted in SUPPORTED_PROTOCOL_VERSIONS else types.LATEST_PROTOCOL_VERSION
        return types.InitializeResult(
            protocolVersion=str(agreed),
            capabilities=types.ServerCapabilities(tools=types.ToolsCapability()),
            serverInfo=SERVER,
            instructions=self.tools.instructions,
        )

    def _tools_of(self, request: _InSession) -> EpisodeTools:
        return EpisodeTools(self._session(request.session_id)) if request.session_id else self.tools

    async def _call(self, call: _ToolCall) -> Mapping[str, Any]:
        result = await self._tools_of(call).call(call.name, call.arguments or {})
        # OpenEnv's client returns `data`, where FastMCP puts a tool's value.
        return {**_as_json(result), "data": result.structuredContent}

    async def _create(self, options: ResetOptions) -> str:
        session_id = options.episode_id or uuid.uuid4().hex
        given = options.model_dump(exclude_unset=True, exclude_none=True)
        await self._session(session_id).reset({"mode": "exam", **given})
        return session_id

    def _session(self, session_id: str) -> QueuedEpisode:
        return QueuedEpisode(self.service, session_id, self.departure)


def url_options(query: Mapping[str, str]) -> dict[str, Any]:
    """Read reset's options from a URL's query, since a standard client is given only a URL."""
    return validated(_UrlOptions, dict(query)).model_dump(exclude_none=True)


def check_version(header: str | None) -> None:
    """Check a request's `MCP-Protocol-Version`, which older clients leave out."""
    if header not in (None, *SUPPORTED_PROTOCOL_VERSIONS):
        known = ", ".join(SUPPORTED_PROTOCOL_VERSIONS)
        raise InvalidRequestError(f"Unsupported MCP-Protocol-Version. Choose from: {known}")


def is_response(message: object) -> bool:
    """Tell whether a message answers a request, and so is none itself."""
    match message:
        case {"jsonrpc": "2.0", **rest} if "method" not in rest:
            return "error" in rest or {"id", "result"} <= rest.keys()
    return False


def request_in(message: object) -> RpcRequest:
    """Read a message as a request, or raise InvalidRequestError."""
    if not isinstance(message, dict):
        raise InvalidRequestError("A message is one JSON-RPC request object, not a batch")
    try:
        return validated(RpcRequest, message)
    except UsageError as error:
        raise InvalidRequestError(f"The message is not a JSON-RPC request: {error}") from None


def refusal(service: Service, error: Exception, request_id: int | str | None = None) -> bytes:
    """Write an error reply. Its `data.code` is the one that the other routes would give."""
    failure = service.report(error)
    code = next(code for kind, code in _CODES if isinstance(error, kind))
    problem = {"code": code, "message": failure.message, "data": {"code": failure.code}}
    return to_json({"jsonrpc": "2.0", "id": request_id, "error": problem})


def _as_json(result: types.Result) -> dict[str, Any]:
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)
