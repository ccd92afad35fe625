"""Chooses a task for a reset, by name or by a draw, and lists tasks for OpenEnv's task API."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from random import Random

from typing_extensions import TypedDict

from sql_env.errors import NotFoundError, UsageError
from sql_env.options import ResetOptions, Splits
from sql_env.server.blocking import random_seed
from sql_env.server.engines.result import QueryError
from sql_env.server.episode.resources import Resources
from sql_env.server.grading.prepared.played import can_move, on_engine
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import Catalogue
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import DIFFICULTIES

logger = logging.getLogger(__name__)


def choose_task(catalogue: Catalogue, prepared: PreparedTasks, options: ResetOptions) -> Task:
    """Return the task to play, on its engine. Raise UsageError if the options contradict it."""
    name, difficulty = _one_of("task_id", options.task_id, options.task_name), options.difficulty
    if name in DIFFICULTIES:
        name, difficulty = None, _one_of("difficulty", difficulty, name)  # type: ignore[assignment]
    splits = None if options.split is None else _names(catalogue, options.split)

    if name is not None:
        task = task_named(catalogue, name)
    elif options.index is not None:
        if splits and len(splits) > 1:
            raise UsageError("index is a position in one split, but several were given")
        task = catalogue.at((splits or catalogue.default_splits)[0], options.index)
    else:
        candidates = _candidates(catalogue, options, splits, difficulty)
        return _first_drawable(prepared, candidates, options)

    if splits and task.split not in splits:
        asked = " or ".join(map(repr, splits))
        raise UsageError(f"{task.id} has split {task.split!r}, but {asked} was asked for")
    for option, wanted, actual in (
        ("index", options.index, task.index),
        ("difficulty", difficulty, task.difficulty),
        ("db_id", options.db_id, task.database.name),
    ):
        if wanted not in (None, actual):
            raise UsageError(f"{task.id} has {option} {actual!r}, but {wanted!r} was asked for")
    task = on_engine(prepared, task, options.engine, options.now, refresh=True)
    try:
        kind_of(prepared, task).check()
    except QueryError as error:
        raise unplayable(task, error) from None
    return task


def task_named(catalogue: Catalogue, name: str | int) -> Task:
    """Find a task by its id. A bare number names a task of the first built-in split."""
    return catalogue.get(f"ecommerce/{name}" if str(name).isdigit() else str(name))


def unplayable(task: Task, error: QueryError) -> UsageError:
    """Make the error for a task whose gold does not run."""
    return UsageError(f"{task.id} cannot be played, as its gold query fails: {error}")


def shuffled(tasks: Sequence[Task], random: Random) -> Iterator[Task]:
    """Yield tasks in the order of `random.sample`, at no cost for those that are not taken."""
    moved: dict[int, int] = {}
    for left in range(len(tasks), 0, -1):
        chosen = random.randrange(left)
        yield tasks[moved.get(chosen, chosen)]
        moved[chosen] = moved.pop(left - 1, left - 1)


def _first_drawable(prepared: PreparedTasks, tasks: Iterator[Task], options: ResetOptions) -> Task:
    """Take the first task fit for a draw, or else, with a warning, one that a constant passes."""
    engine, weak, other = options.engine, None, None
    for candidate in tasks:
        if candidate.has_only_result:
            continue
        if not can_move(candidate, engine):
            other = candidate
            continue
        task = on_engine(prepared, candidate, engine, options.now, refresh=True)
        if (kind := kind_of(prepared, task)).can_be_drawn():
            return task
        if weak is None and kind.is_playable() and not kind.has_wrong_gold():
            weak = task
    if weak is None:
        if other is not None:
            on_engine(prepared, other, engine)  # It raises, and says why.
        raise NotFoundError(
            "No matching task has a sound gold query. `sql-env data check` says why"
        )
    logger.warning("Every matching task can be passed by a constant. `sql-env data check` says why")
    return weak


def _one_of(option: str, *spellings: str | int | None) -> str | None:
    """Return the value of an option that has several spellings, which must agree."""
    given = list(dict.fromkeys(str(value) for value in spellings if value is not None))
    if len(given) > 1:
        raise UsageError(f"{option} is given twice, as {given[0]!r} and as {given[1]!r}")
    return given[0] if given else None


def _names(catalogue: Catalogue, splits: Splits) -> list[str]:
    """List the splits that may give a task, sorted so that their order changes no draw."""
    if isinstance(splits, str):
        return [splits]
    names = sorted({catalogue.split(name).name for name in splits})
    return [name for name in names if not isinstance(splits, Mapping) or splits[name]]


def _candidates(
    catalogue: Catalogue, options: ResetOptions, splits: list[str] | None, difficulty: str | None
) -> Iterator[Task]:
    """Yield every matching task, in the order in which the seed tries them."""
    seed = random_seed() if options.seed is None else options.seed
    tasks = catalogue.select(splits, difficulty, options.db_id)
    if not splits or not isinstance(options.split, Mapping):
        yield from _in_random_order(tasks, Random(seed))
        return
    # The split is drawn separately, so a seed gives the task that it gives in that split alone.
    split_random = Random(f"split {seed}")
    weights = {name: options.split[name] for name in splits}
    while weights:
        [name] = split_random.choices(list(weights), list(weights.values()))
        del weights[name]
        if tasks := catalogue.matching([name], difficulty, options.db_id):
            yield from _in_random_order(tasks, Random(seed))


def _in_random_order(tasks: Sequence[Task], random: Random) -> Iterator[Task]:
    yield random.choice(tasks)  # Nearly always, no other is needed.
    yield from shuffled(tasks, random)


MOST_LISTED_BY_A_SERVER = 100_000
"""One request for millions would take gigabytes, and hold up every episode."""


class TaskInfo(TypedDict, total=False):
    """What may be told of a task. One that is not `available` has only its place."""

    task_id: str
    split: str
    index: int
    available: bool
    db_id: str
    difficulty: str
    question: str
    """A dialogue gives only its first question."""
    kind: str
    """Left out for a question."""


def task_info(task: Task) -> TaskInfo:
    """Describe a task without its gold."""
    info: TaskInfo = {
        "task_id": task.id,
        "split": task.split,
        "index": task.index,
        "available": True,
        "db_id": task.database.name,
        "difficulty": task.difficulty,
        "question": task.question,
    }
    return info if task.kind == "question" else {**info, "kind": task.kind}


class TaskApi:
    """The methods of an environment that list its tasks."""

    _resources: Resources
    _most_listed: int | None = None

    def list_splits(self) -> list[dict[str, str]]:
        catalogue = self._resources.catalogue
        return [
            {"name": name, "type": _split_type(name, catalogue.default_splits)}
            for name in catalogue.splits
        ]

    def num_tasks(self, split: str) -> int:
        return self._resources.catalogue.size(split)

    def get_task(self, split: str, index: int) -> TaskInfo:
        return task_info(self._resources.catalogue.at(split, index))

    def list_tasks(self, split: str) -> list[TaskInfo]:
        return self.get_task_range(split)

    def get_task_range(
        self, split: str, start: int | None = None, stop: int | None = None
    ) -> list[TaskInfo]:
        indexes = range(self.num_tasks(split))[start:stop]
        if self._most_listed and len(indexes) > self._most_listed:
            raise UsageError(
                f"{len(indexes):,} tasks are too many to list at once. Ask `task_range` for up to "
                f"{self._most_listed:,} at a time"
            )
        tasks = []
        for index in indexes:
            try:
                tasks.append(self.get_task(split, index))
            except NotFoundError:
                tasks.append({"split": split, "index": index, "available": False})
        return tasks


def _split_type(name: str, defaults: tuple[str, ...]) -> str:
    if name.endswith("test"):
        return "test"
    return "train" if name in defaults or name.endswith(("train", "others")) else "validation"
