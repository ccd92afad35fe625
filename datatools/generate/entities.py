"""A database as the generator sees it: things, their attributes, and the links between them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property

import inflection
from sqlglot import exp

from sql_env.server.engines.contract import Engine
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import Value
from sql_env.server.engines.syntax import parse

_ABBREVIATIONS = {
    "abbrev": "abbreviation", "addr": "address", "amt": "amount", "avg": "average",
    "dept": "department", "desc": "description", "dest": "destination", "dob": "date of birth",
    "fname": "first name", "firstname": "first name", "id": "ID", "lastname": "last name",
    "lname": "last name", "no": "number", "num": "number", "pct": "percentage",
    "qty": "quantity", "tv": "TV", "uid": "ID", "url": "URL", "uuid": "UUID",
}  # fmt: skip
_JOURNEY = re.compile(r"\b(?:(dep)|arr)(?=[ _](?:time|date|delay))", re.IGNORECASE)
_PREPOSITIONS = frozenset({"at", "by", "for", "from", "in", "of", "on", "per", "to", "via", "with"})
_VERBS = frozenset({"can", "has", "if", "is", "was"})
# As a name's last word, these leave it without a noun.
_DANGLING = _PREPOSITIONS | {
    "active", "average", "flag", "high", "highest", "low", "lowest", "max", "min", "yn",
}  # fmt: skip
_UNCOUNTABLE = frozenset({
    "attendance", "data", "equipment", "hiring", "history", "info", "information", "inventory",
    "likes", "list", "media", "news", "series", "staff", "stock", "weather",
})  # fmt: skip
_TABLE_PREFIXES = frozenset({"dim", "fact", "fct", "raw", "ref", "stg", "tbl"})
_ALREADY_SINGULAR = re.compile(r"(ss|us|is|ics|ia|ta|um)$")
_PARTICIPLE = re.compile(r"[a-z]{2,}[^e]ed|sold|paid|spent|left|made|built|won|lost")


@dataclass(frozen=True, slots=True)
class Noun:
    """A noun phrase in the singular and the plural."""

    one: str
    many: str

    def __str__(self) -> str:
        return self.one

    @property
    def be(self) -> str:
        return "are" if self.one == self.many else "is"


def words_of(name: str) -> list[str]:
    """Split `GNPOld` or `order_date` into words, keeping acronyms and spelling out short forms."""
    if name.lower() in _ABBREVIATIONS:
        return _ABBREVIATIONS[name.lower()].split()
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    spaced = _JOURNEY.sub(lambda short: "departure" if short[1] else "arrival", spaced)
    parts = re.findall(r"[^\W_]+(?:'s)?|%", spaced)
    shouted = name.isupper() and len(name) > 3
    words: list[str] = []
    for part in parts:
        is_acronym = part.isupper() and len(part) > 1 and not shouted
        words += _ABBREVIATIONS.get(part.lower(), part if is_acronym else part.lower()).split()
    return words


def reads_as_noun(words: Sequence[str]) -> bool:
    """False for names such as `is_male`, `directed_by` and `killed`."""
    return bool(
        words
        and words[0][0].isalpha()
        and words[0] not in _VERBS
        and len(words[-1]) > 1
        and words[-1] not in _DANGLING
        and not _PARTICIPLE.fullmatch(words[_head(words)])
    )


def table_noun(name: str) -> Noun:
    """What one row of a table is called."""
    words = words_of(name)
    if len(words) > 1 and words[0] in _TABLE_PREFIXES:
        words = words[1:]
    if len(words) > 1 and words[-1] in ("header", "headers"):
        words = words[:-1]
    if (
        not reads_as_noun(words)
        or not _is_english(words[-1])
        or words[-1] in _UNCOUNTABLE
        or _PREPOSITIONS.intersection(words)
    ):
        return record_noun(name)
    return _noun([*words[:-1], _singular(words[-1])])


def record_noun(name: str) -> Noun:
    return Noun(f"{name} record", f"{name} records")


def column_noun(name: str, owner: Noun) -> Noun:
    """What a column's value is called. A pet's `pet_age` is just its age."""
    words, owner_words = words_of(name), owner.one.split()
    rest = words[len(owner_words) :]
    if words[: len(owner_words)] == owner_words and reads_as_noun(rest) and not is_id(words):
        words = rest
    if len(words) == 2 and words[1] in ("at", "on") and _PARTICIPLE.fullmatch(words[0]):
        words = [words[0], "date"]
    if not reads_as_noun(words):
        return value_noun(name)
    if unit := re.search(r"(.*\w)[ _]*(\(.+\))$", name):
        noun = column_noun(unit[1], owner)
        return Noun(f"{noun.one} {unit[2]}", f"{noun.many} {unit[2]}")
    if words[0] == "number" and len(words) > 1 and words[1] != "of":
        words = ["number", "of", *words[1:]]
    if words[:2] == ["number", "of"] and _is_english(words[-1]) and len(words) > 2:
        words[-1] = _plural(words[-1])
    return _noun(words)


def value_noun(name: str) -> Noun:
    return Noun(f"{name} value", f"{name} values")


def is_id(words: Sequence[str]) -> bool:
    return bool(words) and words[-1] in ("ID", "UUID", "code", "key", "number")


def listed(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def _noun(words: Sequence[str]) -> Noun:
    head = _head(words)
    one = " ".join(words)
    many = " ".join([*words[:head], _plural(words[head]), *words[head + 1 :]])
    # A word with no plural, such as `stock`, must not be taken for one, such as `sales`.
    is_plural = words[head].endswith("s") and words[head] not in ("news", "series")
    return Noun(one, many if many != one or is_plural else f"{one} values")


def _head(words: Sequence[str]) -> int:
    """The position of the word that takes the plural: `dates of birth`, `years awarded`."""
    end = next((i for i, word in enumerate(words) if i and word in _PREPOSITIONS), len(words))
    return end - 2 if end > 1 and _PARTICIPLE.fullmatch(words[end - 1]) else end - 1


def _is_english(word: str) -> bool:
    return word.isascii() and word.isalpha() and word.islower()


def _singular(word: str) -> str:
    if word.endswith("uses") and not word.endswith(("ouses", "auses")):
        return word[:-2]
    return word if _ALREADY_SINGULAR.search(word) else inflection.singularize(word)


def _plural(word: str) -> str:
    if word == "ID":
        return "IDs"
    if not _is_english(word):
        return f"{word} values"
    if word in _UNCOUNTABLE:
        return word
    if word.endswith(("us", "um")):  # The library's Latin gives "stadia".
        return word + ("es" if word.endswith("us") else "s")
    return inflection.pluralize(word)


@cache
def identifier(name: str, engine: Engine = DEFAULT_ENGINE) -> str:
    """The engine's spelling, unless the grader's parser takes that for a keyword, as `offset`."""
    bare = engine.name_text(name)
    probe = "SELECT {0}, MAX({0}) FROM {0} t JOIN {0} u ON u.{0} = 1 WHERE {0} > 1 GROUP BY {0}"
    tree = parse(probe.format(bare), engine)
    is_understood = tree and [column.name for column in tree.find_all(exp.Column)] == [name] * 5
    return bare if is_understood else quote(name)


def literal(value: Value) -> str:
    return sql_literal(int(value) if isinstance(value, float) and value.is_integer() else value)


class Role(Enum):
    """What it makes sense to ask of a column."""

    ID = auto()
    NAME = auto()
    CATEGORY = auto()
    """A few values that repeat: something to group by."""
    AMOUNT = auto()
    """A number that can be added up, such as a quantity."""
    MEASURE = auto()
    """A number that can be compared and averaged but has no total, such as an age."""
    YEAR = auto()
    DATE = auto()
    OTHER = auto()
    HOUSEKEEPING = auto()
    """What the database notes for its own ends, such as `last_update`. Nobody asks about it."""


NUMBERS = (Role.AMOUNT, Role.MEASURE)
ORDERED = (*NUMBERS, Role.YEAR, Role.DATE)


@dataclass(frozen=True, slots=True)
class Field:
    """A column, with what a question calls it and may ask of it."""

    name: str
    noun: Noun
    role: Role
    values: tuple[Value, ...]
    """From a sample of the rows, with repeats and without NULLs."""
    variety: int
    """How many of those values differ."""
    complete: bool
    """No row of the whole table is NULL or blank here."""
    has_blanks: bool = False
    cast: str = ""
    """The type that a number or a date must be cast to, if it is stored as text."""
    engine: Engine = DEFAULT_ENGINE
    alias: str = ""

    @property
    def sql(self) -> str:
        return f"{self.alias}.{identifier(self.name, self.engine)}".removeprefix(".")

    @property
    def operand(self) -> str:
        """The SQL to compare, sort or aggregate by."""
        return f"CAST({self.sql} AS {self.cast})" if self.cast else self.sql

    @property
    def words(self) -> set[str]:
        return {word.lower() for word in words_of(self.name)}

    @property
    def makes_groups(self) -> bool:
        # Nobody agrees whether NULLs make a group, and "each credits" is not English.
        if not self.complete or self.noun.be == "are":
            return False
        if self.role is Role.MEASURE:  # A school grade, or a rating out of 5.
            is_whole = all(isinstance(value, int) for value in self.values)
            return is_whole and self.variety <= min(6, len(self.values) / 2)
        is_repeated_year = self.role is Role.YEAR and 1 < self.variety < len(self.values)
        return self.role is Role.CATEGORY or is_repeated_year


@dataclass(frozen=True, slots=True)
class Entity:
    """A table, with what a question calls one of its rows."""

    name: str
    noun: Noun
    row_count: int
    fields: tuple[Field, ...]
    key: tuple[str, ...]
    """The columns that tell the rows apart, if any do."""
    alias: str = ""

    @property
    def sql(self) -> str:
        return f"{identifier(self.name, self.fields[0].engine)} {self.alias}".rstrip()

    def field(self, name: str) -> Field | None:
        return next((field for field in self.fields if field.name.lower() == name.lower()), None)


@dataclass(frozen=True, slots=True)
class Relationship:
    """A foreign key: each child has one parent."""

    child: Entity
    reference: Field
    parent: Entity
    key: Field
    role: str = ""
    """What the parent is to the child: its `customer`, or its `source airport`."""
    complete: bool = False
    """Every child has a parent."""

    @property
    def is_plain(self) -> bool:
        """Whether "the parent's children" can only mean this link."""
        return self.role == self.parent.noun.one

    @property
    def fans_out(self) -> bool:
        return self.reference.variety < len(self.reference.values)

    def possessive(self, field: Field) -> Field:
        """A parent's field as its child would name it: `customer's city`."""
        noun = Noun(f"{self.role}'s {field.noun.one}", f"{self.role}'s {field.noun.many}")
        return replace(field, noun=noun)


@dataclass(frozen=True)
class EntityModel:
    """All that questions about one database can mention."""

    entities: tuple[Entity, ...]
    links: tuple[Relationship, ...]

    @cached_property
    def noun_counts(self) -> Counter[str]:
        """How many tables have a field of each name."""
        return Counter(field.noun.one for entity in self.entities for field in entity.fields)

    def parents_of(self, entity: Entity) -> list[Relationship]:
        return [link for link in self.links if link.child.name == entity.name]
