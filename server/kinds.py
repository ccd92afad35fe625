"""Kinds of task. Each is a class that says what the agent is told, may run, and is graded by."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sql_env.options import Grading
from sql_env.server import verifier
from sql_env.server.engines import render
from sql_env.server.engines.result import Changes, Excerpt, QueryError, Result
from sql_env.server.grading import audit
from sql_env.server.grading.audit import CANNOT_RUN, Finding
from sql_env.server.grading.compare.columns import spider_2_accepts
from sql_env.server.grading.compare.credit import FULL_MARKS, Score, gain_over
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.graders import Answer, grader_of
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import DEFAULT_GRADING, Verdict
from sql_env.vocabulary import TaskKind, time_text

MESSAGE_CHARS = 1000
_SHOWN_SQL_CHARS = 20_000
# This is said with the request, since a client with tools of its own shows no system prompt.
_HOW_TO_WRITE = (
    "Do this with INSERT, UPDATE or DELETE statements. A query may hold those too: it shows what "
    "would change, and is then undone."
)


class Question:
    """The agent may run one read-only query, and is graded on its result.

    Every other kind changes a part of this one.
    """

    # What the agent is told. Models are trained on these words.
    purpose = "You answer a question by writing SQL for a {engine} database."
    practice_rule = "Each query is scored, and a correct one ends the episode."
    exam_rule = "Only {answer} is scored, so you must end with it."
    hidden_rule = "Your query is also checked on other data, so a copied result will not pass."

    def __init__(self, prepared: PreparedTasks, task: Task) -> None:
        self.prepared, self.task = prepared, task

    def turns(self) -> Sequence["Question"]:
        """List what is asked and graded, one after another."""
        return (self,)

    def statement(self) -> str:
        """Write what a style shows as `{question}`. A dialogue states its date only once."""
        task = self.task
        if task.now is None or task.asked_before:
            return task.question
        return f"{task.question}\nCurrent date: {time_text(task.now)}"

    def symptom(self) -> str | None:
        """Show what the task's faulty query gives, if it has one."""
        return None

    # What the agent may run, and how that is graded.

    def run(self, sql: str) -> Answer:
        """Run an answer on the real database."""
        return verifier.run(self.prepared, self.task, sql)

    def look(self, sql: str) -> Answer | None:
        """Run a `query` that only looks around, and so is never graded. Any other gives None."""
        return None

    def verify(self, sql: str, answer: Answer, grading: Grading = DEFAULT_GRADING) -> Verdict:
        """Grade SQL, given what `run` made of it.

        A wrong answer earns only what it gains over the wrong ones that an agent has at hand.
        """
        verdict = verifier.verify(self.prepared, self.task, sql, answer, grading)
        if verdict.correct or not verdict.score.total or not self._at_hand():
            return verdict
        return replace(verdict, score=self._gain(verdict.score, grading))

    def _at_hand(self) -> Sequence[str]:
        """List the SQL that an agent may have before it starts: the answers to earlier turns."""
        return self.task.golds_before

    def _gain(self, score: Score, grading: Grading) -> Score:
        starts = (self._score_of(sql, grading) for sql in self._at_hand())
        return gain_over(score, max((start for start in starts if start < 1), default=0.0))

    def _score_of(self, sql: str, grading: Grading = DEFAULT_GRADING) -> float:
        def score() -> float:
            answer = self.run(sql)
            return verifier.verify(self.prepared, self.task, sql, answer, grading).score.total

        options = tuple([getattr(grading, name) for name in Grading.model_fields])
        return self.prepared.noted(self.task, (sql, options), score)

    def result_key(self, sql: str, answer: Any) -> str:
        """Name all that an answer gives, by a key that is equal for equal results."""
        database, budget = (
            self.prepared.open_for(self.task).database,
            self.prepared.budget(self.task),
        )
        return grader_of(self.task).result_key(database, sql, budget, answer)

    # Whether the task is sound. A dialogue is as sound as its worst turn.

    def check(self) -> None:
        """Raise QueryError if a gold does not run."""
        for turn in self.task.turns():
            self.prepared.budget(turn)

    def prepare(self) -> None:
        """Make all that grading one turn needs. Raises as `check` does."""
        for one in self.prepared.right_readings(self.task):
            self.prepared.hidden(one)

    def is_stored(self) -> bool:
        """Whether another process would find all that `prepare` makes."""
        return all(map(self.prepared.is_stored, self.task.for_each_gold()))

    def is_playable(self) -> bool:
        """Whether its golds can tell a right answer from a wrong one at all."""
        return all(audit.is_playable(self.prepared, turn) for turn in self.task.turns())

    def has_wrong_gold(self) -> bool:
        """Whether the data shows that a gold does not give what it means. Raises as `check`."""
        return any(audit.has_wrong_gold(self.prepared, turn) for turn in self.task.turns())

    def can_be_drawn(self) -> bool:
        """Whether a random draw may give it: playable, right, and passed by no blind answer."""
        golds = (one for turn in self.task.turns() for one in turn.for_each_gold())
        is_telling = self.is_playable() and all(map(self.prepared.is_telling, golds))
        return is_telling and not self.has_wrong_gold()

    def audit(self) -> list[Finding]:
        """List every fault of its golds."""
        return audit.audit(self.prepared, self.task)


