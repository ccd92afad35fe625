"""Finds the columns that hold a value like some text. The work is counted in cells, never timed."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from sql_env.server.engines.contract import Database
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import Column, Table

_SCANNED_CELLS = 4_000_000
_COMPARED_CELLS = 100_000
_MOST_COLUMNS = 5000
_MOST_ROWS = 2_000_000  # One column's scan then keeps within the default budget of a query.
_STRAY_TEXT_ROWS = 10_000
_VALUES_A_COLUMN = 3
_VALUE_CHARS = 201
_SHORTEST_PART = 3

_NUMBER_TYPE = re.compile(r"(?i)(?:(?:big|small)?int(?:eger)?|real|float|double|numeric|decimal)\b")
_BINARY_TYPE = re.compile("(?i)blob|bytea")


@dataclass(frozen=True, slots=True)
class Holder:
    """A column and its values that are like the text, as text, the likest first."""

    table: Table
    column: Column
    values: list[str]

    @property
    def is_numeric(self) -> bool:
        return _NUMBER_TYPE.match(self.column.type) is not None


@dataclass(frozen=True, slots=True)
class FoundValues:
    """What a search found, the likest first, and the tables that it could not read to the end."""

    holders: list[Holder]
    read_in_part: list[str]


def find_values(database: Database, tables: Collection[Table], text: str) -> FoundValues:
    """Find the stored values that hold `text` in any case, or else those that are spelt like it."""
    columns = [
        (table, column)
        for table in tables
        if not table.is_view and table.row_count != 0
        for column in table.columns
        if not _BINARY_TYPE.match(column.type)
    ]
    in_part = [table.name for table, _ in columns[_MOST_COLUMNS:]]
    columns = columns[:_MOST_COLUMNS]
    sizes = [_rows_to_read(table, column, text) for table, column in columns]
    limit, condition = min(_fair_share(sizes, _SCANNED_CELLS), _MOST_ROWS), _holding(text)
    best = f"WHERE {condition} GROUP BY v ORDER BY length(v), v LIMIT {_VALUES_A_COLUMN}"

    holders = []
    for (table, column), size in zip(columns, sizes, strict=True):
        values = _read(database, table, column, min(size, limit), best)
        if values is None or size > limit:
            in_part.append(table.name)
        if values:
            holders.append(Holder(table, column, values))
    holders.sort(key=lambda holder: len(holder.values[0]))
    holders = holders or list(_spelt_alike(database, columns, sizes, text))
    return FoundValues(holders, list(dict.fromkeys(in_part)))


def _rows_to_read(table: Table, column: Column, text: str) -> int:
    """A column of numbers may hold a word such as 'N/A', but then it does so early on."""
    rows = _MOST_ROWS + 1 if table.row_count is None else table.row_count
    is_unlikely = _NUMBER_TYPE.match(column.type) and not re.search(r"\d", text)
    return min(rows, _STRAY_TEXT_ROWS) if is_unlikely else rows


def _fair_share(sizes: Sequence[int], cells: int) -> int:
    """Find how many rows each column may have read, when short ones leave their share to others."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := cells // (len(sizes) - done)):
            return share
        cells -= size
    return max(sizes, default=0)


def _holding(text: str) -> str:
    """Write the condition on `v`. A number or a very short text must be the whole value."""
    if re.fullmatch(r"-?\d+(?:\.\d+)?", text):
        return f"v = '{text}' OR v LIKE '{text}{'' if '.' in text else '.'}0'"
    # SQLite lowers only ASCII letters, so the others are looked for in each usual case.
    cases = (text, text.lower(), text.upper(), text.title(), text.capitalize())
    spellings = sorted({re.sub("[A-Z]+", lambda run: run[0].lower(), case) for case in cases})
    rest = "" if len(text) < _SHORTEST_PART and text.isascii() else "%"
    patterns = (rest + re.sub("[!%_]", r"!\g<0>", spelling) + rest for spelling in spellings)
    return " OR ".join(f"lower(v) LIKE {sql_literal(pattern)} ESCAPE '!'" for pattern in patterns)


def _spelt_alike(
    database: Database, columns: Sequence[tuple[Table, Column]], sizes: Sequence[int], text: str
) -> Iterator[Holder]:
    """Compare the first rows' values with the text, but for accents, punctuation and typos."""
    wanted = _letters(text)
    if len(wanted) < _SHORTEST_PART or wanted.isdigit():
        return
    limit = _fair_share(sizes, _COMPARED_CELLS)
    near = (
        f"WHERE length(v) BETWEEN {len(wanted) * 2 // 3} AND {2 * len(text)} GROUP BY v ORDER BY v"
    )
    for (table, column), size in zip(columns, sizes, strict=True):
        values = _read(database, table, column, min(size, limit), near) or ()
        by_letters = {_letters(value): value for value in values}
        if close := get_close_matches(wanted, by_letters, _VALUES_A_COLUMN, cutoff=0.85):
            yield Holder(table, column, [by_letters[letters] for letters in close])


def _read(
    database: Database, table: Table, column: Column, rows: int, clauses: str
) -> list[str] | None:
    """Select from a column's first rows as the text `v`. Past a query's limits, give None."""
    first = f"SELECT CAST({quote(column.name)} AS TEXT) AS v FROM {quote(table.name)} LIMIT {rows}"
    try:
        result = database.run(f"SELECT substr(v, 1, {_VALUE_CHARS}) FROM ({first}) AS t {clauses}")
    except QueryError:
        return None
    return [str(value) for (value,) in result.rows]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))
