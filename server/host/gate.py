"""What every request passes first: the origin check, the API key and the size limit."""

import hmac
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sql_env.errors import UsageError
from sql_env.server.host.failures import (
    Failure,
    ForeignOriginError,
    UnauthorizedError,
    check_size,
    parse_json,
)
from sql_env.server.host.service import Service
from sql_env.server.host.settings import SHARED_KEY, is_loopback

_KEYLESS_PATHS = frozenset({"/health", "/schema", "/metadata", "/docs", "/redoc", "/openapi.json"})
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")

ADMITTED = "sql_env.admitted"
"""The scope's entry that tells a keyless route whether its caller could use the others too."""
BODY = "sql_env.body"
"""The scope's entry that holds a POST's parsed body, or None if it has none."""


@dataclass(frozen=True, slots=True)
class KeylessPages:
    """What a browser may have before it has the API key."""

    open_paths: frozenset[str] = frozenset()
    sign_in_pages: Mapping[str, Response] = field(default_factory=dict)
    """By path, the 401 for a request that accepts HTML."""


def response_for(failure: Failure) -> JSONResponse:
    """Write a failure as an HTTP response."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(failure.status)
    problem = {"detail": failure.message, "code": failure.code}
    item = {} if failure.item is None else {"item": failure.item}
    return JSONResponse(problem | item, failure.status, headers)


class Gate:
    """ASGI middleware that refuses a request before any route sees it."""

    def __init__(self, app: ASGIApp, service: Service, keyless: KeylessPages) -> None:
        self._app = app
        self._service, self._settings = service, service.settings
        self._keyless_paths = _KEYLESS_PATHS | keyless.open_paths
        self._sign_in_pages = keyless.sign_in_pages
        self._key = self._settings.api_key.get_secret_value() if self._settings.api_key else None
        self._listens_widely = not is_loopback(self._settings.host)
        self._is_key_made = self._settings.needs_made_key
        if self._is_key_made:
            self._key = os.getenv(SHARED_KEY) or self._settings.make_key()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] != "lifespan":
                self._check_access(scope)
            if scope.get("method") == "POST":
                receive = await self._checked_body(scope, receive)
        except UsageError as error:
            app = self._response(scope, self._service.report(error))
        await app(scope, receive, send)

    def _response(self, scope: Scope, failure: Failure) -> Response:
        page = self._sign_in_pages.get(_route(scope))
        if page and failure.status == 401 and "text/html" in Headers(scope=scope).get("accept", ""):
            return page
        return response_for(failure)

    def _check_access(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        is_exempt = self._is_key_made and not self._listens_widely and _is_local(scope, headers)
        key = None if is_exempt else self._key
        if "origin" in headers and not self._is_own_page(headers, needs_key=key is not None):
            variable = self._settings.variable("allowed_origins")
            raise ForeignOriginError(f"This page's origin is not in {variable}")
        scope[ADMITTED] = key is None or _offers(headers, key)
        if not scope[ADMITTED] and _route(scope) not in self._keyless_paths:
            source = ". The server printed it as it started" if self._is_key_made else ""
            raise UnauthorizedError(f"Send the API key as X-API-Key or a bearer token{source}")

    def _is_own_page(self, headers: Headers, *, needs_key: bool) -> bool:
        """Check a page's origin, since browsers let any page call a server on the same machine."""
        origin = headers["origin"]
        if origin in self._settings.allowed_origins:
            return True
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        if page.netloc not in (headers.get("host"), headers.get("x-forwarded-host")):
            return False
        # A stranger's domain can be pointed at loopback, and would then match its own Host.
        # Its page would have no key, though.
        return needs_key or self._listens_widely or is_loopback(page.hostname or "")

    async def _checked_body(self, scope: Scope, receive: Receive) -> Receive:
        """Read the body, and return a `receive` that gives it again."""
        body, more = bytearray(), True
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            check_size(body, self._settings.max_message_bytes, "body")
        is_parsed = body and _route(scope) != "/mcp"  # JSON-RPC has its own error for bad JSON
        scope[BODY] = parse_json(body, "body") if is_parsed else None
        # Every body here is JSON, though `curl -d` calls it a form.
        others = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope["headers"] = [*others, (b"content-type", b"application/json")]
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return receive_again


def _route(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _offers(headers: Headers, key: str) -> bool:
    offered = headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]
    return any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in offered)


def _is_local(scope: Scope, headers: Headers) -> bool:
    """Tell whether a request comes from this machine, with no sign of a proxy or a domain.

    The settings cannot tell, since another ASGI host may listen anywhere.
    """
    peer, listener = ((scope.get(end) or [""])[0] for end in ("client", "server"))
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    # A client in this process has no socket, so it makes up both names. This is Starlette's.
    return (
        (is_loopback(peer) or peer == "testclient")
        and (is_loopback(host) or host == listener)
        and not any(name in headers for name in _PROXY_HEADERS)
    )
