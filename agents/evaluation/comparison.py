"""Two runs on the tasks they share: the gains, the losses, and whether chance explains them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from sql_env.agents.runs.records import EpisodeRecord
from sql_env.agents.runs.run_file import RunRecord
from sql_env.agents.runs.summary import Rate, by_task, question_match, rate_of
from sql_env.errors import UsageError
from sql_env.server.engines.render import counted, first_few
from sql_env.vocabulary import Rule

_LEVEL = 0.05
"""A p-value below this is called unlikely to be chance. The interval then leaves out 0."""

_DRAWS = 100_000


@dataclass(frozen=True)
class Comparison:
    """Run B against run A. Both are judged by A's rule."""

    rule: Rule
    shares: dict[str, tuple[float, float]]
    """The share of correct samples in A and in B, for each task that both graded."""
    only: tuple[list[str], list[str]]
    """The tasks that A alone graded, and those that B alone did."""
    reworded: list[str]
    """The tasks that have another question in each run, and so are not compared."""
    settings: dict[str, tuple[object, object]]
    """The settings that differ, with their values in A and in B."""
    question_match: tuple[Rate, ...] = ()
    """The share of right turns in A and in B, if the shared tasks include dialogues."""
    graded_apart: Sequence[str] = ()
    """The tasks on which one answer is right in one run and wrong in the other."""

    @property
    def gained(self) -> list[str]:
        return [task for task, (a, b) in self.shares.items() if b > a]

    @property
    def lost(self) -> list[str]:
        return [task for task, (a, b) in self.shares.items() if b < a]

    @property
    def accuracy(self) -> list[Rate]:
        return [rate_of(shares) for shares in zip(*self.shares.values(), strict=True)]

    @property
    def changes(self) -> list[float]:
        return [b - a for a, b in self.shares.values()]

    @cached_property
    def difference(self) -> Rate:
        """Return B minus A, with its interval."""
        return Rate(fmean(self.changes), *paired_interval(self.changes), len(self.shares))

    @cached_property
    def p_value(self) -> float:
        return paired_test(self.changes)

    @property
    def is_significant(self) -> bool:
        return self.p_value < _LEVEL

    def cautions(self) -> Iterator[str]:
        if rules := self.settings.get("verifier"):
            yield (
                f"Both runs are judged here under A's rule, {rules[0]}. B played under {rules[1]}, "
                "which gave its scores and what its transcripts say."
            )
        for name, tasks in zip("AB", self.only, strict=True):
            if tasks:
                count = counted(len(tasks), "task")
                yield f"Only {name} graded {count}, left out: {first_few(tasks)}"
        if tasks := self.reworded:
            count = counted(len(tasks), "task")
            yield f"Their questions differ in {count}, left out: {first_few(tasks)}"
        if self.graded_apart:
            yield (
                "The runs were not graded alike: one answer has two verdicts in "
                f"{first_few(self.graded_apart)}. Each run's `sql-env eval` command grades it "
                "again."
            )


def compare(a: RunRecord, b: RunRecord) -> Comparison:
    """Compare two runs on the tasks that both graded and that ask the same in each."""
    rule = a.config.options.verifier
    if rule not in b.config.rules:
        raise UsageError(f"{b.title} was not graded by {rule}, the first run's verifier")
    first, second = (by_task(e for e in run.in_order() if not e.failure) for run in (a, b))
    shared = [task for task in first if task in second]
    same = {task: first[task][0].asks_as(second[task][0]) for task in shared}
    reworded = [task for task in shared if not same[task]]
    shares = {
        task: (
            fmean(episode.is_correct(rule) for episode in first[task]),
            fmean(episode.is_correct(rule) for episode in second[task]),
        )
        for task in shared
        if same[task]
    }
    if not shares:
        why = "each shared id has another question" if shared else f"{a.title}; {b.title}"
        raise UsageError(f"The runs have no graded task in common ({why}). Report each alone")
    only = [t for t in first if t not in second], [t for t in second if t not in first]
    settings = {k: v for k, v in a.config.differences(b.config).items() if k != "tasks_digest"}
    dialogues = [[run[task] for task in shares if run[task][0].turns] for run in (first, second)]
    matches = tuple(question_match(some, rule) for some in dialogues if all(dialogues))
    apart = [task for task in shares if _has_two_verdicts([*first[task], *second[task]], rule)]
    return Comparison(rule, shares, only, reworded, settings, matches, apart)


def _has_two_verdicts(episodes: Sequence[EpisodeRecord], rule: Rule) -> bool:
    graded = {
        (number, turn.answer, turn.is_correct(rule))
        for episode in episodes
        for number, turn in enumerate(episode.each_turn())
        if turn.answer
    }
    return any((number, answer, not correct) in graded for number, answer, correct in graded)


def paired_test(changes: Sequence[float]) -> float:
    """Find the chance of a net change this large, if each task could as well go either way.

    Where all are of one size, as with one sample a task, this is McNemar's exact test.
    """
    sizes = Counter(round(abs(change), 9) for change in changes if change)
    if len(sizes) <= 1:
        moved, gains = sizes.total(), sum(change > 0 for change in changes)
        ways, tail = 1, 0
        for k in range(min(gains, moved - gains) + 1):
            ways, tail = ways * (moved - k) // (k + 1), tail + ways
        return min(1.0, 2 * tail / 2**moved)
    dice = np.random.default_rng(0)
    nets = sum(size * (2 * dice.binomial(n, 0.5, _DRAWS) - n) for size, n in sorted(sizes.items()))
    as_large = np.count_nonzero(np.abs(nets) >= abs(sum(changes)) - 1e-6)
    return (int(as_large) + 1) / (_DRAWS + 1)


def paired_interval(changes: Sequence[float]) -> tuple[float, float]:
    """Find a 95% interval of the mean change. It leaves out 0 exactly when `paired_test` does."""
    tail = paired_test(changes) / 2
    return _lower_bound(changes, tail), -_lower_bound([-change for change in changes], tail)


def _lower_bound(changes: Sequence[float], tail: float) -> float:
    """Find Gaffke's bound: a low quantile of the mean under random weights, with one loss added.

    With one sample a task, the share of those means that is negative is McNemar's one-sided
    p-value, `tail`. The negative draws are given just that weight, so that neither the noise of
    drawing nor changes of other sizes can set the bound against the test.
    """
    dice, totals, weights = np.random.default_rng(0), np.zeros(_DRAWS), np.zeros(_DRAWS)
    for change, count in sorted(Counter([*changes, -1.0]).items()):
        weight = dice.standard_gamma(count, _DRAWS)
        totals, weights = totals + change * weight, weights + weight
    means, share = totals / weights, _LEVEL / 2
    if sum(changes) <= 0:
        return float(np.quantile(means, share))
    if tail < share:
        return float(np.quantile(means[means > 0], (share - tail) / (1 - tail)))
    return float(np.quantile(means[means < 0], share / tail))


def p_text(p_value: float) -> str:
    """Write a p-value, with more places if rounding would hide its side of `_LEVEL`."""
    places = next((n for n in range(3, 9) if round(p_value, n) != _LEVEL), 3)
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.{places}f}"
