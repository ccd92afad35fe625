"""The server: `main` runs it, and `create_app` or `app` gives it to another ASGI host.

Imports wait inside the functions, so that `main` can keep OpenEnv from loading its own web page.
"""

import argparse
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from sql_env.errors import DataError, TokenizerError, UsageError
from sql_env.startup import check_server_imports, skip_stock_web_ui
from sql_env.vocabulary import ENGINE_NAMES

if TYPE_CHECKING:
    from fastapi import FastAPI


def create_app(**settings: Any) -> "FastAPI":
    """Make the app, set by the environment's variables and then by any settings given here."""
    check_server_imports()

    from sql_env.agents.heuristic import heuristic_reply
    from sql_env.server.episode.resources import load_resources
    from sql_env.server.host.base import base_app
    from sql_env.server.routes import api, web
    from sql_env.server.routes.mcp.transports import McpSessions, mcp_routes
    from sql_env.server.settings import Settings

    service = api.SQLService.of(load_resources(Settings.load(**settings)))
    sessions = McpSessions(service)
    routers = [
        api.discovery_routes(service),
        api.score_routes(service.resources),
        mcp_routes(sessions),
        web.page_routes(),
        web.search_routes(service.resources),
        web.view_routes(service, baseline=heuristic_reply),
    ]
    return base_app(service, routers, sessions=sessions, keyless=web.keyless_pages())


def main() -> None:
    """Run the `server` command."""
    flags = vars(_parser().parse_args())
    skip_stock_web_ui()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        check_server_imports()
    except ImportError as error:
        sys.exit(f"Error: {error}")

    from sql_env.server.episode.resources import load_resources
    from sql_env.server.host.launch import serve
    from sql_env.server.settings import Settings

    for name in ("data", "styles"):
        flags[name] = flags[name] and os.pathsep.join(flags[name])
    try:
        settings = Settings.from_flags(flags)
        resources = load_resources(settings)
        tokenizer = resources.chat.name
        # Asking an engine for its version says what it lacks, before any client has to find out.
        engines = ", ".join(f"{engine.name} {engine.version}" for engine in resources.engines())
    except (UsageError, DataError, TokenizerError) as error:
        sys.exit(f"Error: {error}")

    catalogue = resources.catalogue
    splits = ", ".join(f"{name} ({len(tasks)})" for name, tasks in catalogue.splits.items())
    lines = [f"Tasks: {splits}", catalogue.spider_hint, f"Tokenizer: {tokenizer}"]
    lines += [f"Engines: {engines}"] * (len(resources.engines()) > 1)
    print(*filter(None, lines), sep="\n", file=sys.stderr)
    serve("sql_env.server.app:_worker_app", settings)


def __getattr__(name: str) -> "FastAPI":
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault("app", create_app())


def _worker_app() -> "FastAPI":
    skip_stock_web_ui()
    from sql_env.server.host.launch import tune_gc

    app = create_app()
    tune_gc()
    return app


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="server",
        description="Serve SQLEnv's episodes over WebSocket, HTTP and MCP, and its web page.",
        epilog="Example:\n  server --port 8000 --data tasks.jsonl\n\n"
        "The web page is at /web, and the API's description at /docs.\n"
        "Other settings are environment variables: see docs/reference.md.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--host",
        help="the address to listen on; 0.0.0.0 admits other machines (default: 127.0.0.1)",
    )
    add("--port", help="the port to listen on (default: 7860)")
    add("--workers", help="how many server processes to run, each using one core (default: 1)")
    add(
        "--data",
        action="append",
        metavar="PATH",
        help="more tasks to serve: a Spider or BIRD folder, or a task file; may be repeated",
    )
    add(
        "--public",
        action="store_const",
        const="1",
        help="let other machines query your --data with no API key "
        "(default: the server makes a key and prints it)",
    )
    add(
        "--styles",
        action="append",
        metavar="PATH",
        help="more formats of prompts and replies: a .toml style file or folder; may be repeated",
    )
    add(
        "--engine",
        choices=ENGINE_NAMES,
        help="where SQL runs, unless a reset names an engine (default: each task's own)",
    )
    add(
        "--tokenizer",
        metavar="NAME",
        help="the Hugging Face name or folder of the tokenizer whose ids observations hold "
        "(default: a built-in byte-level one)",
    )
    return parser


if __name__ == "__main__":
    main()
