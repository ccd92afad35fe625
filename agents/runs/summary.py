"""A run's figures. An episode that failed counts only in the figures about failures."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import not_
from statistics import NormalDist, fmean

import pydantic

from sql_env.agents.runs.records import UNPLAYABLE, EpisodeRecord
from sql_env.options import EpisodeOptions
from sql_env.vocabulary import DIFFICULTIES, RULES, TASK_KINDS, Mode, Rule

Z_95 = NormalDist().inv_cdf(0.975)

_Samples = Sequence[EpisodeRecord]


@dataclass(frozen=True, slots=True)
class Rate:
    """A mean over tasks, with its 95% confidence interval."""

    value: float
    low: float
    high: float
    tasks: int


@dataclass(frozen=True, slots=True)
class TotalUsage:
    """The tokens of the graded episodes for which the model counted them."""

    prompt_tokens: int
    completion_tokens: int
    episodes: int


@pydantic.dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    """What `sql-env eval --json` prints. docs/evaluation.md defines each figure."""

    mode: Mode
    verifier: Rule
    planned: int
    graded: int
    accuracy: dict[Rule, Rate]
    """The accuracy under each rule. It is empty if nothing was graded."""
    by_difficulty: dict[str, dict[Rule, Rate]]
    pass_at: dict[int, Rate]
    mean_score: float | None
    mean_steps: float | None
    steps: dict[int, int]
    """How many episodes took each number of steps."""
    stop_reasons: dict[str, int]
    mistakes: dict[str, int]
    """The agent's mistakes, by kind. Each cost a step."""
    failures: dict[str, int]
    """Episodes that got no verdict, by kind."""
    reasons: dict[str, int]
    """Wrong episodes, by `miss` or by why there is none."""
    cut_short: dict[str, int]
    """The wrong episodes in which the model did not finish its last reply."""
    right_unanswered: int
    """The episodes that ran a right query for a question, and never answered it."""
    right_last_query: int
    """Those of them in which that query was the last."""
    majority: Rate | None
    """The accuracy of the result that most of a task's samples gave."""
    with_failures_wrong: float | None
    """The accuracy, had every failed episode been wrong."""
    cut_replies: int
    prompts_cut: int
    temperature_dropped: int
    usage: TotalUsage | None
    # The JSON of a run of questions has none of these.
    by_kind: dict[str, dict[Rule, Rate]] = pydantic.Field(exclude_if=not_)
    """The accuracy on each kind of task, if there are several kinds."""
    question_match: dict[Rule, Rate] = pydantic.Field(exclude_if=not_)
    """The share of the dialogues' turns that are right."""
    by_turn: dict[int, dict[Rule, Rate]] = pydantic.Field(exclude_if=not_)
    """The share of right answers among first turns, second turns and so on, from 1."""

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def unplayed(self) -> int:
        return max(0, self.planned - self.graded - self.failed)

    @property
    def is_complete(self) -> bool:
        """Tell whether running again has nothing to add."""
        return self.graded + self.failures.get(UNPLAYABLE, 0) >= self.planned


def summarize(
    episodes: Collection[EpisodeRecord], options: EpisodeOptions, planned: int
) -> Summary:
    """Work out a run's figures. `planned` is how many episodes the whole run has."""
    graded = [episode for episode in episodes if not episode.failure]
    tasks, rule = list(by_task(graded).values()), options.verifier
    playable = by_task(e for e in episodes if not e.failure or e.failure.kind != UNPLAYABLE)
    levels = {level: [t for t in tasks if t[0].difficulty == level] for level in DIFFICULTIES}
    kinds = {kind: some for kind in TASK_KINDS if (some := [t for t in tasks if t[0].kind == kind])}
    dialogues = [task for task in tasks if task[0].turns]
    return Summary(
        mode=options.mode,
        verifier=options.verifier,
        planned=planned,
        graded=len(graded),
        accuracy=_accuracy(tasks),
        by_difficulty={level: _accuracy(some) for level, some in levels.items() if some},
        pass_at=_pass_at(tasks, rule),
        mean_score=fmean(fmean(e.score for e in task) for task in tasks) if tasks else None,
        mean_steps=fmean(len(episode.steps) for episode in graded) if graded else None,
        steps=dict(sorted(Counter(len(episode.steps) for episode in graded).items())),
        stop_reasons=_tally(episode.ending for episode in graded),
        mistakes=_tally(s.error.kind for episode in graded for s in episode.steps if s.error),
        failures=_tally(episode.failure.kind for episode in episodes if episode.failure),
        reasons=_tally(episode.reason(rule) for episode in graded),
        cut_short=_tally(episode.cut_short for episode in graded),
        right_unanswered=sum(bool(episode.right_unanswered) for episode in graded),
        right_last_query=sum(episode.right_unanswered == "last" for episode in graded),
        majority=_majority(tasks, rule),
        with_failures_wrong=(
            fmean(_passes(task, 1, rule) for task in playable.values()) if graded else None
        ),
        cut_replies=sum(episode.cut_replies for episode in graded),
        prompts_cut=sum(episode.prompt_cut for episode in graded),
        temperature_dropped=sum(episode.temperature_dropped for episode in graded),
        usage=_usage(graded),
        by_kind={kind: _accuracy(some) for kind, some in kinds.items() if len(kinds) > 1},
        question_match={rule: question_match(dialogues, rule) for rule in _rules_of(dialogues)},
        by_turn=_by_turn(dialogues),
    )


