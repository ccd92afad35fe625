"""Turns the records of published sets that have a form of their own into ours.

`formats.py` recognises their files, and finds the companions that these readers are given.
"""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.lexer import QUERY_VERBS, WRITE_VERBS, masked, statements_in, verb_of
from sql_env.server.engines.registry import ENGINES, dialect_called
from sql_env.server.files import read_lines
from sql_env.server.tasks.csv_file import allow_long_cells
from sql_env.server.tasks.records import (
    Record,
    Skip,
    as_list,
    error_at,
    member,
    place,
    read_records,
)
from sql_env.server.tasks.statements import as_script
from sql_env.vocabulary import MAX_DECIMALS

logger = logging.getLogger(__name__)

Values = Mapping[str, object]

_SPLIT_OPERATOR = re.compile(r"([!<>]) +=")
_BAR = re.compile(r"\s\|\s")
_SPEAKERS = ("You asked", "The user replied")

KNOWLEDGE_SUFFIX = "_kb.jsonl"
_SCHEMA_VERBS = frozenset({"create", "alter", "drop"})
_TRANSACTION_VERBS = frozenset({"begin", "commit", "end"})  # Every write here is one already.
_SPEED_TEST = "performance_compare_by_qep"
_USUAL_DECIMALS = 2

SPIDER_2_GOLDS = "evaluation_suite/gold"
SPIDER_2_DOCUMENTS = ("resource/documents", "resource/documentation/external_knowledge")
_WAREHOUSES = {"bq": "Google BigQuery", "ga": "Google BigQuery", "sf": "Snowflake"}

_EHRSQL_YEARS = {"mimic_iii": 2105, "eicu": 2105, "mimic_iv": 2100}
_NORMAL_RANGES = {
    "temperature": (35.5, 38.1),
    "sao2": (95.0, 100.0),
    "heart_rate": (60.0, 100.0),
    "respiration": (12.0, 18.0),
    "systolic_bp": (90.0, 120.0),
    "diastolic_bp": (60.0, 90.0),
    "mean_bp": (60.0, 110.0),
}
_RANGE_END = re.compile(rf"\b({'|'.join(_NORMAL_RANGES)})_(lower|upper)\b")
_DATE_FORMAT = re.compile(r"(?<=strftime\()\s*'[^']*'")


def _record(line: int, values: Values) -> Record:
    return Record(line, tuple(values), tuple(values.values()))


# SParC and CoSQL


def dialogue_record(record: Record) -> Record | Skip:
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


