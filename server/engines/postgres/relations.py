"""The tables and views of a loaded database, with what is needed to copy them."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.quoting import quote, quote_all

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


class Field(NamedTuple):
    """A column, as the catalogue has it."""

    name: str
    type: str
    type_id: int
    is_generated: bool
    base_type: str | None
    """If its type is a domain."""
    labels: list[str]
    """The values of its type, if that is an enum."""


@dataclass(frozen=True, slots=True)
class Relation:
    """A table or a view. A partition is none, as its rows are read through its parent."""

    schema: str
    name: str
    kind: str
    comment: str | None
    view_sql: str | None
    parents: str | None
    """The tables that it inherits from."""
    fields: tuple[Field, ...]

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
    """A short, plain word for a table, with which we name what we add for it."""
    return hashlib.sha256(table.lower().encode()).hexdigest()[:12]


def read_schemas(owner: Session) -> list[str]:
    """The dump's schemas, in the order in which a query searches them."""
    return [name for (name,) in owner.execute(_SCHEMAS)]


def read_relations(owner: Session) -> list[Relation]:
    """Those that have a column, in the order of their creation."""
    found = owner.execute(_RELATIONS, [read_schemas(owner)]).fetchall()
    fields: dict[int, list[Field]] = {}
    for relation, *field in owner.execute(_FIELDS, [[row[0] for row in found]]):
        fields.setdefault(relation, []).append(Field(*field))
    return [
        Relation(schema, name, kind, comment, view_sql, parents, tuple(fields[number]))
        for number, schema, name, kind, comment, view_sql, parents in found
        if number in fields
    ]
