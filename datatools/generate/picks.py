"""The random choices that only writes need: what may be changed, and which rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from sql_env.datatools.generate.draw import (
    Condition,
    Draw,
    TaskDraft,
    equals,
    have,
    quotable_values,
    references,
    round_number,
    spoken,
)
from sql_env.datatools.generate.entities import (
    NUMBERS,
    ORDERED,
    Entity,
    EntityModel,
    Field,
    Relationship,
    Role,
    literal,
)
from sql_env.datatools.generate.survey import identifies_rows
from sql_env.server.engines.contract import Database
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import Table

_MAX_DECIMAL_CHARS = 9
_ROW_FIELDS = 6
# In a longer table, few conditions but one on an id pick few enough rows.
_LONG_TABLE_ROWS = 10_000
_LAST_NUMBER = re.compile(r"\d{1,9}(?=\D*$)")


@dataclass(frozen=True, slots=True)
class WriteDraft(TaskDraft):
    """A filled template for a write. Its `foils` are `picks` with a condition left out."""

    picks: str = ""
    """A query for the rows that the write acts on, which is far cheaper to try than the write."""


@dataclass(frozen=True, slots=True)
class Cell:
    """A value for a field, in words and in SQL."""

    field: Field
    words: str
    sql: str

    def __str__(self) -> str:
        return f"{self.field.noun} {self.words}"


def cell(field: Field, value: Value) -> Cell:
    return Cell(field, spoken(value), literal(value))


class WriteDraw(Draw):
    """Seeded choices for a write."""

    def __init__(
        self, model: EntityModel, seed: int, database: Database, tables: Iterable[Table]
    ) -> None:
        super().__init__(model, seed)
        self._tables = {table.name: table for table in tables}
        self._run = cache(database.run_trusted)
        self.is_unique = cache(partial(identifies_rows, database))

    def referrers(self, entity: Entity) -> list[Relationship]:
        return [link for link in self.model.links if link.parent == entity]

    def require_no_orphans(self, entity: Entity, besides: Sequence[Relationship] = ()) -> None:
        """The engine refuses to orphan a row, but only of a key that is declared."""
        links = (link for link in self.referrers(entity) if link not in besides)
        self.require(all(self._tables[link.child.name].foreign_keys for link in links))

    def stored(self, entity: Entity) -> list[Field]:
        names = {column.name for column in self._tables[entity.name].stored_columns}
        return [field for field in entity.fields if field.name in names]

    def width(self, entity: Entity) -> int:
        """How many columns a row is given, with those that no task may show."""
        return len(self._tables[entity.name].stored_columns)

    def is_nullable(self, entity: Entity, field: Field) -> bool:
        return any(c.nullable for c in self._tables[entity.name].columns if c.name == field.name)

    def is_reference(self, entity: Entity, field: Field) -> bool:
        keys = self._tables[entity.name].foreign_keys
        return any(field.name.lower() in map(str.lower, key.columns) for key in keys) or any(
            (link.child, link.reference) == (entity, field) for link in self.model.links
        )

    def is_identifier(self, entity: Entity, field: Field) -> bool:
        """Whether no two rows may share its value, by declaration or by the look of it."""
        is_distinct = field.role in (Role.ID, Role.NAME) and field.variety == len(field.values)
        return (
            (field.name,) in (entity.key, *self._tables[entity.name].unique)
            or any(link.key == field for link in self.referrers(entity))
            or (is_distinct and not self.is_reference(entity, field))
        )

    def attribute(self, entity: Entity, *roles: Role, besides: Sequence[Field] = ()) -> Field:
        """A field that can change without breaking a key."""
        return self.one(
            field
            for field in self.stored(entity)
            if field.role in roles and field not in besides and field.name not in entity.key
            if not (self.is_identifier(entity, field) or self.is_reference(entity, field))
        )

    def label(self, entity: Entity) -> Field:
        """A field by which a person would look one row up."""
        field = self.field(entity, Role.NAME, Role.OTHER, complete=True)
        self.require(isinstance(field.values[0], str) and self.is_unique(entity, field))
        return field

    def value(self, field: Field) -> Cell:
        """Pick a value that the column already holds, and so one of the right form."""
        decimals = [
            value
            for value in dict.fromkeys(field.values)
            if isinstance(value, float) and len(literal(value)) <= _MAX_DECIMAL_CHARS
        ]
        return cell(field, self.one(decimals or quotable_values(field)))

    def step(self, field: Field) -> str:
        """A round amount, about a tenth of one of the field's values."""
        size = abs(float(str(self.one(field.values)))) / 10
        self.require(size < 1e14)
        return literal(max(1, round(round_number(size))))

    def largest(self, entity: Entity, field: Field) -> int:
        self.require(all(isinstance(value, int) for value in field.values))
        [(found,)] = self._run(f"SELECT max({field.sql}) FROM {entity.sql}").rows
        self.require(isinstance(found, int) and 0 <= found < 1e15)
        return int(str(found))

    def new_row(
        self, entity: Entity, given: Sequence[Cell] = (), *, many: bool = False
    ) -> list[Cell]:
        """Cells for the fields that must be filled and a few more, less those that are `given`.

        An id may be left to the engine. Only a trial shows whether it then gives one.
        """
        fields = [f for f in self.stored(entity) if f not in [each.field for each in given]]
        ids = [f for f in fields if (f.name,) == entity.key and isinstance(f.values[0], int)]
        if many or self.dice.chance(0.6):
            fields = [field for field in fields if field not in ids]
        optional = [
            field
            for field in fields
            if self.is_nullable(entity, field) and field.name not in entity.key
            if not (field.role is Role.NAME or self.is_reference(entity, field))
        ]
        spare = self.dice.shuffled(optional)[: max(0, len(fields) - _ROW_FIELDS)]
        return [
            self._unused(entity, field) if self.is_identifier(entity, field) else self.value(field)
            for field in fields
            if field not in spare
        ]

    def _unused(self, entity: Entity, field: Field) -> Cell:
        """A value in the manner of the others, which the sample does not hold."""
        self.require(not self.is_reference(entity, field))
        model = self.one(quotable_values(field))
        if not isinstance(model, str):
            return cell(field, self.largest(entity, field) + self.dice.between(1, 20))
        number = str(self.dice.between(2, 999))
        value = _LAST_NUMBER.sub(lambda old: number.zfill(len(old[0])), model)
        if value == model:
            name, at, host = model.partition("@")
            value = f"{model} II" if field.role is Role.NAME else f"{name}2{at}{host}"
        self.require(value not in field.values and field.role is not Role.DATE)
        return cell(field, value)


