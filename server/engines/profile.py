"""What a database's rows show: what its columns hold, which are unique, and how tables link."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import inflection

from sql_env.server.engines.contract import Database
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.result import QueryError, Row, Value
from sql_env.server.engines.schema import Column, ColumnRef, ForeignKey, Table

SAMPLE_ROWS = 5000
VALUE_CHARS = 300
_KEY_NAME = re.compile(r".+(id|code|key|no|number)")

ReadRows = Callable[[str], Sequence[Row]]
"""Runs a query, and gives its rows."""


@dataclass(frozen=True)
class ColumnProfile:
    """One column of a table's sample."""

    column: Column
    cells: tuple[Value, ...]
    """One for each row of the sample. A long value is cut to `VALUE_CHARS`."""

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """The cells that are not NULL."""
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


@dataclass(frozen=True, slots=True)
class Link:
    """The child's columns take their values from the parent's. Names are in lower case."""

    child: str
    columns: tuple[str, ...]
    parent: str
    referred: tuple[str, ...]


def profile_table(database: Database, table: Table) -> TableProfile:
    """Sample up to `SAMPLE_ROWS` rows of a table."""
    rows = database.sample(table, SAMPLE_ROWS, VALUE_CHARS)
    stored = table.stored_columns
    by_column = zip(*rows, strict=True) if rows else [()] * len(stored)
    columns = {
        column.name.lower(): ColumnProfile(column, cells)
        for column, cells in zip(stored, by_column, strict=True)
    }
    return TableProfile(table, rows, columns)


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


def is_unique(run: ReadRows, table: str, column: str, most_rows: int | None = None) -> bool:
    """Whether a column has values and none repeats, in all its rows or the first `most_rows`."""
    cells = _cells(table, column, most_rows)
    [(count, distinct)] = run(f"SELECT count(cell), count(DISTINCT cell) FROM {cells}")
    return count == distinct != 0


def count_matches(
    run: ReadRows, child: ColumnRef, parent: ColumnRef | None, most_rows: int | None = None
) -> tuple[int, int]:
    """Count the child column's values, and those that the parent has. With no parent, all match."""
    found = "cell"
    if parent:
        found = f"CASE WHEN cell IN (SELECT cell FROM {_cells(*parent, most_rows)}) THEN 1 END"
    [(count, matched)] = run(f"SELECT count(cell), count({found}) FROM {_cells(*child, most_rows)}")
    return int(str(count)), int(str(matched))


def link_of(child: Table, key: ForeignKey, tables: Mapping[str, Table]) -> Link | None:
    """Resolve a foreign key among these tables, which go by lower-cased name."""
    if (parent := tables.get(key.table.lower())) is None:
        return None
    columns = tuple(map(str.lower, key.columns))
    referred = tuple(map(str.lower, key.referred or parent.primary_key))
    link = Link(child.name.lower(), columns, parent.name.lower(), referred)
    return link if len(columns) == len(referred) else None


def guess_foreign_keys(
    tables: Sequence[Table],
    run: ReadRows,
    most_rows: int | None = None,
    least_share: float = 1.0,
) -> Iterator[tuple[Table, ForeignKey]]:
    """Find each column that is named for another table's unique column, and holds only its values.

    With `most_rows`, no more of a table is read than that, and a longer parent is taken on trust.
    Below 1, `least_share` lets some values lack a parent.
    """
    has_no_repeats = cache(partial(is_unique, run, most_rows=most_rows))

    def refers(child: Table, column: str, parent: Table, target: str) -> bool:
        if not has_no_repeats(parent.name, target):
            return False
        # If both columns are unique and share a name, only a declared key says which is the parent.
        is_namesake = plain_name(column) not in id_names(parent.name)
        outranks = _is_key(parent, target) and not _is_key(child, column)
        if is_namesake and not outranks and has_no_repeats(child.name, column):
            return False
        is_trusted = most_rows is not None and (parent.row_count or 0) > most_rows
        referred = None if is_trusted else (parent.name, target)
        count, matched = count_matches(run, (child.name, column), referred, most_rows)
        return matched >= least_share * count > 0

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


def _cells(table: str, column: str, most_rows: int | None) -> str:
    limit = "" if most_rows is None else f" LIMIT {most_rows}"
    return f"(SELECT {quote(column)} AS cell FROM {quote(table)}{limit}) AS cells"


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
