"""Reading a file of answers, finding which task and turn each one is for, and grading them."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path, PureWindowsPath

from sql_env.agents.runs.records import EpisodeRecord, Problem, TurnRecord
from sql_env.errors import DataError, UsageError
from sql_env.options import Grading
from sql_env.server.actions.reading import final_query, final_turn, typed_command
from sql_env.server.engines.profile import plain_name
from sql_env.server.engines.render import counted
from sql_env.server.engines.result import QueryError
from sql_env.server.files import read_lines, read_start
from sql_env.server.kinds import Question
from sql_env.server.tasks.layouts import is_run
from sql_env.server.tasks.records import Record, json_text, read_json_records
from sql_env.server.tasks.split import SkippedTask, Split
from sql_env.server.tasks.statements import as_script
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import RULES

logger = logging.getLogger(__name__)

_NOT_TEXT = "an answer is text, messages or an API's response, not another list or object"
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
    r"gold|^gt|truth|reference|label|target|expected|question|evidence|prompt|faulty"
)
_POSITIONS = ("index", "idx", "position", "questionid", "id")
_DIALOGUE_POSITIONS = ("interactionid", "dialogueid", *_POSITIONS)
_TURNS = ("turn", "turnid", "turnidx", "turnindex")
_STATEMENTS = "predsqls"
"""BIRD-CRITIC's field, in which any kind of answer is a list of statements."""

_Groups = list[list["Answer"]]


@dataclass(frozen=True, slots=True)
class Answer:
    """One answer, and what its file says of the task that it is for."""

    place: str
    sql: str
    database: str | None = None
    question: str | None = None
    key: str | None = None
    """The task's id or position."""
    turn: int | None = None
    listed: tuple[str, ...] | None = None
    """A dialogue's answers, or a write's statements, in place of `sql`."""


def read_answers(path: Path, split: Split, field: str | None = None) -> list[tuple[str, ...]]:
    """Return the answer to each turn, for each position of the split. A missing one is blank."""
    if is_run(path):
        raise UsageError(f"{path} is a run, and is graded already. Give it to `sql-env report`")
    if path.is_dir():
        return _Placer(path, split).of_values(_from_folder(path, split))
    places, start = _Placer(path, split), read_start(path).lstrip("\ufeff")
    if _RECORDS.match(start):
        return places.of_values(_from_records(path, list(read_json_records(path)), field, split))
    if field:
        raise UsageError(f"--field is for JSON records, and {path} holds none")
    text = "".join(read_lines(path))
    if _STRINGS.match(start):
        return places.of_values(_from_list(path, text))
    return places.of_lines(_from_lines(text))


def grade_answers(kind: Question, queries: Sequence[str]) -> EpisodeRecord:
    """Grade an answer to each of a task's turns under every rule, as if an exam had given them."""
    turns = []
    for asked, sql in zip(kind.turns(), queries, strict=True):
        result = asked.run(sql)
        verdicts = {rule: asked.verify(sql, result, Grading(verifier=rule)) for rule in RULES}
        error = None
        if isinstance(result, QueryError):
            error = Problem(kind=result.kind, message=result.message)
        turns.append(
            TurnRecord(
                question=asked.task.question,
                verdicts={rule: verdict.correct for rule, verdict in verdicts.items()},
                answer=sql,
                answer_error=error,
                miss=verdicts["robust"].miss,
            )
        )
    task = kind.task
    return EpisodeRecord.of_turns(
        turns, task.kind, "robust", task_id=task.id, difficulty=task.difficulty
    )


def _from_folder(folder: Path, split: Split) -> list[Answer]:
    """Read a file for each task, named for its id, as Spider 2.0's evaluator does."""
    files = {f"{split.name}/{file.stem}": file for file in sorted(folder.glob("*.sql"))}
    if not files:
        raise DataError(f"{folder} holds no answer. Each is a file such as <id>.sql")
    answers = [_from_value(f, f.name, "".join(read_lines(f))) for f in files.values()]
    tasks = (split.at(position) for position in split.matching(None, None))
    if missing := [task.id for task in tasks if task.id not in files]:
        logger.warning(
            "%s has no file for %s, which count as wrong", folder, counted(len(missing), "task")
        )
    answers += [Answer(task_id, "") for task_id in missing]
    return [replace(a, key=key) for a, key in zip(answers, [*files, *missing], strict=True)]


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
    """Find the answer's field. Records often carry the gold too, as `sql` or `query`."""
    found = list(filter(_PREDICTED.fullmatch, spelt))
    if not found and (found := [name for name in spelt if name in _PLAIN]):
        others = (name for name in spelt if name in found or not _NOT_AN_ANSWER.search(name))
        with_sql = [n for n in others if any(_has_sql(n, each.get(n)) for each in fields)]
        found = with_sql if len(with_sql) > 1 or len(found) > 1 else found
    if len(found) != 1:
        choices = ", ".join(spelt[name] for name in found or spelt)
        raise DataError(f"{path}: name the field that holds the answer with --field: {choices}")
    return found[0]