@dataclass(frozen=True, slots=True)
class Pick:
    """Some of a table's rows, in words and in SQL."""

    entity: Entity
    words: str
    tests: tuple[str, ...]
    tested: tuple[Field, ...]
    """The table's own fields that the tests read."""
    hint: str

    def __str__(self) -> str:
        return self.words

    @property
    def where(self) -> str:
        return f"WHERE {' AND '.join(self.tests)}"

    def draft(self, request: str, sql: str, hint: str = "") -> WriteDraft:
        select = f"SELECT 1 FROM {self.entity.sql}"
        foils = tuple(f"{select} WHERE {test}" for test in self.tests if len(self.tests) > 1)
        return WriteDraft(request, sql, hint or self.hint, foils, picks=f"{select} {self.where}")


def _condition(draw: WriteDraw, entity: Entity) -> Condition:
    ids = [field for field in entity.fields if field.role is Role.ID]
    if ids and draw.dice.chance(0.7 if entity.row_count > _LONG_TABLE_ROWS else 0.1):
        field = draw.one(ids)
        return equals(field, draw.one(quotable_values(field)))
    return draw.condition(entity)


def meeting(entity: Entity, condition: Condition) -> Pick:
    is_one = (condition.field.name,) == entity.key and " = " in condition.sql
    words = f"{'the' if is_one else 'every'} {entity.noun} {condition}"
    hint = "One table and one condition are enough."
    return Pick(entity, words, (condition.sql,), (condition.field,), hint)


