"""Choosing tasks to train on: by split, by weight, by their faults, and by a run's pass rates."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean

from sql_env.datatools.checking import Duplicates, Leaks, outvoted, read_samples, verdicts
from sql_env.errors import NotFoundError, UsageError, validated
from sql_env.options import ResetOptions
from sql_env.server.engines.result import QueryError
from sql_env.server.episode.draw import shuffled
from sql_env.server.episode.resources import Resources
from sql_env.server.grading.audit import FAULTS, Finding
from sql_env.server.kinds import Question, kind_of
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
    drop: Sequence[str] = ()
    """Faults that `data check` finds, or "all"."""
    against: Sequence[str] = ()


class Selection:
    """The tasks that meet some criteria. `left_out` counts the others, by the reason."""

    def __init__(self, resources: Resources, criteria: Criteria) -> None:
        self._criteria, self._resources = criteria, resources
        self.left_out: Counter[str] = Counter()
        catalogue, run = resources.catalogue, criteria.run and criteria.run.expanduser()
        has_rates = (criteria.min_pass_rate, criteria.max_pass_rate) != (None, None)
        if run is None and has_rates:
            raise UsageError("A pass rate needs --run: the file of a `sql-env eval`")
        self._drop = _read_faults(criteria)
        self._samples = read_samples(
            [run] if run else [], resources, picks_splits=not criteria.splits
        )
        # A run that is given to find wrong golds filters by pass rate only if that is asked for.
        rates = self._pass_rates() if run and (has_rates or "outvoted" not in self._drop) else None
        names, self._weights = _read_splits(criteria.splits, catalogue)
        names = names or list(dict.fromkeys(task.split for task in self._samples))
        if not names:
            raise UsageError("Name the tasks with --split or --run. See `sql-env data list`")
        self._leaks, self._duplicates = Leaks(resources, criteria.against, names), Duplicates()
        files = (catalogue.split(name).file for name in catalogue.splits)
        read = {*names, *criteria.against}
        self.sources = [file.path for file in files if not file.is_extra or file.split in read]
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
        may_wait = criteria.may_check_later and not (criteria.quick or criteria.run or self._drop)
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
        findings = self._findings(task, kind) if is_fit and self._drop else ()
        if fault := next((each.fault for each in findings if each.fault in self._drop), None):
            self.left_out[f"with the fault `{fault}`"] += 1
        return is_fit and not fault

    def _findings(self, task: Task, kind: Question) -> Iterator[Finding]:
        """Yield faults as they are found. Duplicates come last, so that one sound copy is kept."""
        yield from self._leaks.of(task)
        if "outvoted" in self._drop:
            yield from outvoted(self._resources, task, self._samples.get(task, ()))
        if self._drop - {"leaked", "outvoted", "duplicate"}:
            yield from kind.audit()
        yield from self._duplicates.of(task)

    def _pass_rates(self) -> dict[Task, float]:
        """Return the share of each task's graded episodes that are correct."""
        return {
            task: fmean(map(all, verdicts(self._resources, task, samples)))
            for task, samples in self._samples.items()
        }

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


def _read_faults(criteria: Criteria) -> set[str]:
    """Return the faults to drop. Naming a split to check against is asking to drop its leaks."""
    faults = {name.strip() for text in criteria.drop for name in text.split(",")}
    for name in sorted(faults - {"all", *FAULTS}):
        raise UsageError(f"There is no fault {name!r}. Choose from: all, {', '.join(FAULTS)}")
    if "outvoted" in faults and not criteria.run:
        raise UsageError("--drop outvoted needs --run: the file of a `sql-env eval`")
    if "leaked" in faults and not criteria.against:
        raise UsageError("--drop leaked needs --against: the split that must not leak")
    return {*FAULTS} if "all" in faults else faults | ({"leaked"} if criteria.against else set())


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
