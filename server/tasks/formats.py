"""The table of task formats: how each is recognised, and how its records become ours.

To add a published set, write its few functions here and give it a row in `FORMATS`, at the end.
If its records have a form of their own, its reader goes in `readers.py`.

Where a set's databases lie, from the folder of its task file:

- Spider, its rewordings and SParC: `database/<db>/<db>.sqlite`, or `test_database/` for
  `test.json`. CoSQL's are one level up. A `dev.json` is CoSQL's if its folder's name says so.
- BIRD: `train_databases/` or `dev_databases/`, with `<db>/database_description/*.csv`.
- SynSQL: `databases/<db>/<db>.sqlite`. KaggleDBQA's are one level up from `examples/`.
- BIRD-CRITIC, SIX-GYM and LiveSQLBench: `<db>/<db>_template.sqlite`, there or in `database/`.
  `<db>_kb.jsonl` beside it gives the evidence, and `<db>_column_meaning_base.json` descriptions.
- Spider 2.0-lite: `resource/databases/spider2-localdb/<db>.sqlite`.
"""

import re
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.lexer import WRITE_VERBS, statements_in, verb_of
from sql_env.server.engines.registry import ENGINES, POSTGRESQL, dialect_called
from sql_env.server.files import read_start, spider_folder, visible_entries
from sql_env.server.tasks.readers import (
    KNOWLEDGE_SUFFIX,
    SPIDER_2_DOCUMENTS,
    SPIDER_2_GOLDS,
    CriticReader,
    Spider2Reader,
    Values,
    dialogue_record,
    fill_ehrsql,
    other_dialect,
    why_no_gold,
)
from sql_env.server.tasks.records import (
    JSON_SUFFIXES,
    Record,
    Skip,
    is_parquet,
    member,
    parquet_columns,
)
from sql_env.server.tasks.results import result_golds

SPIDER_SPLITS = {
    "train_spider.json": "spider-train",
    "train_others.json": "spider-others",
    "dev.json": "spider-dev",
    "test.json": "spider-test",
}
# Copies on Hugging Face carry a date and a shard number: dev_20251106-00000-of-00001.json.
_BIRD_FILE = re.compile(r"(train|dev|test|mini_dev)(_sqlite|_\d{8})?(-0+-of-0*1)?\.json")
BIRD_TRANSLATION = re.compile(r"mini_dev_(?!sqlite)([a-z]+)(?:-0+-of-0*1)?\.(?:jsonl?|parquet)")
_BIRD_FOLDERS = ("train_databases", "dev_databases", "test_databases")
_DATABASE_FOLDERS = ("database", "databases", "test_database", *_BIRD_FOLDERS)

_REWORDED_FILE = re.compile(r"(?i:spider[-_]?(dk|realistic)\.json)")
_SPIDER_2_FILE = re.compile(r"spider2-lite\.jsonl?")
_SPIDER_2_DATABASES = ("resource/databases/spider2-localdb", "resource/databases/local_sqlite")
_KAGGLE_FILE = re.compile(r"\w+_(test|fewshot)\.json")
# BIRD Mini-Dev's and defog's files, and copies of them such as `mini_dev_mysql (1).json`.
_NAMES_A_DIALECT = re.compile(
    r"(?:mini_dev|questions_gen|instruct_basic|instruct_advanced)_([a-z]+).*", re.IGNORECASE
)

_DIALOGUE_FILE = re.compile(r"(cosql_)?(train|dev)\.json")

_CRITIC_SPLITS = {
    "sqlite-00000-of-00001.jsonl": "bird-critic",
    "train.jsonl": "six-gym-train",
    "livesqlbench_data_sqlite.jsonl": "livesqlbench",
}
_CRITIC_FIELDS = frozenset({"issue_sql", "error_sql", "selected_database", "sol_sql"})
# LiveSQLBench's sets for PostgreSQL, and the first of BIRD-CRITIC's, name no dialect.
_CRITIC_FOR_POSTGRESQL = re.compile(
    r"livesqlbench_(large_\w+_)?data\.\w+|(flash|pg|postgresql)[-_]\d.*"
)
TEMPLATE = "_template"
"""These sets' own scripts make working copies beside the database that they call a template."""

