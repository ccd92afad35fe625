"""MCP over stdio, for a client that starts the server itself."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import anyio

from sql_env.errors import ServerError, UsageError
from sql_env.models import Connection, SQLAction, SQLObservation
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.host.failures import Failure, failure_of, parse_json
from sql_env.server.routes.mcp.rpc import Responder, is_response, refusal, request_in
from sql_env.server.routes.mcp.tools import Asked, StandaloneTools

logger = logging.getLogger(__name__)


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
            search=bool(options.get("search")),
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
    responder = Responder(tools, _report)
    async for line in anyio.wrap_file(sys.stdin.buffer):
        if line.strip() and (reply := await _answer(responder, line)):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.buffer.flush()


async def _answer(responder: Responder, line: bytes) -> bytes:
    try:
        message = parse_json(line)
        if is_response(message):
            return b""
        request = request_in(message)
    except UsageError as error:
        return refusal(_report, error)
    return b"" if request.id is None else await responder.answer(request)


def _report(error: Exception) -> Failure:
    if isinstance(error, ServerError):  # It names what is wrong with the server at `--url`.
        return replace(failure_of(error), message=str(error))
    if not isinstance(error, UsageError):
        logger.error("A request failed", exc_info=error)
    return failure_of(error)
