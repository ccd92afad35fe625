"""Why an answer is wrong, for a person. It quotes the gold, so no agent may be shown it."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from sql_env.options import Grading
from sql_env.server import verifier
from sql_env.server.engines import render
from sql_env.server.engines.contract import ScratchDatabase, TableRows
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.render import changes_shown
from sql_env.server.engines.result import Changes, QueryError, Result, Row
from sql_env.server.engines.schema import Table
from sql_env.server.engines.syntax import parse, tables_read
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.columns import spider_is_ordered
from sql_env.server.grading.compare.difference import Difference, of_changes, of_results
from sql_env.server.grading.compare.expected import Expected, is_blank, narrowed
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.compare.miss import explanation_of
from sql_env.server.grading.compare.texts import Texts
from sql_env.server.grading.hidden.ambiguity import Fairness, definite_result
from sql_env.server.grading.hidden.enforcer import broken_rules
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.writes import ParsedWrite
from sql_env.server.grading.prepared.graders import Answer, grader_of
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.task import Task
from sql_env.server.verifier import DEFAULT_GRADING, Trial, Verdict
from sql_env.vocabulary import Miss

_TABLE_SHOWN, _RESULT_SHOWN = Limits(max_shown_rows=40), Limits(max_shown_rows=10)
_SIGNS = {"missing": "-", "extra": "+", "moved": "~"}
_AS_SPIDER_2 = Grading(decimals=2, allow_extra_columns=True)
"""For a gold that is only a result. Its own rule compares columns, and so finds no rows."""
_WIDTH = 88
_ADVICE = (
    "If these rows could never occur, declare a rule in {file}, beside the database: a line "
    '[[rule]], then table = "..." and holds = "a SQL condition on its rows". `sql-env data rules` '
    "shows what hidden rows keep already."
)

_Tables = Iterator[tuple[str, Result]]


@dataclass(frozen=True, slots=True)
class Findings:
    """A verdict in a sentence, and the rows that show it."""

    verdict: str
    correct: bool = False
    miss: Miss | None = None
    score: float = 0.0
    sections: tuple[tuple[str, str], ...] = ()
    """Each is a title, and a table as text. The last two are the gold's result and the answer's."""
    meant: str | None = None
    """The repaired reading of a gold, if the verdict is against that."""
    advice: str | None = None
    """How to rule out the hidden rows that are shown."""
    differences: tuple[Difference, ...] = ()
    """The rows that differ between the whole results. A write has an item for each table."""


def explain(
    prepared: PreparedTasks, task: Task, sql: str, grading: Grading = DEFAULT_GRADING
) -> Findings:
    """Grade an answer to one of `Task.turns`, and find the rows that show why it is wrong."""
    asked = kind_of(prepared, task)
    try:
        answer = asked.run(sql)
    except QueryError as error:
        return Findings(f"The gold does not run: {error}")
    grading = verifier.with_allowances(grading.model_copy(update={"reward": "shaped"}), task)
    verdict = asked.verify(sql, answer, grading)
    trial, against, score = verdict.mismatch, verdict.against, verdict.score.total
    meant = None if against.gold in (task.gold, *task.alternatives) else against.gold
    if trial is None:
        where = f"under the {grading.verifier} rule"
        if task.has_only_result:
            where = "by its result on the real database"
        elif grading.verifier == "robust":
            variants = render.counted(len(prepared.hidden(against)), "hidden database")
            where = f"on the real database and {variants}"
            where += ", but for rows that could not be real" * bool(verdict.failed)
        return Findings(f"Correct, {where}.", correct=True, score=score, meant=meant)

    if task.has_only_result:
        grading = _AS_SPIDER_2
    under = f", under the {grading.verifier} rule" * (grading.verifier != "robust")
    said, advice = f"Wrong on the real database{under}.", None
    shown: list[tuple[str, Result]] = []
    if trial.hidden is not None:
        said = "Right on the real database, but not on this one."
        counterexample = _Counterexample(prepared, against, sql, grading, trial)
        # On fewer rows, the answer might match another of the golds.
        trial, shown = counterexample.shown(task, shrinks=not task.alternatives)
        if rules := task.database.rules_file:
            advice = _ADVICE.format(file=rules.name)
    if meant or task.alternatives:
        golds = [task.gold, *task.alternatives]
        nearest = "what the gold meant" if meant else f"gold {golds.index(against.gold) + 1}"
        said += f" The answer is compared with {nearest}, which is nearest."
    tables = prepared.open_for(task).tables
    sections = [(title, _text(each, tables, _TABLE_SHOWN)) for title, each in shown]
    titles = _titles(against, trial, grading)
    for title, each in zip(titles, (trial.expected.gold, trial.answer), strict=True):
        sections.append((title, _text(each, tables, _RESULT_SHOWN)))
    differences = _differences(prepared, task, sql, replace(verdict, mismatch=trial), grading)
    return Findings(said, False, verdict.miss, score, tuple(sections), meant, advice, differences)


def _differences(
    prepared: PreparedTasks, task: Task, sql: str, verdict: Verdict, grading: Grading
) -> tuple[Difference, ...]:
    """Compare the whole results of the verdict's mismatch, as its grader compared them."""
    trial, against, opened = verdict.mismatch, verdict.against, prepared.open_for(task)
    if trial is None or isinstance(answer := trial.answer, QueryError):
        return ()
    if isinstance(answer, Result) and answer.left_out:
        try:
            answer = (trial.hidden or opened.database).run(sql, prepared.budget(task))
        except QueryError:
            return ()
    # The other trials settle the tolerance, and which of the answer's columns are extra.
    pairs = [(t.expected, t.answer) for t in verdict.trials if not isinstance(t.answer, QueryError)]
    pairs = [*pairs, (trial.expected, answer)]
    if against.condition_cols:
        pairs = [(narrowed(expected, against.condition_cols), given) for expected, given in pairs]
    grader: Any = grader_of(against)
    expected, answer = grader.compare(pairs, Texts(against.gold, sql), grading)[0][-1]
    if isinstance(answer, Changes):
        return tuple(of_changes(expected, answer, opened.tables, grading.decimals))
    return (of_results(expected, answer, grading.verifier, _is_ordered(against, trial, grading)),)