DIALECT_FIELDS = ("dialect", "sql_dialect", "db_type", "database_type", "db_engine", "dbms")
UNREAD_FIELDS = {
    "conditions": "ordered",
    "order_matters": "ordered",
    "tolerance": "decimals",
    "issue_sql": "faulty_query",
    "error_sql": "faulty_query",
    "preprocess_sql": "",
    "test_cases": "",
}
"""Fields that change how other tools grade, each with the field of ours that takes its place."""

_CREATE_TABLE = re.compile(r"\bcreate\s+table\b", re.IGNORECASE)
_COMPLEXITIES = {
    "simple": "easy",
    "moderate": "medium",
    "complex": "hard",
    "highly complex": "expert",
}
# SkyRL's user message holds the schema, the evidence and the question, under these very marks.
_QUESTION_MARK, _EVIDENCE_MARK = "{question}:", "{external_knowledge}:"
# Where SkyRL keeps the databases of each value of its `data` field.
_COLLECTIONS = {
    "synsql": "SynSQL-2.5M/databases",
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
}

# A name, and no value: SynSQL's tables.json lists columns that are called "question".
_JSON_NAME = re.compile(r'"\s*(\w{1,20})\s*"\s*:')
_GLANCE_BYTES = 2**16

Translate = Callable[[Record], Record | Skip]


@dataclass(frozen=True, slots=True)
class Format:
    """A row of `FORMATS`.

    A set with files of its own gives `recognise`, and a `reader` if its records do not read as
    ours. A set that only has other names for our fields gives `fields` and `fill`. Those apply to
    each record, in any file, that has one of the names.
    """

    name: str
    recognise: Callable[[Path, Set[str]], "TaskFile | None"] | None = None
    """Given a file and its first field names, finds its split, databases and companions."""
    file_names: str | None = None
    """A pattern for the set's published file names, by which it is found in subfolders too."""
    reader: Callable[["TaskFile"], Translate] | None = None
    """Makes the function that turns each of a file's records into ours, or skips it."""
    fields: tuple[str, ...] = ()
    """The set's own field names, which `fill` and `skip` read."""
    fill: Callable[[Values], Values] | None = None
    """Gives our fields as text. Each counts only where the record lacks it."""
    replaces: tuple[str, ...] = ()
    """The fields that `fill` rewrites, though the record has them."""
    skip: Callable[[Values], str | None] | None = None
    """Gives the reason why a record cannot be graded, if there is one."""
    dialect_of: Callable[[str], str | None] | None = None
    """Gives the dialect that a file's name stands for, where its records name none."""
    signature: frozenset[str] = frozenset()
    """Field names that together show a file in a folder to hold tasks that read as ours."""
    database_suffix: str = ""
    """What may follow a database's name in the name of its file."""
    uses_spiders_databases: bool = False
    has_companions: bool = False
    """Whether other files in a task file's folder add to its tasks."""
    is_secondary: bool = False
    """Whether its splits are drawn last, so that putting it beside another set changes no draw."""


OURS = Format("SQLEnv", signature=frozenset({"question"}))


@dataclass(frozen=True, slots=True)
class TaskFile:
    """A file of tasks, and the split that it becomes."""

    split: str
    path: Path
    database_folders: tuple[Path, ...]
    """Where to look for a task's database. The last is the file's own folder."""
    companions: tuple[Path, ...] = ()
    """Other files that its tasks are made from."""
    format: Format = field(default=OURS, repr=False)
    is_extra: bool = False
    """Whether it only lies beside Spider or BIRD. It is then drawn only by name."""

    @property
    def is_published(self) -> bool:
        return self.format is not OURS

    @property
    def dialect(self) -> str | None:
        """The dialect that the file's name stands for, if it is a published one that does."""
        rows = (row for row in FORMATS if row is self.format or not row.recognise)
        names = (row.dialect_of(self.path.name) for row in rows if row.dialect_of)
        return next((name for name in names if name and dialect_called(name)), None)


def as_published(path: Path) -> TaskFile | None:
    """Return a file as part of the first published set that recognises it."""
    names = _foreign_names(path)
    for row in FORMATS:
        if row.recognise and (file := row.recognise(path, names)):
            return replace(file, format=row)
    return None


