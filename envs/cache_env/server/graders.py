"""Each task's grader: freshness, less what the agent wasted to get it."""

from dataclasses import dataclass

from cache_env.models import ScoreBreakdown


@dataclass(frozen=True, slots=True)
class Costs:
    """What a step loses for each fault, where a wholly fresh cache earns it 1."""

    unnecessary_invalidation: float
    unnecessary_refresh: float
    oscillation: float

    def of(self, invalidations: float, refreshes: float, oscillations: float) -> float:
        return (
            self.unnecessary_invalidation * invalidations
            + self.unnecessary_refresh * refreshes
            + self.oscillation * oscillations
        )


# With more items, each is a smaller share of the freshness, so the costs shrink in step.
EASY_COSTS = Costs(0.6, 0.3, 0.1)
MEDIUM_COSTS = Costs(0.5, 0.25, 0.1)
HARD_COSTS = Costs(0.4, 0.2, 0.05)


def grade_easy(breakdown: ScoreBreakdown) -> float:
    return _grade(breakdown, EASY_COSTS)


def grade_medium(breakdown: ScoreBreakdown) -> float:
    return _grade(breakdown, MEDIUM_COSTS)


def grade_hard(breakdown: ScoreBreakdown) -> float:
    return _grade(breakdown, HARD_COSTS)


def _grade(breakdown: ScoreBreakdown, costs: Costs) -> float:
    lost = costs.of(
        breakdown.unnecessary_invalidations, breakdown.unnecessary_refreshes, breakdown.oscillation
    )
    return round(max(0.0, breakdown.freshness - lost), 6)
