"""Cuts a script into statements as psql does, and decides which are sent to the server.

The server refuses a write or a locked function by itself. But any role may COMMIT, SET, LISTEN or
PREPARE, so those are stopped here, by their first word.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sql_env.server.engines.lexer import PSQL
from sql_env.server.engines.result import NO_QUERY, NO_WRITE, ONLY_ROWS, READ_ONLY, QueryError

Lines = Iterator[tuple[int, str]]
"""Numbered lines. A reader may take some between two statements, as the rows of a COPY."""

_BLOCK_WORD = re.compile(r"\b(?:begin\s+atomic|case|end)\b", re.IGNORECASE)
_PLAIN_START = re.compile(r"[ \t\r\n]*(?=[(A-Za-z])")
_VERB = re.compile(r"\(|\\?[\w$]*")

_READS = frozenset({"select", "with", "values", "table", "("})
_WRITES = frozenset({"insert", "update", "delete", "merge"})
# The words that start PostgreSQL's other statements. Any word but these is a syntax error.
_COMMANDS = """abort alter analyse analyze begin call checkpoint close cluster comment commit copy
create deallocate declare discard do drop end execute explain fetch grant import listen load lock
move notify prepare reassign refresh reindex release reset revoke rollback savepoint security set
show start truncate unlisten vacuum"""
_KNOWN = _WRITES | frozenset(_COMMANDS.split())
_WRITE_WORD = re.compile(r"[()] ?(insert into|update|delete from|merge into)\b")
# A script is often wrapped in these, which ask for what is so already.
_WRAPPER = re.compile(r"(begin|commit|end)( transaction| work)?|start transaction")


class Statement(NamedTuple):
    """One statement or one of psql's backslash commands, from its first word on."""

    line: int
    text: str
    code: str
    """The text in lower case, without its comments, and with `_` for all that is quoted."""
    is_cut: bool = False
    """The script ended inside a quote or a comment."""

    @property
    def verb(self) -> str:
        return _first_word(self.text)


def as_query(sql: str) -> bytes:
    """Encode a query. Raises QueryError unless it starts as a query does."""
    text = _from_first_word(sql)
    if not text:
        raise QueryError("sql", NO_QUERY)
    if _first_word(text) not in _READS:
        raise _refusal(text, READ_ONLY)
    return _encoded(text)


def as_writes(sql: str) -> list[bytes]:
    """Split and encode a write. Raises QueryError unless it only reads and writes rows."""
    statements = [each for each in statements_in(sql) if not _WRAPPER.fullmatch(each.code)]
    for statement in statements:
        if statement.verb not in _READS and statement.verb not in _WRITES:
            raise _refusal(statement.text, ONLY_ROWS)
    if not any(each.verb in _WRITES or _WRITE_WORD.search(each.code) for each in statements):
        raise QueryError("forbidden", NO_WRITE)
    return [_encoded(statement.text) for statement in statements]


def statements_in(script: str) -> Iterator[Statement]:
    return read_statements(enumerate([script], 1))


def read_statements(lines: Lines) -> Iterator[Statement]:
    """Yield each statement as soon as its semicolon is read."""
    draft, kind = _Draft(), "code"
    for number, kind, piece in PSQL.scan(lines):
        if kind == "command":
            yield Statement(number, piece, piece.lower())
        elif kind != "code":
            draft.add(number, piece, "_" if kind == "quoted" else " ")
        else:
            *ended, rest = piece.split(";")
            for part in ended:
                draft.add(number, part, part)
                if draft.is_open():
                    draft.add(number, ";", ";")
                else:
                    yield from draft.finished()
                    draft = _Draft()
            draft.add(number, rest, rest)
    yield from draft.finished(is_cut=kind == "unclosed")


class _Draft:
    """A statement that is being read."""

    def __init__(self) -> None:
        self._line = self._parentheses = self._blocks = 0
        self._text: list[str] = []
        self._code: list[str] = []

    def add(self, line: int, text: str, code: str) -> None:
        if not self._text:
            if not code.strip():
                return
            self._line, text, code = line, text.lstrip(), code.lstrip()
        self._text.append(text)
        self._code.append(code)
        self._parentheses += code.count("(") - code.count(")")
        for word in map(str.lower, _BLOCK_WORD.findall(code)):
            if self._blocks or word.startswith("begin"):
                self._blocks += -1 if word == "end" else 1

    def is_open(self) -> bool:
        """A rule's actions and a function's BEGIN ATOMIC body hold semicolons of their own."""
        return self._parentheses > 0 or self._blocks > 0

    def finished(self, *, is_cut: bool = False) -> Iterator[Statement]:
        if self._text:
            code = " ".join("".join(self._code).lower().split())
            yield Statement(self._line, "".join(self._text), code, is_cut)


def _first_word(text: str) -> str:
    found = _VERB.match(text)
    return found[0].lower() if found else ""


def _from_first_word(sql: str) -> str:
    """Drop the comments before a text, so that the server sees the first word that we do."""
    if plain := _PLAIN_START.match(sql):
        return sql[plain.end() :]
    return ";".join(statement.text + "\n" for statement in statements_in(sql))


def _refusal(text: str, reason: str) -> QueryError:
    if (verb := _first_word(text)) in ("explain", "show"):
        return QueryError("forbidden", f"{verb.upper()} is not available.")
    if verb in _KNOWN:
        return QueryError("forbidden", reason)
    return QueryError("sql", f'syntax error at or near "{text[: len(verb) or 1]}"')


def _encoded(text: str) -> bytes:
    if "\0" in text:  # libpq would send only what comes before it.
        raise QueryError("sql", "null character in query")
    return text.encode(errors="replace")
