"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DataOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        envvar="SQL_ENV_DATA",
        metavar="PATH",
        # The loader names a path's problem better than a check here could.
        readable=False,
        help="A Spider or BIRD folder, or a task file. May be repeated.",
    ),
]
"""Declare as `data: DataOption = None`, and pass on as `load_catalogue(data or ())`."""

ForceOption = Annotated[bool, typer.Option("--force", help="Replace what is already there.")]
