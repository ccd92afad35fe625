"""Keeps a misspelt name in double quotes from running as a string.

SQLite takes `"company"` for a string if no column has that name. Spider needs that for values, as
in `country = "USA"`. Anywhere else the quotes are changed to backticks, which only hold names.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from sql_env.server.engines.lexer import SQLITE, quote

_EQUALITIES = frozenset({"=", "==", "!=", "<>"})
_RANGES = frozenset({"<", "<=", ">", ">=", "between"})
_BEFORE_A_VALUE = _EQUALITIES | _RANGES | {">>", "like", "glob", "regexp", "match"}
_BEFORE_A_VALUE |= {"is", "escape", "then", "else", "values", "in"}
_BEFORE_A_NAME = frozenset({"and", "or", "when", "case"})
_CLAUSES = frozenset({"select", "from", "join", "on", "where", "by", "having", "set", "returning"})
_ARITHMETIC = frozenset("+-*/%")
# The first argument of any other function is a column, unless the whole call is a value.
_TAKE_TEXT = frozenset({"printf", "format", "concat_ws", "json_object", "json_array", "instr"})
_TAKE_TIME = frozenset({"date", "time", "datetime", "julianday", "strftime", "unixepoch"})
_TIME_WORD = re.compile(
    r'"(now|start of \w+|weekday \d|unixepoch|julianday|auto|localtime|utc|subsec|ceiling|floor)"'
)
_AGGREGATES = frozenset({"count", "sum", "total", "avg", "min", "max", "group_concat"})
_CONSTANTS = ("true", "false", "null", "current_date", "current_time", "current_timestamp")
_BACKTICKED = re.compile("`((?:[^`]|``)*+)`")
_LIKE_A_NAME = re.compile(r'"[^\W\d](.*[\w)])?"', re.DOTALL)


@dataclass(slots=True)
class _Level:
    """The state within one pair of parentheses."""

    is_value: bool = False
    """Whether the operand that is being read stands where a value may."""
    lists_values: bool = False
    """Whether an operand after a comma stands where a value may."""
    function: str = ""
    is_in_between: bool = False


@lru_cache(maxsize=1)  # A query is asked about again for each hidden variant.
def with_strict_names(sql: str) -> str:
    """Put backticks in place of the double quotes that cannot be meant as a string."""
    found = list(SQLITE.tokens(sql))
    words = ["", "", *(token.lower() for _, token in found), "", "", ""]
    levels, end = [_Level()], 0
    pieces: list[str] = []
    for at, (start, token) in enumerate(found, 2):
        word, level = words[at], levels[-1]
        if word[0] != '"':
            _read(word, words[at - 2 : at], levels)
        elif _is_closed(word) and not _is_value(words[at - 1 : at + 4], level):
            pieces += sql[end:start], _in_backticks(token)
            end = start + len(token)
    return "".join([*pieces, sql[end:]])


def as_written(text: str, sql: str) -> str:
    """Give a column's name, or an error's message, the quotes that the query had."""

    def restored(found: re.Match[str]) -> str:
        quoted = quote(found[1].replace("``", "`"))
        return quoted if quoted in sql else found[0]

    return _BACKTICKED.sub(restored, text)


def _is_closed(word: str) -> bool:
    return word.count('"') % 2 == 0


def _in_backticks(token: str) -> str:
    return "`" + token[1:-1].replace('""', '"').replace("`", "``") + "`"


def _read(word: str, before: list[str], levels: list[_Level]) -> None:
    level = levels[-1]
    if word == "(":
        levels.append(_opened(before, level))
    elif word == ")" and len(levels) > 1:
        levels.pop()
    elif word == ",":
        level.is_value = level.lists_values
    elif word == "and" and level.is_in_between:
        level.is_in_between = False
    elif word in _BEFORE_A_VALUE:
        level.is_value = True
        level.is_in_between |= word == "between"
        level.lists_values |= word == "values"
    elif word in _BEFORE_A_NAME:
        level.is_value = False
    elif word in _CLAUSES and before[1] != "distinct":  # IS DISTINCT FROM is a comparison.
        levels[-1] = _Level()


def _opened(before: list[str], outer: _Level) -> _Level:
    earlier, name = before
    if name in _AGGREGATES:
        return _Level(False, name == "group_concat" or outer.is_value, name)
    is_table_function = earlier in ("from", "join") or name.startswith("pragma_")
    is_keyword = (
        name in _CLAUSES or name in _BEFORE_A_NAME or name in ("not", "using", "over", "as")
    )
    is_call = name.isidentifier() and not is_keyword and earlier != "into"
    is_value = outer.is_value or (is_call and (is_table_function or name in _TAKE_TEXT))
    return _Level(is_value, is_value or is_call, name)


def _is_value(words: list[str], level: _Level) -> bool:
    before, word, after, *rest = words
    is_like_a_name = bool(_LIKE_A_NAME.fullmatch(word))
    if level.function in _TAKE_TIME:
        return not is_like_a_name or bool(_TIME_WORD.fullmatch(word))
    if before in _ARITHMETIC or after in _ARITHMETIC:
        return level.is_value and not is_like_a_name
    if is_like_a_name and _wants_a_column(level.function, before, rest[0]):
        return False
    if level.is_value or (before, after) == ("when", "then"):
        return True
    if "||" in (before, after) or level.function == "concat":
        return not is_like_a_name
    # `"USA" = country` is `country = "USA"`.
    is_mirrored = after in _EQUALITIES or (after in _RANGES and not is_like_a_name)
    return (is_mirrored and _is_bare_name(rest[0])) or (after == "in" and _is_bare_name(rest[1]))


def _wants_a_column(function: str, before: str, next_argument: str) -> bool:
    """Say whether a string would make no sense in a place that could hold one."""
    if function in ("sum", "total", "avg"):
        return before in ("then", "else")
    if function in ("printf", "format"):
        return before == ","
    return function == "instr" and before == "(" and next_argument.startswith("'")


def _is_bare_name(word: str) -> bool:
    return word.isidentifier() and word not in (*_CONSTANTS, "select", "with", "values")
