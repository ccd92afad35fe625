"""The loop that a child process runs. `processes.py` is the parent's end.

This module imports little, since a query may be waiting for the child to start.
"""

import os
import pickle
import select
import sys
from collections.abc import Callable
from io import BufferedReader
from typing import Any, cast


def serve(reply_to: Callable[[Any], object], idle_seconds: float | None = None) -> None:
    """Answer each job that the parent sends, until the parent ends or sends none for too long."""
    jobs, replies = cast(BufferedReader, sys.stdin.buffer), sys.stdout.buffer
    sys.stdout = sys.stderr
    while select.select([jobs], [], [], idle_seconds)[0] and jobs.peek(1):
        try:
            pickle.dump(reply_to(pickle.load(jobs)), replies)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)  # The parent has gone. A normal exit would flush again, and complain.
