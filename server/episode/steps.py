"""A step's way through an episode: reading the reply, recording it, and showing the outcome."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sql_env.errors import UsageError
from sql_env.models import Attempt, RewardBreakdown, SQLAction, SQLObservation, SQLState
from sql_env.server.actions.reading import (
    as_call,
    as_reply,
    final_command,
    parse_reply,
    typed_command,
)
from sql_env.server.actions.table import Command, Form, declarations
from sql_env.server.chat.calls import ToolChat
from sql_env.server.chat.messages import ChatMessage
from sql_env.server.chat.transcript import Chat, Segment
from sql_env.server.engines import render
from sql_env.server.episode import prompts
from sql_env.server.episode.perform import Outcome
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode, loss_mask_of, messages_of, tokens_of
from sql_env.server.episode.styles import Style
from sql_env.server.files import without_surrogates
from sql_env.server.grading.compare.credit import Score
from sql_env.server.kinds import Question
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import BuiltInStyle, StopReason, time_text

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


def advance(
    episode: Episode, turns: Turns, turn: Turn, outcome: Outcome, to_come: Sequence[Question]
) -> tuple[float, str]:
    """Return the step's reward and feedback. `to_come` are the questions not yet asked."""
    command, verdict = turn.command, outcome.verdict
    episode.step_count += 1
    episode.broken_replies += not turn.keeps_form
    episode.action_type = command.type if command else None
    episode.append(turn.reply)
    gain = episode.record(outcome.graded_sql, verdict.score.total) if verdict else 0.0

    ending = _ending(episode, turn, outcome)
    goes_on = bool(ending and to_come)
    if goes_on and episode.options.mode == "exam":
        verdict = None  # It would help with the questions that build on this one.
    steps_left = 0 if ending else episode.steps_left
    style = turns.style
    text = feedback = prompts.feedback(
        style, outcome.text, verdict, steps_left, corrects=turn.needs_correction
    )
    if goes_on:
        prompt = prompts.next_question(style, to_come[0], episode.options)
        text = f"{feedback}\n\n{prompt}"
    else:
        episode.stop_reason = ending

    response = turns.response(turn, text, final=episode.stop_reason is not None)
    if not episode.has_room(len(response.tokens) + (episode.stop_reason is None)):
        response = turns.chat.closing(turn.reply)
        episode.stop_reason = episode.stop_reason or "max_tokens"
    elif goes_on:
        episode.start_next_turn(prompt)
    episode.append(response)
    return episode.reward(gain), feedback


def _ending(episode: Episode, turn: Turn, outcome: Outcome) -> StopReason | None:
    """Why this question is over, if it is."""
    if turn.command and turn.command.action.ends_episode:
        return "answered"
    if outcome.verdict and outcome.verdict.correct:
        return "solved"
    return None if episode.steps_left else "max_steps"


Convert = Callable[[Iterable[int]], Any]

_NOTHING = Outcome("")


def observation_of(
    resources: Resources,
    episode: Episode,
    convert: Convert,
    appended: int,
    outcome: Outcome = _NOTHING,
    reward: float | None = None,
    feedback: str | None = None,
) -> SQLObservation:
    """`appended` is how many segments are new, which are all that the delta view holds."""
    options, stop_reason = episode.options, episode.stop_reason
    task = resources.task_of(episode)
    asked = task.turns()[episode.turn]
    segments = episode.segments[-appended:] if options.view == "delta" else episode.segments
    tokens = None if options.view == "text" else tokens_of(segments)
    result, verdict = outcome.result, outcome.verdict
    names = render.distinct_names(result.columns) if result else []
    base, engine = resources.styles[options.style].base, task.database.engine.name
    observation = SQLObservation(
        reward=reward,
        done=stop_reason is not None,
        messages=messages_of(segments),
        tokens=None if tokens is None else convert(tokens),
        loss_mask=None if tokens is None else convert(loss_mask_of(segments)),
        token_offset=0 if tokens is None else episode.token_count - len(tokens),
        tokenizer_id=resources.chat.fingerprint,
        reply_style=base,
        tools=declarations(engine, episode.schema.is_wide, task.kind) if base == "tools" else None,
        episode_id=episode.id,
        task_id=task.id,
        difficulty=task.difficulty,
        kind=task.kind,
        engine=task.database.engine.dialect,
        task_description=asked.question,
        faulty_query=task.faulty_query,
        faulty_result=episode.symptom,
        turn=episode.turn,
        turn_count=episode.turn_count,
        schema=episode.schema.text,
        hint=asked.hint if options.hints else None,
        result_columns=names if result else None,
        result_preview=render.preview(result, names, resources.prepared.limits) if result else None,
        result_row_count=result.row_count if result else None,
        error=outcome.error,
        reward_breakdown=breakdown_of(verdict.score) if verdict else None,
        correct=verdict.correct if verdict else None,
        miss=verdict.miss if verdict else None,
        steps_left=episode.steps_left,
        final_score=episode.final_score if stop_reason else None,
        stop_reason=stop_reason,
        truncated=stop_reason in ("max_steps", "max_tokens"),
    )
    if episode.step_count == episode.turn_start:  # This observation brings the question.
        observation.evidence = asked.evidence or None
        observation.now = time_text(asked.now) if asked.now and not asked.asked_before else None
        observation.feedback = feedback
        if episode.prompts[-1] != observation.messages[-1]["content"]:
            observation.prompt = episode.prompts[-1]
    return observation


def breakdown_of(score: Score) -> RewardBreakdown:
    return RewardBreakdown(
        column_score=score.column,
        row_score=score.row,
        value_score=score.value,
        total_reward=score.total,
    )


def state_of(episode: Episode | None, convert: Convert) -> SQLState:
    if episode is None:
        return SQLState(history_tokens=convert([]))
    return SQLState(
        episode_id=episode.id,
        step_count=episode.step_count,
        history_messages=messages_of(episode.segments),
        history_tokens=convert(tokens_of(episode.segments)),
        current_action_type=episode.action_type,
        task_id=episode.task_id,
        attempts=[Attempt(query=sql, score=score) for sql, score in episode.attempts],
        best_score=episode.best_score,
    )
