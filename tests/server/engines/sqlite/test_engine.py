import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from sql_env.errors import DataError
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.sqlite import quick

TIGHT = Limits(vm_steps=1_000_000, cpu_seconds=2.0, query_memory_bytes=32_000_000)
COUNT_TO = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c {})"
DOUBLING = "".join(f", a{n + 1} AS (SELECT p.x FROM a{n} p, a{n} q)" for n in range(30))


@pytest.fixture(scope="module")
def path(make_database, small):
    return make_database(
        f"{small} CREATE TABLE big AS {COUNT_TO.format('LIMIT 2000')} SELECT x FROM c"
    )


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ("WITH x AS (SELECT 1) DELETE FROM t", "forbidden"),
        ("DROP TABLE t", "forbidden"),
        ("CREATE TEMP TABLE t (x)", "forbidden"),
        ("UPDATE sqlite_master SET sql = ''", "forbidden"),
        ("BEGIN", "forbidden"),
        ("ATTACH '{folder}/new.db' AS other", "forbidden"),
        ("VACUUM INTO '{folder}/copy.db'", "forbidden"),
        ("PRAGMA hard_heap_limit=1000", "forbidden"),
        ("PRAGMA query_only=OFF", "forbidden"),
        ("SELECT load_extension('{folder}/x')", "forbidden"),
        ("SELECT * FROM pragma_database_list", "forbidden"),
        ("SELECT random()", "forbidden"),
        ("EXPLAIN SELECT * FROM json_each('[1]')", "forbidden"),
        ("/* */ explain SELECT 1", "forbidden"),
        ("SELECT sqlite_compileoption_get(1)", "forbidden"),
        ("SELECT 1; SELECT 2", "forbidden"),
        ("SELECT 1 WHERE 0; /* */ DROP TABLE nope", "forbidden"),
        ("SELECT 1 \0", "sql"),
        ("-- only a comment", "sql"),
        (COUNT_TO.format("") + " SELECT count(*) FROM c", "limit"),
        (COUNT_TO.format("") + " SELECT x FROM c", "limit"),
        (COUNT_TO.format("") + " SELECT zeroblob(900000) FROM c", "limit"),
        (COUNT_TO.format("") + " SELECT x, hex(zeroblob(400000)) FROM c ORDER BY 1 DESC", "limit"),
        ("SELECT count(*) FROM big a, big b, big c", "limit"),
        ("SELECT zeroblob(400000000)", "limit"),
        ("SELECT length(printf('%.*c', 2000000000, 'a'))", "limit"),
        ("SELECT instr(printf('%.*c', 900000, 'a'), printf('%.*c', 450000, 'a') || 'b')", "limit"),
        (
            "SELECT printf('%.*c', 200000, 'a') LIKE '%' || printf('%.*c', 20000, 'a') || 'b'",
            "limit",
        ),
        (f"WITH a0 AS (SELECT 1 AS x){DOUBLING} SELECT * FROM a30", "limit"),
        ("SELECT 1" + " " * 50_000, "limit"),
    ],
    ids=lambda value: value[-40:].strip().replace("\0", ""),
)
def test_a_harmful_query_is_refused_and_changes_nothing(path, sql, kind):
    database, before = DEFAULT_ENGINE.open(path, TIGHT), path.read_bytes()
    with pytest.raises(QueryError) as refusal:
        database.run(sql.replace("{folder}", str(path.parent)))
    assert refusal.value.kind == kind
    assert str(path.parent) not in str(refusal.value)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], before)
    assert database.run("SELECT count(*), trim(' a') FROM t").rows == [(3, "a")]


@pytest.mark.parametrize(
    "sql",
    [
        "PRAGMA table_info(t)",
        "EXPLAIN QUERY PLAN SELECT * FROM json_each('[1]')",
        "SELECT * FROM pragma_table_info('t')",
        "SELECT sql FROM sqlite_master",
        "SELECT * FROM json_each('[1]')",
        'SELECT n FROM t WHERE name = "a";',
    ],
)
def test_ordinary_exploration_works(path, sql):
    assert DEFAULT_ENGINE.open(path).run(sql).rows


