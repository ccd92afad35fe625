"""What differs between database servers when their tables are listed and read."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from sql_env.server.engines.external.flows import Flow, query_flows, table_flows, trigger_flows
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.schema import ForeignKey, Table

MYSQL = ("mysql", "mariadb")

_PARTITION_KEYS = """
WITH RECURSIVE parts (part) AS (
    SELECT CAST(:name AS regclass)::oid
    UNION SELECT inhrelid FROM parts JOIN pg_inherits ON inhparent = part
    JOIN pg_class c ON c.oid = inhrelid AND relispartition
)
SELECT DISTINCT
    ARRAY(SELECT attname::text FROM unnest(conkey) WITH ORDINALITY AS k (number, place)
        JOIN pg_attribute ON attrelid = conrelid AND attnum = number ORDER BY place),
    relname,
    ARRAY(SELECT attname::text FROM unnest(confkey) WITH ORDINALITY AS k (number, place)
        JOIN pg_attribute ON attrelid = confrelid AND attnum = number ORDER BY place),
    CASE WHEN NOT pg_table_is_visible(confrelid) THEN nspname END
FROM parts JOIN pg_constraint ON conrelid = part AND contype = 'f'
JOIN pg_class c ON c.oid = confrelid AND NOT relispartition
JOIN pg_namespace n ON n.oid = relnamespace
ORDER BY 1, 2, 3
"""
_TRIGGERS = """
SELECT DISTINCT relname, prosrc FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal
"""
# A child table has its parent's columns, and a built-in trigger fills a column for text search.
_OTHER_FLOWS = r"""
SELECT p.relname, attname, c.relname, attname FROM pg_inherits
JOIN pg_class p ON p.oid = inhparent JOIN pg_class c ON c.oid = inhrelid AND NOT c.relispartition
JOIN pg_attribute ON attrelid = inhparent AND attnum > 0
UNION SELECT relname, source, relname, arguments[1] FROM pg_trigger
JOIN pg_class c ON c.oid = tgrelid
JOIN pg_proc p ON p.oid = tgfoid AND proname ~ '^tsvector_update_trigger',
string_to_array(encode(tgargs, 'escape'), E'\\000') AS arguments, unnest(arguments[3:]) AS source
"""


def begin_consistent_read(connection: sa.Connection) -> None:
    """Read every table as of one instant, so that keys agree while others write."""
    if connection.dialect.name == "postgresql":
        connection.execution_options(isolation_level="REPEATABLE READ")
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        connection.exec_driver_sql("SET LOCAL DateStyle = ISO")
    elif connection.dialect.name in MYSQL:
        connection.execution_options(isolation_level="REPEATABLE READ")
        connection.exec_driver_sql("SET time_zone = '+00:00'")  # TIMESTAMP is shown in this zone.
        connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")


def view_names(inspector: sa.Inspector, schema: str | None) -> list[str]:
    names = inspector.get_view_names(schema)
    if inspector.dialect.name == "postgresql":
        assert isinstance(inspector, postgresql.base.PGInspector)
        foreign = inspector.get_foreign_table_names(schema)
        return names + inspector.get_materialized_view_names(schema) + foreign
    return names


def partition_names(connection: sa.Connection, schema: str) -> set[str]:
    """Name the tables whose rows are also read through their parent."""
    if connection.dialect.name != "postgresql":
        return set()
    query = sa.text(
        "SELECT relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
        "WHERE relispartition AND nspname = :schema"
    )
    return set(connection.scalars(query, {"schema": schema}))


def with_partition_keys(connection: sa.Connection, table: Table, schema: str) -> Table:
    """Give a PostgreSQL table the foreign keys of its partitions, where they do not disagree."""
    rows = connection.execute(
        sa.text(_PARTITION_KEYS), {"name": f"{quote(schema)}.{quote(table.name)}"}
    )
    keys = [ForeignKey(tuple(own), to, tuple(referred), at) for own, to, referred, at in rows]
    counts = Counter(key.columns for key in keys)
    new = (key for key in keys if counts[key.columns] == 1 and key not in table.foreign_keys)
    return replace(table, foreign_keys=(*table.foreign_keys, *new))


def flows(
    connection: sa.Connection, inspector: sa.Inspector, schema: str | None, names: Collection[str]
) -> Iterator[Flow]:
    """Yield what the columns of these tables and views are made from, and perhaps of others."""
    dialect, run = connection.dialect.name, connection.exec_driver_sql

    def columns_of(table: str) -> list[str]:
        for each in (schema, *inspector.get_schema_names()):
            with suppress(sa.exc.NoSuchTableError):
                return [column["name"] for column in inspector.get_columns(table, each)]
        return []

    if dialect == "sqlite":
        for kind, table, sql in run("SELECT type, tbl_name, sql FROM sqlite_master").all():
            if kind == "trigger":
                yield from trigger_flows(table, sql, dialect, columns_of)
            elif kind == "table":
                yield from table_flows(table, sql, dialect)
            elif kind == "view" and table in names:
                yield from query_flows(table, sql, dialect)
        return
    parsed_as = "postgres" if dialect == "postgresql" else "mysql" * (dialect in MYSQL)
    views = view_names(inspector, schema)
    for name in names:
        for column in inspector.get_columns(name, schema):
            if formula := column.get("computed", {}).get("sqltext"):
                sql = f"SELECT {formula} AS {quote(column['name'])}"
                yield from query_flows(name, sql, parsed_as)
        if name in views:
            with suppress(sa.exc.NoSuchTableError):  # A foreign table has no definition.
                sql = inspector.get_view_definition(name, schema)
                yield from query_flows(name, sql or "", parsed_as)
    if dialect == "postgresql":
        for table, body in run(_TRIGGERS).all():
            yield from trigger_flows(table, body, parsed_as, columns_of)
        for row in run(_OTHER_FLOWS):
            yield (row[0].lower(), row[1].lower()), (row[2].lower(), row[3].lower())


def case_blind_columns(connection: sa.Connection, rows: sa.TableClause, table: Table) -> list[str]:
    """Name the columns in which 'a' equals 'A'."""
    if connection.dialect.name in MYSQL:  # Reflection omits a collation that is the table's own.
        query = sa.text(
            "SELECT column_name FROM information_schema.columns WHERE table_name = :name AND "
            "table_schema = coalesce(:schema, database()) AND right(collation_name, 3) = '_ci'"
        )
        return list(connection.scalars(query, {"name": rows.name, "schema": rows.schema}))
    if connection.dialect.name == "sqlite":
        return [c.name for c in table.columns if _ignores_case(connection, rows, c.name)]
    return [
        column.name
        for column in table.columns
        if type(column.reflected_type).__name__ == "CITEXT"  # SQLAlchemy 2.0.0 has no such class.
        or "_CI_" in (getattr(column.reflected_type, "collation", None) or "")  # SQL Server's mark.
    ]


def _ignores_case(connection: sa.Connection, rows: sa.TableClause, column: str) -> bool:
    """SQLite lists no collations, but a value takes that of a column that it joins."""
    nothing: sa.Select = sa.select(sa.column(column).label("x")).select_from(rows).where(sa.false())
    joined = sa.union_all(nothing, sa.select(sa.literal("a"))).subquery()
    return bool(connection.scalar(sa.select(joined.c.x == "A")))
