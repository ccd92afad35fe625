"""An episode's conversation: reads the agent's replies, and writes the environment's messages."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from sql_env.errors import UsageError
from sql_env.models import SQLAction
from sql_env.options import ResetOptions
from sql_env.server.actions.messages import ChatMessage
from sql_env.server.actions.reading import (
    as_call,
    as_reply,
    final_command,
    parse_reply,
    typed_command,
    typed_text,
)
from sql_env.server.actions.table import Command, Form, offered_actions
from sql_env.server.chat.calls import ToolChat
from sql_env.server.chat.transcript import Chat, Segment, UnknownTokenError
from sql_env.server.engines.render import clip, counted
from sql_env.server.episode.schemas import ShownSchema
from sql_env.server.episode.styles import Style
from sql_env.server.files import without_surrogates
from sql_env.server.kinds import Question
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Verdict
from sql_env.vocabulary import BuiltInStyle, TaskKind

_FORMS: dict[BuiltInStyle, Form] = {"commands": "verb", "tags": "tag", "tools": "call"}
_ANSWER = {"commands": "ANSWER", "tags": "<solution>", "tools": "`answer`"}
_NAMED_CHARS = 80
_SQL_FENCES = ("```", "```sql", "```sqlite", "```postgres", "```postgresql", "```pgsql")


@dataclass(frozen=True, slots=True)
class Move:
    """An agent's reply once it is read: what enters the transcript, and what it asks for."""

    reply: Segment
    command: Command | None = None
    keeps_form: bool = False
    """The reply is written as the style demands."""
    called: str | None = None
    """The tool that it called, in the `tools` style."""
    has_rivals: bool = False
    """The reply held other commands than the one that runs."""
    token_error: str | None = None
    """Why its ids could not be read, in which case the reply is empty."""

    @property
    def needs_correction(self) -> bool:
        """Whether the reply broke the form but ran. One that did not run has its error instead."""
        return not self.keeps_form and self.command is not None and not self.command.plain


