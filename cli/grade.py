"""The commands that judge finished answers: `grade`, `explain` and `report`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli.options import (
    DataOption,
    EngineOption,
    ForceOption,
    JsonOption,
    episode_options,
)
from sql_env.cli.terminal import console, progress_bar
from sql_env.errors import UsageError
from sql_env.vocabulary import DIFFICULTIES, RULES

if TYPE_CHECKING:
    from sql_env.agents.evaluation.html_report import NotedRun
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
    from sql_env.datatools.answers import read_answers
    from sql_env.datatools.predictions import Tally
    from sql_env.server import explanation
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


def explain(
    context: typer.Context,
    task_id: Annotated[str, typer.Argument(metavar="TASK", help="Its id, such as ecommerce/1.")],
    sql: Annotated[
        str,
        typer.Argument(metavar="SQL", help="The SQL, or a model's whole reply. - reads stdin."),
    ],
    turn: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Which question of a dialogue it answers, from 1."),
    ] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say why an answer is wrong, with the gold and the rows that show it."""
    from sql_env.server import explanation
    from sql_env.server.actions.reading import typed_command
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.files import without_surrogates

    resources = load_resources(settings_for(data))
    task = resources.catalogue.get(f"ecommerce/{task_id}" if task_id.isdigit() else task_id)
    shared, _ = episode_options(context)
    task = resources.on_engine(task, shared.engine, shared.now)
    turns, position = task.turns(), (turn or 1) - 1
    if turn is None and len(turns) > 1:
        raise UsageError(
            f"{task.id} is a dialogue. Say which question this answers: --turn 1 to {len(turns)}"
        )
    if position >= len(turns):
        raise UsageError(f"{task.id} has no turn {turn}. Its last is {len(turns)}")
    reply = _from_stdin() if sql == "-" else without_surrogates(sql)
    if not reply.strip():
        raise UsageError("The answer is empty. Give a query, in quotes")
    query = typed_command("answer", reply.strip()).argument
    found = explanation.explain(resources.prepared, turns[position], query, shared)
    text = explanation.findings_text(task, query, found, position)
    if as_json:
        text = json.dumps({"task_id": task.id, **asdict(found), "explanation": text}, indent=2)
    typer.echo(text)


def _from_stdin() -> str:
    from sql_env.server.files import guess_encoding

    data = sys.stdin.buffer.read()
    return data.decode(guess_encoding(data), errors="replace").replace("\r\n", "\n")


_DEFAULT = Path("report.html")


def report(
    run_file: Annotated[Path, typer.Argument(metavar="RUN", help="A file from `sql-env eval`.")],
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A second run, to compare with it.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML page to write.")] = _DEFAULT,
    # SQL_ENV_DATA alone must not put golds in a page, so this is not the shared option.
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            readable=False,
            help="The run's tasks, to show each gold and why an answer fails. May be repeated.",
        ),
    ] = None,
    gold: Annotated[
        bool,
        typer.Option("--gold", help="As --data, for built-in or fetched tasks and SQL_ENV_DATA."),
    ] = False,
    force: ForceOption = False,
) -> None:
    """Write a run, or a comparison of two, as one HTML page with charts and episodes."""
    from sql_env.agents.evaluation.comparison import compare
    from sql_env.agents.evaluation.html_report import NotedRun, report_html
    from sql_env.agents.evaluation.run_file import read_run
    from sql_env.agents.evaluation.text_report import comparison_text, summary_text

    paths, out = [path.expanduser() for path in (run_file, other) if path], out.expanduser()
    runs = [NotedRun(read_run(path), name) for path, name in zip(paths, _names(paths), strict=True)]
    _check_replaceable(out, paths, force)
    comparison = compare(runs[0].run, runs[1].run) if other else None
    if data or gold:
        runs = _with_gold(runs, data)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(report_html(runs, comparison), "utf-8", errors="replace")
    if comparison:
        sides = [(f"{r.run.title} ({r.name})", r.run.summary(comparison.rule)) for r in runs]
        typer.echo(comparison_text(comparison, sides))
    else:
        typer.echo(summary_text(runs[0].run.title, runs[0].run.summary()))
    typer.echo(f"Wrote {out}", err=True)


def _names(paths: list[Path]) -> list[str]:
    """A page may be passed on, so it names a run's folder only to tell it from the other's."""
    names = [path.name for path in paths]
    if len(set(names)) == len(names):
        return names
    return [f"{path.resolve().parent.name}/{path.name}" for path in paths]


def _check_replaceable(out: Path, runs: list[Path], force: bool) -> None:
    from sql_env.agents.evaluation.html_report import OPENING

    if not out.is_file():
        return
    if any(map(out.samefile, runs)):
        raise UsageError(f"{out} is the run itself. Choose another --out")
    with out.open("rb") as existing:
        if not force and existing.read(len(OPENING)) not in (b"", OPENING.encode()):
            raise UsageError(f"{out} exists and is not a report. Replace it with --force")


def _with_gold(runs: list["NotedRun"], data: list[Path] | None) -> list["NotedRun"]:
    from sql_env.agents.evaluation.html_report import with_gold
    from sql_env.server.episode.resources import load_resources, settings_for

    resources = load_resources(settings_for(data or None))
    with progress_bar("Explaining", sum(len(noted.run.episodes) for noted in runs)) as bar:
        runs = with_gold(runs, resources, bar.advance)
    doubts = {key[0] for noted in runs for key, note in noted.notes.items() if note.caution}
    if doubts:
        typer.echo(
            f"Tasks that are missing, or have changed since the run: {len(doubts)}. "
            "The run's own `sql-env eval` command grades it again",
            err=True,
        )
    return runs
