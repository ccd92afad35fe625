"""How right the reward is on dialogues, repairs and writes.

    uv run python benchmarks/kinds.py $SQL_ENV_TEST_DATA

Repairs are generated from Spider dev, and writes for each of its databases. docs/benchmarks.md has
each figure. The cost of a step is the `kinds` section of speed.py.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import sqlglot
from sqlglot import exp

from sql_env.server.engines.lexer import sql_literal
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import Task

_WRITES_A_DATABASE = 25
_REPAIRS = 500

prepared = PreparedTasks()


def score(task: Task, sql: str) -> float:
    kind = kind_of(prepared, task)
    return kind.verify(sql, kind.run(sql)).score.total


def golds(tasks: Sequence[Task]) -> None:
    tally: Counter[str] = Counter()
    for turn in (turn for task in tasks for turn in task.turns()):
        try:
            tally["score 1.0" if score(turn, turn.gold) == 1 else "SCORE LESS"] += 1
        except QueryError:
            tally["do not run"] += 1
    undrawn = sum(not kind_of(prepared, task).can_be_drawn() for task in tasks)
    counts = ", ".join(f"{count} {what}" for what, count in tally.items())
    print(f"  golds: {counts}; {undrawn} of {len(tasks)} tasks are never drawn", flush=True)


def report(name: str, tasks: Iterable[Task], policy: Callable[[Task], str | None]) -> None:
    """A policy gives None for a task to which it does not apply."""
    scores = [score(task, sql) for task in tasks if (sql := policy(task))]
    print(f"  {name}: {scores.count(1)} of {len(scores)} pass, mean {mean(scores):.3f}", flush=True)


def _rewritten(task: Task, condition: Callable[[exp.Expr], str | None]) -> str | None:
    """The gold, with another condition in each statement, and in each SELECT that is inserted."""
    statements, is_changed = sqlglot.parse(task.gold, task.database.engine.dialect), False
    for statement in filter(None, statements):
        parts = [statement]
        if isinstance(statement, exp.Insert):
            parts = [s for s in statement.find_all(exp.Select) if s.parent_select is None]
        for part in parts:
            if part.args.get("where") and (text := condition(part)):
                part.set("where", exp.Where(this=exp.Var(this=text)))
                is_changed = True
    texts = (statement.sql(task.database.engine.dialect) for statement in statements if statement)
    return "; ".join(texts) if is_changed else None


def with_real_ids(task: Task) -> str | None:
    """It applies where the prompt leaves out one of the ids."""
    opened, dialect = prepared.open(task.database), task.database.engine.dialect
    tables = {name.lower(): table for name, table in opened.tables.items()}
    prompt = " ".join(filter(None, (task.question, task.hint, task.evidence)))

    def ids(part: exp.Expr) -> str | None:
        is_select = isinstance(part, exp.Select)
        source = part.args["from_"].this if is_select else part.this
        if source.name.lower() not in tables or (not is_select and part.args.get("from_")):
            return None
        key = tables[source.name.lower()].primary_key
        column = exp.column(key[0] if len(key) == 1 else "rowid", source.alias_or_name, quoted=True)
        query = exp.select(column).from_(source.copy()).where(part.args["where"].this.copy())
        query.set("joins", [join.copy() for join in part.args.get("joins") or ()])
        query.set("with_", (clause := part.root().args.get("with_")) and clause.copy())
        found = dict.fromkeys(value for (value,) in opened.database.run(query.sql(dialect)).rows)
        if all(re.search(rf"\b{re.escape(str(value))}\b", prompt) for value in found):
            return None
        return f"{column.sql(dialect)} IN ({', '.join(map(sql_literal, found))})"

    return _rewritten(task, ids)


def writes(tasks: Sequence[Task]) -> None:
    golds(tasks)

    def untouched(task: Task) -> str:
        table = next(iter(prepared.key(task).expected.gold.tables))
        return f"DELETE FROM {task.database.engine.name_text(table)} WHERE 0"

    report("changing nothing", tasks, untouched)
    report("changing every row", tasks, lambda task: _rewritten(task, lambda _: "1 = 1"))
    report("the real rows' ids", tasks, with_real_ids)


def repairs(tasks: Sequence[Task]) -> None:
    golds(tasks)
    report("the faulty query as it is", tasks, lambda task: task.faulty_query)


def generated(source: Path, kind: str, count: int, out: Path, *flags: str) -> Sequence[Task]:
    command = [Path(sys.executable).with_name("sql-env"), "data", "generate", source, *flags]
    command += ["--kind", kind, "--count", str(count), "--out", out]
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return load_catalogue([out]).splits[out.stem]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    splits = load_catalogue([folder / "spider", folder / "dialogues"]).splits
    for name in ("dialogues", "sparc-dev", "cosql-dev"):
        print(name)
        golds(splits[name])
    with TemporaryDirectory() as scratch:
        print("repairs")
        repairs(splits["repairs"])
        print("repairs generated from Spider dev")
        repairs(generated(folder / "spider/dev.json", "repair", _REPAIRS, Path(scratch, "r.jsonl")))
        print("writes")
        writes(splits["writes"])
        print("writes generated for Spider dev's databases")
        files = dict.fromkeys(Path(str(task.database.location)) for task in splits["spider-dev"])
        made = (
            generated(file, "write", _WRITES_A_DATABASE, Path(scratch, f"{file.stem}.jsonl"))
            for file in files
        )
        writes([task for tasks in made for task in tasks])


if __name__ == "__main__":
    main()
