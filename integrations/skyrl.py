"""SQLEnv as an environment of skyrl-gym. See docs/training.md."""

from collections.abc import Mapping
from typing import Any

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput

from sql_env.agents.targets import BlockingConnection
from sql_env.errors import UsageError
from sql_env.integrations.settings import (
    fit_task_id,
    options_of_row,
    plain,
    steps_within,
    target_and_options,
)
from sql_env.models import Message, SQLObservation

__all__ = ["SQLTextEnv", "register"]


def register(name: str = "sql_env", **settings: Any) -> None:
    """Let rows whose `env_class` is `name` be played. Call it where the trainer runs.

    Args:
        name: The id in skyrl-gym's registry.
        **settings: Where to play, such as `url` or `data`, and reset options, as in `rollout`.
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
        self._most_turns = row.get("max_turns")
        self._options = options_of_row(row, configured, self._most_turns)
        if self._options.get("max_tokens") is not None:
            raise UsageError("SkyRL keeps the tokens: set its max_input_length, not max_tokens")
        self._extra_info = row.get("extra_info")
        self._connection: BlockingConnection | None = None
        self._last: SQLObservation | None = None
        self._solved = 0

    def init(self, prompt: Any = None) -> tuple[list[Message], dict[str, Any]]:
        """Start the episode. The row's prompt is ignored, since the run's options may change it."""
        self._connection = self._connection or BlockingConnection(self._target)
        try:
            first = self._start(self._connection)
        except UsageError:
            self.close()
            raise
        self._last, self._solved, self.turns = first, 0, 0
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
        if self._connection is None:
            raise UsageError("There is no episode to step: call init first")
        self._last = last = self._connection.step(action)
        self.turns += 1
        self._solved += bool(last.correct)
        return BaseTextEnvStepOutput(
            observations=[] if last.done else last.messages[-1:],
            reward=last.reward or 0.0,
            done=last.done,
            metadata={"stop_reason": last.stop_reason, "error": last.error and last.error.kind},
        )

    def get_metrics(self) -> dict[str, float]:
        """SkyRL logs the mean of each over a batch."""
        last = self._last
        return {
            "correct": float(last is not None and self._solved == last.turn_count),
            "truncated": float(not last or not last.done or last.truncated),
            "turns": self.turns,
        }

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
