"""The three tasks."""

from collections.abc import Callable
from dataclasses import dataclass

from cache_env.models import ScoreBreakdown
from cache_env.server import graders

STEPS = 10


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    description: str
    items: int
    ttls: tuple[int, int]
    """The range of the age at which a copy expires."""
    update_rates: tuple[float, float]
    """The range of the chance, each step, that an item changes at its origin."""
    noise: float
    """The chance that `last_result` is wrong."""
    costs: graders.Costs
    grader: Callable[[ScoreBreakdown], float]


TASKS = {
    task.id: task
    for task in (
        Task(
            id="easy",
            description="Three items that seldom change, with reports that are mostly right",
            items=3,
            ttls=(6, 12),
            update_rates=(0.02, 0.16),
            noise=0.08,
            costs=graders.EASY_COSTS,
            grader=graders.grade_easy,
        ),
        Task(
            id="medium",
            description="Five items that change and expire sooner, with noisier reports",
            items=5,
            ttls=(5, 11),
            update_rates=(0.02, 0.20),
            noise=0.12,
            costs=graders.MEDIUM_COSTS,
            grader=graders.grade_medium,
        ),
        Task(
            id="hard",
            description="Eight volatile items: too many to keep fresh, so the busy ones come first",
            items=8,
            ttls=(4, 10),
            update_rates=(0.02, 0.24),
            noise=0.16,
            costs=graders.HARD_COSTS,
            grader=graders.grade_hard,
        ),
    )
}
