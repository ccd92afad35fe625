"""From a task file's records to the rows of its table, and from a task back to a record."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from sql_env.errors import DataError
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.tasks.fields import FIELD_VERSIONS, Fields, KindReader, Source
from sql_env.server.tasks.formats import CriticReader, dialogue_record
from sql_env.server.tasks.layouts import TaskFile
from sql_env.server.tasks.records import Record, Skip, read_records
from sql_env.server.tasks.statements import (
    WRITE_VERBS,
    derive_difficulty,
    golds_in,
    hardest,
    statements_in,
    verb_of,
    write_difficulty,
)
from sql_env.server.tasks.table import DatabaseName, Row
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import Difficulty, TaskKind, time_text

Attributes = dict[str, Any]
"""A task's attributes, by their names in `Task`."""

_difficulty_of = lru_cache(256)(derive_difficulty)  # Paraphrases share a gold.


def read_rows(file: TaskFile) -> Iterator[Row]:
    """Yield a row for each record, or raise a DataError that names the line at fault."""
    path, index = file.path, -1
    source = Source(path)
    fields_of = partial(Fields, source)
    kinds = KindReader(source, lambda: map(fields_of, read_records(path)))
    try:
        translate = _translator(file)
        for index, record in enumerate(read_records(path)):
            if isinstance(ours := translate(record), Skip):
                yield Row(record.line, ours.id or str(index), ours.cause, "easy", {})
            else:
                yield read_row(fields_of(ours), kinds, index)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}") from error
    if index < 0:
        raise DataError(f"{path} holds no tasks")


def _translator(file: TaskFile) -> Callable[[Record], Record | Skip]:
    if file.form == "critic":
        return CriticReader(file)
    return dialogue_record if file.form == "sparc" else lambda record: record


def read_row(fields: Fields, kinds: KindReader, index: int) -> Row:
    """Read the record at a position of its file."""
    version = fields.version()
    task_id = fields.optional("id") or str(index)
    if fields.is_graded_elsewhere():
        return Row(fields.line, task_id, "it has no gold query that can run here", "easy", {})
    attributes = _of_any_kind(fields, kinds) | {
        "decimals": fields.if_valid("decimals", fields.decimals),
        "allow_extra_columns": _allows_extra_columns(fields),
        "now": fields.if_valid("now", fields.now),
    }
    in_engine = (engine, version) if (engine := fields.if_valid("engine", fields.engine)) else ()
    return Row(
        fields.line,
        task_id,
        DatabaseName(fields.required("db"), fields.optional("collection"), *in_engine),
        fields.difficulty() or _derived_difficulty(attributes),
        _given(attributes),
        has_unproven_alternatives=version == 1 and _may_be_own_alternatives(fields, attributes),
    )


def _of_any_kind(fields: Fields, kinds: KindReader) -> Attributes:
    """Read a task. One of version 1 that makes no sense as its `kind` is still a question."""
    if not fields.has_fields_of_kinds:  # A file may hold millions of plain questions.
        return _question(fields)
    if fields.optional("question") and fields.optional("query"):
        return fields.if_valid("kind", _of_other_kind, fields, kinds) or _question(fields)
    return _of_other_kind(fields, kinds) or _question(fields)


def _of_other_kind(fields: Fields, kinds: KindReader) -> Attributes | None:
    kind = kinds.kind_of(fields)
    return None if kind == "question" else _READERS[kind](fields) | {"kind": kind}


def _allows_extra_columns(fields: Fields) -> bool | None:
    return fields.if_valid("allow_extra_columns", fields.boolean, "allow_extra_columns")


def _may_be_own_alternatives(fields: Fields, attributes: Attributes) -> bool:
    """Whether one plain query has alternatives, which may be any text, such as paraphrases."""
    return (
        bool(attributes.get("alternatives"))
        and attributes.get("kind") in (None, "repair")
        and attributes["gold"] == fields.optional("query")
    )


def _golds(fields: Fields, query: str) -> list[str]:
    try:
        return golds_in(query)
    except DataError as error:
        raise fields.error(str(error)) from None


def _question(fields: Fields) -> Attributes:
    question, query = fields.required("question"), fields.required("query")
    gold, *more = fields.if_valid("query", _golds, fields, query) or [query]
    return {
        "question": question,
        "gold": gold,
        "hint": fields.optional("hint"),
        "evidence": fields.optional("evidence"),
        "ordered": fields.boolean("ordered"),
        "alternatives": fields.if_valid("alternatives", fields.alternatives, more) or more or None,
    }


