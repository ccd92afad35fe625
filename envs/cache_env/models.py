"""What crosses the wire: reset options, actions, observations and state."""

from typing import Annotated, Literal

from openenv.core.env_server.types import Action, Observation, State
from pydantic import BaseModel, ConfigDict, Field, StrictInt

ActionType = Literal["invalidate", "refresh", "keep"]
Name = Annotated[str, Field(min_length=1, max_length=255)]


class CacheResetOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    seed: Annotated[StrictInt, Field(ge=0, lt=2**64)] | None = None
    episode_id: Name | None = None
    task_id: Name | None = Field(None, description="easy, medium or hard; drawn if left out")
    task_name: Name | None = Field(None, description="Another name for task_id")


class CacheAction(Action):
    """What to do with one item. The others are kept."""

    type: ActionType
    key: Name = Field(examples=["item_0"])


class CacheItem(BaseModel):
    """All that can be seen of a cached item."""

    key: str
    age: int = Field(description="Steps since it was last loaded")
    access_count: int = Field(description="Requests for it so far")
    last_result: Literal["hit", "stale"] = Field(description="The last report, which may be wrong")


class ScoreBreakdown(BaseModel):
    """What a grader weighs. Each is a mean over the steps, from 0 to 1."""

    freshness: float = Field(description="The share of requests that hit a fresh copy")
    unnecessary_invalidations: float = Field(description="Steps that invalidated a fresh copy")
    unnecessary_refreshes: float = Field(description="Steps that refreshed a fresh copy")
    oscillation: float = Field(description="Steps that reloaded a key reloaded just before")


class CacheObservation(Observation):
    items: list[CacheItem]
    step: int = Field(description="Actions taken so far")
    task_id: str
    final_score: float | None = Field(None, description="Once done: from 0 to 1")
    score_breakdown: ScoreBreakdown | None = Field(None, description="Once done")


class CacheState(State):
    task_id: str | None = None
    items: list[CacheItem] = Field(default_factory=list)
    final_score: float | None = None
