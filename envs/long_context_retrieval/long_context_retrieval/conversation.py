"""One model at one REPL, until it replies. The model under test and sub-models both run this."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from openai.types.chat import ChatCompletionMessage, ChatCompletionMessageToolCallUnion

from long_context_retrieval import prompts
from long_context_retrieval.repl import Repl

WireMessage = dict[str, Any]
Complete = Callable[[Sequence[WireMessage]], Awaitable[ChatCompletionMessage]]

# Without this, one turn could hold the machine for any number of time limits.
MAX_CELLS_PER_TURN = 16


async def converse(
    complete: Complete, repl: Repl, opening: Sequence[WireMessage], turns: int
) -> str | None:
    """The first reply that calls no tool, or None if the turns run out before it."""
    messages = list(opening)
    for turns_left in reversed(range(turns)):
        reply = await complete(messages)
        if not reply.tool_calls:
            return reply.content or ""
        if not turns_left:
            break
        messages.append(reply.model_dump(exclude_none=True))
        for index, call in enumerate(reply.tool_calls):
            if index < MAX_CELLS_PER_TURN:
                output = await _run(call, repl)
            else:
                output = f"Not run: a turn may have {MAX_CELLS_PER_TURN} cells."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
        if turns_left == 1:
            messages[-1]["content"] += prompts.LAST_TURN
    return None


async def _run(call: ChatCompletionMessageToolCallUnion, repl: Repl) -> str:
    if call.type != "function" or call.function.name != prompts.REPL_TOOL_NAME:
        return f"The only tool is `{prompts.REPL_TOOL_NAME}`. Call the functions from its code."
    try:
        code = json.loads(call.function.arguments)["code"]
    except (ValueError, KeyError, TypeError, RecursionError):
        code = None
    if not isinstance(code, str):
        return 'The arguments must be a JSON object such as {"code": "print(1)"}.'
    return await repl.run(code)
