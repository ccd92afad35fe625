import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app

RUN = Path(__file__).parents[1] / "agents" / "evaluation" / "fixtures" / "version_1.jsonl"

RELEASED = Path(__file__).parents[1] / "release" / "5412a9d"


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RUN, "run.jsonl")
    return lambda *flags: CliRunner().invoke(app, ["report", "run.jsonl", *flags])


def test_it_writes_the_page_and_may_write_it_again(report):
    assert [report().exit_code for _ in range(2)] == [0, 0]
    assert "50.0%" in Path("report.html").read_text("utf-8")


def test_another_file_is_replaced_only_by_force(report):
    Path("index.html").write_text("<!doctype html>mine")
    assert "is not a report" in report("--out", "index.html").stderr
    assert Path("index.html").read_text() == "<!doctype html>mine"
    assert report("--out", "index.html", "--force").exit_code == 0


def test_an_older_run_gets_its_gold_and_reasons_only_when_asked(report, monkeypatch):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    header, *episodes = map(json.loads, Path("run.jsonl").read_text("utf-8").splitlines())
    episodes[0]["steps"][-1]["reply"] = "ANSWER SELECT 1, 2, 3"
    episodes[0]["verdicts"] = dict.fromkeys(episodes[0]["verdicts"], False)
    episodes[1]["question"] = "An older wording"
    Path("run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [header, *episodes]))
    tasks = map(json.loads, Path("tasks.jsonl").read_text("utf-8").splitlines())
    golds = {f"tasks/{task['id']}": task["query"] for task in tasks}

    def shown(*flags):
        assert report(*flags).exit_code == 0
        data = Path("report.html").read_text("utf-8").split('id="data">')[1].split("</script>")[0]
        return {task["id"]: task for task in json.loads(data)["tasks"]}

    wrong, reworded = (episode["task_id"] for episode in episodes[:2])
    monkeypatch.setenv("SQL_ENV_DATA", str(Path("tasks.jsonl").resolve()))
    plain, full = shown(), shown("--gold")
    assert full == shown("--data", "tasks.jsonl")
    assert not any("golds" in task for task in plain.values())
    assert plain[wrong]["episodes"][0]["reason"] == "not_recorded"
    assert (full[wrong]["golds"], full[wrong]["episodes"][0]["reason"]) == (
        [[golds[wrong]]],
        "extra_columns",
    )
    assert "golds" not in full[reworded]
    assert "the task has changed" in full[reworded]["episodes"][0]["cautions"][0]


def test_data_without_the_runs_tasks_is_refused(report):
    shutil.copy(RELEASED / "run.jsonl", "run.jsonl")
    assert "holds none of the run's tasks" in report("--gold").stderr


def test_an_older_run_compares_with_a_new_one_and_says_what_differs(report):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    new = "eval --data tasks.jsonl --split tasks --limit 3 --max-steps 1 --out new.jsonl"
    CliRunner().invoke(app, new.split())
    said = report("new.jsonl").stdout
    assert "on 3 shared tasks" in said and "p = 1.000\nGained: 0\nLost: 0" in said
    assert "max_steps is 10 in A, 1 in B" in said
    assert "Only A graded 1 task, left out: tasks/4" in said
    assert "no graded task in common" in report(str(RUN)).stderr
    assert "is the run itself" in report("new.jsonl", "--out", "new.jsonl", "--force").stderr


def test_the_run_itself_is_never_replaced(report):
    assert "is the run itself" in report("--out", "./run.jsonl", "--force").stderr
    assert Path("run.jsonl").read_bytes() == RUN.read_bytes()
