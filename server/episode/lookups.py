"""What the environment looks up for an agent: a search's matches, and the mend for an error.

Both come from the real database and the agent's own text. Neither knows the task.
"""

import re

from sql_env.server.actions.names import find_columns, nearest_column, nearest_table
from sql_env.server.blocking import may_block
from sql_env.server.engines.advice import dialect_advice, unknown_name
from sql_env.server.engines.render import SchemaWriter, clip, counted, literal
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.value_search import Holder, find_values
from sql_env.server.grading.prepared.database import OpenDatabase

_NAMED_COLUMNS = 40
_HOLDING_COLUMNS = 20
_LINE_CHARS = 200
_QUICKLY_COMPARED_CHARS = 5000

_QUOTED = re.compile(r"""['"`\u2018\u201c](.*)['"`\u2019\u201d]""", re.DOTALL)
_STRING_OR_QUALIFIER = re.compile(r"'[^']*+'|\b\w++\.")
_COMPARED_WITH = re.compile(r'(?i)(?:[=<>]|\blike|\bin\s*+\()\s*+"([^"]*+)"(?!\.)')
_ALIAS = r"""(?: \bfrom | \bjoin | , ) \s*+ ["`\[]? {table} ["`\]]? \s++ (?:as\s++)?+
    (?! (?: where|join|inner|left|right|full|cross|natural|on|using|group|having|window|order|limit
          | offset|fetch|for|union|intersect|except|indexed|not|returning|tablesample|from ) \b )
    (\w++)"""


def search_text(opened: OpenDatabase, text: str) -> tuple[str, str]:
    """List the columns like `text` by name and by value, and note any table read only in part."""
    may_block()  # There may be tens of thousands of names, and millions of values.
    tables, writer = opened.tables.values(), SchemaWriter(opened.database.engine)
    named = find_columns(text, tables)
    lines = [clip(writer.located(*pair), _LINE_CHARS) for pair in named[:_NAMED_COLUMNS]]
    by_name = _with_count(lines, len(named))
    if not (value := _value_in(text)):
        return by_name, ""

    found = find_values(opened.database, tables, value)
    lines = [_holder_text(writer, holder) for holder in found.holders[:_HOLDING_COLUMNS]]
    by_value = _with_count(lines, len(found.holders))
    in_part = clip(writer.names(found.read_in_part), _LINE_CHARS)
    note = f"\nValues were searched in only part of: {in_part}." if in_part else ""
    return "\n".join(filter(None, (by_name, by_value))), note


def _value_in(text: str) -> str:
    """Take a search's text out of any quotes and wildcards."""
    text = text.strip()[:_LINE_CHARS].replace("\0", "")
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[1].replace("''", "'")
    return text.strip("%* ") if text.startswith(("%", "*")) else text.strip()


def _holder_text(writer: SchemaWriter, holder: Holder) -> str:
    values = (
        value if holder.is_numeric and re.fullmatch(r"-?[\d.]+", value) else literal(value)
        for value in holder.values
    )
    return f"{writer.qualified(holder.table, holder.column)} holds {', '.join(values)}"


def _with_count(lines: list[str], count: int) -> str:
    columns = counted(count, "column")
    total = f"({columns})" if len(lines) == count else f"({len(lines)} of {columns})"
    return "\n".join([*lines, total]) if lines else ""


def error_text(opened: OpenDatabase, sql: str, error: QueryError) -> str:
    """Follow an engine's error with the nearest name or this dialect's way, if there is one."""
    if error.kind != "sql":
        return error.message
    if len(sql) + len(opened.schema_text) > _QUICKLY_COMPARED_CHARS:
        may_block()
    mend = dialect_advice(opened.database.engine, sql, error.message)
    match unknown_name(error.message):
        case ("table", name):
            mend = _table_mend(opened, name)
        case ("column", name):
            mend = mend or _column_mend(opened, name, sql)
    return f"{error.message.rstrip('.')}. {mend}" if mend else error.message


def _table_mend(opened: OpenDatabase, name: str) -> str:
    if nearest := nearest_table(name, list(opened.tables)):
        return f"The nearest name is {opened.database.engine.name_text(nearest)}."
    return f"The tables are: {opened.table_names_text}."


def _column_mend(opened: OpenDatabase, name: str, sql: str) -> str:
    """Prefer the very name in any table, and then a near one in a table that the query reads."""
    tables, writer = opened.tables.values(), SchemaWriter(opened.database.engine)
    words = set(re.findall(r"\w+", _STRING_OR_QUALIFIER.sub(" ", sql.lower())))
    read = [table for table in tables if words.issuperset(re.findall(r"\w+", table.name.lower()))]
    same = ((t, c) for t in (*read, *tables) for c in t.columns if c.name.lower() == name.lower())
    nearest = next(same, None)
    if nearest is None and name in _COMPARED_WITH.findall(sql):
        return "Text goes in single quotes."
    if nearest := nearest or nearest_column(name, read) or nearest_column(name, tables):
        table, column = nearest
        join = "" if table in read else f" Select from {writer.names([table.name])}, or join it."
        # A table that has an alias no longer answers to its own name.
        alias = re.search(_ALIAS.format(table=re.escape(table.name)), sql, re.I | re.VERBOSE)
        qualifier = alias[1] if alias else writer.names([table.name])
        return f"The nearest name is {qualifier}.{writer.names([column.name])}.{join}"
    return " ".join(
        f"{writer.names([table.name])} has: {writer.names(c.name for c in table.columns)}."
        for table in read
    )
