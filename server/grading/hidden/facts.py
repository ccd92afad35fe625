"""What is evidently true of a real database, judged from a sample of each table."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import chain, count, islice
from math import prod
from string import ascii_lowercase

from sql_env.server.engines.contract import Database
from sql_env.server.engines.profile import (
    SAMPLE_ROWS,
    VALUE_CHARS,
    ColumnProfile,
    TableProfile,
    guess_foreign_keys,
    plain_name,
    profile_table,
    sounds_like_key,
)
from sql_env.server.engines.quoting import quote, quote_all
from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import ColumnRef, ForeignKey, Table
from sql_env.server.grading.compare.values import places_of
from sql_env.server.grading.hidden.cells import Format, day_of, format_of, is_after, moved, position

_FEWEST_VALUES = 4


def included_columns(
    samples: Mapping[str, TableProfile], linked: Collection[ColumnRef]
) -> Iterator[tuple[ColumnRef, ColumnRef]]:
    """Each column that repeats values, all of which are in one unique column of another table.

    Numbers and dates are in each other's range by chance, so for those the names must match too.
    """
    owners: dict[Value, list[tuple[ColumnRef, set[Value]]]] = defaultdict(list)
    for table, sample in samples.items():
        for name, column in sample.columns.items():
            if sample.is_whole and not column.repeats and (table, name) not in linked:
                values = set(column.distinct)
                for value in values:
                    owners[value].append(((table, name), values))

    for table, sample in samples.items():
        for name, column in sample.columns.items():
            own = column.distinct
            if column.repeats and len(own) >= _FEWEST_VALUES and (table, name) not in linked:
                is_word = position(own[0]) is None
                for parent, values in owners.get(own[0], ()):
                    is_key = [parent[1]] == [
                        c.lower() for c in samples[parent[0]].table.primary_key
                    ]
                    is_likely = is_word or (parent[1] == name and (is_key or len(values) > 20))
                    if parent[0] != table and is_likely and values.issuperset(own):
                        yield (table, name), parent
                        break


_ROWS_KEPT = 48
_VALUES_KEPT = 24
_DOCUMENT_CHARS = 100_000
_MANY_ROWS = 30
_KIND = re.compile(
    "type|kind|status|state|categor|genre|class|gender|sex|colou?r|city|country|region|nationality",
    re.IGNORECASE,
)
_NATURAL_FLOORS = (0, 1)
_NATURAL_CEILINGS = (1, 5, 10, 100)


@dataclass(frozen=True)
class ColumnFacts:
    """What is known of one column."""

    name: str
    type: str
    values: tuple[Value, ...]
    """Some of its distinct values, without NULL."""
    codes: Sequence[int]
    """The whole sample in little space: equal cells have equal codes, and NULL has 0."""
    has_nulls: bool
    unique: bool
    """No value repeats, in a table with rows enough to show it."""
    repeated: frozenset[str] | None
    """In a column of text that seldom repeats, such as names: those that do, as `folded`."""
    least: float | None
    greatest: float | None
    """Like `least`, it is None unless the column holds numbers."""
    now: datetime
    """The database's clock."""
    is_past: bool
    """It holds dates, and none is after the clock."""
    made_up: dict[int, list[Value]] = field(default_factory=dict, compare=False)
    """Lists of more values like its own, by length, kept as they are made."""

    @cached_property
    def format(self) -> Format:
        return format_of(self.values)

    @cached_property
    def places(self) -> int:
        """How many decimal places its numbers have."""
        places = places_of(self.values)
        return 2 if places is None else places

    @cached_property
    def counts(self) -> list[int]:
        """How often each value occurs in the sample."""
        return [count for code, count in Counter(self.codes).items() if code]

    @cached_property
    def scale(self) -> tuple[float | None, float | None]:
        """The ends of a scale that the numbers fill, as ratings fill 1 to 5. Either may be open."""
        is_filled = len(self.codes) >= max(10, 3 * len(self.counts)) and (self.least or 0) >= 0
        floor = self.least if is_filled and self.least in _NATURAL_FLOORS else None
        return floor, self.greatest if is_filled and self.greatest in _NATURAL_CEILINGS else None

    def is_too_late(self, value: Value) -> bool:
        """Whether this is a date after the clock, in a column that has none."""
        return self.is_past and is_after(value, self.now)

    def names_one_row(self, value: Value) -> bool:
        return self.repeated is not None and folded(value) not in self.repeated


