"""The built-in databases and splits. A split's tasks are in `<name>.jsonl`."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module


@cache
def _build(name: str) -> bytes:
    # These load SQLAlchemy, which a command that only lists the tasks does not need.
    from sql_env.server.engines.sqlite.survey import build_image

    return build_image(import_module(f"sql_env.data.{name}").fill)


BUILT_IN: dict[str, Callable[[], bytes]] = {
    name: partial(_build, name) for name in ("ecommerce", "school")
}
"""Each database, which has a split of questions with its name."""

KIND_SPLITS = ("dialogues", "repairs", "writes")
"""The other kinds of task, on those databases. They are drawn from only when they are named."""
