"""A task file's records, whether it is JSON Lines, JSON or CSV."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sql_env.errors import DataError

_BETWEEN_RECORDS = re.compile(r"[\s,]*")


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    fields: Mapping[str, object]


def read_records(path: Path) -> Iterator[Record]:
    text = path.read_text(encoding="utf-8-sig")
    decoder = json.JSONDecoder()
    position = text.index("[") + 1 if text.lstrip().startswith("[") else 0
    line, counted = 1, 0
    while (position := _skip(text, position)) < len(text) and text[position] != "]":
        line += text.count("\n", counted, position)
        counted = position
        try:
            fields, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {error.lineno}: {error.msg}") from None
        yield Record(line, fields)


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_RECORDS.match(text, position)
    return match.end() if match else position
