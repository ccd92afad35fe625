import io
from contextlib import closing

import apsw
import apsw.shell
import pytest

from sql_env.datatools.importing.from_sql import TableChoice
from sql_env.errors import DataError

SHOP = """
CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, note TEXT COLLATE NOCASE, raw BLOB);
CREATE TABLE log (n);
CREATE TRIGGER logged AFTER INSERT ON t BEGIN
  INSERT INTO log VALUES (new.id);
END;
CREATE VIEW v AS SELECT note FROM t;
CREATE VIRTUAL TABLE words USING fts5(body);
INSERT INTO t VALUES (1, 'é;
.read x
-- y', x'00ff');
INSERT INTO words VALUES ('green tea');
"""


@pytest.fixture
def load(tmp_path, snapshot, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(sql, encoding="utf-8", **options):
        (tmp_path / "dump.sql").write_bytes(sql.encode(encoding))
        return snapshot("dump.sql", **options)

    return run


def dumped():
    text = io.StringIO()
    with closing(apsw.Connection(":memory:")) as connection:
        connection.execute(SHOP)
        apsw.shell.Shell(db=connection, stdout=text).process_command(".dump")
    return text.getvalue()


@pytest.mark.parametrize(
    ("make", "encoding"),
    [
        (dumped, "utf-8"),
        (lambda: SHOP, "utf-8-sig"),
        (lambda: SHOP.replace("\n", "\r\n"), "utf-16"),
    ],
)
def test_a_dump_gives_its_database(load, make, encoding):
    copy = load(make(), encoding)
    assert copy.rows("SELECT * FROM t") == [(1, "é;\n.read x\n-- y", b"\0\xff")]
    assert copy.rows("SELECT n FROM log, v") == [(1,)]
    assert copy.rows("SELECT body FROM words('tea')") == [("green tea",)]


def test_tables_may_be_chosen_and_dumps_may_follow_each_other(load, snapshot, tmp_path):
    copy = load(SHOP, selection=TableChoice(tables=("log",)))
    assert (copy.tables(), list(copy.path.parent.iterdir())) == (["log"], [copy.path])
    (tmp_path / "more.sql").write_text("INSERT INTO log VALUES (2)")
    assert snapshot("dump.sql", "more.sql", force=True).rows("SELECT n FROM log") == [(1,), (2,)]


def test_the_settings_and_shell_output_in_a_script_do_no_harm(load, tmp_path):
    copy = load(
        ".mode column\nPRAGMA journal_mode = WAL;\nPRAGMA temp_store_directory = 'absent';\n"
        "CREATE TABLE sqlite_sequence(name,seq);\nCREATE TABLE t (n);\nVACUUM;\n"
    )
    assert (copy.tables(), list(copy.path.parent.iterdir())) == (["t"], [copy.path])


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("ATTACH 'other.db' AS o; CREATE TABLE o.t (n);", "line 3: a dump may not open"),
        ("ATTACH 'other' || '.db' AS o;", "line 3: a dump may not open"),
        ("VACUUM INTO 'other.db';", "line 3: a dump may not open"),
        ("SELECT load_extension('./other');", "line 3: not authorized"),
        (".output other.txt", "line 3: .output is a command of the sqlite3 shell"),
        ("BEGIN;\nINSERT INTO t VALUES (1);", "ends before its COMMIT"),
        ("INSERT INTO t VALUES ('cut", "line 3: unrecognized token"),
        ("CREATE TYPE mood AS ENUM ('low');", "line 3: .*syntax error.*by its URL"),
        ("-- MySQL dump 10.13", "is a dump from MySQL"),
        ("DROP TABLE t;", "leaves no table"),
    ],
)
def test_a_bad_dump_is_refused_and_touches_no_file(load, tmp_path, sql, message):
    with pytest.raises(DataError, match=message):
        load(f"CREATE TABLE t (n);\n-- A comment\n{sql}\n")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["dump.sql", "out"]