def _has_sql(name: str, value: object) -> bool:
    """Tell whether a value is SQL or, in a field that may be the answer, a reply with some."""
    text = _as_reply(value) if name in _PLAIN else None
    return bool(_SQL.match(str(value)) or (text and final_query(text)))


def _as_reply(value: object) -> str | None:
    if isinstance(value, list):
        with suppress(RecursionError):
            return final_turn(json.loads(json_text(value)))
    return value if isinstance(value, str) else None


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
    if (reply := _as_reply(value)) is not None:
        value = reply
    if isinstance(value, list):
        if not all(each is None or isinstance(each, str | int) for each in value):
            raise DataError(f"{path}, {place}: {_NOT_TEXT}")
        return Answer(place, "", listed=tuple(_from_value(path, place, each).sql for each in value))
    # BIRD's scripts write 0 where a model gave nothing.
    answer = _answer(place, value if isinstance(value, str) else "")
    return replace(answer, sql=typed_command("answer", answer.sql).argument)


def _answer(place: str, text: str) -> Answer:
    sql, mark, database = text.rpartition(_BIRD_MARK)
    return Answer(place, sql.strip(), database.strip() or None) if mark else Answer(place, text)


class _Placer:
    """Matches the answers of one file to a split's tasks."""

    def __init__(self, path: Path, split: Split) -> None:
        self._path, self._split = path, split.name
        self._has_dialogues = "dialogue" in split.kinds
        self._entries = [split.at(position) for position in range(split.size)]

    def of_lines(self, lines: list[Answer]) -> list[tuple[str, ...]]:
        """Place a file's lines. A blank one is a missing answer, or the end of a dialogue."""
        if self._has_dialogues:
            return self._queries(self._between_blanks(lines))
        while len(lines) > len(self._entries) and _is_blank(lines[-1]):
            lines = lines[:-1]
        return self.of_values(lines)

    def of_values(self, answers: list[Answer]) -> list[tuple[str, ...]]:
        is_keyed = answers and answers[0].key is not None
        return self._queries(self._by_key(answers) if is_keyed else self._in_order(answers))

    def _between_blanks(self, lines: list[Answer]) -> _Groups:
        """Group lines into dialogues by blank lines, or failing that by their numbers of turns."""
        blocks = [list(block) for is_blank, block in groupby(lines, _is_blank) if not is_blank]
        pairs = list(zip(blocks, self._entries, strict=False))
        misfit = next((pair for pair in pairs if not _fits(*pair)), None)
        if len(blocks) == len(self._entries) and not misfit:
            return blocks
        if groups := self._by_turn_counts(lines, gap=1):
            return groups
        if len(blocks) == 1 and (groups := self._by_turn_counts(blocks[0], gap=0)):
            return groups
        count = len(self._entries)
        fault = f"it answers {counted(len(blocks), 'dialogue')}, and {self._split} has {count}"
        if misfit and len(blocks) >= min(count, 2):
            block, task = misfit
            assert isinstance(task, Task)
            fault = f"{block[0].place} starts {_miscount(block, task)}"
        raise DataError(
            f"{self._path}: {fault}. Give a line a turn, with a blank line between dialogues, in "
            "the split's order, skipped dialogues included"
        )

    def _by_turn_counts(self, answers: list[Answer], gap: int) -> _Groups | None:
        """Group answers by each task's turns, with `gap` blanks after each. None if they misfit."""
        groups, start = [], 0
        for entry in self._entries:
            if isinstance(entry, Task):
                end = start + len(entry.turns())
            elif gap:
                after = range(start + 1, len(answers))
                end = next((n for n in after if _is_blank(answers[n])), len(answers))
            else:
                return None  # How many turns a skipped dialogue has is not known.
            if end > len(answers) or not all(map(_is_blank, answers[end : end + gap])):
                return None
            groups.append(answers[start:end])
            start = end + gap
        return groups if all(map(_is_blank, answers[start:])) else None

    def _in_order(self, answers: list[Answer]) -> _Groups:
        path, count = self._path, len(self._entries)
        if len(answers) == count:
            return [[answer] for answer in answers]
        if self._has_dialogues:
            if groups := self._by_turn_counts(answers, gap=0):
                return groups
            raise DataError(
                f"{path} has {len(answers)} answers, which do not match the turns of the {count} "
                f"tasks of {self._split}. Give each its task_id, or give a list for each dialogue"
            )
        unit = "answers" if path.suffix.lower() == ".json" else "lines"
        raise DataError(
            f"{path} has {len(answers)} {unit}, but {self._split} has {count} tasks. "
            "Give one answer a task, in the split's order, skipped tasks included"
        )

    def _by_key(self, answers: list[Answer]) -> _Groups:
        path, entries = self._path, self._entries
        positions = {key: n for n, entry in enumerate(entries) for key in (str(n), entry.id)}
        placed: dict[int, list[Answer]] = defaultdict(list)
        for answer in answers:
            if (position := positions.get(str(answer.key))) is None:
                raise DataError(
                    f"{path}, {answer.place}: {self._split} has no task {answer.key!r}. "
                    f"Its positions are 0 to {len(entries) - 1}. Is --split the right one?"
                )
            for other in placed[position]:
                if not self._has_dialogues or answer.turn == other.turn is not None:
                    what = "turn" if self._has_dialogues else "task"
                    raise DataError(f"{path}, {answer.place}: {other.place} is for the same {what}")
            placed[position].append(answer)
        for position, entry in enumerate(entries):
            if position not in placed and isinstance(entry, Task):
                raise DataError(
                    f"{path} has {len(answers)} answers, and none for {entry.id}, at position "
                    f"{position}. Give a blank one for each task that has none"
                )
        return [self._by_turn(placed[position]) for position in range(len(entries))]

    def _by_turn(self, group: list[Answer]) -> list[Answer]:
        """Turns may count from 0 or from 1. Without numbers, they stay in the file's order."""
        numbers = sorted(answer.turn for answer in group if answer.turn is not None)
        if numbers and numbers not in ([*range(len(group))], [*range(1, len(group) + 1)]):
            raise DataError(
                f"{self._path}: the {len(group)} answers to {group[0].key} have the turns "
                f"{', '.join(map(str, numbers[:20]))}. Number each, from 0 or from 1"
            )
        return sorted(group, key=lambda answer: answer.turn or 0)

    def _queries(self, groups: _Groups) -> list[tuple[str, ...]]:
        """Return each turn's answer, for each position of the split. A skipped task has none."""
        pairs = [
            list(zip(self._spread(group, entry), entry.turns(), strict=True))
            if isinstance(entry, Task)
            else []
            for group, entry in zip(groups, self._entries, strict=True)
        ]
        _check_tasks(self._path, [pair for own in pairs for pair in own])
        # A query with tabs of its own may still have the database's name after one.
        return [
            tuple(a.sql.rstrip(" \t").removesuffix(f"\t{turn.database.name}") for a, turn in own)
            for own in pairs
        ]

    def _spread(self, group: list[Answer], task: Task) -> list[Answer]:
        first, *others = group
        is_whole = task.kind == "dialogue" and not others
        if is_whole and first.listed:
            group = [replace(first, sql=sql, question=None, listed=None) for sql in first.listed]
        elif is_whole and _is_blank(first):
            group = [Answer(first.place, "")] * len(task.turns())
        if not _fits(group, task):
            raise DataError(f"{self._path}: {first.place} starts {_miscount(group, task)}")
        for answer in group:
            if answer.listed is not None and task.kind != "write":
                raise DataError(f"{self._path}, {answer.place}: {_NOT_TEXT}")
        return [replace(a, sql=as_script(a.listed)) if a.listed else a for a in group]


