import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app


@pytest.fixture(scope="session")
def pets(make_tasks):
    """Three tasks with one answer, on data where a query can pass by luck."""
    script = """
        CREATE TABLE pets (name TEXT, age INT);
        INSERT INTO pets VALUES ('Rex', 3), ('Tom', 9), ('Kit', 1), ('Max', 7);
    """
    return make_tasks(script, *["SELECT count(*) FROM pets WHERE age > 5"] * 3)


@pytest.fixture
def evaluate(tmp_path, pets, model_server):
    """evaluate(*flags) runs `sql-env eval` on `pets` with `model_server`, into `evaluate.out`."""

    def run(*flags):
        where = ["--data", pets, "--out", run.out, "--concurrency", 1]
        where += (
            [] if any(str(flag).startswith("--split") for flag in flags) else ["--split", "own"]
        )
        who = ["--policy", "endpoint", "--base-url", model_server.url, "--model", "m"]
        words = ["eval", *where, *who, "--retries", 0, "--json", *flags]
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    run.out = tmp_path / "run.jsonl"
    return run
