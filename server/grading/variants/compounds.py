"""Values that pass a filter on part of a JSON document or of an array, and values that miss it."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

from sqlglot import exp

from sql_env.server.engines.result import Value
from sql_env.server.grading.variants.boundaries import Sides, compared
from sql_env.server.grading.variants.facts import ColumnFacts

Document = dict[str, Any]

_ITEM = re.compile(r'"(?:[^"\\]|\\.)*"|[^,{}]+')
_EXTRACTS = (exp.JSONExtract, exp.JSONExtractScalar)


def path_of(subject: exp.Expr) -> list[str]:
    """The keys, if this is only a column's member, as `(doc -> 'a' ->> 'b')::int` is."""
    keys: list[str] = []
    while isinstance(subject, (exp.Cast, exp.Paren, *_EXTRACTS)):
        if isinstance(subject, _EXTRACTS):
            steps = subject.expression.expressions[1:]
            if not steps or not all(isinstance(step, exp.JSONPathKey) for step in steps):
                return []
            keys[:0] = [step.name for step in steps]
        subject = subject.this
    return keys if isinstance(subject, exp.Column) else []


def member(column: ColumnFacts, path: Sequence[str], operator: str, literal: Value) -> Sides:
    """For `<member> <operator> literal`: real documents, with that member changed."""
    documents = _documents(column)
    own = [v for d in documents if isinstance(v := _read(d, path), (int, float, str))]
    if own and isinstance(own[0], bool):
        is_true = str(literal).lower() in ("true", "1")
        sides = Sides((is_true,), (not is_true,))
    else:
        numbers = [value for value in own if not isinstance(value, str)]
        least, greatest = min(numbers, default=None), max(numbers, default=None)
        values = tuple(dict.fromkeys(own))
        part = replace(column, type="", values=values, least=least, greatest=greatest, codes=())
        sides = compared(part, operator, literal)
    passing, missing = (
        _texts(_changed(d, path, value) for value, d in zip(side, cycle(documents)))
        for side in (sides.passing, sides.missing)
    )
    return Sides(passing, missing)


def with_members(column: ColumnFacts, wanted: str) -> Sides:
    """For `column @> '{"key": value}'`."""
    documents, members = _documents(column)[:2], _documents(replace(column, values=(wanted,)))
    return Sides(_texts(document | each for document in documents for each in members))


def with_items(column: ColumnFacts, wanted: str, *, needs_all: bool) -> Sides:
    """For an array that must hold all, or any, of another's items. They come last, and alone."""
    items = _ITEM.findall(wanted)
    plain = {item.strip('"') for item in items}
    known = (item for value in column.values for item in _ITEM.findall(str(value)))
    others = [item for item in dict.fromkeys(known) if item.strip('"') not in plain][:1]
    enough = [items] if needs_all else [[item] for item in items]
    passing = [[*start, *some] for start in (others, []) for some in enough]
    missing = [[*others, *items[1:]], [*others, *items[:-1]]] if needs_all else [others]
    return Sides(_arrays(passing), _arrays(filter(None, missing)))


def as_array(item: Value) -> str:
    return "{" + json.dumps(str(item), ensure_ascii=False) + "}"


def _arrays(lists: Iterable[list[str]]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys("{" + ",".join(items) + "}" for items in lists))


def _documents(column: ColumnFacts) -> list[Document]:
    found = []
    for text in column.values:
        with suppress(ValueError, RecursionError):
            found.append(json.loads(str(text)))
    return [document for document in found if isinstance(document, dict)]


def _read(document: Any, path: Sequence[str]) -> Any:
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _changed(document: Any, path: Sequence[str], value: Value) -> Any:
    if not path:
        return value
    own = document if isinstance(document, dict) else {}
    return own | {path[0]: _changed(own.get(path[0]), path[1:], value)}


def _texts(documents: Iterable[Document]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(json.dumps(each, ensure_ascii=False) for each in documents))
