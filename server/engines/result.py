"""What a query gives back, whole or as an excerpt, and what a write would change."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from operator import length_hint
from typing import TypeVar

from sql_env.vocabulary import QueryErrorKind

Value = int | float | str | bytes | None
Row = tuple[Value, ...]

# Every engine refuses in the same words.
READ_ONLY = "The database is read-only: only one SELECT statement can be run."
ONLY_ROWS = "Only rows can be changed: send INSERT, UPDATE or DELETE statements."
NO_QUERY = "There is no query to run: send one SELECT statement."
NO_WRITE = "This changes nothing: send INSERT, UPDATE or DELETE."
ONE_STATEMENT = "Send one statement at a time."


def row_bytes(row: Row) -> int:
    """Estimate a row's size."""
    return 8 * len(row) + sum(map(length_hint, row))  # That is 0 for a number or NULL.


@dataclass(frozen=True, slots=True)
class Result:
    """A query's column names and rows."""

    columns: tuple[str, ...]
    rows: list[Row]
    steps: int = 0
    """The work spent, in the engine's steps. Like `seconds`, it is 0 for a small query."""
    seconds: float = 0.0
    left_out: int = 0
    """How many more rows there are, if only an excerpt was asked for."""

    @property
    def row_count(self) -> int:
        return len(self.rows) + self.left_out


class QueryError(Exception):
    """The query is at fault: it is wrong, not allowed, or past a limit."""

    def __init__(self, kind: QueryErrorKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Excerpt:
    """How much of a result its reader needs: this many rows, or this many cells if that is more."""

    rows: int
    cells: int

    def take(self, rows: Iterable[Row], width: int) -> tuple[list[Row], int]:
        """Return the rows that are kept, and how many are left out.

        After the first rows come those that repeat none before them, until as many differ. So a
        result that is a few rows over and over is still known to be one.
        """
        most = max(self.rows, self.cells // width)
        rest = iter(rows)
        kept = list(islice(rest, most))
        if len(kept) < most:
            return kept, 0
        seen, left_out = set(kept), 0
        for row in rest:
            if len(seen) < most and row not in seen:
                seen.add(row)
                kept.append(row)
            else:
                left_out += 1
        return kept, left_out


_Row = TypeVar("_Row")

Change = tuple[Row | None, Row | None]
"""A row before and after. A new row has no before, and a deleted one no after."""


@dataclass(frozen=True, slots=True)
class Changes:
    """The rows that differ once some statements have run, by the name of their table.

    Rows that triggers and foreign keys change are among them. A row has every column of its table.
    """

    tables: dict[str, list[Change]]
    steps: int = 0
    """The work spent, in the engine's steps. Like `seconds`, it is 0 for a small write."""
    seconds: float = 0.0

    @property
    def row_count(self) -> int:
        return sum(map(len, self.tables.values()))


def joined(changes: Iterable[tuple[_Row | None, _Row | None]]) -> list[list[_Row | None]]:
    """Join one table's changes, given in order, so that each row has one."""
    found: list[list[_Row | None]] = []
    ending_in: dict[_Row | None, list[list[_Row | None]]] = defaultdict(list)
    for before, after in changes:
        if earlier := ending_in.get(before):
            change = earlier.pop()
            change[1] = after
        else:
            found.append(change := [before, after])
        if after is not None:
            ending_in[after].append(change)
    return found


def net_of(changes: Iterable[Change]) -> dict[Row, int]:
    """Count how many more of each row a table holds. Writes with one effect have equal counts."""
    net = Counter[Row]()
    for before, after in changes:
        if before is not None:
            net[before] -= 1
        if after is not None:
            net[after] += 1
    return {row: count for row, count in net.items() if count}
