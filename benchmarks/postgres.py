"""PostgreSQL: how many tasks play, how well they are graded, and what a step costs.

    uv run --extra postgres python benchmarks/postgres.py $SQL_ENV_TEST_DATA [SECTION ...]

docs/benchmarks.md explains each figure.
"""

import argparse
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import cast
from unittest.mock import patch

import psutil
from harness import Script, Server, microseconds_a_step, serve
from reward import SOURCES, Case, records
from workload import Workload

from sql_env import Scorer, SQLEnvironment
from sql_env.errors import UsageError
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.postgres.cluster import join
from sql_env.server.engines.postgres.copies import TRIAL_SECONDS
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.audit import NEVER_DRAWN
from sql_env.server.grading.prepared.played import on_engine
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Verdict
from sql_env.vocabulary import ENGINE_NAMES, EngineName

Costs = dict[EngineName, float]

_WITH_DUMPS = ("bird", "defog", "pgexercises")
_TURN_EPISODES = 64
_prepared = PreparedTasks()


def _grade(task: Task, sql: str) -> Verdict:
    kind = kind_of(_prepared, task)
    return kind.verify(sql, kind.run(sql))


def _spelt_out(gold: Result) -> str:
    """The rows as literals."""
    rows = gold.rows or [(None,) * len(gold.columns)]
    values = ", ".join(f"({', '.join(map(sql_literal, row))})" for row in rows)
    return f"SELECT * FROM (VALUES {values}) AS {quote('rows')} WHERE {bool(gold.rows)}"


def _report(name: str, tasks: Iterable[Task]) -> None:
    tally, faults, copies, started = Counter[str](), Counter[str](), [], time.monotonic()
    for task in tasks:
        tally["tasks"] += 1
        kind = kind_of(_prepared, task)
        found = {finding.fault for finding in kind.audit()}
        faults.update(found & {*NEVER_DRAWN})
        with suppress(QueryError):
            kind.check()
            tally["play"] += 1
            tally["are drawn"] += kind.can_be_drawn()
            golds = (_grade(task, one.gold).score.total for one in task.for_each_gold())
            tally["have golds that score 1.0"] += set(golds) == {1.0}
            copy = _spelt_out(_prepared.key(task).expected.gold)
            if isinstance(kind.run(copy), Result):
                copies.append(_grade(task, copy))
    passed = sum(verdict.correct for verdict in copies)
    print(f"{name}:", ", ".join(f"{count} {what}" for what, count in tally.items()))
    print(f"  never drawn: {dict(faults)}; {time.monotonic() - started:.0f} s")
    print(
        f"  copies: {passed} of {len(copies)} pass ({passed / len(copies):.1%}),"
        f" mean {mean(verdict.score.total for verdict in copies):.3f}",
        flush=True,
    )


def spider(folder: Path) -> None:
    tasks = load_catalogue([folder / "spider"]).splits["spider-dev"]
    _report("spider-dev", (on_engine(_prepared, task, "postgres") for task in tasks))


def dumps(folder: Path) -> None:
    for name in _WITH_DUMPS:
        own = (folder / "beyond_spider" / name / "postgres").resolve()
        with TemporaryDirectory() as scratch:
            file = Path(scratch, f"{name}.jsonl")
            with file.open("w") as out:
                for record in records(own / "golds.jsonl"):
                    query, db = ";\n".join(record.pop("golds")), str(own / f"{record['db']}.sql")
                    task = record | {"query": query, "db": db, "engine": "postgres"}
                    print(json.dumps(task), file=out)
            _report(name, load_catalogue([file]).splits[name])


def translation(folder: Path) -> None:
    """How many of the tasks that SQLite plays keep their result."""
    others = [folder / "beyond_spider" / name / f"{name}.jsonl" for name in SOURCES]
    for name, tasks in load_catalogue([folder / "spider", *others]).splits.items():
        playable = [task for task in tasks if _runs(task)]
        kept = sum(_runs(on_engine(_prepared, task, "postgres")) for task in playable)
        print(f"{name}: {kept} of {len(playable)}", flush=True)


