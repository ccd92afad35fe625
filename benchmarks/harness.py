"""Servers on loopback, and a thin client to load them with."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import psutil
from websockets.asyncio.client import ClientConnection, connect

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SESSIONS = 64
_TURN_EPISODES = 192


@dataclass(frozen=True)
class Script:
    """One episode: its reset options, and the model's replies."""

    options: dict[str, Any]
    replies: Sequence[str]


_looking = [0.0]
"""The CPU time that finding our sandboxes has taken, which is not counted."""


def own_cpu_seconds() -> float:
    """Ours and our sandboxes'."""
    own = time.process_time() - _looking[0]
    children = psutil.Process().children()
    theirs = sum(sum(child.cpu_times()[:2]) for child in children)
    _looking[0] = time.process_time() - own
    return own + theirs


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def megabytes(process: psutil.Process) -> float:
    """Resident memory, with that of its children."""
    total = 0
    for member in _family(process):
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total / 1e6


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_seconds(self) -> float:
        """Of all its processes, those that have ended included."""
        return sum(sum(process.cpu_times()[:4]) for process in _family(self.process))

    def megabytes(self) -> float:
        return megabytes(self.process)

    def connect(self) -> connect:
        return connect(
            f"ws://127.0.0.1:{self.port}/ws", max_size=None, ping_interval=None, proxy=None
        )


@contextmanager
def serve(*flags: str, echo: bool = False, **variables: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = [str(Path(__file__).with_name("echo.py"))] if echo else ["-m", "sql_env.server.app"]
    process = subprocess.Popen(
        [sys.executable, "-P", *program, f"--port={port}", *flags],
        env=os.environ | variables,
        stderr=subprocess.DEVNULL,
    )
    try:
        while True:
            with suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health", timeout=120)
                break
            if process.poll() is not None:
                sys.exit(f"the server did not start: try `uv run server {' '.join(flags)}`")
            time.sleep(0.1)
        yield Server(psutil.Process(process.pid), port)
    finally:
        process.terminate()
        process.wait()


async def ask(session: ClientConnection, kind: str, data: dict[str, Any]) -> dict[str, Any]:
    await session.send(json.dumps({"type": kind, "data": data}))
    reply = json.loads(await session.recv())
    if reply["type"] == "error":
        raise RuntimeError(reply["data"]["message"])
    return reply["data"]


async def step(session: ClientConnection, text: str) -> dict[str, Any]:
    return await ask(session, "step", {"action_description": text})


async def play(session: ClientConnection, script: Script) -> int:
    """Returns the number of steps played."""
    await ask(session, "reset", script.options)
    for count, text in enumerate(script.replies, 1):
        if (await step(session, text))["done"]:
            return count
    return len(script.replies)


def microseconds_a_step(servers: Sequence[Server], scripts: Iterable[Script]) -> list[float]:
    """Each server's CPU time over the same scripts, resets included, for each step.

    The servers take short turns, as a machine's speed drifts.
    """
    remaining = iter(scripts)

    async def work(session: ClientConnection, waiting: Iterator[Script]) -> int:
        return sum([await play(session, script) for script in waiting])

    async def run() -> list[float]:
        sessions = [[await server.connect() for _ in range(SESSIONS)] for server in servers]
        before, steps = [server.cpu_seconds() for server in servers], [0] * len(servers)
        while turn := list(islice(remaining, _TURN_EPISODES)):
            for n, own in enumerate(sessions):
                waiting = iter(turn)
                steps[n] += sum(await asyncio.gather(*(work(one, waiting) for one in own)))
        costs = [1e6 * (s.cpu_seconds() - before[n]) / steps[n] for n, s in enumerate(servers)]
        await asyncio.gather(*(session.close() for own in sessions for session in own))
        return costs

    return asyncio.run(run())


def prepare(spider: Path, split: str, **variables: str) -> str:
    """Fill the store, and return what the command says."""
    command = ["-m", "sql_env.cli.main", "data", "prepare", f"--data={spider}", f"--split={split}"]
    return subprocess.check_output(
        [sys.executable, "-P", *command],
        env=os.environ | variables,
        stderr=subprocess.DEVNULL,
        text=True,
    )