def _repair(fields: Fields) -> Attributes:
    attributes = _question(fields)
    if not (faulty := _faulty_query(fields, attributes["gold"])):
        raise fields.error("a repair needs a 'faulty_query'")
    return attributes | {"faulty_query": faulty}


def _write(fields: Fields) -> Attributes:
    question, gold = fields.required("question"), fields.script("query") or fields.required("query")
    if (is_ordered := fields.boolean("ordered")) or _allows_extra_columns(fields):
        name = "ordered" if is_ordered else "allow_extra_columns"
        raise fields.error(f"{name!r} has no meaning in a write, which returns no rows")
    _only_writes(fields, [gold])
    alternatives = fields.if_valid(
        "alternatives", lambda: _only_writes(fields, fields.alternatives(()))
    )
    return {
        "question": question,
        "gold": gold,
        "hint": fields.optional("hint"),
        "evidence": fields.optional("evidence"),
        "alternatives": alternatives or None,
        "faulty_query": _faulty_query(fields, gold),
    }


def _only_writes(fields: Fields, scripts: Sequence[str]) -> Sequence[str]:
    for script in scripts:
        for statement in statements_in(script) or [script]:
            if verb_of(statement) not in WRITE_VERBS:
                raise fields.error(
                    "a write's gold may hold only INSERT, UPDATE and DELETE statements, "
                    f"not {statement[:40]!r}"
                )
    return scripts


def _dialogue(fields: Fields) -> Attributes:
    turns = fields.turns()
    for name in ("question", "query", "hint", "ordered", "alternatives"):
        if fields.has(name):
            raise fields.error(f"in a dialogue, {name!r} belongs to one of the 'turns'")
    for turn in turns:
        for name in ("faulty_query", "turns", "decimals", "allow_extra_columns"):
            _refuse_in_turn(turn, name)
        fields.if_valid("now", _refuse_in_turn, turn, "now")
    first, *later = (_given(_question(turn)) for turn in turns)
    # What holds for the whole dialogue is told at its start.
    evidence = "\n".join(filter(None, (fields.optional("evidence"), first.get("evidence"))))
    return first | {"evidence": evidence or None, "follow_ups": later}


def _refuse_in_turn(turn: Fields, name: str) -> None:
    if turn.has(name):
        raise turn.error(f"a turn cannot have {name!r}")


_READERS: dict[TaskKind, Callable[[Fields], Attributes]] = {
    "repair": _repair,
    "write": _write,
    "dialogue": _dialogue,
}


def _faulty_query(fields: Fields, gold: str) -> str | None:
    faulty = fields.script("faulty_query")
    if faulty == gold:
        raise fields.error("'faulty_query' is the same as the gold, so it would give that away")
    return faulty


def _derived_difficulty(attributes: Attributes) -> Difficulty:
    if attributes.get("kind") == "write":
        return write_difficulty(statements_in(attributes["gold"]))
    turns = (attributes, *attributes.get("follow_ups", ()))
    return hardest(_difficulty_of(turn["gold"]) for turn in turns)


def _given(values: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def as_record(task: Task, db: str) -> dict[str, object]:
    """What a task file holds for a task, in the oldest version that can say it all.

    Its id keeps its split, so that tasks from several stay apart.
    """
    turns = [_turn_record(turn) for turn in task.turns()]
    asked = {"turns": turns} if task.kind == "dialogue" else turns[0]
    # The difficulty stands after the question and its query.
    first = {name: asked.pop(name, None) for name in ("question", "query")}
    engine = task.database.engine.dialect
    added = {
        "engine": None if engine == DEFAULT_ENGINE.dialect else engine,
        "kind": None if task.kind == "question" else task.kind,
        "faulty_query": task.faulty_query,
        "decimals": task.decimals,
        "allow_extra_columns": task.allow_extra_columns or None,
        "now": task.now and time_text(task.now),
    }
    head = {"id": task.id, "db": db, **first, "difficulty": task.difficulty}
    record = _given({**head, **asked, **added})
    return {"version": max(FIELD_VERSIONS.get(name, 1) for name in record), **record}


def _turn_record(turn: Task) -> dict[str, Any]:
    return _given(
        {
            "question": turn.question,
            "query": turn.gold,
            "hint": turn.hint,
            "evidence": turn.evidence,
            "ordered": turn.ordered,
            "alternatives": turn.alternatives or None,
        }
    )
