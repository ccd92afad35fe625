"""The examples, as a tutorial runs them, on a tiny model with random weights."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sql_env.agents.runs.run_file import read_run
from sql_env.cli.main import app

pytestmark = pytest.mark.full

EXAMPLES = Path(__file__).parents[2] / "examples"
STYLE = f"--style={EXAMPLES / 'terse.toml'}"


def test_a_warm_start_and_grpo_leave_runs_that_compare(
    tiny_model, tokenizer, make_tasks, tmp_path, monkeypatch
):
    def sql_env(*words):
        result = CliRunner().invoke(app, list(words), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed.append(result.stdout)

    def example(name, flags):
        flags += " --use_cpu --bf16=false --max_steps=1 --per_device_train_batch_size=2"
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        assert runpy.run_path(str(EXAMPLES / name))["trainer"].state.global_step == 1

    printed = []
    monkeypatch.chdir(tmp_path)
    # Each command would spend most of its time importing torch again.
    monkeypatch.setattr(subprocess, "call", lambda words: sql_env(*words[4:]))
    for part in tiny_model, tokenizer:
        part.save_pretrained("tiny")
    golds = "SELECT n FROM t", "SELECT sum(n) FROM t", "SELECT n FROM t WHERE n > 1"
    own = make_tasks("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2)", *golds)
    for name, limit in ("train", 3), ("test", 1):
        sql_env(
            "data",
            "select",
            f"--data={own}",
            "--split=own",
            f"--limit={limit}",
            f"--out={name}.jsonl",
        )
    sql_env("demos", "--data=train.jsonl", "--split=train", STYLE, "--max-steps=1")
    example("train_sft.py", "tiny demos.jsonl --output_dir=warm")
    example(
        "train_grpo.py",
        f"warm --output_dir=out --data=train.jsonl --data=test.jsonl --split=train --test=test "
        f"{STYLE} --engine=sqlite --turns=1 --num_generations=2 --max_completion_length=4",
    )

    before, training, after = (
        read_run(Path(f"out/{name}.jsonl")) for name in ("before", "training", "after")
    )
    assert before.config.differences(after.config) == {"model": ("warm", "out")}
    assert training.config.options == before.config.options
    assert (before.config.split, training.config.split) == ("test", "train")
    assert "Paired test" in printed[-1] and Path("out/report.html").is_file()
