"""Filling the store ahead of time, on every core."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, islice
from operator import attrgetter
from typing import Literal

from sql_env.errors import DataError, UsageError
from sql_env.server import blocking
from sql_env.server.engines.contract import ScriptError
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.prepared.cache import Store, name_of
from sql_env.server.grading.prepared.database import DatabaseAddress
from sql_env.server.grading.prepared.played import on_engine
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.processes import Preparers
from sql_env.server.tasks.task import Script, Task
from sql_env.vocabulary import EngineName

Fate = Literal["ready", "gold fails", "not kept"]

_BATCH_TASKS = 16
_CACHE_BYTES = 16_000_000


def writable_store(prepared: PreparedTasks) -> Store:
    """Return the store of prepared tasks, or say why nothing can be kept in it."""
    store = prepared.store
    if store is None:
        raise UsageError("SQL_ENV_STORE_BYTES is 0, so prepared tasks are not kept")
    if not store.write(name_of("trial"), True):
        raise DataError(f"Nothing can be kept in {store.folder}. Set SQL_ENV_CACHE to another")
    return store


def fill_store(
    prepared: PreparedTasks,
    tasks: Iterable[Task],
    jobs: int | None = None,
    advance: Callable[[int], object] = lambda count: None,
    engine: EngineName | None = None,
) -> Counter[str]:
    """Prepare the tasks, and count them by `Fate`, or by the error of an unreadable database."""
    jobs = jobs or blocking.usable_cores()
    batches, lock, tally = _batches(tasks), threading.Lock(), Counter[str]()

    def work() -> None:
        blocking.may_block()
        while True:
            blocking.stop_if_abandoned()
            with lock:
                batch = next(batches, None)
            if batch is None:
                return
            try:
                address = DatabaseAddress.of(batch[0].database, prepared.limits)
                fates = preparers.call(_prepare_there, address, prepared.store, batch, engine)
            except DataError as error:
                fates = [f"{batch[0].database.name}: {error}"] * len(batch)
                if isinstance(error, ScriptError) and isinstance(
                    batch[0].database.location, Script
                ):
                    fates = ["gold fails"] * len(batch)
            with lock:
                tally.update(fates)
                advance(len(batch))

    with closing(Preparers(jobs)) as preparers:
        blocking.call_all([work] * jobs, jobs)
    return tally


def _batches(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    for _, on_one_database in groupby(tasks, attrgetter("database")):
        while batch := list(islice(on_one_database, _BATCH_TASKS)):
            yield batch


@lru_cache(1)
def _prepared_there(limits: Limits, store: Store | None) -> PreparedTasks:
    return PreparedTasks(limits, _CACHE_BYTES, store=store)


def _prepare_there(
    address: DatabaseAddress, store: Store | None, tasks: list[Task], engine: EngineName | None
) -> list[str]:
    prepared, ref = _prepared_there(address.limits, store), address.ref()
    here = (replace(task, database=ref) for task in tasks)
    return [_prepare(prepared, on_engine(prepared, task, engine, refresh=True)) for task in here]


def _prepare(prepared: PreparedTasks, task: Task) -> Fate:
    turns = kind_of(prepared, task).turns()
    try:
        for turn in turns:
            turn.prepare()
    except QueryError:
        return "gold fails"
    return "ready" if all(turn.is_stored() for turn in turns) else "not kept"
