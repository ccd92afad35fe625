"""Stand-ins: made-up values that replace secrets, and are equal exactly where the secrets are.

A secret may have been copied into other columns, so this module also finds flows: the pairs of a
column and another that a formula, a view or a trigger makes from it.

Stand-ins differ at each import. Short ones are remembered until it ends, which takes memory.
"""

import hashlib
import json
import math
import os
import re
import string
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from itertools import count, pairwise, product
from typing import Any, TypeVar

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import SqlglotError

from sql_env.server.engines.lexer import sql_literal
from sql_env.server.engines.schema import ColumnRef, Table

T = TypeVar("T")

_NUMBER = re.compile(r"(-?)(0|[1-9][0-9]{0,39})(?:(\.[0-9]{0,39}[1-9])(0*)|(\.0+))?")
_DAY = re.compile(r"(\d{4}-\d\d-\d\d)(?:([ T])(\d\d:\d\d.*))?")
_TIME = re.compile(r"((?:[01]\d|2[0-3])(?::[0-5]\d){1,2})((?:\.\d+)?(?:Z|[-+][\d:]+)?)")
_DIGITS = re.compile(r"[-+(]?[0-9][-0-9 ./()]*")
_HEX = re.compile(r"[0-9a-f]{8}[-0-9a-f]*")
_LITERAL = re.compile(r"'((?:[^']|'')*)'|\b(\d{1,40})\b")
_QUOTED = re.compile(r"'((?:[^']|'')*)'(::reg)?")
_WILDCARD = re.compile(r"\\[dws]|\[.*?\]|\{.*?\}|\.[*+]|[%*?+^()|]|\$$")
_LONG = 32
"""Stand-ins of this length never meet by chance, so they need not be remembered."""

Flow = tuple[ColumnRef, ColumnRef]
"""A column, and another that is made from it."""
Chooser = Callable[[Sequence[Table], Collection[Flow]], set[ColumnRef]]
"""Picks the columns to hide."""

_WRITE = re.compile(
    r"""\b(?:INSERT\s+(?:OR\s+\w+\s+)?|REPLACE\s+)(?P<insert>INTO\b(?:'[^']*'|[^';])*)
    | \bUPDATE\s+(?P<update>\S+\s+SET\b(?:'[^']*'|[^';])*)
    | (?:;|\b(?:BEGIN|THEN|ELSE))\s*NEW\.(?P<column>\S+?)\s*:?=(?P<value>(?:'[^']*'|[^';])*)""",
    re.IGNORECASE | re.VERBOSE,
)
_DEPTHS = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
_ROWS = ("old", "new")


