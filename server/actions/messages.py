"""Chat messages that hold tool calls, as OpenAI's API and chat templates shape them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

Tools = list[dict[str, Any]]


class Call(NamedTuple):
    """A call of a tool with its one argument."""

    tool: str
    key: str
    value: str


class _Function(BaseModel):
    name: str
    arguments: Mapping[str, Any] | str | None = None


class _ToolCall(BaseModel):
    function: _Function


class _Part(BaseModel):
    text: str = ""  # A part that holds reasoning or an image has none.


class ChatMessage(BaseModel):
    """What a model said, and the tools that it called."""

    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None

    @property
    def said(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "".join(part.text for part in content)

    @property
    def calls(self) -> str:
        functions = [call.function for call in self.tool_calls or ()]
        return "\n".join(tagged_call(f.name, f.arguments or {}) for f in functions)

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.said, self.calls)))


def tagged_call(name: str, arguments: Mapping[str, Any] | str) -> str:
    """Write a call as text, in the form that most open models use."""
    if isinstance(arguments, str):
        # Broken JSON is for the reply's reader to judge.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def call_message(said: str, call: Call, number: int, *, json_text: bool) -> dict[str, Any]:
    """Make the message of a call. Endpoints take its arguments as `json_text`, templates do not."""
    arguments = {call.key: call.value}
    shaped = json.dumps(arguments, ensure_ascii=False) if json_text else arguments
    function = {"name": call.tool, "arguments": shaped}
    tool_call = {"id": call_id(number), "type": "function", "function": function}
    return {"role": "assistant", "content": said, "tool_calls": [tool_call]}


def result_message(text: str, call: Call, number: int) -> dict[str, Any]:
    """Make the message that answers a call."""
    return {"role": "tool", "content": text, "name": call.tool, "tool_call_id": call_id(number)}


def call_id(number: int) -> str:
    """Make an id for a call. Mistral takes nine letters and digits, and nothing else."""
    return f"call{number:05}"
