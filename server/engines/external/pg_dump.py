"""A snapshot of a live PostgreSQL database, taken by pg_dump in one read-only transaction."""

import logging
import os
import subprocess
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from sql_env.errors import DataError, UsageError
from sql_env.server.engines.external.pg_rows import COLUMN_TYPES, hide_in_dump
from sql_env.server.engines.external.url import create_engine, failure
from sql_env.server.engines.postgres.programs import find_programs
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.engines.snapshot_time import dump_heading

logger = logging.getLogger(__name__)

_LEFT_OUT = (
    "owner",
    "privileges",
    "tablespaces",
    "publications",
    "subscriptions",
    "security-labels",
    "blobs",
)
_SETTINGS = """
SELECT current_setting('TimeZone'), datcollate FROM pg_database WHERE datname = current_database()
"""
# Each table, view and partition, with the table that it is a part of.
_RELATIONS = """
SELECT n.nspname, c.relname, rn.nspname, r.relname FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class r ON r.oid = coalesce(pg_partition_root(c.oid), c.oid)
JOIN pg_namespace rn ON rn.oid = r.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^(pg_|information_schema$)'
"""


def check_url(url: object) -> sa.URL:
    if not isinstance(url, sa.URL) or url.get_backend_name() != "postgresql":
        raise UsageError(
            "--engine postgres takes one URL, such as postgresql://user@host/name. A task may name "
            "a dump as it is, and any SQLite snapshot plays under reset(engine='postgres')"
        )
    return url


def write_dump(
    url: sa.URL,
    out: Path,
    schemas: Sequence[str],
    tables: Collection[tuple[str, str]],
    hidden: Collection[ColumnRef],
) -> None:
    """Dump these schemas and tables, or all where none is given, with stand-ins for `hidden`."""
    from psycopg.conninfo import make_conninfo

    options = url.translate_connect_args(username="user", database="dbname")
    options |= {name: ",".join(values) for name, values in url.normalized_query.items()}
    password = options.pop("password", None)  # Anyone can read a command's arguments.
    command = [
        str(find_programs().folder / "pg_dump"),
        *(f"--no-{part}" for part in _LEFT_OUT),
        *("--no-password", "--encoding=UTF8", "--extension=*"),
        # A stand-in may belong in another partition than its value.
        *["--load-via-partition-root"] * bool(hidden),
        *(f"--schema={quote(schema)}" for schema in schemas),
        # Unlike --table, this keeps the types and functions that the chosen tables need.
        *(f"--exclude-table={name}" for name in (_others(url, tables) if tables else ())),
        f"--dbname={make_conninfo('', **options)}",
    ]
    variables = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    out.write_text(dump_heading(datetime.now(UTC)))
    with out.open("ab") as file:
        done = subprocess.run(
            command, env=variables, stdout=file, stderr=subprocess.PIPE, errors="replace"
        )
    if done.returncode:
        advice = " Put a newer PostgreSQL on the PATH" * ("version mismatch" in done.stderr)
        raise failure(url, DataError(done.stderr + advice))
    if hidden:
        columns = (row for row in _rows(url, COLUMN_TYPES) if not schemas or row[0] in schemas)
        hide_in_dump(out, [row for row in columns if (row[1].lower(), row[2].lower()) in hidden])


def warn_of_settings(url: sa.URL) -> None:
    """A dump holds neither of these, and both can change an answer."""
    [(zone, collation)] = _rows(url, _SETTINGS)
    if zone.removeprefix("Etc/") not in ("UTC", "GMT"):
        logger.warning("The server's time zone is %s, but episodes run in UTC", zone)
    if collation.partition(".")[0] not in ("C", "POSIX"):
        logger.warning("The server sorts text as %s, but episodes sort it by its bytes", collation)


def _others(url: sa.URL, tables: Collection[tuple[str, str]]) -> list[str]:
    found = _rows(url, _RELATIONS)
    return [f"{quote(row[0])}.{quote(row[1])}" for row in found if (row[2], row[3]) not in tables]


def _rows(url: sa.URL, sql: str) -> Sequence[sa.Row]:
    try:
        with create_engine(url).connect() as connection:
            return connection.exec_driver_sql(sql).all()
    except sa.exc.SQLAlchemyError as error:
        raise failure(url, error) from None
