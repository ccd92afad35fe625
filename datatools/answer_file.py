"""Reading a file of answers: a query a line, BIRD's prediction file, or JSON records."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from sql_env.datatools.answer_places import NOT_TEXT, Answer, Places
from sql_env.errors import DataError, UsageError
from sql_env.server.actions.reading import typed_command
from sql_env.server.encoding import file_encoding, read_lines, read_start
from sql_env.server.engines.links import plain_name
from sql_env.server.tasks.layouts import is_run
from sql_env.server.tasks.records import Record, read_json_records
from sql_env.server.tasks.split import Split
from sql_env.server.tasks.statements import as_script

_BIRD_MARK = "----- bird -----"
_NAME_AFTER_TAB = re.compile(
    r"([^\t]*)(?<!\bselect)(?<!\bfrom)(?<!\bby)(?<!\blimit)\t([\w.-]+)\s*", re.IGNORECASE
)
_RECORDS = re.compile(r'(?:\s|(?://|#).*\n)*(\[\s*)?\{\s*["}/]')
_STRINGS = re.compile(r'\s*\[\s*("|null\b|[][])')
_SQL = re.compile(r"\s*(```\w*\s*)?(select|with|insert|replace|update|delete)\b", re.IGNORECASE)

# Field names, as `plain_name` gives them.
_PREDICTED = re.compile(r"(pred|predict|predicted|prediction|generated|final)(sqls?|query)?")
_PLAIN = ("sql", "query", "answer", "reply", "response", "completion", "output")
_NOT_AN_ANSWER = re.compile(
    r"gold|^gt|truth|reference|label|target|question|evidence|prompt|faulty"
)
_POSITIONS = ("index", "idx", "position", "questionid", "id")
_DIALOGUE_POSITIONS = ("interactionid", "dialogueid", *_POSITIONS)
_TURNS = ("turn", "turnid", "turnidx", "turnindex")
_STATEMENTS = "predsqls"
"""BIRD-CRITIC's field, in which any kind of answer is a list of statements."""


def read_answers(path: Path, split: Split, field: str | None = None) -> list[tuple[str, ...]]:
    """For each position of the split, return the answer to each turn. A missing one is blank."""
    if is_run(path):
        raise UsageError(f"{path} is a run, and is graded already. Give it to `sql-env report`")
    places, start = Places(path, split), read_start(path).lstrip("\ufeff")
    if _RECORDS.match(start):
        return places.of_values(_from_records(path, list(read_json_records(path)), field, split))
    if field:
        raise UsageError(f"--field is for JSON records, and {path} holds none")
    text = "".join(read_lines(path, file_encoding(path)))
    if _STRINGS.match(start):
        return places.of_values(_from_list(path, text))
    return places.of_lines(_from_lines(text))


def _from_lines(text: str) -> list[Answer]:
    lines = text.rstrip("\x1a").removesuffix("\n").split("\n")
    answers = [_answer(f"line {number}", line) for number, line in enumerate(lines, start=1)]
    # Spider puts the database after a tab. On a few lines only, that is more likely to be SQL.
    named = [_NAME_AFTER_TAB.fullmatch(line) for line in lines]
    if 2 * sum(map(bool, named)) <= sum(bool(line.strip()) for line in lines):
        return answers
    return [
        replace(answer, sql=found[1], database=found[2]) if found else answer
        for answer, found in zip(answers, named, strict=True)
    ]


def _from_list(path: Path, text: str) -> list[Answer]:
    try:
        values = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    return [_from_value(path, f"answer {number}", value) for number, value in enumerate(values)]


def _from_records(
    path: Path, records: Sequence[Record], field: str | None, split: Split
) -> list[Answer]:
    names = [name for record in records for name in record.names]
    if not field and 2 * sum(name.isdigit() or "/" in name for name in names) > len(names):
        return [
            replace(_from_value(path, f"answer {key}", value), key=key)
            for record in records
            for key, value in zip(record.names, record.values, strict=True)
        ]
    fields = [dict(zip(map(plain_name, r.names), r.values, strict=True)) for r in records]
    spelt = {plain_name(name): name for name in names}
    chosen = plain_name(field) if field else _answer_field(path, fields, spelt)
    if chosen not in spelt:
        raise UsageError(f"{path} has no field {field!r}. Choose from: {', '.join(spelt.values())}")
    answers, has_turns = [], "dialogue" in split.kinds
    keys = _keys(path, records, fields, split)
    for record, values, key in zip(records, fields, keys, strict=True):
        place = f"line {record.line}"
        answer = _from_value(path, place, values.get(chosen))
        if chosen == _STATEMENTS and answer.listed is not None and not has_turns:
            answer = Answer(place, as_script(answer.listed))
        database = _text(values, "dbid", "db", "database", "dbname")
        turn = _text(values, *_TURNS) if has_turns else None
        if turn and not re.fullmatch("[0-9]{1,9}", turn):
            raise DataError(f"{path}, {place}: a turn is a whole number, not {turn[:40]!r}")
        answers.append(
            replace(
                answer,
                database=database or answer.database,
                question=_text(values, "question"),
                key=key,
                turn=int(turn) if turn else None,
            )
        )
    if not any(keys) and has_turns:
        _check_turn_order(path, answers)
    return answers


