"""Rules between the cells of a row: finding those that the real rows obey, and mending a row."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, permutations
from math import isclose
from typing import Any

from sql_env.server.engines.profile import TableProfile, sounds_like_key
from sql_env.server.engines.result import Value
from sql_env.server.grading.hidden.cells import day_of, moved
from sql_env.server.grading.hidden.facts import ColumnFacts, Facts, Link, has_usual_sign

Field = tuple[Link | None, str]
"""A column of the row itself, or of the row that it refers to through a link."""

Cells = Sequence[Any]
"""A row's values for a relation's fields."""


@dataclass(frozen=True)
class RowRule(ABC):
    """A rule that every real row of a table obeys."""

    fields: tuple[Field, ...]

    @abstractmethod
    def holds(self, values: Cells) -> bool:
        """Raises TypeError or ValueError for a value of a kind that the rule is not about."""

    @abstractmethod
    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        """Values for the field at this position that may make the rule hold, the best first."""

    def is_kept(self, values: Cells) -> bool:
        try:
            return None in values or self.holds(values)
        except (TypeError, ValueError, OverflowError):
            return False


@dataclass(frozen=True)
class Same(RowRule):
    """Two columns hold the same value, as an order's price may be its product's."""

    def holds(self, values: Cells) -> bool:
        return values[0] == values[1] or str(values[0]) == str(values[1])

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield str(values[1 - at]) if isinstance(values[at], str) else values[1 - at]


@dataclass(frozen=True)
class DatePart(RowRule):
    """The first column is a part of the second's date: its year, month or day, or its start."""

    start: int
    stop: int

    def holds(self, values: Cells) -> bool:
        part = values[1][self.start : self.stop]
        return str(values[0]).zfill(len(part)) == part

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        part, whole = values[0], str(values[1])
        if at == 0 and day_of(whole):
            text = whole[self.start : self.stop]
            yield text if isinstance(part, str) else int(text)
        elif at == 1:
            text = str(part).zfill(self.stop - self.start)
            for template in (whole, f"{whole[:5]}01-28{whole[10:]}"):
                if day_of(made := template[: self.start] + text + template[self.stop :]):
                    yield made


@dataclass(frozen=True)
class Formula(RowRule):
    """The first column is computed from the others, as a total is from its factors."""

    compute: Callable[..., float]
    places: int

    def holds(self, values: Cells) -> bool:
        slack = 0.51 / 10**self.places if self.places else 1e-9
        return abs(values[0] - self.compute(*map(float, values[1:]))) <= slack

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        if not all(isinstance(value, (int, float)) for value in values):
            return
        if at == 0:
            yield round(self.compute(*values[1:]), max(self.places, 2))
            return
        # Each formula is linear in each of its terms.
        low, high = (self.compute(*values[1:at], x, *values[at + 1 :]) for x in (0, 1))
        if low != high:
            value = moved(values[at], (values[0] - low) / (high - low) - values[at], column.places)
            if has_usual_sign(column, value):
                yield value


@dataclass(frozen=True)
class Order(RowRule):
    """The first column is never above the second, as a start is never after its end."""

    strict: bool

    def holds(self, values: Cells) -> bool:
        return values[0] < values[1] if self.strict else values[0] <= values[1]

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from column.values
        for distance in (9, 1, 0):
            value = moved(values[1 - at], distance if at else -distance, column.places)
            if day_of(value) and column.values:
                value = str(value)[:10] + str(column.values[0])[10:]
            if has_usual_sign(column, value) and not column.is_too_late(value):
                yield value


@dataclass(frozen=True)
class NullTogether(RowRule):
    """Where the first column is NULL, so is the second."""

    def holds(self, values: Cells) -> bool:
        return values[0] is not None or values[1] is None

    def is_kept(self, values: Cells) -> bool:
        return self.holds(values)

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from [None] if at else column.values


@dataclass(frozen=True)
class NullByKind(RowRule):
    """The first column says whether the second is NULL, as a status does of a delivery date."""

    is_null: Mapping[Value, bool]

    def holds(self, values: Cells) -> bool:
        return self.is_null.get(values[0]) in (None, values[1] is None)

    def is_kept(self, values: Cells) -> bool:
        return self.holds(values)

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from (None, *column.values) if at else self.is_null


@dataclass(frozen=True, slots=True)
class Dependency:
    """One column fixes another in its table, as a city fixes its country."""

    source: str
    dependent: str
    pairs: Mapping[Value, Value]
    """Some real pairs. Ids have none, since a variant gives them to other rows."""


@dataclass(frozen=True, slots=True)
class StoredTotal:
    """A parent's column counts its children, or adds up one of their columns."""

    link: Link
    column: str
    summed: str | None


