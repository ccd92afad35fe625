"""Two runs on the tasks they share: the gains, the losses, and whether chance explains them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

import numpy as np

from sql_env.agents.runs.records import EpisodeRecord
from sql_env.agents.runs.run_file import RunRecord
from sql_env.agents.runs.summary import Z_95, Rate, by_task, question_match, rate_of
from sql_env.errors import UsageError
from sql_env.server.engines.render import counted
from sql_env.vocabulary import Rule

_SHUFFLES = 100_000


@dataclass(frozen=True, slots=True)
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

    @property
    def difference(self) -> Rate:
        """Return B minus A, with Bonett and Price's interval, which adds one gain and one loss."""
        padded = [*self.changes, 1.0, -1.0]
        centre, half = fmean(padded), Z_95 * pstdev(padded) / math.sqrt(len(padded))
        low, high = max(-1.0, centre - half), min(1.0, centre + half)
        return Rate(fmean(self.changes), low, high, len(self.shares))

    @property
    def p_value(self) -> float:
        return paired_test(self.changes)

    def cautions(self) -> Iterator[str]:
        for name, tasks in zip("AB", self.only, strict=True):
            if tasks:
                yield f"Only {name} graded {counted(len(tasks), 'task')}, left out: {listed(tasks)}"
        if tasks := self.reworded:
            count = counted(len(tasks), "task")
            yield f"Their questions differ in {count}, left out: {listed(tasks)}"
        if self.graded_apart:
            yield (
                "The runs were not graded alike: one answer has two verdicts in "
                f"{listed(self.graded_apart)}. Each run's `sql-env eval` command grades it again."
            )


def compare(a: RunRecord, b: RunRecord) -> Comparison:
    """Compare two runs on the tasks that both graded and that ask the same in each."""
    rule = a.config.options.verifier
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
    nets = sum(
        size * (2 * dice.binomial(n, 0.5, _SHUFFLES) - n) for size, n in sorted(sizes.items())
    )
    as_large = np.count_nonzero(np.abs(nets) >= abs(sum(changes)) - 1e-6)
    return (int(as_large) + 1) / (_SHUFFLES + 1)


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def listed(ids: Sequence[str], most: int = 5) -> str:
    """Name the first few ids, and count the rest."""
    return ", ".join(ids[:most]) + (f" and {len(ids) - most:,} more" if len(ids) > most else "")
