from itertools import combinations
from random import Random
from statistics import fmean

import pytest

from sql_env.agents.evaluation.text_report import summary_text
from sql_env.agents.runs.records import EpisodeRecord, Problem
from sql_env.agents.runs.summary import rate_of, summarize
from sql_env.options import EpisodeOptions
from sql_env.vocabulary import RULES


def graded(task, *outcomes, difficulty="easy"):
    return [
        EpisodeRecord(
            task_id=task, sample=n, difficulty=difficulty, verdicts=dict.fromkeys(RULES, right)
        )
        for n, right in enumerate(outcomes)
    ]


@pytest.mark.parametrize(
    ("right", "total", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)],
)
def test_intervals_are_wilsons(right, total, low, high):
    rate = rate_of([1] * right + [0] * (total - right))
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=1e-4)


def test_repeating_each_task_does_not_narrow_the_interval():
    def accuracy(samples):
        episodes = graded("a", *[True] * samples) + graded("b", *[False] * samples)
        return summarize(episodes, EpisodeOptions(), len(episodes)).accuracy

    assert accuracy(1) == accuracy(50)


def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples():
    random = Random(0)
    for _ in range(30):
        outcomes = [random.random() < 0.3 for _ in range(6)]
        pass_at = summarize(graded("a", *outcomes), EpisodeOptions(), 6).pass_at
        assert {k: rate.value for k, rate in pass_at.items()} == pytest.approx(
            {k: fmean(map(any, combinations(outcomes, k))) for k in (1, 2, 4, 6)}
        )


def test_a_task_weighs_the_same_however_many_of_its_samples_failed():
    failed = EpisodeRecord(task_id="b", sample=1, failure=Problem(kind="timeout", message=""))
    episodes = [*graded("a", True, True), *graded("b", False, difficulty="hard"), failed]
    summary = summarize(episodes, EpisodeOptions(), planned=6)
    assert summary.accuracy["robust"].value == 0.5
    assert {name: rates["robust"].value for name, rates in summary.by_difficulty.items()} == {
        "easy": 1,
        "hard": 0,
    }
    assert (summary.graded, summary.failed, summary.unplayed) == (3, 1, 2)
    assert summary.pass_at[2].tasks == 1
    text = summary_text("m", summary)
    assert "pass@2 (robust): 100.0 (20.7-100.0) on 1 task" in text
    assert "do not compare: accuracy has 2, pass@2 has 1" in text


@pytest.mark.parametrize(
    ("votes", "expected"),
    [("A A b", 1), ("A b b", 0), ("A b c", 1 / 3), ("A a b", 0.5), ("A - -", 1), ("A A ?", None)],
)
def test_the_commonest_result_wins_the_vote(votes, expected):
    """A letter is a result, in capitals if correct. "-" has no answer, "?" an unknown result."""
    episodes = [
        EpisodeRecord(
            task_id="t",
            verdicts=dict.fromkeys(RULES, vote.isupper()),
            answer=None if vote == "-" else "SELECT 1",
            result_key=vote.lower() if vote.isalpha() else None,
        )
        for vote in votes.split()
    ]
    majority = summarize(episodes, EpisodeOptions(), 3).majority
    assert (majority and majority.value) == pytest.approx(expected)
