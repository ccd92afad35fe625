"""`sql-env data generate`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

import typer

from sql_env.cli.options import DataOption, ForceOption, MaxNewTokens, Retries, Timeout
from sql_env.cli.terminal import progress_bar
from sql_env.cli.training_data import db_field
from sql_env.errors import DataError, UsageError
from sql_env.vocabulary import DIFFICULTIES, TaskKind

if TYPE_CHECKING:
    from sql_env.datatools.generate.notes import Note
    from sql_env.datatools.generate.survey import Subset
    from sql_env.server.chat.endpoint import Endpoint
    from sql_env.server.tasks.task import DatabaseRef, Task

T = TypeVar("T")

_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", ".sql")
_INTERRUPTED = 130


class _Job(NamedTuple):
    """What is to be written, and where."""

    out: Path
    wanted: int
    seed: int
    force: bool
    subset: "Subset"
    notes_file: Path | None
    notes: Sequence["Note"]


def data_generate(
    context: typer.Context,
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="SOURCE",
            help="A SQLite file or a PostgreSQL dump. With --kind repair, it may be a task "
            "file or a folder of tasks instead.",
        ),
    ] = None,
    kind: Annotated[
        TaskKind,
        typer.Option(
            metavar="question|repair|write",
            help="What the agent must do: answer a question, repair a faulty query, or write "
            "(insert, update or delete) rows.",
        ),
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
    table: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Use only this table. May be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE.COLUMN", help="Leave this column out. May be repeated."),
    ] = None,
    notes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A file that defines your business terms for tasks to use, in lines like "
            "`name = SQL`.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Have this served model write the tasks.")
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The OpenAI-compatible endpoint. Default: API_BASE_URL."),
    ] = None,
    from_queries: Annotated[
        Path | None,
        typer.Option(
            metavar="LOG",
            help="Take the gold queries from this query log, so that --model writes only their"
            " questions.",
        ),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="How many requests run at once.")
    ] = 8,
    max_new_tokens: MaxNewTokens = 4096,
    timeout: Timeout = 300,
    retries: Retries = 4,
) -> None:
    """Generate tasks for a database.

    Each task has a question and a gold (its reference query). They come from templates, unless
    --model names a model to write them.

    \b
    Example:
      sql-env data generate shop.sqlite --count 50 --out tasks.jsonl
    """
    from sql_env.datatools.generate.notes import read_notes
    from sql_env.datatools.generate.survey import Subset

    if kind == "dialogue":
        raise UsageError("Dialogues cannot be generated. Choose --kind question, repair or write")
    if model is None and (base_url or from_queries):
        raise UsageError("--base-url and --from-queries need --model")
    if (model is not None and kind != "question") or (notes and kind == "write"):
        raise UsageError(f"{'--model' if model else '--notes'} does not go with --kind {kind}")
    source, notes = source and source.expanduser(), notes and notes.expanduser()
    subset = Subset(table or (), exclude or ())
    job = _Job(
        out.expanduser(), count, seed, force, subset, notes, read_notes(notes) if notes else ()
    )
    # SQL_ENV_DATA fills `data` too, but only where nothing else says what to read.
    given = context.get_parameter_source("data")
    named = (data or []) if given and given.name == "COMMANDLINE" else []
    if kind == "repair" and not (source and _is_database(source)):
        if table or exclude or notes:
            raise UsageError("--table, --exclude and --notes need a database to write tasks for")
        _repairs_from_tasks([source, *named] if source else data or [], split or [], job)
    elif split or named:
        raise UsageError(
            "--data and --split name the tasks to make repairs from, so they need --kind repair "
            "and no database"
        )
    elif source is None:
        raise UsageError("Name the SQLite file or PostgreSQL dump to write tasks for")
    elif kind == "repair":
        _repairs_from_database(source, job)
    elif model is None:
        _by_rules(source, kind, job)
    else:
        from sql_env.server.chat.endpoint import Endpoint

        endpoint = Endpoint.from_environment(base_url, model)
        if endpoint is None:
            raise UsageError("Give --base-url and --model, or set API_BASE_URL")
        endpoint = replace(endpoint, max_tokens=max_new_tokens, timeout_s=timeout, retries=retries)
        _by_model(source, endpoint, from_queries and from_queries.expanduser(), concurrency, job)


def _is_database(path: Path) -> bool:
    from sql_env.server.engines.registry import DEFAULT_ENGINE

    try:
        DEFAULT_ENGINE.check_file(path)
    except DataError:
        return path.suffix.lower() in _DATABASE_SUFFIXES and not path.is_dir()
    return True


def _reference(database: Path) -> "DatabaseRef":
    from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
    from sql_env.server.tasks.task import DatabaseRef

    suffix = database.suffix.lower()
    engine = next((each for each in ENGINES.values() if suffix in each.suffixes), DEFAULT_ENGINE)
    engine.check_file(database)
    return DatabaseRef(database.stem, database.resolve(), engine=engine)


def _take(tasks: Iterable[T], count: int, description: str) -> tuple[list[T], bool]:
    """Take up to `count`, and tell whether Ctrl-C came first. What was made by then is kept."""
    taken: list[T] = []
    try:
        with progress_bar(description, count) as bar:
            taken.extend(bar.through(islice(tasks, count)))
    except KeyboardInterrupt:
        if not taken:
            raise
        return taken, True
    return taken, False


def _generated(database: "DatabaseRef", kind: TaskKind, job: _Job) -> tuple[list["Task"], bool]:
    from sql_env.datatools.generate.generator import generate_tasks, generate_writes

    if kind == "write":
        stream = generate_writes(database, job.seed, job.subset)
    else:
        stream = generate_tasks(database, job.seed, job.subset, job.notes)
    tasks, was_stopped = _take(stream, job.wanted, "Writing tasks")
    if tasks:
        return tasks, was_stopped
    lack = "enough rows for a write to change only some" if kind == "write" else "rows to ask about"
    raise DataError(
        f"{database.location} gives no tasks: it has no table with {lack}. "
        "Views, BLOBs and secrets are left out"
    )


def _by_rules(database: Path, kind: TaskKind, job: _Job) -> None:
    from sql_env.datatools.generate.generator import unread_tables
    from sql_env.server.engines.render import first_few
    from sql_env.server.files import new_file, write_json_lines
    from sql_env.server.tasks.task_file import as_record

    reference = _reference(database)
    db, sources = (
        db_field(reference, job.out.parent.resolve()),
        filter(None, [database, job.notes_file]),
    )
    with new_file(job.out, force=job.force, suffix=".jsonl", sources=sources) as draft:
        tasks, was_stopped = _generated(reference, kind, job)
        write_json_lines(draft, (as_record(task, db) for task in tasks))
    _report([task.difficulty for task in tasks], job)
    if was_stopped:
        raise typer.Exit(_INTERRUPTED)
    evidence = "\n".join(task.evidence or "" for task in tasks)
    if unused := [str(note.line) for note in job.notes if note.text not in evidence]:
        typer.echo(
            f"Warning: no task uses these lines of {job.notes_file}: {', '.join(unused)}. Without "
            "--model, a note is used only if it reads `name = SQL`, on columns that can be joined.",
            err=True,
        )
    is_short = len(tasks) < job.wanted
    if unread := unread_tables(reference, job.subset, tasks):
        advice = "" if is_short else " A larger --count may reach more tables."
        typer.echo(f"Warning: no task reads {first_few(unread)}.{advice}", err=True)
    if is_short:
        typer.echo(
            f"Warning: {database} gave only {len(tasks)} of the {job.wanted} tasks asked for. "
            "No more were found that differ; more rows, columns or foreign keys give more.",
            err=True,
        )


def _by_model(
    database: Path, endpoint: "Endpoint", log: Path | None, concurrency: int, job: _Job
) -> None:
    import asyncio

    from sql_env.datatools.generate.by_model import EXAMPLE_VALUES, PATIENCE, ModelWriter
    from sql_env.datatools.generate.growing_file import growing_file
    from sql_env.datatools.generate.query_log import read_queries
    from sql_env.server.chat.endpoint import EndpointError
    from sql_env.server.files import check_destination

    reference = _reference(database)
    check_destination(job.out, ".jsonl", filter(None, [database, log, job.notes_file]))
    writer = ModelWriter(reference, job.subset, job.notes)
    queries = read_queries(log, writer.dropped) if log else None
    db, stop = db_field(reference, job.out.parent.resolve()), None
    with growing_file(job.out, db, endpoint.model, force=job.force) as file:
        for record in file.records:
            writer.remember(record["question"], record["query"])
        done = {record["query"] for record in file.records}
        if before := len(file.records):
            typer.echo(f"Resuming: {job.out} has {before} of the {job.wanted} tasks", err=True)
        also = ", the notes" * bool(job.notes) + ", the log's queries" * bool(log)
        typer.echo(
            f"Sending the schema{also} and up to {EXAMPLE_VALUES} real values of each column to "
            f"{endpoint.url_of('').host}. Use --table or --exclude to hold any back.",
            err=True,
        )
        with progress_bar("Writing tasks", job.wanted) as bar:

            def on_task(task: "Task | None") -> None:
                if task:
                    file.append(task)
                bar.update(len(file.records), description=f"Dropped {writer.dropped.total()}, kept")

            writing = writer.write(
                endpoint,
                on_task,
                count=max(0, job.wanted - before),
                concurrency=concurrency,
                seed=job.seed << 32 | before,
                queries=queries and [sql for sql in queries if sql not in done],
            )
            try:
                asyncio.run(writing)
            except (EndpointError, KeyboardInterrupt) as error:
                stop = error

    if written := file.records[before:]:
        _report([record["difficulty"] for record in written], job)
    if writer.dropped:
        typer.echo(f"Dropped {writer.dropped.total()}:")
    for cause, count in writer.dropped.most_common():
        typer.echo(f"{count:>7}  {cause}")
    shortage = "the log has no more queries" if log else f"{PATIENCE} in a row were dropped"
    _conclude(len(file.records), stop, shortage, job)


def _conclude(kept: int, stop: BaseException | None, shortage: str, job: _Job) -> None:
    """Say why a model's file has fewer tasks than were asked for, if it has."""
    if stop:
        was_interrupted = isinstance(stop, KeyboardInterrupt)
        typer.echo("Stopped" if was_interrupted else f"Error: {stop}", err=True)
        if kept:
            typer.echo(f"Run it again{' without --force' * job.force} to go on", err=True)
        raise typer.Exit(_INTERRUPTED if was_interrupted else 1)
    if not kept:
        raise DataError(f"No task was kept: {shortage}")
    if kept < job.wanted:
        typer.echo(f"Warning: {job.out} has {kept} of {job.wanted} tasks: {shortage}", err=True)


def _repairs_from_database(database: Path, job: _Job) -> None:
    def questions() -> list["Task"]:
        tasks, was_stopped = _generated(reference, "question", job)
        if was_stopped:
            raise KeyboardInterrupt  # No repair has been made yet.
        return tasks

    reference = _reference(database)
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
        repairs, was_stopped = _take(writer.repairs(), job.wanted, "Writing repairs")
        if not repairs:
            raise DataError(
                "No repairs can be made, since none of these tasks has a usable gold query. "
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
        typer.echo(f"Skipped {counted(len(writer.unfair), 'task')} with no usable gold query")
    if turns := sum(writer.later_turns.values()):
        typer.echo(f"Skipped {counted(turns, 'later turn')} of dialogues")
    if was_stopped:
        raise typer.Exit(_INTERRUPTED)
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
