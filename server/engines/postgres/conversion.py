"""Loads a SQLite database into PostgreSQL.

Names go into lower case, so that a query needs no quotes for them. Triggers are left behind.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import apsw
import psycopg
from sqlglot import exp

from sql_env.errors import DataError
from sql_env.server.blocking import stop_if_abandoned
from sql_env.server.engines.contract import Engine, Source, check_version, file_version
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.scope import ColumnType, Schema, column_types
from sql_env.server.engines.postgres.translation import DialectTranslator, parse
from sql_env.server.engines.postgres.wire import cell_text
from sql_env.server.engines.result import Row
from sql_env.server.engines.schema import ForeignKey, Table
from sql_env.server.engines.sqlite.connection import connect
from sql_env.server.engines.sqlite.engine import SQLite

_ROWS_BETWEEN_LOOKS = 10_000
_WHOLE_NUMBERS = ("integer", "bigint")


class Conversion:
    """An `Origin` that is a SQLite database."""

    def __init__(self, source: Source, target: Engine, limits: Limits) -> None:
        self._original, self._target = SQLite().open(source, limits), target
        self._version = file_version(source) if isinstance(source, Path) else ()
        self.name = source.name if isinstance(source, Path) else "a built-in database"
        self.size = self._original.size
        self._known: Schema | None = None

    def fingerprint(self) -> str:
        return self._original.fingerprint()

    def check_unchanged(self) -> None:
        check_version(self._original.source, self._version)

    @property
    def _schema(self) -> Schema:
        if self._known is None:
            tables = self._original.read_schema()
            with closing(connect(self._original.source)) as connection:
                types = {t.name.lower(): column_types(connection, t) for t in tables}
            self._known = Schema({table.name.lower(): table for table in tables}, types)
        return self._known

    def translate(self, sql: str) -> str:
        return DialectTranslator(self._schema, self._target).script(sql)

    def completed(self, table: Table) -> Table:
        """PostgreSQL refuses a foreign key to a column that is not unique, or of another type."""
        original = self._schema.tables.get(table.name)
        keys = map(_in_lower_case, original.foreign_keys) if original else table.foreign_keys
        checks = (check.removesuffix(" NOT VALID") for check in table.checks)  # `_rules` adds it.
        return replace(table, foreign_keys=tuple(keys), checks=tuple(checks))

    def load(self, owner: Session, restrict: Callable[[], object], *, with_rows: bool) -> None:
        tables = [table for table in self._schema.tables.values() if not table.is_view]
        try:
            with closing(connect(self._original.source)) as source:
                for table in tables:
                    self._load_table(owner, source, table, with_rows)
                wanted = [each for table in tables for each in _foreign_keys(source, table)]
        except (apsw.Error, psycopg.Error) as error:
            if owner.broken:
                raise
            raise DataError(f"{self.name} cannot be loaded into PostgreSQL: {error}") from None
        for view in self._schema.tables.values():
            wanted += [self.translate(view.view_sql)] if view.view_sql else []
        for statement in wanted:
            _try(owner, statement)

    def _load_table(
        self, owner: Session, source: apsw.Connection, table: Table, with_rows: bool
    ) -> None:
        types = self._schema.types[table.name.lower()]
        definition = _definition(source, table)
        formulas = self._formulas(definition, table)
        # If PostgreSQL cannot compute the generated columns, they are loaded as plain ones.
        if not (formulas and _try(owner, _create_table(table, types, formulas))):
            formulas = {}
            owner.execute(_create_table(table, types, formulas).encode())
        if with_rows:
            columns = {
                c.name: types[c.name.lower()] for c in table.columns if c.name not in formulas
            }
            copying = f"COPY {_named(table.name)} ({_listed(list(columns))}) FROM STDIN"
            with owner.cursor().copy(copying.encode()) as copy:
                for row in _rows(source, table, columns):
                    copy.write_row([None if cell is None else cell_text(cell) for cell in row])
        for statement in (*self._rules(definition, table), *_keys(table, types)):
            _try(owner, statement)

    def _formulas(self, definition: exp.Expr, table: Table) -> dict[str, str]:
        """Write the clause that computes each generated column."""
        return {
            column.name: f"GENERATED ALWAYS AS ({self._expression(rule.this, table)}) STORED"
            for rule in definition.find_all(exp.ComputedColumnConstraint)
            if (column := rule.find_ancestor(exp.ColumnDef))
        }

    def _rules(self, definition: exp.Expr, table: Table) -> Iterator[str]:
        """Yield a table's defaults and checks. A check holds only for new rows."""
        altering = f"ALTER TABLE {_named(table.name)}"
        for default in definition.find_all(exp.DefaultColumnConstraint):
            if column := default.find_ancestor(exp.ColumnDef):
                value = self._expression(default.this, table)
                if self._schema.types[table.name.lower()][column.name.lower()].name == "boolean":
                    value = f"CAST({value} AS boolean)"
                yield f"{altering} ALTER {_named(column.name)} SET DEFAULT {value}"
        for check in definition.find_all(exp.CheckColumnConstraint):
            yield f"{altering} ADD CHECK ({self._expression(check.this, table)}) NOT VALID"

    def _expression(self, node: exp.Expr, table: Table) -> str:
        return DialectTranslator(self._schema, self._target).expression(node, table.name)


