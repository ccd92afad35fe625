"""The policies that can be evaluated. Each is a small value, which another process can open."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sql_env.agents.heuristic import heuristic_reply
from sql_env.agents.local_model import LocalChat
from sql_env.agents.runs.records import PolicyInfo
from sql_env.models import Message, SQLObservation
from sql_env.server.actions.messages import call_id, tagged_call
from sql_env.server.actions.reading import parse_reply, with_tool_calls
from sql_env.server.chat.endpoint import ChatClient, Endpoint, EndpointError, ModelReply

Reply = Callable[[SQLObservation, int, Sequence[ModelReply]], Awaitable[ModelReply]]
"""A policy is given only the observation, the sample's number and its own earlier replies in the
episode. It may raise EndpointError."""

_NOT_RUN = "This call was not run. Make one call at a time."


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
        async def reply(observation: SQLObservation, *_: object) -> ModelReply:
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
            yield partial(self._reply, chat)

    async def _reply(
        self, chat: ChatClient, seen: SQLObservation, sample: int, earlier: Sequence[ModelReply]
    ) -> ModelReply:
        ask = partial(chat.complete, tools=seen.tools, seed=sample_seed(self.seed, sample))
        if not seen.tools:
            return await ask(seen.messages)
        shaped = with_tool_calls(seen.messages, json_text=True)
        try:
            return await ask(_with_own_messages(seen.messages, shaped, earlier))
        except EndpointError as error:
            if not error.refuses("thought.signature"):
                raise
        # A call that the model wrote as text has no signature, so Gemini takes it only as text.
        as_text = [{**m, "role": "user"} if m["role"] == "tool" else m for m in seen.messages]
        return await ask(_with_own_messages(seen.messages, as_text, earlier))


def _with_own_messages(
    transcript: Sequence[Message],
    shaped: Sequence[Mapping[str, Any]],
    earlier: Sequence[ModelReply],
) -> list[Mapping[str, Any]]:
    """Put the endpoint's own messages in the place of the replies in a `shaped` transcript.

    A reasoning model needs its reasoning, and its calls' ids and signatures, back as it gave them.
    """
    messages = list(shaped)
    positions = [n for n, message in enumerate(transcript) if message["role"] == "assistant"]
    # From the end, since a reply with several calls is followed by as many results.
    for position, reply in reversed(list(zip(positions, earlier, strict=True))):
        if "tool_calls" in reply.message:
            response = transcript[position + 1]["content"]
            messages[position : position + 2] = _exchange(reply, response, position)
        else:
            messages[position] = {**reply.message, **messages[position]}
    return messages


def _exchange(reply: ModelReply, response: str, position: int) -> list[dict[str, Any]]:
    """Make the message of a reply's calls, and a result for each, as endpoints demand.

    Only one call ran. If none could be read, the first gets the environment's response.
    """
    given, played = reply.message["tool_calls"], parse_reply(reply.text)
    functions = [(c["function"]["name"], c["function"].get("arguments") or {}) for c in given]
    commands = [parse_reply(tagged_call(*function)) for function in functions]
    alike = [
        c and played and (c.type, c.argument) == (played.type, played.argument) for c in commands
    ]
    ran = alike.index(True) if any(alike) else 0

    calls: list[dict[str, Any]] = []
    results = []
    for number, (call, (name, arguments)) in enumerate(zip(given, functions, strict=True)):
        has_id = call.get("id") and all(call["id"] != other["id"] for other in calls)
        id_ = call["id"] if has_id else call_id(100 * position + number)
        # Servers parse the arguments of earlier calls, and refuse any but a JSON object.
        if not _is_json_object(arguments):
            command = commands[number]
            read = {command.action.parameter: command.argument} if command else {}
            arguments = json.dumps(arguments if isinstance(arguments, dict) else read)
        function = {"name": name, "arguments": arguments}
        calls.append({**call, "id": id_, "type": "function", "function": function})
        content = response if number == ran else _NOT_RUN
        results.append({"role": "tool", "content": content, "name": name, "tool_call_id": id_})
    return [{"content": "", **reply.message, "role": "assistant", "tool_calls": calls}, *results]


def _is_json_object(text: Any) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        return isinstance(json.loads(text), dict)
    return False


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
        yield lambda seen, sample, _: chat.complete(
            with_tool_calls(seen.messages, json_text=False),
            seen.tools,
            sample_seed(self.seed, sample),
        )


Policy = HeuristicPolicy | EndpointPolicy | TransformersPolicy
