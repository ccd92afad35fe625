"""Playing episodes with a policy: the one loop behind `inference.py` and `sql-env eval`."""

import asyncio
import hashlib
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sql_env.agents.connect import Target
from sql_env.agents.evaluation.records import (
    OUTDATED,
    UNPLAYABLE,
    EpisodeRecord,
    Problem,
    Step,
    TurnRecord,
    query_in,
)
from sql_env.agents.policies import Policy, Reply
from sql_env.errors import DataError, NotFoundError, ReplayError, ServerError, UsageError
from sql_env.models import Connection, Message, SQLObservation
from sql_env.options import EpisodeOptions
from sql_env.server.actions.replies import END_OF_REASONING
from sql_env.server.chat.endpoint import CutShort, EndpointError, ModelReply, Usage
from sql_env.server.engines.registry import ENGINES
from sql_env.server.scorer import Scorer
from sql_env.vocabulary import BUILT_IN_STYLES, RULES, Miss, Rule

_OF_THE_MODEL = ("prompt", "cut_replies", "prompt_cut", "temperature_dropped", "usage")


class OutdatedError(Exception):
    """The stored replies do not answer what the task asks today, so the model must play again."""


class Recording:
    """Gives a stored episode's replies turn by turn, and checks that they still fit its task."""

    def __init__(self, stored: EpisodeRecord, style: str) -> None:
        self._stored, self._style = stored, style
        self._turns = stored.each_turn()
        self._left = [
            deque(step for step in stored.steps if step.turn == number)
            for number in range(len(self._turns))
        ]
        self._steps: list[Step] = []

    async def reply(self, seen: SQLObservation, _: int) -> ModelReply:
        left, cut_short = self._left[seen.turn], self._turns[seen.turn].cut_short
        if not left and not cut_short:
            raise OutdatedError("The step that ended the episode does not end it any more")
        return ModelReply(left[0].reply if left else "", cut_short)

    def watch(self, seen: SQLObservation, step: Step | None) -> None:
        """Raise OutdatedError at a question that the model was not asked."""
        if step is None:
            if not self._opens_alike(seen):
                raise OutdatedError("The task's prompt has changed")
            return
        left = self._left[step.turn]
        if seen.turn != step.turn and not self._goes_on_alike(seen, left[-1]):
            raise OutdatedError("A later question of the dialogue has changed")
        # A step that is not graded keeps the response that the model saw.
        stored, is_graded = left.popleft(), seen.correct is not None
        self._steps.append(step if is_graded else stored.model_copy(update={"reward": step.reward}))

    def record(self, replayed: EpisodeRecord) -> EpisodeRecord:
        """Join the new grades to what the model read and wrote."""
        kept = {name: getattr(self._stored, name) for name in _OF_THE_MODEL}
        return replayed.model_copy(update={**kept, "steps": tuple(self._steps)})

    def _opens_alike(self, seen: SQLObservation) -> bool:
        """What a prompt shows of the data may differ, and so may a built-in system prompt."""
        stored = self._stored
        if (seen.turn_count, seen.faulty_query) != (len(self._turns), stored.faulty_query):
            return False
        was, now = ([m["content"] for m in prompt] for prompt in (stored.prompt, seen.messages))
        engine = ENGINES[seen.engine].name
        if engine in now[0] and engine not in "".join(was):
            return False
        first = -1 if self._style in BUILT_IN_STYLES else 0
        pattern = re.escape("\n".join(now[first:]))
        for data in filter(None, (seen.schema, seen.faulty_result)):
            pattern = pattern.replace(re.escape(data), ".*")
        return re.fullmatch(pattern, "\n".join(was[first:]), re.DOTALL) is not None

    def _goes_on_alike(self, seen: SQLObservation, last_of_turn: Step) -> bool:
        """The next question ends a turn's last response, with its evidence and hint."""
        question, response = seen.task_description, seen.messages[-1]["content"]
        is_same = question == self._turns[seen.turn].question
        return is_same and last_of_turn.response.endswith(response[response.rfind(question) :])


_WORD = re.compile(r"\w+")
_SMALLEST_CONTEXT = 2000


@dataclass(slots=True)
class TokenCounts:
    """Takes each of an episode's replies in turn, with the messages that it answered."""

    total: Usage | None = None
    cut_replies: int = 0
    prompt_cut: bool = False
    """The endpoint counted too few tokens of a prompt, though its counts may be made up."""
    _last_prompt_tokens: int = 0

    def add(self, messages: Sequence[Message], reply: ModelReply) -> None:
        """Raise if the endpoint dropped part of the prompt, as Ollama does without a word."""
        self.cut_replies += reply.cut_short in ("out_of_tokens", "out_of_context")
        if (usage := reply.usage) is None:
            return
        read, fewest = usage.prompt_tokens, self._fewest_tokens(messages)
        self.prompt_cut |= 0 < read < fewest
        # Some proxies give one small count for every prompt, which proves nothing.
        if 0 < read < fewest and (read < self._last_prompt_tokens or read >= _SMALLEST_CONTEXT):
            raise EndpointError(
                "prompt_cut",
                f"The endpoint read {read:,} tokens of a prompt that has at least {fewest:,}. "
                "Serve the model with a longer context: in Ollama, OLLAMA_CONTEXT_LENGTH",
            )
        self._last_prompt_tokens = read
        before = self.total or Usage(prompt_tokens=0, completion_tokens=0)
        self.total = Usage(
            prompt_tokens=before.prompt_tokens + usage.prompt_tokens,
            completion_tokens=before.completion_tokens + usage.completion_tokens,
        )

    def _fewest_tokens(self, messages: Sequence[Message]) -> int:
        """A word is at least a token, and a transcript grows, unless a template drops reasoning."""
        words = sum(len(_WORD.findall(m["content"])) for m in messages if m["role"] != "assistant")
        if any(END_OF_REASONING.search(message["content"]) for message in messages):
            return words
        return max(words, self._last_prompt_tokens + 1)