def _runs(task: Task) -> bool:
    try:
        kind_of(_prepared, task).check()
    except QueryError:
        return False
    return True


def verdicts(folder: Path) -> None:
    """The model-labelled answers of docs/benchmarks.md, translated as a gold is.

    Only those count that are right on the real database in both engines, so that the hidden
    variants decide.
    """
    others = [folder / "beyond_spider" / name / f"{name}.jsonl" for name in SOURCES]
    catalogue = load_catalogue([folder / "spider", *others])
    cases = [
        Case(catalogue.get(case["task_id"]), case["sql"], case["label"])
        for case in records(folder / "beyond_spider" / "verdicts.jsonl")
        if case["kind"] == "variants"
    ] + [
        Case(catalogue.at("spider-dev", case["index"]), case["sql"], case["label"])
        for case in records(folder / "verdicts" / "disputed.jsonl")
    ]
    tally = Counter[tuple[str, str]]()
    for task, sql, label in cases:
        if _runs(moved := on_engine(_prepared, task, "postgres")):
            translated = _prepared.open(moved.database).database.translate(sql)
            both = {"SQLite": _grade(task, sql), "PostgreSQL": _grade(moved, translated)}
            if all(verdict.correct or verdict.miss == "hidden_data" for verdict in both.values()):
                tally[label, "all"] += 1
                tally.update((label, engine) for engine in both if both[engine].correct)
    for label in ("right", "wrong"):
        counts = ", ".join(f"{e} {tally[label, e]}" for e in ("SQLite", "PostgreSQL"))
        print(f"of {tally[label, 'all']} {label} answers, accepted: {counts}")


def _scripts(work: Workload, engine: EngineName) -> Iterator[Script]:
    tasks = (on_engine(_prepared, task, engine) for task in work.tasks)
    return (replace(s, options=s.options | {"engine": engine}) for s in work.scripts("text", tasks))


@dataclass(frozen=True)
class _WithCluster(Server):
    """A server, and the cluster that it uses, which is not among its children."""

    cluster: Server

    def cpu_seconds(self) -> float:
        return super().cpu_seconds() + self.cluster.cpu_seconds()


def _start_cluster(cache: str) -> psutil.Process:
    """The keeper of the cluster that a server with this cache will join."""
    with patch.dict(os.environ, SQL_ENV_CACHE=cache):
        folder = join(Limits().query_memory_bytes)
    postmaster = int((folder.data / "postmaster.pid").read_text().split()[0])
    return cast(psutil.Process, psutil.Process(postmaster).parent())


