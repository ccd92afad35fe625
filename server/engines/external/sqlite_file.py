"""Replaces the secrets in a new SQLite file, so that none of its bytes holds one."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import apsw
import sqlalchemy as sa

from sql_env.errors import DataError
from sql_env.server.engines.external import server
from sql_env.server.engines.external.stand_ins import Chooser, Flow, StandIns
from sql_env.server.engines.lexer import SQLITE, code_of, quote, quote_all
from sql_env.server.engines.schema import Column, ColumnRef, Table
from sql_env.server.engines.sqlite.connection import add_missing_collations
from sql_env.server.engines.sqlite.survey import read_schema, sqlalchemy_engine

_FULL_TEXT = re.compile(r"CREATE VIRTUAL TABLE.*\bUSING\s+fts\d", re.IGNORECASE | re.DOTALL)
_CONTENT = re.compile(r"""[(,]\s*content\s*=\s*["'`\[]?(\w*)""", re.IGNORECASE)
_FORMULA = re.compile(r"[(|]")
_FLAGS = "'0', '1', 'true', 'false', 't', 'f', 'yes', 'no', 'y', 'n'"
_SAMPLES = "SELECT name FROM sqlite_master WHERE name GLOB 'sqlite_stat[234]'"


def hide_in_file(path: Path, choose: Chooser, flows: Collection[Flow]) -> set[ColumnRef]:
    """Return the columns that were hidden. `flows` are those of the database that was copied."""
    clean = path.with_name(f"clean-{path.name}")
    with closing(apsw.Connection(str(path))) as connection:
        listed = connection.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        definitions = {str(name): str(sql) for name, sql in listed}
        add_missing_collations(connection, definitions.values())
        tables = [table for table in read_schema(connection) if not table.is_view]
        with sqlalchemy_engine(connection).connect() as reflected:
            inspector = sa.inspect(reflected)
            flows = [*flows, *server.flows(reflected, inspector, None, ())]
            suspects = choose(tables, flows)
            tables = [_with_flags(connection, table, suspects) for table in tables]
            if not (hidden := choose(tables, flows)):
                return hidden
            stand_ins = StandIns(_checks(tables, hidden))
        try:
            _rewrite(connection, tables, definitions, hidden, stand_ins)
            # Unlike a plain VACUUM, this keeps the rowids that a full-text index refers to.
            connection.execute("VACUUM INTO ?", [str(clean)])
        except apsw.Error as error:
            names = ", ".join(sorted(map(".".join, hidden)))
            raise DataError(
                f"Cannot hide {names}: {error}. Name the tables with --table, which copies "
                "only their rows and keys, or show the real values with --keep"
            ) from None
    clean.replace(path)
    return hidden


def _with_flags(connection: apsw.Connection, table: Table, among: Collection[ColumnRef]) -> Table:
    """Call a column BOOLEAN if it holds only flags, as SQLite's seldom say so."""

    def has_only_flags(column: Column) -> bool:
        flags = f"SELECT lower({quote(column.name)}) IN ({_FLAGS}) AS f FROM {quote(table.name)}"
        kinds = connection.execute(f"SELECT DISTINCT f FROM ({flags}) WHERE f NOTNULL LIMIT 2")
        return kinds.fetchall() == [(1,)]

    flags = set(filter(has_only_flags, _hidden_in(table, among)))
    columns = (replace(c, type="BOOLEAN") if c in flags else c for c in table.columns)
    return replace(table, columns=tuple(columns))


def _checks(tables: Sequence[Table], hidden: Collection[ColumnRef]) -> Iterator[str]:
    for table in tables:
        for column in _hidden_in(table, hidden):
            named = re.compile(rf"(?<!\w){re.escape(column.name)}(?!\w)", re.IGNORECASE)
            yield from filter(named.search, table.checks)


def _hidden_in(table: Table, hidden: Collection[ColumnRef]) -> list[Column]:
    return [c for c in table.stored_columns if (table.name.lower(), c.name.lower()) in hidden]


def _rewrite(
    connection: apsw.Connection,
    tables: Sequence[Table],
    definitions: dict[str, str],
    hidden: Collection[ColumnRef],
    stand_ins: StandIns,
) -> None:
    def stand_in(*arguments: Any) -> Any:
        value, is_flag = arguments
        return stand_ins.among(value, (0, 1)) if is_flag and value in (0, 1) else stand_ins(value)

    connection.create_scalar_function("stand_in", stand_in, 2)
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
    connection.execute("PRAGMA journal_mode = OFF; PRAGMA foreign_keys = OFF; BEGIN").fetchall()
    to_rebuild, replaced = [], {}
    for table in tables:
        columns, sql = _hidden_in(table, hidden), definitions[table.name]
        content = _CONTENT.search(sql) if _FULL_TEXT.match(sql) else None
        if "sqlite_sequence" in definitions and any(c.name in table.primary_key for c in columns):
            connection.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table.name])
        if columns and not content:
            _replace_rows(connection, table, columns)
            replaced[table.name] = _without_defaults(connection, table, sql, columns, stand_ins)
        # A full-text index keeps the words of deleted rows, and may index another table's rows.
        if _FULL_TEXT.match(sql) and (columns or (content and content[1])):
            to_rebuild.append(quote(table.name))
    for name in to_rebuild:
        connection.execute(f"INSERT INTO {name} ({name}) VALUES ('rebuild')")
    for (samples,) in connection.execute(_SAMPLES).fetchall():
        connection.execute(f"DELETE FROM {samples!s}")
    connection.execute("PRAGMA writable_schema = ON")
    connection.executemany(
        "UPDATE sqlite_master SET sql = ?2 WHERE type = 'table' AND name = ?1", replaced.items()
    )
    connection.execute("COMMIT; PRAGMA writable_schema = RESET")


