"""Peak memory and CPU time of `sql-env data import` on a million CSV rows.

The baseline reads the same file with `csv` and inserts every cell as text: no types, no keys.
"""

import csv
import random
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

ROWS = 1_000_000
HEADER = ("id", "zip", "email", "quantity", "amount", "day")


def write_orders(path: Path) -> None:
    dice = random.Random(0)
    with path.open("w") as file:
        file.write(",".join(HEADER) + "\n")
        for n in range(ROWS):
            r = dice.getrandbits(32)
            file.write(
                f"{n},{r % 10**5:05},user{r}@example.com,{r % 9},{r % 10**6 / 100},"
                f"2024-{r % 12 + 1:02}-{r % 28 + 1:02}\n"
            )


def baseline_seconds(source: Path, out: Path) -> float:
    start = time.process_time()
    with source.open(newline="") as file, closing(sqlite3.connect(out)) as connection, connection:
        connection.execute(f"CREATE TABLE orders({', '.join(HEADER)})")
        connection.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?)", csv.reader(file))
    return time.process_time() - start


def main() -> None:
    with TemporaryDirectory() as folder:
        source, out = Path(folder, "orders.csv"), Path(folder, "orders.sqlite")
        write_orders(source)
        command = [sys.executable, "-m", "sql_env.cli.main", "data", "import", str(source)]
        subprocess.run([*command, "--out", str(out)], check=True, stdout=subprocess.DEVNULL)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = usage.ru_utime + usage.ru_stime
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        with closing(sqlite3.connect(out)) as connection:
            print(
                f"rows imported: {connection.execute('SELECT count(*) FROM orders').fetchone()[0]}"
            )
        print(f"CSV size, MB: {source.stat().st_size // 10**6}")
        print(f"peak memory, MB: {peak_bytes // 10**6}")
        print(f"CPU seconds: {seconds:.1f}")
        baseline = baseline_seconds(source, Path(folder, "baseline.sqlite"))
        print(f"times the baseline: {seconds / baseline:.1f}")


if __name__ == "__main__":
    main()
