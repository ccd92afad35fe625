"""From a task file's records to its tasks."""

from dataclasses import dataclass
from functools import cache

from sql_env.data import BUILT_IN
from sql_env.errors import DataError
from sql_env.server.tasks.databases import MissingDatabase, find_database
from sql_env.server.tasks.difficulty import derive_difficulty
from sql_env.server.tasks.layouts import TaskFile
from sql_env.server.tasks.records import read_records
from sql_env.server.tasks.task import DatabaseRef, Task


@dataclass(frozen=True, slots=True)
class SkippedTask:
    id: str
    database: MissingDatabase


def read_task_file(file: TaskFile) -> tuple[Task | SkippedTask, ...]:
    @cache
    def database_named(name: str) -> DatabaseRef | MissingDatabase:
        found = find_database(name, file.database_folders)
        if isinstance(found, MissingDatabase) and name in BUILT_IN:
            return DatabaseRef(name, BUILT_IN[name])
        return found

    difficulty_of = cache(derive_difficulty)  # Paraphrases share a gold.
    entries: list[Task | SkippedTask] = []
    for index, record in enumerate(read_records(file.path)):
        f: dict = dict(record.fields)
        task_id = f"{file.split}/{f.get('id', index)}"
        database = database_named(f.get("db") or f["db_id"])
        if isinstance(database, MissingDatabase):
            entries.append(SkippedTask(task_id, database))
            continue
        entries.append(
            Task(
                task_id,
                file.split,
                index,
                database,
                f["question"],
                f["query"],
                f.get("difficulty") or difficulty_of(f["query"]),
                f.get("hint"),
                f.get("evidence"),
                f.get("ordered"),
            )
        )
    if not entries:
        raise DataError(f"{file.path} holds no tasks")
    return tuple(entries)
