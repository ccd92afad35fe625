"""`sql-env data export`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from sql_env.cli import options, selecting
from sql_env.cli.episode_flags import EpisodeFlags, plays_episodes


@plays_episodes()
def data_export(
    flags: EpisodeFlags,
    split: selecting.SplitsOption = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The Parquet file to write.")] = Path(
        "train.parquet"
    ),
    data: options.DataOption = None,
    difficulty: options.DifficultyOption = None,
    db_id: selecting.DbIdOption = None,
    run: selecting.RunOption = None,
    min_pass_rate: selecting.MinPassRateOption = None,
    max_pass_rate: selecting.MaxPassRateOption = None,
    limit: selecting.LimitOption = None,
    seed: selecting.ShuffleOption = None,
    quick: selecting.QuickOption = False,
    force: options.ForceOption = False,
) -> None:
    """Write tasks as the Parquet file that verl and SkyRL train on. It holds no gold query."""
    from sql_env.agents.evaluation.records import EpisodeOptions
    from sql_env.datatools.export import require_pyarrow, trainer_rows, write_parquet
    from sql_env.datatools.output import new_file
    from sql_env.datatools.selection import Criteria, Selection
    from sql_env.server.episode.resources import load_resources, settings_for

    require_pyarrow()
    out, defaults = out.expanduser(), asdict(EpisodeOptions())
    resources = load_resources(settings_for(data, flags.styles))
    # The prompts name the engine of this shell's settings, which the trainer's may not share.
    played = replace(flags.options(), engine=flags.engine or resources.settings.engine)
    chosen = {k: v for k, v in asdict(played).items() if v != defaults[k]}
    criteria = Criteria(
        split or (), difficulty, db_id, run, min_pass_rate, max_pass_rate, limit, seed, quick
    )
    selection = Selection(resources, replace(criteria, engine=flags.engine, now=flags.now))
    with (
        selecting.reported(selection, out) as tasks,
        new_file(out, force=force, suffix=".parquet", sources=selection.sources) as draft,
    ):
        write_parquet(draft, trainer_rows(resources, tasks, chosen))