def by_task(episodes: Iterable[EpisodeRecord]) -> dict[str, list[EpisodeRecord]]:
    samples = defaultdict(list)
    for episode in episodes:
        samples[episode.task_id].append(episode)
    return dict(samples)


def rate_of(shares: Sequence[float], weights: Sequence[int] | None = None) -> Rate:
    """Find the mean and Wilson's interval over tasks, since a task's samples are not independent.

    A share in [0, 1] varies no more than a coin with its mean, so with several samples the
    interval errs on the wide side. Tasks of unequal weight count for Kish's effective number.
    """
    mean = fmean(shares, weights)
    n = sum(weights) ** 2 / sum(weight**2 for weight in weights) if weights else len(shares)
    centre = (n * mean + Z_95**2 / 2) / (n + Z_95**2)
    half = Z_95 * math.sqrt(n * mean * (1 - mean) + Z_95**2 / 4) / (n + Z_95**2)
    low, high = max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))
    return Rate(mean, low, high, len(shares))


def question_match(dialogues: Sequence[_Samples], rule: Rule) -> Rate:
    """Rate the turns. The interval is over dialogues, since their turns are not independent."""
    shares = [fmean(turn.is_correct(rule) for e in task for turn in e.turns) for task in dialogues]
    return rate_of(shares, [len(task[0].turns) for task in dialogues])


def _by_turn(dialogues: Sequence[_Samples]) -> dict[int, dict[Rule, Rate]]:
    shares: dict[int, dict[Rule, list[float]]] = defaultdict(lambda: defaultdict(list))
    for task in dialogues:
        for number, samples in enumerate(zip(*(e.turns for e in task), strict=False), 1):
            for rule in _rules_of(dialogues):
                shares[number][rule].append(fmean(turn.is_correct(rule) for turn in samples))
    return {n: {rule: rate_of(of[rule]) for rule in of} for n, of in shares.items()}


def _accuracy(tasks: Sequence[_Samples]) -> dict[Rule, Rate]:
    return {rule: rate_of([_passes(task, 1, rule) for task in tasks]) for rule in _rules_of(tasks)}


def _rules_of(tasks: Sequence[_Samples]) -> list[Rule]:
    """List the rules that graded the tasks. A training run has only one."""
    return [rule for rule in RULES if tasks and rule in (tasks[0][0].verdicts or ())]


def _pass_at(tasks: Sequence[_Samples], rule: Rule) -> dict[int, Rate]:
    most = max(map(len, tasks), default=0)
    powers = [2**power for power in range((most - 1).bit_length())]
    return {
        k: rate_of([_passes(task, k, rule) for task in tasks if len(task) >= k])
        for k in ([*powers, most] if most > 1 else [])
    }


def _passes(task: _Samples, k: int, rule: Rule) -> float:
    """Estimate pass@k without bias, as the chance that k of these samples hold a correct one."""
    wrong = sum(not episode.is_correct(rule) for episode in task)
    return 1 - math.comb(wrong, k) / math.comb(len(task), k)


def _majority(tasks: Sequence[_Samples], rule: Rule) -> Rate | None:
    """Rate the majority vote on the tasks whose every result has a key. An older file has none."""
    known = [
        task
        for task in tasks
        if all(e.result_key or not all(turn.ran for turn in e.each_turn()) for e in task)
    ]
    has_vote = any(len(task) > 1 and any(e.result_key for e in task) for task in known)
    return rate_of([_wins_vote(task, rule) for task in known]) if has_vote else None


def _wins_vote(task: _Samples, rule: Rule) -> float:
    """Find the chance that a sample with the commonest result is correct. A tie is drawn by lot."""
    votes = Counter(episode.result_key for episode in task if episode.result_key)
    most = max(votes.values(), default=0)
    winners = [e for e in task if e.result_key and votes[e.result_key] == most]
    return fmean(episode.is_correct(rule) for episode in winners) if winners else 0.0


def _usage(episodes: Iterable[EpisodeRecord]) -> TotalUsage | None:
    counts = [episode.usage for episode in episodes if episode.usage]
    read, written = sum(c.prompt_tokens for c in counts), sum(c.completion_tokens for c in counts)
    return TotalUsage(read, written, len(counts)) if counts else None


def _tally(kinds: Iterable[str | None]) -> dict[str, int]:
    counts = Counter(filter(None, kinds))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
