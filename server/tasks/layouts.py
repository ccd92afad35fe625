"""Recognising what a path holds: a published set or task files."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sql_env.errors import DataError
from sql_env.server.files import Watch, read_start, spider_folder
from sql_env.server.tasks.fields import field_named
from sql_env.server.tasks.records import is_json, is_parquet, parquet_columns

logger = logging.getLogger(__name__)

SPIDER_SPLITS = {
    "train_spider.json": "spider-train",
    "train_others.json": "spider-others",
    "dev.json": "spider-dev",
    "test.json": "spider-test",
}
# Copies on Hugging Face carry a date and a shard number: dev_20251106-00000-of-00001.json.
_BIRD_FILE = re.compile(r"(train|dev|test|mini_dev)(_sqlite|_\d{8})?(-0+-of-0*1)?\.json")
# These repeat the tasks of another file, with other golds.
_BIRD_COPIES = ("dev_tied_append.json", "mini_dev_mysql.json", "mini_dev_postgresql.json")
_BIRD_FOLDERS = ("train_databases", "dev_databases", "test_databases")
_DIALOGUE_FILE = re.compile(r"(cosql_)?(train|dev)\.json")
_CRITIC_SPLITS = {
    "sqlite-00000-of-00001.jsonl": "bird-critic",
    "train.jsonl": "six-gym-train",
    "livesqlbench_data_sqlite.jsonl": "livesqlbench",
}
KNOWLEDGE_SUFFIX = "_kb.jsonl"
_TASK_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_QUESTION_FIELD = re.compile(r'\bquestion *("|[,;\t|\r\n])', re.IGNORECASE)
_TURNS_CELL = re.compile(r"[{,] ?'question': ")  # As pandas writes one.
# A name, and no value: SynSQL's tables.json lists columns that are called "question".
_JSON_NAME = re.compile(r'"\s*(\w{1,20})\s*"\s*:')
_JSON_START_BYTES = 2**20  # A prompt that holds a whole schema may come before the question.
_GLANCE_BYTES = 2**16
# Where SkyRL keeps the databases of each value of its `data` field.
_COLLECTIONS = {
    "synsql": "SynSQL-2.5M/databases",
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
}
_SEARCH_DEPTH = 2  # BIRD Mini-Dev unpacks to minidev/MINIDEV.


@dataclass(frozen=True, slots=True)
class TaskFile:
    """A file of tasks, and the split that it becomes."""

    split: str
    path: Path
    database_folders: tuple[Path, ...]
    """Where to look for a task's database. The last is the file's own folder."""
    benchmark: bool = False
    """Whether it is part of a published set, and not the user's own."""
    form: Literal["ours", "sparc", "critic"] = "ours"
    """Whose records it has. Spider's and BIRD's read as ours."""
    companions: tuple[Path, ...] = ()
    """Other files that its tasks are made from."""
    is_extra: bool = False
    """Whether it only lies beside Spider or BIRD. It is then drawn only by name."""


def find_task_files(path: Path, watch: Watch | None = None) -> list[TaskFile]:
    """`watch` is given all that decides which files are found."""
    watch = watch or Watch()
    watch.add(path)
    if path.is_file():
        if _holds_only_golds(path):
            raise DataError(f"{path} holds only golds. Put it beside their tasks, and give those")
        file = _as_translated(path) or _as_benchmark(path) or as_own(path)
        if file.form == "critic":
            watch.add(path.parent)  # Its golds may yet be put there.
        return [file]
    if not path.is_dir():
        raise DataError(f"{path} does not exist")
    files = find_benchmark_files(path)
    if not any(file.form == "ours" for file in files):
        files += _find_own_files(path, watch, beside=files)
    else:
        files += _find_extra_files(path, watch, beside=files)
    watch.add(*(file.path.parent for file in files))
    if not files:
        raise DataError(
            f"{path} holds no tasks. Expected Spider (dev.json beside database/), "
            "BIRD (dev.json beside dev_databases/), SParC, CoSQL, BIRD-CRITIC, LiveSQLBench "
            "or task files (.jsonl, .json, .csv, .parquet)"
        )
    return files


def find_benchmark_files(folder: Path, depth: int = _SEARCH_DEPTH) -> list[TaskFile]:
    """Find published sets' files in a folder and, unless it is Spider's or BIRD's, below it."""
    # Names are checked first, as each of SynSQL's 16,583 databases has a folder to look in.
    files = []
    for name in sorted(name for name in os.listdir(folder) if name.endswith((".json", ".jsonl"))):
        is_known = _DIALOGUE_FILE.fullmatch(name) or name in _CRITIC_SPLITS
        if file := (is_known and _as_translated(folder / name)) or _as_benchmark(folder / name):
            files.append(file)
    if not depth or any(file.form == "ours" for file in files):
        order = list(SPIDER_SPLITS)
        return sorted(files, key=lambda f: order.index(f.path.name) if f.path.name in order else 0)
    return files + [
        file
        for entry in visible_entries(folder)
        if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)
        for file in find_benchmark_files(entry, depth - 1)
    ]


def with_spiders_databases(file: TaskFile, others: Sequence[TaskFile]) -> TaskFile:
    """SParC and CoSQL ask about Spider's databases, and some copies come without them."""
    if file.form != "sparc":
        return file
    given = [each.path.parent for each in others if each.split in SPIDER_SPLITS.values()]
    spiders = [folder / "database" for folder in dict.fromkeys([*given, spider_folder()])]
    *own, home = file.database_folders
    return replace(file, database_folders=(*own, *spiders, home))


