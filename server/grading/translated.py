"""Playing a task on another engine than the one that its SQL was written for."""

import re
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.clock import with_clock
from sql_env.server.grading.entries import Entry
from sql_env.server.grading.opened import OpenDatabase
from sql_env.server.tasks.task import FollowUp, Task
from sql_env.vocabulary import EngineName

if TYPE_CHECKING:
    from sql_env.server.grading.prepared import PreparedTasks

_CALL = re.compile(r"\w+(?=\()")
_WORD = re.compile(r"\w+")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.?!])\s+")


def can_move(task: Task, engine: EngineName | None) -> bool:
    return engine is None or task.database.can_be_on(ENGINES[engine])


def on_engine(
    prepared: "PreparedTasks",
    task: Task,
    engine: EngineName | None,
    now: datetime | None = None,
    *,
    refresh: bool = False,
) -> Task:
    """The task as it is played: with its time, and its SQL translated if need be.

    `refresh` first looks at its file again. Whether a translated gold is right is found when its
    answer key is made.
    """
    if refresh:
        prepared.refresh(task.database)
    task = with_clock(prepared, task, now)
    if engine is None or engine == task.database.engine.dialect:
        return task
    task = _moved(task, engine)
    if refresh:
        prepared.refresh(task.database)
    return prepared.noted(task, "translated", lambda: _translated(prepared.open_for(task), task))


def original_of(prepared: "PreparedTasks", task: Task) -> Task | None:
    """One gold's task as it was before it was translated, or None if it was not."""
    if not task.originals:
        return None
    database = replace(task.database, engine=DEFAULT_ENGINE)
    prepared.refresh(database)
    return replace(task, database=database, gold=dict(task.originals)[task.gold], originals=())


def mistranslation(task: Task) -> QueryError:
    return QueryError(
        "sql",
        f"translated for {task.database.engine.name}, it does not give what it gives on "
        + DEFAULT_ENGINE.name,
    )


@lru_cache(4096)  # Every step asks.
def _moved(task: Task, engine: EngineName) -> Task:
    return replace(task, database=task.database.on(ENGINES[engine]))


def _translated(opened: OpenDatabase, task: Task) -> Task:
    golds = [one.gold for turn in task.turns() for one in turn.for_each_gold()]
    texts = (*golds, *filter(None, [task.faulty_query]))
    make = partial(opened.apart, _translations, texts)
    new = opened.entry(("translation", texts), make, private=not task.trusted).value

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


def _translations(opened: OpenDatabase, texts: tuple[str, ...]) -> Entry:
    return Entry({sql: opened.database.translate(sql) for sql in texts}, lasts=True)


def _still_true(hint: str, gold: str, translation: str) -> str | None:
    """A hint, less its advice to call a function that this engine lacks."""
    gone = {*_CALL.findall(gold.lower())} - {*_WORD.findall(translation.lower())}
    sentences = _BETWEEN_SENTENCES.split(hint)
    kept = [each for each in sentences if gone.isdisjoint(_WORD.findall(each.lower()))]
    return hint if kept == sentences else " ".join(kept) or None
