"""What crosses the wire: actions, observations and state, and their tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Protocol

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    WithJsonSchema,
)

from sql_env.errors import UsageError
from sql_env.grades import RewardBreakdown, StepError
from sql_env.options import Natural
from sql_env.startup import openenv_in_part
from sql_env.vocabulary import (
    ENGINE_NAMES,
    ActionType,
    BuiltInStyle,
    EngineName,
    Message,
    Miss,
    StopReason,
    TaskKind,
)

with openenv_in_part():
    from openenv.core.env_server.types import Action, Observation, State

ReturnTensors = Literal["auto", "pt", "np"] | None


def _as_list(ids: Any) -> Any:
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _as_flat_list(ids: Any) -> Any:
    ids = _as_list(ids)
    if isinstance(ids, (list, tuple)) and len(ids) == 1 and isinstance(ids[0], (list, tuple)):
        ids = ids[0]
    if isinstance(ids, (list, tuple)) and ids and hasattr(ids[0], "tolist"):
        return [_as_list(scalar) for scalar in ids]
    return ids


SampledIds = Annotated[list[Natural], Field(fail_fast=True), BeforeValidator(_as_flat_list)]
Ids = Annotated[
    Any,
    PlainSerializer(_as_list),
    WithJsonSchema({"type": ["array", "null"], "items": {"type": "integer"}}),
]
"""A list on the wire; in Python, whatever `return_tensors` chose."""


class SQLAction(Action):
    """A typed action, a model's reply as text, or the ids that the model sampled."""

    action_type: ActionType | None = Field(
        default=None, description="Leave this out to have the action parsed from the model's reply"
    )
    action_description: str = Field(
        default="", max_length=1_000_000, description="A table, SQL, or the model's whole reply"
    )
    tokens: SampledIds | None = Field(
        default=None,
        description="The token ids that the model sampled, which join the transcript unchanged",
    )


def _sent_if_set(description: str) -> Any:
    """Declare a field that is left out on the wire while it is None."""
    return Field(default=None, exclude_if=lambda value: value is None, description=description)


class _ComparedAsLists(BaseModel):
    def __eq__(self, other: object) -> bool:
        """Tensors compare element by element, which `==` on a whole model cannot use."""
        return isinstance(other, type(self)) and self.model_dump() == other.model_dump()


class SQLObservation(_ComparedAsLists, Observation):
    """The transcript, the task, and what the last action gave."""

    messages: list[Message] = Field(default_factory=list)
    tokens: Ids = Field(
        default=None,
        description="The transcript's token ids. Until the episode is done, they end with the "
        "prompt for the next reply",
    )
    loss_mask: Ids = Field(
        default=None, description="1 for each token that the agent wrote, and 0 for the others"
    )
    token_offset: int = Field(
        default=0, description="Where `tokens` starts; above 0 only in delta view"
    )
    tokenizer_id: str = Field(
        default="", description="A fingerprint of the vocabulary and template"
    )
    reply_style: BuiltInStyle = Field(
        default="commands", description="The built-in style in which the agent is to write"
    )
    # OpenEnv's tool clients take any observation with this key for a list of tools.
    tools: list[dict[str, Any]] | None = _sent_if_set(
        "In the tools style, the declarations that `tokens` hold"
    )

    episode_id: str = ""
    task_id: str = ""
    difficulty: str = ""
    kind: TaskKind = "question"
    engine: EngineName = Field(
        default=ENGINE_NAMES[0],
        exclude_if=ENGINE_NAMES[0].__eq__,
        description="Where the SQL runs. It is sent only if it is not the default",
    )
    task_description: str = Field(default="", description="The question that is being asked")
    faulty_query: str | None = Field(default=None, description="In a repair, the query to fix")
    faulty_result: str | None = Field(
        default=None, description="The faulty query's result, as text"
    )
    turn: int = Field(default=0, description="Which question of a dialogue is asked, from 0")
    turn_count: int = 1
    schema: str = ""  # type: ignore[assignment]
    hint: str | None = None

    # Only the observation that brings a question has these.
    evidence: str | None = _sent_if_set("The knowledge that comes with the question")
    now: str | None = _sent_if_set("The date or time that the question states")
    prompt: str | None = _sent_if_set("The question's whole prompt, if the last message differs")
    feedback: str | None = _sent_if_set("In a dialogue, the response to the step before `prompt`")

    submitted_query: str | None = _sent_if_set("An earlier query, if this step graded that one")
    result_columns: list[str] | None = None
    result_preview: list[dict[str, Any]] | None = Field(
        default=None, description="The first 5 rows of the query's result"
    )
    result_row_count: int | None = None
    error: StepError | None = None
    reward_breakdown: RewardBreakdown | None = Field(
        default=None, description="The parts of the score, on a graded step"
    )
    correct: bool | None = Field(default=None, description="Whether a graded query is right")
    miss: Miss | None = Field(default=None, description="Why a graded query that ran is wrong")
    overlap: tuple[float, float, float] | None = _sent_if_set(
        "The shares of the columns, rows and values that earned a wrong query its score"
    )

    steps_left: int = 0
    final_score: float | None = Field(default=None, description="Once done: the sum of the rewards")
    stop_reason: StopReason | None = None
    truncated: bool = Field(default=False, description="The episode ran out of steps or tokens")


