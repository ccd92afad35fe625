"""A schema as the agent reads it."""

from collections.abc import Iterable, Mapping, Sequence

from sql_env.server.engines.contract import Engine
from sql_env.server.engines.render import counted, literal
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import Column, ForeignKey, Table

Examples = Mapping[tuple[str, str], Sequence[Value]]
"""Values to show, by the names of their table and column."""

_EXAMPLE_CHARS = 50


class SchemaWriter:
    """Writes tables, with their names spelt as a query for this engine must spell them."""

    def __init__(self, engine: Engine) -> None:
        self._name = engine.name_text

    def names(self, names: Iterable[str]) -> str:
        return ", ".join(map(self._name, names))

    def overview(self, tables: Sequence[Table], examples: Examples | None = None) -> str:
        """A line a table, for the prompt."""
        return "\n".join(
            f"{self._heading(table)}: "
            + ", ".join(
                [self._entry(table, c, examples) for c in table.columns] + self._wide_keys(table)
            )
            for table in tables
        )

    def ddl(self, tables: Sequence[Table], examples: Examples | None = None) -> str:
        """CREATE TABLE statements, with descriptions and examples as comments."""
        return "\n".join(self._create_table(table, examples) for table in tables)

    def details(self, table: Table) -> str:
        """A line a column, with what the overview leaves out."""
        lines = [
            self._definition(table, column)
            + (" GENERATED" if column.generated else "")
            + (f" -- {column.description}" if column.description else "")
            for column in table.columns
        ]
        heading = self._heading(table) + _comment([table.description])
        return "\n  ".join([heading, *lines, *self._wide_keys(table)])

    def located(self, table: Table, column: Column) -> str:
        """A column with its table's name."""
        return f"{self._name(table.name)}.{self._column(table, column)}"

    def _create_table(self, table: Table, examples: Examples | None) -> str:
        parts = [
            (self._definition(table, c), [c.description, _examples_text(table, c, examples)])
            for c in table.columns
        ] + [(key, []) for key in self._wide_keys(table)]
        size = "a view" if table.is_view else ""
        size = size if table.row_count is None else counted(table.row_count, "row")
        lines = [f"CREATE TABLE {self._name(table.name)} ({_comment([size, table.description])}"]
        for number, (text, notes) in enumerate(parts, 1):
            lines.append(f"  {text}{',' * (number < len(parts))}{_comment(notes)}")
        return "\n".join([*lines, ");"])

    def _entry(self, table: Table, column: Column, examples: Examples | None) -> str:
        values = _examples_text(table, column, examples)
        return self._column(table, column) + (f" ({values})" if values else "")

    def _definition(self, table: Table, column: Column) -> str:
        may_be_null = column.nullable or table.primary_key == (column.name,)
        return self._column(table, column) + ("" if may_be_null else " NOT NULL")

    def _heading(self, table: Table) -> str:
        name = self._name(table.name)
        if table.row_count is None:
            return f"{name} (view)" if table.is_view else name
        return f"{name} ({counted(table.row_count, 'row')})"

    def _column(self, table: Table, column: Column) -> str:
        parts = [self._name(column.name), column.type]
        if table.primary_key == (column.name,):
            parts.append("PRIMARY KEY")
        parts += [self._reference(k) for k in table.foreign_keys if k.columns == (column.name,)]
        return " ".join(filter(None, parts))

    def _reference(self, key: ForeignKey) -> str:
        columns = f"({self.names(key.referred)})" if key.referred else ""
        return f"REFERENCES {self._name(key.table)}{columns}"

    def _wide_keys(self, table: Table) -> list[str]:
        """The keys of several columns, which cannot be written beside one."""
        primary = table.primary_key
        return ([f"PRIMARY KEY ({self.names(primary)})"] if len(primary) > 1 else []) + [
            f"FOREIGN KEY ({self.names(key.columns)}) {self._reference(key)}"
            for key in table.foreign_keys
            if len(key.columns) > 1
        ]


def _examples_text(table: Table, column: Column, examples: Examples | None) -> str:
    values = examples.get((table.name, column.name)) if examples else None
    return f"e.g. {', '.join(map(_example, values))}" if values else ""


def _example(value: Value) -> str:
    if isinstance(value, str | bytes) and len(value) > _EXAMPLE_CHARS:
        return literal(value[:_EXAMPLE_CHARS]) + "..."
    return literal(value)


def _comment(notes: Iterable[str | None]) -> str:
    """A comment on one line, so that no part of a description reads as SQL."""
    text = " ".join("; ".join(filter(None, notes)).splitlines())
    return f" -- {text}" if text else ""
