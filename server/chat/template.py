"""Learns a chat template's fixed text once, and compiles it to token ids with gaps for messages.

Rendering a real history again would be slow, and many templates would rewrite its earlier turns.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sql_env.errors import TokenizerError
from sql_env.server.actions.messages import Tools
from sql_env.server.chat.codec import Codec, Packed, join, pack

Render = Callable[[list[dict[str, Any]], bool, Tools | None], str]
"""Applies the template to messages, with or without the generation prompt, declaring any tools."""
Tokenize = Callable[[str], Sequence[int]]
"""Encodes a rendered template as the tokenizer itself would, control tokens and all."""

SYSTEM, USER, REPLY, OBSERVATION, TOOL, KEY, VALUE = PLACEHOLDERS = (
    "SqlEnvSystem",
    "SqlEnvUser",
    "SqlEnvReply",
    "SqlEnvObservation",
    "SqlEnvTool",
    "SqlEnvKey",
    "SqlEnvValue",
)
PLACEHOLDER = re.compile(f"({'|'.join(PLACEHOLDERS)})")

# A tool's description starts with plain words. Later, a template may escape an apostrophe.
_SUMMARY_CHARS = 12
AWKWARD_TEXT = "a \"b\" 'c' <d> & \\ é\n\n  | e"


@dataclass(frozen=True, slots=True)
class Template:
    """The text of each part of a conversation, with placeholders for the messages."""

    opening: str
    """From the very start to the first generation prompt."""
    reply: str
    """What stands between the generation prompt and a reply's text, then the reply."""
    turn: str
    """From the end of a reply, through an observation, to the next generation prompt."""
    final_turn: str
    """The turn without the generation prompt."""
    closing: str
    """What follows a reply that ends the conversation."""
    trims: Mapping[str, Callable[[str], str]]
    """What the template does to the whitespace around each placeholder's text."""

    @property
    def opens_thinking(self) -> bool:
        prompt = self.opening.partition(USER)[2]
        return prompt.rfind("<think>") > prompt.rfind("</think>")


def probe(render: Render, tools: Tools | None = None) -> tuple["Prober", Template]:
    """Find a way to talk to the template, or raise `TokenizerError` with the reason."""
    failures = []
    for content_parts in (False, True):
        for system_role in (True, False):
            try:
                prober = Prober(render, tools, system_role, content_parts)
                return prober, prober.template()
            except TokenizerError as failure:
                failures.append(failure)
    raise failures[1]  # The plainest conversation: string contents and no system message.


@dataclass(frozen=True, slots=True)
class Prober:
    """One way to hand a conversation to a template."""

    render: Render
    tools: Tools | None
    system_role: bool
    """If not, the system prompt heads the first user message."""
    content_parts: bool
    """Multimodal templates want each content as a list of typed parts."""

    def template(self) -> Template:
        """Learn the template's text, or raise `TokenizerError`."""
        opening = self.text([SYSTEM, USER], prompt=True)
        if sorted(PLACEHOLDER.findall(opening)) != [SYSTEM, USER]:
            raise TokenizerError("its chat template drops or repeats a message")
        if any(
            tool["function"]["description"][:_SUMMARY_CHARS] not in opening
            for tool in self.tools or ()
        ):
            raise TokenizerError("its chat template does not declare tools")
        turn = self._after_reply([OBSERVATION], prompt=True)
        if PLACEHOLDER.findall(turn) != [OBSERVATION]:
            raise TokenizerError("its chat template drops, repeats or moves a later message")
        if turn.startswith(OBSERVATION) or turn.endswith(OBSERVATION):
            raise TokenizerError("its chat template does not mark whose turn it is")
        if self._after_reply([OBSERVATION], prompt=True, earlier=["a", "b"]) != turn:
            raise TokenizerError("its chat template words each turn differently")
        if self._after_reply([AWKWARD_TEXT], True) != turn.replace(OBSERVATION, AWKWARD_TEXT):
            raise TokenizerError("its chat template rewrites the text of messages")
        return Template(
            opening=opening,
            reply=self._reply_header(opening) + REPLY,
            turn=turn,
            final_turn=self._after_reply([OBSERVATION], prompt=False),
            closing=self._after_reply([], prompt=False),
            trims={name: self._trim(name) for name in (SYSTEM, USER, OBSERVATION)},
        )

    def _reply_header(self, opening: str) -> str:
        """Find what a model would write before its text, such as gpt-oss's channel."""
        prompt = opening.partition(USER)[2]
        history = self.text([SYSTEM, USER, REPLY, OBSERVATION], prompt=True)
        header = history.partition(USER)[2].partition(REPLY)[0]
        # Whether to think is for the reply to say.
        if not header.startswith(prompt) or "think>" in header[len(prompt) :]:
            return ""
        return header[len(prompt) :]

    def _trim(self, name: str) -> Callable[[str], str]:
        turns = [SYSTEM, USER, REPLY, OBSERVATION] if name == OBSERVATION else [SYSTEM, USER]
        text = self.text([f"\t{turn}\t" if turn == name else turn for turn in turns], prompt=True)
        if f"\t{name}" in text:
            return str if f"{name}\t" in text else str.rstrip
        return str.lstrip if f"{name}\t" in text else str.strip

    def _after_reply(self, later: Sequence[str], prompt: bool, earlier: Sequence[str] = ()) -> str:
        text = self.text([SYSTEM, USER, *earlier, REPLY, *later], prompt)
        if text.count(REPLY) != 1:
            raise TokenizerError("its chat template drops or repeats the assistant's reply")
        return text.partition(REPLY)[2]

    def text(
        self, contents: Sequence[str], prompt: bool, later: Sequence[dict[str, Any]] = ()
    ) -> str:
        """Render the system prompt and then alternating turns, followed by `later` messages."""
        system, user, *rest = contents
        turns = [("system", system), ("user", user)]
        if not self.system_role:
            turns = [("user", f"{system}\n\n{user}")]
        turns += [("user" if n % 2 else "assistant", text) for n, text in enumerate(rest)]
        messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in turns]
        messages += later
        if self.content_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self.render(messages, prompt, self.tools)
        except Exception as error:  # A template is a program, and may raise anything.
            raise TokenizerError(f"its chat template fails: {error}") from error


