"""Sampling replies, as token ids, from a vLLM or SGLang server."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from sql_env.agents.generation import Completion, check_sampling
from sql_env.errors import UsageError
from sql_env.server.chat.endpoint import ChatClient, Endpoint, EndpointError, check_finished

Reply = TypeVar("Reply", bound=BaseModel)

# Both servers fill in what a request leaves out from the model's generation config.
_WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# The exchange of one prompt for one reply's ids and logprobs depends on these.
_RESERVED = {"model", "prompt", "n", "stream", "echo", "logprobs", "return_token_ids"}
_OWN_ARGUMENT = {"max_tokens", "max_new_tokens", "temperature"}


@dataclass(frozen=True, slots=True)
class _ServedGenerate:
    url: str
    _: KW_ONLY
    max_new_tokens: int = 256
    temperature: float = 1.0
    sampling: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)
    timeout_s: float = 600.0
    retries: int = 4

    def __post_init__(self) -> None:
        check_sampling(self.max_new_tokens, self.temperature)
        for name in self.sampling:
            if name in _OWN_ARGUMENT:
                raise UsageError(f"Give max_new_tokens and temperature as arguments, not {name}")
            if name in _RESERVED:
                raise UsageError(f"sampling cannot set {name}, on which exact tokens depend")
        self._endpoint()  # A bad address or key is refused now.

    def _endpoint(self) -> Endpoint:
        # People give the address with /v1 or without, and SGLang's own route is outside it.
        root = self.url.rstrip("/").removesuffix("/v1")
        return Endpoint(root, "", self.api_key, timeout_s=self.timeout_s, retries=self.retries)

    def _settings(self) -> dict[str, Any]:
        return {**_WHOLE_DISTRIBUTION, "temperature": self.temperature, **self.sampling}

    async def _ask(self, route: str, request: Mapping[str, Any], reply: type[Reply]) -> Reply:
        async with _shared_client(self._endpoint()) as client:
            body = await client.post(route, request)
        try:
            return reply.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            detail = f"{'.'.join(map(str, problem['loc'])) or 'its body'}: {problem['msg']}"
            summary = f"The reply from {route} lacks token ids or their logprobs"
            raise EndpointError("empty_reply", summary, detail) from None


class _VLLMLogprobs(BaseModel):
    token_logprobs: list[float]


class _VLLMChoice(BaseModel):
    token_ids: list[int]
    logprobs: _VLLMLogprobs
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None


class _VLLMReply(BaseModel):
    choices: list[_VLLMChoice] = Field(min_length=1)


@dataclass(frozen=True, slots=True)
class VLLMGenerate(_ServedGenerate):
    """An async `generate` function for a model behind `vllm serve`.

    It samples from the whole distribution, whatever the model's generation config names. A
    request that fails for good raises EndpointError. It needs no closing, and can be pickled.

    Args:
        url: The server's address, with or without /v1.
        model: The name under which the model, or a LoRA adapter, is served.
        max_new_tokens: The longest reply.
        temperature: At 0 the likeliest token is taken.
        sampling: More of the server's sampling parameters, such as `top_p` or `stop_token_ids`.
        api_key: The server's key, if it has one.
        timeout_s: How long to wait for one reply, its time in the server's queue included.
        retries: How often to ask again after a timeout, a lost connection, HTTP 429 or 5xx.
    """

    model: str

    async def __call__(self, prompt: Sequence[int]) -> Completion:
        request = {
            "model": self.model,
            "prompt": list(prompt),
            "max_tokens": self.max_new_tokens,
            "logprobs": 0,  # No alternatives: only the sampled token's.
            "return_token_ids": True,
            **self._settings(),
        }
        choice = (await self._ask("/v1/completions", request, _VLLMReply)).choices[0]
        if choice.prompt_token_ids not in (None, request["prompt"]):
            raise EndpointError("rejected", "The server changed the prompt's tokens")
        check_finished(choice.finish_reason)
        return Completion(choice.token_ids, choice.logprobs.token_logprobs)


class _SGLangFinish(BaseModel):
    type: str
    matched: object = None


class _SGLangInfo(BaseModel):
    output_token_logprobs: list[tuple[float, int, Any]]
    """Each token's logprob, id and text."""
    finish_reason: _SGLangFinish
    prompt_tokens: int | None = None


class _SGLangReply(BaseModel):
    meta_info: _SGLangInfo


@dataclass(frozen=True, slots=True)
class SGLangGenerate(_ServedGenerate):
    """An async `generate` function for SGLang. It takes `VLLMGenerate`'s arguments but `model`."""

    async def __call__(self, prompt: Sequence[int]) -> Completion:
        request = {
            "input_ids": list(prompt),
            "sampling_params": {"max_new_tokens": self.max_new_tokens, **self._settings()},
            "return_logprob": True,
        }
        info = (await self._ask("/generate", request, _SGLangReply)).meta_info
        check_finished(info.finish_reason.type, info.finish_reason.matched)
        if info.prompt_tokens not in (None, len(prompt)):
            raise EndpointError("prompt_cut", "The server changed the prompt's length")
        ids = [id_ for _, id_, _ in info.output_token_logprobs]
        logprobs = [logprob for logprob, _, _ in info.output_token_logprobs]
        return Completion(ids, logprobs)


@dataclass(slots=True)
class _InUse:
    client: ChatClient
    calls: int = 0


_in_use: dict[tuple[asyncio.AbstractEventLoop, Endpoint], _InUse] = {}


@asynccontextmanager
async def _shared_client(endpoint: Endpoint) -> AsyncIterator[ChatClient]:
    """Making a client takes 20 ms, so calls that overlap share one, and the last closes it."""
    key = asyncio.get_running_loop(), endpoint
    shared = _in_use[key] = _in_use.get(key) or _InUse(ChatClient(endpoint))
    shared.calls += 1
    try:
        yield shared.client
    finally:
        shared.calls -= 1
        if not shared.calls:
            del _in_use[key]
            await shared.client.__aexit__()
