"""Every task that an environment can serve: built in, configured or fetched."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from types import MappingProxyType

from sql_env import data
from sql_env.errors import DataError, NotFoundError
from sql_env.server.files import Watch, spider_folder
from sql_env.server.tasks.formats import SPIDER_SPLITS, TaskFile
from sql_env.server.tasks.layouts import (
    find_published_files,
    find_task_files,
    with_spiders_databases,
)
from sql_env.server.tasks.split import SkippedTask, Split, Tasks
from sql_env.server.tasks.task import DatabaseRef, Task
from sql_env.vocabulary import DIFFICULTIES

logger = logging.getLogger(__name__)

MOST_CHECKED_AHEAD = 20_000
"""Checking this many golds takes minutes. Of more, a trainer checks each as it meets it."""

_BUILT_IN_FOLDER = Path(data.__file__).parent
_SPIDER_HINT = "Spider is not installed. Get it with `sql-env data fetch spider`."
_DATABASES_BESIDE = (
    "Databases belong beside the file, or in a folder there such as database/ or dev_databases/"
)
_SPIDERS_DATABASES = (
    "These are Spider's databases: run `sql-env data fetch spider`, or give Spider's folder as well"
)
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_NAMES_SHOWN = 20
_TASKS_KEPT = 4096
_SELECTIONS_KEPT = 64


class Catalogue:
    """Tasks by id, by position and by filter. It never changes, so threads may share it."""

    def __init__(
        self, splits: Mapping[str, Split], default_splits: Iterable[str], sources: Watch
    ) -> None:
        self._splits, self._sources = splits, sources
        self._unnamed = tuple(
            name
            for name, split in splits.items()
            if not (_is_kind_split(split) or split.file.is_extra)
        )
        # These come first, so that SParC or BIRD-CRITIC beside them changes no draw.
        self._primary = tuple(n for n in self._unnamed if not splits[n].file.format.is_secondary)
        # Every step asks for its task, and every draw for its selection.
        self.get: Callable[[str], Task] = lru_cache(_TASKS_KEPT)(self._get)
        self._selection = lru_cache(_SELECTIONS_KEPT)(Tasks)
        self.splits: Mapping[str, Tasks] = MappingProxyType(
            {name: Tasks([split]) for name, split in splits.items()}
        )
        """Each split's usable tasks, in order."""
        self.default_splits: tuple[str, ...] = tuple(default_splits)
        """The splits that a draw uses when it names none."""
        self.databases: tuple[DatabaseRef, ...] = tuple(
            dict.fromkeys(database for split in splits.values() for database in split.databases)
        )
        self.dialects = frozenset(database.engine.dialect for database in self.databases)
        has_spider = any(split in splits for split in SPIDER_SPLITS.values())
        self.spider_hint: str | None = None if has_spider else _SPIDER_HINT

    def is_stale(self) -> bool:
        """Tell whether loading the same paths again could give other tasks."""
        return self._sources.has_changed()

    def _get(self, task_id: str) -> Task:
        name, slash, _ = task_id.partition("/")
        if not slash and name not in self._splits:
            example = self.select()[0].id
            raise NotFoundError(f"No task {task_id!r}. An id is <split>/<id>, such as {example}")
        split = self.split(name)
        if entry := split.get(task_id):
            return _unless_skipped(entry)
        first, last = split.at(0).id, split.at(split.size - 1).id
        raise NotFoundError(f"No task {task_id!r}. The ids of {name} run from {first} to {last}")

    def at(self, split: str, index: int) -> Task:
        """Return the task at a position in the whole split, where skipped tasks keep theirs."""
        size = self.size(split)
        if not 0 <= index < size:
            raise NotFoundError(f"No index {index} in {split}, which runs from 0 to {size - 1}")
        return _unless_skipped(self.split(split).at(index))

    def size(self, split: str) -> int:
        """Count a split's tasks, skipped ones included."""
        return self.split(split).size

    def split(self, name: str) -> Split:
        if name in self._splits:
            return self._splits[name]
        advice = _choices(name, list(self._splits))
        if name.startswith("spider") and self.spider_hint:
            advice = f"{self.spider_hint} {advice}"
        raise NotFoundError(f"No split {name!r}. {advice}")

    def matching(
        self, splits: Iterable[str], difficulty: str | None = None, db_id: str | None = None
    ) -> Tasks:
        """Return the usable tasks of these splits that match, if any."""
        if difficulty is not None and difficulty not in DIFFICULTIES:
            raise NotFoundError(
                f"No difficulty {difficulty!r}. {_choices(difficulty, DIFFICULTIES)}"
            )
        return self._selection(tuple(map(self.split, splits)), difficulty, db_id)

    def select(
        self,
        split: str | Iterable[str] | None = None,
        difficulty: str | None = None,
        db_id: str | None = None,
    ) -> Tasks:
        """Return the usable tasks that match, of which there is at least one.

        With no split, they come from the default splits, or from the others when those have none.
        The built-in dialogues, repairs and writes must be named, and so must an extra file's tasks.
        """
        named = None if split is None else (split,) if isinstance(split, str) else tuple(split)
        scopes = [self.default_splits, self._primary, self._unnamed] if named is None else [named]
        for scope in scopes:
            if matches := self.matching(scope, difficulty, db_id):
                return matches
        raise NotFoundError(self._why_no_match(named, difficulty, db_id))

    def _why_no_match(
        self, named: tuple[str, ...] | None, difficulty: str | None, db_id: str | None
    ) -> str:
        scope = [self._splits[name] for name in (self._unnamed if named is None else named)]
        where = "" if named is None else f" in {_listed(named)}"
        if present := [each for each in DIFFICULTIES if Tasks(scope, each, db_id)]:
            where += "" if db_id is None else f" on {db_id}"
            return f"No {difficulty} task{where}. Choose from: {', '.join(present)}"
        names = sorted({database.name for split in scope for database in split.databases})
        skipped = [
            split.skipped_on(database)
            for split in scope
            for database in split.missing
            if db_id in (database.name, database.expected.stem)
        ]
        for entry in skipped if names else [*skipped, scope[0].at(0)]:
            if isinstance(entry, SkippedTask):
                return f"No usable task{where}. {entry.reason}"
        return f"No database {db_id!r}{where}. {_choices(str(db_id), names)}"


