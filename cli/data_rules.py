"""`sql-env data rules`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sql_env.cli.options import EngineOption
from sql_env.errors import ServerError, UsageError

if TYPE_CHECKING:
    from sql_env.datatools.rules import Sifted
    from sql_env.server.grading.prepared.database import OpenDatabase
    from sql_env.server.tasks.task import DatabaseRef

_REPLY_TOKENS = 8192
_REPLY_SECONDS = 600.0


def data_rules(
    database: Annotated[
        Path,
        typer.Argument(
            metavar="DB",
            help="A SQLite file, a PostgreSQL dump, or a built-in database such as ecommerce.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Ask this served model for rules. It is sent sample values."
        ),
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The OpenAI-compatible endpoint. Default: API_BASE_URL."),
    ] = None,
    engine: EngineOption = None,
) -> None:
    """Show the rules that hidden databases obey.

    Answers are also graded on hidden databases, which have the same schema and other rows. A rule,
    such as "price is positive", keeps those rows realistic. Declare your own in NAME.rules.toml
    beside the database, or have --model propose some.

    \b
    Example:
      sql-env data rules ecommerce
    """
    from sql_env.datatools.rules import described
    from sql_env.server.engines.registry import ENGINES

    if base_url and model is None:
        raise UsageError("--base-url needs --model")
    ref = _reference(database.expanduser())
    if model is not None:
        if engine and engine != ref.engine.dialect:
            raise UsageError(
                "Rules are in the database's own dialect, so --model takes no --engine"
            )
        _ask(ref, database.expanduser(), model, base_url)
        return
    typer.echo("\n".join(described(_open(ref.on(ENGINES[engine]) if engine else ref))))
    typer.echo("\nA mined rule is dropped for a task that asks about it. A declared one is kept.")
    if ref.rules_file:
        typer.echo(f"Declare rules in {ref.rules_file}, or add --model to have some proposed.")


def _reference(path: Path) -> "DatabaseRef":
    from sql_env.data import BUILT_IN
    from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
    from sql_env.server.tasks.task import DatabaseRef, rules_beside

    if str(path) in BUILT_IN and not path.is_file():
        return DatabaseRef(str(path), BUILT_IN[str(path)])
    suffix = path.suffix.lower()
    engine = next((each for each in ENGINES.values() if suffix in each.suffixes), DEFAULT_ENGINE)
    engine.check_file(path)
    # A new file goes beside the name that was given, even if that is a link.
    is_beside_target = rules_beside(path.resolve()).exists() and not rules_beside(path).exists()
    rules = None if is_beside_target else rules_beside(path)
    return DatabaseRef(path.stem, path.resolve(), engine=engine, rules=rules)


def _open(ref: "DatabaseRef") -> "OpenDatabase":
    from sql_env.server.grading.prepared.database import OpenDatabase
    from sql_env.server.settings import Settings

    return OpenDatabase(ref, Settings.load(port=0).limits)


def _ask(ref: "DatabaseRef", database: Path, model: str, base_url: str | None) -> None:
    from sql_env.datatools.rules import add_proven, proposals
    from sql_env.server.chat.endpoint import Endpoint, EndpointError
    from sql_env.server.grading.prepared.rules import add_rules

    if (path := ref.rules_file) is None:
        raise UsageError(f"{ref.name} is built in, so it has no file of rules to add to")
    if (endpoint := Endpoint.from_environment(base_url, model)) is None:
        raise UsageError("Give --base-url and --model, or set API_BASE_URL")
    endpoint = replace(endpoint, max_tokens=_REPLY_TOKENS, timeout_s=_REPLY_SECONDS)
    opened, added, proposed = _open(ref), 0, 0
    opened.known()  # A fault in the file is told before the model is paid for.
    add_rules(path, ())
    host = endpoint.url_of("").netloc.decode()
    typer.echo(f"Sending the schema of {database} and sample values to {host}.", err=True)
    try:
        for rules in proposals(opened, endpoint):
            sifted = add_proven(opened, path, rules)
            _show(sifted)
            added, proposed = added + len(sifted.added), proposed + len(rules)
    except EndpointError as error:
        kept = f" The {added} rules so far are in {path}." * bool(added)
        raise ServerError(f"The model gave no reply. {error}.{kept}") from None
    typer.echo(f"Added {added} of the {proposed} rules that {model} proposed to {path}.")
    if added:
        typer.echo("Read them: one that holds only by chance lets a lucky answer pass.")


def carry_rules(sources: list[str], out: Path) -> None:
    """Give a snapshot those rules of its sources that its own rows obey."""
    from sql_env.server.tasks.task import rules_beside

    files = map(Path, filter(os.path.isfile, map(os.path.expanduser, sources)))
    if not (found := [rules_beside(file) for file in files if rules_beside(file).is_file()]):
        return  # The grader is slow to import.

    from sql_env.datatools.rules import add_proven
    from sql_env.server.grading.prepared.rules import read_rules

    if rules := [rule for path in found for rule in read_rules(path)]:
        sifted = add_proven(_open(_reference(out)), rules_beside(out), rules)
        _show(replace(sifted, added=[]))
        kept = len(sifted.added) + sifted.known
        typer.echo(f"{rules_beside(out)} has {kept} of the source's {len(rules)} rules")


def _show(sifted: "Sifted") -> None:
    from sql_env.datatools.rules import one_line

    for rule in sifted.added:
        typer.echo("added     " + one_line(rule.table, rule.says, rule.holds))
    for rule, why in sifted.refused:
        typer.echo("left out  " + one_line(rule.table, f"{rule.holds} {why}"))
