import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "sql_env.cli.main", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "data" in result.stdout
    heavy = {"openenv", "transformers", "sqlalchemy", "sqlglot", "numpy", "httpx", "pydantic"}
    assert not imported & heavy


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["list", "--data", "[/red]:smile:"], 1, "[/red]:smile: does not exist"),
        (["fetch", "bird"], 2, "Only spider can be fetched"),
        (["fetch", "spider", "--from", "typo.zip"], 1, "typo.zip: No such file or directory"),
    ],
)
def test_a_users_mistake_is_one_plain_line(arguments, status, message):
    result = CliRunner().invoke(app, ["data", *arguments])
    assert result.exit_code == status
    assert result.stderr.startswith(f"Error: {message}") and result.stderr.count("\n") == 1
