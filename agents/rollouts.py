"""Playing a batch of episodes token for token, and laying them out for a trainer."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

import numpy
from anyio.from_thread import BlockingPortal, start_blocking_portal

from sql_env.agents.generation import AsyncGenerate, Generate, is_async
from sql_env.agents.runs.recorder import TrainingRecorder
from sql_env.agents.runs.records import EpisodeRecord
from sql_env.agents.runs.run_file import TrainingRun
from sql_env.agents.targets import RemoteTarget, Target, target_for
from sql_env.errors import TokenizerError, UsageError
from sql_env.models import Connection, ReturnTensors, SQLAction, SQLObservation, converter
from sql_env.server.chat.tokenizers import load_chat
from sql_env.server.episode.resources import Paths

T = TypeVar("T")
_Options = dict[str, Any]

_CONCURRENCY = 256


@dataclass(frozen=True, slots=True, eq=False)
class Rollouts:
    """A row an episode, in the order asked for, padded on the right.

    Attributes:
        tokens: Whole transcripts, int64, shaped (episodes, longest).
        attention_mask: 0 on padding.
        loss_mask: 1 on exactly the tokens that `generate` sampled.
        logprobs: float32: what `generate` gave for the token in the same place, and 0 elsewhere.
        rewards: Each episode's final score, float32, shaped (episodes,).
        observations: Each episode's last observation, with its messages and stop reason.
        records: Each episode as a run file holds it. Its `metrics()` are for a trainer's log.
    """

    tokens: Any
    attention_mask: Any
    loss_mask: Any
    logprobs: Any
    rewards: Any
    observations: tuple[SQLObservation, ...]
    records: tuple[EpisodeRecord, ...]


def rollout(
    generate: Generate | AsyncGenerate,
    tokenizer: object,
    episodes: Iterable[str | Mapping[str, Any]],
    *,
    url: str | None = None,
    api_key: str | None = None,
    data: Paths | None = None,
    system_prompt: str | None = None,
    styles: Paths | None = None,
    record: str | os.PathLike[str] | None = None,
    return_tensors: ReturnTensors = "auto",
    **options: Any,
) -> Rollouts:
    """Play episodes side by side, with one call of `generate` a turn for all that go on.

    Args:
        generate: Takes a list of prompts as token ids, and gives `(ids, logprobs)` for each.
            It runs in the caller's thread. An async one is used as `rollout_async` uses it.
        tokenizer: The model's: an object, or a Hugging Face name or folder.
        episodes: A task id, or a mapping of reset options, for each episode.
        url: The server to play on. By default episodes are played in this process.
        api_key: That server's key.
        data: In process, Spider or BIRD folders, or task files.
        system_prompt: In process, replaces the built-in one.
        styles: In process, files or folders of your own styles.
        record: A run file, to which each finished episode is appended.
        return_tensors: "pt", "np", None for lists, or "auto": torch if installed, else NumPy.
        **options: Reset options for every episode. `mode` is "exam" unless given.

    Raises:
        TokenizerError: The server's tokenizer is not the model's. Nothing has been generated.
    """
    converter(return_tensors)  # A bad value is refused before the work, not after it.
    target = target_for(url, api_key, data, tokenizer, system_prompt, styles)
    each = _options_of_each(episodes, options)
    run = None if record is None else TrainingRun(record, tokenizer)
    batch = [TokenEpisode(target, run) for _ in each]
    # The event loop has its own thread, so it answers a server's pings during a long generation,
    # and a caller who is already inside a loop, as in a notebook, can call this too.
    with start_blocking_portal() as portal:
        if is_async(generate):
            portal.call(_play_each, generate, batch, each, _CONCURRENCY)
        else:
            _play_in_lock_step(portal, generate, batch, each)
    return _padded(batch, tokenizer, return_tensors)


async def rollout_async(
    generate: AsyncGenerate,
    tokenizer: object,
    episodes: Iterable[str | Mapping[str, Any]],
    *,
    concurrency: int = _CONCURRENCY,
    url: str | None = None,
    api_key: str | None = None,
    data: Paths | None = None,
    system_prompt: str | None = None,
    styles: Paths | None = None,
    record: str | os.PathLike[str] | None = None,
    return_tensors: ReturnTensors = "auto",
    **options: Any,
) -> Rollouts:
    """Play each episode at its own pace, so that a slow reply holds up no other.

    The first failure cancels the other episodes, and is raised as it is.

    Args:
        generate: An async function that takes one prompt as token ids, and gives
            `(ids, logprobs)`. It runs in the caller's event loop.
        concurrency: How many episodes are under way at once.

    The other arguments are those of `rollout`.
    """
    converter(return_tensors)
    if not isinstance(concurrency, int) or concurrency < 1:
        raise UsageError(f"concurrency must be a whole number of at least 1, not {concurrency!r}")
    target = target_for(url, api_key, data, tokenizer, system_prompt, styles)
    each = _options_of_each(episodes, options)
    run = None if record is None else TrainingRun(record, tokenizer)
    batch = [TokenEpisode(target, run) for _ in each]
    await _play_each(generate, batch, each, concurrency)
    return _padded(batch, tokenizer, return_tensors)


def training_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the reset options of a training episode: an exam, unless they say otherwise."""
    if "view" in options:
        raise UsageError("A rollout holds whole transcripts, so it takes no `view`")
    return {"mode": "exam", **options}


