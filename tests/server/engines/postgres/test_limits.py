import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from sql_env.server import blocking
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import Excerpt

pytestmark = pytest.mark.full

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
# PostgreSQL heeds no request to stop while it is inside one of these calls.
DEAF = [
    "SELECT repeat('a', 900000) LIKE '%' || repeat('a', 400000) || 'b'",
    "SELECT position(repeat('a', 2000000) || 'b' || repeat('a', 2000000) IN repeat('a', 9000000))",
]


@pytest.mark.parametrize("sql", [ENDLESS, *DEAF])
def test_a_runaway_is_ended_and_no_other_session_is(
    sql, open_dump, own_cluster, processes_of, failure
):
    limits, folder = own_cluster
    bystander = open_dump("CREATE TABLE other (n int)", **limits)
    bystander.run("SELECT 1")
    [backend] = processes_of(folder, "agent")

    error = failure(open_dump(**limits).run, sql)
    assert (error.kind, error.message) == ("limit", "The query takes too long.")
    assert processes_of(folder, "agent") == [backend]
    assert bystander.run("SELECT count(*) FROM other").rows == [(0,)]
    assert processes_of(folder, "agent") == [backend]


def test_a_function_that_catches_a_cancel_is_ended_too(open_dump, failure):
    database = open_dump(
        """CREATE TABLE t (n int);
        CREATE FUNCTION stubborn() RETURNS int LANGUAGE plpgsql AS
        'BEGIN LOOP BEGIN LOOP END LOOP;
        EXCEPTION WHEN query_canceled OR others THEN END; END LOOP; END'
        """,
        cpu_seconds=0.2,
    )
    assert failure(database.run, "SELECT stubborn()").kind == "limit"


def test_brief_queries_go_on_while_every_place_for_slow_ones_is_taken(open_dump, failure):
    database = open_dump(sandboxes=2, cpu_seconds=0.5)
    database.run("SELECT 1")
    with ThreadPoolExecutor(8) as threads:
        runaways = [threads.submit(failure, database.run, ENDLESS) for _ in range(8)]
        runaways[0].result()
        assert [database.run("SELECT count(*) FROM keepers").rows for _ in range(20)] == [
            [(3,)]
        ] * 20
        assert not all(runaway.done() for runaway in runaways)
        assert {runaway.result().kind for runaway in runaways} == {"limit"}


def test_writes_to_the_same_rows_do_not_wait_for_a_runaway_one(open_dump, failure):
    database = open_dump()
    database.write("DELETE FROM keepers")
    runaway = partial(database.write, budget=Budget(0, 4))
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(failure, runaway, f"DELETE FROM keepers; {ENDLESS}")
        for _ in range(20):
            assert len(database.write("DELETE FROM keepers").tables["keepers"]) == 3
        assert not running.done()
        assert running.result().kind == "limit"


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT length(repeat('a', 900000000))", "memory"),
        (
            "SELECT cardinality(array_agg(repeat('a', 9000))) FROM generate_series(1, 99999)",
            "memory",
        ),
        ("SELECT count(*) FROM generate_series(1, 9000000000)", "memory|too long"),
        ("SELECT repeat('a', 2000000)", "value is too large"),
        ("SELECT generate_series(1, 9000000000)", "more than 100,000 rows"),
        ("SELECT repeat('a', 900000) FROM generate_series(1, 9000)", "over 32,000,000 bytes"),
        ("SELECT 1" + " + 1" * 12_000, "stack depth"),
        ("SELECT 1" + " " * 50_000, "longer than 50,000"),
    ],
    ids=lambda text: text[:30],
)
def test_size_and_memory_are_bounded(database, failure, sql, cause):
    error = failure(database.run, sql)
    assert error.kind == "limit" and any(each in error.message for each in cause.split("|"))
    assert database.run("SELECT 1").rows == [(1,)]


def test_memory_that_a_query_leaves_taken_is_not_missed_by_the_next(
    open_dump, own_cluster, processes_of
):
    limits, folder = own_cluster
    database = open_dump(**limits | {"cpu_seconds": 60})
    # The server keeps the last patterns that it compiled, whatever becomes of their transaction.
    patterns = "'(?#' || repeat('x', 4000000) || ')' || i"
    database.run(f"SELECT count(*) FROM generate_series(1, 30) i WHERE 'a' ~ ({patterns})")
    assert not processes_of(folder, "agent")
    assert database.run("SELECT length(repeat('a', 50000000))").rows == [(50_000_000,)]


def test_a_write_cannot_fill_the_disk_before_its_statement_ends(open_dump, failure):
    database = open_dump("CREATE TABLE t (body text)", max_result_bytes=100_000, cpu_seconds=600)
    error = failure(database.write, "INSERT INTO t SELECT 'x' || generate_series(1, 2e9)")
    assert (error.kind, error.message) == ("limit", "The write stores over 400,000 bytes.")


def test_a_write_of_too_many_rows_is_stopped(open_dump, failure):
    write = "INSERT INTO keepers (name) SELECT n FROM generate_series(1, 500) n"
    error = failure(open_dump(max_result_rows=100).write, write)
    assert (error.kind, error.message) == ("limit", "The write changes over 100 rows.")


def test_a_runaway_insert_leaves_nothing_on_the_disk(open_dump, own_cluster, failure):
    limits, folder = own_cluster
    database = open_dump("CREATE TABLE t (n int)", **limits)
    assert failure(database.write, "INSERT INTO t SELECT generate_series(1, 2e9)").kind == "limit"
    assert max(file.stat().st_size for file in folder.data.glob("base/*/[0-9]*")) < 2_000_000


def test_an_excerpt_counts_the_rows_that_it_leaves_out(database):
    result = database.run("SELECT 1 FROM generate_series(1, 5000)", excerpt=Excerpt(10, 0))
    assert (len(result.rows), result.row_count) == (10, 5000)


def test_a_slow_query_leaves_the_event_loop_and_stops_when_its_caller_has_gone(
    open_dump, own_cluster, processes_of, eventually
):
    limits, folder = own_cluster
    database = open_dump(**limits | {"cpu_seconds": 600})
    database.run("SELECT 1")

    async def play():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(blocking.call(lambda: database.run(ENDLESS)), 0.5)
        eventually(lambda: not processes_of(folder, "agent"))
        for count in (1, 1, 100_000, 1, 900_000, 1):  # Brief, past the loop's wait, and slow.
            counting = partial(database.run, f"SELECT count(*) FROM generate_series(1, {count})")
            assert (await blocking.call(counting)).rows == [(count,)]

    asyncio.run(play())


def test_a_variant_may_be_larger_than_a_sockets_buffer(open_dump):
    from sql_env.server.engines.postgres.wire import array_text

    scratch = open_dump("CREATE TABLE t (body text)").empty_copy(100_000)
    rows = [(f"{n}{'x' * 100_000}",) for n in range(20)]
    assert len(array_text(body for (body,) in rows)) > 2_000_000
    with scratch.holding({"t": rows}) as has_all:
        assert has_all and scratch.run("TABLE t").rows == rows
