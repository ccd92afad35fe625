"""Playing episodes with a policy: the one loop behind `inference.py` and `sql-env eval`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sql_env.agents.connect import Target
from sql_env.agents.evaluation.progress import Progress, TurnProgress
from sql_env.agents.evaluation.recording import OutdatedError, Recording
from sql_env.agents.evaluation.records import (
    OUTDATED,
    UNPLAYABLE,
    EpisodeOptions,
    EpisodeRecord,
    Problem,
    Step,
)
from sql_env.agents.policies import Policy, Reply
from sql_env.errors import DataError, NotFoundError, ReplayError, ServerError, UsageError
from sql_env.models import Connection, SQLObservation
from sql_env.server.chat.endpoint import EndpointError
from sql_env.server.scorer import Scorer
from sql_env.vocabulary import RULES, Rule

_ENVIRONMENT_ERRORS = (OSError, DataError, ReplayError, ServerError, UsageError)


@dataclass(frozen=True, slots=True)
class Job:
    """An episode to play. With no task, the seed draws one."""

    task_id: str | None
    sample: int = 0
    seed: int | None = None
    votes: bool = False
    """Its answer's `result_key` is wanted, for a vote among the task's samples."""
    stored: EpisodeRecord | None = None
    """Its replies are graded again, and the policy is not asked."""

    @property
    def name(self) -> str:
        return self.task_id or f"seed-{self.seed}"


Play = Callable[[Job], Awaitable[EpisodeRecord]]
Watch = Callable[[SQLObservation, Step | None], None]
"""Is called with an episode's first observation, and then after each step."""


class Player:
    """Plays any number of episodes at once. `open_player` makes one."""

    def __init__(
        self, target: Target, reply: Reply, options: EpisodeOptions, stack: AsyncExitStack
    ) -> None:
        self._target = target
        self._reply = reply
        self._options = options
        self._reset_options = options.for_reset()
        self._stack = stack
        self._idle: list[Connection] = []

    async def __call__(self, job: Job, watch: Watch = lambda *_: None) -> EpisodeRecord:
        """A failure of the endpoint or the server is recorded. A bug is raised."""
        if job.stored is None:
            return await self._episode(job, self._reply, watch)
        recording = Recording(job.stored, self._options.style)
        return recording.record(await self._episode(job, recording.reply, recording.watch))

    async def _episode(self, job: Job, ask: Reply, watch: Watch) -> EpisodeRecord:
        progress = Progress(job.name, job.sample, self._options.verifier)
        try:
            async with self._connection() as connection:
                await self._play(connection, job, progress, ask, watch)
                return progress.record()
        except EndpointError as error:
            failure = Problem(kind=error.kind, message=str(error))
        except OutdatedError as error:
            failure = Problem(kind=OUTDATED, message=str(error))
        except _ENVIRONMENT_ERRORS as error:
            kind = UNPLAYABLE if not progress.has_begun and _is_refusal(error) else "environment"
            failure = Problem(kind=kind, message=str(error) or type(error).__name__)
        return progress.record(failure)

    async def _play(
        self, connection: Connection, job: Job, progress: Progress, ask: Reply, watch: Watch
    ) -> None:
        observation = await self._reset(connection, job)
        progress.begin(observation)
        watch(observation, None)
        while not observation.done:
            reply = await ask(observation, job.sample)
            progress.add_reply(reply)
            if not reply.text:
                break
            observation = await connection.step(reply.text)
            watch(observation, progress.add_step(reply.text, observation))

        task_id, turns = observation.task_id, progress.turns
        for rule in RULES:
            if rule != self._options.verifier and any(turn.graded for turn in turns):
                await self._replay(connection, task_id, turns, rule)
        for number, turn in enumerate(turns):
            if job.votes and turn.answer and turn.graded and not turn.graded.error:
                which = {"turn": number} if len(turns) > 1 else {}
                turn.result_key = await asyncio.to_thread(self._key, turn.answer, task_id, which)

    async def _replay(
        self, connection: Connection, task_id: str, turns: Sequence[TurnProgress], rule: Rule
    ) -> None:
        """Another rule's verdicts come from playing the graded replies again, which needs no gold.

        With one step for each turn, any reply brings the next question.
        """
        await self._reset(connection, Job(task_id), verifier=rule, max_steps=1)
        for turn in turns:
            observation = await connection.step(turn.graded.reply if turn.graded else "")
            turn.verdicts[rule] = bool(observation.correct)

    def _key(self, sql: str, task_id: str, which: dict[str, Any]) -> str | None:
        try:
            return self._scorer.score(sql, task_id, **which).result_key
        except ServerError:
            return None  # An older server has no /score. The task is then left out of the vote.

    @cached_property
    def _scorer(self) -> Scorer:
        """Under the rule that costs least, since a key is the same under all."""
        target, engine, now = self._target, self._options.engine, self._options.now
        options: dict[str, Any] = {"verifier": "bird", "engine": engine, "now": now}
        return Scorer(target.data, url=target.url, api_key=target.api_key, **options)

    async def _reset(self, connection: Connection, job: Job, **changes: object) -> SQLObservation:
        options = self._reset_options | changes
        return await connection.reset(task_id=job.task_id, seed=job.seed, view="text", **options)

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        if self._idle:
            connection = self._idle.pop()
        else:
            connection = await self._stack.enter_async_context(self._target.connect())
        try:
            yield connection
        finally:
            self._idle.append(connection)


@asynccontextmanager
async def open_player(
    target: Target, policy: Policy, options: EpisodeOptions
) -> AsyncIterator[Player]:
    async with policy.open() as reply, AsyncExitStack() as connections:
        yield Player(target, reply, options, connections)


def _is_refusal(error: Exception) -> bool:
    """Whether the task exists but cannot be played. A missing task or key is another matter."""
    if isinstance(error, ServerError):
        return error.code == "VALIDATION_ERROR"
    return isinstance(error, UsageError) and not isinstance(error, NotFoundError)


async def play_all(
    play: Play, jobs: Sequence[Job], concurrency: int, keep: Callable[[EpisodeRecord], None]
) -> None:
    """Hand each episode to `keep` as it ends. If `keep` raises, the rest are abandoned."""
    unplayed = iter(jobs)

    async def work() -> None:
        for job in unplayed:
            keep(await play(job))
            await asyncio.sleep(0)  # An episode in process may never wait, and Ctrl-C needs a turn.

    with first_error():
        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(jobs))):
                group.create_task(work())


@contextmanager
def first_error() -> Iterator[None]:
    """Raise the error that broke a TaskGroup as itself, so that callers can catch it by type."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
