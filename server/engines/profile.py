"""What a database's rows show: what its columns hold, and foreign keys that it does not declare."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import inflection

from sql_env.server.engines.contract import Database
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.result import QueryError, Row, Value
from sql_env.server.engines.schema import Column, ForeignKey, Table

SAMPLE_ROWS = 5000
VALUE_CHARS = 300


@dataclass(frozen=True)
class ColumnProfile:
    """One column of a table's sample."""

    column: Column
    cells: tuple[Value, ...]
    """One for each row of the sample. A long value is cut to `VALUE_CHARS`."""

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """With repeats, and without NULLs."""
        return tuple([cell for cell in self.cells if cell is not None])

    @cached_property
    def distinct(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(self.values))

    @property
    def has_nulls(self) -> bool:
        return len(self.values) < len(self.cells)

    @property
    def repeats(self) -> bool:
        return len(self.distinct) < len(self.values)


@dataclass(frozen=True, slots=True)
class TableProfile:
    """A sample of a table, by row and by column."""

    table: Table
    rows: list[Row]
    columns: dict[str, ColumnProfile]
    """By lower-cased name, without generated columns."""

    @property
    def is_whole(self) -> bool:
        """Whether the sample is the whole table."""
        return len(self.rows) == self.table.row_count


def profile_table(database: Database, table: Table) -> TableProfile:
    rows = database.sample(table, SAMPLE_ROWS, VALUE_CHARS)
    stored = table.stored_columns
    by_column = zip(*rows, strict=True) if rows else [()] * len(stored)
    columns = {
        column.name.lower(): ColumnProfile(column, cells)
        for column, cells in zip(stored, by_column, strict=True)
    }
    return TableProfile(table, rows, columns)


_KEY_NAME = re.compile(r".+(id|code|key|no|number)")


def sounds_like_key(column: str) -> bool:
    return bool(_KEY_NAME.fullmatch(column.lower()))


def plain_name(name: str) -> str:
    """A name without its case and separators, so that `Customer_ID` is `customerid`."""
    return "".join(filter(str.isalnum, name.lower()))


def id_names(table: str) -> set[str]:
    """What other tables might call this one's id, as plain names: `categoryid` for `categories`."""
    name = plain_name(table)
    # The library's Latin misses some plain plurals, such as `campuses` and `bases`.
    nouns = (name, inflection.singularize(name), name.removesuffix("s"), name.removesuffix("es"))
    return {f"{noun}id" for noun in nouns if noun}


def guess_foreign_keys(
    tables: Sequence[Table],
    run: Callable[[str], Sequence[Row]],
    most_rows: int | None = None,
    least_share: float = 1.0,
) -> Iterator[tuple[Table, ForeignKey]]:
    """Each column that is named for another table's unique column, and holds only its values.

    `run` gives a query's rows. With `most_rows`, no more of a table is read than that, and a
    longer parent is taken on trust. Below 1, `least_share` lets some values lack a parent.
    """

    def cells(table: str, column: str) -> str:
        limit = "" if most_rows is None else f" LIMIT {most_rows}"
        return f"(SELECT {quote(column)} AS cell FROM {quote(table)}{limit}) AS cells"

    @cache
    def is_unique(table: str, column: str) -> bool:
        [(count, distinct)] = run(
            f"SELECT count(cell), count(DISTINCT cell) FROM {cells(table, column)}"
        )
        return count == distinct != 0

    def refers(child: Table, column: str, parent: Table, target: str) -> bool:
        if not is_unique(parent.name, target):
            return False
        # If both columns are unique and share a name, only a declared key says which is the parent.
        is_namesake = plain_name(column) not in id_names(parent.name)
        outranks = _is_key(parent, target) and not _is_key(child, column)
        if is_namesake and not outranks and is_unique(child.name, column):
            return False
        is_trusted = most_rows is not None and (parent.row_count or 0) > most_rows
        targets = f"SELECT cell FROM {cells(parent.name, target)}"
        found = "cell" if is_trusted else f"CASE WHEN cell IN ({targets}) THEN 1 END"
        own = cells(child.name, column)
        [(count, matched)] = run(f"SELECT count(cell), count({found}) FROM {own}")
        return int(str(matched)) >= least_share * int(str(count)) > 0

    targets = _targets_by_name(tables)
    for child in tables:
        declared = {name.lower() for key in child.foreign_keys for name in key.columns}
        for column in (c.name for c in child.stored_columns if c.name.lower() not in declared):
            for parent, target in targets.get(plain_name(column), ()):
                try:
                    is_link = parent is not child and refers(child, column, parent, target)
                except QueryError as error:
                    if error.kind != "sql":
                        raise
                    continue  # Their types cannot be compared.
                if is_link:
                    yield child, ForeignKey((column,), parent.name, (target,))
                    break


def _is_key(table: Table, column: str) -> bool:
    return (column,) in (table.primary_key, *table.unique)


def _targets_by_name(tables: Sequence[Table]) -> dict[str, list[tuple[Table, str]]]:
    """For each plain name, the columns that it may refer to, the likeliest first."""
    targets: dict[str, list[tuple[Table, str]]] = {}
    for table in tables:
        if len(table.primary_key) == 1:
            for name in id_names(table.name):
                targets.setdefault(name, []).append((table, table.primary_key[0]))
    for table in tables:
        for column in table.stored_columns:
            if sounds_like_key(column.name):
                targets.setdefault(plain_name(column.name), []).append((table, column.name))
    return targets
