"""Does this write leave every table as the gold does, and if not, how close is it?"""

from sql_env.server.blocking import may_block
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.compare.changes import find_miss, overlaps
from sql_env.server.grading.compare.credit import FULL_MARKS, NO_MARKS, partial_credit
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Verdict, WriteTrial, nearest
from sql_env.vocabulary import RewardKind, Rule

_BRIEF_ROWS = 1000


def run(prepared: PreparedTasks, task: Task, sql: str) -> Changes | QueryError:
    """What an agent's write would change in the task's real database, within the task's budget."""
    return _try(prepared.open_for(task).database, sql, prepared.writes.budget(task))


def verify(
    prepared: PreparedTasks,
    task: Task,
    sql: str,
    answer: Changes | QueryError,
    rule: Rule = "robust",
    reward: RewardKind = "shaped",
    decimals: int | None = None,
) -> Verdict:
    """Grade a write, given what `run` made of it. Only the robust rule tries hidden variants."""
    writes = prepared.writes
    if isinstance(answer, QueryError):
        return Verdict(NO_MARKS, WriteTrial(writes.key(task).expected, answer))
    budget, verdicts = writes.budget(task), []
    for one in prepared.right_readings(task, rule):
        real = writes.key(one).expected
        if real.gold.row_count + answer.row_count > _BRIEF_ROWS:
            may_block()
        trials = [WriteTrial(real, answer)]
        for variant in writes.hidden(one) if rule == "robust" else ():
            changes = _try(variant.database, sql, budget)
            trials.append(WriteTrial(variant.expected, changes, variant.database))
            if isinstance(changes, QueryError):
                break  # Nothing scores lower, and a runaway would run away again.
        verdicts.append(_judge(trials, reward, decimals))
        if verdicts[-1].correct:
            return verdicts[-1]
    return nearest(verdicts)


def _judge(trials: list[WriteTrial], reward: RewardKind, decimals: int | None) -> Verdict:
    pairs = [(t.expected, t.answer) for t in trials if isinstance(t.answer, Changes)]
    wrong = (n for n, (gold, ours) in enumerate(pairs) if not gold.accepts(ours, decimals))
    first = next(wrong, len(pairs))
    if first == len(trials):
        return Verdict(FULL_MARKS)
    score = NO_MARKS
    if reward == "shaped" and len(pairs) == len(trials):
        score = min(map(partial_credit, overlaps(pairs)), key=lambda score: score.total)
    return Verdict(score, trials[first], "hidden_data" if first else find_miss(*pairs[0]))


def _try(database: Database, sql: str, budget: Budget) -> Changes | QueryError:
    try:
        return database.write(sql, budget)
    except QueryError as error:
        return error.with_traceback(None)