def _is_blank(answer: Answer) -> bool:
    return not (answer.sql.strip() or answer.listed)


def _fits(answers: Sequence[Answer], entry: Task | SkippedTask) -> bool:
    return not isinstance(entry, Task) or len(answers) == len(entry.turns())


def _miscount(answers: Sequence[Answer], task: Task) -> str:
    turns = counted(len(task.turns()), "turn")
    return f"{counted(len(answers), 'answer')} to {task.id}, which has {turns}"


def _check_tasks(path: Path, pairs: Sequence[tuple[Answer, Task]]) -> None:
    """Answers to another split, or in another order, would only look like a poor system's."""
    for answer, task in pairs:
        if answer.database and not _is_same_database(answer.database, task.database.name):
            raise DataError(
                f"{path}, {answer.place}: this answer names the database {answer.database!r}, but "
                f"{task.id} is on {task.database.name!r}. Check --split, and the answers' order"
            )
    _check_questions(path, pairs)


def _check_questions(path: Path, pairs: Sequence[tuple[Answer, Task]]) -> None:
    """Refuse answers to other questions. One may be reworded if its place is not in doubt."""
    questions = {plain_name(task.question) for _, task in pairs}
    stated = [(answer, task) for answer, task in pairs if answer.question]
    misplaced, reworded = [], []
    for answer, task in stated:
        theirs, ours = plain_name(answer.question or ""), plain_name(task.question)
        if theirs != ours and theirs in questions:
            misplaced.append((answer, task))
        elif ours not in theirs:  # A record may add the evidence to its question.
            reworded.append((answer, task))
    if 2 * len(reworded) > len(stated):
        misplaced += [(answer, task) for answer, task in reworded if answer.key != task.id]
    for answer, task in (misplaced or reworded)[:1]:
        message = f"{path}, {answer.place}: its question is not that of {task.id}"
        if misplaced:
            raise DataError(
                f"{message}. Check --split, and the answers' order. If the questions are only "
                "reworded, give each record its task_id"
            )
        logger.warning("%s. It is graded as a rewording", message)


def _is_same_database(named: str, name: str) -> bool:
    return name.lower() in (named.lower(), PureWindowsPath(named).stem.lower())
