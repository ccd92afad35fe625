"""A DuckDB file as the source of an import."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sql_env.errors import DataError
from sql_env.server.engines.external.source import decimal_type, whole_number_type
from sql_env.server.engines.external.stand_ins import Flow, query_flows, table_flows
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.schema import Column, ForeignKey, Table

DUCKDB = "duckdb"
"""The name of the package, of the extra that brings it, and of its URLs' scheme."""

# Left alone, DuckDB downloads extensions, lets a view read any file or URL, and spills to a folder
# beside the database.
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "max_temp_directory_size": "0B",
    "enable_external_access": False,
}
_WIDE = ("UBIGINT", "HUGEINT", "UHUGEINT")
_TYPES = {
    **dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT"), "INTEGER"),
    **dict.fromkeys(("UTINYINT", "USMALLINT", "UINTEGER"), "INTEGER"),
    **dict.fromkeys(("FLOAT", "DOUBLE"), "REAL"),
    **{name: name for name in ("BOOLEAN", "BLOB", "DATE", "TIME")},
}


class DuckDBFile:
    """A `SourceDatabase` in a DuckDB file."""

    other_engine: str | None = "DuckDB"
    default_schema = "main"

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def schemas(self) -> Sequence[str]:
        sql = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = current_database()"
        return sorted(name for (name,) in self._run(sql))

    own_schemas = schemas

    def tables(self, schema: str) -> Sequence[str]:
        return [name for (name,) in self._listed("table_name", "tables", schema)]

    def views(self, schema: str) -> Sequence[str]:
        listed = self._listed("view_name, internal", "views", schema)
        return [name for name, is_internal in listed if not is_internal]

    def partitions(self, schema: str) -> Collection[str]:
        return ()

    def reflect(self, schema: str, name: str) -> Table:
        fields = "column_index, column_name, data_type, is_nullable, comment"
        columns = tuple(
            Column(column, self._type(schema, name, column, kind), nullable, description=comment)
            for _, column, kind, nullable, comment in sorted(
                self._listed(fields, "columns", schema, name)
            )
        )
        fields = (
            "constraint_type, constraint_column_names, referenced_table, referenced_column_names"
        )
        keys = self._listed(fields, "constraints", schema, name)
        return Table(
            name,
            columns,
            primary_key=next((tuple(own) for kind, own, *_ in keys if kind == "PRIMARY KEY"), ()),
            unique=tuple(tuple(own) for kind, own, *_ in keys if kind == "UNIQUE"),
            foreign_keys=tuple(
                ForeignKey(tuple(own), parent, tuple(referred), schema)
                for kind, own, parent, referred in keys
                if kind == "FOREIGN KEY"
            ),
        )

    def flows(self, schema: str, names: Collection[str]) -> Iterator[Flow]:
        for kind, read in (("table", table_flows), ("view", query_flows)):
            for name, sql in self._listed(f"{kind}_name, sql", f"{kind}s", schema):
                if name in names:
                    yield from read(name, sql, DUCKDB)

    def comment(self, schema: str, name: str) -> str | None:
        return next((text for (text,) in self._listed("comment", "tables", schema, name)), None)

    def case_blind(self, schema: str, table: Table) -> Collection[str]:
        """The catalogue lists no collations, but a value takes that of a column that it joins."""
        probe = "SELECT x = 'A' FROM (SELECT {} AS x FROM {} WHERE false UNION ALL SELECT 'a')"
        return [
            name
            for name, kind in self._declared(schema, table).items()
            if kind.split()[0] == "VARCHAR"
            and self._run(probe.format(quote(name), _full(schema, table.name))) == [(True,)]
        ]

    def batches(self, schema: str, table: Table, size: int) -> Iterator[Sequence[Sequence[object]]]:
        declared = self._declared(schema, table)
        values = ", ".join(_selected(column, declared[column.name]) for column in table.columns)
        self._connection.execute(f"SELECT {values} FROM {_full(schema, table.name)}")
        while batch := self._connection.fetchmany(size):
            yield batch

    def _declared(self, schema: str, table: Table) -> dict[str, str]:
        return dict(self._listed("column_name, data_type", "columns", schema, table.name))

    def _type(self, schema: str, table: str, column: str, declared: str) -> str:
        if _is_nested(declared):
            return "TEXT"
        if declared in _WIDE or declared.startswith("DECIMAL"):
            [(largest,)] = self._run(
                f"SELECT max(abs({quote(column)})) FROM {_full(schema, table)}"
            )
            is_whole = declared in _WIDE or declared.endswith(",0)")
            choose = whole_number_type if is_whole else decimal_type
            return choose(f"{table}.{column}", largest or 0)
        if declared.startswith("TIMESTAMP"):
            return "DATETIME"
        return _TYPES.get(declared.partition("(")[0], "TEXT")

    def _listed(self, fields: str, kind: str, schema: str, table: str | None = None) -> list[Any]:
        sql = (
            f"SELECT {fields} FROM duckdb_{kind}()"
            " WHERE database_name = current_database() AND schema_name = ?"
        )
        if table is None:
            return self._run(sql, schema)
        return self._run(f"{sql} AND table_name = ?", schema, table)

    def _run(self, sql: str, *values: str) -> list[Any]:
        return list(self._connection.execute(sql, values).fetchall())


@contextmanager
def open_duckdb(path: Path) -> Iterator[DuckDBFile]:
    """Open a file for reading, with no access to other files or to the network."""
    import duckdb

    try:
        # A relative name such as md:shop would be taken for a service's address.
        opened = duckdb.connect(str(path.absolute()), read_only=True, config=_SETTINGS)
        with closing(opened) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield DuckDBFile(connection)
    except duckdb.Error as error:
        raise DataError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None


def _full(schema: str, table: str) -> str:
    return f"{quote(schema)}.{quote(table)}"


def _is_nested(declared: str) -> bool:
    return declared.endswith("]") or declared.startswith(("STRUCT", "MAP", "UNION"))


def _selected(column: Column, declared: str) -> str:
    """DuckDB can print what Python cannot hold: infinite dates, nanoseconds, months."""
    name = quote(column.name)
    if _is_nested(declared):
        return f"to_json({name})::VARCHAR"
    if declared == "TIMESTAMP WITH TIME ZONE":
        return f"{name}::TIMESTAMP::VARCHAR"
    if declared == "FLOAT":  # Widened directly, 0.1 would be 0.10000000149.
        return f"{name}::VARCHAR::DOUBLE"
    return name if column.type in ("BOOLEAN", "INTEGER", "REAL", "BLOB") else f"{name}::VARCHAR"
