import asyncio
import multiprocessing
import os
import shutil
import signal
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import wraps

import pytest

from sql_env import SQLEnvironment
from sql_env.errors import DataError
from sql_env.server import blocking, verifier
from sql_env.server import processes as preparers
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.prepared import cache as entries
from sql_env.server.grading.prepared import database as opened
from sql_env.server.grading.prepared import graders
from sql_env.server.grading.prepared.cache import Store
from sql_env.server.grading.prepared.graders import GoldSql, QueryGrader
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

PETS = """
CREATE TABLE pets(id INTEGER PRIMARY KEY, name TEXT UNIQUE, age INT, mother INT REFERENCES pets);
INSERT INTO pets VALUES (1, 'Rex', 3, NULL), (2, 'Tom', 9, 1), (3, 'Kit', 9, 1), (4, 'Bo', 1, 2);
"""
GOLDS = [
    "SELECT name FROM pets WHERE age > 2",
    "SELECT name FROM pets ORDER BY age DESC LIMIT 1",
    "SELECT name, count(*) FROM pets GROUP BY age",
    "SELECT group_concat(name) FROM pets",
]
ANSWERS = [*GOLDS, "SELECT name FROM pets WHERE age >= 3", "SELECT 'Kit'", "SELECT * FROM pets"]
ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "prepared", 50_000_000)


@pytest.fixture
def file(make_tasks):
    return make_tasks(PETS, *GOLDS)


@pytest.fixture
def tasks(file):
    return list(load_catalogue([file]).splits["own"])


@pytest.fixture
def made(monkeypatch):
    """How many times each kind of entry has been made for this process, and where."""
    counts = Counter()

    def count(owner, name, kind):
        original = getattr(owner, name)

        @wraps(original)
        def counted(*arguments):
            counts[kind] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(opened, "_reflect", "schema")
    count(QueryGrader, "expect", "key")
    count(graders, "make_variants", "variants")
    count(preparers.FOR_SERVING, "call", "elsewhere")
    return counts


def verdicts(ready, tasks):
    found = [
        verifier.verify(ready, task, sql, verifier.run(ready, task, sql))
        for task in tasks
        for sql in ANSWERS
    ]
    return [(verdict.score, verdict.miss) for verdict in found]


def images(ready, task):
    return [variant.database.source for variant in ready.hidden(task)]


def test_rewards_are_the_same_with_no_store_an_empty_one_and_a_full_one(tasks, store, made):
    without = verdicts(PreparedTasks(), tasks)
    assert {None, "hidden_data", "extra_columns"} <= {miss for _, miss in without}
    assert verdicts(PreparedTasks(store=store), tasks) == without
    made.clear()
    assert verdicts(PreparedTasks(store=store), tasks) == without
    assert not made


def test_an_entry_holds_all_that_was_made(tasks):
    real = PreparedTasks().open(tasks[0].database)
    golds = [QueryGrader().expect(real, GoldSql.of(task))[0] for task in tasks]
    assert golds[1].ties and golds[2].readings and golds[3].lists
    for value in (golds, real.database.read_schema()):
        assert entries.unpack(entries.pack(value)) == value


def test_damaged_entries_are_made_again(tasks, store, made):
    right = verdicts(PreparedTasks(store=store), tasks[:1])
    for path in store.folder.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    for wanted in ({"schema": 1, "key": 1, "variants": 1}, {}):
        made.clear()
        assert verdicts(PreparedTasks(store=store), tasks[:1]) == right
        assert made == wanted


def test_with_no_writable_folder_all_still_works(tasks, file):
    nowhere = PreparedTasks(store=Store(file / "prepared", 1_000_000))
    assert verdicts(nowhere, tasks[:1]) == verdicts(PreparedTasks(), tasks[:1])