class TokenEpisode:
    """An episode under way, with a logprob for each token of its transcript.

    Close it after use. If it has ended by then, it is appended to `run`.
    """

    observation: SQLObservation

    def __init__(
        self, target: Target, run: TrainingRun | None = None, trainer_step: int | None = None
    ) -> None:
        self.logprobs: list[float] = []
        self._target, self._run, self._trainer_step = target, run, trainer_step
        self._recorder: TrainingRecorder | None = None
        self._stack = AsyncExitStack()
        self._connection: Connection | None = None

    def record(self) -> EpisodeRecord:
        """Return the episode so far, as a run file holds it."""
        if self._recorder is None:
            raise UsageError("There is no episode to record")
        return self._recorder.record()

    async def start(self, options: Mapping[str, Any]) -> None:
        """Reset, and raise TokenizerError if a server's tokenizer is not the model's."""
        if self._connection is None:
            self._connection = await self._stack.enter_async_context(self._target.connect())
        self.logprobs = []
        self._see(await self._connection.reset(**options), [])
        self._check_tokenizer()
        self._recorder = TrainingRecorder(self.observation, options)

    async def step(self, ids: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        """Play the sampled ids. Without `logprobs`, each is recorded as NaN."""
        if self._connection is None or self._recorder is None:
            raise UsageError("There is no episode to step")
        if logprobs is None:
            logprobs = [math.nan] * len(ids)
        if len(ids) != len(logprobs):
            raise UsageError(f"generate gave {len(ids)} ids but {len(logprobs)} logprobs")
        before = len(self.observation.messages)
        self._see(await self._connection.step(SQLAction(tokens=ids)), logprobs)
        added = self.observation.messages[before:]
        reply = next((each["content"] for each in added if each["role"] == "assistant"), "")
        self._recorder.add_step(reply, self.observation)

    async def aclose(self) -> None:
        was_open, self._connection = self._connection is not None, None
        await self._stack.aclose()
        if was_open and self._run and self._recorder and self.observation.done:
            self._run.append([self.record()], self._trainer_step)

    def _see(self, observation: SQLObservation, logprobs: Sequence[float]) -> None:
        # A reply with an id beyond the vocabulary is left out, so the mask says what was kept.
        sampled = map(float, logprobs)
        appended = observation.loss_mask[len(self.logprobs) :]
        self.logprobs += [next(sampled) if own else 0.0 for own in appended]
        self.observation = observation

    def _check_tokenizer(self) -> None:
        """Every episode is checked, since replicas behind one address may differ."""
        if not isinstance(self._target, RemoteTarget):
            return
        ours, theirs = load_chat(self._target.tokenizer), self.observation.tokenizer_id
        if theirs != ours.fingerprint:
            raise TokenizerError(
                f"The server at {self._target.url} has the tokenizer {theirs}, but the model has "
                f"{ours.fingerprint} ({ours.name}): the vocabulary or the chat template differs. "
                "Start the server with SQL_ENV_TOKENIZER set to the model's"
            )


def sampled_span(loss_mask: list[int]) -> slice:
    """Span the first sampled token to the last. What follows could only cost compute."""
    if 1 not in loss_mask:  # No trainer takes an empty completion, so it gets one masked token.
        return slice(len(loss_mask) - 1, len(loss_mask))
    return slice(loss_mask.index(1), len(loss_mask) - loss_mask[::-1].index(1))


async def for_each(
    items: Collection[T], work: Callable[[T], Awaitable[None]], concurrency: int
) -> None:
    """Work on the items in order, `concurrency` at once. The first failure cancels the rest."""
    waiting = iter(items)

    async def worker() -> None:
        for item in waiting:
            await work(item)
            await asyncio.sleep(0)  # An episode in process may never wait, and Ctrl-C needs a turn.

    with first_error():
        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(items))):
                group.create_task(worker())


