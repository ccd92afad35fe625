"""Queries that may be long run in sandboxes: child processes that can be killed at any instant."""

import os
import signal
import time
from functools import cache

from sql_env.server.blocking import is_serving, may_block, stop_if_abandoned, usable_cores
from sql_env.server.engines.limits import Limits, count_timeout
from sql_env.server.engines.result import Changes, QueryError, Result
from sql_env.server.engines.sqlite.worker import SandboxJob
from sql_env.server.processes import Child, ChildEndedError, ChildPool, spare_descriptors

_TURN_SECONDS = 0.05


def run(job: SandboxJob) -> Result | Changes | str:
    """Return the job's result, or its digest if it asks for one."""
    may_block()
    sandboxes, scheduler = _pool(job.limits, os.getpid())
    at_once = min(job.limits.sandboxes, spare_descriptors() // 2)  # Each holds two pipes.
    try:
        return sandboxes.run(job, scheduler.wait, at_once)
    except ChildEndedError as error:
        if error.status != -signal.SIGPROF:
            message = f"a query's process ended unexpectedly, with status {error.status}"
            raise RuntimeError(message) from None
    count_timeout()
    advice = job.budget.advice("cpu_seconds", "vm_steps")
    raise QueryError("limit", f"The query takes too long.{advice}")


class _Scheduler:
    """Long queries take turns, as many at a time as there are cores, less one on a server.

    That leaves the server its share of the CPU, however many queries run away. A low priority
    would too, but it starves every query once other programs keep the machine busy.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._queries: dict[object, None] = {}

    def has_turn(self, query: object) -> bool:
        """Say whether a query may run until the next turn begins. Asking puts it in line."""
        self._queries[query] = None
        queries = list(self._queries)
        turn = int(time.monotonic() / _TURN_SECONDS)
        cores = max(self._cores - is_serving(), 1)
        return (queries.index(query) + turn) % len(queries) < cores

    def wait(self, sandbox: Child) -> None:
        """Wait for a sandbox's reply, and pause the sandbox while it is not its turn."""
        if sandbox.replies_within(_TURN_SECONDS):
            return
        try:
            while True:
                stop_if_abandoned()
                has_turn = self.has_turn(sandbox)
                sandbox.process.send_signal(signal.SIGCONT if has_turn else signal.SIGSTOP)
                if sandbox.replies_within(_TURN_SECONDS - time.monotonic() % _TURN_SECONDS):
                    break
        finally:
            self._queries.pop(sandbox, None)
        sandbox.process.send_signal(signal.SIGCONT)


@cache
def _pool(limits: Limits, pid: int) -> tuple[ChildPool, _Scheduler]:
    """A sandbox's memory limit cannot be raised later, and a fork has none of the queries."""
    return ChildPool(SandboxJob.__module__, "a sandbox"), _Scheduler(usable_cores())
