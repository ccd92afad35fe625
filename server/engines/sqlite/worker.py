"""The sandbox process: it runs one query at a time, and the kernel ends it if one runs too long."""

import ctypes
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import cast

import apsw

from sql_env.errors import DataError
from sql_env.server.child import serve
from sql_env.server.engines.contract import Source
from sql_env.server.engines.limits import Budget, Limits
from sql_env.server.engines.result import Changes, Excerpt, QueryError, Result, Row, row_bytes
from sql_env.server.engines.sqlite.connection import StoppedAt, connect
from sql_env.server.engines.sqlite.dry_run import DryRun
from sql_env.server.engines.sqlite.statement import (
    RANDOM_FUNCTIONS,
    failure_of,
    refusal,
    run_statement,
)

_CHECK_EVERY = 10_000
_SORT_SECONDS_PER_STEP = 1e-6  # A sort is one step, however many rows the steps before it gave it.
_MOST_COUNTED_CELLS = 3_000_000  # A gold's result may have no end.
_MAX_PATTERN_BYTES = 1000  # LIKE costs its pattern's length times its text's
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, slots=True)
class SandboxJob:
    """One query, or one write, for a sandbox to run."""

    source: Source
    sql: str
    limits: Limits
    budget: Budget
    now: datetime
    stall_seconds: float
    """The most CPU time between two progress checks. More means one function call is stuck."""
    excerpt: Excerpt | None = None
    digest: Callable[[Result], str] | None = None
    """What to send back in place of the result."""
    writes: bool = False
    parent: int = field(default_factory=os.getpid)


class _Callbacks:
    """SQLite's callbacks for one job."""

    def __init__(self, job: SandboxJob) -> None:
        self._job = job
        self._start = time.process_time()
        self.steps = 0
        self.failure: QueryError | None = None
        self._arm()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._start

    def _arm(self) -> None:
        """SIGPROF has no handler here, so it ends the process wherever SQLite is."""
        stall = self._job.stall_seconds + _SORT_SECONDS_PER_STEP * self.steps
        left = min(stall, self._job.budget.seconds - self.seconds)
        if left <= 0:  # A timer that is set again within each of the kernel's ticks never fires.
            signal.raise_signal(signal.SIGPROF)
        signal.setitimer(signal.ITIMER_PROF, left)

    def authorize(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        reason = refusal(action, first, second)
        if reason is None or (self._job.budget.trusted and second in RANDOM_FUNCTIONS):
            return apsw.SQLITE_OK
        self.failure = QueryError("forbidden", reason)
        return apsw.SQLITE_DENY

    def progress(self) -> bool:
        if os.getppid() != self._job.parent:
            os._exit(0)  # The server was killed.
        self._arm()
        self.steps += _CHECK_EVERY
        if self.steps > self._job.budget.steps:
            message = "The query does too much work. Look for a missing join condition."
            advice = self._job.budget.advice("vm_steps", "cpu_seconds")
            self.failure = QueryError("limit", message + advice)
        return self.failure is not None


def _reply_to(job: SandboxJob) -> Result | Changes | str | Exception:
    try:
        return job.digest(cast(Result, _run(job))) if job.digest else _run(job)
    except (QueryError, DataError) as error:
        return error


def _run(job: SandboxJob) -> Result | Changes:
    left_out = 0

    def fetch(rows: Iterator[Row], width: int) -> list[Row]:
        nonlocal left_out
        allowed = _within_limits(rows, job)
        kept, left_out = job.excerpt.take(allowed, width) if job.excerpt else (list(allowed), 0)
        return kept

    with closing(_open(job)) as connection, StoppedAt(job.now):
        callbacks = _Callbacks(job)
        connection.authorizer = callbacks.authorize
        connection.set_progress_handler(callbacks.progress, _CHECK_EVERY)
        try:
            if job.writes:
                changes = DryRun(connection, job.limits).run(job.sql)
                return Changes(changes.tables, callbacks.steps, callbacks.seconds)
            result = run_statement(connection, job.sql, fetch)
            return Result(result.columns, result.rows, callbacks.steps, callbacks.seconds, left_out)
        except (MemoryError, apsw.NoMemError):
            advice = job.budget.advice("query_memory_bytes")
            raise QueryError("limit", f"The query needs too much memory.{advice}") from None
        except apsw.TooBigError as error:
            advice = job.budget.advice("max_value_bytes")
            raise QueryError("limit", f"{failure_of(error)}{advice}") from None
        except apsw.ConstraintError as error:  # Naming a broken key may have used up the budget.
            raise failure_of(error) from None
        except (apsw.Error, ValueError) as error:
            raise callbacks.failure or failure_of(error) from None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _open(job: SandboxJob) -> apsw.Connection:
    connection = connect(job.source, writes=job.writes)
    connection.execute(f"PRAGMA hard_heap_limit = {job.limits.query_memory_bytes}").fetchall()
    if job.budget.trusted:
        seeded = random.Random(0)
        connection.create_scalar_function("random", lambda *_: seeded.getrandbits(64) - 2**63, 0)
        connection.create_scalar_function(
            "randomblob", lambda *n: seeded.randbytes(int(str(n[0]))), 1
        )
    connection.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
    connection.limit(apsw.SQLITE_LIMIT_LENGTH, job.limits.max_value_bytes)
    connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, _MAX_PATTERN_BYTES)
    return connection


def _within_limits(rows: Iterator[Row], job: SandboxJob) -> Iterator[Row]:
    limits = job.limits
    size = 0
    for count, row in enumerate(rows, 1):
        size += row_bytes(row)
        if count > limits.max_result_rows or size > limits.max_result_bytes:
            raise QueryError("limit", _too_large(job, count, size, rows))
        yield row


def _too_large(job: SandboxJob, count: int, size: int, rest: Iterator[Row]) -> str:
    """A gold's result is read to its end, to say what would admit it."""
    limits = job.limits
    if count > limits.max_result_rows:
        message = f"The result has more than {limits.max_result_rows:,} rows."
    else:
        message = f"The result is over {limits.max_result_bytes:,} bytes."
    if not job.budget.trusted:
        return message
    for row in islice(rest, _MOST_COUNTED_CELLS // (size // count // 8)):
        count, size = count + 1, size + row_bytes(row)
    if next(rest, None):
        return message + job.budget.advice("max_result_rows", "max_result_bytes")
    needs = [f"SQL_ENV_MAX_RESULT_ROWS={count}"] * (count > limits.max_result_rows)
    needs += [f"SQL_ENV_MAX_RESULT_BYTES={size}"] * (size > limits.max_result_bytes)
    return f"{message} To admit it, set {' and '.join(needs)}."


if __name__ == "__main__":
    if sys.platform == "linux":
        # A sandbox that is paused when its parent is killed must wake up, to notice that and end.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    serve(_reply_to)
