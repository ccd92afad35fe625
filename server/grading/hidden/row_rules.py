"""Rules between the cells of one row, such as a total and its terms, and their repair."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, islice, permutations
from typing import Any, Self

from sql_env.server.engines.profile import Link, TableProfile, sounds_like_key
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.cells import day_of, moved
from sql_env.server.grading.hidden.draft import Constraint, Draft, Record, cells_of
from sql_env.server.grading.hidden.facts import ColumnFacts, Facts

MAX_COLUMNS = 80
_PASSES = 3
FEWEST_ROWS = 4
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

Field = tuple[Link | None, str]
"""A column of the row itself, or of the row that it refers to through a link."""

Cells = Sequence[Any]
"""A row's values for a rule's fields."""


class TableSample:
    """A table's sample, with the cells of the rows that it refers to beside each row's own."""

    def __init__(self, facts: Facts, samples: Mapping[str, TableProfile], name: str) -> None:
        self.facts, self.profiles, self.name = facts, samples, name
        sample, table = samples[name], facts.tables[name]
        self.cells: dict[Field, Sequence[Value]] = {}
        self._few: dict[Field, Sequence[Value]] = {}
        self.columns: dict[Field, ColumnFacts] = {}
        for column in islice(table.columns, MAX_COLUMNS):
            self._add((None, column), table.columns[column], sample.columns[column].cells)
        self.own = list(self.cells)
        links = [link for link in facts.links if link.child == name]
        for link in links:
            self._add_parent(link, sample, samples[link.parent])

        self.keys = {(None, column) for link in links for column in link.columns}
        self.keys |= {(None, key[0]) for key in table.keys if len(key) == 1}
        self.dates = [f for f, column in self.columns.items() if all(map(day_of, column.values))]
        self.measures = [
            f
            for f, column in self.columns.items()
            if f not in self.keys and _is_measure(column) and len(column.values) > 1
        ]

    def _add(self, field: Field, column: ColumnFacts, cells: Sequence[Value]) -> None:
        if column.values and len(self.cells) < MAX_COLUMNS:
            self.cells[field], self.columns[field] = cells, column
            self._few[field] = cells[:: 1 + len(cells) // _ROWS_TO_GUESS]

    def _add_parent(self, link: Link, sample: TableProfile, parent: TableProfile) -> None:
        position = {key: at for at, key in enumerate(sampled_cells(parent, link.referred))}
        found = [position.get(key, -1) for key in sampled_cells(sample, link.columns)]
        columns = self.facts.tables[link.parent].columns
        for name, column in islice(columns.items(), MAX_COLUMNS // 4):
            if name not in link.referred:
                cells = (*parent.columns[name].cells, None)
                self._add((link, name), column, [cells[at] for at in found])

    def few_rows(self, fields: Sequence[Field]) -> Iterator[tuple]:
        return zip(*(self._few[field] for field in fields), strict=True)

    def complete(self, fields: Sequence[Field]) -> list[tuple]:
        return [row for row in self.few_rows(fields) if None not in row]

    def obeys(self, rule: "RowRule") -> bool:
        rows = zip(*(self.cells[field] for field in rule.fields), strict=True)
        return all(map(rule.holds, rows))

    def seems_to_obey(self, rule: "RowRule") -> bool:
        """Test a rule on a few rows, of which enough must be complete and different."""
        fields = rule.fields
        is_kept = all(map(rule.holds, self.few_rows(fields)))
        return is_kept and len(set(self.complete(fields))) >= FEWEST_ROWS

    def fullest_row(self, fields: Sequence[Field]) -> tuple:
        rows = [*islice(self.few_rows(fields), 50)] or [()]
        best = max(rows, key=lambda row: sum(cell not in (None, 0, 1) for cell in row))
        return tuple(c if isinstance(c, (int, float)) and abs(c) < 1e15 else None for c in best)

    def null_rows(self) -> dict[Field, set[int]]:
        nullable = (field for field in self.own if self.columns[field].has_nulls)
        return {f: {n for n, cell in enumerate(self.cells[f]) if cell is None} for f in nullable}


@dataclass(frozen=True)
class RowRule(ABC):
    """A rule between a row's cells. It has a constraint's three methods, but for a single row."""

    fields: tuple[Field, ...]

    def columns(self, table: str) -> set[ColumnRef]:
        """Name its columns, given the table whose rule it is."""
        return {(link.parent if link else table, column) for link, column in self.fields}

    @classmethod
    @abstractmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        """Yield the rules of this kind that every row obeys, and not by chance."""

    @abstractmethod
    def holds(self, values: Cells) -> bool: ...

    @abstractmethod
    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        """Offer values for the field at this position that may make the rule hold."""


class _ValueRule(RowRule):
    """A rule that any NULL obeys, and that a value of the wrong type breaks."""

    def holds(self, values: Cells) -> bool:
        try:
            return None in values or self._test(values)
        except (TypeError, ValueError, OverflowError):
            return False

    @abstractmethod
    def _test(self, values: Cells) -> bool: ...


@dataclass(frozen=True)
class Same(_ValueRule):
    """Two columns hold the same value, as an order's price may be its product's."""

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        for fields in combinations(sample.cells, 2):
            # Two ids that both count from 1 are equal by accident.
            is_id = any(f in sample.keys or sounds_like_key(f"_{f[1]}") for f in fields)
            is_chance = is_id and not all(sample.columns[f].has_repeats for f in fields)
            if fields[0][0] is None and not is_chance and sample.seems_to_obey(cls(fields)):
                yield from filter(sample.obeys, [cls(fields)])

    def _test(self, values: Cells) -> bool:
        return values[0] == values[1] or str(values[0]) == str(values[1])

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield str(values[1 - at]) if isinstance(values[at], str) else values[1 - at]


@dataclass(frozen=True)
class Apart(_ValueRule):
    """Two columns never refer to the same parent, as no team plays itself."""

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        links = [k for k in sample.facts.links if k.child == sample.name and len(k.columns) == 1]
        for one, other in combinations(links, 2):
            rule = cls(((None, one.columns[0]), (None, other.columns[0])))
            is_pair = one.parent == other.parent and sample.cells.keys() >= set(rule.fields)
            if is_pair and sample.seems_to_obey(rule) and sample.obeys(rule):
                yield rule

    def _test(self, values: Cells) -> bool:
        return values[0] != values[1]

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from column.values


@dataclass(frozen=True)
class DatePart(_ValueRule):
    """The first column is a part of the second's date: its year, month or day, or its start."""

    start: int
    stop: int

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        for date in sample.dates:
            for part in sample.own:
                width = len(str(sample.columns[part].values[0]))
                for start, stop in _DATE_PARTS:
                    if max(width, 2) == stop - start and part != date:
                        rule = cls((part, date), start, stop)
                        if sample.seems_to_obey(rule) and sample.obeys(rule):
                            yield rule

    def _test(self, values: Cells) -> bool:
        part = values[1][self.start : self.stop]
        return str(values[0]).zfill(len(part)) == part

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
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
class Formula(_ValueRule):
    """The first column is computed from the others, as a total is from its factors."""

    compute: Callable[..., float]
    places: int

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        """Try each formula on one row, to see which column, if any, holds its result."""
        found: set[frozenset[Field]] = set()
        for count, formulas in _FORMULAS.items():
            terms = sample.measures[: _MOST_TERMS_TO_TRY[count]]
            row: dict = dict(zip(terms, sample.fullest_row(terms), strict=True))
            results = defaultdict(list)
            for field in (f for f in terms if f[0] is None and row[f]):
                results[round(row[field])].append(field)
            for fields in permutations([f for f in terms if row[f] is not None], count):
                values = [row[field] for field in fields]
                for compute in formulas if fields[0][1] <= fields[1][1] else ():
                    for result in results.get(round(compute(*values)), ()):
                        both = result, *fields
                        formula = cls(both, compute, sample.columns[result].places)
                        is_new = result not in fields and not any(s <= set(both) for s in found)
                        if is_new and formula._is_plausible(sample):
                            found.add(frozenset(both))
                            if sample.obeys(formula):
                                yield formula

    def _is_plausible(self, sample: TableSample) -> bool:
        """Whether a few rows obey the formula, and each of its terms varies among them."""
        if not sample.seems_to_obey(self):
            return False
        rows = sample.complete(self.fields)
        columns = zip(*rows, strict=True)
        return len(set(rows)) > FEWEST_ROWS and all(len(set(cells)) > 1 for cells in columns)

    def _test(self, values: Cells) -> bool:
        slack = 0.51 / 10**self.places if self.places else 1e-9
        return abs(values[0] - self.compute(*map(float, values[1:]))) <= slack

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        if not all(isinstance(value, (int, float)) for value in values):
            return
        if at == 0:
            yield round(self.compute(*values[1:]), max(self.places, 2))
            return
        # Each formula is linear in each of its terms.
        low, high = (self.compute(*values[1:at], x, *values[at + 1 :]) for x in (0, 1))
        if low != high:
            value = moved(values[at], (values[0] - low) / (high - low) - values[at], column.places)
            if column.has_usual_sign(value):
                yield value


