"""A run that is started again after its tasks have changed."""

import json
import os
import secrets
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sql_env.agents.evaluation import runner
from sql_env.agents.runs import run_file
from sql_env.agents.runs.run_file import open_run, read_run
from sql_env.cli.main import app
from sql_env.errors import UsageError

OLD = "SELECT name FROM pets WHERE age > 5"
YOUNG = "SELECT name FROM pets WHERE age < 5"
ALL = "SELECT name FROM pets"
QUESTION = {"question": "Name the old pets.", "query": OLD}
REPAIR = QUESTION | {"kind": "repair", "faulty_query": ALL}
WRITE = {"kind": "write", "question": "Delete them.", "query": "DELETE FROM pets WHERE age > 5"}


def dialogue(**second):
    turns = [QUESTION, QUESTION | {"question": "And again?"} | second]
    return {"kind": "dialogue", "turns": turns}


@pytest.fixture
def tasks(tmp_path, write_database):
    """tasks(*records, change=SQL) writes a task file, in a new folder since data is cached."""

    def write(*records, change=""):
        folder = tmp_path / f"data{len(list(tmp_path.glob('data*')))}"
        write_database(
            folder / "db.sqlite",
            "CREATE TABLE pets (name TEXT, age INT);"
            f"INSERT INTO pets VALUES ('Rex', 3), ('Tom', 9), ('Kit', 1), ('Max', 7); {change}",
        )
        lines = [json.dumps({"db": "db.sqlite", **record}) + "\n" for record in records]
        (folder / "own.jsonl").write_text("".join(lines))
        return folder / "own.jsonl"

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def words(model_server, out):
    who = ["--policy=endpoint", f"--base-url={model_server.url}", "--model=m", "--retries=0"]
    return ["eval", "--split=own", f"--out={out}", "--concurrency=1", *who]


@pytest.fixture
def play(words):
    def run(where, *flags):
        place = f"--url={where}" if isinstance(where, str) else f"--data={where}"
        return CliRunner().invoke(app, [*words, place, *flags], catch_exceptions=False)

    return run


def accuracy(path):
    return read_run(path).summary().accuracy["robust"].value


@pytest.mark.parametrize(
    ("before", "after", "answer", "right"),
    [
        (QUESTION, QUESTION | {"query": YOUNG}, OLD, 0),
        (QUESTION, QUESTION | {"alternatives": [YOUNG]}, YOUNG, 1),
        (REPAIR, REPAIR | {"query": YOUNG}, OLD, 0),
        (dialogue(), dialogue(query=YOUNG), OLD, 0),
        (WRITE, WRITE | {"query": "DELETE FROM pets WHERE age > 8"}, WRITE["query"], 0),
    ],
)
def test_a_changed_gold_gives_a_new_runs_episodes_with_no_call(
    play, tasks, model_server, out, before, after, answer, right
):
    model_server.script(f"ANSWER {answer}")
    play(tasks(before), "--samples=2")
    assert accuracy(out) == 1 - right
    calls, changed = len(model_server.requests), tasks(after)
    result = play(changed, "--samples=2")
    assert "Graded 2 stored episodes again: 2 verdicts and 2 scores changed" in result.stderr
    assert (result.exit_code, accuracy(out), len(model_server.requests)) == (0, right, calls)
    assert answer == YOUNG or YOUNG not in out.read_text()

    regraded, saved = read_run(out), out.read_bytes()
    assert "0 verdicts and 0 scores changed" in play(changed, "--samples=2").stderr
    assert out.read_bytes() == saved
    play(changed, "--samples=2", "--force")
    assert regraded == read_run(out)


@pytest.mark.parametrize("task", [QUESTION, REPAIR])
@pytest.mark.parametrize("flags", [[], ["--schema=ddl", "--example-values=2", "--style=tools"]])
def test_changed_rows_change_the_grades_and_not_what_the_model_saw(
    play, tasks, model_server, out, task, flags
):
    flags = [*flags, "--verifier=spider", "--samples=2"]
    model_server.script(*["SAMPLE pets", f"ANSWER {ALL} WHERE age > 6"] * 2)
    play(tasks(task), *flags)
    was = read_run(out).episodes["own/0", 0]
    play(tasks(task, change="INSERT INTO pets VALUES ('Ada', 6), ('Bo', 8)"), *flags)
    now = read_run(out).episodes["own/0", 0]
    assert (was.verdicts["spider"], now.verdicts["spider"], now.miss) == (True, False, "row_count")
    assert now.result_key not in (None, was.result_key)
    assert (now.prompt, now.steps[0], len(model_server.requests)) == (was.prompt, was.steps[0], 4)
    assert now.score == now.steps[-1].reward < 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (QUESTION, QUESTION | {"question": "Name the oldest pets."}),
        (QUESTION, QUESTION | {"evidence": "Old means above 5."}),
        (REPAIR, REPAIR | {"faulty_query": YOUNG}),
        (dialogue(), dialogue(question="Once more?")),
        (dialogue(), dialogue(evidence="Old means above 5.")),
        (QUESTION, dialogue()),
    ],
)
def test_a_task_that_asks_something_else_is_played_again(
    play, tasks, model_server, out, before, after
):
    model_server.script(f"ANSWER {OLD}")
    play(tasks(before, QUESTION))
    model_server.script((503, "busy", {}))
    changed = tasks(after, QUESTION)
    assert "and so played again: own/0\n" in play(changed).stderr
    assert read_run(out).summary().graded == 1
    model_server.script(f"ANSWER {YOUNG}")
    assert (play(changed).exit_code, accuracy(out)) == (0, 0.5)


