"""What grading costs with no server: by size of database, and by kind of task."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import TOKENIZER, megabytes, own_cpu_seconds

from sql_env import SQLEnvironment
from sql_env.data import BUILT_IN
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import Task

_LOOKS = 50
_KIND_ROUNDS = 10


def _microseconds(work: Callable[[], object], times: int) -> float:
    before = own_cpu_seconds()
    for _ in range(times):
        work()
    return 1e6 * (own_cpu_seconds() - before) / times


def growth(spider: Path) -> None:
    task, serial = load_catalogue().get("ecommerce/1"), count()
    for factor, rounds in ((1, 200), (1000, 10), (4000, 3)):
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


def kinds(spider: Path) -> None:
    """Each turn of a built-in task gets a look, a wrong answer and its gold, in practice."""
    env, serial = SQLEnvironment(tokenizer=TOKENIZER, return_tensors="np"), count()
    splits = load_catalogue().splits
    groups = {"question": [*splits["ecommerce"], *splits["school"]]}
    groups |= {
        name.removesuffix("s"): [*splits[name]] for name in ("repairs", "writes", "dialogues")
    }

    def play(tasks: list[Task]) -> None:
        for task in tasks:
            table = env.reset(task_id=task.id, view="delta").schema.split()[0]
            for turn in task.turns():
                for reply in (f"SAMPLE {table}", f"QUERY {_wrong(turn)}", f"QUERY {turn.gold}"):
                    env.step(reply + f" /* {next(serial)} */" * reply.startswith("QUERY"))

    spent = dict.fromkeys(groups, 0.0)
    for round_number in range(_KIND_ROUNDS + 1):  # The first prepares the tasks.
        for name, tasks in groups.items():
            steps = 3 * _KIND_ROUNDS * sum(len(task.turns()) for task in tasks)
            spent[name] += bool(round_number) * _microseconds(partial(play, tasks), 1) / steps
    for name, cost in spent.items():
        print(f"{name}: {cost:.0f} µs a step, {cost / spent['question']:.2f} x a question's")

    write = {"db": "db", "kind": "write", "question": "Restock what is sold out with 10."}
    gold = "UPDATE products SET stock = 10 WHERE stock = 0"
    for factor in (1, 1000, 4000, 16_000):
        with TemporaryDirectory() as folder:
            Path(folder, "big.jsonl").write_text(json.dumps(write | {"query": gold}))
            size = _enlarged(Path(folder, "db"), factor)
            big = SQLEnvironment(data=Path(folder, "big.jsonl"), return_tensors="np")

            def answer(env: SQLEnvironment = big) -> None:
                env.reset(task_id="big/0")
                assert env.step(f"ANSWER {gold} /* {next(serial)} */").correct

            answer()
            print(f"a write in {size / 1e6:.1f} MB: {_microseconds(answer, 500):.0f} µs an episode")


def _wrong(task: Task) -> str:
    """It runs, and so is compared on every variant."""
    gold = task.gold.rstrip("; ")
    if task.kind != "write":
        return f"SELECT *, 1 AS extra FROM ({gold})"
    if task.database.name == "ecommerce":
        return f"{gold}; UPDATE products SET stock = stock + 1 WHERE price > 500"
    return f"{gold}; UPDATE Courses SET credits = credits + 1 WHERE credits < 3"


def _enlarged(path: Path, factor: int) -> int:
    path.write_bytes(BUILT_IN["ecommerce"]())
    with closing(sqlite3.connect(path)) as db, db:
        columns = "customer_id, product_id, quantity, total_amount, order_date, status"
        copy = f"INSERT INTO orders ({columns}) SELECT {columns} FROM orders WHERE order_id <= 600"
        for _ in range(factor - 1):
            db.execute(copy)
    return path.stat().st_size
