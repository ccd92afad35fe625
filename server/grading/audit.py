"""Finding what is wrong with a task's gold, and so whether the task is fit to be drawn."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, get_args

from sql_env.server.engines import syntax
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.writes import ParsedWrite
from sql_env.server.grading.prepared.graders import grader_of
from sql_env.server.grading.prepared.meant import Slip
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Script, Task

_Unfit = Literal[
    "broken",
    "untranslated",
    "random",
    "always_empty",
    "not_faulty",
    "only_result",
    "no_variants",
    "constant",
]
Fault = _Unfit | Slip | Literal["empty", "zero", "null", "tie", "arbitrary"]
CANNOT_RUN: tuple[Fault, ...] = ("broken", "untranslated")
NEVER_DRAWN: tuple[Fault, ...] = get_args(_Unfit)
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
    """List every fault of the task's golds. A sound task has none."""
    return [
        replace(finding, message=f"alternative {n}: {finding.message}") if n else finding
        for n, one in enumerate(task.for_each_gold())
        for finding in dict.fromkeys(_faults(prepared, one))
        if finding.fault not in ("empty", "zero", "null") or not _is_only_schema(prepared, task)
    ]


def _is_only_schema(prepared: PreparedTasks, task: Task) -> bool:
    """Whether the task holds its own database, and gives it no rows."""
    tables = prepared.open_for(task).tables.values()
    return isinstance(task.database.location, Script) and not any(t.row_count for t in tables)


def is_playable(prepared: PreparedTasks, task: Task) -> bool:
    """Whether each gold runs, is not random, and finds or changes something somewhere."""
    try:
        golds = task.for_each_gold()
        return not any(prepared.key(g).is_random or _is_always_empty(prepared, g) for g in golds)
    except QueryError:
        return False


def has_wrong_gold(prepared: PreparedTasks, task: Task) -> bool:
    """Whether the data shows that a gold does not give what it means. Raises QueryError."""
    return any(prepared.meant(one).is_wrong for one in task.for_each_gold())


def _faults(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    try:
        key = prepared.key(task)
    except QueryError as error:
        if task.originals:
            yield Finding("untranslated", f"{error}. Its translation is: {task.gold}")
        else:
            yield Finding("broken", f"it does not run: {error}")
        return
    if task.kind == "write":
        yield from _faults_of_write(prepared, task)
    else:
        yield from _blank(key.expected.gold)
        if key.is_random:
            yield Finding("random", "it calls a random function, which no answer may")
        yield from _open_choices(prepared, task)
    meant = prepared.meant(task)
    repaired = meant.task.gold if meant.task and meant.is_wrong else None
    yield from (Finding(fault, message, repaired) for fault, message in meant.slips)
    yield from _weakness(prepared, task)


def _faults_of_write(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    if prepared.key(task).expected.changes_nothing:
        yield Finding("empty", "it changes no row")
    # A tie among the rows that a statement picks is one in the query that selects them.
    write = ParsedWrite(task.gold, task.database.engine, prepared.open_for(task).tables)
    for probe in write.probes():
        with suppress(QueryError):
            query = replace(task, kind="question", gold=probe, originals=())
            yield from _open_choices(prepared, query)


def _blank(result: Result) -> Iterator[Finding]:
    cells = {cell for row in result.rows for cell in row}
    if not result.rows:
        yield Finding("empty", "it returns no rows")
    elif cells == {None}:
        yield Finding("null", "it returns only NULL")
    elif cells <= {0, None}:
        yield Finding("zero", "it returns only zero")


def _open_choices(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """Find ways in which another right query could give another result."""
    expected = prepared.key(task).expected
    cuts_tie = any(each.cuts_tie for each in (expected, *_inner_limits(prepared, task)))
    if cuts_tie:
        yield Finding("tie", "a LIMIT cuts through rows that tie")
    if expected.any_choice:
        yield Finding("tie", "a window numbers rows that tie")
    elif expected.readings and not cuts_tie:
        is_bare = task.database.engine.has_bare_columns
        cause = "a column is neither grouped nor aggregated" if is_bare else "it may pick any row"
        yield Finding("arbitrary", cause)


def _inner_limits(prepared: PreparedTasks, task: Task) -> Iterator[Expected]:
    database = prepared.open_for(task).database
    tree = syntax.parse(task.gold, database.engine)
    for query in syntax.limited_queries(tree) if tree else ():
        if query is not tree:
            with suppress(QueryError):  # A correlated subquery cannot run alone.
                inner = Gold(syntax.text(query.copy(), database.engine), database.engine)
                yield inner.expect(database.run_trusted)


def _weakness(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """Find ways in which an answer that reads nothing could pass."""
    if _is_always_empty(prepared, task):
        of_write = "it changes no row of a hidden variant either"
        of_query = "no hidden variant gives it a result either"
        yield Finding("always_empty", of_write if task.kind == "write" else of_query)
    if _has_blank_variants(prepared, task):
        yield Finding("no_variants", "only the real database gives it a firm result")
    elif not prepared.is_telling(task):
        yield Finding("constant", "it gives the same result on every hidden variant")


def _is_always_empty(prepared: PreparedTasks, task: Task) -> bool:
    is_blank = grader_of(task).is_blank(prepared.key(task).expected)
    return is_blank and _has_blank_variants(prepared, task)


def _has_blank_variants(prepared: PreparedTasks, task: Task) -> bool:
    return all(grader_of(task).is_blank(variant.expected) for variant in prepared.hidden(task))
