"""What users stored with a release still opens whole.

Each release wrote the files in its folder, from made-up rows. Never write them again with a later
one. 5412a9d was given the two CSV files:

    sql-env data import shops.csv orders.csv --out shop.sqlite --date-format %d.%m.%Y
    sql-env data generate shop.sqlite --count 4 --out tasks.jsonl
    sql-env demos --data tasks.jsonl --split tasks --schema tables --out demos.jsonl
    sql-env eval --data tasks.jsonl --split tasks --out run.jsonl
    SQL_ENV_DATA=tasks.jsonl TASK_ID=tasks/1 python inference.py    # writes results.json

27cb36d was given terse.toml, a PostgreSQL server's URL and three files of model-written tasks:

    sql-env data import URL --out vets.sqlite
    sql-env data import URL --engine postgres --out vets.sql
    sql-env data select --data typed.jsonl --data spoken.jsonl --split typed --split spoken \\
        --out tasks.jsonl
    sql-env data select --data spoken.jsonl --split spoken --out talks.jsonl
    sql-env data select --data dumped.jsonl --split dumped --out postgres.jsonl
    sql-env data export --data tasks.jsonl --split tasks --style terse.toml --schema ddl
    sql-env eval --data talks.jsonl --split talks --style terse.toml --out run.jsonl

Its run.jsonl was then cut after two episodes. finished.jsonl is what it made of that on resuming.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sql_env import SQLEnvironment
from sql_env.agents.runs.run_file import read_run
from sql_env.cli.main import app
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task_file import as_record

HERE = Path(__file__).resolve().parent


@pytest.fixture(autouse=True)
def among_copies(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.cls.release, tmp_path / "files"))


@pytest.fixture
def env():
    return SQLEnvironment(data=[Path("tasks.jsonl").resolve()], styles=[*Path.cwd().glob("*.toml")])


def lines(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def run(line):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 0, result.output
    return result


def cut_to(new, old):
    """`new` without the fields that `old` lacks, since a later release may add some."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: cut_to(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(cut_to, new, old))
    return new


def without_scores(record):
    if isinstance(record, dict):
        return {k: without_scores(v) for k, v in record.items() if k not in ("score", "reward")}
    return list(map(without_scores, record)) if isinstance(record, list) else record


def episodes_of(name):
    return [episode.model_dump(mode="json") for episode in read_run(Path(name)).episodes.values()]


def assert_opens_whole(name):
    header, *episodes = lines(name)
    config = read_run(Path(name)).config.model_dump(mode="json")
    assert cut_to(episodes_of(name), episodes) == episodes
    assert cut_to(config, header["config"]) == header["config"]


