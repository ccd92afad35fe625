"""What is kept of a run. docs/evaluation.md describes each field."""

import re
from collections.abc import Sequence
from operator import not_
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from sql_env.options import EpisodeOptions
from sql_env.server.actions.messages import Tools
from sql_env.server.actions.reading import final_command, parse_reply
from sql_env.server.chat.endpoint import CutShort, Usage
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import (
    RULES,
    Message,
    Miss,
    PolicyKind,
    Rule,
    StopReason,
    TaskKind,
)

Share = Annotated[float, Field(ge=0, le=1)]

UNPLAYABLE = "unplayable"
"""The kind of failure of a task that cannot start, such as one whose gold query is broken."""

OUTDATED = "outdated"
"""The kind of failure of a stored episode whose replies do not fit its task any more."""

_WRONG_OUTCOMES = (*get_args(Miss), "did_not_run", "no_answer")

_SECRET = re.compile(
    r"(api|access|private).?key|secret|password|authorization|credential"
    r"|(\A|api|auth|access|session|hf).?token\Z",
    re.IGNORECASE,
)


class PolicyInfo(BaseModel, frozen=True):
    """What decides a policy's replies. An address or a key does not, and is never stored."""

    kind: Literal[PolicyKind, "trainer"]
    model: str
    temperature: float | None = None
    max_new_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    extra_body: dict[str, Any] | None = None

    @field_validator("extra_body")
    @classmethod
    def _without_secrets(cls, value: Any) -> Any:
        """Mask keys at any depth, since some gateways take them in a request's body."""
        if isinstance(value, list):
            return list(map(cls._without_secrets, value))
        if not isinstance(value, dict):
            return value
        return {
            k: "***" if _SECRET.search(k) else cls._without_secrets(v) for k, v in value.items()
        }


class RunConfig(BaseModel, frozen=True):
    """What is played, by which policy, and under which options."""

    split: str
    difficulty: str | None = None
    tasks: PositiveInt
    tasks_digest: str
    samples: PositiveInt = 1
    policy: PolicyInfo
    options: EpisodeOptions
    style_digest: str | None = None
    """A hash of the templates of a user's own style, unless a server holds them."""
    engines: dict[str, str] = {}
    """The version of each database engine. An older run file or server names none."""

    @property
    def is_training(self) -> bool:
        """Tell whether a trainer recorded the run, so that its policy changed as it went."""
        return self.policy.kind == "trainer"

    @property
    def rules(self) -> tuple[Rule, ...]:
        """List the rules that each episode has a verdict under. Training pays for only its own."""
        return (self.options.verifier,) if self.is_training else RULES

    def differences(self, other: "RunConfig") -> dict[str, tuple[Any, Any]]:
        """Return each setting that both runs name and that differs, with its two values."""
        ours, theirs = self._settings(), other._settings()
        return {k: (v, theirs[k]) for k, v in ours.items() if k in theirs and v != theirs[k]}

    def _settings(self) -> dict[str, Any]:
        settings = self.model_dump()
        for group in ("policy", "options", "engines"):
            settings |= settings.pop(group)
        return settings | {"hints": self.options.shows_hints}


class Problem(BaseModel, frozen=True):
    """An agent's mistake in a step, or the failure of a whole episode."""

    kind: str
    message: str


class Step(BaseModel, frozen=True):
    """The agent's reply, and what the environment made of it."""

    reply: str
    response: str
    reward: Share
    error: Problem | None = None
    turn: NonNegativeInt = Field(default=0, exclude_if=not_)


class TurnRecord(BaseModel, frozen=True):
    """One question, and how it was answered. The fields are those of `EpisodeRecord`."""

    question: str = ""
    """The question, which is empty if the episode ended before it was asked."""
    verdicts: dict[Rule, bool] | None = None
    answer: str | None = None
    answer_error: Problem | None = None
    miss: Miss | None = None
    cut_short: CutShort | None = None

    def is_correct(self, rule: Rule) -> bool:
        return bool(self.verdicts and self.verdicts[rule])

    @property
    def ran(self) -> bool:
        return self.answer is not None and not self.answer_error

    def reason(self, rule: Rule) -> str | None:
        """Say why the turn is wrong, if it was graded so, as a key of `text_report.REASONS`."""
        if self.verdicts is None or self.is_correct(rule):
            return None
        if self.cut_short or self.miss:
            return self.cut_short or self.miss
        if self.answer is None:
            return "no_answer"
        return "did_not_run" if self.answer_error else "not_recorded"


