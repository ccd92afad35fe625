"""Imports OpenEnv without the seconds that its web page, server and model clients take to load.

Only the server needs OpenEnv's MCP modules, so all else works whichever `mcp` is installed.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

# Each of these packages imports all of its modules, and with them gradio, FastAPI, MCP or OpenAI.
_EAGER_PACKAGES = ("openenv.core", "openenv.core.env_server", "openenv.core.rubrics")


def skip_stock_web_ui() -> None:
    """Keep OpenEnv from loading gradio, which costs seconds and 160 MB for a page we replace.

    OpenEnv treats gradio as optional, and a None entry makes its import fail as if absent.
    Only entry points call this: a library must not hide a package from its host program.
    """
    sys.modules.setdefault("gradio", None)  # type: ignore[arg-type]


def check_server_imports() -> None:
    """Raise ImportError, with the remedy, if OpenEnv's server cannot load the installed `mcp`."""
    mcp, fastmcp = version("mcp"), version("fastmcp")
    if not mcp.startswith("1.") and fastmcp.startswith("3."):
        raise ImportError(
            f"The server needs FastMCP, and FastMCP {fastmcp} does not work with mcp {mcp}, which "
            "vLLM installs. Run `pip install 'fastmcp>=4'` or `uv pip install 'fastmcp>=4'`: "
            "the server works with it, though OpenEnv asks for an older one"
        )


@contextmanager
def openenv_in_part() -> Iterator[None]:
    """Have the imports in this block load only the modules of OpenEnv that they name.

    Nothing is hidden from the host program: the rest of a package loads when it is asked for.
    """
    for name in _EAGER_PACKAGES:
        if name not in sys.modules and (spec := find_spec(name)):
            package = module_from_spec(spec)
            _run_on_first_use(package)
            parent, _, child = name.rpartition(".")
            setattr(import_module(parent), child, sys.modules.setdefault(name, package))
    yield


def _run_on_first_use(package: Any) -> None:
    """Put off a package's `__init__.py` until a name is asked for that the package lacks.

    importlib's LazyLoader will not do, since importing any module of the package sets it off.
    """
    lock, has_started = threading.RLock(), False

    def loaded() -> ModuleType:
        nonlocal has_started
        with lock:
            if not has_started:
                has_started = True
                try:
                    package.__spec__.loader.exec_module(package)
                except BaseException:
                    has_started = False
                    raise
        return package

    def find(name: str) -> Any:
        # Tools such as pickle and inspect look for special names in every module.
        if name == "__all__" or not name.startswith("_"):
            names = vars(loaded())
            if name in names:
                return names[name]
            if names["__getattr__"] is not find:
                return getattr(package, name)
        raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")

    package.__getattr__, package.__dir__ = find, lambda: list(vars(loaded()))
