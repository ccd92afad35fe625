"""Queries that may be long run in child processes, which can be killed at any instant."""

import atexit
import os
import pickle
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress
from functools import cache
from typing import IO, cast

from sql_env.server.blocking import is_serving, may_block, stop_if_abandoned, usable_cores
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.limits import Limits, count_timeout
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.engines.sqlite.worker import SandboxJob
from sql_env.server.processes import Places, child_environment, module_command, spare_descriptors

Reply = Result | Changes | str

_POLL_SECONDS = 0.05


class _Rota:
    """Long queries take turns, as many at a time as there are cores, less one on a server.

    That leaves the server its share of the CPU, however many queries run away. A low priority
    would too, but it starves every query once other programs keep the machine busy.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._queries: dict[object, None] = {}

    def has_turn(self, query: object) -> bool:
        """A query joins by asking. The answer holds for `seconds_left`."""
        self._queries[query] = None
        queries = list(self._queries)
        turn = int(time.monotonic() / _POLL_SECONDS)
        cores = max(self._cores - is_serving(), 1)
        return (queries.index(query) + turn) % len(queries) < cores

    def seconds_left(self) -> float:
        return _POLL_SECONDS - time.monotonic() % _POLL_SECONDS

    def leave(self, query: object) -> None:
        self._queries.pop(query, None)


class _Sandbox:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            module_command(SandboxJob.__module__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
            process_group=0,  # Its own group keeps Ctrl+C for the parent.
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: SandboxJob, rota: _Rota) -> Reply | Exception:
        try:
            pickle.dump(job, self._input)
            self._input.flush()
            self._wait_for_reply(rota)
            return pickle.load(self._output)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
        if status == -signal.SIGPROF:
            count_timeout()
            advice = job.budget.advice("cpu_seconds", "vm_steps")
            raise QueryError("limit", f"The query takes too long.{advice}")
        raise RuntimeError(f"a query's process ended unexpectedly, with status {status}")

    def _wait_for_reply(self, rota: _Rota) -> None:
        replies = select.poll()
        replies.register(self._output, select.POLLIN)
        if replies.poll(_POLL_SECONDS * 1000):
            return
        try:
            while True:
                stop_if_abandoned()
                self._process.send_signal(signal.SIGCONT if rota.has_turn(self) else signal.SIGSTOP)
                if replies.poll(rota.seconds_left() * 1000):
                    break
        finally:
            rota.leave(self)
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()
        with suppress(BrokenPipeError):
            self._input.close()


class _Pool:
    """Sandboxes start on demand and are reused."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._places = Places()
        self._idle: list[_Sandbox] = []
        self._lock = threading.Lock()
        self._rota = _Rota(usable_cores())
        atexit.register(self._close)

    def run(self, job: SandboxJob) -> Reply:
        query = object()
        size = min(self._size, spare_descriptors() // 2)  # Each holds two pipes.
        try:
            self._places.take(query, size)
            reply = self._run(job)
        finally:
            self._places.leave(query)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _run(self, job: SandboxJob) -> Reply | Exception:
        sandbox = self._take()
        try:
            reply = sandbox.run(job, self._rota)
        except BaseException:
            sandbox.close()
            raise
        self._idle.append(sandbox)
        return reply

    def _take(self) -> _Sandbox:
        with self._lock:
            while self._idle:
                sandbox = self._idle.pop()
                if sandbox.alive:
                    return sandbox
                sandbox.close()
        return _Sandbox()

    def _close(self) -> None:
        while self._idle:
            self._idle.pop().close()


@cache
def _pool(limits: Limits, pid: int) -> _Pool:
    """A sandbox's memory limit cannot be raised later, and a fork cannot share sandboxes."""
    return _Pool(limits.sandboxes)


def run(job: SandboxJob) -> Reply:
    """The job's result, or its digest if it asks for one."""
    may_block()
    return _pool(job.limits, os.getpid()).run(job)
