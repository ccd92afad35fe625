"""A transformers model that answers chats, batching those that are waiting."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from sql_env.agents.generation import (
    Completion,
    TransformersGenerate,
    context_length,
    require_torch,
)
from sql_env.errors import UsageError
from sql_env.server.actions.messages import Tools
from sql_env.server.chat.endpoint import CutShort, Messages, ModelReply, Usage

if TYPE_CHECKING:
    import torch

_GATHERING_S = 0.02
# gpt-oss's reasoning, and the header of what follows. Its template refuses a past turn with either.
_CHANNELS = re.compile(
    r"<\|channel\|>analysis<\|message\|>.*?(?:<\|end\|>(?:<\|start\|>assistant)?|\Z)"
    r"|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>",
    re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class _Sampler(TransformersGenerate):
    """Training samples from the whole distribution. An evaluation may keep to its top."""

    top_p: float | None = None

    def _choose(self, logits: "torch.Tensor") -> tuple[list[int], list[float]]:
        if self.top_p is not None and self.temperature:
            from transformers import TopPLogitsWarper

            keep_top: Any = TopPLogitsWarper(self.top_p)
            logits = keep_top(None, logits.float() / self.temperature) * self.temperature
        return TransformersGenerate._choose(self, logits)

    def has_ended(self, completion: Completion) -> bool:
        return completion.ids[-1] in self._stop_ids()


@dataclass(slots=True)
class _Request:
    prompt: list[int]
    seed: int | None
    completion: Completion | None = None


class LocalChat:
    """Applies the model's own chat template, so the server's tokenizer does not matter."""

    def __init__(self, sampler: _Sampler, template_variables: Mapping[str, Any]) -> None:
        self._sampler = sampler
        self._tokenizer = sampler.tokenizer
        self._template_variables = template_variables
        self._context = context_length(sampler.model)
        self._waiting: list[_Request] = []
        self._turn = asyncio.Lock()

    @classmethod
    def load(
        cls,
        model: str,
        temperature: float,
        max_new_tokens: int,
        top_p: float | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a model from a Hugging Face name or a folder, onto a GPU if there is one."""
        require_torch()
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        # Most CPUs only emulate 16-bit floats.
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
        try:
            tokenizer = AutoTokenizer.from_pretrained(model)
            if not tokenizer.chat_template:
                raise ValueError("it has no chat template")
            loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        except (OSError, ValueError) as error:
            raise UsageError(f"The model {model!r} cannot be loaded: {error}") from error
        sampler = _Sampler(
            loaded, tokenizer, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p
        )
        return cls(sampler, template_variables or {})

    async def complete(
        self, messages: Messages, tools: Tools | None = None, seed: int | None = None
    ) -> ModelReply:
        prompt = self._prompt(messages, tools)
        if tools and self._prompt(messages[:2], tools) == self._prompt(messages[:2], None):
            raise UsageError("The model's chat template does not declare tools: use another style")
        if self._context is not None and len(prompt) >= self._context:
            return ModelReply("", "out_of_context")
        self._waiting.append(request := _Request(prompt, seed))
        while request.completion is None:
            async with self._turn:
                if request.completion is None:
                    await self._serve_all_waiting()
        return self._read(prompt, request.completion)

    def _prompt(self, messages: Messages, tools: Tools | None) -> list[int]:
        fixed = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
        return self._tokenizer.apply_chat_template(
            list(messages), **{**self._template_variables, **fixed}
        )

    def _read(self, prompt: list[int], completion: Completion) -> ModelReply:
        ids, has_ended = completion.ids, self._sampler.has_ended(completion)
        # Special tokens stay: they mark reasoning and calls, and even the quotes in some calls.
        text = _CHANNELS.sub("", self._tokenizer.decode(ids[:-1] if has_ended else ids))
        text = text if text.strip() else ""
        cut_short: CutShort | None = None if text else "no_reply"
        if not has_ended:
            had_room = len(ids) == self._sampler.max_new_tokens
            cut_short = "out_of_tokens" if had_room else "out_of_context"
        usage = Usage(prompt_tokens=len(prompt), completion_tokens=len(ids))
        return ModelReply(text, cut_short, usage)

    async def _serve_all_waiting(self) -> None:
        await asyncio.sleep(_GATHERING_S)  # The last batch's episodes step, and join this one.
        batch = list(self._waiting)
        completions = await asyncio.to_thread(self._generate, batch)
        del self._waiting[: len(batch)]
        for request, completion in zip(batch, completions, strict=True):
            request.completion = completion

    def _generate(self, batch: list[_Request]) -> list[Completion]:
        import torch

        if batch[0].seed is None or not self._sampler.temperature:
            return self._sampler([request.prompt for request in batch])
        # A batch shares its random numbers, so a reply would depend on who else was waiting.
        completions = []
        for request in batch:
            torch.manual_seed(request.seed)
            completions += self._sampler([request.prompt])
        return completions
