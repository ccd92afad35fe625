"""A run from start to end: play what its file lacks, and give up when nothing is working."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

from sql_env.agents.evaluation.plan import ListedTask
from sql_env.agents.evaluation.records import UNPLAYABLE, EpisodeRecord, Problem
from sql_env.agents.evaluation.run_file import RunRecord, RunWriter
from sql_env.agents.evaluation.runner import Job, Play, play_all

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 20


class _HopelessError(Exception):
    """The episodes that are left would only fail too."""


def jobs_left(run: RunRecord, tasks: Sequence[ListedTask]) -> list[Job]:
    """The episodes with no verdict yet. A task's samples go together, to share its caches."""
    graded = {key for key, episode in run.episodes.items() if not episode.failure}
    return [
        Job(task.task_id, sample, votes=run.config.samples > 1)
        for task in tasks
        for sample in range(run.config.samples)
        if (task.task_id, sample) not in graded
    ]


async def play_run(
    players: AbstractAsyncContextManager[Play],
    jobs: Sequence[Job],
    writer: RunWriter,
    concurrency: int,
    on_episode: Callable[[], None],
) -> None:
    """Play the jobs, and write each episode as it ends."""
    failures = _FailureWatch()

    def keep(episode: EpisodeRecord) -> None:
        writer.append(episode)
        on_episode()
        failures.note(episode.task_id, episode.failure)

    with suppress(_HopelessError):
        async with players as play:
            await play_all(play, jobs, concurrency, keep)


class _FailureWatch:
    """Logs the first failure of each kind, and stops a run in which nothing works."""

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
        # These kinds are one task's own, and would stop every resumed run at the same place.
        self._in_a_row += failure.kind not in (UNPLAYABLE, "rejected", "empty_reply", "prompt_cut")
        if failure.kind == "no_access":
            logger.error("Stopping: check the endpoint's address, model and key")
            raise _HopelessError
        if self._in_a_row == _FAILURES_IN_A_ROW:
            logger.error("Stopping: %d episodes in a row have failed", self._in_a_row)
            raise _HopelessError
