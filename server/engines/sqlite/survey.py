"""Looking over a SQLite database: its tables, and a sample of their rows."""

from contextlib import suppress
from dataclasses import replace

import apsw

from sql_env.server.engines.quoting import quote
from sql_env.server.engines.result import Row
from sql_env.server.engines.schema import Table, reflect_table
from sql_env.server.engines.sqlite import guard
from sql_env.server.engines.sqlite.descriptions import with_descriptions
from sql_env.server.engines.sqlite.statement import run_statement


def read_schema(connection: apsw.Connection) -> list[Table]:
    import sqlalchemy

    from sql_env.server.engines.sqlite.alchemy import sqlalchemy_engine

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
                table = with_descriptions(reflect_table(inspector, str(name)), str(sql))
                tables.append(replace(table, view_sql=str(view_sql) if view_sql else None))
    return tables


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
        raise guard.failure_of(error) from None


def _spread_rowids(table: str, count: int) -> str:
    """Golden-ratio steps cover the table evenly. Equal steps could match a cycle in its rows."""
    first, last = (f"(SELECT {end}(_rowid_) FROM {table})" for end in ("min", "max"))
    point = f"{first} + ({last} - {first}) * (_step_ * 618033989 % 1000000000 / 1e9)"
    return (
        "WITH RECURSIVE _steps_(_step_) AS"
        f" (SELECT 0 UNION ALL SELECT _step_ + 1 FROM _steps_ LIMIT {count})"
        f" SELECT (SELECT min(_rowid_) FROM {table} WHERE _rowid_ >= {point}) FROM _steps_"
    )
