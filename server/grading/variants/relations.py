"""Rules between the cells of a row, and how to mend a row that breaks one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sql_env.server.engines.result import Value
from sql_env.server.grading.variants import cells
from sql_env.server.grading.variants.facts import ColumnFacts, Link
from sql_env.server.grading.variants.scale import day_of, moved

Field = tuple[Link | None, str]
"""A column of the row itself, or of the row that it refers to through a link."""

Cells = Sequence[Any]
"""A row's values for a relation's fields."""


@dataclass(frozen=True)
class Relation(ABC):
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
class Same(Relation):
    """Two columns hold the same value, as an order's price may be its product's."""

    def holds(self, values: Cells) -> bool:
        return values[0] == values[1] or str(values[0]) == str(values[1])

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield str(values[1 - at]) if isinstance(values[at], str) else values[1 - at]


@dataclass(frozen=True)
class DatePart(Relation):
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
class Formula(Relation):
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
            if cells.has_usual_sign(column, value):
                yield value


@dataclass(frozen=True)
class Order(Relation):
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
            if cells.has_usual_sign(column, value) and not column.is_too_late(value):
                yield value


@dataclass(frozen=True)
class NullTogether(Relation):
    """Where the first column is NULL, so is the second."""

    def holds(self, values: Cells) -> bool:
        return values[0] is not None or values[1] is None

    def is_kept(self, values: Cells) -> bool:
        return self.holds(values)

    def mends(self, values: Cells, at: int, column: ColumnFacts) -> Iterator[Value]:
        yield from [None] if at else column.values


@dataclass(frozen=True)
class NullByKind(Relation):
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
class Tally:
    """A parent's column counts its children, or adds up one of their columns."""

    link: Link
    column: str
    summed: str | None


@dataclass(frozen=True, slots=True)
class TableRules:
    """All that is known to hold between one table's columns."""

    relations: tuple[Relation, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    tallies: tuple[Tally, ...] = ()
    mirrored: tuple[str, str] | None = None
    """Each pair in these columns also occurs the other way round, as borders do."""
