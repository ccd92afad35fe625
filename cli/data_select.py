"""`sql-env data select`."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli import options, selecting
from sql_env.errors import UsageError

if TYPE_CHECKING:
    from sql_env.server.tasks.task import DatabaseRef


def data_select(
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The task file to write. Its stem names the new split."),
    ],
    run: selecting.RunOption = None,
    min_pass_rate: selecting.MinPassRateOption = None,
    max_pass_rate: selecting.MaxPassRateOption = None,
    split: selecting.SplitsOption = None,
    data: options.DataOption = None,
    difficulty: options.DifficultyOption = None,
    db_id: selecting.DbIdOption = None,
    limit: selecting.LimitOption = None,
    seed: selecting.ShuffleOption = None,
    quick: selecting.QuickOption = False,
    force: options.ForceOption = False,
) -> None:
    """Write some tasks as a new task file, such as those that a run solved only sometimes."""
    from sql_env.datatools.output import new_file
    from sql_env.datatools.selection import Criteria, Selection
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.tasks.own_fields import task_lines

    out = out.expanduser()
    criteria = Criteria(
        split or (), difficulty, db_id, run, min_pass_rate, max_pass_rate, limit, seed, quick
    )
    resources = load_resources(settings_for(data))
    selection = Selection(resources, criteria)
    db_of = partial(db_field, folder=out.parent.resolve())
    with (
        selecting.reported(selection, out) as tasks,
        new_file(out, force=force, suffix=".jsonl", sources=selection.sources) as draft,
        draft.open("wb") as file,
    ):
        file.writelines(task_lines(resources.catalogue, tasks, db_of))


def db_field(database: "DatabaseRef", folder: Path) -> str:
    """Return the `db` by which a task file in this folder finds the database."""
    from sql_env.server.tasks.databases import file_that_hides

    if isinstance(database.location, Path):
        path = database.link or database.location
        return Path(os.path.relpath(path.parent.resolve() / path.name, folder)).as_posix()
    if other := file_that_hides(database, folder):
        raise UsageError(
            f"In {folder}, these tasks would get {other} in place of the built-in {database.name}. "
            "Write them to another folder"
        )
    return database.name
