"""Run cheap work on the event loop, and move it to a thread only if it has to wait.

A thread hop costs more than most steps do. So a call is first tried in place, and code that is
about to wait for a process or the network calls `may_block`, which abandons that try. The call
then starts again in a thread, so it must change nothing but caches before its last wait.

Work that many calls want, such as preparing a task, is `shared`. It is done once, and the calls
wait for it on the loop, with no thread each, and then start again.
"""

import _thread
import asyncio
import os
import secrets
import sys
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Departure = Callable[[], Awaitable[None]]
"""Waits, and returns when the client that asked for the work has gone."""

_on_loop = ContextVar("on_loop", default=False)
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
_POLL_SECONDS = 0.05


@dataclass(slots=True)
class _Call:
    """What lasts from one try of a call to the next."""

    finished: dict[Hashable, "Future[Any]"] = field(default_factory=dict)
    """Shared work that it has waited for, which a small cache might not keep until it is used."""
    seed: int | None = None


@dataclass(slots=True)
class _Work:
    """Shared work that is under way. It is abandoned once no call waits for it."""

    outcome: "Future[Any]" = field(default_factory=Future)
    abandoned: threading.Event = field(default_factory=threading.Event)
    waiting: int = 0


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_under_way: dict[Hashable, _Work] = {}


@cache
def _threads(queue: str = "") -> ThreadPoolExecutor:
    """These threads only wait, so there are enough that slow calls do not queue."""
    return ThreadPoolExecutor(max_workers=32 if queue else 256, thread_name_prefix="sql-env")


# A forked child has none of the parent's threads, and would wait for them for ever.
os.register_at_fork(after_in_child=_threads.cache_clear)
os.register_at_fork(after_in_child=_under_way.clear)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class SignalSafeLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that is not left held when a signal handler raises.

    Python 3.14 runs handlers after any call of a C function, so also between a plain lock's
    `__enter__` and the block that would release it. It runs none after a step of a `for` loop.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        for acquired in iter(self.acquire, False):
            return acquired
        return False


def fork_safe_lock() -> SignalSafeLock:
    """Make a lock for which a fork waits, so that no child finds it held. It is never freed."""
    lock = SignalSafeLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


_sharing = fork_safe_lock()


class _WouldBlock(BaseException):
    """Ends a try on the event loop. It is no Exception, so no handler takes it for a failure."""


class _WouldWait(_WouldBlock):
    """Ends a try that needs shared work, and carries the arguments of `shared`."""


def is_serving() -> bool:
    """Say whether this is done for an event loop, which long work in a thread would slow."""
    return _call.get() is not None


def random_seed() -> int:
    """Return a seed that every try of one call shares, so that a restart draws the same task."""
    current = _call.get() or _Call()
    if current.seed is None:
        current.seed = secrets.randbits(64)
    return current.seed


def may_block() -> None:
    """Say that what follows may take long."""
    if _on_loop.get():
        raise _WouldBlock


def stop_if_abandoned() -> None:
    """End a call whose caller has been cancelled. Waiting code polls this."""
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise asyncio.CancelledError