def by_condition(draw: WriteDraw, entity: Entity | None = None) -> Pick:
    entity = entity or draw.entity()
    return meeting(entity, _condition(draw, entity))


def by_two_conditions(draw: WriteDraw) -> Pick:
    entity = draw.entity()
    first = _condition(draw, entity)
    second = draw.condition(entity, besides=[first.field], broad=True)
    return Pick(
        entity,
        f"every {entity.noun} {first} and {second}",
        (first.sql, second.sql),
        (first.field, second.field),
        "Both conditions are on the same table.",
    )


def by_parent(draw: WriteDraw) -> Pick:
    link = draw.link()
    theirs = draw.condition_on(draw.parent_field(link))
    own = [_condition(draw, link.child)] if draw.dice.chance(0.4) else []
    parents = f"SELECT {link.key.sql} FROM {link.parent.sql} WHERE {theirs.sql}"
    return Pick(
        link.child,
        f"every {link.child.noun} {' and '.join(map(str, [*own, theirs]))}",
        (*(condition.sql for condition in own), f"{link.reference.sql} IN ({parents})"),
        (theirs.field, *(condition.field for condition in own)),
        "A condition is about another table. A subquery can follow the foreign key.",
    )


def childless(draw: WriteDraw) -> Pick:
    link = draw.link()
    return Pick(
        link.parent,
        f"all {link.parent.noun.many} that {have(link, 'no')}",
        (f"{link.key.sql} NOT IN ({references(link)})",),
        (),
        "Look for rows that have no match in the other table.",
    )


def by_child(draw: WriteDraw) -> Pick:
    link = draw.link()
    condition = _condition(draw, link.child)
    draw.require(condition.field != link.reference)
    return Pick(
        link.parent,
        f"all {link.parent.noun.many} that {have(link, 'at least one', one=True)} {condition}",
        (f"{link.key.sql} IN ({references(link, condition)})",),
        (condition.field,),
        "A row with several matches should still change once.",
    )


def beyond_average(draw: WriteDraw) -> Pick:
    entity = draw.entity()
    field = draw.field(entity, *NUMBERS)
    condition = draw.condition(entity, besides=[field], broad=True)
    operator, word = draw.one([(">", "greater"), ("<", "less")])
    return Pick(
        entity,
        f"every {entity.noun} {condition} and whose {field.noun} {field.noun.be} {word} than "
        f"the average over all {entity.noun.many}",
        (
            condition.sql,
            f"{field.operand} {operator} (SELECT AVG({field.operand}) FROM {entity.sql})",
        ),
        (condition.field, field),
        "Work out the average in a subquery.",
    )


def by_child_count(draw: WriteDraw) -> Pick:
    link = draw.link(lambda link: link.fans_out)
    values = link.reference.values
    sampled = draw.one(count for count in Counter(values).values() if count > 1)
    least = round(round_number(sampled * link.child.row_count / len(values)))
    groups = f"{references(link)} GROUP BY {link.reference.sql} HAVING COUNT(*) >= {least}"
    return Pick(
        link.parent,
        f"all {link.parent.noun.many} that {have(link, f'at least {least}')}",
        (f"{link.key.sql} IN ({groups})",),
        (),
        "Group the other table by its foreign key, and test each group's size.",
    )


def extreme_of_group(draw: WriteDraw) -> Pick:
    entity = draw.entity()
    field = draw.field(entity, *ORDERED, complete=True)
    group, extreme = draw.group(entity, besides=[field]), draw.extreme(field)
    extremes = f"SELECT {group.sql}, {extreme.function}({field.operand}) FROM {entity.sql}"
    return Pick(
        entity,
        f"every {entity.noun} that has the {extreme.word} {field.noun} of those with the same "
        f"{group.noun} (ties included)",
        (f"({group.sql}, {field.operand}) IN ({extremes} GROUP BY {group.sql})",),
        (field, group),
        "Find each group's extreme value first, then the rows that have it.",
    )