class StandIns:
    """Makes each stand-in from its value and from a random key that is never stored.

    One has the value's type, length and broad form, and nothing finer: the places of a hash's
    capitals or digits would be enough to confirm a guess.
    """

    def __init__(self, checks: Iterable[str]) -> None:
        """What the CHECK constraints `checks` spell out is no secret, and still holds."""
        self._key = os.urandom(32)
        self._taken: dict[object, object] = {}
        found = [_LITERAL.findall(check) for check in checks]
        self._lists = [[text.replace("''", "'") for text, _ in each if text] for each in found]
        bounds = {int(number) for each in found for _, number in each if number}
        sizes = {0, 2**15, 2**31, 2**63, *(10**digits for digits in range(41))}
        self._edges = sorted(sizes | bounds | {bound + 1 for bound in bounds})
        pieces = {piece for each in self._lists for text in each for piece in _WILDCARD.split(text)}
        spelt = sorted({piece.replace("\\", "").lower() for piece in pieces} - {""}, key=len)
        self._spelt = "|".join(map(_where_kept, reversed(spelt))) or "$"

    def __call__(self, value: Any) -> Any:
        match value:
            case bool():
                return self.among(value, (False, True))
            case int():
                return int(self._text(str(value)))
            case float() if math.isfinite(value):
                return float(self._text(format(Decimal(repr(value)), "f")))
            case bytes():
                return self._unique(value, lambda noise, _: noise[: len(value)])
            case str():
                text = value.rstrip(" ")  # CHAR(n) pads with spaces, which equality ignores.
                return (text and self._text(text)) + value[len(text) :]
            case list():
                return [self(item) for item in value]
            case dict():
                return {name: self(item) for name, item in value.items()}
        return value

    def among(self, value: T, labels: Sequence[T]) -> T:
        """Shuffle the values of a column that may hold only `labels`."""
        distinct = list(dict.fromkeys(labels))
        shuffled = sorted(distinct, key=lambda label: self._noise(label, 0))
        return shuffled[distinct.index(value)]

    def in_formula(self, sql: str) -> str:
        """Replace the quoted texts in an expression, but for the name of a sequence."""
        return _QUOTED.sub(
            lambda found: found[0] if found[2] else sql_literal(self(found[1].replace("''", "'"))),
            sql,
        )

    def address(self, text: str) -> str:
        return self._unique(("ip", text), lambda noise, _: ".".join(map(str, noise[:4])))

    def _text(self, text: str) -> str:
        for labels in self._lists:
            if text in labels:
                return self.among(text, labels)
        if number := _NUMBER.fullmatch(text):
            sign, whole, fraction, zeros, only_zeros = number.groups("")
            return sign + self._number(whole, fraction) + zeros + only_zeros
        if day := _DAY.fullmatch(text):
            return self._unique(day[1], _day) + (day[2] + self._text(day[3]) if day[3] else "")
        if time := _TIME.fullmatch(text):
            return self._unique(time[1], lambda noise, _: _time(noise)[: len(time[1])]) + time[2]
        if text[0] in "[{":
            with suppress(ValueError, RecursionError):
                return json.dumps(self(json.loads(text)))
        return self._word(text)

    def _number(self, whole: str, fraction: str) -> str:
        """Keep a number between the same edges, so that it fits the same types and bounds."""
        place = bisect_right(self._edges, int(whole))
        low, high = self._edges[place - 1 : place + 1]

        def draw(noise: bytes, _: int) -> str:
            digits = "".join(str(byte % 10) for byte in noise[32 : 30 + len(fraction)])
            ending = f".{digits}{1 + noise[31] % 9}" if fraction else ""
            return f"{low + int.from_bytes(noise[:31]) % (high - low)}{ending}"

        return self._unique(whole + fraction, draw)

    def _word(self, text: str) -> str:
        """Texts that differ only in case get stand-ins that do, as a column may ignore case."""
        lower = "".join(letter.lower()[0] for letter in text)
        alphabet, kept = string.ascii_lowercase, self._spelt
        if _DIGITS.fullmatch(lower):
            alphabet, kept = string.digits, "^-?0|[^0-9]"
        elif _HEX.fullmatch(lower):
            alphabet, kept = string.hexdigits[:16], "-"
        spans = [found.span() for found in re.finditer(kept, lower)]

        def draw(noise: bytes, attempt: int) -> str:
            # Short words of all scripts outnumber those of 26 letters, so some must grow.
            size = len(lower) + attempt // 1000 * alphabet.isalpha()
            letters = [alphabet[byte % len(alphabet)] for byte in noise[:size]]
            if alphabet is string.digits:  # A leading zero is kept, so no other number gets one.
                letters[lower.startswith("-")] = str(1 + noise[-1] % 9)
            elif not alphabet.isalpha():  # Digits alone have no capitals, and read as a number.
                letters[0] = "abcdef"[noise[-1] % 6]
            for start, end in spans:
                letters[start:end] = lower[start:end]
            return "".join(letters)

        def recase(noise: bytes, attempt: int) -> str:
            letters = [
                letter.upper() if byte % 2 or (text.isupper() and not attempt) else letter
                for letter, byte in zip(word + "x" * (attempt // 1000), noise, strict=False)
            ]
            for start, end in spans if attempt < 100 else ():
                letters[start:end] = text[start:end]
            return "".join(letters)

        word = self._unique(lower, draw)
        return word if text == lower else self._unique(text, recase)

    def _unique(self, value: Any, draw: Callable[[bytes, int], T]) -> T:
        """Draw until the stand-in is no other value's. The same value retraces the same draws."""
        drawn = (draw(self._noise(value, attempt), attempt) for attempt in count())
        if len(value) >= _LONG:
            return next(drawn)
        return next(each for each in drawn if self._taken.setdefault(each, value) == value)

    def _noise(self, value: object, attempt: int) -> bytes:
        text = ascii((value, attempt)).encode()
        return hashlib.shake_256(self._key + text).digest(len(text) + _LONG)


def _where_kept(piece: str) -> str:
    """Return a pattern for a piece of a constraint's text: a mark anywhere, a word at an end."""
    escaped = re.escape(piece)
    return f"^{escaped}|{escaped}$" if any(map(str.isalnum, piece)) else escaped


def _day(noise: bytes, attempt: int) -> str:
    days = int.from_bytes(noise[:8]) % (20_000 + attempt)
    return str(date(1970, 1, 1) + timedelta(days))


def _time(noise: bytes) -> str:
    return f"{noise[0] % 24:02}:{noise[1] % 60:02}:{noise[2] % 60:02}"


def table_flows(name: str, sql: str, dialect: str) -> Iterator[Flow]:
    """Read a CREATE TABLE for its generated columns. It goes by tokens, as few would parse."""
    depth, column, is_formula = 0, "", False
    with suppress(SqlglotError):
        for before, token in pairwise(sqlglot.tokenize(sql, dialect)):
            depth += _DEPTHS.get(before.token_type, 0)
            if depth == 1 and before.token_type in (TokenType.L_PAREN, TokenType.COMMA):
                column, is_formula = token.text.lower(), False
            elif depth == 1 and before.token_type != TokenType.ALIAS:
                is_formula = token.token_type == TokenType.ALIAS
            elif depth > 1 and is_formula:
                yield (name.lower(), token.text.lower()), (name.lower(), column)


def query_flows(name: str, sql: str, dialect: str) -> Iterator[Flow]:
    """Read a view's definition, or a query that gives some columns of the table `name`."""
    with suppress(SqlglotError):
        tree = sqlglot.parse_one(sql, dialect=dialect)
        tables = {name.lower(), *(table.name.lower() for table in tree.find_all(exp.Table))}
        for value in (each for select in tree.find_all(exp.Select) for each in select.expressions):
            for table, column in product(tables, _copied(value)):
                yield (table, column.name.lower()), (name.lower(), value.alias_or_name.lower())


def trigger_flows(
    table: str, body: str, dialect: str, columns_of: Callable[[str], Sequence[str]]
) -> Iterator[Flow]:
    """Read a trigger on `table` for the columns into which it writes OLD or NEW."""
    for found in _WRITE.finditer(body):
        if found["column"]:
            sql = f"UPDATE {exp.to_identifier(table, quoted=True)} SET {found['column']} = "
            sql += found["value"]
        else:
            sql = f"INSERT {found['insert']}" if found["insert"] else f"UPDATE {found['update']}"
        with suppress(SqlglotError):
            for target, value in _written(sqlglot.parse_one(sql, dialect=dialect), columns_of):
                for column in _copied(value):
                    name, row = column.name.lower(), column.table.lower()
                    is_whole_row = name in _ROWS or (name == "*" and row in _ROWS)
                    for each in columns_of(table) if is_whole_row else [name] * (row in _ROWS):
                        yield (table.lower(), each.lower()), target


def _written(
    write: exp.Expr, columns_of: Callable[[str], Sequence[str]]
) -> Iterator[tuple[ColumnRef, exp.Expr]]:
    """Yield each column that an INSERT or an UPDATE fills, with its value."""
    if not isinstance(write, exp.Insert | exp.Update):
        return
    table = write.this.this.name if isinstance(write.this, exp.Schema) else write.this.name
    if isinstance(write, exp.Update):
        pairs = [(each.this.name, each.expression) for each in write.expressions if each.expression]
    else:
        names = [each.name for each in write.this.expressions] or columns_of(table)
        rows = write.find_all(exp.Tuple, exp.Select)
        pairs = [pair for row in rows for pair in zip(names, row.expressions, strict=False)]
    for name, value in pairs:
        yield (table.lower(), name.lower()), value


def _copied(value: exp.Expr) -> Iterator[exp.Column]:
    """Yield the columns that an expression shows. To count or test one is not to show it."""
    parts = value.walk(prune=lambda part: isinstance(part, exp.Count | exp.Predicate))
    return (part for part in parts if isinstance(part, exp.Column))
