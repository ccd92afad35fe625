"""What a step costs a server, and how the server bears load."""

import asyncio
import os
import resource
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from harness import TOKENIZER, Script, Server, ask, microseconds_a_step, play, prepare, serve, step
from workload import Workload

_COUNT = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"
_RUNAWAYS = (
    _COUNT,
    "SELECT count(*) FROM orders a, orders b, orders c, orders d WHERE a.quantity > 0",
    "SELECT length(printf('%.*c', 2000000000, 'a'))",
    "SELECT instr(printf('%.*c', 900000, 'a'), printf('%.*c', 450000, 'a') || 'b')",
    "SELECT printf('%.*c', 200000, 'a') LIKE '%' || printf('%.*c', 20000, 'a') || 'b'",
    "SELECT hex(zeroblob(400000)), a.order_id FROM orders a, orders b ORDER BY 1, 2",
    "SELECT * FROM orders a, orders b, orders c",
    _COUNT,
)


def _flags(spider: Path) -> tuple[str, ...]:
    return "--data", str(spider), "--tokenizer", TOKENIZER


def empty_store(spider: Path) -> None:
    dev = Workload(spider, "spider-dev")
    with serve(echo=True) as echo:
        for rollouts in (1, 8):
            tasks = [task for task in dev.tasks for _ in range(rollouts)]
            with TemporaryDirectory() as new, serve(*_flags(spider), SQL_ENV_CACHE=new) as server:
                ours, baseline = microseconds_a_step([server, echo], dev.scripts("delta", tasks))
            ratio = f"{ours / baseline:.2f} x echo ({baseline:.0f} µs)"
            print(f"{rollouts} a task: {ours:.0f} µs a step, {ratio}", flush=True)


def whole_split(spider: Path) -> None:
    with TemporaryDirectory() as new:
        for run in ("first", "again"):
            before = sum(os.times()[2:4])
            said = prepare(spider, "spider-train", SQL_ENV_CACHE=new).splitlines()[0]
            print(f"{run}: {said} {sum(os.times()[2:4]) - before:.0f} s of CPU", flush=True)


def beside_cold(spider: Path) -> None:
    dev, train = Workload(spider, "spider-dev"), Workload(spider, "spider-train")
    warm = dev.scripts("delta", cycle(dev.tasks[:100]))
    distinct = list({task.gold: task for task in train.tasks}.values())
    cold = train.scripts("delta", Random(0).sample(distinct, len(distinct)))

    async def keep_playing(server: Server, scripts: Iterator[Script], end: float) -> list[float]:
        waits = []
        async with server.connect() as session:
            while time.perf_counter() < end:
                script = next(scripts)
                await ask(session, "reset", script.options)
                for text in script.replies:
                    started = time.perf_counter()
                    await step(session, text)
                    waits.append(1000 * (time.perf_counter() - started))
        return waits

    async def turn(server: Server, others: int) -> list[list[float]]:
        end = time.perf_counter() + 2
        kinds = [warm] * 8 + [cold] * others
        return await asyncio.gather(*(keep_playing(server, scripts, end) for scripts in kinds))

    with TemporaryDirectory() as new, serve(*_flags(spider), SQL_ENV_CACHE=new) as server:
        microseconds_a_step([server], islice(warm, 100))
        turns: dict[int, list[list[list[float]]]] = {0: [], 32: []}
        for others in [0, 32] * 5:
            turns[others].append(asyncio.run(turn(server, others)))
    medians = []
    for others, played in turns.items():
        waits = [wait for sessions in played for own in sessions[:8] for wait in own]
        met = sum(len(own) for sessions in played for own in sessions[8:]) // 4
        medians.append(median(waits))
        print(
            f"8 warm sessions, while {others} others meet {met} unprepared tasks:"
            f" median {medians[-1]:.1f} ms, p99 {quantiles(waits, n=100)[98]:.1f} ms"
        )
    print(f"{medians[1] / medians[0]:.2f} x")


