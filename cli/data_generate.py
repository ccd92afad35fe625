"""`sql-env data generate`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

import typer

from sql_env.cli.options import DataOption, ForceOption
from sql_env.cli.terminal import progress_bar
from sql_env.cli.training_data import db_field
from sql_env.errors import DataError, UsageError
from sql_env.vocabulary import DIFFICULTIES, TaskKind

if TYPE_CHECKING:
    from sql_env.datatools.generate.generator import GeneratedTask
    from sql_env.server.tasks.task import DatabaseRef, Task

T = TypeVar("T")

_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db")


class _Job(NamedTuple):
    """What is to be written, and where."""

    out: Path
    wanted: int
    seed: int
    force: bool


def data_generate(
    context: typer.Context,
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="SOURCE",
            help="The SQLite file to ask about. For repairs, also a task file or a data set.",
        ),
    ] = None,
    kind: Annotated[
        TaskKind, typer.Option(metavar="question|repair|write", help="The kind of task to write.")
    ] = "question",
    out: Annotated[Path, typer.Option(metavar="FILE", help="The task file to write.")] = Path(
        "tasks.jsonl"
    ),
    count: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="How many tasks to write.")
    ] = 500,
    seed: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Varies the tasks. The same seed gives the same ones."
        ),
    ] = 0,
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Make repairs from this split. May be repeated."),
    ] = None,
    data: DataOption = None,
    force: ForceOption = False,
) -> None:
    """Write questions or writes for a database, or repairs from any tasks."""
    if kind == "dialogue":
        raise UsageError("Dialogues cannot be generated. Choose --kind question, repair or write")
    job = _Job(out.expanduser(), count, seed, force)
    source = source and source.expanduser()
    # SQL_ENV_DATA fills `data` too, but only where nothing else says what to read.
    given = context.get_parameter_source("data")
    named = (data or []) if given and given.name == "COMMANDLINE" else []
    if kind == "repair" and not (source and _is_database(source)):
        _repairs_from_tasks([source, *named] if source else data or [], split or [], job)
    elif split or named:
        raise UsageError(
            "--data and --split name the tasks to make repairs from, so they need --kind repair "
            "and no database"
        )
    elif source is None:
        raise UsageError("Name the SQLite file to write tasks for")
    elif kind == "repair":
        _repairs_from_database(source, job)
    else:
        _from_templates(source, kind, job)


def _is_database(path: Path) -> bool:
    from sql_env.server.engines.registry import DEFAULT_ENGINE

    try:
        DEFAULT_ENGINE.check_file(path)
    except DataError:
        return path.suffix.lower() in _DATABASE_SUFFIXES and not path.is_dir()
    return True


def _reference(database: Path) -> "DatabaseRef":
    from sql_env.server.engines.registry import DEFAULT_ENGINE
    from sql_env.server.tasks.task import DatabaseRef

    DEFAULT_ENGINE.check_file(database)
    return DatabaseRef(database.stem, database)


def _take(tasks: Iterable[T], count: int, description: str) -> list[T]:
    taken = []
    with progress_bar(description, count) as bar:
        for task in islice(tasks, count):
            taken.append(task)
            bar.advance()
    return taken


def _generated(database: "DatabaseRef", kind: TaskKind, job: _Job) -> list["GeneratedTask"]:
    from sql_env.datatools.generate.generator import generate_tasks, generate_writes

    generate = generate_writes if kind == "write" else generate_tasks
    if tasks := _take(generate(database, job.seed), job.wanted, "Writing tasks"):
        return tasks
    lack = "rows that a write could change a part of" if kind == "write" else "rows to ask about"
    raise DataError(f"{database.location} gives no tasks: it has no table with {lack}")


def _from_templates(database: Path, kind: TaskKind, job: _Job) -> None:
    from sql_env.server.files import new_file, write_json_lines
    from sql_env.server.tasks.fields import FIELD_VERSIONS

    reference = _reference(database)
    db = Path(os.path.relpath(database.resolve(), job.out.parent.resolve())).as_posix()
    version, own = (FIELD_VERSIONS["kind"], {"kind": kind}) if kind == "write" else (1, {})
    with new_file(job.out, force=job.force, suffix=".jsonl", sources=[database]) as draft:
        tasks = _generated(reference, kind, job)
        records = (
            {"version": version, "id": str(number), **own, "db": db, **asdict(task)}
            for number, task in enumerate(tasks, start=1)
        )
        write_json_lines(draft, records)
    _report([task.difficulty for task in tasks], job)
    if len(tasks) < job.wanted:
        typer.echo(
            f"Warning: {database} gave only {len(tasks)} of the {job.wanted} tasks asked "
            "for. The templates found no more that differ; more rows, columns or foreign keys give "
            "more.",
            err=True,
        )


def _repairs_from_database(database: Path, job: _Job) -> None:
    from sql_env.server.tasks.task import Task

    reference = replace(_reference(database), location=database.resolve())

    def questions() -> list[Task]:
        return [
            Task(f"q/{n}", "q", n, reference, each.question, each.query, each.difficulty, each.hint)
            for n, each in enumerate(_generated(reference, "question", job))
        ]

    _write_repairs(questions, [database], job, names_sources=False)


def _repairs_from_tasks(paths: list[Path], names: list[str], job: _Job) -> None:
    from sql_env.server.tasks.catalogue import load_catalogue
    from sql_env.server.tasks.layouts import find_task_files

    if not paths and not names:
        raise UsageError("Name a database, a task file or a --split to make repairs from")
    catalogue = load_catalogue(paths)
    if not names:
        names = [file.split for path in paths for file in find_task_files(path.expanduser())]
        # As a draw does, it keeps to a data set's training splits if it has some.
        names = [name for name in names if name in catalogue.default_splits] or names
    tasks = catalogue.select(dict.fromkeys(names))
    files = [catalogue.split(name).file.path for name in catalogue.splits]
    _write_repairs(lambda: tasks, files, job, names_sources=True)


def _write_repairs(
    sources: Callable[[], Sequence["Task"]], files: list[Path], job: _Job, *, names_sources: bool
) -> None:
    from sql_env.datatools.generate.generator import RepairWriter
    from sql_env.server.engines.render import counted
    from sql_env.server.files import new_file, write_json_lines
    from sql_env.server.tasks.task_file import as_record

    folder = job.out.parent.resolve()
    with new_file(job.out, force=job.force, suffix=".jsonl", sources=files) as draft:
        writer = RepairWriter(sources(), job.seed)
        repairs = _take(writer.repairs(), job.wanted, "Writing repairs")
        if not repairs:
            raise DataError(
                "These tasks give no repairs: none has a gold that a draw would give. "
                "`sql-env data check` says why"
            )
        records = (
            as_record(each.task, db_field(each.task.database, folder))
            | {"id": str(number), "fault": each.fault}
            | ({"made_from": each.task.id} if names_sources else {})
            for number, each in enumerate(repairs, start=1)
        )
        write_json_lines(draft, records)

    _report([each.task.difficulty for each in repairs], job)
    _warn_of_namesakes({each.task.database for each in repairs}, job.out)
    faults = Counter(each.fault for each in repairs)
    typer.echo(f"Faults: {', '.join(f'{count} {name}' for name, count in faults.most_common())}")
    if writer.unfair:
        typer.echo(f"Passed over {counted(len(writer.unfair), 'task')} that no draw would give")
    if turns := sum(writer.later_turns.values()):
        typer.echo(f"Passed over {counted(turns, 'later turn')} of dialogues")
    if len(repairs) < job.wanted:
        typer.echo(
            f"Warning: these tasks gave only {len(repairs)} of the {job.wanted} repairs "
            "asked for. A task gives at most one of each fault; more tasks give more.",
            err=True,
        )


def _warn_of_namesakes(databases: Iterable["DatabaseRef"], out: Path) -> None:
    """Warn if a file near the task file would be read in place of a built-in database."""
    from sql_env.server.tasks.layouts import find_task_files
    from sql_env.server.tasks.split import find_databases
    from sql_env.server.tasks.table import DatabaseName
    from sql_env.server.tasks.task import DatabaseRef

    names = sorted(each.name for each in databases if not isinstance(each.location, Path))
    [file] = find_task_files(out)
    for found in find_databases({DatabaseName(name, None): 1 for name in names}, file):
        if isinstance(found, DatabaseRef) and isinstance(found.location, Path):
            typer.echo(
                f"Warning: {out} will be read with {found.location} in place of the built-in "
                f"{found.name}. Move one of the two files, unless that is a copy.",
                err=True,
            )


def _report(difficulties: Sequence[str], job: _Job) -> None:
    from sql_env.server.engines.render import counted

    counts = ", ".join(f"{difficulties.count(each)} {each}" for each in DIFFICULTIES)
    typer.echo(f"Wrote {counted(len(difficulties), 'task')} to {job.out}: {counts}")
