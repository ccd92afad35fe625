"""The reward's three parts as OpenEnv rubrics, for hooks and logging."""

from sql_env.models import SQLAction, SQLObservation
from sql_env.startup import openenv_in_part

with openenv_in_part():
    from openenv.core.rubrics.base import Rubric


class PartRubric(Rubric):
    """One part of a graded step's score, and 0 on any other step."""

    def __init__(self, field: str) -> None:
        super().__init__()
        self._field = field

    def forward(self, action: SQLAction, observation: SQLObservation) -> float:
        return getattr(observation.reward_breakdown, self._field, 0.0)


class SQLRubric(Rubric):
    """A step's score: `column` + `row` + `value`. Its reward is the gain over the best so far."""

    def __init__(self) -> None:
        super().__init__()
        self.column = PartRubric("column_score")
        self.row = PartRubric("row_score")
        self.value = PartRubric("value_score")

    def forward(self, action: SQLAction, observation: SQLObservation) -> float:
        return round(sum(part(action, observation) for part in self.children()), 6)
