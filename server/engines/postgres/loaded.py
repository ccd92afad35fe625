"""One origin in the cluster: which of its copies runs what."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from psycopg import errors

from sql_env.server.blocking import may_block
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.excerpt import Excerpt
from sql_env.server.engines.limits import Budget, Limits
from sql_env.server.engines.postgres import mirror, stage
from sql_env.server.engines.postgres.admission import as_query, as_writes
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.connection import Job, Outcome
from sql_env.server.engines.postgres.copies import Copy, Use
from sql_env.server.engines.postgres.failures import ServerQueryError
from sql_env.server.engines.postgres.origin import Origin
from sql_env.server.engines.postgres.pool import Pool, pool_for
from sql_env.server.engines.postgres.rehearsal import Rehearsal
from sql_env.server.engines.postgres.relations import Relation, read_relations
from sql_env.server.engines.result import QueryError, Result

T = TypeVar("T")
HeldRows = Mapping[str, str]
"""A variant: for every table, by its name in lower case, its rows as the text of an array."""

_COPIES_FOR_WRITES = 4
_SECONDS_BEFORE_TIDYING = 0.5
_ROWS_BEFORE_TIDYING = 200
# What a view of the mirror raises if its setting has never been set, or is not set now.
_NOT_GIVEN = (errors.UndefinedObject.sqlstate, errors.InvalidTextRepresentation.sqlstate)


class Loaded:
    """It is shared by a database, its variants and its scratch copies. Threads may share one."""

    def __init__(self, origin: Origin, limits: Limits, now: datetime) -> None:
        self.origin, self.limits, self.now = origin, limits, now
        self._copies: dict[Use, list[Copy]] = {}
        self._surveyed: tuple[list[Relation], bool] | None = None
        self._wear = defaultdict[str, float](float)

    @property
    def _pool(self) -> Pool:
        return pool_for(self.limits, self.now)

    @property
    def relations(self) -> list[Relation]:
        return self._survey()[0]

    def inspect(self, work: Callable[[Session], T]) -> T:
        """Run our own SQL as the owner of the real rows."""
        pool, copy = self._pool, self._copies_for(Use.READ)[0]
        return pool.retrying(self.origin.name, lambda: pool.as_owner(copy, work))

    def query(
        self,
        sql: str,
        rows: HeldRows | None,
        limits: Limits,
        budget: Budget,
        excerpt: Excerpt | None = None,
        plans_kept: int = 1,
    ) -> Result:
        """On a variant's rows, or else on the real ones."""
        job = Job([as_query(sql)], limits, budget, excerpt)
        if rows is None:
            outcome = self._shared(Use.READ, job)
        elif self._survey()[1]:
            outcome = self._mirrored(sql, rows, replace(job, plans_kept=plans_kept))
        else:
            commands = [stage.REWIND, b"SET transaction_read_only = on", *job.commands]
            outcome = self._staged(rows, replace(job, commands=commands))
        if not outcome.results[-1].columns:
            raise QueryError("sql", "The query gives no columns: name some after SELECT.")
        return outcome.results[-1]

    def write(self, sql: str, rows: HeldRows | None, limits: Limits, budget: Budget) -> Changes:
        """As `query`."""
        statements, rehearsal = as_writes(sql), Rehearsal(self.relations, limits)
        commands = [
            stage.REWIND,
            b"DISCARD SEQUENCES",
            *statements,
            b"SET CONSTRAINTS ALL IMMEDIATE",
        ]
        job = Job(commands, limits, budget, Excerpt(1, 0), rehearsal=rehearsal)
        return rehearsal.changes(self._staged(rows, job).seconds)

    def hold(self, rows: HeldRows) -> dict[str, list[str]]:
        """Of each table's rows, those that its constraints allow, as PostgreSQL writes them."""
        names = _filled(rows)
        job = Job([], Limits(), Budget(0, self.limits.cpu_seconds))
        results = self._staged(rows, job).results[-len(names) :] if names else []
        return {
            name: [str(text) for (text,) in result.rows]
            for name, result in zip(names, results, strict=True)
        }

    def _copies_for(self, use: Use) -> list[Copy]:
        """Their names follow from the content, so every process finds the same ones."""
        if not self._copies:
            may_block()
            name = hashlib.sha256(self.origin.fingerprint().encode()).hexdigest()[:20]
            numbers = range(_COPIES_FOR_WRITES)
            self._copies = {
                each: [Copy(self.origin, each, f"{each.value}{n}_{name}") for n in numbers]
                for each in Use
            }
        return self._copies[use]

    def _survey(self) -> tuple[list[Relation], bool]:
        """The tables and views, and whether a mirror can stand for them."""
        if self._surveyed is None:
            self._surveyed = self.inspect(lambda s: (read_relations(s), mirror.would_be_true(s)))
        return self._surveyed

    def _shared(self, use: Use, job: Job) -> Outcome:
        pool, copy = self._pool, self._copies_for(use)[0]
        return pool.retrying(self.origin.name, lambda: pool.run(copy, job))

    def _mirrored(self, sql: str, rows: HeldRows, job: Job) -> Outcome:
        def given(tables: Sequence[str]) -> Outcome:
            commands = [*(mirror.giving(name, rows[name]) for name in tables), *job.commands]
            return self._shared(Use.MIRROR, replace(job, commands=commands))

        # Most queries name every table that they read, and the others need not be sent.
        text = sql.lower()
        named = [name for name in rows if name in text]
        try:
            return given(named)
        except ServerQueryError as error:
            if error.code not in _NOT_GIVEN or len(named) == len(rows):
                raise
        return given(list(rows))

    def _staged(self, rows: HeldRows | None, job: Job) -> Outcome:
        """Run a job in a copy that it has to itself, once that holds a variant's rows.

        A job with no commands gives the rows that are held.
        """
        pool, given = self._pool, rows or {}
        copies = self._copies_for(Use.WRITE if rows is None else Use.BLANK)

        def loading(*, is_clear: bool) -> Job:
            holds = (
                stage.holding(name, given[name], is_clear=is_clear, shows=not job.commands)
                for name in _filled(given)
            )
            return replace(job, commands=[*stage.CLEAR * is_clear, *holds, *job.commands])

        def work() -> Outcome:
            with pool.alone(copies) as copy:
                started = time.monotonic()
                try:
                    return pool.run(copy, loading(is_clear=False))
                except ServerQueryError as error:
                    if error.code != stage.WORN:
                        raise
                    return pool.run(copy, loading(is_clear=True))
                finally:
                    if job.rehearsal:
                        self._tidy(copy, job.rehearsal.rows_written, time.monotonic() - started)

        return pool.retrying(self.origin.name, work)

    def _tidy(self, copy: Copy, rows: int, seconds: float) -> None:
        """Undone rows stay on the disk, where they take room and sway the planner."""
        self._wear[copy.name] += rows / _ROWS_BEFORE_TIDYING + seconds / _SECONDS_BEFORE_TIDYING
        if self._wear[copy.name] >= 1:
            self._wear[copy.name] = 0
            tables = ", ".join(each.full_name for each in self.relations if each.is_table)
            vacuum = f"VACUUM (INDEX_CLEANUP ON) {tables}".encode()
            command = stage.CLEAR[0] if copy.use is Use.BLANK else vacuum
            self._pool.as_owner(copy, lambda owner: owner.execute(command))


def _filled(rows: HeldRows) -> list[str]:
    return [name for name, own in rows.items() if own != "{}"]
