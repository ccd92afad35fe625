from dataclasses import astuple, replace
from typing import get_args

import pytest

from sql_env import SQLEnvironment, SQLObservation
from sql_env.server.episode.checks import checks_of
from sql_env.server.episode.perform import breakdown_of
from sql_env.server.grading.compare.credit import (
    FULL_MARKS,
    NO_MARKS,
    Overlap,
    gain_over,
    partial_credit,
)
from sql_env.vocabulary import Miss


def graded(score, miss, **more):
    breakdown, correct = breakdown_of(score), score == FULL_MARKS
    more["overlap"] = score.overlap and astuple(score.overlap)[:3]
    return SQLObservation(reward_breakdown=breakdown, correct=correct, miss=miss, **more)


def test_a_wrong_query_carries_the_shares_that_made_its_score_but_a_repair_does_not(every_kind):
    env = SQLEnvironment(data=every_kind, return_tensors=None)
    sql = "SELECT name FROM pets WHERE age > 8"
    env.reset(task_id="vets/talk", verifier="spider")
    step = env.step(sql)
    assert step.overlap == (1.0, 0.5, 0.67)
    assert [check.share for check in checks_of(step)] == [1.0, 0.5, 0.67]
    assert "overlap" not in env.step("SAMPLE pets").model_dump()
    env.reset(task_id="vets/fix", verifier="spider")
    step = env.step(sql)
    assert (step.reward > 0, step.overlap) == (True, None)


def test_each_miss_blames_one_bar():
    score = partial_credit(Overlap(1, 1, 0.5))
    blamed = {
        miss: [check.name for check in checks_of(graded(score, miss)) if check.state == "wrong"]
        for miss in get_args(Miss)
    }
    assert blamed == {
        "hidden_data": ["Hidden data"],
        "table": ["Table"],
        "change_kind": ["Kind of change"],
        "order": ["Order"],
        **{miss: ["Columns"] for miss in ("column_order", "extra_columns", "missing_columns")},
        **{miss: ["Rows"] for miss in ("duplicates", "row_count")},
        **{miss: ["Values"] for miss in ("rounding", "values")},
    }
    assert [check.share for check in checks_of(graded(score, "values"))] == [1, 1, 0.5]


def test_a_query_with_no_miss_is_either_right_or_did_not_run():
    for score, remark in ((FULL_MARKS, "right"), (NO_MARKS, "did not run")):
        assert {check.remark for check in checks_of(graded(score, None))} == {remark}


@pytest.mark.parametrize(
    ("sql", "green", "blamed"),
    [
        ("UPDATE t SET a = 0, b = 0 WHERE n > 1", ["Rows"], "Columns"),
        ("UPDATE t SET b = 0", [], "Rows"),
        ("UPDATE t SET b = 0 WHERE n < 3", [], "Values"),
    ],
)
def test_only_what_is_right_in_a_write_is_green(make_tasks, sql, green, blamed):
    script = "CREATE TABLE t (n, a, b); INSERT INTO t VALUES (1, 4, 7), (2, 5, 8), (3, 6, 9)"
    data = make_tasks(script, "UPDATE t SET a = 0 WHERE n > 1", kind="write")
    env = SQLEnvironment(data=data, return_tensors=None)
    env.reset(task_id="own/0", verifier="spider")
    step = env.step(sql)
    checks = checks_of(step)
    assert [check.name for check in checks if check.state == "right"] == green
    assert [check.name for check in checks if check.state == "wrong"] == [blamed]


def test_a_repairs_bars_claim_no_match_that_its_scaled_score_cannot_tell():
    score = replace(gain_over(partial_credit(Overlap(0.5, 1, 0.9)), 0.4), overlap=None)
    step = graded(score, "missing_columns", kind="write", faulty_query="DELETE FROM t")
    _, rows, values = checks_of(step)
    assert (rows.state, values.remark) == ("right", f"{score.value / 0.4:.0%} credit")
    assert checks_of(step.model_copy(update={"kind": "repair"}))[2] == values
