"""The options of grading, of an episode and of a reset. Each is declared here and nowhere else.

The command-line flags, the variables of inference.py and the scorer's arguments derive from these.
"""

import warnings
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    StrictBool,
    StrictInt,
    Tag,
    WithJsonSchema,
)

from sql_env.vocabulary import (
    DEFAULT_SCHEMA_CHARS,
    MAX_DECIMALS,
    MAX_EXAMPLE_VALUES,
    MIN_SCHEMA_CHARS,
    Difficulty,
    EngineName,
    Mode,
    RewardKind,
    Rule,
    SchemaDetail,
    Unanswered,
    View,
    parse_time,
    time_text,
)

# `schema` is this environment's word, and shadows only a deprecated method of pydantic's.
warnings.filterwarnings("ignore", 'Field name "schema" in "(SQLObservation|EpisodeOptions)"')

Name = Annotated[str, Field(min_length=1, max_length=255)]
Natural = Annotated[StrictInt, Field(ge=0)]
Count = Annotated[StrictInt, Field(ge=1)]
Penalty = Annotated[float, Field(ge=0, le=1, strict=True)]
Time = Annotated[
    datetime,
    BeforeValidator(parse_time),
    PlainSerializer(time_text),
    WithJsonSchema({"type": "string", "pattern": r"^\d{4}-\d\d-\d\d", "examples": ["2025-01-31"]}),
]


class Grading(BaseModel):
    """How an answer is compared with the gold, and what it earns."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    verifier: Rule = Field(
        default="robust",
        description="How correctness is decided: robust also runs the answer on hidden databases,"
        " while spider and bird compare results as those benchmarks do",
    )
    reward: RewardKind = Field(
        default="shaped",
        description="With shaped, a wrong answer can earn partial credit. With binary, it earns 0",
    )
    decimals: int | None = Field(
        default=None,
        strict=True,
        ge=0,
        le=MAX_DECIMALS,
        description="Compare numbers rounded to this many places",
    )
    allow_extra_columns: StrictBool = Field(
        default=False,
        description="Accept a result that has more columns than the gold (reference) query",
    )


class AnswerOptions(Grading):
    """Where and when an answer runs, besides how it is graded."""

    engine: EngineName | None = Field(
        default=None, description="Where SQL runs. By default the task's own"
    )
    now: Time | None = Field(
        default=None,
        description="The current time as queries see it: an ISO date or time, in UTC. By default "
        "the task's own",
    )


class ScoreOptions(AnswerOptions):
    """How a reply is read and graded with no episode."""

    thinking: StrictBool = Field(
        default=False, description="The prompt opened a <think> block, which a reply must close"
    )


class EpisodeOptions(AnswerOptions):
    """How an episode is played, whichever its task. Every episode of a run shares these."""

    mode: Mode = Field(
        default="exam",
        description="In practice, every query is scored and the agent sees the score. In an exam,"
        " only the final answer is scored",
    )
    schema: SchemaDetail = Field(  # type: ignore[assignment]
        default="full",
        description="How the prompt shows the schema: a line for each table (full), table names "
        "alone, or CREATE TABLE statements (ddl)",
    )
    hints: StrictBool | None = Field(
        default=None, description="Show the task's hint in its prompt. By default only in practice"
    )
    search: StrictBool = Field(
        default=False, description="Offer SEARCH, which finds columns by their names and values"
    )
    unanswered: Unanswered = Field(
        default="zero",
        description="If an exam ends with no answer, score it 0 (zero) or grade its last query "
        "(last_query)",
    )
    max_steps: StrictInt = Field(
        default=10,
        ge=1,
        le=1000,
        description="The most actions that the agent may take for a question",
    )
    style: Name = Field(
        default="commands",
        description="The format of prompts and replies: commands, tags, tools, single_turn, or "
        "your own style's name",
    )
    example_values: Natural = Field(
        default=0, le=MAX_EXAMPLE_VALUES, description="Show this many real values of each column"
    )
    max_schema_chars: StrictInt = Field(
        default=DEFAULT_SCHEMA_CHARS,
        ge=MIN_SCHEMA_CHARS,
        description="Cut a schema with more characters than this to the tables that best match "
        "the question",
    )
    format_penalty: Penalty = Field(
        default=0.0,
        description="Subtract this from the score for each reply that breaks the style's format",
    )
    step_penalty: Penalty = Field(
        default=0.0, description="Subtract this from the score for each step before the last"
    )

    @property
    def shows_hints(self) -> bool:
        return self.mode == "practice" if self.hints is None else self.hints

    @property
    def grades_last_query(self) -> bool:
        return self.mode == "exam" and self.unanswered == "last_query"

    def changed(self) -> dict[str, Any]:
        """Return the options that are not at their defaults."""
        return self.model_dump(exclude_defaults=True)

    def for_reset(self) -> dict[str, Any]:
        """Return reset's arguments. The mode is always one, since a server has its own default."""
        return {"mode": self.mode, **self.changed()}


def _form_of(split: Any) -> str:
    if isinstance(split, Mapping):
        return "weights"
    return "list" if isinstance(split, (list, tuple)) else "name"


def _not_all_zero(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("at least one weight must be above 0")
    return weights


_Weight = Annotated[float, Field(strict=True, ge=0, le=1e12, allow_inf_nan=False)]
_Weights = Annotated[dict[Name, _Weight], Field(max_length=1000), AfterValidator(_not_all_zero)]
Splits = Annotated[
    Annotated[Name, Tag("name")]
    | Annotated[tuple[Name, ...], Field(min_length=1, max_length=1000), Tag("list")]
    | Annotated[_Weights, Tag("weights")],
    Discriminator(_form_of),  # An error then speaks of the form that was given, and not of all.
]


class ResetOptions(EpisodeOptions):
    """Which task to play, and how."""

    mode: Mode | None = Field(  # type: ignore[assignment]
        default=None,
        description="In practice, every query is scored and the agent sees the score. In an exam,"
        " only the final answer is scored",
    )
    task_id: Name | StrictInt | None = Field(
        default=None, description="A task's id, such as ecommerce/1, or a difficulty to sample from"
    )
    task_name: Name | StrictInt | None = Field(default=None, description="Another name for task_id")
    split: Splits | None = Field(
        default=None,
        description="Sample from this split, list of splits, or mapping of splits to weights",
    )
    index: Natural | None = Field(
        default=None, description="The task at this position in the split, from 0"
    )
    difficulty: Difficulty | None = Field(
        default=None, description="Sample a task of this difficulty"
    )
    db_id: Name | None = Field(default=None, description="Sample a task on this database")
    seed: Natural | None = Field(default=None, description="The same seed samples the same task")
    episode_id: Name | None = Field(
        default=None, description="Names the episode. Random by default"
    )
    max_tokens: Count | None = Field(
        default=None, description="End the episode before its transcript exceeds this many tokens"
    )
    view: View = Field(
        default="full",
        description="What an observation holds: the whole transcript (full), the same without "
        "tokens (text), or only what this step added (delta)",
    )
