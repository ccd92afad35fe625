"""Which task, and which turn of a dialogue, each answer of a file is for."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PureWindowsPath

from sql_env.errors import DataError
from sql_env.server.engines.links import plain_name
from sql_env.server.engines.render import counted
from sql_env.server.tasks.split import SkippedTask, Split
from sql_env.server.tasks.statements import as_script
from sql_env.server.tasks.task import Task

logger = logging.getLogger(__name__)

NOT_TEXT = "an answer is text, not a list or an object"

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
    """In place of `sql`: a dialogue's answers, or a write's statements."""


class Places:
    """Deals the answers of one file out to a split's tasks."""

    def __init__(self, path: Path, split: Split) -> None:
        self._path, self._split = path, split.name
        self._has_dialogues = "dialogue" in split.kinds
        self._entries = [split.at(position) for position in range(split.size)]

    def of_lines(self, lines: list[Answer]) -> list[tuple[str, ...]]:
        """A blank line is a missing answer, or the end of a dialogue."""
        if self._has_dialogues:
            return self._queries(self._between_blanks(lines))
        while len(lines) > len(self._entries) and _is_blank(lines[-1]):
            lines = lines[:-1]
        return self.of_values(lines)

    def of_values(self, answers: list[Answer]) -> list[tuple[str, ...]]:
        is_keyed = answers and answers[0].key is not None
        return self._queries(self._by_key(answers) if is_keyed else self._in_order(answers))

    def _between_blanks(self, lines: list[Answer]) -> _Groups:
        """Where a turn's line is blank too, or no line is, the numbers of turns tell them apart."""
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
        """None unless they come out even, with `gap` blank ones after each task's."""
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
        """For each position of the split, an answer for each turn. A skipped task has none."""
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
                raise DataError(f"{self._path}, {answer.place}: {NOT_TEXT}")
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
