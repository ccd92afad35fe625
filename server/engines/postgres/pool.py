"""This process's connections to the cluster. What a fault of the cluster stops is done again."""

import atexit
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import TypeVar

import psycopg

from sql_env.errors import DataError
from sql_env.server.blocking import fork_safe_lock, may_block, stop_if_abandoned, usable_cores
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres import cluster
from sql_env.server.engines.postgres.cluster import AGENT, Session, UnreachableError
from sql_env.server.engines.postgres.connection import (
    AgentConnection,
    Transaction,
    TransactionResult,
)
from sql_env.server.engines.postgres.copies import Copy
from sql_env.server.engines.postgres.keeper import MOST_CONNECTIONS, POLL_SECONDS, Folder, try_lock
from sql_env.server.engines.postgres.wire import LostError, OutOfMemoryError, is_stopped
from sql_env.server.processes import Places, spare_descriptors

T = TypeVar("T")

MOST_IDLE = 128
MOST_CLUSTERS = 8
"""A process stays in the clusters of this many clocks, beside any with a query under way."""
_BRIEF_QUERIES = min(2 * usable_cores(), 16)
_MOST_LOSSES = 5
_RECOVERY_SECONDS = 120
_SECONDS_BEFORE_ANOTHER_COPY = 0.5


class _CrowdedError(Exception):
    """A query has turned out to be slow, while as many slow ones run as may."""


class _NotBuiltError(Exception):
    """Its argument is a copy. Loading takes long, so no place or lock is held meanwhile."""