def uninterrupted(work: Callable[[], T]) -> T:
    """Return `work()`, which no signal handler can break into. For values that will be kept.

    A handler may raise any exception at any line of the main thread, where an `except` could take
    it for an ordinary failure. So the main thread only waits here, and its wait is what is broken.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    abandoned, context = threading.Event(), copy_context()
    context.run(_abandoned.set, abandoned)
    # A Thread and a Future wait in Python code, which a handler could leave in disorder.
    finished = threading.Lock()
    finished.acquire()
    outcome: Future[T] = Future()

    def in_thread() -> None:
        try:
            outcome.set_result(context.run(work))
        except BaseException as error:
            outcome.set_exception(error)
        finished.release()

    try:
        _thread.start_new_thread(in_thread, ())
        while not finished.acquire(timeout=_POLL_SECONDS):
            stop_if_abandoned()
    finally:
        abandoned.set()
    return outcome.result()


def shared(key: Hashable, work: Callable[[], T], queue: str) -> T:
    """Return `work()`, or the outcome of the work with this key that is already under way.

    Work in one `queue` never waits behind that of another.
    """
    current = _call.get()
    if current and key in current.finished:
        return current.finished[key].result()
    if _on_loop.get():
        raise _WouldWait(key, work, queue)

    def join_and_wait() -> T:
        while True:
            with _joined(key, work, queue, in_place=not current) as outcome:
                while wait([outcome], _POLL_SECONDS).not_done:
                    stop_if_abandoned()
            if not _was_abandoned(outcome):
                return outcome.result()
            stop_if_abandoned()

    return uninterrupted(join_and_wait)


@contextmanager
def _joined(
    key: Hashable, work: Callable[[], T], queue: str, *, in_place: bool = False
) -> Iterator["Future[T]"]:
    with _sharing:
        is_first = key not in _under_way
        joined = _under_way.setdefault(key, _Work())
        joined.waiting += 1

    def do() -> None:
        try:
            stop_if_abandoned()
            joined.outcome.set_result(work())
        except BaseException as error:
            joined.outcome.set_exception(error)

    def in_thread() -> None:
        _call.set(_Call())
        _abandoned.set(joined.abandoned)
        do()

    try:
        if is_first and in_place:
            do()
        elif is_first:
            _threads(queue).submit(Context().run, in_thread)
        yield joined.outcome
    finally:
        with _sharing:
            joined.waiting -= 1
            if (not joined.waiting or joined.outcome.done()) and _under_way.get(key) is joined:
                del _under_way[key]
                joined.abandoned.set()


def _was_abandoned(outcome: "Future[Any]") -> bool:
    return isinstance(outcome.exception(), asyncio.CancelledError)


async def call(work: Callable[[], T], departure: Departure | None = None) -> T:
    """Return `work()` without stalling the event loop.

    If it has to wait and `departure()` returns first, it is stopped with ConnectionAbortedError.
    """
    current = _Call()
    while True:
        on_loop, in_call = _on_loop.set(True), _call.set(current)
        try:
            return work()
        except _WouldWait as wanted:
            key, other_work, queue = wanted.args
        except _WouldBlock:
            break
        finally:
            _on_loop.reset(on_loop)
            _call.reset(in_call)
        with _joined(key, other_work, queue) as outcome:
            await _unless_departed(_end_of(outcome), departure)
        if not _was_abandoned(outcome):
            current.finished[key] = outcome

    abandoned = threading.Event()

    def in_thread() -> T:
        _call.set(current)
        _abandoned.set(abandoned)
        return work()

    try:
        working = asyncio.get_running_loop().run_in_executor(_threads(), Context().run, in_thread)
        return await _unless_departed(working, departure)
    finally:
        abandoned.set()


def _end_of(outcome: "Future[Any]") -> "asyncio.Future[None]":
    """Return a future for the work's end. Cancelling it leaves the work to its other waiters."""
    ended: Future[None] = Future()

    def end(_: object) -> None:
        if ended.set_running_or_notify_cancel():
            ended.set_result(None)

    outcome.add_done_callback(end)
    return asyncio.wrap_future(ended)


async def _unless_departed(working: "asyncio.Future[T]", departure: Departure | None) -> T:
    loop = asyncio.get_running_loop()
    departed = asyncio.ensure_future(departure()) if departure else loop.create_future()
    try:
        await asyncio.wait([working, departed], return_when=asyncio.FIRST_COMPLETED)
        if departed.done():
            raise ConnectionAbortedError("the client has gone")
        return working.result()
    finally:
        working.cancel()
        departed.cancel()


def call_all(works: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Return each work's result, in order. Works that have to wait do so together, in threads."""
    may_block()
    results: dict[int, T] = {}
    token = _on_loop.set(True)
    try:
        for position, work in enumerate(works):
            stop_if_abandoned()
            with suppress(_WouldBlock):
                results[position] = work()
    finally:
        _on_loop.reset(token)
    if len(results) == len(works):
        return list(results.values())

    abandoned = threading.Event()
    current = _call.get()

    def set_up() -> None:
        _call.set(current)
        _abandoned.set(abandoned)

    pool = ThreadPoolExecutor(at_once, "sql-env", set_up)
    try:
        waiting = {n: pool.submit(work) for n, work in enumerate(works) if n not in results}
        for position, future in waiting.items():
            while wait([future], _POLL_SECONDS).not_done:
                stop_if_abandoned()
            results[position] = future.result()
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
    return [results[position] for position in range(len(works))]
