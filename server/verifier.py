"""Is this query correct, and if not, how close is it?"""

from collections.abc import Iterator
from dataclasses import dataclass

from sql_env.server.blocking import may_block
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import Excerpt, QueryError, Result
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.columns import bird_accepts, spider_accepts
from sql_env.server.grading.compare.credit import (
    FULL_MARKS,
    NO_MARKS,
    Credit,
    Score,
    partial_credit,
)
from sql_env.server.grading.compare.expected import (
    STRICT,
    Expected,
    Leniency,
    keep_columns,
    meant_columns,
    round_expected,
    round_result,
)
from sql_env.server.grading.compare.miss import find_miss
from sql_env.server.grading.compare.values import result_key
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import Miss, RewardKind, Rule

_BRIEF_CELLS = 20_000
# An answer with this many times the gold's rows is wrong, and scores next to nothing. Its other
# rows are only counted, once it is also past a size that costs little to compare.
_GOLD_MULTIPLE = 20
_REAL_CELLS = 50_000
_VARIANT_CELLS = 10_000


@dataclass(frozen=True, slots=True)
class Trial:
    """What the gold and a query give on one database. No agent may see it."""

    expected: Expected
    answer: Result | QueryError
    hidden: Database | None = None
    """The variant, or None for the real database."""


@dataclass(frozen=True, slots=True)
class WriteTrial:
    """As `Trial`, of what the gold and a write change."""

    expected: ExpectedChanges
    answer: Changes | QueryError
    hidden: Database | None = None


@dataclass(frozen=True, slots=True)
class Verdict:
    """A query's score and, if it is wrong, why."""

    score: Score
    mismatch: Trial | WriteTrial | None = None
    """Where it fails: on the real database if it does there, or else on its worst variant."""
    miss: Miss | None = None

    @property
    def correct(self) -> bool:
        return self.mismatch is None


def run(prepared: PreparedTasks, task: Task, sql: str) -> Result | QueryError:
    """Run an agent's query on the task's real database, within the task's budget.

    Of a result that is far larger than the gold's, it gives an excerpt.
    """
    most = max([_most_rows(prepared.key(one).expected) for one in task.for_each_gold()])
    excerpt = Excerpt(max(most, prepared.limits.max_shown_rows), _REAL_CELLS)
    return _try(prepared.open_for(task).database, sql, prepared.budget(task), excerpt)


def key_of(prepared: PreparedTasks, task: Task, sql: str, answer: Result) -> str:
    """The `result_key` of all of a query's rows, given what `run` made of it."""
    if not answer.left_out:
        return result_key(answer)
    return prepared.open_for(task).database.digest(sql, prepared.budget(task), result_key)


def _most_rows(expected: Expected) -> int:
    most = len(expected.pool) or 1
    for reading in expected.readings:
        most = max(most, len(reading.rows))
    return _GOLD_MULTIPLE * most


def verify(
    prepared: PreparedTasks,
    task: Task,
    sql: str,
    answer: Result | QueryError,
    rule: Rule = "robust",
    reward: RewardKind = "shaped",
    leniency: Leniency = STRICT,
) -> Verdict:
    """Grade a query, given what `run` made of it. Of several golds, the nearest decides."""
    if isinstance(answer, QueryError):
        return Verdict(NO_MARKS, Trial(prepared.key(task).expected, answer))
    if task.decimals is not None or task.allow_extra_columns:
        leniency |= Leniency(task.decimals, task.allow_extra_columns)
    if rule == "bird" and answer.left_out and leniency != STRICT:
        # This rule ignores repeats, and any row that was left out may be one once it is trimmed.
        answer = prepared.open_for(task).database.run(sql, prepared.budget(task))
    verdicts = []
    for one in prepared.right_readings(task, rule):
        real = prepared.key(one).expected
        budget = prepared.budget(task)
        if one.gold not in (task.gold, *task.alternatives):  # It may be larger than the golds.
            budget = Budget.largest([budget, prepared.budget(one)])
            if answer.left_out and isinstance(longer := run(prepared, one, sql), Result):
                answer = longer
        cells = len(real.pool) * len(real.gold.columns) + len(answer.rows) * len(answer.columns)
        if cells > _BRIEF_CELLS:
            may_block()
        trials = [Trial(real, answer)]
        # With no partial credit, the variants cannot change the verdict on a wrong result.
        if rule == "robust" and (reward != "binary" or leniency != STRICT or real.accepts(answer)):
            trials += _hidden_trials(prepared, one, sql, budget)
        verdict = _judge(trials, one.gold, rule, reward, leniency)
        if verdict.correct:
            return verdict
        verdicts.append(verdict)
    return nearest(verdicts)


