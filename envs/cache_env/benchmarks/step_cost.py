"""Server CPU time for a WebSocket step, beside an echo environment's in the same run.

Each step bears a tenth of a reset. The servers take turns, so that they meet the same noise.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from websockets.asyncio.client import connect

from cache_env.server.tasks import STEPS, TASKS

SESSIONS, EPISODES, ROUNDS = 32, 10, 7
ECHO = str(Path(__file__).with_name("echo.py"))


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    async def microseconds_a_step(self, task: str, action: dict[str, str]) -> float:
        before = sum(self.process.cpu_times()[:2])
        await asyncio.gather(*(self._session(task, action) for _ in range(SESSIONS)))
        return (sum(self.process.cpu_times()[:2]) - before) * 1e6 / (SESSIONS * EPISODES * STEPS)

    async def _session(self, task: str, action: dict[str, str]) -> None:
        reset = json.dumps({"type": "reset", "data": {"task_id": task}})
        step = json.dumps({"type": "step", "data": action})
        async with connect(f"ws://127.0.0.1:{self.port}/ws", proxy=None) as session:
            for message in [reset, *[step] * STEPS] * EPISODES:
                await session.send(message)
                if (reply := json.loads(await session.recv()))["type"] != "observation":
                    raise RuntimeError(reply)


@contextmanager
def serve(*arguments: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | {"PORT": str(port)}
    with subprocess.Popen([sys.executable, "-P", *arguments], env=variables) as process:
        try:
            while not _listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{arguments} did not start")
                time.sleep(0.1)
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.terminate()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def main() -> None:
    with ExitStack() as stack:
        stock, ours = (stack.enter_context(serve(ECHO, kind)) for kind in ("stock", "ours"))
        cache = stack.enter_context(serve("-m", "cache_env.app"))
        cases = {
            "echo, OpenEnv's server": (stock, "easy", {"message": "hello"}),
            "echo, this server": (ours, "easy", {"message": "hello"}),
        } | {task: (cache, task, {"type": "refresh", "key": "item_1"}) for task in TASKS}
        rounds = [
            [await on.microseconds_a_step(task, action) for on, task, action in cases.values()]
            for _ in range(ROUNDS)
        ]
    print("| Environment | µs a step | To echo on OpenEnv's server | To echo on this server |")
    print("|---|---:|---:|---:|")
    for column, name in enumerate(cases):
        cost = median(costs[column] for costs in rounds)
        ratios = (median(costs[column] / costs[echo] for costs in rounds) for echo in (0, 1))
        print(f"| {name} | {cost:.0f} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")


if __name__ == "__main__":
    asyncio.run(main())
