"""The random choices that questions and writes are made of."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TypeVar

from sql_env.data.dice import Dice
from sql_env.datatools.generate.entities import (
    NUMBERS,
    ORDERED,
    Entity,
    EntityModel,
    Field,
    Relationship,
    Role,
    literal,
    record_noun,
)
from sql_env.server.engines.result import Value

T = TypeVar("T")

MAX_ROWS = 100
"""The longest result that a task may have."""
_MAX_QUOTED_CHARS = 50
_NUMBER_TESTS = {
    ">": "greater than {}",
    "<": "less than {}",
    ">=": "at least {}",
    "<=": "at most {}",
}
_YEAR_TESTS = {">": "after {}", "<": "before {}", ">=": "{} or later", "=": "{}"}


@dataclass(frozen=True, slots=True)
class Condition:
    """A test of one field, in SQL and in words."""

    field: Field
    sql: str
    predicate: str

    def __str__(self) -> str:
        return f"whose {self.field.noun} {self.field.noun.be} {self.predicate}"


class UnsuitableError(Exception):
    """The tables and columns that were drawn do not fit what is to be asked."""


@dataclass(frozen=True, slots=True)
class TaskDraft:
    """A question or a request, which becomes a task if its result passes the checks."""

    question: str
    query: str
    hint: str
    foils: tuple[str, ...] = ()
    """The query with a part left out. If one gives the same rows, that part asks nothing."""
    min_rows: int = 1
    evidence: str | None = None
    support: str = ""
    """A query that gives a row only if the filters leave enough facts to tell something."""


@dataclass(frozen=True, slots=True)
class Extreme:
    """One end of a field's order."""

    word: str
    function: str
    order_by: str


class Draw:
    """Seeded choices. Each raises UnsuitableError if nothing fits."""

    def __init__(self, model: EntityModel, seed: int) -> None:
        self.model = model
        self.dice = Dice(seed)

    def one(self, options: Iterable[T]) -> T:
        if choices := list(options):
            return self.dice.pick(choices)
        raise UnsuitableError

    def require(self, fits: bool) -> None:
        if not fits:
            raise UnsuitableError

    def entity(self) -> Entity:
        return self.one(self.model.entities)

    def link(self, test: Callable[[Relationship], bool] = lambda _: True) -> Relationship:
        return self.one(filter(test, self.model.links))

    def field(
        self, entity: Entity, *roles: Role, complete: bool = False, besides: Sequence[Field] = ()
    ) -> Field:
        return self.one(
            field
            for field in entity.fields
            if field.role in roles and (field.complete or not complete) and field not in besides
        )

    def group(self, entity: Entity, besides: Sequence[Field] = ()) -> Field:
        return self.one(f for f in entity.fields if f.makes_groups and f not in besides)

    def condition(
        self, entity: Entity, besides: Sequence[Field] = (), *, broad: bool = False
    ) -> Condition:
        """A broad condition is one that several rows tend to meet."""
        roles = (
            (Role.CATEGORY, *ORDERED) if broad else (Role.CATEGORY, *ORDERED, Role.NAME, Role.OTHER)
        )
        fields = [f for f in entity.fields if f.role in roles and f not in besides]
        # Looking a row up by its phone number is fair, but should not crowd out the rest.
        weighted = [f for f in fields for _ in range(1 if f.role is Role.OTHER else 3)]
        return self.condition_on(self.one(weighted))

    def condition_on(self, field: Field) -> Condition:
        if condition := draw_condition(self.dice, field):
            return condition
        raise UnsuitableError

    def common_value(self, field: Field) -> Condition:
        """Test for one of the five commonest values, or for any if none repeats."""
        values = sorted(quotable_values(field), key=Counter(field.values).__getitem__, reverse=True)
        return equals(field, self.one(values[: 5 if field.variety < len(field.values) else None]))

    def parent_field(self, link: Relationship) -> Field:
        """A field of the parent to test, worded for the child: `customer's city`."""
        field = self.field(link.parent, Role.CATEGORY, Role.NAME, *ORDERED, besides=[link.key])
        return link.possessive(field)

    def extreme(self, field: Field) -> Extreme:
        if field.role not in NUMBERS:
            low, high = "earliest", "latest"
        elif {"rank", "position", "finish", "highest", "lowest"} & set(
            field.noun.one.lower().split()
        ):
            low, high = "smallest", "largest"  # The "highest rank" could be either end.
        else:
            low, high = "lowest", "highest"
        if self.dice.chance(0.6):
            return Extreme(high, "MAX", f"{field.operand} DESC")
        return Extreme(low, "MIN", field.operand)


def have(link: Relationship, amount: str, *, one: bool = False) -> str:
    """Write a phrase such as "have at least 3 orders" or "are the source of no flights"."""
    is_record = link.child.noun == record_noun(link.child.name)
    if link.is_plain:
        verb = "have"
    elif is_record:
        verb = f"appear as the {link.role} in"
    else:
        verb = f"are the {link.role} of"
    noun = link.child.noun
    # With one child at most, a person "has a poker player record", not "a poker player".
    if link.is_plain and not link.fans_out and not is_record:
        noun = record_noun(noun.one)
    return f"{verb} {amount} {noun.one if one else noun.many}"


def can_count(link: Relationship) -> bool:
    """Whether "a customer's number of orders" is both clear and worth asking."""
    return link.is_plain and link.fans_out


