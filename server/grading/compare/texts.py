"""What the texts of a gold and an answer tell that their results cannot."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from sql_env.server.engines.lexer import tokens_in
from sql_env.server.engines.result import Value
from sql_env.server.grading.compare.values import MOST_PLACES

_MAY_ROUND = re.compile(r"round|cast|::|printf|format|to_char")
_TAKE_PLACES = frozenset({"round", "numeric", "decimal"})
_WHOLE_TYPES = frozenset({"int", "integer", "bigint", "smallint", "int2", "int4", "int8"})
_FORMATS = re.compile(r"%[\d,]*\.(\d)f|[09][.D]([09]+)")
# A bracket after an operator, or after one of these words, makes no text.
_MAKES_NO_TEXT = re.compile(
    r"[-+*/%(,<>=!]+|all|and|any|as|avg|by|count|distinct|except|exists|from|having|in|intersect"
    r"|join|max|min|not|on|or|over|select|sum|union|using|where",
    re.IGNORECASE,
)
_JOINS_OR_ESCAPES = re.compile(r"\|\||::|->|#>|[\\$&]")


@dataclass(frozen=True)
class Texts:
    """The SQL of a gold and of an answer. Neither is parsed, so any answer is quickly read."""

    gold: str
    answer: str

    @cached_property
    def places(self) -> frozenset[int]:
        """The decimal places to which one of them rounds more often than the other.

        A result cannot show that: 51.2 may be rounded to one place, to two, or not at all.
        """
        if not _MAY_ROUND.search(f"{self.gold} {self.answer}".lower()):
            return frozenset()
        gold, answer = (Counter(_roundings(sql)) for sql in (self.gold, self.answer))
        return frozenset((gold - answer) + (answer - gold))

    def names_any(self, words: Collection[str]) -> bool:
        """Whether either has one of these lower-cased words or quoted names."""
        tokens = (*tokens_in(self.gold), *tokens_in(self.answer)) if words else ()
        return any(token.lower().strip('"') in words for token in tokens)

    def may_spell(self, value: Value) -> bool:
        """Whether the answer could give this value without reading it. Any number may be made."""
        if not isinstance(value, str) or self._strings is None:
            return True
        return value[:1] in "-0123456789" or any(text in value for text in self._strings)

    @cached_property
    def _strings(self) -> list[str] | None:
        """The answer's quoted texts, or None if it has a way to make other text."""
        tokens = tokens_in(self.answer)
        called = (before for before, token in pairwise(tokens) if token == "(")
        if _JOINS_OR_ESCAPES.search(self.answer) or not all(map(_MAKES_NO_TEXT.fullmatch, called)):
            return None
        return [t[1:-1].replace(t[0] * 2, t[0]) for t in tokens if t[0] in "'\"" and len(t) > 2]


def _roundings(sql: str) -> Iterator[int]:
    """Yield the places of each round(), each cast to a number with fixed places and each format."""
    tokens = ["", "", *tokens_in(sql)] if _MAY_ROUND.search(sql.lower()) else []
    calls: list[str] = []
    for second_last, last, token in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token == "(":
            calls.append(last.lower())
        elif token == ")" and calls and calls.pop() in _TAKE_PLACES:
            has_places = second_last == "," and last.isdecimal() and len(last) < 3
            yield min(int(last), MOST_PLACES) if has_places else 0
        elif last.lower() in ("as", ":") and token.lower() in _WHOLE_TYPES:
            yield 0
        elif token[0] == "'" and calls[-1:] in (["printf"], ["format"], ["to_char"]):
            yield from (int(n or len(digits)) for n, digits in _FORMATS.findall(token))
