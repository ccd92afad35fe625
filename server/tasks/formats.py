"""The table of task formats: how each is recognised, and how its records become ours.

To add a published set, write its few functions here and give it a row in `FORMATS`, at the end.
"""

import re
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.lexer import QUERY_VERBS, WRITE_VERBS, masked, statements_in, verb_of
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.files import read_start, spider_folder, visible_entries
from sql_env.server.tasks.records import (
    JSON_SUFFIXES,
    Record,
    Skip,
    as_list,
    error_at,
    is_parquet,
    member,
    parquet_columns,
    place,
    read_records,
)
from sql_env.server.tasks.statements import as_script
from sql_env.vocabulary import MAX_DECIMALS

SPIDER_SPLITS = {
    "train_spider.json": "spider-train",
    "train_others.json": "spider-others",
    "dev.json": "spider-dev",
    "test.json": "spider-test",
}
# Copies on Hugging Face carry a date and a shard number: dev_20251106-00000-of-00001.json.
_BIRD_FILE = re.compile(r"(train|dev|test|mini_dev)(_sqlite|_\d{8})?(-0+-of-0*1)?\.json")
_BIRD_FOLDERS = ("train_databases", "dev_databases", "test_databases")
_DATABASE_FOLDERS = ("database", "databases", "test_database", *_BIRD_FOLDERS)

_DIALOGUE_FILE = re.compile(r"(cosql_)?(train|dev)\.json")
_SPLIT_OPERATOR = re.compile(r"([!<>]) +=")
_BAR = re.compile(r"\s\|\s")
_SPEAKERS = ("You asked", "The user replied")

_CRITIC_SPLITS = {
    "sqlite-00000-of-00001.jsonl": "bird-critic",
    "train.jsonl": "six-gym-train",
    "livesqlbench_data_sqlite.jsonl": "livesqlbench",
}
_CRITIC_FIELDS = frozenset({"issue_sql", "selected_database", "sol_sql"})
_KNOWLEDGE_SUFFIX = "_kb.jsonl"
_SCHEMA_VERBS = frozenset({"create", "alter", "drop"})
_TRANSACTION_VERBS = frozenset({"begin", "commit", "end"})  # Every write here is one already.
_SPEED_TEST = "performance_compare_by_qep"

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

Values = Mapping[str, object]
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
    skip: Callable[[Values], str | None] | None = None
    """Gives the reason why a record cannot be graded, if there is one."""
    signature: frozenset[str] = frozenset()
    """Field names that together show a file in a folder to hold tasks that read as ours."""
    database_suffix: str = ""
    """What follows a database's name in the name of its file."""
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


def json_names(path: Path, size: int) -> set[str]:
    """Find the field names in the first bytes of a JSON file, in lower case."""
    return {name.lower() for name in _JSON_NAME.findall(read_start(path, size))}


def _foreign_names(path: Path) -> set[str]:
    """Find the first names in a JSON or Parquet file, unless it has tasks that read as ours."""
    names: set[str] = set()
    with suppress(DataError, OSError):  # If it matters, reading the file will say so.
        if is_parquet(path) and path.is_file():
            names = {name.strip().lower() for name in parquet_columns(path)}
        elif path.suffix.lower() in JSON_SUFFIXES and path.is_file():
            names = json_names(path, _GLANCE_BYTES)
    return set() if has_signature(names) or "prompt" in names else names


def _record(line: int, values: Values) -> Record:
    return Record(line, tuple(values), tuple(values.values()))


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


def _dialogue_record(record: Record) -> Record | Skip:
    values = dict(zip(record.names, record.values, strict=True))
    listed = as_list(values.get("interaction"))
    turns = [_turn(each) for each in listed or ()]
    if listed == []:
        return Skip("it has no turns")
    if not all(value for turn in turns for value in turn.values()):
        return Skip("one of its turns lacks its utterance or its query")
    ours = {"version": 2, "kind": "dialogue", "db": values.get("database_id"), "turns": turns}
    return _record(record.line, ours)


def _turn(turn: object) -> dict[str, object]:
    question, query = member(turn, "utterance"), member(turn, "query")
    return {
        "question": _with_speakers(question) if isinstance(question, str) else question,
        "query": _with_whole_operators(query.strip()) if isinstance(query, str) else query,
    }


def _with_speakers(utterance: str) -> str:
    """Split CoSQL's `question | clarification | reply` into lines that say who speaks."""
    question, *exchange = (part.strip() for part in _BAR.split(utterance))
    return "\n".join([question, *(f"{_SPEAKERS[n % 2]}: {x}" for n, x in enumerate(exchange))])


