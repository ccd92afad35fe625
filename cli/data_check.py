"""`sql-env data check`."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from sql_env.cli.options import DataOption, EngineOption, JsonOption
from sql_env.cli.terminal import progress_bar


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
) -> None:
    """Find gold queries that fail, return nothing or are ambiguous."""
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.kinds import kind_of

    resources = load_resources(settings_for(data))
    catalogue = resources.catalogue
    names = split or [name for name, tasks in catalogue.splits.items() if tasks]
    tasks = catalogue.select(dict.fromkeys(names))

    faulty = {}
    with progress_bar("Checking", len(tasks)) as bar:
        for task in tasks:
            if findings := kind_of(resources.prepared, resources.on_engine(task, engine)).audit():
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
            for meant in dict.fromkeys(finding.meant for finding in findings if finding.meant):
                typer.echo(f"{task_id}  is wrong, and never drawn. It means: {meant}")
        typer.echo(
            f"Checked {len(tasks)} tasks: {len(faulty)} with a fault, {undrawn} never drawn."
        )
        for fault, count in counts.most_common():
            typer.echo(f"{count:>7}  {fault}")
    if strict and faulty:
        raise typer.Exit(1)
