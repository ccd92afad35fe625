"""Finds the task files at a path: those of published sets, and the user's own."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.files import Watch, read_start, spider_folder, visible_entries
from sql_env.server.tasks.fields import field_named
from sql_env.server.tasks.formats import (
    BIRD_TRANSLATION,
    OURS,
    SPIDER_SPLITS,
    TaskFile,
    as_own,
    as_published,
    has_published_name,
    has_signature,
    holds_only_golds,
    json_names,
)
from sql_env.server.tasks.records import JSON_SUFFIXES, is_json, is_parquet, parquet_columns

logger = logging.getLogger(__name__)

# These repeat the tasks of another file, with other golds.
_BIRD_COPIES = re.compile(rf"dev_tied_append\.json|{BIRD_TRANSLATION.pattern}")
_TASK_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
_QUESTION_FIELD = re.compile(r'\b(question|sql_prompt) *("|[,;\t|\r\n])', re.IGNORECASE)
_TURNS_CELL = re.compile(r"[{,] ?'question': ")  # As pandas writes one.
_JSON_START_BYTES = 2**20  # A prompt that holds a whole schema may come before the question.
_SEARCH_DEPTH = 2  # BIRD Mini-Dev unpacks to minidev/MINIDEV.


def find_task_files(path: Path, watch: Watch | None = None) -> list[TaskFile]:
    """List the task files at a path, and give `watch` all that decides which are found."""
    watch = watch or Watch()
    watch.add(path)
    if path.is_file():
        if holds_only_golds(path):
            raise DataError(
                f"{path} holds only golds. Keep it beside its task file, and give that file"
            )
        file = as_published(path) or as_own(path)
        if file.format.has_companions:
            watch.add(path.parent)  # Its golds may yet be put there.
        return [file]
    if not path.is_dir():
        raise DataError(f"{path} does not exist")
    files = find_published_files(path)
    find_others = _find_extra_files if _has_primary_set(files) else _find_own_files
    files += find_others(path, watch, beside=files)
    watch.add(*(file.path.parent for file in files))
    if not files:
        raise DataError(
            f"{path} holds no tasks. Expected Spider (dev.json beside database/), "
            "BIRD (dev.json beside dev_databases/), SParC, CoSQL, BIRD-CRITIC, LiveSQLBench "
            "or task files (.jsonl, .json, .csv, .parquet)"
        )
    return files


def find_published_files(folder: Path, depth: int = _SEARCH_DEPTH) -> list[TaskFile]:
    """Find published sets' files in a folder and, unless it is Spider's or BIRD's, below it."""
    # Names are checked first, as each of SynSQL's 16,583 databases has a folder to look in.
    names = sorted(name for name in os.listdir(folder) if name.endswith(_TASK_SUFFIXES))
    known = filter(has_published_name, (folder / name for name in names))
    files = list(filter(None, map(as_published, known)))
    if not depth or _has_primary_set(files):
        order = list(SPIDER_SPLITS)
        return sorted(files, key=lambda f: order.index(f.path.name) if f.path.name in order else 0)
    return files + [
        file
        for entry in visible_entries(folder)
        if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)
        for file in find_published_files(entry, depth - 1)
    ]


def with_spiders_databases(file: TaskFile, others: Sequence[TaskFile]) -> TaskFile:
    """Add Spider's databases to a set that asks about them, since some copies come without.

    Other sets have databases of the same names. So a file that we do not know gets them only if it
    has Spider's fields, and Spider is given too.
    """
    given = [each.path.parent for each in others if each.split in SPIDER_SPLITS.values()]
    if file.format.uses_spiders_databases:
        given.append(spider_folder())
    elif not given or file.is_published or not {"db_id", "query"} <= json_names(file.path):
        return file
    spiders = [folder / "database" for folder in dict.fromkeys(given)]
    *own, home = file.database_folders
    own += [home] * (not file.is_published)
    return replace(file, database_folders=(*own, *spiders, home))


def is_run(path: Path) -> bool:
    """Tell whether `sql-env eval` wrote this file."""
    return path.is_file() and '"sql-env-run"' in read_start(path, 64)


def _has_primary_set(files: Sequence[TaskFile]) -> bool:
    return not all(file.format.is_secondary for file in files)


def _find_own_files(folder: Path, watch: Watch, beside: Sequence[TaskFile]) -> list[TaskFile]:
    """Pick a folder's task files, which often sit beside the CSV files of their database."""
    files = [file for file in visible_entries(folder) if file.suffix.lower() in _TASK_SUFFIXES]
    # `sql-env eval` writes its run, which quotes the questions, to the folder that it is run in.
    files = [file for file in files if not (file.suffix == ".jsonl" and is_run(file))]
    watch.add(*files)
    known = {file.path for file in beside}
    renamed = [each for file in files if file not in known and (each := as_published(file))]
    files = [file for file in files if file not in known | {each.path for each in renamed}]
    texts = [f for f in files if f.is_file() and not is_parquet(f) and _text_holds_tasks(f)]
    found, others = list(texts), []
    for file in (file for file in files if file not in texts):
        if not (is_parquet(file) and file.is_file()):
            others.append(file)
        elif file.stem not in (text.stem for text in texts):  # Otherwise a copy, or an export.
            try:
                (found if _columns_hold_tasks(parquet_columns(file)) else others).append(file)
            except DataError as error:
                if not texts:
                    raise
                logger.warning("Skipped a file: %s", error)
    if others and not (beside or renamed):
        names = ", ".join(file.name for file in others)
        logger.warning("%s: skipped files that have no question field: %s", folder, names)
    return renamed + [as_own(file) for file in sorted(found)]


def _find_extra_files(folder: Path, watch: Watch, beside: Sequence[TaskFile]) -> list[TaskFile]:
    try:
        files = _find_own_files(folder, watch, beside)
    except (DataError, OSError) as error:
        logger.warning("Skipped the other files in %s: %s", folder, error)
        return []
    return [
        replace(file, is_extra=True) for file in files if not _BIRD_COPIES.fullmatch(file.path.name)
    ]


def _text_holds_tasks(path: Path) -> bool:
    if not is_json(path):
        start = read_start(path)
        return bool(_QUESTION_FIELD.search(start) or _TURNS_CELL.search(start))
    return has_signature(json_names(path, _JSON_START_BYTES))


def _columns_hold_tasks(names: list[str]) -> bool:
    fields = set(map(field_named, names))
    # A table of data may have a `question` too, so that alone is not enough.
    if fields & {"question", "prompt", "turns"} and fields & {"db", "db_name", "db_sql"}:
        return True
    return {"question", "context", "answer"} == fields or has_signature(fields - OURS.signature)