def _with_whole_operators(query: str) -> str:
    """Join `> =` into `>=`. The golds were rebuilt from tokens, which split these."""
    mask = masked(query)
    return _SPLIT_OPERATOR.sub(
        lambda found: f"{found[1]}=" if mask[found.start()] == found[1] else found[0], query
    )


# BIRD-CRITIC, SIX-GYM and LiveSQLBench


def _as_critic(path: Path, names: Set[str]) -> TaskFile | None:
    if not ({"instance_id", "query"} <= names and names & _CRITIC_FIELDS):
        return None
    folders = as_own(path).database_folders
    golds = filter(holds_only_golds, visible_entries(path.parent))
    bases = sorted(base for each in folders for base in each.glob(f"*/*{_KNOWLEDGE_SUFFIX}"))
    return TaskFile(_CRITIC_SPLITS.get(path.name, path.stem), path, folders, (*golds, *bases))


def holds_only_golds(path: Path) -> bool:
    """Tell whether this is the file of golds that the makers of BIRD-CRITIC send."""
    names = _foreign_names(path)
    return {"instance_id", "sol_sql"} <= names and "query" not in names


class _CriticReader:
    """Reads one file's records, with the golds and the knowledge bases that lie beside it.

    In these sets `query` is the question. `test_cases` is Python, which is never run: a task is
    graded by its `sol_sql`, or is skipped.
    """

    def __init__(self, file: TaskFile) -> None:
        self._path = file.path
        bases = [path for path in file.companions if path.name.endswith(_KNOWLEDGE_SUFFIX)]
        self._bases = {path.name.removesuffix(_KNOWLEDGE_SUFFIX): path for path in bases}
        self._golds = _golds_by_id([path for path in file.companions if path not in bases])
        self._entries = cache(self._read_entries)

    def __call__(self, record: Record) -> Record | Skip:
        values = _values(record)
        task_id = str(values.get("instance_id", "")).strip()
        values = {**self._golds.get(task_id, {}), **values}
        db = values.get("db_id") or values.get("selected_database")
        if not (db and values.get("query")):
            cause = "a task needs 'query', and 'db_id' or 'selected_database'"
            raise error_at(self._path, record.line, cause)
        statements = _statements(self._script(record, values, "sol_sql"))
        if reason := _why_not_graded(values, statements):
            return Skip(reason, task_id)
        faulty = self._script(record, values, "issue_sql")
        if _statements(faulty) == statements:
            return Skip("its faulty query is the same as its gold", task_id)
        evidence = self._evidence(str(db), values.get("external_knowledge"))
        if evidence is None:
            return Skip(f"it needs knowledge that is not in <db>/<db>{_KNOWLEDGE_SUFFIX}", task_id)
        writes = verb_of(statements[0]) in WRITE_VERBS
        ours = {
            "version": 2,  # Their `version` is the database server's.
            "id": task_id,
            "kind": "write" if writes else "repair" if faulty else "question",
            "db": db,
            "question": values.get("query"),
            "query": as_script(statements),
            "faulty_query": faulty,
            "evidence": evidence,
            "difficulty": values.get("difficulty_tier"),
            **({} if writes else _allowances(values.get("conditions"))),
        }
        return _record(record.line, ours)

    def _script(self, record: Record, values: Values, name: str) -> str:
        texts = _items(values.get(name))
        if not all(isinstance(text, str) for text in texts):
            cause = f"{name!r} must be text, or a list of statements"
            raise error_at(self._path, record.line, cause)
        return as_script(map(str, texts))

    def _evidence(self, db: str, ids: object) -> str | None:
        """Join these knowledge entries and those that they build on. None if one is missing."""
        wanted = list(dict.fromkeys(map(str, _items(ids))))
        entries = self._entries(db) if wanted else {}
        if not all(each in entries for each in wanted):
            return None
        for each in wanted:  # The list grows meanwhile.
            children = dict.fromkeys(map(str, _items(entries[each].get("children_knowledge"))))
            wanted += [child for child in children if child in entries and child not in wanted]
        return "\n".join(_entry_text(entries[each]) for each in wanted)

    def _read_entries(self, db: str) -> dict[str, Values]:
        entries = map(_values, read_records(self._bases[db])) if db in self._bases else ()
        return {str(entry.get("id")): entry for entry in entries}


def _statements(script: str) -> list[str]:
    return [each for each in statements_in(script) if verb_of(each) not in _TRANSACTION_VERBS]


