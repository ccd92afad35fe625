"""The few rows of a hidden variant on which an answer still goes wrong."""

from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import TypeVar

from sql_env.server import verifier
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database, ScratchDatabase, TableRows
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.grading.expected import is_blank
from sql_env.server.grading.gold import Gold
from sql_env.server.grading.leniency import Leniency
from sql_env.server.grading.prepared import PreparedTasks
from sql_env.server.grading.variants.facts import Facts
from sql_env.server.grading.writes.expected import ExpectedChanges
from sql_env.server.grading.writes.probes import Write
from sql_env.server.grading.writes.variants import Fairness
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Trial, WriteTrial

AnyTrial = TypeVar("AnyTrial", Trial, WriteTrial)


def shrink(
    prepared: PreparedTasks,
    task: Task,
    sql: str,
    trial: Trial,
    tables: Collection[str],
    leniency: Leniency,
) -> Trial:
    """Take rows out of these tables, one at a time, while the answer to `task.gold` stays wrong.

    What is left must convince a reader. So no table is emptied, no row loses one that it refers
    to, and the gold's result stays definite, and is not made blank.
    """
    variant, facts = trial.hidden, prepared.open_for(task).facts
    if variant is None or not isinstance(trial.answer, Result):
        return trial
    gold = Gold(task.gold, task.database.engine, task.ordered)
    was_blank = is_blank(trial.expected.gold)

    def exposure(scratch: ScratchDatabase) -> Trial | None:
        smaller = _trial(scratch, gold, sql)
        if smaller is None or (is_blank(smaller.expected.gold) and not was_blank):
            return None
        return None if verifier.passes(smaller, task.gold, leniency) else smaller

    return _smallest(facts, _rows(variant, facts, tables), tables, exposure) or trial


def shrink_write(
    prepared: PreparedTasks,
    task: Task,
    sql: str,
    trial: WriteTrial,
    tables: Collection[str],
    decimals: int | None,
) -> WriteTrial:
    """As `shrink`. Keys and triggers may reach the other tables, which lose what they can."""
    opened, engine = prepared.open_for(task), task.database.engine
    assert trial.hidden is not None
    probes = Write(task.gold, engine, opened.tables).probes()
    real, budget = prepared.writes.key(task).expected, prepared.writes.budget(task)
    fairness = Fairness(task.gold, real, [Gold(probe, engine, ordered=False) for probe in probes])

    def exposure(scratch: ScratchDatabase) -> WriteTrial | None:
        if not fairness.admits(scratch):
            return None
        expected = ExpectedChanges(scratch.write(task.gold), real.numbered)
        database = scratch.snapshot()
        try:
            answer = database.write(sql, budget)
        except QueryError as error:  # It counts only if the whole variant refused it likewise.
            is_same = isinstance(trial.answer, QueryError) and str(error) == str(trial.answer)
            return WriteTrial(expected, error, database) if is_same else None
        is_wrong = isinstance(trial.answer, Changes) and not expected.accepts(answer, decimals)
        return WriteTrial(expected, answer, database) if is_wrong else None

    rows = _rows(trial.hidden, opened.facts, opened.facts.tables)
    return _smallest(opened.facts, rows, tables, exposure) or trial


def _rows(variant: Database, facts: Facts, tables: Collection[str]) -> dict[str, list[Row]]:
    return {
        name: variant.run_trusted(table.all_rows_sql).rows
        for name, table in facts.tables.items()
        if name in tables
    }


def _smallest(
    facts: Facts,
    rows: dict[str, list[Row]],
    never_empty: Collection[str],
    exposure: Callable[[ScratchDatabase], AnyTrial | None],
) -> AnyTrial | None:
    """The trial on the fewest rows that still give one. None if no row can go."""
    orphans, trial, before = _orphans(facts, rows), None, None
    with closing(facts.database.empty_copy()) as scratch:
        while rows != before:  # A parent can go only once its children have.
            before = rows
            for name in before:
                for position in reversed(range(len(rows[name]))):
                    fewer = rows | {name: rows[name][:position] + rows[name][position + 1 :]}
                    is_emptied = name in never_empty and not fewer[name]
                    if is_emptied or _orphans(facts, fewer) > orphans:
                        continue
                    with suppress(QueryError), scratch.holding(fewer):
                        if smaller := exposure(scratch):
                            rows, trial = fewer, smaller
    return trial


def _trial(scratch: ScratchDatabase, gold: Gold, sql: str) -> Trial | None:
    """None if another right query could fairly give another result on the rows that are held."""
    expected = gold.expect(scratch.run)
    others = [scratch.run_reversed(gold.sql), *map(scratch.run, gold.readings)]
    database = scratch.snapshot()
    is_open = expected.cuts_tie or (expected.ties is not None and expected.ties.picks_null)
    if is_open or not all(map(expected.accepts, others)):
        return None
    return Trial(expected, database.run(sql), database)


def _orphans(facts: Facts, rows: TableRows) -> int:
    """How many foreign keys, among these tables, refer to no row."""

    def keys(table: str, columns: tuple[str, ...]) -> list[Row]:
        positions = [list(facts.tables[table].columns).index(column) for column in columns]
        return [
            tuple(str(row[p]) for p in positions) for row in rows[table] if _has(row, positions)
        ]

    count = 0
    for link in facts.links:
        if link.child in rows and link.parent in rows:
            parents = set(keys(link.parent, link.referred))
            count += sum(key not in parents for key in keys(link.child, link.columns))
    return count


def _has(row: Row, positions: list[int]) -> bool:
    return all(row[position] is not None for position in positions)
