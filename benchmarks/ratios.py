"""The table of speeds in docs/benchmarks.md: each way in, against a baseline in the same run.

All times are CPU time, child processes included. The two sides of a row take short turns.
"""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import BytesIO
from itertools import count, islice
from pathlib import Path
from random import Random
from resource import RUSAGE_CHILDREN, getrusage
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from unittest.mock import patch

import httpx
import import_csv
from harness import TOKENIZER, Script, microseconds_a_step, own_cpu_seconds, play, prepare, serve
from workload import Workload

from sql_env import Scorer, SQLEnvClient
from sql_env.server.grading.prepared import answers
from sql_env.server.tasks.task import Task

T = TypeVar("T")
Answers = list[tuple[Task, str]]

_RELEASE = "27cb36d"
_STARTS = 5
_TURN_ANSWERS = 128
_TURN_EPISODES = 32
_PREPARED_TASKS = 400

_FIRST_GRADE = "from sql_env import Scorer; Scorer({data!r}).score('SELECT 1', {task!r})"
_FIRST_STEP = """from sql_env import SQLEnvironment
env = SQLEnvironment(data={data!r}, return_tensors='np')
env.reset(task_id={task!r}); env.step('QUERY SELECT 1')"""
_FIRST_REMOTE_STEP = """from sql_env import SQLEnvClient
with SQLEnvClient({url!r}, return_tensors='np').sync() as env:
    env.reset(task_id='ecommerce/1'); env.step('QUERY SELECT 1')"""
_PREPARER = """import json, sys, time, sql_env
scorer = sql_env.Scorer(sys.argv[1])
for line in sys.stdin:
    start = time.process_time()
    scorer.score_many(json.loads(line))
    print(time.process_time() - start, flush=True)"""


