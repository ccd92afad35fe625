"""Which of a split's tasks can be trained on."""

import logging

from sql_env.agents.connect import Target
from sql_env.agents.evaluation.plan import ListedTask, drawn_tasks, list_tasks
from sql_env.errors import NotFoundError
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
    kept = drawn_tasks(target, split, difficulty, db_id, engine)
    if not kept:
        raise NotFoundError(f"No matching task in {split} has a sound gold query")
    if left_out := len(listed) - len(kept):
        logger.warning("Left out %d of %d tasks for an unsound gold query", left_out, len(listed))
    return kept
