import gc
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from sql_env import SQLEnvironment
from sql_env.server.blocking import SignalSafeLock
from sql_env.server.files import stamp
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

COUNT = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 300)"
GOLD = "SELECT name FROM t WHERE n > 1 AND name != '2020-01-01' ORDER BY n LIMIT 1"
KINDS = [KeyboardInterrupt, TimeoutError, ValueError, TypeError]


@contextmanager
def alarm(kind, seconds):
    """Gives a list, which holds the handler's exception once it has been raised."""
    raised = []

    def handler(*_):
        raised.append(kind("the alarm"))
        raise raised[0]

    gc.disable()  # Python itself drops an exception that falls inside a finalizer.
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        yield raised, lambda: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.signal(signal.SIGALRM, previous)
        gc.enable()


def interrupted(work, kind, seconds):
    """What `work` returns, or None if the alarm fell inside it, and then came out of it."""
    with alarm(kind, seconds) as (raised, arm):
        try:
            try:
                arm()
                outcome = work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except kind as error:
            caught = error
        else:
            assert not raised, f"{kind.__name__} was swallowed"
            return outcome
    # Python 3.14 rewords a TypeError that falls inside a key's hash.
    assert caught is raised[0] or str(caught).endswith("(the alarm)")
    return None


@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupt_is_not_taken_for_a_missing_file(kind, monkeypatch, tmp_path):
    def interrupt(_):
        raise kind("the alarm")

    with monkeypatch.context() as patch, pytest.raises(kind):
        patch.setattr(os, "stat", interrupt)
        stamp(tmp_path)


def test_an_interrupt_never_leaves_a_lock_held(in_fork):
    lock = SignalSafeLock()

    def lock_often():
        for _ in range(20_000):
            with lock:
                pass
        return True

    def interrupt_often():
        outcomes = [interrupted(lock_often, TimeoutError, 1e-4) for _ in range(200)]
        with ThreadPoolExecutor(1) as other:
            return outcomes, other.submit(lock.acquire, blocking=False).result()

    # A fork has one thread. An alarm that another thread receives may be handled too late.
    outcomes, is_free = in_fork(interrupt_often)
    assert None in outcomes
    assert is_free


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@pytest.mark.parametrize(
    ("answer", "tries"),
    [
        (f"{COUNT} {GOLD.replace('1 AND', '(SELECT min(x) FROM c) AND')}", 60),
        pytest.param(GOLD.replace("name", "trim(name)", 1), 12, marks=pytest.mark.full),
    ],
    ids=["quick path", "sandbox"],
)
def test_an_interrupted_step_raises_and_is_never_scored(make_tasks, small, answer, tries):
    env = SQLEnvironment(data=make_tasks(small, GOLD), return_tensors=None)
    dice, steps, hits = random.Random(0), [], 0

    def step():
        return env.step(f"ANSWER {answer}")

    for _ in range(3):
        env.reset(task_id="own/0")
        steps.append(seconds_of(step))
    for n in range(tries):
        env.reset(task_id="own/0")
        observation = interrupted(step, KINDS[n % len(KINDS)], dice.uniform(1e-6, min(steps)))
        hits += observation is None
        if not env.state.step_count:
            observation = step()
        assert (env.state.step_count, env.state.best_score) == (1, 1.0)
        assert observation is None or observation.reward == 1.0
    assert hits


@pytest.mark.parametrize("tries", [4, pytest.param(60, marks=pytest.mark.full)])
def test_an_interrupted_preparation_leaves_nothing_wrong_behind(make_tasks, small, tries):
    [task] = load_catalogue([make_tasks(small, GOLD)]).splits["own"]

    def results(prepared):
        return [one.expected.gold.rows for one in (prepared.key(task), *prepared.hidden(task))]

    right, dice, hits = results(PreparedTasks()), random.Random(0), 0
    whole = seconds_of(lambda: results(PreparedTasks()))
    for n in range(tries):
        prepared = PreparedTasks()
        seconds = whole * dice.random() ** 3 + 1e-6
        hits += not interrupted(lambda p=prepared: results(p), KINDS[n % len(KINDS)], seconds)
        assert results(prepared) == right
    assert hits