def as_own(path: Path) -> TaskFile:
    """Return a file as the user's own, with the usual folders of databases that lie beside it."""
    usual = filter(Path.is_dir, (path.parent / name for name in _DATABASE_FOLDERS))
    return TaskFile(path.stem, path, (*usual, path.parent))


def has_published_name(path: Path) -> bool:
    return any(row.file_names and re.fullmatch(row.file_names, path.name) for row in FORMATS)


def has_signature(names: Set[str]) -> bool:
    """Tell whether these field names are those of tasks that read as ours."""
    return any(row.signature and row.signature <= names for row in FORMATS)


def json_names(path: Path, size: int = _GLANCE_BYTES) -> set[str]:
    """Find the field names in the first bytes of a JSON file, in lower case."""
    return {name.lower() for name in _JSON_NAME.findall(read_start(path, size))}


def _foreign_names(path: Path) -> set[str]:
    """Find the first names in a JSON or Parquet file, unless it has tasks that read as ours."""
    names: set[str] = set()
    with suppress(DataError, OSError):  # If it matters, reading the file will say so.
        if is_parquet(path) and path.is_file():
            names = {name.strip().lower() for name in parquet_columns(path)}
        elif path.suffix.lower() in JSON_SUFFIXES and path.is_file():
            names = json_names(path)
    return set() if has_signature(names) or "prompt" in names else names


# Spider and BIRD


def _as_spider(path: Path, _: Set[str]) -> TaskFile | None:
    split = SPIDER_SPLITS.get(path.name)
    names = ("test_database", "database") if split == "spider-test" else ("database",)
    folders = [path.parent / name for name in names]
    if split and any(map(Path.is_dir, folders)):
        return TaskFile(split, path, (*folders, path.parent))
    return None


def _as_bird(path: Path, _: Set[str]) -> TaskFile | None:
    if not (known := _BIRD_FILE.fullmatch(path.name)):
        return None
    databases = path.parent / f"{known[1].removeprefix('mini_')}_databases"
    if databases.is_dir():
        # Unzipping train_databases.zip by a double click nests the folder in itself.
        folders = (databases, databases / databases.name, path.parent)
        return TaskFile(f"bird-{known[1].replace('_', '-')}", path, folders)
    if databases.with_suffix(".zip").is_file():
        raise DataError(f"{databases}.zip holds BIRD's databases. Unpack it where it is")
    return None


def _as_bird_translation(path: Path, _: Set[str]) -> TaskFile | None:
    """Recognise Mini-Dev in another dialect. It asks about the same data as the SQLite files."""
    return as_own(path) if dialect_called(_name_in(BIRD_TRANSLATION, path.name) or "") else None


def _name_in(pattern: re.Pattern[str], file_name: str) -> str | None:
    found = pattern.fullmatch(file_name)
    return found[1] if found else None


def _as_reworded_spider(path: Path, _: Set[str]) -> TaskFile | None:
    if path.suffix != ".json" or not path.is_file():
        return None
    if _REWORDED_FILE.fullmatch(path.name):
        return as_own(path)
    if "spidersynquestion" not in json_names(path):
        return None
    known = SPIDER_SPLITS.get(path.name, "").replace("spider", "spider-syn")
    return replace(as_own(path), split=known or path.stem)


def _as_kaggle(path: Path, _: Set[str]) -> TaskFile | None:
    folder = path.absolute().parent
    databases = folder.parent / "databases"
    is_known = _KAGGLE_FILE.fullmatch(path.name) or (databases / path.stem).is_dir()
    if folder.name == "examples" and is_known and databases.is_dir():
        return TaskFile(path.stem, path, (databases, path.parent))
    return None


# SParC and CoSQL


def _as_sparc(path: Path, names: Set[str]) -> TaskFile | None:
    if not {"database_id", "interaction"} <= names:
        return None
    folder, split = path.parent, path.stem
    if known := _DIALOGUE_FILE.fullmatch(path.name):
        is_cosql = known[1] or "cosql" in folder.resolve().name.lower()
        split = f"{'cosql' if is_cosql else 'sparc'}-{known[2]}"
    usual = (folder / "database", folder.resolve().parent / "database")
    return TaskFile(split, path, (*filter(Path.is_dir, usual), folder))


# BIRD-CRITIC, SIX-GYM and LiveSQLBench