class Pool:
    """Call `run`, `as_owner` and `alone` inside `retrying`. Threads may share one."""

    def __init__(self, limits: Limits, now: datetime) -> None:
        self._memory_bytes, self._slow_queries = limits.query_memory_bytes, limits.sandboxes
        self._now = now
        self._brief, self._slow = _places(limits, os.getpid())
        self._users: set[object] = set()
        self._idle: list[tuple[str, AgentConnection]] = []
        self._most_idle = MOST_IDLE
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._folder: Folder | None = None

    def retrying(self, name: str, work: Callable[[], T]) -> T:
        """Return `work()`, once the cluster and its copies are there. `name` is for an error."""
        user = object()
        try:
            self._users.add(user)
            return self._retry(name, work)
        finally:
            self._users.discard(user)

    def leave_if_unused(self) -> bool:
        """Leave the cluster, unless a query is under way. Returns whether it did."""
        if self._users:
            return False
        self.close()
        if self._folder:
            cluster.leave(self._folder)
        return True

    def _retry(self, name: str, work: Callable[[], T]) -> T:
        losses, deadline = 0, None
        while True:
            try:
                try:
                    return work()
                except _NotBuiltError as missing:
                    missing.args[0].build(self._join())
            except (UnreachableError, psycopg.Error, FileNotFoundError) as error:
                may_block()
                losses += isinstance(error, LostError)
                deadline = deadline or time.monotonic() + _RECOVERY_SECONDS
                if not _may_pass(error) or losses >= _MOST_LOSSES or time.monotonic() > deadline:
                    cause = " ".join(str(error).split())
                    raise DataError(f"PostgreSQL failed on {name}: {cause}") from None
                self.close()  # They are lost too, or else they are what fills the cluster.
                stop_if_abandoned()
                time.sleep(10 * POLL_SECONDS)

    def run(self, copy: Copy, job: Transaction) -> TransactionResult:
        """As the agent. A thread costs more than most jobs, so one may start on the event loop."""
        query = object()

        def when_slow() -> None:
            if not self._slow.take(query, self._slow_queries, wait=False):
                raise _CrowdedError
            self._brief.leave(query)

        try:
            if not self._brief.take(query, _BRIEF_QUERIES, wait=False):
                may_block()
                self._brief.take(query, _BRIEF_QUERIES)
            try:
                return self._run(copy, job, when_slow)
            except _CrowdedError:
                self._brief.leave(query)
            self._slow.take(query, self._slow_queries)
            return self._run(copy, job, when_slow)
        finally:
            self._brief.leave(query)
            self._slow.leave(query)

    def as_owner(self, copy: Copy, work: Callable[[Session], T]) -> T:
        """For our own SQL, which reads the catalogue or tidies up."""
        with self._connect(copy, copy.name) as owner:
            return work(owner)

    @contextmanager
    def alone(self, copies: Sequence[Copy]) -> Iterator[Copy]:
        """One of some equal copies, which no one else then uses. A later one is a last resort."""
        may_block()
        started = time.monotonic()
        while True:
            folder = self._folder if self._folder and self._folder.copies.exists() else self._join()
            waited = (time.monotonic() - started) / _SECONDS_BEFORE_ANOTHER_COPY
            for number, copy in enumerate(copies):
                if number <= waited or copy.is_built(folder):
                    with try_lock(folder.copies / f"{copy.name}.in-use") as is_held:
                        if is_held:
                            yield copy
                            return
            stop_if_abandoned()
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Close the idle connections. Those that a fork has inherited are its parent's."""
        with self._lock:
            idle, self._idle = self._idle, []
        for _, connection in idle if os.getpid() == self._process else ():
            connection.close()

    def _run(
        self, copy: Copy, job: Transaction, when_slow: Callable[[], None]
    ) -> TransactionResult:
        if used := self._take(copy.name):
            try:
                return used.run(job, when_slow)
            except OutOfMemoryError:
                pass  # Earlier queries may hold some of it, so only a new connection can tell.
            finally:
                self._put_back(copy.name, used)
        new = AgentConnection(self._connect(copy, AGENT))
        try:
            return new.run(job, when_slow)
        finally:
            self._put_back(copy.name, new)

    def _join(self) -> Folder:
        may_block()
        self._folder = cluster.join(self._memory_bytes, self._now)
        _leave_surplus()
        return self._folder

    def _connect(self, copy: Copy, role: str) -> Session:
        folder = self._join()
        if not copy.is_built(folder):
            raise _NotBuiltError(copy)
        session = cluster.connect(folder, copy.name, role)
        # Half of the cluster's connections are left for the queries that are under way.
        share = MOST_CONNECTIONS // 2 // len({os.getpid(), *folder.client_ids()})
        self._most_idle = min(MOST_IDLE, spare_descriptors(), share)
        return session

    def _take(self, database: str) -> AgentConnection | None:
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position][0] == database:
                    return self._idle.pop(position)[1]
        return None

    def _put_back(self, database: str, connection: AgentConnection) -> None:
        if connection.is_ready:
            for surplus in self._keep(database, connection):
                surplus.close()
            return
        try:
            may_block()
        except BaseException:  # The event loop cannot wait for its end.
            threading.Thread(target=self._recover, args=(database, connection)).start()
            raise
        connection.close()

    def _keep(self, database: str, connection: AgentConnection) -> list[AgentConnection]:
        """Returns those that make room. A database's second goes before another's only one."""
        surplus = []
        with self._lock:
            self._idle.append((database, connection))
            while len(self._idle) > self._most_idle:
                counts = Counter(name for name, _ in self._idle)
                spare = (n for n, (name, _) in enumerate(self._idle) if counts[name] > 1)
                surplus.append(self._idle.pop(next(spare, 0))[1])
        return surplus

    def _recover(self, database: str, connection: AgentConnection) -> None:
        if connection.drain():
            self._put_back(database, connection)
        else:
            connection.close()


def _may_pass(error: Exception) -> bool:
    """Whether the cluster has gone, which is not so if it has answered with an ordinary error."""
    if isinstance(error, psycopg.OperationalError):
        return error.sqlstate is None or is_stopped(error.sqlstate)
    return not isinstance(error, psycopg.Error)


@cache
def _places(limits: Limits, process: int) -> tuple[Places, Places]:
    """Brief queries have places of their own, so that they never wait behind slow ones."""
    return Places(), Places()


# The pool that was used longest ago comes first. A fork cannot share its parent's connections.
_pools: dict[tuple[Limits, datetime, int], Pool] = {}
_pools_lock = fork_safe_lock()


def pool_for(limits: Limits, now: datetime) -> Pool:
    """Return this process's pool for the cluster whose clock stands at `now`."""
    key = limits, now, os.getpid()
    with _pools_lock:
        _pools[key] = _pools.pop(key) if key in _pools else Pool(limits, now)
        return _pools[key]


def _leave_surplus() -> None:
    with _pools_lock:
        recent = {*[*dict.fromkeys(now for _, now, _ in reversed(_pools))][:MOST_CLUSTERS]}
        for key, pool in list(_pools.items()):
            if key[1] not in recent and pool.leave_if_unused():
                del _pools[key]


@atexit.register
def _close_all() -> None:
    for pool in list(_pools.values()):
        pool.close()
