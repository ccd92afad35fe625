"""Writes are run, noted and undone."""

import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import apsw
import pytest

from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import QueryError, net_of
from sql_env.server.engines.sqlite import quick

SHOP = """
CREATE TABLE maker (id INTEGER PRIMARY KEY, name TEXT UNIQUE, size REAL, twice AS (2 * size));
CREATE TABLE item (id INTEGER PRIMARY KEY AUTOINCREMENT,
    maker INT REFERENCES maker ON DELETE CASCADE, n INT CHECK (n > 0));
CREATE TABLE tag (word TEXT PRIMARY KEY, n INT) WITHOUT ROWID;
CREATE TABLE log (what);
CREATE TABLE later (maker INT REFERENCES maker DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE lottery (a, ticket DEFAULT (RANDOM()));
CREATE VIRTUAL TABLE words USING fts5(name, content = maker, content_rowid = id);
CREATE TRIGGER logged AFTER UPDATE ON item BEGIN INSERT INTO log VALUES (new.n); END;
CREATE TRIGGER indexed AFTER INSERT ON maker
    BEGIN INSERT INTO words (rowid, name) VALUES (new.id, new.name); END;
INSERT INTO maker VALUES (1, 'a', 1), (2, 'b', 2.5), (3, 'c', NULL);
INSERT INTO item (maker, n) VALUES (1, 1), (1, 2), (2, 2), (NULL, 5);
INSERT INTO tag VALUES ('x', 1), ('y', 2);
INSERT INTO log VALUES (1), (1), (2);
ALTER TABLE tag ADD COLUMN added DEFAULT 7;
"""
STATEMENTS = [
    "UPDATE item SET n = n + {} WHERE id <= {}",
    "UPDATE item SET n = {} WHERE n = {}",
    "UPDATE item SET id = id + 10 * {} WHERE id = {}",
    "UPDATE maker SET size = {} WHERE id > {}",
    "UPDATE tag SET n = {}, word = word || {}",
    "UPDATE log SET what = {} WHERE what = {}",
    "DELETE FROM maker WHERE id IN ({}, {})",
    "UPDATE item SET n = n - {} WHERE id = {}",
    "DELETE FROM log",
    "INSERT INTO log SELECT * FROM log",
    "INSERT INTO item (maker, n) VALUES ({}, {})",
    "REPLACE INTO maker VALUES ({}, 'b', {})",
    "INSERT INTO tag VALUES ('x', {}, 0) ON CONFLICT DO UPDATE SET n = {}",
]
TABLES = ("maker", "item", "tag", "log")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    path = tmp_path_factory.mktemp("writes") / "shop.sqlite"
    with closing(apsw.Connection(str(path))) as connection, connection:
        connection.execute(SHOP)
    return path


@pytest.fixture(params=["quick path", "sandbox"])
def database(request, shop, monkeypatch):
    if request.param == "sandbox":
        monkeypatch.setattr(quick, "MAX_DATABASE_BYTES", 0)
    return DEFAULT_ENGINE.open(shop)


def contents(connection):
    return {name: Counter(connection.execute(f"SELECT * FROM {name}")) for name in TABLES}


def test_the_changes_are_those_of_really_running_the_statements(database, shop):
    random, failed = Random(0), 0
    for _ in range(60):
        chosen = random.choices(STATEMENTS, k=random.randint(1, 4))
        sql = "; ".join(one.format(random.randint(1, 3), random.randint(1, 3)) for one in chosen)
        with closing(apsw.Connection(":memory:")) as copy:
            copy.deserialize("main", shop.read_bytes())
            expected = contents(copy)
            try:
                copy.execute(f"PRAGMA foreign_keys = ON; {sql}")
            except apsw.ConstraintError:
                failed += 1
                with pytest.raises(QueryError, match="constraint"):
                    database.write(sql)
                continue
            for table, changes in database.write(sql).tables.items():
                expected[table].update(net_of(changes))
            assert expected == contents(copy), sql
    assert 0 < failed < 30


@pytest.mark.parametrize(
    ("sql", "kind", "cause"),
    [
        ("INSERT INTO item (maker, n) VALUES (9, 1)", "sql", "FOREIGN KEY"),
        ("INSERT INTO later VALUES (9)", "sql", "FOREIGN KEY"),
        ("PRAGMA foreign_keys = OFF; INSERT INTO item (maker) VALUES (9)", "sql", "FOREIGN KEY"),
        ("INSERT OR ROLLBACK INTO maker (name) VALUES ('a'); DELETE FROM log", "sql", "UNIQUE"),
        ("DELETE FROM log; DROP TABLE log", "forbidden", "Only rows"),
        ("CREATE TEMP TABLE x (a)", "forbidden", "Only rows"),
        ("DELETE FROM log; ROLLBACK", "forbidden", "Only rows"),
        ("SAVEPOINT s; DELETE FROM log; RELEASE s", "forbidden", "Only rows"),
        ("DELETE FROM log; ATTACH ':memory:' AS other", "forbidden", "Only rows"),
        ("DELETE FROM sqlite_sequence", "forbidden", "Only rows"),
        ("PRAGMA cache_spill = ON; DELETE FROM log", "forbidden", "PRAGMA"),
        ("DELETE FROM words_data", "forbidden", "may not be modified"),
        ("DELETE FROM words", "forbidden", "virtual table"),
        ("UPDATE log SET what = random()", "forbidden", "random"),
        ("INSERT INTO lottery (a) VALUES (1)", "forbidden", "random"),
        ("INSERT INTO item (id) VALUES (9223372036854775807)", "limit", "too large"),
        ("EXPLAIN DELETE FROM log", "forbidden", "EXPLAIN"),
        ("SELECT 1", "forbidden", "changes nothing"),
        ("", "forbidden", "changes nothing"),
        ("VACUUM INTO 'elsewhere'", "sql", "VACUUM"),
    ],
)
def test_a_refused_write_says_why_and_leaves_nothing_behind(database, sql, kind, cause):
    with pytest.raises(QueryError, match=cause) as refusal:
        database.write(sql)
    assert refusal.value.kind == kind
    assert database.write("DELETE FROM log").row_count == 3