@dataclass(frozen=True)
class Order(_ValueRule):
    """The first column is never above the second, as a start is never after its end."""

    strict: bool

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        for group in (sample.dates, sample.measures):
            for fields in permutations(group, 2):
                is_own = [link is None for link, _ in fields]
                low, high = (sample.columns[field] for field in fields)
                is_apart = group is sample.measures and (low.greatest or 0) <= (high.least or 0)
                loose, strict = cls(fields, strict=False), cls(fields, strict=True)
                if any(is_own) and not is_apart and sample.seems_to_obey(loose):
                    # One row's own dates are nearly always in order for a reason.
                    is_natural = group is sample.dates and all(is_own)
                    if is_natural or _chance_of_order(sample.complete(fields)) < _BY_CHANCE:
                        yield from islice(filter(sample.obeys, (strict, loose)), 1)

    def _test(self, values: Cells) -> bool:
        return values[0] < values[1] if self.strict else values[0] <= values[1]

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from column.values
        for distance in (9, 1, 0):
            value = moved(values[1 - at], distance if at else -distance, column.places)
            if day_of(value) and column.values:
                value = str(value)[:10] + str(column.values[0])[10:]
            if column.has_usual_sign(value) and not column.is_too_late(value):
                yield value


@dataclass(frozen=True)
class NullTogether(RowRule):
    """Where the first column is NULL, so is the second."""

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        nulls = sample.null_rows()
        for first, second in permutations(nulls, 2):
            share = len(nulls[second]) / len(sample.cells[second])
            if share ** len(nulls[first]) < 10 * _BY_CHANCE and nulls[first] <= nulls[second]:
                yield cls((first, second))

    def holds(self, values: Cells) -> bool:
        return values[0] is not None or values[1] is None

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from [None] if at else column.values


