"""Why an answer is wrong, for a person. It quotes the gold, so no agent may be shown it."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

from sqlglot import exp

from sql_env.server import verifier
from sql_env.server.engines import render
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database, ScratchDatabase, TableRows
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.render import changes_shown
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.engines.schema import Table
from sql_env.server.engines.syntax import parse, tables_read
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.expected import STRICT, Leniency, is_blank
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.compare.miss import explanation_of
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.writes import Fairness, ParsedWrite
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import Answer, Grading, kind_of
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Trial, WriteTrial
from sql_env.vocabulary import Miss, Rule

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
    probes = ParsedWrite(task.gold, engine, opened.tables).probes()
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


_SHOWN = Limits(max_shown_rows=40)
_WIDTH = 88

_Shown = list[tuple[str, Answer]]


@dataclass(frozen=True, slots=True)
class Findings:
    """A verdict in a sentence, and the rows that show it."""

    verdict: str
    correct: bool = False
    miss: Miss | None = None
    score: float = 0.0
    sections: tuple[tuple[str, str], ...] = ()
    """Each is a title, and a table as text."""


def explain(
    prepared: PreparedTasks,
    task: Task,
    sql: str,
    rule: Rule = "robust",
    leniency: Leniency = STRICT,
) -> Findings:
    """`task` is one of `Task.turns`."""
    asked = kind_of(prepared, task)
    leniency |= Leniency(task.decimals, task.allow_extra_columns)
    try:
        answer = asked.run(sql)
    except QueryError as error:
        return Findings(f"The gold does not run: {error}")
    verdict = asked.verify(sql, answer, Grading(rule, leniency=leniency))
    trial = verdict.mismatch
    if trial is None:
        where = f"under the {rule} rule"
        if rule == "robust":
            hidden = (prepared.writes if task.kind == "write" else prepared).hidden(task)
            where = f"on the real database and {render.counted(len(hidden), 'hidden variant')}"
        return Findings(f"Correct, {where}.", correct=True, score=verdict.score.total)

    if isinstance(trial, WriteTrial):
        shown = _of_write(prepared, task, sql, trial, leniency)
    else:
        shown = _of_query(prepared, task, sql, trial, leniency)
    said = "Wrong on the real database."
    if trial.hidden is not None:
        said = "Right on the real database, but not on this one."
    tables = prepared.open_for(task).tables
    sections = tuple((title, _text(each, tables)) for title, each in shown)
    return Findings(said, miss=verdict.miss, score=verdict.score.total, sections=sections)


def findings_text(task: Task, sql: str, found: Findings, turn: int = 0) -> str:
    """A dialogue's turn comes with the questions before it, on which it may build."""
    turns, lines = task.turns(), [f"{task.id}: {task.question}"]
    if task.kind == "dialogue":
        lines = [f"{task.id}, turn {turn + 1} of {len(turns)}:"]
        lines += [f"{n}. {one.question}" for n, one in enumerate(turns[: turn + 1], 1)]
    if task.faulty_query:
        lines.append(f"Faulty: {task.faulty_query}")
    lines.append(f"Gold:   {turns[turn].gold}")
    lines += [*(f"Or:     {gold}" for gold in turns[turn].alternatives), f"Answer: {sql}", ""]
    if found.miss:
        why = explanation_of(found.miss, task.kind)
        lines += [textwrap.fill(f"{why.title} ({found.miss}). {why.text}", _WIDTH), ""]
    lines.append(f"{found.verdict} Score: {found.score:.3f}" if found.sections else found.verdict)
    for title, text in found.sections:
        lines += ["", f"{title}:", *(f"  {line}" for line in text.split("\n"))]
    return "\n".join(lines)