def _check_turn_order(path: Path, answers: Sequence[Answer]) -> None:
    """Records that name no dialogue go by their order, which their turns must bear out."""
    first = answers[0].turn
    for before, answer in pairwise(answers):
        if before.turn is not None and answer.turn not in (first, before.turn + 1):
            raise DataError(
                f"{path}, {answer.place}: this turn is out of order. Give each record its task_id"
            )


def _answer_field(path: Path, fields: Sequence[dict[str, object]], spelt: dict[str, str]) -> str:
    """Records often carry the gold too, as `sql` or `query`. Grading that would give full marks."""
    found = list(filter(_PREDICTED.fullmatch, spelt))
    if not found and (found := [name for name in spelt if name in _PLAIN]):
        others = (name for name in spelt if name in found or not _NOT_AN_ANSWER.search(name))
        with_sql = [n for n in others if any(_SQL.match(str(each.get(n))) for each in fields)]
        found = with_sql if len(with_sql) > 1 or len(found) > 1 else found
    if len(found) != 1:
        choices = ", ".join(spelt[name] for name in found or spelt)
        raise DataError(f"{path}: name the field that holds the answer with --field: {choices}")
    return found[0]


def _keys(
    path: Path, records: Sequence[Record], fields: Sequence[dict[str, object]], split: Split
) -> Sequence[str | None]:
    """Records that were written in parallel are out of order, but say where they belong."""
    if all(ids := [_text(values, "taskid") for values in fields]):
        return ids
    if any(ids):  # Going by position would overrule the ids that are there.
        line = records[ids.index(None)].line
        raise DataError(f"{path}, line {line}: this record has no task_id, though others have one")
    ids = [_text(values, "instanceid") for values in fields]
    if task_ids := _as_task_ids(ids, split):
        return task_ids
    has_turns = "dialogue" in split.kinds
    count = split.size if has_turns else len(fields)
    positions = set(map(str, range(count)))
    from_one = {str(position + 1): str(position) for position in range(count)}
    for name in _DIALOGUE_POSITIONS if has_turns else _POSITIONS:
        keys = [_text(values, name) for values in fields]
        if set(keys) == positions:
            return keys
        if len(set(keys)) == count and (task_ids := _as_task_ids(keys, split)):
            return task_ids
        if all(key and "/" in key for key in keys):
            return keys
        if set(keys) == set(from_one):
            return [from_one[str(key)] for key in keys]
    return [None] * len(fields)


def _as_task_ids(names: Sequence[str | None], split: Split) -> list[str] | None:
    """Return the ids of the tasks that have these names in their file, if each is one's."""
    ids = [f"{split.name}/{name}" for name in names]
    return ids if all(names) and all(map(split.get, ids)) else None


def _text(values: dict[str, object], *names: str) -> str | None:
    found = (str(values[name]).strip() for name in names if values.get(name) is not None)
    return next(filter(None, found), None)


def _from_value(path: Path, place: str, value: object) -> Answer:
    if isinstance(value, list):
        if not all(each is None or isinstance(each, str | int) for each in value):
            raise DataError(f"{path}, {place}: {NOT_TEXT}")
        return Answer(place, "", listed=tuple(_from_value(path, place, each).sql for each in value))
    # BIRD's scripts write 0 where a model gave nothing.
    answer = _answer(place, value if isinstance(value, str) else "")
    return replace(answer, sql=typed_command("answer", answer.sql).argument)


def _answer(place: str, text: str) -> Answer:
    sql, mark, database = text.rpartition(_BIRD_MARK)
    return Answer(place, sql.strip(), database.strip() or None) if mark else Answer(place, text)
