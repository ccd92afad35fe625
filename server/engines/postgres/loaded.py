"""One origin in the cluster: which of its copies runs what."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from sql_env.server.blocking import may_block
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.excerpt import Excerpt
from sql_env.server.engines.limits import Budget, Limits
from sql_env.server.engines.postgres import mirror, stage
from sql_env.server.engines.postgres.admission import as_query, as_writes
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.connection import Job
from sql_env.server.engines.postgres.copies import Copy, Use
from sql_env.server.engines.postgres.failures import ServerQueryError
from sql_env.server.engines.postgres.origin import Origin
from sql_env.server.engines.postgres.pool import pool_for
from sql_env.server.engines.postgres.rehearsal import Rehearsal
from sql_env.server.engines.postgres.relations import Relation, read_relations
from sql_env.server.engines.result import Result

T = TypeVar("T")
HeldRows = Mapping[str, str]
"""A variant: for every table, by its name in lower case, its rows as the text of an array."""

_COPIES_FOR_WRITES = 4
_SECONDS_BEFORE_VACUUM = 1.0
_NOT_GIVEN = ("42704", "22P02")  # What a view of the mirror raises if its setting is not set.
_CHECK_DEFERRED = b"SET CONSTRAINTS ALL IMMEDIATE"


class Loaded:
    """It is shared by a database, its variants and its scratch copies. Threads may share one."""

    def __init__(self, origin: Origin, limits: Limits) -> None:
        self.origin, self.limits = origin, limits
        self._copies: dict[Use, list[Copy]] = {}
        self._relations: list[Relation] | None = None
        self._seconds_written = defaultdict[str, float](float)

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

    def inspect(self, work: Callable[[Session], T]) -> T:
        """Run our own SQL as the owner of the real rows."""
        return pool_for(self.limits).as_owner(self._copies_for(Use.READ)[0], work)

    @property
    def relations(self) -> list[Relation]:
        if self._relations is None:
            self._relations = self.inspect(read_relations)
        return self._relations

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
        query, run = as_query(sql), pool_for(self.limits).run
        if rows is None:
            job = Job([query], limits, budget, excerpt)
            return run(self._copies_for(Use.READ)[0], lambda: job)[-1]

        def given(tables: Sequence[str]) -> Result:
            commands = [*(mirror.giving(name, rows[name]) for name in tables), query]
            job = Job(commands, limits, budget, excerpt, plans_kept)
            return run(self._copies_for(Use.MIRROR)[0], lambda: job)[-1]

        # Most queries name every table that they read, and the others need not be sent.
        text = sql.lower()
        named = [name for name in rows if name in text]
        try:
            return given(named)
        except ServerQueryError as error:
            if error.code not in _NOT_GIVEN or len(named) == len(rows):
                raise
        return given(list(rows))

    def write(self, sql: str, rows: HeldRows | None, limits: Limits, budget: Budget) -> Changes:
        """As `query`."""
        statements, relations = as_writes(sql), self.relations
        rehearsal = Rehearsal(relations, limits)

        def job() -> Job:
            nonlocal rehearsal
            rehearsal = Rehearsal(relations, limits)
            # The last query says how long it all took.
            commands = [stage.REWIND, b"DISCARD SEQUENCES", *statements, _CHECK_DEFERRED, b"SELECT"]
            return Job(commands, limits, budget, Excerpt(1, 0), on_notice=rehearsal.note)

        results = self._staged(rows, job)
        return rehearsal.changes(results[-1].seconds)

    def hold(self, rows: HeldRows) -> dict[str, list[str]]:
        """Of each table's rows, those that its constraints allow, as PostgreSQL writes them."""
        job = Job([], Limits(), Budget(0, self.limits.cpu_seconds))
        names = [name for name, _ in self._numbered(rows)]
        results = self._staged(rows, lambda: job)[-len(names) :] if names else []
        return {
            name: [str(text) for (text,) in result.rows]
            for name, result in zip(names, results, strict=True)
        }

    def _numbered(self, rows: HeldRows) -> list[tuple[str, int]]:
        numbers = ((each.name.lower(), number) for number, each in enumerate(self.relations))
        return [(name, number) for name, number in numbers if rows.get(name, "{}") != "{}"]

    def _staged(self, rows: HeldRows | None, job: Callable[[], Job]) -> list[Result]:
        """Run a job in a copy that it has to itself, once that holds a variant's rows."""
        pool, given = pool_for(self.limits), rows or {}
        numbered = self._numbered(given)

        def with_rows(*, is_clear: bool) -> Job:
            own = job()
            loading = [stage.holding(n, given[name], is_clear=is_clear) for name, n in numbered]
            return replace(own, commands=[*stage.CLEAR * is_clear, *loading, *own.commands])

        with pool.alone(self._copies_for(Use.WRITE if rows is None else Use.BLANK)) as copy:
            started = time.monotonic()
            try:
                return pool.run(copy, lambda: with_rows(is_clear=False))
            except ServerQueryError as error:
                if error.code != stage.WORN:
                    raise
                return pool.run(copy, lambda: with_rows(is_clear=True))
            finally:
                self._tidy(copy, time.monotonic() - started)

    def _tidy(self, copy: Copy, seconds: float) -> None:
        """Undone rows stay on the disk, and a runaway INSERT leaves a gigabyte of them."""
        self._seconds_written[copy.name] += seconds
        if self._seconds_written[copy.name] > _SECONDS_BEFORE_VACUUM:
            self._seconds_written[copy.name] = 0
            tables = ", ".join(each.full_name for each in self.relations if each.is_table)
            pool_for(self.limits).as_owner(copy, lambda s: s.execute(f"VACUUM {tables}".encode()))