def test_earlier_statements_cannot_be_read_back(path):
    database = DEFAULT_ENGINE.open(path)
    database.run_trusted("SELECT 'the gold'")
    for sql in ("SELECT sql FROM sqlite_stmt", "SELECT count(*) FROM SQLITE_STMT"):
        with pytest.raises(QueryError):
            database.run(sql)


def test_a_comment_and_dashes_in_a_string_are_left_alone(path):
    assert DEFAULT_ENGINE.open(path).run("-- note\nSELECT 'a--b';").rows == [("a--b",)]


@pytest.fixture(params=["UTC", "EST5EDT"])
def time_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


def test_the_clock_stands_still_however_it_is_read(path, time_zone):
    sql = (
        "SELECT datetime('now'), datetime(), current_timestamp, datetime('N' || 'ow', 'localtime')"
    )
    assert DEFAULT_ENGINE.open(path).run(sql).rows == [("2025-01-01 00:00:00",) * 4]


@pytest.mark.parametrize(
    "call",
    ["date('2024-02-29', '+1 year')", "strftime('%j', 2460000.5)", "date(NULL)", "time('x')"],
)
def test_other_dates_are_sqlites_own(path, call):
    with closing(sqlite3.connect(":memory:")) as stock:
        assert (
            DEFAULT_ENGINE.open(path).run(f"SELECT {call}").rows
            == stock.execute(f"SELECT {call}").fetchall()
        )


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT x'ff00fe', CAST(x'41ff' AS TEXT), 1e999, 9223372036854775807, date('now')",
        "SELECT * FROM t ORDER BY n",
        "SELECT nope FROM t",
        "DELETE FROM t",
    ],
)
def test_a_sandbox_gives_what_the_quick_path_gives(path, sql, monkeypatch):
    def outcome():
        try:
            result = DEFAULT_ENGINE.open(path).run(sql)
        except QueryError as error:
            return error.kind, error.message
        return result.columns, result.rows

    in_process = outcome()
    monkeypatch.setattr(quick, "MAX_DATABASE_BYTES", 0)
    assert outcome() == in_process


def test_an_answer_may_cost_a_multiple_of_a_heavy_gold(path):
    database = DEFAULT_ENGINE.open(path, TIGHT)
    heavy = "SELECT count(*) FROM big a, big b WHERE a.x + b.x > 0"
    with pytest.raises(QueryError, match="too much work"):
        database.run(heavy)
    gold = database.run_trusted(heavy)
    assert database.run(heavy, database.budget_beside(gold)).rows == [(4_000_000,)]


def test_results_do_not_depend_on_the_machines_own_sqlite(path):
    sql = """SELECT concat(1, NULL, 'a'), string_agg(name, '-' ORDER BY name DESC),
        round(2.675, 2), coalesce(NULL, "no column") FROM t"""
    assert DEFAULT_ENGINE.open(path).run(sql).rows == [("1a", "c-b-a", 2.67, "no column")]


@pytest.mark.parametrize("ending", ["", ";", " ; -- a; b", " /* open", " -- note", "; ;"])
def test_invalid_text_is_escaped_and_the_other_cells_keep_their_types_and_order(path, ending):
    sql = "SELECT n, x'ff', CAST(iif(n = 3, x'41', x'41ff') AS TEXT) FROM t ORDER BY value"
    assert DEFAULT_ENGINE.open(path).run(sql + ending).rows == [
        (1, b"\xff", "A\\xff"),
        (3, b"\xff", "A"),
        (1, b"\xff", "A\\xff"),
    ]


def test_the_fingerprint_follows_the_content_and_not_the_path(make_database, small):
    scripts = small, small, f"{small} DELETE FROM t WHERE n = 3"
    first, same, other = (DEFAULT_ENGINE.open(make_database(s)).fingerprint() for s in scripts)
    assert first == same != other


def test_a_full_text_table_can_be_searched(make_database):
    path = make_database("CREATE VIRTUAL TABLE d USING fts5(body); INSERT INTO d VALUES ('a b')")
    assert DEFAULT_ENGINE.open(path).run("SELECT body FROM d WHERE d MATCH 'b'").rows == [("a b",)]


