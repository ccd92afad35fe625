import csv
import json
from dataclasses import replace
from datetime import date, datetime, timedelta, timezone

import pytest

from sql_env.errors import DataError, NotFoundError
from sql_env.server.tasks import table
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import FollowUp
from sql_env.server.tasks.task_file import as_record

DELETE, UPDATE = "DELETE FROM t WHERE n = ';'", "WITH a AS (SELECT 1) UPDATE t SET n = 2"
NESTED = "SELECT n FROM t WHERE n IN (SELECT n FROM u)"
TURNS = [
    {"question": "Which?", "query": "SELECT n FROM t", "hint": "H"},
    {"question": "And zebras?", "query": NESTED, "ordered": True, "alternatives": ["SELECT 2"]},
]
QUESTION = {"db": "school", "question": "N?", "query": "SELECT 1"}
REPAIR = QUESTION | {"kind": "repair", "faulty_query": "SELEC 1"}
WRITE = QUESTION | {"kind": "write", "query": [f"{DELETE} -- all", UPDATE]}
DIALOGUE = {"db": "school", "turns": TURNS}


@pytest.fixture
def write(tmp_path):
    def write(*records, name="tasks.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return tmp_path / name

    return write


def tasks_at(path):
    return list(load_catalogue([path]).select())


def test_each_kind_is_read(write):
    question, repair, change, dialogue = tasks_at(write(QUESTION, REPAIR, WRITE, DIALOGUE))
    assert (question.kind, repair.kind, repair.faulty_query) == ("question", "repair", "SELEC 1")
    assert (change.kind, change.gold) == ("write", f"{DELETE}; -- all\n{UPDATE}")
    assert (dialogue.kind, dialogue.question, dialogue.hint) == ("dialogue", "Which?", "H")
    assert dialogue.follow_ups == (
        FollowUp("And zebras?", NESTED, ordered=True, alternatives=("SELECT 2",)),
    )
    assert dialogue.difficulty == "hard"


@pytest.mark.parametrize(
    ("gold", "difficulty"),
    [
        (DELETE, "easy"),
        ("INSERT INTO t (a, b) VALUES (1, 2), (3, 4);", "easy"),
        ("UPDATE t SET a = 1 WHERE b = 2 AND c = 3", "medium"),
        (f"{DELETE}; {DELETE}", "medium"),
        (f"{UPDATE}; {UPDATE}", "expert"),
    ],
)
def test_a_writes_statements_are_one_gold(write, gold, difficulty):
    (task,) = tasks_at(write(WRITE | {"query": gold}))
    assert (task.gold, task.alternatives, task.difficulty) == (gold, (), difficulty)


def test_what_is_written_reads_as_the_same_task(write):
    more = [WRITE | {"faulty_query": "DELETE FROM t"}, DIALOGUE | {"evidence": "E", "decimals": 1}]
    tasks = tasks_at(write(QUESTION, REPAIR, WRITE, DIALOGUE, *more))
    records = [as_record(task, "school") for task in tasks]
    assert [record["version"] for record in records] == [1, 2, 2, 2, 2, 2]
    assert tasks_at(write(*records)) == [replace(task, id=f"tasks/{task.id}") for task in tasks]


@pytest.mark.parametrize("cell", [json.dumps, repr], ids=["JSON", "pandas"])
@pytest.mark.parametrize("records", [[DIALOGUE], [QUESTION, REPAIR, WRITE, DIALOGUE]])
def test_a_csv_cell_holds_a_list(write, tmp_path, records, cell):
    expected = tasks_at(write(*records))
    (folder := tmp_path / "csv").mkdir()
    with (folder / "tasks.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: 0 for each in records for name in each}))
        writer.writeheader()
        for each in records:
            writer.writerow({k: cell(v) if isinstance(v, list) else v for k, v in each.items()})
    assert tasks_at(folder) == expected


@pytest.mark.full
def test_a_folder_of_dialogues_is_recognised_in_json_and_in_parquet(write, tmp_path):
    import pyarrow.parquet

    expected = tasks_at(write(DIALOGUE).parent)
    (tmp_path / "tasks.jsonl").unlink()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([DIALOGUE]), tmp_path / "tasks.parquet")
    assert tasks_at(tmp_path) == expected


@pytest.mark.parametrize(
    "extras",
    [
        [{"kind": "aggregation"}],
        [{"kind": ["a"], "turns": 3}],
        [{"kind": "repair"}, {"kind": "writer"}, {"kind": "sale"}],
        [{"turns": TURNS}],
        [{"faulty_query": "SELEC 1", "version": 1}],
    ],
)
def test_a_version_1_file_keeps_its_meaning(write, extras):
    expected = tasks_at(write(*[QUESTION] * len(extras)))
    assert tasks_at(write(*(QUESTION | extra for extra in extras))) == expected


def test_a_faulty_query_makes_a_repair_only_in_version_2(write, caplog):
    record = QUESTION | {"faulty_query": "SELEC 1"}
    tasks = tasks_at(write(record, record, record | {"version": 2}))
    assert [task.kind for task in tasks] == ["question", "question", "repair"]
    assert caplog.text.count('add "kind": "repair"') == 1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (WRITE | {"kind": "wirte"}, "Did you mean write"),
        (QUESTION | {"kind": "aggregation", "version": 2}, "must be one of: question, repair"),
        (QUESTION | {"kind": "repair"}, "needs a 'faulty_query'"),
        (REPAIR | {"faulty_query": "SELECT 1"}, "same as the gold"),
        (REPAIR | {"faulty_query": 5}, "'faulty_query' must be text"),
        (REPAIR | {"faulty_query": "\ud800"}, "surrogate"),
        (REPAIR | {"turns": TURNS}, "'turns' is for a dialogue, not a repair"),
        (REPAIR | {"kind": "question", "version": 2}, "for a repair or a write, not a question"),
        (QUESTION | {"query": ["SELECT 1"]}, "not a list"),
        (WRITE | {"ordered": True}, "'ordered' has no meaning"),
        (WRITE | {"allow_extra_columns": True}, "'allow_extra_columns' has no meaning"),
        (WRITE | {"query": [DELETE, "DROP TABLE t"]}, "only INSERT.*DROP TABLE t"),
        (WRITE | {"query": "WITH a AS (SELECT 1) SELECT replace(1, 2, 3)"}, "only INSERT"),
        (WRITE | {"alternatives": ["SELECT 1"]}, "only INSERT"),
        (WRITE | {"query": []}, "'query' is empty"),
        (WRITE | {"query": [" "]}, "'query' is empty"),
        (DIALOGUE | {"kind": "dialogue", "turns": []}, "needs 'turns'"),
        (DIALOGUE | {"turns": ["Which?"]}, "needs 'turns'"),
        (DIALOGUE | {"turns": "[{"}, "needs 'turns'"),
        (DIALOGUE | {"turns": TURNS * 17}, "at most 32 turns"),
        (DIALOGUE | {"turns": [TURNS[0], {}]}, "turn 2: a turn needs a 'question'"),
        (DIALOGUE | {"turns": [TURNS[0] | {"query": " "}]}, "turn 1: 'query' is empty"),
        (DIALOGUE | {"turns": [TURNS[0] | {"decimals": 1}]}, "turn 1: .* cannot have 'decimals'"),
        (DIALOGUE | {"hint": "H"}, "'hint' belongs to one of the 'turns'"),
        (DIALOGUE | QUESTION | {"version": 2}, "'question' belongs to one of the 'turns'"),
    ],
)
def test_a_task_with_no_meaning_is_refused(write, record, cause):
    with pytest.raises(DataError, match=f"line 2.*{cause}"):
        tasks_at(write(QUESTION, {"version": 2} | record))


