"""`sql-env report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli.options import ForceOption
from sql_env.cli.terminal import progress_bar
from sql_env.errors import UsageError

if TYPE_CHECKING:
    from sql_env.agents.evaluation.gold_notes import NotedRun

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
    from sql_env.agents.evaluation.gold_notes import NotedRun
    from sql_env.agents.evaluation.html_report import report_html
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
    from sql_env.agents.evaluation.gold_notes import with_gold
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
