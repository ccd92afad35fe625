"""Memory and time to serve a task file of SynSQL's size and form.

The file is made up: one indented JSON array of 2,544,390 tasks, each with a long `cot`, on 16,583
databases. It needs 12 GB in the temporary folder. Give a smaller count as the argument to try less.
The baseline for the first opening parses the same tasks with `json`, one by one, and keeps nothing.
"""

import json
import os
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

TASKS, DATABASES, EPISODES = 2_544_390, 16_583, 100
COMPLEXITIES = ("Simple", "Moderate", "Complex", "Highly Complex")
WORDS = "Join each order to the customer who placed it, and total what they spent — by city.\n"
GOLD = """WITH spending AS (
    SELECT c.city, c.name, sum(o.total) AS spent
    FROM customers AS c JOIN orders AS o ON o.customer_id = c.id
    WHERE o.total < {limit}
    GROUP BY c.id
)
SELECT city, count(*) AS customers, avg(spent) AS average_spent, max(spent) AS most_spent
FROM spending GROUP BY city ORDER BY average_spent DESC;"""
SCRIPT = """
CREATE TABLE customers(id INTEGER PRIMARY KEY, name TEXT, city TEXT);
CREATE TABLE orders(id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers, total REAL);
INSERT INTO customers VALUES (1, 'Ann', 'Oslo'), (2, 'Bo', 'Rome');
INSERT INTO orders VALUES (1, 1, 5.5), (2, 2, 7.25);
"""


def task_text(number: int, count: int) -> str:
    task = {
        "db_id": f"shop_{number * DATABASES // count}",
        "sql_complexity": COMPLEXITIES[number % 4],
        "question_style": "Formal",
        "question": f"{number}. {WORDS * 3}",
        "external_knowledge": WORDS * (number % 3),
        "cot": WORDS * 31,
        "sql": GOLD.format(limit=number + 10),
    }
    return json.dumps(task, indent=2, ensure_ascii=False)


def write_set(folder: Path, count: int) -> None:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(SCRIPT)
        content = connection.serialize()
    for number in range(DATABASES):
        (place := folder / f"databases/shop_{number}").mkdir(parents=True)
        (place / f"shop_{number}.sqlite").write_bytes(content)
    with (folder / "data.json").open("w", encoding="utf-8") as file:
        file.writelines(",["[n == 0] + "\n" + task_text(n, count) for n in range(count))
        file.write("\n]")


def baseline_seconds(count: int) -> float:
    texts = [task_text(number, count) for number in range(1000)]
    start = time.process_time()
    for text in texts * 50:
        json.loads(text)
    return (time.process_time() - start) * count / 50_000


def serve(folder: str) -> None:
    """Runs in a process of its own, so that the peak is that of serving alone."""
    start = time.perf_counter()
    from sql_env.server.sql_environment import SQLEnvironment

    imported = time.perf_counter()
    env = SQLEnvironment(data=folder, return_tensors=None)
    opened = time.perf_counter()
    solved = 0
    for seed in range(EPISODES):
        number = int(env.reset(seed=seed).task_id.partition("/")[2])
        solved += bool(env.step(f"ANSWER {GOLD.format(limit=number + 10)}").correct)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"  seconds to import the package: {imported - start:.1f}")
    print(f"  seconds to open {env.num_tasks('data'):,} tasks: {opened - imported:.1f}")
    print(f"  drawn episodes solved by their gold: {solved} of {EPISODES}")
    print(f"  peak memory, MB: {peak * (1 if sys.platform == 'darwin' else 1024) // 10**6}")


def search(folder: str) -> None:
    """The web page's search for words that no question has, so that no match ends it early."""
    from fastapi.testclient import TestClient

    from sql_env.server.app import create_app

    with TestClient(create_app(data=[folder])) as http:
        for text, where in (("zebra", "no task"), ("average", "every gold"), ("zq", "no task")):
            began, start = time.perf_counter(), 0
            while start is not None:
                query = {"split": "data", "text": text, "start": str(start)}
                start = http.get("/web/search", params=query).json()["resume"]
            print(f"seconds to search for {text}, in {where}: {time.perf_counter() - began:.2f}")


def hand_over(folder: str) -> None:
    """What a trainer waits for. It needs the `trl` extra."""
    import datasets  # noqa: F401  (Its import is not counted.)

    from sql_env.datatools.export import trainer_rows
    from sql_env.integrations.trl import task_dataset
    from sql_env.server.episode.resources import load_resources, settings_for

    start = time.perf_counter()
    dataset = task_dataset("data", data=folder)
    first = dataset[len(dataset) // 2]["task_id"]
    print(f"seconds to open, make a data set and read {first}: {time.perf_counter() - start:.1f}")
    resources, start = load_resources(settings_for(folder)), time.process_time()
    count = sum(1 for _ in trainer_rows(resources, resources.catalogue.splits["data"][:5000], {}))
    print(f"rows exported in a second: {count / (time.process_time() - start):,.0f}")


def main(count: int) -> None:
    with TemporaryDirectory() as scratch:
        folder, cache = Path(scratch, "SynSQL-2.5M"), Path(scratch, "cache")
        write_set(folder, count)
        print(f"file, MB: {(folder / 'data.json').stat().st_size // 10**6}")
        print(f"baseline, seconds: {baseline_seconds(count):.1f}")
        for turn in ("first", "second"):
            print(f"{turn} opening", flush=True)
            command = [sys.executable, __file__, "--serve", str(folder)]
            subprocess.run(command, env=os.environ | {"SQL_ENV_CACHE": str(cache)}, check=True)
        print(f"index, MB: {sum(f.stat().st_size for f in cache.glob('tasks/*')) // 10**6}")
        os.environ["SQL_ENV_CACHE"] = str(cache)
        hand_over(str(folder))
        search(str(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else TASKS)