@dataclass(slots=True)
class TurnProgress:
    """One question of the episode."""

    question: str = ""
    verdicts: dict[Rule, bool] = field(default_factory=lambda: dict.fromkeys(RULES, False))
    cut_short: CutShort | None = None
    """Of the model's last reply to it, unless that was right."""
    graded: Step | None = None
    """The last step that was graded."""
    answer: str | None = None
    miss: Miss | None = None
    result_key: str | None = None

    def record(self, *, failed: bool) -> TurnRecord:
        return TurnRecord(
            question=self.question,
            verdicts=None if failed else self.verdicts,
            answer=self.answer,
            answer_error=self.graded.error if self.graded else None,
            miss=self.miss,
            cut_short=None if failed else self.cut_short,
        )


class Progress:
    """Is told of the reset, and then of each reply and its step. `rule` is the one in play."""

    def __init__(self, name: str, sample: int, rule: Rule) -> None:
        self._sample, self._rule = sample, rule
        self._first = self._last = SQLObservation(task_id=name)
        self._steps: list[Step] = []
        self._tokens = TokenCounts()
        self._temperature_dropped = False
        self.has_begun = False
        self.turns = [TurnProgress()]

    def begin(self, observation: SQLObservation) -> None:
        self._first = self._last = observation
        self.has_begun = True
        self.turns = [TurnProgress() for _ in range(observation.turn_count)]
        self.turns[0].question = observation.task_description

    def add_reply(self, reply: ModelReply) -> None:
        self._tokens.add(self._last.messages, reply)
        self._temperature_dropped |= reply.temperature_dropped
        self.turns[self._last.turn].cut_short = reply.cut_short

    def add_step(self, reply: str, observation: SQLObservation) -> Step:
        """The observation's verdict is of the turn that was answered, though it asks the next."""
        last, error = observation.messages[-1], observation.error
        step = Step(
            reply=reply,
            response="" if last["role"] == "assistant" else last["content"],
            reward=float(observation.reward or 0.0),
            error=Problem(kind=error.kind, message=error.message) if error else None,
            turn=self._last.turn,
        )
        if observation.correct is not None:
            turn = self.turns[step.turn]
            turn.graded, turn.miss = step, observation.miss
            turn.answer = query_in(reply, observation.reply_style)
            turn.verdicts[self._rule] = observation.correct
            turn.cut_short = None if observation.correct else turn.cut_short
        self.turns[observation.turn].question = observation.task_description
        self._steps.append(step)
        self._last = observation
        return step

    def record(self, failure: Problem | None = None) -> EpisodeRecord:
        first, last = self._first, self._last
        turns = tuple(turn.record(failed=bool(failure)) for turn in self.turns)
        telling = next((turn for turn in turns if turn.reason(self._rule)), turns[-1])
        verdicts = {rule: all(turn.is_correct(rule) for turn in turns) for rule in RULES}
        ran_out = turns[last.turn].cut_short in ("out_of_tokens", "out_of_context")
        return EpisodeRecord(
            task_id=first.task_id,
            sample=self._sample,
            difficulty=first.difficulty,
            question=first.task_description,
            verdicts=None if failure else verdicts,
            failure=failure,
            score=last.final_score or min(1.0, sum(step.reward for step in self._steps)),
            stop_reason=last.stop_reason or ("max_tokens" if ran_out else None),
            prompt=tuple(first.messages),
            steps=tuple(self._steps),
            answer=telling.answer,
            answer_error=telling.answer_error,
            miss=telling.miss,
            result_key=self._result_key(),
            cut_short=next((turn.cut_short for turn in turns if turn.cut_short), None),
            cut_replies=self._tokens.cut_replies,
            prompt_cut=self._tokens.prompt_cut,
            temperature_dropped=self._temperature_dropped,
            usage=self._tokens.total,
            kind=first.kind,
            faulty_query=first.faulty_query,
            faulty_result=first.faulty_result,
            turns=turns if first.kind == "dialogue" else (),
        )

    def _result_key(self) -> str | None:
        """Two dialogues vote together only if every turn gave the same result in both."""
        keys = [turn.result_key for turn in self.turns if turn.result_key]
        if len(keys) < len(self.turns):
            return None
        if len(keys) == 1:
            return keys[0]
        return hashlib.blake2b(" ".join(keys).encode(), digest_size=16).hexdigest()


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
