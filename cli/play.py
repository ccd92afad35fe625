"""`sql-env play` and `sql-env mcp`: episodes for a person in a terminal, or for an MCP client."""

import typer

from sql_env.cli import options
from sql_env.cli.options import episode_options


def play(
    context: typer.Context,
    task: options.TaskOption = None,
    split: options.DrawSplitOption = None,
    difficulty: options.DifficultyOption = None,
    seed: options.SeedOption = None,
    data: options.DataOption = None,
    url: options.UrlOption = None,
) -> None:
    """Play episodes yourself, in the terminal.

    You get a question about a database, and type SQL to answer it. /help lists what else you can
    type.

    \b
    Example:
      sql-env play --task ecommerce/1
    """
    import asyncio

    from sql_env.cli.game import Game

    shared, styles = episode_options(context)
    draw = {"split": split, "difficulty": difficulty, "seed": seed}

    async def run() -> None:
        async with options.target_of(url, data, styles).connect() as connection:
            await Game(connection, draw | shared.for_reset()).run(task)

    asyncio.run(run())


def mcp(
    context: typer.Context,
    task: options.TaskOption = None,
    split: options.DrawSplitOption = None,
    difficulty: options.DifficultyOption = None,
    seed: options.SeedOption = None,
    data: options.DataOption = None,
    url: options.UrlOption = None,
) -> None:
    """Let an MCP client play episodes, over stdio.

    Each action, such as query or answer, is an MCP tool. Put this command in your client's
    settings, and the client starts it.

    \b
    Example:
      sql-env mcp --split school --mode exam
    """
    import asyncio

    from sql_env.server.routes.mcp.stdio import serve_stdio

    shared, styles = episode_options(context)
    draw = {"task_id": task, "split": split, "difficulty": difficulty, "seed": seed}

    async def serve() -> None:
        async with options.target_of(url, data, styles).connect() as connection:
            await serve_stdio(connection, draw | shared.for_reset())

    asyncio.run(serve())