@contextmanager
def first_error() -> Iterator[None]:
    """Raise the error that broke a TaskGroup as itself, so that callers can catch it by type."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def _options_of_each(
    episodes: Iterable[str | Mapping[str, Any]], shared: Mapping[str, Any]
) -> list[_Options]:
    if isinstance(episodes, str | Mapping):
        raise UsageError(f"episodes must be a list, such as [{episodes!r}]")
    each = [
        training_options({**shared, **(own if isinstance(own, Mapping) else {"task_id": own})})
        for own in episodes
    ]
    if not each:
        raise UsageError("episodes is empty: give a task id or reset options for each")
    return each


async def _play_each(
    generate: AsyncGenerate, batch: list[TokenEpisode], each: list[_Options], concurrency: int
) -> None:
    async def play(position: int) -> None:
        async with aclosing(batch[position]) as episode:
            await episode.start(each[position])
            while not episode.observation.done:
                reply = generate(episode.observation.tokens)
                if not isawaitable(reply):
                    raise UsageError("generate must be async. Give a plain one to `rollout`")
                ids, logprobs = await reply
                await episode.step(ids, logprobs)

    await for_each(range(len(batch)), play, concurrency)


def _play_in_lock_step(
    portal: BlockingPortal, generate: Any, batch: list[TokenEpisode], each: list[_Options]
) -> None:
    try:
        starts = zip(batch, each, strict=True)
        _together(portal, [partial(episode.start, options) for episode, options in starts])
        while playing := [episode for episode in batch if not episode.observation.done]:
            _play_turn(portal, generate, playing)
    finally:
        _together(portal, [episode.aclose for episode in batch])


def _together(portal: BlockingPortal, calls: Sequence[Callable[[], Awaitable[None]]]) -> None:
    """Run the calls concurrently. Once all have ended, raise the first failure."""
    futures = [portal.start_task_soon(call) for call in calls]
    wait(futures)
    for future in futures:
        future.result()


def _play_turn(portal: BlockingPortal, generate: Generate, playing: Sequence[TokenEpisode]) -> None:
    replies = list(generate([episode.observation.tokens for episode in playing]))
    if len(replies) != len(playing):
        raise UsageError(f"generate gave {len(replies)} replies to {len(playing)} prompts")
    steps = zip(playing, replies, strict=True)
    _together(portal, [partial(episode.step, ids, logprobs) for episode, (ids, logprobs) in steps])


def _padded(
    batch: Sequence[TokenEpisode], tokenizer: object, return_tensors: ReturnTensors
) -> Rollouts:
    pad_id = getattr(tokenizer, "pad_token_id", None) or 0
    observations = tuple(episode.observation for episode in batch)
    lengths = numpy.array([len(observation.tokens) for observation in observations])
    present = numpy.arange(lengths.max()) < lengths[:, None]

    def table(rows: Sequence[Sequence[float]], dtype: type, padding: int = 0) -> Any:
        array: numpy.ndarray = numpy.full(present.shape, padding, dtype)
        array[present] = numpy.concatenate(rows)
        return _as_asked(array, return_tensors)

    scores = [observation.final_score for observation in observations]
    return Rollouts(
        tokens=table([observation.tokens for observation in observations], numpy.int64, pad_id),
        attention_mask=_as_asked(present.astype(numpy.int64), return_tensors),
        loss_mask=table([observation.loss_mask for observation in observations], numpy.int64),
        logprobs=table([episode.logprobs for episode in batch], numpy.float32),
        rewards=_as_asked(numpy.array(scores, numpy.float32), return_tensors),
        observations=observations,
        records=tuple(episode.record() for episode in batch),
    )


def _as_asked(array: numpy.ndarray, return_tensors: ReturnTensors) -> Any:
    if return_tensors is None:
        return array.tolist()
    if isinstance(converter(return_tensors)([]), numpy.ndarray):
        return array
    import torch

    return torch.from_numpy(array)
