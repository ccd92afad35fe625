"""Our task format: the record model, and the step that prepares a file's record for it.

A task may use the name of a later version's field for its own ends. So an invalid value there is
passed over with a warning, and a task of version 1 with a `kind` of its own stays a question.

In version 1, `alternatives` are also ignored if one is no query on the task's database, such as a
paraphrase. They are tried at each loading, which version 2 saves. `engine` counts there only beside
a dump. With no `kind`, `turns` makes a dialogue, and in version 2 `faulty_query` makes a repair.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar, cast

from pydantic import AliasChoices, BaseModel, Field, PlainValidator, ValidationError, ValidationInfo

from sql_env.errors import DataError
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES, dialect_called, engine_called
from sql_env.server.files import without_surrogates
from sql_env.server.tasks.formats import DIALECT_FIELDS, FORMATS, UNREAD_FIELDS, Format
from sql_env.server.tasks.readers import other_dialect
from sql_env.server.tasks.records import Record, as_list, inner_record, place
from sql_env.server.tasks.results import column_lists
from sql_env.server.tasks.statements import as_script
from sql_env.vocabulary import (
    DIFFICULTIES,
    MAX_DECIMALS,
    TASK_KINDS,
    Difficulty,
    TaskKind,
    parse_time,
)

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
    "db_sql": 4,
    "condition_cols": 4,
}
"""The version that added each field. An older reader would ignore it, and so grade wrongly."""
LATEST_VERSION = max(FIELD_VERSIONS.values())
MAX_ALTERNATIVES = 64
MAX_TURNS = 32
PUBLISHED_FIELDS = frozenset(name for row in FORMATS for name in row.fields)

_VERSIONS = {str(version): version for version in range(1, LATEST_VERSION + 1)}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DECIMALS = {str(places): places for places in range(MAX_DECIMALS + 1)}
_DIFFICULTIES = {name: name for name in DIFFICULTIES} | {
    "simple": "easy",  # BIRD's three
    "moderate": "medium",
    "challenging": "hard",
    "extra": "expert",  # Spider's hardest
    "extra hard": "expert",
}
_KINDS: dict[str, TaskKind] = {kind: kind for kind in TASK_KINDS}
_KIND_FIELDS: dict[str, tuple[TaskKind, ...]] = {
    "turns": ("dialogue",),
    "faulty_query": ("repair", "write"),
}
# These need not be text, and an older file may hold anything under them.
_UNCHECKED = frozenset({"kind", "engine", "condition_cols", *_KIND_FIELDS, *PUBLISHED_FIELDS})
# A missing `db`, `question` or `query` is an error, and too many words are near the other three.
_NEVER_SUGGESTED = frozenset({"db", "question", "query", "now", "kind", "turns", "db_sql"})

_T = TypeVar("_T")


def _one_of(choices: Mapping[str, object], shown: str) -> PlainValidator:
    def choose(text: str, info: ValidationInfo) -> object:
        plain = text.lower().removesuffix(".0")  # pandas writes 1.0 in a column that has gaps.
        if plain not in choices and not is_empty(text):
            raise ValueError(f"{info.field_name!r} is {text[:40]!r}, but must be one of: {shown}")
        return choices.get(plain)

    return PlainValidator(choose)


def _queries(text: str) -> list[str]:
    """Read one query, or a JSON list of them."""
    try:
        queries = json.loads(text, strict=False) if text[0] == "[" else [text]
    except (ValueError, RecursionError):
        queries = [None]
    if not all(isinstance(sql, str) and sql == without_surrogates(sql) for sql in queries):
        raise ValueError("'alternatives' must be a query, or a JSON list of queries")
    return list(queries)


def _dialect(value: object) -> str | None:
    """Return an engine's dialect, or None for the default engine."""
    name = _as_label(value)
    engine = DEFAULT_ENGINE if is_empty(value) else engine_called(name)
    if engine is None:
        raise ValueError(f"'engine' is {name[:40]!r}, but must be one of: {', '.join(ENGINES)}")
    return engine.dialect if engine is not DEFAULT_ENGINE else None


def _time(text: str) -> datetime:
    try:
        return parse_time(text)
    except ValueError as error:
        raise ValueError(f"in 'now', {error}") from None


def _positions(value: object) -> list[int]:
    """Read positions. Spider 2.0 may give a list for each result, of which the query's is first."""
    listed = column_lists(value, count=1)
    if listed is None:
        raise ValueError("'condition_cols' must list positions of the gold's columns, from 0")
    return listed[0]