def _why_not_graded(values: Values, statements: list[str]) -> str | None:
    dialect = str(values.get("dialect", DEFAULT_ENGINE.dialect)).strip()
    verbs = set(map(verb_of, statements))
    if dialect.lower() != DEFAULT_ENGINE.dialect:
        return f"it is written for {dialect[:40]!r}"
    if _is_about_speed(values):
        return "it is about speed, which is not graded"
    if any(str(text).strip() for text in _items(values.get("preprocess_sql"))):
        return "it needs its preprocess_sql to change the database first"
    if not statements:
        return "it has no gold. Put the file of golds that its makers send beside the tasks"
    if verbs & _SCHEMA_VERBS:
        return "its gold changes the schema"
    if not verbs <= QUERY_VERBS | WRITE_VERBS:
        return "its gold has a statement that neither queries nor writes rows"
    if verbs & QUERY_VERBS and verbs & WRITE_VERBS:
        return "its gold both writes and queries"
    if verbs & QUERY_VERBS and len(statements) > 1:
        return "its gold is several queries"
    return None


def _is_about_speed(values: Values) -> bool:
    return (
        str(values.get("efficiency")).lower() == "true"
        or str(values.get("category")).lower() == "efficiency"
        or _SPEED_TEST in str(values.get("test_cases"))
    )


def _allowances(conditions: object) -> Values:
    """Read `order` and `decimal`, which is -1 or an empty list if a task asks for no rounding."""
    given = [str(each).removesuffix(".0") for each in _items(member(conditions, "decimal"))]
    places = [n for n in range(MAX_DECIMALS + 1) if str(n) in given]
    return {"ordered": member(conditions, "order"), "decimals": min(places, default=None)}


def _entry_text(entry: Values) -> str:
    told = " ".join(str(entry[name]) for name in ("description", "definition") if name in entry)
    return f"{entry['knowledge']}: {told}" if "knowledge" in entry else told


def _golds_by_id(paths: list[Path]) -> dict[str, Values]:
    golds: dict[str, Values] = {}
    places: dict[str, str] = {}
    for path in paths:
        for record in read_records(path):
            gold, where = _values(record), f"{path}, {place(path, record.line)}"
            name = str(gold.get("instance_id")).strip()
            if golds.setdefault(name, gold).get("sol_sql") != gold.get("sol_sql"):
                raise DataError(f"{where}: {name} has another gold in {places[name]}. Keep one")
            places.setdefault(name, where)
    return golds


def _values(record: Record) -> Values:
    """Drop the empty values, since the public files leave empty what they hold back."""
    pairs = zip(record.names, record.values, strict=True)
    return {name: value for name, value in pairs if value not in (None, "", [], [""])}


def _items(value: object) -> list[object]:
    """Return a list's items, or the one value that stands in its place."""
    listed = as_list(value)
    return [each for each in ([value] if listed is None else listed) if each is not None]


# Sets that have other names for our fields


def _fill_defog(values: Values) -> Values:
    return {"db": values.get("db_name"), "evidence": values.get("instructions")}


def _fill_nemo(values: Values) -> Values:
    ordered = "false" if values.get("ignore_order") is True else None
    return {"query": values.get("gt_sql"), "ordered": ordered}


def _skip_nemo(values: Values) -> str | None:
    """Skip most of NeMo Gym's Spider 2.0, which gives a result and no query, or is for BigQuery."""
    can_run = isinstance(values.get("query"), str) and values.get("engine") != "bigquery"
    if values.get("gold_result") and not can_run:
        return "it has no gold query that can run here"
    return None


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
        reader=lambda _: _dialogue_record,
        uses_spiders_databases=True,
        is_secondary=True,
    ),
    Format(
        "BIRD-CRITIC, SIX-GYM and LiveSQLBench",
        recognise=_as_critic,
        file_names="|".join(map(re.escape, _CRITIC_SPLITS)),
        reader=_CriticReader,
        # These sets' own scripts make working copies beside the database that they call a template.
        database_suffix="_template",
        has_companions=True,
        is_secondary=True,
    ),
    Format("BIRD", recognise=_as_bird, file_names=_BIRD_FILE.pattern),
    Format("Spider", recognise=_as_spider, file_names="|".join(map(re.escape, SPIDER_SPLITS))),
    Format("defog", fields=("db_name", "instructions"), fill=_fill_defog),
    Format(
        "NeMo Gym",
        fields=("gt_sql", "ignore_order", "gold_result"),
        fill=_fill_nemo,
        skip=_skip_nemo,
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
