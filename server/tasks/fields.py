"""The task format: its fields, their other names and the values that they take.

These only fill a gap. A file that has our own field is read by that, and may use one of these
names for anything that it likes.

`kind`, `faulty_query` and `turns` belong to version 2, so a task of version 1 may use those names
for things of its own. Such a task stays a question.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

from sql_env.errors import DataError
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES, engine_called
from sql_env.server.files import without_surrogates
from sql_env.server.tasks.records import Record, as_list, inner_record, member, place
from sql_env.server.tasks.statements import as_script
from sql_env.vocabulary import (
    DIFFICULTIES,
    MAX_DECIMALS,
    TASK_KINDS,
    Difficulty,
    TaskKind,
    parse_time,
)

_OTHER_NAMES = {
    "db_name": "db",  # defog
    "instructions": "evidence",  # defog
    "gt_sql": "query",  # NeMo Gym
    "external_knowledge": "evidence",  # SynSQL
}
_COMPLEXITIES = {
    "simple": "easy",
    "moderate": "medium",
    "complex": "hard",
    "highly complex": "expert",
}
_REWARDS = ("reward_spec", "reward_model")
NAMES = frozenset(
    {*_OTHER_NAMES, *_REWARDS, "prompt", "data", "sql_complexity"}
    | {"ignore_order", "gold_result", "engine"}
)

# SkyRL's user message holds the schema, the evidence and the question, under these very marks.
_QUESTION_MARK, _EVIDENCE_MARK = "{question}:", "{external_knowledge}:"


def published_fields(others: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Our fields, as far as a record's values under `NAMES` give them."""
    for name, field in _OTHER_NAMES.items():
        yield field, others.get(name)
    yield "difficulty", _COMPLEXITIES.get(str(others.get("sql_complexity")).strip().lower())
    if others.get("ignore_order") is True:
        yield "ordered", "false"
    for name in _REWARDS:
        if gold := member(others.get(name), "ground_truth"):
            yield "query", gold
            yield "collection", others.get("data")
            yield from _asked_in(others.get("prompt"))


def is_graded_elsewhere(others: Mapping[str, object], has_gold: bool) -> bool:
    """NeMo Gym's Spider 2.0 mostly gives a result and no query, and some of it is for BigQuery."""
    return bool(others.get("gold_result")) and (not has_gold or others.get("engine") == "bigquery")


def _asked_in(prompt: object) -> Iterator[tuple[str, object]]:
    messages = prompt if isinstance(prompt, list) else []
    asked = [member(each, "content") for each in messages if _is_users(each)]
    text = asked[-1] if asked else prompt
    if not isinstance(text, str):
        return
    before, _, question = text.rpartition(_QUESTION_MARK)
    yield "question", question
    _, mark, evidence = before.rpartition(_EVIDENCE_MARK)
    if mark:
        yield "evidence", evidence.strip().removesuffix(";")


def _is_users(message: object) -> bool:
    return str(member(message, "role")).strip().lower() == "user"


logger = logging.getLogger(__name__)

FIELD_VERSIONS = {
    "alternatives": 2,
    "decimals": 2,
    "allow_extra_columns": 2,
    "engine": 2,
    "kind": 2,
    "faulty_query": 2,
    "turns": 2,
    "now": 3,
}
"""The version that added each field. An older reader would ignore it, and so grade wrongly."""
LATEST_VERSION = max(FIELD_VERSIONS.values())
MAX_ALTERNATIVES = 64
MAX_TURNS = 32

