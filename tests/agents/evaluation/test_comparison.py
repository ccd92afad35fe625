from itertools import combinations_with_replacement, product
from random import Random
from statistics import fmean

import pytest

from sql_env.agents.evaluation import comparison
from sql_env.agents.evaluation.comparison import compare, p_text, paired_interval, paired_test
from sql_env.agents.evaluation.text_report import points
from sql_env.agents.policies import HeuristicPolicy
from sql_env.agents.runs.records import EpisodeRecord, Problem, RunConfig
from sql_env.agents.runs.run_file import RunRecord
from sql_env.options import EpisodeOptions


def run_of(outcomes, rule="robust"):
    """A task a character: right, wrong, lucky, failed, or right on another question."""
    options, policy = EpisodeOptions(verifier=rule), HeuristicPolicy().info()
    run = RunRecord(
        RunConfig(split="s", tasks=6, tasks_digest="", policy=policy, options=options), {}
    )
    for n, mark in enumerate(outcomes):
        graded = {"verdicts": {"robust": mark in "rq", "spider": mark != "w", "bird": mark != "w"}}
        result = {"failure": Problem(kind="timeout", message="")} if mark == "f" else graded
        run.add(EpisodeRecord(task_id=f"s/{n}", question=str(mark == "q"), **result))
    return run


def test_only_tasks_that_both_graded_on_one_question_are_compared_by_the_first_runs_rule():
    found = compare(run_of("wrrwfw"), run_of("rlrqrr", "spider"))
    assert (found.gained, found.lost) == (["s/0", "s/5"], ["s/1"])
    assert (found.reworded, found.only) == (["s/3"], ([], ["s/4"]))
    assert found.settings == {"verifier": ("robust", "spider")}
    change = found.difference
    assert (change.value, change.tasks) == (0.25, 4)
    assert change.low < 0 < change.high


def test_the_paired_test_is_the_share_of_all_flips_that_move_as_far():
    random = Random(0)
    for sizes in [[1]] * 10 + [[1, 0.25, 1 / 3]] * 3:
        changes = [random.choice(sizes) * random.choice([1, 1, 0, -1]) for _ in range(8)]
        flips = [sum(flip) for flip in product(*[(change, -change) for change in changes])]
        share = sum(abs(net) >= abs(sum(changes)) - 1e-9 for net in flips) / len(flips)
        assert paired_test(changes) == pytest.approx(share, abs=1e-12 if sizes == [1] else 0.01)
    assert paired_test([0, 0]) == 1
    assert paired_test([1] * 3000 + [-1] * 2000) < 1e-40


@pytest.fixture
def few_draws(monkeypatch):
    """The laws hold for any number of draws, and these take a fiftieth of the time."""
    monkeypatch.setattr(comparison, "_DRAWS", 2000)


@pytest.mark.parametrize(
    ("values", "most"), [((-1, 0, 1), 20), ((-1, -0.5, 0, 0.5, 1), 7), ((-1 / 3, 0.25), 20)]
)
def test_the_interval_leaves_out_zero_exactly_when_the_test_does(few_draws, values, most):
    for tasks in range(1, most + 1):
        for changes in combinations_with_replacement(values, tasks):
            (low, high), p_value = paired_interval(changes), paired_test(changes)
            assert -1 <= low <= fmean(changes) <= high <= 1
            assert (low > 0 or high < 0) == (p_value < 0.05)
            is_clear = float(points(low)) * float(points(high)) > 0
            assert is_clear == (float(p_text(p_value)[4:]) < 0.05)


def test_the_interval_has_the_usual_width_and_turns_with_the_runs():
    low, high = paired_interval([1] + [-1] * 7 + [0] * 12)
    assert (low, high) == pytest.approx((-0.565, 0.02), abs=0.01)
    assert paired_interval([-1] + [1] * 7 + [0] * 12) == (-high, -low)
    normal = (0.02 - 0.0062, 0.02 + 0.0062)
    assert paired_interval([1] * 600 + [-1] * 400 + [0] * 9000) == pytest.approx(normal, abs=3e-4)


@pytest.mark.parametrize("weights", [(1, 0, 12, 0, 7), (0, 2, 10, 7, 1), (1, 0, 0, 19, 0)])
def test_the_interval_holds_the_true_change_nineteen_times_in_twenty(few_draws, weights):
    random, values = Random(0), (-1, -0.25, 0, 0.25, 1)
    intervals = [paired_interval(random.choices(values, weights, k=20)) for _ in range(100)]
    assert sum(low <= fmean(values, weights) <= high for low, high in intervals) >= 95


def test_rounding_never_hides_the_side_on_which_a_figure_lies():
    assert [p_text(p) for p in (0.04996, 0.0504, 0.07)] == [
        "p = 0.04996",
        "p = 0.0504",
        "p = 0.070",
    ]
    assert [points(share) for share in (0.00012, -0.3, 1e-17)] == ["+0.01", "-30.0", "0.0"]
