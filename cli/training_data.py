"""The commands that write data to train on: `data select`, `split`, `export` and `demos`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sql_env.cli import options
from sql_env.cli.options import (
    DataOption,
    DifficultyOption,
    ForceOption,
    episode_options,
)
from sql_env.cli.terminal import progress_bar
from sql_env.errors import UsageError

if TYPE_CHECKING:
    from sql_env.agents.runs.records import EpisodeRecord
    from sql_env.datatools.selection import Selection
    from sql_env.server.tasks.task import DatabaseRef, Task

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
    typer.Option(
        metavar="FILE",
        help="Choose tasks by their pass rate in this run file, from `sql-env eval --samples`.",
    ),
]
MinPassRateOption = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        metavar="R",
        help="With --run: the lowest pass rate to keep. Default: any above 0.",
    ),
]
MaxPassRateOption = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        metavar="R",
        help="With --run: the highest pass rate to keep. Default: any below 1.",
    ),
]
LimitOption = Annotated[
    int | None, typer.Option(min=1, max=10**9, metavar="N", help="Take at most N tasks.")
]
ShuffleOption = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Shuffle with this seed, so that --limit is a sample."),
]
DropOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FAULT",
        help="Leave out tasks for which `data check` reports this fault, such as "
        "duplicate. `all` means any fault. May be repeated.",
    ),
]
QuickOption = Annotated[
    bool,
    typer.Option(
        "--quick",
        help="Check only that each gold runs. This is much faster, but keeps some wrong golds.",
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


def data_select(
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="The task file to write. easy.jsonl becomes the split `easy`."
        ),
    ],
    run: RunOption = None,
    min_pass_rate: MinPassRateOption = None,
    max_pass_rate: MaxPassRateOption = None,
    split: SplitsOption = None,
    data: options.DataOption = None,
    difficulty: options.DifficultyOption = None,
    db_id: DbIdOption = None,
    limit: LimitOption = None,
    seed: ShuffleOption = None,
    quick: QuickOption = False,
    drop: DropOption = None,
    against: options.AgainstOption = None,
    force: options.ForceOption = False,
) -> None:
    """Copy chosen tasks into a new task file.

    Choose them by split, difficulty, database or fault. With --run, it keeps the tasks that the run
    solved only sometimes, which are those that GRPO learns from.

    \b
    Example:
      sql-env data select --split school --difficulty easy --out easy.jsonl
    """
    from sql_env.datatools.selection import Criteria, Selection
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.files import new_file
    from sql_env.server.tasks.own_fields import task_lines

    out = out.expanduser()
    criteria = Criteria(
        split or (), difficulty, db_id, run, min_pass_rate, max_pass_rate, limit, seed, quick
    )
    resources = load_resources(settings_for(data))
    selection = Selection(resources, replace(criteria, drop=drop or (), against=against or ()))
    db_of = partial(db_field, folder=out.parent.resolve())
    with (
        reported(selection, out) as tasks,
        new_file(out, force=force, suffix=".jsonl", sources=selection.sources) as draft,
        draft.open("wb") as file,
    ):
        file.writelines(task_lines(resources.catalogue, tasks, db_of))


def data_split(
    split: Annotated[
        list[str], typer.Option(metavar="NAME", help="The split to divide. May be repeated.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to write train.jsonl and test.jsonl.")
    ],
    test: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of the tasks to hold out.")
    ] = 0.2,
    by: Annotated[
        Literal["shape", "db"],
        typer.Option(
            help="What stays on one side: tasks whose gold queries are alike (shape), or all "
            "tasks of a database (db)."
        ),
    ] = "shape",
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="The same seed gives the same two sets.")
    ] = 0,
    data: DataOption = None,
    force: ForceOption = False,
) -> None:
    """Divide tasks into a training set and a test set.

    Similar tasks, such as two that differ only in a year, stay on the same side, so the test set's
    share is approximate.

    \b
    Example:
      sql-env data split --data tasks.jsonl --split tasks --out parts
    """
    from sql_env.datatools.splitting import hold_out
    from sql_env.server.engines.render import counted
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.files import new_file
    from sql_env.server.tasks.own_fields import task_lines

    if not 0 < test < 1:
        raise UsageError(f"--test is a share between 0 and 1, such as 0.2, not {test:g}")
    out = out.expanduser()
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Name a folder for train.jsonl and test.jsonl")
    resources = load_resources(settings_for(data))
    catalogue = resources.catalogue
    chosen = catalogue.select(dict.fromkeys(split))
    tasks = partial(filter, lambda task: not task.has_only_result, chosen)
    if not (count := sum(1 for _ in tasks())):
        raise UsageError("These tasks have only gold results, and splitting needs gold queries")
    sources = [catalogue.split(name).file.path for name in split]
    write = partial(new_file, force=force, sources=sources)
    with write(out / "train.jsonl") as train, write(out / "test.jsonl") as held_out:
        with progress_bar("Grouping", count) as bar:
            held = hold_out(resources.prepared, bar.through(tasks()), test, by, seed)
        lines = task_lines(catalogue, tasks(), partial(db_field, folder=out.resolve()))
        with train.open("wb") as train_file, held_out.open("wb") as test_file:
            for position, line in enumerate(lines):
                (test_file if position in held else train_file).write(line)
    typer.echo(
        f"Wrote {counted(count - len(held), 'task')} to {out / 'train.jsonl'}, and "
        f"{len(held)} ({len(held) / count:.0%}) to {out / 'test.jsonl'}"
    )
    if count < len(chosen):
        typer.echo(f"Left out: {len(chosen) - count} whose gold is only a result")


def db_field(database: "DatabaseRef", folder: Path) -> str:
    """Return the `db` by which a task file in this folder finds the database."""
    from sql_env.server.tasks.split import file_that_hides

    if isinstance(database.location, Path):
        path = database.link or database.location
        return Path(os.path.relpath(path.parent.resolve() / path.name, folder)).as_posix()
    if other := file_that_hides(database, folder):
        raise UsageError(
            f"In {folder}, these tasks would get {other} in place of the built-in {database.name}. "
            "Write them to another folder"
        )
    return database.name


def data_export(
    context: typer.Context,
    split: SplitsOption = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The Parquet file to write.")] = Path(
        "train.parquet"
    ),
    data: options.DataOption = None,
    difficulty: options.DifficultyOption = None,
    db_id: DbIdOption = None,
    run: RunOption = None,
    min_pass_rate: MinPassRateOption = None,
    max_pass_rate: MaxPassRateOption = None,
    limit: LimitOption = None,
    seed: ShuffleOption = None,
    quick: QuickOption = False,
    drop: DropOption = None,
    against: options.AgainstOption = None,
    force: options.ForceOption = False,
) -> None:
    """Write tasks as Parquet, for verl or SkyRL.

    Each row holds a task's prompt, id and episode options, but never its gold query. This needs the
    `parquet` extra.

    \b
    Example:
      sql-env data export --split school --style tags --out train.parquet
    """
    from sql_env.datatools.export import require_pyarrow, trainer_rows, write_parquet
    from sql_env.datatools.selection import Criteria, Selection
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.files import new_file

    require_pyarrow()
    shared, styles = episode_options(context)
    out = out.expanduser()
    resources = load_resources(settings_for(data, styles))
    # The prompts name the engine of this shell's settings, which the trainer's may not share.
    played = shared.model_copy(update={"engine": shared.engine or resources.settings.engine})
    criteria = Criteria(
        split or (), difficulty, db_id, run, min_pass_rate, max_pass_rate, limit, seed, quick
    )
    criteria = replace(criteria, drop=drop or (), against=against or ())
    criteria = replace(criteria, engine=shared.engine, now=shared.now, may_check_later=True)
    selection, unchecked = Selection(resources, criteria), None
    if selection.is_unchecked:
        unchecked = {"difficulty": difficulty or "", "db_id": db_id or ""}
        typer.echo("Too many tasks to check now. Training will skip the faulty ones", err=True)
    with (
        reported(selection, out) as tasks,
        new_file(out, force=force, suffix=".parquet", sources=selection.sources) as draft,
    ):
        write_parquet(draft, trainer_rows(resources, tasks, played.changed(), unchecked))


def demos(
    context: typer.Context,
    split: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The split whose tasks are used. May be repeated. See `sql-env data list`.",
        ),
    ] = None,
    run: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write this run's correct episodes, and use no gold."),
    ] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="With --run: pair right episodes with wrong, for DPO.")
    ] = False,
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
        str | None,
        typer.Option(metavar="TEXT", help="A system prompt to use in place of the style's."),
    ] = None,
    force: ForceOption = False,
) -> None:
    """Write example episodes for supervised fine-tuning.

    They are chats in JSON Lines, built from the gold queries, or taken from a run with --run. Never
    evaluate on a split that you fine-tuned on.

    \b
    Example:
      sql-env demos --split ecommerce --difficulty easy --out demos.jsonl
    """
    from sql_env.datatools.export import FORMAT_VERSION, Demonstrator
    from sql_env.errors import validated
    from sql_env.options import ResetOptions
    from sql_env.server.engines.render import counted
    from sql_env.server.files import new_file, write_json_lines

    shared, styles = episode_options(context)
    out, sources = out.expanduser(), [path.expanduser() for path in data or ()]
    if run:
        if shared.changed() or system_prompt is not None:
            raise UsageError("A run's episodes keep their own prompts: leave out the episode flags")
        wanted = partial(_is_wanted, difficulty, db_id, data)
        _reuse(run.expanduser(), split or (), wanted, pairs, limit, out, force)
        return
    if pairs:
        raise UsageError("--pairs needs --run: a run file with right and wrong episodes")
    if not split:
        raise UsageError("Name the tasks with --split, or a run file with --run")
    options = validated(ResetOptions, shared.for_reset())
    demonstrator = Demonstrator(data, system_prompt, options, styles)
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


def _is_wanted(
    difficulty: str | None, db_id: str | None, data: list[Path] | None, episode: "EpisodeRecord"
) -> bool:
    """Filter a run's episodes. A run names no databases, so --db-id needs the tasks."""
    from sql_env.server.episode.resources import load_resources, settings_for

    if difficulty not in (None, episode.difficulty):
        return False
    tasks = load_resources(settings_for(data)).catalogue if db_id else None
    return tasks is None or tasks.get(episode.task_id).database.name == db_id


