"""Tool calls in a chat template's own words: how it declares tools, and writes calls and results.

As in `template.py`, this is learnt once from conversations of placeholders.
"""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sql_env.errors import TokenizerError
from sql_env.server.actions.messages import Call, call_message, result_message
from sql_env.server.chat.codec import Codec, join, unpack
from sql_env.server.chat.template import (
    AWKWARD_TEXT,
    KEY,
    OBSERVATION,
    PLACEHOLDER,
    REPLY,
    SYSTEM,
    TOOL,
    USER,
    VALUE,
    Prober,
    Template,
    Tokenize,
    compile_frame,
)
from sql_env.server.chat.transcript import Chat, Segment, untrained

Escape = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class CallTemplate:
    """The text of a call and of its result, with placeholders."""

    call: str
    """From the generation prompt to the end of the call, without the closer."""
    call_after_text: str
    """The call when the agent says something first."""
    result: str
    """From the closer, through a result, to the next generation prompt."""
    final_result: str
    """The result without the generation prompt."""
    escape_value: Escape
    escape_result: Escape


class ToolChat(Chat):
    """A `Chat` whose opening declares tools, and which can write their calls and results."""

    def __init__(
        self,
        plain: Chat,
        codec: Codec,
        template: Template,
        calls: CallTemplate,
        tokenize: Tokenize,
    ) -> None:
        super().__init__(
            plain.name, plain.fingerprint, codec, template, tokenize, plain._end_tokens
        )
        self._calls = calls
        prompt_end = unpack(self._opening.fill(codec, {}))[-1]
        self._call, self._call_after_text = (
            compile_frame(text, codec, tokenize, after=prompt_end)
            for text in (calls.call, calls.call_after_text)
        )
        self._result, self._final_result = (
            compile_frame(text, codec, tokenize, after=unpack(codec.encode(REPLY))[-1])
            for text in (calls.result, calls.final_result)
        )
        self._expect_ending(self._result)

    def call_text(self, call: Call, said: str = "") -> str:
        """Write a reply that says `said` and then makes the call, as this model would."""
        text = self._calls.call_after_text if said else self._calls.call
        return self._filled(PLACEHOLDER.split(text), call, said)

    def reply_with_call(self, text: str, call: Call) -> Segment:
        """Encode a reply. A call in the template's own words gets the template's own tokens."""
        before, _, after = self._calls.call_after_text.partition(REPLY)
        after = self._filled(PLACEHOLDER.split(after), call)
        for said in ("", text.removeprefix(before).removesuffix(after)):
            if text == self.call_text(call, said):
                frame = self._call_after_text if said else self._call
                own = unpack(join((frame.head, frame.fill(self._codec, self._gaps(call, said)))))
                return Segment((("assistant", text),), own, b"\1" * len(own))
        return self.reply_from_text(text)

    def result(self, after: Segment, tool: str, text: str, *, final: bool) -> Segment:
        """Close the call `after`, add its result, and prompt the next reply unless `final`."""
        frame = self._final_result if final else self._result
        rest = frame.fill(self._codec, {TOOL: tool, OBSERVATION: self._calls.escape_result(text)})
        return untrained((("tool", text),), join((self._still_due(frame, after), rest)))

    def _filled(self, pieces: Sequence[str], call: Call, said: str = "") -> str:
        gaps = self._gaps(call, said)
        return "".join([gaps.get(piece, piece) for piece in pieces])

    def _gaps(self, call: Call, said: str) -> dict[str, str]:
        value = self._calls.escape_value(call.value)
        return {REPLY: said, TOOL: call.tool, KEY: call.key, VALUE: value}


def probe_calls(prober: Prober, template: Template, controls: Collection[str]) -> CallTemplate:
    """Learn how a template writes a call and its result, or raise `TokenizerError`."""
    try:
        return _CallProber(prober, template, controls, json_text=False).call_template()
    except TokenizerError:  # A few templates take the arguments as OpenAI's API gives them.
        return _CallProber(prober, template, controls, json_text=True).call_template()


@dataclass(frozen=True, slots=True)
class _CallProber:
    prober: Prober
    template: Template
    controls: Collection[str]
    json_text: bool

    def call_template(self) -> CallTemplate:
        text = self._exchange()
        if text.count(VALUE) != 1 or text.partition(VALUE)[2].count(OBSERVATION) != 1:
            raise TokenizerError("its chat template drops a tool call or its result")
        rest = text.partition(VALUE)[2]
        if not self._exchange(earlier=True).endswith(VALUE + rest):
            raise TokenizerError("its chat template words each tool call differently")
        end = self._end_of_call(rest)
        call = self._call_in(text) + rest[:end]
        after_text = self._call_in(self._exchange(said=REPLY)) + rest[:end]
        return CallTemplate(
            call=call,
            call_after_text=after_text if after_text.count(REPLY) == 1 else REPLY + call,
            result=rest[end:],
            final_result=self._exchange(prompt=False).partition(VALUE)[2][end:],
            escape_value=_escape(text, VALUE, lambda value: self._exchange(value=value)),
            escape_result=_escape(text, OBSERVATION, lambda result: self._exchange(result=result)),
        )

    def _call_in(self, text: str) -> str:
        """Cut out what a model would write of the call, as far as the value."""
        prompt = self.template.opening.partition(USER)[2]
        turn = text.partition(USER)[2].partition(VALUE)[0] + VALUE
        # A template may open the reasoning in its prompt, and leave it out of the history.
        unopened = (prompt.partition(mark)[0] for mark in ("<think>", "<|channel>"))
        for start in (prompt, prompt.rstrip(), *unopened):
            if turn.startswith(start):
                return turn[len(start) :]
        raise TokenizerError("its chat template starts a tool call without its generation prompt")

    def _end_of_call(self, rest: str) -> int:
        """Find where the closer stands in the text after the value."""
        ended = self._exchange(result=None, prompt=False).partition(VALUE)[2]
        closer = min(self._controls_in(self.template.closing), default=None)
        if closer is None:  # The next turn's header closes a reply.
            return len(ended)
        if closer[1] in ended:
            return ended.index(closer[1])
        return max(self._controls_in(ended), default=(len(ended), ""))[0]

    def _controls_in(self, text: str) -> list[tuple[int, str]]:
        return [(text.index(control), control) for control in self.controls if control in text]

    def _exchange(
        self,
        said: str = "",
        value: str = VALUE,
        result: str | None = OBSERVATION,
        *,
        prompt: bool = True,
        earlier: bool = False,
    ) -> str:
        turns: list[dict[str, Any]] = []
        for argument, answer in [("a", "b")] * earlier + [(value, result)]:
            call = Call(TOOL, KEY, argument)
            turns.append(call_message(said, call, 0, json_text=self.json_text))
            turns += [] if answer is None else [result_message(answer, call, 0)]
        return self.prober.text([SYSTEM, USER], prompt, turns)


def _escape(text: str, placeholder: str, render: Callable[[str], str]) -> Escape:
    """Find how the template escapes the text that stands in a placeholder."""
    awkward = f" {AWKWARD_TEXT} "
    rendered = render(awkward)
    for escape in (str, str.strip, _as_json, _as_ascii_json, _as_python):
        if rendered == text.replace(placeholder, escape(awkward)):
            return escape
    raise TokenizerError("its chat template rewrites the text of a tool call or of its result")


def _as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_ascii_json(text: str) -> str:
    return json.dumps(text)[1:-1]


def _as_python(text: str) -> str:
    return text.translate({ord("\\"): r"\\", ord("'"): r"\'", 10: r"\n", 13: r"\r"})