_ALLOWANCES = ("alternatives", "decimals", "allow_extra_columns")
_OPTIONAL = ("id", "difficulty", "hint", "evidence", "ordered", "version", *_ALLOWANCES)
_FIELDS = {name: name for name in ("db", "question", "query", "now", *_OPTIONAL)} | {
    "db_id": "db",
    "database": "db",
    "sql": "query",
    "gold": "query",
    "gold_sql": "query",
}
# These are not checked until they are used, since an older file may hold anything under them.
_OF_KINDS = frozenset({"kind", "faulty_query", "turns"})
_UNCHECKED = _OF_KINDS | {"engine"}
_OFTEN_MISSPELT = (*_OPTIONAL, "faulty_query", "engine")
_DIFFICULTY_NAMES: dict[str, Difficulty] = {name: name for name in DIFFICULTIES} | {
    "simple": "easy",  # BIRD's three
    "moderate": "medium",
    "challenging": "hard",
    "extra": "expert",  # Spider's hardest
    "extra hard": "expert",
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DECIMALS = {str(places): places for places in range(MAX_DECIMALS + 1)}
_VERSIONS = {str(version): version for version in range(1, LATEST_VERSION + 1)}

_T = TypeVar("_T")
Positions = list[tuple[str, int]]
"""Where each of our fields, and each of `NAMES`, stands among a record's values."""


@lru_cache(4096)
def field_named(name: str) -> str:
    """Our field of this name, or else the name in its plain spelling."""
    plain = re.sub(r"[\s-]+", "_", name.strip().lower())
    return _FIELDS.get(plain, plain)


class Source:
    """What the records of one file share: where their fields stand, and the warnings given."""

    def __init__(self, path: Path, *, quiet: bool = False) -> None:
        self.path, self._quiet = path, quiet
        self.locate = lru_cache(1024)(self._locate)
        self._warned: set[str] = set()

    def warn(self, message: str, topic: str = "") -> None:
        """Log a message, unless it or another on its topic has been logged."""
        if not self._quiet and (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            logger.warning("%s: %s", self.path, message)

    def _locate(self, names: tuple[str, ...]) -> Positions:
        """Match a record's names to our fields, and warn of another that looks like a typo."""
        positions: Positions = []
        unknown = []
        for position, name in enumerate(names):
            field = field_named(name)
            if is_ours(field) or field in NAMES:
                positions.append((field, position))
            else:
                unknown.append(field)
        absent = [field for field in _OFTEN_MISSPELT if field not in dict(positions)]
        for name in unknown:
            for meant in get_close_matches(name, absent, n=1, cutoff=0.8):
                self.warn(f"ignored the field {name!r}. Did you mean {meant!r}?")
        return positions


def is_ours(field: str) -> bool:
    return field in _FIELDS or field in _UNCHECKED


def is_parse_tree(record: Record, name: str, value: object) -> bool:
    """Whether this is Spider's `sql`, which stands beside the query and is not one."""
    return name == "sql" and "query" in record.names and isinstance(value, list | dict)


def is_empty(value: object) -> bool:
    return (value.strip() if isinstance(value, str) else value) in (None, "", [], "[]")


def _is_only_query(field: str, positions: Positions) -> bool:
    return field == "query" and sum(other == field for other, _ in positions) == 1


class Fields:
    """The values of one record, or of one of its turns, by field."""

    def __init__(self, source: Source, record: Record, turn: int | None = None) -> None:
        self._source, self._record, self._turn = source, record, turn
        self.line = record.line
        positions = source.locate(record.names)
        self.passed_over: set[str] = set()
        self._faults: dict[str, DataError] = {}
        self._texts: dict[str, str] = {}
        self._others: dict[str, object] = {}
        for field, position in positions:
            value = record.values[position]
            if field not in _FIELDS or (type(value) is list and _is_only_query(field, positions)):
                self._others[field] = value
                continue
            try:
                text = self._text(field, position)
                if not self._texts.get(field):
                    self._texts[field] = text
                elif text and text != self._texts[field]:
                    names = " and ".join(repr(record.names[p]) for f, p in positions if f == field)
                    raise self.error(f"{names} both give the {field}, and they differ. Keep one")
            except DataError as error:
                if field not in FIELD_VERSIONS:
                    raise
                self._faults[field] = error
        self.has_fields_of_kinds = not _OF_KINDS.isdisjoint(self._others)
        for field, value in published_fields(self._others) if self._others else ():
            if isinstance(value, str) and not self._texts.get(field):
                self._texts[field] = self.if_valid(field, self._cleaned, field, value) or ""

    def error(self, cause: str) -> DataError:
        path, turn = self._source.path, f", turn {self._turn}" if self._turn else ""
        return DataError(f"{path}, {place(path, self.line)}{turn}: {cause}")

    def if_valid(self, field: str, read: Callable[..., _T], *arguments: object) -> _T | None:
        """Read a field, or pass over an invalid value that the task's version had no rule for.

        A task may use a later version's name for anything, and must stay playable.
        """
        try:
            if field in self._faults:
                raise self._faults[field]
            return read(*arguments)
        except DataError as error:
            if self._turn or self.version() >= FIELD_VERSIONS.get(field, 2):
                raise
            self.passed_over.add(field)
            cause = str(error).removeprefix(f"{self._source.path}, ")
            self._source.warn(f"passed over {field!r} where it is not valid, as on {cause}", field)
            return None

    def label(self, field: str) -> str:
        """Return a field that should be one word as text, whatever it holds."""
        value = self.raw(field)
        return "[...]" if isinstance(value, list | dict) else str(value).strip()

    def raw(self, field: str) -> object:
        return self._texts.get(field) or self._others.get(field)

    def has(self, field: str) -> bool:
        value = self.raw(field)
        return field in self._faults or not is_empty(value)

    def is_graded_elsewhere(self) -> bool:
        return is_graded_elsewhere(self._others, bool(self.optional("query")))

    def optional(self, field: str) -> str | None:
        return self._texts.get(field) or None

    def required(self, field: str) -> str:
        if text := self._texts.get(field):
            return text
        if field == "query" and self.script(field):
            raise self.error("'query' must be text, not a list, unless 'kind' is write")
        if field in self._texts or field in self._others:
            raise self.error(f"{field!r} is empty")
        names = ", ".join(repr(name[:40]) for name in self._record.names[:12]) or "none"
        whole = "turn" if self._turn else "task"
        raise self.error(f"a {whole} needs a {field!r} field. The fields here are: {names}")

    def script(self, field: str) -> str | None:
        """Statements, given as one text or as a list."""
        if not self.has(field):
            return None
        texts = as_list(self.raw(field)) or [self.raw(field)]
        if not all(isinstance(text, str) for text in texts):
            raise self.error(f"{field!r} must be text, or a list of statements")
        return as_script(self._cleaned(field, str(text)) for text in texts) or None

    def turns(self) -> list["Fields"]:
        listed = as_list(self.raw("turns")) or []
        if len(listed) > MAX_TURNS:
            raise self.error(f"a dialogue may have at most {MAX_TURNS} turns, not {len(listed)}")
        records = [record for each in listed if (record := inner_record(each, self.line))]
        if not records or len(records) < len(listed):
            raise self.error(
                'a dialogue needs \'turns\': a JSON list of {"question": ..., "query": ...}'
            )
        return [Fields(self._source, each, n) for n, each in enumerate(records, 1)]

    def difficulty(self) -> Difficulty | None:
        return self._choice("difficulty", _DIFFICULTY_NAMES, ", ".join(DIFFICULTIES))

    def boolean(self, field: str) -> bool | None:
        return self._choice(field, _BOOLEANS, "true, false")

    def decimals(self) -> int | None:
        return self._choice("decimals", _DECIMALS, f"0 to {MAX_DECIMALS}")

    def now(self) -> datetime | None:
        try:
            return parse_time(text) if (text := self.optional("now")) else None
        except ValueError as error:
            raise self.error(f"in 'now', {error}") from None

    def alternatives(self, in_query: Sequence[str]) -> tuple[str, ...]:
        """Those in the query's own text, then a list or one. A CSV cell holds the list as JSON."""
        text = self.optional("alternatives")
        if text is None:
            return tuple(in_query)
        try:
            queries = [*in_query, *(json.loads(text, strict=False) if text[0] == "[" else [text])]
        except (ValueError, RecursionError):
            queries = [None]
        if not all(isinstance(sql, str) and sql == without_surrogates(sql) for sql in queries):
            raise self.error("'alternatives' must be a query, or a JSON list of queries")
        if len(queries) > MAX_ALTERNATIVES:
            raise self.error(f"a task may have at most {MAX_ALTERNATIVES} alternatives")
        return tuple(filter(None, map(str.strip, queries)))

    def engine(self) -> str | None:
        """Return the engine's dialect, or None for the default one."""
        if "engine" not in self._others or not self.has("engine"):
            return None
        engine = engine_called(name := self.label("engine"))
        if engine is None:
            raise self.error(f"'engine' is {name[:40]!r}, but must be one of: {', '.join(ENGINES)}")
        return engine.dialect if engine is not DEFAULT_ENGINE else None

    def version(self) -> int:
        version = self.optional("version") or "1"
        if known := _VERSIONS.get(version.removesuffix(".0")):
            return known
        raise self.error(
            f"this task has format version {version}, but this release reads versions 1 to "
            f"{LATEST_VERSION}. A newer file needs a newer openenv-sql-env"
        )

    def _choice(self, field: str, choices: Mapping[str, _T], shown: str) -> _T | None:
        text = self.optional(field)
        if text is None:
            return None
        plain = text.lower().removesuffix(".0")  # pandas writes 1.0 in a column that has gaps.
        if plain not in choices:
            raise self.error(f"{field!r} is {text[:40]!r}, but must be one of: {shown}")
        return choices[plain]

    def _text(self, field: str, position: int) -> str:
        name, value = self._record.names[position], self._record.values[position]
        if isinstance(value, list | dict):
            if field == "alternatives" and isinstance(value, list):
                return json.dumps([each if isinstance(each, str) else None for each in value])
            if is_parse_tree(self._record, name, value):
                return ""
            raise self.error(f"{name!r} must be text, not a list or an object")
        return "" if value is None else self._cleaned(name, str(value))

    def _cleaned(self, name: str, text: str) -> str:
        if not text.isascii() and without_surrogates(text) != text:
            raise self.error(f"{name!r} holds half of a Unicode surrogate pair")
        return text.strip().replace("\r\n", "\n")


_KINDS: dict[str, TaskKind] = {kind: kind for kind in TASK_KINDS}
_KIND_FIELDS: dict[str, tuple[TaskKind, ...]] = {
    "turns": ("dialogue",),
    "faulty_query": ("repair", "write"),
}


class KindReader:
    """Reads the kinds of one file's records. `records` reads that file from its start."""

    def __init__(self, source: Source, records: Callable[[], Iterator[Fields]]) -> None:
        self._warn, self._records = source.warn, records

    def kind_of(self, fields: Fields) -> TaskKind:
        implied = next((kinds[0] for name, kinds in _KIND_FIELDS.items() if fields.has(name)), None)
        label = _label(fields)
        if not (label or implied):
            return "question"
        if self._keeps_its_meaning(fields, label):
            if fields.has("faulty_query"):
                self._warn('passed over \'faulty_query\'. For a repair, add "kind": "repair"')
            if fields.has("turns"):
                self._warn("passed over 'turns'. A dialogue has no question or query beside them")
            return "question"
        kind = _KINDS.get(label) if label else implied
        if kind is None:
            advice = "".join(f"Did you mean {meant}? " for meant in _nearest(label))
            raise fields.error(
                f"'kind' is {label[:40]!r}. {advice}It must be one of: {', '.join(TASK_KINDS)}"
            )
        for name, kinds in _KIND_FIELDS.items():
            if kind not in kinds and fields.has(name):
                raise fields.error(f"{name!r} is for a {' or a '.join(kinds)}, not a {kind}")
        return kind

    def _keeps_its_meaning(self, fields: Fields, label: str) -> bool:
        """Whether the record is a question of version 1 that shows no sign of another kind."""
        if fields.version() > 1 or not (fields.has("question") and fields.has("query")):
            return False
        if label in ("", "question"):
            return True
        if own := self._own_label if _nearest(label) else label:
            self._warn(
                f"passed over 'kind', since {own[:40]!r} is no kind of task. "
                "It counts in a task that has version 2",
                "kind",
            )
        return bool(own)

    @cached_property
    def _own_label(self) -> str | None:
        """A value of `kind` that is none of ours and like none, if the file has one."""
        return next((x for x in map(_label, self._records()) if x and not _nearest(x)), None)


def _label(fields: Fields) -> str:
    return fields.label("kind").lower() if fields.has("kind") else ""


@lru_cache(256)
def _nearest(label: str) -> list[str]:
    return get_close_matches(label[:40], list(_KINDS), n=1, cutoff=0.75)
