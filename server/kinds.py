"""Kinds of task. Each is a class that says what the agent is told, may run, and is graded by."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sql_env.server import verifier, write_verifier
from sql_env.server.engines import render
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.render import changes_shown, clip
from sql_env.server.engines.result import Excerpt, QueryError, Result
from sql_env.server.grading.audit import CANNOT_RUN, Finding, audit, audit_write, weakness
from sql_env.server.grading.compare.credit import gain_over
from sql_env.server.grading.compare.expected import STRICT, Leniency
from sql_env.server.grading.compare.values import changes_key
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.tasks import PreparedTasks, PreparedWrites
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Verdict
from sql_env.vocabulary import RewardKind, Rule, TaskKind, time_text

MESSAGE_CHARS = 1000


def shown(answer: Result | Changes | QueryError, opened: OpenDatabase) -> tuple[Result | None, str]:
    """Its first rows, unless it is an error, and its text."""
    limits = opened.database.limits
    if isinstance(answer, Result):
        return answer, render.result_text(answer, limits)
    if isinstance(answer, Changes):
        return changes_shown(answer, opened.tables, limits)
    return None, f"Error: {render.clip(answer.message, MESSAGE_CHARS)}"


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

    def can_be_drawn(self) -> bool:
        """Whether a random draw may give it: playable, right, and passed by no blind answer."""
        return self.prepared.can_be_drawn(self.task)

    def audit(self) -> list[Finding]:
        return audit(self.prepared, self.task)


_SHOWN_SQL_CHARS = 20_000


class Repair(Question):
    """A wrong answer earns only what it gains over the faulty query, which the agent was given."""

    purpose = "You repair faulty SQL for a {engine} database, so that it does what is asked."

    def statement(self) -> str:
        faulty = clip(self._faulty, _SHOWN_SQL_CHARS)
        return f"{super().statement()}\nThis SQL is faulty:\n{faulty}\nIt gives:\n{self.symptom()}"

    def symptom(self) -> str:
        opened = self.prepared.open_for(self.task)
        return self.prepared.noted(self.task, "shown", lambda: shown(self._run_faulty(), opened)[1])

    def verify(self, sql: str, answer: Answer, grading: Grading) -> Verdict:
        verdict = super().verify(sql, answer, grading)
        if verdict.correct or not verdict.score.total:
            return verdict
        score = gain_over(verdict.score, self._faulty_score(grading))
        return Verdict(score, verdict.mismatch, verdict.miss)

    def is_playable(self) -> bool:
        return super().is_playable() and self._is_faulty()

    def can_be_drawn(self) -> bool:
        return super().can_be_drawn() and self._is_faulty()

    def audit(self) -> list[Finding]:
        findings = super().audit()
        if not any(finding.fault in CANNOT_RUN for finding in findings) and not self._is_faulty():
            findings.append(Finding("not_faulty", "its faulty query is graded as right"))
        return findings

    @property
    def _faulty(self) -> str:
        return self.task.faulty_query or ""

    def _run_faulty(self) -> Answer:
        return self.run(self._faulty)

    def _is_faulty(self) -> bool:
        return self._faulty_score(Grading()) < 1

    def _faulty_score(self, grading: Grading) -> float:
        def score() -> float:
            verdict = super(Repair, self).verify(self._faulty, self._run_faulty(), grading)
            return verdict.score.total

        return self.prepared.noted(self.task, grading, score)


# It is said with the request, since a client with tools of its own shows no system prompt.
_HOW = (
    "Do this with INSERT, UPDATE or DELETE statements. A query may hold those too: it shows what "
    "would change, and is then undone."
)


class Write(Question):
    """The agent may also run statements that write, and is graded on the state that they leave."""

    purpose = "You change the data in a {engine} database by writing SQL."
    practice_rule = "Each query that writes is scored, and a correct one ends the episode."
    hidden_rule = "Your SQL is also checked on other data, so copied ids or values will not pass."

    def statement(self) -> str:
        return f"{super().statement()}\n{_HOW}"

    def run(self, sql: str) -> Answer:
        return write_verifier.run(self.prepared, self.task, sql)

    def look(self, sql: str) -> Answer | None:
        database = self.prepared.open_for(self.task).database
        excerpt = Excerpt(database.limits.max_shown_rows, cells=0)
        try:
            return database.run(sql, self._keys.budget(self.task), excerpt)
        except QueryError as error:
            # The engine tells a write from a query, by refusing it.
            return None if error.kind == "forbidden" else error

    def verify(self, sql: str, answer: Answer, grading: Grading) -> Verdict:
        assert not isinstance(answer, Result)
        rule, reward, leniency = grading
        places = (leniency | Leniency(self.task.decimals)).decimals
        return write_verifier.verify(self.prepared, self.task, sql, answer, rule, reward, places)

    def result_key(self, sql: str, answer: Result | Changes) -> str:
        assert isinstance(answer, Changes)
        return changes_key(answer)

    @property
    def _keys(self) -> PreparedWrites:
        return self.prepared.writes

    def is_playable(self) -> bool:
        return not any(each.fault in (*CANNOT_RUN, "always_empty") for each in self._faults())

    def can_be_drawn(self) -> bool:
        return not any(finding.keeps_from_draws for finding in self._faults())

    def audit(self) -> list[Finding]:
        return audit_write(self.prepared, self.task)

    def _faults(self) -> list[Finding]:
        golds = self.task.for_each_gold()
        return [finding for one in golds for finding in weakness(self.prepared, one)]


class RepairOfWrite(Repair, Write):
    """A write that comes with faulty statements."""


class Dialogue(Question):
    """It is as sound as its worst turn."""

    purpose = (
        "You answer questions by writing SQL for a {engine} database. They come one at a time, "
        "and may build on earlier ones."
    )
    practice_rule = "Each query is scored, and a correct one brings the next question."
    exam_rule = "Only {answer} is scored, so you must end each question with it."

    def turns(self) -> list[Question]:
        return [Question(self.prepared, turn) for turn in self.task.turns()]

    def check(self) -> None:
        for turn in self.turns():
            turn.check()

    def is_playable(self) -> bool:
        return all(turn.is_playable() for turn in self.turns())

    def can_be_drawn(self) -> bool:
        return all(turn.can_be_drawn() for turn in self.turns())

    def audit(self) -> list[Finding]:
        return [
            replace(finding, message=f"turn {number}: {finding.message}")
            for number, turn in enumerate(self.turns(), 1)
            for finding in turn.audit()
        ]


_KINDS: dict[TaskKind, type[Question]] = {
    "question": Question,
    "repair": Repair,
    "write": Write,
    "dialogue": Dialogue,
}


def kind_of(prepared: PreparedTasks, task: Task) -> Question:
    """A task's kind, bound to the task. One that is not a dialogue is its own only turn."""
    is_both = task.kind == "write" and task.faulty_query
    return (RepairOfWrite if is_both else _KINDS[task.kind])(prepared, task)
