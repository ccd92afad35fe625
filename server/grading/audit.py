"""Find what is wrong with a task's gold query."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.compare.expected import Expected, is_blank
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.search import Variant, gives_one_result
from sql_env.server.grading.hidden.writes import ParsedWrite
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Task

Fault = Literal[
    "broken",
    "untranslated",
    "random",
    "always_empty",
    "empty",
    "zero",
    "null",
    "tie",
    "null_minimum",
    "arbitrary",
    "text_numbers",
    "misspelt",
    "no_variants",
    "constant",
    "not_faulty",
]
CANNOT_RUN: tuple[Fault, ...] = ("broken", "untranslated")
NEVER_DRAWN: tuple[Fault, ...] = (
    *CANNOT_RUN,
    "random",
    "always_empty",
    "not_faulty",
    "no_variants",
    "constant",
)
"""A draw passes over these. It takes one of the last two only if nothing else matches."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault of a gold, and a sentence about it."""

    fault: Fault
    message: str
    meant: str | None = None
    """What the gold was meant to say, if this fault is among those that change its result."""

    @property
    def keeps_from_draws(self) -> bool:
        return self.fault in NEVER_DRAWN or self.meant is not None


def audit(prepared: PreparedTasks, task: Task) -> list[Finding]:
    """Every fault of the task's golds. A sound task has none."""
    return of_each_gold(task, partial(_audit_gold, prepared))


def of_each_gold(task: Task, find: Callable[[Task], list[Finding]]) -> list[Finding]:
    return [
        replace(finding, message=f"alternative {n}: {finding.message}") if n else finding
        for n, one in enumerate(task.for_each_gold())
        for finding in dict.fromkeys(find(one))
    ]


def failure(task: Task, error: QueryError) -> Finding:
    if task.originals:
        return Finding("untranslated", f"{error}. Its translation is: {task.gold}")
    return Finding("broken", f"it does not run: {error}")


def _audit_gold(prepared: PreparedTasks, task: Task) -> list[Finding]:
    try:
        key = prepared.key(task)
    except QueryError as error:
        return [failure(task, error)]
    findings = list(_blank(key.expected.gold))
    if key.is_random:
        findings.append(Finding("random", "it calls a random function, which no answer may"))
    findings += [*open_choices(prepared, task), *slips(prepared, task)]
    return [*findings, *_weakness(key.expected.gold, prepared.hidden(task), task.decimals)]


def slips(prepared: PreparedTasks, task: Task) -> list[Finding]:
    """Ways in which the gold says something else than it means. Raises QueryError."""
    meant = prepared.meant(task)
    sql = meant.task.gold if meant.task and meant.is_wrong else None
    return [Finding(fault, message, sql) for fault, message in meant.slips]


def open_choices(prepared: PreparedTasks, task: Task) -> list[Finding]:
    """Ways in which another right query could give another result. Raises QueryError."""
    opened, tree = prepared.open_for(task), syntax.parse(task.gold, task.database.engine)
    key, findings = prepared.key(task), []
    for expected in (key.expected, *_inner_limits(opened, tree)):
        if expected.cuts_tie:
            findings.append(Finding("tie", "a LIMIT cuts through rows that tie"))
    if key.expected.any_choice:
        findings.append(Finding("tie", "a window numbers rows that tie"))
    if key.expected.readings and not any(finding.fault == "tie" for finding in findings):
        is_bare = task.database.engine.has_bare_columns
        cause = "a column is neither grouped nor aggregated" if is_bare else "it may pick any row"
        findings.append(Finding("arbitrary", cause))
    return findings


def _weakness(real: Result, hidden: Sequence[Variant], decimals: int | None) -> Iterator[Finding]:
    """Ways in which an answer that reads nothing could pass."""
    if all(is_blank(variant.expected.gold) for variant in hidden):
        if is_blank(real):
            yield Finding("always_empty", "no hidden variant gives it a result either")
        yield Finding("no_variants", "only the real database gives it a firm result")
    elif gives_one_result(hidden, decimals):
        yield Finding("constant", "it gives the same result on every hidden variant")


def _blank(result: Result) -> Iterator[Finding]:
    cells = {cell for row in result.rows for cell in row}
    if not result.rows:
        yield Finding("empty", "it returns no rows")
    elif cells == {None}:
        yield Finding("null", "it returns only NULL")
    elif cells <= {0, None}:
        yield Finding("zero", "it returns only zero")


def _inner_limits(opened: OpenDatabase, tree: exp.Query | None) -> Iterator[Expected]:
    engine = opened.database.engine
    for query in syntax.limited_queries(tree) if tree else ():
        if query is not tree:
            with suppress(QueryError):  # A correlated subquery cannot run alone.
                inner = Gold(syntax.text(query.copy(), engine), engine)
                yield inner.expect(opened.database.run_trusted)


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
    for probe in ParsedWrite(task.gold, task.database.engine, opened.tables).probes():
        with suppress(QueryError):
            yield from open_choices(
                prepared, replace(task, kind="question", gold=probe, originals=())
            )
