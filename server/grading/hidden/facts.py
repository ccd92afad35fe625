"""What is evidently true of a real database, judged from a sample of each table."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import chain, islice, repeat
from math import prod

from sql_env.server.engines.contract import Database
from sql_env.server.engines.lexer import quote, quote_all
from sql_env.server.engines.profile import (
    SAMPLE_ROWS,
    VALUE_CHARS,
    ColumnProfile,
    Link,
    TableProfile,
    guess_foreign_keys,
    id_names,
    link_of,
    plain_name,
    profile_table,
)
from sql_env.server.engines.result import QueryError, Row, Value
from sql_env.server.engines.schema import ColumnRef, Table
from sql_env.server.grading.compare.values import places_of
from sql_env.server.grading.hidden.cells import (
    Format,
    day_of,
    format_of,
    is_after,
    number,
    position,
    successors,
    with_dashes,
)

_ROWS_KEPT = 48
_VALUES_KEPT = 24
_DOCUMENT_CHARS = 100_000
_FEWEST_INCLUDED = 4
_MADE_UP_EXAMPLES = 12
MOST_KINDS = 12
_ROWS_A_KIND = 15
_NUMERIC_TYPE = re.compile("INT|REAL|FLOA|DOUB|NUM|DEC|BOOL")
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
    has_repeats: bool
    repeated: frozenset[str] | None
    """The `folded` values that repeat, if the column holds text that seldom does, such as names."""
    least: float | None
    greatest: float | None
    """`least` and `greatest` are None unless the column holds numbers."""
    now: datetime
    """The database's clock."""
    is_past: bool
    """The column holds dates, and none is after the clock."""
    made_up: dict[int, list[Value]] = field(default_factory=dict, compare=False)
    """Lists of more values like its own, by length, kept as they are made."""

    @cached_property
    def examples(self) -> tuple[Value, ...]:
        """The column's own values, or values of its type if it has none."""
        if self.values:
            return self.values
        if "BOOL" in self.type:
            return 0, 1
        first: Value = f"{self.name} a"
        if "DATE" in self.type or "TIME" in self.type:
            first = "2020-01-01"
        elif _NUMERIC_TYPE.search(self.type):
            first = 1
        elif "BLOB" in self.type:
            first = b"a"
        return first, *islice(successors(first), _MADE_UP_EXAMPLES)

    @cached_property
    def format(self) -> Format:
        return format_of(self.values)

    @cached_property
    def places(self) -> int:
        """How many decimal places its numbers have."""
        places = places_of([n for n in map(number, self.values) if n is not None])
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

    @cached_property
    def span(self) -> float:
        """How many values lie between its least and its greatest, if it holds numbers."""
        return ((self.greatest or 0) - (self.least or 0)) * 10**self.places

    @cached_property
    def has_compact_dates(self) -> bool:
        """Whether it holds dates such as 20180430."""
        days = (day_of(with_dashes(value)) for value in self.values if len(str(value)) == 8)
        return 1 < len(self.values) == sum(1900 <= day.year < 2100 for day in days if day)

    @cached_property
    def has_few_kinds(self) -> bool:
        """Whether it holds a few words or flags so often that there are surely no others."""
        counts, values = self.counts, self.values
        is_few = 1 < len(counts) <= MOST_KINDS and sum(counts) >= _ROWS_A_KIND * len(counts)
        are_words = all(isinstance(value, str) and position(value) is None for value in values)
        return is_few and min(counts) > 1 and (are_words or set(values) == {0, 1})

    def distinct(self, wanted: int) -> list[Value]:
        """List at least this many different values: the column's own, then more like them."""
        own = self.examples
        if len(own) >= wanted:
            return list(own)
        length = 2 ** wanted.bit_length()
        if length not in self.made_up:
            fitting = filter(self.format.fits, islice(successors(own[-1]), 3 * length))
            values = dict.fromkeys(own)
            for value in chain(fitting, successors(own[-1])):
                values[value] = None
                if len(values) == length:
                    break
            self.made_up[length] = list(values)
        return self.made_up[length][:wanted]

    def has_usual_sign(self, value: Value) -> bool:
        """False for NULL, and for zero or less in a column that has no such number."""
        if not isinstance(value, (int, float)) or self.least is None:
            return value is not None
        return value > 0 or self.least < 0 or value == self.least

    def is_on_scale(self, value: Value) -> bool:
        """Whether a number is on the column's scale. Position 0 is no near miss of position 1."""
        if not isinstance(value, (int, float)) or self.least is None:
            return True
        ceiling = self.scale[1]
        return (value >= self.least or self.least > 1) and (ceiling is None or value <= ceiling)

    def is_too_late(self, value: Value) -> bool:
        """Whether this is a date after the clock, in a column that has none."""
        return self.is_past and is_after(value, self.now)

    def names_one_row(self, value: Value) -> bool:
        """Whether this text, like most in its column, is in one real row at most."""
        return self.repeated is not None and folded(value) not in self.repeated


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

    def records(self, rows: Iterable[Row]) -> list[dict[str, Value]]:
        """Name the cells of rows such as `all_rows_sql` gives."""
        return list(map(dict, map(zip, repeat(self.columns), rows)))

    def repeats(self, names: tuple[str, ...]) -> Repeats:
        if names not in self._repeats:
            columns = [self.columns[name] for name in names]
            rows = list(zip(*(column.codes for column in columns), strict=True))
            if any(column.has_nulls for column in columns):
                rows = list(filter(all, rows))
            pairs = len(rows) * (len(rows) - 1) / 2
            by_chance = pairs * prod(chance_of_a_match(column.counts) for column in columns)
            self._repeats[names] = Repeats(len(rows), len(rows) - len(set(rows)), by_chance)
        return self._repeats[names]