def references(link: Relationship, condition: Condition | None = None) -> str:
    """Write a query for the keys of the parents that have such a child."""
    tests = [condition.sql] if condition else []
    if not link.reference.complete:
        tests.append(f"{link.reference.sql} IS NOT NULL")  # One NULL would empty a NOT IN.
    where = f" WHERE {' AND '.join(tests)}" if tests else ""
    return f"SELECT {link.reference.sql} FROM {link.child.sql}{where}"


def draw_condition(dice: Dice, field: Field) -> Condition | None:
    """Draw a condition that some rows are likely to meet, and some not."""
    if not field.complete and dice.chance(0.15):
        return Condition(field, f"{field.sql} IS NULL", "missing (NULL)")
    if field.variety < 2:
        return None
    if field.role in NUMBERS:
        return _on_number(dice, field)
    if field.role is Role.YEAR:
        year = float(str(dice.pick(field.values)))
        return _compare(field, dice.pick(list(_YEAR_TESTS)), year)
    if field.role is Role.DATE:
        return _on_date(dice, field)
    return _on_label(dice, field)


def equals(field: Field, value: Value) -> Condition:
    return Condition(field, f"{field.sql} = {literal(value)}", spoken(value))


def quotable_values(field: Field) -> list[Value]:
    """The values that a reader could copy out of a question."""
    return [value for value in dict.fromkeys(field.values) if _is_quotable(value)]


def spoken(value: Value) -> str:
    """A value as a question shows it, in quotation marks that it does not itself hold."""
    if not isinstance(value, str):
        return literal(value)
    if "'" not in value:
        return f"'{value}'"
    return f'"{value}"' if '"' not in value else f"“{value}”"


def _is_quotable(value: Value) -> bool:
    if isinstance(value, str):
        is_visible = value.isprintable() and value == " ".join(value.split())
        return is_visible and len(value) <= _MAX_QUOTED_CHARS
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _on_label(dice: Dice, field: Field) -> Condition | None:
    values = dice.shuffled(quotable_values(field))
    if not values:
        return None
    if len(values) > 2 and dice.chance(0.15):
        first, second = sorted(values[:2], key=str)
        sql = f"{field.sql} IN ({literal(first)}, {literal(second)})"
        return Condition(field, sql, f"either {spoken(first)} or {spoken(second)}")
    # Whether NULL is "not 'x'" is open to debate, so only a complete column is negated.
    if field.role is Role.CATEGORY and field.complete and len(values) > 2 and dice.chance(0.15):
        return Condition(field, f"{field.sql} <> {literal(values[0])}", f"not {spoken(values[0])}")
    return equals(field, values[0])


def _on_number(dice: Dice, field: Field) -> Condition | None:
    numbers = _two_numbers(dice, field)
    if not numbers:
        return None
    first, second = numbers
    if first + 1 < second and dice.chance(0.4):
        low, high = literal(first), literal(second)
        sql = f"{field.operand} BETWEEN {low} AND {high}"
        return Condition(field, sql, f"between {low} and {high} inclusive")
    # "At most 0" is a strange way to ask for the smallest value.
    known = [float(str(value)) for value in field.values]
    upward = [">", ">="] if first < max(known) else []
    downward = ["<", "<="] if first > min(known) else []
    return _compare(field, dice.pick(upward + downward), first) if upward or downward else None


def _two_numbers(dice: Dice, field: Field) -> list[float] | None:
    """Draw two thresholds, unless they would need an exponent."""
    numbers = [float(str(dice.pick(field.values))) for _ in range(2)]
    if not all(number == 0 or 1e-3 <= abs(number) < 1e15 for number in numbers):
        return None
    return numbers if field.role is Role.YEAR else [round_number(number) for number in numbers]


def _compare(field: Field, operator: str, bound: float) -> Condition:
    phrase = (_YEAR_TESTS if field.role is Role.YEAR else _NUMBER_TESTS)[operator]
    sql = f"{field.operand} {operator} {literal(bound)}"
    return Condition(field, sql, phrase.format(literal(bound)))


def round_number(number: float) -> float:
    """Round to two significant digits, as a person would choose a threshold."""
    return round(number, 1 - math.floor(math.log10(abs(number)))) if number else 0.0


def _on_date(dice: Dice, field: Field) -> Condition:
    """Draw a condition that means the same whether or not the column also holds a time of day."""
    first = date.fromisoformat(str(dice.pick(field.values))[:10]).replace(day=1)
    return dice.pick(
        [
            period(field, first.year),
            period(field, first.year, first.month, months=1),
            Condition(field, f"{field.sql} < '{first}'", f"before {first}"),
            Condition(field, f"{field.sql} >= '{first}'", f"on or after {first}"),
        ]
    )


def period(field: Field, year: int, month: int = 1, months: int = 12) -> Condition:
    """Test for the year, quarter or month that starts here, in SQL that every engine takes."""
    if field.role is Role.YEAR:
        return Condition(field, f"{field.operand} = {year}", f"in {year}")
    years, later = divmod(month - 1 + months, 12)
    start, end = date(year, month, 1), f"{year + years:04}-{later + 1:02}-01"
    name = {12: f"{year}", 3: f"Q{month // 3 + 1} {year}", 1: f"{start:%B} {year}"}[months]
    return Condition(field, f"{field.sql} >= '{start}' AND {field.sql} < '{end}'", f"in {name}")
