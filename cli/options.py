"""Options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.vocabulary import Difficulty, EngineName

if TYPE_CHECKING:
    from sql_env.agents.connect import Target


def _or_from_environment(paths: list[Path] | None) -> list[Path]:
    # Typer's own `envvar` would read the empty entry in "a:" as the current folder.
    entries = os.environ.get("SQL_ENV_DATA", "").split(os.pathsep)
    return paths or [Path(entry) for entry in entries if entry]


DataOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        callback=_or_from_environment,
        metavar="PATH",
        # The loader names a path's problem better than a check here could.
        readable=False,
        help="A Spider or BIRD folder, or a task file. May be repeated. Default: SQL_ENV_DATA.",
    ),
]
"""Declare as `data: DataOption = None`, and pass on as `load_catalogue(data or ())`."""

EngineOption = Annotated[
    EngineName | None,
    typer.Option(help="Where SQL runs. Default: SQL_ENV_ENGINE, or else each task's own."),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace what is already there.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

TaskOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Start with this task, such as ecommerce/1.")
]
DrawSplitOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Draw tasks from this split, such as school.")
]
DifficultyOption = Annotated[
    Difficulty | None, typer.Option(help="Take only the tasks of this difficulty.")
]
SeedOption = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The same seed draws the same tasks.")
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Play on this SQLEnv server, not in this process. Its key goes in SQL_ENV_API_KEY.",
    ),
]


def target_of(
    url: str | None, data: list[Path] | None, styles: list[Path] | None = None
) -> "Target":
    """Where --url, --data and --style say that episodes are played."""
    from sql_env.agents.connect import Target

    if url and data == _or_from_environment(None):
        data = None  # SQL_ENV_DATA may be set for the very server that the URL names.
    # A Ray worker has another working directory.
    paths = [path.expanduser().absolute() for path in data or ()]
    return Target(url, os.getenv("SQL_ENV_API_KEY"), paths, styles=styles)
