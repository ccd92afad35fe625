"""One episode: its world, and the tally that it is graded on."""

from dataclasses import dataclass, field

from cache_env.models import ActionType, ScoreBreakdown
from cache_env.server.tasks import STEPS, Task
from cache_env.server.world import Item, World

OSCILLATION_STEPS = 2
"""Reloading a key again within this many steps is oscillation."""


@dataclass(slots=True)
class Episode:
    id: str
    task: Task
    world: World
    step_count: int = 0
    _freshness: float = 0.0
    _unnecessary_invalidations: int = 0
    _unnecessary_refreshes: int = 0
    _oscillations: int = 0
    _reloaded_at: dict[str, int] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return self.step_count == STEPS

    def play(self, action: ActionType, item: Item) -> float:
        """Returns the step's reward, which is the grader's own formula applied to one step."""
        self.step_count += 1
        invalidated = action == "invalidate" and not item.stale
        refreshed = action == "refresh" and not item.stale
        oscillated = False
        if action != "keep":
            last = self._reloaded_at.get(item.key)
            oscillated = last is not None and self.step_count - last <= OSCILLATION_STEPS
            self._reloaded_at[item.key] = self.step_count
        freshness = self.world.play(action, item)

        self._freshness += freshness
        self._unnecessary_invalidations += invalidated
        self._unnecessary_refreshes += refreshed
        self._oscillations += oscillated
        return freshness - self.task.costs.of(invalidated, refreshed, oscillated)

    def breakdown(self) -> ScoreBreakdown:
        return ScoreBreakdown(
            freshness=self._freshness / STEPS,
            unnecessary_invalidations=self._unnecessary_invalidations / STEPS,
            unnecessary_refreshes=self._unnecessary_refreshes / STEPS,
            oscillation=self._oscillations / STEPS,
        )