@dataclass(frozen=True, slots=True)
class Declared:
    """The rules that a database's owner has stated of one table."""

    conditions: tuple[str, ...]
    """Each is SQL, in brackets."""
    tables: tuple[str, ...]
    """The table itself, and then those that the conditions read."""
    parts: list = field(default_factory=list, compare=False)
    """How to mend a row that breaks one, kept once `mends.py` has worked that out."""


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known of a whole database."""

    database: Database
    tables: dict[str, TableFacts]
    links: tuple[Link, ...]
    views: dict[str, str]
    longest_value: int
    declared: dict[str, Declared] = field(default_factory=dict)
    _orphans: dict[Link, float] = field(default_factory=dict)

    def column(self, place: ColumnRef) -> ColumnFacts:
        return self.tables[place[0]].columns[place[1]]

    def has(self, place: ColumnRef) -> bool:
        return place[0] in self.tables and place[1] in self.tables[place[0]].columns

    def is_key(self, place: ColumnRef) -> bool:
        return (place[1],) in self.tables[place[0]].keys

    def sql_name(self, place: ColumnRef) -> str:
        return quote(self.column(place).name)

    def join_sql(self, link: Link, child: str, parent: str) -> str:
        """Write the condition that joins a link's tables, under these aliases."""
        return " AND ".join(
            f"{parent}.{self.sql_name((link.parent, referred))}"
            f" = {child}.{self.sql_name((link.child, column))}"
            for column, referred in zip(link.columns, link.referred, strict=True)
        )

    def orphan_share(self, link: Link) -> float:
        """Measure how many of the child's first rows refer to a parent that is not there."""
        if link not in self._orphans:
            child, parent = (quote(self.tables[name].name) for name in (link.child, link.parent))
            names = [self.sql_name((link.child, column)) for column in link.columns]
            given = " AND ".join(f"{name} IS NOT NULL" for name in names)
            rows = f"(SELECT {', '.join(names)} FROM {child} WHERE {given} LIMIT {SAMPLE_ROWS}) c"
            lookup = f"SELECT 1 FROM {parent} p WHERE {self.join_sql(link, 'c', 'p')}"
            share = 0.0
            with suppress(QueryError):  # The two types cannot be compared.
                orphans = self._count(f"{rows} WHERE NOT EXISTS ({lookup})")
                share = orphans and orphans / self._count(rows)
            self._orphans[link] = share
        return self._orphans[link]

    def _count(self, rows: str) -> int:
        return int(str(self.database.run_trusted(f"SELECT count(*) FROM {rows}").rows[0][0]))


def sample_tables(database: Database, schema: Sequence[Table]) -> dict[str, TableProfile]:
    """Sample each stored table, under its lower-cased name."""
    return {t.name.lower(): profile_table(database, t) for t in schema if not t.is_view}


