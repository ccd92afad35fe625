"""Runs an agent's SQL on one connection, within its limits.

Commands go in one pipeline, by the extended protocol, in which a text can hold only one statement.
Rows come back one at a time, so a result that is too large is never held.
"""

import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import psycopg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from sql_env.server.blocking import may_block, stop_if_abandoned
from sql_env.server.engines.limits import Budget, Limits, count_timeout
from sql_env.server.engines.postgres.cluster import Session, UnreachableError
from sql_env.server.engines.postgres.keeper import IDLE_BACKEND_BYTES, cpu_seconds, end_backend
from sql_env.server.engines.postgres.wire import LostError, decoder_of, failure_of
from sql_env.server.engines.postgres.writes import ChangeCollector
from sql_env.server.engines.result import Excerpt, QueryError, Result, Row, row_bytes

_LOOP_SECONDS = 0.004
_SLOW_SECONDS = 0.05
_ROW, _ROWS_END = ExecStatus.SINGLE_TUPLE.value, ExecStatus.TUPLES_OK.value
_FAILED, _SYNC = ExecStatus.FATAL_ERROR.value, ExecStatus.PIPELINE_SYNC.value


@dataclass(frozen=True, slots=True)
class Transaction:
    """Commands that run as one transaction, which is then rolled back."""

    commands: Sequence[bytes]
    limits: Limits
    budget: Budget
    excerpt: Excerpt | None = None
    plans_kept: int = 0
    """If above 0, the last command is planned once, and this many such plans are kept."""
    collector: ChangeCollector | None = None
    """If the job writes, this is told of each row."""


class TransactionResult(NamedTuple):
    """The result of each command that gives rows, and the CPU time, if the job was slow."""

    results: list[Result]
    seconds: float


