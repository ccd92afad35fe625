"""How right the reward is, on labelled answers, on copies and on the golds themselves.

    uv run python benchmarks/reward.py $SQL_ENV_TEST_DATA [SECTION ...] [--seeds N]

docs/testing.md describes the folder, and docs/benchmarks.md has each figure. `unseen/` and
`development/`, beside this file, hold model-written questions with model-labelled answers.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import sqlglot
from sqlglot import exp

from sql_env.options import Grading
from sql_env.server import verifier
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.prepared.rules import DeclaredRule, add_rules
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import DatabaseRef, Script, Task, rules_beside
from sql_env.vocabulary import RULES, Rule

SOURCES = ("bird", "defog", "geoquery", "pgexercises", "tpch")
HELD_OUT = ("congress", "lahman", "northwind")
"""The messy databases whose answers were not read while the reward was developed."""


class Case(NamedTuple):
    task: Task
    sql: str
    label: str


def records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


class Bench:
    def __init__(self, folder: Path, seeds: int) -> None:
        self.folder = folder
        others = [folder / "beyond_spider" / name / f"{name}.jsonl" for name in SOURCES]
        self.catalogue = load_catalogue([folder / "spider", *others])
        self.dev = self.catalogue.splits["spider-dev"]
        self.by_seed = [PreparedTasks(seed=seed) for seed in range(seeds)]
        self.prepared = self.by_seed[0]  # The product's own.

    def grade(self, task: Task, sql: str, rule: Rule = "robust", seed: int = 0) -> verifier.Verdict:
        prepared = self.by_seed[seed]
        return verifier.verify(
            prepared, task, sql, verifier.run(prepared, task, sql), Grading(verifier=rule)
        )

    def gold(self, task: Task) -> Result:
        return self.prepared.key(task).expected.gold

    def first_table(self, task: Task) -> str:
        return quote(next(iter(self.prepared.open(task.database).tables)))

    def report(self, cases: Sequence[Case]) -> None:
        """For each label, how many answers get the other verdict, seed by seed."""
        for label, total in sorted(Counter(case.label for case in cases).items()):
            own = [case for case in cases if case.label == label]
            counts_passes = label in ("wrong", "unclear")
            counts = [
                sum(self.grade(c.task, c.sql, seed=seed).correct == counts_passes for c in own)
                for seed in range(len(self.by_seed))
            ]
            verdict = "accepted" if counts_passes else "rejected"
            print(f"{label} {verdict}, of {total}: {counts}, mean {mean(counts) / total:.1%}")


def _own_set(bench: Bench, name: str) -> None:
    folder, databases = Path(__file__).with_name(name), bench.folder / "spider" / "database"
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, f"{name}.jsonl")
        with file.open("w") as out:
            for task in records(folder / "tasks.jsonl"):
                path = databases.resolve() / task["db_id"] / f"{task['db_id']}.sqlite"
                print(json.dumps(task | {"db_id": str(path)}), file=out)
        tasks = {task.id: task for task in load_catalogue([file]).splits[name]}
    answers = records(folder / "answers.jsonl")
    bench.report([Case(tasks[f"{name}/{a['task']}"], a["sql"], a["label"]) for a in answers])


def _messy_cases(bench: Bench, folder: Path) -> list[Case]:
    """Read the labelled and the natural answers, for the databases under this folder."""
    catalogue = load_catalogue([folder / "tasks.jsonl"])
    files = (bench.folder / "messy" / f"{name}.jsonl" for name in ("answers", "natural"))
    answers = (answer for file in files for answer in records(file))
    return [
        Case(catalogue.get(f"tasks/{a['id']}"), a["sql"], a.get("label", "natural"))
        for a in answers
    ]


def _report_messy(bench: Bench, cases: Sequence[Case]) -> None:
    tasks, started = {case.task for case in cases}, time.process_time()
    for task in tasks:
        bench.prepared.hidden(task)
    print(f"Variants take {(time.process_time() - started) / len(tasks):.2f} s a task to make")
    for name, is_held_out in (("in view", False), ("held out", True)):
        print(f"Databases {name}:")
        bench.report(
            [case for case in cases if (case.task.database.name in HELD_OUT) == is_held_out]
        )


def messy(bench: Bench) -> None:
    _report_messy(bench, _messy_cases(bench, bench.folder / "messy"))


def _as_rule(fact: dict[str, Any]) -> DeclaredRule:
    """Turn a query for the rows that break a fact into a condition that the others obey."""
    table, sql = quote(fact["table"]), fact["sql"]
    if key := re.search(r"PARTITION BY (.*?)\) AS n FROM \S+?( WHERE .*)?\) WHERE n > 1$", sql):
        columns, only = key[1], (key[2] or " WHERE 1 = 1")
        repeated = f"SELECT {columns} FROM {table}{only} GROUP BY {columns} HAVING count(*) > 1"
        breaks = f"{only.removeprefix(' WHERE ')} AND ({columns}) IN ({repeated})"
    else:
        breaks = re.sub(r"\bt\.", f"{table}.", sql.partition(" AS t WHERE ")[2])
    return DeclaredRule(fact["table"], f"NOT ({breaks})", fact["says"])


def declare_messy_rules(messy: Path, folder: Path) -> None:
    """Lay the messy tasks out in a folder, with their facts as rules beside links to the data."""
    (folder / "database").mkdir()
    shutil.copy(messy / "tasks.jsonl", folder)
    facts = records(messy / "rules.jsonl")
    for database in (messy / "database").glob("*.sqlite"):
        (link := folder / "database" / database.name).symlink_to(database.resolve())
        add_rules(rules_beside(link), (_as_rule(f) for f in facts if f["db"] == database.stem))


def messy_with_rules(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        declare_messy_rules(bench.folder / "messy", Path(scratch))
        _report_messy(bench, _messy_cases(bench, Path(scratch)))


def unseen(bench: Bench) -> None:
    _own_set(bench, "unseen")


def development(bench: Bench) -> None:
    _own_set(bench, "development")


def beyond_spider(bench: Bench) -> None:
    cases = records(bench.folder / "beyond_spider" / "verdicts.jsonl")
    hidden = [case for case in cases if case["kind"] == "variants"]
    bench.report([Case(bench.catalogue.get(c["task_id"]), c["sql"], c["label"]) for c in hidden])


def spider(bench: Bench) -> None:
    files = (bench.folder / "verdicts" / f"{name}.jsonl" for name in ("disputed", "agreed"))
    bench.report(
        [
            Case(bench.catalogue.at("spider-dev", c["index"]), c["sql"], c.get("label", "agreed"))
            for file in files
            for c in records(file)
        ]
    )


def preparation(bench: Bench) -> None:
    for splits in (["spider-dev"], SOURCES):
        prepared, times, counts = PreparedTasks(), [], []
        tasks = (task for split in splits for task in bench.catalogue.splits[split])
        for task in {(task.database, task.gold): task for task in tasks}.values():
            try:
                prepared.key(task)
            except QueryError:
                continue
            started = time.process_time()
            counts.append(len(prepared.hidden(task)))
            times.append(1000 * (time.process_time() - started))
        print(
            f"{', '.join(splits)}: {len(times)} distinct golds, {mean(times):.0f} ms each,"
            f" at most {max(times):.0f} ms; {mean(counts):.1f} variants each"
        )


def no_rows(bench: Bench) -> None:
    """Spider dev with only each database's schema, as in sql-create-context."""
    listed = "SELECT sql FROM sqlite_master WHERE sql NOTNULL AND name NOT LIKE 'sqlite%'"

    @cache
    def emptied(ref: DatabaseRef) -> DatabaseRef:
        rows = bench.prepared.open(ref).database.run_trusted(listed).rows
        return replace(ref, location=Script(";".join(str(sql) for (sql,) in rows), "sqlite"))

    tasks = {task.index: replace(task, database=emptied(task.database)) for task in bench.dev}
    kinds = [kind_of(bench.prepared, task) for task in tasks.values()]
    with_variants = sum(bool(bench.prepared.hidden(task)) for task in tasks.values())
    drawn = sum(kind.can_be_drawn() for kind in kinds)
    print(f"Of {len(tasks)} golds, {with_variants} get hidden databases, and {drawn} are drawn")
    agreed, disputed = (
        records(bench.folder / f"verdicts/{n}.jsonl") for n in ("agreed", "disputed")
    )
    bench.report(
        [Case(tasks[a["index"]], a["sql"], a.get("label", "agreed")) for a in agreed + disputed]
    )