def gather_facts(
    database: Database, schema: Sequence[Table], samples: dict[str, TableProfile]
) -> Facts:
    """Measure each sampled table, and find the links between them."""
    tables = {name: _table_facts(database, sample) for name, sample in samples.items()}
    links = list(_key_links(database, samples))
    linked = {(link.child, column) for link in links for column in link.columns}
    links += _inclusion_links(samples, linked)
    views = {table.name.lower(): table.view_sql for table in schema if table.view_sql}
    cells = (cell for table in tables.values() for row in table.rows for cell in row)
    longest = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
    return Facts(database, tables, tuple(links), views, longest)


def folded(value: Value) -> str:
    """Write a value as text, in lower case and without surrounding spaces."""
    return str(value).strip().lower()


def _table_facts(database: Database, profile: TableProfile) -> TableFacts:
    table, edges = profile.table, _edge_rows(profile)
    rows = (*edges, *(row for row in _spread(profile.rows, _ROWS_KEPT) if row not in edges))
    documents = {name for name, column in profile.columns.items() if _holds_cut_json(column)}
    if documents:
        edges, rows = [], _with_whole_documents(database, profile, documents)
    columns = {
        name: _column_facts(
            column, [row[at] for row in rows] if name in documents else None, database.now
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
    """Read a few rows again with their JSON whole, since JSON that is cut short does not parse."""
    return tuple(
        tuple(
            cell[:VALUE_CHARS] if name not in documents and isinstance(cell, (str, bytes)) else cell
            for name, cell in zip(profile.columns, row, strict=True)
        )
        for row in database.sample(profile.table, _VALUES_KEPT, _DOCUMENT_CHARS)
    )


def _column_facts(
    profile: ColumnProfile, whole: Sequence[Value] | None, now: datetime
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
        has_repeats=profile.repeats,
        repeated=_seldom_repeated(profile.values, distinct),
        least=min(numbers, default=None),
        greatest=max(numbers, default=None),
        now=now,
        is_past=bool(dates) and not is_after(max(dates), now),
    )


def _seldom_repeated(present: Sequence[Value], distinct: Sequence[Value]) -> frozenset[str] | None:
    if not distinct or not isinstance(distinct[0], str) or len(distinct) < 0.7 * len(present):
        return None
    return frozenset(text for text, count in Counter(map(folded, present)).items() if count > 1)


def _spread(items: Sequence, count: int) -> tuple:
    """The first items, whose ids other tables are likeliest to share, then some from all over."""
    head = count // 2
    rest = items[head:]
    return (*items[:head], *rest[:: max(1, len(rest) // head)][:head])


def chance_of_a_match(counts: Collection[int]) -> float:
    """Give the chance that two rows agree, from how often each value occurs."""
    total = sum(counts)
    return sum([count * (count - 1) for count in counts]) / max(total * (total - 1), 1)


def _key_links(database: Database, samples: Mapping[str, TableProfile]) -> Iterator[Link]:
    """Find declared and guessed foreign keys."""
    tables = {name: sample.table for name, sample in samples.items()}
    stored = list(tables.values())
    keys = [(table, key) for table in stored for key in table.foreign_keys]
    keys += guess_foreign_keys(stored, lambda sql: database.run_trusted(sql).rows, SAMPLE_ROWS)
    for link in filter(None, (link_of(table, key, tables) for table, key in keys)):
        ends = (link.child, link.columns), (link.parent, link.referred)
        if ends[0] != ends[1] and all(set(own) <= set(samples[t].columns) for t, own in ends):
            yield link


def _inclusion_links(
    samples: Mapping[str, TableProfile], linked: Collection[ColumnRef]
) -> Iterator[Link]:
    """Link each column that repeats values to another table's unique column that has them all.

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
            if column.repeats and len(own) >= _FEWEST_INCLUDED and (table, name) not in linked:
                is_word = position(own[0]) is None
                for (parent, referred), values in owners.get(own[0], ()):
                    is_key = [referred] == [c.lower() for c in samples[parent].table.primary_key]
                    # `order_id` may refer to the `id` of `raw_orders`.
                    is_named = referred == "id" and plain_name(name) in id_names(_last_word(parent))
                    is_namesake = referred == name and (is_key or len(values) > 20)
                    is_likely = is_word or is_named or is_namesake
                    if parent != table and is_likely and values.issuperset(own):
                        yield Link(table, (name,), parent, (referred,))
                        break


def _last_word(name: str) -> str:
    return re.split(r"[\W_]+", name)[-1]
