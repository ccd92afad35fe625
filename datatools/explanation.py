"""Why an answer is wrong, for a person. It quotes the gold, so no agent may be shown it."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sqlglot import exp

from sql_env.datatools.counterexample import shrink, shrink_write
from sql_env.server.engines import render
from sql_env.server.engines.change_text import changes_shown
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.engines.schema import Table
from sql_env.server.engines.syntax import parse, tables_read
from sql_env.server.grading.explanations import explanation_of
from sql_env.server.grading.leniency import STRICT, Leniency
from sql_env.server.grading.prepared import PreparedTasks
from sql_env.server.grading.variants.facts import Facts
from sql_env.server.kinds import kind_of
from sql_env.server.kinds.question import Answer, Grading
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import Trial, WriteTrial
from sql_env.vocabulary import Miss, Rule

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
