"""SQLEnv as an environment of skyrl-gym. See docs/training.md."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput
from skyrl_gym.metrics import default_aggregate_metrics

from sql_env.agents.runs.recorder import TrainingRecorder
from sql_env.agents.targets import BlockingConnection
from sql_env.errors import UsageError
from sql_env.integrations.settings import (
    fit_task_id,
    options_of_row,
    plain,
    run_to_record,
    steps_within,
    target_and_options,
)
from sql_env.models import Message, SQLObservation

__all__ = ["SQLTextEnv", "register"]


def register(name: str = "sql_env", **settings: Any) -> None:
    """Let rows whose `env_class` is `name` be played. Call it where the trainer runs.

    Args:
        name: The id in skyrl-gym's registry.
        **settings: As in `rollout`: where to play, such as `url` or `data`, a run file to
            `record` in, and reset options.
    """
    skyrl_gym.register(name, f"{__name__}:SQLTextEnv", kwargs={"settings": settings})


class SQLTextEnv(BaseTextEnv):
    """One episode, in messages. SkyRL applies the chat template and keeps the tokens.

    Args:
        env_config: More settings, from SkyRL's config. They win over `settings`.
        extras: The data set's row, with the generator's `max_turns`.
        settings: Those given to `register`.
    """

    def __init__(
        self,
        env_config: object = None,
        extras: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        row = extras or {}
        self._target, configured = target_and_options(
            {**(settings or {}), **plain(env_config or {})}
        )
        self._run = run_to_record(configured.pop("record", None))
        self._most_turns = row.get("max_turns")
        self._options = options_of_row(row, configured, self._most_turns)
        if self._options.get("max_tokens") is not None:
            raise UsageError("SkyRL keeps the tokens: set its max_input_length, not max_tokens")
        self._extra_info = row.get("extra_info")
        self._connection: BlockingConnection | None = None
        self._recorder: TrainingRecorder | None = None
        self._is_recorded = False

    def init(self, prompt: Any = None) -> tuple[list[Message], dict[str, Any]]:
        """Start the episode. The row's prompt is ignored, since the run's options may change it."""
        self._connection = self._connection or BlockingConnection(self._target)
        try:
            first = self._start(self._connection)
        except UsageError:
            self.close()
            raise
        options = self._options | {"max_steps": first.steps_left}
        self._recorder, self._is_recorded, self.turns = TrainingRecorder(first, options), False, 0
        self.max_turns = first.steps_left * first.turn_count
        return first.messages, {"task_id": first.task_id}

    def _start(self, connection: BlockingConnection) -> SQLObservation:
        task_id, engine = self._options["task_id"], self._options.get("engine")
        task_id = fit_task_id(self._target, task_id, self._extra_info, engine)
        options = {**self._options, "task_id": task_id, "view": "text"}
        first = connection.reset(**options)
        if first.reply_style == "tools":
            raise UsageError(
                "SkyRL declares no tools to the chat template, so it cannot carry the tools "
                "style. Choose another, such as tags"
            )
        steps = steps_within(self._most_turns, first)
        fits = steps == first.steps_left
        return first if fits else connection.reset(**options | {"max_steps": steps})

    def step(self, action: str) -> BaseTextEnvStepOutput:
        if self._connection is None or self._recorder is None:
            raise UsageError("There is no episode to step: call init first")
        last = self._connection.step(action)
        self.turns += 1
        self._recorder.add_step(action, last)
        if last.done:
            self._record()
        return BaseTextEnvStepOutput(
            observations=[] if last.done else last.messages[-1:],
            reward=last.reward or 0.0,
            done=last.done,
            metadata={"stop_reason": last.stop_reason, "error": last.error and last.error.kind},
        )

    def get_metrics(self) -> dict[str, Any]:
        """SkyRL hands those of a batch to `aggregate_metrics`, and logs what that gives."""
        if self._recorder is None:
            return {}
        episode = self._recorder.record()
        own = {"turns": self.turns, "score": episode.score, "task_id": episode.task_id}
        return episode.metrics() | own

    @staticmethod
    def aggregate_metrics(metrics: list[dict[str, Any]]) -> dict[str, float]:
        """Average each figure, and add the share of tasks whose episodes all scored alike."""
        scores = defaultdict(set)
        for episode in filter(None, metrics):
            scores[episode["task_id"]].add(episode["score"])
        equal = [{"equal_groups": len(group) == 1} for group in scores.values()]
        return default_aggregate_metrics([*metrics, *equal])

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        self._record()  # SkyRL ends an episode itself when the transcript is too long.

    def _record(self) -> None:
        if self._run and self._recorder and not self._is_recorded:
            self._is_recorded = True
            self._run.append([self._recorder.record()])
