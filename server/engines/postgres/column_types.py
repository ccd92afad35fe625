"""Choosing a PostgreSQL type for a SQLite column, which may hold anything whatever it declares."""

import re
from dataclasses import dataclass

import apsw

from sql_env.server.engines.quoting import quote
from sql_env.server.engines.schema import Table

_KIND_OF_CELL = """CASE
    WHEN typeof({c}) = 'integer' THEN
        iif({c} IN (0, 1), 'flag', iif({c} BETWEEN -1e9 AND 1e9, 'small', 'big'))
    WHEN typeof({c}) <> 'text' THEN typeof({c})
    WHEN {c} = CAST({c} AS NUMERIC) THEN 'numeral'
    WHEN {c} NOT GLOB '[1-9]???-??-??*' THEN 'text'
    WHEN {c} = date({c}, '+0 days') THEN 'date'
    WHEN {c} = datetime({c}, '+0 days') THEN 'timestamp'
    ELSE 'text' END"""
_SMALL = {"flag", "small"}
_NUMBERS = {*_SMALL, "big", "real"}
_FRACTIONAL = re.compile("REAL|FLOA|DOUB|NUM|DEC|MONEY")


@dataclass(frozen=True, slots=True)
class ColumnType:
    """A column as it is loaded."""

    name: str
    has_nulls: bool = True
    is_mixed: bool = False
    """It holds numbers beside text, so it is text here, though SQLite sorts those as numbers."""
    holds_numerals: bool = False
    """It is text, and each value spells a number."""


def column_types(source: apsw.Connection, table: Table) -> dict[str, ColumnType]:
    """By the column's name in lower case. Those of a view are only its declared ones."""
    found: tuple = ("null",) * len(table.columns)
    if not table.is_view:
        kinds = (_KIND_OF_CELL.format(c=quote(column.name)) for column in table.columns)
        listed = ", ".join(f"group_concat(DISTINCT {kind})" for kind in kinds)
        [found] = source.execute(f"SELECT {listed} FROM {quote(table.name)}")
    types = {}
    for column, text in zip(table.columns, found, strict=True):
        held = set(text.split(",") if text else ())
        name = _type_name(column.type.upper(), held - {"null"})
        is_mixed = name == "text" and bool(held & _NUMBERS)
        types[column.name.lower()] = ColumnType(
            name, "null" in held, is_mixed, held <= {"numeral", "null"}
        )
    return types


def _type_name(declared: str, held: set[str]) -> str:
    """What is declared, as long as every value then reads back as it was."""
    if "BOOL" in declared and held <= {"flag"}:
        return "boolean"
    if re.search("DATE|TIMESTAMP", declared):
        for name in ("timestamp", "date") if "TIME" in declared else ("date", "timestamp"):
            if held <= {name}:
                return name
    if held == {"blob"} or (not held and "BLOB" in declared):
        return "bytea"
    if not held <= _NUMBERS:
        return "text"
    if "real" in held or _FRACTIONAL.search(declared):
        return "numeric"
    if not held and "INT" not in declared:
        return "text"
    return "integer" if held <= _SMALL and "BIG" not in declared else "bigint"
