import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.server.app import _parser


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


COMMANDS = dict(commands(get_command(app)))


def example_in(usage):
    return usage.partition("Example:\n")[2].splitlines()[0].strip()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_explains_each_flag_and_has_an_example_that_parses(name):
    example = example_in(CliRunner().invoke(app, [*name.split(), "--help"]).stdout)
    assert example.startswith(f"sql-env {name} ")
    COMMANDS[name].make_context(name, shlex.split(example.removeprefix(f"sql-env {name} ")))
    assert not [flag.name for flag in COMMANDS[name].params if not flag.help]


@pytest.mark.parametrize(("group", "first"), [([], "data"), (["data"], "import")])
def test_commands_are_listed_in_the_order_of_use_with_whole_summaries(group, first):
    usage = CliRunner().invoke(app, [*group, "--help"], terminal_width=78).stdout
    listed = usage.partition("Commands:")[2]
    assert listed.split()[0] == first and "..." not in listed


def test_the_servers_example_parses():
    assert _parser().parse_args(example_in(_parser().format_help()).split()[1:]).data


def test_inference_help_plays_nothing(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "inference.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert "Example:" in result.stdout and not list(tmp_path.iterdir())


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
