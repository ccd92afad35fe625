"""A cluster's files and processes, and the keeper, which runs it for as long as anyone uses it.

The keeper outlives whichever process started it, so workers may come and go, or be killed.
"""

import fcntl
import os
import pwd
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from sql_env.errors import DataError
from sql_env.server.blocking import usable_cores

_GRACE_CPU_SECONDS = 0.2
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.002

ENDED = "The server has ended."
SET_ASIDE = ".gone"
MOST_IDLE = 128
"""The idle connections that a cluster's clients keep between them. Each is a process."""
_MOST_CONNECTIONS = MOST_IDLE + 16 * usable_cores()
IDLE_BACKEND_BYTES = 32_000_000
"""The memory that a connection may hold between queries, beside what a query may take."""

_WATCH_SECONDS = 0.1
_POLLS_PER_SWEEP = 10
_SPILL_MULTIPLE = 4

_SETTINGS = {
    "listen_addresses": "",
    "max_connections": _MOST_CONNECTIONS,
    "max_locks_per_transaction": 32_000 // _MOST_CONNECTIONS,  # One dump may take all of the locks.
    "shared_buffers": "128MB",
    "dynamic_shared_memory_type": "mmap",  # Then a killed cluster leaves nothing in /dev/shm.
    "work_mem": "16MB",
    # The data can always be loaded again.
    "fsync": "off",
    "full_page_writes": "off",
    "wal_level": "minimal",
    "max_wal_senders": 0,
    "min_wal_size": "32MB",
    "max_wal_size": "128MB",
    # A query gets the same plan, and meets its rows in the same order, under any load.
    "autovacuum": "off",
    "jit": "off",
    "max_worker_processes": 0,
    "max_parallel_workers_per_gather": 0,
    "max_parallel_maintenance_workers": 0,
    "synchronize_seqscans": "off",
    # No query's text, which may be a gold's, is kept anywhere.
    "track_activities": "off",
    "track_counts": "off",
    "update_process_title": "off",
    "log_min_messages": "fatal",
    "log_min_error_statement": "panic",
    "log_checkpoints": "off",
    "client_min_messages": "error",
    "timezone": "UTC",
}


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
        """The server's log, on which the keeper holds a lock for as long as it lives."""
        return self.path / "log"

    @property
    def clients(self) -> Path:
        """A folder with a file for each connection, named for the processes at its two ends."""
        return self.path / "clients"

    @property
    def copies(self) -> Path:
        """A folder with each database's locks, and a mark for each that is fully loaded."""
        return self.path / "copies"

    @property
    def ready(self) -> Path:
        """A file that is made last, so a cluster whose start was cut short has none."""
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
        return _is_locked(self.log)

    def is_running(self) -> bool:
        return self.ready.exists() and self.has_keeper()

    def remove(self) -> None:
        self.set_aside()
        _delete_set_aside(self.path.parent)

    def set_aside(self) -> None:
        """End the cluster and free its name. Deleting its files can take a minute, and may wait."""
        _end_cluster(self.name)
        with suppress(FileNotFoundError):
            self.path.rename(self.path.with_name(f"{uuid.uuid4().hex}{SET_ASIDE}"))


def _delete_set_aside(clusters: Path) -> None:
    for path in clusters.glob(f"*{SET_ASIDE}"):
        shutil.rmtree(path, ignore_errors=True)


def home() -> Path:
    """Return this account's folder of clusters. Lock it to start, join or stop one."""
    path = Path(tempfile.gettempdir(), f"sql-env-pg-{os.geteuid()}")
    path.mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise DataError(f"{path} belongs to someone else. Remove it, or set TMPDIR to a new folder")
    path.chmod(0o711)
    return path