def _is_ordered(task: Task, trial: Trial, grading: Grading) -> bool:
    """Tell whether the order of the rows counts under this rule."""
    if grading.verifier == "robust":
        return trial.expected.ordered
    return grading.verifier == "spider" and spider_is_ordered(task.gold)


def findings_text(task: Task, sql: str, found: Findings, turn: int = 0) -> str:
    """Write findings out. A dialogue's turn comes with the questions on which it may build."""
    turns, lines = task.turns(), [f"{task.id}: {task.question}"]
    if task.kind == "dialogue":
        lines = [f"{task.id}, turn {turn + 1} of {len(turns)}:"]
        lines += [f"{n}. {one.question}" for n, one in enumerate(turns[: turn + 1], 1)]
    if task.faulty_query:
        lines.append(f"Faulty: {task.faulty_query}")
    lines.append(f"Gold:   {turns[turn].gold}")
    lines += [f"Gold {n}: {gold}" for n, gold in enumerate(turns[turn].alternatives, 2)]
    lines += [f"Meant:  {found.meant}"] if found.meant else []
    lines += [f"Answer: {sql}", ""]
    if found.miss:
        why = explanation_of(found.miss, task.kind)
        lines += [textwrap.fill(f"{why.title} ({found.miss}). {why.text}", _WIDTH), ""]
    lines.append(f"{found.verdict} Score: {found.score:.3f}" if found.sections else found.verdict)
    differences = [(each.summary, _marked_text(each)) for each in found.differences]
    sections = [(f"{title}:", text) for title, text in found.sections]
    for title, text in (*sections[:-2], *differences, *sections[-2:]):
        lines += [
            "",
            textwrap.fill(title, _WIDTH),
            *(f"  {line}" for line in text.split("\n") if text),
        ]
    if found.advice:
        lines += ["", textwrap.fill(found.advice, _WIDTH, break_on_hyphens=False)]
    return "\n".join(lines)


