"""A run from start to end: find its tasks, grade what its file holds again, and play the rest."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from pydantic_core import to_json

from sql_env.agents.evaluation.runner import Job, Play
from sql_env.agents.rollouts import for_each
from sql_env.agents.runs.records import OUTDATED, UNPLAYABLE, EpisodeRecord, Problem
from sql_env.agents.runs.run_file import RunRecord, RunWriter, natural_order
from sql_env.agents.targets import ListedTask, Target
from sql_env.errors import DataError, ServerError, UsageError
from sql_env.options import EpisodeOptions
from sql_env.server.engines.render import counted, first_few
from sql_env.server.files import read_lines

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 20


class _HopelessError(Exception):
    """The episodes that are left would only fail too."""


def named_ids(typed: Sequence[str], files: Sequence[Path], splits: Sequence[str]) -> list[str]:
    """Read the ids of --task and --tasks-from. An id with no slash is one of the only split."""
    names = [name.strip() for text in typed for name in text.split(",") if name.strip()]
    names += [name for file in files for name in _read_ids(file.expanduser())]
    if not names:
        raise UsageError("--task needs an id, such as ecommerce/1")
    if len(splits) > 1 and (bare := next((name for name in names if "/" not in name), None)):
        raise UsageError(f"With several splits, give whole ids, such as {splits[0]}/{bare}")
    return [name if "/" in name else f"{splits[0]}/{name}" for name in names]


def _read_ids(path: Path) -> list[str]:
    """Read an id a line. A spreadsheet may have quoted it, or put empty cells after it."""
    lines = (line.strip().rstrip(",;") for line in read_lines(path))
    if ids := [name for line in lines if (name := line.strip('"').strip())]:
        return ids
    raise DataError(f"{path} names no task. Give one id per line, such as ecommerce/1")


def digest_of(tasks: Sequence[ListedTask]) -> str:
    """Hash the tasks. A question's kind is left out, so that a run file with no kinds resumes."""
    described = [asdict(task) for task in tasks]
    for task in described:
        if task["kind"] == "question":
            del task["kind"]
    return hashlib.sha256(to_json(described)).hexdigest()[:16]


async def check_options(
    target: Target, options: EpisodeOptions, tasks: Sequence[ListedTask]
) -> None:
    """Raise now if the target refuses the options, or task after task would seem unplayable."""
    if not options.changed():
        return
    async with target.connect() as connection:
        seen = await connection.reset(task_id="ecommerce/1", view="text", **options.for_reset())
    dialogue = next((task for task in tasks if task.kind == "dialogue"), None)
    if dialogue and seen.reply_style == "single_turn":
        raise UsageError(
            f"{dialogue.task_id} is a dialogue, but the {options.style} style takes only one "
            "reply. Choose another --style, or other tasks"
        )


async def regrade(
    players: AbstractAsyncContextManager[Play],
    run: RunRecord,
    concurrency: int,
    on_episode: Callable[[], None],
) -> list[EpisodeRecord]:
    """Grade the stored replies again, and return the episodes that come out differently."""
    votes, changed = run.config.samples > 1, []
    jobs = [Job(e.task_id, e.sample, votes=votes, stored=e) for e in run.played()]

    async def play_one(play: Play, job: Job) -> None:
        episode = await play(job)
        stored = run.episodes[episode.task_id, episode.sample]
        if failure := episode.failure:
            if failure.kind not in (OUTDATED, UNPLAYABLE):
                raise ServerError(
                    f"{stored.task_id} could not be graded again, so the run is left as it was. "
                    f"{failure.message}"
                )
            episode = stored.ungraded(failure)
        if episode != stored:
            changed.append(episode)
        on_episode()

    async with players as play:
        await for_each(jobs, partial(play_one, play), concurrency)
    return changed


def regrading_text(run: RunRecord, changed: Sequence[EpisodeRecord]) -> str:
    """Say what `regrade` found. `run` is as it was before."""
    pairs = [(run.episodes[e.task_id, e.sample], e) for e in changed if not e.failure]
    verdicts = sum(was.verdicts != now.verdicts for was, now in pairs)
    scores = sum(was.score != now.score for was, now in pairs)
    lines = [
        f"Graded {counted(len(run.played()), 'stored episode')} again: "
        f"{counted(verdicts, 'verdict')} and {counted(scores, 'score')} changed"
    ]
    for kind, heading in (
        (OUTDATED, "Changed since the model saw them, and so played again"),
        (UNPLAYABLE, "Cannot be played any more"),
    ):
        if ids := {e.task_id for e in changed if e.failure and e.failure.kind == kind}:
            lines.append(f"{heading}: {first_few(sorted(ids, key=natural_order))}")
    return "\n".join(lines)


def jobs_left(run: RunRecord, tasks: Sequence[ListedTask]) -> list[Job]:
    """List the episodes that need the model. A task's samples go together, to share its caches."""
    done = {
        (episode.task_id, episode.sample)
        for episode in run.played()
        if not (episode.failure and episode.failure.kind == OUTDATED)
    }
    return [
        Job(task.task_id, sample, votes=run.config.samples > 1)
        for task in tasks
        for sample in range(run.config.samples)
        if (task.task_id, sample) not in done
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

    async def play_one(play: Play, job: Job) -> None:
        episode = await play(job)
        writer.append(episode)
        on_episode()
        failures.note(episode.task_id, episode.failure)

    with suppress(_HopelessError):
        async with players as play:
            await for_each(jobs, partial(play_one, play), concurrency)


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
            logger.error("Stopping: check the endpoint's address, model, key and settings")
            raise _HopelessError
        if self._in_a_row == _FAILURES_IN_A_ROW:
            logger.error("Stopping: %d episodes in a row have failed", self._in_a_row)
            raise _HopelessError