class AgentConnection:
    """A connection for one thread at a time. Close it unless `is_ready` holds after a job."""

    def __init__(self, session: Session) -> None:
        self._session, self._link = session, session.pgconn
        self._plans: dict[bytes, bytes] = {}
        self._plan_count = 0
        self._notice_failure: QueryError | None = None
        self.is_ready = True
        self._started = time.monotonic()
        try:
            self._backend = psutil.Process(self._link.backend_pid)
        except psutil.NoSuchProcess:
            session.close()
            raise UnreachableError("the connection was lost") from None
        self._link.nonblocking = 1
        self._link.enter_pipeline_mode()
        self._link.notice_handler = self._on_notice
        self._socket = select.poll()
        self._socket.register(self._link.socket, select.POLLIN)

    @property
    def idle_seconds(self) -> float:
        """The time since its last job began."""
        return time.monotonic() - self._started

    def close(self) -> None:
        self._session.close()
        if not self.is_ready:
            end_backend(self._backend)

    def run(self, job: Transaction, when_slow: Callable[[], None]) -> TransactionResult:
        """Run a job, and call `when_slow` if it is not brief. Raises QueryError or LostError."""
        self.is_ready = False
        if job.collector:
            job.collector.begin()
        self._job, self._when_slow = job, when_slow
        self._started = time.monotonic()
        self._next_look = self._started + _SLOW_SECONDS
        self._cpu_before: float | None = None
        self._seconds = 0.0
        try:
            outcome = self._receive(self._send(job))
            is_lean = time.monotonic() < self._started + _LOOP_SECONDS or self._is_lean()
        except (psycopg.OperationalError, psutil.NoSuchProcess) as error:
            raise LostError(str(error)) from None
        except UnicodeDecodeError:
            raise QueryError("sql", "A value in the result is not valid UTF-8.") from None
        if isinstance(outcome, Exception):
            self._plans.pop(job.commands[-1], None)  # It may have failed to be planned.
            self.is_ready = is_lean and isinstance(outcome, QueryError) and outcome.kind != "limit"
            raise outcome
        self.is_ready = is_lean
        return TransactionResult(outcome, self._seconds)

    def _is_lean(self) -> bool:
        """A query can leave memory taken, as in the cache of regular expressions."""
        return self._backend.memory_info().data < IDLE_BACKEND_BYTES

    def drain(self) -> bool:
        """Wait briefly for an abandoned job to end, and say whether it did so without error."""

        def give_up() -> None:
            raise TimeoutError

        self._when_slow = give_up
        self._plans.pop(self._job.commands[-1], None)
        with suppress(TimeoutError, QueryError, UnreachableError, psycopg.Error):
            while (reply := self._reply()).status not in (_SYNC, _FAILED):
                pass
            self.is_ready = reply.status == _SYNC
        return self.is_ready

    def _send(self, job: Transaction) -> list[bool]:
        """Send a job, and say for each command that was sent whether it may give rows."""
        link, commands = self._link, list(job.commands)
        query = commands.pop() if job.plans_kept else None
        if query and query not in self._plans and self._plan_count >= job.plans_kept:
            commands.insert(0, b"DEALLOCATE ALL")
            self._plans, self._plan_count = {}, 0
        for command in commands:
            link.send_query_params(command, None)
        sent = [True] * len(commands)
        if query:
            if query not in self._plans:
                self._plan_count += 1
                self._plans[query] = b"%d" % self._plan_count
                link.send_prepare(self._plans[query], query)
                sent.append(False)
            link.send_query_prepared(self._plans[query], None)
            sent.append(True)
        link.send_query_params(b"ROLLBACK", None)
        link.pipeline_sync()
        while link.flush():
            self._wait(_LOOP_SECONDS / 4)
        return [*sent, False]

    def _receive(self, sent: list[bool]) -> list[Result] | Exception:
        link, results = self._link, []
        for may_give_rows in sent:
            if may_give_rows:
                link.set_single_row_mode()
            reply = self._reply()
            if reply.status in (_ROW, _ROWS_END):
                result, reply = self._result(reply)
                results.append(result)
            if reply.status == _FAILED:
                failure = failure_of(reply, self._job.budget)
                while isinstance(failure, QueryError) and self._reply().status != _SYNC:
                    pass
                return failure
            link.get_result()  # The None that ends each command's replies.
        return results if (reply := self._reply()).status == _SYNC else LostError(reply)

    def _result(self, first: PGresult) -> tuple[Result, PGresult]:
        """Read a command's rows, and the reply that follows them."""
        job, width, last = self._job, first.nfields, first
        limits, positions = job.limits, range(width)
        decoders = list(enumerate([decoder_of(first.ftype(at)) for at in positions]))

        def rows() -> Iterator[Row]:
            nonlocal last
            count = size = 0
            while last.status == _ROW:
                cell = last.get_value
                row = tuple([None if (v := cell(0, at)) is None else to(v) for at, to in decoders])
                count, size = count + 1, size + (own := row_bytes(row))
                is_near = count > limits.max_result_rows or size > limits.max_result_bytes
                if is_near or own > limits.max_value_bytes:
                    _check_size(job, row, count, size)
                yield row
                last = self._reply()

        kept, left_out = job.excerpt.take(rows(), width or 1) if job.excerpt else (list(rows()), 0)
        columns = tuple([(first.fname(at) or b"").decode() for at in positions])
        return Result(columns, kept, seconds=self._seconds, left_out=left_out), last

    def _reply(self) -> PGresult:
        link = self._link
        for _ in range(2):  # One None may stand between two commands' replies.
            while link.is_busy() and not self._notice_failure:
                self._wait(_LOOP_SECONDS)
            if self._notice_failure:
                raise self._notice_failure
            if (reply := link.get_result()) is not None:
                return reply
        raise LostError("the connection was lost")

    def _wait(self, seconds: float) -> None:
        if self._socket.poll(seconds * 1000):
            self._link.consume_input()
        if (now := time.monotonic()) > self._started + _LOOP_SECONDS:
            may_block()
        if now > self._next_look:
            self._next_look = now + _SLOW_SECONDS
            self._look_at_clock()

    def _look_at_clock(self) -> None:
        """Check the CPU time. Counting starts at the first look, which spares a brief query."""
        stop_if_abandoned()
        if self._cpu_before is None:
            self._when_slow()
            self._cpu_before = cpu_seconds(self._backend)
        self._seconds = cpu_seconds(self._backend) - self._cpu_before
        if self._seconds > self._job.budget.seconds:
            count_timeout()
            advice = self._job.budget.advice("cpu_seconds")
            raise QueryError("limit", f"The query takes too long.{advice}")

    def _on_notice(self, notice: PGresult) -> None:
        """libpq calls this, and would lose what it raised."""
        try:
            if not self.is_ready and self._job.collector and not self._notice_failure:
                self._job.collector.note(notice)
        except QueryError as error:
            self._notice_failure = error


def _check_size(job: Transaction, row: Row, count: int, size: int) -> None:
    limits = job.limits
    longest = max((len(cell) for cell in row if isinstance(cell, str | bytes)), default=0)
    for found, limit, message in (
        (longest, "max_value_bytes", "A value is too large: it is over {:,} bytes."),
        (count, "max_result_rows", "The result has more than {:,} rows."),
        (size, "max_result_bytes", "The result is over {:,} bytes."),
    ):
        if found > (most := getattr(limits, limit)):
            raise QueryError("limit", message.format(most) + job.budget.advice(limit))
