"""A newcomer finds words for every option and every public class."""

import ast
import tomllib
from pathlib import Path

from typer.main import get_command

from sql_env.cli.main import app
from sql_env.options import ResetOptions
from sql_env.server.app import _parser as server_parser

ROOT = Path(__file__).resolve().parent.parent


def parameters(command):
    yield from ((command.name, parameter) for parameter in command.params)
    for subcommand in getattr(command, "commands", {}).values():
        yield from parameters(subcommand)


def test_every_option_and_argument_has_a_sentence_of_help():
    found = list(parameters(get_command(app)))
    found += [("server", action) for action in server_parser()._actions]
    assert {"eval", "fetch", "server"} <= {command for command, _ in found}
    texts = [(command, parameter.help or "") for command, parameter in found]
    assert not [(command, text) for command, text in texts if len(text.split()) < 3]


def test_every_public_class_has_a_docstring():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    classes = {
        f"{path.relative_to(ROOT)}: {node.name}": ast.get_docstring(node)
        for package in packages
        for path in ROOT.joinpath(*package.split(".")[1:]).glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    }
    assert "models.py: SQLAction" in classes
    assert not [name for name, docstring in classes.items() if not docstring]


def test_every_reset_option_has_a_description():
    assert not [name for name, field in ResetOptions.model_fields.items() if not field.description]
