"""Advice on an engine's error: which name it did not find, or this dialect's way to say a thing."""

import re
from typing import NamedTuple

from sql_env.server.engines.contract import Engine
from sql_env.server.engines.lexer import tokens_in
from sql_env.vocabulary import EngineName


class UnknownName(NamedTuple):
    """A name that an engine did not find, without its quotes and its table's name."""

    kind: str
    """`column`, `table` or `function`."""
    name: str


_LONGEST_MESSAGE = 1000  # A message quotes the query, and the next pattern's time is quadratic.
_UNKNOWN_NAME = re.compile(
    r"""no[ ]such[ ](?P<kind>column|table|function):[ ](?P<name>.+?)(?:[ ]-[ ]should[ ]this.*)?$
      | table[ ].+[ ]has[ ]no[ ](?P<kind2>column)[ ]named[ ](?P<name2>.+)
      | (?P<kind3>column|relation|function)[ ](?P<name3>.+?)
        (?:\(.*\)|[ ]of[ ]relation[ ].+)?[ ]does[ ]not[ ]exist""",
    re.VERBOSE,
)
_NOT_ITS_SYNTAX = re.compile("(?i)syntax error|unrecognized token|exist: `|column: interval$")
_CALL_WITH_A_UNIT = re.compile(r"(?i)\b(date_?(?:add|diff|part)|timestampdiff)\s*+\(\s*+(\w++)")
_DATE_PARTS = {"year": "Y", "month": "m", "day": "d", "hour": "H", "minute": "M", "second": "S"}

_QUARTER = "(strftime('%m', d) + 2) / 3"
_YEAR = "CAST(strftime('%Y', d) AS INTEGER)"
_EXTRACT = "EXTRACT({} FROM CAST(d AS timestamp))"  # A date may be stored as text.
_DAYS_LATER = "date(d, '+7 days')"

FUNCTIONS: dict[EngineName, dict[str, str]] = {
    "sqlite": {
        **{part: f"CAST(strftime('%{f}', d) AS INTEGER)" for part, f in _DATE_PARTS.items()},
        "quarter": _QUARTER,
        "week weekofyear": "CAST(strftime('%W', d) AS INTEGER)",
        "dayofweek weekday": "CAST(strftime('%w', d) AS INTEGER)",
        "date_part datepart": _YEAR,
        "date_format to_char": "strftime('%Y-%m', d)",
        "date_trunc": "date(d, 'start of month')",
        "to_date str_to_date": "date(d)",
        "now getdate sysdate": "datetime('now')",
        "curdate today": "date('now')",
        "datediff date_diff timestampdiff age": "julianday(d) - julianday(e)",
        "dateadd date_add adddate date_sub": _DAYS_LATER,
        "len char_length character_length": "length(s)",
        "charindex locate strpos position": "instr(s, 'a')",
        "mid": "substr(s, 2, 3)",
        "ucase": "upper(s)",
        "lcase": "lower(s)",
        "left": "substr(s, 1, 3)",
        "right": "substr(s, -3)",
        "nvl": "coalesce(x, 0)",
        "greatest": "max(x, y)",
        "least": "min(x, y)",
        "average mean": "avg(x)",
        "array_agg listagg": "group_concat(s, ', ')",
        "to_number convert": "CAST(s AS REAL)",
        "stddev stddev_pop std stdev": "sqrt(avg(x * x) - avg(x) * avg(x))",
    },
    "postgres": {
        **{part: _EXTRACT.format(part.upper()) for part in (*_DATE_PARTS, "quarter", "week")},
        "dayofweek weekday": _EXTRACT.format("DOW"),
        "extract date_part datepart": _EXTRACT.format("YEAR"),
        "strftime date_format": "to_char(CAST(d AS date), 'YYYY-MM')",
        "str_to_date": "to_date(d, 'YYYY-MM-DD')",
        "datetime getdate sysdate": "now()",
        "curdate today": "current_date",
        "julianday datediff date_diff timestampdiff": "CAST(d AS date) - CAST(e AS date)",
        "date dateadd date_add adddate date_sub": "CAST(d AS date) + INTERVAL '7 days'",
        "len": "length(s)",
        "instr charindex locate": "strpos(s, 'a')",
        "mid": "substr(s, 2, 3)",
        "ucase": "upper(s)",
        "lcase": "lower(s)",
        "ifnull isnull nvl": "coalesce(x, 0)",
        "if iif": "CASE WHEN x > 0 THEN 1 ELSE 0 END",
        "average mean": "avg(x)",
        "total": "sum(x)",
        "group_concat listagg": "string_agg(s, ', ')",
        "round": "round(CAST(x AS numeric), 2)",
        "median": "percentile_cont(0.5) WITHIN GROUP (ORDER BY x)",
    },
}
"""By the names of functions that an engine lacks, or lacks for some types: what it has instead."""

