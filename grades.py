"""A grade and its parts, as they cross the wire.

They are kept apart from `models.py`, so that a process that only scores never imports OpenEnv.
"""

from pydantic import BaseModel, ConfigDict, Field

from sql_env.vocabulary import ErrorKind, Miss


class StepError(BaseModel):
    """An agent's mistake. It costs a step, and the episode goes on."""

    kind: ErrorKind
    message: str


class RewardBreakdown(BaseModel):
    """The parts of a graded query's score."""

    column_score: float = Field(description="Up to 0.3")
    row_score: float = Field(description="Up to 0.3")
    value_score: float = Field(description="Up to 0.4")
    total_reward: float = Field(description="Their sum")


class Grade(BaseModel):
    """What an exam gives for an answer."""

    model_config = ConfigDict(frozen=True)

    reward: float = Field(description="From 0 to 1")
    correct: bool
    reward_breakdown: RewardBreakdown
    miss: Miss | None = Field(description="Why an answer that ran is wrong")
    error: StepError | None = Field(description="Why the answer did not run")
    sql: str | None = Field(description="The query that was graded, if the reply holds one")
    result_key: str | None = Field(
        description="Equal for answers with equal results on the real database"
    )


class Grades(BaseModel):
    """A grade for each item, in order."""

    grades: list[Grade]