def account() -> dict[str, Any]:
    """Return `Popen`'s arguments for a server's program, as PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def main(path: str, server: str, clock: str, now: str, memory: str) -> None:
    """Be the keeper: run the server until no process uses it, and then remove its files."""
    folder = Folder(Path(path))
    postmaster = _start(folder, server, clock, now, int(memory))
    signal.signal(signal.SIGTERM, lambda *_: postmaster.send_signal(signal.SIGQUIT))
    threading.Thread(target=_delete_set_aside, args=[folder.path.parent]).start()
    while True:
        with suppress(FileNotFoundError):
            _keep(folder, postmaster)
        with try_lock(folder.path.parent, wait=True):
            # After a start that failed, the folder is gone, or is already another cluster's.
            if not folder.log.exists() or not os.path.samestat(folder.log.stat(), os.fstat(0)):
                break
            # Another process may have joined just before this lock was free.
            if postmaster.poll() is not None or not _is_locked(folder.path):
                folder.set_aside()
                break
    postmaster.send_signal(signal.SIGQUIT)
    postmaster.wait()
    _delete_set_aside(folder.path.parent)


def _start(
    folder: Folder, server: str, clock: str, now: str, memory: int
) -> "subprocess.Popen[bytes]":
    settings = _SETTINGS | {
        "cluster_name": folder.name,
        "unix_socket_directories": f'"{folder.data}"',
        "temp_file_limit": f"{_SPILL_MULTIPLE * memory // 1024}kB",
    }
    stopped_clock = {
        "LD_PRELOAD": clock,
        "FAKETIME": now,
        "TZ": "UTC",
        "NO_FAKE_STAT": "1",
        "FAKETIME_DISABLE_SHM": "1",
        # The server's own waits must still end. The library has had two names for this.
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "DONT_FAKE_MONOTONIC": "1",
    }
    most = memory + IDLE_BACKEND_BYTES
    return subprocess.Popen(
        [server, "-D", folder.data, *(f"--{name}={value}" for name, value in settings.items())],
        stdin=subprocess.DEVNULL,
        env=stopped_clock,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (most, most)),
        **account(),
    )


def _keep(folder: Folder, postmaster: "subprocess.Popen[bytes]") -> None:
    """Return when the server has ended, or no one uses it."""
    for poll in count():
        if postmaster.poll() is not None:
            print(ENDED, file=sys.stderr, flush=True)
            return
        if not _is_locked(folder.path):
            return
        if not poll % _POLLS_PER_SWEEP:
            _end_orphans(folder)
        time.sleep(_WATCH_SECONDS)


def _end_orphans(folder: Folder) -> None:
    """A query would run on after its client was killed, as a stopped clock fires no timeout."""
    for file in folder.clients.iterdir():
        client, backend = map(int, file.name.split("-"))
        if not (psutil.pid_exists(backend) and _is_alive(client)):
            with suppress(psutil.NoSuchProcess):
                if is_of_cluster(process := psutil.Process(backend), folder.name):
                    end_backend(process)
            file.unlink()


@contextmanager
def try_lock(path: Path, *, create: bool = True, wait: bool = False) -> Iterator[bool]:
    """Lock a folder or a file for the length of a block, and give whether the lock is held."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT * (create and not path.is_dir()), 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            is_held = False
        else:
            is_held = True
        yield is_held
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it to a forked child.
        os.close(descriptor)


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), try_lock(path, create=False) as is_held:
        return not is_held
    return False


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _is_alive(process: psutil.Process | int) -> bool:
    with suppress(psutil.NoSuchProcess):
        found = psutil.Process(process) if isinstance(process, int) else process
        return found.is_running() and found.status() != psutil.STATUS_ZOMBIE
    return False


def is_of_cluster(process: psutil.Process, name: str) -> bool:
    """Look for a cluster's name in a process's title, as a process id may have been reused."""
    with suppress(psutil.Error):
        words = " ".join(process.cmdline()).split()
        is_named = f"--cluster_name={name}" in words or words[1:2] == [f"{name}:"]
        return is_named and process.name() == "postgres"
    return False


def end_backend(backend: psutil.Process) -> None:
    """End one connection's process, and leave the others running.

    A long LIKE or position() ignores SIGTERM, and after SIGKILL the server drops every connection.
    But PostgreSQL turns SIGFPE into an error on the spot, and then heeds the SIGTERM.
    """
    _end(backend, signal.SIGTERM, signal.SIGFPE, signal.SIGKILL)


def _end_cluster(name: str) -> None:
    """End a cluster's processes. SIGQUIT lets them free shared memory, and saves no data."""
    while found := [p for p in psutil.process_iter() if is_of_cluster(p, name)]:
        for process in found:
            _end(process, signal.SIGQUIT, signal.SIGKILL)


def _end(process: psutil.Process, *signals: signal.Signals) -> None:
    """A signal is followed by the next only if the process goes on working, or never ends."""
    with suppress(psutil.NoSuchProcess):
        for number in signals:
            process.send_signal(number)
            most_cpu = cpu_seconds(process) + _GRACE_CPU_SECONDS
            deadline = time.monotonic() + _GRACE_SECONDS
            while cpu_seconds(process) < most_cpu and time.monotonic() < deadline:
                if not _is_alive(process):
                    return
                time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    os.chdir("/")
    main(*sys.argv[1:])
