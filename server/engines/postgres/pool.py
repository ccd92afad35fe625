"""This process's connections to the cluster. What a fault of the cluster stops is done again."""

import atexit
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import psycopg

from sql_env.errors import DataError
from sql_env.server.blocking import may_block, stop_if_abandoned, usable_cores
from sql_env.server.engines.descriptors import spare_descriptors
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.places import Places
from sql_env.server.engines.postgres import cluster
from sql_env.server.engines.postgres.cluster import AGENT, Session, UnreachableError
from sql_env.server.engines.postgres.connection import Connection, Job
from sql_env.server.engines.postgres.copies import Copy
from sql_env.server.engines.postgres.folder import Folder
from sql_env.server.engines.postgres.locks import POLL_SECONDS, try_lock
from sql_env.server.engines.result import Result

T = TypeVar("T")

MOST_IDLE = 128
_BRIEF_QUERIES = min(2 * usable_cores(), 16)
_MOST_LOSSES = 5
_RECOVERY_SECONDS = 120
_SECONDS_BEFORE_ANOTHER_COPY = 0.5


class _CrowdedError(Exception):
    """A query has turned out to be slow, while as many slow ones run as may."""


class _NotBuiltError(Exception):
    """Loading takes long, so it is done without a place among the queries."""


class Pool:
    """Brief queries have places of their own, so that they never wait behind slow ones."""

    def __init__(self, limits: Limits) -> None:
        self._memory_bytes, self._slow_queries = limits.query_memory_bytes, limits.sandboxes
        self._brief, self._slow = Places(), Places()
        self._idle: list[tuple[str, Connection]] = []
        self._most_idle = min(MOST_IDLE, spare_descriptors())
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._folder: Folder | None = None
        atexit.register(self.close)

    def run(self, copy: Copy, job: Callable[[], Job]) -> list[Result]:
        """Run a job as the agent. It is made anew for each try.

        A thread costs more than most queries do, so one is first tried on the event loop.
        """
        query = object()

        def when_slow() -> None:
            if not self._slow.take(query, self._slow_queries, wait=False):
                raise _CrowdedError
            self._brief.leave(query)

        def attempt(losses: list[Exception]) -> list[Result]:
            try:
                if not self._brief.take(query, _BRIEF_QUERIES, wait=False):
                    may_block()
                    self._brief.take(query, _BRIEF_QUERIES)
                try:
                    return self._run(copy, job(), when_slow, losses)
                except _CrowdedError:
                    self._brief.leave(query)
                self._slow.take(query, self._slow_queries)
                return self._run(copy, job(), when_slow, losses)
            finally:
                self._brief.leave(query)
                self._slow.leave(query)

        return self._retrying(copy, attempt)

    def as_owner(self, copy: Copy, work: Callable[[Session], T]) -> T:
        """For our own SQL, which reads the catalogue."""

        def attempt(_: object) -> T:
            with self._connect(copy, copy.name) as owner:
                return work(owner)

        return self._retrying(copy, attempt)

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

    def _retrying(self, copy: Copy, attempt: Callable[[list[Exception]], T]) -> T:
        losses: list[Exception] = []
        deadline = None
        while True:
            try:
                try:
                    return attempt(losses)
                except _NotBuiltError:
                    copy.build(self._join())
            except (UnreachableError, psycopg.Error, FileNotFoundError) as error:
                may_block()
                deadline = deadline or time.monotonic() + _RECOVERY_SECONDS
                if (
                    not _may_pass(error)
                    or len(losses) >= _MOST_LOSSES
                    or time.monotonic() > deadline
                ):
                    cause = " ".join(str(error).split())
                    raise DataError(f"PostgreSQL failed on {copy.origin.name}: {cause}") from None
                self.close()  # They are lost too, or else they are what fills the cluster.
                stop_if_abandoned()
                time.sleep(10 * POLL_SECONDS)

    def _run(
        self, copy: Copy, job: Job, when_slow: Callable[[], None], losses: list[Exception]
    ) -> list[Result]:
        connection = self._take(copy.name) or Connection(self._connect(copy, AGENT))
        try:
            return connection.run(job, when_slow)
        except UnreachableError as error:
            losses.append(error)
            raise
        finally:
            self._put_back(copy.name, connection)

    def _join(self) -> Folder:
        may_block()
        self._folder = cluster.join(self._memory_bytes)
        return self._folder

    def _connect(self, copy: Copy, role: str) -> Session:
        folder = self._join()
        if not copy.is_built(folder):
            raise _NotBuiltError
        return cluster.connect(folder, copy.name, role)

    def _take(self, database: str) -> Connection | None:
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position][0] == database:
                    return self._idle.pop(position)[1]
        return None

    def _put_back(self, database: str, connection: Connection) -> None:
        if connection.is_ready:
            with self._lock:
                self._idle.append((database, connection))
                if len(self._idle) <= self._most_idle:
                    return
                # A database's second connection goes before another's only one.
                counts = Counter(name for name, _ in self._idle)
                spare = (n for n, (name, _) in enumerate(self._idle) if counts[name] > 1)
                _, connection = self._idle.pop(next(spare, 0))
            connection.close()
            return
        try:
            may_block()
        except BaseException:  # The event loop cannot wait for its end.
            threading.Thread(target=self._recover, args=(database, connection)).start()
            raise
        connection.close()

    def _recover(self, database: str, connection: Connection) -> None:
        if connection.drain():
            self._put_back(database, connection)
        else:
            connection.close()


def _may_pass(error: Exception) -> bool:
    """Whether the cluster has gone, which is not so if it has answered with an ordinary error."""
    if isinstance(error, psycopg.Error):
        code = error.sqlstate or "57"
        return isinstance(error, psycopg.OperationalError) and code.startswith("57")
    return True


@cache
def _pool(limits: Limits, process: int) -> Pool:
    return Pool(limits)


def pool_for(limits: Limits) -> Pool:
    """A fork cannot share its parent's connections."""
    return _pool(limits, os.getpid())