def _as_critic(path: Path, names: Set[str]) -> TaskFile | None:
    if not ({"instance_id", "query"} <= names and names & _CRITIC_FIELDS):
        return None
    folders = as_own(path).database_folders
    golds = filter(holds_only_golds, visible_entries(path.parent))
    bases = sorted(base for each in folders for base in each.glob(f"*/*{KNOWLEDGE_SUFFIX}"))
    return TaskFile(_CRITIC_SPLITS.get(path.name, path.stem), path, folders, (*golds, *bases))


def holds_only_golds(path: Path) -> bool:
    """Tell whether this is the file of golds that the makers of BIRD-CRITIC send."""
    names = _foreign_names(path)
    return {"instance_id", "sol_sql"} <= names and "query" not in names


# Spider 2.0-lite


def _as_spider_2(path: Path, _: Set[str]) -> TaskFile | None:
    """Recognise the published file, or one beside it that holds some of its records."""
    folder, golds = path.parent, path.parent / SPIDER_2_GOLDS
    if not _SPIDER_2_FILE.fullmatch(path.name):
        names = json_names(path) if golds.is_dir() and path.is_file() else set()
        if names != {"instance_id", "db", "question", "external_knowledge"}:
            return None
    databases = (folder / name for name in _SPIDER_2_DATABASES)
    parts = [golds, golds / "sql", golds / "exec_result", *(folder / d for d in SPIDER_2_DOCUMENTS)]
    return TaskFile(path.stem, path, (*databases, folder), (*parts, *golds.glob("*.jsonl")))


# Sets that have other names for our fields


def _fill_defog(values: Values) -> Values:
    return {"db": values.get("db_name"), "evidence": values.get("instructions")}


def _fill_nemo(values: Values) -> Values:
    is_spider_2 = "condition_cols" in values or values.get("gold_result")
    return {
        "query": values.get("gt_sql"),
        "ordered": "false" if _is_true(values.get("ignore_order")) else None,
        "allow_extra_columns": "true" if is_spider_2 else None,
    }


def _skip_nemo(values: Values) -> str | None:
    """Skip the part of NeMo Gym's Spider 2.0 that is for a warehouse, or has no usable gold."""
    if not (results := values.get("gold_result")):
        return None
    if dialect_called(engine := str(values.get("engine"))) not in (None, *ENGINES):
        return other_dialect(engine)
    try:
        has_gold = values.get("query") or result_golds(results, values.get("condition_cols"))
    except ValueError as error:
        return f"its {error}"
    return None if has_gold else "it has no gold"


def _fill_own_database(values: Values) -> Values:
    """Read a record that holds its database as SQL. It does not say which of its golds write."""
    script, query = _own_script(values), values.get("query") or values.get("answer")
    if not script:
        return {"question": values.get("sql_prompt")}
    kind = "write" if verb_of(str(query)) in WRITE_VERBS else None
    ours = {"question": values.get("sql_prompt"), "query": query, "db_sql": script, "kind": kind}
    return ours | {"version": "4" if kind else None}


def _skip_own_database(values: Values) -> str | None:
    if not (values.get("db") or values.get("db_sql")):
        if "sql_context" in values:
            return "its sql_context is empty"
        if {"context", "answer"} <= values.keys():
            return "it has no db, and its context creates no table"
    if not (_own_script(values) and "query" in values):
        return None
    statements = statements_in(str(values["query"] or ""))
    return why_no_gold(statements) if statements else "it has no gold"


def _own_script(values: Values) -> object:
    """Find the SQL of a record that names no database. A `context` may be any text."""
    if values.get("db"):
        return None
    context = values.get("context")
    is_sql = isinstance(context, str) and _CREATE_TABLE.search(context)
    return values.get("sql_context") or (context if is_sql else None)


def _skip_unanswerable(values: Values) -> str | None:
    is_marked = _is_true(values["is_impossible"])
    return "it is marked as a question that its database cannot answer" if is_marked else None


def _is_true(value: object) -> bool:
    return str(value).strip().lower() in ("true", "yes", "1", "1.0")


def _fill_synsql(values: Values) -> Values:
    difficulty = _COMPLEXITIES.get(str(values.get("sql_complexity")).strip().lower())
    return {"evidence": values.get("external_knowledge"), "difficulty": difficulty}


