"""An episode's record, which is plain data, so that any worker can pick it up."""

import socket
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from sql_env.errors import DataError
from sql_env.options import ResetOptions
from sql_env.server.chat.transcript import Segment
from sql_env.server.engines.contract import Version
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.schemas import ShownSchema
from sql_env.server.grading.prepared.played import on_engine
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import DatabaseRef, Task
from sql_env.vocabulary import ActionType, StopReason

if TYPE_CHECKING:
    from sql_env.models import Message

_MACHINE = socket.gethostname()


@dataclass(frozen=True, slots=True)
class SeenData:
    """A file's version, and where it was seen: another machine's copy has a version of its own."""

    version: Version
    machine: str = _MACHINE

    @classmethod
    def of(cls, prepared: PreparedTasks, database: DatabaseRef) -> Self:
        return cls(prepared.version(database))

    def caught_up(self, prepared: PreparedTasks, database: DatabaseRef) -> "SeenData":
        """Look at the file again if this process knows another version of it.

        Another worker may have begun the episode, on a newer file than this one has seen.
        """
        if prepared.version(database) == self.version:
            return self
        version = prepared.refresh(database)
        self.check(database)
        return SeenData(version)

    def check(self, database: DatabaseRef) -> None:
        """Raise DataError if the file has changed since."""
        if database.version() != self.version and self.machine == _MACHINE:
            raise DataError(f"the database {database.name} has changed while it was in use")


@dataclass(slots=True)
class Episode:
    """All that has happened since a reset."""

    id: str
    task_id: str
    options: ResetOptions
    schema: ShownSchema
    seen: SeenData
    turn_count: int = 1
    """How many questions the task asks. Each is worth an equal share."""
    symptom: str | None = None
    """What the task's faulty query gives."""
    prompts: list[str] = field(default_factory=list)
    """The text that asked each question so far."""
    segments: list[Segment] = field(default_factory=list)
    token_count: int = 0
    step_count: int = 0
    broken_replies: int = 0
    """How many replies broke the style's form."""
    action_type: ActionType | None = None
    attempts: list[tuple[str, float]] = field(default_factory=list)
    """Each graded query, with its score."""
    turn: int = 0
    """Which question is being asked, from 0."""
    turn_start: int = 0
    """The step count when this turn's question was asked."""
    turn_best: float = 0.0
    last_query: str = ""
    """The last query that ran for this question, and that could be its answer."""
    earlier_turns: float = 0.0
    """The sum of the earlier questions' best scores."""
    stop_reason: StopReason | None = None

    def task(self, resources: Resources) -> Task:
        """Find the task as it is played: on this episode's engine, at its time."""
        task = resources.catalogue.get(self.task_id)
        return on_engine(resources.prepared, task, self.options.engine, self.options.now)

    @property
    def offers_search(self) -> bool:
        return self.options.search or self.schema.is_wide

    @property
    def steps_left(self) -> int:
        taken = self.step_count - self.turn_start
        return 0 if self.stop_reason else self.options.max_steps - taken

    @property
    def best_score(self) -> float:
        """The mean of each question's best score."""
        return round((self.earlier_turns + self.turn_best) / self.turn_count, 6)

    @property
    def final_score(self) -> float:
        """The best score, less the penalties."""
        options, turns_played = self.options, self.turn + (self.step_count > self.turn_start)
        earlier_steps = self.step_count - turns_played
        cost = options.format_penalty * self.broken_replies + options.step_penalty * earlier_steps
        return max(round(self.best_score - cost, 6), 0.0) if cost else self.best_score

    def reward(self, gain: float) -> float:
        """Return a step's reward. No reward is negative, so with a penalty all comes at the end."""
        if not (self.options.format_penalty or self.options.step_penalty):
            return gain
        return self.final_score if self.stop_reason else 0.0

    def copy(self) -> "Episode":
        return replace(
            self, prompts=[*self.prompts], segments=[*self.segments], attempts=[*self.attempts]
        )

    def append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.token_count += len(segment.tokens)

    def has_room(self, tokens: int) -> bool:
        """Tell whether the transcript could grow by this much and stay within `max_tokens`."""
        limit = self.options.max_tokens
        return limit is None or self.token_count + tokens <= limit

    def add_attempt(self, sql: str, score: float) -> float:
        """Note a graded query, and return its gain over the best so far."""
        self.attempts.append((sql, score))
        before, self.turn_best = self.best_score, max(score, self.turn_best)
        return self.best_score - before

    def start_next_turn(self, prompt: str) -> None:
        self.prompts.append(prompt)
        self.earlier_turns += self.turn_best
        self.turn, self.turn_start, self.turn_best = self.turn + 1, self.step_count, 0.0
        self.last_query = ""


def messages_of(segments: Sequence[Segment]) -> list["Message"]:
    return [
        {"role": role, "content": content}
        for segment in segments
        for role, content in segment.messages
    ]


def tokens_of(segments: Sequence[Segment]) -> array:
    tokens = array("i")
    for segment in segments:
        tokens += segment.tokens
    return tokens


def loss_mask_of(segments: Sequence[Segment]) -> bytearray:
    return bytearray().join([segment.loss_mask for segment in segments])
