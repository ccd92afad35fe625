"""The engines that there are."""

from contextlib import suppress

from sql_env.errors import UsageError
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.postgres.engine import PostgreSQL
from sql_env.server.engines.sqlite.engine import SQLite

DEFAULT_ENGINE: Engine = SQLite()
"""The engine of a task that names none."""

ENGINES: dict[str, Engine] = {engine.dialect: engine for engine in (DEFAULT_ENGINE, PostgreSQL())}
"""The engines by dialect. Each can also play the default engine's tasks."""


def engine_called(name: str) -> Engine | None:
    """Find an engine by its dialect or its full name, in any case."""
    wanted = name.strip().lower()
    return next((e for e in ENGINES.values() if wanted in (e.dialect, e.name.lower())), None)


def installed_versions() -> dict[str, str]:
    """Return the version of each engine that can run on this machine."""
    versions = {}
    for dialect, engine in ENGINES.items():
        with suppress(UsageError):
            versions[dialect] = engine.version
    return versions
