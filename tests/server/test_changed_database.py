import os
import pickle
import shutil
import sqlite3
from contextlib import closing

import httpx
import pytest

from sql_env import Scorer, SQLEnvironment
from sql_env.errors import DataError
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.episode.state import SeenData

GOLD = "SELECT sum(n) FROM t"
ON_EACH_PATH = GOLD, "SELECT sum(trim(n)) FROM t"
EXAM = {"task_id": "own/0", "mode": "exam"}


def write(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("UPDATE t SET n = n + 10")


def move_another_over(path):
    write(other := shutil.copy(path, path.with_name("other")))
    os.replace(other, path)


def write_and_set_the_time_back(path):
    before = path.stat()
    write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def tasks(make_tasks, small):
    return make_tasks(small, GOLD)


def under_way(tasks):
    env = SQLEnvironment(data=tasks, return_tensors=None)
    env.reset(**EXAM)
    return env


def total(env, sql=GOLD):
    return env.step(f"QUERY {sql}").result_preview[0].popitem()[1]


@pytest.mark.parametrize("change", [write, move_another_over, write_and_set_the_time_back])
def test_an_episode_under_way_raises_and_a_new_one_sees_the_new_data(tasks, change):
    old = under_way(tasks)
    assert total(old) == 5
    change(tasks.with_name("db.sqlite"))
    with pytest.raises(DataError, match="has changed"):
        old.step(f"ANSWER {GOLD}")

    new = under_way(tasks)
    for action in ("DESCRIBE t", "SAMPLE t", f"ANSWER {GOLD}"):
        with pytest.raises(DataError, match="has changed"):
            old.step(action)
    assert old.state.step_count == 1
    old.reset(**EXAM)
    for env in (old, new):
        assert [total(env, sql) for sql in ON_EACH_PATH] == [35, 35]
        assert env.step(f"ANSWER {GOLD}").reward == 1.0


@pytest.mark.parametrize("size", [0, 4096, None], ids=["emptied", "halved", "deleted"])
def test_a_ruined_file_raises_until_it_is_put_back(tasks, size):
    env, path = under_way(tasks), tasks.with_name("db.sqlite")
    content = path.read_bytes()
    path.unlink() if size is None else os.truncate(path, size)
    for sql in ON_EACH_PATH:
        with pytest.raises(DataError):
            env.step(f"ANSWER {sql}")
    with pytest.raises(DataError):
        env.reset(**EXAM)
    path.write_bytes(content)
    env.reset(**EXAM)
    assert env.step(f"ANSWER {GOLD}").reward == 1.0


def test_a_write_that_is_still_in_the_log_is_noticed(tasks):
    with closing(sqlite3.connect(tasks.with_name("db.sqlite"))) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        for expected in (5, 35, 65):
            env = under_way(tasks)
            assert [total(env, sql) for sql in ON_EACH_PATH] == [expected] * 2
            writer.executescript("UPDATE t SET n = n + 10")
            with pytest.raises(DataError, match="has changed"):
                total(env)


def test_nothing_is_read_from_a_file_that_changed_after_it_was_opened(tasks):
    database = DEFAULT_ENGINE.open(path := tasks.with_name("db.sqlite"))
    [table] = database.read_schema()
    write_and_set_the_time_back(path)
    for read in (
        lambda: database.run("SELECT nope"),
        lambda: database.sample(table, 5, 100),
        database.fingerprint,
        database.empty_copy,
    ):
        with pytest.raises(DataError, match="has changed"):
            read()


def test_a_scorer_follows_the_file(tasks):
    scorer = Scorer(data=[tasks])
    before = scorer.score(GOLD, task_id="own/0")
    write(tasks.with_name("db.sqlite"))
    after = scorer.score(GOLD, task_id="own/0")
    assert (before.reward, after.reward) == (1.0, 1.0)
    assert before.result_key != after.result_key


def test_an_episode_goes_on_with_another_machines_copy_of_the_file(tasks):
    env, path = under_way(tasks), tasks.with_name("db.sqlite")
    env.episode.seen = SeenData(version=(1, 2, 3, 4), machine="another")
    os.replace(shutil.copy(path, path.with_name("copy")), path)
    assert pickle.loads(pickle.dumps(env)).step(f"ANSWER {GOLD}").reward == 1.0


@pytest.mark.full
def test_every_worker_of_a_running_server_follows_the_file(tasks, start_server):
    url = start_server("--workers=2", SQL_ENV_DATA=tasks).url

    def reset():
        return httpx.post(f"{url}/reset", json=EXAM, timeout=60).json()["observation"]["episode_id"]

    def answer(episode):
        body = {"episode_id": episode, "action": {"action_description": f"ANSWER {GOLD}"}}
        return httpx.post(f"{url}/step", json=body, timeout=60)

    old = [reset() for _ in range(10)]
    write(tasks.with_name("db.sqlite"))
    for episode in old:
        new = answer(reset()).json()
        assert (new["reward"], new["observation"]["result_preview"]) == (1.0, [{"sum(n)": 35}])
        refused = answer(episode)
        assert (refused.status_code, "has changed" in refused.text) == (500, True)
