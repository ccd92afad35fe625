"""`sql-env play`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import typer

from sql_env.cli import play_options as options
from sql_env.cli.options import DataOption

if TYPE_CHECKING:
    from sql_env.agents.connect import Target


def play(
    context: typer.Context,
    task: options.TaskOption = None,
    split: options.SplitOption = None,
    difficulty: options.DifficultyOption = None,
    seed: options.SeedOption = None,
    mode: options.ModeOption = "practice",
    max_steps: options.MaxStepsOption = 10,
    data: DataOption = None,
    url: options.UrlOption = None,
) -> None:
    """Play episodes yourself, in the terminal."""
    import asyncio

    draw = {"split": split, "difficulty": difficulty, "seed": seed}
    target = options.target_of(url, data, context)
    asyncio.run(_play(target, task, {**draw, "mode": mode, "max_steps": max_steps}))


async def _play(target: "Target", task_id: str | None, reset_options: Mapping[str, Any]) -> None:
    from sql_env.cli.play_game import Game

    async with target.connect() as connection:
        await Game(connection, reset_options).run(task_id)
