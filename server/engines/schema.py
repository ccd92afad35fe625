"""A database's tables, as SQLAlchemy reflects them from any engine."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sql_env.server.engines.lexer import quote

if TYPE_CHECKING:
    from sqlalchemy import Connection, Inspector
    from sqlalchemy.types import TypeEngine

# Real schemas have odd types and constraints. Reflection copes, and has no need to say so.
warnings.filterwarnings("ignore", module=__name__)


ColumnRef = tuple[str, str]
"""A table and one of its columns, both in lower case."""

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


@dataclass(frozen=True, slots=True)
class Column:
    """A column of a table or view."""

    name: str
    type: str
    nullable: bool = True
    generated: bool = False
    description: str | None = None
    reflected_type: "TypeEngine[Any] | None" = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class ForeignKey:
    """A foreign key as declared: its target may be spelt in another case, or not exist."""

    columns: tuple[str, ...]
    table: str
    referred: tuple[str, ...]
    schema: str | None = None
    """The target's schema, if the key names one."""


@dataclass(frozen=True, slots=True)
class Table:
    """A table or a view."""

    name: str
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    unique: tuple[tuple[str, ...], ...] = ()
    """Other sets of columns that are declared unique."""
    indexes: tuple[tuple[str, ...], ...] = ()
    """Sets of columns that are only indexed."""
    view_sql: str | None = None
    row_count: int | None = None
    """None for a view, which would have to be run to be counted."""
    description: str | None = None
    checks: tuple[str, ...] = ()
    """Its CHECK clauses, as the engine that it is open in spells them."""

    @property
    def is_view(self) -> bool:
        return self.view_sql is not None

    @property
    def stored_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if not column.generated)


def reflect_table(inspector: "Inspector", name: str, schema: str | None = None) -> Table:
    """Read a table's columns, keys and indexes, or a view's columns."""
    columns = tuple(
        Column(
            name=column["name"],
            type=_type_name(column["type"], inspector),
            nullable=column["nullable"],
            generated="computed" in column,
            description=column.get("comment"),
            reflected_type=column["type"],
        )
        for column in inspector.get_columns(name, schema)
    )
    foreign_keys = {
        ForeignKey(
            tuple(key["constrained_columns"]),
            key["referred_table"],
            tuple(key["referred_columns"]),
            key["referred_schema"],
        )
        for key in inspector.get_foreign_keys(name, schema)
    }
    primary_key = tuple(inspector.get_pk_constraint(name, schema)["constrained_columns"])
    indexed = set(_indexes(inspector, name, schema))
    unique = {key for key, is_unique in indexed if is_unique}
    return Table(
        name,
        columns,
        primary_key,
        tuple(sorted(foreign_keys, key=lambda key: (key.columns, key.table, key.referred))),
        unique=tuple(sorted(unique - {primary_key})),
        indexes=tuple(sorted({key for key, _ in indexed} - unique - {primary_key})),
    )


def with_partition_keys(connection: "Connection", table: Table, schema: str) -> Table:
    """Give a PostgreSQL table the foreign keys of its partitions, where they do not disagree."""
    from sqlalchemy import text

    rows = connection.execute(
        text(_PARTITION_KEYS), {"name": f"{quote(schema)}.{quote(table.name)}"}
    )
    keys = [ForeignKey(tuple(own), to, tuple(referred), at) for own, to, referred, at in rows]
    counts = Counter(key.columns for key in keys)
    new = (key for key in keys if counts[key.columns] == 1 and key not in table.foreign_keys)
    return replace(table, foreign_keys=(*table.foreign_keys, *new))


def _type_name(reflected: "TypeEngine[Any]", inspector: "Inspector") -> str:
    from sqlalchemy.types import NullType

    return "" if isinstance(reflected, NullType) else reflected.compile(inspector.dialect)


def _indexes(
    inspector: "Inspector", name: str, schema: str | None
) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield each set of indexed columns, and whether it is unique in the whole table."""
    try:
        constraints = inspector.get_unique_constraints(name, schema)
    except NotImplementedError:  # Such a dialect lists them among its indexes.
        constraints = []
    yield from ((tuple(constraint["column_names"]), True) for constraint in constraints)
    # SQLAlchemy finds SQLite's constraints in the table's text, and misses some that these show.
    for index in inspector.get_indexes(name, schema, include_auto_indexes=True):
        columns = tuple(filter(None, index["column_names"]))  # None stands for an expression.
        is_partial = any(
            option.endswith("_where") and value is not None
            for option, value in index.get("dialect_options", {}).items()
        )
        if columns and len(columns) == len(index["column_names"]):
            yield columns, bool(index["unique"]) and not is_partial
