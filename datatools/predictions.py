"""Counting how a file's answers fare under each rule."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sql_env.options import Grading
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import RULES, Rule


@dataclass
class Counts:
    """How many were graded, and how many passed each rule, by group and under "all"."""

    graded: Counter[str] = field(default_factory=Counter)
    correct: dict[Rule, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, group: str, passed: set[Rule]) -> None:
        for counter in (self.graded, *(self.correct[rule] for rule in passed)):
            counter.update((group, "all"))


@dataclass
class Tally:
    """How a file's answers fared. A position is a task's, so a dialogue's turns share one."""

    tasks: Counts = field(default_factory=Counts)
    """By difficulty. A dialogue passes only if each of its turns does."""
    turns: Counts = field(default_factory=Counts)
    """Of the dialogues, by their number, from 1."""
    lucky: list[int] = field(default_factory=list)
    """Positions of answers that match on the real database only."""
    failed: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """Positions of answers that did not run, by their error."""
    ungradable: list[int] = field(default_factory=list)
    """Positions of tasks whose gold runs, but cannot tell a right answer from a wrong one."""

    def add(self, prepared: PreparedTasks, task: Task, queries: Sequence[str]) -> None:
        """`queries` has an answer for each turn."""
        kind = kind_of(prepared, task)
        try:
            kind.check()
        except QueryError:
            return
        if not kind.is_playable():
            self.ungradable.append(task.index)
            return
        passes, is_lucky = [], False
        for asked, sql in zip(kind.turns(), queries, strict=True):
            answer = asked.run(sql)
            if isinstance(answer, QueryError):
                self.failed[answer.message].append(task.index)
            verdicts = {rule: asked.verify(sql, answer, Grading(verifier=rule)) for rule in RULES}
            passes.append({rule for rule in RULES if verdicts[rule].correct})
            is_lucky |= verdicts["robust"].miss == "hidden_data"
            if task.kind == "dialogue":
                self.turns.add(str(len(passes)), passes[-1])
        self.tasks.add(task.difficulty, set.intersection(*passes))
        if is_lucky:
            self.lucky.append(task.index)

    @property
    def did_not_run(self) -> list[int]:
        return sorted({position for positions in self.failed.values() for position in positions})

    @property
    def commonest_error(self) -> str | None:
        return max(self.failed, key=lambda error: len(self.failed[error]), default=None)