@pytest.mark.parametrize("hashed_bytes", [0, 10**6], ids=["large", "small"])
def test_a_changed_database_is_prepared_anew(tasks, store, monkeypatch, hashed_bytes):
    monkeypatch.setattr(opened, "_QUICKLY_HASHED_BYTES", hashed_bytes)
    monkeypatch.setattr(opened, "_STAMP_STEP_NS", 0)
    task, path = tasks[0], tasks[0].database.location
    assert len(PreparedTasks(store=store).key(task).expected.gold.rows) == 3
    before = path.stat()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE pets SET age = 2 WHERE id = 1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert len(PreparedTasks(store=store).key(task).expected.gold.rows) == 2


def test_a_large_file_is_hashed_once_it_has_settled(tasks, store, monkeypatch):
    monkeypatch.setattr(opened, "_QUICKLY_HASHED_BYTES", 0)
    kind, hashed = type(PreparedTasks().open(tasks[0].database).database), []
    monkeypatch.setattr(kind, "fingerprint", lambda _: hashed.append(1) or "digest")
    for step, total in ((10**12, 1), (0, 2), (0, 2)):
        monkeypatch.setattr(opened, "_STAMP_STEP_NS", step)
        PreparedTasks(store=store).open(tasks[0].database)
        assert len(hashed) == total


def test_a_copy_of_a_database_has_the_same_entries(tasks, store, tmp_path, made):
    PreparedTasks(store=store).hidden(task := tasks[0])
    copy = shutil.copy(task.database.location, tmp_path / "copy.db")
    made.clear()
    fewer_shown = PreparedTasks(Limits(max_shown_rows=1), store=store)
    assert fewer_shown.hidden(replace(task, database=replace(task.database, location=copy)))
    assert not made


def test_all_that_an_entry_is_made_from_is_in_its_name(tasks, store, made, monkeypatch):
    def is_made(task=tasks[0], **options):
        made.clear()
        PreparedTasks(store=store, **options).hidden(task)
        return made["variants"] == 1

    assert is_made()
    assert not is_made(replace(tasks[0], question="Which are they?"))
    assert is_made(replace(tasks[0], question="List two names, with ties."))
    assert is_made(replace(tasks[0], ordered=True))
    assert is_made(seed=1)
    assert is_made(limits=Limits(max_result_rows=50))
    monkeypatch.setattr(type(tasks[0].database.engine), "version", "0.1")
    assert is_made()
    monkeypatch.setattr(entries, "VERSION", "a later generator")
    assert is_made()


def test_a_client_s_gold_is_not_stored(tasks, store):
    ready = PreparedTasks(store=store)
    ready.open(tasks[0].database)
    before = store.size()
    assert ready.hidden(replace(tasks[0], trusted=False))
    assert store.size() == before


@pytest.mark.parametrize(
    ("gold", "times"), [(ENDLESS, 2), ("SELECT colour FROM pets", 1)], ids=["slow", "wrong"]
)
def test_a_gold_s_failure_is_stored_unless_it_ran_out_of_time(tasks, store, made, gold, times):
    task, limits = replace(tasks[0], gold=gold), Limits(cpu_seconds=0.02)
    for _ in range(2):
        with pytest.raises(QueryError, match=r"takes too long|no such column"):
            PreparedTasks(limits, store=store).key(task)
    assert made["key"] == times


def test_a_fault_is_raised_and_not_stored(tasks, store, monkeypatch):
    def fail(*_):
        raise MemoryError

    ready = PreparedTasks(store=store)
    with monkeypatch.context() as patch:
        patch.setattr(graders, "make_variants", fail)
        with pytest.raises(MemoryError):
            ready.hidden(tasks[0])
    assert not ready.is_stored(tasks[0])
    assert ready.hidden(tasks[0]) and ready.meant(tasks[0]) and ready.is_stored(tasks[0])


def test_eight_threads_prepare_a_task_once(tasks, store, made):
    ready, start = PreparedTasks(store=store), threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (start.wait(), ready.hidden(tasks[0])), range(8)))
    assert made == {"schema": 1, "key": 1, "variants": 1}


