import json

from sql_env.agents.connect import Target
from sql_env.integrations.settings import trainable_tasks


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
    kept = trainable_tasks(Target(data=data), "own", None, None)
    assert [task.task_id for task in kept] == ["own/0", "own/2", "own/4"]
