"""`sql-env explain`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from sql_env.cli.episode_flags import EpisodeFlags, plays_episodes
from sql_env.cli.options import DataOption, JsonOption
from sql_env.errors import UsageError

_GRADING = {"engine", "now", "verifier", "decimals", "allow_extra_columns"}


@plays_episodes(without=set(EpisodeFlags.__dataclass_fields__) - _GRADING)
def explain(
    flags: EpisodeFlags,
    task_id: Annotated[str, typer.Argument(metavar="TASK", help="Its id, such as ecommerce/1.")],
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
    """Say why an answer is wrong, with the gold and the rows that show it."""
    from sql_env.datatools import explanation
    from sql_env.server.actions.reading import typed_command
    from sql_env.server.episode.resources import load_resources, settings_for
    from sql_env.server.grading.leniency import Leniency
    from sql_env.server.surrogates import without_surrogates

    resources = load_resources(settings_for(data))
    task = resources.catalogue.get(f"ecommerce/{task_id}" if task_id.isdigit() else task_id)
    task = resources.on_engine(task, flags.engine, flags.now)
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
    leniency = Leniency(flags.decimals, flags.allow_extra_columns)
    found = explanation.explain(
        resources.prepared, turns[position], query, flags.verifier, leniency
    )
    text = explanation.findings_text(task, query, found, position)
    if as_json:
        text = json.dumps({"task_id": task.id, **asdict(found), "explanation": text}, indent=2)
    typer.echo(text)


def _from_stdin() -> str:
    from sql_env.server.encoding import guess_encoding

    data = sys.stdin.buffer.read()
    return data.decode(guess_encoding(data), errors="replace").replace("\r\n", "\n")