def folded(value: Value) -> str:
    return str(value).strip().lower()


@dataclass(frozen=True, slots=True)
class Repeats:
    """How often some columns repeat together, in a table's sample."""

    rows: int
    seen: int
    """Rows that repeat an earlier one."""
    by_chance: float
    """How many pairs of rows would, if the columns had nothing to do with each other."""


@dataclass(frozen=True, slots=True)
class TableFacts:
    """What is known of one table."""

    schema: Table
    columns: dict[str, ColumnFacts]
    """By lower-cased name, without generated columns."""
    rows: tuple[Row, ...]
    edge_rows: int
    """How many of the first rows are there for an unusual value."""
    keys: tuple[tuple[str, ...], ...]
    """The primary key and unique constraints."""
    _repeats: dict[tuple[str, ...], Repeats] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.schema.name

    @property
    def all_rows_sql(self) -> str:
        names = (column.name for column in self.columns.values())
        return f"SELECT {quote_all(names)} FROM {quote(self.name)}"

    def repeats(self, names: tuple[str, ...]) -> Repeats:
        if names not in self._repeats:
            columns = [self.columns[name] for name in names]
            rows = list(zip(*(column.codes for column in columns), strict=True))
            if any(column.has_nulls for column in columns):
                rows = list(filter(all, rows))
            pairs = len(rows) * (len(rows) - 1) / 2
            by_chance = pairs * prod(_chance_of_a_match(column.counts) for column in columns)
            self._repeats[names] = Repeats(len(rows), len(rows) - len(set(rows)), by_chance)
        return self._repeats[names]


def _chance_of_a_match(counts: Sequence[int]) -> float:
    total = sum(counts)
    return sum([count * (count - 1) for count in counts]) / max(total * (total - 1), 1)