def _fill_skyrl(values: Values) -> Values:
    golds = (member(values.get(name), "ground_truth") for name in ("reward_spec", "reward_model"))
    if not (gold := next(filter(None, golds), None)):
        return {}
    ours = {"query": gold, "collection": values.get("data")}
    if isinstance(text := _last_user_message(values.get("prompt")), str):
        before, _, ours["question"] = text.rpartition(_QUESTION_MARK)
        _, mark, evidence = before.rpartition(_EVIDENCE_MARK)
        if mark:
            ours["evidence"] = evidence.strip().removesuffix(";")
    return ours


def _last_user_message(prompt: object) -> object:
    for message in reversed(prompt) if isinstance(prompt, list) else ():
        if str(member(message, "role")).strip().lower() == "user":
            return member(message, "content")
    return prompt


def collection_folders(home: Path, collection: str | None) -> list[Path]:
    """List where a public set's databases may be, for a task file in `home` that mixes sets."""
    if collection not in _COLLECTIONS:
        return []
    folders = [home / _COLLECTIONS[collection], home / "data" / _COLLECTIONS[collection]]
    return folders + [spider_folder() / "database"] * (collection == "spider")


FORMATS = (
    OURS,
    Format(
        "SParC and CoSQL",
        recognise=_as_sparc,
        file_names=_DIALOGUE_FILE.pattern,
        reader=lambda _: dialogue_record,
        uses_spiders_databases=True,
        is_secondary=True,
    ),
    Format(
        "BIRD-CRITIC, SIX-GYM and LiveSQLBench",
        recognise=_as_critic,
        file_names="|".join(map(re.escape, _CRITIC_SPLITS)),
        reader=lambda file: CriticReader(file.path, file.companions),
        dialect_of=lambda name: POSTGRESQL.name if _CRITIC_FOR_POSTGRESQL.fullmatch(name) else None,
        database_suffix=TEMPLATE,
        has_companions=True,
        is_secondary=True,
    ),
    Format(
        "Spider-Syn, Spider-DK and Spider-Realistic",
        recognise=_as_reworded_spider,
        file_names=_REWORDED_FILE.pattern,
        fields=("spidersynquestion",),
        fill=lambda values: {"question": values["spidersynquestion"]},
        uses_spiders_databases=True,
        is_secondary=True,
    ),
    Format(
        "Spider 2.0-lite",
        recognise=_as_spider_2,
        file_names=_SPIDER_2_FILE.pattern,
        reader=lambda file: Spider2Reader(file.path),
        is_secondary=True,
    ),
    Format("KaggleDBQA", recognise=_as_kaggle, file_names=_KAGGLE_FILE.pattern, is_secondary=True),
    Format("BIRD", recognise=_as_bird, file_names=_BIRD_FILE.pattern),
    Format(
        "BIRD Mini-Dev in other dialects",
        recognise=_as_bird_translation,
        is_secondary=True,
    ),
    Format("Spider", recognise=_as_spider, file_names="|".join(map(re.escape, SPIDER_SPLITS))),
    Format("defog", fields=("db_name", "instructions"), fill=_fill_defog),
    Format(
        "EHRSQL",
        fields=("is_impossible",),
        fill=fill_ehrsql,
        replaces=("query",),
        skip=_skip_unanswerable,
    ),
    Format(
        "Any set",
        fields=(*DIALECT_FIELDS, *UNREAD_FIELDS),
        dialect_of=partial(_name_in, _NAMES_A_DIALECT),
    ),
    Format(
        "NeMo Gym",
        fields=("gt_sql", "ignore_order", "gold_result"),
        fill=_fill_nemo,
        skip=_skip_nemo,
    ),
    Format(
        "gretelai, sql-create-context and NeMo Gym's text_to_sql",
        fields=("sql_prompt", "sql_context", "context", "answer"),
        fill=_fill_own_database,
        skip=_skip_own_database,
        signature=frozenset({"sql_prompt", "sql_context"}),
    ),
    Format("SynSQL", fields=("external_knowledge", "sql_complexity"), fill=_fill_synsql),
    Format(
        "SkyRL",
        fields=("prompt", "data", "reward_spec", "reward_model"),
        fill=_fill_skyrl,
        signature=frozenset({"prompt", "db_id", "ground_truth"}),
    ),
)
"""Every format. The first row that recognises a file, or that fills a field, counts."""
