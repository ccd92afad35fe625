"""Playing episodes with a policy: the one loop behind `inference.py` and `sql-env eval`."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from sql_env.agents.policies import Policy, Reply
from sql_env.agents.runs.recorder import Recorder, answer_action
from sql_env.agents.runs.records import (
    OUTDATED,
    UNPLAYABLE,
    EpisodeRecord,
    Problem,
    Step,
)
from sql_env.agents.targets import Target
from sql_env.errors import DataError, NotFoundError, ReplayError, ServerError, UsageError, validated
from sql_env.models import Connection, SQLAction, SQLObservation
from sql_env.options import EpisodeOptions, ScoreOptions
from sql_env.server.chat.endpoint import EndpointError, ModelReply
from sql_env.server.engines.registry import ENGINES
from sql_env.server.scoring import Item, renumbering
from sql_env.vocabulary import BUILT_IN_STYLES, RULES, Rule

_OF_THE_MODEL = ("prompt", "cut_replies", "prompt_cut", "temperature_dropped", "usage")
_ENVIRONMENT_ERRORS = (OSError, DataError, ReplayError, ServerError, UsageError)


@dataclass(frozen=True, slots=True)
class Job:
    """An episode to play. With no task, the seed draws one."""

    task_id: str | None
    sample: int = 0
    seed: int | None = None
    votes: bool = False
    """The answer's `result_key` is wanted, for a vote among the task's samples."""
    stored: EpisodeRecord | None = None
    """An earlier episode whose replies are graded again, in place of asking the policy."""

    @property
    def name(self) -> str:
        return self.task_id or f"seed-{self.seed}"


Play = Callable[[Job], Awaitable[EpisodeRecord]]
Watch = Callable[[SQLObservation, Step | None], None]
"""A callback that gets an episode's first observation, and then each step's."""


@asynccontextmanager
async def open_player(
    target: Target, policy: Policy, options: EpisodeOptions
) -> AsyncIterator["Player"]:
    """Open the policy, and yield a function that plays a job with it."""
    async with policy.open() as reply, AsyncExitStack() as connections:
        yield Player(target, reply, options, connections)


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
        """Play an episode. A failure of the endpoint or the server is recorded; a bug is raised."""
        if job.stored is None:
            return await self._episode(job, self._reply, watch)
        stored = _StoredReplies(job.stored, self._options)
        return stored.record(await self._episode(job, stored.reply, stored.watch))

    async def _episode(self, job: Job, ask: Reply, watch: Watch) -> EpisodeRecord:
        recorder = Recorder(job.name, job.sample, self._options.verifier)
        try:
            async with self._connection() as connection:
                await self._play(connection, job, recorder, ask, watch)
                return recorder.record()
        except EndpointError as error:
            failure = Problem(kind=error.kind, message=str(error))
        except _OutdatedError as error:
            failure = Problem(kind=OUTDATED, message=str(error))
        except _ENVIRONMENT_ERRORS as error:
            kind = UNPLAYABLE if not recorder.has_begun and _is_refusal(error) else "environment"
            failure = Problem(kind=kind, message=str(error) or type(error).__name__)
        return recorder.record(failure)

    async def _play(
        self, connection: Connection, job: Job, recorder: Recorder, ask: Reply, watch: Watch
    ) -> None:
        observation = await self._reset(connection, job)
        recorder.begin(observation)
        watch(observation, None)
        replies: list[ModelReply] = []
        while not observation.done:
            reply = await ask(observation, job.sample, replies)
            replies.append(reply)
            recorder.add_reply(reply)
            if not reply.text:
                if self._options.grades_last_query:
                    recorder.add_submission(await connection.step(answer_action("")))
                break
            observation = await connection.step(reply.text)
            watch(observation, recorder.add_step(reply.text, observation))

        task_id, turns, answers = observation.task_id, recorder.progress.turns, recorder.answers
        for rule in RULES:
            if rule != self._options.verifier and any(turn.graded for turn in turns):
                actions = [answer.action for answer in answers]
                for answer, seen in zip(
                    answers, await self._replay(connection, task_id, actions, rule), strict=True
                ):
                    answer.verdicts[rule] = bool(seen.correct)
        if self._options.mode == "exam":
            unanswered = [
                [] if t.graded else a.queries for t, a in zip(turns, answers, strict=True)
            ]
            recorder.right_unanswered = await self._right_query(connection, task_id, unanswered)
        for number, answer in enumerate(answers):
            if job.votes and answer.sql and not answer.error:
                fields = {"reply": answer.sql, "task_id": task_id, "turn": number}
                answer.result_key = await asyncio.to_thread(self._key, validated(Item, fields))

    async def _replay(
        self, connection: Connection, task_id: str, actions: Sequence[SQLAction | str], rule: Rule
    ) -> list[SQLObservation]:
        """Have an action for each turn graded under a rule, in a new episode. This needs no gold.

        With one step for each turn, any reply brings the next question.
        """
        await self._reset(connection, Job(task_id), verifier=rule, max_steps=1)
        return [await connection.step(action) for action in actions]

    async def _right_query(
        self, connection: Connection, task_id: str, queries: Sequence[Sequence[str]]
    ) -> Literal["last", "earlier"] | None:
        """Grade each turn's queries as answers, from the last back, until one is right."""
        is_last = [True] * len(queries)
        for tried in zip_longest(*(dict.fromkeys(reversed(own)) for own in queries), fillvalue=""):
            actions = [answer_action(sql) for sql in tried]
            seen = await self._replay(connection, task_id, actions, self._options.verifier)
            if right := [last for last, one in zip(is_last, seen, strict=True) if one.correct]:
                return "last" if any(right) else "earlier"
            # In a write task, a SELECT is refused as an answer, and is never the last query.
            is_last = [last and bool(one.error) for last, one in zip(is_last, seen, strict=True)]
        return None

    def _key(self, item: Item) -> str | None:
        """Get a result's key under the rule that costs least, since it is the same under all."""
        options = {"verifier": "bird", "engine": self._options.engine, "now": self._options.now}
        try:
            with renumbering([None]):
                return self._target.score([item], validated(ScoreOptions, options))[0].result_key
        except ServerError:
            return None  # The episode keeps its verdicts, and its task is left out of the vote.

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