@dataclass(frozen=True, slots=True)
class Link:
    """The child's columns take their values from the parent's."""

    child: str
    columns: tuple[str, ...]
    parent: str
    referred: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known of a whole database."""

    database: Database
    tables: dict[str, TableFacts]
    links: tuple[Link, ...]
    views: dict[str, str]
    longest_value: int

    def column(self, place: ColumnRef) -> ColumnFacts:
        return self.tables[place[0]].columns[place[1]]

    def has(self, place: ColumnRef) -> bool:
        return place[0] in self.tables and place[1] in self.tables[place[0]].columns

    def is_key(self, place: ColumnRef) -> bool:
        return (place[1],) in self.tables[place[0]].keys


def sample_tables(database: Database, schema: Sequence[Table]) -> dict[str, TableProfile]:
    return {t.name.lower(): profile_table(database, t) for t in schema if not t.is_view}


def gather_facts(
    database: Database, schema: Sequence[Table], samples: dict[str, TableProfile]
) -> Facts:
    stored = [sample.table for sample in samples.values()]
    tables = {name: _table_facts(database, sample) for name, sample in samples.items()}
    keys = [(table, key) for table in stored for key in table.foreign_keys]
    keys += guess_foreign_keys(stored, lambda sql: database.run_trusted(sql).rows, SAMPLE_ROWS)
    views = {table.name.lower(): table.view_sql for table in schema if table.view_sql}
    cells = (cell for table in tables.values() for row in table.rows for cell in row)
    longest = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
    links = list(_links(keys, tables))
    linked = {(link.child, column) for link in links for column in link.columns}
    for (child, column), (parent, referred) in included_columns(samples, linked):
        links.append(Link(child, (column,), parent, (referred,)))
    return Facts(database, tables, tuple(links), views, longest)


def _table_facts(database: Database, profile: TableProfile) -> TableFacts:
    table, edges = profile.table, _edge_rows(profile)
    rows = (*edges, *(row for row in _spread(profile.rows, _ROWS_KEPT) if row not in edges))
    documents = {name for name, column in profile.columns.items() if _holds_cut_json(column)}
    if documents:
        edges, rows = [], _with_whole_documents(database, profile, documents)
    columns = {
        name: _column_facts(
            table, column, [row[at] for row in rows] if name in documents else None, database.now
        )
        for at, (name, column) in enumerate(profile.columns.items())
    }
    keys = [tuple(map(str.lower, key)) for key in (table.primary_key, *table.unique)]
    usable = tuple(key for key in keys if key and set(key) <= set(columns))
    return TableFacts(table, columns, rows, len(edges), usable)


def _edge_rows(profile: TableProfile) -> list[Row]:
    """Rows with a column's NULL, or its least, greatest or rarest value.

    A filter that the question does not ask for is likeliest to leave out one of these.
    """
    numbers: dict[int, None] = {}
    for column in islice(profile.columns.values(), _ROWS_KEPT):
        edges: list[Value] = [None] * column.has_nulls + _ends(column.distinct)
        if column.repeats and len(column.distinct) <= _VALUES_KEPT:
            edges.append(Counter(column.values).most_common()[-1][0])
        numbers |= dict.fromkeys(map(column.cells.index, edges))
    return [profile.rows[number] for number in islice(numbers, _ROWS_KEPT)]


def _ends(values: Sequence[Value]) -> list[Value]:
    """The least and the greatest, of numbers or of dates."""
    is_dates = bool(values) and day_of(values[0]) is not None
    kinds = str if is_dates else (int, float)
    ordered: list = [value for value in values if isinstance(value, kinds)]
    return [min(ordered), max(ordered)] if ordered else []


def _holds_cut_json(column: ColumnProfile) -> bool:
    return any(type(v) is str and len(v) == VALUE_CHARS and v[0] in "{[" for v in column.distinct)


def _with_whole_documents(
    database: Database, profile: TableProfile, documents: set[str]
) -> tuple[Row, ...]:
    """JSON that is cut short is no longer JSON, so a few rows are read again with it whole."""
    return tuple(
        tuple(
            cell[:VALUE_CHARS] if name not in documents and isinstance(cell, (str, bytes)) else cell
            for name, cell in zip(profile.columns, row, strict=True)
        )
        for row in database.sample(profile.table, _VALUES_KEPT, _DOCUMENT_CHARS)
    )


def _column_facts(
    table: Table, profile: ColumnProfile, whole: Sequence[Value] | None, now: datetime
) -> ColumnFacts:
    name, distinct = profile.column.name, profile.distinct
    codes = {value: code for code, value in enumerate((None, *distinct))}
    numbers = [value for value in distinct if isinstance(value, (int, float))]
    dates = [v for v in distinct if isinstance(v, str)] if distinct and day_of(distinct[0]) else []
    kept = distinct if whole is None else [v for v in dict.fromkeys(whole) if v is not None]
    return ColumnFacts(
        name,
        profile.column.type.upper(),
        values=tuple(dict.fromkeys([*_spread(kept, _VALUES_KEPT), *_ends(kept)])),
        codes=array("H", map(codes.__getitem__, profile.cells)),
        has_nulls=profile.has_nulls,
        unique=_is_evidently_unique(table, profile),
        repeated=_seldom_repeated(profile.values, distinct),
        least=min(numbers, default=None),
        greatest=max(numbers, default=None),
        now=now,
        is_past=bool(dates) and not is_after(max(dates), now),
    )


def _is_evidently_unique(table: Table, profile: ColumnProfile) -> bool:
    """Three different names suggest a rule. Ten different prices, dates or cities are chance."""
    name, values = profile.column.name, profile.distinct
    if profile.repeats or not values:
        return False
    is_part_of_key = len(table.primary_key) > 1 and name in table.primary_key
    if sounds_like_key(f"_{name}"):
        return len(values) >= (_MANY_ROWS if is_part_of_key else 3)
    is_measure = position(values[0]) is not None
    # A table of cities lists each once, whatever the column is called.
    is_subject = plain_name(name)[:4] in plain_name(table.name) or len(table.columns) < 3
    is_kind = _KIND.search(name) and not is_subject
    return len(values) >= (_MANY_ROWS if is_measure or is_kind else 6 if is_part_of_key else 2)


def _seldom_repeated(present: Sequence[Value], distinct: Sequence[Value]) -> frozenset[str] | None:
    if not distinct or not isinstance(distinct[0], str) or len(distinct) < 0.7 * len(present):
        return None
    return frozenset(text for text, count in Counter(map(folded, present)).items() if count > 1)


def _spread(items: Sequence, count: int) -> tuple:
    """The first items, whose ids other tables are likeliest to share, then some from all over."""
    head = count // 2
    rest = items[head:]
    return (*items[:head], *rest[:: max(1, len(rest) // head)][:head])


def _links(
    keys: Sequence[tuple[Table, ForeignKey]], tables: dict[str, TableFacts]
) -> Iterator[Link]:
    """Foreign keys whose target exists. Variants honour them even where the real rows do not."""
    for table, key in keys:
        child, parent = table.name.lower(), key.table.lower()
        if parent in tables:
            columns = tuple(map(str.lower, key.columns))
            referred = tuple(map(str.lower, key.referred or tables[parent].schema.primary_key))
            if (
                len(columns) == len(referred)
                and set(columns) <= set(tables[child].columns)
                and set(referred) <= set(tables[parent].columns)
                and (child, columns) != (parent, referred)
            ):
                yield Link(child, columns, parent, referred)


_NUMERIC_TYPE = re.compile("INT|REAL|FLOA|DOUB|NUM|DEC|BOOL")
_LAST_DIGITS = re.compile(r"[0-9]{1,18}(?=[^0-9]*$)")
_FEW = 12


def some(column: ColumnFacts) -> tuple[Value, ...]:
    """The column's own values, or ones of its type if it has none."""
    if column.values:
        return column.values
    if "BOOL" in column.type:
        return 0, 1
    first: Value = f"{column.name} a"
    if "DATE" in column.type or "TIME" in column.type:
        first = "2020-01-01"
    elif _NUMERIC_TYPE.search(column.type):
        first = 1
    elif "BLOB" in column.type:
        first = b"a"
    return first, *islice(_successors(first), _FEW)


