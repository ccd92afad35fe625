"""Making an episode's record from its observations, as it is played."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sql_env.agents.runs.records import EpisodeRecord, Problem, Step, TurnRecord, query_in
from sql_env.models import Progress, SQLAction, SQLObservation
from sql_env.options import EpisodeOptions
from sql_env.server.actions.reading import parse_reply, typed_text
from sql_env.server.actions.replies import END_OF_REASONING
from sql_env.server.chat.endpoint import CutShort, EndpointError, ModelReply, Usage
from sql_env.vocabulary import RULES, Message, Rule

_WORD = re.compile(r"\w+")
_SMALLEST_CONTEXT = 2000


@dataclass(slots=True)
class Answer:
    """What is recorded of a turn besides its observations."""

    verdicts: dict[Rule, bool]
    action: SQLAction | str = ""
    """What to play to have the last graded query graded again."""
    sql: str | None = None
    error: Problem | None = None
    queries: list[str] = field(default_factory=list)
    """The queries that ran and were not graded."""
    cut_short: CutShort | None = None
    """Why the model did not finish its last reply, unless that reply was right."""
    result_key: str | None = None


class Recorder:
    """Makes an episode's record from its reset, replies and steps.

    `rule` is the one in play. The caller gives `answers` their verdicts under the other `rules`.
    """

    def __init__(
        self, task_id: str, sample: int, rule: Rule, rules: Sequence[Rule] = RULES
    ) -> None:
        self._sample, self._rule, self._rules = sample, rule, rules
        self._steps: list[Step] = []
        self._tokens = _TokenCounts()
        self._temperature_dropped = False
        self._earned = 0.0
        self.right_unanswered: Literal["last", "earlier"] | None = None
        self.begin(SQLObservation(task_id=task_id))
        self.has_begun = False

    def begin(self, observation: SQLObservation) -> None:
        self.has_begun = True
        self.progress = Progress(observation)
        self.answers = [Answer(dict.fromkeys(self._rules, False)) for _ in self.progress.turns]

    def add_reply(self, reply: ModelReply) -> None:
        self._tokens.add(self.progress.latest.messages, reply)
        self._temperature_dropped |= reply.temperature_dropped
        self.answers[self.progress.latest.turn].cut_short = reply.cut_short

    def add_step(self, reply: str, observation: SQLObservation) -> Step:
        last = observation.messages[-1]
        step = Step(
            reply=reply,
            response="" if last["role"] == "assistant" else last["content"],
            reward=float(observation.reward or 0.0),
            error=_mistake_in(observation),
            turn=self.progress.latest.turn,
        )
        if observation.correct is not None:
            self._add_grade(reply, observation)
        elif not step.error and (command := parse_reply(reply)) and command.type == "query":
            self.answers[step.turn].queries.append(command.argument)
        self._steps.append(step)
        self.progress.add(observation)
        return step

    def add_submission(self, observation: SQLObservation) -> None:
        """Add the grade of the last query of a model that fell silent, if it ran one."""
        if observation.correct is not None:
            self._add_grade("", observation)
            self.progress.add(observation)

    def _add_grade(self, reply: str, observation: SQLObservation) -> None:
        answer = self.answers[self.progress.latest.turn]
        if sql := observation.submitted_query:
            answer.action, answer.sql, answer.error = answer_action(sql), sql, None
        else:
            answer.action, answer.sql = reply, query_in(reply, observation.reply_style)
            answer.error = _mistake_in(observation)
        answer.verdicts[self._rule] = bool(observation.correct)
        answer.cut_short = None if observation.correct else answer.cut_short
        self._earned += observation.reward or 0.0

    def record(self, failure: Problem | None = None) -> EpisodeRecord:
        first, last = self.progress.first, self.progress.latest
        turns = tuple(
            TurnRecord(
                question=turn.asked.task_description,
                verdicts=None if failure else answer.verdicts,
                answer=answer.sql,
                answer_error=answer.error,
                miss=turn.graded.miss if turn.graded else None,
                cut_short=None if failure else answer.cut_short,
            )
            for turn, answer in zip(self.progress.turns, self.answers, strict=True)
        )
        ran_out = turns[last.turn].cut_short in ("out_of_tokens", "out_of_context")
        return EpisodeRecord.of_turns(
            turns,
            first.kind,
            self._rule,
            task_id=first.task_id,
            sample=self._sample,
            difficulty=first.difficulty,
            failure=failure,
            score=last.final_score or min(1.0, self._earned),
            stop_reason=last.stop_reason or ("max_tokens" if ran_out else None),
            prompt=tuple(first.messages),
            tools=first.tools,
            steps=tuple(self._steps),
            result_key=self._result_key(),
            right_unanswered=self.right_unanswered,
            cut_replies=self._tokens.cut_replies,
            prompt_cut=self._tokens.prompt_cut,
            temperature_dropped=self._temperature_dropped,
            usage=self._tokens.total,
            faulty_query=first.faulty_query,
            faulty_result=first.faulty_result,
        )

    def _result_key(self) -> str | None:
        """Two dialogues vote together only if every turn gave the same result in both."""
        keys = [answer.result_key for answer in self.answers if answer.result_key]
        if len(keys) < len(self.answers):
            return None
        if len(keys) == 1:
            return keys[0]
        return hashlib.blake2b(" ".join(keys).encode(), digest_size=16).hexdigest()


class TrainingRecorder(Recorder):
    """Follows an episode that a trainer plays, from the observation that these `options` gave."""

    def __init__(self, first: SQLObservation, options: Mapping[str, Any]) -> None:
        given = {name: options[name] for name in EpisodeOptions.model_fields if name in options}
        # Like a reset, this takes NumPy's and torch's numbers.
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in given.items()}
        self._options = EpisodeOptions(**{k: v for k, v in plain.items() if v is not None})
        rule = self._options.verifier
        super().__init__(first.task_id, 0, rule, [rule])
        self.begin(first)

    def record(self, failure: Problem | None = None) -> EpisodeRecord:
        return super().record(failure).model_copy(update={"options": self._options})


def answer_action(sql: str) -> SQLAction:
    """Make the action that submits this SQL, or with none the last query."""
    return SQLAction(action_type="answer", action_description=typed_text("answer", sql))


def _mistake_in(observation: SQLObservation) -> Problem | None:
    error = observation.error
    return Problem(kind=error.kind, message=error.message) if error else None


@dataclass(slots=True)
class _TokenCounts:
    """Takes each of an episode's replies in turn, with the messages that it answered."""

    total: Usage | None = None
    cut_replies: int = 0
    prompt_cut: bool = False
    """The endpoint counted too few tokens of a prompt, though its counts may be made up."""
    _last_prompt_tokens: int = 0
    """Of the last prompt that held no reasoning, since a template may drop that at a later turn."""
    _has_reasoning: bool = False

    def add(self, messages: Sequence[Message], reply: ModelReply) -> None:
        """Raise if the endpoint dropped part of the prompt, as Ollama does without a word."""
        self.cut_replies += reply.cut_short in ("out_of_tokens", "out_of_context")
        held_reasoning = self._has_reasoning
        self._has_reasoning |= reply.has_reasoning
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
        if not held_reasoning:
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