def nearest(verdicts: list[Verdict]) -> Verdict:
    """Of a wrong answer's verdicts against several golds, the one that it is given."""
    return max(verdicts, key=lambda verdict: (verdict.miss == "hidden_data", verdict.score.total))


def _hidden_trials(
    prepared: PreparedTasks, task: Task, sql: str, budget: Budget
) -> Iterator[Trial]:
    for variant in prepared.hidden(task):
        excerpt = Excerpt(_most_rows(variant.expected), _VARIANT_CELLS)
        answer = _try(variant.database, sql, budget, excerpt)
        yield Trial(variant.expected, answer, variant.database)
        if isinstance(answer, QueryError):
            return  # Nothing scores lower, and a runaway query would run away again.


def _judge(
    trials: list[Trial], gold: str, rule: Rule, reward: RewardKind, leniency: Leniency
) -> Verdict:
    """The worst database sets the score of a wrong query."""
    ran = [(t.expected, t.answer) for t in trials if isinstance(t.answer, Result)]
    pairs, failed = _as_allowed(ran, gold, rule, leniency)
    if not failed and len(ran) == len(trials):
        return Verdict(FULL_MARKS)

    is_wrong_on_real = 0 in failed
    if len(ran) < len(trials):
        score, worst = NO_MARKS, len(ran)
    elif reward == "binary":
        score, worst = NO_MARKS, failed[0]
    else:
        credit = Credit(pairs)
        # Two empty results say nothing of how near an answer is.
        telling = [n for n in failed if pairs[n][0].gold.rows or pairs[n][1].rows] or failed
        scores = {n: partial_credit(credit.on(*pairs[n])) for n in telling}
        worst = min(scores, key=lambda n: scores[n].total)
        score = scores[worst]
    if is_wrong_on_real:
        return Verdict(score, trials[0], find_miss(*pairs[0]))
    return Verdict(score, trials[worst], "hidden_data")


def _as_allowed(
    pairs: list[tuple[Expected, Result]], gold: str, rule: Rule, leniency: Leniency
) -> tuple[list[tuple[Expected, Result]], list[int]]:
    """The results as they are to be compared, and the positions of those that differ."""
    exact = pairs
    if (places := leniency.decimals) is not None:
        pairs = [(round_expected(e, places), round_result(a, places)) for e, a in pairs]
    if leniency.allow_extra_columns and len(pairs[0][1].columns) > len(pairs[0][0].gold.columns):
        meant = meant_columns(pairs)
        exact, pairs = ([(e, keep_columns(a, meant)) for e, a in both] for both in (exact, pairs))
    failed = [n for n, pair in enumerate(exact) if not _accepts(*pair, gold, rule)]
    if places is not None:
        # Two ways to the same number may round to either side of a half, so exact came first.
        failed = [n for n in failed if not _accepts(*pairs[n], gold, rule)]
    return pairs, failed


def _accepts(expected: Expected, answer: Result, gold: str, rule: Rule) -> bool:
    if rule == "robust":
        return expected.accepts(answer)
    if rule == "spider":
        return spider_accepts(gold, expected.gold, answer)
    return bird_accepts(expected.gold, answer)


def _try(database: Database, sql: str, budget: Budget, excerpt: Excerpt) -> Result | QueryError:
    try:
        return database.run(sql, budget, excerpt)
    except QueryError as error:
        return error.with_traceback(None)


def passes(trial: Trial, gold: str, leniency: Leniency) -> bool:
    """Whether an answer is right on this one database, under the robust rule."""
    return _judge([trial], gold, "robust", "binary", leniency).correct
