"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer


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

ForceOption = Annotated[bool, typer.Option("--force", help="Replace what is already there.")]

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
