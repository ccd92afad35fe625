"""Names and values, written as SQL."""

from collections.abc import Iterable
from functools import cache

from sqlglot import exp

from sql_env.server.engines.quoting import quote, sql_literal
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import Value
from sql_env.server.engines.syntax import parse


@cache
def identifier(name: str) -> str:
    """The engine's spelling, unless the grader's parser takes that for a keyword, as `offset`."""
    bare = DEFAULT_ENGINE.name_text(name)
    probe = "SELECT {0}, MAX({0}) FROM {0} t JOIN {0} u ON u.{0} = 1 WHERE {0} > 1 GROUP BY {0}"
    tree = parse(probe.format(bare), DEFAULT_ENGINE)
    is_understood = tree and [column.name for column in tree.find_all(exp.Column)] == [name] * 5
    return bare if is_understood else quote(name)


def literal(value: Value) -> str:
    return sql_literal(int(value) if isinstance(value, float) and value.is_integer() else value)


def unused_name(name: str, taken: Iterable[str]) -> str:
    """An alias that no column would hide: SQLite settles a clash silently."""
    lowered = {other.lower() for other in taken}
    while name in lowered:
        name += "_"
    return name
