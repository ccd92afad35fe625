"""What a step costs with no server: beside skyrl-gym, and as the database grows."""

import json
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import psutil
from harness import TOKENIZER, megabytes

from sql_env import SQLEnvironment
from sql_env.data import BUILT_IN
from sql_env.server.tasks.catalogue import load_catalogue

_LOOKS = 50


def _cpu_seconds() -> float:
    """Ours and our sandboxes'."""
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def _microseconds(work: Callable[[], object], times: int) -> float:
    before = _cpu_seconds()
    for _ in range(times):
        work()
    return 1e6 * (_cpu_seconds() - before) / times


def skyrl(spider: Path) -> None:
    from skyrl_gym.envs.sql.env import SQLEnv, Text2SQLEnvConfig

    tasks, serial = load_catalogue().splits["ecommerce"][:8], count()
    with TemporaryDirectory() as folder:
        file = Path(folder, "spider/database/shop/shop.sqlite")
        file.parent.mkdir(parents=True)
        file.write_bytes(BUILT_IN["ecommerce"]())

        def ours(task_id: str, gold: str) -> SQLEnvironment:
            env = SQLEnvironment(tokenizer=TOKENIZER, return_tensors="np")
            env.reset(task_id=task_id, mode="exam")
            return env

        def theirs(task_id: str, gold: str) -> SQLEnv:
            extras = {"db_id": "shop", "data": "spider", "reward_spec": {"ground_truth": gold}}
            return SQLEnv(Text2SQLEnvConfig(db_path=folder), extras)

        def graded_step(make: Callable, suffix: Callable[[], str]) -> float:
            ready = [
                (make(t.id, t.gold), f"<think>So.</think><solution>{t.gold}{suffix()}</solution>")
                for t in tasks
                for _ in range(10)
            ]
            before = _cpu_seconds()
            steps = [env.step(reply) for env, reply in ready]
            spent = _cpu_seconds() - before
            if {s["reward"] if isinstance(s, dict) else s.reward for s in steps} != {1.0}:
                raise RuntimeError("a gold did not get full marks")
            return 1e6 * spent / len(ready)

        graded_step(ours, str)
        for name, suffix in (("unique text", lambda: f" /* {next(serial)} */"), ("same text", str)):
            rounds = [(graded_step(ours, suffix), graded_step(theirs, suffix)) for _ in range(10)]
            own, other = (mean(column) for column in zip(*rounds, strict=True))
            print(f"{name}: {own:.0f} µs against {other:.0f} µs, {other / own:.2f} x as fast")


def growth(spider: Path) -> None:
    task, serial = load_catalogue().get("ecommerce/1"), count()
    for factor, rounds in ((1, 200), (10, 200), (1000, 50), (25_000, 3)):
        with TemporaryDirectory() as folder:
            file = Path(folder, "big.jsonl")
            file.write_text(json.dumps({"db": "db", "question": task.question, "query": task.gold}))
            size = _enlarged(Path(folder, "db"), factor)
            env = SQLEnvironment(tokenizer=TOKENIZER, data=file, return_tensors="np")

            def episode(*replies: str, env: SQLEnvironment = env) -> None:
                env.reset(task_id="big/0")
                for reply in replies:
                    env.step(reply.format(next(serial)))

            verdict = partial(episode, task.gold + " /* {} */")
            first = _microseconds(verdict, 1)
            reset = _microseconds(episode, _LOOKS)
            describe, sample = (
                (_microseconds(partial(episode, *[f"{verb} orders"] * 9), _LOOKS) - reset) / 9
                for verb in ("DESCRIBE", "SAMPLE")
            )
            print(
                f"{factor} x ({size / 1e6:.1f} MB): first episode {first / 1000:.0f} ms;"
                f" reset {reset:.0f}, describe {describe:.0f}, sample {sample:.0f},"
                f" verdict {_microseconds(verdict, rounds) - reset:.0f} µs;"
                f" {megabytes(psutil.Process()):.0f} MB resident"
            )


def _enlarged(path: Path, factor: int) -> int:
    path.write_bytes(BUILT_IN["ecommerce"]())
    with closing(sqlite3.connect(path)) as db, db:
        columns = "customer_id, product_id, quantity, total_amount, order_date, status"
        copy = f"INSERT INTO orders ({columns}) SELECT {columns} FROM orders WHERE order_id <= 600"
        for _ in range(factor - 1):
            db.execute(copy)
    return path.stat().st_size
