"""Reads a loaded database's catalogue: its tables and views, and the columns that a query reads."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import psycopg

from sql_env.server.engines.lexer import PSQL, quote, quote_all, sql_literal
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.wire import TypeId
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import (
    Column,
    ColumnRef,
    Table,
    reflect_table,
    with_partition_keys,
)

OURS = quote("sql-env")
"""The schema of the functions that we add to a database."""

_SCHEMAS = """
SELECT nspname FROM pg_catalog.pg_namespace
WHERE nspname !~ '^(pg_|information_schema$|sql-env$)' ORDER BY nspname <> 'public', oid
"""
_RELATIONS = """
SELECT c.oid, nspname, relname, relkind, obj_description(c.oid, 'pg_class'),
    CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid) END,
    (SELECT string_agg(inhparent::regclass::text, ', ') FROM pg_inherits WHERE inhrelid = c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm') AND NOT relispartition AND nspname = ANY (%s)
ORDER BY c.oid
"""
_FIELDS = """
SELECT attrelid, attname, format_type(atttypid, atttypmod),
    coalesce(nullif(typbasetype, 0), atttypid), attgenerated <> '',
    format_type(nullif(typbasetype, 0), typtypmod),
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
WHERE attrelid = ANY (%s) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum
"""
# A table's own CHECKs, and then those of each column's domain, and of the domains under that.
_CHECKS = """
WITH RECURSIVE types (relation, number, name, type) AS (
    SELECT attrelid, attnum, quote_ident(attname), atttypid FROM pg_attribute
    WHERE attrelid = ANY (%(relations)s) AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT relation, number, name, typbasetype
    FROM types JOIN pg_type t ON t.oid = type AND typtype = 'd'
)
SELECT conrelid, 0, oid, NULL, pg_get_constraintdef(oid, true) FROM pg_constraint
WHERE contype = 'c' AND conrelid = ANY (%(relations)s)
UNION ALL SELECT relation, number, k.oid, name, pg_get_constraintdef(k.oid, true)
FROM types JOIN pg_constraint k ON contypid = type AND contype = 'c'
ORDER BY 1, 2, 3
"""

ANY_SIZE = Limits(max_value_bytes=2**40, max_result_bytes=2**40)
"""The limits for a sample, which bounds its own size."""

_SHORT_TYPES = frozenset(TypeId) - {TypeId.BYTEA, TypeId.CHAR, TypeId.JSON}
_MOST_LABELS = 50
_COLUMNS_READ = """
WITH RECURSIVE used (relation, number) AS (
    SELECT 'pg_temp.probe'::regclass::oid, 0
    UNION SELECT refobjid, refobjsubid FROM used
    JOIN pg_rewrite r ON ev_class = relation
    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
        AND refclassid = 'pg_class'::regclass
)
SELECT relname, coalesce(attname, '') FROM used
JOIN pg_class c ON c.oid = relation AND relkind IN ('r', 'p')
LEFT JOIN pg_attribute ON attrelid = relation AND attnum = number
ORDER BY relname, number
"""


class RelationColumn(NamedTuple):
    """A column, as the catalogue has it."""

    name: str
    type: str
    type_id: int
    is_generated: bool
    base_type: str | None
    """The type under its domain, if it has one."""
    labels: list[str]
    """The values of its type, if that is an enum."""


@dataclass(frozen=True, slots=True)
class Relation:
    """A table or a view. Partitions are left out, as their rows are read through their parent."""

    schema: str
    name: str
    kind: str
    comment: str | None
    view_sql: str | None
    parents: str | None
    """The tables that it inherits from."""
    fields: tuple[RelationColumn, ...]
    checks: tuple[str, ...]

    @property
    def full_name(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"

    @property
    def is_table(self) -> bool:
        return self.view_sql is None

    @property
    def field_names(self) -> str:
        return quote_all(field.name for field in self.fields)


@lru_cache(20_000)
def tag_of(table: str) -> str:
    """Return a short, plain word for a table, for the names of the objects that we add for it."""
    return hashlib.sha256(table.lower().encode()).hexdigest()[:12]


def read_schemas(owner: Session) -> list[str]:
    """List the dump's schemas, in the order in which a query searches them."""
    return [name for (name,) in owner.execute(_SCHEMAS)]


def read_relations(owner: Session) -> list[Relation]:
    """List the tables and views that have a column, in the order of their creation."""
    found = owner.execute(_RELATIONS, [read_schemas(owner)]).fetchall()
    fields: dict[int, list[RelationColumn]] = {}
    for relation, *field in owner.execute(_FIELDS, [[row[0] for row in found]]):
        fields.setdefault(relation, []).append(RelationColumn(*field))
    checks: dict[int, tuple[str, ...]] = defaultdict(tuple)
    tables = [number for number, _, _, kind, *_ in found if kind in "rp"]
    for relation, _, _, column, check in owner.execute(_CHECKS, {"relations": tables}):
        checks[relation] += (_of_column(check, column) if column else check,)
    return [
        Relation(schema, name, kind, comment, view_sql, parents, tuple(fields[oid]), checks[oid])
        for oid, schema, name, kind, comment, view_sql, parents in found
        if oid in fields
    ]


def _of_column(check: str, column: str) -> str:
    """Put a column's name in the CHECK of its domain, which calls it VALUE."""
    return "".join(
        column.join(re.split(r"\bVALUE\b", piece)) if kind == "code" else piece
        for _, kind, piece in PSQL.pieces(check)
    )


def reflect(owner: Session, relations: Sequence[Relation]) -> list[Table]:
    """Read the relations' keys, types and descriptions."""
    import sqlalchemy as sa

    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: owner, poolclass=sa.NullPool)
    try:
        with engine.connect() as connection:
            inspector = sa.inspect(connection)
            tables = []
            for each in relations:
                # Each is on the search path, as are the tables that it refers to.
                table = reflect_table(inspector, each.name)
                if each.kind == "p":
                    table = with_partition_keys(connection, table, each.schema)
                tables.append(_described(table, each))
            return tables
    except sa.exc.DBAPIError as error:
        raise error.orig or error from None


