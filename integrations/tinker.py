"""SQLEnv as a data set of tinker-cookbook's RL loop. See docs/training.md."""

import asyncio
import logging
import math
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import chz
from tinker import ModelInput
from tinker_cookbook.rl.types import (
    STOP_METRIC_PREFIX,
    ActionExtra,
    Env,
    EnvGroupBuilder,
    InitialObservationOverflow,
    RLDataset,
    RLDatasetBuilder,
    StepResult,
    StopReason,
)
from tinker_cookbook.tokenizer_utils import get_tokenizer

from sql_env.agents.rollouts import TokenEpisode, training_options
from sql_env.agents.runs.run_file import TrainingRun
from sql_env.agents.targets import ListedTask, Target, TaskFilter
from sql_env.errors import UsageError
from sql_env.integrations.settings import (
    FitTasks,
    run_to_record,
    target_and_options,
    trainable_tasks,
    with_template_variables,
)
from sql_env.server.chat.tokenizers import load_chat

__all__ = ["SQLDatasetBuilder"]

logger = logging.getLogger(__name__)

_LIMITS = {"max_steps": StopReason.MAX_TURNS, "max_tokens": StopReason.MAX_TOKENS}


@chz.chz
class SQLDatasetBuilder(RLDatasetBuilder):
    """The `dataset_builder` of a run. The model's own chat template stands in for a renderer."""

    model_name: str = chz.field(doc="The model, whose tokenizer writes the transcript")
    split: str = chz.field(doc="The tasks to train on")
    test_split: str | None = chz.field(default=None, doc="The tasks to test on, once each")
    batch_size: int = chz.field(default=32, doc="Tasks in a batch")
    group_size: int = chz.field(default=8, doc="Episodes of each task")
    seed: int = chz.field(default=0, doc="Decides the order of the tasks")
    record: str | None = chz.field(default=None, doc="A run file for the episodes of training")
    chat_template_kwargs: dict[str, Any] = chz.field(
        default_factory=dict, doc="Variables of the chat template, such as enable_thinking"
    )
    options: dict[str, Any] = chz.field(
        default_factory=dict,
        doc="Where to play, such as `url` or `data`, and reset options, as in `rollout`",
    )

    async def __call__(self) -> tuple[RLDataset, RLDataset | None]:
        if min(self.batch_size, self.group_size) < 1:
            raise UsageError("batch_size and group_size must each be at least 1")
        train = await asyncio.to_thread(self._dataset, self.split, self.group_size)
        train.run = run_to_record(self.record or self.options.get("record"), self.model_name)
        random.Random(self.seed).shuffle(train.order)
        if not self.test_split:
            return train, None
        return train, await asyncio.to_thread(self._dataset, self.test_split, 1)

    def _dataset(self, split: str, group_size: int) -> "_Dataset":
        target, options = self._where_and_how()
        wanted = TaskFilter(split, *map(options.get, ("difficulty", "db_id", "engine")))
        tasks = trainable_tasks(target, wanted)
        return _Dataset(self, tasks, list(range(len(tasks))), group_size)

    def _where_and_how(self) -> tuple[Target, dict[str, Any]]:
        if "api_key" in self.options:
            raise UsageError("A run's config is logged, so put the server's key in SQL_ENV_API_KEY")
        tokenizer = with_template_variables(
            get_tokenizer(self.model_name), self.chat_template_kwargs, self.options.get("url")
        )
        settings = {**self.options, "api_key": os.getenv("SQL_ENV_API_KEY")}
        target, options = target_and_options(settings, tokenizer)
        options.pop("record", None)
        return target, training_options(options)


@dataclass
class _Dataset(RLDataset):
    builder: SQLDatasetBuilder
    tasks: list[ListedTask] | FitTasks
    order: list[int]
    group_size: int
    run: TrainingRun | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.builder.batch_size)

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        size = self.builder.batch_size
        batch = self.order[index * size : (index + 1) * size]
        return [
            _Group(self.builder, self.tasks[n].task_id, self.group_size, self.run, index)
            for n in batch
        ]


@dataclass
class _Group(EnvGroupBuilder):
    """Episodes of one task. Until it is played it holds only settings, so it can be pickled."""

    builder: SQLDatasetBuilder
    task_id: str
    size: int
    run: TrainingRun | None
    batch: int
    _episodes: list[TokenEpisode] = field(default_factory=list, init=False)

    async def make_envs(self) -> Sequence[Env]:
        target, options = self.builder._where_and_how()
        stop = load_chat(target.tokenizer).stop_tokens
        episodes = [TokenEpisode(target, self.run, self.batch) for _ in range(self.size)]
        self._episodes += episodes
        return [_Env(episode, options | {"task_id": self.task_id}, stop) for episode in episodes]

    async def cleanup(self) -> None:
        episodes, self._episodes = self._episodes, []
        closed = await asyncio.gather(*(e.aclose() for e in episodes), return_exceptions=True)
        for error in filter(None, closed):
            logger.warning("An episode of %s was not closed or recorded: %s", self.task_id, error)

    def logging_tags(self) -> list[str]:
        return ["sql_env"]


@dataclass
class _Env(Env):
    episode: TokenEpisode
    options: Mapping[str, Any]
    stop: list[int]

    async def initial_observation(
        self,
    ) -> tuple[ModelInput, list[int]] | InitialObservationOverflow:
        await self.episode.start(self.options)
        first = self.episode.observation
        if first.done:
            return InitialObservationOverflow(0.0, _final_metrics(self.episode))
        return ModelInput.from_ints(first.tokens), self.stop

    async def step(self, action: list[int], *, extra: ActionExtra | None = None) -> StepResult:
        await self.episode.step(action)
        last = self.episode.observation
        return StepResult(
            reward=last.reward or 0.0,
            episode_done=last.done,
            next_observation=ModelInput.from_ints(last.tokens),
            next_stop_condition=self.stop,
            metrics=_final_metrics(self.episode) if last.done else {},
            logs={"task_id": last.task_id},
        )


def _final_metrics(episode: TokenEpisode) -> dict[str, float]:
    reason = _LIMITS.get(episode.observation.stop_reason or "", StopReason.COMPLETED)
    return episode.record().metrics() | {f"{STOP_METRIC_PREFIX}{reason}": 1.0}
