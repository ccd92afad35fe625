"""Values as PostgreSQL writes and reads them as text."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from sql_env.server.engines.result import Row, Value

Decoder = Callable[[bytes], Value]

_MOST_DIGITS = 100
_FIELD = re.compile(r'[(,](?:"((?:[^"\\]|""|\\.)*+)"|([^,)]*))', re.DOTALL)
_ESCAPED = re.compile(r'["\\](.)', re.DOTALL)


class TypeId(IntEnum):
    """The ids of the built-in types whose values are not plain text."""

    BOOLEAN, BYTEA, CHAR = 16, 17, 1042
    BIGINT, SMALLINT, INTEGER = 20, 21, 23
    REAL, DOUBLE, NUMERIC = 700, 701, 1700
    TIMESTAMPTZ, MONEY, JSON = 1184, 790, 114


def _float(text: bytes) -> Value:
    """NaN stays text, since as a number it would not equal itself."""
    number = float(text)
    return "NaN" if math.isnan(number) else number


def _numeric(text: bytes) -> Value:
    return int(text) if text.lstrip(b"-").isdigit() and len(text) < _MOST_DIGITS else _float(text)


def _json(text: bytes) -> Value:
    """Spaced and ordered as jsonb is, so that an answer may use either type."""

    def as_jsonb(members: list[tuple[str, object]]) -> dict[str, object]:
        return dict(sorted(members, key=lambda member: (len(member[0].encode()), member[0])))

    try:
        spelt = json.dumps(json.loads(text, object_pairs_hook=as_jsonb), ensure_ascii=False)
        return spelt.encode().decode()  # It fails on half of a surrogate pair.
    except (ValueError, RecursionError):
        return text.decode()


# A value of any other type is the text that psql shows.
_DECODERS: dict[int, Decoder] = {
    TypeId.BOOLEAN: lambda text: text == b"t",
    TypeId.BYTEA: lambda text: bytes.fromhex(text[2:].decode()),
    **dict.fromkeys((TypeId.SMALLINT, TypeId.INTEGER, TypeId.BIGINT), int),
    **dict.fromkeys((TypeId.REAL, TypeId.DOUBLE), _float),
    TypeId.NUMERIC: _numeric,
    TypeId.MONEY: lambda text: float(text.translate(None, b"$,")),
    TypeId.JSON: _json,
    TypeId.CHAR: lambda text: text.rstrip(b" ").decode(),  # Its padding means nothing.
    TypeId.TIMESTAMPTZ: lambda text: text.removesuffix(b"+00").decode(),  # The zone is always UTC.
}


def decoder_of(type_id: int) -> Decoder:
    return _DECODERS.get(type_id, bytes.decode)


def record_text(row: Row) -> str:
    return "(" + ",".join("" if cell is None else _quoted(cell_text(cell)) for cell in row) + ")"


def array_text(items: Iterable[str]) -> str:
    return "{" + ",".join(map(_quoted, items)) + "}"


def read_record(text: str, decoders: Sequence[Decoder]) -> Row:
    fields = (
        _ESCAPED.sub(r"\1", found[1]) if found[1] is not None else found[2] or None
        for found in _FIELD.finditer(text)
    )
    return tuple(
        None if field is None else decode(field.encode())
        for field, decode in zip(fields, decoders, strict=True)
    )


def cell_text(value: int | float | str | bytes) -> str:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # An integer column does not read 5.0.
    return str(value).replace("\0", "\\x00")  # No text in PostgreSQL holds a NUL.


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
