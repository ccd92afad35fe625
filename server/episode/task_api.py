"""OpenEnv's task API. Positions are those of reset's `index`, so skipped tasks keep theirs."""

from typing_extensions import TypedDict

from sql_env.errors import NotFoundError, UsageError
from sql_env.server.episode.resources import Resources
from sql_env.server.tasks.task import Task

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