_LIMIT = "ORDER BY x LIMIT 5"
SYNTAX: dict[EngineName, dict[str, str]] = {
    "sqlite": {
        r"select (?:distinct )?top \(?\s?\d|fetch (?:first|next)\b": _LIMIT,
        r"extract \( quarter": _QUARTER,
        **{rf"extract \( {p}": FUNCTIONS["sqlite"][p] for p in _DATE_PARTS},
        r"interval (?:\d|')": _DAYS_LATER,
        r"ilike\b": "s LIKE 'a%'",
        r": :": "CAST(s AS REAL)",
        r"isnull \(": "coalesce(x, 0)",
        r"separator '": "group_concat(s, ', ')",
        r"[<>=]+ (?:all|any) \(": "x > (SELECT max(y) FROM t)",
    },
    "postgres": {
        r"select (?:distinct )?top \(?\s?\d": _LIMIT,
        r"limit \d+ , \d": f"{_LIMIT} OFFSET 10",
        r"interval \d": "CAST(d AS date) + INTERVAL '7 days'",
        r"separator '": "string_agg(s, ', ')",
        r"`": '"x"',
    },
}
"""By a pattern for another dialect's syntax, in lower case with spaced tokens: this one's way."""


def unknown_name(message: str) -> UnknownName | None:
    """Read which column, table or function an error says is not there."""
    if len(message) > _LONGEST_MESSAGE or (found := _UNKNOWN_NAME.match(message)) is None:
        return None
    kind, name = filter(None, found.groups())
    return UnknownName(kind.replace("relation", "table"), name.rpartition(".")[2].strip('"'))


def dialect_advice(engine: Engine, sql: str, message: str) -> str | None:
    """Show this engine's way, if a query failed for using another dialect's."""
    way = None
    if _NOT_ITS_SYNTAX.search(message):
        way = _way_to_say(engine, sql)
    elif unknown := unknown_name(message):
        way = _way_to_call(engine, _function_at_fault(unknown, sql))
    return way and f"In {engine.name}, write it like this: {way}"


def _function_at_fault(unknown: UnknownName, sql: str) -> str:
    """In `DATEDIFF(day, a, b)`, an engine may first miss the column `day`."""
    if unknown.kind == "function":
        return unknown.name
    call = _CALL_WITH_A_UNIT.search(sql)
    return call[1] if call and call[2].lower() == unknown.name.lower() else ""


def _way_to_call(engine: Engine, function: str) -> str | None:
    ways = FUNCTIONS[engine.dialect].items()
    return next((way for names, way in ways if function.lower() in names.split()), None)


def _way_to_say(engine: Engine, sql: str) -> str | None:
    # Only the first character of a quoted text is kept, so that no pattern matches inside one.
    tokens = (token[0] if token[0] in "'\"`[" else token for token in tokens_in(sql))
    code, ways = " ".join(tokens).lower(), SYNTAX[engine.dialect].items()
    return next((way for pattern, way in ways if re.search(f"(?:^| )(?:{pattern})", code)), None)