def test_a_split_with_none_of_the_runs_questions_is_refused(play, tasks, model_server, out):
    model_server.script(f"ANSWER {OLD}")
    play(tasks(QUESTION))
    saved, result = out.read_bytes(), play(tasks(WRITE))
    assert (result.exit_code, out.read_bytes()) == (2, saved)


def test_in_practice_an_episode_ends_where_todays_verdicts_end_it(play, tasks, model_server, out):
    model_server.script(f"QUERY {YOUNG}", f"QUERY {OLD}", f"ANSWER {ALL}")
    play(tasks(QUESTION), "--mode=practice")
    play(tasks(QUESTION | {"query": YOUNG}), "--mode=practice")
    episode = read_run(out).episodes["own/0", 0]
    assert (episode.answer, episode.score, len(model_server.requests)) == (YOUNG, 1, 2)

    # The model stopped because it was told that it was right, and it still has steps left.
    result = play(tasks(QUESTION | {"query": ALL}), "--mode=practice")
    assert ("played again: own/0" in result.stderr, accuracy(out)) == (True, 1)


@pytest.mark.parametrize("text", [None, "Let me think"])
def test_a_model_that_did_not_finish_gets_no_second_chance(play, tasks, model_server, out, text):
    choice = {"message": {"content": text}, "finish_reason": "length"}
    usage = {"prompt_tokens": 900, "completion_tokens": 1024}
    model_server.script(
        f"ANSWER {OLD}", (200, json.dumps({"choices": [choice], "usage": usage}), {})
    )
    file = tasks(dialogue())
    play(file, "--max-steps=1")
    saved = out.read_bytes()
    assert read_run(out).summary().cut_short == {"out_of_tokens": 1}
    play(file, "--max-steps=1")
    assert (out.read_bytes(), len(model_server.requests)) == (saved, 2)