def long_episode(spider: Path) -> None:
    async def run(server: Server, view: str) -> None:
        sessions = [await server.connect() for _ in range(256)]
        options = {"task_id": "spider-dev/0", "max_steps": 200, "view": view}
        await asyncio.gather(*(ask(session, "reset", options) for session in sessions))
        spent = []
        for number in range(102):
            before = server.cpu_seconds()
            sql = "SELECT Name, Age + {} FROM singer LIMIT 3"
            await asyncio.gather(
                *(step(s, sql.format(1000 * number + n)) for n, s in enumerate(sessions))
            )
            spent.append((server.cpu_seconds() - before) / len(sessions))
        early, late = 1e6 * sum(spent[2:7]) / 5, 1e6 * sum(spent[97:102]) / 5
        print(f"{view}: step 5 {early:.0f} µs, step 100 {late:.0f} µs, {late / early:.2f} x")

    with serve(*_flags(spider)) as server:
        for view in ("delta", "full"):
            asyncio.run(run(server, view))


def sessions(spider: Path) -> None:
    prepare(spider, "spider-dev")
    count, (_, most_files) = 10_000, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * count), most_files))

    async def run(server: Server) -> None:
        idle, held = server.megabytes(), []
        dev = Workload(spider, "spider-dev")
        for script in dev.scripts("delta", islice(cycle(dev.tasks), count)):
            held.append(session := await server.connect())
            await play(session, Script(script.options, script.replies[:3]))
        used = server.megabytes()
        print(f"idle {idle:.0f} MB; {len(held):,} sessions three steps in: {used:.0f} MB")
        print(f"{1000 * (used - idle) / count:.0f} kB a session")

    with serve(*_flags(spider)) as server:
        asyncio.run(run(server))


def soak(spider: Path) -> None:
    prepare(spider, "spider-train")
    train = Workload(spider, "spider-train")
    tasks = cycle(train.tasks)
    with serve(*_flags(spider)) as server:
        for steps in range(20_000, 100_001, 20_000):
            [cost] = microseconds_a_step([server], train.scripts("delta", islice(tasks, 5000)))
            print(f"{steps:,} steps: {server.megabytes():.0f} MB, {cost:.0f} µs a step", flush=True)


def runaways(spider: Path) -> None:
    dev = Workload(spider, "spider-dev")
    scripts = list(dev.scripts("delta", dev.tasks[:200]))

    async def honest(server: Server, share: list[Script]) -> list[tuple[float, float]]:
        timed = []
        async with server.connect() as session:
            for script in share * 10:
                await ask(session, "reset", script.options)
                for text in script.replies:
                    started = time.perf_counter()
                    reward = (await step(session, text))["reward"]
                    timed.append((time.perf_counter() - started, reward))
        return timed

    async def run_away(server: Server, sql: str) -> None:
        async with server.connect() as session:
            while True:
                await play(session, Script({"task_id": 1}, [sql]))

    async def watch(server: Server, peak: list[float]) -> None:
        while True:
            await asyncio.sleep(1)  # seldom, as looking holds up the honest sessions' client
            peak.append(server.megabytes())

    async def run(server: Server, name: str, queries: tuple[str, ...]) -> list[float]:
        peak = [server.megabytes()]
        load = [asyncio.create_task(run_away(server, sql)) for sql in queries]
        load.append(asyncio.create_task(watch(server, peak)))
        await asyncio.sleep(1)
        shares = await asyncio.gather(*(honest(server, scripts[n::8]) for n in range(8)))
        for task in load:
            task.cancel()
        waits = [1000 * wait for share in shares for wait, _ in share]
        p99 = quantiles(waits, n=100)[98]
        print(f"{name}: median {median(waits):.1f} ms, p99 {p99:.1f} ms, {max(peak):.0f} MB")
        return [reward for share in shares for _, reward in share]

    with serve(*_flags(spider)) as server:
        microseconds_a_step([server], scripts)
        idle = asyncio.run(run(server, "8 honest sessions alone", ()))
        loaded = asyncio.run(run(server, "beside 8 runaway sessions", _RUNAWAYS))
        print(
            f"{sum(a == b for a, b in zip(idle, loaded, strict=True))} of {len(idle)} rewards equal"
        )


def start_up(spider: Path) -> None:
    def seconds(*flags: str) -> float:
        with serve(*flags) as server:
            return server.cpu_seconds()

    pairs = [(seconds(), seconds("--data", str(spider))) for _ in range(3)]
    bare, loaded = (median(column) for column in zip(*pairs, strict=True))
    print(f"{bare:.2f} s bare, {loaded:.2f} s with Spider: {loaded - bare:+.2f} s")
