"""The turns of a conversation, in one style and one tokenizer's format."""

from dataclasses import dataclass, replace
from typing import Self

from sql_env.errors import UsageError
from sql_env.models import SQLAction
from sql_env.server.actions.reading import final_command, parse_reply, typed_command
from sql_env.server.actions.table import Command, Form
from sql_env.server.actions.writing import as_call, as_reply
from sql_env.server.chat.calls import ToolChat
from sql_env.server.chat.messages import ChatMessage
from sql_env.server.chat.transcript import Chat, Segment
from sql_env.server.episode.styles import Style
from sql_env.server.surrogates import without_surrogates
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import BuiltInStyle

_FORMS: dict[BuiltInStyle, Form] = {"commands": "verb", "tags": "tag", "tools": "call"}
_SQL_FENCES = ("```", "```sql", "```sqlite", "```postgres", "```postgresql", "```pgsql")


@dataclass(frozen=True, slots=True)
class Turn:
    """The agent's turn: what enters the transcript, and what it asks for."""

    reply: Segment
    command: Command | None = None
    keeps_form: bool = False
    called: str | None = None
    """The tool that it called, in the `tools` style."""

    @property
    def needs_correction(self) -> bool:
        """It broke the form but ran. One that did not run is told so by its error."""
        return not self.keeps_form and self.command is not None and not self.command.plain


@dataclass(frozen=True, slots=True)
class Turns:
    """Reads the agent's turns, and writes the environment's. In `tools`, `chat` is a ToolChat."""

    chat: Chat
    style: Style

    @classmethod
    def of(cls, chat: Chat, style: Style, task: Task, wide: bool) -> Self:
        """Raises UsageError if the style needs tools and the tokenizer's template has none."""
        if style.base != "tools":
            return cls(chat, style)
        with_tools = chat.tool_chats[task.database.engine.name, wide, task.kind]
        if isinstance(with_tools, str):
            raise UsageError(
                f"The tools style cannot use the tokenizer {chat.name!r}: {with_tools}. "
                "Choose another style or tokenizer"
            )
        return cls(with_tools, style)

    def read(self, action: SQLAction) -> Turn:
        """Raises UnknownTokenError."""
        kind, text, thinking = (
            action.action_type,
            action.action_description,
            self.chat.opens_thinking,
        )
        if action.tokens is None and kind is not None:
            # The environment writes this reply, so it is in the style's form.
            typed = Command(kind, text)
            reply = self._from_text(self._written(typed), typed)
            return self._turn(reply, typed_command(kind, text, thinking=thinking), True, kind)

        sampled = None if action.tokens is None else self.chat.reply_from_tokens(action.tokens)
        said = text if sampled is None else sampled.messages[0][1]
        found = self.parse(said)
        command = found if kind is None else typed_command(kind, text or said, thinking=thinking)
        called = found.type if found and found.form == "call" else None
        reply = sampled or self._from_text(said, found)
        return self._turn(reply, command, self._keeps_form(said, found), called)

    def parse(self, text: str) -> Command | None:
        read = final_command if self.style.base == "single_turn" else parse_reply
        return read(text, thinking=self.chat.opens_thinking)

    def action_for(self, message: ChatMessage) -> SQLAction:
        """The action that a chat message stands for, with its tokens."""
        text = without_surrogates(message.text)
        # Whatever took the calls out of the reply has taken the reasoning out too.
        call = parse_reply(without_surrogates(message.calls))
        if call and call.is_alone and isinstance(self.chat, ToolChat):
            text = self.chat.call_text(as_call(call), without_surrogates(message.said))
        command = call or self.parse(text)
        return SQLAction(
            action_type=command.type if command else None,
            action_description=command.argument if command else text,
            tokens=self._from_text(text, command).tokens.tolist(),
        )

    def response(self, turn: Turn, text: str, *, final: bool) -> Segment:
        if turn.called and isinstance(self.chat, ToolChat):
            return self.chat.result(turn.reply, turn.called, text, final=final)
        return self.chat.observation(turn.reply, text, final=final)

    def _turn(
        self, reply: Segment, command: Command | None, keeps_form: bool, called: str | None
    ) -> Turn:
        if self.style.strict and not keeps_form:
            command = None
        elif self.style.base == "single_turn" and command and command.type == "query":
            command = replace(command, type="answer")
        return Turn(reply, command, keeps_form, called)

    def _keeps_form(self, text: str, command: Command | None) -> bool:
        base = self.style.base
        if command is None or command.plain:
            return False
        if base == "single_turn":
            before = text.rpartition(command.argument)[0]
            return before.rstrip().lower().endswith(_SQL_FENCES)
        has_tag = base != "tags" or f"<{command.action.tag}>" in text
        return command.is_alone and command.form == _FORMS[base] and has_tag

    def _written(self, command: Command) -> str:
        if isinstance(self.chat, ToolChat):
            return self.chat.call_text(as_call(command))
        return as_reply(command, self.style.base)

    def _from_text(self, text: str, command: Command | None) -> Segment:
        if command and isinstance(self.chat, ToolChat):
            return self.chat.reply_with_call(text, as_call(command))
        return self.chat.reply_from_text(text)
