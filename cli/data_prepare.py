"""`sql-env data prepare`."""

import time
from typing import Annotated

import typer

from sql_env.cli.options import DataOption, EngineOption
from sql_env.cli.terminal import progress_bar

_NEARLY_FULL = 0.6
_NOT_KEPT = (
    "The disk is full, a query ran out of time (SQL_ENV_CPU_SECONDS), "
    "or a result is too large for the store (SQL_ENV_STORE_BYTES)."
)


def data_prepare(
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A split to prepare, instead of all. May be repeated."),
    ] = None,
    data: DataOption = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many processes work. Default: one a core."),
    ] = None,
    engine: EngineOption = None,
) -> None:
    """Make tasks' hidden variants ahead of time, so that each one's first episode is fast.

    They are kept under SQL_ENV_CACHE. If it is stopped, the next run goes on from there.
    """
    from rich.filesize import decimal

    from sql_env.datatools.filling import fill_store, writable_store
    from sql_env.server.episode.resources import load_resources, settings_for

    started = time.monotonic()
    resources = load_resources(settings_for(data))
    catalogue = resources.catalogue
    names = split or [name for name, tasks in catalogue.splits.items() if tasks]
    tasks = catalogue.select(dict.fromkeys(names))
    store = writable_store(resources.prepared)

    with progress_bar("Preparing", len(tasks)) as bar:
        engine = engine or resources.settings.engine
        tally = fill_store(resources.prepared, tasks, jobs, bar.advance, engine)

    size, seconds = store.size(), time.monotonic() - started
    typer.echo(
        f"Prepared {tally.pop('ready', 0):,} of {len(tasks):,} tasks in {seconds:.0f} s. "
        f"{store.folder} holds {decimal(size)}."
    )
    if count := tally.pop("gold fails", 0):
        typer.echo(f"{count:,} left out, as the gold query fails. `sql-env data check` says why.")
    if size > _NEARLY_FULL * store.capacity:
        typer.echo(
            f"Warning: the store may hold {decimal(store.capacity)}, and drops what was used "
            "longest ago. Raise SQL_ENV_STORE_BYTES to be sure that it keeps every task.",
            err=True,
        )
    for fate, count in tally.items():
        cause = _NOT_KEPT if fate == "not kept" else fate
        typer.echo(f"Error: {count:,} left out. {cause}", err=True)
    if tally:
        raise typer.Exit(1)
