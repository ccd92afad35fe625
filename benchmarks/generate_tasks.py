"""What `sql-env data generate` writes for the databases that are named, 200 tasks each.

With none, the time that it takes for a million rows. The baseline then runs each of the golds
that it wrote, once, with Python's own SQLite.
"""

import json
import random
import re
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from sql_env import Scorer

TASKS = 200
GENERATE = [sys.executable, "-m", "sql_env.cli.main", "data", "generate", "--count", str(TASKS)]
FEATURES = {
    "three joins": r"( JOIN .*){3}",
    "conditional aggregate": r"SUM\(CASE WHEN",
    "date arithmetic": r"julianday|::date",
    "window": r" OVER \(",
    # A product of columns, or a ratio of two sums. Shares, rates and durations are counted above.
    "derived measure": r"[\w\"] \* [a-z]+\.|SUM\([\w\"]+ \* |NULLIF\(SUM\([^()]+\), 0\)",
}
CUSTOMERS, PRODUCTS, ORDERS = 50_000, 2_000, 948_000
SCHEMA = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, age INTEGER);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, category TEXT, price REAL);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers(id),
    product_id INTEGER REFERENCES products(id), status TEXT, quantity INTEGER, amount REAL,
    order_date TEXT
);
"""
STATUSES = ("placed", "shipped", "delivered", "returned")


def write_shop(path: Path) -> None:
    below = random.Random(0).randrange

    def order(n: int) -> tuple[object, ...]:
        day = f"{2020 + below(5)}-{below(12) + 1:02}-{below(28) + 1:02}"
        amounts = below(9) + 1, below(10**6) / 100
        return n, below(CUSTOMERS), below(PRODUCTS), STATUSES[below(4)], *amounts, day

    customers = (
        (n, f"Customer {n}", f"City {below(40)}", 18 + below(60)) for n in range(CUSTOMERS)
    )
    products = (
        (n, f"Product {n}", f"Kind {below(12)}", below(10**4) / 10) for n in range(PRODUCTS)
    )
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(SCHEMA)
        connection.executemany("INSERT INTO customers VALUES (?, ?, ?, ?)", customers)
        connection.executemany("INSERT INTO products VALUES (?, ?, ?, ?)", products)
        connection.executemany(
            "INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?, ?)", map(order, range(ORDERS))
        )


def baseline_seconds(database: Path, golds: list[str]) -> float:
    start = time.process_time()
    with closing(sqlite3.connect(database)) as connection:
        for gold in golds:
            connection.execute(gold).fetchall()
    return time.process_time() - start


def describe(database: str) -> None:
    with TemporaryDirectory() as folder:
        out = Path(folder, "tasks.jsonl")
        subprocess.run([*GENERATE, database, "--out", str(out)], check=True)
        golds = {t["id"]: t["query"] for t in map(json.loads, out.read_text().splitlines())}
        scorer = Scorer(out)
        full = sum(scorer.score(sql, f"tasks/{n}").reward == 1 for n, sql in golds.items())
    print(f"{Path(database).stem}: {full} of {len(golds)} golds score 1.0")
    for name, pattern in FEATURES.items():
        print(
            f"  {name}: {sum(bool(re.search(pattern, g)) for g in golds.values()) / len(golds):.1%}"
        )


def time_large_shop() -> None:
    with TemporaryDirectory() as folder:
        database, out = Path(folder, "shop.sqlite"), Path(folder, "tasks.jsonl")
        write_shop(database)
        start = time.perf_counter()
        subprocess.run([*GENERATE, str(database), "--out", str(out)], check=True)
        print(f"seconds by the clock: {time.perf_counter() - start:.0f}")
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = usage.ru_utime + usage.ru_stime
        golds = [json.loads(line)["query"] for line in out.read_text().splitlines()]
        print(f"tasks written: {len(golds)}")
        print(f"CPU seconds, with its sandboxes: {seconds:.0f}")
        print(f"times the baseline: {seconds / baseline_seconds(database, golds):.1f}")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        describe(path)
    if not sys.argv[1:]:
        time_large_shop()
