"""Whether hidden rows could be real ones, as far as the gold and an answer can tell them apart.

Both queries' terms are computed on each table, joined to its parents: once for the real rows, and
once for a draft. A draft's row is implausible if it shows a pattern that no real row does, although
unrelated terms would show it often. The patterns are:

- two conditions that are true or false together;
- two values that are equal, or in some order;
- two rows that agree in one value and differ in another, agree in both, or sort them differently.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations, islice, pairwise, starmap
from operator import itemgetter
from random import Random
from typing import Any

from sql_env.server.engines.contract import Database
from sql_env.server.engines.profile import Link, sounds_like_key
from sql_env.server.engines.result import QueryError, Result, Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.compare.values import close
from sql_env.server.grading.hidden.cells import day_of
from sql_env.server.grading.hidden.draft import Record
from sql_env.server.grading.hidden.facts import Facts, chance_of_a_match
from sql_env.server.grading.hidden.frames import ROW_NUMBER, ROWS_SCANNED, Frame, Path
from sql_env.server.grading.hidden.terms import Term

_EVIDENCE = 10
"""A pattern's absence is a rule if chance would give it this many times, or is as unlikely."""
_REAL_ROWS = 10_000
_CURVE_ROWS = 200
_MOST_TERMS = 32
_BELOW, _EQUAL, _ABOVE = -1, 0, 1

_Run = Callable[[Database, str], Result]


@dataclass(frozen=True, slots=True)
class _Placed:
    """A term, with the path to each of its tables."""

    term: Term
    paths: tuple[Path, ...]
    is_new: bool
    """The answer has it, and the gold has none like it of the same columns."""

    @property
    def is_id(self) -> bool:
        return any(sounds_like_key(f"_{column}") for _, column in self.term.columns)

    @property
    def cells(self) -> set[tuple[Path, str]]:
        return {(self.paths[at], column) for at, column in self.term.columns}


class Plausibility:
    """Corrects the implausible rows of any draft, for one gold and one answer."""

    def __init__(
        self,
        facts: Facts,
        gold: Collection[Term],
        answer: Collection[Term],
        joins: Sequence[Link],
        run: _Run,
    ) -> None:
        """`run` has an agent's guards, since the answer's terms are an agent's SQL."""
        terms = dict.fromkeys((*answer, *gold))
        tables = dict.fromkeys(table for term in terms for table in term.tables)
        known, self._checks = [_subject(term) for term in gold], []
        for frame in (Frame(facts, table, joins, tables) for table in tables):
            placed = (
                _Placed(term, paths, term not in gold and _subject(term) not in known)
                for term in terms
                for paths in frame.placings(term)
            )
            self._checks.append(_TableCheck(facts, frame, list(islice(placed, _MOST_TERMS)), run))

    def corrected(self, database: Database) -> dict[str, list[Record]]:
        """Give other rows for the first table that has an implausible one, if any has."""
        for check in self._checks:
            with suppress(QueryError):
                if (rows := check.corrected(database)) is not None:
                    return {check.frame.table: rows}
        return {}


