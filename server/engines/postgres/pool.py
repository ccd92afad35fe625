"""This process's connections to its clusters. Work that a cluster's fault stops is retried."""

import atexit
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

import psycopg

from sql_env.errors import DataError
from sql_env.server.blocking import SignalSafeLock, may_block, stop_if_abandoned, usable_cores
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres import cluster
from sql_env.server.engines.postgres.cluster import (
    AGENT,
    POLL_SECONDS,
    ClusterKey,
    Session,
    UnreachableError,
)
from sql_env.server.engines.postgres.connection import (
    AgentConnection,
    Transaction,
    TransactionResult,
)
from sql_env.server.engines.postgres.copies import TRIAL_SECONDS, Copy, Use
from sql_env.server.engines.postgres.keeper import MOST_IDLE, Folder, try_lock
from sql_env.server.engines.postgres.wire import LostError, OutOfMemoryError, is_stopped
from sql_env.server.processes import Slots, spare_descriptors

T = TypeVar("T")
_Address = tuple[ClusterKey, str]
"""A cluster, and the name of one of its databases."""

MOST_CLUSTERS = 8
"""A process stays in this many clusters, beside any in which it has a query under way."""
_BRIEF_QUERIES = min(2 * usable_cores(), 16)
_MOST_LOSSES = 5
_RECOVERY_SECONDS = 120
_SECONDS_BEFORE_ANOTHER_COPY = 0.5
_TIDY_SECONDS = 1.0


class _CrowdedError(Exception):
    """A query has turned out to be slow, and every slot for a slow query is taken."""


class _NotBuiltError(Exception):
    """The copy in its argument must be loaded. That takes long, so no slot or lock may be held."""


