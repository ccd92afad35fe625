"""The built-in databases and splits. A split's tasks are in `<name>.jsonl`."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.sqlite.survey import build_image
from sql_env.server.files import cache_folder


@cache
def _build(name: str) -> bytes:
    """Build a database, or read it from the cache: building loads SQLAlchemy, which is slow."""
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
    version = hashlib.sha256(DEFAULT_ENGINE.version.encode() + sources).hexdigest()[:20]
    kept = cache_folder() / "built-in" / f"{name}-{version}"
    with suppress(OSError, zlib.error):  # zlib's checksum refuses a file that is not whole.
        return zlib.decompress(kept.read_bytes())
    image = build_image(import_module(f"sql_env.data.{name}").fill)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(zlib.compress(image))
    return image


BUILT_IN: dict[str, Callable[[], bytes]] = {
    name: partial(_build, name) for name in ("ecommerce", "school")
}
"""Each database, which has a split of questions with its name."""

KIND_SPLITS = ("dialogues", "repairs", "writes")
"""The other kinds of task, on those databases. They are drawn from only when they are named."""
