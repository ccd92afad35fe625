"""Measuring and ending the processes of a cluster."""

import signal
import time
from contextlib import suppress

import psutil

_GRACE_CPU_SECONDS = 0.2
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.002


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def is_alive(process: psutil.Process | int) -> bool:
    with suppress(psutil.NoSuchProcess):
        found = psutil.Process(process) if isinstance(process, int) else process
        return found.is_running() and found.status() != psutil.STATUS_ZOMBIE
    return False


def is_of_cluster(process: psutil.Process, name: str) -> bool:
    """Each has the cluster's name in its title, so a reused process id is never taken for one."""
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


def end_cluster(name: str) -> None:
    """SIGQUIT lets the first of them free the shared memory. The data is not worth saving."""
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
                if not is_alive(process):
                    return
                time.sleep(_POLL_SECONDS)
