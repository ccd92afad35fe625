"""What an episode's token counts add up to, and what they give away."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sql_env.models import Message
from sql_env.server.actions.openers import END_OF_REASONING
from sql_env.server.chat.endpoint import EndpointError, ModelReply, Usage

_WORD = re.compile(r"\w+")
_SMALLEST_CONTEXT = 2000


@dataclass(slots=True)
class TokenCounts:
    """Takes each of an episode's replies in turn, with the messages that it answered."""

    total: Usage | None = None
    cut_replies: int = 0
    prompt_cut: bool = False
    """The endpoint counted too few tokens of a prompt, though its counts may be made up."""
    _last_prompt_tokens: int = 0

    def add(self, messages: Sequence[Message], reply: ModelReply) -> None:
        """Raise if the endpoint dropped part of the prompt, as Ollama does without a word."""
        self.cut_replies += reply.cut_short in ("out_of_tokens", "out_of_context")
        if (usage := reply.usage) is None:
            return
        read, fewest = usage.prompt_tokens, self._fewest_tokens(messages)
        self.prompt_cut |= 0 < read < fewest
        # Some proxies give one small count for every prompt, which proves nothing.
        if 0 < read < fewest and (read < self._last_prompt_tokens or read >= _SMALLEST_CONTEXT):
            raise EndpointError(
                "prompt_cut",
                f"The endpoint read {read:,} tokens of a prompt that has at least {fewest:,}. "
                "Serve the model with a longer context: in Ollama, OLLAMA_CONTEXT_LENGTH",
            )
        self._last_prompt_tokens = read
        before = self.total or Usage(prompt_tokens=0, completion_tokens=0)
        self.total = Usage(
            prompt_tokens=before.prompt_tokens + usage.prompt_tokens,
            completion_tokens=before.completion_tokens + usage.completion_tokens,
        )

    def _fewest_tokens(self, messages: Sequence[Message]) -> int:
        """A word is at least a token, and a transcript grows, unless a template drops reasoning."""
        words = sum(len(_WORD.findall(m["content"])) for m in messages if m["role"] != "assistant")
        if any(END_OF_REASONING.search(message["content"]) for message in messages):
            return words
        return max(words, self._last_prompt_tokens + 1)
