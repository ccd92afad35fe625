"""A task file's tasks with their databases, each made only when it is asked for."""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
from numpy.typing import NDArray

from sql_env.errors import DataError
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import QueryError
from sql_env.server.tasks.databases import MissingDatabase, find_databases
from sql_env.server.tasks.index import TaskIndex
from sql_env.server.tasks.layouts import TaskFile
from sql_env.server.tasks.records import place
from sql_env.server.tasks.task import DatabaseRef, FollowUp, Task
from sql_env.vocabulary import DIFFICULTIES, parse_time

logger = logging.getLogger(__name__)

Positions = NDArray[np.intp]

_ENOUGH_TO_COMPILE = Budget(steps=1000, seconds=1, trusted=True)


@dataclass(frozen=True, slots=True)
class SkippedTask:
    """A task that cannot be played. It keeps its place, so that no id shifts."""

    id: str
    cause: MissingDatabase | str
    """The database that it lacks, or why it cannot be graded."""

    @property
    def reason(self) -> str:
        if isinstance(self.cause, str):
            return f"{self.id} was skipped because {self.cause}"
        return f"{self.id} was skipped because its database is missing: {self.cause.expected}"


class Split:
    """The tasks of one file. Raises a DataError that names the line at fault."""

    def __init__(self, file: TaskFile) -> None:
        self.file, self.name = file, file.split
        self._index = TaskIndex(file)
        self.records = self._index.records
        table = self._index.table
        self._database_codes, self._difficulty_codes = table.database_codes, table.difficulty_codes
        self.size = len(self._database_codes)
        self.kinds = table.kinds
        """The kinds of task that the file holds."""
        counts = np.bincount(~self._database_codes[self._database_codes < 0]).tolist()
        self.ungraded: dict[str, int] = dict(zip(table.causes, counts, strict=True))
        """How many tasks cannot be graded, by the cause."""

        found = find_databases(table.databases, file)
        self._by_code = [*found, *reversed(table.causes)]  # A cause's code counts from the end.
        self.databases = [each for each in found if isinstance(each, DatabaseRef)]
        self.missing = [each for each in found if isinstance(each, MissingDatabase)]
        self._codes_by_name: dict[str, list[int]] = {}
        for code, each in enumerate(found):
            if isinstance(each, DatabaseRef):
                self._codes_by_name.setdefault(each.name, []).append(code)
        is_found = np.array([isinstance(each, DatabaseRef) for each in self._by_code])
        self._usable: dict[str | None, Positions] = {
            None: np.flatnonzero(is_found[self._database_codes])
        }
        self._with_own_alternatives = self._not_queries(table.unproven)

    def _not_queries(self, positions: Iterable[int]) -> set[int]:
        """Find the tasks with an alternative that their database does not take as a query."""
        found, opened = set[int](), cache(_open)
        for position in positions:
            database = self._by_code[self._database_codes[position]]
            if not isinstance(database, DatabaseRef) or database.engine is not DEFAULT_ENGINE:
                continue
            line, _, fields = self._index.row(position)
            if fault := _first_fault(opened(database), fields["alternatives"]):
                if not found:
                    logger.warning(
                        "%s: passed over 'alternatives' where one is no query, as on %s: %s",
                        self.file.path,
                        place(self.file.path, line),
                        fault,
                    )
                found.add(position)
        return found

    def at(self, position: int) -> Task | SkippedTask:
        _, name, fields = self._index.row(position)
        database = self._by_code[self._database_codes[position]]
        if not isinstance(database, DatabaseRef):
            return SkippedTask(f"{self.name}/{name}", database)
        if later := fields.get("follow_ups"):
            fields["follow_ups"] = [FollowUp(**_frozen(turn)) for turn in later]
        if position in self._with_own_alternatives:
            del fields["alternatives"]
        if now := fields.get("now"):
            fields["now"] = parse_time(now)
        return Task(
            id=f"{self.name}/{name}",
            split=self.name,
            index=position,
            database=database,
            difficulty=DIFFICULTIES[self._difficulty_codes[position]],
            **_frozen(fields),
        )

    def get(self, task_id: str) -> Task | SkippedTask | None:
        positions = self._index.table.candidates(task_id.removeprefix(f"{self.name}/"))
        return next((entry for entry in map(self.at, positions) if entry.id == task_id), None)

    def skipped_on(self, database: MissingDatabase) -> SkippedTask:
        """The first task that needs a database."""
        position = int(np.argmax(self._database_codes == self._by_code.index(database)))
        return SkippedTask(self.at(position).id, database)

    def matching(self, difficulty: str | None, db_id: str | None) -> Positions:
        """The positions of the usable tasks that match."""
        if db_id is not None:
            codes = self._codes_by_name.get(db_id, [])
            positions = np.flatnonzero(np.isin(self._database_codes, codes, kind="sort"))
            return self._of_difficulty(positions, difficulty)
        if difficulty not in self._usable:  # Selections of several splits share these.
            self._usable[difficulty] = self._of_difficulty(self._usable[None], difficulty)
        return self._usable[difficulty]

    def search(self, text: str, first: int, end: int, difficulty: str | None) -> Iterator[Task]:
        """The usable tasks in a range of positions whose id or first question holds each word."""
        words, usable = text.lower().split(), self.matching(difficulty, None)
        wanted = set(usable[slice(*usable.searchsorted([first, end]))].tolist())
        if not wanted:
            return
        # Most rows are ruled out unparsed.
        plain = "".join(c.lower() if _is_packed_plainly(c) else " " for c in text).split()
        pieces = [piece.encode() for piece in plain if piece not in self.name.lower()]
        for position in self._index.table.holding(first, end, pieces):
            if position in wanted:
                _, name, fields = self._index.row(position)
                public = f"{self.name}/{name} {fields['question']}".lower()
                if all(word in public for word in words):
                    yield cast(Task, self.at(position))

    def _of_difficulty(self, positions: Positions, difficulty: str | None) -> Positions:
        if difficulty is None:
            return positions
        return positions[self._difficulty_codes[positions] == DIFFICULTIES.index(difficulty)]


