"""A question, which is answered with a query. Every other kind changes a part of this one."""

from collections.abc import Sequence
from typing import NamedTuple

from sql_env.server import verifier
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.audit import Finding, audit
from sql_env.server.grading.leniency import STRICT, Leniency
from sql_env.server.grading.prepared import PreparedTasks
from sql_env.server.grading.writes.prepared import PreparedWrites
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Verdict
from sql_env.vocabulary import RewardKind, Rule, time_text

Answer = Result | Changes | QueryError
"""What an agent's SQL gave on the real database."""


class Grading(NamedTuple):
    """How a caller wants answers graded."""

    rule: Rule = "robust"
    reward: RewardKind = "shaped"
    leniency: Leniency = STRICT


class Question:
    """The agent may run one read-only query, and is graded on its result."""

    # What the agent is told. Models are trained on these words.
    purpose = "You answer a question by writing SQL for a {engine} database."
    practice_rule = "Each query is scored, and a correct one ends the episode."
    exam_rule = "Only {answer} is scored, so you must end with it."
    hidden_rule = "Your query is also checked on other data, so a copied result will not pass."

    def __init__(self, prepared: PreparedTasks, task: Task) -> None:
        self.prepared, self.task = prepared, task

    def turns(self) -> Sequence["Question"]:
        """What is asked and graded, one after another."""
        return (self,)

    def statement(self) -> str:
        """What a style shows as `{question}`. A dialogue states its date with the first turn."""
        task = self.task
        if task.now is None or task.asked_before:
            return task.question
        return f"{task.question}\nCurrent date: {time_text(task.now)}"

    def symptom(self) -> str | None:
        """What the task's faulty query gives, if it has one."""
        return None

    # What it may run.

    def run(self, sql: str) -> Answer:
        return verifier.run(self.prepared, self.task, sql)

    def look(self, sql: str) -> Answer | None:
        """What a `query` gives if it only looks around, and so is never graded. Otherwise None."""
        return None

    # How it is graded.

    def verify(self, sql: str, answer: Answer, grading: Grading) -> Verdict:
        """Grade SQL, given what `run` made of it."""
        assert not isinstance(answer, Changes)
        return verifier.verify(self.prepared, self.task, sql, answer, *grading)

    def result_key(self, sql: str, answer: Result | Changes) -> str:
        assert isinstance(answer, Result)
        return verifier.key_of(self.prepared, self.task, sql, answer)

    @property
    def _keys(self) -> PreparedTasks | PreparedWrites:
        return self.prepared

    def check(self) -> None:
        """Raise QueryError if a gold does not run."""
        self._keys.budget(self.task)

    def prepare(self) -> None:
        """Make all that grading needs. Raises as `check` does."""
        for one in self.prepared.right_readings(self.task, "robust"):
            self._keys.hidden(one)

    def is_stored(self) -> bool:
        return all(map(self._keys.is_stored, self.task.for_each_gold()))

    def is_playable(self) -> bool:
        return self.prepared.is_playable(self.task)

    def has_wrong_gold(self) -> bool:
        """Whether the data shows that a gold does not give what it means. Raises as `check`."""
        return any(self.prepared.has_wrong_gold(turn.task) for turn in self.turns())

    def is_fair(self) -> bool:
        """Whether a random draw may give it: playable, right, and passed by no blind answer."""
        return self.prepared.is_fair(self.task)

    def audit(self) -> list[Finding]:
        return audit(self.prepared, self.task)
