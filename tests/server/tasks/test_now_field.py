import json
from datetime import date, datetime, timedelta, timezone

import pytest

from sql_env.errors import DataError
from sql_env.server.tasks import table
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task_file import as_record

TURN = {"question": "N?", "query": "SELECT 1"}
QUESTION = {"db": "school", **TURN}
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
    assert "passed over 'now'" in caplog.text
    with pytest.raises(DataError, match="turn 2: a turn cannot have 'now'"):
        read(dialogue | {"version": 3})


@pytest.mark.parametrize("value", [*NOT_TIMES, ["2025-01-31"], {"a": 1}, "\ud800"], ids=ascii)
def test_another_value_is_an_error_only_from_version_3(read, caplog, value):
    tasks = read(*(QUESTION | {"now": value, "version": version} for version in (1, 2)))
    assert [task.now for task in tasks] == [None, None]
    assert caplog.text.count("passed over 'now'") == 1
    with pytest.raises(DataError, match=r"line 1: .*'now'"):
        read(QUESTION | {"now": value, "version": 3})
