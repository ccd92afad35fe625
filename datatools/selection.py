"""Choosing tasks to train on: by split, by weight, and by how often a run solved them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from random import Random

from sql_env.agents.evaluation.run_file import read_run
from sql_env.errors import DataError, NotFoundError, UsageError, validated
from sql_env.options import EpisodeOptions, ResetOptions
from sql_env.server.engines.result import QueryError
from sql_env.server.episode.draw import shuffled
from sql_env.server.episode.resources import Resources
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import MOST_CHECKED_AHEAD, Catalogue
from sql_env.server.tasks.task import Script, Task
from sql_env.vocabulary import EngineName


@dataclass(frozen=True, slots=True)
class Criteria:
    """Which tasks to take. docs/data.md describes each as an option of `data export`."""

    splits: Sequence[str] = ()
    """Names, or each as NAME=WEIGHT."""
    difficulty: str | None = None
    db_id: str | None = None
    run: Path | None = None
    min_pass_rate: float | None = None
    max_pass_rate: float | None = None
    limit: int | None = None
    seed: int | None = None
    quick: bool = False
    engine: EngineName | None = None
    now: datetime | None = None
    may_check_later: bool = False
    """Whether the reader of the tasks can pass over an unfit one for itself."""


class Selection:
    """The tasks that meet some criteria. `left_out` counts the others, by the reason."""

    def __init__(self, resources: Resources, criteria: Criteria) -> None:
        self._criteria, self._resources = criteria, resources
        self.left_out: Counter[str] = Counter()
        catalogue, run = resources.catalogue, criteria.run and criteria.run.expanduser()
        if run is None and (criteria.min_pass_rate, criteria.max_pass_rate) != (None, None):
            raise UsageError("A pass rate needs --run: the file of a `sql-env eval`")
        rates = None if run is None else pass_rates(run, resources)
        names, self._weights = _read_splits(criteria.splits, catalogue)
        names = names or list(dict.fromkeys(task.split for task in rates or ()))
        if not names:
            raise UsageError("Name the tasks with --split or --run. See `sql-env data list`")
        files = (catalogue.split(name).file for name in catalogue.splits)
        self.sources = [file.path for file in files if not file.is_extra or file.split in names]
        """The files that are read, which the output must not replace."""
        self.sources += [run] if run else []

        self._groups: list[Sequence[Task]] = []
        for splits in [[name] for name in names] if self._weights else [names]:
            tasks = catalogue.select(splits, criteria.difficulty, criteria.db_id)
            self._groups.append(tasks if rates is None else self._in_range(tasks, splits, rates))

    @property
    def most(self) -> int:
        """The most tasks that there can be."""
        count = sum(map(len, self._groups))
        return min(count, self._criteria.limit or count)

    @cached_property
    def is_unchecked(self) -> bool:
        """Whether there are so many tasks that it is left to their reader to check them."""
        criteria = self._criteria
        may_wait = criteria.may_check_later and not (criteria.quick or criteria.run)
        return may_wait and self.most > MOST_CHECKED_AHEAD

    def __iter__(self) -> Iterator[Task]:
        """Yield the tasks, or raise NotFoundError if there is none."""
        seed, streams = self._criteria.seed, []
        for tasks in self._groups:
            in_order = iter(tasks) if seed is None else shuffled(tasks, Random(seed))
            streams.append(filter(self._is_fit, in_order))
        chosen = islice(_mixed(streams, self._weights or [1]), self._criteria.limit)
        first = next(chosen, None)
        if first is None:
            raise NotFoundError(f"No task is left. {self.why_left_out()}")
        yield first
        yield from chosen

    def why_left_out(self) -> str:
        reasons = [f"{count} {reason}" for reason, count in self.left_out.items() if count]
        return f"Left out: {', '.join(reasons)}" if reasons else ""

    def _is_fit(self, task: Task) -> bool:
        if task.has_only_result:
            self.left_out["whose gold is only a result"] += 1
            return False
        # A repair's prompt needs its gold to run, and every prompt needs its database.
        if self.is_unchecked and not (
            task.faulty_query or isinstance(task.database.location, Script)
        ):
            return True
        played = self._resources.on_engine(task, self._criteria.engine, self._criteria.now)
        kind = kind_of(self._resources.prepared, played)
        try:
            kind.check()
            is_fit = self._criteria.quick or self.is_unchecked or kind.can_be_drawn()
        except QueryError:
            is_fit = False
        self.left_out["with an unsound gold query"] += not is_fit
        return is_fit

    def _in_range(
        self, matching: Sequence[Task], splits: list[str], rates: Mapping[Task, float]
    ) -> list[Task]:
        """Filter by pass rate. By default 0 and 1 are left out, as equal rewards teach nothing."""
        criteria = self._criteria
        low, high = criteria.min_pass_rate, criteria.max_pass_rate
        played = [
            task
            for task in rates
            if task.split in splits
            and criteria.difficulty in (None, task.difficulty)
            and criteria.db_id in (None, task.database.name)
        ]
        self.left_out["that the run did not grade"] += len(matching) - len(played)
        kept = []
        for task in sorted(played, key=lambda task: (splits.index(task.split), task.index)):
            if rates[task] == 0 if low is None else rates[task] < low:
                self.left_out["never solved" if low is None else "below --min-pass-rate"] += 1
            elif rates[task] == 1 if high is None else rates[task] > high:
                self.left_out["always solved" if high is None else "above --max-pass-rate"] += 1
            else:
                kept.append(task)
        if not kept:
            raise NotFoundError(
                f"No task of {', '.join(splits)} is left. {self.why_left_out()}. Set "
                "--min-pass-rate and --max-pass-rate, or make a run with more --samples"
            )
        return kept


def pass_rates(path: Path, resources: Resources) -> dict[Task, float]:
    """Return the share of each task's graded episodes that are correct, by the run's own rule.

    The answers are graded again, since a gold, a database or the grader may have changed.
    """
    run = read_run(path)
    are_correct = cache(partial(_are_correct, resources, run.config.options))
    graded: Counter[Task] = Counter()
    correct: Counter[Task] = Counter()
    for episode in run.episodes.values():
        if episode.failure:  # An endpoint's failure says nothing of the task.
            continue
        try:
            task = resources.catalogue.get(episode.task_id)
        except NotFoundError as error:
            raise DataError(f"{path} is a run on other tasks. Give its --data. {error}") from None
        if not episode.is_on(task):
            raise DataError(f"{path} is a run on other tasks: {task.id} had another question")
        graded[task] += 1
        correct[task] += are_correct(task, tuple(turn.answer for turn in episode.each_turn()))
    if not graded:
        raise DataError(f"{path} holds no graded episode")
    return {task: correct[task] / count for task, count in graded.items()}


def _are_correct(
    resources: Resources, options: EpisodeOptions, task: Task, answers: Sequence[str | None]
) -> bool:
    kind = kind_of(resources.prepared, resources.on_engine(task, options.engine, options.now))
    grading = options.model_copy(update={"reward": "binary"})
    try:
        kind.check()
    except QueryError:
        return False
    return all(
        sql is not None and turn.verify(sql, turn.run(sql), grading).correct
        for turn, sql in zip(kind.turns(), answers, strict=True)
    )


def _read_splits(given: Sequence[str], catalogue: Catalogue) -> tuple[list[str], list[float]]:
    """Return the splits' names, and their weights if they have any."""
    weighted = [text for text in given if "=" in text and text not in catalogue.splits]
    if not weighted:
        return list(dict.fromkeys(given)), []
    weights = {}
    for text in given:
        name, _, weight = text.rpartition("=")
        try:
            weights[name] = float(weight)
        except ValueError:
            raise UsageError(f"Give every split as NAME=WEIGHT, or none: not {text!r}") from None
        catalogue.split(name)
    if len(weights) < len(given):
        raise UsageError("A split is given two weights")
    validated(ResetOptions, {"split": weights})
    return [name for name in weights if weights[name]], list(filter(None, weights.values()))


def _mixed(streams: Sequence[Iterator[Task]], weights: Sequence[float]) -> Iterator[Task]:
    """Take from whichever is furthest behind its share, until that one has no more."""
    taken = [0] * len(streams)
    while True:
        turn = min(range(len(streams)), key=lambda n: (taken[n] + 0.5) / weights[n])
        if (task := next(streams[turn], None)) is None:
            return
        taken[turn] += 1
        yield task
