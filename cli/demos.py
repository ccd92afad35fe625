"""`sql-env demos`."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from sql_env.cli.episode_flags import EpisodeFlags, plays_episodes
from sql_env.cli.options import (
    DataOption,
    DifficultyOption,
    ForceOption,
)
from sql_env.cli.terminal import progress_bar
from sql_env.errors import UsageError


@plays_episodes(without=["mode"])
def demos(
    flags: EpisodeFlags,
    split: Annotated[
        list[str],
        typer.Option(
            metavar="NAME",
            help="The split whose tasks are played. May be repeated. See `sql-env data list`.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON Lines file to write.")] = Path(
        "demos.jsonl"
    ),
    data: DataOption = None,
    difficulty: DifficultyOption = None,
    db_id: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use only the tasks on this database.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, metavar="N", help="Write at most N demonstrations."),
    ] = None,
    system_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system prompt to use in place of ours.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Write demonstration episodes as chat JSON Lines, for a supervised warm start.

    They are built from the gold queries, so never evaluate on a split that you demonstrate.
    """
    from sql_env.datatools.demos import FORMAT_VERSION, Demonstrator
    from sql_env.datatools.output import new_file, write_json_lines
    from sql_env.models import ResetOptions
    from sql_env.server.engines.render import counted
    from sql_env.server.host.validation import validated

    out, sources = out.expanduser(), [path.expanduser() for path in data or ()]
    options = validated(ResetOptions, flags.options().for_reset())
    demonstrator = Demonstrator(data, system_prompt, options, flags.styles)
    tasks = demonstrator.catalogue.select(dict.fromkeys(split), difficulty, db_id)
    left_out = []

    def played() -> Iterator[dict[str, object]]:
        for task in tasks:
            if demo := demonstrator.play(task):
                fields = {name: value for name, value in asdict(demo).items() if value is not None}
                yield {"version": FORMAT_VERSION, **fields}
            else:
                left_out.append(task.id)
            bar.advance()

    with (
        new_file(out, force=force, suffix=".jsonl", sources=sources) as draft,
        progress_bar("Playing tasks", min(len(tasks), limit or len(tasks))) as bar,
    ):
        count = write_json_lines(draft, islice(played(), limit))
        if not count:
            raise UsageError("No matching task has a gold query that earns full marks")
    typer.echo(f"Wrote {counted(count, 'demonstration')} to {out}")
    if left_out:
        typer.echo(
            f"Left out {len(left_out)} whose gold query is unsound or misses full marks: "
            + ", ".join(left_out[:5])
            + ", ..." * (len(left_out) > 5),
            err=True,
        )
