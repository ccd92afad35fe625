"""The faults that a task shows only beside others: in its split, in another split, or in a run."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sql_env.agents.runs.run_file import read_run
from sql_env.datatools.splitting import likenesses, plain_words
from sql_env.errors import DataError, NotFoundError, UsageError
from sql_env.options import EpisodeOptions
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.episode.resources import Resources
from sql_env.server.grading.audit import Finding
from sql_env.server.grading.compare.expected import is_blank
from sql_env.server.kinds import Question, kind_of
from sql_env.server.tasks.task import Task


class Sample(NamedTuple):
    """An episode's answer to each turn, and the options of its run."""

    answers: tuple[str | None, ...]
    options: EpisodeOptions


def read_samples(
    paths: Iterable[Path], resources: Resources, *, picks_splits: bool = False
) -> dict[Task, list[Sample]]:
    """Collect each task's graded episodes from some runs, which may pick the splits to train on."""
    samples = defaultdict(list)
    for path in dict.fromkeys(path.expanduser() for path in paths):
        run = read_run(path)
        if picks_splits:
            run.require_one_split()
        # An endpoint's failure says nothing of the task.
        episodes = [episode for episode in run.episodes.values() if not episode.failure]
        if not episodes:
            raise DataError(f"{path} holds no graded episode")
        for episode in episodes:
            try:
                task = resources.catalogue.get(episode.task_id)
            except NotFoundError as error:
                raise DataError(
                    f"{path} is a run on other tasks. Give its --data. {error}"
                ) from None
            if not episode.is_on(task):
                raise DataError(f"{path} is a run on other tasks: {task.id} had another question")
            answers = tuple(turn.answer for turn in episode.each_turn())
            samples[task].append(Sample(answers, run.options_of(episode)))
    return dict(samples)


def verdicts(resources: Resources, task: Task, samples: Sequence[Sample]) -> list[list[bool]]:
    """Grade each sample's turns again, as a gold, a database or the grader may have changed."""

    def graded(sample: Sample) -> list[bool]:
        kind = _as_played(resources, task, sample.options)
        grading = sample.options.model_copy(update={"reward": "binary"})
        try:
            kind.check()
        except QueryError:
            return [False] * len(sample.answers)
        return [
            sql is not None and turn.verify(sql, turn.run(sql), grading).correct
            for turn, sql in zip(kind.turns(), sample.answers, strict=True)
        ]

    return list(map(cache(graded), samples))


def _as_played(resources: Resources, task: Task, options: EpisodeOptions) -> Question:
    return kind_of(resources.prepared, resources.on_engine(task, options.engine, options.now))


def outvoted(resources: Resources, task: Task, samples: Sequence[Sample]) -> Iterator[Finding]:
    """Find each gold that no sample matched, where most of the samples agree on another result."""
    if len(samples) < 2:
        return
    graded = zip(*verdicts(resources, task, samples), strict=True)
    for number, are_correct in enumerate(graded):
        votes = defaultdict(list)
        for answers, options in () if any(are_correct) else samples:
            turn, sql = _as_played(resources, task, options).turns()[number], answers[number]
            if sql and (key := _result_key(turn, sql)):
                votes[key].append(sql)
        rivals: list[str] = max(votes.values(), key=len, default=[])
        if 2 * len(rivals) > len(samples):
            turn_text = f"turn {number + 1}: " * (task.kind == "dialogue")
            agreed = f"{len(rivals)} of {len(samples)} agree on another result"
            message = f"no sample matches it, and {agreed}"
            yield Finding("outvoted", turn_text + message, rival=min(rivals, key=len))


def _result_key(turn: Question, sql: str) -> str | None:
    """Name an answer's result. Answers that fail or find nothing agree on nothing."""
    try:
        answer = turn.run(sql)
        if isinstance(answer, QueryError):
            return None
        is_empty = is_blank(answer) if isinstance(answer, Result) else not answer.row_count
        return None if is_empty else turn.result_key(sql, answer)
    except QueryError:
        return None


class Leaks:
    """Finds the tasks of the `checked` splits that are like one of the splits `against`."""

    def __init__(
        self, resources: Resources, against: Sequence[str], checked: Sequence[str]
    ) -> None:
        for name in sorted({*against} & {*checked}):
            raise UsageError(f"{name} cannot be checked against itself. Name another --split")
        self._prepared = resources.prepared
        self._first_with: dict[Hashable, str] = {}
        for task in resources.catalogue.select(dict.fromkeys(against)) if against else ():
            for key in likenesses(self._prepared, task):
                self._first_with.setdefault(key, task.id)

    def of(self, task: Task) -> Iterator[Finding]:
        for key in likenesses(self._prepared, task) if self._first_with else ():
            if other := self._first_with.get(key):
                yield Finding("leaked", f"it has the same {key[0]} as {other}")
                return


class Duplicates:
    """Finds the tasks that ask, of the same database, what one before them asked."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[str, list[str]]] = {}

    def of(self, task: Task) -> Iterator[Finding]:
        told = [text for turn in task.turns() for text in (turn.question, turn.evidence)]
        words = (plain_words(text or "") for text in (*told, task.faulty_query))
        golds = [plain_words(turn.gold) for turn in task.turns()]
        key = task.database.location, task.now, *words
        first, its_golds = self._first.setdefault(key, (task.id, golds))
        if first != task.id:
            conflict = ", with another gold" * (golds != its_golds)
            yield Finding("duplicate", f"it asks the same as {first}{conflict}")
