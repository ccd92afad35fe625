"""The `sql-env` command.

Every command's file is imported to print the help, so each keeps its heavy imports inside its
function.
"""

import gc
import io
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sql_env.cli.data import data_check, data_fetch, data_list, data_prepare
from sql_env.cli.data_generate import data_generate
from sql_env.cli.data_import import data_import
from sql_env.cli.data_rules import data_rules
from sql_env.cli.eval import evaluate
from sql_env.cli.grade import explain, grade, report
from sql_env.cli.options import with_episode_flags
from sql_env.cli.play import mcp, play
from sql_env.cli.training_data import data_export, data_select, data_split, demos
from sql_env.errors import DataError, ReplayError, ServerError, TokenizerError, UsageError
from sql_env.server.engines.result import QueryError
from sql_env.startup import skip_stock_web_ui

_EXPLAIN_OPTIONS = ("verifier", "decimals", "allow_extra_columns", "engine", "now")
# A QueryError gets this far if a limit is set too low for our own queries.
_MISTAKES = (UsageError, DataError, TokenizerError, ServerError, ReplayError, QueryError, OSError)


class _Commands(TyperGroup):
    """Shows a user's mistake as one line. A fault of ours keeps its traceback."""

    def list_commands(self, ctx: Any) -> list[str]:
        """List `data` first, as it is used first. Typer would put a group last."""
        return sorted(self.commands, key=lambda name: name != "data")

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # `| head` is no error, and Typer ends quietly on it.
        except _MISTAKES as error:
            typer.echo(f"Error: {_one_line(error)}", err=True)
            raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in str(error).splitlines()) or type(error).__name__


app = typer.Typer(
    cls=_Commands,
    name="sql-env",
    help="SQLEnv: an RL environment in which a model answers questions by exploring a database.",
    epilog="To try it on built-in tasks, run `sql-env play` or `sql-env eval`. For your own "
    "database, start with `sql-env data`. Each command's --help has an example.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
data_app = typer.Typer(help="Import databases, and make and check tasks.", no_args_is_help=True)
app.add_typer(data_app, name="data")

# The help lists commands in this order, which is the order of use.
data_app.command("import")(data_import)
data_app.command("generate")(data_generate)
data_app.command("fetch")(data_fetch)
data_app.command("list")(data_list)
data_app.command("check")(data_check)
data_app.command("rules")(data_rules)
data_app.command("split")(data_split)
data_app.command("select")(data_select)
data_app.command("prepare")(data_prepare)
data_app.command("export", cls=with_episode_flags())(data_export)
app.command(cls=with_episode_flags(mode="practice"))(play)
app.command("eval", cls=with_episode_flags())(evaluate)
app.command()(report)
app.command(cls=with_episode_flags(only=_EXPLAIN_OPTIONS))(explain)
app.command()(grade)
app.command("demos", cls=with_episode_flags(without=["mode"]))(demos)
app.command(cls=with_episode_flags())(mcp)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"sql-env {version('openenv-sql-env')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    skip_stock_web_ui()
    gc.set_threshold(50_000)  # By default the collector takes a fifth of a large import's time.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A table's name must not crash an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    app()


if __name__ == "__main__":
    main()
