import json
from dataclasses import replace
from datetime import date
from decimal import Decimal

import pytest

from sql_env.errors import DataError
from sql_env.server.tasks import table
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.own_fields import task_lines

TURN = {"question": "N?", "query": "SELECT 1"}
QUESTION = {"db": "school", **TURN}
OWN = {"Author": "Zoë", "n": 7, "p": 0.5, "ok": False, "gap": None, "tags": [{"a": [], "b": {}}]}


def db_field(database):
    return database.name


@pytest.fixture
def copy(tmp_path):
    """Write a file's tasks again, last first. Check that they mean the same, and give the lines."""

    def copy(source):
        if isinstance(source, list):
            source = "\n".join(map(json.dumps, source))
        if isinstance(source, str):
            (tmp_path / "own.jsonl").write_text(source)
            source = tmp_path / "own.jsonl"
        catalogue = load_catalogue([source])
        tasks = catalogue.splits["own"][::-1]
        lines = list(task_lines(catalogue, tasks, db_field))
        (tmp_path / "new.jsonl").write_bytes(b"".join(lines))
        assert list(load_catalogue([tmp_path / "new.jsonl"]).splits["new"]) == [
            replace(task, id=f"new/{task.id}", split="new", index=position)
            for position, task in enumerate(tasks)
        ]
        return [line.decode() for line in reversed(lines)]

    return copy


def own_of(line, *ours):
    ours = (*ours, "version", "id", "db", "question", "query", "difficulty")
    return {name: value for name, value in json.loads(line).items() if name not in ours}


@pytest.mark.parametrize("large", [0, table.LARGE_FILE_BYTES], ids=["indexed", "in memory"])
def test_each_task_keeps_its_own_values(copy, monkeypatch, tmp_path, large):
    monkeypatch.setattr(table, "LARGE_FILE_BYTES", large)
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    skipped = QUESTION | {"db": "absent", "n": 0}
    spelt = {"DB ID": "school", "Question": "N?", "SQL": "SELECT 1", "half": "\ud800"}
    lines = copy([QUESTION | OWN, skipped, QUESTION, spelt])
    assert list(map(own_of, lines)) == [OWN, {}, {"half": "\ud800"}]
    assert not any(b"Author" in path.read_bytes() for path in tmp_path.rglob("*.index"))


def test_a_number_keeps_every_digit(copy):
    numbers = '"x": [1.10, 1e400, 0.12345678901234567890123, 123456789012345678901234567890]}'
    assert copy(json.dumps(QUESTION).replace("}", f", {numbers}"))[0].endswith(f"{numbers}\n")


def test_csv_cells_stay_text_and_a_repeated_name_keeps_both(copy, tmp_path):
    path = tmp_path / "own.csv"
    path.write_text("db,question,query,hint,zip,zip,note,\nschool,N?,SELECT 1,,007,008,,\n")
    assert own_of(*copy(path)) == {"zip": "007", "source_zip": "008", "note": ""}


@pytest.mark.full
def test_parquet_values_become_json(copy, tmp_path):
    import pyarrow.parquet

    own = {"day": date(2025, 1, 31), "price": Decimal("1.50"), "far": float("inf"), "s": {"a": [1]}}
    table = pyarrow.Table.from_pylist([QUESTION | own])
    pyarrow.parquet.write_table(table, tmp_path / "own.parquet")
    assert own_of(*copy(tmp_path / "own.parquet")) == own | {"day": "2025-01-31", "far": "inf"}


def test_a_dialogue_and_its_turns_keep_theirs(copy):
    turns = [TURN | OWN, TURN | {"id": "t2", "difficulty": "tough", "now": "later"}]
    [line] = copy([{"db": "school", "turns": turns, "evidence": "E", "topic": "pets"}])
    assert own_of(line, "kind") == {
        "turns": [turns[0] | {"evidence": "E"}, turns[1]],
        "topic": "pets",
    }


@pytest.mark.parametrize(
    "own",
    [
        {"decimals": "two", "now": "noon", "kind": "sum", "turns": 3, "faulty_query": "SELEC"},
        {"alternatives": ["Select all students"], "engine": "postgres"},
        {"sql": {"select": [False]}, "prompt": "P", "data": "spider", "sql_complexity": "Simple"},
    ],
)
def test_what_was_passed_over_is_kept(copy, own):
    assert own_of(*copy([QUESTION | own])) == own


def test_a_field_that_would_count_in_the_new_file_is_renamed(copy):
    own = {"kind": "sum", "alternatives": ["Count them"], "engine": "postgres"}
    labelled = {"kind": "repair", "faulty_query": "SELEC"}
    newer, repair = copy([QUESTION | own | {"decimals": 1}, QUESTION | labelled])
    assert own_of(newer, "decimals") == {f"source_{name}": value for name, value in own.items()}
    assert own_of(repair) == {"kind": "repair", "source_faulty_query": "SELEC"}


def test_a_source_that_has_changed_is_refused(tmp_path):
    path = tmp_path / "own.jsonl"
    path.write_text(json.dumps(QUESTION))
    catalogue = load_catalogue([path])
    path.write_text(json.dumps(QUESTION | OWN))
    with pytest.raises(DataError, match="has changed since it was loaded"):
        list(task_lines(catalogue, catalogue.splits["own"], db_field))