_Boolean = Annotated[bool, _one_of(_BOOLEANS, "true, false")]


class TurnRecord(BaseModel):
    """The fields of a question, or of one turn of a dialogue."""

    question: str | None = None
    query: object = Field(None, validation_alias=AliasChoices("query", "sql", "gold", "gold_sql"))
    """Text, or in a write perhaps a list of statements."""
    hint: str | None = None
    evidence: str | None = None
    ordered: _Boolean | None = None
    alternatives: Annotated[list[str], PlainValidator(_queries)] | None = None


class TaskRecord(TurnRecord):
    """The fields of a task, as docs/data.md describes them."""

    version: str | None = None
    id: str | None = None
    db: str | None = Field(None, validation_alias=AliasChoices("db", "db_id", "database"))
    difficulty: Annotated[Difficulty, _one_of(_DIFFICULTIES, ", ".join(DIFFICULTIES))] | None = None
    decimals: Annotated[int, _one_of(_DECIMALS, f"0 to {MAX_DECIMALS}")] | None = None
    allow_extra_columns: _Boolean | None = None
    now: Annotated[datetime, PlainValidator(_time)] | None = None
    engine: Annotated[str | None, PlainValidator(_dialect)] = None
    db_sql: str | None = None
    condition_cols: Annotated[list[int], PlainValidator(_positions)] | None = None
    # What these may hold depends on the kind, which `KindReader` decides.
    kind: object = None
    faulty_query: object = None
    turns: object = None


OUR_FIELDS = {
    str(alias): name
    for name, field in TaskRecord.model_fields.items()
    for alias in getattr(field.validation_alias, "choices", [name])
}
"""Maps each of our fields, and each alias of one, to the field."""

_Model = TypeVar("_Model", bound=TurnRecord)


@lru_cache(4096)
def field_named(name: str) -> str:
    """Return our field of this name, or else the name in its plain spelling."""
    plain = re.sub(r"[\s-]+", "_", name.strip().lower())
    return OUR_FIELDS.get(plain, plain)


def is_parse_tree(record: Record, name: str, value: object) -> bool:
    """Tell whether this is Spider's `sql`, which stands beside the query and is not one."""
    return name == "sql" and "query" in record.names and isinstance(value, list | dict)


def is_empty(value: object) -> bool:
    return (value.strip() if isinstance(value, str) else value) in (None, "", [], "[]")


class _Header(NamedTuple):
    """What a record's field names say, which most records of a file share."""

    positions: list[tuple[str, int]]
    """Each field of ours or of a published set, with its position among the values."""
    formats: list[Format]
    """The published sets whose fields are among them."""


