from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest

from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import QueryError

TABLES = "CREATE TABLE t(n INT, word TEXT COLLATE NOCASE); CREATE INDEX i ON t(n);"
QUERIES = [
    "SELECT * FROM t",
    "SELECT count(*), sum(n), date('now') FROM t",
    "SELECT word FROM t WHERE n > 5 ORDER BY word LIMIT 3",
    'SELECT DISTINCT a.word, "text" FROM t a JOIN t b USING (word) WHERE a.n = 3',
    "SELECT abs(-9223372036854775807 - n) FROM t WHERE n = 1",
    "DELETE FROM t",
]


def snapshots_of(path, table, row_of):
    """Some have as many pages as the one before, some more and some fewer."""
    random, found = Random(0), []
    with closing(DEFAULT_ENGINE.open(path).empty_copy()) as scratch:
        for count in (3, 3, 90, 0, 40, 40, 1):
            with scratch.holding({table: [row_of(random) for _ in range(count)]}):
                found.append(scratch.snapshot())
    return found


def outcome(database, sql):
    try:
        return database.run(sql).rows
    except QueryError as error:
        return error.kind, error.message


@pytest.mark.parametrize("threads", [1, 4])
def test_snapshots_that_share_a_connection_give_what_each_gives_alone(make_database, threads):
    path = make_database(TABLES)
    snapshots = snapshots_of(
        path, "t", lambda r: (r.randrange(9), r.choice("aAb") * r.randrange(700))
    )
    assert all(snapshot._original for snapshot in snapshots)
    runs = [(snapshot, sql) for sql in QUERIES for snapshot in snapshots]
    alone = [outcome(DEFAULT_ENGINE.open(snapshot.source), sql) for snapshot, sql in runs]
    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(outcome, *zip(*runs, strict=True))) == alone


def test_a_snapshot_cannot_tell_what_was_read_before_it(make_database):
    snapshots = snapshots_of(make_database("CREATE TABLE t(n)"), "t", lambda r: (r.random(),))
    assert len({str(outcome(one, "PRAGMA data_version")) for one in snapshots}) == 1


def test_snapshots_with_a_virtual_table_share_no_connection(make_database):
    path = make_database("CREATE VIRTUAL TABLE notes USING fts5(body)")
    for snapshot in snapshots_of(path, "notes", lambda r: (r.choice(["red fox", "hen"]),)):
        assert snapshot._original is None
        alone = DEFAULT_ENGINE.open(snapshot.source).run("SELECT * FROM notes")
        assert snapshot.run("SELECT * FROM notes").rows == alone.rows
