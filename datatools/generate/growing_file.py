"""A task file that gains a line for each task as it is made, so that a stop loses nothing."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sql_env.errors import UsageError
from sql_env.server.tasks.task import Task
from sql_env.server.tasks.task_file import as_record

_OPENING = b'{"version": '


class GrowingFile:
    """The tasks that models have written for one database. Nothing changes until one is added."""

    def __init__(self, file: BinaryIO, db: str, model: str) -> None:
        self.records: list[dict[str, Any]] = []
        self._file, self._db, self._model = file, db, model
        self._end = 0  # Of what is kept.
        self._is_open = False  # The last line that is kept has no line break.
        self._last_id = 0

    def resume(self) -> bool:
        """Read the file, less a last line that was cut short. Tell whether it is such a file."""
        self._file.seek(0)
        for line in self._file:
            try:
                record = json.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                return not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
            if record is not None:
                fields = record if isinstance(record, dict) else {}
                has_all = all(
                    isinstance(fields.get(n), str) for n in ("model", "question", "query")
                )
                if not has_all or fields.get("db") != self._db:
                    return False
                self.records.append(record)
                number = str(record.get("id"))
                self._last_id = max(self._last_id, int(number) if number.isdecimal() else 0)
            self._end, self._is_open = self._end + len(line), not line.endswith(b"\n")
        return True

    def append(self, task: Task) -> None:
        self._last_id += 1
        record = as_record(task, self._db) | {"id": str(self._last_id), "model": self._model}
        line = b"\n" * self._is_open + json.dumps(record, ensure_ascii=False).encode() + b"\n"
        self._file.truncate(self._end)
        self._file.write(line)
        self._file.flush()
        self._end, self._is_open = self._end + len(line), False
        self.records.append(record)


@contextmanager
def growing_file(path: Path, db: str, model: str, *, force: bool) -> Iterator[GrowingFile]:
    """Go on with the file at `path`, or with `force` replace it once there is a first task."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another command is writing to {path}") from None
        tasks = GrowingFile(file, db, model)
        if not force and not tasks.resume():
            raise UsageError(
                f"{path} already exists, and is not a file of model-written tasks for {db}. "
                "Choose another --out, or add --force to replace it"
            )
        try:
            yield tasks
        finally:
            if is_new and not tasks.records:
                path.unlink()