class EpisodeRecord(BaseModel, frozen=True):
    """An episode has either `verdicts` or a `failure`, which is neither right nor wrong."""

    task_id: str
    sample: NonNegativeInt = 0
    difficulty: str = ""
    question: str = ""
    verdicts: dict[Rule, bool] | None = None
    failure: Problem | None = None
    score: Share = 0.0
    stop_reason: StopReason | None = None
    prompt: tuple[Message, ...] = ()
    steps: tuple[Step, ...] = ()
    answer: str | None = None
    """The last query that was graded. In a dialogue, that of its first wrong turn, if any."""
    answer_error: Problem | None = None
    miss: Miss | None = None
    result_key: str | None = None
    """A hash of the answer's result, in a run with several samples."""
    cut_short: CutShort | None = None
    """Why the model did not finish the last reply of a wrong episode."""
    right_unanswered: Literal["last", "earlier"] | None = Field(default=None, exclude_if=not_)
    """Which query was right, if a question of an exam had a right one and got no answer."""
    cut_replies: NonNegativeInt = 0
    prompt_cut: bool = False
    temperature_dropped: bool = False
    usage: Usage | None = None
    # A question's line in a run file has none of these.
    kind: TaskKind = Field(default="question", exclude_if=lambda kind: kind == "question")
    faulty_query: str | None = Field(default=None, exclude_if=not_)
    faulty_result: str | None = Field(default=None, exclude_if=not_)
    turns: tuple[TurnRecord, ...] = Field(default=(), exclude_if=not_)
    """A dialogue's turns. It is right under a rule only if each of them is."""
    tools: Tools | None = Field(default=None, exclude_if=not_)
    """The declarations that went with the prompt, in the tools style."""
    # Only an episode of training has these.
    options: EpisodeOptions | None = Field(default=None, exclude_if=not_)
    """Its own options. A run file leaves out those that equal the run's."""
    trainer_step: NonNegativeInt | None = Field(default=None, exclude_if=lambda step: step is None)

    @model_validator(mode="after")
    def _is_graded_or_failed(self) -> Self:
        counts = {len(self.verdicts or ()), *(len(turn.verdicts or ()) for turn in self.turns)}
        if len(counts) > 1 or bool(self.failure) == bool(self.verdicts):
            raise ValueError("an episode needs either a verdict under each rule, or a failure")
        return self

    @classmethod
    def of_turns(
        cls, turns: Sequence[TurnRecord], kind: TaskKind, rule: Rule, **fields: Any
    ) -> Self:
        """Make a record whose verdicts and answer follow from those of its turns."""
        shown = next((turn for turn in turns if turn.reason(rule)), turns[-1])
        rules = turns[0].verdicts or ()
        verdicts = {each: all(turn.is_correct(each) for turn in turns) for each in rules}
        return cls(
            question=turns[0].question,
            verdicts=None if fields.get("failure") else verdicts,
            answer=shown.answer,
            answer_error=shown.answer_error,
            miss=shown.miss,
            cut_short=next((turn.cut_short for turn in turns if turn.cut_short), None),
            kind=kind,
            turns=tuple(turns) if kind == "dialogue" else (),
            **fields,
        )

    def each_turn(self) -> tuple[TurnRecord, ...]:
        """Return a dialogue's turns, or any other episode as a single turn."""
        return self.turns or (TurnRecord.model_validate(self, from_attributes=True),)

    def is_correct(self, rule: Rule) -> bool:
        return bool(self.verdicts and self.verdicts[rule])

    @property
    def split(self) -> str:
        return self.task_id.partition("/")[0]

    @property
    def outcome(self) -> str:
        """Say "correct", or else why not, under the one rule of an episode of training."""
        [rule] = self.verdicts or {}
        return self.reason(rule) or "correct"

    def metrics(self, accuracy: str = "correct") -> dict[str, float]:
        """Give the figures that a trainer averages. Every episode has the same names.

        Args:
            accuracy: The trainer's name for the share of correct episodes.
        """
        outcome = self.outcome
        return {
            accuracy: float(outcome == "correct"),
            "steps": float(len(self.steps)),
            "errors": float(sum(step.error is not None for step in self.steps)),
            "truncated": float(self.stop_reason not in ("solved", "answered")),
            **{f"miss/{name}": float(outcome == name) for name in _WRONG_OUTCOMES},
        }

    @property
    def can_be_graded(self) -> bool:
        """Tell whether the model played it to its end, even if its task has changed since."""
        kind = self.failure and self.failure.kind
        return kind is None or (kind in (UNPLAYABLE, OUTDATED) and bool(self.prompt))

    def ungraded(self, failure: Problem) -> Self:
        """Return the same transcript with a failure in place of its verdicts."""
        turns = tuple(turn.model_copy(update={"verdicts": None}) for turn in self.turns)
        grades = {"verdicts": None, "score": 0.0, "result_key": None, "turns": turns}
        return self.model_copy(update={**grades, "failure": failure})

    @property
    def ending(self) -> str:
        return self.cut_short or self.stop_reason or "unfinished"

    def reason(self, rule: Rule) -> str | None:
        """Say why the first wrong turn is wrong."""
        return next(filter(None, (turn.reason(rule) for turn in self.each_turn())), None)

    def is_on(self, task: Task) -> bool:
        """Tell whether the episode was asked what this task asks today."""
        return self._agrees([turn.question for turn in task.turns()], task.faulty_query)

    def asks_as(self, other: "EpisodeRecord") -> bool:
        return self._agrees([turn.question for turn in other.each_turn()], other.faulty_query)

    def _agrees(self, questions: Sequence[str], faulty_query: str | None) -> bool:
        """Compare the questions. One that was never asked agrees with any."""
        own = [turn.question for turn in self.each_turn()]
        if (len(own), self.faulty_query) != (len(questions), faulty_query):
            return False
        return all(a == b or not (a and b) for a, b in zip(own, questions, strict=True))


def query_in(reply: str, style: str) -> str | None:
    """Return the query that the environment read in a reply that it graded."""
    command = final_command(reply) if style == "single_turn" else parse_reply(reply)
    return command.argument if command else None


def with_answer(episode: EpisodeRecord, options: EpisodeOptions) -> EpisodeRecord:
    """Fill in `answer` from the steps, for a run file that was written without it."""
    if "answer" in episode.model_fields_set:
        return episode
    if options.mode == "exam":
        graded = episode.steps[-1:] if episode.stop_reason == "answered" else ()
    else:
        graded = tuple(step for step in episode.steps if _holds_query(step.reply))
    if not graded:
        return episode
    answer = query_in(graded[-1].reply, options.style)
    return episode.model_copy(update={"answer": answer, "answer_error": graded[-1].error})


def _holds_query(reply: str) -> bool:
    command = parse_reply(reply)
    return command is not None and command.action.parameter == "sql" and not command.plain
