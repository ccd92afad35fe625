import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.server.grading.prepared import graders
from sql_env.server.grading.prepared.cache import Store
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

SCRIPT = "CREATE TABLE t(n INT); INSERT INTO t VALUES (1), (2), (5)"


@pytest.fixture
def prepare(tmp_path):
    def run(*words, **variables):
        runner = CliRunner(env={"SQL_ENV_CACHE": str(tmp_path)} | variables)
        return runner.invoke(app, ["data", "prepare", "--jobs=1", *map(str, words)])

    return run


def test_it_leaves_nothing_to_make_and_a_second_run_makes_only_what_is_missing(
    prepare, make_tasks, tmp_path, monkeypatch
):
    golds = "SELECT max(n) FROM t", "SELECT lost FROM t", "SELECT n FROM t WHERE n > 1"
    file = make_tasks(SCRIPT, *golds, alternatives=["SELECT min(n) FROM t"])
    result = prepare("--data", file, "--split", "own")
    assert result.exit_code == 0
    assert "Prepared 2 of 3 tasks" in result.stdout
    assert "1 left out, as the gold query fails" in result.stdout

    files = {path: path.stat().st_ino for path in tmp_path.glob("prepared/*/*")}
    (lost := max(files, key=lambda path: path.stat().st_size)).unlink()
    assert "Prepared 2 of 3 tasks" in prepare("--data", file, "--split", "own").stdout
    assert lost.exists()
    assert sum(path.stat().st_ino != inode for path, inode in files.items() if path != lost) <= 1

    monkeypatch.delattr(graders, "make_variants")
    ready = PreparedTasks(store=Store(tmp_path / "prepared", 10**8))
    task = load_catalogue([file]).get("own/2")
    assert all(ready.hidden(one) for one in task.for_each_gold())


@pytest.mark.full
def test_a_database_that_cannot_be_read_is_named(prepare, make_tasks):
    file = make_tasks(SCRIPT, "SELECT n FROM t")
    database = file.with_name("db.sqlite")
    database.write_bytes(database.read_bytes()[:100] + bytes(8000))
    result = prepare("--data", file, "--split", "own")
    assert result.exit_code == 1
    assert "1 left out" in result.stderr and "db.sqlite cannot be opened" in result.stderr


def test_it_refuses_when_nothing_could_be_kept(prepare, tmp_path):
    (tmp_path / "file").touch()
    assert "Set SQL_ENV_CACHE" in prepare(SQL_ENV_CACHE=str(tmp_path / "file")).stderr
    assert "SQL_ENV_STORE_BYTES is 0" in prepare(SQL_ENV_STORE_BYTES="0").stderr
    assert prepare("--split", "no-such").exit_code == 2
