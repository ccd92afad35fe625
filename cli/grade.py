"""`sql-env grade`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli.options import DataOption, EngineOption, JsonOption
from sql_env.cli.terminal import console, progress_bar
from sql_env.vocabulary import DIFFICULTIES, RULES

if TYPE_CHECKING:
    from sql_env.datatools.predictions import Counts, Tally


def grade(
    predictions: Annotated[
        Path, typer.Argument(help="An answer a line, BIRD's prediction file, or JSON Lines.")
    ],
    split: Annotated[str, typer.Option(help="The split that the file answers.")] = "spider-dev",
    data: DataOption = None,
    as_json: JsonOption = False,
    explain: Annotated[
        int | None,
        typer.Option(metavar="N", help="Show why the answer at position N, from 0, fails."),
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field of a record that is its answer.")
    ] = None,
    engine: EngineOption = None,
) -> None:
    """Grade a file of answers under the robust, spider and bird rules."""
    from sql_env.datatools import explanation
    from sql_env.datatools.answer_file import read_answers
    from sql_env.datatools.predictions import Tally
    from sql_env.server.episode.resources import load_resources, settings_for

    resources = load_resources(settings_for(data))
    catalogue, prepared = resources.catalogue, resources.prepared
    answers = read_answers(predictions, catalogue.split(split), field)
    if explain is not None:
        task = resources.on_engine(catalogue.at(split, explain), engine)
        turns = enumerate(zip(task.turns(), answers[task.index], strict=True))
        text = "\n\n".join(
            explanation.findings_text(task, sql, explanation.explain(prepared, turn, sql), number)
            for number, (turn, sql) in turns
        )
        typer.echo(json.dumps({"task_id": task.id, "explanation": text}) if as_json else text)
        return

    tally, tasks = Tally(), catalogue.select(split)
    with progress_bar("Grading", len(tasks)) as bar:
        for task in tasks:
            tally.add(prepared, resources.on_engine(task, engine), answers[task.index])
            bar.advance()
    skipped = len(answers) - tally.tasks.graded["all"]
    if as_json:
        typer.echo(json.dumps({"split": split, "skipped": skipped, **_figures(tally)}, indent=2))
    else:
        _print(tally, skipped, has_faulty=any(task.faulty_query for task in tasks))


def _groups(counts: "Counts") -> list[str]:
    turns = filter(str.isdigit, counts.graded)
    return [group for group in (*DIFFICULTIES, *turns, "all") if counts.graded[group]]


def _rates(counts: "Counts", unit: str) -> dict[str, object]:
    return {
        rule: {
            group: {
                unit: counts.graded[group],
                "correct": counts.correct[rule][group],
                "accuracy": counts.correct[rule][group] / counts.graded[group],
            }
            for group in _groups(counts)
        }
        for rule in RULES
    }


def _figures(tally: "Tally") -> dict[str, object]:
    return {
        "graded": tally.tasks.graded["all"],
        "rules": _rates(tally.tasks, "tasks"),
        **({"question_match": _rates(tally.turns, "turns")} if tally.turns.graded else {}),
        "lucky": tally.lucky,
        "ungradable": tally.ungradable,
        "did_not_run": tally.did_not_run,
        "commonest_error": tally.commonest_error,
    }


def _print_table(counts: "Counts", grouping: str, unit: str) -> None:
    from rich.table import Column, Table

    headers = (Column(name, justify="right") for name in (unit, *RULES))
    table = Table(grouping, *headers, box=None, pad_edge=False)
    for group in _groups(counts):
        count = counts.graded[group]
        passes = (counts.correct[rule][group] for rule in RULES)
        table.add_row(group, str(count), *(f"{n} ({n / count:.1%})" for n in passes))
    console().print(table)


def _print(tally: "Tally", skipped: int, *, has_faulty: bool) -> None:
    if tally.turns.graded:
        typer.echo("Question match:")
        _print_table(tally.turns, "turn", "turns")
        typer.echo("\nInteraction match, which needs every turn of a dialogue:")
    _print_table(tally.tasks, "difficulty", "tasks")
    if unusable := skipped - len(tally.ungradable):
        typer.echo(f"\nNot graded, for a missing database or a gold that does not run: {unusable}")
    if tally.ungradable:
        also = ", or a faulty query that is right" if has_faulty else ""
        typer.echo(
            f"\nNot graded, for a gold that is random or is always empty{also}: "
            f"{len(tally.ungradable)}. `sql-env data check` lists them"
        )
    if error := tally.commonest_error:
        positions, count = tally.failed[error], sum(map(len, tally.failed.values()))
        # As a literal, it shows what cannot be seen, such as a no-break space.
        typer.echo(
            f"\nDid not run: {count}. The commonest error ({len(positions)}) is "
            f"{error[:200]!r}. See one with --explain {positions[0]}"
        )
    if tally.lucky:
        typer.echo(
            f"\nRight on the real database only: {len(tally.lucky)}."
            f" See one with --explain {tally.lucky[0]}"
        )
