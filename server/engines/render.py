"""Results, changes and schemas as the agent reads them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from sql_env.server.engines.contract import Engine
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.result import Change, Changes, Result, Row, Value
from sql_env.server.engines.schema import Column, ForeignKey, Table

JsonValue = int | float | str | None

_PREVIEW_ROWS = 5
_CELL_CHARS = 200
_ESCAPES = {code: f"\\x{code:02x}" for code in range(32)} | str.maketrans(
    {"'": "''", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
)

_NAMING_CELLS = 3

Examples = Mapping[tuple[str, str], Sequence[Value]]
"""Values to show, by the names of their table and column."""

_EXAMPLE_CHARS = 50
_CHECK_CHARS = 1000


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text) - most:,} more characters)"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def literal(value: Value) -> str:
    """Spell a cell as SQL does, so that NULL, 'NULL', '' and a trailing space all show."""
    if isinstance(value, str):
        shown = value[:_CELL_CHARS]
        if "'" in shown or not shown.isprintable():  # translating is the slow part of a table
            shown = shown.translate(_ESCAPES)
        return f"'{shown}'..." if len(value) > _CELL_CHARS else f"'{shown}'"
    if isinstance(value, bytes):
        shown = value[: _CELL_CHARS // 2].hex()
        return f"x'{shown}'..." if 2 * len(value) > _CELL_CHARS else f"x'{shown}'"
    return "NULL" if value is None else repr(value)


def result_text(result: Result, limits: Limits) -> str:
    """Write a result's first rows as a table, with a count of them all."""
    rows = (" | ".join(map(literal, row)) for row in result.rows[: limits.max_shown_rows])
    lines = _that_fit(" | ".join(result.columns), rows, limits.max_shown_chars)
    shown, total = len(lines) - 1, result.row_count
    lines.append(f"({counted(total, 'row')})" if shown == total else f"({shown} of {total} rows)")
    return "\n".join(lines)


def distinct_names(columns: Sequence[str]) -> list[str]:
    """Give each repeated name a suffix, so that rows can be objects."""
    taken = set(columns)
    if len(taken) == len(columns):
        return list(columns)
    names, repeats = [], dict.fromkeys(columns, 0)
    for column in columns:
        name = column
        repeats[column] += 1
        while repeats[column] > 1 and (name := f"{column}_{repeats[column]}") in taken:
            repeats[column] += 1
        taken.add(name)
        names.append(name)
    return names


def preview(result: Result, names: Sequence[str], limits: Limits) -> list[dict[str, JsonValue]]:
    """Return a result's first rows as JSON objects."""
    most = limits.max_shown_chars
    return [
        {name: _json_value(value, most) for name, value in zip(names, row, strict=True)}
        for row in result.rows[:_PREVIEW_ROWS]
    ]


def changes_shown(
    changes: Changes, tables: Mapping[str, Table], limits: Limits
) -> tuple[Result, str]:
    """Show the first changes as a table for a person, and as text under a count of them all."""
    rows = list(islice(_described(changes, tables, limits.max_shown_rows), limits.max_shown_rows))
    total = changes.row_count
    result = Result(("table", "change", "row"), rows, left_out=total - len(rows))
    if not total:
        return result, "No row would change."

    counts = Counter((name, _verb(one)) for name, own in changes.tables.items() for one in own)
    parts = (f"{verb} {counted(n, 'row')} in {name}" for (name, verb), n in counts.items())
    each = (f"{verb!s} {name!s}: {cells!s}" for name, verb, cells in rows)
    lines = _that_fit(f"This would {', '.join(parts)}:", each, limits.max_shown_chars)
    if (shown := len(lines) - 1) < total:
        lines.append(f"({shown} of {total} rows)")
    return result, "\n".join(lines)


def _json_value(value: Value, most: int) -> JsonValue:
    if isinstance(value, str):
        return clip(value, most)
    if isinstance(value, bytes):
        return clip(f"x'{value.hex()}'", most)
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return value


def _that_fit(heading: str, rows: Iterable[str], most: int) -> list[str]:
    """Keep the heading, the first row, and as many more as fit in `most` characters."""
    lines = [clip(heading, most)]
    room = most - len(lines[0])
    for line in rows:
        room -= len(line)
        if room < 0 and len(lines) > 1:
            break
        lines.append(clip(line, most))
    return lines