def load_catalogue(paths: Sequence[str | Path] = ()) -> Catalogue:
    """Load the built-in tasks, those at `paths`, and Spider if it has been fetched.

    Raises DataError for a path that cannot be used. No gold query is run or parsed.
    """
    if isinstance(paths, str | Path):
        paths = [paths]
    sources, built_in = Watch(), _built_in_splits()
    splits = {name: built_in[name] for name in data.BUILT_IN}

    files = {path: _find(path, sources) for path in (Path(path).expanduser() for path in paths)}
    every_file = [file for found in files.values() for file in found]
    for path, found in files.items():
        given = [file for file in found if not file.is_extra]
        for file in given:
            if file.split in splits:
                _require_same_file(splits[file.split].file, file)
            else:
                splits[file.split] = _read(with_spiders_databases(file, every_file), sources)
        _require_a_task(path, [splits[file.split] for file in given])

    default_splits = _default_splits(splits.values())
    splits |= _read_fetched(sources, without=splits)
    for file in every_file:
        if file.is_extra and (split := _read_extra(file, sources, taken={**built_in, **splits})):
            splits[file.split] = split
    _warn_of_skips(splits.values())
    # A file that is called `writes`, say, takes the place of that built-in split.
    kept = {n: split for n, split in built_in.items() if n in data.BUILT_IN or n not in splits}
    return Catalogue(kept | splits, default_splits, sources)


@cache
def _built_in_splits() -> Mapping[str, Split]:
    return {
        name: Split(TaskFile(name, _BUILT_IN_FOLDER / f"{name}.jsonl", (_BUILT_IN_FOLDER,)))
        for name in (*data.BUILT_IN, *data.KIND_SPLITS)
    }


