"""Comparing text as a reader would, whatever the typesetter did to it."""

import re
import unicodedata
from decimal import Decimal

_PLAIN = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys('\u2018\u2019\u201c\u201d\u2032`"', "'")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\ufeff\ufffe\x02", "")
)
# A hyphen before a digit is a sign or a range, and so part of the meaning.
_LAYOUT = re.compile(r"\s+|-(?!\s*\d)")
_TOKEN = re.compile(r"(?:(?<![\w.])[-.]|(?<![\w.])-\.)?\d+(?:[.,]\d+)*|[^\W\d_]+[+#]*")
_NUMBER = re.compile(r"-?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_STOP_WORDS = """about after also and any are been before between but can could did does each for
from give had has have how into its many may more most much not one only other paper same should
some such than that the their them then there these they this those used uses using was were what
when where which while who whom whose why will with would"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN)


def fold(text: str) -> str:
    """`text` without case, whitespace, hyphenation, ligatures or styles of quotation mark."""
    return _LAYOUT.sub("", _plain(text))


def number(token: str) -> Decimal | None:
    return Decimal(token.replace(",", "")) if _NUMBER.fullmatch(token) else None


def tokens(text: str) -> list[str]:
    """Words and numbers, each number in one spelling: `1,200.50` gives `1200.5`."""
    return [_spell(token) for token in _TOKEN.findall(_plain(text))]


def _spell(token: str) -> str:
    if (value := number(token)) is None:
        return token
    digits = f"{value:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def states(text: str, phrase: str) -> bool:
    """Whether `phrase` occurs in `text` as whole words, so that `142` does not state `42`."""
    wanted = tokens(phrase)
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(tokens(text))} "


def keywords(text: str) -> set[str]:
    """The words that carry a subject, cut to five letters so that inflections agree."""
    return {word[:5] for word in tokens(text) if len(word) > 2 and word not in STOP_WORDS}


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(" ".join(text.split()))
