"""Where a cluster lives, and which account runs it."""

import os
import pwd
import shutil
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sql_env.errors import DataError
from sql_env.server.engines.postgres.locks import is_locked
from sql_env.server.engines.postgres.processes import end_cluster


def home() -> Path:
    """This account's folder of clusters. Its lock is held while one starts, is joined or stops."""
    path = Path(tempfile.gettempdir(), f"sql-env-pg-{os.geteuid()}")
    path.mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise DataError(f"{path} belongs to someone else. Remove it, or set TMPDIR to a new folder")
    path.chmod(0o711)
    return path


def account() -> dict[str, Any]:
    """Arguments of `Popen` for a server's program. PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@dataclass(frozen=True, slots=True)
class Folder:
    """One cluster's files. Each process that uses it holds a shared lock on `path`."""

    path: Path

    @property
    def name(self) -> str:
        return f"sql-env-{self.path.name}"

    @property
    def data(self) -> Path:
        """The server's own folder, which no other account can enter. The socket is in it."""
        return self.path / "data"

    @property
    def log(self) -> Path:
        """The keeper holds a lock on it for as long as it lives."""
        return self.path / "log"

    @property
    def clients(self) -> Path:
        """It has a file for each connection, named for the processes at its two ends."""
        return self.path / "clients"

    @property
    def copies(self) -> Path:
        """It has the locks of each database, and a mark for each that is whole."""
        return self.path / "copies"

    @property
    def ready(self) -> Path:
        """It is made last, so a cluster whose start was cut short has none."""
        return self.path / "ready"

    def client_ids(self) -> set[int]:
        return {int(name.partition("-")[0]) for name in os.listdir(self.clients)}

    def create(self) -> None:
        self.path.mkdir()
        self.path.chmod(0o711)
        for folder in (self.data, self.clients, self.copies):
            folder.mkdir(0o700)
        if other := account():
            os.chown(self.data, other["user"], other["group"])

    def has_keeper(self) -> bool:
        return is_locked(self.log)

    def is_running(self) -> bool:
        return self.ready.exists() and self.has_keeper()

    def remove(self) -> None:
        end_cluster(self.name)
        shutil.rmtree(self.path, ignore_errors=True)
