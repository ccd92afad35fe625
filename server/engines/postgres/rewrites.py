"""Edits to a dump's statement, so that it runs without something that its own server had.

Each returns the text as it was if there is nothing to change.
"""

import re
from collections.abc import Iterable, Iterator

from sql_env.server.engines.lexer import PSQL

_Edit = tuple[int, int, str]

# These read a mask, in which a quoted name or text is a run of underscores.
_NAME = re.compile(r"[\w$]+(?:\.[\w$]+)*")
_MODIFIER = r"(?: *\([^()]*\))?"
_COLLATE = re.compile(rf"\bcollate\s+({_NAME.pattern})")
_PLACEMENT = re.compile(
    r"\busing\s+index\s+tablespace\s+\w+|(?<=\))\s*tablespace\s+\w+"
    r"|\bwith(?:\s+oids\b|\s*\(\s*oids\s*=\s*\w+\s*\))"
)
_GENERATED = re.compile(r"\bgenerated\s+always\s+as\s*(?=\()")
_STORAGE = re.compile(r"(?:\s*(?:stored|virtual)\b)?")
_VALUES = re.compile(r"insert\s+into\s.*?\bvalues\s*(?=\()", re.DOTALL)
_NEXT_ROW = re.compile(r"\s*,\s*")
_PARENTHESIS = re.compile(r"[()]")
_LOWER_CASE = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}


def without_word(text: str, word: str) -> str:
    return _edited(
        text, ((*found.span(), "") for found in re.finditer(rf"\b{word}\b", _mask(text)))
    )


def without_storage(text: str) -> str:
    """Drop the clauses that name a tablespace, or ask for the row ids of PostgreSQL before 12."""
    return _edited(text, ((*found.span(), "") for found in _PLACEMENT.finditer(_mask(text))))


def without_collation(text: str, error: str) -> str:
    """Drop each COLLATE clause that has the name which an error quotes."""
    clauses = _COLLATE.finditer(_mask(text))
    names = ((found, text[slice(*found.span(1))].replace('"', "")) for found in clauses)
    return _edited(
        text, ((*c.span(), "") for c, name in names if f'"{name}"'.lower() in error.lower())
    )


def with_text_type(text: str, at: int) -> str:
    """Put `text` for the type that is named at a position, and in every cast to that type."""
    mask = _mask(text)
    if not (name := _NAME.match(mask, at)):
        return text
    uses = re.finditer(rf"(?<![\w.])({re.escape(name[0])})(?![\w.]){_MODIFIER}", mask)
    same = (use for use in uses if use.start() == at or mask.endswith("::", 0, use.start()))
    written = text[at : name.end()]
    return _edited(
        text, ((*use.span(), "text") for use in same if text.startswith(written, use.start()))
    )


def without_call(text: str, at: int) -> str:
    """Put NULL for the call of a function that starts at a position."""
    return _edited(text, [(at, _end_of_group(_mask(text), at), "NULL")])


def with_stored_columns(text: str) -> str:
    """Store the columns that PostgreSQL 18 computes as they are read, as no older one can."""
    mask = _mask(text)

    def edits() -> Iterator[_Edit]:
        for column in _GENERATED.finditer(mask):
            storage = next(_STORAGE.finditer(mask, _end_of_group(mask, column.end())))
            if "stored" not in storage[0]:
                yield *storage.span(), " STORED"

    return _edited(text, edits())


def in_batches(text: str, size: int) -> list[str]:
    """Split a long INSERT of plain rows, which the server would parse into 100 times its size."""
    if len(text) <= size or not (head := _VALUES.match(mask := _mask(text))):
        return [text]
    if re.search(r"\bselect\b", mask):  # It would see the rows of earlier batches.
        return [text]
    batches, start = [], head.end()
    end = _end_of_group(mask, start)
    while comma := _NEXT_ROW.match(mask, end):
        if end - start > size:
            batches.append(text[start:end])
            start = comma.end()
        end = _end_of_group(mask, comma.end())
    if not re.match(r"\s*($|on\s+conflict\b|returning\b)", mask[end:]):
        return [text]
    return [text[: head.end()] + rows + text[end:] for rows in (*batches, text[start:end])]


def _mask(text: str) -> str:
    """Return the code in lower case, with all that is quoted or a comment overwritten in place."""
    pieces = (
        piece if kind == "code" else ("_" if kind == "quoted" else " ") * len(piece)
        for _, kind, piece in PSQL.pieces(text)
    )
    return "".join(pieces).translate(_LOWER_CASE)  # `lower` may change a text's length.


def _end_of_group(mask: str, start: int) -> int:
    """Find the end of the first parentheses from a position on."""
    depth = 0
    for found in _PARENTHESIS.finditer(mask, start):
        if not (depth := depth + (1 if found[0] == "(" else -1)):
            return found.end()
    return len(mask)


def _edited(text: str, edits: Iterable[_Edit]) -> str:
    pieces, position = [], 0
    for start, end, new in edits:
        pieces += [text[position:start], new]
        position = end
    return "".join([*pieces, text[position:]])
