"""A split that is too large to check ahead: here, one of more than two tasks."""

import json
import pickle

import pytest

from sql_env.agents.targets import TaskFilter, target_for
from sql_env.errors import NotFoundError
from sql_env.integrations.rewards import SQLReward, compute_score
from sql_env.integrations.settings import fit_task_id, trainable_tasks
from sql_env.server.episode.resources import Resources

RIGHT, FAILS, CONSTANT = "SELECT n FROM t", "SELECT missing FROM t", "SELECT 1"
GOLDS = [RIGHT, FAILS, CONSTANT, RIGHT, RIGHT, FAILS]
PLAYED = ["own/0", "own/3", "own/3", "own/3", "own/4", "own/0"]
UNCHECKED = {"unchecked": {"difficulty": "", "db_id": ""}}


@pytest.fixture(scope="module")
def numbers(make_tasks):
    file = make_tasks("CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (731)")
    tasks = [
        {"db": "db.sqlite", "question": "N?", "query": gold, "difficulty": ("easy", "hard")[n % 2]}
        for n, gold in enumerate(GOLDS)
    ]
    file.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return file


@pytest.fixture(autouse=True)
def few_are_checked(monkeypatch):
    monkeypatch.setattr("sql_env.integrations.settings.MOST_CHECKED_AHEAD", 2)
    monkeypatch.setattr("sql_env.datatools.selection.MOST_CHECKED_AHEAD", 2)
    monkeypatch.setattr("sql_env.integrations.settings._passed_over", set())


@pytest.fixture(params=["local", pytest.param("remote", marks=pytest.mark.full)])
def target(request, numbers):
    if request.param == "local":
        return target_for(data=numbers)
    return target_for(url=request.getfixturevalue("start_server")(f"--data={numbers}").url)


def test_an_unfit_task_gives_way_to_the_next_and_is_counted(target, caplog):
    tasks = trainable_tasks(target, TaskFilter("own"))
    assert "skipped so far" not in caplog.text
    assert [tasks[n].task_id for n in range(len(tasks))] == PLAYED
    assert "so far for an unsound gold query: 2" in caplog.text
    assert [fit_task_id(target, f"own/{n}", UNCHECKED, None) for n in range(6)] == PLAYED

    easy = {"unchecked": {"difficulty": "easy", "db_id": "db"}}
    assert fit_task_id(target, "own/2", easy, None) == "own/4"
    assert fit_task_id(target, "own/2", {"options": "{}"}, None) == "own/2"


def test_a_split_with_no_fit_task_says_so(make_tasks):
    tasks = trainable_tasks(
        target_for(data=make_tasks("CREATE TABLE t (n)", *[FAILS] * 3)), TaskFilter("own")
    )
    with pytest.raises(NotFoundError, match="3 matching tasks in a row"):
        tasks[1]


def test_a_reply_to_an_unfit_task_is_not_scored(numbers):
    ids = ["own/0", "own/1", "own/2"]
    rewards = SQLReward(numbers)(GOLDS[:3], task_id=ids, extra_info=[UNCHECKED] * 3)
    assert rewards == [1.0, None, None]
    scores = [compute_score("", GOLDS[n], ids[n], UNCHECKED, data=numbers) for n in range(3)]
    assert [(one["score"], one["passed_over"]) for one in scores] == [(1, 0), (0, 1), (0, 1)]
    assert scores[0].keys() == scores[1].keys()


@pytest.mark.full
def test_an_export_runs_no_gold_and_marks_its_rows(export, monkeypatch):
    from pyarrow.parquet import read_table

    [checked] = read_table(export("--limit=1")).to_pylist()
    monkeypatch.setattr("sql_env.server.grading.prepared.tasks.PreparedTasks.key", None)
    rows = read_table(export("--force", "--db-id=db")).to_pylist()
    assert [row["task_id"] for row in rows] == [f"own/{n}" for n in range(6)]
    assert rows[0]["extra_info"].pop("unchecked") == {"difficulty": "", "db_id": "db"}
    assert rows[0] == checked


@pytest.mark.full
def test_a_dataset_checks_a_task_only_when_its_row_is_read(numbers, monkeypatch):
    from sql_env.integrations.trl import task_dataset

    with monkeypatch.context() as patch:
        patch.setattr(Resources, "can_draw", None)
        dataset = task_dataset("own", data=numbers)
    assert [row["task_id"] for row in dataset] == PLAYED
    assert dataset[1]["prompt"][0]["task_id"] == "own/3"
    assert dataset.select([5, 4])[:]["task_id"] == ["own/0", "own/4"]
    assert pickle.loads(pickle.dumps(dataset))[2] == dataset[2]


@pytest.mark.trainers
def test_skyrl_plays_the_next_fit_task(numbers):
    from sql_env.integrations.skyrl import SQLTextEnv

    row = {"task_id": "own/1", "extra_info": UNCHECKED}
    with SQLTextEnv(extras=row, settings={"data": numbers}) as env:
        assert env.init()[1] == {"task_id": "own/3"}
