"""Names and values as standard SQL, which every engine reads."""

import math
from collections.abc import Iterable

from sql_env.server.engines.result import Value


def quote(name: str) -> str:
    """Quote a name for our own queries. `Engine.name_text` gives the form that people read."""
    return '"' + name.replace('"', '""') + '"'


def quote_all(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def sql_literal(value: Value) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"
    return "NULL" if value is None else repr(value)
