"""MCP over stdio, for a client that starts the server itself."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.types import CallToolResult, Tool

from sql_env.models import Connection, SQLAction, SQLObservation
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.routes.mcp.tools import SERVER, Asked, StandaloneTools


class ConnectedEpisode:
    """An episode that is played through a connection, and known only by its observations."""

    _asked: Asked

    def __init__(self, connection: Connection) -> None:
        self._connection, self._names_engine = connection, False

    async def reset(self, options: Mapping[str, Any]) -> SQLObservation:
        opening = await self._connection.reset(**options)
        self._names_engine |= opening.engine != DEFAULT_ENGINE.dialect
        self._asked = Asked(
            kind=opening.kind,
            engine=opening.engine,
            turn_count=opening.turn_count,
            questions=(opening.prompt or opening.messages[-1]["content"],),
            names_engine=self._names_engine,
            stop_reason=opening.stop_reason,
        )
        return opening

    async def step(self, action: SQLAction) -> SQLObservation:
        observation = await self._connection.step(action)
        self._asked = replace(self._asked, stop_reason=observation.stop_reason)
        if prompt := observation.prompt:
            self._asked = replace(self._asked, questions=(*self._asked.questions, prompt))
        return observation

    def asked(self) -> Asked:
        return self._asked


async def serve_stdio(connection: Connection, options: Mapping[str, Any]) -> None:
    """Serve until stdin closes. `options` are reset's, and a wrong one raises at once."""
    tools = StandaloneTools(ConnectedEpisode(connection), options)
    await tools.start()
    server: Server = Server(SERVER.name, SERVER.version, tools.instructions)
    turn = asyncio.Lock()  # models call tools in parallel

    @server.list_tools()
    async def list_tools() -> list[Tool]:
        return tools.tools()

    @server.call_tool(validate_input=False)
    async def call_tool(name: str, arguments: dict[str, Any]) -> CallToolResult:
        async with turn:
            return await tools.call(name, arguments)

    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())