def _is_refusal(error: Exception) -> bool:
    """Tell whether the task exists but cannot be played, as opposed to a missing task or key."""
    if isinstance(error, ServerError):
        return error.code == "VALIDATION_ERROR"
    return isinstance(error, UsageError) and not isinstance(error, NotFoundError)


class _OutdatedError(Exception):
    """The stored replies do not answer what the task asks today, so the model must play again."""


class _StoredReplies:
    """Gives a stored episode's replies turn by turn, and checks that they still fit its task."""

    def __init__(self, stored: EpisodeRecord, options: EpisodeOptions) -> None:
        self._stored, self._options = stored, options
        self._turns = stored.each_turn()
        self._left = [
            deque(step for step in stored.steps if step.turn == number)
            for number in range(len(self._turns))
        ]
        self._steps: list[Step] = []

    async def reply(self, seen: SQLObservation, *_: object) -> ModelReply:
        left, cut_short = self._left[seen.turn], self._turns[seen.turn].cut_short
        # A model that fell silent is not marked so if its last query was graded as right.
        if not (left or cut_short or self._options.grades_last_query):
            raise _OutdatedError("The step that ended the episode does not end it any more")
        return ModelReply(left[0].reply if left else "", cut_short)

    def watch(self, seen: SQLObservation, step: Step | None) -> None:
        """Raise _OutdatedError at a question that the model was not asked."""
        if step is None:
            if not self._opens_alike(seen):
                raise _OutdatedError("The task's prompt has changed")
            return
        left = self._left[step.turn]
        if seen.turn != step.turn and not self._goes_on_alike(seen, left[-1]):
            raise _OutdatedError("A later question of the dialogue has changed")
        # A step that is not graded keeps the response that the model saw.
        stored, is_graded = left.popleft(), seen.correct is not None
        self._steps.append(step if is_graded else stored.model_copy(update={"reward": step.reward}))

    def record(self, replayed: EpisodeRecord) -> EpisodeRecord:
        """Join the new grades to what the model read and wrote."""
        kept = {name: getattr(self._stored, name) for name in _OF_THE_MODEL}
        kept["tools"] = self._stored.tools or replayed.tools  # An older file has none.
        return replayed.model_copy(update={**kept, "steps": tuple(self._steps)})

    def _opens_alike(self, seen: SQLObservation) -> bool:
        """Compare the prompts. The data that they show may differ, as may a built-in system one."""
        stored = self._stored
        if (seen.turn_count, seen.faulty_query) != (len(self._turns), stored.faulty_query):
            return False
        was, now = ([m["content"] for m in prompt] for prompt in (stored.prompt, seen.messages))
        engine = ENGINES[seen.engine].name
        if engine in now[0] and engine not in "".join(was):
            return False
        first = -1 if self._options.style in BUILT_IN_STYLES else 0
        pattern = re.escape("\n".join(now[first:]))
        for data in filter(None, (seen.schema, seen.faulty_result)):
            pattern = pattern.replace(re.escape(data), ".*")
        return re.fullmatch(pattern, "\n".join(was[first:]), re.DOTALL) is not None

    def _goes_on_alike(self, seen: SQLObservation, last_of_turn: Step) -> bool:
        """Compare the next question, with its evidence and hint, with the stored response's end."""
        question, response = seen.task_description, seen.messages[-1]["content"]
        is_same = question == self._turns[seen.turn].question
        return is_same and last_of_turn.response.endswith(response[response.rfind(question) :])
