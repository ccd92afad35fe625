"""Reads a SQLite database's tables through SQLAlchemy, and samples their rows.

SQLAlchemy has no driver for apsw, so this module adapts one. It is imported only when needed.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import apsw

from sql_env.server.engines.lexer import SQLITE, quote
from sql_env.server.engines.result import Row
from sql_env.server.engines.schema import Table, reflect_table
from sql_env.server.engines.sqlite.connection import in_memory
from sql_env.server.engines.sqlite.statement import failure_of, run_statement

if TYPE_CHECKING:
    import sqlalchemy

_DRIVER: Any = SimpleNamespace(
    paramstyle="qmark",
    sqlite_version_info=tuple(map(int, apsw.sqlite_lib_version().split("."))),
    Error=apsw.Error,
    ProgrammingError=apsw.MisuseError,
    Binary=bytes,
)

_COMMENT = re.compile(r"/\* sql-env descriptions: (\{.*\}) \*/")


def read_schema(connection: apsw.Connection) -> list[Table]:
    import sqlalchemy

    listing = (
        "SELECT name, iif(type = 'view', sql, NULL), sql FROM sqlite_master"
        " WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
        " AND name NOT IN (SELECT name FROM pragma_table_list WHERE type = 'shadow')"
    )
    tables = []
    with sqlalchemy_engine(connection).connect() as reflected:
        inspector = sqlalchemy.inspect(reflected)
        for name, view_sql, sql in connection.execute(listing).fetchall():
            # A view of a dropped table, or a table of an absent module, cannot be read.
            with suppress(sqlalchemy.exc.SQLAlchemyError):
                table = _with_descriptions(reflect_table(inspector, str(name)), str(sql))
                view_sql, checks = str(view_sql) if view_sql else None, tuple(_checks(str(sql)))
                tables.append(replace(table, view_sql=view_sql, checks=checks))
    return tables


def _checks(create_sql: str) -> Iterator[str]:
    """Yield the CHECK clauses. SQLAlchemy would find some in comments and strings too."""
    if not create_sql.startswith("CREATE TABLE") or "check" not in create_sql.lower():
        return
    clause, depth, end = "", 0, 0
    for start, token in SQLITE.tokens(create_sql):
        if clause:
            is_spaced = start > end and not clause.endswith("(") and token != ")"
            clause += " " * (is_spaced or not depth) + token
            if not (depth := depth + (token == "(") - (token == ")")):
                yield clause
                clause = ""
        elif token.lower() == "check":
            clause = "CHECK"
        end = start + len(token)


def sample(connection: apsw.Connection, table: Table, count: int, value_chars: int) -> list[Row]:
    name = quote(table.name)
    cells = ", ".join(
        f"CASE WHEN length({c}) > {value_chars} THEN substr({c}, 1, {value_chars}) ELSE {c} END"
        for c in (quote(column.name) for column in table.stored_columns)
    )

    def read(which: str) -> list[Row]:
        sql = f"SELECT {cells} FROM {name} NOT INDEXED {which}"
        return run_statement(connection, sql, lambda rows, _: list(rows)).rows

    try:
        if (table.row_count or 0) > count:
            with suppress(apsw.SQLError):  # A table WITHOUT ROWID gives its first rows instead.
                first = f"SELECT _rowid_ FROM {name} ORDER BY 1 LIMIT {count // 2}"
                spread = _spread_rowids(name, count - count // 2)
                both = f"SELECT * FROM ({first}) UNION SELECT * FROM ({spread})"
                return read(f"WHERE _rowid_ IN ({both})")
        return read(f"LIMIT {count}")
    except apsw.Error as error:
        raise failure_of(error) from None


def _spread_rowids(table: str, count: int) -> str:
    """Golden-ratio steps cover the table evenly. Equal steps could match a cycle in its rows."""
    first, last = (f"(SELECT {end}(_rowid_) FROM {table})" for end in ("min", "max"))
    point = f"{first} + ({last} - {first}) * (_step_ * 618033989 % 1000000000 / 1e9)"
    return (
        "WITH RECURSIVE _steps_(_step_) AS"
        f" (SELECT 0 UNION ALL SELECT _step_ + 1 FROM _steps_ LIMIT {count})"
        f" SELECT (SELECT min(_rowid_) FROM {table} WHERE _rowid_ >= {point}) FROM _steps_"
    )


def descriptions_comment(table: Table) -> str:
    """Write a table's column descriptions as a comment for its CREATE TABLE.

    SQLite has no COMMENT ON, but keeps that statement as it was written.
    """
    texts = {c.name: " ".join(c.description.split()) for c in table.columns if c.description}
    # These would end the comment, or be taken for a constraint when the table is reflected.
    escaped = re.sub(r"[*()]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(texts))
    return f"\n  /* sql-env descriptions: {escaped} */" if texts else ""


def _with_descriptions(table: Table, create_sql: str) -> Table:
    if found := _COMMENT.search(create_sql):
        with suppress(json.JSONDecodeError):
            texts = {name: str(text) for name, text in json.loads(found[1]).items()}
            columns = (replace(c, description=texts.get(c.name)) for c in table.columns)
            return replace(table, columns=tuple(columns))
    return table


def build_image(fill: Callable[["sqlalchemy.Connection"], None]) -> bytes:
    """Return the content of a database file whose tables and rows `fill` makes."""
    with closing(in_memory()) as raw, sqlalchemy_engine(raw).connect() as connection:
        fill(connection)
        return raw.serialize("main")


def sqlalchemy_engine(connection: apsw.Connection) -> "sqlalchemy.Engine":
    """Wrap a connection for SQLAlchemy. Transactions, and closing it, are left to the caller."""
    import sqlalchemy

    def ignore(*_: object, **__: object) -> None:
        pass

    adapted = SimpleNamespace(
        cursor=lambda: _Cursor(connection),
        **dict.fromkeys(("commit", "rollback", "close", "create_function"), ignore),
    )
    return sqlalchemy.create_engine(
        "sqlite://", module=_DRIVER, creator=lambda: adapted, poolclass=sqlalchemy.StaticPool
    )


class _Cursor:
    """An apsw cursor with the methods of the DB-API."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._cursor = connection.cursor()
        self._cursor.exec_trace = self._describe  # Afterwards, an empty result has no description.
        self.description: Any = None
        self.rowcount = self.lastrowid = -1

    def _describe(self, cursor: apsw.Cursor, sql: str, bindings: object) -> bool:
        self.description = cursor.description or None
        return True

    def execute(self, sql: str, parameters: Any = ()) -> None:
        self.executemany(sql, [parameters])

    def executemany(self, sql: str, parameters: Iterable[Any]) -> None:
        connection = self._cursor.connection
        before = connection.total_changes()
        self._cursor.executemany(sql, parameters)
        self.rowcount = connection.total_changes() - before
        self.lastrowid = connection.last_insert_rowid()

    def fetchone(self) -> Row | None:
        return self._cursor.fetchone()

    def fetchmany(self, size: int = 1) -> list[Row]:
        return list(islice(self._cursor, size))

    def fetchall(self) -> list[Row]:
        return self._cursor.fetchall()

    def close(self) -> None:
        self._cursor.close(force=True)
