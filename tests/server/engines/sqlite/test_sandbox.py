import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from sql_env.server.engines.limits import DEFAULT_NOW, Budget, Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.sqlite import sandbox
from sql_env.server.engines.sqlite.worker import SandboxJob

COUNT_TO = (
    "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT {}) SELECT max(x) FROM c"
)
ENDLESS = COUNT_TO.format(-1)
# Each program is given the path of a database.
OPENING = """
import os, pathlib, resource, sys
from concurrent.futures import ThreadPoolExecutor
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
path = pathlib.Path(sys.argv[1])
"""


@pytest.fixture(scope="module")
def path(make_database, small):
    return make_database(small)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_long_queries_get_equal_turns_and_no_more_run_than_there_are_cores(monkeypatch):
    scheduler, turns = sandbox._Scheduler(cores=2), Counter()
    for query in "abcde":
        scheduler.has_turn(query)
    for turn in range(10):
        monkeypatch.setattr(time, "monotonic", lambda turn=turn: (turn + 0.5) * 0.05)
        running = list(filter(scheduler.has_turn, "abcde"))
        assert len(running) == 2
        turns.update(running)
    assert set(turns.values()) == {4}


@pytest.mark.full
def test_more_long_queries_than_cores_all_finish_at_normal_priority(path, monkeypatch):
    monkeypatch.setattr(sandbox, "usable_cores", lambda: 1)
    before = set(psutil.Process().children())
    database = DEFAULT_ENGINE.open(path, Limits(sandboxes=3))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(database.run, [COUNT_TO.format(500_000)] * 4)
        assert [result.rows for result in results] == [[(500_000,)]] * 4
    started = set(psutil.Process().children()) - before
    assert {child.nice() for child in started} == {psutil.Process().nice()}
    assert psutil.STATUS_STOPPED not in {child.status() for child in started}


# Linux wakes the paused children of a killed process, unless one such as this adopts them.
ADOPTER = """
import ctypes, subprocess, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
print(subprocess.Popen([sys.executable, "-c", *sys.argv[1:]]).pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.full
def test_running_and_waiting_queries_end_when_their_parent_is_killed(path, eventually):
    program = f"""{OPENING}
from sql_env.server.engines.sqlite import sandbox
sandbox.usable_cores = lambda: 1
database = DEFAULT_ENGINE.open(path, Limits(vm_steps=10**12, cpu_seconds=200))
list(ThreadPoolExecutor(3).map(database.run, [{ENDLESS!r}] * 3))
"""
    command = [sys.executable, "-c", ADOPTER, program, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as adopter:
        parent = psutil.Process(int(adopter.stdout.readline()))
        try:
            eventually(lambda: sum(c.cpu_times().user > 0.4 for c in parent.children()) == 3)
            sandboxes = parent.children()
        finally:
            parent.kill()
        eventually(lambda: all(map(has_ended, sandboxes)))


@pytest.mark.full
def test_sigterm_does_not_wait_for_queries_that_run_or_queue(start_server, eventually):
    server = start_server(SQL_ENV_VM_STEPS=10**12, SQL_ENV_CPU_SECONDS=200, SQL_ENV_SANDBOXES=3)

    def children():  # The process that prepares the task is none of them.
        found = psutil.Process(server.process.pid).children()
        return [each for each in found if "sqlite.worker" in " ".join(each.cmdline())]

    def play():
        shown = httpx.post(f"{server.url}/reset", json={"task_id": 1}, timeout=60).json()
        step = {"episode_id": shown["observation"]["episode_id"], "action": ENDLESS}
        return httpx.post(f"{server.url}/step", json=step, timeout=60)

    with ThreadPoolExecutor(5) as pool:
        steps = [pool.submit(play) for _ in range(5)]
        eventually(lambda: len(children()) == 3)
        sandboxes = children()
        assert server.stop() == 0
    assert all(step.exception() or step.result().is_error for step in steps)
    assert all(map(has_ended, sandboxes))


@pytest.mark.full
def test_64_descriptors_are_enough_for_any_number_of_databases(path):
    program = f"""{OPENING}
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
databases = [DEFAULT_ENGINE.open(path) for _ in range(100)]
for sql in ("SELECT count(*) FROM t", "SELECT count(trim(n)) FROM t"):
    for result in ThreadPoolExecutor(16).map(lambda database: database.run(sql), databases):
        assert result.rows == [(3,)]
print(len(os.listdir("/dev/fd")))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program, path])) <= 40


@pytest.mark.full
def test_a_long_sort_is_not_taken_for_a_stuck_function(path):
    rows = "SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 500000"
    sql = f"WITH RECURSIVE c(x) AS ({rows}) SELECT count(*) FROM c GROUP BY x * 7919 % 101"
    job = SandboxJob(
        path, sql, Limits(), Budget(steps=10**9, seconds=60), DEFAULT_NOW, stall_seconds=0.03
    )
    assert len(sandbox.run(job).rows) == 101