def _without_defaults(
    connection: apsw.Connection,
    table: Table,
    sql: str,
    hidden: Sequence[Column],
    stand_ins: StandIns,
) -> str:
    """Put stand-ins in a CREATE TABLE for the defaults of hidden columns, which may be secrets."""
    listed = "SELECT name, dflt_value FROM pragma_table_xinfo(?)"
    columns = connection.execute(listed, [table.name]).fetchall()
    for position, start in reversed(_defaults_in(sql).items()):
        name, default = columns[position]
        column = next((column for column in hidden if column.name == name), None)
        if not column or not isinstance(default, str) or default.lower().startswith("current_"):
            continue
        if _FORMULA.search(code_of(default)):
            new = stand_ins.in_formula(default)
        else:  # A table gives the value as the column stores it.
            value = f"({default})" if sql[start] == "(" else default
            new = connection.execute(
                f"CREATE TEMP TABLE own ({quote(column.name)} {column.type} DEFAULT {value});"
                "INSERT INTO temp.own DEFAULT VALUES;"
                f"SELECT quote({_stand_in_call(column)}) FROM temp.own; DROP TABLE temp.own"
            ).get
        sql = sql[:start] + sql[start:].replace(default, new, 1)
    return sql


def _defaults_in(create_table: str) -> dict[int, int]:
    """Map a column's position to the place in the text after its DEFAULT."""
    found, depth, position, last = dict[int, int](), 0, 0, ""
    for start, token in SQLITE.tokens(create_table):
        depth += (token == "(") - (token == ")")
        position += depth == 1 and token == ","
        if last == "default":
            found.setdefault(position, start)
        last = "" if last == "set" else token.lower()  # ON DELETE SET DEFAULT states none.
    return found


def _stand_in_call(column: Column) -> str:
    return f"stand_in({quote(column.name)}, {column.type == 'BOOLEAN'})"


def _replace_rows(connection: apsw.Connection, table: Table, hidden: Sequence[Column]) -> None:
    """An UPDATE would fail where one row's stand-in is a unique value that another still has."""
    name = f"main.{quote(table.name)}"
    has_rowid = not connection.execute("SELECT wr FROM pragma_table_list(?)", [table.name]).get
    columns = [Column("_rowid_", "")] * has_rowid + list(table.stored_columns)
    values = ", ".join(_stand_in_call(c) if c in hidden else quote(c.name) for c in columns)
    connection.execute(
        f"CREATE TEMP TABLE replaced AS SELECT {values} FROM {name}; DELETE FROM {name};"
        f"INSERT OR ABORT INTO {name} ({quote_all(c.name for c in columns)})"
        " SELECT * FROM temp.replaced; DROP TABLE temp.replaced"
    )