def _row(name: str, ours: float, baseline: str, theirs: float, *, faster: bool = False) -> None:
    """Print a row from two times in seconds."""

    def text(seconds: float) -> str:
        scale, unit = (
            (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 0.01 else (1e6, "µs")
        )
        return f"{seconds * scale:,.{2 if unit == 's' else 0}f} {unit}"

    ratio = f"{theirs / ours:.1f}x as fast" if faster else f"{ours / theirs:.2f}x"
    print(f"| {name} | {text(ours)} | {baseline} | {text(theirs)} | {ratio} |", flush=True)


def _turns(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while turn := list(islice(rest, size)):
        yield turn


def _seconds(work: Callable[[], object], clock: Callable[[], float] = own_cpu_seconds) -> float:
    before = clock()
    work()
    return clock() - before


def _program_seconds(*arguments: object, **variables: str) -> float:
    """Time a new Python process."""
    command = [sys.executable, "-P", *map(str, arguments)]
    run = partial(
        subprocess.run, command, env=os.environ | variables, check=True, capture_output=True
    )
    return _seconds(run, lambda: sum(getrusage(RUSAGE_CHILDREN)[:2]))


@contextmanager
def _release() -> Iterator[str]:
    """Give a folder that holds the last release as the package `sql_env`."""
    root = Path(__file__).resolve().parent.parent
    release = subprocess.check_output(["git", "-C", root, "archive", "--prefix=sql_env/", _RELEASE])
    with TemporaryDirectory() as folder:
        with tarfile.open(fileobj=BytesIO(release)) as archive:
            archive.extractall(folder, filter="data")
        yield folder


def first_calls(spider: Path) -> None:
    def report(name: str, program: str, *, is_filled: bool = True) -> None:
        _program_seconds("-c", program)  # It fills the store, and compiles the package.
        pairs = []
        for _ in range(_STARTS):
            with TemporaryDirectory() as empty:
                store = {} if is_filled else {"SQL_ENV_CACHE": empty}
                ours = _program_seconds("-c", program, **store)
            pairs.append((ours, _program_seconds("-c", "import apsw, sqlglot, pydantic")))
        ours, theirs = map(median, zip(*pairs, strict=True))
        _row(name, ours, "Importing apsw, sqlglot and pydantic", theirs)

    on_spider = {"data": str(spider), "task": "spider-dev/5"}
    built_in = {"data": None, "task": "ecommerce/1"}
    report("A new process's first grade, on Spider", _FIRST_GRADE.format(**on_spider))
    report("The same on a built-in task", _FIRST_GRADE.format(**built_in))
    report("The same with an empty store", _FIRST_GRADE.format(**built_in), is_filled=False)
    report("Its first step in `SQLEnvironment`", _FIRST_STEP.format(**on_spider))
    with serve() as server:
        report("Its first step through the client", _FIRST_REMOTE_STEP.format(url=server.url))


def scorer(spider: Path) -> None:
    """The published answers are in `predictions/`, beside Spider's folder."""
    from skyrl_gym.envs.sql.utils import compute_score_single

    prepare(spider, "spider-dev")
    systems = [file.read_text().split("\n") for file in spider.parent.glob("predictions/*.sql")]
    if not systems:
        print(f"skipped: there is no {spider.parent / 'predictions'}")
        return
    tasks = Workload(spider, "spider-dev").tasks
    published = [
        (task, sql) for task in tasks for sql in sorted({s[task.index].strip() for s in systems})
    ]
    usual, bird = Scorer(spider), Scorer(spider, verifier="bird", reward="binary")
    serial = count()

    def singly(ours: Scorer, turn: Answers) -> None:
        for task, reply in turn:
            ours.score(reply, task.id)

    def batched(ours: Scorer, turn: Answers) -> None:
        ours.score_many([{"reply": reply, "task_id": task.id} for task, reply in turn])

    def theirs(turn: Answers) -> None:
        for task, reply in turn:
            compute_score_single(reply, task.gold, task.database.location)

    def report(name: str, score: Callable[[Answers], None], given: Answers) -> None:
        own = other = 0.0
        for part in _turns(given, _TURN_ANSWERS):
            # The comment makes each text new, so that nothing compiled earlier is of use.
            turn = [
                (task, f"<think>So.</think><solution>/* {next(serial)} */ {sql}</solution>")
                for task, sql in part
            ]
            own += _seconds(partial(score, turn)) / len(given)
            other += _seconds(partial(theirs, turn)) / len(given)
        _row(name, own, "skyrl-gym", other, faster=True)

    def needs_no_search(answer: tuple[Task, str]) -> bool:
        with patch.object(answers, "find_counterexample", return_value=None) as search:
            usual.score(f"/* probe */ {answer[1]}", answer[0].id)
        return not search.called

    golds = [(task, task.gold) for task in tasks]
    unsearched = list(filter(needs_no_search, published))  # It reads the tasks from the store.
    report("`score`, with `bird` and `binary`", partial(singly, bird), published)
    report("`score_many`, with `bird` and `binary`", partial(batched, bird), published)
    report("`score` by default, on the golds", partial(singly, usual), golds * 4)
    report(f"On {len(unsearched):,} answers with no search", partial(singly, usual), unsearched)
    report(f"On all {len(published):,} answers", partial(singly, usual), published)


def step_cost(spider: Path) -> None:
    prepare(spider, "spider-dev")
    dev, flags = Workload(spider, "spider-dev"), ("--data", str(spider), "--tokenizer", TOKENIZER)
    with serve(echo=True) as echo, serve(*flags) as server:
        microseconds_a_step([echo], dev.scripts("full", dev.tasks[:200]))
        for name, scripts in (
            ("A WebSocket step on a first visit, with the store filled", dev.first_pass("delta")),
            ("A warm WebSocket step", dev.scripts("delta")),
            ("The same in the `full` view", dev.scripts("full")),
        ):
            ours, theirs = microseconds_a_step([server, echo], scripts)
            _row(name, ours / 1e6, "OpenEnv's echo", theirs / 1e6)
        with (
            _release() as folder,
            serve(*flags, PYTHONPATH=folder, SQL_ENV_CACHE=f"{folder}/cache") as released,
        ):
            some = dev.tasks[::3]
            microseconds_a_step([released], dev.scripts("delta", some))
            ours, theirs = microseconds_a_step([server, released], dev.scripts("delta", some * 6))
            _row("A warm step again", ours / 1e6, f"Release {_RELEASE}", theirs / 1e6)


def transports(spider: Path) -> None:
    """One episode at a time: the server's cost by each protocol, and each client's own cost."""
    prepare(spider, "spider-dev")
    dev = Workload(spider, "spider-dev")
    tasks = dev.tasks[::2]
    with (
        serve("--data", str(spider), "--tokenizer", TOKENIZER) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        SQLEnvClient(server.url, return_tensors="np").sync() as waiting,
        asyncio.Runner() as runner,
    ):
        client = SQLEnvClient(server.url, return_tensors="np")

        def over_http(scripts: Iterable[Script]) -> None:
            for script in scripts:
                named = {
                    "episode_id": http.post("/reset", json=script.options).json()["episode_id"]
                }
                for text in script.replies:
                    if http.post("/step", json={"action": text, **named}).json()["done"]:
                        break

        async def over_socket(scripts: Iterable[Script]) -> None:
            async with server.connect() as session:
                for script in scripts:
                    await play(session, script)

        def by_sync_client(scripts: Iterable[Script]) -> None:
            for script in scripts:
                waiting.reset(task_id=script.options["task_id"])
                any(waiting.step(text).done for text in script.replies)

        async def by_async_client(scripts: Iterable[Script]) -> None:
            for script in scripts:
                await client.reset(task_id=script.options["task_id"])
                for text in script.replies:
                    if (await client.step(text)).done:
                        break

        def a_step(plain: Any, awaited: Any, clock: Callable[[], float]) -> tuple[float, float]:
            first = second = 0.0
            for turn in _turns(tasks, _TURN_EPISODES):
                first += _seconds(partial(plain, dev.scripts("delta", turn)), clock)
                second += _seconds(partial(runner.run, awaited(dev.scripts("delta", turn))), clock)
            return first / 4 / len(tasks), second / 4 / len(tasks)

        microseconds_a_step([server], dev.scripts("delta", tasks))
        ours, theirs = a_step(over_http, over_socket, server.cpu_seconds)
        _row("An HTTP step, on the server", ours, "A WebSocket step", theirs)
        ours, theirs = a_step(by_sync_client, by_async_client, time.process_time)
        _row("A step in the `sync()` client", ours, "The async client", theirs)
        runner.run(client.__aexit__(None, None, None))


def preparing(spider: Path) -> None:
    """Each side is a process with an empty store, which scores the golds of Spider train."""
    # Neighbouring tasks share a database, so the sample is of runs of them.
    runs = list(_turns(Workload(spider, "spider-train").tasks, 20))
    runs = Random(0).sample(runs, _PREPARED_TASKS // 20)
    with _release() as folder, ExitStack() as stack:
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", "-c", _PREPARER, spider],
                    env=os.environ | {"SQL_ENV_CACHE": f"{folder}/{name}", "PYTHONPATH": path},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                )
            )
            for name, path in (("ours", ""), ("theirs", folder))
        ]

        def seconds(side: Any, tasks: list[Task]) -> float:
            items = [{"reply": task.gold, "task_id": task.id} for task in tasks]
            print(json.dumps(items), file=side.stdin, flush=True)
            return float(side.stdout.readline()) / _PREPARED_TASKS

        spent = [[seconds(side, run) for side in sides] for run in runs]
    ours, theirs = map(sum, zip(*spent, strict=True))
    _row("Preparing a Spider task", ours, f"Release {_RELEASE}", theirs)


