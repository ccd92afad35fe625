"""Finding what is wrong with a task's gold, and so whether the task is fit to be drawn."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, get_args

from sqlglot import exp

from sql_env.server.actions.names import name_words
from sql_env.server.engines import syntax
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.facts import Facts, TableFacts
from sql_env.server.grading.hidden.names import Names
from sql_env.server.grading.hidden.writes import ParsedWrite
from sql_env.server.grading.prepared.graders import grader_of
from sql_env.server.grading.prepared.meant import Slip
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Script, Task

_Unfit = Literal[
    "broken",
    "untranslated",
    "random",
    "always_empty",
    "not_faulty",
    "only_result",
    "no_variants",
    "constant",
]
_Doubtful = Literal["empty", "zero", "null", "tie", "arbitrary", "fan_out"]
_AmongOthers = Literal["duplicate", "outvoted", "leaked"]
Fault = _Unfit | Slip | _Doubtful | _AmongOthers
FAULTS: tuple[Fault, ...] = tuple(name for group in get_args(Fault) for name in get_args(group))
CANNOT_RUN: tuple[Fault, ...] = ("broken", "untranslated")
NEVER_DRAWN: tuple[Fault, ...] = get_args(_Unfit)
"""A draw passes over these. It takes one of the last two only if nothing else matches."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault of a gold, and a sentence about it."""

    fault: Fault
    message: str
    meant: str | None = None
    """What the gold was meant to say, if this fault is among those that change its result."""
    rival: str | None = None
    """The query on whose result a run's samples agree."""

    @property
    def keeps_from_draws(self) -> bool:
        return self.fault in NEVER_DRAWN or self.meant is not None


def audit(prepared: PreparedTasks, task: Task) -> list[Finding]:
    """List every fault of the task's golds. A sound task has none."""
    return [
        replace(finding, message=f"alternative {n}: {finding.message}") if n else finding
        for n, one in enumerate(task.for_each_gold())
        for finding in dict.fromkeys(_faults(prepared, one))
        if finding.fault not in ("empty", "zero", "null") or not _is_only_schema(prepared, task)
    ]


def _is_only_schema(prepared: PreparedTasks, task: Task) -> bool:
    """Whether the task holds its own database, and gives it no rows."""
    tables = prepared.open_for(task).tables.values()
    return isinstance(task.database.location, Script) and not any(t.row_count for t in tables)


def is_playable(prepared: PreparedTasks, task: Task) -> bool:
    """Whether each gold runs, is not random, and finds or changes something somewhere."""
    try:
        golds = task.for_each_gold()
        return not any(prepared.key(g).is_random or _is_always_empty(prepared, g) for g in golds)
    except QueryError:
        return False


def has_wrong_gold(prepared: PreparedTasks, task: Task) -> bool:
    """Whether the data shows that a gold does not give what it means. Raises QueryError."""
    return any(prepared.meant(one).is_wrong for one in task.for_each_gold())