@dataclass(frozen=True, slots=True)
class Conversation:
    """A style and a chat format. In the `tools` style, `chat` is a ToolChat."""

    chat: Chat
    style: Style

    @classmethod
    def of(cls, chat: Chat, style: Style, task: Task, search: bool) -> Self:
        """Choose a task's chat format. Raise UsageError if it needs tools and can have none."""
        if style.base != "tools":
            return cls(chat, style)
        with_tools = chat.tool_chats[task.database.engine.name, search, task.kind]
        if isinstance(with_tools, str):
            raise UsageError(
                f"The tools style cannot use the tokenizer {chat.name!r}: {with_tools}. "
                "Choose another style or tokenizer"
            )
        return cls(with_tools, style)

    # What the agent says.

    def read(self, action: SQLAction) -> Move:
        """Read an action, whether it is typed, text or sampled ids."""
        kind, text = action.action_type, action.action_description
        thinking = self.chat.opens_thinking
        if action.tokens is None and kind is not None:
            # The environment writes this reply, so it is in the style's form.
            typed = Command(kind, "" if text == typed_text(kind, "") else text)
            reply = self._from_text(self._written(typed), typed)
            return self._move(reply, typed_command(kind, text, thinking=thinking), True, kind)

        try:
            sampled = None if action.tokens is None else self.chat.reply_from_tokens(action.tokens)
        except UnknownTokenError as error:
            return Move(self.chat.reply_from_text(""), token_error=str(error))
        said = text if sampled is None else sampled.messages[0][1]
        found = self._parse(said)
        command = found if kind is None else typed_command(kind, text or said, thinking=thinking)
        called = found.type if found and found.form == "call" else None
        reply = sampled or self._from_text(said, found)
        move = self._move(reply, command, self._keeps_form(said, found), called)
        return (
            replace(move, has_rivals=True)
            if found and found.has_rivals and found == command
            else move
        )

    def action_for(self, message: ChatMessage) -> SQLAction:
        """Make the action that a chat message stands for, with its tokens."""
        text = without_surrogates(message.text)
        # Whatever took the calls out of the reply has taken the reasoning out too.
        call = parse_reply(without_surrogates(message.calls))
        if call and call.is_alone and isinstance(self.chat, ToolChat):
            text = self.chat.call_text(as_call(call), without_surrogates(message.said))
        command = call or self._parse(text)
        return SQLAction(
            action_type=command.type if command else None,
            action_description=command.argument if command else text,
            tokens=self._from_text(text, command).tokens.tolist(),
        )

    def _parse(self, text: str) -> Command | None:
        read = final_command if self.style.base == "single_turn" else parse_reply
        return read(text, thinking=self.chat.opens_thinking)

    def _move(
        self, reply: Segment, command: Command | None, keeps_form: bool, called: str | None
    ) -> Move:
        if self.style.strict and not keeps_form:
            command = None
        elif self.style.base == "single_turn" and command and command.type == "query":
            command = replace(command, type="answer")
        return Move(reply, command, keeps_form, called)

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

    # What the environment says.

    def opening(
        self, kind: Question, schema: ShownSchema, options: ResetOptions, system: str | None
    ) -> tuple[Segment, str]:
        """Write the first two messages, and return them with the text that asks the question.

        A `system` prompt takes the place of the style's.
        """
        style, database = self.style, kind.task.database
        values = _question_values(kind.turns()[0], options) | {
            "engine": database.engine.name,
            "db_id": database.name,
            "schema": schema.text,
            "purpose": kind.purpose.format(engine=database.engine.name),
            "actions": _usages(style.base, options.search or schema.is_wide, kind.task.kind),
            "rules": _rules(style.base, kind, options),
        }
        system = style.say("system", **values).rstrip("\n") if system is None else system
        user = style.say("question", **values)
        asks_in_system = "question" not in style.templates["question"].fields
        return self.chat.opening(system, user), f"{system}\n\n{user}" if asks_in_system else user

    def next_question(self, asked: Question, options: ResetOptions) -> str:
        return self.style.say("next_question", **_question_values(asked, options))

    def feedback(
        self, move: Move, result: str, verdict: Verdict | None, steps_left: int, advice: str = ""
    ) -> str:
        """Word the response to a step. Any `advice` stands where the reminder does."""
        say = self.style.say
        if move.has_rivals and move.command:
            action = clip(" ".join(as_reply(move.command, "commands").split()), _NAMED_CHARS)
            result = _lines(result, say("one_action", action=action))
        reminder = say("reminder", steps_left=steps_left) if steps_left == 1 else ""
        if advice not in result:  # An error may have given it already.
            reminder = _lines(reminder, advice)
        return say(
            "observation",
            result=result,
            verdict=self._verdict(verdict, steps_left) if verdict else "",
            correction=say("correction", steps_left=steps_left) if move.needs_correction else "",
            reminder=reminder,
            steps_left=steps_left,
        )

    def response(self, move: Move, text: str, *, final: bool) -> Segment:
        """Encode a response, as a tool's result if the move called one."""
        if move.called and isinstance(self.chat, ToolChat):
            return self.chat.result(move.reply, move.called, text, final=final)
        return self.chat.observation(move.reply, text, final=final)

    def _verdict(self, verdict: Verdict, steps_left: int) -> str:
        score = verdict.score
        return self.style.say(
            "correct" if verdict.correct else "incorrect",
            score=f"{score.total:.2f}",
            columns=f"{score.column:.2f}",
            rows=f"{score.row:.2f}",
            values=f"{score.value:.2f}",
            miss=verdict.miss or "",
            steps_left=steps_left,
        )


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _question_values(asked: Question, options: ResetOptions) -> dict[str, object]:
    return {
        "question": asked.statement(),
        "evidence": asked.task.evidence or "",
        "hint": (options.shows_hints and asked.task.hint) or "",
        "steps": counted(options.max_steps, "step"),
        "max_steps": options.max_steps,
    }


@cache
def _usages(base: BuiltInStyle, search: bool, kind: TaskKind) -> str:
    lines = []
    for action in offered_actions(search, kind):
        argument = f"<{action.parameter}>" if base == "commands" else action.parameter.upper()
        if base != "single_turn" or action.ends_episode:
            lines.append(f"{as_reply(Command(action.name, argument), base)} {action.effect}")
    return "\n".join(lines)


def _rules(base: BuiltInStyle, kind: Question, options: ResetOptions) -> str:
    rules = [kind.hidden_rule] if options.verifier == "robust" else []
    if base in _ANSWER:
        rule = kind.exam_rule if options.mode == "exam" else kind.practice_rule
        rules.insert(0, rule.format(answer=_ANSWER[base]))
    return " ".join(filter(None, rules))
