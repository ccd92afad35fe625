"""The quick path: small queries run in this process, on connections that are kept open.

Nothing can stop SQLite inside one function call or while it compiles. So this path takes only work
that is sure to be brief, and declines the rest, which then runs in a sandbox. Its limits are all
far below the real ones, so the path that a query takes never changes its result.
"""

import os
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import apsw

from sql_env.server.blocking import SignalSafeLock
from sql_env.server.engines.contract import Source
from sql_env.server.engines.limits import Budget, Limits
from sql_env.server.engines.result import Changes, QueryError, Result, Row
from sql_env.server.engines.sqlite.connection import (
    DATE_FUNCTIONS,
    SwappableDatabaseFile,
    connect,
    image_of,
)
from sql_env.server.engines.sqlite.dry_run import DryRun
from sql_env.server.engines.sqlite.statement import failure_of, refusal, run_statement
from sql_env.server.processes import spare_descriptors

MAX_STEPS = 400_000
MAX_DATABASE_BYTES = 32_000_000  # count(*) is one step, however large its table is.
_MAX_SECONDS = 0.005
_SECONDS_BETWEEN_READINGS = 0.0005
_MAX_VALUE_BYTES = 4096
_MAX_PATTERN_BYTES = 64
_MAX_SQL_CHARS = 2000
_MAX_EXPANDED_CHARS = 400_000
_CHECK_EVERY = 1000
_KEPT_DECLINED = 128
_KEPT_IMAGES, _KEPT_IMAGE_BYTES = 4096, 32_000

# Each of these takes time in proportion to its input, given the limits above.
_BRIEF_FUNCTIONS = frozenset(DATE_FUNCTIONS) | frozenset(
    re.split(
        r"\s+",
        """count sum total avg min max group_concat string_agg abs round sign ceil ceiling floor
        sqrt pow power mod exp ln log coalesce ifnull nullif iif typeof length lower upper substr
        substring concat unicode like glob row_number rank dense_rank percent_rank cume_dist ntile
        lag lead first_value last_value nth_value hex
        current_date current_time current_timestamp""",
    )
)
_NAME_OR_QUOTE = re.compile(r"""[\w$\x80-\U0010ffff]+|["'`\[*]""")

_images: dict[bytes, bytes] = {}


class Connections:
    """A cache of open connections, one for each owner. A thread takes one out to use it."""

    def __init__(self, capacity: int, *, swaps: bool = False) -> None:
        """With `swaps`, an owner has many images with one schema, which share a connection."""
        self._capacity, self._swaps = capacity, swaps
        self._declined: set[int] = set()
        """The hashes of work that is about to start again in a thread, and need not be tried."""
        self._clear()
        os.register_at_fork(after_in_child=self._clear)

    def _clear(self) -> None:
        self._idle: OrderedDict[object, _QuickConnection] = OrderedDict()
        self._lock = SignalSafeLock()

    def run(
        self, owner: object, source: Source, sql: str, limits: Limits, budget: Budget, writes: bool
    ) -> Result | Changes | None:
        """Return what a query gives or a write changes, or None if it needs a sandbox."""
        if self._declined and (work := hash((sql, source))) in self._declined:
            self._declined.discard(work)
            return None
        owner = (owner, writes) if writes else owner
        image = _unpacked(source) if self._swaps and isinstance(source, bytes) else b""
        with self._lock:
            connection = self._idle.pop(owner, None)
        if connection is None:
            self._make_room(source)
            connection = _QuickConnection(
                SwappableDatabaseFile(image) if image else source, limits, writes
            )
        elif connection.file:
            connection.file.image = image
        try:
            if (outcome := connection.run(sql, budget)) is None:
                self._declined = {*list(self._declined)[:_KEPT_DECLINED], hash((sql, source))}
            return outcome
        finally:
            with self._lock:
                if self._idle.setdefault(owner, connection) is not connection:
                    connection.close()

    def _make_room(self, source: Source) -> None:
        room = self._capacity
        if not isinstance(source, bytes):
            room = min(room, spare_descriptors())
        with self._lock:
            while len(self._idle) >= room:
                self._idle.popitem(last=False)[1].close()


