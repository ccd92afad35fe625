"""Turns a task file's records into the rows of its table, and a task back into a record."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from sql_env.errors import DataError
from sql_env.server.engines.lexer import ANY_DIALECT, WRITE_VERBS, statements_in, verb_of
from sql_env.server.engines.registry import DEFAULT_ENGINE, dialect_called
from sql_env.server.tasks.fields import (
    FIELD_VERSIONS,
    MAX_ALTERNATIVES,
    Fields,
    KindReader,
    Source,
    TaskRecord,
    TurnRecord,
)
from sql_env.server.tasks.formats import TaskFile
from sql_env.server.tasks.records import Skip, read_records
from sql_env.server.tasks.results import result_golds
from sql_env.server.tasks.statements import derive_difficulty, golds_in, hardest, write_difficulty
from sql_env.server.tasks.table import DatabaseName, Row
from sql_env.server.tasks.task import Script, Task
from sql_env.vocabulary import Difficulty, time_text

Attributes = dict[str, Any]
"""A task's attributes, by their names in `Task`."""

_difficulty_of = lru_cache(256)(derive_difficulty)  # Paraphrases share a gold.


def read_rows(file: TaskFile) -> Iterator[Row]:
    """Yield a row for each record, or raise a DataError that names the line at fault."""
    path, index = file.path, -1
    source = Source(path, file.dialect)
    fields_of = partial(Fields, source)
    kinds = KindReader(source, lambda: map(fields_of, read_records(path)))
    try:
        translate = file.format.reader(file) if file.format.reader else None
        for index, record in enumerate(read_records(path)):
            if isinstance(ours := translate(record) if translate else record, Skip):
                yield Row(record.line, ours.id or str(index), ours.cause, "easy", {})
            else:
                yield read_row(fields_of(ours), kinds, index)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}") from error
    if index < 0:
        raise DataError(f"{path} holds no tasks")


def read_row(fields: Fields, kinds: KindReader, index: int) -> Row:
    """Read the record at a position of its file."""
    version, task_id = fields.version(), fields.text("id") or str(index)
    if cause := fields.skip_cause():
        return Row(fields.line, task_id, cause, "easy", {})
    record = fields.validate(TaskRecord)
    attributes = _of_any_kind(fields, record, kinds)
    attributes["decimals"] = record.decimals
    attributes["allow_extra_columns"] = record.allow_extra_columns
    if record.condition_cols and not attributes.get("has_only_result"):
        counted = fields.if_valid("condition_cols", _some_columns, fields, record, attributes)
        attributes |= counted or {}
    name = record.db or ("" if record.db_sql else fields.required("db"))
    attributes["db_sql"] = None if name else record.db_sql
    attributes["now"] = record.now
    in_engine = (record.engine, version) if record.engine else ()
    dialect = dialect_called(fields.dialect) if fields.dialect else None
    if dialect and dialect != DEFAULT_ENGINE.dialect:
        in_engine = (dialect, FIELD_VERSIONS["engine"])
    return Row(
        fields.line,
        task_id,
        DatabaseName(name, fields.text("collection"), *in_engine),
        record.difficulty or _derived_difficulty(attributes),
        _given(attributes),
        version == 1 and _may_be_own_alternatives(record, attributes),
    )


def _of_any_kind(fields: Fields, record: TaskRecord, kinds: KindReader) -> Attributes:
    """Read a task. One of version 1 that makes no sense as its `kind` is still a question."""
    if not record.query and fields.has("gold_result"):
        return _only_result(fields)
    if record.kind is record.faulty_query is record.turns is None:  # A file may hold millions.
        return _question(fields, record)
    if record.question and isinstance(record.query, str):
        other = fields.if_valid("kind", _of_other_kind, fields, record, kinds)
    else:
        other = _of_other_kind(fields, record, kinds)
    return other or _question(fields, record)


def _of_other_kind(fields: Fields, record: TaskRecord, kinds: KindReader) -> Attributes | None:
    kind = kinds.kind_of(fields)
    read = {"repair": _repair, "write": _write, "dialogue": _dialogue}.get(kind)
    return read(fields, record) | {"kind": kind} if read else None


def _question(fields: Fields, record: TurnRecord) -> Attributes:
    question, query = record.question or fields.required("question"), fields.required("query")
    gold, *more = _golds(fields, query)
    listed = record.alternatives and fields.if_valid(
        "alternatives", _alternatives, fields, [*more, *record.alternatives]
    )
    return {
        "question": question,
        "gold": gold,
        "hint": record.hint,
        "evidence": record.evidence,
        "ordered": record.ordered,
        "alternatives": listed or more or None,
    }


def _only_result(fields: Fields) -> Attributes:
    gold, *others = result_golds(fields.values["gold_result"], fields.values.get("condition_cols"))
    return {
        "question": fields.required("question"),
        "gold": gold,
        "alternatives": others or None,
        "hint": fields.text("hint"),
        "evidence": fields.text("evidence"),
        "ordered": str(fields.values.get("ignore_order")).lower() == "false",
        "has_only_result": True,
    }


def _some_columns(fields: Fields, record: TaskRecord, attributes: Attributes) -> Attributes:
    if attributes.get("kind") in ("write", "dialogue"):
        raise fields.error(f"'condition_cols' has no meaning in a {attributes['kind']}")
    return {"condition_cols": record.condition_cols, "allow_extra_columns": True}