def _marked_text(difference: Difference) -> str:
    """Write the rows that differ as a diff does: - for a missing one, and + for an extra one."""
    lines = [
        f"{_SIGNS[row.mark]} {' | '.join(row.cells)}" + f"  ({row.remark})" * bool(row.remark)
        for row in difference.rows
    ]
    lines += [f"(and {difference.left_out} more)"] * bool(difference.left_out)
    return "\n".join([f"  {' | '.join(difference.columns)}", *lines]) if lines else ""


def _titles(task: Task, trial: Trial, grading: Grading) -> tuple[str, str]:
    if task.kind == "write":
        return "The gold changes", "The answer changes"
    in_order = ", in this order" * _is_ordered(task, trial, grading)
    return f"The gold returns{in_order}", "The answer returns"


def _text(shown: Answer, tables: Mapping[str, Table], limits: Limits) -> str:
    if isinstance(shown, QueryError):
        return f"Error: {shown}"
    if isinstance(shown, Changes):
        return changes_shown(shown, tables, limits)[1]
    return render.result_text(shown, limits)


class _Counterexample:
    """The few rows of a hidden variant on which an answer still goes wrong."""

    def __init__(
        self, prepared: PreparedTasks, task: Task, sql: str, grading: Grading, trial: Trial
    ) -> None:
        """`task` has the one gold whose variant `trial` is on."""
        self._prepared, self._task, self._sql, self._grading = prepared, task, sql, grading
        self._trial, self._facts = trial, prepared.open_for(task).facts

    def shown(self, asked: Task, *, shrinks: bool) -> tuple[Trial, list[tuple[str, Result]]]:
        """Return the trial, on fewer rows if it `shrinks`, and the tables that bear on it."""
        facts, texts = self._facts, [self._task.gold, *asked.alternatives, self._sql]
        if asked.kind == "write":
            named = _names_in_text(" ".join(texts).lower(), facts)
            # Keys and triggers may reach the other tables, which lose what they can.
            trial = self._shrunk(facts.tables, named) if shrinks else self._trial
            return trial, list(_reached(trial, facts, named))
        trees = [parse(text, asked.database.engine) for text in texts]
        tables = _tables_of(trees, facts)
        can_shrink = shrinks and isinstance(self._trial.answer, Result)
        trial = self._shrunk(tables, tables) if can_shrink else self._trial
        return trial, list(_contents(trial, facts, tables, _names_in(trees, facts)))

    def _shrunk(self, tables: Collection[str], never_empty: Collection[str]) -> Trial:
        """Take rows out of these tables, one at a time, while the answer stays wrong.

        What is left must convince a reader. So no row loses one that it refers to, the declared
        rules hold, and the gold's result stays definite.
        """
        facts, trial, expect = self._facts, self._trial, self._definite_result()
        assert trial.hidden is not None
        rows = {
            name: trial.hidden.run_trusted(facts.tables[name].all_rows_sql).rows for name in tables
        }
        ruled = [name for name, own in facts.declared.items() if rows.keys() >= set(own.tables)]
        orphans, before = _orphans(facts, rows), None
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
                            if any(broken_rules(facts, scratch, each) for each in ruled):
                                continue
                            if smaller := self._exposure(scratch, expect(scratch)):
                                rows, trial = fewer, smaller
        return trial

    def _definite_result(self) -> Callable[[ScratchDatabase], Expected | ExpectedChanges | None]:
        """Make a function that gives what the gold gives on some rows, if that is definite."""
        task, engine = self._task, self._task.database.engine
        if task.kind == "write":
            real = self._prepared.key(task).expected
            probes = ParsedWrite(task.gold, engine, self._prepared.open_for(task).tables).probes()
            fair = Fairness(task.gold, real, [Gold(sql, engine, ordered=False) for sql in probes])
            return lambda scratch: (
                ExpectedChanges(scratch.write(task.gold), real.numbered)
                if fair.admits(scratch)
                else None
            )
        gold, was_blank = Gold(task.gold, engine, task.ordered), is_blank(self._trial.expected.gold)

        def expect(scratch: ScratchDatabase) -> Expected | None:
            expected = definite_result(gold, scratch)
            return expected if expected and (was_blank or not is_blank(expected.gold)) else None

        return expect

    def _exposure(
        self, scratch: ScratchDatabase, expected: Expected | ExpectedChanges | None
    ) -> Trial | None:
        """Return the trial on the rows held, if the answer fails there as on the whole variant."""
        if expected is None:
            return None
        task, database, before = self._task, scratch.snapshot(), self._trial.answer
        budget = self._prepared.budget(task)
        answer = verifier.attempt(task, database, self._sql, budget, [expected], is_real=False)
        trial = Trial(expected, answer, database)
        if isinstance(answer, QueryError) or isinstance(before, QueryError):
            return trial if str(answer) == str(before) else None
        binary = self._grading.model_copy(update={"reward": "binary"})
        return None if verifier.judge(task, self._sql, [trial], binary).correct else trial