def _named(name: str) -> str:
    return quote(name.lower())


def _listed(names: tuple[str, ...] | list[str]) -> str:
    return ", ".join(map(_named, names))


def _create_table(table: Table, types: Mapping[str, ColumnType], formulas: dict[str, str]) -> str:
    columns = (
        f"{_named(c.name)} {types[c.name.lower()].name} {formulas.get(c.name, '')}"
        + " NOT NULL" * (not c.nullable)
        for c in table.columns
    )
    return f"CREATE TABLE {_named(table.name)} ({', '.join(columns)})"


def _try(owner: Session, statement: str) -> bool:
    """Run a statement that a table can do without. A gold that needs it then fails its check."""
    stop_if_abandoned()
    try:
        owner.execute(statement.encode(), binary=True)  # This protocol takes only one statement.
    except psycopg.Error:
        if owner.broken:
            raise
        return False
    return True


def _definition(source: apsw.Connection, table: Table) -> exp.Expr:
    sql = source.execute("SELECT sql FROM sqlite_master WHERE name = ?", [table.name]).get
    return next(iter(parse(str(sql))), exp.Create())


def _keys(table: Table, types: Mapping[str, ColumnType]) -> Iterator[str]:
    name, key = _named(table.name), table.primary_key
    if key and not any(types[column.lower()].has_nulls for column in key):
        yield f"ALTER TABLE {name} ADD PRIMARY KEY ({_listed(key)})"
    if len(key) == 1 and types[key[0].lower()].name in _WHOLE_NUMBERS:
        id_, sequence = _named(key[0]), f"{sql_literal(name)}, {sql_literal(key[0].lower())}"
        yield f"ALTER TABLE {name} ALTER {id_} ADD GENERATED BY DEFAULT AS IDENTITY"
        yield f"SELECT setval(pg_get_serial_sequence({sequence}), max({id_})) FROM {name}"
    yield from (f"ALTER TABLE {name} ADD UNIQUE ({_listed(key)})" for key in table.unique)
    yield from (f"CREATE INDEX ON {name} ({_listed(key)})" for key in table.indexes)
    for column in (column for column in table.columns if column.description):
        comment = sql_literal(column.description)
        yield f"COMMENT ON COLUMN {name}.{_named(column.name)} IS {comment}"


def _foreign_keys(source: apsw.Connection, table: Table) -> Iterator[str]:
    listing = (
        'SELECT id, "table", "from", "to", on_update, on_delete FROM pragma_foreign_key_list(?)'
    )
    keys: dict[object, list[tuple[str, ...]]] = {}
    for number, *part in source.execute(listing, [table.name]):
        keys.setdefault(number, []).append(cast(tuple[str, ...], part))
    for parts in keys.values():
        parent, _, first_referred, on_update, on_delete = parts[0]
        referred = f"({_listed([part[2] for part in parts])})" if first_referred else ""
        yield (
            f"ALTER TABLE {_named(table.name)} ADD FOREIGN KEY ({_listed([p[1] for p in parts])})"
            f" REFERENCES {_named(parent)} {referred}"
            f" ON UPDATE {on_update} ON DELETE {on_delete} NOT VALID"
        )


def _in_lower_case(key: ForeignKey) -> ForeignKey:
    columns, referred = (tuple(map(str.lower, names)) for names in (key.columns, key.referred))
    return ForeignKey(columns, key.table.lower(), referred)


def _rows(source: apsw.Connection, table: Table, columns: dict[str, ColumnType]) -> Iterator[Row]:
    """Text is read as bytes, as SQLite may hold some that is not valid."""
    codec = str(source.pragma("encoding"))
    is_text = [kind.name == "text" for kind in columns.values()]
    cells = (
        f"CAST(CAST({quote(name)} AS TEXT) AS BLOB)" if text else quote(name)
        for name, text in zip(columns, is_text, strict=True)
    )
    rows = source.execute(f"SELECT {', '.join(cells)} FROM {quote(table.name)} NOT INDEXED")
    for number, row in enumerate(rows):
        if not number % _ROWS_BETWEEN_LOOKS:
            stop_if_abandoned()
        yield tuple(
            cell.decode(codec, "backslashreplace") if text and isinstance(cell, bytes) else cell
            for cell, text in zip(cast(Row, row), is_text, strict=True)
        )
