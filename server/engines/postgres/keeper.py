"""A small process that runs a cluster for as long as anyone uses it, and then removes it.

It outlives whichever process started it, so workers may come and go, or be killed.
"""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from sql_env.server.engines.postgres.folder import Folder, account
from sql_env.server.engines.postgres.locks import is_locked, locked
from sql_env.server.engines.postgres.processes import end_backend, is_alive, is_of_cluster

ENDED = "The server has ended."
MOST_CONNECTIONS = 1000
IDLE_BACKEND_BYTES = 32_000_000
"""The memory that a connection may hold between queries, beside what a query may take."""

_POLL_SECONDS = 0.1
_POLLS_PER_SWEEP = 10
_SPILL_MULTIPLE = 4

_SETTINGS = {
    "listen_addresses": "",
    "max_connections": MOST_CONNECTIONS,
    "max_locks_per_transaction": 32,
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


def _end_orphans(folder: Folder) -> None:
    """A query would run on after its client was killed, as a stopped clock fires no timeout."""
    for file in folder.clients.iterdir():
        client, backend = map(int, file.name.split("-"))
        if not (psutil.pid_exists(backend) and is_alive(client)):
            with suppress(psutil.NoSuchProcess):
                if is_of_cluster(process := psutil.Process(backend), folder.name):
                    end_backend(process)
            file.unlink()


def _keep(folder: Folder, postmaster: "subprocess.Popen[bytes]") -> None:
    """Return when the server has ended, or no one uses it."""
    for poll in count():
        if postmaster.poll() is not None:
            print(ENDED, file=sys.stderr, flush=True)
            return
        if not is_locked(folder.path):
            return
        if not poll % _POLLS_PER_SWEEP:
            _end_orphans(folder)
        time.sleep(_POLL_SECONDS)


def main(path: str, server: str, clock: str, now: str, memory: str) -> None:
    folder = Folder(Path(path))
    postmaster = _start(folder, server, clock, now, int(memory))
    signal.signal(signal.SIGTERM, lambda *_: postmaster.send_signal(signal.SIGQUIT))
    while True:
        with suppress(FileNotFoundError):
            _keep(folder, postmaster)
        with locked(folder.path.parent):
            # After a start that failed, the folder is gone, or is already another cluster's.
            if not folder.log.exists() or not os.path.samestat(folder.log.stat(), os.fstat(0)):
                break
            # Another process may have joined just before this lock was free.
            if postmaster.poll() is not None or not is_locked(folder.path):
                folder.remove()
                break
    postmaster.send_signal(signal.SIGQUIT)
    postmaster.wait()


if __name__ == "__main__":
    os.chdir("/")
    main(*sys.argv[1:])
