"""Read the plain queries of a log: a file of statements, or a table that a server exported."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from sql_env.datatools.generate.generator import LITERAL, in_turn
from sql_env.errors import DataError
from sql_env.server.engines.lexer import ANY_DIALECT, code_of, masked, statements_in, verb_of
from sql_env.server.engines.profile import plain_name
from sql_env.server.files import read_lines
from sql_env.server.tasks.records import JSON_SUFFIXES, read_records

MAX_LOG_BYTES = 100_000_000
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES)
_QUERY_COLUMNS = (
    "querytext", "querysampletext", "sqltext", "statementtext", "query", "sql", "statement",
    "argument", "message", "text",
)  # fmt: skip
# PostgreSQL's own log has words before each statement.
_LOG_PREFIX = re.compile(r"^(?:duration: [\d.]+ ms\s+)?(?:statement|execute [^:\s]+): ")
_PARAMETER = re.compile(r"\$\d|\?(?![|&]|\s*x)|(?<![:\w\]]):[A-Za-z]|%s\b|%\(\w+\)s")
_STARTS_A_STATEMENT = re.compile(
    r"(select|with|insert|update|delete|create|alter|drop|set|show|begin|commit|explain)\b", re.I
)


def read_queries(path: Path, dropped: Counter[str]) -> list[str]:
    """List a log's queries, and count in `dropped` what is passed over.

    A log repeats a few queries with other constants, so each such group gives one in turn.
    """
    if path.stat().st_size > MAX_LOG_BYTES:
        raise DataError(f"{path} is over {MAX_LOG_BYTES // 10**6} MB. Give a part of it")
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    is_table = path.suffix.lower() in _TABLE_SUFFIXES
    for sql in _from_table(path) if is_table else _from_text(path):
        spelling = " ".join(sql.split())
        if verb_of(sql) != "select":
            dropped["not a plain query"] += 1
        elif _PARAMETER.search(masked(sql)):
            dropped["with parameters in place of values"] += 1
        elif spelling in (group := groups[LITERAL.sub("?", spelling).lower()]):
            dropped["repeated in the log"] += 1
        else:
            group[spelling] = sql
    if not groups:
        found = ", ".join(f"{count} {cause}" for cause, count in dropped.items()) or "it is empty"
        raise DataError(f"{path} holds no query to ask about: {found}")
    return list(in_turn(iter(group.values()) for group in groups.values()))


def _from_table(path: Path) -> Iterator[str]:
    for record in read_records(path):
        cells = dict(zip(map(plain_name, record.names), record.values, strict=True))
        name = next((name for name in _QUERY_COLUMNS if name in cells), None)
        if name is None:
            raise DataError(
                f"{path} has no column of queries among {', '.join(record.names[:10])[:200]}. "
                "Give it a header in which that column is `query`"
            )
        yield from statements_in(_LOG_PREFIX.sub("", str(cells[name] or "").strip()))


def _from_text(path: Path) -> list[str]:
    """Split at semicolons. Where there is none, a statement takes a line, or else a paragraph."""
    lines, opened = list(read_lines(path)), 0
    for number, kind, _ in ANY_DIALECT.scan(enumerate(lines, start=1)):
        if kind == "unclosed":
            raise DataError(
                f"{path}: a quote or comment on line {opened} or before is never closed"
            )
        opened = number if kind == "code" else opened
    text = "".join(lines)
    if len(statements := statements_in(text)) != 1:
        return statements
    code = [line for line in map(str.strip, map(code_of, lines)) if line]
    parts = lines if all(map(_STARTS_A_STATEMENT.match, code)) else re.split(r"\n\s*\n", text)
    statements_by_part = [sql for part in parts for sql in statements_in(part)]
    is_split = all(_STARTS_A_STATEMENT.match(code_of(sql).strip()) for sql in statements_by_part)
    is_closed = ";" in masked(text) and parts is not lines
    return statements_by_part if is_split and not is_closed else statements
