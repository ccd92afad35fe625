"""SQL as text: splitting it into quotes, comments and code in linear time, and quoting.

Tokens, statements and verbs are all read from that split. Nothing is parsed, and no input is an
error: a quote or a comment that is never closed runs to the end of the text.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from sql_env.server.engines.result import Value

QUERY_VERBS = frozenset({"select", "values"})
WRITE_VERBS = frozenset({"insert", "replace", "update", "delete", "merge"})

Kind = Literal["code", "quoted", "comment", "command", "unclosed"]
"""A `command` is psql's, as `\\connect`. An empty `unclosed` ends a text that was cut short."""

# Each opener starts with a fixed character, which lets the search skip ahead quickly.
_STANDARD = r"""'|"|--|/\*"""
_NAMES = r"`|\["
_ESCAPE_STRING = r"'(?<=[eE]')(?<![\w$][eE]')(?P<escapes>)"
_DOLLAR_QUOTE = r"\$(?<![\w$]\$)(?:[^\W\d]\w*+)?\$"

_ESCAPED_REST = re.compile(r"(?:[^'\\]++|\\.|'')*+'", re.DOTALL)
_REST = {mark: re.compile(f"(?:[^{mark}]++|{mark}{mark})*+{mark}") for mark in "'\"`"}
_CLOSERS = {"[": "]", "/*": "*/"}
_KINDS: dict[str, Kind] = {"--": "comment", "/*": "comment", "\\": "command"}
_COMMENT_MARK = re.compile(r"/\*|\*/")
_TOKEN = re.compile(r"\w+|\|\||[<>=!]+|\S")
_WORD_OR_PARENTHESIS = re.compile(r"\w+|[()]")


class Lexer:
    """One dialect's rules for quotes and comments."""

    def __init__(self, *openers: str, line_ends: str = "\n", nests_comments: bool = False) -> None:
        self._opener = re.compile("|".join(openers))
        self._rest_of_line = re.compile(f"[^{line_ends}]*")
        self._nests_comments = nests_comments

    def scan(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Kind, str]]:
        """Yield each piece of some numbered lines, with its line's number and its kind.

        A line is read only when it is needed, and a piece never reaches past its line's end.
        """
        opener, depth = None, 0
        for number, line in lines:
            start = at = 0
            while start < len(line):
                if opener is None:
                    if (opener := self._opener.search(line, start)) is None:
                        yield number, "code", line[start:]
                        break
                    yield number, "code", line[start : opener.start()]
                    (start, at), depth = opener.span(), 1
                at, depth = self._close(opener, line, at, depth)
                yield number, _KINDS.get(opener[0], "quoted"), line[start:at]
                start, opener = at, opener if depth else None
        if opener:
            yield number, "unclosed", ""

    def pieces(self, text: str) -> Iterator[tuple[int, Kind, str]]:
        """Scan a whole text as one line, so that each quote and comment is one piece."""
        return self.scan([(1, text)])

    def tokens(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each word, operator and quoted text with its position, and skip the comments."""
        position = 0
        for _, kind, piece in self.pieces(text):
            if kind == "quoted":
                yield position, piece
            elif kind == "code":
                yield from ((position + each.start(), each[0]) for each in _TOKEN.finditer(piece))
            position += len(piece)

    def _close(self, opener: re.Match[str], line: str, at: int, depth: int) -> tuple[int, int]:
        """Find where an open piece ends in this line, and how many levels of it stay open."""
        mark = opener[0]
        rest = _ESCAPED_REST if opener.lastgroup else _REST.get(mark)
        if mark in ("--", "\\"):
            rest = self._rest_of_line
        if rest:
            found = rest.match(line, at)
            return (found.end(), 0) if found else (len(line), 1)
        if mark == "/*" and self._nests_comments:
            for found in _COMMENT_MARK.finditer(line, at):
                if not (depth := depth + (1 if found[0] == "/*" else -1)):
                    return found.end(), 0
            return len(line), depth
        closer = _CLOSERS.get(mark, mark)
        end = line.find(closer, at)
        return (end + len(closer), 0) if end >= 0 else (len(line), 1)


SQLITE = Lexer(_STANDARD, _NAMES)
PSQL = Lexer(_ESCAPE_STRING, _STANDARD, _DOLLAR_QUOTE, r"\\", line_ends="\r\n", nests_comments=True)
ANY_DIALECT = Lexer(_ESCAPE_STRING, _STANDARD, _DOLLAR_QUOTE, _NAMES)
"""Knows every engine's quotes. The functions below use it, as a gold's engine may be unknown."""


def masked(text: str) -> str:
    """Overwrite quoted text with `x` and comments with spaces, so that all keeps its position."""
    return "".join(
        piece if kind == "code" else ("x" if kind == "quoted" else " ") * len(piece)
        for _, kind, piece in ANY_DIALECT.pieces(text)
    )


def tokens_in(text: str) -> list[str]:
    """List a text's words, operators and quoted texts. Without positions, that is much quicker."""
    tokens = []
    for _, kind, piece in ANY_DIALECT.pieces(text):
        if kind == "quoted":
            tokens.append(piece)
        elif kind == "code":
            tokens += _TOKEN.findall(piece)
    return tokens


def code_of(text: str) -> str:
    """Put one space in place of each quoted text and each comment."""
    return " ".join([piece for _, kind, piece in ANY_DIALECT.pieces(text) if kind == "code"])


def statement_spans(mask: str) -> list[tuple[int, int]]:
    """Find where each statement starts and ends in a `masked` text, less its semicolon."""
    return [found.span() for found in re.finditer("[^;]+", mask) if found[0].strip()]


def statements_in(text: str) -> list[str]:
    """Split a text at its semicolons, and drop the parts that hold only comments."""
    return [text[start:end].strip() for start, end in statement_spans(masked(text))]


def verb_of(statement: str) -> str:
    """Return a statement's first word in lower case, or the first after its WITH clause."""
    tokens = _WORD_OR_PARENTHESIS.findall(masked(statement).lower())
    first = next((token for token in tokens if token != "("), "")
    if first != "with":
        return first
    depth, last = 0, ""
    for token in tokens[tokens.index("with") :]:
        if (depth, last) == (0, ")") and token in QUERY_VERBS | WRITE_VERBS:
            return str(token)
        depth, last = depth + (token == "(") - (token == ")"), token
    return "select"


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