class Tasks(Sequence[Task]):
    """The usable tasks of some splits that match a filter. Counting and slicing read no others."""

    def __init__(
        self, splits: Iterable[Split], difficulty: str | None = None, db_id: str | None = None
    ) -> None:
        self._parts = [(split, split.matching(difficulty, db_id)) for split in splits]
        self._starts = list(accumulate((len(part) for _, part in self._parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Task, ...]: ...
    def __getitem__(self, index: int | slice) -> Task | tuple[Task, ...]:
        chosen = range(len(self))[index]
        return self._task(chosen) if isinstance(chosen, int) else tuple(map(self._task, chosen))

    def __iter__(self) -> Iterator[Task]:
        return map(self._task, range(len(self)))

    def _task(self, index: int) -> Task:
        part = bisect_right(self._starts, index) - 1
        split, positions = self._parts[part]
        task = split.at(int(positions[index - self._starts[part]]))
        assert isinstance(task, Task)
        return task


def _open(ref: DatabaseRef) -> Database:
    return ref.engine.open(ref.location if isinstance(ref.location, Path) else ref.location())


def _first_fault(database: Database, queries: Iterable[str]) -> str | None:
    for sql in queries:
        try:
            with suppress(DataError):  # A damaged database says so when it is played.
                database.run(sql, _ENOUGH_TO_COMPILE)
        except QueryError as error:
            if error.kind != "limit":
                return error.message
    return None


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()}


def _is_packed_plainly(character: str) -> bool:
    """Whether JSON writes it as it is, and lowering the bytes gives its lower case."""
    return character.isalnum() and (character.isascii() or character.lower() == character.upper())