def _default_splits(splits: Iterable[Split]) -> Iterable[str]:
    configured = [
        split.file
        for split in splits
        if split.databases and split.name not in data.BUILT_IN and not _is_kind_split(split)
    ]
    # SParC, say, that lies beside Spider does not change what a seed draws.
    files = [file for file in configured if not file.format.is_secondary] or configured
    training = [file.split for file in files if _TRAINING_SPLIT.search(file.split)]
    return training or [file.split for file in files if not file.is_published] or data.BUILT_IN


def _is_kind_split(split: Split) -> bool:
    return split.name in data.KIND_SPLITS and split.file.path.parent.samefile(_BUILT_IN_FOLDER)


def _find(path: Path, sources: Watch) -> list[TaskFile]:
    try:
        return find_task_files(path, sources)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}") from error


def _read(file: TaskFile, sources: Watch) -> Split:
    sources.add(file.path, *file.companions)
    split = Split(file)
    if split.missing:  # A missing database may yet be put in its place.
        sources.add(*file.database_folders[:-1], *(each.expected for each in split.missing))
    return split


def _read_extra(file: TaskFile, sources: Watch, taken: Mapping[str, Split]) -> Split | None:
    """Read a file that nobody named. A fault is no error, since it may be a model's answers."""
    try:
        if file.split in taken:
            _require_same_file(taken[file.split].file, file)
            return None
        split = _read(file, sources)
        _require_a_task(file.path, [split])
    except DataError as error:
        logger.warning("Skipped a file: %s", error)
        return None
    return split


def _read_fetched(sources: Watch, without: Container[str]) -> dict[str, Split]:
    sources.add(spider_folder())
    if not os.path.isdir(spider_folder()):  # A cache that we may not enter is as good as none.
        return {}
    try:
        files = find_published_files(spider_folder(), depth=0)
        return {file.split: _read(file, sources) for file in files if file.split not in without}
    except (DataError, OSError) as error:
        raise DataError(
            f"The fetched Spider is damaged: {error}. Run `sql-env data fetch spider --force`"
        ) from error


def _require_same_file(first: TaskFile, second: TaskFile) -> None:
    if first.path.samefile(second.path):
        return
    owner = "a built-in split" if first.split in data.BUILT_IN else first.path
    raise DataError(
        f"{second.path} and {owner} would both be named {first.split!r}, and so share task ids. "
        "Rename the file or leave it out"
    )


def _require_a_task(path: Path, splits: Sequence[Split]) -> None:
    if any(split.databases for split in splits):
        return
    for split in splits:
        for database in split.missing:
            reason = split.skipped_on(database).reason
            is_spiders = split.file.format.uses_spiders_databases
            advice = _SPIDERS_DATABASES if is_spiders else _DATABASES_BESIDE
            raise DataError(f"No task in {path} has its database. {reason}. {advice}")
    causes = "".join(f"\n  {count} because {cause}" for cause, count in _ungraded(splits))
    raise DataError(f"No task in {path} has a gold query that can run here. Skipped:{causes}")


def _ungraded(splits: Iterable[Split]) -> list[tuple[str, int]]:
    return sum((Counter(split.ungraded) for split in splits), Counter[str]()).most_common()


def _warn_of_skips(splits: Collection[Split]) -> None:
    splits = [split for split in splits if split.missing or split.ungraded]
    total, ungraded = sum(split.size for split in splits), _ungraded(splits)
    if missing := sorted({database.name for split in splits for database in split.missing}):
        logger.warning(
            "Skipped %d of %d tasks because these databases are missing: %s",
            total - len(Tasks(splits)) - sum(count for _, count in ungraded),
            total,
            _listed(missing),
        )
    for cause, count in ungraded:
        logger.warning("Skipped %d of %d tasks, each because %s", count, total, cause)


def _unless_skipped(entry: Task | SkippedTask) -> Task:
    if isinstance(entry, SkippedTask):
        raise NotFoundError(entry.reason)
    return entry


def _choices(wanted: str, names: Sequence[str]) -> str:
    nearest = get_close_matches(wanted[:100], names, n=1)
    return "".join(f"Did you mean {n}? " for n in nearest) + f"Choose from: {_listed(names)}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
