"""A split: one file's tasks with their databases. A task is made only when it is asked for.

Paths here are text, because pathlib would take seconds over tens of thousands of databases.
"""

import logging
import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, chain, compress
from pathlib import Path
from typing import Any, overload

from sql_env.data import BUILT_IN
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.contract import Database, Engine
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.engines.result import QueryError
from sql_env.server.tasks.descriptions import MEANINGS_SUFFIX
from sql_env.server.tasks.formats import TEMPLATE, TaskFile, as_own, collection_folders
from sql_env.server.tasks.records import error_at, place
from sql_env.server.tasks.table import DatabaseName, TaskTable, folded
from sql_env.server.tasks.task import DatabaseRef, FollowUp, Script, Task, rules_of_link
from sql_env.server.tasks.task_file import read_rows, with_lower_case_names
from sql_env.vocabulary import DIFFICULTIES, parse_time

logger = logging.getLogger(__name__)

Positions = Sequence[int]
"""Positions in a split, in order."""

_SEARCHED_TASKS = 1000  # Reading these takes a few milliseconds.
_ENOUGH_TO_COMPILE = Budget(steps=1000, seconds=1, trusted=True)


@dataclass(frozen=True, slots=True)
class MissingDatabase:
    """A database that was not found, and where it should be."""

    name: str
    expected: Path


