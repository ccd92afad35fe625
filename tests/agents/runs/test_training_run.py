import asyncio
import multiprocessing
import pickle
from pathlib import Path

import numpy
import pytest
from typer.testing import CliRunner

from sql_env import rollout, rollout_async
from sql_env.agents.runs.records import EpisodeRecord
from sql_env.agents.runs.run_file import TrainingRun, read_run
from sql_env.cli.main import app
from sql_env.errors import UsageError
from sql_env.options import EpisodeOptions

IM_END = 258
RIGHT, WRONG = "ANSWER SELECT count(*) FROM pets WHERE 5 < age", "ANSWER SELECT 'é'"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "run.jsonl"


def saying(*replies):
    """Make a `generate` that gives the n-th prompt of each batch the n-th reply."""
    ids = [[*reply.encode(), IM_END] for reply in replies]
    return lambda prompts: [(own, [0.0] * len(own)) for own in ids[: len(prompts)]]


def episode(task_id="s/1", is_right=True, question=""):
    verdicts, options = {"robust": is_right}, EpisodeOptions()
    fields = {"score": float(is_right), "stop_reason": "answered", "question": question}
    return EpisodeRecord(task_id=task_id, verdicts=verdicts, options=options, **fields)


def sql_env(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_a_rollout_records_what_an_evaluation_would(pets, path, evaluate, model_server):
    model_server.script(WRONG)
    evaluate("--limit=1")
    [evaluated] = read_run(evaluate.out).episodes.values()
    rollout(saying(WRONG), None, ["own/0"], data=pets, record=path)
    [trained] = read_run(path).episodes.values()
    apart = {"verdicts", "usage"}
    assert trained.model_dump(exclude=apart) == evaluated.model_dump(exclude=apart)
    assert trained.verdicts == {"robust": False} and "age > 5" not in path.read_text()


def test_later_rollouts_append_with_their_own_options(pets, path):
    async def generate(prompt):
        return saying(RIGHT)([prompt])[0]

    rollout(saying(RIGHT, WRONG), None, ["own/0", "own/0"], data=pets, record=path)
    later = rollout_async(generate, None, ["own/0", "own/1"], data=pets, record=path, max_steps=2)
    asyncio.run(later)
    run = read_run(path)
    assert sorted(run.episodes) == [("own/0", 0), ("own/0", 1), ("own/0", 2), ("own/1", 0)]
    assert [run.options_of(each).max_steps for each in run.episodes.values()] == [10, 10, 2, 2]
    assert (run.config.split, run.config.tasks, run.summary().is_complete) == ("own", 2, True)

    out = path.with_name("mixed.jsonl")
    assert (
        "Wrote 1 task"
        in sql_env("data", "select", "--run", path, "--data", pets, "--out", out).stdout
    )
    with pytest.raises(UsageError, match="under robust, not bird"):
        rollout(saying(RIGHT), None, ["own/0"], data=pets, record=path, verifier="bird")


def append_many(run, worker):
    for step in range(40):
        run.append([episode(f"s/{worker}", question="x" * 20_000)] * 2, step)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_that_share_a_file_lose_nothing(path):
    run, fork = pickle.loads(pickle.dumps(TrainingRun(path))), multiprocessing.get_context("fork")
    workers = [fork.Process(target=append_many, args=(run, n)) for n in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert set(read_run(path).episodes) == {(f"s/{w}", n) for w in range(4) for n in range(80)}


def test_a_kill_in_any_line_costs_only_the_line_being_written(path):
    TrainingRun(path).append([episode("s/1", question="é"), episode("s/2")])
    whole = path.read_bytes()
    ends = [n for n, byte in enumerate(whole) if byte in b"\n\xc3"]
    for end in {0, 5, 40, *(n + shift for n in ends for shift in (-1, 0, 1))}:
        path.write_bytes(whole[:end])
        TrainingRun(path).append([episode("s/3")])
        kept = max(0, whole[: end + 1].count(b"\n") - 1)
        assert [task for task, _ in read_run(path).episodes] == [*("s/1", "s/2")[:kept], "s/3"]


def test_another_file_is_refused_before_anything_is_generated(pets, path, evaluate):
    evaluate("--limit=1")
    for other in pets, evaluate.out, pets.with_name("db.sqlite"):
        before = other.read_bytes()
        with pytest.raises(UsageError, match="not a training run"):
            rollout(pytest.fail, None, ["own/0"], data=pets, record=other)
        assert other.read_bytes() == before
    for bad, cause in (pets.parent, "cannot be recorded"), (True, "must be a file's path"):
        with pytest.raises(UsageError, match=cause):
            TrainingRun(bad)

    TrainingRun(path).append([episode()])
    assert "holds a training run" in evaluate("--out", path).stderr


def test_a_run_that_may_hold_test_episodes_is_not_learnt_from_whole(pets, path):
    rollout(saying(RIGHT, WRONG), None, ["own/0", "school/1"], data=pets, record=path)
    flags = "--run", path, "--data", pets, "--out", path.with_name("out.jsonl"), "--force"
    for command in ("demos",), ("data", "select", "--max-pass-rate=1"):
        assert "own, school, and some may be held out" in sql_env(*command, *flags).stderr
        assert "Wrote 1 " in sql_env(*command, *flags, "--split=own").stdout


def test_the_report_draws_the_course_and_lists_part_of_a_long_run(path, monkeypatch):
    monkeypatch.setattr("sql_env.agents.evaluation.course.MOST_SHOWN", 50)
    for step in range(4):
        batch = [episode(f"s/{step}-{n}", is_right=n < 8 * step) for n in range(32)]
        TrainingRun(path, "m").append([*batch, episode("<b>/1")], step)
    text = sql_env("report", path, "--out", page := path.with_name("report.html")).stdout
    assert "episodes 97 to 128 (steps 3 to 3): accuracy 75.0%, reward 0.750" in text
    assert "132 of 132 episodes" in text and "spider" not in text
    html = Path(page).read_text()
    assert html.count('points="12.5,100.0 37.5,75.0 62.5,50.0 87.5,25.0 "') == 2
    assert html.count('"tags":') == 50 and "The list holds 50" in html and "<b>/1" not in html


def test_options_may_be_numpys_numbers(pets, path):
    options = {"task_id": "own/0", "max_steps": numpy.int64(2), "hints": numpy.True_}
    rollout(saying(WRONG), None, [options], data=pets, record=path)
    assert read_run(path).config.options.max_steps == 2
