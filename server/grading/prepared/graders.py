"""What differs between grading a query and grading a write. All else is written once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self, TypeVar

from sql_env.options import Grading
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import Changes, Excerpt, QueryError, Result, Row
from sql_env.server.grading.compare import changes
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.columns import bird_accepts, spider_accepts
from sql_env.server.grading.compare.credit import NO_MARKS, Credit, Score, score_of
from sql_env.server.grading.compare.expected import (
    Expected,
    is_blank,
    keep_columns,
    meant_columns,
    round_expected,
    round_result,
)
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.compare.miss import find_miss
from sql_env.server.grading.compare.texts import Texts
from sql_env.server.grading.compare.values import (
    SINGLE_TOLERANCE,
    as_number,
    changes_key,
    result_key,
)
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.search import Target, gives_one_result, make_variants
from sql_env.server.grading.hidden.writes import (
    ParsedWrite,
    expect,
    make_write_variants,
    target_of_write,
)
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import Miss, Rule

Answer = Result | Changes | QueryError
"""What an agent's SQL gave on one database."""
_Results = list[tuple[Expected, Result]]
_Changes = list[tuple[ExpectedChanges, Changes]]
_Pairs = TypeVar("_Pairs", _Results, _Changes)

_BRIEF_CELLS = 20_000
_BRIEF_CHANGES = 1000
# An answer with this many times the gold's rows is wrong, and earns next to nothing there. Its
# other rows are only counted, once it is also past a size that costs little to compare.
_GOLD_MULTIPLE = 20
_REAL_CELLS = 50_000
_VARIANT_CELLS = 10_000

_parsed = lru_cache(maxsize=64)(Gold)
"""A gold's key, its variants and the search for each answer share one tree, and only read it."""


class GoldSql(NamedTuple):
    """All of a task that its answer key is made from."""

    sql: str
    ordered: bool | None
    trusted: bool
    writes: bool

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.gold, task.ordered, task.trusted, task.kind == "write")