@dataclass(frozen=True, slots=True)
class SkippedTask:
    """A task that cannot be played. It keeps its position, so that no id shifts."""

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
        self._table = TaskTable(file, read_rows)
        self.records = self._table.records
        summary = self._table.summary
        self._database_codes = summary.database_codes
        self._difficulty_codes = summary.difficulty_codes
        self.size = len(self._database_codes)
        self.kinds = summary.kinds
        """The kinds of task that the file holds."""
        self.ungraded = summary.ungraded
        """How many tasks cannot be graded, by the cause."""

        found = find_databases(summary.databases, file)
        self._by_code = [*found, *reversed(self.ungraded)]  # A cause's code counts from the end.
        self.databases = [each for each in found if isinstance(each, DatabaseRef)]
        self.missing = [each for each in found if isinstance(each, MissingDatabase)]
        self._codes_by_name: dict[str, list[int]] = {}
        for code, each in enumerate(found):
            if isinstance(each, DatabaseRef):
                self._codes_by_name.setdefault(each.name, []).append(code)
        usable: Positions = range(self.size)
        if self.missing or self.ungraded:
            is_found = [isinstance(each, DatabaseRef) for each in self._by_code]
            usable = array("i", compress(usable, map(is_found.__getitem__, self._database_codes)))
        self._usable: dict[str | None, Positions] = {None: usable}
        self._with_own_alternatives = self._not_queries(summary.unproven)

    def at(self, position: int) -> Task | SkippedTask:
        """Make the task at a position of the file."""
        _, name, fields = self._table.row(position)
        database = self._by_code[self._database_codes[position]]
        if not isinstance(database, DatabaseRef):
            return SkippedTask(f"{self.name}/{name}", database)
        if later := fields.get("follow_ups"):
            fields["follow_ups"] = [FollowUp(**_frozen(turn)) for turn in later]
        if position in self._with_own_alternatives:
            del fields["alternatives"]
        if self.file.is_published and database.is_converted:
            fields = with_lower_case_names(fields)
        if now := fields.get("now"):
            fields["now"] = parse_time(now)
        if sql := fields.pop("db_sql", None):
            script = Script(sql, database.engine.dialect, fields.get("now"))
            database = replace(database, location=script)
        return Task(
            id=f"{self.name}/{name}",
            split=self.name,
            index=position,
            database=database,
            difficulty=DIFFICULTIES[self._difficulty_codes[position]],
            **_frozen(fields),
        )

    def get(self, task_id: str) -> Task | SkippedTask | None:
        """Make the task that has an id, if there is one."""
        positions = self._table.summary.candidates(task_id.removeprefix(f"{self.name}/"))
        return next((entry for entry in map(self.at, positions) if entry.id == task_id), None)

    def count_databases(self) -> int:
        """Count the databases that were found, and one for each task that holds its own."""
        shared = {each for each in self.databases if each.location is not _each_own}
        return len(shared) + sum(
            len(self._table.summary.by_database[code])
            for code, each in enumerate(self._by_code)
            if isinstance(each, DatabaseRef) and each not in shared
        )

    def skipped_on(self, database: MissingDatabase) -> SkippedTask:
        """Return the first task that needs a missing database."""
        position = self._table.summary.by_database[self._by_code.index(database)][0]
        return SkippedTask(self.at(position).id, database)

    def matching(self, difficulty: str | None, db_id: str | None) -> Positions:
        """Return the positions of the usable tasks that match."""
        if db_id is not None:
            codes = self._codes_by_name.get(db_id, [])
            by_database = self._table.summary.by_database
            positions = sorted(chain.from_iterable(by_database[code] for code in codes))
            return self._of_difficulty(positions, difficulty)
        if difficulty not in self._usable:  # Selections of several splits share these.
            self._usable[difficulty] = self._of_difficulty(self._usable[None], difficulty)
        return self._usable[difficulty]

    def search(self, text: str, first: int, difficulty: str | None) -> tuple[Positions, int]:
        """Search for a moment for usable tasks whose id or first question holds each word.

        Returns their positions, from `first` on, and the position from which to go on.
        """
        words, name = folded(text).split(), folded(self.name)
        # The table does not know the split's name, with which each id begins.
        parts = [word.rpartition("/")[2] for word in words if word not in name]
        titles = self._table.titles(first, _SEARCHED_TASKS, parts)
        end = titles[-1][0] + 1 if len(titles) == _SEARCHED_TASKS else self.size
        titles = [(position, f"{name}/{folded(title)}") for position, title in titles]
        for word in words:
            titles = [(position, title) for position, title in titles if word in title]
        databases, codes = self._by_code, self._database_codes
        usable = [n for n, _ in titles if isinstance(databases[codes[n]], DatabaseRef)]
        return self._of_difficulty(usable, difficulty), end

    def _not_queries(self, positions: Iterable[int]) -> set[int]:
        """Find the tasks with an alternative that their database does not take as a query."""
        found, opened = set[int](), cache(_open)
        for position in positions:
            database = self._by_code[self._database_codes[position]]
            if not isinstance(database, DatabaseRef) or database.engine is not DEFAULT_ENGINE:
                continue
            line, _, fields = self._table.row(position)
            if "db_sql" in fields:
                continue
            if fault := _first_fault(opened(database), fields["alternatives"]):
                if not found:
                    logger.warning(
                        "%s: ignored 'alternatives' where one is not a valid query, as on %s: %s",
                        self.file.path,
                        place(self.file.path, line),
                        fault,
                    )
                found.add(position)
        return found

    def _of_difficulty(self, positions: Positions, difficulty: str | None) -> Positions:
        if difficulty is None:
            return positions
        codes, wanted = self._difficulty_codes, DIFFICULTIES.index(difficulty)
        return array("i", (position for position in positions if codes[position] == wanted))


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

    def count_before(self, task: Task) -> int:
        """Count those that come before a task. Raises UsageError if it is of another split."""
        for start, (split, positions) in zip(self._starts, self._parts, strict=False):
            if split.name == task.split:
                return start + bisect_left(positions, task.index)
        raise UsageError(f"{task.id} is not in the split that was asked for")

    def _task(self, index: int) -> Task:
        part = bisect_right(self._starts, index) - 1
        split, positions = self._parts[part]
        task = split.at(positions[index - self._starts[part]])
        assert isinstance(task, Task)
        return task


