"""Finding the databases that a task file names.

A file may name tens of thousands, over which pathlib would take seconds, so paths here are text.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from sql_env.data import BUILT_IN
from sql_env.errors import DataError
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.tasks.layouts import TaskFile, as_own, collection_folders
from sql_env.server.tasks.records import place
from sql_env.server.tasks.table import DatabaseName
from sql_env.server.tasks.task import DatabaseRef

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class MissingDatabase:
    """A database that was not found, and where it should be."""

    name: str
    expected: Path


def find_databases(
    lines: Mapping[DatabaseName, int], file: TaskFile
) -> list[DatabaseRef | MissingDatabase]:
    """`lines` has the line that first names each, for the error if one is not a database."""

    @cache
    def folders_of(collection: str | None) -> list[str]:
        of_collection = collection_folders(file.database_folders[-1], collection)
        return [os.path.realpath(folder) for folder in (*of_collection, *file.database_folders)]

    found, is_any_ignored = [], False
    for (name, collection, engine, version), line in lines.items():
        try:
            one = _find(
                name, folders_of(collection), file, ENGINES[engine or DEFAULT_ENGINE.dialect]
            )
        except DataError as error:
            raise DataError(f"{file.path}, {place(file.path, line)}: {error}") from None
        # `engine` belongs to version 2, so a task that can be played without it is.
        if engine and version == 1 and isinstance(one, DatabaseRef) and _is_of_default_engine(one):
            one, is_any_ignored = replace(one, engine=DEFAULT_ENGINE), True
        found.append(one)
    if is_any_ignored:
        logger.warning(
            "%s: passed over 'engine' beside a %s database. It counts in a task that has version 2",
            file.path,
            DEFAULT_ENGINE.name,
        )
    return found


def file_that_hides(built_in: DatabaseRef, folder: Path) -> Path | None:
    """Return the file that a task file in a folder would get in place of a built-in database."""
    file = as_own(folder / "tasks.jsonl")
    found = _find(built_in.name, list(map(str, file.database_folders)), file, built_in.engine)
    location = found.location if isinstance(found, DatabaseRef) else None
    return location if isinstance(location, Path) else None


def _is_of_default_engine(ref: DatabaseRef) -> bool:
    try:
        if isinstance(ref.location, Path):
            DEFAULT_ENGINE.check_file(ref.location)
    except DataError:
        return False
    return True


def _find(
    name: str, folders: list[str], file: TaskFile, engine: Engine
) -> DatabaseRef | MissingDatabase:
    """Look for `name` as a path from the file, as a `db_id` in its folders, then as a built-in."""
    as_paths = [os.path.join(folders[-1], each) for each in (name, name.replace("\\", "/"))]
    # These sets' own scripts make working copies beside the database that they call a template.
    stems = [f"{name}/{name}_template"] * (file.form == "critic") + [f"{name}/{name}", name]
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
        return DatabaseRef(
            name=path.stem.removesuffix("_template") if file.form == "critic" else path.stem,
            location=path if real == candidate else Path(real),
            descriptions=Path(descriptions) if descriptions else None,
            engine=engine,
            link=path if real != candidate and os.path.islink(path) else None,
        )
    if name in BUILT_IN and not file.benchmark:
        return DatabaseRef(name, BUILT_IN[name], engine=engine)
    expected = as_paths[0] if Path(name).suffix else f"{folders[0]}/{stems[0]}{engine.suffixes[0]}"
    return MissingDatabase(name, Path(expected))
