"""Sampling a batch of replies, as token ids, from a transformers model."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from sql_env.errors import UsageError

if TYPE_CHECKING:
    import torch


class Completion(NamedTuple):
    """The ids that a model sampled, its stop token included, and the log-probability of each."""

    ids: list[int]
    logprobs: list[float]


Generate = Callable[[list[list[int]]], Sequence[tuple[Sequence[int], Sequence[float]]]]
"""Takes a batch of unpadded prompts, and gives the ids and logprobs of a reply to each."""

AsyncGenerate = Callable[[list[int]], Awaitable[tuple[Sequence[int], Sequence[float]]]]
"""Takes one prompt, and gives the ids and logprobs of a reply."""


def is_async(generate: Generate | AsyncGenerate) -> TypeGuard[AsyncGenerate]:
    return iscoroutinefunction(generate) or iscoroutinefunction(type(generate).__call__)


def check_sampling(max_new_tokens: int, temperature: float) -> None:
    if max_new_tokens < 1:
        raise UsageError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
    if not temperature >= 0:
        raise UsageError(f"temperature must be at least 0, not {temperature}")


@dataclass(frozen=True, slots=True)
class TransformersGenerate:
    """A `generate` function for a causal language model from transformers.

    It samples from the whole distribution, whatever top-k, top-p or penalty the model's
    generation config names, so that each logprob is that of the policy being trained. Equal
    prompts, such as a GRPO group's, are read once, and a finished reply leaves the batch.

    Args:
        model: The model, on any device. Seed it with `torch.manual_seed`.
        tokenizer: Its tokenizer. A reply ends at an EOS token of either.
        max_new_tokens: The longest reply.
        temperature: Divides the logits, for logprobs too. At 0 the likeliest token is taken,
            and logprobs are those of temperature 1.
        batch_size: How many replies are sampled at once.
    """

    model: Any
    tokenizer: Any
    _: KW_ONLY
    max_new_tokens: int = 256
    temperature: float = 1.0
    batch_size: int = 64

    def __post_init__(self) -> None:
        require_torch()
        check_sampling(self.max_new_tokens, self.temperature)
        if self.batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {self.batch_size}")

    def __call__(self, prompts: Sequence[Sequence[int]]) -> list[Completion]:
        import torch

        rows = [tuple(prompt) for prompt in prompts]
        # Sorting puts equal prompts in one batch, and keeps padding short.
        order = sorted(range(len(rows)), key=lambda n: (len(rows[n]), rows[n]))
        replies: dict[int, Completion] = {}
        with torch.no_grad(), _evaluating(self.model):
            for start in range(0, len(order), self.batch_size):
                batch = order[start : start + self.batch_size]
                replies.update(zip(batch, self._sample([rows[n] for n in batch]), strict=True))
        return [replies[n] for n in range(len(rows))]

    def _sample(self, prompts: list[tuple[int, ...]]) -> list[Completion]:
        import torch

        stop_ids, limits = self._stop_ids(), [self._room_after(prompt) for prompt in prompts]
        distinct = list(dict.fromkeys(prompts))
        ids, mask = _left_padded(distinct, self.model.device)
        carried: dict[str, Any] = {}

        replies = [Completion([], []) for _ in prompts]
        unfinished = list(range(len(prompts)))
        sources = [distinct.index(prompt) for prompt in prompts]  # Each one's row in the cache.
        while True:
            output = self.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
                use_cache=True,
                logits_to_keep=1,
                **carried,
            )
            tokens, logprobs = self._choose(output.logits[sources, -1])
            going_on = []
            for n, source, token, logprob in zip(
                unfinished, sources, tokens, logprobs, strict=True
            ):
                replies[n].ids.append(token)
                replies[n].logprobs.append(logprob)
                if token not in stop_ids and len(replies[n].ids) < limits[n]:
                    going_on.append((n, source))
            if not going_on:
                return replies

            unfinished, sources = map(list, zip(*going_on, strict=True))
            name = "cache" if "cache" in output else "past_key_values"  # Renamed within version 5.
            carried = {name: output[name]}
            if sources != list(range(len(mask))):
                carried[name].reorder_cache(torch.tensor(sources, device=mask.device))
                mask, sources = mask[sources], list(range(len(sources)))
            ids = ids.new_tensor([replies[n].ids[-1:] for n in unfinished])
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1)

    def _choose(self, logits: "torch.Tensor") -> tuple[list[int], list[float]]:
        logprobs = (logits.float() / (self.temperature or 1.0)).log_softmax(-1)
        if self.temperature:
            tokens = logprobs.exp().multinomial(1)
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        return tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist()

    def _stop_ids(self) -> set[int]:
        configured = self.model.generation_config.eos_token_id
        ids = configured if isinstance(configured, list) else [configured]
        return {id_ for id_ in (*ids, self.tokenizer.eos_token_id) if id_ is not None}

    def _room_after(self, prompt: Sequence[int]) -> int:
        if not prompt:
            raise UsageError("A prompt must hold at least one token")
        context = context_length(self.model)
        if context is None:
            return self.max_new_tokens
        if len(prompt) >= context:
            raise UsageError(
                f"A prompt of {len(prompt):,} tokens fills the model's context of {context:,}. "
                "Reset with a `max_tokens` of at most that, and such an episode will end instead"
            )
        return min(self.max_new_tokens, context - len(prompt))


def require_torch() -> None:
    if find_spec("torch") is None:
        raise UsageError("A local model needs torch: install this package's torch extra")


def context_length(model: Any) -> int | None:
    """Return how many tokens a transformers model can read, if its config says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _left_padded(
    prompts: Sequence[Sequence[int]], device: "torch.device"
) -> tuple["torch.Tensor", "torch.Tensor"]:
    """Return the ids and their attention mask. Padding is never attended to, so any id serves."""
    import torch

    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Leave training mode, in which dropout is on and gradient checkpointing disables the cache."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
