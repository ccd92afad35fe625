"""MCP over WebSocket. Each socket is a session, so it counts towards capacity and can expire."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from openenv.core.env_server.mcp_types import CallToolObservation, ListToolsObservation, Tool
from openenv.core.env_server.types import Action, Observation, State
from pydantic import BaseModel, Field
from starlette.datastructures import QueryParams
from starlette.types import Scope

from sql_env.errors import UsageError
from sql_env.server.host.failures import ExpiredError
from sql_env.server.host.sessions import Session, Sessions, observation_message
from sql_env.server.host.validation import validated
from sql_env.server.routes.mcp import rpc
from sql_env.server.routes.mcp.asked import Asked
from sql_env.server.routes.mcp.queued import QueuedEpisode
from sql_env.server.routes.mcp.tools import EpisodeTools, StandaloneTools
from sql_env.server.routes.service import SQLService


class _ToolStep(BaseModel):
    """OpenEnv's ListToolsAction or CallToolAction."""

    type: Literal["list_tools", "call_tool"]
    tool_name: str = ""
    arguments: dict[str, Any] = Field(default_factory=dict)


class McpSessions(Sessions):
    """The endpoint of both `/ws` and `/mcp`, so that they share one capacity."""

    def session_type(self, scope: Scope) -> type[Session]:
        if scope["path"].endswith("/mcp"):
            return _RpcSocket
        return _AttachedSocket if "session_id" in QueryParams(scope["query_string"]) else _Socket


class _Socket(Session):
    """`/ws`, where an `mcp` message or a tool step can also call tools on the socket's episode."""

    _service: SQLService

    async def answer(self, message: object) -> bytes | None:
        match message:
            case {"type": "step", "data": {"type": _} as step}:
                return observation_message(await self._tool_step(validated(_ToolStep, step)))
            case {"type": "mcp", **rest}:
                return await self._rpc(rest.get("data"))
        return await super().answer(message)

    async def _rpc(self, message: object) -> bytes:
        try:
            request = rpc.request_in(message)
        except UsageError as error:
            reply = rpc.refusal(self._service, error)
        else:
            reply = await rpc.Responder(self._service, EpisodeTools(self), self._departure).answer(
                request
            )
        return b'{"type":"mcp","data":%b}' % (reply or b"{}")

    async def _tool_step(self, step: _ToolStep) -> Observation:
        tools = EpisodeTools(self)
        if step.type == "list_tools":
            listed = [
                Tool(name=tool.name, description=tool.description, input_schema=tool.inputSchema)
                for tool in tools.tools(self._service.usual_engine)
            ]
            return ListToolsObservation(tools=listed)
        outcome = (await tools.call(step.tool_name, step.arguments)).structuredContent or {}
        return CallToolObservation(
            tool_name=step.tool_name, result=outcome, reward=outcome["reward"], done=outcome["done"]
        )

    def asked(self) -> Asked:
        if (episode := self._current().episode) is None:
            raise UsageError("There is no episode: call reset first")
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
        session_id = QueryParams(self._scope["query_string"])["session_id"][:256]
        return QueuedEpisode(self._service, session_id, self._departure)


class _RpcSocket(_Socket):
    """`/mcp`, where every message is a JSON-RPC request. The first one starts an episode."""

    _tools: StandaloneTools | None = None

    async def answer(self, message: object) -> bytes:
        request = rpc.request_in(message)
        if self._tools is None:
            try:
                tools = StandaloneTools(
                    self, rpc.url_options(QueryParams(self._scope["query_string"]))
                )
                await tools.start()
            except UsageError as error:
                return rpc.refusal(self._service, error, request.id)
            self._tools = tools
        return await rpc.Responder(self._service, self._tools, self._departure).answer(request)

    def refusal(self, error: Exception) -> bytes:
        return rpc.refusal(self._service, error)