@dataclass(frozen=True, slots=True)
class TableRules:
    """All that is known to hold between one table's columns."""

    relations: tuple[RowRule, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    tallies: tuple[StoredTotal, ...] = ()
    mirrored: tuple[str, str] | None = None
    """Each pair in these columns also occurs the other way round, as borders do."""


_MAX_COLUMNS = 80
_MAX_PAIRS_KEPT = 300
_FEWEST_ROWS = 4
_FEWEST_REPEATS = 8
_ROWS_TO_GUESS = 200
"""Rules are guessed from this many rows, and only then checked on the whole sample."""
_BY_CHANCE = 0.002
"""A rule is believed if unrelated columns would obey it less often than this."""

_DATE_PARTS = ((0, 4), (5, 7), (8, 10), (0, 7), (0, 10))
_FORMULAS: dict[int, tuple[Callable[..., float], ...]] = {
    2: (lambda a, b: a * b, lambda a, b: a + b),
    3: (
        lambda a, b, c: a + b + c,
        lambda a, b, c: a + b - c,
        lambda a, b, c: a * b + c,
        lambda a, b, c: a * b - c,
        lambda a, b, c: a * b * (1 - c),
    ),
}
_MOST_TERMS_TO_TRY = {2: 40, 3: 10}


def mine_rules(facts: Facts, samples: Mapping[str, TableProfile], name: str) -> TableRules:
    sheet = _Sheet(facts, samples, name)
    if len(samples[name].rows) < _FEWEST_ROWS:
        return TableRules()
    candidates = [*sheet.copies(), *sheet.date_parts(), *sheet.formulas(), *sheet.null_kinds()]
    relations = [*filter(sheet.obeys, candidates), *sheet.null_pairs()]
    # Two columns that are already tied together need no weaker rule.
    tied = {frozenset(r.fields) for r in relations if isinstance(r, (Same, DatePart))}
    relations += [order for order in sheet.orders() if frozenset(order.fields) not in tied]
    dependencies = [
        found
        for found in _dependencies(facts, samples[name], name)
        if frozenset([(None, found.source), (None, found.dependent)]) not in tied
    ]
    return TableRules(
        tuple(relations),
        tuple(dependencies),
        tuple(t for link in facts.links if link.parent == name for t in _tallies(samples, link)),
        _mirrored(samples[name]),
    )


class _Sheet:
    """A table's sample, with the cells of the rows that it refers to beside each row's own."""

    def __init__(self, facts: Facts, samples: Mapping[str, TableProfile], name: str) -> None:
        sample, table = samples[name], facts.tables[name]
        self._cells: dict[Field, Sequence[Value]] = {}
        self._few: dict[Field, Sequence[Value]] = {}
        self._facts: dict[Field, ColumnFacts] = {}
        for column in islice(table.columns, _MAX_COLUMNS):
            self._add((None, column), table.columns[column], sample.columns[column].cells)
        self._own = list(self._cells)
        links = [link for link in facts.links if link.child == name]
        for link in links:
            self._add_parent(link, facts, sample, samples[link.parent])

        self._keys = {(None, column) for link in links for column in link.columns}
        self._keys |= {(None, key[0]) for key in table.keys if len(key) == 1}
        self._dates = [f for f, column in self._facts.items() if all(map(day_of, column.values))]
        self._measures = [
            f
            for f, column in self._facts.items()
            if f not in self._keys and _is_measure(column) and len(column.values) > 1
        ]

    def _add(self, field: Field, column: ColumnFacts, cells: Sequence[Value]) -> None:
        if column.values and len(self._cells) < _MAX_COLUMNS:
            self._cells[field], self._facts[field] = cells, column
            self._few[field] = cells[:: 1 + len(cells) // _ROWS_TO_GUESS]

    def _add_parent(
        self, link: Link, facts: Facts, sample: TableProfile, parent: TableProfile
    ) -> None:
        position = {key: at for at, key in enumerate(_cells_of(parent, link.referred))}
        found = [position.get(key, -1) for key in _cells_of(sample, link.columns)]
        for name, column in islice(facts.tables[link.parent].columns.items(), _MAX_COLUMNS // 4):
            if name not in link.referred:
                cells = (*parent.columns[name].cells, None)
                self._add((link, name), column, [cells[at] for at in found])

    def _rows(self, fields: Sequence[Field]) -> Iterator[tuple]:
        return zip(*(self._cells[field] for field in fields), strict=True)

    def _few_rows(self, fields: Sequence[Field]) -> Iterator[tuple]:
        return zip(*(self._few[field] for field in fields), strict=True)

    def _complete(self, fields: Sequence[Field]) -> list[tuple]:
        return [row for row in self._few_rows(fields) if None not in row]

    def obeys(self, relation: RowRule) -> bool:
        return all(map(relation.is_kept, self._rows(relation.fields)))

    def _seems_to_hold(self, relation: RowRule) -> bool:
        fields = relation.fields
        is_kept = all(map(relation.is_kept, self._few_rows(fields)))
        return is_kept and len(set(self._complete(fields))) >= _FEWEST_ROWS

    def copies(self) -> Iterator[RowRule]:
        for fields in combinations(self._cells, 2):
            # Two ids that both count from 1 are equal by accident.
            is_id = any(f in self._keys or sounds_like_key(f"_{f[1]}") for f in fields)
            if fields[0][0] is None and not is_id and self._seems_to_hold(Same(fields)):
                yield Same(fields)

    def date_parts(self) -> Iterator[RowRule]:
        for date in self._dates:
            for part in self._own:
                width = len(str(self._facts[part].values[0]))
                for start, stop in _DATE_PARTS:
                    if max(width, 2) == stop - start and part != date:
                        relation = DatePart((part, date), start, stop)
                        if self._seems_to_hold(relation):
                            yield relation

    def formulas(self) -> Iterator[RowRule]:
        """Each formula is tried on one row, to see which column, if any, holds its result."""
        found: set[frozenset[Field]] = set()
        for count, formulas in _FORMULAS.items():
            terms = self._measures[: _MOST_TERMS_TO_TRY[count]]
            row: dict = dict(zip(terms, self._fullest_row(terms), strict=True))
            results = defaultdict(list)
            for field in (f for f in terms if f[0] is None and row[f]):
                results[round(row[field])].append(field)
            for fields in permutations([f for f in terms if row[f] is not None], count):
                values = [row[field] for field in fields]
                for compute in formulas if fields[0][1] <= fields[1][1] else ():
                    for result in results.get(round(compute(*values)), ()):
                        both = result, *fields
                        formula = Formula(both, compute, self._facts[result].places)
                        is_new = result not in fields and not any(s <= set(both) for s in found)
                        if (
                            is_new
                            and self._seems_to_hold(formula)
                            and self._needs_each_term(formula)
                        ):
                            found.add(frozenset(both))
                            yield formula

    def _fullest_row(self, fields: Sequence[Field]) -> tuple:
        rows = [*islice(self._few_rows(fields), 50)] or [()]
        best = max(rows, key=lambda row: sum(cell not in (None, 0, 1) for cell in row))
        return tuple(c if isinstance(c, (int, float)) and abs(c) < 1e15 else None for c in best)

    def _needs_each_term(self, formula: Formula) -> bool:
        rows = self._complete(formula.fields)
        columns = zip(*rows, strict=True)
        return len(set(rows)) > _FEWEST_ROWS and all(len(set(cells)) > 1 for cells in columns)

    def orders(self) -> Iterator[RowRule]:
        for group in (self._dates, self._measures):
            for fields in permutations(group, 2):
                is_own = [link is None for link, _ in fields]
                low, high = (self._facts[field] for field in fields)
                is_apart = group is self._measures and (low.greatest or 0) <= (high.least or 0)
                loose, strict = Order(fields, strict=False), Order(fields, strict=True)
                if any(is_own) and not is_apart and self._seems_to_hold(loose):
                    # One row's own dates are nearly always in order for a reason.
                    is_natural = group is self._dates and all(is_own)
                    if is_natural or _chance_of_order(self._complete(fields)) < _BY_CHANCE:
                        yield from islice(filter(self.obeys, (strict, loose)), 1)

    def _null_rows(self) -> dict[Field, set[int]]:
        nullable = (field for field in self._own if self._facts[field].has_nulls)
        return {f: {n for n, cell in enumerate(self._cells[f]) if cell is None} for f in nullable}

    def null_pairs(self) -> Iterator[RowRule]:
        nulls = self._null_rows()
        for first, second in permutations(nulls, 2):
            share = len(nulls[second]) / len(self._cells[second])
            if share ** len(nulls[first]) < 10 * _BY_CHANCE and nulls[first] <= nulls[second]:
                yield NullTogether((first, second))

    def null_kinds(self) -> Iterator[RowRule]:
        kinds = [f for f in self._own if f not in self._keys and len(self._facts[f].values) <= 6]
        for second, nulls in self._null_rows().items():
            rows = len(self._cells[second])
            chance = (len(nulls) / rows) ** len(nulls) * (1 - len(nulls) / rows) ** (
                rows - len(nulls)
            )
            for first in kinds:
                if first != second and chance * 2 ** len(self._facts[first].values) < _BY_CHANCE:
                    is_null = {kind: cell is None for kind, cell in self._few_rows((first, second))}
                    if len({is_null[kind] for kind in is_null if kind is not None}) > 1:
                        yield NullByKind((first, second), is_null)


def _is_measure(column: ColumnFacts) -> bool:
    is_numeric = all(isinstance(value, (int, float)) for value in column.values)
    return is_numeric and bool(column.values) and not sounds_like_key(f"_{column.name}")


def _cells_of(sample: TableProfile, columns: Sequence[str]) -> Iterator[tuple[Value, ...]]:
    return zip(*(sample.columns[column].cells for column in columns), strict=True)


def _chance_of_order(rows: Sequence[tuple]) -> float:
    """How likely every row would be in order, if its two values came from different rows."""
    some = rows[:: max(1, len(rows) // 30)]
    try:
        in_order = sum([low <= high for low, _ in some for _, high in some])
    except TypeError:
        return 1.0
    return (in_order / len(some) ** 2) ** min(len(rows), 60) if some else 1.0


def _dependencies(facts: Facts, sample: TableProfile, name: str) -> Iterator[Dependency]:
    columns = dict(islice(facts.tables[name].columns.items(), _MAX_COLUMNS))
    linked = {c for link in facts.links if link.child == name for c in link.columns}
    varied = [c for c, column in columns.items() if max(column.counts, default=0) > 0]
    varied = [c for c in varied if max(columns[c].counts) <= 0.6 * len(sample.rows)]
    for source, column in columns.items():
        first: dict[int, int] = {}
        rows = ((first.setdefault(code, n), n) for n, code in enumerate(column.codes) if code)
        repeats = [(earlier, n) for earlier, n in rows if earlier != n]
        for dependent in varied if len(repeats) >= _FEWEST_REPEATS else ():
            if dependent != source and _agrees(columns[dependent].codes, repeats):
                is_id = any(c in linked or sounds_like_key(f"_{c}") for c in (source, dependent))
                both = () if is_id else _cells_of(sample, (source, dependent))
                pairs = {key: value for key, value in both if key is not None}
                yield Dependency(source, dependent, dict(islice(pairs.items(), _MAX_PAIRS_KEPT)))


def _agrees(codes: Sequence[int], pairs: Sequence[tuple[int, int]]) -> bool:
    """Whether a column is the same in each pair of rows, and not just NULL there."""
    is_same = all(codes[one] == codes[other] for one, other in pairs)
    return is_same and sum(codes[one] != 0 for one, _ in pairs) >= _FEWEST_REPEATS


def _tallies(samples: Mapping[str, TableProfile], link: Link) -> Iterator[StoredTotal]:
    parent, child = samples[link.parent], samples[link.child]
    if not child.is_whole:
        return
    keys = list(islice(_cells_of(parent, link.referred), 200))
    owners = list(_cells_of(child, link.columns))
    counts = Counter(owners)
    totals: dict[str | None, list[float]] = {None: [counts[key] for key in keys]}
    numeric = [name for name, column in parent.columns.items() if _holds_amounts(column.distinct)]
    for name, column in islice(child.columns.items(), _MAX_COLUMNS if numeric else 0):
        # With one child each, a sum is only a copy.
        if _holds_amounts(column.distinct) and len(counts) < len(owners):
            sums: dict[tuple, float] = defaultdict(float)
            for owner, cell in zip(owners, column.cells, strict=True):
                sums[owner] += cell or 0  # type: ignore[operator]
            totals[name] = [sums[key] for key in keys]
    for name in (name for name in numeric if name not in link.referred):
        cells: Sequence = parent.columns[name].cells
        for summed, wanted in totals.items():
            pairs = zip(cells, wanted, strict=False)
            if len(set(wanted)) > 2 and all(isclose(a or 0, b, abs_tol=0.005) for a, b in pairs):
                yield StoredTotal(link, name, summed)
                break


def _holds_amounts(values: Sequence[Value]) -> bool:
    return len(values) > 1 and all(isinstance(value, (int, float)) for value in values)


def _mirrored(sample: TableProfile) -> tuple[str, str] | None:
    columns = islice(sample.columns.items(), _MAX_COLUMNS if sample.is_whole else 0)
    for (first, one), (second, other) in combinations(columns, 2):
        if len(one.distinct) == len(other.distinct) and set(one.distinct) == set(other.distinct):
            pairs = {(a, b) for a, b in zip(one.cells, other.cells, strict=True) if a != b}
            if len(pairs) > _FEWEST_ROWS and all((b, a) in pairs for a, b in pairs):
                return first, second
    return None