@lru_cache(maxsize=1)  # A query is asked about again for each hidden variant.
def compiles_briefly(sql: str) -> bool:
    """Say whether SQLite is sure to compile a text quickly.

    SQLite copies a subquery for each use of its name, so nesting can multiply a short text.
    """
    if len(sql) > _MAX_SQL_CHARS:
        return False
    text = sql.lower()
    nesting = text.count("select") + text.count("values") - 1
    if nesting < 1 or len(text) ** (nesting + 1) <= _MAX_EXPANDED_CHARS:
        return True
    uses = max(Counter(_NAME_OR_QUOTE.findall(text)).values())
    return len(text) * uses**nesting <= _MAX_EXPANDED_CHARS


class _Callbacks:
    """SQLite's callbacks for one connection, and what they saw of the current query."""

    __slots__ = ("deadline", "declined", "next_reading", "refused", "steps_left")

    def __init__(self) -> None:
        self.start(MAX_STEPS)

    def start(self, steps: int) -> None:
        self.steps_left = steps
        self.deadline, self.next_reading = 0.0, time.monotonic() + _SECONDS_BETWEEN_READINGS
        self.declined = False
        self.refused: str | None = None

    def authorize(
        self, action: int, first: str | None, second: str | None, schema: object, view: object
    ) -> int:
        if action == apsw.SQLITE_READ:
            return apsw.SQLITE_OK  # Most requests are these, one for each mention of a column.
        # The function of a column's DEFAULT is named as the schema spells it.
        if action == apsw.SQLITE_FUNCTION and str(second).lower() not in _BRIEF_FUNCTIONS:
            self.declined = True
            return apsw.SQLITE_DENY
        if action == apsw.SQLITE_PRAGMA and (first or "").lower() == "data_version":
            self.declined = True  # It would count the variants that this connection has read.
            return apsw.SQLITE_DENY
        if reason := refusal(action, first, second):
            self.refused = reason
            return apsw.SQLITE_DENY
        return apsw.SQLITE_OK

    def progress(self) -> bool:
        self.steps_left -= _CHECK_EVERY
        self.declined = self.steps_left <= 0
        # Reading the CPU's clock costs a system call, so most queries end before it is read.
        if (now := time.monotonic()) > self.next_reading:
            self.next_reading, spent = now + _SECONDS_BETWEEN_READINGS, time.thread_time()
            self.deadline = self.deadline or spent + _MAX_SECONDS
            self.declined |= spent > self.deadline
        return self.declined


class _QuickConnection:
    """One open connection, under the quick path's limits."""

    def __init__(
        self, source: Source | SwappableDatabaseFile, limits: Limits, writes: bool
    ) -> None:
        self.file = source if isinstance(source, SwappableDatabaseFile) else None
        self._limits = limits
        self._callbacks = _Callbacks()
        self._connection = connection = connect(source, cached_statements=4, writes=writes)
        connection.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, min(_MAX_VALUE_BYTES, limits.max_value_bytes))
        connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, _MAX_PATTERN_BYTES)
        connection.authorizer = self._callbacks.authorize
        connection.set_progress_handler(self._callbacks.progress, _CHECK_EVERY)
        self._dry_run = DryRun(connection, limits) if writes else None

    def close(self) -> None:
        """A connection refers to itself, so a dropped one would wait for a full collection."""
        self._connection.close()

    def run(self, sql: str, budget: Budget) -> Result | Changes | None:
        callbacks = self._callbacks
        callbacks.start(min(MAX_STEPS, budget.steps // 2))
        try:
            if self._dry_run:
                return self._dry_run.run(sql)
            result = run_statement(self._connection, sql, self._fetch)
        except (apsw.Error, UnicodeError) as error:
            if callbacks.declined:
                return None
            if callbacks.refused:
                raise QueryError("forbidden", callbacks.refused) from None
            failure = failure_of(error)
            if isinstance(failure, QueryError) and failure.kind == "limit":
                return None
            raise failure from None
        return None if callbacks.declined else result

    def _fetch(self, rows: Iterator[Row], width: int) -> list[Row]:
        surely_fit = self._limits.max_result_bytes // (width * _MAX_VALUE_BYTES)
        most = min(self._limits.max_result_rows, surely_fit)
        taken = list(islice(rows, most + 1))
        self._callbacks.declined = len(taken) > most
        return taken


def _unpacked(source: bytes) -> bytes:
    """Unpacking a variant takes longer than a query of it does, so the latest small ones stay."""
    image = _images.get(source)
    if image is None:
        image = image_of(source)
        if len(_images) >= _KEPT_IMAGES:
            _images.clear()
        if image is not source and len(image) <= _KEPT_IMAGE_BYTES:
            _images[source] = image
    return image
