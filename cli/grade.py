"""The commands that judge finished answers: `grade`, `explain` and `report`."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
from sql_env.vocabulary import RULES, Rule

if TYPE_CHECKING:
    from sql_env.agents.evaluation.html_report import NotedRun
    from sql_env.agents.runs.records import EpisodeRecord
    from sql_env.agents.runs.summary import Rate

_REPORT = Path("report.html")


def grade(
    predictions: Annotated[
        Path,
        typer.Argument(
            help="A file with one query per line, BIRD's predictions JSON, JSON Lines, or a "
            "folder of <id>.sql files."
        ),
    ],
    split: Annotated[str, typer.Option(help="The split that the file answers.")] = "spider-dev",
    data: DataOption = None,
    as_json: JsonOption = False,
    explain: Annotated[
        int | None,
        typer.Option(metavar="N", help="Show why the answer at position N, from 0, fails."),
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="In JSON records, the field that holds the SQL. Default: detected."
        ),
    ] = None,
    engine: EngineOption = None,
) -> None:
    """Grade a file of SQL answers, with no episodes.

    It reports accuracy under three verifiers: robust, which also runs each answer on hidden
    databases, and spider and bird, which compare results as those benchmarks do. Give one answer
    for each task, in the split's order, or give each its task_id.

    \b
    Example:
      sql-env grade answers.sql --data tasks.jsonl --split tasks
    """
    from sql_env.datatools.answers import grade_answers, read_answers
    from sql_env.server import explanation
    from sql_env.server.engines.result import QueryError
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.kinds import kind_of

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

    tasks, graded, ungradable = catalogue.select(split), {}, []
    with progress_bar("Grading", len(tasks)) as bar:
        for task in tasks:
            bar.advance()
            kind = kind_of(prepared, resources.on_engine(task, engine))
            try:
                kind.check()
            except QueryError:
                continue
            if kind.is_playable():
                graded[task.index] = grade_answers(kind, answers[task.index])
            else:
                ungradable.append(task.index)
    failed = _failed(graded)
    figures = {"split": split, "skipped": len(answers) - len(graded), **_accuracy(graded)}
    figures |= {
        "lucky": [position for position, episode in graded.items() if _is_lucky(episode)],
        "ungradable": ungradable,
        "did_not_run": sorted({position for some in failed.values() for position in some}),
        "commonest_error": max(failed, key=lambda error: len(failed[error]), default=None),
    }
    if as_json:
        typer.echo(json.dumps(figures, indent=2))
    else:
        _print(figures, failed, has_faulty=any(task.faulty_query for task in tasks))


def _is_lucky(episode: "EpisodeRecord") -> bool:
    return any(turn.miss == "hidden_data" for turn in episode.each_turn())


def _failed(graded: Mapping[int, "EpisodeRecord"]) -> dict[str, list[int]]:
    """Group the positions of the answers that did not run by their error."""
    failed = defaultdict(list)
    for position, episode in graded.items():
        for turn in episode.each_turn():
            if turn.answer_error:
                failed[turn.answer_error.message].append(position)
    return failed


def _accuracy(graded: Mapping[int, "EpisodeRecord"]) -> dict[str, Any]:
    """Give the evaluation's rates as counts, by difficulty and by a dialogue's turn."""
    from sql_env.agents.runs.summary import summarize
    from sql_env.options import EpisodeOptions

    summary = summarize(graded.values(), EpisodeOptions(), len(graded))
    figures = {"graded": summary.graded, "rules": _counts(summary.by_difficulty, "tasks")}
    if summary.by_turn:
        figures["question_match"] = _counts(summary.by_turn, "turns")
    return figures


def _counts(groups: Mapping[Any, Mapping[Rule, "Rate"]], unit: str) -> dict[Rule, Any]:
    """Count each group's right answers under each rule, and add them up under "all"."""

    def count(rates: list["Rate"]) -> dict[str, float]:
        total = sum(rate.tasks for rate in rates)
        correct = sum(round(rate.value * rate.tasks) for rate in rates)
        return {unit: total, "correct": correct, "accuracy": correct / total}

    rows = {str(name): [rates] for name, rates in groups.items()} | {"all": [*groups.values()]}
    return {
        rule: {name: count([rates[rule] for rates in some]) for name, some in rows.items() if some}
        for rule in RULES
    }


