"""Starting a module of this package in a process of its own."""

import os
import sys


def module_command(module: str) -> list[str]:
    """With -P, a file in the working folder cannot take the place of a library."""
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    """The child imports from where this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