class Dialogue(Question):
    """Questions come one after another, and each is graded as a question is."""

    purpose = (
        "You answer questions by writing SQL for a {engine} database. They come one at a time, "
        "and may build on earlier ones."
    )
    practice_rule = "Each query is scored, and a correct one brings the next question."
    exam_rule = "Only {answer} is scored, so you must end each question with it."

    def turns(self) -> list[Question]:
        return [Question(self.prepared, turn) for turn in self.task.turns()]

    def audit(self) -> list[Finding]:
        return [
            replace(finding, message=f"turn {number}: {finding.message}")
            for number, turn in enumerate(self.turns(), 1)
            for finding in turn.audit()
        ]


class Repair(Question):
    """A wrong answer earns only what it gains over the faulty query, which the agent was given."""

    purpose = "You repair faulty SQL for a {engine} database, so that it does what is asked."

    def statement(self) -> str:
        faulty = render.clip(self._faulty, _SHOWN_SQL_CHARS)
        return f"{super().statement()}\nThis SQL is faulty:\n{faulty}\nIt gives:\n{self.symptom()}"

    def symptom(self) -> str:
        def text() -> str:
            return shown(self.run(self._faulty), self.prepared.open_for(self.task))[1]

        return self.prepared.noted(self.task, "shown", text)

    def is_playable(self) -> bool:
        return super().is_playable() and self._score_of(self._faulty) < 1

    def audit(self) -> list[Finding]:
        findings = super().audit()
        runs = not any(each.fault in CANNOT_RUN for each in findings)
        if runs and self._score_of(self._faulty) == 1:
            findings.append(Finding("not_faulty", "its faulty query is graded as right"))
        return findings

    @property
    def _faulty(self) -> str:
        return self.task.faulty_query or ""

    def _at_hand(self) -> Sequence[str]:
        return (self._faulty,)

    def _gain(self, score: Score, grading: Grading) -> Score:
        return replace(super()._gain(score, grading), overlap=None)


class Write(Question):
    """The agent may also run statements that write, and is graded on the state that they leave."""

    purpose = "You change the data in a {engine} database by writing SQL."
    practice_rule = "Each query that writes is scored, and a correct one ends the episode."
    hidden_rule = "Your SQL is also checked on other data, so copied ids or values will not pass."

    def statement(self) -> str:
        return f"{super().statement()}\n{_HOW_TO_WRITE}"

    def look(self, sql: str) -> Answer | None:
        database = self.prepared.open_for(self.task).database
        excerpt = Excerpt(database.limits.max_shown_rows, cells=0)
        try:
            return database.run(sql, self.prepared.budget(self.task), excerpt)
        except QueryError as error:
            # The engine tells a write from a query, by refusing it.
            return None if error.kind == "forbidden" else error


class RepairOfWrite(Repair, Write):
    """A write that comes with faulty statements."""


class OnlyResult(Question):
    """The gold is a result with no query, so an answer is graded on the real database alone.

    A pasted result would pass. So these tasks serve evaluation, and are never drawn.
    """

    hidden_rule = ""

    def verify(self, sql: str, answer: Answer, grading: Grading = DEFAULT_GRADING) -> Verdict:
        for one in self.task.for_each_gold():
            gold, ordered = self.prepared.key(one).expected.gold, bool(one.ordered)
            if isinstance(answer, Result) and spider_2_accepts(gold, answer, ordered=ordered):
                return Verdict(FULL_MARKS, one)
        return super().verify(sql, answer, grading.model_copy(update={"verifier": "robust"}))

    def is_stored(self) -> bool:
        return True

    def is_playable(self) -> bool:
        return True

    def can_be_drawn(self) -> bool:
        return False

    def audit(self) -> list[Finding]:
        return [Finding("only_result", "it has no gold query, so a pasted result would pass")]


_KINDS: dict[TaskKind, type[Question]] = {
    "question": Question,
    "repair": Repair,
    "write": Write,
    "dialogue": Dialogue,
}


def kind_of(prepared: PreparedTasks, task: Task) -> Question:
    """Bind a task to its kind. One that is not a dialogue is its own only turn."""
    if task.has_only_result:
        return OnlyResult(prepared, task)
    is_both = task.kind == "write" and task.faulty_query
    return (RepairOfWrite if is_both else _KINDS[task.kind])(prepared, task)


def shown(answer: Answer, opened: OpenDatabase) -> tuple[Result | None, str]:
    """Return an answer's first rows, unless it is an error, and its text as the agent sees it."""
    limits = opened.database.limits
    if isinstance(answer, Result):
        return answer, render.result_text(answer, limits)
    if isinstance(answer, Changes):
        return render.changes_shown(answer, opened.tables, limits)
    return None, f"Error: {render.clip(answer.message, MESSAGE_CHARS)}"
