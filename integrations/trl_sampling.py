"""Sampling replies where, and as, a `GRPOTrainer`'s config says."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sql_env.agents.generation import (
    AsyncGenerate,
    Completion,
    Generate,
    TransformersGenerate,
    context_length,
)
from sql_env.errors import UsageError

if TYPE_CHECKING:
    from trl import GRPOTrainer

# Settings that sampling from the trainer's model does not apply, each with its idle value.
_NOT_APPLIED = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "cache_implementation": None,
    "use_transformers_continuous_batching": False,
}
_OTHER_WAYS = "set use_vllm, or give make_rollout_func your own generate"


@contextmanager
def sampler(
    trainer: "GRPOTrainer", tokenizer: Any, own: Generate | AsyncGenerate | None
) -> Iterator[Generate | AsyncGenerate]:
    """Yield the `generate` function for one batch of episodes: `own`, or else the config's."""
    from trl.models import unwrap_model_for_generation

    if own is None and trainer.use_vllm:
        vllm = _TrainersVLLM(trainer)
        yield vllm
        vllm.serve_other_processes()
        return
    if own is None:
        _refuse_a_sharded_model(trainer)
    with unwrap_model_for_generation(
        trainer.model_wrapped,
        trainer.accelerator,
        gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
        gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
    ) as model:
        yield own or TransformersGenerate(model, tokenizer, **_sampling_settings(trainer.args))


def longest_transcript(trainer: "GRPOTrainer") -> int | None:
    """Find the most tokens that a transcript may have, if the model's context is known."""
    config = trainer.args
    context = context_length(trainer.accelerator.unwrap_model(trainer.model))
    if not trainer.use_vllm:
        return context
    context = config.vllm_max_model_length or context
    # A vLLM server refuses a request unless the longest reply would fit too.
    reply = (config.generation_kwargs or {}).get("max_tokens", config.max_completion_length) or 0
    if context is not None and reply >= context:
        raise UsageError(
            f"A reply of {reply:,} tokens leaves no room for a prompt in a context of "
            f"{context:,}. Lower max_completion_length, which here bounds each reply"
        )
    return context and context - reply


class _TrainersVLLM:
    """Samples from the vLLM to which TRL sends the weights, as a server or in this process.

    Every process must take part in each call, though their episodes take different numbers of
    turns. So one that has finished goes on calling, with no prompts, until all have.
    """

    def __init__(self, trainer: "GRPOTrainer") -> None:
        self._vllm = trainer.vllm_generation
        if self._vllm.return_sampling_mask:
            raise UsageError(
                "TRL takes no sampling mask from a rollout_func, so top_p, top_k, min_p or "
                "structured outputs would bias its importance ratio. Leave them out, or set "
                "vllm_importance_sampling_correction=False"
            )

    def __call__(self, prompts: list[list[int]]) -> list[Completion]:
        _any_process(has_prompts=True)
        return self._sample(prompts)

    def serve_other_processes(self) -> None:
        while _any_process(has_prompts=False):
            self._sample([])

    def _sample(self, prompts: list[list[int]]) -> list[Completion]:
        # With more than one generation, TRL would take neighbouring prompts to be equal.
        _, ids, logprobs, *_ = self._vllm.generate(prompts, images=None, num_generations=1)
        # TRL gives None where vLLM has no logprob, and leaves a NaN out of its correction.
        return [
            Completion(list(reply), [math.nan if top[0] is None else top[0] for top in tops])
            for reply, tops in zip(ids, logprobs, strict=True)
        ]


def _any_process(has_prompts: bool) -> bool:
    from accelerate.utils import gather_object

    return any(gather_object([has_prompts]))


def _refuse_a_sharded_model(trainer: "GRPOTrainer") -> None:
    """Refuse a model whose forward pass needs every process, since they sample unequally long."""
    from trl.distributed import DistributedBackend

    backend = DistributedBackend(trainer.accelerator)
    parallelism = trainer.accelerator.parallelism_config
    if backend.is_fsdp:
        how = "FSDP"
    elif backend.is_zero3 and not trainer.args.ds3_gather_for_generation:
        how = "ZeRO-3 without ds3_gather_for_generation"
    elif parallelism is not None and parallelism.non_data_parallel_size > 1:
        how = "tensor, context or sequence parallelism"
    else:
        return
    raise UsageError(f"Under {how}, sampling from the trainer's model would hang: {_OTHER_WAYS}")


def _sampling_settings(config: Any) -> dict[str, Any]:
    """Read the settings. As in TRL, `generation_kwargs` wins over the config's own fields."""
    settings = {name: getattr(config, name) for name in _NOT_APPLIED}
    settings |= {"max_new_tokens": config.max_completion_length, "temperature": config.temperature}
    settings |= config.generation_kwargs or {}
    applied = {name: settings.pop(name) for name in ("max_new_tokens", "temperature")}
    idle = _NOT_APPLIED | {"do_sample": True}
    for name, value in settings.items():
        if value is not None and value != idle.get(name):
            raise UsageError(
                "Rollouts sample from the model's whole distribution in a loop of their own, so "
                f"{name} would be ignored. Leave it out, {_OTHER_WAYS}"
            )
    if applied["max_new_tokens"] is None:
        raise UsageError("Set max_completion_length, which bounds each reply")
    return applied
