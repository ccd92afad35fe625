"""Whether an answer is correct, and if not, how close it is. Every kind of task is graded here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sql_env.options import Grading
from sql_env.server.blocking import may_block
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.compare.credit import FULL_MARKS, NO_MARKS, Score
from sql_env.server.grading.compare.expected import narrowed
from sql_env.server.grading.compare.texts import Texts
from sql_env.server.grading.prepared.answers import Candidate, counterexample
from sql_env.server.grading.prepared.graders import Answer, grader_of
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import Miss

DEFAULT_GRADING = Grading()


@dataclass(frozen=True, slots=True)
class Trial:
    """What a gold and an answer give on one database. No agent may see it."""

    expected: Any
    answer: Answer
    hidden: Database | None = None
    """The variant, or None for the real database."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """An answer's score and, if it is wrong, why."""

    score: Score
    against: Task
    """The task with the one gold that the answer matches, or comes nearest to."""
    mismatch: Trial | None = None
    """Where it fails: on the real database if it does there, or else on plausible hidden rows."""
    miss: Miss | None = None
    failed: Sequence[int] = ()
    """The positions of the trials that it fails. The real database's is 0.

    A correct answer may have failed variants, on rows that could not be real.
    """
    trials: Sequence[Trial] = ()
    """The trials of a wrong answer that ran."""

    @property
    def correct(self) -> bool:
        return self.mismatch is None


def run(prepared: PreparedTasks, task: Task, sql: str) -> Answer:
    """Run an agent's SQL on the task's real database, within the task's budget."""
    golds = [prepared.key(one).expected for one in task.for_each_gold()]
    database = prepared.open_for(task).database
    return attempt(task, database, sql, prepared.budget(task), golds, is_real=True)


def verify(
    prepared: PreparedTasks,
    task: Task,
    sql: str,
    answer: Answer,
    grading: Grading = DEFAULT_GRADING,
) -> Verdict:
    """Grade SQL, given what `run` made of it. Of several golds, the nearest decides."""
    if isinstance(answer, QueryError):
        return Verdict(NO_MARKS, task, Trial(prepared.key(task).expected, answer))
    grading, verdicts = with_allowances(grading, task), []
    for reading in prepared.right_readings(task, grading.verifier):
        budget = Budget.largest([prepared.budget(task), prepared.key(reading).budget])
        trials = list(_trials(prepared, task, reading, sql, answer, grading, budget))
        verdict = judge(reading, sql, trials, grading)
        if grading.verifier == "robust" and 0 not in verdict.failed:
            candidate = Candidate(sql, grading, budget, tuple(n - 1 for n in verdict.failed))
            verdict = _after_search(prepared, verdict, trials, candidate)
        if verdict.correct:
            return verdict
        verdicts.append(verdict)
    return max(verdicts, key=lambda verdict: (verdict.miss == "hidden_data", verdict.score.total))


def judge(task: Task, sql: str, trials: list[Trial], grading: Grading) -> Verdict:
    """Give the verdict on an answer's trials against one gold. The first must have run."""
    grader: Any = grader_of(task)
    texts, nothing = Texts(task.gold, sql), grader.nothing(trials[0].answer)
    errors = [n for n, trial in enumerate(trials) if isinstance(trial.answer, QueryError)]
    given = [(t.expected, nothing if n in errors else t.answer) for n, t in enumerate(trials)]
    if task.condition_cols:
        given = [(narrowed(expected, task.condition_cols), answer) for expected, answer in given]
    pairs, differing = grader.compare(given, texts, grading)
    if not (failed := sorted({*differing, *errors})):
        return Verdict(FULL_MARKS, task)
    if grading.reward == "binary":
        score, worst = NO_MARKS, failed[0]
    else:
        score, worst = grader.credit(pairs, failed, texts)
    if 0 in failed:
        miss = grader.miss(*pairs[0], texts, grading.verifier)
        return Verdict(score, task, trials[0], miss, failed, trials)
    shown = trials[errors[0] if errors else worst]
    return Verdict(score, task, shown, "hidden_data", failed, trials)


def attempt(
    task: Task, database: Database, sql: str, budget: Budget, golds: Sequence[Any], is_real: bool
) -> Answer:
    """Run an answer on one database, where the golds give `golds`. An error is returned."""
    try:
        return grader_of(task).run(database, sql, budget, golds, is_real)
    except QueryError as error:
        return error.with_traceback(None)


def with_allowances(grading: Grading, task: Task) -> Grading:
    """Add what a task allows to what the caller does."""
    if task.decimals is None and not task.allow_extra_columns:
        return grading
    places = [n for n in (grading.decimals, task.decimals) if n is not None]
    extra = grading.allow_extra_columns or task.allow_extra_columns
    allowed = {"decimals": min(places, default=None), "allow_extra_columns": extra}
    return grading.model_copy(update=allowed)


def _after_search(
    prepared: PreparedTasks, verdict: Verdict, trials: list[Trial], candidate: Candidate
) -> Verdict:
    """An answer that is right on the real database is wrong only if plausible rows show it."""
    task = verdict.against
    if candidate.failed and any(_has_run_away(trial.answer) for trial in trials):
        return verdict
    if (found := counterexample(prepared, task, candidate)) is None:
        return Verdict(FULL_MARKS, task, failed=verdict.failed)
    given = attempt(
        task, found.database, candidate.sql, candidate.budget, [found.expected], is_real=False
    )
    trial = Trial(found.expected, given, found.database)
    if candidate.failed:
        return replace(verdict, mismatch=trial)
    return judge(task, candidate.sql, [*trials, trial], candidate.grading)


def _has_run_away(answer: Answer) -> bool:
    """Whether SQL has passed a limit, as it would again on other rows."""
    return isinstance(answer, QueryError) and answer.kind != "sql"


def _trials(
    prepared: PreparedTasks,
    task: Task,
    reading: Task,
    sql: str,
    answer: Any,
    grading: Grading,
    budget: Budget,
) -> Iterator[Trial]:
    """Yield the answer's trial on the real database, and then those on the reading's variants."""
    key = prepared.key(reading)
    is_meant = reading.gold != task.gold and reading.gold not in task.alternatives
    is_lenient = grading.decimals is not None or grading.allow_extra_columns
    if isinstance(answer, Result) and answer.left_out:
        if is_meant and isinstance(longer := run(prepared, reading, sql), Result):
            answer = longer
        elif grading.verifier == "bird" and is_lenient:
            # This rule ignores repeats, and any row that was left out may be one once trimmed.
            answer = prepared.open_for(task).database.run(sql, budget)
    if grader_of(task).is_large(key.expected, answer):
        may_block()
    yield (real := Trial(key.expected, answer))

    if grading.verifier != "robust":
        return
    is_final = grading.reward == "binary" and not is_lenient
    if is_final and not judge(reading, sql, [real], grading).correct:
        return  # With no partial credit, the variants cannot change the verdict.
    given = answer
    for variant in prepared.hidden(reading):
        if not _has_run_away(given):  # One that has fails the rest untried.
            given = attempt(task, variant.database, sql, budget, [variant.expected], is_real=False)
        yield Trial(variant.expected, given, variant.database)