class Test5412a9d:
    release = "5412a9d"

    def test_each_task_plays_with_all_its_fields(self, env):
        tasks = lines("tasks.jsonl")
        assert len(tasks) == 4
        for task in tasks:
            seen = env.reset(task_id=f"tasks/{task['id']}")
            assert seen.task_description == task["question"]
            assert (seen.hint, seen.difficulty) == (task["hint"], task["difficulty"])
            assert env.step(f"ANSWER {task['query']}").final_score == 1.0

    def test_the_imported_database_keeps_its_values_and_keys(self, env):
        assert "shop_id INTEGER REFERENCES shops(id)" in env.reset(task_id="tasks/1").schema
        seen = env.step("SELECT name, zip, total, day FROM orders JOIN shops ON id = shop_id")
        assert seen.result_row_count == 7
        row = {"name": "Café Nord", "zip": "00123", "total": 1040.0, "day": "2024-02-17"}
        assert row in seen.result_preview

    def test_each_demonstration_replays_word_for_word(self, env):
        demos = lines("demos.jsonl")
        assert len(demos) == 4
        for demo in demos:
            seen = env.reset(task_id=demo["task_id"], mode="exam", schema="tables", hints=True)
            for message in demo["messages"]:
                if message["role"] == "assistant":
                    seen = env.step(message["content"])
            assert seen.messages[: len(demo["messages"])] == demo["messages"]
            assert seen.final_score == 1.0

    def test_the_run_opens_whole_and_is_reported(self):
        assert_opens_whole("run.jsonl")
        assert "4 of 4 episodes graded" in run("report run.jsonl --out report.html").output

    def test_an_unfinished_run_resumes_to_the_same_episodes(self):
        *kept, last = lines("run.jsonl")
        Path("run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept))
        resumed = run("eval --data tasks.jsonl --split tasks --out run.jsonl")
        assert "1 of 4 episodes are left" in resumed.stderr
        assert cut_to(lines("run.jsonl")[: len(kept)], kept) == kept
        stored, played = [*kept[1:], last], episodes_of("run.jsonl")
        # That release judged a wrong answer's partial credit on the real database alone.
        for episode in stored:
            if not episode["verdicts"]["robust"]:
                answer = episode["steps"][-1]
                del episode["score"], answer["reward"], answer["response"]
        assert cut_to(played, stored) == stored

    @pytest.mark.full
    def test_results_keep_every_field_and_value(self, no_variables):
        """Only users' own programs read this file, so today's must hold all that it held."""
        stored = json.loads(Path("results.json").read_bytes())
        Path("results.json").unlink()
        variables = os.environ | {"SQL_ENV_DATA": "tasks.jsonl", "TASK_ID": "tasks/1"}
        subprocess.run(
            [sys.executable, HERE.parents[1] / "inference.py"], env=variables, check=True
        )
        assert cut_to(json.loads(Path("results.json").read_bytes()), stored) == stored


class Test27cb36d:
    release = "27cb36d"

    def test_a_task_of_each_kind_keeps_every_field(self):
        stored, tasks = lines("tasks.jsonl"), load_catalogue(["tasks.jsonl"]).splits["tasks"]
        assert [task.kind for task in tasks] == ["question", "repair", "write", *["dialogue"] * 3]
        read = json.loads(json.dumps([as_record(task, "vets.sqlite") for task in tasks]))
        assert read == [task | {"id": f"tasks/{task['id']}"} for task in stored]

    def test_each_task_plays_to_full_marks(self, env):
        for task in lines("tasks.jsonl"):
            seen = env.reset(task_id=f"tasks/{task['id']}")
            assert task.get("faulty_query", "") in seen.messages[-1]["content"]
            for turn in task.get("turns", [task]):
                assert turn["question"] in seen.messages[-1]["content"]
                seen = env.step(f"ANSWER {turn['query']}")
            assert seen.final_score == 1.0

    def test_a_question_keeps_its_allowances(self, env):
        env.reset(task_id="tasks/typed/fees")
        answer = "SELECT pet_id, round(avg(fee), 1), count(*) FROM visits GROUP BY pet_id"
        assert env.step(f"ANSWER {answer}").final_score == 1.0

    def test_the_style_keeps_its_words_and_its_strictness(self, env):
        env.reset(task_id="tasks/typed/repair", style="terse")
        told = env.step("<sql>SELECT 4 AS n</sql>").messages[-1]["content"]
        assert told.startswith("<result>n\n4\n(1 row)</result>\nWrong (values).\nYou have 9 turns")
        assert env.step("QUERY SELECT 1").error.kind == "no_action"

    def test_the_unfinished_run_opens_whole_and_is_reported(self):
        assert_opens_whole("run.jsonl")
        assert "2 of 3 episodes graded" in run("report run.jsonl --out report.html").output

    def test_the_run_of_dialogues_resumes_to_the_same_episodes(self):
        resumed = run("eval --data talks.jsonl --split talks --style terse.toml --out run.jsonl")
        assert "1 of 3 episodes are left" in resumed.stderr
        episodes = lines("finished.jsonl")[1:]
        episodes[-1] = without_scores(episodes[-1])  # A release may change partial credit.
        assert cut_to(episodes_of("run.jsonl"), episodes) == episodes

    @pytest.mark.full
    def test_each_exported_row_starts_the_episode_that_its_prompt_opens(self, env):
        from pyarrow.parquet import read_table

        rows = read_table("train.parquet").to_pylist()
        assert len(rows) == 6
        for row in rows:
            options = {"hints": True} | json.loads(row["extra_info"]["options"])
            seen = env.reset(task_id=row["reward_model"]["ground_truth"], mode="exam", **options)
            assert seen.messages == row["prompt"]

    @pytest.mark.full
    def test_the_imported_dump_keeps_its_values_keys_and_comments(self):
        env, [task] = (
            SQLEnvironment(data=[Path("postgres.jsonl").resolve()]),
            lines("postgres.jsonl"),
        )
        assert "REFERENCES pets(id)" in env.reset(task_id=f"postgres/{task['id']}").schema
        assert "In euros" in env.step("DESCRIBE visits").messages[-1]["content"]
        seen = env.step("SELECT name, species, day, fee FROM pets JOIN visits ON pets.id = pet_id")
        assert seen.result_row_count == 6
        row = {"name": "Möhre", "species": "cat", "day": "2023-11-02", "fee": 40.5}
        assert row in seen.result_preview
        assert env.step(f"ANSWER {task['query']}").final_score == 1.0
