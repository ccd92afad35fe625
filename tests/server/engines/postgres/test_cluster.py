import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from sql_env.errors import DataError
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import ENGINES
from sql_env.vocabulary import parse_time

pytestmark = pytest.mark.full

# It says where its cluster is, and then runs each line that it is given.
WORKER = """
import sys
from sql_env.data import BUILT_IN
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres.cluster import join
from sql_env.server.engines.registry import ENGINES

database = ENGINES["postgres"].open(BUILT_IN["ecommerce"](), Limits(cpu_seconds=600))
print(join(database.limits.query_memory_bytes).path, flush=True)
for line in sys.stdin:
    print(database.run(line).rows[0][0], flush=True)
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
SLOW = "SELECT count(*) FROM (SELECT generate_series(1, 9000000)) AS n"


@pytest.fixture
def start_worker(tmp_path):
    from sql_env.server.engines.postgres.keeper import Folder

    def start(cache="cache"):
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", WORKER],
            env=os.environ | {"SQL_ENV_CACHE": str(tmp_path / cache)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process, Folder(Path(process.stdout.readline().strip()))

    with ExitStack() as stack:
        yield start


def ask(worker, sql):
    print(sql, file=worker.stdin)
    return worker.stdout.readline().strip()


def busy(backends):
    return [each for each in backends if each.status() == psutil.STATUS_RUNNING]


def postmaster_of(folder):
    return psutil.Process(int((folder.data / "postmaster.pid").read_text().split()[0]))


def test_it_has_one_unix_socket_which_no_other_account_can_reach(start_worker):
    _, folder = start_worker()
    postmaster = postmaster_of(folder)
    assert postmaster.uids().real != 0
    assert folder.data.stat().st_mode & 0o777 == 0o700
    # The last lines of this file hold the socket's folder, and then the address that is served.
    assert (folder.data / "postmaster.pid").read_text().split("\n")[4:6] == [str(folder.data), ""]


@pytest.mark.parametrize("ending", [None, signal.SIGKILL])
def test_workers_share_one_cluster_which_stops_with_the_last(
    ending, start_worker, processes_of, eventually
):
    (first, folder), (second, same) = start_worker(), start_worker()
    assert same == folder and ask(first, "SELECT count(*) FROM orders") == "600"
    postmaster = postmaster_of(folder)
    for worker in (first, second):
        assert ask(worker, "SELECT count(*) FROM orders") == "600" and postmaster.is_running()
        worker.send_signal(ending) if ending else worker.stdin.close()
        worker.wait()
    eventually(lambda: not folder.path.exists() and not processes_of(folder))


def test_a_killed_workers_query_is_ended_while_others_go_on(start_worker, processes_of, eventually):
    (doomed, folder), (other, _) = start_worker(), start_worker()
    ask(doomed, "SELECT 1")
    print(ENDLESS, file=doomed.stdin)
    eventually(lambda: busy(processes_of(folder, "agent")))
    doomed.kill()
    eventually(lambda: not processes_of(folder, "agent"))
    assert ask(other, "SELECT 1") == "1"


def test_after_the_keeper_is_killed_too_the_next_start_cleans_up(start_worker, processes_of):
    worker, folder = start_worker()
    for process in (postmaster_of(folder).parent(), psutil.Process(worker.pid)):
        process.kill()
    worker.wait()
    assert folder.path.exists() and processes_of(folder)
    start_worker(cache="another")
    assert not folder.path.exists() and not processes_of(folder)


def test_a_dead_clusters_files_are_deleted_while_the_next_one_serves(start_worker, eventually):
    worker, folder = start_worker()
    (folder.path / (left := f"left-by-{worker.pid}")).touch()
    postmaster_of(folder).parent().kill()
    assert ask(start_worker()[0], "SELECT 1") == "1"
    eventually(lambda: not any((each / left).exists() for each in folder.path.parent.iterdir()))


def test_an_idle_worker_gives_up_connections_when_another_comes(
    open_dump, own_cluster, processes_of, eventually, monkeypatch
):
    from sql_env.server.engines.postgres import pool

    monkeypatch.setattr(pool, "MOST_IDLE", 2)
    limits, folder = own_cluster
    for n in range(2):
        open_dump(f"CREATE TABLE t AS SELECT {n}", **limits).run("TABLE t")
    assert len(processes_of(folder, "agent")) == 2
    (folder.clients / f"{os.getppid()}-{postmaster_of(folder).pid}").touch()
    eventually(lambda: len(processes_of(folder, "agent")) == 1)


def test_a_copy_for_making_variants_is_dropped_once_they_are_made(
    open_dump, own_cluster, variant_of, processes_of, eventually, monkeypatch
):
    from sql_env.server.engines.postgres import copies, pool

    for module in (copies, pool):
        monkeypatch.setattr(module, "TRIAL_SECONDS", 0)
    limits, folder = own_cluster
    variant = variant_of(database := open_dump(**limits))
    assert list(folder.copies.glob("trial*.built"))
    eventually(lambda: not processes_of(folder, "agent trial"))
    assert variant.run("SELECT count(*) FROM keepers").rows == [(3,)]
    assert not list(folder.copies.glob("trial*.built"))
    assert variant_of(database).run("SELECT count(*) FROM keepers").rows == [(3,)]


def test_a_cluster_whose_start_was_cut_short_is_not_joined(start_worker):
    _, folder = start_worker()
    unfinished = postmaster_of(folder)
    folder.ready.unlink()
    second, _ = start_worker()
    assert ask(second, "SELECT 1") == "1" and postmaster_of(folder) != unfinished


@pytest.mark.parametrize("victim", ["backend", "bystander", "postmaster", "everything"])
def test_a_query_that_a_crash_cuts_short_is_run_again(
    victim, open_dump, own_cluster, processes_of, eventually
):
    limits, folder = own_cluster
    limits = limits | {"cpu_seconds": 60}
    open_dump("CREATE TABLE other (n int)", **limits).run("SELECT 1")
    [bystander] = processes_of(folder, "agent")
    database = open_dump("CREATE UNLOGGED TABLE keepers AS VALUES (1), (2), (3)", **limits)
    database.run("SELECT 1")
    [backend] = set(processes_of(folder, "agent")) - {bystander}
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(database.run, SLOW)
        eventually(lambda: busy([backend]))
        postmaster = postmaster_of(folder)
        doomed = {"backend": [backend], "bystander": [bystander], "postmaster": [postmaster]}
        for process in doomed.get(victim, [postmaster.parent(), *processes_of(folder)]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert running.result().rows == [(9_000_000,)]
    assert database.run("SELECT count(*), now() FROM keepers").rows == [(3, "2025-01-01 00:00:00")]


def test_a_query_that_is_cut_short_every_time_is_a_fault_and_no_verdict(
    open_dump, own_cluster, processes_of
):
    limits, folder = own_cluster
    database = open_dump(**limits | {"cpu_seconds": 600})
    database.run("SELECT 1")
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(database.run, ENDLESS)
        while not running.done():
            with suppress(psutil.NoSuchProcess):
                for backend in processes_of(folder, "agent"):
                    if sum(backend.cpu_times()[:2]) > 0.1:
                        backend.terminate()
    with pytest.raises(DataError, match=r"PostgreSQL failed on db\.sql"):
        running.result()


def test_databases_that_were_dropped_for_room_come_back(open_dump, own_cluster, monkeypatch):
    from sql_env.server.engines.postgres import copies, pool

    monkeypatch.setattr(copies, "MOST_COPIES", 3)
    monkeypatch.setattr(pool, "MOST_IDLE", 1)
    limits, folder = own_cluster
    databases = [open_dump(f"CREATE TABLE t AS SELECT {n}", **limits) for n in range(6)]
    for _ in range(2):
        assert [database.run("TABLE t").rows for database in databases] == [
            [(n,)] for n in range(6)
        ]
    assert len(list(folder.data.glob("base/[0-9]*"))) == 3 + 3  # Three are PostgreSQL's own.


def test_clusters_of_clocks_that_were_used_longest_ago_are_left(make_dump, monkeypatch):
    from sql_env.server.engines.postgres import cluster, pool

    monkeypatch.setattr(pool, "MOST_CLUSTERS", 2)
    before = set(cluster._shares)
    path, days = make_dump("CREATE TABLE t (n int)"), ["1969-07-20", "2031-02-03", "2250-01-01"]
    databases = [ENGINES["postgres"].open(path, now=parse_time(day)) for day in days]
    for database, day in [*zip(databases, days, strict=True), (databases[0], days[0])]:
        assert database.run("SELECT current_date").rows == [(day,)]
    assert len(cluster._shares.keys() - before) == 2


def test_all_clusters_share_one_limit_on_idle_connections(make_dump, monkeypatch):
    from sql_env.server.engines.postgres import pool

    monkeypatch.setattr(pool, "MOST_IDLE", 1)
    path = make_dump("CREATE TABLE t (n int)")
    for day in ("2025-01-01", "1969-07-20"):
        assert ENGINES["postgres"].open(path, now=parse_time(day)).run("TABLE t").rows == []
    assert len(pool.POOL._idle) == 1


def test_a_cluster_is_not_left_while_a_query_runs_in_it(make_dump, monkeypatch):
    from sql_env.server.engines.postgres import cluster, pool

    monkeypatch.setattr(pool, "MOST_CLUSTERS", 1)
    path, day = make_dump("CREATE TABLE t (n int)"), parse_time("1969-07-20")
    busy, same_clock = (ENGINES["postgres"].open(path, Limits(sandboxes=n), day) for n in (1, 2))
    same_clock.run("TABLE t")
    folder = cluster.join(busy.limits.query_memory_bytes, day)
    busy._loaded.inspect(lambda _: ENGINES["postgres"].open(path).read_schema())
    assert folder in cluster._shares


def test_a_fork_has_connections_of_its_own(database, in_fork):
    count = "SELECT count(*) FROM keepers"
    assert database.run(count).rows == in_fork(lambda: database.run(count).rows) == [(3,)]
    assert database.run(count).rows == [(3,)]


def test_a_temporary_folder_that_is_too_deep_is_named(tmp_path):
    deep = tmp_path / ("x" * 100)
    deep.mkdir()
    variables = os.environ | {"TMPDIR": str(deep)}
    done = subprocess.run([sys.executable, "-P", "-c", WORKER], env=variables, capture_output=True)
    assert b"Set TMPDIR to a short" in done.stderr