def find_databases(
    lines: Mapping[DatabaseName, int], file: TaskFile
) -> list[DatabaseRef | MissingDatabase]:
    """Find each database. `lines` has the line that first names it, which an error gives."""

    @cache
    def folders_of(collection: str | None) -> list[str]:
        of_collection = collection_folders(file.database_folders[-1], collection)
        return [os.path.realpath(folder) for folder in (*of_collection, *file.database_folders)]

    found, is_any_ignored = list[DatabaseRef | MissingDatabase](), False
    for (name, collection, engine, version), line in lines.items():
        if not name:
            found.append(
                DatabaseRef(file.split, _each_own, engine=ENGINES[engine or DEFAULT_ENGINE.dialect])
            )
            continue
        try:
            one = _find(
                name, folders_of(collection), file, ENGINES[engine or DEFAULT_ENGINE.dialect]
            )
        except DataError as error:
            raise error_at(file.path, line, error) from None
        # `engine` belongs to version 2, so a task that can be played without it is.
        if engine and version == 1 and isinstance(one, DatabaseRef) and _is_of_default_engine(one):
            one, is_any_ignored = replace(one, engine=DEFAULT_ENGINE), True
        found.append(one)
    if is_any_ignored:
        logger.warning(
            "%s: ignored 'engine' on a %s database. To apply it, give the task \"version\": 2",
            file.path,
            DEFAULT_ENGINE.name,
        )
    return found


def _each_own() -> bytes:
    raise UsageError("Each task of that split holds its own database, so name the task")


def file_that_hides(built_in: DatabaseRef, folder: Path) -> Path | None:
    """Return the file that a task file in a folder would get in place of a built-in database."""
    file = as_own(folder / "tasks.jsonl")
    found = _find(built_in.name, list(map(str, file.database_folders)), file, built_in.engine)
    location = found.location if isinstance(found, DatabaseRef) else None
    return location if isinstance(location, Path) else None


def _find(
    name: str, folders: list[str], file: TaskFile, engine: Engine
) -> DatabaseRef | MissingDatabase:
    """Look for `name` as a path from the file, as a `db_id` in its folders, then as a built-in."""
    as_paths = [os.path.join(folders[-1], each) for each in (name, name.replace("\\", "/"))]
    ending = file.format.database_suffix
    stems = [f"{name}/{name}{ending}", name + ending] * bool(ending) + [f"{name}/{name}", name]
    as_ids = (
        os.path.join(folder, stem + suffix)
        for folder in folders
        for stem in stems
        for suffix in engine.suffixes
    )
    # Unlike Path.is_file, isfile takes a name that no file could have.
    for candidate in filter(os.path.isfile, chain(as_paths, as_ids)):
        path, real = Path(candidate), os.path.realpath(candidate)
        engine.check_file(path)
        # In Hugging Face's cache each file is a link, and only the links keep their folders.
        beside = (f"{os.path.dirname(each)}/database_description" for each in (real, candidate))
        descriptions = next(filter(os.path.isdir, beside), None)
        is_template = path.stem == path.parent.name + TEMPLATE  # As `data select` names one.
        name = path.stem.removesuffix(TEMPLATE if is_template else ending)
        meanings = f"{os.path.dirname(candidate)}/{name}{MEANINGS_SUFFIX}"
        descriptions = descriptions or (meanings if os.path.isfile(meanings) else None)
        return DatabaseRef(
            name=name,
            location=path if real == candidate else Path(real),
            descriptions=Path(descriptions) if descriptions else None,
            rules=rules_of_link(path),
            engine=engine,
            link=path if real != candidate and os.path.islink(path) else None,
        )
    if name in BUILT_IN and not file.is_published:
        return DatabaseRef(name, BUILT_IN[name], engine=engine)
    expected = as_paths[0] if Path(name).suffix else f"{folders[0]}/{stems[0]}{engine.suffixes[0]}"
    return MissingDatabase(name, Path(expected))


def _is_of_default_engine(ref: DatabaseRef) -> bool:
    try:
        if isinstance(ref.location, Path):
            DEFAULT_ENGINE.check_file(ref.location)
    except DataError:
        return False
    return True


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
