"""The append-only transcript: each call encodes only its new text, and returns it as a segment."""

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sql_env.server.chat.codec import Codec, Packed, join, unpack
from sql_env.server.chat.template import (
    OBSERVATION,
    REPLY,
    SYSTEM,
    USER,
    Frame,
    Template,
    Tokenize,
    compile_frame,
)


class UnknownTokenError(ValueError):
    """A reply holds an id that the vocabulary does not."""


class Segment(NamedTuple):
    """A part of a transcript. Joining an episode's segments gives the whole of it."""

    messages: tuple[tuple[str, str], ...]
    """The role and content of each message."""
    tokens: "array[int]"
    loss_mask: bytes
    """A byte a token: 1 for the agent's own, else 0."""


class Chat:
    """Writes segments in one tokenizer's format. It holds no episode, so all may share one.

    A reply's closer is the control token with which the template ends it. `end_tokens` are the
    others that a sampler may leave after a reply: EOS and padding.
    """

    def __init__(
        self,
        name: str,
        fingerprint: str,
        codec: Codec,
        template: Template,
        tokenize: Tokenize,
        end_tokens: Collection[int],
    ) -> None:
        self.name = name
        self.fingerprint = fingerprint
        self.vocab_size = codec.vocab_size
        self.opens_thinking = template.opens_thinking
        self._codec = codec
        self._trims = template.trims
        self._opening = compile_frame(template.opening, codec, tokenize, after=None)
        prompt_end = unpack(self._opening.fill(codec, {}))[-1]
        self._reply = compile_frame(template.reply, codec, tokenize, after=prompt_end)
        reply_end = unpack(codec.encode(REPLY))[-1]
        self._turn, self._final_turn, self._closing = (
            compile_frame(text, codec, tokenize, after=reply_end)
            for text in (template.turn, template.final_turn, template.closing)
        )
        # Some templates close the last reply with another token than the earlier ones.
        self._endings: list[array[int]] = []
        self._closers: set[int] = set()
        self._end_tokens = set(end_tokens)
        self._expect_ending(self._turn)
        self._expect_ending(self._closing)
        self.tool_chats: dict[tuple[str, bool, str], Chat | str] = {}
        """By engine, `search` and kind: the chat that declares the tools, or why none can."""

    @property
    def stop_tokens(self) -> list[int]:
        """The ids at which a sampler must stop, in any style."""
        others = [chat._end_tokens for chat in self.tool_chats.values() if isinstance(chat, Chat)]
        return sorted(self._end_tokens.union(*others))

    def opening(self, system: str, user: str) -> Segment:
        """Encode the first two messages and the generation prompt."""
        contents = {SYSTEM: self._trims[SYSTEM](system), USER: self._trims[USER](user)}
        packed = join((self._opening.head, self._opening.fill(self._codec, contents)))
        return untrained((("system", system), ("user", user)), packed)

    def reply_from_text(self, text: str) -> Segment:
        """Encode the agent's text, and leave it open for the next segment to close."""
        header = unpack(self._reply.head)
        own = unpack(self._reply.fill(self._codec, {REPLY: text}))
        return Segment((("assistant", text),), header + own, bytes(len(header)) + b"\1" * len(own))

    def reply_from_tokens(self, ids: Sequence[int]) -> Segment:
        """Take the ids that the agent sampled, untouched. The message leaves their closer out."""
        tokens = self._checked(ids)
        end = len(tokens) - self._sampled_ending(tokens)[0]
        while end and tokens[end - 1] in self._end_tokens:
            end -= 1
        text = self._codec.decode(tokens[:end])
        return Segment((("assistant", text),), tokens, b"\1" * len(tokens))

    def observation(self, after: Segment, text: str, *, final: bool) -> Segment:
        """Close the reply `after`, add a user turn, and prompt the next reply unless `final`."""
        frame = self._final_turn if final else self._turn
        rest = frame.fill(self._codec, {OBSERVATION: self._trims[OBSERVATION](text)})
        return untrained((("user", text),), join((self._still_due(frame, after), rest)))

    def closing(self, after: Segment) -> Segment:
        """Close the reply `after`, as the last of its conversation."""
        return untrained((), self._still_due(self._closing, after))

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(self._checked(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Decode each token. A character that spans several tokens goes to the last of them."""
        tokens = self._checked(ids)
        # Decoded alone, a SentencePiece token would lose its leading space.
        anchor = unpack(self._codec.encode("a"))
        pieces = []
        start = 0
        for end in range(1, len(tokens) + 1):
            text = self._codec.decode(anchor + tokens[start:end])[1:]
            if text.endswith("\ufffd") and end - start < 4 and end < len(tokens):
                text = ""
            else:
                start = end
            pieces.append(text)
        return pieces

    def _checked(self, ids: Sequence[int]) -> "array[int]":
        if len(ids) and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            position = next(n for n, id_ in enumerate(ids) if not 0 <= id_ < self.vocab_size)
            raise UnknownTokenError(
                f"The token at position {position} is not in the vocabulary of {self.name}, "
                f"whose ids run from 0 to {self.vocab_size - 1}."
            )
        return array("i", list(ids))

    def _expect_ending(self, frame: Frame) -> None:
        """Let a reply end with the start of this frame."""
        if ending := self._ending(frame):
            self._endings.append(ending)
            self._closers.add(ending[0])
            self._end_tokens.add(ending[0])

    def _ending(self, frame: Frame) -> "array[int]":
        """Return the frame's fixed ids from its closer on, which is its first control token."""
        head = unpack(frame.head)
        start = next((n for n, id_ in enumerate(head) if id_ in self._codec.controls), len(head))
        return head[start:]

    def _sampled_ending(self, tokens: "array[int]") -> tuple[int, int]:
        """Count the tokens that end the reply, with padding, and those of an ending among them."""
        end = len(tokens)
        while end and tokens[end - 1] in self._end_tokens and tokens[end - 1] not in self._closers:
            end -= 1
        for ending in self._endings:
            for covered in range(min(len(ending), end), 0, -1):
                if (
                    tokens[end - covered] == ending[0]
                    and tokens[end - covered : end] == ending[:covered]
                ):
                    return len(tokens) - end + covered, covered
        return len(tokens) - end, 0

    def _still_due(self, frame: Frame, reply: Segment) -> Packed:
        """Return the frame's head, less what the model has already sampled of it."""
        covered = self._sampled_ending(reply.tokens)[1]
        return Packed(self._ending(frame)[covered:].tobytes()) if covered else frame.head


def untrained(messages: tuple[tuple[str, str], ...], packed: Packed) -> Segment:
    """Make a segment of the environment's own, which is not trained on."""
    tokens = unpack(packed)
    return Segment(messages, tokens, bytes(len(tokens)))