@pytest.mark.parametrize("name", ["a b.sqlite", "a?mode=rw.sqlite", "a#b%20.sqlite"])
def test_an_odd_path_opens(path, tmp_path, name):
    shutil.copy(path, tmp_path / name)
    assert DEFAULT_ENGINE.open(tmp_path / name).run("SELECT count(*) FROM t").rows == [(3,)]
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("left_behind", [(), ("-wal",), ("-wal", "-shm")])
def test_a_wal_database_is_read_whole_and_left_as_it_was(tmp_path, left_behind):
    live, folder = tmp_path / "live.sqlite", tmp_path / "copy"
    folder.mkdir()
    with closing(sqlite3.connect(live)) as writer:
        writer.executescript(
            "PRAGMA journal_mode=WAL; CREATE TABLE t (x); INSERT INTO t VALUES (1)"
        )
        if not left_behind:
            writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for suffix in ("", *left_behind):
            shutil.copy(f"{live}{suffix}", folder / f"db{suffix}")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    folder.chmod(0o555)
    database = DEFAULT_ENGINE.open(folder / "db")
    assert (
        database.run("SELECT x FROM t").rows
        == database.run("SELECT trim(x) + 0 FROM t").rows
        == [(1,)]
    )
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_a_file_that_is_not_sqlite_is_our_fault_and_is_named(tmp_path):
    (tmp_path / "notes.sqlite").write_text("not a database " * 100)
    with pytest.raises(DataError, match=r"notes\.sqlite"):
        DEFAULT_ENGINE.open(tmp_path / "notes.sqlite").run("SELECT 1")


def test_a_program_that_used_a_sandbox_exits_quietly(path):
    program = (
        "import pathlib, sys; from sql_env.server.engines.registry import DEFAULT_ENGINE;"
        "print(DEFAULT_ENGINE.open(pathlib.Path(sys.argv[1])).run('SELECT trim(1)').rows)"
    )
    done = subprocess.run([sys.executable, "-PX", "dev", "-c", program, path], capture_output=True)
    assert (done.stdout, done.stderr) == (b"[('1',)]\n", b"")


def test_a_connection_that_makes_way_is_closed_at_once(path):
    connections, limits = quick.Connections(capacity=2), Limits()
    before = psutil.Process().num_fds()
    for owner in range(20):
        budget = DEFAULT_ENGINE.open(path).budget
        assert connections.run(owner, path, "SELECT 1 FROM t", limits, budget, writes=False)
    assert psutil.Process().num_fds() <= before + 2


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize(
    "tables",
    [
        "(word TEXT COLLATE BACKWARDS); CREATE INDEX i ON words (word)",
        "(word TEXT COLLATE BACKWARDS PRIMARY KEY) WITHOUT ROWID",
        "(word TEXT COLLATE BACKWARDS UNIQUE CHECK (own(word)))",
        "(word UNIQUE COLLATE BACKWARDS); CREATE TABLE other (n); CREATE INDEX i ON other (own(n))",
    ],
)
def test_an_index_in_the_order_of_a_missing_collation_misses_no_row(tmp_path, journal, tables):
    path = tmp_path / "app.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.create_collation("BACKWARDS", lambda a, b: (a < b) - (a > b))
        connection.create_function("own", 1, bool, deterministic=True)
        connection.executescript(f"""PRAGMA journal_mode = {journal};
            CREATE TABLE words {tables};
            INSERT INTO words VALUES ('a'), ('b'), ('c'), ('d'), ('e')""")
    before, database = path.read_bytes(), DEFAULT_ENGINE.open(path)
    for word in "abcde":
        assert database.run(f"SELECT word FROM words WHERE word = '{word}'").rows == [(word,)]
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("table", "condition"),
    [("TABLE t (word)", "word = 'ash'"), ("VIRTUAL TABLE t USING fts5 (word)", "t MATCH 'ash'")],
)
def test_a_reversed_query_reads_the_rows_that_are_held_now(make_database, table, condition):
    database = DEFAULT_ENGINE.open(make_database(f"CREATE {table}"))
    with closing(database.empty_copy()) as scratch:
        for count in (2, 300, 1):
            with scratch.holding({"t": [("elm",), *[("ash",)] * count]}):
                found = scratch.run_reversed(f"SELECT count(*) FROM t WHERE {condition}")
                assert found.rows == [(count,)]
