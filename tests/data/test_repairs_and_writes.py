import re

import pytest

from sql_env.data import BUILT_IN
from sql_env.options import Grading
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.vocabulary import DIFFICULTIES


@pytest.fixture(scope="module")
def splits():
    return load_catalogue().splits


def verdict(kind, sql, rule="robust"):
    return kind.verify(sql, kind.run(sql), Grading(verifier=rule))


@pytest.mark.parametrize(("name", "kind"), [("repairs", "repair"), ("writes", "write")])
def test_tasks_are_numbered_hinted_and_of_every_difficulty_and_database(splits, name, kind):
    tasks = splits[name]
    assert [task.id for task in tasks] == [f"{name}/{number}" for number in range(1, 21)]
    assert {task.kind for task in tasks} == {kind}
    assert {task.difficulty for task in tasks} == set(DIFFICULTIES)
    assert {task.database.name for task in tasks} == set(BUILT_IN)
    assert all(task.hint for task in tasks)


@pytest.mark.parametrize("name", ["repairs", "writes"])
def test_a_request_mentions_the_rounding_and_the_text_values_of_its_gold(splits, name):
    for task in splits[name]:
        for value in re.findall(r"'[^']*'", task.gold):
            assert value in task.question or not value[1].isalpha(), task.id
        assert ("ROUND(" in task.gold) == ("round" in task.question), task.id


@pytest.mark.full
@pytest.mark.parametrize("name", ["repairs", "writes"])
def test_every_gold_passes_the_audit_and_earns_full_marks(splits, name):
    prepared = PreparedTasks()
    for task in splits[name]:
        kind = kind_of(prepared, task)
        assert (kind.audit(), verdict(kind, task.gold).score.total) == ([], 1.0), task.id


@pytest.mark.full
@pytest.mark.parametrize("rule", ["robust", "spider", "bird"])
def test_a_faulty_query_earns_nothing(splits, rule):
    prepared = PreparedTasks()
    for task in splits["repairs"]:
        assert verdict(kind_of(prepared, task), task.faulty_query, rule).score.total == 0, task.id
