"""`/mcp` over HTTP and WebSocket, for OpenEnv's client and for any that speaks MCP.

A session is a stored episode, which any worker can pick up. Parallel calls to it take turns within
a worker. If two workers step it at once, one call is told that it was not played.

Statuses follow MCP's 2025-11-25 transport: 200 for a valid request even if it fails, 202 for a
notification or a response, 400 for a malformed message or an unsupported revision, and 404 for an
unknown session. The server sends no events, so `GET /mcp` is 405.
"""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, cast
from weakref import WeakValueDictionary

from fastapi import APIRouter, Header, Request, Response
from openenv.core.env_server.mcp_types import CallToolObservation, ListToolsObservation
from openenv.core.env_server.mcp_types import Tool as OpenEnvTool
from openenv.core.env_server.types import Action, Observation, State
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import QueryParams
from starlette.routing import WebSocketRoute
from starlette.types import Scope

from sql_env.errors import NotFoundError, UsageError, validated
from sql_env.options import Name, ResetOptions
from sql_env.server.blocking import Departure
from sql_env.server.host.episodes import StoredEpisode
from sql_env.server.host.failures import ExpiredError, parse_json
from sql_env.server.host.sessions import Session, Sessions, observation_message
from sql_env.server.routes.api import SQLService
from sql_env.server.routes.mcp.rpc import (
    SESSION_VERSIONS,
    STATELESS_VERSION,
    Responder,
    RpcRequest,
    check_version,
    is_response,
    refusal,
    request_in,
)
from sql_env.server.routes.mcp.tools import (
    Asked,
    EpisodeTools,
    StandaloneTools,
    StatelessTools,
    Tool,
)
from sql_env.vocabulary import Difficulty, Mode, Unanswered

_SessionHeader = Annotated[str | None, Header(alias="Mcp-Session-Id", max_length=255)]
_VersionHeader = Annotated[str | None, Header(alias="MCP-Protocol-Version")]
_JSON: dict[str, Any] = {"content": {"application/json": {}}}
_ENDED = {"description": "The session has ended", **_JSON}
_BODY = {"content": {"application/json": {"schema": RpcRequest.model_json_schema()}}}
_locks: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()


class _SessionName(BaseModel):
    session_id: Name


class _InSession(BaseModel):
    session_id: Name | None = None


class _UrlOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    split: Name | None = None
    difficulty: Difficulty | None = None
    mode: Mode | None = None
    max_steps: int | None = None
    hints: bool | None = None
    search: bool | None = None
    unanswered: Unanswered | None = None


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


