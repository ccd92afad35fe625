import json
import sys

import pytest
from typer.testing import CliRunner

from sql_env import SQLEnvironment
from sql_env.cli.main import app
from sql_env.datatools import export

SCRIPT = "CREATE TABLE t(n); INSERT INTO t VALUES (1), (2)"
GOLD = "SELECT n AS secret FROM t"


@pytest.fixture(scope="module")
def own(make_tasks):
    return make_tasks(SCRIPT, "SELECT nothing", *[GOLD] * 5, reasoning=f"So: {GOLD}")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "train.parquet"


def run(own, out, *flags):
    arguments = ["data", "export", "--data", own, "--split", "own", "--out", out, *flags]
    return CliRunner().invoke(app, list(map(str, arguments)))


def rows_of(path):
    from pyarrow.parquet import read_table

    return read_table(path).to_pylist()


def test_the_missing_extra_is_named(own, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    result = run(own, out)
    assert (result.exit_code, out.exists()) == (2, False)
    assert "parquet extra" in result.stderr


@pytest.mark.full
def test_a_row_names_its_task_and_holds_no_gold(own, out, monkeypatch):
    monkeypatch.setattr(export, "_GROUP_ROWS", 2)
    result = run(own, out)
    assert "Wrote 5 tasks" in result.stdout and "1 with an unsound gold" in result.stderr
    rows = rows_of(out)
    assert [row["extra_info"]["index"] for row in rows] == [0, 1, 2, 3, 4]
    assert "secret" not in json.dumps(rows)
    assert rows[0] == {
        "data_source": "sql_env",
        "env_class": "sql_env",
        "agent_name": "sql_env",
        "prompt": SQLEnvironment(data=own, return_tensors=None)
        .reset(task_id="own/1", mode="exam")
        .messages,
        "reward_model": {"style": "rule", "ground_truth": "own/1"},
        "reward_spec": {"method": "rule", "ground_truth": "own/1"},
        "task_id": "own/1",
        "extra_info": {
            "index": 0,
            "task_id": "own/1",
            "split": "own",
            "db_id": "db",
            "difficulty": "easy",
            "options": "{}",
        },
    }


@pytest.mark.full
@pytest.mark.parametrize("style", ["tags", "tools", "single_turn"])
def test_a_rows_options_start_the_episode_that_its_prompt_opens(own, out, style):
    assert run(own, out, "--style", style, "--schema", "ddl", "--mode", "practice").exit_code == 0
    row = rows_of(out)[0]
    options = json.loads(row["extra_info"]["options"])
    assert options == {"style": style, "schema": "ddl", "mode": "practice"}
    opening = SQLEnvironment(data=own, return_tensors=None).reset(task_id=row["task_id"], **options)
    assert opening.messages == row["prompt"]


@pytest.mark.full
def test_a_row_names_the_engine_of_the_settings(own, out, monkeypatch):
    monkeypatch.setenv("SQL_ENV_ENGINE", "sqlite")
    run(own, out)
    assert json.loads(rows_of(out)[0]["extra_info"]["options"]) == {"engine": "sqlite"}


@pytest.mark.full
def test_datasets_reads_the_file_as_verl_and_skyrl_do(own, out, tmp_path):
    from datasets import Dataset

    run(own, out)
    assert Dataset.from_parquet(str(out), cache_dir=str(tmp_path)).to_list() == rows_of(out)


@pytest.mark.full
def test_a_refused_export_leaves_what_was_there(own, out):
    out.write_text("mine")
    assert "Add --force" in run(own, out).stderr
    assert "Choose from" in run(own, out, "--force", "--style", "tag").stderr
    assert "must end in .parquet" in run(own, out.with_suffix(".csv")).stderr
    assert (list(out.parent.iterdir()), out.read_text()) == ([out], "mine")


@pytest.mark.full
def test_every_kind_is_exported_but_a_dialogue_never_for_one_reply(every_kind, out):
    words = ["data", "export", f"--data={every_kind}", "--split=vets", f"--out={out}"]
    refused = CliRunner().invoke(app, [*words, "--style=single_turn"])
    assert (refused.exit_code, out.exists()) == (2, False)
    assert "takes only one reply" in refused.stderr
    CliRunner().invoke(app, words)
    talk, _, fix, drop = (row["prompt"][-1]["content"] for row in rows_of(out))
    assert "Name the pets" in talk and "How many" not in talk
    assert "age < 5" in fix and "INSERT, UPDATE or DELETE" in drop
    assert "age > 5" not in json.dumps(rows_of(out))
