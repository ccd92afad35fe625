"""Child processes, and the share of the machine that they and queries may take.

Preparing is pure Python, which in a thread would hold the interpreter's lock. These are started
as commands: multiprocessing would need a `__main__` guard, and refuses a daemonic parent.
"""

import atexit
import logging
import os
import pickle
import resource
import select
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeVar, cast

from sql_env.server.blocking import may_block, stop_if_abandoned, usable_cores


def module_command(module: str) -> list[str]:
    """With -P, a file in the working folder cannot take the place of a library."""
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    """The child imports from where this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def spare_descriptors() -> int:
    """An eighth of the limit: as many as idle databases may hold, and as many again sandboxes."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max((2**20 if limit == resource.RLIM_INFINITY else limit) // 8, 2)


_POLL_SECONDS = 0.05


class Places:
    """Unlike a semaphore's, a place can be given back wherever an interrupt has fallen."""

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)

    def take(self, holder: object, size: int, *, wait: bool = True) -> bool:
        """Take one of `size` places. False if there is none, and the holder will not wait."""
        with self._lock:
            while len(self._holders) >= size and holder not in self._holders:
                if not wait:
                    return False
                self._freed.wait(_POLL_SECONDS)
                stop_if_abandoned()
            self._holders.add(holder)
        return True

    def leave(self, holder: object) -> None:
        """It does no harm if the holder has no place."""
        if holder in self._holders:
            self._holders.discard(holder)
            with self._lock:
                self._freed.notify()


T = TypeVar("T")

_SLOW_SECONDS = 2.0
_MOST_SLOW_JOBS = 4
_MOST_FOR_SERVING = 8
_IDLE_SECONDS = 60


class _Preparer:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            module_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
            process_group=0,  # Ctrl+C is for the parent.
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)

    def ask(self, job: bytes, when_slow: Callable[[], None]) -> Any:
        """Raises ChildProcessError if the process has ended."""
        replies, slow_from = select.poll(), time.monotonic() + _SLOW_SECONDS
        replies.register(self._output, select.POLLIN)
        try:
            self._input.write(job)
            self._input.flush()
            while not replies.poll(_POLL_SECONDS * 1000):
                if time.monotonic() > slow_from:  # A brief job costs less than a new process.
                    when_slow()
                    stop_if_abandoned()
            return pickle.load(self._output)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
        raise ChildProcessError(f"a process that prepares tasks ended, with status {status}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()
        with suppress(BrokenPipeError):
            self._input.close()


class Preparers:
    """Processes that start on demand, and end after an idle minute. Threads may share them."""

    def __init__(self, count: int, most_slow_jobs: int = _MOST_SLOW_JOBS) -> None:
        """`count` work at once. A slow job gives up its turn, so that it holds up no others."""
        self._count, self._most_slow_jobs = count, most_slow_jobs
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.close)

    def _forget(self) -> None:
        self._turns = threading.Semaphore(self._count)
        self._places = threading.Semaphore(self._count + self._most_slow_jobs)
        self._idle: list[_Preparer] = []

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """`function(*arguments)` in another process. What it raises there is raised here."""
        may_block()
        job = pickle.dumps((function, arguments))
        with _holding(self._places), _holding(self._turns) as turn:
            try:
                reply = self._ask(self._take(), job, turn.close)
            except ChildProcessError:  # It may have ended for being idle.
                reply = self._ask(_Preparer(), job, turn.close)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _take(self) -> _Preparer:
        with suppress(IndexError):
            return self._idle.pop()
        return _Preparer()

    def _ask(self, preparer: _Preparer, job: bytes, when_slow: Callable[[], None]) -> Any:
        try:
            reply = preparer.ask(job, when_slow)
        except BaseException:
            preparer.close()
            raise
        self._idle.append(preparer)
        return reply

    def close(self) -> None:
        """End those that are idle."""
        while self._idle:
            self._idle.pop().close()


# One core is left for the event loop.
FOR_SERVING = Preparers(min(max(usable_cores() - 1, 1), _MOST_FOR_SERVING))


def _holding(semaphore: threading.Semaphore) -> ExitStack:
    while not semaphore.acquire(timeout=10 * _POLL_SECONDS):
        stop_if_abandoned()
    held = ExitStack()
    held.callback(semaphore.release)
    return held


def _serve() -> None:
    logging.disable()  # The parent gives the same warnings.
    jobs, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    while select.select([jobs], [], [], _IDLE_SECONDS)[0]:
        try:
            function, arguments = pickle.load(jobs)
        except EOFError:
            return
        try:
            reply = function(*arguments)
        except Exception as error:
            error.add_note(f"In a process that prepares tasks:\n{traceback.format_exc()}")
            reply = error
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)  # The parent has gone. A normal exit would flush again, and complain.


if __name__ == "__main__":
    _serve()
