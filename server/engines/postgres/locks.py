"""Locks on files and folders. The system frees one when its holder dies, however that happens."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sql_env.server.blocking import stop_if_abandoned

POLL_SECONDS = 0.005


@contextmanager
def try_lock(path: Path, *, create: bool = True) -> Iterator[bool]:
    """Hold a folder or a file alone, if no one else holds it."""
    descriptor = os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_held = False
        else:
            is_held = True
        yield is_held
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it to a forked child.
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    while True:
        with try_lock(path, create=not path.is_dir()) as is_held:
            if is_held:
                yield
                return
        stop_if_abandoned()
        time.sleep(POLL_SECONDS)


def is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), try_lock(path, create=False) as is_held:
        return not is_held
    return False