class _TableCheck:
    """Compares one table's rows with the real ones, by the terms of its frame."""

    def __init__(self, facts: Facts, frame: Frame, terms: list[_Placed], run: _Run) -> None:
        self.frame, self._facts, self._terms, self._run = frame, facts, terms, run
        self._outputs = [frame.sql(each.term, each.paths) for each in terms]
        pairs = combinations(range(len(terms)), 2)
        self._pairs = [(i, j) for i, j in pairs if _may_be_related(terms[i], terms[j])]

    def corrected(self, database: Database) -> list[Record] | None:
        """Mend or drop the rows that could not be real. None if they all could."""
        if not self._pairs or (real := self._real) is None:
            return None
        sql = self.frame.query([*self._outputs, ROW_NUMBER, *self.frame.cells()], numbered=True)
        found, number = self._run(database, sql).rows, len(self._terms)
        rows = list({row[number]: row for row in found}.values())
        copies = [{c: r[j] for c, i, j in self._copies if _sign(r[i], r[j])} for r in rows]
        if any(copies):
            return [self._record(row) | cells for row, cells in zip(rows, copies, strict=True)]
        partners = Counter(row[number] for row in found)  # A real row has one at most.
        kept = [row for row in rows if partners[row[number]] == 1]
        for i, j in self._pairs:
            if self._terms[i].term.is_condition:
                kept = [row for row in kept if self._may_meet(row, i, j, real)]
            else:
                kept = [row for row in kept if not real.never_holds(i, row[i], j, row[j])]
                kept = _without_odd_pairs(kept, i, j, real)
        return list(map(self._record, kept)) if len(kept) < len(rows) else None

    def _may_meet(self, row: Row, i: int, j: int, real: "_RealRows") -> bool:
        """Whether two conditions could both be as they are in this row.

        The real rows say nothing of one that is beyond them in both, as next year's orders are.
        """

        def is_beyond(condition: _Placed) -> bool:
            columns = (k for k, each in enumerate(self._terms) if each.term.is_column)
            own = (k for k in columns if self._terms[k].cells <= condition.cells)
            return any(real.is_beyond(k, row[k]) for k in own)

        is_ruled_out = real.never_meet(i, row[i], j, row[j])
        return not is_ruled_out or (is_beyond(self._terms[i]) and is_beyond(self._terms[j]))

    def _record(self, row: Row) -> Record:
        columns = self._facts.tables[self.frame.table].columns
        return dict(zip(columns, row[-len(columns) :], strict=True))

    @cached_property
    def _copies(self) -> list[tuple[str, int, int]]:
        """Find the columns that only the answer reads, and that always equal another term."""
        copies: dict[int, tuple[str, int, int]] = {}
        for i, j in (*self._pairs, *(pair[::-1] for pair in self._pairs)):
            own, real = self._terms[i], self._real
            is_free = own.term.is_column and own.paths == ((),) and own.is_new
            if real and is_free and j not in copies and real.always_equal(i, j):
                [(_, column)] = own.cells
                copies.setdefault(i, (column, i, j))
        return list(copies.values())

    @cached_property
    def _real(self) -> "_RealRows | None":
        count = min(self._facts.tables[self.frame.table].schema.row_count or 0, ROWS_SCANNED)
        ending, is_sampled = f"LIMIT {2 * _REAL_ROWS}", count > 2 * _REAL_ROWS
        if is_sampled:  # Golden-ratio steps cover the rows evenly, and match no cycle in them.
            share = 10**9 * _REAL_ROWS // count
            ending = f"WHERE {ROW_NUMBER} * 618033989 % {10**9} < {share} {ending}"
        with suppress(QueryError):
            sql = self.frame.query(self._outputs, ending, numbered=is_sampled)
            if rows := self._run(self._facts.database, sql).rows:
                return _RealRows(rows, [each.is_id for each in self._terms])
        return None


def _subject(term: Term) -> tuple[bool, set[ColumnRef]]:
    """Say which columns a term is of, and whether it tests them against a constant."""
    return term.is_condition and bool(term.constants), term.places


def _may_be_related(one: _Placed, other: _Placed) -> bool:
    """Whether a pattern in these two terms would say something about this table's rows.

    One must be new, since the task asks about the gold's. Terms of the same columns, such as
    `= 'x'` and `LIKE '%x%'`, only show that some value has not occurred yet.
    """
    branches = {path[:1] for path in (*one.paths, *other.paths)}
    is_of_a_parent = len(branches) == 1 and () not in branches
    is_nested = one.cells <= other.cells or other.cells <= one.cells
    is_alike = one.term.is_condition == other.term.is_condition
    return is_alike and (one.is_new or other.is_new) and not is_nested and not is_of_a_parent


def _without_odd_pairs(rows: list[Row], i: int, j: int, real: "_RealRows") -> list[Row]:
    """Drop each row that an earlier one compares with, in two values, as no two real rows do."""
    kept: list[Row] = []
    for row in rows:
        signs = {(_sign(row[i], earlier[i]), _sign(row[j], earlier[j])) for earlier in kept}
        if not any(real.never_pair(i, a, j, b) for a, b in signs):
            kept.append(row)
    return kept


def _sign(a: Any, b: Any) -> int | None:
    """Compare two values, or give None if either is NULL or they are not of one sort."""
    if a is None or b is None or isinstance(a, str) != isinstance(b, str) or isinstance(a, bytes):
        return None
    if a == b or isinstance(b, bytes):
        return _EQUAL if a == b else None
    if isinstance(a, float) and close(a, b):
        return _EQUAL
    return _BELOW if a < b else _ABOVE