class QueryGrader:
    """Grades one read-only query by its result.

    `pairs` holds what is expected and what the answer gave, on the real database first.
    """

    def run(
        self, database: Database, sql: str, budget: Budget, golds: Sequence[Expected], is_real: bool
    ) -> Result:
        """Run an answer. Of a result far larger than every gold's, it keeps an excerpt."""
        most = _GOLD_MULTIPLE * max(map(_most_rows, golds))
        if is_real:
            most = max(most, database.limits.max_shown_rows)
        return database.run(sql, budget, Excerpt(most, _REAL_CELLS if is_real else _VARIANT_CELLS))

    def expect(self, opened: OpenDatabase, given: GoldSql) -> tuple[Expected, bool]:
        """Run the gold on the real database, and say whether it is random. Raises QueryError."""
        gold = _parsed(given.sql, opened.database.engine, given.ordered)
        run = opened.database.run_trusted if given.trusted else opened.database.run
        expected, readings = gold.expect(run), []
        for reading in gold.readings:
            with suppress(QueryError):
                if not expected.accepts(result := run(reading)):
                    readings.append(result)
        any_choice = bool(readings) and gold.has_ordered_window
        expected = replace(expected, readings=tuple(readings), any_choice=any_choice)
        return replace(expected, imprecise=_imprecise(opened)), gold.is_random

    def make_variants(
        self, opened: OpenDatabase, given: GoldSql, wording: Wording, seed: int, real: Expected
    ) -> Sequence[Any]:
        """Make the hidden databases, each with its `database` and what is `expected` there."""
        gold = _parsed(given.sql, opened.database.engine, given.ordered)
        return make_variants(*opened.known(), gold, wording, real.gold, seed)

    def target(self, opened: OpenDatabase, given: GoldSql, real: Expected) -> Target:
        """Say what a search must tell an answer from."""
        return Target([_parsed(given.sql, opened.database.engine, given.ordered)], real.gold)

    def queries(self, opened: OpenDatabase, sql: str, most_nodes: int) -> list[str]:
        """List the queries at which a search aims, for this answer."""
        return [sql]

    def compare(
        self, pairs: _Results, texts: Texts, grading: Grading
    ) -> tuple[_Results, list[int]]:
        """Return the pairs as they were compared, and the positions of those that differ."""
        exact = pairs = _with_tolerance(pairs, texts)
        gold, rule = texts.gold, grading.verifier
        if (places := grading.decimals) is not None:
            pairs = [(round_expected(e, places), round_result(a, places)) for e, a in pairs]
        if grading.allow_extra_columns and len(pairs[0][1].columns) > len(pairs[0][0].gold.columns):
            meant = meant_columns(pairs)
            exact, pairs = ([(e, keep_columns(a, meant)) for e, a in own] for own in (exact, pairs))
        failed = [n for n, pair in enumerate(exact) if not _accepts(*pair, gold, rule)]
        if places is not None:
            # Two ways to the same number may round to either side of a half, so exact came first.
            failed = [n for n in failed if not _accepts(*pairs[n], gold, rule)]
        return pairs, failed

    def credit(self, pairs: _Results, failed: list[int], texts: Texts) -> tuple[Score, int]:
        """Return a wrong answer's score, and the position of the database where it does worst."""
        credit = Credit(pairs, failed, texts)
        if credit.is_copy:
            return NO_MARKS, failed[0]
        # Two empty results say nothing of how near an answer is, and nor does a pass by a blank.
        telling = [
            n
            for n, (expected, answer) in enumerate(pairs)
            if (expected.gold.rows or answer.rows if n in failed else not is_blank(expected.gold))
        ]
        worst = credit.worst([n for n in failed if n in telling] or failed)
        return score_of(telling, failed, credit.over), worst

    def miss(self, expected: Expected, answer: Result, texts: Texts, rule: Rule) -> Miss:
        """Name the first difference, for an answer that is wrong on this database."""
        return find_miss(expected, answer, texts.places, rule)

    def nothing(self, real: Result) -> Result:
        """Make what stands for an answer on a database where it fails to run."""
        return Result(real.columns, [])

    def result_key(self, database: Database, sql: str, budget: Budget, answer: Result) -> str:
        """Return a short name for the whole result, of which `answer` may be an excerpt."""
        return database.digest(sql, budget, result_key) if answer.left_out else result_key(answer)

    def rows(self, expected: Expected) -> list[Row]:
        """Return every row that `expected` holds in memory."""
        tied = expected.ties.rows if expected.ties else []
        return [*tied, *(row for each in (expected.gold, *expected.readings) for row in each.rows)]

    def is_large(self, expected: Expected, answer: Result) -> bool:
        """Whether comparing these would hold up an event loop."""
        cells = len(expected.pool) * len(expected.gold.columns)
        return cells + len(answer.rows) * len(answer.columns) > _BRIEF_CELLS

    def is_blank(self, expected: Expected) -> bool:
        return is_blank(expected.gold)

    def is_telling(self, hidden: Sequence[Any], decimals: int | None) -> bool:
        """Whether these variants fail every answer that reads nothing."""
        return not gives_one_result(hidden, decimals)

    def survives_translation(self, original: Expected, translated: Expected) -> bool:
        """Whether a gold gives on another engine what it gives on its own."""
        return original.accepts(translated.gold)


