from itertools import product
from random import Random

import pytest

from sql_env.agents.evaluation.comparison import compare, paired_test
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
