"""A task as it is played: at its own time, and on the engine that was asked for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import ScriptError
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import DEFAULT_NOW
from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.cells import day_of
from sql_env.server.grading.hidden.names import Names
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import FollowUp, Task
from sql_env.vocabulary import EngineName, parse_time

# Every way to read the clock has one of these, so most golds need no parsing.
_MAY_READ_CLOCK = re.compile(
    r"now|current_|localtime|today|tomorrow|yesterday|\bage\s*\(|strftime|\(\s*\)", re.IGNORECASE
)
# A date such as 9999-12-31 stands for "never", and says nothing of when the data was current.
_NEVER = datetime(2099, 1, 1, tzinfo=UTC)
_PERIOD = re.compile(r"(19|20|99)\d\d(-\d\d)?")
_CALL = re.compile(r"\w+(?=\()")
_WORD = re.compile(r"\w+")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.?!])\s+")


def can_move(task: Task, engine: EngineName | None) -> bool:
    return engine is None or task.database.can_be_on(ENGINES[engine])


def on_engine(
    prepared: PreparedTasks,
    task: Task,
    engine: EngineName | None,
    now: datetime | None = None,
    *,
    refresh: bool = False,
) -> Task:
    """Return the task as it is played: with its time, and its SQL translated if need be.

    `refresh` first looks at its file again. Whether a translated gold is right is found when its
    answer key is made.
    """
    if refresh:
        prepared.refresh(task.database)
    try:
        task = _with_clock(prepared, task, now)
        if engine is None or engine == task.database.engine.dialect:
            return task
        return _on_other_engine(prepared, task, engine, refresh)
    except ScriptError:
        if isinstance(task.database.location, Path):
            raise
        return task  # Its answer key has the error, as that of a gold which does not run.


def _on_other_engine(
    prepared: PreparedTasks, task: Task, engine: EngineName, refresh: bool
) -> Task:
    task = _moved(task, engine)
    if refresh:
        prepared.refresh(task.database)
    return prepared.noted(task, "translated", lambda: _translated(prepared.open_for(task), task))


def _with_clock(prepared: PreparedTasks, task: Task, now: datetime | None = None) -> Task:
    """Give a task this time, or else keep its own. One that needs a time and has none gets one."""
    if now or task.now:
        return replace(task, now=now) if now else task
    turns: list[Task | FollowUp] = [task, *task.follow_ups]
    golds = tuple([gold for turn in turns for gold in (turn.gold, *turn.alternatives)])
    opened = prepared.open(task.database)
    if not any(map(_may_read_clock, (*golds, *opened.views.values()))):
        return task

    def timed() -> Task:
        text = opened.cached(_time_for, golds, private=not task.trusted)
        return replace(task, now=parse_time(text)) if text else task

    return prepared.noted(task, "clock", timed)


@lru_cache(20_000)  # Every step asks.
def _may_read_clock(sql: str) -> bool:
    return bool(_MAY_READ_CLOCK.search(sql))


def _time_for(opened: OpenDatabase, golds: tuple[str, ...]) -> str:
    """Choose a time, as text. It is empty if no gold reads the clock, itself or through a view."""
    engine, source = opened.database.engine, opened.address.source
    trees, views = [tree for gold in golds for tree in syntax.statements(gold, engine)], set()
    for tree in trees:  # The list grows as views are found.
        for name in syntax.tables_read(tree):
            if name in opened.views and name not in views:
                views.add(name)
                trees += filter(None, [syntax.parse(opened.views[name], engine)])
    clocks = [node for tree in trees for node in tree.walk() if syntax.reads_clock(node)]
    if not clocks:
        return ""
    if isinstance(source, Path) and (taken := engine.snapshot_time(source)):
        return str(taken)
    names = Names.for_trees(opened.facts, trees)
    compared = {place for clock in clocks for place in _compared_with(clock, names)}
    return str(max([DEFAULT_NOW, *(time for place in compared for time in _newest(opened, place))]))


def _compared_with(clock: exp.Expr, names: Names) -> list[ColumnRef]:
    """Find the columns of the smallest expression around the clock that has any."""
    around: exp.Expr | None = clock
    while around is not None and not names.places_in(around):
        around = around.parent
    return names.places_in(around)


def _newest(opened: OpenDatabase, place: ColumnRef) -> Iterator[datetime]:
    """Yield the latest value in a column of ISO dates, months, years or Unix times."""
    if not opened.facts.has(place):
        return
    column = opened.facts.column(place)
    name, table = quote(column.name), quote(opened.facts.tables[place[0]].name)
    with suppress(QueryError, ValueError):
        if any(map(day_of, column.values)):
            text = f"CAST({name} AS TEXT)"
            is_date = f"{text} LIKE '____-__-__%' AND {text} < '{_NEVER:%Y-%m-%d}'"
            sql = f"SELECT max({text}) FROM {table} WHERE {is_date}"
            latest = str(opened.database.run_trusted(sql).rows[0][0])
            # The clock has whole seconds, and no row may be after it.
            yield parse_time(latest) + timedelta(seconds=bool(re.search(r"\.0*[1-9]", latest)))
        elif column.values and all(_PERIOD.fullmatch(str(value)) for value in column.values):
            sql = f"SELECT max({name}) FROM {table} WHERE CAST({name} AS TEXT) < '{_NEVER:%Y}'"
            year, _, month = str(opened.database.run_trusted(sql).rows[0][0]).partition("-")
            yield parse_time(f"{year}-{month or '01'}-01")
        elif column.least is not None and column.least > 1e9:
            per_second = 1000 if column.least > 1e12 else 1
            never = int(_NEVER.timestamp()) * per_second
            sql = f"SELECT max({name}) FROM {table} WHERE {name} < {never}"
            seconds = float(str(opened.database.run_trusted(sql).rows[0][0])) / per_second
            yield parse_time(datetime.fromtimestamp(seconds + 0.999, UTC))


@lru_cache(4096)  # Every step asks.
def _moved(task: Task, engine: EngineName) -> Task:
    return replace(task, database=task.database.on(ENGINES[engine]))


def _translated(opened: OpenDatabase, task: Task) -> Task:
    golds = [one.gold for turn in task.turns() for one in turn.for_each_gold()]
    texts = (*golds, *filter(None, [task.faulty_query]))
    new = opened.cached(_translations, texts, private=not task.trusted)

    def changes(turn: Task | FollowUp) -> dict:
        return {
            "gold": new[turn.gold],
            "alternatives": tuple(new[sql] for sql in turn.alternatives),
            "hint": turn.hint and _still_true(turn.hint, turn.gold, new[turn.gold]),
        }

    return replace(
        task,
        **changes(task),
        faulty_query=task.faulty_query and new[task.faulty_query],
        follow_ups=tuple(replace(turn, **changes(turn)) for turn in task.follow_ups),
        originals=tuple((new[gold], gold) for gold in golds),
    )


def _translations(opened: OpenDatabase, texts: tuple[str, ...]) -> dict[str, str]:
    return {sql: opened.database.translate(sql) for sql in texts}


def _still_true(hint: str, gold: str, translation: str) -> str | None:
    """Drop from a hint its advice to call a function that this engine lacks."""
    gone = {*_CALL.findall(gold.lower())} - {*_WORD.findall(translation.lower())}
    sentences = _BETWEEN_SENTENCES.split(hint)
    kept = [each for each in sentences if gone.isdisjoint(_WORD.findall(each.lower()))]
    return hint if kept == sentences else " ".join(kept) or None