def _proportional_megabytes(processes: Iterable[psutil.Process]) -> float:
    """Shared pages count once, where resident memory would count them for every backend."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # Idle connections come and go.
            total += process.memory_full_info().pss
    return total / 1e6


def speed(folder: Path) -> None:
    """The second pass over Spider dev, by a server for each engine and then with no server."""
    work, data = Workload(folder / "spider", "spider-dev"), f"--data={folder / 'spider'}"
    scripts = {e: [list(_scripts(work, e)) for _ in range(4)] for e in ENGINE_NAMES}
    with (
        TemporaryDirectory() as cache,
        serve(data, SQL_ENV_CACHE=cache) as one,
        serve(data, SQL_ENV_CACHE=cache) as other,
    ):
        keeper = _start_cluster(cache)
        both = _WithCluster(other.process, other.port, Server(keeper, 0))
        servers = dict(zip(scripts, (one, both), strict=True))
        for name, passes in (("first visit, empty store", [0]), ("warm", [1, 2])):
            turns = {e: [s for n in passes for s in scripts[e][n]] for e in scripts}
            _print_costs(name, _in_turns(servers, turns))
        cluster = [keeper, *keeper.children(recursive=True)]
        print(
            f"memory: {_proportional_megabytes([one.process]):.0f} MB for the SQLite server,"
            f" {_proportional_megabytes([other.process]):.0f} MB for the other, and"
            f" {_proportional_megabytes(cluster):.0f} MB for its cluster's"
            f" {len(cluster)} processes"
        )

    environment, own = SQLEnvironment(data=folder / "spider"), Server(psutil.Process(), 0)
    for number in (0, 3):  # The first pass warms up.
        costs = dict.fromkeys(scripts, 0.0)
        for start in range(0, len(work.tasks), _TURN_EPISODES):
            for engine in scripts:
                before = own.cpu_seconds()
                for script in islice(scripts[engine][number], start, start + _TURN_EPISODES):
                    environment.reset(**script.options)
                    any(environment.step(reply).done for reply in script.replies)
                costs[engine] += 1e6 * (own.cpu_seconds() - before) / (4 * len(work.tasks))
    _print_costs("warm, with no server", costs)


def scale(folder: Path) -> None:
    """A task on each database of Spider train, by one server and then by three more; and a kill."""
    spider = folder / "spider"
    tasks = {task.database: task for task in Workload(spider, "spider-train").tasks}.values()
    played = (on_engine(_prepared, task, "sqlite") for task in tasks)
    items = [{"reply": "SELECT 1", "task_id": task.id} for task in played if task.now is None]

    def play(server: Server, items: list[dict[str, str]]) -> None:
        scorer = Scorer(url=server.url, engine="postgres")
        for item in items:
            with suppress(UsageError):  # Its gold has no translation.
                scorer.score_many([item])

    with TemporaryDirectory() as cache, ExitStack() as stack:
        keeper = _start_cluster(cache)
        [postmaster] = keeper.children()
        for count in range(1, 5):
            server = stack.enter_context(serve(f"--data={spider}", SQL_ENV_CACHE=cache))
            play(server, items)
            if count in (1, 4):
                time.sleep(TRIAL_SECONDS)  # By then, workers have closed what they will.
                cluster = keeper.children(recursive=True)
                data = Path(postmaster.cwd())
                disk, template = (_disk_bytes(each) for each in (data, data / "base/1"))
                copies = len(list(data.glob("base/*")))
                print(
                    f"{len(items)} databases, {count} workers: {disk / 1e9:.2f} GB of disk, "
                    f"{copies} copies of a {template / 1e6:.1f} MB catalogue, "
                    f"{len(cluster)} processes, {_proportional_megabytes(cluster):.0f} MB",
                    flush=True,
                )
        started = time.monotonic()
        postmaster.kill()
        play(server, items[:1])
        print(f"the first grade after a kill: {time.monotonic() - started:.1f} s")


def _disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*"))


def _in_turns(servers: dict[EngineName, Server], scripts: dict[EngineName, list[Script]]) -> Costs:
    costs: dict[EngineName, list[float]] = {engine: [] for engine in servers}
    for start in range(0, len(scripts["sqlite"]), turn := len(scripts["sqlite"]) // 4):
        for engine, server in servers.items():
            costs[engine] += microseconds_a_step([server], scripts[engine][start : start + turn])
    return {engine: mean(own) for engine, own in costs.items()}


def _print_costs(name: str, costs: Costs) -> None:
    sqlite, postgres = costs.values()
    print(
        f"{name}: {postgres:.0f} µs against {sqlite:.0f} µs, {postgres / sqlite:.2f} x", flush=True
    )


SECTIONS = {
    section.__name__: section for section in (spider, dumps, translation, verdicts, speed, scale)
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sections", nargs="*", choices=[[], *SECTIONS], metavar="SECTION")
    arguments = parser.parse_args(argv)
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}", flush=True)
        SECTIONS[name](arguments.folder)


if __name__ == "__main__":
    main()
