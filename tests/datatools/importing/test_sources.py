import socket
import sqlite3
import sys
import traceback
from contextlib import closing

import pytest

from sql_env.datatools.importing.from_sql import TableChoice
from sql_env.errors import DataError, UsageError
from sql_env.server.tasks.csv_file import CsvOptions

SHOP = """
CREATE TABLE a(
    id INTEGER PRIMARY KEY, code TEXT NOT NULL UNIQUE COLLATE NOCASE, anything, day DATE
);
CREATE TABLE b(x INT REFERENCES a(id), y INT, PRIMARY KEY (y, x));
CREATE VIEW v AS SELECT code FROM a;
INSERT INTO a VALUES (1, '00123', x'ff', 'not a date');
INSERT INTO b VALUES (1, 2);
"""


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.csv").write_text("n\n1\n")
    return tmp_path / "rows.csv"


@pytest.fixture
def shop(tmp_path, write_database):
    return write_database(tmp_path / "shop.sqlite", SHOP)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_nothing_is_overwritten_unasked(snapshot, rows):
    first = snapshot(rows)
    rows.write_text("n\n2\n")
    with pytest.raises(UsageError, match="--force"):
        snapshot(rows)
    assert first.rows("SELECT n FROM rows") == [(1,)]
    assert snapshot(rows, force=True).rows("SELECT n FROM rows") == [(2,)]


def test_a_failed_import_leaves_the_old_file_and_nothing_else(snapshot, rows):
    first = snapshot(rows)
    rows.write_text("a,b\n" + "1,2\n" * 2000 + "1,2,3\n")
    with pytest.raises(DataError, match="line 2002"):
        snapshot(rows, force=True)
    assert list(first.path.parent.iterdir()) == [first.path]
    assert first.rows("SELECT n FROM rows") == [(1,)]


def test_a_source_or_a_database_in_use_is_never_replaced(snapshot, rows):
    path = snapshot(rows).path
    with pytest.raises(UsageError, match="is a source"):
        snapshot(path, force=True)
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; INSERT INTO rows VALUES (2)")
        with pytest.raises(UsageError, match="in use"):
            snapshot(rows, force=True)


def test_a_live_sqlite_database_is_copied_whole(snapshot, shop):
    with closing(sqlite3.connect(shop)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; INSERT INTO a(code) VALUES ('new')")
        copy = snapshot(f"sqlite:///{shop}")
    assert copy.rows("SELECT * FROM v") == [("00123",), ("new",)]
    assert copy.rows("PRAGMA journal_mode") == [("delete",)]


def test_chosen_tables_keep_their_types_keys_and_values(snapshot, shop):
    copy = snapshot(shop, selection=TableChoice(tables=("A", "b", "v")))
    assert copy.types("a") == {"id": "INTEGER", "code": "TEXT", "anything": "", "day": "DATE"}
    assert copy.rows("SELECT * FROM a") == [(1, "00123", b"\xff", "not a date")]
    assert copy.rows("SELECT origin FROM pragma_index_list('a') WHERE NOT partial") == [("u",)]
    assert (copy.primary_key("b"), copy.foreign_keys("b")) == (["y", "x"], [("x", "a", "id")])
    assert copy.rows("SELECT * FROM v") == [("00123",)]
    assert copy.rows("SELECT count(*) FROM sqlite_master WHERE sql LIKE '%NOCASE%'") == [(2,)]


def test_a_key_to_a_table_left_out_is_dropped_with_a_warning(snapshot, shop, caplog):
    assert snapshot(shop, selection=TableChoice(tables=("b",))).foreign_keys("b") == []
    assert "b: dropped its foreign key to a" in caplog.text


def test_a_mistaken_source_says_why(snapshot, tmp_path, rows, shop):
    for sources, options, message in [
        ([f"sqlite:///{tmp_path}/typo.db"], {}, "typo.db does not exist"),
        ([rows, shop], {}, "either CSV, .* or one database"),
        ([rows, rows], {}, "both be the table rows"),
        ([rows], {"selection": TableChoice(schemas=("s",))}, "for a database"),
        ([shop], {"csv_options": CsvOptions(delimiter=";")}, "for CSV"),
        ([shop], {"selection": TableChoice(tables=("c",))}, "Choose from: a, b, v"),
    ]:
        with pytest.raises((DataError, UsageError), match=message):
            snapshot(*sources, **options)
    assert not (tmp_path / "typo.db").exists()


def test_a_missing_driver_says_what_to_install(snapshot, monkeypatch, closed_port):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(UsageError, match=r"psycopg.*`postgres` extra"):
        snapshot(f"postgres://127.0.0.1:{closed_port}/shop")


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("a.parquet", "pyarrow", "parquet"),
        ("a.xlsx", "openpyxl", "excel"),
        ("a.duckdb", "duckdb", "duckdb"),
    ],
)
def test_a_missing_extra_is_named(snapshot, tmp_path, monkeypatch, name, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / name).touch()
    with pytest.raises(UsageError, match=f"uv sync --extra {extra}"):
        snapshot(tmp_path / name)


def test_a_folder_gives_its_csv_files_and_names_the_rest(snapshot, tmp_path, rows, caplog):
    (tmp_path / "rows.xlsx").touch()
    assert snapshot(tmp_path).tables() == ["rows"]
    assert "name them: rows.xlsx" in caplog.text


@pytest.mark.parametrize(
    "source",
    [
        "postgresql://me:hunter2@{host}/shop",
        "postgresql://me:x@hunter2@{host}/shop",
        "postgresql://me:hunter2/shop",
        "postgresql://{host}/shop?password=hunter2",
        "postgresql:/me:hunter2@{host}/shop",
        "me:hunter2@{host}/shop",
        "nosuch://me:hunter2@{host}/shop",
        "mysql://me:hunter2@{host}/shop",
        "host={host} password=hunter2",
    ],
)
def test_no_error_shows_a_password(snapshot, closed_port, source):
    with pytest.raises((DataError, UsageError)) as error:
        snapshot(source.format(host=f"127.0.0.1:{closed_port}"))
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
