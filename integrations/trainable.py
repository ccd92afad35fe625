"""Which of a split's tasks can be trained on."""

import logging
from collections.abc import Sequence

from anyio.from_thread import start_blocking_portal

from sql_env.agents.connect import Target
from sql_env.agents.evaluation.plan import ListedTask, list_tasks
from sql_env.errors import NotFoundError, RefusedError
from sql_env.server.episode.resources import load_resources, settings_for
from sql_env.server.kinds import kind_of
from sql_env.vocabulary import EngineName

logger = logging.getLogger(__name__)


def trainable_tasks(
    target: Target,
    split: str,
    difficulty: str | None,
    db_id: str | None,
    engine: EngineName | None = None,
) -> list[ListedTask]:
    listed = [task for task in list_tasks(target, split, difficulty) if db_id in (None, task.db_id)]
    if not listed:
        raise NotFoundError(f"No {difficulty or 'usable'} task in {split} is on {db_id!r}")
    if target.url is None:
        kept = _fair(target, listed, engine)
    else:
        with start_blocking_portal() as portal:
            kept = portal.call(_playable, target, listed, engine)
    if not kept:
        raise NotFoundError(f"No matching task in {split} has a sound gold query")
    if left_out := len(listed) - len(kept):
        logger.warning("Left out %d of %d tasks for an unsound gold query", left_out, len(listed))
    return kept


def _fair(
    target: Target, tasks: Sequence[ListedTask], engine: EngineName | None
) -> list[ListedTask]:
    resources = load_resources(settings_for(target.data))

    def is_fair(listed: ListedTask) -> bool:
        task = resources.on_engine(resources.catalogue.get(listed.task_id), engine)
        return kind_of(resources.prepared, task).is_fair()

    return list(filter(is_fair, tasks))


async def _playable(
    target: Target, tasks: Sequence[ListedTask], engine: EngineName | None
) -> list[ListedTask]:
    """A server tells nothing of a gold query, except by refusing a task whose gold fails."""
    playable, options = [], {"engine": engine} if engine else {}
    async with target.connect() as connection:
        for task in tasks:
            try:
                await connection.reset(task_id=task.task_id, view="text", **options)
            except RefusedError:
                continue
            playable.append(task)
    return playable
