"""`sql-env data list`, `fetch`, `check` and `prepare`."""

import json
import time
from collections import Counter
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli.options import AgainstOption, DataOption, EngineOption, ForceOption, JsonOption
from sql_env.cli.terminal import console, progress_bar
from sql_env.errors import UsageError

if TYPE_CHECKING:
    from sql_env.server.tasks.task import Task

_NEARLY_FULL = 0.6
_NOT_KEPT = (
    "The disk is full, a query ran out of time (SQL_ENV_CPU_SECONDS), "
    "or a result is too large for the store (SQL_ENV_STORE_BYTES)."
)


def data_list(data: DataOption = None) -> None:
    """List the splits, with their counts of tasks.

    A split is a named set of tasks. Some are built in, and each task file in --data is one more,
    named after the file: tasks.jsonl is the split `tasks`.

    \b
    Example:
      sql-env data list --data tasks.jsonl
    """
    from rich.table import Column, Table

    from sql_env.server.tasks.catalogue import load_catalogue
    from sql_env.vocabulary import DIFFICULTIES

    catalogue = load_catalogue(data or ())
    headers = ("tasks", *DIFFICULTIES, "databases", "skipped")
    table = Table(
        Column("split", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in headers),
        Column("kinds", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for split, tasks in catalogue.splits.items():
        counts = (
            len(tasks),
            *(len(catalogue.matching([split], difficulty)) for difficulty in DIFFICULTIES),
            catalogue.split(split).count_databases(),
            catalogue.size(split) - len(tasks),
        )
        kinds = catalogue.split(split).kinds
        table.add_row(split, *map(str, counts), "" if kinds == ("question",) else ", ".join(kinds))
    console().print(table)
    for split in catalogue.splits:
        for cause, count in catalogue.split(split).ungraded.items():
            typer.echo(f"{split}: skipped {count} because {cause}")
    typer.echo(f"\nBy default, tasks are picked from: {', '.join(catalogue.default_splits)}")
    if catalogue.spider_hint:
        typer.echo(catalogue.spider_hint)


def data_fetch(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The data set. Only spider can be fetched.")
    ],
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE_OR_URL", help="Use this zip, not the official one."),
    ] = None,
    sha256: Annotated[
        str | None, typer.Option(metavar="HEX", help="Refuse the zip unless it has this SHA-256.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Download the Spider data set.

    It goes into the cache folder (SQL_ENV_CACHE), where every command finds it without --data.

    \b
    Example:
      sql-env data fetch spider
    """
    from sql_env.datatools.fetch import CREDIT, fetch_spider
    from sql_env.server.files import spider_folder

    if name.lower() != "spider":
        raise UsageError(
            f"Only spider can be fetched, not {name!r}. For BIRD, download it from "
            "https://bird-bench.github.io and pass its folder with --data"
        )
    typer.echo(CREDIT + "\n")
    with progress_bar("Fetching", unit="bytes") as bar:
        installed = fetch_spider(
            source,
            sha256=sha256,
            force=force,
            on_progress=lambda stage, done, total: bar.update(done, total, stage),
        )
    if installed:
        typer.echo(f"Spider is now in {spider_folder()}. `sql-env data list` shows its splits.")
    else:
        typer.echo(f"Spider is already in {spider_folder()}. Add --force to replace it.")


def data_check(
    split: Annotated[
        list[str] | None, typer.Option(help="A split to check, instead of all. May be repeated.")
    ] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 1 if any task has a fault.")
    ] = False,
    engine: EngineOption = None,
    run: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Flag a gold as `outvoted` if most of this run file's answers agree on "
            "another result. May be repeated.",
        ),
    ] = None,
    against: AgainstOption = None,
) -> None:
    """Find faulty, repeated or leaked tasks.

    It runs each task's gold (its reference query), and reports those that are broken, ambiguous or
    likely wrong. It changes no file: `data select --drop` writes a copy without them.

    \b
    Example:
      sql-env data check --data tasks.jsonl --split tasks
    """
    from sql_env.datatools.checking import Duplicates, Leaks, outvoted, read_samples
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.kinds import kind_of

    resources = load_resources(settings_for(data))
    catalogue = resources.catalogue
    samples = read_samples(run or (), resources)
    if run and max(map(len, samples.values())) < 2:
        raise UsageError(
            "--run needs several answers to a task, to compare them. "
            "Make the run with `sql-env eval --samples 8`, or give several --run files"
        )
    others = [
        name for name, tasks in catalogue.splits.items() if tasks and name not in (against or ())
    ]
    names = split or [task.split for task in samples] or others
    tasks = catalogue.select(dict.fromkeys(names))
    leaks = Leaks(resources, against or (), names)
    # One file is often made from another, so only a repeat within a split is a fault.
    duplicates = {name: Duplicates() for name in names}

    faulty = {}
    with progress_bar("Checking", len(tasks)) as bar:
        for task in tasks:
            findings = kind_of(resources.prepared, resources.on_engine(task, engine)).audit()
            findings += outvoted(resources, task, samples.get(task, ()))
            findings += [*duplicates[task.split].of(task), *leaks.of(task)]
            if findings:
                faulty[task.id] = findings
            bar.advance()
    faults = [dict.fromkeys(finding.fault for finding in found) for found in faulty.values()]
    counts = Counter(fault for found in faults for fault in found)
    undrawn = sum(any(each.keeps_from_draws for each in found) for found in faulty.values())

    if as_json:
        details = {task_id: list(map(asdict, found)) for task_id, found in faulty.items()}
        report = {"checked": len(tasks), "never_drawn": undrawn, "counts": counts, "tasks": details}
        typer.echo(json.dumps(report, indent=2))
    else:
        for task_id, findings in faulty.items():
            for finding in findings:
                typer.echo(f"{task_id}  {finding.fault}: {finding.message}")
                if finding.rival:
                    _show_rivals(catalogue.get(task_id), finding.rival)
            for meant in dict.fromkeys(finding.meant for finding in findings if finding.meant):
                typer.echo(f"{task_id}  is wrong, and never sampled. It means: {meant}")
        typer.echo(
            f"Checked {len(tasks)} tasks: {len(faulty)} with a fault, {undrawn} never sampled."
        )
        for fault, count in counts.most_common():
            typer.echo(f"{count:>7}  {fault}")
    if strict and faulty:
        raise typer.Exit(1)


def _show_rivals(task: "Task", rival: str) -> None:
    asked = ((("Asked", turn.question), ("Gold", turn.gold)) for turn in task.turns())
    for label, text in (*chain(*asked), ("Rival", rival)):
        typer.echo(f"    {label + ':':<7}{' '.join(text.split())}")


def data_prepare(
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A split to prepare, instead of all. May be repeated."),
    ] = None,
    data: DataOption = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Worker processes. Default: one per core."),
    ] = None,
    engine: EngineOption = None,
) -> None:
    """Prepare tasks, so that their first episodes are fast.

    Grading needs each task's gold result and hidden databases, which are otherwise made on first
    use. They are stored under SQL_ENV_CACHE. An interrupted run continues where it stopped.

    \b
    Example:
      sql-env data prepare --split ecommerce
    """
    from rich.filesize import decimal

    from sql_env.datatools.prepare import fill_store, writable_store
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
