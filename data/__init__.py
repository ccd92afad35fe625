"""The built-in databases. Each has its tasks beside it, in `<name>.jsonl`."""

from collections.abc import Callable
from importlib import import_module


def _builder(name: str) -> Callable[[], bytes]:
    # The school database loads SQLAlchemy's ORM, which most episodes never need.
    return lambda: import_module(f"sql_env.data.{name}").build()


BUILT_IN: dict[str, Callable[[], bytes]] = {
    name: _builder(name) for name in ("ecommerce", "school")
}