def _faults(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    try:
        key = prepared.key(task)
    except QueryError as error:
        if task.originals:
            yield Finding("untranslated", f"{error}. Its translation is: {task.gold}")
        else:
            yield Finding("broken", f"it does not run: {error}")
        return
    if task.kind == "write":
        yield from _faults_of_write(prepared, task)
    else:
        yield from _blank(key.expected.gold)
        if key.is_random:
            yield Finding("random", "it calls a random function, which no answer may")
        yield from _open_choices(prepared, task)
        yield from fan_outs(prepared, task)
    meant = prepared.meant(task)
    repaired = meant.task.gold if meant.task and meant.is_wrong else None
    yield from (Finding(fault, message, repaired) for fault, message in meant.slips)
    yield from _weakness(prepared, task)


def _faults_of_write(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    if prepared.key(task).expected.changes_nothing:
        yield Finding("empty", "it changes no row")
    # A tie among the rows that a statement picks is one in the query that selects them.
    write = ParsedWrite(task.gold, task.database.engine, prepared.open_for(task).tables)
    for probe in write.probes():
        with suppress(QueryError):
            query = replace(task, kind="question", gold=probe, originals=())
            yield from _open_choices(prepared, query)


def _blank(result: Result) -> Iterator[Finding]:
    cells = {cell for row in result.rows for cell in row}
    if not result.rows:
        yield Finding("empty", "it returns no rows")
    elif cells == {None}:
        yield Finding("null", "it returns only NULL")
    elif cells <= {0, None}:
        yield Finding("zero", "it returns only zero")


def _open_choices(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """Find ways in which another right query could give another result."""
    expected = prepared.key(task).expected
    cuts_tie = any(each.cuts_tie for each in (expected, *_inner_limits(prepared, task)))
    if cuts_tie:
        yield Finding("tie", "a LIMIT cuts through rows that tie")
    if expected.any_choice:
        yield Finding("tie", "a window numbers rows that tie")
    elif expected.readings and not cuts_tie:
        is_bare = task.database.engine.has_bare_columns
        cause = "a column is neither grouped nor aggregated" if is_bare else "it may pick any row"
        yield Finding("arbitrary", cause)


def _inner_limits(prepared: PreparedTasks, task: Task) -> Iterator[Expected]:
    database = prepared.open_for(task).database
    tree = syntax.parse(task.gold, database.engine)
    for query in syntax.limited_queries(tree) if tree else ():
        if query is not tree:
            with suppress(QueryError):  # A correlated subquery cannot run alone.
                inner = Gold(syntax.text(query.copy(), database.engine), database.engine)
                yield inner.expect(database.run_trusted)


def fan_outs(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """Find each total that takes one of the real rows several times, as a join repeats it."""
    opened, engine = prepared.open_for(task), task.database.engine
    tree = syntax.parse(task.gold, engine)
    selects = [each for each in tree.find_all(exp.Select) if each.args.get("joins")] if tree else []
    for select, total in ((each, total) for each in selects for total in syntax.aggregates(each)):
        facts = opened.facts
        summed = {source: facts.tables[source.name.lower()] for source in _summed(total, facts)}
        if not summed or not all(map(_row_key, summed.values())):
            continue
        if _is_meant(task.question, facts, [*summed], syntax.sources(select)):
            continue
        rows = [
            syntax.column_of(s, name) for s, table in summed.items() for name in _row_key(table)
        ]
        probe = syntax.text(_repeats(select, total, rows), engine)
        with suppress(QueryError):  # A correlated subquery cannot run alone.
            if opened.database.run_trusted(probe).rows:
                tables = " and ".join(table.name for table in summed.values())
                cause = f"takes a row of {tables} several times, as a join repeats it"
                yield Finding("fan_out", f"{syntax.text(total.copy(), engine)} {cause}")


def _summed(total: exp.Expr, facts: Facts) -> list[exp.Table]:
    """List the tables whose numbers or keys an aggregate adds up, if it reads nothing else."""
    names = Names.for_trees(facts, [total.root()])
    if isinstance(total, exp.Count):
        # To count the very key that is grouped by can only mean to count the joined rows.
        place = names.place(total.this)
        grouped = names.places_in(total.parent_select and total.parent_select.args.get("group"))
        if not (place and facts.has(place) and facts.is_key(place)) or place in grouped:
            return []
    elif not isinstance(total, exp.Sum | exp.Avg):
        return []
    # The columns that a CASE only tests add nothing.
    parts = total.walk(prune=lambda node: isinstance(node, exp.Predicate | exp.Distinct))
    mentions = [names.mention(node) for node in parts if isinstance(node, exp.Column)]
    sources = {mention.source if mention else -1 for mention in mentions}
    tables = [names.sources[source] for source in sorted(sources) if source >= 0]
    is_here = all(table.parent_select is total.parent_select for table in tables)
    return tables if is_here and -1 not in sources else []


def _is_meant(question: str, facts: Facts, summed: list[exp.Table], joined: list[exp.Expr]) -> bool:
    """Whether the question is about the rows that repeat these tables, and not about these.

    "The average memory of phones" takes a chip's memory once for each phone that has the chip.
    """
    words = {stem for word in re.findall(r"\w+", question) for stem in name_words(word)}
    parents = {table.name.lower() for table in summed}
    children = {link.child for link in facts.links if link.parent in parents}
    children &= {source.name.lower() for source in joined}

    def is_named(table: str) -> bool:
        return words.issuperset(name_words(facts.tables[table].name)[-1:])

    return bool(children) and all(map(is_named, children)) and not any(map(is_named, parents))


def _row_key(table: TableFacts) -> list[str]:
    """Name the columns that tell a table's rows apart. With no key, all may do so together."""
    key = table.keys[0] if table.keys else tuple(table.columns)
    is_key = table.keys or not table.repeats(key).seen
    return [table.columns[name].name for name in key if is_key and name in table.columns]


def _repeats(select: exp.Select, total: exp.Expr, rows: list[exp.Column]) -> exp.Select:
    """Write a query that finds a row which adds to one group's total more than once."""
    group = select.args.get("group")
    keys = (syntax.without_position(key, select) for key in (group.expressions if group else ()))
    added = total.this.copy()
    if isinstance(total, exp.Sum):
        added = exp.Nullif(this=added, expression=exp.Literal.number(0))
    count: exp.Expr = exp.Count(this=added)
    if isinstance(total.parent, exp.Filter):
        count = exp.Filter(this=count, expression=total.parent.expression.copy())
    query = select.copy()
    for clause in ("group", "having", "order", "distinct", "offset"):
        query.set(clause, None)
    if named := select.args.get("with_") or select.root().args.get("with_"):
        query.set("with_", named.copy())
    by = [*(syntax.without_aliases(key, select) for key in keys), *rows]
    return query.select("1", append=False).group_by(*by).having(count > 1).limit(1)


def _weakness(prepared: PreparedTasks, task: Task) -> Iterator[Finding]:
    """Find ways in which an answer that reads nothing could pass."""
    if _is_always_empty(prepared, task):
        of_write = "it changes no row of a hidden database either"
        of_query = "no hidden database gives it a result either"
        yield Finding("always_empty", of_write if task.kind == "write" else of_query)
    if _has_blank_variants(prepared, task):
        yield Finding("no_variants", "only the real database gives it a firm result")
    elif not prepared.is_telling(task):
        yield Finding("constant", "it gives the same result on every hidden database")


def _is_always_empty(prepared: PreparedTasks, task: Task) -> bool:
    is_blank = grader_of(task).is_blank(prepared.key(task).expected)
    return is_blank and _has_blank_variants(prepared, task)


def _has_blank_variants(prepared: PreparedTasks, task: Task) -> bool:
    return all(grader_of(task).is_blank(variant.expected) for variant in prepared.hidden(task))