def _print_table(counts: Mapping[Rule, Any], grouping: str, unit: str) -> None:
    from rich.table import Column, Table

    headers = (Column(name, justify="right") for name in (unit, *RULES))
    table = Table(grouping, *headers, box=None, pad_edge=False)
    for group in counts[RULES[0]]:
        cells = [counts[rule][group] for rule in RULES]
        passes = (f"{cell['correct']} ({cell['accuracy']:.1%})" for cell in cells)
        table.add_row(group, str(cells[0][unit]), *passes)
    console().print(table)


def _print(
    figures: Mapping[str, Any], failed: Mapping[str, list[int]], *, has_faulty: bool
) -> None:
    if "question_match" in figures:
        typer.echo("Question match:")
        _print_table(figures["question_match"], "turn", "turns")
        typer.echo("\nInteraction match, which needs every turn of a dialogue:")
    _print_table(figures["rules"], "difficulty", "tasks")
    ungradable = len(figures["ungradable"])
    if unusable := figures["skipped"] - ungradable:
        typer.echo(f"\nNot graded, for a missing database or a gold that does not run: {unusable}")
    if ungradable:
        also = ", or a faulty query that is right" if has_faulty else ""
        typer.echo(
            f"\nNot graded, for a gold that is random or is always empty{also}: "
            f"{ungradable}. `sql-env data check` lists them"
        )
    if error := figures["commonest_error"]:
        positions, count = failed[error], sum(map(len, failed.values()))
        # As a literal, it shows what cannot be seen, such as a no-break space.
        typer.echo(
            f"\nDid not run: {count}. The commonest error ({len(positions)}) is "
            f"{error[:200]!r}. See one with --explain {positions[0]}"
        )
    if lucky := figures["lucky"]:
        typer.echo(
            f"\nRight on the real database only: {len(lucky)}. See one with --explain {lucky[0]}"
        )


def explain(
    context: typer.Context,
    task_id: Annotated[
        str, typer.Argument(metavar="TASK", help="The task's id, such as ecommerce/1.")
    ],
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
    """Show why an answer to a task is wrong.

    It prints the task's gold (its reference query), and the rows on which the two differ.

    \b
    Example:
      sql-env explain ecommerce/1 "SELECT count(*) FROM orders"
    """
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


def report(
    run_file: Annotated[
        Path, typer.Argument(metavar="RUN", help="A file from `sql-env eval`, or from a trainer.")
    ],
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A second run, to compare with it.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML page to write.")] = _REPORT,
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
        typer.Option(
            "--gold",
            help="Show each gold and why an answer fails, using the tasks that are built in, "
            "fetched or in SQL_ENV_DATA.",
        ),
    ] = False,
    force: ForceOption = False,
) -> None:
    """Show a run, or compare two, as an HTML page.

    The page is one file, with charts and episodes. It holds no gold query unless you give --gold or
    --data.

    \b
    Example:
      sql-env report run.jsonl --gold --out report.html
    """
    from sql_env.agents.evaluation.comparison import compare
    from sql_env.agents.evaluation.course import course_text
    from sql_env.agents.evaluation.html_report import NotedRun, judged_by, report_html
    from sql_env.agents.evaluation.text_report import comparison_text, summary_text
    from sql_env.agents.runs.run_file import read_run

    paths, out = [path.expanduser() for path in (run_file, other) if path], out.expanduser()
    stored = list(map(read_run, paths))
    rule = stored[0].config.options.verifier
    runs = [NotedRun(judged_by(r, rule), n) for r, n in zip(stored, _names(paths), strict=True)]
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
        typer.echo(
            summary_text(runs[0].run.title, runs[0].run.summary()) + course_text(runs[0].run)
        )
    typer.echo(f"Wrote {out}", err=True)


def _names(paths: list[Path]) -> list[str]:
    """Name the runs. A page may be passed on, so it shows a folder only to tell two apart."""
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
    from sql_env.agents.evaluation.course import shown
    from sql_env.agents.evaluation.html_report import with_gold
    from sql_env.server.episode.resources import load_resources, settings_for

    resources = load_resources(settings_for(data or None))
    with progress_bar("Explaining", sum(len(shown(noted.run).episodes) for noted in runs)) as bar:
        runs = with_gold(runs, resources, bar.advance)
    doubts = {key[0] for noted in runs for key, note in noted.notes.items() if note.caution}
    if doubts:
        typer.echo(
            f"Tasks that are missing, or have changed since the run: {len(doubts)}. "
            "The run's own `sql-env eval` command grades it again",
            err=True,
        )
    return runs
