import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from sql_env.datatools.importing.from_sql import TableChoice
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.sqlite.writer import record_time

SHOP = "PRAGMA user_version = 7; CREATE TABLE a (n); CREATE TABLE b (n); INSERT INTO a VALUES (1);"
LONG_AGO = datetime(2020, 2, 3, 4, 5, 6, tzinfo=UTC)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "n\n1\n"), ("a.sql", SHOP), ("a.sql", "CREATE VIRTUAL TABLE a USING fts5(n);")],
)
def test_a_snapshot_records_its_moment(snapshot, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    before = datetime.now(UTC).replace(microsecond=0)
    moment = DEFAULT_ENGINE.snapshot_time(snapshot(tmp_path / name).path)
    assert before <= moment <= datetime.now(UTC) and not moment.microsecond


def test_the_moment_changes_nothing_that_is_read(snapshot, tmp_path, write_database):
    shop = write_database(tmp_path / "shop.sqlite", SHOP)
    copy = snapshot(shop)
    assert DEFAULT_ENGINE.snapshot_time(copy.path) and DEFAULT_ENGINE.snapshot_time(shop) is None
    assert DEFAULT_ENGINE.open(copy.path).read_schema() == DEFAULT_ENGINE.open(shop).read_schema()
    assert copy.rows("SELECT * FROM pragma_user_version, pragma_integrity_check") == [(7, "ok")]


@pytest.mark.parametrize("tables", [(), ("b",)])
@pytest.mark.parametrize("name", ["old.sqlite", "old.sql"])
def test_a_snapshot_of_a_snapshot_keeps_its_moment(snapshot, tmp_path, name, tables):
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as old:
        old.executescript(SHOP)
        record_time(lambda sql: old.execute(sql).fetchall(), LONG_AGO)
        old.execute("VACUUM")
        (tmp_path / "old.sql").write_text("\n".join(old.iterdump()))
    copy = snapshot(tmp_path / name, selection=TableChoice(tables=tables))
    assert DEFAULT_ENGINE.snapshot_time(copy.path) == LONG_AGO


@pytest.mark.parametrize(
    "content",
    [b"", b"SELECT 1;", b"SQLite format 3\0cut", b"-- sql-env snapshot 2020-13-01T00:00:00Z\n"],
)
def test_any_other_file_has_no_moment(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert [DEFAULT_ENGINE.snapshot_time(tmp_path / name) for name in ("file", "absent", ".")] == [
        None
    ] * 3
