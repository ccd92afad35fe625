"""Spider episodes: describe, sample, a wrong query, the gold."""

import logging
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from harness import Script

from sql_env.server.engines.result import QueryError
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import Task

logging.getLogger("sql_env").setLevel(logging.ERROR)


class Workload:
    def __init__(self, spider: Path, split: str) -> None:
        self._prepared = PreparedTasks()
        self._serial = count(100_000)
        self.tasks = [task for task in load_catalogue([spider]).splits[split] if self._runs(task)]

    def _runs(self, task: Task) -> bool:
        try:
            self._prepared.key(task)
        except QueryError:
            return False
        return True

    def scripts(self, view: str, tasks: Iterable[Task] | None = None) -> Iterator[Script]:
        """No two queries have the same text, and no two wrong ones the same result."""
        for task in self.tasks if tasks is None else tasks:
            gold, serial = task.gold.rstrip("; \t"), next(self._serial)
            tables = self._prepared.open(task.database).tables
            table = next((t for t in tables if t.lower() in gold.lower()), next(iter(tables)))
            replies = (
                f"DESCRIBE {table}",
                f"SAMPLE {table}",
                f"QUERY SELECT *, {serial} AS extra FROM ({gold}) AS g",
                f"QUERY {gold} /* {serial} */",
            )
            yield Script({"task_id": task.id, "view": view}, replies)

    def first_pass(self, view: str) -> Iterator[Script]:
        """The same, with the gold's columns renamed, so that a later pass shows new text."""
        for task, script in zip(self.tasks, self.scripts(view), strict=True):
            width = len(self._prepared.key(task).expected.gold.columns)
            names = ", ".join(f"c{n}" for n in range(width))
            renamed = f"QUERY WITH g({names}) AS ({task.gold.rstrip('; ')}) SELECT * FROM g"
            yield Script(script.options, (*script.replies[:3], renamed))
