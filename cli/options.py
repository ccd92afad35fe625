"""Flags that several commands share, among them one for each option of an episode."""

import os
from collections.abc import Collection
from functools import cached_property
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand
from typer.main import get_command

from sql_env.vocabulary import (
    Difficulty,
    EngineName,
    Mode,
    parse_time,
    time_text,
)

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from sql_env.agents.targets import Target
    from sql_env.options import EpisodeOptions

_STYLE_HELP = (
    "The format of prompts and replies: commands (QUERY ...), tags (<sql>...</sql>), tools (tool "
    "calls), single_turn (one reply), or your own style's name or .toml file."
)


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
        help="Load tasks besides the built-in ones, from a task file or a folder such as "
        "Spider or BIRD. May be repeated. Default: SQL_ENV_DATA.",
    ),
]
"""Declare as `data: DataOption = None`, and pass on as `load_catalogue(data or ())`."""

EngineOption = Annotated[
    EngineName | None,
    typer.Option(help="Where SQL runs. Default: SQL_ENV_ENGINE, or else each task's own."),
]
AgainstOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SPLIT",
        help="Treat tasks that are too like one in this split as leaked. May be repeated.",
    ),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite the output if it exists.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

TaskOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Start with this task, such as ecommerce/1.")
]
DrawSplitOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Sample tasks from this split, such as school. Default: your data's training "
        "split, or else the built-in tasks.",
    ),
]
DifficultyOption = Annotated[
    Difficulty | None, typer.Option(help="Take only the tasks of this difficulty.")
]
SeedOption = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="The same seed samples the same tasks. Default: random."),
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Play on this SQLEnv server, not in this process. Its key goes in SQL_ENV_API_KEY.",
    ),
]
MaxNewTokens = Annotated[
    int, typer.Option(min=1, metavar="N", help="Cut the model's reply after this many tokens.")
]
Timeout = Annotated[
    float,
    typer.Option(
        min=0.001, metavar="SECONDS", help="How long to wait for each of the model's replies."
    ),
]
Retries = Annotated[
    int, typer.Option(min=0, max=100, metavar="N", help="How many times to retry a failed request.")
]


def target_of(
    url: str | None, data: list[Path] | None, styles: list[Path] | None = None
) -> "Target":
    """Return where --url, --data and --style say that episodes are played."""
    from sql_env.agents.targets import target_for

    if url and data == _or_from_environment(None):
        data = None  # SQL_ENV_DATA may be set for the very server that the URL names.
    # A Ray worker has another working directory.
    paths = [path.expanduser().absolute() for path in data or ()]
    return target_for(url, os.getenv("SQL_ENV_API_KEY"), paths, styles=styles)


def with_episode_flags(
    *, mode: Mode = "exam", only: Collection[str] = (), without: Collection[str] = ()
) -> type[TyperCommand]:
    """Make a class of command that also has a flag for each field of `EpisodeOptions`.

    The command's function reads them with `episode_options`.
    """

    class EpisodeCommand(TyperCommand):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings)
            self._own = vars(self).pop("params")

        @cached_property
        def params(self) -> list[Any]:  # type: ignore[override]
            """Derive the flags on first use, so that `sql-env --help` does not import pydantic."""
            flags = (flag for flag in _episode_flags(mode) if flag.name not in without)
            return [*self._own, *(flag for flag in flags if not only or flag.name in only)]

        def invoke(self, ctx: Any) -> Any:
            ctx.obj = {p.name: ctx.params.pop(p.name) for p in self.params if p not in self._own}
            return super().invoke(ctx)

    return EpisodeCommand


def episode_options(context: typer.Context) -> tuple["EpisodeOptions", list[Path] | None]:
    """Return the options that the flags give, and the file that --style names, if it names one."""
    from sql_env.errors import validated
    from sql_env.options import EpisodeOptions

    flags, style = context.obj, context.obj.get("style", "")
    if not style.lower().endswith(".toml") and "/" not in style:
        return validated(EpisodeOptions, flags), None
    file = Path(style).expanduser().absolute()  # A Ray worker needs its whole path.
    return validated(EpisodeOptions, flags | {"style": file.stem}), [file]


def _episode_flags(mode: Mode) -> list[Any]:
    """Have Typer make the flags, from a function whose signature has a parameter for each."""
    from sql_env.options import EpisodeOptions

    fields = EpisodeOptions.model_fields
    defaults = {name: field.default for name, field in fields.items()} | {"mode": mode}

    def command() -> None: ...

    command.__annotations__ = {name: _annotation(name, field) for name, field in fields.items()}
    command.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
            for name, annotation in command.__annotations__.items()
        ]
    )
    app = typer.Typer(add_completion=False)
    app.command()(command)
    return get_command(app).params


def _annotation(name: str, field: "FieldInfo") -> Any:
    """Turn an option's type, bounds and description into those of a flag."""
    if name == "engine":
        return EngineOption
    if name == "style":
        return Annotated[str, typer.Option(metavar="NAME", help=_STYLE_HELP)]
    help = f"{field.description}."
    if name == "now":
        return Annotated[str | None, typer.Option(parser=_time, metavar="TIME", help=help)]
    # What is off by default needs no --no- flag.
    names = [f"--{name.replace('_', '-')}"] if field.default is False else []
    least = next((limit.ge for limit in field.metadata if hasattr(limit, "ge")), None)
    most = next((limit.le for limit in field.metadata if hasattr(limit, "le")), None)
    metavar = None if least is None else "X" if field.annotation is float else "N"
    option = typer.Option(*names, min=least, max=most, metavar=metavar, help=help)
    return Annotated[field.annotation, option]


def _time(text: str) -> str:
    try:
        return time_text(parse_time(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