@dataclass(frozen=True)
class NullByKind(RowRule):
    """The first column says whether the second is NULL, as a status does of a delivery date."""

    is_null: Mapping[Value, bool]

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        kinds = [field for field in sample.own if field not in sample.keys]
        for second, nulls in sample.null_rows().items():
            rows = len(sample.cells[second])
            share = len(nulls) / rows
            chance = share ** len(nulls) * (1 - share) ** (rows - len(nulls))
            for first in kinds:
                variety = len(sample.columns[first].values)
                if first != second and variety <= 6 and chance * 2**variety < _BY_CHANCE:
                    pairs = sample.few_rows((first, second))
                    is_null = {kind: cell is None for kind, cell in pairs}
                    if len({is_null[kind] for kind in is_null if kind is not None}) > 1:
                        yield from filter(sample.obeys, [cls((first, second), is_null)])

    def holds(self, values: Cells) -> bool:
        return self.is_null.get(values[0]) in (None, values[1] is None)

    def repair(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from (None, *column.values) if at else self.is_null


@dataclass(frozen=True)
class RowRules(Constraint[TableSample]):
    """A table's row rules. They are repaired together, since one repair may break another rule."""

    rules: tuple[RowRule, ...]

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        kinds: list[type[RowRule]] = [Same, Apart, DatePart, Formula, NullByKind, NullTogether]
        rules = [rule for kind in kinds for rule in kind.learn(sample)]
        tied = tied_fields(rules)
        rules += [order for order in Order.learn(sample) if set(order.fields) not in tied]
        yield cls(sample.name, tuple(rules))

    @cached_property
    def _links(self) -> set[Link]:
        return {link for rule in self.rules for link, _ in rule.fields if link}

    @property
    def tables(self) -> set[str]:
        return {self.table, *(link.parent for link in self._links)}

    def holds(self, draft: Draft) -> Iterator[bool]:
        parents = _Parents(draft, self._links)
        for row in draft.tables[self.table]:
            yield all(rule.holds(parents.values(row, rule)) for rule in self.rules)

    def repair(self, draft: Draft) -> None:
        parents = _Parents(draft, self._links)
        repaired = [self._repaired(draft, parents, row) for row in draft.tables[self.table]]
        draft.tables[self.table] = [row for row in repaired if row is not None]

    def _repaired(self, draft: Draft, parents: "_Parents", row: Record) -> Record | None:
        """Change a row as little as it takes to obey every rule. None if that fails."""
        for _ in range(_PASSES):
            before = row
            for rule in self.rules:
                if not rule.holds(parents.values(row, rule)):
                    if (changed := self._obeying(draft, parents, row, rule)) is None:
                        return None
                    row = changed
            if row is before:
                return row
        return None

    def _obeying(
        self, draft: Draft, parents: "_Parents", row: Record, rule: RowRule
    ) -> Record | None:
        """Change the lightest cell that can make the rule hold.

        A parent's cell is changed only to restore an order, which its other children then keep.
        """
        values, fixed = parents.values(row, rule), draft.plan.referred_to
        options = [
            (draft.weight(place), link is not None, draft.random.random(), at, place)
            for at, (link, column) in enumerate(rule.fields)
            if link is None or (isinstance(rule, Order) and link.parent != self.table)
            if (place := (link.parent if link else self.table, column)) not in fixed
        ]
        for *_, at, place in sorted(options):
            offered = rule.repair(values, at, draft.plan.facts.column(place))
            if fitting := [v for v in offered if rule.holds([*values[:at], v, *values[at + 1 :]])]:
                change = {place[1]: draft.random.choice(fitting)}
                if (link := rule.fields[at][0]) is None:
                    return row | change
                parents.change(row, link, change)
                return row
        return None


class _Parents:
    """Reads and changes the rows of a draft that other rows refer to."""

    def __init__(self, draft: Draft, links: Iterable[Link]) -> None:
        self._draft = draft
        self._numbers = {
            link: {cells_of(r, link.referred): n for n, r in enumerate(draft.tables[link.parent])}
            for link in links
        }

    def values(self, row: Record, rule: RowRule) -> list[Value]:
        return [self._cell(row, link, name) if link else row[name] for link, name in rule.fields]

    def _cell(self, child: Record, link: Link, column: str) -> Value:
        number = self._numbers[link].get(cells_of(child, link.columns))
        return None if number is None else self._draft.tables[link.parent][number][column]

    def change(self, child: Record, link: Link, cells: Record) -> None:
        rows = self._draft.tables[link.parent]
        number = self._numbers[link][cells_of(child, link.columns)]
        rows[number] = rows[number] | cells
        self._draft.edited.add(link.parent)
        self._draft.has_moved_parent = True


def tied_fields(rules: Iterable[RowRule]) -> set[frozenset[Field]]:
    """Find the pairs of columns that are tied so closely that they need no weaker rule."""
    return {frozenset(rule.fields) for rule in rules if isinstance(rule, (Same, DatePart))}


def _is_measure(column: ColumnFacts) -> bool:
    is_numeric = all(isinstance(value, (int, float)) for value in column.values)
    return is_numeric and bool(column.values) and not sounds_like_key(f"_{column.name}")


def sampled_cells(sample: TableProfile, columns: Sequence[str]) -> Iterator[tuple[Value, ...]]:
    return zip(*(sample.columns[column].cells for column in columns), strict=True)


def _chance_of_order(rows: Sequence[tuple]) -> float:
    """How likely every row would be in order, if its two values came from different rows."""
    some = rows[:: max(1, len(rows) // 30)]
    try:
        in_order = sum([low <= high for low, _ in some for _, high in some])
    except TypeError:
        return 1.0
    return (in_order / len(some) ** 2) ** min(len(rows), 60) if some else 1.0
