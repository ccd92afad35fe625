"""Showing episodes in a `GRPOTrainer`'s log, from what it passes to a reward function."""

from collections.abc import Mapping, Sequence
from typing import Any

from sql_env.agents.runs.records import EpisodeRecord

_last_logged: object = None


def log_batch(episodes: Sequence[EpisodeRecord | None], arguments: Mapping[str, Any]) -> None:
    """Log the episodes' metrics, and show each one's task and outcome beside its completion.

    A batch is logged once, since a column that two reward functions filled would be too long.
    """
    global _last_logged
    if "log_metric" not in arguments or arguments.get("completions") is _last_logged:
        return
    _last_logged = arguments.get("completions")
    arguments["log_extra"]("sql_env/task", [e.task_id if e else "" for e in episodes])
    arguments["log_extra"]("sql_env/outcome", [e.outcome if e else "" for e in episodes])
    for episode in filter(None, episodes):
        for name, value in episode.metrics(accuracy="accuracy").items():
            arguments["log_metric"](f"sql_env/{name}", value)


def trainer_of(arguments: Mapping[str, Any]) -> Any:
    """Find the trainer that called a reward function, or None. `log_metric` is its method."""
    return getattr(arguments.get("log_metric"), "__self__", None)


def is_evaluating(trainer: Any) -> bool:
    """Tell whether the batch is of the `eval_dataset`, which must not be recorded for reuse."""
    return trainer is not None and not trainer.model.training


def step_of(trainer: Any) -> int | None:
    """Return how many optimizer steps the model had taken when it played the batch."""
    return None if trainer is None else trainer.state.global_step