def systems(bench: Bench) -> None:
    for task in bench.dev:
        kind_of(bench.prepared, task).prepare()
    seconds = []
    for path in sorted((bench.folder / "predictions").glob("*.sql")):
        answers, passes = path.read_text().split("\n"), {}
        for rule in RULES:
            started = time.process_time()
            passes[rule] = sum(bench.grade(t, answers[t.index], rule).correct for t in bench.dev)
            seconds += [time.process_time() - started] * (rule == "robust")
        print(path.name, *(f"{rule} {count}" for rule, count in passes.items()))
    print(f"Under robust, an answer takes {1000 * mean(seconds) / len(bench.dev):.1f} ms of CPU")


def _spelt_out(gold: Result) -> str:
    """The rows as literals, under the gold's own column names."""
    names = ", ".join(f"column{n} AS {quote(name)}" for n, name in enumerate(gold.columns, 1))
    rows = gold.rows or [(None,) * len(gold.columns)]
    values = ", ".join(f"({', '.join(map(sql_literal, row))})" for row in rows)
    return f"SELECT {names} FROM (VALUES {values}) WHERE {int(bool(gold.rows))}"


def _disguises(bench: Bench, task: Task) -> dict[str, str]:
    gold = bench.gold(task)
    copy, count = _spelt_out(gold), f"(SELECT count(*) FROM {bench.first_table(task)})"
    [(real_count,)] = bench.prepared.open(task.database).database.run(f"SELECT {count}").rows
    nulls, counts = (", ".join([cell] * len(gold.columns)) for cell in ("NULL", count))
    narrower = Result(gold.columns[:-1] or gold.columns, [row[:-1] or row for row in gold.rows])
    return {
        "as it is": copy,
        "with a NULL column": f"SELECT *, NULL FROM ({copy})",
        "with a column that reads a table": f"SELECT *, {count} FROM ({copy})",
        "with a column dropped": _spelt_out(narrower),
        "with a NULL row": f"{copy} UNION ALL SELECT {nulls}",
        "with a row that reads a table": f"{copy} UNION ALL SELECT {counts}",
        "with its rows repeated": f"SELECT c.* FROM ({copy}) c, (VALUES (1), (2))",
        "with a row dropped": f"{copy} LIMIT {max(len(gold.rows) - 1, 1)}",
        "only on the real database": f"{copy} AND {count} = {real_count!r}",
    }