def test_a_search_matches_no_later_turn_and_no_query(write):
    split = load_catalogue([write(DIALOGUE, REPAIR)]).split("tasks")
    words = ("which", "zebras", "selec")
    assert [len(split.search(word, 0, None)[0]) for word in words] == [1, 0, 0]


def test_the_built_in_kinds_are_drawn_only_by_name(write):
    catalogue = load_catalogue([write(QUESTION | {"difficulty": "easy"})])
    assert {task.split for task in catalogue.select(db_id="ecommerce")} == {"ecommerce"}
    assert {task.split for task in catalogue.select(difficulty="hard")} == {"ecommerce", "school"}
    for kind in ("dialogue", "repair", "write"):
        assert {task.kind for task in catalogue.select(f"{kind}s")} == {kind}


def test_a_file_takes_the_place_of_a_built_in_kind(write):
    catalogue = load_catalogue([write(QUESTION, name="writes.jsonl")])
    assert [(task.id, task.kind) for task in catalogue.select()] == [("writes/0", "question")]
    with pytest.raises(NotFoundError):
        catalogue.get("writes/1")


TURN = {"question": "N?", "query": "SELECT 1"}
NOT_TIMES = ["today", "2025-02-30", "2025-01-31+02:00", "0001-01-01T00:00+05:00", 20250131, True]


@pytest.fixture
def read(tmp_path):
    def read(*records):
        (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, records)))
        return list(load_catalogue([tmp_path / "tasks.jsonl"]).select())

    return read