KEYS = """
CREATE TABLE Town (id INTEGER PRIMARY KEY, twice AS (2 * id));
CREATE TABLE street (town TEXT REFERENCES town ON DELETE CASCADE, name, PRIMARY KEY (town, name));
CREATE TABLE house (town, street, owner REFERENCES person (NAME) ON DELETE RESTRICT,
    FOREIGN KEY (town, street) REFERENCES street);
CREATE TABLE person (name PRIMARY KEY, boss REFERENCES person DEFERRABLE INITIALLY DEFERRED);
INSERT INTO town VALUES (1), (2);
INSERT INTO street VALUES (1, 'Elm'), (2, 'Oak');
INSERT INTO person VALUES ('Al', NULL), ('Bo', 'Al'), ('Cy', 'gone long ago');
INSERT INTO house VALUES ('2', 'Oak', 'Bo');
"""
OAK = "house with town = '2', street = 'Oak' would refer to no row of street"
BO = "house with owner = 'Bo' would refer to no row of person"


@pytest.mark.parametrize("most_bytes", [quick.MAX_DATABASE_BYTES, 0], ids=["quick path", "sandbox"])
def test_a_broken_foreign_key_is_named(make_database, monkeypatch, most_bytes):
    monkeypatch.setattr(quick, "MAX_DATABASE_BYTES", most_bytes)
    path = make_database("CREATE TABLE empty (a)")
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute(KEYS)
    database = DEFAULT_ENGINE.open(path)
    cases = {
        "INSERT INTO street VALUES (3, 'Ash')": "street with town = '3' would refer to no row of",
        "INSERT INTO house VALUES (1, 'Elm', 'Di')": "house with owner = 'Di'",
        "UPDATE house SET town = 1": "house with town = 1, street = 'Oak'",
        "DELETE FROM town": OAK,
        "DELETE FROM street; DELETE FROM house": OAK,
        "DELETE FROM person WHERE name = 'Bo'": BO,
        "UPDATE person SET boss = 'Di' WHERE name = 'Al'; SELECT 1": "person with boss = 'Di'",
    }
    for sql, cause in [*cases.items()] * 2:
        with pytest.raises(QueryError, match=f"^FOREIGN KEY constraint failed: a row of {cause}"):
            database.write(sql)
    assert database.write("DELETE FROM house; DELETE FROM town").row_count == 5


def test_a_commit_keeps_nothing(database):
    for _ in range(2):
        assert database.write("BEGIN; DELETE FROM log; COMMIT; DELETE FROM tag").row_count == 5


def test_a_write_does_not_learn_of_an_earlier_one(database):
    sql = "INSERT INTO log VALUES (last_insert_rowid() + total_changes() + changes())"
    first = database.write(sql).tables
    database.write("INSERT INTO item (n) VALUES (1)")
    assert database.write(sql).tables == first


@pytest.mark.parametrize("journal", ["delete", "wal", "wal in use"])
def test_no_file_is_changed_or_made(tmp_path, journal):
    path = tmp_path / "shop.sqlite"
    with closing(apsw.Connection(str(path))) as owner:
        owner.pragma("journal_mode", journal.split()[0])
        with owner:
            owner.execute(SHOP)
        if journal != "wal in use":
            owner.close()

        def files():
            found = (file for file in tmp_path.iterdir() if file.suffix != ".sqlite-shm")
            return {file.name: hashlib.sha256(file.read_bytes()).digest() for file in found}

        before, database = files(), DEFAULT_ENGINE.open(path)
        assert database.write("DELETE FROM item").row_count == 4
        # This is more than SQLite's cache holds, so it would spill to the file.
        many = "WITH c(x) AS (SELECT 1 UNION SELECT x + 1 FROM c LIMIT 10)"
        assert database.write(f"{many} INSERT INTO log SELECT zeroblob(900000) FROM c").row_count
        assert files() == before


def test_threads_see_none_of_each_others_writes(shop):
    database = DEFAULT_ENGINE.open(shop)

    def work(n):
        changes = database.write("INSERT INTO log SELECT count(*) FROM log").tables
        return changes, database.run("SELECT count(*) FROM log").rows

    with ThreadPoolExecutor(4) as pool:
        assert all(seen == ({"log": [(None, (3,))]}, [(3,)]) for seen in pool.map(work, range(200)))


def test_a_row_of_invalid_utf8_can_be_changed(make_database):
    script = "CREATE TABLE t (name, n); INSERT INTO t VALUES (CAST(x'ff' AS TEXT), 1)"
    changes = DEFAULT_ENGINE.open(make_database(script)).write("UPDATE t SET n = 2")
    assert changes.tables == {"t": [(("\\xff", 1), ("\\xff", 2))]}


def test_a_write_without_end_meets_a_limit(shop):
    database = DEFAULT_ENGINE.open(shop, Limits(max_result_rows=50, vm_steps=100_000))
    endless = (
        "WITH c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) INSERT INTO log SELECT x FROM c"
    )
    with pytest.raises(QueryError, match="over 50 rows"):
        database.write(endless)
    with pytest.raises(QueryError, match="too much work"):
        database.write(f"{endless} WHERE x < 0")
