"""Finds what the engine needs on this machine, or says what to install."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from sql_env.errors import UsageError

_OLDEST = 15
_INSTALL = (
    "Run `apt-get install postgresql libfaketime`, or else "
    "`conda install -c conda-forge postgresql libfaketime`"
)
# Debian and Red Hat keep the server's programs off the PATH.
_PACKAGED = ("/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin")
_LIBRARY_FOLDERS = ("/usr/lib/*", "/usr/lib", "/usr/lib64", "/usr/local/lib")


@dataclass(frozen=True, slots=True)
class Programs:
    """One installation of PostgreSQL."""

    folder: Path
    version: str


def find_programs() -> Programs:
    """Find the programs on the PATH, or else the system's newest. Raises UsageError."""
    return _programs(os.environ.get("PATH", ""))


@lru_cache(4)
def _programs(path: str) -> Programs:
    if missing := [name for name in ("psycopg", "psutil") if not find_spec(name)]:
        raise UsageError(
            f"PostgreSQL needs {missing[0]}, which is not installed. "
            "Install the `postgres` extra, as with `uv run --extra postgres`"
        )
    on_path = shutil.which("postgres", path=path)
    servers = [on_path] if on_path else [f for p in _PACKAGED for f in glob(f"{p}/postgres")]
    if not servers:
        raise UsageError(f"PostgreSQL's server programs are not installed. {_INSTALL}")
    newest = max(map(_installation, servers), key=_major)
    if _major(newest) < _OLDEST:
        raise UsageError(
            f"{newest.folder} holds PostgreSQL {newest.version}, but {_OLDEST} or later is needed. "
            + _INSTALL
        )
    return newest


def _installation(server: str) -> Programs:
    said = subprocess.run([server, "--version"], capture_output=True, text=True, check=False)
    if (version := re.search(r"\d+(\.\d+)?", said.stdout)) is None:
        raise UsageError(f"{server} does not run: {said.stderr.strip()}. {_INSTALL}")
    return Programs(Path(server).resolve().parent, version[0])


def _major(programs: Programs) -> int:
    return int(programs.version.partition(".")[0])


def find_clock_library(programs: Programs) -> str:
    """Find libfaketime, which alone can stop the clock behind `current_date` and `'today'`."""
    if sys.platform != "linux":
        raise UsageError("PostgreSQL episodes run only on Linux. Elsewhere, use the Docker image")
    for folder in (f"{programs.folder.parent}/lib", *_LIBRARY_FOLDERS):
        for library in glob(f"{folder}/faketime/libfaketime.so.1"):
            return library
    raise UsageError(f"libfaketime, which stops PostgreSQL's clock, is not installed. {_INSTALL}")
