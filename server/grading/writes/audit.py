"""Find what is wrong with a write's gold."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sql_env.server.engines.result import QueryError
from sql_env.server.grading.audit import Finding, failure, of_each_gold, open_choices, slips
from sql_env.server.grading.prepared import PreparedTasks
from sql_env.server.grading.writes.probes import Write
from sql_env.server.tasks.task import Task


def audit_write(prepared: PreparedTasks, task: Task) -> list[Finding]:
    return of_each_gold(task, lambda one: [*weakness(prepared, one), *_choices(prepared, one)])


def weakness(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """Whether it fails or has a slip, or an answer that reads nothing could pass."""
    try:
        real = prepared.writes.key(task).expected
    except QueryError as error:
        yield failure(task, error)
        return
    yield from slips(prepared, task)
    if real.changes_nothing:
        yield Finding("empty", "it changes no row")
    if not prepared.writes.is_telling(task):
        if real.changes_nothing:
            yield Finding("always_empty", "it changes no row of a hidden variant either")
        yield Finding("no_variants", "only the real database gives it a firm result")


def _choices(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """A tie among the rows that a statement picks is one in its probe."""
    opened = prepared.open_for(task)
    for probe in Write(task.gold, task.database.engine, opened.tables).probes():
        with suppress(QueryError):
            yield from open_choices(
                prepared, replace(task, kind="question", gold=probe, originals=())
            )
