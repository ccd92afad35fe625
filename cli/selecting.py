"""What the commands that choose tasks share: their options, and their report."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli.terminal import progress_bar

if TYPE_CHECKING:
    from sql_env.datatools.selection import Selection
    from sql_env.server.tasks.task import Task

SplitsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=WEIGHT]",
        help="A split to take. May be repeated. With weights, they are mixed in that ratio.",
    ),
]
DbIdOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Take only the tasks on this database.")
]
RunOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Take tasks by their pass rate in this `sql-env eval` run."),
]
MinPassRateOption = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="R", help="The lowest rate to keep. Default: any above 0."),
]
MaxPassRateOption = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="R", help="The highest rate to keep. Default: any below 1."),
]
LimitOption = Annotated[
    int | None, typer.Option(min=1, max=10**9, metavar="N", help="Take at most N tasks.")
]
ShuffleOption = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Shuffle with this seed, so that --limit is a sample."),
]
QuickOption = Annotated[
    bool,
    typer.Option(
        "--quick",
        help="Check only that each gold runs. This keeps golds that the audit finds wrong.",
    ),
]


@contextmanager
def reported(selection: "Selection", out: Path) -> Iterator[Iterator["Task"]]:
    """Yield the tasks under a progress bar. Once they are written, say what was."""
    from sql_env.server.engines.render import counted

    splits: Counter[str] = Counter()

    def tasks() -> Iterator["Task"]:
        for task in selection:
            splits[task.split] += 1
            bar.advance()
            yield task

    with progress_bar("Writing tasks", selection.most) as bar:
        yield tasks()
    by_split = ", ".join(f"{count} of {split}" for split, count in splits.items())
    typer.echo(f"Wrote {counted(splits.total(), 'task')} to {out}: {by_split}")
    if left_out := selection.why_left_out():
        typer.echo(left_out, err=True)