@dataclass(frozen=True, slots=True)
class Frame:
    """One part of a chat template as ids, with gaps for the messages."""

    head: Packed
    """The ids before the first gap."""
    gaps: tuple[tuple[tuple[str, ...], Packed], ...]
    """Each gap, with the ids that follow it.

    A gap is all the text between two control tokens, as fixed text and placeholders. It is encoded
    in one piece, because a message can share a token with the template's words around it.
    """

    def fill(self, codec: Codec, contents: Mapping[str, str]) -> Packed:
        """Encode all that follows `head`, with these contents in the gaps."""
        parts: list[Packed] = []
        for pieces, following in self.gaps:
            text = "".join([contents.get(piece, piece) for piece in pieces])
            parts += codec.encode(text), following
        return join(parts)


def compile_frame(text: str, codec: Codec, tokenize: Tokenize, *, after: int | None) -> Frame:
    """Compile text that follows the token `after`, or with `None` begins a transcript."""
    control_before = "" if after is None else codec.controls.get(after, "")
    runs = list(_runs(control_before + text, codec, tokenize))[bool(control_before) :]
    fixed: list[list[Packed]] = [[]]
    gaps = []
    for n, (run, ids, control) in enumerate(runs):
        if n > 0 or after is None or control_before:  # Otherwise it continues a text.
            run = _as_tokenized(run, ids, codec)
        if PLACEHOLDER.search(run):
            gaps.append(tuple(filter(None, PLACEHOLDER.split(run))))
            fixed.append([])
        else:
            fixed[-1].append(codec.encode(run))
        fixed[-1].append(control)
    head, *following = map(join, fixed)
    return Frame(head, tuple(zip(gaps, following, strict=True)))


def _runs(text: str, codec: Codec, tokenize: Tokenize) -> Iterator[tuple[str, Packed, Packed]]:
    """Yield each run of text between control tokens, its ids, and the control token after it."""
    ids: list[int] = []
    for id_ in tokenize(text):
        if id_ not in codec.controls:
            ids.append(id_)
            continue
        run, found, text = text.partition(codec.controls[id_])
        if not found:
            raise TokenizerError(f"it cannot spell its chat template: {run[:80]!r}")
        yield run, pack(ids), pack([id_])
        ids = []
    yield text, pack(ids), pack([])


def _as_tokenized(run: str, ids: Packed, codec: Codec) -> str:
    """Find the text that `ids` really encode.

    A control token may swallow the whitespace beside it (Phi-3), and SentencePiece may put a space
    after one (Llama 2).
    """
    for stripped in (run, run.lstrip(), run.rstrip(), run.strip()):
        for candidate in (stripped, " " + stripped):
            if codec.encode(candidate) == ids:
                return candidate
    raise TokenizerError(f"it encodes {run[:80]!r} differently alone and in a conversation")
