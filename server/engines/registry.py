"""The engines that there are."""

import re
from contextlib import suppress

from sql_env.errors import UsageError
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.postgres.engine import PostgreSQL
from sql_env.server.engines.sqlite.engine import SQLite

DEFAULT_ENGINE: Engine = SQLite()
"""The engine of a task that names none."""

POSTGRESQL: Engine = PostgreSQL()

ENGINES: dict[str, Engine] = {engine.dialect: engine for engine in (DEFAULT_ENGINE, POSTGRESQL)}
"""The engines by dialect. Each can also play the default engine's tasks."""

_POSTGRESQL_NAMES = re.compile(r"\b(pg|(pl.?)?p(g|ostgre)?.?sql|postgres)(?![a-z])")
_OTHER_DIALECTS = re.compile(
    r"\b(athena|(google)?big.?query|clickhouse|databricks|db2|duckdb|hana|hive(ql)?|mariadb|oracle"
    r"|presto|redshift|snowflake|spark(sql)?|(ms|microsoft)?sql.?server|teradata|trino|vertica"
    r"|(azure|google|ms|my|pl|t|transact).?sql)(?![a-z])"
)


def engine_called(name: str) -> Engine | None:
    """Find an engine by its dialect or its full name, in any case."""
    wanted = name.strip().lower()
    return next((e for e in ENGINES.values() if wanted in (e.dialect, e.name.lower())), None)


def dialect_called(name: str) -> str | None:
    """Find the dialect that a name such as "MySQL 8.0" means, whether or not we have its engine."""
    words = name[:100].lower().replace("_", " ")
    if other := _OTHER_DIALECTS.search(words):
        return other[0]
    if _POSTGRESQL_NAMES.search(words):
        return POSTGRESQL.dialect
    return DEFAULT_ENGINE.dialect if DEFAULT_ENGINE.dialect in words else None


def installed_versions() -> dict[str, str]:
    """Return the version of each engine that can run on this machine."""
    versions = {}
    for dialect, engine in ENGINES.items():
        with suppress(UsageError):
            versions[dialect] = engine.version
    return versions
