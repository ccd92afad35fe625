"""Golds that are only results, as most of Spider 2.0's are, and the columns of a gold that count.

A result becomes a query that spells out its rows, so that it is stored and shown as any gold is.
"""

import re

from sql_env.server.engines.lexer import sql_literal
from sql_env.server.tasks.records import as_list

_NUMERAL = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+][0-9]+)?")
_POSITION = re.compile(r"([0-9]{1,4})(?:\.0)?")


def column_lists(value: object, count: int) -> list[list[int]] | None:
    """Read `condition_cols` as a list for each of `count` results, or None if it is no such thing.

    It is one list for all results, or a list of lists. An empty one means that every column counts.
    """
    items = [each for each in _items(value) if each is not None]
    is_nested = items and all(type(each) is list for each in items)
    lists = [_items(each) for each in items] if is_nested else [items]
    found = [[_POSITION.fullmatch(str(each).strip()) for each in own] for own in lists]
    if not all(map(all, found)):
        return None
    positions = [list(dict.fromkeys(int(each[1]) for each in own if each)) for own in found]
    return positions * count if len(positions) == 1 else positions + [[]] * (count - len(positions))


def result_golds(results: object, condition_cols: object) -> list[str]:
    """Spell out the columns that count of each result, a list of rows. Raises ValueError."""
    tables = _items(results)
    if (wanted := column_lists(condition_cols, len(tables))) is None:
        raise ValueError("'condition_cols' must list positions of the gold's columns, from 0")
    return list(dict.fromkeys(map(_spelled_out, tables, wanted)))


def _spelled_out(table: object, positions: list[int]) -> str:
    rows = [as_list(row) or [] for row in _items(table)]
    if type(table) is not list or not all(row and len(row) == len(rows[0]) for row in rows):
        raise ValueError(
            "'gold_result' must be a list of results, each a list of rows of one width"
        )
    if not rows:
        return "SELECT NULL LIMIT 0"
    if max(positions, default=0) >= len(rows[0]):
        raise ValueError("'condition_cols' names a column that its gold lacks")
    kept = ([row[n] for n in positions] or row for row in rows)
    return "VALUES " + ", ".join(f"({', '.join(map(_literal, row))})" for row in kept)


def _literal(cell: object) -> str:
    text = "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell)
    return text if _NUMERAL.fullmatch(text) else sql_literal(text or None)


def _items(value: object) -> list[object]:
    """Return a list's items, or the one value that stands in its place."""
    listed = as_list(value)
    return [value] * (value not in (None, "")) if listed is None else listed
