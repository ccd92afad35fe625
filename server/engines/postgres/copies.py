"""The copies of one dump or SQLite file that a cluster holds. Each is loaded when first needed.

Queries on a hidden variant run on a copy whose tables are views. The variant's rows travel with
each query, as settings that those views read and that end with the transaction. So nothing is
written or locked, no other session can see the rows, and one plan serves all of a task's variants.

No two origins share a database, so no catalogue that a query can reach names another's tables.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Protocol

import psycopg

from sql_env.errors import DataError
from sql_env.server.engines.contract import ScriptError
from sql_env.server.engines.lexer import quote, quote_all, sql_literal
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres import writes
from sql_env.server.engines.postgres.cluster import (
    ADMIN,
    AGENT,
    ClusterKey,
    Session,
    UnreachableError,
    connect,
    locked,
    script,
)
from sql_env.server.engines.postgres.keeper import Folder, try_lock
from sql_env.server.engines.postgres.relations import (
    OURS,
    Relation,
    read_relations,
    read_schemas,
    tag_of,
)
from sql_env.server.engines.schema import Table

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

MOST_COPIES = 512
"""Each takes about 6 MB of disk. Past this many, those used longest ago are dropped."""
TRIAL_SECONDS = 20
"""A copy for trials may be dropped once it has not been used for this long."""

# ANALYZE reads this many rows. Of a longer table it takes a random sample, which could give
# another plan, and so another order of rows, each time that the table is loaded.
_ANALYZED_ROWS = 30_000


class Origin(Protocol):
    """A dump, or a SQLite database. Loading it twice gives the same database."""

    name: str
    """The name that an error shows."""
    size: int

    def fingerprint(self) -> str: ...

    def check_unchanged(self) -> None:
        """Raise DataError if its file is not as it was when it was opened."""

    def load(self, owner: Session, restrict: Callable[[], object], *, with_rows: bool) -> None:
        """Make the tables, calling `restrict` after each new extension. Raises DataError."""

    def completed(self, table: Table) -> Table:
        """Add to a reflected table what PostgreSQL would not hold of it."""

    def translate(self, sql: str) -> str:
        """Translate SQL from the origin's dialect into PostgreSQL's."""


class Use(Enum):
    """What a copy is for. A copy that is written to has one user at a time."""

    READ = "read"
    """The real rows, for queries."""
    WRITE = "write"
    """The real rows, for writes."""
    VIEWS = "views"
    """Views that show a variant's rows, for queries."""
    BLANK = "blank"
    """Empty tables, for writes to a variant's rows."""
    TRIAL = "trial"
    """Empty tables, in which new rows meet their constraints. Only making variants needs them."""


@dataclass(frozen=True, slots=True)
class Copy:
    """One database of the cluster. Its name is also that of its owner."""

    origin: Origin
    use: Use
    name: str
    limits: Limits
    now: datetime

    @property
    def cluster(self) -> ClusterKey:
        return self.limits.query_memory_bytes, self.now

    def is_built(self, folder: Folder) -> bool:
        """Say whether the cluster holds this copy, and mark it as recently used if so."""
        try:
            os.utime(self._mark(folder))
        except FileNotFoundError:
            return False
        return True

    def build(self, folder: Folder) -> None:
        """Load the copy, unless someone else does first. Raises DataError for a bad origin."""
        with locked(folder.copies / f"{self.name}.building"):
            if self.is_built(folder):
                return
            with connect(folder, "postgres", ADMIN) as admin:
                _make_room(folder, admin)
                _drop(admin, self.name)  # An earlier try may have been killed.
                _create(admin, self.name)
                try:
                    self._fill(folder)
                except DataError:
                    _drop(admin, self.name)
                    raise
            self._mark(folder).touch()

    def _mark(self, folder: Folder) -> Path:
        return folder.copies / f"{self.name}.built"

    def _fill(self, folder: Folder) -> None:
        """No code of the dump's runs as the superuser, who only edits the catalogue."""
        name, with_rows = quote(self.name), self.use in (Use.READ, Use.WRITE)
        with connect(folder, self.name, ADMIN) as admin:
            restrict = partial(admin.execute, script("restrict.sql"))
            admin.execute(f"ALTER SCHEMA public OWNER TO {name}")
            with connect(folder, self.name, self.name) as owner:
                self.origin.load(owner, restrict, with_rows=with_rows)
            self.origin.check_unchanged()
            restrict()
            admin.execute(f"ALTER ROLE {name} IN DATABASE {name} RESET ALL")
            admin.execute(f"ALTER ROLE {name} RESET ALL")
            schemas = quote_all(read_schemas(admin)) or "pg_catalog"
            admin.execute(f"ALTER DATABASE {name} SET search_path = {schemas}")
            with connect(folder, self.name, self.name) as owner:
                relations = read_relations(owner)
                self._check_names(relations)
                owner.execute(f"GRANT USAGE ON SCHEMA {schemas} TO {AGENT}")
                if with_rows:
                    _settle(owner, relations)
                self._equip(owner, admin, relations)

    def _check_names(self, relations: list[Relation]) -> None:
        if not relations:
            raise ScriptError(f"{self.origin.name} makes no table")
        [(name, count)] = Counter(each.name.lower() for each in relations).most_common(1)
        if count > 1:
            same = (f"{r.schema}.{r.name}" for r in relations if r.name.lower() == name)
            raise ScriptError(
                f"{self.origin.name}: {' and '.join(same)} have the same name, which a prompt "
                "could not tell apart. Rename one, or dump one schema with --schema"
            )

    def _equip(self, owner: Session, admin: Session, relations: list[Relation]) -> None:
        if self.use is Use.VIEWS:
            _replace_tables_with_views(owner, admin, relations)
        if self.use in (Use.WRITE, Use.BLANK, Use.TRIAL):
            writes.install(owner, admin, relations, is_blank=self.use is not Use.WRITE)
        else:
            only_read = "SET default_transaction_read_only = on"
            admin.execute(f"ALTER ROLE {AGENT} IN DATABASE {quote(self.name)} {only_read}")
        # A grant by column leaves out `xmin` and `tableoid`, which differ from load to load.
        grants = (f"GRANT SELECT ({r.field_names}) ON {r.full_name} TO {AGENT}" for r in relations)
        owner.execute(";".join(grants).encode())