class _Pool:
    """Call `run`, `as_owner` and `alone` inside `retrying`. Threads may share the pool."""

    def __init__(self) -> None:
        self._folders: dict[ClusterKey, Folder | None] = {}  # The latest to be used comes last.
        self._idle: list[tuple[_Address, AgentConnection]] = []
        self._most_idle = MOST_IDLE
        self._inherited: list[object] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close)

    def _reset(self) -> None:
        """A fork has none of its parent's queries, and may neither use nor close a connection."""
        self._inherited += self._idle
        self._idle = []
        self._users: dict[object, ClusterKey] = {}
        self._lock = SignalSafeLock()
        self._tidier: threading.Thread | None = None

    def retrying(self, copy: Copy, work: Callable[[], T]) -> T:
        """Return `work()`, once the copy's cluster runs and holds the copies that it needs."""
        user, key = object(), copy.cluster
        try:
            with self._lock:
                self._users[user] = key
                self._folders[key] = self._folders.pop(key, None)
            return self._retry(copy, work)
        finally:
            self._users.pop(user, None)

    def _retry(self, copy: Copy, work: Callable[[], T]) -> T:
        losses, deadline = 0, None
        while True:
            try:
                try:
                    return work()
                except _NotBuiltError as missing:
                    missing.args[0].build(self._join(copy.cluster))
            except (UnreachableError, psycopg.Error, FileNotFoundError) as error:
                may_block()
                losses += isinstance(error, LostError)
                deadline = deadline or time.monotonic() + _RECOVERY_SECONDS
                is_hopeless = losses >= _MOST_LOSSES or time.monotonic() > deadline
                if is_hopeless or not _is_transient(error):
                    cause = " ".join(str(error).split())
                    raise DataError(f"PostgreSQL failed on {copy.origin.name}: {cause}") from None
                self.close(copy.cluster)  # Its idle connections are lost too, or they fill it.
                stop_if_abandoned()
                time.sleep(10 * POLL_SECONDS)

    def run(self, copy: Copy, job: Transaction) -> TransactionResult:
        """Run a job as the agent. A thread costs more than most jobs, so it starts in place."""
        query, most_slow = object(), copy.limits.sandboxes
        brief, slow = _slots(copy.limits)

        def when_slow() -> None:
            if not slow.take(query, most_slow, wait=False):
                raise _CrowdedError
            brief.leave(query)

        try:
            if not brief.take(query, _BRIEF_QUERIES, wait=False):
                may_block()
                brief.take(query, _BRIEF_QUERIES)
            try:
                return self._run(copy, job, when_slow)
            except _CrowdedError:
                brief.leave(query)
            slow.take(query, most_slow)
            return self._run(copy, job, when_slow)
        finally:
            brief.leave(query)
            slow.leave(query)

    def as_owner(self, copy: Copy, work: Callable[[Session], T]) -> T:
        """Run our own SQL, which reads the catalogue or vacuums, as the copy's owner."""
        with self._connect(copy, copy.name) as owner:
            return work(owner)

    @contextmanager
    def alone(self, copies: Sequence[Copy]) -> Iterator[Copy]:
        """Lock one of some equal copies. One that must first be loaded is a last resort."""
        may_block()
        started, key = time.monotonic(), copies[0].cluster
        while True:
            joined = self._folders.get(key)
            folder = joined if joined and joined.copies.exists() else self._join(key)
            waited = (time.monotonic() - started) / _SECONDS_BEFORE_ANOTHER_COPY
            for number, copy in enumerate(copies):
                if copy.is_built(folder) or number <= waited:
                    with try_lock(folder.copies / f"{copy.name}.in-use") as is_held:
                        if is_held:
                            yield copy
                            return
            stop_if_abandoned()
            time.sleep(POLL_SECONDS)

    def close(self, key: ClusterKey | None = None) -> None:
        """Close the idle connections to one cluster, or to all."""
        with self._lock:
            closing = [each for each in self._idle if key in (None, each[0][0])]
            self._idle = [each for each in self._idle if each not in closing]
        for _, connection in closing:
            connection.close()

    def _run(
        self, copy: Copy, job: Transaction, when_slow: Callable[[], None]
    ) -> TransactionResult:
        address = copy.cluster, copy.name
        if used := self._take(address):
            try:
                return used.run(job, when_slow)
            except OutOfMemoryError:
                pass  # Earlier queries may hold some of it, so only a new connection can tell.
            finally:
                self._put_back(address, used)
        new = AgentConnection(self._connect(copy, AGENT))
        try:
            return new.run(job, when_slow)
        finally:
            self._put_back(address, new)

    def _join(self, key: ClusterKey) -> Folder:
        """Join a cluster, and leave those that were used longest ago if there are too many."""
        may_block()
        folder = cluster.join(*key)
        with self._lock:
            self._folders[key] = folder
            for old in list(self._folders)[:-MOST_CLUSTERS]:
                if old not in list(self._users.values()):
                    self.close(old)
                    if left := self._folders.pop(old):
                        cluster.leave(left)
        return folder

    def _connect(self, copy: Copy, role: str) -> Session:
        folder = self._join(copy.cluster)
        if not copy.is_built(folder):
            raise _NotBuiltError(copy)
        session = cluster.connect(folder, copy.name, role)
        self._find_share()
        return session

    def _find_share(self) -> None:
        """Share out the idle connections of the cluster that has the most clients."""
        clients = 1
        for folder in filter(None, list(self._folders.values())):
            with suppress(FileNotFoundError):
                clients = max(clients, len({os.getpid(), *folder.client_ids()}))
        self._most_idle = min(MOST_IDLE // clients, spare_descriptors())

    def _tidy(self) -> None:
        """Give up idle connections as other clients come, or as the making of variants ends."""
        while True:
            time.sleep(_TIDY_SECONDS)
            with suppress(OSError):  # It has no descriptor to spare for now.
                self._find_share()
            with self._lock:
                over = [each for each in self._idle if _has_ended_trials(*each)]
                self._idle = [each for each in self._idle if each not in over]
                closing = [*(connection for _, connection in over), *self._take_surplus()]
                is_last = not self._idle
                self._tidier = None if is_last else self._tidier
            for connection in closing:
                connection.close()
            if is_last:
                return

    def _take(self, address: _Address) -> AgentConnection | None:
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position][0] == address:
                    return self._idle.pop(position)[1]
        return None

    def _put_back(self, address: _Address, connection: AgentConnection) -> None:
        if connection.is_ready:
            with self._lock:
                self._idle.append((address, connection))
                closing = self._take_surplus()
                if self._tidier is None:
                    self._tidier = threading.Thread(target=self._tidy, daemon=True)
                    self._tidier.start()
            for surplus in closing:
                surplus.close()
            return
        try:
            may_block()
        except BaseException:  # The event loop cannot wait for its end.
            threading.Thread(target=self._recover, args=(address, connection)).start()
            raise
        connection.close()

    def _take_surplus(self) -> list[AgentConnection]:
        """Under the lock, take the connections to close: spare ones before any database's last."""
        surplus = []
        while len(self._idle) > self._most_idle:
            counts = Counter(each for each, _ in self._idle)
            spare = (n for n, (each, _) in enumerate(self._idle) if counts[each] > 1)
            surplus.append(self._idle.pop(next(spare, 0))[1])
        return surplus

    def _recover(self, address: _Address, connection: AgentConnection) -> None:
        if connection.drain():
            self._put_back(address, connection)
        else:
            connection.close()


def _has_ended_trials(address: _Address, connection: AgentConnection) -> bool:
    is_trial = address[1].startswith(Use.TRIAL.value)
    return is_trial and connection.idle_seconds > TRIAL_SECONDS / 2


def _is_transient(error: Exception) -> bool:
    """Tell a cluster that has gone from one that has answered with an ordinary error."""
    if isinstance(error, psycopg.OperationalError):
        return error.sqlstate is None or is_stopped(error.sqlstate)
    return not isinstance(error, psycopg.Error)


@cache
def _slots(limits: Limits) -> tuple[Slots, Slots]:
    """Brief queries have slots of their own, so that they never wait behind slow ones."""
    return Slots(), Slots()


POOL = _Pool()