class CriticReader:
    """Reads one file's records, with the golds and the knowledge bases that lie beside it.

    In these sets `query` is the question. `test_cases` is Python, which is never run: a task is
    graded by its `sol_sql`, or is skipped. A gold that changes rows makes a write, and otherwise an
    `issue_sql` or `error_sql` makes a repair. `conditions.distinct` is not read: the gold decides.
    """

    def __init__(self, path: Path, companions: Sequence[Path]) -> None:
        self._path, self._has_warned = path, False
        bases = [path for path in companions if path.name.endswith(KNOWLEDGE_SUFFIX)]
        self._bases = {path.name.removesuffix(KNOWLEDGE_SUFFIX): path for path in bases}
        self._golds = _golds_by_id([path for path in companions if path not in bases])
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
        faulty = self._script(record, values, "issue_sql" if "issue_sql" in values else "error_sql")
        if _statements(faulty) == statements:
            return Skip("its faulty query is the same as its gold", task_id)
        evidence = self._evidence(str(db), values.get("external_knowledge"))
        if evidence is None:
            return Skip(f"it needs knowledge that is not in <db>/<db>{KNOWLEDGE_SUFFIX}", task_id)
        if "test_cases" in values and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: 'test_cases' is never run. A task is graded by its gold", self._path
            )
        writes = verb_of(statements[0]) in WRITE_VERBS
        ours = {
            "version": 2,  # Their `version` is the database server's.
            "id": task_id,
            "kind": "write" if writes else "repair" if faulty else "question",
            "db": db,
            "dialect": values.get("dialect"),
            "question": values.get("query"),
            "query": as_script(statements),
            "faulty_query": faulty,
            "evidence": evidence,
            "difficulty": values.get("difficulty_tier"),
            **({} if writes else _allowances(values.get("conditions"), is_repair=bool(faulty))),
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
    if "dialect" in values and dialect_called(str(values["dialect"])) not in ENGINES:
        return other_dialect(str(values["dialect"]))
    if _is_about_speed(values):
        return "it is about speed, which is not graded"
    if any(str(text).strip() for text in _items(values.get("preprocess_sql"))):
        return "it needs its preprocess_sql to change the database first"
    if not statements:
        return "it has no gold. Put the file of golds that its makers send beside the tasks"
    return why_no_gold(statements)


def other_dialect(name: str) -> str:
    """Say why a task for an engine that we lack is skipped."""
    return f"it is written for {name.strip()[:40]!r}"


def why_no_gold(statements: list[str]) -> str | None:
    """Say why these statements are neither one query nor some writes, if they are not."""
    verbs = set(map(verb_of, statements))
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


def _allowances(conditions: object, *, is_repair: bool) -> Values:
    """Read `order` and `decimal`, which is -1 or an empty list if a task asks for no rounding.

    Their grader then still compares at two places. In a repair, that could hide the very fault.
    """
    given = [str(each).removesuffix(".0") for each in _items(member(conditions, "decimal"))]
    places = [n for n in range(MAX_DECIMALS + 1) if str(n) in given]
    usual = None if is_repair else _USUAL_DECIMALS
    return {"ordered": member(conditions, "order"), "decimals": min(places, default=usual)}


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


# EHRSQL


def fill_ehrsql(values: Values) -> Values:
    """Spell out what a gold leaves to its evaluator: the time, capitals and normal ranges."""
    query, year = values.get("query"), _EHRSQL_YEARS.get(str(values.get("db")))
    if not (year and isinstance(query, str)):
        return {}
    signs = dict.fromkeys(sign for sign, _ in _RANGE_END.findall(query))
    ranges = (
        "A normal {} is from {:g} to {:g}.".format(sign.replace("_", " "), *_NORMAL_RANGES[sign])
        for sign in signs
    )
    query = _RANGE_END.sub(lambda end: str(_NORMAL_RANGES[end[1]][end[2] == "upper"]), query)
    query = _DATE_FORMAT.sub(lambda text: text[0].replace("%y", "%Y").replace("%j", "%J"), query)
    query = re.sub(r"\bcurrent_time\b", "current_timestamp", _with_whole_operators(query))
    return {"query": query, "now": f"{year}-12-31T23:59:00", "evidence": " ".join(ranges)}


# Spider 2.0-lite


class Spider2Reader:
    """Joins a task to its document and its golds, in the form that NeMo Gym's copy has.

    A gold that is a query is compared at two decimals, with extra columns allowed. If a task has
    only results, any one of them will do, and the task is rated expert.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._golds = path, path.parent / SPIDER_2_GOLDS
        rules = (
            each for file in sorted(self._golds.glob("*eval.jsonl")) for each in read_records(file)
        )
        self._rules = {str(rule.get("instance_id")): rule for rule in map(_values, rules)}
        self._results = defaultdict(list)
        for file in sorted(self._golds.glob("exec_result/*.csv")):
            self._results[re.sub("_[a-z]$", "", file.stem)].append(file)
        self._queries = {file.stem: file for file in self._golds.glob("sql/*.sql")}
        documents = (file for each in SPIDER_2_DOCUMENTS for file in path.parent.glob(f"{each}/*"))
        self._documents = {file.name: file for file in documents}

    def __call__(self, record: Record) -> Record | Skip:
        values = _values(record)
        task_id = str(values.get("instance_id", "")).strip()
        document, rule = values.get("external_knowledge"), self._rules.get(task_id)
        if warehouse := _WAREHOUSES.get(task_id[:2]):
            return Skip(other_dialect(warehouse), task_id)
        if rule is None or not (task_id in self._queries or self._results[task_id]):
            return Skip(f"it has no gold in {SPIDER_2_GOLDS}", task_id)
        if document and str(document) not in self._documents:
            return Skip(f"its document is not in {SPIDER_2_DOCUMENTS[0]}", task_id)
        ours = {
            "version": 4,
            "id": task_id,
            "db": values.get("db"),
            "question": values.get("question"),
            "evidence": document and "".join(read_lines(self._documents[str(document)])),
            "condition_cols": rule.get("condition_cols"),
            "ignore_order": rule.get("ignore_order", True),
        }
        query = "".join(read_lines(self._queries[task_id])) if task_id in self._queries else ""
        is_query = len(statements := statements_in(query)) == 1 and verb_of(query) in QUERY_VERBS
        # Several results are several readings of the question, and a query gives only one.
        if is_query and len(self._results[task_id]) <= 1:
            return _record(
                record.line, ours | {"query": statements[0], "decimals": _USUAL_DECIMALS}
            )
        if not (tables := list(map(_table_in, self._results[task_id]))):
            return Skip("its gold is not one query", task_id)
        if not all(table and all(len(row) == len(table[0]) for row in table) for table in tables):
            return Skip("the file of its result is empty or cut short", task_id)
        return _record(record.line, ours | {"gold_result": [table[1:] for table in tables]})


def _table_in(path: Path) -> list[list[str]]:
    """Read a header and rows as pandas wrote them. `CsvFile` would drop a row of NULLs."""
    allow_long_cells()
    try:
        return list(filter(None, csv.reader(read_lines(path, newline=""))))
    except csv.Error as error:
        raise DataError(f"{path} is not valid CSV: {error}") from None