def _of_query(
    prepared: PreparedTasks, task: Task, sql: str, trial: Trial, leniency: Leniency
) -> _Shown:
    shown: _Shown = []
    if trial.hidden is not None:
        facts = prepared.open_for(task).facts
        golds = task.for_each_gold()
        trees = [parse(query, task.database.engine) for query in (*(g.gold for g in golds), sql)]
        names = _tables_of(trees, facts)
        if len(golds) == 1:  # On fewer rows, the answer might match another of the golds.
            trial = shrink(prepared, task, sql, trial, names, leniency)
        assert trial.hidden is not None
        shown += _contents(trial.hidden, facts, names, _names_in(trees, facts))
    order = ", in this order" if trial.expected.ordered else ""
    gold = f"The gold returns{order}", trial.expected.gold
    return [*shown, gold, ("The answer returns", trial.answer)]


def _of_write(
    prepared: PreparedTasks, task: Task, sql: str, trial: WriteTrial, leniency: Leniency
) -> _Shown:
    shown: _Shown = []
    if trial.hidden is not None:
        facts = prepared.open_for(task).facts
        text = " ".join([task.gold, *task.alternatives, sql]).lower()
        columns = [column for table in facts.tables.values() for column in table.columns]
        named = {
            name
            for name in (*facts.tables, *facts.views, *columns)
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)
        }
        if not task.alternatives:
            trial = shrink_write(prepared, task, sql, trial, named, leniency.decimals)
        shown += _reached(trial, facts, named)
    return [*shown, ("The gold changes", trial.expected.gold), ("The answer changes", trial.answer)]


def _reached(trial: WriteTrial, facts: Facts, named: set[str]) -> Iterator[tuple[str, Result]]:
    """The tables that are named, and those in which a trigger or a key changes rows."""
    assert trial.hidden is not None
    writes = [each for each in (trial.expected.gold, trial.answer) if isinstance(each, Changes)]
    reached = named | {name.lower() for each in writes for name in each.tables}
    has_view = not named.isdisjoint(facts.views)
    tables = [name for name in facts.tables if has_view or name in reached]
    keys = {name.lower() for table in tables for name in facts.tables[table].schema.primary_key}
    for link in facts.links:
        if link.child in tables and link.parent in tables:
            keys.update(link.columns)
    contents = _contents(trial.hidden, facts, tables, None if has_view else named | keys)
    return ((name, held) for name, held in contents if held.rows or name.lower() in named)


def _tables_of(trees: Sequence[exp.Query | None], facts: Facts) -> list[str]:
    """Those that the queries read, or all where a view or an unparsed query hides which."""
    named = {name for tree in trees if tree for name in tables_read(tree)}
    if None in trees or named & set(facts.views):
        return list(facts.tables)
    return [name for name in facts.tables if name in named]


def _names_in(trees: Sequence[exp.Query | None], facts: Facts) -> set[str] | None:
    """Every name that the queries use. None if they may read a column without naming it."""
    nodes = [node for tree in trees if tree for node in tree.walk()]
    names = {node.name.lower() for node in nodes if isinstance(node, exp.Identifier)}
    reads_unnamed = any(
        (isinstance(node, exp.Star) and not isinstance(node.parent, exp.Count))
        or (isinstance(node, exp.Join) and node.method == "NATURAL")
        for node in nodes
    )
    return None if reads_unnamed or None in trees or names & set(facts.views) else names


def _contents(
    database: Database, facts: Facts, tables: Sequence[str], used: set[str] | None
) -> Iterator[tuple[str, Result]]:
    for name in tables:
        whole = database.run_trusted(f"SELECT * FROM {quote(facts.tables[name].name)}")
        kept = [n for n, column in enumerate(whole.columns) if column.lower() in (used or ())]
        if kept:
            columns, *rows = (tuple(row[n] for n in kept) for row in (whole.columns, *whole.rows))
            whole = Result(tuple(map(str, columns)), rows)
        yield facts.tables[name].name, whole


def _text(shown: Answer, tables: Mapping[str, Table]) -> str:
    if isinstance(shown, QueryError):
        return f"Error: {shown}"
    if isinstance(shown, Changes):
        return changes_shown(shown, tables, _SHOWN)[1]
    return render.result_text(shown, _SHOWN)
