"""Call a function in a child process that can be killed.

PDFium can crash on a damaged file, SQLite cannot be interrupted inside one SQL function, and
NetworkX cannot be interrupted at all. Only a process boundary bounds all three.
"""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import ParamSpec, Self, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

MEMORY_BYTES = 2 << 30
# Each BLAS thread reserves address space, which on a many-core host would spend the whole limit.
SINGLE_THREADED = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class WorkerStopped(Exception):
    """The child crashed or ran out of time. The next call starts another."""


class Worker:
    """One child, started on first use. Calls must not overlap."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return what the module-level `function` returns, or raise what it raises."""
        process, pipe = self._child = self._child or _start()
        try:
            pipe.send((function, args, kwargs, self._seconds))
            error, result = pipe.recv()
        except (EOFError, ConnectionError):
            timed_out = process.wait() == -signal.SIGALRM
            self.close()
            reason = f"took longer than {self._seconds:g} s" if timed_out else "crashed"
            raise WorkerStopped(reason) from None
        if error is not None:
            raise error
        return cast(R, result)

    def close(self) -> None:
        if self._child is not None:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.wait()
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    # Not multiprocessing.Process: it would import the caller's main module (all of verifiers)
    # again, and it is forbidden inside a daemonic process.
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | SINGLE_THREADED,
            start_new_session=True,
        )
    return process, ours


def _serve(pipe: Connection) -> None:
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] < 0:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    while True:
        function, args, kwargs, seconds = pipe.recv()
        # The kernel ends the process on the alarm, even inside C code or after the parent died.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply: tuple[Exception | None, object]
        try:
            reply = None, function(*args, **kwargs)
        except Exception as error:
            reply = error, None
        signal.setitimer(signal.ITIMER_REAL, 0)
        pipe.send(reply)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()  # The parent has gone.
