"""SQLEnv's app: the base app, with this environment and its own routes."""

from functools import partial

from fastapi import FastAPI

from sql_env.models import ResetOptions, SQLAction, SQLObservation, SQLState
from sql_env.server.api.base import base_app, stored_episodes
from sql_env.server.api.discovery import discovery_routes
from sql_env.server.api.service import Service
from sql_env.server.resources import Resources
from sql_env.server.sql_environment import SQLEnvironment


def build_app(resources: Resources) -> FastAPI:
    service = Service(
        name="sql_env",
        settings=resources.settings,
        environment=partial(SQLEnvironment._served, resources),
        options=ResetOptions,
        action=SQLAction,
        observation=SQLObservation,
        state=SQLState,
        text_field="action_description",
    )
    episodes = stored_episodes(service)
    routers = [
        discovery_routes(resources.catalogue),
    ]
    return base_app(service, routers, episodes)