def distinct(column: ColumnFacts, wanted: int) -> list[Value]:
    """At least this many different values: its own, then more like them."""
    own = some(column)
    if len(own) >= wanted:
        return list(own)
    length = 2 ** wanted.bit_length()
    if length not in column.made_up:
        fitting = filter(column.format.fits, islice(_successors(own[-1]), 3 * length))
        values = dict.fromkeys(own)
        for value in chain(fitting, _successors(own[-1])):
            values[value] = None
            if len(values) == length:
                break
        column.made_up[length] = list(values)
    return column.made_up[length][:wanted]


def has_usual_sign(column: ColumnFacts, value: Value) -> bool:
    """False for NULL, and for zero or less in a column that has no such number."""
    if not isinstance(value, (int, float)) or column.least is None:
        return value is not None
    return value > 0 or column.least < 0 or value == column.least


def _successors(value: Value) -> Iterator[Value]:
    for step in count(1):
        if isinstance(value, bytes):
            yield value + str(step).encode()
        elif isinstance(value, (int, float)):
            yield value + step if abs(value) < 2**52 else type(value)(step)
        elif day_of(value) and (earlier := moved(value, -11 * step)):
            yield earlier
        elif str(value).endswith(("}", "]")):
            yield f"{value}{' ' * step}"  # still JSON
        elif digits := _LAST_DIGITS.search(text := str(value)):
            counted = str(int(digits[0]) + step).zfill(len(digits[0]))
            yield text[: digits.start()] + counted + text[digits.end() :]
        else:
            yield _respelt(text, step)


def _respelt(text: str, step: int) -> str:
    """A short code with other last letters, or a word with letters added."""
    letters = ""
    while step:
        step, letter = divmod(step, 26)
        letters += ascii_lowercase[letter]
    if text.isupper():
        return text[: -len(letters)] + letters.upper()
    return text + letters