def test_four_processes_prepare_a_task_once(tasks, store, made):
    context = multiprocessing.get_context("fork")
    start, counts = context.Barrier(4), context.Queue()

    def work():
        start.wait()
        PreparedTasks(store=store).hidden(tasks[0])
        counts.put(dict(made))

    for _ in range(4):
        context.Process(target=work, daemon=True).start()
    total = sum((Counter(counts.get(timeout=60)) for _ in range(4)), Counter())
    assert total == {"schema": 1, "key": 1, "variants": 1}


def served(*works):
    async def together():
        return await asyncio.gather(*map(blocking.call, works))

    return asyncio.run(together())


def test_eight_sessions_have_a_task_prepared_once_in_another_process(tasks, made):
    ready = PreparedTasks()
    found = served(*[lambda: images(ready, tasks[0])] * 8)
    assert made == {"key": 1, "elsewhere": 2}  # The schema, and the variants.
    assert found == [images(PreparedTasks(), tasks[0])] * 8


def test_a_session_ends_though_no_cache_can_hold_its_tasks(tasks):
    ready = PreparedTasks(cache_bytes=2)
    assert served(lambda: all(map(ready.hidden, tasks[:2]))) == [True]


@pytest.mark.full
def test_a_preparer_that_was_killed_is_replaced(tasks):
    ready = PreparedTasks()
    assert served(lambda: ready.hidden(tasks[0]))[0]
    os.kill(preparers.FOR_SERVING.call(os.getpid), signal.SIGKILL)
    assert served(lambda: ready.hidden(tasks[1]))[0]


def test_a_preparer_refuses_a_database_that_has_changed(tasks, store):
    ready, task = PreparedTasks(store=store), tasks[0]
    ready.key(task)
    with closing(sqlite3.connect(task.database.location)) as connection, connection:
        connection.execute("DELETE FROM pets WHERE id = 1")
    with pytest.raises(DataError, match="has changed"):
        served(lambda: ready.hidden(task))
    assert not ready.is_stored(task)


def test_a_slow_job_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(preparers, "_SLOW_SECONDS", 0)

    async def race(one):
        slow = asyncio.create_task(blocking.call(lambda: one.call(time.sleep, 600)))
        await asyncio.sleep(0.1)
        assert await asyncio.wait_for(blocking.call(lambda: one.call(abs, -1)), 60) == 1
        assert not slow.done()

    with closing(preparers.Preparers(1)) as one:
        asyncio.run(race(one))


def test_a_daemonic_fork_prepares_tasks_in_both_ways(file, tasks, monkeypatch):
    monkeypatch.setenv("SQL_ENV_STORE_BYTES", "0")
    ready = PreparedTasks()
    served(lambda: ready.hidden(tasks[0]))
    context = multiprocessing.get_context("fork")
    rewards = context.Queue()

    def work():
        env = SQLEnvironment(data=file, return_tensors=None)
        env.reset(task_id="own/1")
        rewards.put(env.step(GOLDS[1]).reward)
        env.reset(task_id="own/2")
        rewards.put(asyncio.run(env.step_async(GOLDS[2])).reward)

    context.Process(target=work, daemon=True).start()
    assert [rewards.get(timeout=60), rewards.get(timeout=60)] == [1.0, 1.0]


def test_a_draw_with_no_seed_keeps_its_task_while_that_is_prepared(file, made, monkeypatch):
    """Drawing again would favour the tasks that are prepared already."""
    for attempt in range(3):
        monkeypatch.setenv("SQL_ENV_STORE_BYTES", "0")
        monkeypatch.setenv("SQL_ENV_GRADING_CACHE_BYTES", str(10**8 + attempt))  # An empty one.
        made.clear()
        asyncio.run(SQLEnvironment(data=file, return_tensors=None).reset_async(split="own"))
        assert made["key"] == 1