@pytest.mark.parametrize(
    ("text", "moment", "written"),
    [
        ("2025-01-31", datetime(2025, 1, 31), "2025-01-31"),
        (" 2025-01-31 14:30", datetime(2025, 1, 31, 14, 30), "2025-01-31 14:30:00"),
        ("2025-01-31T00:00:05.9Z", datetime(2025, 1, 31, 0, 0, 5), "2025-01-31 00:00:05"),
        ("2025-01-31T22:00:00-02:00", datetime(2025, 2, 1), "2025-02-01"),
    ],
)
def test_a_time_is_read_as_utc_and_written_as_version_3(read, text, moment, written):
    (task,) = read(QUESTION | {"now": text})
    record = as_record(task, "school")
    assert (task.now, record["now"], record["version"]) == (moment, written, 3)
    assert read(record)[0].now == moment


def test_an_indexed_csv_file_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "LARGE_FILE_BYTES", 0)
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "tasks.csv"
    path.write_text("db,question,query,Now\nschool,N?,SELECT 1,2025-01-31\nschool,N?,SELECT 1,\n")
    assert [task.now for task in load_catalogue([path]).select()] == [datetime(2025, 1, 31), None]


@pytest.mark.full
@pytest.mark.parametrize(
    "value", [date(2025, 1, 31), datetime(2025, 1, 31, 2, tzinfo=timezone(timedelta(hours=2)))]
)
def test_parquet_gives_a_date_or_a_timestamp(tmp_path, value):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([QUESTION | {"now": value}])
    pyarrow.parquet.write_table(table, tmp_path / "tasks.parquet")
    assert load_catalogue([tmp_path]).get("tasks/0").now == datetime(2025, 1, 31)


def test_a_dialogue_has_one_time_for_all_its_turns(read, caplog):
    dialogue = {"db": "school", "turns": [TURN, TURN | {"now": "2020-01-01"}], "now": "2025-01-31"}
    (task,) = read(dialogue | {"version": 2})
    assert [turn.now for turn in task.turns()] == [datetime(2025, 1, 31)] * 2
    assert "ignored 'now'" in caplog.text
    with pytest.raises(DataError, match="turn 2: a turn cannot have 'now'"):
        read(dialogue | {"version": 3})


@pytest.mark.parametrize("value", [*NOT_TIMES, ["2025-01-31"], {"a": 1}, "\ud800"], ids=ascii)
def test_another_value_is_an_error_only_from_version_3(read, caplog, value):
    tasks = read(*(QUESTION | {"now": value, "version": version} for version in (1, 2)))
    assert [task.now for task in tasks] == [None, None]
    assert caplog.text.count("ignored 'now'") == 1
    with pytest.raises(DataError, match=r"line 1: .*'now'"):
        read(QUESTION | {"now": value, "version": 3})


@pytest.fixture
def database_of(tmp_path, write_database):
    write_database(tmp_path / "shop.sqlite")
    (tmp_path / "shop.sql").write_text("CREATE TABLE t (n int);")

    def load(**fields):
        task = {"db": "shop", "question": "N?", "query": "SELECT n FROM t"} | fields
        (tmp_path / "own.jsonl").write_text(json.dumps(task))
        found = load_catalogue([tmp_path / "own.jsonl"]).get("own/0").database
        return found.engine.dialect, getattr(found.location, "name", found.name)

    return load


@pytest.mark.parametrize("engine", ["postgres", " PostgreSQL"])
def test_a_task_for_postgres_takes_a_dump_or_a_sqlite_database(database_of, engine):
    assert database_of(engine=engine) == ("postgres", "shop.sql")
    assert database_of(engine=engine, db="shop.sqlite", version=2) == ("postgres", "shop.sqlite")
    assert database_of(engine=engine, db="school", version=2) == ("postgres", "school")


def test_a_version_1_task_on_a_sqlite_file_stays_on_sqlite(database_of, caplog):
    assert database_of(engine="postgres", db="shop.sqlite") == ("sqlite", "shop.sqlite")
    assert "ignored 'engine'" in caplog.text and '"version": 2' in caplog.text


@pytest.mark.parametrize("engine", [None, "", "SQLite", "gpt-4", {"name": "v8"}, 6])
def test_in_version_1_another_value_is_the_files_own_label(database_of, engine):
    assert database_of(engine=engine) == ("sqlite", "shop.sqlite")


def test_an_unknown_engine_or_a_dump_without_one_says_what_to_write(database_of):
    with pytest.raises(DataError, match=r"line 1: 'engine' is 'mysql', .* sqlite, postgres"):
        database_of(engine="mysql", version=2)
    with pytest.raises(DataError, match='needs "engine": "postgres"'):
        database_of(db="shop.sql")