class Source:
    """The state that one file's records share: their headers, and the warnings given."""

    def __init__(self, path: Path, dialect: str | None = None, *, quiet: bool = False) -> None:
        self.path, self.dialect, self._quiet = path, dialect, quiet
        self.header = lru_cache(1024)(self._header)
        self._warned: set[str] = set()

    def warn(self, message: str, topic: str = "") -> None:
        """Log a message, unless it or another on its topic has been logged."""
        if not self._quiet and (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            logger.warning("%s: %s", self.path, message)

    def _header(self, names: tuple[str, ...]) -> _Header:
        """Match a record's names to our fields, and warn of another that looks like a typo."""
        fields = list(map(field_named, names))
        absent = TaskRecord.model_fields.keys() - _NEVER_SUGGESTED - set(fields)
        positions = []
        for position, field in enumerate(fields):
            if field in OUR_FIELDS or field in PUBLISHED_FIELDS:
                positions.append((field, position))
            elif meant := get_close_matches(field, absent, n=1, cutoff=0.8):
                self.warn(f"ignored the field {field!r}. Did you mean {meant[0]!r}?")
        return _Header(positions, [row for row in FORMATS if set(row.fields).intersection(fields)])


class Fields:
    """The values of one record, or of one of its turns, prepared for the record model.

    Pydantic matches an alias in one letter case only, and silently picks one of two that conflict.
    So names are resolved here first, values become clean text, and a conflict is refused.
    """

    def __init__(self, source: Source, record: Record, turn: int | None = None) -> None:
        self._source, self._record, self._turn = source, record, turn
        self.line = record.line
        self.values: dict[str, object] = {}
        """The values by field. Empty text is None."""
        self.passed_over: set[str] = set()
        self._faults: dict[str, DataError] = {}
        self._positions, self._formats = source.header(record.names)
        for field, position in self._positions:
            value = record.values[position]
            if field in _UNCHECKED:
                self.values[field] = value
            elif type(value) is str and value.isascii() and field not in self.values:
                self.values[field] = value.strip().replace("\r\n", "\n") or None  # The usual case.
            else:
                try:
                    self._add(field, record.names[position], value)
                except DataError as error:
                    if field not in FIELD_VERSIONS:
                        raise
                    self._faults[field], self.values[field] = error, None
        self.dialect = source.dialect
        """The dialect that a published set names, as it spells it. Our `engine` outranks it."""
        if self._formats or self.dialect:
            self._read_published_fields()

    def _read_published_fields(self) -> None:
        for row in self._formats:
            for field, value in row.fill(self.values).items() if row.fill else ():
                if isinstance(value, str) and (field in row.replaces or not self.text(field)):
                    text = self.if_valid(field, self._cleaned, field, value)
                    self.values[field] = text or self.values.get(field)
        named = filter(dialect_called, filter(None, map(self.text, DIALECT_FIELDS)))
        self.dialect = next(named, self.dialect)
        if self.dialect and engine_called(self.text("engine") or ""):
            self.dialect = None
        for field in UNREAD_FIELDS.keys() & self.values.keys():
            ours = UNREAD_FIELDS[field]
            is_moot = self.has(ours) or (ours, self.text("kind")) == ("ordered", "write")
            if self.has(field) and not is_moot:
                advice = f" Give {ours!r} in its place" * bool(ours)
                self._source.warn(f"ignored the field {field!r}, so a grade may differ.{advice}")

    def validate(self, model: type[_Model]) -> _Model:
        """Return the record model, less the values that are passed over."""
        for field, fault in self._faults.items():
            if field in model.model_fields:
                self.pass_over(field, fault)
        try:  # Over millions of tasks, the wrapper `model_validate` would take seconds.
            return cast(_Model, model.__pydantic_validator__.validate_python(self.values))
        except ValidationError as error:
            causes = {str(each["loc"][0]): str(each["ctx"]["error"]) for each in error.errors()}
        for field, cause in causes.items():
            if field not in FIELD_VERSIONS:
                raise self.error(cause)
            self.pass_over(field, self.error(cause))
        return model.model_validate(self.values | dict.fromkeys(causes))

    def if_valid(self, field: str, read: Callable[..., _T], *arguments: object) -> _T | None:
        """Return what `read` gives, or None if it fails and the field may be passed over."""
        try:
            return read(*arguments)
        except DataError as error:
            self.pass_over(field, error)
            return None

    def pass_over(self, field: str, error: DataError) -> None:
        """Warn of an invalid value that the task's version had no rule for. Raise for any other."""
        if self._turn or self.version() >= FIELD_VERSIONS.get(field, 2):
            raise error
        self.passed_over.add(field)
        cause = (
            str(error).removeprefix(str(self._source.path)).replace(",", ", as on", bool(self.line))
        )
        self._source.warn(f"ignored {field!r} where it is not valid{cause}", field)

    def error(self, cause: str) -> DataError:
        path, turn = self._source.path, f", turn {self._turn}" if self._turn else ""
        where = f", {place(path, self.line)}" if self.line else ""  # A trainer's row has none.
        return DataError(f"{path}{where}{turn}: {cause}")

    def version(self) -> int:
        """Read the version. It comes before all else, since it decides what is an error."""
        if not (version := self.text("version")):
            return 1
        if known := _VERSIONS.get(version.removesuffix(".0")):
            return known
        raise self.error(
            f"this task has format version {version}, but this release reads versions 1 to "
            f"{LATEST_VERSION}. A newer file needs a newer openenv-sql-env"
        )

    def skip_cause(self) -> str | None:
        """Say why a published set's record cannot be graded, if it cannot."""
        if self.dialect and dialect_called(self.dialect) not in ENGINES:
            return other_dialect(self.dialect)
        for row in self._formats:
            if row.skip and (cause := row.skip(self.values)):
                return cause
        return None

    def has(self, field: str) -> bool:
        return field in self._faults or not is_empty(self.values.get(field))

    def text(self, field: str) -> str | None:
        value = self.values.get(field)
        return value if isinstance(value, str) else None

    def required(self, field: str) -> str:
        """Return a field's text, or raise an error that says what the record has in its place."""
        if text := self.text(field):
            return text
        if field == "query" and self.script(field):
            raise self.error("'query' must be text, not a list, unless 'kind' is write")
        if field in self.values:
            raise self.error(f"{field!r} is empty")
        names = ", ".join(repr(name[:40]) for name in self._record.names[:12]) or "none"
        whole = "turn" if self._turn else "task"
        raise self.error(f"a {whole} needs a {field!r} field. The fields here are: {names}")

    def script(self, field: str) -> str | None:
        """Join statements that are given as one text or as a list."""
        if not self.has(field):
            return None
        texts = as_list(self.values[field]) or [self.values[field]]
        if not all(isinstance(text, str) for text in texts):
            raise self.error(f"{field!r} must be text, or a list of statements")
        return as_script(self._cleaned(field, str(text)) for text in texts) or None

    def turns(self) -> list["Fields"]:
        listed = as_list(self.values.get("turns")) or []
        if len(listed) > MAX_TURNS:
            raise self.error(f"a dialogue may have at most {MAX_TURNS} turns, not {len(listed)}")
        records = [record for each in listed if (record := inner_record(each, self.line))]
        if not records or len(records) < len(listed):
            raise self.error(
                'a dialogue needs \'turns\': a JSON list of {"question": ..., "query": ...}'
            )
        return [Fields(self._source, each, n) for n, each in enumerate(records, 1)]

    def _add(self, field: str, name: str, value: object) -> None:
        """Store a value as text, unless it conflicts with one under another name."""
        if isinstance(value, list | dict):
            if field == "query" and type(value) is list and len(self._names_of(field)) == 1:
                self.values[field] = value
                return
            if field == "alternatives" and isinstance(value, list):
                value = json.dumps([each if isinstance(each, str) else None for each in value])
            elif is_parse_tree(self._record, name, value):
                value = None
            else:
                raise self.error(f"{name!r} must be text, not a list or an object")
        text = "" if value is None else self._cleaned(name, str(value))
        if not (earlier := self.values.get(field)):
            self.values[field] = None if field in self._faults else text or None
        elif text and text != earlier:
            names = " and ".join(map(repr, self._names_of(field)))
            raise self.error(f"{names} both give the {field}, and they differ. Keep one")

    def _names_of(self, field: str) -> list[str]:
        return [self._record.names[n] for other, n in self._positions if other == field]

    def _cleaned(self, name: str, text: str) -> str:
        if not text.isascii() and without_surrogates(text) != text:
            raise self.error(f"{name!r} holds half of a Unicode surrogate pair")
        return text.strip().replace("\r\n", "\n")


class KindReader:
    """Reads the kinds of one file's records. `records` reads that file from its start."""

    def __init__(self, source: Source, records: Callable[[], Iterator[Fields]]) -> None:
        self._warn, self._records = source.warn, records

    def kind_of(self, fields: Fields) -> TaskKind:
        """Return the kind that a record names, or that its fields imply."""
        implied = next((kinds[0] for name, kinds in _KIND_FIELDS.items() if fields.has(name)), None)
        label = _kind_label(fields)
        if not (label or implied):
            return "question"
        if self._keeps_its_meaning(fields, label):
            if fields.has("faulty_query"):
                self._warn('ignored \'faulty_query\'. For a repair, add "kind": "repair"')
            if fields.has("turns"):
                self._warn(
                    "ignored 'turns'. For a dialogue, remove the task's 'question' and 'query'"
                )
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
        """Tell whether the record is a question of version 1 that shows no sign of another kind."""
        if fields.version() > 1 or not (fields.has("question") and fields.has("query")):
            return False
        if label in ("", "question"):
            return True
        if own := self._own_label if _nearest(label) else label:
            self._warn(
                f"ignored 'kind', since {own[:40]!r} is no kind of task. "
                'It is always read in a task with "version": 2',
                "kind",
            )
        return bool(own)

    @cached_property
    def _own_label(self) -> str | None:
        """Find a value of `kind` that is none of ours and like none, if the file has one."""
        labels = map(_kind_label, self._records())
        return next((label for label in labels if label and not _nearest(label)), None)


def _kind_label(fields: Fields) -> str:
    return _as_label(fields.values["kind"]).lower() if fields.has("kind") else ""


def _as_label(value: object) -> str:
    """Return a value that should be one word as text, whatever it holds."""
    return "[...]" if isinstance(value, list | dict) else str(value).strip()


@lru_cache(256)
def _nearest(label: str) -> list[str]:
    return get_close_matches(label[:40], list(_KINDS), n=1, cutoff=0.75)
