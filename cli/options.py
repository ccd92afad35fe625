"""Options that several commands share."""

import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import BadParameter, Option

from sql_env.vocabulary import (
    DEFAULT_SCHEMA_CHARS,
    MAX_DECIMALS,
    MAX_EXAMPLE_VALUES,
    MIN_SCHEMA_CHARS,
    Difficulty,
    EngineName,
    Mode,
    RewardKind,
    Rule,
    SchemaDetail,
    parse_time,
    time_text,
)

if TYPE_CHECKING:
    from sql_env.agents.connect import Target
    from sql_env.agents.evaluation.records import EpisodeOptions


def _or_from_environment(paths: list[Path] | None) -> list[Path]:
    # Typer's own `envvar` would read the empty entry in "a:" as the current folder.
    entries = os.environ.get("SQL_ENV_DATA", "").split(os.pathsep)
    return paths or [Path(entry) for entry in entries if entry]


DataOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        callback=_or_from_environment,
        metavar="PATH",
        # The loader names a path's problem better than a check here could.
        readable=False,
        help="A Spider or BIRD folder, or a task file. May be repeated. Default: SQL_ENV_DATA.",
    ),
]
"""Declare as `data: DataOption = None`, and pass on as `load_catalogue(data or ())`."""

EngineOption = Annotated[
    EngineName | None,
    typer.Option(help="Where SQL runs. Default: SQL_ENV_ENGINE, or else each task's own."),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace what is already there.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

TaskOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Start with this task, such as ecommerce/1.")
]
DrawSplitOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Draw tasks from this split, such as school.")
]
DifficultyOption = Annotated[
    Difficulty | None, typer.Option(help="Take only the tasks of this difficulty.")
]
SeedOption = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The same seed draws the same tasks.")
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Play on this SQLEnv server, not in this process. Its key goes in SQL_ENV_API_KEY.",
    ),
]


def target_of(
    url: str | None, data: list[Path] | None, styles: list[Path] | None = None
) -> "Target":
    """Where --url, --data and --style say that episodes are played."""
    from sql_env.agents.connect import Target

    if url and data == _or_from_environment(None):
        data = None  # SQL_ENV_DATA may be set for the very server that the URL names.
    # A Ray worker has another working directory.
    paths = [path.expanduser().absolute() for path in data or ()]
    return Target(url, os.getenv("SQL_ENV_API_KEY"), paths, styles=styles)


Command = Callable[..., None]


def _number(least: float, most: float | None, help: str, metavar: str = "N") -> Any:
    return Option(min=least, max=most, metavar=metavar, help=help)


def _time(text: str) -> str:
    try:
        return time_text(parse_time(text))
    except ValueError as error:
        raise BadParameter(str(error)) from None


@dataclass(frozen=True, slots=True)
class EpisodeFlags:
    """Each is the reset option of the same name, except that `style` may be a file."""

    mode: Annotated[
        Mode, Option(help="In practice every query is scored. In an exam only the answer is.")
    ] = "exam"
    style: Annotated[
        str,
        Option(
            metavar="NAME",
            help="How the agent writes: commands, tags, tools, single_turn, or your own style's "
            "name or .toml file.",
        ),
    ] = "commands"
    schema: Annotated[
        SchemaDetail,
        Option(help="Show a line for each table, their names alone, or CREATE TABLE statements."),
    ] = "full"
    example_values: Annotated[
        int, _number(0, MAX_EXAMPLE_VALUES, "Show this many real values of each column.")
    ] = 0
    max_schema_chars: Annotated[
        int, _number(MIN_SCHEMA_CHARS, None, "Show only part of a schema that is longer than this.")
    ] = DEFAULT_SCHEMA_CHARS
    hints: Annotated[bool, Option(help="Show each task's hint in its prompt.")] = True
    max_steps: Annotated[int, _number(1, 1000, "End an episode after this many actions.")] = 10
    verifier: Annotated[Rule, Option(help="The rule that sets the score.")] = "robust"
    reward: Annotated[RewardKind, Option(help="Binary gives no partial credit.")] = "shaped"
    decimals: Annotated[
        int | None, _number(0, MAX_DECIMALS, "Compare numbers rounded to this many places.")
    ] = None
    allow_extra_columns: Annotated[
        bool, Option("--allow-extra-columns", help="Ignore columns beside the gold's.")
    ] = False
    format_penalty: Annotated[
        float, _number(0, 1, "Take this off for each reply that breaks the style's form.", "X")
    ] = 0.0
    step_penalty: Annotated[
        float, _number(0, 1, "Take this off for each step before the last.", "X")
    ] = 0.0
    engine: EngineOption = None
    now: Annotated[
        str | None,
        Option(
            parser=_time,
            metavar="TIME",
            help="The ISO date or time that queries see, in place of each task's own.",
        ),
    ] = None

    @property
    def styles(self) -> list[Path] | None:
        """The file that --style names, if it names one. A Ray worker needs its whole path."""
        is_file = self.style.lower().endswith(".toml") or "/" in self.style
        return [Path(self.style).expanduser().absolute()] if is_file else None

    def options(self) -> "EpisodeOptions":
        from sql_env.agents.evaluation.records import EpisodeOptions

        name = self.styles[0].stem if self.styles else self.style
        return EpisodeOptions(**asdict(replace(self, style=name)))


def plays_episodes(
    *, mode: Mode = "exam", without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command these options, in place of its parameter `flags: EpisodeFlags`."""
    shared = {
        name: parameter.replace(default=mode) if name == "mode" else parameter
        for name, parameter in inspect.signature(EpisodeFlags).parameters.items()
        if name not in without
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            flags = EpisodeFlags(**{name: given.pop(name) for name in shared})
            command(flags=flags, **given)

        # Typer reads a command's options from its signature and annotations.
        own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
        parameters = [*own, *shared.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