def collection_folders(home: Path, collection: str | None) -> list[Path]:
    """Where a public set's databases may be, for a task file in `home` that mixes sets."""
    if collection not in _COLLECTIONS:
        return []
    folders = [home / _COLLECTIONS[collection], home / "data" / _COLLECTIONS[collection]]
    return folders + [spider_folder() / "database"] * (collection == "spider")


def _find_own_files(folder: Path, watch: Watch, beside: Sequence[TaskFile]) -> list[TaskFile]:
    """Task files often sit beside the CSV files that their database was made from."""
    files = [file for file in visible_entries(folder) if file.suffix.lower() in _TASK_SUFFIXES]
    # `sql-env eval` writes its run, which quotes the questions, to the folder that it is run in.
    files = [file for file in files if not (file.suffix == ".jsonl" and is_run(file))]
    watch.add(*files)
    known = {file.path for file in beside}
    renamed = [each for file in files if file not in known and (each := _as_translated(file))]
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
                logger.warning("Passed over a file: %s", error)
    if others and not (beside or renamed):
        names = ", ".join(file.name for file in others)
        logger.warning("%s: passed over files that have no question field: %s", folder, names)
    return renamed + [as_own(file) for file in sorted(found)]


def _find_extra_files(folder: Path, watch: Watch, beside: Sequence[TaskFile]) -> list[TaskFile]:
    try:
        files = _find_own_files(folder, watch, beside)
    except (DataError, OSError) as error:
        logger.warning("Passed over the other files in %s: %s", folder, error)
        return []
    return [replace(file, is_extra=True) for file in files if file.path.name not in _BIRD_COPIES]


def is_run(path: Path) -> bool:
    """Whether `sql-env eval` wrote this file."""
    return path.is_file() and '"sql-env-run"' in read_start(path, 64)


def _text_holds_tasks(path: Path) -> bool:
    if not is_json(path):
        start = read_start(path)
        return bool(_QUESTION_FIELD.search(start) or _TURNS_CELL.search(start))
    return _are_ours(_json_names(path, _JSON_START_BYTES))


def _are_ours(names: set[str]) -> bool:
    return "question" in names or {"prompt", "db_id", "ground_truth"} <= names


def _json_names(path: Path, size: int) -> set[str]:
    return {name.lower() for name in _JSON_NAME.findall(read_start(path, size))}


def _foreign_names(path: Path) -> set[str]:
    """The first names in a JSON or Parquet file, unless it has tasks that read as ours."""
    names: set[str] = set()
    with suppress(DataError, OSError):  # If it matters, reading the file will say so.
        if is_parquet(path) and path.is_file():
            names = {name.strip().lower() for name in parquet_columns(path)}
        elif path.suffix.lower() in (".json", ".jsonl", ".ndjson") and path.is_file():
            names = _json_names(path, _GLANCE_BYTES)
    return set() if _are_ours(names) or "prompt" in names else names


def _holds_only_golds(path: Path) -> bool:
    names = _foreign_names(path)
    return {"instance_id", "sol_sql"} <= names and "query" not in names


def _columns_hold_tasks(names: list[str]) -> bool:
    fields = set(map(field_named, names))
    return bool(fields & {"question", "prompt", "turns"} and fields & {"db", "db_name"})


def _as_translated(path: Path) -> TaskFile | None:
    """A file in the form of SParC or of BIRD-CRITIC, whatever it is called."""
    names, folder, split = _foreign_names(path), path.parent, path.stem
    if {"database_id", "interaction"} <= names:
        above = folder.resolve().parent
        if known := _DIALOGUE_FILE.fullmatch(path.name):
            is_cosql = known[1] or "cosql" in folder.resolve().name.lower()
            split = f"{'cosql' if is_cosql else 'sparc'}-{known[2]}"
        folders = (*filter(Path.is_dir, (folder / "database", above / "database")), folder)
        return TaskFile(split, path, folders, benchmark=True, form="sparc")
    if {"instance_id", "query"} <= names and names & {"issue_sql", "selected_database", "sol_sql"}:
        folders = as_own(path).database_folders
        golds = filter(_holds_only_golds, visible_entries(folder))
        bases = sorted(base for each in folders for base in each.glob(f"*/*{KNOWLEDGE_SUFFIX}"))
        split = _CRITIC_SPLITS.get(path.name, split)
        return TaskFile(split, path, folders, True, "critic", companions=(*golds, *bases))
    return None


def _as_benchmark(path: Path) -> TaskFile | None:
    folder = path.parent
    if bird := _BIRD_FILE.fullmatch(path.name):
        databases = folder / f"{bird[1].removeprefix('mini_')}_databases"
        if databases.is_dir():
            # Unzipping train_databases.zip by a double click nests the folder in itself.
            places = (databases, databases / databases.name, folder)
            return TaskFile(f"bird-{bird[1].replace('_', '-')}", path, places, benchmark=True)
        if databases.with_suffix(".zip").is_file():
            raise DataError(f"{databases}.zip holds BIRD's databases. Unpack it where it is")
    if split := SPIDER_SPLITS.get(path.name):
        names = ("test_database", "database") if split == "spider-test" else ("database",)
        if any((folder / name).is_dir() for name in names):
            folders = (*(folder / name for name in names), folder)
            return TaskFile(split, path, folders, benchmark=True)
    return None


def as_own(path: Path) -> TaskFile:
    usual = (
        path.parent / name for name in ("database", "databases", "test_database", *_BIRD_FOLDERS)
    )
    return TaskFile(path.stem, path, (*filter(Path.is_dir, usual), path.parent))


def visible_entries(folder: Path) -> list[Path]:
    """List a folder, less hidden files, macOS litter and Office lock files."""
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith((".", "__MACOSX", "~$"))]
