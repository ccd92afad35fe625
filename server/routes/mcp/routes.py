"""`/mcp` over HTTP, for OpenEnv's client and for any that speaks MCP's streamable HTTP."""

import uuid
from typing import Annotated, Any, cast

from fastapi import APIRouter, Header, Request, Response
from starlette.routing import WebSocketRoute

from sql_env.errors import NotFoundError, UsageError
from sql_env.server.host.failures import ExpiredError
from sql_env.server.host.validation import parse_json
from sql_env.server.routes.mcp.queued import QueuedEpisode
from sql_env.server.routes.mcp.rpc import (
    Responder,
    RpcRequest,
    check_version,
    is_response,
    refusal,
    request_in,
    url_options,
)
from sql_env.server.routes.mcp.sockets import McpSessions
from sql_env.server.routes.mcp.tools import EpisodeTools, StandaloneTools
from sql_env.server.routes.service import SQLService

_SessionHeader = Annotated[str | None, Header(alias="Mcp-Session-Id", max_length=255)]
_VersionHeader = Annotated[str | None, Header(alias="MCP-Protocol-Version")]
_JSON: dict[str, Any] = {"content": {"application/json": {}}}
_BODY = {"content": {"application/json": {"schema": RpcRequest.model_json_schema()}}}


def mcp_routes(sessions: McpSessions) -> APIRouter:
    service = cast(SQLService, sessions.service)
    router = APIRouter(tags=["MCP"], routes=[WebSocketRoute("/mcp", sessions)])

    @router.post(
        "/mcp",
        openapi_extra={"requestBody": _BODY},
        responses={
            202: {"description": "A notification or a response, which has no reply"},
            400: {"description": "The message or its protocol version is not valid", **_JSON},
            404: {"description": "The session has ended", **_JSON},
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
            return _json(refusal(service, error), status=200 if is_probe else 400)

        try:
            if request.method == "initialize":
                session_id = uuid.uuid4().hex
            episode = QueuedEpisode.of_request(service, http, session_id)
            if session_id is None:
                tools = EpisodeTools(episode)
            else:
                tools = StandaloneTools(episode, url_options(http.query_params))
                if request.method == "initialize":
                    await tools.start()
        except UsageError as error:
            return _json(refusal(service, error, request.id))

        if session_id is not None:
            try:
                service.store.get(session_id)
            except (NotFoundError, ExpiredError) as error:
                # This status is what tells a client to initialize again.
                return _json(refusal(service, error, request.id), status=404)
        if is_standard and "id" not in request.model_fields_set:
            return Response(status_code=202)
        reply = await Responder(service, tools, episode.departure).answer(request)
        return _json(reply, session_id) if reply else Response(status_code=202)

    @router.delete(
        "/mcp",
        status_code=204,
        responses={
            400: {"description": "The headers are not valid", **_JSON},
            404: {"description": "The session has ended", **_JSON},
        },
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
            return _json(refusal(service, error), status=404 if has_ended else 400)
        return Response(status_code=204)

    return router


def _json(body: bytes, session_id: str | None = None, status: int = 200) -> Response:
    headers = {"Mcp-Session-Id": session_id} if session_id else None
    return Response(body, status, headers, media_type="application/json")