def test_answers_outlast_a_gold_that_is_broken_for_a_while(play, tasks, model_server, out):
    model_server.script(f"ANSWER {OLD}")
    play(tasks(QUESTION))
    before = read_run(out)
    play(tasks(QUESTION | {"query": "SELECT nobody"}))
    assert read_run(out).summary().failures == {"unplayable": 1}
    play(tasks(QUESTION))
    assert (read_run(out), len(model_server.requests)) == (before, 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("where", [(runner.Player, "_replay"), (run_file.os, "fsync")])
def test_a_crash_leaves_the_file_as_it_was(
    play, tasks, model_server, out, monkeypatch, where, error
):
    def crash(*_):
        raise error

    model_server.script(f"ANSWER {OLD}")
    play(tasks(QUESTION, QUESTION))
    saved, changed = out.read_bytes(), tasks(*[QUESTION | {"query": YOUNG}] * 2)
    with monkeypatch.context() as patch:
        patch.setattr(*where, crash)
        assert play(changed).exit_code == (1 if error is OSError else 130)
    assert out.read_bytes() == saved
    play(changed)
    assert (accuracy(out), len(model_server.requests)) == (0, 2)
    assert out.read_bytes().startswith(saved)


def test_a_revised_file_keeps_its_lock_its_mode_and_its_links(play, tasks, model_server, out):
    model_server.script(f"ANSWER {OLD}")
    play(tasks(QUESTION))
    link, run = out.with_name("latest.jsonl"), read_run(out)
    link.symlink_to(out)
    out.chmod(0o600)
    with open_run(link, run.config) as writer:
        writer.revise(run.config, run.played())
        with pytest.raises(UsageError, match="Another run"), open_run(out, run.config):
            pass
    assert (link.is_symlink(), out.stat().st_mode & 0o777) == (True, 0o600)


def test_a_report_tells_when_verdicts_are_stale(play, tasks, model_server, out):
    def report(*words):
        line = ["report", *words, "--out", out.with_name("report.html")]
        return CliRunner().invoke(app, list(map(str, line))).output

    model_server.script(f"ANSWER {OLD}")
    first, changed = tasks(QUESTION), tasks(QUESTION | {"query": YOUNG})
    play(first)
    assert "changed since the run" not in report(out, "--data", first)
    assert "changed since the run: 1" in report(out, "--data", changed)
    stale = out.rename(out.with_name("stale.jsonl"))
    play(changed)
    assert "one answer has two verdicts in own/0" in report(stale, out)
    assert "two verdicts" not in report(out, out)


@pytest.mark.full
def test_a_server_grades_the_run_again(play, tasks, model_server, out, start_server):
    model_server.script(f"ANSWER {OLD}")
    play(tasks(QUESTION, dialogue(), REPAIR), "--samples=2")
    server = start_server(SQL_ENV_DATA=tasks(QUESTION, dialogue(query=YOUNG), REPAIR))
    assert "2 verdicts and 2 scores changed" in play(server.url, "--samples=2").stderr
    assert (accuracy(out), len(model_server.requests)) == (pytest.approx(2 / 3), 8)


@pytest.mark.full
def test_a_ray_cluster_grades_the_run_again_and_goes_on(play, words, tasks, model_server, out):
    model_server.script(f"ANSWER {OLD}", (400, "no", {}), f"ANSWER {OLD}")
    play(tasks(QUESTION, QUESTION))
    changed = tasks(QUESTION | {"query": YOUNG}, QUESTION)
    command = [sys.executable, "-m", "sql_env.cli.main", *words, f"--data={changed}", "--ray=local"]
    variables = {"RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_worker_niceness": "0"}
    subprocess.run(command, check=True, cwd=out.parent, env=os.environ | variables)
    assert (accuracy(out), len(model_server.requests)) == (0.5, 3)


def test_a_run_keeps_its_hints_unless_a_flag_says_otherwise(play, tasks, model_server, out):
    model_server.script(f"ANSWER {OLD}")
    hinted = tasks(QUESTION | {"hint": "Filter."})
    play(hinted, "--hints")
    resumed = play(hinted).stderr
    assert "Hints stay on" in resumed and "played again" not in resumed
    assert read_run(out).config.options.hints
    assert "hints was True, not False" in play(hinted, "--no-hints").stderr
    assert "played again: own/0" in play(tasks(QUESTION | {"hint": "Compare."})).stderr


@pytest.mark.parametrize(
    ("task", "replies", "which"),
    [
        (QUESTION, [YOUNG, OLD, "There are two."], "last"),
        (QUESTION, [OLD, "SELECT x", "SAMPLE pets"], "last"),
        (QUESTION, [OLD, YOUNG, YOUNG], "earlier"),
        (QUESTION, [YOUNG, "VALUES ('Tom'), ('Max')", ALL], None),
        (WRITE, [WRITE["query"], ALL, ALL], "last"),
        (dialogue(query=YOUNG), [f"ANSWER {OLD}", OLD, YOUNG, YOUNG], "last"),
    ],
)
def test_a_right_query_with_no_answer_is_counted_and_the_remedy_works(
    play, tasks, model_server, out, task, replies, which
):
    model_server.script(*replies)
    text = play(tasks(task), "--max-steps=3").stdout
    summary, is_last = read_run(out).summary(), which == "last"
    assert (summary.right_unanswered, summary.right_last_query) == (bool(which), is_last)
    assert ("--unanswered last_query" in text, accuracy(out)) == (bool(which), 0)
    model_server.script(*replies)
    play(tasks(task), "--max-steps=3", "--unanswered=last_query", "--force")
    assert accuracy(out) == is_last and not read_run(out).summary().right_unanswered


@pytest.mark.parametrize("ending", ["ANSWER", "There are two.", ""])
def test_the_last_query_is_recorded_as_the_answer_under_every_rule(
    play, tasks, model_server, out, ending
):
    choice = {"message": {"content": ending}, "finish_reason": "stop"}
    model_server.script(OLD, (200, json.dumps({"choices": [choice]}), {}))
    data, flags = tasks(QUESTION), ["--max-steps=2", "--unanswered=last_query"]
    play(data, *flags)
    [episode] = read_run(out).episodes.values()
    assert (episode.answer, episode.answer_error, episode.score) == (OLD, None, 1)
    assert all(episode.verdicts.values())
    assert "0 of 1 episodes are left" in play(data, *flags).stderr
    assert list(read_run(out).episodes.values()) == [episode]