class _RealRows:
    """The terms of a table's real rows. Each method asks whether a pattern is ruled out."""

    def __init__(self, rows: list[Row], are_ids: Sequence[bool]) -> None:
        self._count, self._are_ids = len(rows), are_ids
        self._columns = list(zip(*rows, strict=True))
        self.never_meet = cache(self._never_meet)
        self.never_compare = cache(self._never_compare)
        self.never_pair = cache(self._never_pair)
        self._range = cache(self._range_of)
        self._line = cache(self._straight_line)
        self._complete = cache(self._complete_pairs)

    def is_beyond(self, i: int, value: Value) -> bool:
        """Whether a number or a date is below all the real ones, or above them all."""
        least, greatest = self._range(i)
        return _sign(value, least) == _BELOW or _sign(value, greatest) == _ABOVE

    def always_equal(self, i: int, j: int) -> bool:
        return self.never_compare(i, j, _BELOW) and self.never_compare(i, j, _ABOVE)

    def never_holds(self, i: int, first: Value, j: int, second: Value) -> bool:
        """Whether two values are in no real row's order, or off a curve on which all those lie."""
        if self.never_compare(i, j, _sign(first, second)):
            return True
        if not (self.never_pair(i, _ABOVE, j, _ABOVE) or self.never_pair(i, _ABOVE, j, _BELOW)):
            return False
        if (
            (line := self._line(i, j))
            and _sign(first, 0) is not None
            and _sign(second, 0) is not None
        ):
            return not _is_on(line, first, second)
        signs = {(_sign(first, a), _sign(second, b)) for a, b in self._complete(i, j)[:_CURVE_ROWS]}
        return any(self.never_pair(i, a, j, b) for a, b in signs if a and b)

    def _straight_line(self, i: int, j: int) -> tuple[float, float] | None:
        """Give the slope and intercept, if the one number is the other in another unit."""
        pairs = self._complete(i, j)
        (x, y), (last_x, last_y) = min(pairs), max(pairs)
        if isinstance(x, str) or isinstance(y, str):
            return None
        slope = (last_y - y) / (last_x - x)
        line = slope, y - slope * x
        return line if all(_is_on(line, *pair) for pair in pairs) else None

    def _range_of(self, i: int) -> tuple[Any, Any]:
        """Give the least and the greatest, of numbers or of dates."""
        cells = {cell for cell in self._columns[i] if cell is not None}
        return (min(cells), max(cells)) if cells and _are_ordered(cells) else (None, None)

    def _never_meet(self, i: int, first: Value, j: int, second: Value) -> bool:
        ones, others = self._columns[i], self._columns[j]
        if (first, second) in zip(ones, others, strict=True):
            return False
        total, a, b = self._count, ones.count(first), others.count(second)
        return _log_choose(total, b) - _log_choose(total - a, b) >= _EVIDENCE

    def _complete_pairs(self, i: int, j: int) -> list[tuple[Any, Any]]:
        both = zip(self._columns[i], self._columns[j], strict=True)
        return [pair for pair in both if None not in pair]

    def _never_compare(self, i: int, j: int, sign: int | None) -> bool:
        pairs = self._complete(i, j)
        if sign is None or sign in starmap(_sign, pairs):
            return False
        others = Random(0).sample([b for _, b in pairs], len(pairs))
        by_chance = (1 for (a, _), b in zip(pairs, others, strict=True) if _sign(a, b) == sign)
        return sum(islice(by_chance, _EVIDENCE)) == _EVIDENCE

    def _never_pair(self, i: int, first: int | None, j: int, second: int | None) -> bool:
        """Whether two rows never compare in these ways, in the one value and the other."""
        if first is None or second is None:
            return False
        if first != _EQUAL == second:
            return self.never_pair(j, second, i, first)
        pairs = self._complete(i, j)
        if first != _EQUAL:
            # Ids often rise with time, but nothing says that they must.
            is_open = self._are_ids[i] or self._are_ids[j]
            some_then_all = pairs[:_CURVE_ROWS], pairs
            is_sorted = (_never_sorted(each, together=first == second) for each in some_then_all)
            return not is_open and all(is_sorted) and _varies(pairs)
        ones, others = Counter(a for a, _ in pairs), Counter(b for _, b in pairs)
        distinct, same = len(set(pairs)), chance_of_a_match(others.values())
        if second != _EQUAL:  # The one would decide the other.
            return distinct == len(ones) and (len(pairs) - distinct) * (1 - same) >= _EVIDENCE
        expected = math.comb(len(pairs), 2) * chance_of_a_match(ones.values()) * same
        return distinct == len(pairs) and expected >= _EVIDENCE


def _never_sorted(pairs: list[tuple[Any, Any]], *, together: bool) -> bool:
    """Whether two amounts or dates never rise together, or else never go opposite ways."""
    if not all(map(_are_ordered, zip(*pairs, strict=True))):
        return False
    ordered = sorted(sorted(pairs, key=itemgetter(1), reverse=together), key=itemgetter(0))
    signs = (_sign(b, a) for (_, a), (_, b) in pairwise(ordered))
    return (_ABOVE if together else _BELOW) not in signs


def _are_ordered(cells: Collection[Value]) -> bool:
    return all(isinstance(cell, (int, float)) for cell in cells) or all(map(day_of, cells))


def _is_on(line: tuple[float, float], x: Any, y: Any) -> bool:
    return math.isclose(line[0] * x + line[1], y, rel_tol=1e-6, abs_tol=1e-6)


def _varies(pairs: list[tuple[Any, Any]]) -> bool:
    return min(len({a for a, _ in pairs}), len({b for _, b in pairs})) >= _EVIDENCE


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
