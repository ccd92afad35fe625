"""Child processes, and the share of the machine that they and queries may take.

A `ChildPool` runs SQLite's sandboxes, which must be killable, and the `Preparers`, whose pure
Python would hold the interpreter's lock in a thread. Children are started as commands:
multiprocessing would need a `__main__` guard, and refuses a daemonic parent.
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
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar, cast

from sql_env.server.blocking import SignalSafeLock, may_block, stop_if_abandoned, usable_cores
from sql_env.server.child import serve

T = TypeVar("T")

_POLL_SECONDS = 0.05
_SLOW_SECONDS = 2.0
_MOST_SLOW_JOBS = 4
_MOST_FOR_SERVING = 8
_IDLE_SECONDS = 60


class ChildEndedError(ChildProcessError):
    """A child ended before it replied. A negative `status` is the signal that ended it."""

    def __init__(self, role: str, status: int) -> None:
        super().__init__(f"{role} ended, with status {status}")
        self.status = status


class Child:
    """A process that runs a module whose main code calls `serve`. It takes one job at a time."""

    def __init__(self, module: str) -> None:
        self.process = subprocess.Popen(
            module_command(module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
            process_group=0,  # Ctrl+C is for the parent.
        )
        self._input = cast(IO[bytes], self.process.stdin)
        self._output = cast(IO[bytes], self.process.stdout)

    def ask(self, job: bytes, wait: Callable[["Child"], None]) -> Any:
        """Send a job, and return the reply once `wait` has waited for it."""
        self._input.write(job)
        self._input.flush()
        wait(self)
        return pickle.load(self._output)

    def replies_within(self, seconds: float) -> bool:
        """Wait for a reply, or for the process to end."""
        replies = select.poll()
        replies.register(self._output, select.POLLIN)
        return bool(replies.poll(seconds * 1000))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._output.close()
        with suppress(BrokenPipeError):
            self._input.close()


class ChildPool:
    """Children that start on demand and are reused. Threads may share a pool."""

    def __init__(self, module: str, role: str) -> None:
        """`role` is what an error calls one of them."""
        self._module, self._role = module, role
        self._busy = Slots()
        self._idle: list[Child] = []
        os.register_at_fork(after_in_child=self._idle.clear)
        atexit.register(self.close)

    def run(self, job: object, wait: Callable[[Child], None], at_once: int) -> Any:
        """Return a child's reply, or raise it if it is an exception. Raises ChildEndedError.

        `wait` returns when the child has replied. If it raises, the child is killed.
        """
        holder = object()
        try:
            self._busy.take(holder, at_once)
            reply = self._ask(pickle.dumps(job), wait)
        finally:
            self._busy.leave(holder)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """End the idle children."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _ask(self, job: bytes, wait: Callable[[Child], None]) -> Any:
        child = self._take()
        try:
            try:
                reply = child.ask(job, wait)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise ChildEndedError(self._role, child.process.wait()) from None
        except BaseException:
            child.close()
            raise
        self._idle.append(child)
        return reply

    def _take(self) -> Child:
        with suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                child.close()
            return child
        return Child(self._module)


class Slots:
    """A semaphore that knows its holders, so a slot can be given back after any interrupt."""

    def __init__(self) -> None:
        self._clear()
        os.register_at_fork(after_in_child=self._clear)

    def _clear(self) -> None:
        self._holders: set[object] = set()
        self._lock = SignalSafeLock()
        self._freed = threading.Condition(self._lock)

    def take(self, holder: object, size: int, *, wait: bool = True) -> bool:
        """Take one of `size` slots. Return False if none is free and the holder will not wait."""
        with self._lock:
            while len(self._holders) >= size and holder not in self._holders:
                if not wait:
                    return False
                self._freed.wait(_POLL_SECONDS)
                stop_if_abandoned()
            self._holders.add(holder)
        return True

    def leave(self, holder: object) -> None:
        """Give back the holder's slot, if it has one."""
        if holder in self._holders:
            self._holders.discard(holder)
            with self._lock:
                self._freed.notify()


class Preparers:
    """Processes that call functions, and end after an idle minute. Threads may share them."""

    def __init__(self, count: int) -> None:
        """`count` work at once. A slow job gives up its turn, so that it holds up no others."""
        self._count, self._turns = count, Slots()
        self._children = ChildPool(__name__, "a process that prepares tasks")

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)` from another process, or raise what it raises there."""
        may_block()
        job, turn, at_once = (function, arguments), object(), self._count + _MOST_SLOW_JOBS

        def wait(child: Child) -> None:
            # A brief job is never abandoned, as it costs less than a new process.
            if not child.replies_within(_SLOW_SECONDS):
                self._turns.leave(turn)
                while not child.replies_within(_POLL_SECONDS):
                    stop_if_abandoned()

        try:
            self._turns.take(turn, self._count)
            with suppress(ChildEndedError):
                return self._children.run(job, wait, at_once)
            self.close()  # The child may have ended for being idle, and the others are older.
            return self._children.run(job, wait, at_once)
        finally:
            self._turns.leave(turn)

    def close(self) -> None:
        """End the idle processes."""
        self._children.close()


# One core is left for the event loop.
_SPARE_CORES = min(max(usable_cores() - 1, 1), _MOST_FOR_SERVING)
FOR_SERVING = Preparers(_SPARE_CORES)
FOR_SEARCHING = Preparers(_SPARE_CORES)
"""Searches run an agent's SQL, so they have processes of their own, which no reset waits for."""


def module_command(module: str) -> list[str]:
    """Return the command that runs a module. -P keeps the working folder off its import path."""
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    """Return the variables with which a child imports from where this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def spare_descriptors() -> int:
    """Return an eighth of the limit. Idle connections may hold that many, and so may sandboxes."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max((2**20 if limit == resource.RLIM_INFINITY else limit) // 8, 2)


def _outcome_of(job: tuple[Callable[..., object], tuple[object, ...]]) -> object:
    function, arguments = job
    try:
        return function(*arguments)
    except Exception as error:
        error.add_note(f"In a process that prepares tasks:\n{traceback.format_exc()}")
        return error


if __name__ == "__main__":
    logging.disable()  # The parent gives the same warnings.
    serve(_outcome_of, _IDLE_SECONDS)
