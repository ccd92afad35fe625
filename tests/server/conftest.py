import pytest

from sql_env import SQLAction, SQLEnvironment

SMALL = """
CREATE TABLE t (name TEXT, n INT, value REAL);
INSERT INTO t VALUES ('a', 3, 0.1), ('b', 1, 0.2), ('c', 1, NULL);
"""


@pytest.fixture(scope="session")
def small():
    return SMALL


@pytest.fixture
def grader(make_tasks):
    """grader(gold, script) gives grade(sql), which answers in a new exam and gives what follows."""

    def for_gold(gold, script=SMALL, **options):
        env = SQLEnvironment(data=make_tasks(script, gold), return_tensors=None)

        def grade(sql):
            env.reset(task_id="own/0", mode="exam", **options)
            return env.step(SQLAction(action_type="answer", action_description=sql))

        return grade

    return for_gold
