"""Training with TRL's `GRPOTrainer`, through either of its hooks. See docs/training.md."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from sql_env.agents.connect import Target
from sql_env.agents.generation import AsyncGenerate, Generate
from sql_env.agents.rollouts import Rollouts, rollout
from sql_env.agents.token_episode import sampled_span
from sql_env.errors import UsageError
from sql_env.integrations.template_variables import with_template_variables
from sql_env.integrations.trainable import trainable_tasks
from sql_env.integrations.trl_sampling import longest_transcript, sampler
from sql_env.integrations.trl_tools import SQLToolEnv
from sql_env.server.episode.resources import Paths
from sql_env.vocabulary import EngineName

if TYPE_CHECKING:
    from datasets import Dataset
    from trl import GRPOTrainer

__all__ = ["SQLToolEnv", "episode_reward", "make_rollout_func", "task_dataset"]

_Columns = dict[str, list[Any]]
"""What TRL takes from a `rollout_func`: under each name, a value for each episode."""


def task_dataset(
    split: str,
    *,
    difficulty: str | None = None,
    db_id: str | None = None,
    url: str | None = None,
    api_key: str | None = None,
    data: Paths | None = None,
    engine: EngineName | None = None,
) -> "Dataset":
    """A split's tasks as a `train_dataset` for either hook. A GRPO group shares one row.

    The columns are `prompt`, `task_id`, `db_id` and `question`; the gold query is
    in none. Tasks whose gold fails are left out, and in process so is any other that a random
    draw would leave out. Give the `engine` here too, if the episodes name one.
    """
    if find_spec("datasets") is None:
        raise UsageError("task_dataset needs `datasets`: install this package's trl extra")
    from datasets import Dataset

    # The environment writes the prompt's text. TRL shows a rollout_func nothing of a row but its
    # prompt, so the message also carries the task's id, under a key that templates ignore.
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": "", "task_id": task.task_id}],
                "task_id": task.task_id,
                "db_id": task.db_id,
                "question": task.question,
            }
            for task in trainable_tasks(
                Target(url, api_key, data), split, difficulty, db_id, engine
            )
        ]
    )


def make_rollout_func(
    *, generate: Generate | AsyncGenerate | None = None, **options: Any
) -> Callable[[list[Any], "GRPOTrainer"], _Columns]:
    """A token-exact `rollout_func`. Use it with `task_dataset` and `episode_reward`.

    Args:
        generate: Replaces sampling as the config says: from vLLM under `use_vllm`, and else
            from the trainer's model. There `max_completion_length` bounds each reply.
        **options: Those of `rollout`: `url`, `api_key`, `data`, `system_prompt`, `styles` and
            the reset options. Unless given, `max_tokens` is what the model's context allows.
    """

    def rollout_func(prompts: list[Any], trainer: "GRPOTrainer") -> _Columns:
        if trainer.tools:
            raise UsageError(
                "With tools or an environment_factory, TRL drops a rollout_func's mask and would "
                "train on the environment's turns. Use one hook or the other"
            )
        task_ids = [_task_id(prompt) for prompt in prompts]
        tokenizer = with_template_variables(
            trainer.processing_class, trainer.chat_template_kwargs, options.get("url")
        )
        limit: dict[str, Any] = {"max_tokens": longest_transcript(trainer)}
        with sampler(trainer, tokenizer, generate) as sample:
            played = rollout(sample, tokenizer, task_ids, return_tensors=None, **limit | options)
        columns = _columns(played)
        if trainer.mask_truncated_completions:
            _mask_truncated(columns, {*trainer.eos_token_ids, tokenizer.pad_token_id})
        return columns

    return rollout_func


def episode_reward(final_score: Sequence[float] | None = None, **_: Any) -> list[float]:
    """The reward function that goes with `make_rollout_func`: each episode's final score."""
    if final_score is None:
        raise UsageError("episode_reward needs rollout_func=make_rollout_func(...) on the trainer")
    return list(final_score)


def _task_id(prompt: Any) -> str:
    match prompt:
        case [*_, {"task_id": str(task_id)}]:
            return task_id
    raise UsageError("A prompt names no task: make the trainer's dataset with task_dataset")


def _columns(played: Rollouts) -> _Columns:
    spans = [sampled_span(observation.loss_mask) for observation in played.observations]

    def completions(rows: list[list[Any]]) -> list[list[Any]]:
        return [row[span] for row, span in zip(rows, spans, strict=True)]

    return {
        "prompt_ids": [row[: span.start] for row, span in zip(played.tokens, spans, strict=True)],
        "completion_ids": completions(played.tokens),
        "logprobs": completions(played.logprobs),
        "env_mask": completions(played.loss_mask),
        "final_score": [observation.final_score for observation in played.observations],
        "stop_reason": [observation.stop_reason for observation in played.observations],
    }


def _mask_truncated(columns: _Columns, end_ids: set[int]) -> None:
    """Take an episode out of the loss if any reply was cut short. TRL checks only the last."""
    for ids, mask in zip(columns["completion_ids"], columns["env_mask"], strict=True):
        reply_ends = [n for n, pair in enumerate(pairwise([*mask, 0])) if pair == (1, 0)]
        if any(ids[n] not in end_ids for n in reply_ends):
            mask[:] = [0] * len(mask)