def _described(changes: Changes, tables: Mapping[str, Table], most: int) -> Iterator[Row]:
    """Every table gets a share of the rows, so that a trigger's or a cascade's work shows too."""
    others = sum(min(len(own), 2) for own in changes.tables.values())
    for name, own in changes.tables.items():
        others -= min(len(own), 2)
        shown = own[: max(most - others, 1)]
        most -= len(shown)
        yield from ((name, _verb(change), _cells(change, tables.get(name))) for change in shown)


def _verb(change: Change) -> str:
    return "insert" if change[0] is None else "delete" if change[1] is None else "update"


def _cells(change: Change, table: Table | None) -> str:
    """Write all of a new or deleted row, or an updated row's key and the cells that differ."""
    before, after = change
    row = before or after or ()
    names = [column.name for column in table.columns] if table else []
    names += [f"column {n + 1}" for n in range(len(names), len(row))]
    if before is None or after is None:
        return ", ".join(f"{name} = {literal(v)}" for name, v in zip(names, row, strict=True))
    naming = (table and table.primary_key) or names[:_NAMING_CELLS]
    return ", ".join(
        f"{name} = {literal(old)}" + ("" if old == new else f" -> {literal(new)}")
        for name, old, new in zip(names, before, after, strict=True)
        if old != new or name in naming
    )


class SchemaWriter:
    """Writes tables, with their names spelt as a query for this engine must spell them."""

    def __init__(self, engine: Engine) -> None:
        self._name = engine.name_text

    def names(self, names: Iterable[str]) -> str:
        return ", ".join(map(self._name, names))

    def overview(self, tables: Sequence[Table], examples: Examples | None = None) -> str:
        """Write a line for each table, for the prompt."""
        return "\n".join(
            f"{self._heading(table)}: "
            + ", ".join(
                [self._entry(table, c, examples) for c in table.columns] + self._wide_keys(table)
            )
            for table in tables
        )

    def ddl(self, tables: Sequence[Table], examples: Examples | None = None) -> str:
        """Write CREATE TABLE statements, with descriptions and examples as comments."""
        return "\n".join(self._create_table(table, examples) for table in tables)

    def details(self, table: Table) -> str:
        """Write a line for each column, with what the overview leaves out."""
        lines = [
            self._definition(table, column)
            + (" GENERATED" if column.generated else "")
            + (f" -- {column.description}" if column.description else "")
            for column in table.columns
        ]
        heading = self._heading(table) + _comment([table.description])
        return "\n  ".join([heading, *lines, *self._wide_keys(table), *checks_shown(table)])

    def located(self, table: Table, column: Column) -> str:
        """Write a column with its table's name."""
        return f"{self._name(table.name)}.{self._column(table, column)}"

    def qualified(self, table: Table, column: Column) -> str:
        """Write a column's name after its table's."""
        return f"{self._name(table.name)}.{self._name(column.name)}"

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
        """Write the keys of several columns, which cannot stand beside one column."""
        primary = table.primary_key
        return ([f"PRIMARY KEY ({self.names(primary)})"] if len(primary) > 1 else []) + [
            f"FOREIGN KEY ({self.names(key.columns)}) {self._reference(key)}"
            for key in table.foreign_keys
            if len(key.columns) > 1
        ]


def checks_shown(table: Table) -> list[str]:
    """List a table's CHECKs, each on one line. One may list thousands of values, so it is cut."""
    return [clip(" ".join(check.splitlines()), _CHECK_CHARS) for check in table.checks]


def _examples_text(table: Table, column: Column, examples: Examples | None) -> str:
    values = examples.get((table.name, column.name)) if examples else None
    return f"e.g. {', '.join(map(_example, values))}" if values else ""


def _example(value: Value) -> str:
    if isinstance(value, str | bytes) and len(value) > _EXAMPLE_CHARS:
        return literal(value[:_EXAMPLE_CHARS]) + "..."
    return literal(value)


def _comment(notes: Iterable[str | None]) -> str:
    """Write a comment on one line, so that no part of a description reads as SQL."""
    text = " ".join("; ".join(filter(None, notes)).splitlines())
    return f" -- {text}" if text else ""
