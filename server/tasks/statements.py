"""Telling a text's statements apart without parsing it, which would slow every start."""

import re
from collections.abc import Iterable

QUERY_VERBS = frozenset({"select", "values"})
WRITE_VERBS = frozenset({"insert", "replace", "update", "delete", "merge"})

_QUOTED_OR_COMMENT = re.compile(
    r"""(\b[eE]'(?:[^'\\]|\\.)*'|(?<![\w$])\$\$[^$]*\$\$|'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\])|--[^\n]*|/\*.*?(?:\*/|\Z)""",
    re.DOTALL,
)
_WORD_OR_PARENTHESIS = re.compile(r"\w+|[()]")


def masked(text: str) -> str:
    """The text with its quotes and comments blanked, so that all else keeps its position."""
    return _QUOTED_OR_COMMENT.sub(lambda found: ("x" if found[1] else " ") * len(found[0]), text)


def statement_spans(mask: str) -> list[tuple[int, int]]:
    return [found.span() for found in re.finditer("[^;]+", mask) if found[0].strip()]


def statements_in(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in statement_spans(masked(text))]


def verb_of(statement: str) -> str:
    """Its first word in lower case, or the first after a WITH clause."""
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


def as_script(texts: Iterable[str]) -> str:
    """One text that runs each of these in turn."""
    *earlier, last = [text.strip() for text in texts if text.strip()] or [""]
    return "\n".join([*map(_closed, earlier), last])


def _closed(text: str) -> str:
    """The semicolon goes before a closing comment, which would swallow it."""
    end = len(masked(text).rstrip())
    return text if text[:end].endswith(";") else f"{text[:end]};{text[end:]}"
