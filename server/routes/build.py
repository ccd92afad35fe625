"""SQLEnv's app: the base app, with this environment and its own routes."""

from functools import partial

from fastapi import FastAPI

from sql_env.models import ResetOptions, SQLAction, SQLObservation, SQLState
from sql_env.server.episode.resources import Resources
from sql_env.server.host.base import base_app
from sql_env.server.routes.api import SQLService, discovery_routes, score_routes
from sql_env.server.routes.mcp.transports import McpSessions, mcp_routes
from sql_env.server.routes.web import (
    Baseline,
    finder_routes,
    keyless_pages,
    page_routes,
    view_routes,
)
from sql_env.server.sql_environment import SQLEnvironment


def build_app(resources: Resources, baseline: Baseline | None = None) -> FastAPI:
    """`baseline` is the policy that the web page offers to play."""
    service = SQLService(
        name="sql_env",
        settings=resources.settings,
        environment=partial(SQLEnvironment.for_server, resources),
        options=ResetOptions,
        action=SQLAction,
        observation=SQLObservation,
        state=SQLState,
        text_field="action_description",
        resources=resources,
    )
    sessions = McpSessions(service)
    routers = [
        discovery_routes(resources, service),
        score_routes(resources),
        mcp_routes(sessions),
        page_routes(),
        finder_routes(resources),
        view_routes(resources, service.store, baseline),
    ]
    return base_app(service, routers, sessions=sessions, keyless=keyless_pages())
