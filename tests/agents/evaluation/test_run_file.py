import codecs
from pathlib import Path

import pytest

from sql_env.agents.runs.run_file import open_run, read_run
from sql_env.errors import DataError, UsageError

VERSION_1 = Path(__file__).with_name("fixtures") / "version_1.jsonl"


@pytest.fixture
def copy(tmp_path):
    def write(change):
        (tmp_path / "run.jsonl").write_bytes(change(VERSION_1.read_bytes()))
        return tmp_path / "run.jsonl"

    return write


def test_version_1_stays_readable_and_a_later_line_replaces_a_failure():
    run = read_run(VERSION_1)
    assert (run.config.options.mode, run.config.tasks) == ("exam", 2)
    assert [episode.is_correct("robust") for episode in run.episodes.values()] == [True, False]
    assert not any(episode.failure for episode in run.episodes.values())
    for episode in run.episodes.values():
        assert episode.steps[-1].reply == f"ANSWER {episode.answer}"


def test_an_option_that_a_later_release_adds_is_passed_over(copy):
    later = copy(lambda data: data.replace(b'"options":{', b'"options":{"later":1,'))
    assert b"later" in later.read_bytes()
    assert read_run(later) == read_run(VERSION_1)


def test_a_windows_editor_changes_nothing(copy):
    saved = copy(lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n"))
    assert read_run(saved) == read_run(VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data.partition(b"\n")[2], "is not a run"),
        (lambda data: data.decode().encode("utf-16"), "no header line in UTF-8"),
        (lambda data: data.replace(b'"version":1', b'"version":3'), "version 3.*Upgrade"),
        (lambda data: data.replace(b'"steps"', b"steps", 1), "line 2 is damaged"),
        (lambda data: data.replace(b'"score":1.0', b'"score":7'), "line 2 is damaged: score"),
        (lambda data: data.replace(b'"robust":true,', b""), "a verdict under each rule"),
        (lambda data: data + data, "line 5 is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(copy, change, message):
    with pytest.raises(DataError, match=message):
        read_run(copy(change))


def test_two_runs_cannot_write_one_file(copy):
    path, config = copy(bytes), read_run(VERSION_1).config
    second = open_run(path, config, restart=True)
    with open_run(path, config), pytest.raises(UsageError, match="Another run is writing"), second:
        pass
    assert path.read_bytes() == VERSION_1.read_bytes()