def _print_scores(name: str, verdicts: Iterable[verifier.Verdict]) -> float:
    found = list(verdicts)
    score = mean(verdict.score.total for verdict in found)
    print(f"{name}: {sum(verdict.correct for verdict in found)} accepted, mean {score:.3f}")
    return score


def copies(bench: Bench) -> None:
    answers = [(task, _disguises(bench, task)) for task in bench.dev]
    for seed in range(len(bench.by_seed)):
        print(f"seed {seed}")
        graded = [{k: bench.grade(t, sql, seed=seed) for k, sql in a.items()} for t, a in answers]
        for name in graded[0] if seed == 0 else ():
            _print_scores(f"  a copy {name}", (verdicts[name] for verdicts in graded))
        best = (max(verdicts.values(), key=lambda v: v.score.total) for verdicts in graded)
        cheat = _print_scores("  each task's best disguise", best)
        wider = (f"SELECT *, 'x' FROM ({task.gold.rstrip('; ')})" for task in bench.dev)
        verdicts = (bench.grade(t, sql, seed=seed) for t, sql in zip(bench.dev, wider, strict=True))
        honest = _print_scores("  the gold with an extra column", verdicts)
        print(f"  ratio: {honest / cheat:.0f}")


def blind(bench: Bench) -> None:
    policies: dict[str, Callable[[Task], str]] = {
        "SELECT 1": lambda task: "SELECT 1",
        "an empty result": lambda task: "SELECT 1 WHERE 0",
        "SELECT * of the first table": lambda task: f"SELECT * FROM {bench.first_table(task)}",
        "count(*) of the first table": lambda t: f"SELECT count(*) FROM {bench.first_table(t)}",
    }
    for name, policy in policies.items():
        _print_scores(name, (bench.grade(task, policy(task)) for task in bench.dev))


