"""What a write would change."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from sql_env.server.engines.limits import Limits
from sql_env.server.engines.result import QueryError, Row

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


def check_size(rows: int, size: int, limits: Limits) -> None:
    """Raise QueryError if a write has changed too many rows, or too many bytes."""
    if rows > limits.max_result_rows:
        raise QueryError("limit", f"The write changes over {limits.max_result_rows:,} rows.")
    if size > limits.max_result_bytes:
        raise QueryError("limit", f"The write changes over {limits.max_result_bytes:,} bytes.")


def net_of(changes: Iterable[Change]) -> dict[Row, int]:
    """Count how many more of each row a table holds. Writes with one effect have equal counts."""
    net = Counter[Row]()
    for before, after in changes:
        if before is not None:
            net[before] -= 1
        if after is not None:
            net[after] += 1
    return {row: count for row, count in net.items() if count}
