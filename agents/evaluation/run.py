"""A run from start to end: play what its file lacks, and give up when nothing is working."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

from sql_env.agents.evaluation.plan import ListedTask
from sql_env.agents.evaluation.records import UNPLAYABLE, EpisodeRecord, Problem
from sql_env.agents.evaluation.run_file import Run, RunWriter
from sql_env.agents.evaluation.runner import Job, Play, play_all
from sql_env.agents.evaluation.summary import Summary, summarize

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 20


class _HopelessError(Exception):
    """The episodes that are left would only fail too."""


def jobs_left(run: Run, tasks: Sequence[ListedTask]) -> list[Job]:
    """The episodes with no verdict yet. A task's samples go together, to share its caches."""
    graded = {key for key, episode in run.episodes.items() if not episode.failure}
    return [
        Job(task.task_id, sample)
        for task in tasks
        for sample in range(run.config.samples)
        if (task.task_id, sample) not in graded
    ]


def summary_of(run: Run) -> Summary:
    config = run.config
    return summarize(run.episodes.values(), config.options, config.tasks * config.samples)


def title_of(run: Run) -> str:
    config = run.config
    level = f" ({config.difficulty})" if config.difficulty else ""
    return f"{config.policy.model} on {config.split}{level}"


async def play_run(
    players: AbstractAsyncContextManager[Play],
    jobs: Sequence[Job],
    writer: RunWriter,
    concurrency: int,
    on_episode: Callable[[], None],
) -> None:
    alarm = _Alarm()

    def keep(episode: EpisodeRecord) -> None:
        writer.append(episode)
        on_episode()
        alarm.note(episode.task_id, episode.failure)

    with suppress(_HopelessError):
        async with players as play:
            await play_all(play, jobs, concurrency, keep)


class _Alarm:
    def __init__(self) -> None:
        self._kinds_seen: set[str] = set()
        self._in_a_row = 0

    def note(self, task_id: str, failure: Problem | None) -> None:
        if failure is None:
            self._in_a_row = 0
            return
        if failure.kind not in self._kinds_seen:
            self._kinds_seen.add(failure.kind)
            logger.warning("%s failed (%s): %s", task_id, failure.kind, failure.message)
        # These belong to one task. Counted, they would stop every resumed run at the same place.
        self._in_a_row += failure.kind not in (UNPLAYABLE, "rejected", "empty_reply")
        if failure.kind == "no_access":
            logger.error("Stopping: check the endpoint's address, model and key")
            raise _HopelessError
        if self._in_a_row == _FAILURES_IN_A_ROW:
            logger.error("Stopping: %d episodes in a row have failed", self._in_a_row)
            raise _HopelessError
