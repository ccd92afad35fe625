"""What a step costs a server, and how the server bears load."""

import asyncio
import resource
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles

from harness import TOKENIZER, Script, Server, ask, microseconds_a_step, play, serve, step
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


def step_cost(spider: Path) -> None:
    dev = Workload(spider, "spider-dev")
    with serve(echo=True) as echo:
        microseconds_a_step(echo, dev.scripts("full"))

        def report(name: str, server: Server, scripts: list[Script]) -> None:
            # The baseline runs on both sides of ours, as a machine's speed drifts.
            before = microseconds_a_step(echo, scripts)
            ours = microseconds_a_step(server, scripts)
            baseline = (before + microseconds_a_step(echo, scripts)) / 2
            print(f"{name}: {ours:.0f} µs a step, {ours / baseline:.2f} x echo ({baseline:.0f} µs)")

        for view in ("delta", "full"):
            with serve(*_flags(spider)) as server:
                report(f"{view}, cold", server, list(dev.first_pass(view)))
                report(f"{view}, warm", server, list(dev.scripts(view)))
        groups = [task for task in dev.tasks for _ in range(8)]
        with serve(*_flags(spider)) as server:
            report(
                "delta, 8 rollouts a task, from cold", server, list(dev.scripts("delta", groups))
            )
            report("delta, 8 rollouts a task, warm", server, list(dev.scripts("delta", groups)))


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
    train = Workload(spider, "spider-train")
    tasks = cycle(train.tasks)
    with serve(*_flags(spider)) as server:
        for steps in range(20_000, 200_001, 20_000):
            cost = microseconds_a_step(server, train.scripts("delta", islice(tasks, 5000)))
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
        microseconds_a_step(server, scripts)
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
