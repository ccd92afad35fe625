import json
import socket

import httpx
import pytest
from typer.testing import CliRunner

from sql_env.agents.runs.run_file import read_run
from sql_env.cli.main import app

LOCAL = ["--policy", "transformers", "--model", "m"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("API_BASE_URL", "MODEL_NAME"):
        monkeypatch.delenv(name, raising=False)


def evaluate(*flags):
    return CliRunner().invoke(app, ["eval", *flags], catch_exceptions=False)


def test_a_server_gives_the_run_that_this_process_does(server, tmp_path):
    flags = ["--policy", "heuristic", "--split", "ecommerce", "--difficulty", "easy", "--limit=3"]
    flags += ["--samples=2"]
    here = evaluate(*flags, "--out", "here.jsonl")
    there = evaluate(*flags, "--out", "new/there.jsonl", "--url", server.url)
    assert "heuristic on ecommerce (easy), exam mode: 6 of 6 episodes graded" in here.stdout
    assert "majority vote" in here.stdout
    assert (there.exit_code, there.stdout) == (0, here.stdout)
    assert read_run(tmp_path / "here.jsonl") == read_run(tmp_path / "new/there.jsonl")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--split", "shcool"], "Did you mean school?"),
        (["--model", "m"], "--model needs --policy"),
        (["--policy", "transformers"], "needs --model"),
        (["--policy", "endpoint"], "Give --base-url and --model"),
        (["--temperature", "nan"], "--temperature"),
        (["--samples", "0"], "--samples"),
        (["--task", "1,99"], "No task 'ecommerce/99'"),
        (["--task=1", "--split=school", "--split=ecommerce"], "whole ids, such as school/1"),
        (["--task", ","], "--task needs an id"),
        (["--task", "1", "--difficulty", "easy"], "not both"),
        (["--seed", "0"], "--seed needs --policy"),
        ([*LOCAL, "--extra-body", "{a: 1}"], "is not JSON"),
        ([*LOCAL, "--extra-body", "[]"], "must be a JSON object"),
        ([*LOCAL, "--extra-body", '{"seed": 1}'], "use --seed"),
        ([*LOCAL, "--extra-body", '{"top_k": 1}'], "takes only"),
    ],
)
def test_a_mistake_is_named_before_a_file_is_made(flags, message, tmp_path):
    result = evaluate(*flags)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


@pytest.mark.full
def test_tasks_are_named_on_the_line_or_in_a_file_however_it_was_saved(server, tmp_path):
    evaluate("--task", "4, school/1", "--task", "ecommerce/4", "--out", "here.jsonl")
    (tmp_path / "ids.txt").write_text('"ecommerce/4",\r\n\r\n school/1 ', "utf-16")
    evaluate("--tasks-from", "ids.txt", "--url", server.url)
    run = read_run(tmp_path / "run.jsonl")
    assert run == read_run(tmp_path / "here.jsonl")
    assert (set(run.episodes), run.config.tasks) == ({("ecommerce/4", 0), ("school/1", 0)}, 2)
    assert "has no task 'ecommerce/99'" in evaluate("--task=99", "--url", server.url).stderr


def test_a_built_in_task_that_was_reworded_since_is_played_again(tmp_path):
    evaluate("--limit=2")
    path = tmp_path / "run.jsonl"
    fresh = read_run(path)
    was = path.read_text().replace(fresh.config.tasks_digest, "0" * 16)
    path.write_text(was.replace(fresh.episodes["ecommerce/2", 0].question, "An older wording"))
    assert "1 of 2 episodes are left" in evaluate("--limit=2").stderr
    assert read_run(path).episodes == fresh.episodes


def test_every_split_that_is_named_is_played(tmp_path):
    evaluate("--split=school", "--split=ecommerce", "--split=school", "--limit=1")
    run = read_run(tmp_path / "run.jsonl")
    assert set(run.episodes) == {("school/1", 0), ("ecommerce/1", 0)}
    assert (run.config.split, run.config.tasks) == ("school, ecommerce", 2)


def test_a_server_names_the_splits_that_it_has(server):
    assert "Choose from: ecommerce, school" in evaluate("--url", server.url, "--split=x").stderr


def test_a_server_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"{url} cannot be reached" in evaluate("--url", url).stderr


def test_a_run_records_its_sqlite_and_is_graded_again_under_another(server, tmp_path):
    engines = httpx.get(f"{server.url}/metadata").json()["engines"]
    evaluate("--limit=1", "--url", server.url)
    path = tmp_path / "run.jsonl"
    assert read_run(path).config.engines == {"sqlite": engines["sqlite"]}

    header, episode = map(json.loads, path.read_text().splitlines())
    header["config"]["engines"] = {"sqlite": "3.0.0"}
    fresh, stale = read_run(path), episode | {"score": 0.5}
    path.write_text(f"{json.dumps(header)}\n{json.dumps(stale)}\n")
    assert "0 verdicts and 1 score changed" in evaluate("--limit=1").stderr
    assert read_run(path) == fresh

    del header["config"]["engines"]
    path.write_text(f"{json.dumps(header)}\n{json.dumps(episode)}\n")
    resumed = evaluate("--limit=1")
    assert (resumed.exit_code, "0 of 1 episodes are left" in resumed.stderr) == (0, True)


def test_a_name_that_is_not_text_is_refused_where_it_enters():
    result = evaluate("--policy=endpoint", "--base-url=http://127.0.0.1/v1", "--model=m\udcff")
    assert (result.exit_code, "not printable text" in result.stderr) == (2, True)