def _orphans(facts: Facts, rows: TableRows) -> int:
    """Count the foreign keys, among these tables, that refer to no row."""

    def keys(table: str, columns: tuple[str, ...]) -> list[Row]:
        positions = [list(facts.tables[table].columns).index(column) for column in columns]
        found = ([row[position] for position in positions] for row in rows[table])
        return [tuple(map(str, key)) for key in found if None not in key]

    count = 0
    for link in facts.links:
        if link.child in rows and link.parent in rows:
            parents = set(keys(link.parent, link.referred))
            count += sum(key not in parents for key in keys(link.child, link.columns))
    return count


def _names_in_text(text: str, facts: Facts) -> set[str]:
    """Find the tables, views and columns that some lower-cased SQL names."""
    columns = [column for table in facts.tables.values() for column in table.columns]
    names = (*facts.tables, *facts.views, *columns)
    return {name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)}


def _reached(trial: Trial, facts: Facts, named: set[str]) -> _Tables:
    """Yield the tables that are named, and those in which a trigger or a key changes rows."""
    writes = [each for each in (trial.expected.gold, trial.answer) if isinstance(each, Changes)]
    reached = named | {name.lower() for each in writes for name in each.tables}
    has_view = not named.isdisjoint(facts.views)
    tables = [name for name in facts.tables if has_view or name in reached]
    keys = {name.lower() for table in tables for name in facts.tables[table].schema.primary_key}
    for link in facts.links:
        if link.child in tables and link.parent in tables:
            keys.update(link.columns)
    contents = _contents(trial, facts, tables, None if has_view else named | keys)
    return ((name, held) for name, held in contents if held.rows or name.lower() in named)


def _tables_of(trees: Sequence[exp.Query | None], facts: Facts) -> list[str]:
    """List the tables that the queries read, or all if a view or unparsed SQL hides which."""
    named = {name for tree in trees if tree for name in tables_read(tree)}
    if None in trees or named & set(facts.views):
        return list(facts.tables)
    return [name for name in facts.tables if name in named]


def _names_in(trees: Sequence[exp.Query | None], facts: Facts) -> set[str] | None:
    """Return every name that the queries use, or None if they may read an unnamed column."""
    nodes = [node for tree in trees if tree for node in tree.walk()]
    names = {node.name.lower() for node in nodes if isinstance(node, exp.Identifier)}
    reads_unnamed = any(
        (isinstance(node, exp.Star) and not isinstance(node.parent, exp.Count))
        or (isinstance(node, exp.Join) and node.method == "NATURAL")
        for node in nodes
    )
    return None if reads_unnamed or None in trees or names & set(facts.views) else names


def _contents(trial: Trial, facts: Facts, tables: Sequence[str], used: set[str] | None) -> _Tables:
    """Yield each table's rows in the trial's variant, with only its `used` columns, if any."""
    assert trial.hidden is not None
    for name in tables:
        whole = trial.hidden.run_trusted(f"SELECT * FROM {quote(facts.tables[name].name)}")
        kept = [n for n, column in enumerate(whole.columns) if column.lower() in (used or ())]
        if kept:
            columns, *rows = (tuple(row[n] for n in kept) for row in (whole.columns, *whole.rows))
            whole = Result(tuple(map(str, columns)), rows)
        yield facts.tables[name].name, whole
