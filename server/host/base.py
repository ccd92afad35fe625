"""An OpenEnv app with sessions, HTTP episodes, metrics and the gate, for any environment."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from openenv.core.env_server.http_server import HTTPEnvServer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import WebSocketRoute

from sql_env.errors import DataError, UsageError, summary
from sql_env.server.host.episodes import episode_routes
from sql_env.server.host.gate import Gate, KeylessPages, response_for
from sql_env.server.host.service import Service
from sql_env.server.host.sessions import Sessions

# Enough to accept a connection, open a database and start a sandbox.
_SPARE_DESCRIPTORS = 8
_PROBLEMS = {
    400: "The body is not JSON",
    401: "The API key is missing or wrong",
    403: "The request comes from another origin's page",
    404: "No such task, split or episode",
    409: "Another call stepped the episode first, or the call must name its episode",
    410: "The episode has expired",
    413: "The body is too large",
    422: "The request is not valid, or not now",
    503: "The server is at capacity",
}


class HostHealth(BaseModel):
    """Whether the server can serve."""

    status: Literal["healthy", "unhealthy"]
    shortages: list[str] = Field(
        default=[], description="What the server has run out of", exclude_if=lambda found: not found
    )


class ErrorBody(BaseModel):
    """The body of every error over HTTP."""

    detail: str
    code: str


def base_app(
    service: Service,
    routers: Sequence[APIRouter] = (),
    *,
    sessions: Sessions | None = None,
    keyless: KeylessPages | None = None,
) -> FastAPI:
    """Make a service's app. Routes in `routers` take the place of OpenEnv's with the same path."""
    problems: Any = {s: {"model": ErrorBody, "description": text} for s, text in _PROBLEMS.items()}
    # The version is that of OpenEnv's HTTP standard, which its validator reads.
    app = FastAPI(title=service.name, version="1.0.0", responses=problems)
    # Workers map their figures from files, and making those on a full disk would kill the worker.
    _ = service.metrics
    episodes, shortcuts = episode_routes(service)
    own = [episodes, _about_routes(service), *routers]
    if not any(getattr(route, "path", None) == "/health" for r in routers for route in r.routes):
        own.append(_health_route(service))

    HTTPEnvServer(
        service.environment,
        service.action,
        service.observation,
        env_name=service.name,
        state_cls=service.state,
    ).register_routes(app)
    taken = {"/ws", *(getattr(route, "path", None) for router in own for route in router.routes)}
    app.router.routes[:] = [r for r in app.router.routes if getattr(r, "path", "") not in taken]
    app.router.routes[:0] = [WebSocketRoute("/ws", sessions or Sessions(service)), *shortcuts]
    for router in own:
        app.include_router(router)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, ConnectionAbortedError):
            return Response(status_code=499)  # nobody is left to read it
        if isinstance(error, HTTPException):  # the router's, or those of OpenEnv's task API
            problem = {"detail": str(error.detail), "code": HTTPStatus(error.status_code).name}
            return JSONResponse(problem, error.status_code, error.headers)
        if isinstance(error, RequestValidationError):
            error = UsageError(summary(error.errors()))
        return response_for(service.report(error))

    callers = UsageError, RequestValidationError, HTTPException, ConnectionAbortedError
    for kind in (*callers, DataError, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, service=service, keyless=keyless or KeylessPages())
    return app


def find_shortages(service: Service) -> list[str]:
    """Find what the server lacks, by trying. Call this on the event loop, as the store is used."""
    found = []
    try:
        with ExitStack() as stack:
            for _ in range(_SPARE_DESCRIPTORS):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        found.append(f"No more files or sockets can be opened: {error.strerror}")
    try:
        service.store.check_room()
    except Exception as error:  # The driver's, which only the engines may name.
        found.append(f"HTTP episodes cannot be kept in the temporary folder: {error}")
    return found


def _health_route(service: Service) -> APIRouter:
    router = APIRouter(tags=["Server"])

    @router.get("/health", responses={503: {"model": HostHealth}})
    async def health(response: Response) -> HostHealth:
        """Say whether the server can serve."""
        shortages = find_shortages(service)
        response.status_code = 503 if shortages else 200
        return HostHealth(status="unhealthy" if shortages else "healthy", shortages=shortages)

    return router


def _about_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Server"])
    about = service.environment().get_metadata()

    @router.get("/metadata", response_model=type(about))
    async def metadata() -> object:
        """Name the environment."""
        return about

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def metrics() -> Response:
        """Give Prometheus figures."""
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return router
