"""A copy in which each table is a view of rows that the session has just been given.

A variant's rows travel with each query, as settings that end with its transaction. So nothing is
written or locked, no other session can see them, and one plan serves all of a task's variants.
"""

from collections.abc import Sequence

from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.relations import OURS, Relation, tag_of
from sql_env.server.engines.quoting import quote, sql_literal

# The agent may not use this schema, so only the views can call these. Unlike unnest(), this one
# does not let the planner look at the rows.
_FUNCTIONS = f"""
CREATE FUNCTION {OURS}.setting(text) RETURNS text
    LANGUAGE internal STABLE STRICT AS 'show_config_by_name';
CREATE FUNCTION {OURS}.rows(anyarray) RETURNS SETOF anyelement
    LANGUAGE internal IMMUTABLE STRICT ROWS 20 AS 'array_unnest';
"""
# GROUP BY a primary key lets a query show the table's other columns, so the view gets the key.
_MOVE_KEY = """
UPDATE pg_constraint SET conrelid = %(view)s::regclass, conkey = ARRAY(
    SELECT v.attnum FROM pg_attribute t JOIN pg_attribute v USING (attname)
    WHERE t.attrelid = conrelid AND t.attnum = ANY (conkey) AND v.attrelid = %(view)s::regclass
) WHERE conrelid = %(table)s::regclass AND contype = 'p'
"""
# A view's rows have a type of their own, and nothing inherits from one. So none can stand for a
# table whose rows a function takes or a view shows whole, that a function is bound to, or that has
# a child. Objects from 16384 on are the dump's.
_NEEDS_REAL_TABLES = """
WITH row_types AS (
    SELECT unnest(ARRAY[t.oid, typarray]) AS oid FROM pg_type t JOIN pg_class c ON c.oid = typrelid
    WHERE relkind IN ('r', 'p', 'm') AND c.oid >= 16384
)
SELECT FROM pg_proc p JOIN row_types t ON t.oid = ANY (proargtypes) WHERE p.oid >= 16384
UNION ALL SELECT FROM pg_attribute JOIN row_types t ON t.oid = atttypid
UNION ALL SELECT FROM pg_depend
    WHERE classid = 'pg_proc'::regclass AND refclassid = 'pg_class'::regclass AND objid >= 16384
UNION ALL SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE NOT relispartition
"""


def giving(table: str, rows: str) -> bytes:
    """The command that gives a table, named in lower case, an array of rows."""
    return f"SET {_setting(table)} = {sql_literal(rows)}".encode()


def _setting(table: str) -> str:
    return f"sql_env.t{tag_of(table)}"


def would_be_true(owner: Session) -> bool:
    """Whether every query would give on a mirror what it gives on tables with the same rows."""
    return not owner.execute(_NEEDS_REAL_TABLES).fetchall()


def install(owner: Session, admin: Session, relations: Sequence[Relation]) -> None:
    admin.execute(_FUNCTIONS)
    for number, stored in enumerate(r for r in relations if r.kind != "v"):
        hidden = quote(f"sql-env {number}")
        table = f"{quote(stored.schema)}.{hidden}"
        rows = f"{OURS}.rows({OURS}.setting('{_setting(stored.name.lower())}')::{table}[])"
        query = f"SELECT * FROM {rows if stored.is_table else table}"
        owner.execute(f"ALTER TABLE {stored.full_name} RENAME TO {hidden}".encode())
        owner.execute(f"CREATE VIEW {stored.full_name} AS {query}".encode())
        admin.execute(_MOVE_KEY, {"view": stored.full_name, "table": table})
    # The dump's own views still read the empty tables. A materialized one is now computed.
    for view in (relation for relation in relations if not relation.is_table):
        owner.execute(f"CREATE OR REPLACE VIEW {view.full_name} AS {view.view_sql}".encode())