class _ServedResponder(Responder):
    """Also answers OpenEnv's methods for sessions. `tools` are for a call that names no session."""

    def __init__(self, service: SQLService, tools: EpisodeTools, departure: Departure) -> None:
        # A client that can keep a session should, so that its model need not copy an id about.
        super().__init__(tools, service.report, offered=SESSION_VERSIONS)
        self._service, self._departure = service, departure

    async def _result(self, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        match method:
            case "openenv/session/create":
                options = validated(ResetOptions, params)
                session_id = options.episode_id or uuid.uuid4().hex
                given = options.model_dump(exclude_unset=True, exclude_none=True)
                await self._session(session_id).reset({"mode": "exam", **given})
                return {"session_id": session_id}
            case "openenv/session/close":
                session_id = validated(_SessionName, params).session_id
                self._service.store.expire(session_id)
                return {"session_id": session_id, "closed": True}
        return await super()._result(method, params)

    def _listed(self, params: Mapping[str, Any]) -> list[Tool]:
        return self._tools_of(params).tools(self._service.usual_engine)

    def _tools_of(self, params: Mapping[str, Any]) -> EpisodeTools:
        session_id = validated(_InSession, params).session_id
        return EpisodeTools(self._session(session_id)) if session_id else self._tools

    def _session(self, session_id: str) -> QueuedEpisode:
        return QueuedEpisode(self._service, session_id, self._departure)


class McpSessions(Sessions):
    """The endpoint of both `/ws` and `/mcp`, so that they share one capacity."""

    def session_type(self, scope: Scope) -> type[Session]:
        if scope["path"].endswith("/mcp"):
            return _RpcSocket
        return _AttachedSocket if "session_id" in QueryParams(scope["query_string"]) else _Socket


def mcp_routes(sessions: McpSessions) -> APIRouter:
    """Serve `/mcp`."""
    service = cast(SQLService, sessions.service)
    router = APIRouter(tags=["MCP"], routes=[WebSocketRoute("/mcp", sessions)])

    @router.post(
        "/mcp",
        openapi_extra={"requestBody": _BODY},
        responses={
            202: {"description": "A notification or a response, which has no reply"},
            400: {"description": "The message or its protocol version is not valid", **_JSON},
            404: _ENDED,
        },
    )
    async def mcp(
        http: Request, session_id: _SessionHeader = None, version: _VersionHeader = None
    ) -> Response:
        """Answer one JSON-RPC request. A valid request that fails still gets status 200."""
        # Every MCP client sends one of these, and none of OpenEnv's does.
        is_standard = session_id or version or "event-stream" in http.headers.get("accept", "")
        message = None
        try:
            check_version(version)
            message = parse_json(await http.body())
            if is_response(message):  # This server asks nothing, so there is nothing to do.
                return Response(status_code=202)
            request = request_in(message)
        except UsageError as error:
            # OpenEnv's validator posts an empty object, and fails a server that refuses it.
            is_probe = message == {} and not is_standard
            return _json(refusal(service.report, error), status=200 if is_probe else 400)

        try:
            if request.method == "initialize":
                session_id = uuid.uuid4().hex
            episode = QueuedEpisode.of_request(service, http, session_id)
            if session_id is None and STATELESS_VERSION in (version, request.version):
                episode.id = uuid.uuid4().hex
                tools: EpisodeTools = StatelessTools(episode, _url_options(http.query_params))
            elif session_id is None:
                tools = EpisodeTools(episode)
            else:
                tools = StandaloneTools(episode, _url_options(http.query_params))
                if request.method == "initialize":
                    await tools.start()
        except UsageError as error:
            return _json(refusal(service.report, error, request.id))

        if session_id is not None:
            try:
                service.store.get(session_id)
            except (NotFoundError, ExpiredError) as error:
                # This status is what tells a client to initialize again.
                return _json(refusal(service.report, error, request.id), status=404)
        if is_standard and "id" not in request.model_fields_set:
            return Response(status_code=202)
        reply = await _ServedResponder(service, tools, episode.departure).answer(request)
        return _json(reply, session_id) if reply else Response(status_code=202)

    @router.delete(
        "/mcp",
        status_code=204,
        responses={400: {"description": "The headers are not valid", **_JSON}, 404: _ENDED},
    )
    async def end_session(
        session_id: _SessionHeader = None, version: _VersionHeader = None
    ) -> Response:
        """End a session that `initialize` began."""
        try:
            check_version(version)
            if session_id is None:
                raise UsageError("Name the session in the Mcp-Session-Id header")
            service.store.expire(session_id)
        except UsageError as error:
            has_ended = isinstance(error, (NotFoundError, ExpiredError))
            return _json(refusal(service.report, error), status=404 if has_ended else 400)
        return Response(status_code=204)

    return router


def _url_options(query: Mapping[str, str]) -> dict[str, Any]:
    """Read reset's options from a URL's query, since a standard client is given only a URL."""
    return validated(_UrlOptions, dict(query)).model_dump(exclude_none=True)


def _json(body: bytes, session_id: str | None = None, status: int = 200) -> Response:
    headers = {"Mcp-Session-Id": session_id} if session_id else None
    return Response(body, status, headers, media_type="application/json")


class _ToolStep(BaseModel):
    """OpenEnv's ListToolsAction or CallToolAction."""

    type: Literal["list_tools", "call_tool"]
    tool_name: str = ""
    arguments: dict[str, Any] = Field(default_factory=dict)


class _Socket(Session):
    """`/ws`, where an `mcp` message or a tool step can also call tools on the socket's episode."""

    _service: SQLService

    @property
    def _query(self) -> QueryParams:
        return QueryParams(self._scope["query_string"])

    async def answer(self, message: object) -> bytes | None:
        match message:
            case {"type": "step", "data": {"type": _} as step}:
                return observation_message(await self._tool_step(validated(_ToolStep, step)))
            case {"type": "mcp", **rest}:
                return await self._rpc(rest.get("data"))
        return await super().answer(message)

    async def _rpc(self, message: object) -> bytes:
        try:
            request = request_in(message)
        except UsageError as error:
            reply = refusal(self._service.report, error)
        else:
            responder = _ServedResponder(self._service, EpisodeTools(self), self._departure)
            reply = await responder.answer(request)
        return b'{"type":"mcp","data":%b}' % (reply or b"{}")

    async def _tool_step(self, step: _ToolStep) -> Observation:
        tools = EpisodeTools(self)
        if step.type == "list_tools":
            listed = [
                OpenEnvTool(
                    name=tool["name"],
                    description=tool["description"],
                    input_schema=tool["inputSchema"],
                )
                for tool in tools.tools(self._service.usual_engine)
            ]
            return ListToolsObservation(tools=listed)
        outcome = (await tools.call(step.tool_name, step.arguments))["structuredContent"]
        return CallToolObservation(
            tool_name=step.tool_name, result=outcome, reward=outcome["reward"], done=outcome["done"]
        )

    def asked(self) -> Asked:
        if (episode := self._current().episode) is None:
            raise UsageError(f"There is no episode: call {self.reset_name} first")
        return Asked.of(self._service.resources, episode)


class _AttachedSocket(_Socket):
    """`/ws?session_id=`, through which OpenEnv's MCP client plays a stored episode."""

    async def reset(self, options: Mapping[str, Any]) -> Any:
        episode = self._stored()
        with suppress(ExpiredError):  # reset renews a session, but does not create one
            self._service.store.get(episode.id)
        return await episode.reset(options)

    async def step(self, action: Action) -> Any:
        return await self._stored().step(action)

    def state(self) -> State:
        return self._stored().state()

    def asked(self) -> Asked:
        return self._stored().asked()

    def _stored(self) -> QueuedEpisode:
        self._open()  # a socket in use holds a slot, wherever its episode is
        session_id = self._query["session_id"][:256]
        return QueuedEpisode(self._service, session_id, self._departure)


class _RpcSocket(_Socket):
    """`/mcp`, where every message is a JSON-RPC request. The first one starts an episode."""

    reset_name = "next_question"
    _tools: StandaloneTools | None = None

    async def answer(self, message: object) -> bytes:
        request = request_in(message)
        if self._tools is None:
            try:
                tools = StandaloneTools(self, _url_options(self._query))
                await tools.start()
            except UsageError as error:
                return refusal(self._service.report, error, request.id)
            self._tools = tools
        return await _ServedResponder(self._service, self._tools, self._departure).answer(request)

    def refusal(self, error: Exception) -> bytes:
        return refusal(self._service.report, error)