def rows_command(table: str, rows: str) -> bytes:
    """Write the command that gives a table, named in lower case, an array of rows."""
    return f"SET {_setting(table)} = {sql_literal(rows)}".encode()


def views_can_replace_tables(owner: Session) -> bool:
    """Say whether every query would give on views what it gives on tables with the same rows."""
    return not owner.execute(_NEEDS_REAL_TABLES).fetchall()


def _setting(table: str) -> str:
    return f"sql_env.t{tag_of(table)}"


def _replace_tables_with_views(
    owner: Session, admin: Session, relations: Sequence[Relation]
) -> None:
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


def _create(admin: Session, database: str) -> None:
    name = quote(database)
    admin.execute(f"CREATE ROLE {name} LOGIN BYPASSRLS IN ROLE loaders")
    admin.execute(f"CREATE DATABASE {name} STRATEGY wal_log")
    admin.execute(f"REVOKE TEMPORARY ON DATABASE {name} FROM PUBLIC")
    admin.execute(f"GRANT ALL ON DATABASE {name} TO {name}")


def _drop(admin: Session, database: str) -> None:
    try:
        admin.execute(f"DROP DATABASE IF EXISTS {quote(database)} WITH (FORCE)")
    except psycopg.errors.ObjectInUse as error:
        raise UnreachableError(str(error)) from None
    admin.execute(f"DROP ROLE IF EXISTS {quote(database)}")


def _make_room(folder: Folder, admin: Session) -> None:
    """Drop the copies whose trials are over, and then any too many."""
    used = {}
    for mark in folder.copies.glob("*.built"):
        with suppress(FileNotFoundError):
            used[mark] = mark.stat().st_mtime
    in_use = {name for (name,) in admin.execute("SELECT datname FROM pg_stat_activity")}
    idle = [mark for mark in sorted(used, key=used.__getitem__) if mark.stem not in in_use]
    trials = (mark for mark in idle if mark.name.startswith(Use.TRIAL.value))
    over = [mark for mark in trials if used[mark] < time.time() - TRIAL_SECONDS]
    surplus = max(len(used) - len(over) + 1 - MOST_COPIES, 0)
    for mark in [*over, *[mark for mark in idle if mark not in over][:surplus]]:
        with try_lock(mark.with_suffix(".building")) as is_held:
            if is_held:
                mark.unlink(missing_ok=True)
                _drop(admin, mark.stem)


def _settle(owner: Session, relations: list[Relation]) -> None:
    """Give the planner the same knowledge of the rows at every load."""
    if stored := [relation.full_name for relation in relations if relation.kind != "v"]:
        owner.execute(f"VACUUM (FREEZE) {', '.join(stored)}".encode())
    small = owner.execute(
        "SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'm')"
        " AND pg_get_userbyid(relowner) = current_user AND reltuples BETWEEN 1 AND %s",
        [_ANALYZED_ROWS],
    ).fetchall()
    if small:
        owner.execute(f"ANALYZE {', '.join(name for (name,) in small)}".encode())