class Attempt(BaseModel):
    """A query that was graded."""

    query: str
    score: float


class SQLState(_ComparedAsLists, State):
    """The episode so far."""

    history_messages: list[Message] = Field(default_factory=list)
    history_tokens: Ids = Field(default_factory=list)
    current_action_type: ActionType | None = None
    task_id: str | None = None
    attempts: list[Attempt] = Field(default_factory=list, description="Each graded query")
    best_score: float = 0.0


class Connection(Protocol):
    """Plays one episode at a time, in this process or on a server. Tokens come as lists."""

    async def reset(self, **options: Any) -> SQLObservation: ...
    async def step(self, action: SQLAction | str) -> SQLObservation: ...


@dataclass(slots=True)
class TurnProgress:
    """One question of an episode, and how it has gone."""

    asked: SQLObservation
    """The observation that brought the question. It is blank until then."""
    graded: SQLObservation | None = None
    """The observation of its last graded step."""
    best_score: float = 0.0

    @property
    def is_correct(self) -> bool:
        return bool(self.graded and self.graded.correct)


class Progress:
    """Follows an episode's observations, and sorts them by the question that each was for."""

    def __init__(self, first: SQLObservation) -> None:
        self.first = self.latest = first
        later = (TurnProgress(SQLObservation()) for _ in range(first.turn_count - 1))
        self.turns = [TurnProgress(first), *later]

    @property
    def has_moved_on(self) -> bool:
        """Tell whether the last step brought a new question."""
        return self.latest.turn > 0 and self.turns[self.latest.turn].asked is self.latest

    def add(self, step: SQLObservation) -> None:
        """Add a step. Its grade is for the turn that it answered, even if it asks the next."""
        answered = self.turns[self.latest.turn]
        if step.correct is not None:
            answered.graded = step
        if step.reward_breakdown:
            answered.best_score = max(answered.best_score, step.reward_breakdown.total_reward)
        if step.turn != self.latest.turn:
            self.turns[step.turn].asked = step
        self.latest = step


@cache
def converter(return_tensors: ReturnTensors) -> Callable[[Iterable[int]], Any]:
    """Return a function from ids to a new list, or to a new 1-D int64 array or tensor."""
    if return_tensors is None:
        return list
    if return_tensors not in ("auto", "pt", "np"):
        raise UsageError(f"return_tensors must be 'auto', 'pt', 'np' or None: {return_tensors!r}")
    if return_tensors == "np":
        return _to_array
    if find_spec("torch") is None:
        if return_tensors == "pt":
            raise UsageError("return_tensors='pt' needs torch: install this package's torch extra")
        return _to_array
    import_module("torch")  # It takes seconds, which the first step should not.
    return _to_tensor


def _to_array(ids: Any) -> Any:
    import numpy

    return numpy.array(ids, dtype=numpy.int64)


def _to_tensor(ids: Any) -> Any:
    import torch

    return torch.from_numpy(_to_array(ids))