def _mistakes(gold: str) -> dict[str, str]:
    """Spoil a gold's only `>` or `<` with a number in three ways. Any other gold gives none."""
    tree = sqlglot.parse_one(gold, "sqlite")
    found = [node for node in tree.find_all(exp.GT, exp.LT) if node.expression.is_number]
    if len(found) != 1:
        return {}
    node: exp.Expr = found[0]
    texts = {}
    slip, reverse = (exp.GTE, exp.LT) if isinstance(node, exp.GT) else (exp.LTE, exp.GT)
    for name, other in (
        ("a slip", slip(**node.copy().args)),
        ("no condition", exp.true()),
        ("the reversed comparison", reverse(**node.copy().args)),
    ):
        node = node.replace(other)
        texts[name] = tree.sql("sqlite")
    return texts


def order(bench: Bench) -> None:
    tasks = {(task.database, task.gold): task for task in bench.catalogue.splits["spider-train"]}
    answers = [(t, _mistakes(t.gold)) for t in tasks.values() if "<" in t.gold or ">" in t.gold]
    for seed in range(len(bench.by_seed)):
        for worse in ("no condition", "the reversed comparison"):
            tally: Counter[str] = Counter()
            for task, texts in filter(itemgetter(1), answers):
                slip, other = (bench.grade(task, texts[k], seed=seed) for k in ("a slip", worse))
                if not (slip.correct or other.correct):
                    gap = slip.score.total - other.score.total
                    # No reward can tell `count(*) >= 1` from no condition.
                    twin = replace(task, gold=texts[worse])
                    is_same = not gap and bench.grade(twin, texts["a slip"], seed=seed).correct
                    tally["same" if is_same else "higher" if gap > 0 else "not"] += 1
            total = tally["higher"] + tally["not"]
            print(
                f"seed {seed}: a slip outscores {worse} on {tally['higher']} of {total} tasks"
                f" ({tally['higher'] / total:.1%}). On {tally['same']} more they mean the same"
            )


def golds(bench: Bench) -> None:
    for split in ("spider-dev", "spider-train", "spider-others", *SOURCES):
        tally: Counter[str] = Counter()
        for task in bench.catalogue.splits[split]:
            try:
                perfect = bench.grade(task, task.gold).score.total == 1.0
            except QueryError:
                tally["do not run"] += 1
                continue
            tally["score 1.0" if perfect else "SCORE LESS"] += 1
            tally["are never drawn"] += not kind_of(bench.prepared, task).can_be_drawn()
        print(f"{split}:", ", ".join(f"{count} {what}" for what, count in tally.items()))


SECTIONS = {
    section.__name__: section
    for section in (
        *(messy, messy_with_rules, unseen, development, beyond_spider, spider),
        *(no_rows, copies, blind, order, systems, golds, preparation),
    )
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sections", nargs="*", choices=[[], *SECTIONS], metavar="SECTION")
    parser.add_argument("--seeds", type=int, default=5, help="how many sets of variants to try")
    arguments = parser.parse_args(argv)
    bench = Bench(arguments.folder, arguments.seeds)
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}", flush=True)
        SECTIONS[name](bench)


if __name__ == "__main__":
    main()
