import json

import pytest

from sql_env import SQLObservation
from sql_env.agents.targets import TaskFilter, target_for
from sql_env.errors import UsageError
from sql_env.integrations.settings import (
    options_of_row,
    steps_within,
    target_and_options,
    trainable_tasks,
)

ROW = {"extra_info": {"task_id": "own/0", "options": '{"hints": false, "max_steps": 4}'}}


def test_a_runs_options_win_over_the_rows():
    options = options_of_row(ROW, {"max_steps": 6}, None)
    assert options == {"task_id": "own/0", "mode": "exam", "hints": False, "max_steps": 6}


@pytest.mark.parametrize(
    ("row", "most_turns", "steps"), [(ROW, 3, 3), (ROW, 20, 4), ({"task_id": "own/0"}, 20, 20)]
)
def test_the_lower_of_the_two_limits_on_turns_holds(row, most_turns, steps):
    assert options_of_row(row, {}, most_turns)["max_steps"] == steps


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"reward_spec": {"ground_truth": "SELECT 1"}}, "no task_id"),
        ({"task_id": "own/0", "extra_info": {"options": "style=tags"}}, "own/0 needs a JSON"),
        ({"task_id": "own/0", "extra_info": {"options": "[1]"}}, "own/0 needs a JSON"),
    ],
)
def test_a_row_that_was_not_exported_is_named(row, cause):
    with pytest.raises(UsageError, match=cause):
        options_of_row(row, {}, None)


def test_where_to_play_is_parted_from_how():
    target, options = target_and_options({"url": "http://127.0.0.1:1", "hints": False})
    assert (target.url, options) == ("http://127.0.0.1:1", {"hints": False})


def test_a_dialogues_questions_share_a_trainers_limit_on_turns():
    first = SQLObservation(task_id="own/0", turn_count=3, steps_left=4)
    assert [steps_within(most, first) for most in (None, 20, 11, 3)] == [4, 4, 3, 1]
    with pytest.raises(UsageError, match=r"own/0 asks 3 questions.* at least 3"):
        steps_within(2, first)


def test_a_task_of_any_kind_is_left_out_only_if_a_draw_would_leave_it_out(make_tasks):
    data = make_tasks("CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (3)")
    sound, broken = ({"question": "N?", "query": f"SELECT {name} FROM t"} for name in "nx")
    tasks = [
        {"kind": "dialogue", "turns": [sound, sound]},
        {"kind": "dialogue", "turns": [sound, broken]},
        {"kind": "repair", **sound, "faulty_query": broken["query"]},
        {"kind": "repair", **sound, "faulty_query": "SELECT n + 0 FROM t"},
        {"kind": "write", "question": "Drop those over 1.", "query": "DELETE FROM t WHERE n > 1"},
        {"kind": "write", "question": "Drop those over 1.", "query": "DELETE FROM t WHERE x > 1"},
    ]
    data.write_text("".join(json.dumps({"db": "db.sqlite"} | task) + "\n" for task in tasks))
    kept = trainable_tasks(target_for(data=data), TaskFilter("own"))
    assert [task.task_id for task in kept] == ["own/0", "own/2", "own/4"]
