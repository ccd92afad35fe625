"""The policies that can be evaluated. Each is a small value, which another process can open."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from sql_env.agents.heuristic import heuristic_reply
from sql_env.agents.local_model import LocalChat
from sql_env.agents.runs.records import PolicyInfo
from sql_env.models import SQLObservation
from sql_env.server.actions.reading import with_tool_calls
from sql_env.server.chat.endpoint import ChatClient, Endpoint, ModelReply

Reply = Callable[[SQLObservation, int], Awaitable[ModelReply]]
"""A policy is given only the observation and the sample's number. It may raise EndpointError."""


def sample_seed(seed: int | None, sample: int) -> int | None:
    """Give each sample its own seed. With `seed + sample`, neighbouring runs would overlap."""
    if seed is None or sample == 0:
        return seed
    return random.Random(f"{seed} {sample}").getrandbits(31)


@dataclass(frozen=True, slots=True)
class HeuristicPolicy:
    """Plays by fixed rules, with no model."""

    def info(self) -> PolicyInfo:
        return PolicyInfo(kind="heuristic", model="heuristic")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Reply]:
        async def reply(observation: SQLObservation, _: int) -> ModelReply:
            return ModelReply(heuristic_reply(observation))

        yield reply


@dataclass(frozen=True, slots=True)
class EndpointPolicy:
    """Plays a model behind an OpenAI-compatible endpoint."""

    endpoint: Endpoint
    seed: int | None = None

    def info(self) -> PolicyInfo:
        return PolicyInfo(
            kind="endpoint",
            model=self.endpoint.model,
            temperature=self.endpoint.temperature,
            max_new_tokens=self.endpoint.max_tokens,
            top_p=self.endpoint.top_p,
            seed=self.seed,
            extra_body=dict(self.endpoint.extra_body) or None,
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Reply]:
        async with ChatClient(self.endpoint) as chat:
            yield lambda seen, sample: chat.complete(
                with_tool_calls(seen.messages, json_text=True),
                seen.tools,
                sample_seed(self.seed, sample),
            )


@dataclass(frozen=True, slots=True)
class TransformersPolicy:
    """Plays a model that it loads into this process."""

    model: str
    temperature: float
    max_new_tokens: int
    top_p: float | None = None
    seed: int | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)

    def info(self) -> PolicyInfo:
        variables = self.template_variables
        return PolicyInfo(
            kind="transformers",
            model=self.model,
            temperature=self.temperature,
            max_new_tokens=self.max_new_tokens,
            top_p=self.top_p,
            seed=self.seed,
            extra_body={"chat_template_kwargs": variables} if variables else None,
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Reply]:
        settings = self.temperature, self.max_new_tokens, self.top_p, self.template_variables
        chat = await asyncio.to_thread(LocalChat.load, self.model, *settings)
        yield lambda seen, sample: chat.complete(
            with_tool_calls(seen.messages, json_text=False),
            seen.tools,
            sample_seed(self.seed, sample),
        )


Policy = HeuristicPolicy | EndpointPolicy | TransformersPolicy
