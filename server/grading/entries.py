"""What is prepared for a task, as the plain values that a store or a pipe carries."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import sqlglot

from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.engines.schema import Column, ForeignKey, Table
from sql_env.server.grading.expected import Expected, Ties
from sql_env.server.grading.store import Store
from sql_env.server.grading.variants.choose import Variant

Plain = Any
"""Numbers, text, bytes and None, in tuples, lists and dicts."""


class Entry(NamedTuple):
    """A value that has just been made."""

    value: Plain
    lasts: bool
    """Making it again would give the same. It might not if a query ran out of time."""


@dataclass(frozen=True, slots=True)
class AnswerKey:
    """The gold's result on the real database."""

    expected: Expected
    budget: Budget
    is_random: bool
    """The gold calls a random function."""


def _makers_version() -> str:
    """A change to the code that makes entries outdates them all, with no number to forget."""
    server = Path(__file__).parent.parent
    patterns = ("grading/**/*.py", "engines/**/*.py", "engines/**/*.sql", "encoding.py")
    sources = sorted(path for pattern in patterns for path in server.glob(pattern))
    digest = hashlib.sha256(f"{sys.version_info[:2]} {sqlglot.__version__}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Read on import, so that it describes the code that runs even if the files are then upgraded.
VERSION = _makers_version()


def name_of(*made_from: object) -> str:
    return hashlib.sha256(ascii((VERSION, made_from)).encode()).hexdigest()[:32]


def stored_or_made(store: Store | None, name: str, make: Callable[[], Entry]) -> Entry:
    """Of processes that want the same entry, one makes it and the others then find it."""
    if store is None:
        return make()
    with store.claim(name):
        if (value := store.read(name)) is not None:
            return Entry(value, lasts=True)
        entry = make()
        if entry.lasts:
            store.write(name, entry.value)
        return entry


def plain_schema(tables: Sequence[Table]) -> Plain:
    return [
        _fields(
            table,
            columns=[_fields(column, reflected_type=None) for column in table.columns],
            foreign_keys=list(map(_fields, table.foreign_keys)),
        )
        for table in tables
    ]


def schema_from(plain: Plain) -> tuple[Table, ...]:
    return tuple(
        _restored(
            Table,
            table,
            columns=tuple(Column(**column) for column in table["columns"]),
            foreign_keys=tuple(ForeignKey(**key) for key in table["foreign_keys"]),
        )
        for table in plain
    )


def plain_key(key: AnswerKey | QueryError) -> Plain:
    if isinstance(key, QueryError):
        return {"failure": (key.kind, key.message)}
    return _fields(key, expected=_plain_expected(key.expected), budget=_fields(key.budget))


def key_from(plain: Plain) -> AnswerKey | QueryError:
    if "failure" in plain:
        return QueryError(*plain["failure"])
    expected, budget = _expected_from(plain["expected"]), Budget(**plain["budget"])
    return _restored(AnswerKey, plain, expected=expected, budget=budget)


def plain_variants(variants: Sequence[Variant]) -> Plain:
    return [
        _fields(one, database=one.database.source, expected=_plain_expected(one.expected))
        for one in variants
    ]


def variants_from(plain: Plain, real: Database) -> tuple[Variant, ...]:
    return tuple(
        _restored(
            Variant,
            one,
            database=real.open_snapshot(one["database"]),
            expected=_expected_from(one["expected"]),
        )
        for one in plain
    )


def _plain_expected(expected: Expected) -> Plain:
    return _fields(
        expected,
        gold=_fields(expected.gold),
        ties=expected.ties and _fields(expected.ties),
        readings=list(map(_fields, expected.readings)),
    )


def _expected_from(plain: Plain) -> Expected:
    return _restored(
        Expected,
        plain,
        gold=Result(**plain["gold"]),
        ties=plain["ties"] and Ties(**plain["ties"]),
        readings=tuple(Result(**reading) for reading in plain["readings"]),
    )


def _fields(value: Any, **nested: Plain) -> dict[str, Plain]:
    """A dataclass's fields. `nested` stands in for those that are not plain."""
    return {field.name: getattr(value, field.name) for field in fields(value)} | nested


def _restored(kind: type, plain: dict[str, Plain], **nested: object) -> Any:
    return kind(**plain | nested)
