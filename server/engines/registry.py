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

_SHORT_NAMES = re.compile("pg|p(g|ostgre)?sql")
_OTHER_DIALECTS = re.compile(
    "athena|(google)?bigquery|clickhouse|databricks|duckdb|hive(ql)?|mariadb|mysql|oracle|plsql"
    "|presto|redshift|snowflake|spark(sql)?|(ms|microsoft)?sqlserver|(ms|t|transact)sql|teradata|trino"
)


def engine_called(name: str) -> Engine | None:
    """Find an engine by its dialect or its full name, in any case."""
    wanted = name.strip().lower()
    return next((e for e in ENGINES.values() if wanted in (e.dialect, e.name.lower())), None)


def dialect_called(name: str) -> str | None:
    """Find the dialect that a name such as "MySQL 8.0" means, whether or not we have its engine."""
    letters = re.sub("[^a-z]", "", name.lower())
    engine = POSTGRESQL if _SHORT_NAMES.fullmatch(letters) else engine_called(letters)
    if engine:
        return engine.dialect
    return letters if _OTHER_DIALECTS.fullmatch(letters) else None


def installed_versions() -> dict[str, str]:
    """Return the version of each engine that can run on this machine."""
    versions = {}
    for dialect, engine in ENGINES.items():
        with suppress(UsageError):
            versions[dialect] = engine.version
    return versions
