"""MCP's JSON-RPC, for every transport.

The `mcp` library is not used. Its HTTP server keeps each session in one process and knows nothing
of OpenEnv's conventions, and OpenEnv and vLLM need major versions of it that differ in their names.
"""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, StrictInt, StrictStr
from pydantic_core import to_json

from sql_env.errors import UsageError, validated
from sql_env.options import Name
from sql_env.server.host.failures import CapacityError, Failure, MalformedError, TooLargeError
from sql_env.server.routes.mcp.tools import EpisodeTools, Tool

Report = Callable[[Exception], Failure]
"""Logs an error, and says what the client may hear of it."""

SESSION_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
"""The revisions of MCP in which `initialize` begins a session."""
STATELESS_VERSION = "2026-07-28"
"""The revision that has no sessions. Each of its requests names it."""

_VERSIONS = (*SESSION_VERSIONS, STATELESS_VERSION)
_SERVER = {"name": "sql_env", "version": version("openenv-sql-env")}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class InvalidRequestError(UsageError):
    """The message is JSON, but not a JSON-RPC request."""


class UnknownMethodError(UsageError):
    """The request names a method that this server does not have."""


class UnknownVersionError(UsageError):
    """The request names a revision of MCP that this server does not speak."""

    def __init__(self, requested: str) -> None:
        super().__init__(f"Unsupported protocol version. Choose from: {', '.join(_VERSIONS)}")
        self.requested = requested


_CODES = (
    (MalformedError, -32700),
    ((InvalidRequestError, TooLargeError), -32600),
    (UnknownMethodError, -32601),
    (UnknownVersionError, -32022),
    (CapacityError, -32000),
    (UsageError, -32602),
    (Exception, -32603),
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

    @property
    def version(self) -> str | None:
        """The revision that a stateless request names."""
        match self.params:
            case {"_meta": {"io.modelcontextprotocol/protocolVersion": named}}:
                return str(named)
        return None


class _ToolCall(BaseModel):
    name: Name
    arguments: dict[str, Any] | None = None


class Responder:
    """Answers one client's requests. `offered` are the revisions that `server/discover` lists."""

    def __init__(
        self, tools: EpisodeTools, report: Report, offered: tuple[str, ...] = _VERSIONS
    ) -> None:
        self._tools, self._report, self._offered = tools, report, offered

    async def answer(self, request: RpcRequest) -> bytes:
        """Return the reply, which is empty for a notification."""
        if request.is_notification:
            return b""
        try:
            check_version(request.version)
            result = await self._result(request.method, request.params or {})
        except ConnectionAbortedError:
            raise
        except Exception as error:
            return refusal(self._report, error, request.id)
        if request.version == STATELESS_VERSION:
            result |= {} if request.method == "tools/call" else _UNCACHED
            result["resultType"] = "complete"
            result["_meta"] = {"io.modelcontextprotocol/serverInfo": _SERVER}
        return to_json({"jsonrpc": "2.0", "id": request.id, "result": result})

    async def _result(self, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        match method:
            case "initialize":
                wanted = params.get("protocolVersion")
                agreed = wanted if wanted in SESSION_VERSIONS else SESSION_VERSIONS[-1]
                return {"protocolVersion": agreed, "serverInfo": _SERVER, **self._introduction()}
            case "server/discover":
                return {"supportedVersions": self._offered, **self._introduction()}
            case "ping":
                return {}
            case "tools/list":
                return {"tools": self._listed(params)}
            case "tools/call":
                call = validated(_ToolCall, params)
                result = await self._tools_of(params).call(call.name, call.arguments or {})
                # OpenEnv's client returns `data`, where FastMCP puts a tool's value.
                return {**result, "data": result["structuredContent"]}
        raise UnknownMethodError(f"No method {method!r}")

    def _introduction(self) -> dict[str, Any]:
        said = self._tools.instructions
        return {"capabilities": {"tools": {}}, **({"instructions": said} if said else {})}

    def _listed(self, params: Mapping[str, Any]) -> list[Tool]:
        return self._tools.tools()

    def _tools_of(self, params: Mapping[str, Any]) -> EpisodeTools:
        return self._tools


def check_version(named: str | None) -> None:
    """Check the revision that a request names. Older clients name none."""
    if named is not None and named not in _VERSIONS:
        raise UnknownVersionError(named[:80])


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


def refusal(report: Report, error: Exception, request_id: int | str | None = None) -> bytes:
    """Write an error reply. Its `data.code` is the one that the other routes would give."""
    failure = report(error)
    code = next(code for kind, code in _CODES if isinstance(error, kind))
    data: dict[str, object] = {"code": failure.code}
    if isinstance(error, UnknownVersionError):
        data |= {"supported": _VERSIONS, "requested": error.requested}
    problem = {"code": code, "message": failure.message, "data": data}
    return to_json({"jsonrpc": "2.0", "id": request_id, "error": problem})