def _reuse(
    path: Path,
    splits: Sequence[str],
    is_wanted: Callable[["EpisodeRecord"], bool],
    pairs: bool,
    limit: int | None,
    out: Path,
    force: bool,
) -> None:
    """Write a run's correct episodes, or its pairs."""
    from sql_env.agents.runs.run_file import read_run
    from sql_env.datatools.export import FORMAT_VERSION
    from sql_env.datatools.reuse import Reuse, episodes_of
    from sql_env.server.engines.render import counted
    from sql_env.server.files import new_file, write_json_lines

    with new_file(out, force=force, suffix=".jsonl", sources=[path]) as draft:
        run = read_run(path)
        reuse = Reuse(run, filter(is_wanted, episodes_of(run, splits)))
        if reuse.left_out:
            reasons = ", ".join(f"{count} {why}" for why, count in reuse.left_out.items())
            typer.echo(f"Left out: {reasons}", err=True)
        lines = islice(reuse.pairs() if pairs else reuse.demonstrations(), limit)
        count = write_json_lines(draft, ({"version": FORMAT_VERSION, **line} for line in lines))
        if not count and pairs:
            raise UsageError(
                f"No matching task in {path} has both a right and a wrong episode. Play each "
                "several times, as `sql-env eval --samples 8` does"
            )
        if not count:
            raise UsageError(f"{path} holds no matching episode that is correct")
    typer.echo(f"Wrote {counted(count, 'pair' if pairs else 'demonstration')} to {out}")