def _repair(fields: Fields, record: TaskRecord) -> Attributes:
    attributes = _question(fields, record)
    if not (faulty := _faulty_query(fields, attributes["gold"])):
        raise fields.error("a repair needs a 'faulty_query'")
    return attributes | {"faulty_query": faulty}


def _write(fields: Fields, record: TaskRecord) -> Attributes:
    question, gold = fields.required("question"), fields.script("query") or fields.required("query")
    if record.ordered or record.allow_extra_columns:
        name = "ordered" if record.ordered else "allow_extra_columns"
        raise fields.error(f"{name!r} has no meaning in a write, which returns no rows")
    _only_writes(fields, [gold])
    listed = record.alternatives or []
    alternatives = fields.if_valid(
        "alternatives", lambda: _only_writes(fields, _alternatives(fields, listed))
    )
    return {
        "question": question,
        "gold": gold,
        "hint": record.hint,
        "evidence": record.evidence,
        "alternatives": alternatives or None,
        "faulty_query": _faulty_query(fields, gold),
    }


def _dialogue(fields: Fields, record: TaskRecord) -> Attributes:
    turns = fields.turns()
    for name in ("question", "query", "hint", "ordered", "alternatives"):
        if fields.has(name):
            raise fields.error(f"in a dialogue, {name!r} belongs to one of the 'turns'")
    for turn in turns:
        for name in ("faulty_query", "turns", "decimals", "allow_extra_columns"):
            _refuse_in_turn(turn, name)
        fields.if_valid("now", _refuse_in_turn, turn, "now")
    first, *later = (_given(_question(turn, turn.validate(TurnRecord))) for turn in turns)
    # What holds for the whole dialogue is told at its start.
    evidence = "\n".join(filter(None, (record.evidence, first.get("evidence"))))
    return first | {"evidence": evidence or None, "follow_ups": later}


def _refuse_in_turn(turn: Fields, name: str) -> None:
    if turn.has(name):
        raise turn.error(f"a turn cannot have {name!r}")


def _golds(fields: Fields, query: str) -> list[str]:
    try:
        return golds_in(query)
    except DataError as error:
        fields.pass_over("query", fields.error(str(error)))
        return [query]


def _alternatives(fields: Fields, queries: list[str]) -> list[str]:
    if len(queries) > MAX_ALTERNATIVES:
        raise fields.error(f"a task may have at most {MAX_ALTERNATIVES} alternatives")
    return list(filter(None, map(str.strip, queries)))


def _may_be_own_alternatives(record: TaskRecord, attributes: Attributes) -> bool:
    """Tell whether one plain query has alternatives, which may be any text, such as paraphrases."""
    return (
        bool(attributes.get("alternatives"))
        and attributes.get("kind") in (None, "repair")
        and attributes["gold"] == record.query
    )


def _only_writes(fields: Fields, scripts: Sequence[str]) -> Sequence[str]:
    for script in scripts:
        for statement in statements_in(script) or [script]:
            if verb_of(statement) not in WRITE_VERBS:
                raise fields.error(
                    "a write's gold may hold only INSERT, UPDATE and DELETE statements, "
                    f"not {statement[:40]!r}"
                )
    return scripts


def _faulty_query(fields: Fields, gold: str) -> str | None:
    faulty = fields.script("faulty_query")
    if faulty == gold:
        raise fields.error("'faulty_query' is the same as the gold, so it would give that away")
    return faulty


def _derived_difficulty(attributes: Attributes) -> Difficulty:
    if attributes.get("has_only_result"):  # There is no query to rate, and Spider 2.0's are long.
        return "expert"
    if attributes.get("kind") == "write":
        return write_difficulty(attributes["gold"])
    if later := attributes.get("follow_ups"):
        return hardest(_difficulty_of(turn["gold"]) for turn in (attributes, *later))
    return _difficulty_of(attributes["gold"])


def with_lower_case_names(attributes: Attributes) -> Attributes:
    """Spell a task's quoted names as a database that has been converted does."""

    def lowered(sql: str) -> str:
        pieces = (piece for _, _, piece in ANY_DIALECT.pieces(sql))
        return "".join(piece.lower() if piece.startswith('"') else piece for piece in pieces)

    names = attributes.keys() & {"gold", "faulty_query"}
    return attributes | {name: lowered(attributes[name]) for name in names}


def _given(values: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def as_record(task: Task, db: str | None) -> dict[str, object]:
    """Return what a task file holds for a task, in the oldest version that can say it all.

    The id keeps its split, so that tasks from several splits stay apart.
    """
    turns = [_turn_record(turn) for turn in task.turns()]
    asked = {"turns": turns} if task.kind == "dialogue" else turns[0]
    # The difficulty stands after the question and its query.
    first = {name: asked.pop(name, None) for name in ("question", "query")}
    engine, script = task.database.engine.dialect, task.database.location
    added = {
        "engine": None if engine == DEFAULT_ENGINE.dialect else engine,
        "kind": None if task.kind == "question" else task.kind,
        "faulty_query": task.faulty_query,
        "decimals": task.decimals,
        "allow_extra_columns": task.allow_extra_columns or None,
        "condition_cols": task.condition_cols or None,
        "now": task.now and time_text(task.now),
        "db_sql": script.sql if isinstance(script, Script) else None,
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
