"""Where a task file's table is kept: in memory, or for a large file in the cache.

An index is only a cache. One that is missing, stale or damaged is made again.
"""

import hashlib
import io
import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from sql_env.errors import DataError
from sql_env.server import files
from sql_env.server.files import cache_folder, stamp
from sql_env.server.tasks.layouts import TaskFile
from sql_env.server.tasks.records import Record, place, read_records
from sql_env.server.tasks.table import DamagedTableError, TaskTable, write_table
from sql_env.server.tasks.task_file import read_rows

logger = logging.getLogger(__name__)

LARGE_FILE_BYTES = 32 * 2**20


class TaskIndex:
    """A task file's tasks as they were when it was opened. Threads and forks may share one.

    Raises a DataError that names the line at fault.
    """

    def __init__(self, file: TaskFile) -> None:
        self._file, self._path, self._stamp = file, file.path, stamp(file.path)
        if self._stamp is None or self._stamp.size < LARGE_FILE_BYTES:
            self.table = self._checked(self._in_memory())
            return
        # The name begins with the file's path, and ends with all else that decides the content.
        self._prefix = _digest(os.path.realpath(file.path))
        version = _digest((self._stamp, *map(stamp, file.companions), _readers_source()))
        self._index = cache_folder() / "tasks" / f"{self._prefix}-{version}.index"
        self.table = self._on_disk(lambda _: None)

    def row(self, position: int) -> tuple[int, str, dict[str, Any]]:
        with suppress(DamagedTableError):
            return self.table.row(position)
        if stamp(self._path) != self._stamp:
            raise DataError(f"{self._path} has changed, and its index is damaged. Load it again")
        self.table = self._on_disk(lambda table: table.row(position))
        return self.table.row(position)

    def records(self, positions: Collection[int]) -> Iterator[tuple[int, Record]]:
        """Read some records from the file again. Raises DataError if it has changed."""
        self._require_unchanged()
        for position, record in enumerate(islice(read_records(self._path), max(positions) + 1)):
            if position in positions:
                self._require_unchanged()
                yield position, record
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if stamp(self._path) != self._stamp:
            raise DataError(f"{self._path} has changed since it was loaded. Load it again")

    def _in_memory(self) -> TaskTable:
        file = io.BytesIO()
        write_table(read_rows(self._file), file)
        content = file.getvalue()
        return TaskTable(lambda count, start: content[start : start + count], len(content))

    def _on_disk(self, probe: Callable[[TaskTable], object]) -> TaskTable:
        try:
            if table := self._stored(probe):
                return table
            self._index.parent.mkdir(parents=True, exist_ok=True)
            # Workers that start together wait for the first, and then find its index.
            with FileLock(self._index.with_name(f"{self._prefix}.lock")):
                return self._stored(probe) or self._store()
        except OSError as error:
            logger.warning("No index of %s can be kept in the cache: %s", self._path, error)
        try:
            return self._write(tempfile.TemporaryFile())
        except OSError as error:
            raise DataError(
                f"{self._path} is too large to hold in memory, and no index of it can be written: "
                f"{error.strerror}. Set SQL_ENV_CACHE to a folder with room"
            ) from error

    def _stored(self, probe: Callable[[TaskTable], object]) -> TaskTable | None:
        with suppress(OSError, DamagedTableError), self._index.open("rb") as file:
            table = _table_in(file)
            probe(table)
            return table
        return None

    def _store(self) -> TaskTable:
        for earlier in self._index.parent.glob(f"{self._prefix}-*"):  # A killed run's draft too.
            earlier.unlink()
        draft = self._index.with_suffix(".draft")
        try:
            table = self._write(draft.open("w+b"))
            draft.replace(self._index)
        finally:
            draft.unlink(missing_ok=True)
        return table

    def _write(self, file: BinaryIO) -> TaskTable:
        logger.warning("Indexing %s. For millions of tasks this takes minutes", self._path)
        with file:
            write_table(read_rows(self._file), file)
            return self._checked(_table_in(file))

    def _checked(self, table: TaskTable) -> TaskTable:
        lines: dict[str, int] = {}
        for position in table.possible_repeats():
            line, task_id, _ = table.row(position)
            if task_id in lines:
                note = ". A task with no id takes its position from 0" * task_id.isdigit()
                raise DataError(
                    f"{self._path}, {place(self._path, line)}: the id {self._file.split}/{task_id} "
                    f"is already used on {place(self._path, lines[task_id])}{note}"
                )
            lines[task_id] = line
        return table


def _table_in(file: BinaryIO) -> TaskTable:
    """The table keeps a descriptor of its own, so it outlives the file's name."""
    descriptor = os.dup(file.fileno())
    read = partial(os.pread, descriptor)  # It moves no position that a thread or fork shares.
    weakref.finalize(read, os.close, descriptor).atexit = False
    return TaskTable(read, os.fstat(descriptor).st_size)


@cache
def _readers_source() -> str:
    """A change to any reader outdates every index, with no version for anyone to forget."""
    readers = [*sorted(Path(__file__).parent.glob("*.py")), Path(files.__file__)]
    return _digest([path.read_bytes() for path in readers])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