class WriteGrader:
    """Grades statements that write by the state that they leave. It has `QueryGrader`'s methods."""

    def run(self, database: Database, sql: str, budget: Budget, *_: object) -> Changes:
        return database.write(sql, budget)

    def expect(self, opened: OpenDatabase, given: GoldSql) -> tuple[ExpectedChanges, bool]:
        expected = expect(opened.database, opened.tables, given.sql, trusted=given.trusted)
        return replace(expected, imprecise=_imprecise(opened)), False

    def make_variants(
        self,
        opened: OpenDatabase,
        given: GoldSql,
        wording: Wording,
        seed: int,
        real: ExpectedChanges,
    ) -> Sequence[Any]:
        target = self.target(opened, given, real)
        found = make_write_variants(*opened.known(), target, wording, seed)
        write = ParsedWrite(given.sql, opened.database.engine, opened.tables)
        everywhere = write.without_conditions()
        return [_with_fewer_spared(variant, everywhere) for variant in found]

    def target(self, opened: OpenDatabase, given: GoldSql, real: ExpectedChanges) -> Target:
        return target_of_write(opened.database, opened.tables, given.sql, real)

    def queries(self, opened: OpenDatabase, sql: str, most_nodes: int) -> list[str]:
        return ParsedWrite(sql, opened.database.engine, opened.tables, most_nodes).probes()

    def compare(
        self, pairs: _Changes, texts: Texts, grading: Grading
    ) -> tuple[_Changes, list[int]]:
        pairs = _with_tolerance(pairs, texts)
        return pairs, [n for n, (e, a) in enumerate(pairs) if not e.accepts(a, grading.decimals)]

    def credit(self, pairs: _Changes, failed: list[int], texts: Texts) -> tuple[Score, int]:
        telling = [n for n, (e, ours) in enumerate(pairs) if e.gold.tables or ours.tables]
        return score_of(telling, failed, partial(changes.overlap, pairs)), failed[0]

    def miss(self, expected: ExpectedChanges, answer: Changes, texts: Texts, rule: Rule) -> Miss:
        return changes.find_miss(expected, answer, texts.places)

    def nothing(self, real: Changes) -> Changes:
        return Changes({})

    def result_key(self, database: Database, sql: str, budget: Budget, answer: Changes) -> str:
        return changes_key(answer)

    def rows(self, expected: ExpectedChanges) -> list[Row]:
        changed = (change for own in expected.gold.tables.values() for change in own)
        return [row for change in changed for row in change if row]

    def is_large(self, expected: ExpectedChanges, answer: Changes) -> bool:
        return expected.gold.row_count + answer.row_count > _BRIEF_CHANGES

    def is_blank(self, expected: ExpectedChanges) -> bool:
        return expected.changes_nothing

    def is_telling(self, hidden: Sequence[Any], decimals: int | None) -> bool:
        return not all(variant.expected.changes_nothing for variant in hidden)

    def survives_translation(self, original: ExpectedChanges, translated: ExpectedChanges) -> bool:
        return _across_engines(original).accepts(_across_engines(translated).gold)


_QUERIES, _WRITES = QueryGrader(), WriteGrader()


def grader_for(writes: bool) -> QueryGrader | WriteGrader:
    return _WRITES if writes else _QUERIES


def grader_of(task: Task) -> QueryGrader | WriteGrader:
    return grader_for(task.kind == "write")


def _imprecise(opened: OpenDatabase) -> tuple[str, ...]:
    """List the names by which a query may come to compute with single precision."""
    types = opened.database.engine.single_float_types
    columns = (column for table in opened.tables.values() for column in table.columns)
    return *types, *dict.fromkeys(c.name.lower() for c in columns if c.type.lower() in types)


def _with_tolerance(pairs: _Pairs, texts: Texts) -> _Pairs:
    """Compare fewer digits, if either query computes with single precision."""
    if not texts.names_any(pairs[0][0].imprecise):
        return pairs
    return [(replace(expected, tolerance=SINGLE_TOLERANCE), answer) for expected, answer in pairs]


def _most_rows(expected: Expected) -> int:
    most = len(expected.pool) or 1
    for reading in expected.readings:
        most = max(most, len(reading.rows))
    return most


def _accepts(expected: Expected, answer: Result, gold: str, rule: Rule) -> bool:
    if rule == "robust":
        return expected.accepts(answer)
    if rule == "spider":
        return spider_accepts(gold, expected.gold, answer)
    return bird_accepts(expected.gold, answer)


def _with_fewer_spared(variant: Any, everywhere: str) -> Any:
    """Count as spared only the rows that a gold would change if it had no conditions.

    The others hold its values already, so an answer that sets every row would seem to spare them.
    """
    expected, spared = variant.expected, dict(variant.expected.spared)
    with suppress(QueryError):
        for name, own in variant.database.write(everywhere).tables.items():
            more = max(len(own) - len(expected.gold.tables.get(name, ())), 0)
            spared[name] = min(more, spared.get(name, more))
    return replace(variant, expected=replace(expected, spared=spared))


def _across_engines(expected: ExpectedChanges) -> ExpectedChanges:
    """Drop what loading into another engine changes: a name's case, and a numeral's type."""

    def plain(row: Row | None) -> Row | None:
        return row and tuple(map(as_number, row))

    tables = {
        name.lower(): [(plain(before), plain(after)) for before, after in own]
        for name, own in expected.gold.tables.items()
    }
    return ExpectedChanges(Changes(tables), {n.lower(): at for n, at in expected.numbered.items()})