def long_golds(spider: Path) -> None:
    scorer = Scorer()

    def seconds(path: Path, arms: int, first: int) -> float:
        each = "SELECT name FROM items WHERE price > {0} AND shelf = {0}"
        gold = " UNION ".join(each.format(first + arm) for arm in range(arms))
        return _seconds(partial(scorer.score, gold, db=path, gold=gold))

    with TemporaryDirectory() as folder:
        path = Path(folder, "shop.sqlite")
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("CREATE TABLE items(id INTEGER PRIMARY KEY, name, price REAL, shelf INT)")
            rows = ((n, f"item {n}", n * 7 % 300 + 0.5, n % 120) for n in range(500))
            db.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", rows)
        seconds(path, 2, 0)  # It profiles the database.
        pairs = [(seconds(path, 100, first), seconds(path, 10, first)) for first in (1, 2, 3)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    _row("Preparing a gold of 100 UNION arms", ours, "One of 10", theirs)


def csv_import(spider: Path) -> None:
    with TemporaryDirectory() as folder:
        source = Path(folder, "orders.csv")
        import_csv.write_orders(source)
        ours = theirs = 0.0
        for turn in range(2):
            command = "-m", "sql_env.cli.main", "data", "import", source, "--out"
            ours += _program_seconds(*command, Path(folder, f"ours{turn}.sqlite")) / 2
            theirs += import_csv.baseline_seconds(source, Path(folder, f"plain{turn}.sqlite")) / 2
    _row("`data import` of a million CSV rows", ours, "`csv.reader` into SQLite", theirs)


TABLE = (first_calls, scorer, step_cost, transports, preparing, long_golds, csv_import)
HEADER = "| Measure | SQLEnv | Baseline | Its time | Ratio |\n|---|---:|---|---:|---:|"
