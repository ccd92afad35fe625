import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app

RUN = Path(__file__).parents[1] / "agents" / "evaluation" / "fixtures" / "version_1.jsonl"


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


def test_the_run_itself_is_never_replaced(report):
    assert "is the run itself" in report("--out", "./run.jsonl", "--force").stderr
    assert Path("run.jsonl").read_bytes() == RUN.read_bytes()
