"""Published sets whose records have a shape of their own, as records of ours.

Their `query` is the question. Their `test_cases` is Python, which is never run: a task is graded by
its `sol_sql`, or is skipped.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from sql_env.errors import DataError
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.tasks.layouts import KNOWLEDGE_SUFFIX, TaskFile
from sql_env.server.tasks.records import Record, Skip, as_list, member, place, read_records
from sql_env.server.tasks.statements import (
    QUERY_VERBS,
    WRITE_VERBS,
    as_script,
    masked,
    statements_in,
    verb_of,
)
from sql_env.vocabulary import MAX_DECIMALS

Values = Mapping[str, object]

_SCHEMA_VERBS = frozenset({"create", "alter", "drop"})
_TRANSACTION_VERBS = frozenset({"begin", "commit", "end"})  # Every write here is one already.
_SPEED_TEST = "performance_compare_by_qep"


class CriticReader:
    """Reads one file's records, with the golds and the knowledge bases that lie beside it."""

    def __init__(self, file: TaskFile) -> None:
        self._path = file.path
        bases = [path for path in file.companions if path.name.endswith(KNOWLEDGE_SUFFIX)]
        self._bases = {path.name.removesuffix(KNOWLEDGE_SUFFIX): path for path in bases}
        self._golds = _golds_by_id([path for path in file.companions if path not in bases])
        self._entries = cache(self._read_entries)

    def __call__(self, record: Record) -> Record | Skip:
        values = _values(record)
        task_id = str(values.get("instance_id", "")).strip()
        values = {**self._golds.get(task_id, {}), **values}
        db = values.get("db_id") or values.get("selected_database")
        if not (db and values.get("query")):
            raise self._error(record, "a task needs 'query', and 'db_id' or 'selected_database'")
        statements = _statements(self._script(record, values, "sol_sql"))
        if reason := _why_not_graded(values, statements):
            return Skip(reason, task_id)
        faulty = self._script(record, values, "issue_sql")
        if _statements(faulty) == statements:
            return Skip("its faulty query is the same as its gold", task_id)
        evidence = self._evidence(str(db), values.get("external_knowledge"))
        if evidence is None:
            return Skip(f"it needs knowledge that is not in <db>/<db>{KNOWLEDGE_SUFFIX}", task_id)
        writes = verb_of(statements[0]) in WRITE_VERBS
        ours = {
            "version": 2,  # Theirs is the database server's.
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
        return Record(record.line, tuple(ours), tuple(ours.values()))

    def _script(self, record: Record, values: Values, name: str) -> str:
        texts = _items(values.get(name))
        if not all(isinstance(text, str) for text in texts):
            raise self._error(record, f"{name!r} must be text, or a list of statements")
        return as_script(map(str, texts))

    def _error(self, record: Record, cause: str) -> DataError:
        return DataError(f"{self._path}, {place(self._path, record.line)}: {cause}")

    def _evidence(self, db: str, ids: object) -> str | None:
        """These entries of a knowledge base, and those that they build on. None if it lacks one."""
        wanted = list(dict.fromkeys(map(str, _items(ids))))
        entries = self._entries(db) if wanted else {}
        if not all(each in entries for each in wanted):
            return None
        for each in wanted:  # It grows meanwhile.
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
    """Where a task asks for no rounding, `decimal` is -1 or an empty list."""
    given = [str(each).removesuffix(".0") for each in _items(member(conditions, "decimal"))]
    places = [n for n in range(MAX_DECIMALS + 1) if str(n) in given]
    return {"ordered": member(conditions, "order"), "decimals": min(places, default=None)}


def _entry_text(entry: Values) -> str:
    told = " ".join(str(entry[name]) for name in ("description", "definition") if name in entry)
    return f"{entry['knowledge']}: {told}" if "knowledge" in entry else told


def _golds_by_id(paths: list[Path]) -> dict[str, Values]:
    golds: dict[str, Values] = {}
    places: dict[str, str] = {}
    for where, gold in _placed_values(paths):
        task_id = str(gold.get("instance_id")).strip()
        if golds.setdefault(task_id, gold).get("sol_sql") != gold.get("sol_sql"):
            raise DataError(f"{where}: {task_id} has another gold in {places[task_id]}. Keep one")
        places.setdefault(task_id, where)
    return golds


def _placed_values(paths: list[Path]) -> Iterator[tuple[str, Values]]:
    for path in paths:
        for record in read_records(path):
            yield f"{path}, {place(path, record.line)}", _values(record)


def _values(record: Record) -> Values:
    """The public files leave empty what they hold back."""
    pairs = zip(record.names, record.values, strict=True)
    return {name: value for name, value in pairs if value not in (None, "", [], [""])}


def _items(value: object) -> list[object]:
    """What is usually a list may be one value alone."""
    listed = as_list(value)
    return [each for each in ([value] if listed is None else listed) if each is not None]


_SPLIT_OPERATOR = re.compile(r"([!<>]) +=")
_BAR = re.compile(r"\s\|\s")
_SPEAKERS = ("You asked", "The user replied")


def dialogue_record(record: Record) -> Record | Skip:
    values = dict(zip(record.names, record.values, strict=True))
    listed = as_list(values.get("interaction"))
    turns = [_turn(each) for each in listed or ()]
    if listed == []:
        return Skip("it has no turns")
    if not all(value for turn in turns for value in turn.values()):
        return Skip("one of its turns lacks its utterance or its query")
    ours = {"version": 2, "kind": "dialogue", "db": values.get("database_id"), "turns": turns}
    return Record(record.line, tuple(ours), tuple(ours.values()))


def _turn(turn: object) -> dict[str, object]:
    question, query = member(turn, "utterance"), member(turn, "query")
    return {
        "question": _with_speakers(question) if isinstance(question, str) else question,
        "query": _with_whole_operators(query.strip()) if isinstance(query, str) else query,
    }


def _with_speakers(utterance: str) -> str:
    """CoSQL joins a question, what was asked about it and the user's reply with bars."""
    question, *exchange = (part.strip() for part in _BAR.split(utterance))
    return "\n".join([question, *(f"{_SPEAKERS[n % 2]}: {x}" for n, x in enumerate(exchange))])


def _with_whole_operators(query: str) -> str:
    """The golds were rebuilt from tokens, which left `> =` for `>=`."""
    mask = masked(query)
    return _SPLIT_OPERATOR.sub(
        lambda found: f"{found[1]}=" if mask[found.start()] == found[1] else found[0], query
    )