def _described(table: Table, relation: Relation) -> Table:
    columns = tuple(map(_described_column, table.columns, relation.fields))
    notes = (relation.comment, relation.parents and f"inherits from {relation.parents}")
    description = "; ".join(filter(None, notes)) or None
    table = replace(table, columns=columns, description=description)
    return replace(table, view_sql=relation.view_sql, checks=relation.checks)


def _described_column(column: Column, field: RelationColumn) -> Column:
    """Spell a column's type as psql does, and describe an enum's values or a domain's type."""
    notes = [" ".join(column.description.split())] if column.description else []
    notes += [f"a {field.base_type}"] if field.base_type else []
    if field.labels:
        listed = ", ".join(map(sql_literal, field.labels[:_MOST_LABELS]))
        notes.append(f"one of {listed}" + ", ..." * (len(field.labels) > _MOST_LABELS))
    return replace(column, type=field.type, description="; ".join(notes) or None)


def columns_read(owner: Session, query: str) -> list[ColumnRef]:
    """List the columns that a query reads, by making it a view. The query is never run."""
    try:
        # Asking for a binary result selects the protocol that takes only one statement.
        view = f"CREATE TEMP VIEW probe AS SELECT FROM ({query}\n) AS query"
        owner.execute(view.encode(), binary=True)
    except (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError) as error:
        raise QueryError("sql", str(error)) from None
    return [(table.lower(), column.lower()) for table, column in owner.execute(_COLUMNS_READ)]


def sampling(table: Relation, row_count: int, count: int, value_chars: int) -> str:
    """Write a query for the first rows, and others by golden-ratio steps, which match no cycle."""
    cells = ", ".join(_cut(field, value_chars) for field in table.fields if not field.is_generated)
    if row_count <= count:
        return f"SELECT {cells} FROM {table.full_name} LIMIT {count}"
    first, place = count // 2, quote("sql-env place")
    share = 10**9 * (count - first) // (row_count - first)
    return (
        f"SELECT {cells} FROM (SELECT {table.field_names}, row_number() OVER () AS {place}"
        f" FROM {table.full_name}) AS numbered"
        f" WHERE {place} <= {first} OR {place} * 618033989 % {10**9} < {share} LIMIT {count}"
    )


def _cut(field: RelationColumn, chars: int) -> str:
    name = quote(field.name)
    if field.type_id in _SHORT_TYPES:
        return name
    return f"substr({name}{'' if field.type_id == TypeId.BYTEA else '::text'}, 1, {chars})"
