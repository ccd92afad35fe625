"""The server as a Ray Serve application. docs/integrations.md says how to run it.

Settings such as `max_sessions` apply to each replica. Serve's proxy may log a `GeneratorExit`
traceback as a session closes, which affects no episode.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sql_env.errors import UsageError
from sql_env.integrations.ray_cluster import ray_internal
from sql_env.server.host.settings import SHARED_KEY
from sql_env.server.settings import Settings
from sql_env.startup import skip_stock_web_ui

if TYPE_CHECKING:
    from ray.serve import Application

_KEPT_BETWEEN_CALLS = frozenset({"/reset", "/step", "/state", "/mcp"})
_ROOM_FOR_HTTP = 64


def application(args: Mapping[str, Any]) -> "Application":
    """Build the application, for `serve.run` or for `serve run`.

    `args` may hold `replicas` (2), `cpus` for each (1), and any setting of the server's, such as
    `data` or `tokenizer`. Settings not given come from this process's variables.
    """
    from ray import serve

    given = dict(args)
    replicas, cpus = _number(given, "replicas", int, 2), _number(given, "cpus", float, 1)
    if unknown := sorted(given.keys() - Settings.model_fields.keys()):
        known = ", ".join(["replicas", "cpus", *Settings.model_fields])
        raise UsageError(f"Unknown argument {unknown[0]!r}. Choose from: {known}")
    settings = Settings.load(**given)
    # A replica has its own working directory.
    chosen = settings.with_absolute_paths().model_dump(exclude_unset=True)
    # Left alone, each replica would make a key of its own, and print it to its own log.
    variables = {SHARED_KEY: settings.make_key()} if settings.needs_made_key else {}

    def replica_app() -> ASGIApp:
        os.environ.update(variables)
        skip_stock_web_ui()
        from sql_env.server.app import create_app
        from sql_env.server.host.launch import tune_gc

        _keep_replica_on_loopback()
        app = create_app(**chosen)
        tune_gc()
        return _Replica(app, is_alone=replicas == 1)

    return serve.deployment(
        serve.ingress(replica_app)(),
        name="sql_env",
        num_replicas=replicas,
        # To Serve, an open WebSocket is one long request, and by default it allows five.
        max_ongoing_requests=settings.max_sessions + _ROOM_FOR_HTTP,
        ray_actor_options={"num_cpus": cpus},
        logging_config={"enable_access_log": False},
        # A client replays its episode elsewhere, so waiting for it to leave gains nothing.
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=3,
    ).bind()


def _keep_replica_on_loopback() -> None:
    """Serve gives each replica a gRPC port on every interface, even in a cluster on loopback."""
    import ray

    if ray.util.get_node_ip_address() == "127.0.0.1":
        replica = ray_internal("ray.serve._private.replica")
        add_port = ray_internal("ray.serve._private.replica:add_port_to_grpc_server")
        replica.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )


def _number(given: dict[str, Any], name: str, kind: type[float], default: int) -> float:
    """Take a number out of the arguments, which `serve run` passes as text."""
    value = given.pop(name, default)
    try:
        if (number := kind(str(value))) > 0:
            return number
    except ValueError:
        pass
    raise UsageError(f"{name} must be a {'whole ' * (kind is int)}number above 0, not {value!r}")


class _Replica:
    """The server's app, fitted to life behind Serve's proxy."""

    def __init__(self, app: ASGIApp, *, is_alone: bool) -> None:
        self._app = app
        # Each HTTP call goes to any replica, where an unnamed step could land in a stale episode.
        self._refused = frozenset() if is_alone else _KEPT_BETWEEN_CALLS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_close_code(message: Message) -> None:
            """ASGI makes the code optional, but the proxy fails without one."""
            is_close = message["type"] == "websocket.close"
            await send({"code": 1000, **message} if is_close else message)

        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or route not in self._refused:
            return await self._app(scope, receive, send_with_close_code)
        detail = "Replicas do not share HTTP episodes. Play over /ws, or run one replica"
        refusal = JSONResponse({"detail": detail, "code": "WEBSOCKET_ONLY"}, 501)
        return await refusal(scope, receive, send)
