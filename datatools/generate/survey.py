"""Describe a database for the generator. The engine scans it, and only a sample reaches Python."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

from sql_env.datatools.generate.entities import (
    NUMBERS,
    Entity,
    EntityModel,
    Field,
    Noun,
    Relationship,
    Role,
    column_noun,
    is_id,
    reads_as_noun,
    record_noun,
    table_noun,
    value_noun,
    words_of,
)
from sql_env.datatools.importing.inputs import chosen, is_named
from sql_env.datatools.importing.secrets import is_secret
from sql_env.errors import UsageError
from sql_env.server.engines.contract import Database
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.profile import (
    SAMPLE_ROWS,
    ColumnProfile,
    Link,
    ReadRows,
    count_matches,
    is_unique,
    profile_table,
)
from sql_env.server.engines.result import QueryError, Value
from sql_env.server.engines.schema import Table
from sql_env.server.grading.hidden.cells import number
from sql_env.server.grading.prepared.database import OpenDatabase

_AMOUNTS = frozenset({
    "amount", "area", "attendance", "balance", "bonus", "budget", "bytes", "capacity", "clicks",
    "cost", "count", "credits", "earnings", "enrollment", "fee", "freight", "goals", "hours",
    "income", "injured", "jobs", "killed", "losses", "minutes", "passengers", "points",
    "population", "profit", "quantity", "revenue", "salary", "sales", "seats", "shares", "spent",
    "stock", "subtotal", "tax", "total", "units", "views", "visits", "votes", "wins", "worth",
})  # fmt: skip
_MEASURES = frozenset({
    "age", "average", "cylinders", "days", "delay", "depth", "discount", "distance", "duration",
    "elevation", "grade", "height", "highest", "horsepower", "length", "level", "lowest", "max",
    "median", "milliseconds", "min", "mpg", "pages", "percent", "percentage", "position", "price",
    "rank", "rate", "rating", "ratio", "score", "seconds", "share", "size", "speed", "standard",
    "temperature", "unit", "weight", "width", "years",
})  # fmt: skip
_LABELS = frozenset({
    "address", "email", "fax", "isbn", "lat", "latitude", "lng", "lon", "longitude", "mobile",
    "phone", "postal", "postcode", "street", "url", "zip",
})  # fmt: skip
_PROSE = frozenset({"comment", "comments", "description", "details", "note", "notes", "text"})
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:[\d.]+)?(Z|\+00(:00)?)?)?")
_HOUSEKEEPING = re.compile(
    r"""\b(last\ )?(updated?|modified|edited|changed|synced|loaded|inserted|ingested|deleted)
        (\ (at|on|by|date|time|timestamp|ts))?$
    | \b(created\ by|row\ ?(guid|version)|lock\ version|revision|checksum|etag|file\ name|path)\b
    | ^(etl|fivetran|airbyte|sdc|dbt)\b""",
    re.VERBOSE,
)
_HOUSEKEEPING_TABLE = re.compile(r"migration|alembic_version|schema_history|changelog", re.I)
_HEAD_FIRST = re.compile(r"(cost|count|fee) (?!price)(\w+)")  # `cost_repair` is a repair cost.
_MAX_CATEGORIES = 100
_MAX_VALUE_CHARS = 200


@dataclass(frozen=True, slots=True)
class Subset:
    """The tables that tasks keep to, if any are named, and the columns that they leave out."""

    tables: Sequence[str] = ()
    excluded: Sequence[str] = ()
    """Each is COLUMN or TABLE.COLUMN."""

    def hides(self, table: str, column: str) -> bool:
        """Tasks quote real values, so secrets are always left out."""
        return is_secret(column) or any(is_named(name, table, column) for name in self.excluded)

    def of(self, opened: OpenDatabase) -> list[Table]:
        """Return the tables with the columns that remain. Raises UsageError for an unknown name."""
        tables = opened.tables.values()
        for name in self.excluded:
            if not any(is_named(name, t.name, column.name) for t in tables for column in t.columns):
                raise UsageError(f"--exclude names the column {name!r}, which no table has")
        named = {chosen(name, opened.tables, "table") for name in self.tables}
        return [
            replace(t, columns=tuple(c for c in t.columns if not self.hides(t.name, c.name)))
            for t in tables
            if (t.name in named if named else not _HOUSEKEEPING_TABLE.search(t.name))
        ]


def survey(opened: OpenDatabase, subset: Subset) -> EntityModel:
    """Describe the tables that have rows, and the one-column keys that really join them."""
    filled = [table for table in subset.of(opened) if table.row_count and table.columns]
    nouns = [_row_noun(table) for table in filled]
    taken = Counter(nouns)
    described = (
        _entity(opened, table, noun if taken[noun] == 1 else record_noun(table.name))
        for table, noun in zip(filled, nouns, strict=True)
    )
    entities = tuple(entity for entity in described if entity.fields)
    return EntityModel(entities, tuple(_links(opened, entities)))


def _links(opened: OpenDatabase, entities: Sequence[Entity]) -> Iterator[Relationship]:
    database, named = opened.database, {entity.name.lower(): entity for entity in entities}
    known = opened.facts.links
    links = (*known, *_named_for_a_table(entities, known))
    candidates = [found for link in dict.fromkeys(links) if (found := _relationship(named, link))]
    between = Counter(map(_tables_joined, candidates))
    for link in candidates:
        is_only = link.child != link.parent and between[_tables_joined(link)] == 1
        role = _role(link, is_only=is_only)
        is_usable = role and identifies_rows(database, link.parent, link.key)
        # A country that is also a team's name is no reference to that team.
        is_key = link.parent.key in ((), (link.key.name,)) or link.key.role is not Role.NAME
        if is_usable and is_key and (matched := _matched(database, link)):
            yield replace(link, role=role, complete=matched == link.child.row_count)


def _named_for_a_table(entities: Sequence[Entity], known: Sequence[Link]) -> Iterator[Link]:
    """Guess that `order_id` refers to `raw_orders`, and `tailnum` to the table that it heads."""
    linked = {(link.child, link.columns) for link in known}
    heads = (each for each in entities if not each.key and each.fields[0].role is Role.OTHER)
    targets = {
        " ".join(words_of(each.fields[0].name)): (each, each.fields[0].name) for each in heads
    }
    targets |= {f"{each.noun} ID": (each, each.key[0]) for each in entities if len(each.key) == 1}
    for child in entities:
        for field in child.fields:
            own = child.name.lower(), (field.name.lower(),)
            parent, key = targets.get(" ".join(words_of(field.name)), (child, ""))
            if parent is not child and own not in linked:
                yield Link(*own, parent.name.lower(), (key,))


def identifies_rows(database: Database, entity: Entity, field: Field) -> bool:
    """Whether every row of the whole table has a value of its own here."""
    if not field.complete or field.variety < len(field.values):
        return False
    try:
        return entity.key == (field.name,) or is_unique(_reader(database), entity.name, field.name)
    except QueryError:
        return False


def _reader(database: Database) -> ReadRows:
    return lambda sql: database.run_trusted(sql).rows


def _row_noun(table: Table) -> Noun:
    references = {name for key in table.foreign_keys for name in key.columns}
    parents = {key.table.lower() for key in table.foreign_keys}
    is_line = re.search("detail|line|item", table.name.lower())
    only_joins = (
        len(references) > 1
        and not is_line
        and (
            len(table.columns) == len(references)
            or references <= set(table.primary_key)
            or parents == set(table.name.lower().split("_"))
        )
    )
    noun = table_noun(table.name)
    # A name that ends in one of its columns, as `area_code_state` does, does not name a row.
    *others, last = noun.one.split()
    ends_in_column = others and last in {"name", *(c.name.lower() for c in table.columns)}
    return record_noun(table.name) if only_joins or ends_in_column else noun


def _entity(opened: OpenDatabase, table: Table, noun: Noun) -> Entity:
    fields = list(_fields(opened, table, noun))
    taken = Counter(field.noun.one for field in fields)
    for position, field in enumerate(fields):
        if taken[field.noun.one] > 1:
            fields[position] = replace(field, noun=value_noun(field.name))
    entity = Entity(table.name, noun, table.row_count or 0, tuple(fields), table.primary_key)
    if entity.key or not fields or fields[0].role is not Role.ID:
        return entity
    # A table that declares no key often starts with one.
    is_key = identifies_rows(opened.database, entity, fields[0])
    return replace(entity, key=(fields[0].name,)) if is_key else entity


def _column_noun(table: Table, name: str, owner: Noun) -> Noun:
    """Keys are named for what they identify, however the schema shortens it: `StuID`."""
    if words_of(name)[-1:] != ["ID"]:
        return column_noun(name, owner)
    keys = [key for key in table.foreign_keys if key.columns == (name,)]
    if not keys and table.primary_key == (name,):
        return Noun("ID", "IDs")
    if keys and keys[0].referred == (name,) and len(name) > len("ID"):
        parent = table_noun(keys[0].table)
        return Noun(f"{parent} ID", f"{parent} IDs")
    return column_noun(name, owner)


def _fields(opened: OpenDatabase, table: Table, owner: Noun) -> Iterator[Field]:
    keys = {name.lower() for key in table.foreign_keys for name in key.columns}
    if len(table.primary_key) == 1:
        keys.add(table.primary_key[0].lower())
    database = opened.database
    sampled = profile_table(database, opened.tables[table.name]).columns
    for column in table.columns:
        name = column.name.lower()
        try:
            # A generated column is in no sample, but can be asked about like any other.
            sql = f"SELECT {quote(column.name)} FROM {quote(table.name)} LIMIT {SAMPLE_ROWS}"
            rows = database.run_trusted(sql).rows if column.generated else ()
            profile = sampled.get(name) or ColumnProfile(column, tuple(row[0] for row in rows))
            field = _field(database, table, profile, owner, is_key=name in keys)
        except QueryError:  # It holds a value too large to read.
            continue
        if field:
            yield field


def _field(
    database: Database, table: Table, profile: ColumnProfile, owner: Noun, *, is_key: bool
) -> Field | None:
    name, column = profile.column.name, quote(profile.column.name)
    values = tuple(value for value in profile.values if 0 < len(str(value)) <= _MAX_VALUE_CHARS)
    if not values or any(isinstance(value, bytes) for value in values):
        return None
    # A stray word that the sample missed would sort before or after every number and date.
    text = f"CAST({column} AS TEXT)"
    [(present, *ends)] = database.run_trusted(
        f"SELECT count({column}), min({text}), max({text}) FROM {quote(table.name)}"
    ).rows
    is_numeric = all(number(value) is not None for value in (*ends, *values))
    role = _role_of(name, values, is_key=is_key, is_numeric=is_numeric)
    if role is Role.DATE and not all(map(_is_date, ends)):
        role = Role.OTHER
    cast = ""
    if role in (*NUMBERS, Role.YEAR) and any(isinstance(value, str) for value in values):
        cast = "FLOAT"
    elif role is Role.DATE and database.engine.has_date_types:
        cast = "" if re.search("date|time", profile.column.type, re.I) else "TIMESTAMP"
    noun = _column_noun(table, name, owner)
    if role in NUMBERS and (turned := _HEAD_FIRST.fullmatch(noun.one)):
        said = f"number of {turned[2]}" if turned[1] == "count" else f"{turned[2]} {turned[1]}"
        noun = column_noun(said, owner)
    if noun.one == owner.one and role is Role.OTHER and not is_numeric:
        role = Role.NAME  # A column named for its table, as `Airline`, holds the row's name.
        if not any({"name", "title"} & set(words_of(c.name)) for c in table.columns):
            noun = Noun("name", "names")
    if noun.one == owner.one:
        noun = value_noun(name)
    return Field(
        name,
        noun,
        role,
        values,
        variety=len(set(values)),
        complete=present == table.row_count and "" not in ends,
        has_blanks="" in ends,
        cast=cast,
        engine=database.engine,
    )


def _role_of(name: str, values: Sequence[Value], *, is_key: bool, is_numeric: bool) -> Role:
    """Judge what a column is, from its name and a sample of its values."""
    words = words_of(name)
    lowered = {word.lower() for word in words}
    if not is_key and _HOUSEKEEPING.search(" ".join(words).lower()):
        return Role.HOUSEKEEPING
    if all(map(_is_date, values)):
        return Role.DATE
    if is_numeric and "year" in lowered and all(1000 <= float(str(v)) <= 2200 for v in values):
        return Role.YEAR
    variety = len(set(values))
    repeats = 1 < variety <= min(_MAX_CATEGORIES, 0.8 * len(values))
    if words[-1:] in (["ID"], ["UUID"]):
        return Role.ID
    if is_key:  # A textual key, such as `state` or `breed_code`, can still be grouped by.
        return Role.CATEGORY if repeats and not is_numeric else Role.ID
    if lowered & (_LABELS | _PROSE):
        return Role.OTHER
    if is_numeric and not is_id(words) and len(set(values)) > 1:
        # A whole number whose name says nothing may well be a code, and codes have no average.
        if lowered & _MEASURES:
            return Role.MEASURE
        if lowered & _AMOUNTS or words[:1] == ["number"]:
            return Role.AMOUNT
        if any(isinstance(value, float) for value in values):
            return Role.MEASURE
    if not is_numeric and words[-1:] in (["name"], ["title"]):
        return Role.NAME
    return Role.CATEGORY if repeats else Role.OTHER


def names_a_number(words: set[str]) -> bool:
    return bool(words & {*_AMOUNTS, *_MEASURES, "number"})


def _is_date(value: Value) -> bool:
    if not (isinstance(value, str) and _ISO_DATE.fullmatch(value)):
        return False
    try:
        date.fromisoformat(value[:10])
    except ValueError:
        return False
    return True


def _tables_joined(link: Relationship) -> frozenset[str]:
    return frozenset((link.child.name, link.parent.name))


def _relationship(named: dict[str, Entity], link: Link) -> Relationship | None:
    child, parent = named.get(link.child), named.get(link.parent)
    if child and parent and len(link.columns) == 1:
        column, target = child.field(link.columns[0]), parent.field(link.referred[0])
        if column and target:
            return Relationship(child, column, parent, target)
    return None


def _role(link: Relationship, *, is_only: bool) -> str:
    """What the child calls its parent. The name is empty if there is no clear way to say it."""
    words = words_of(link.reference.name)
    words = words[:-1] if is_id(words) else words
    role, parent = " ".join(words), link.parent.noun.one
    is_namesake = link.reference.name.lower() == link.key.name.lower()
    names_parent = is_namesake or role[:5] in parent or role.endswith("id")
    if is_only and (names_parent or not reads_as_noun(words)):
        return parent
    return role if reads_as_noun(words) else ""


def _matched(database: Database, link: Relationship) -> int:
    """Count the children that have a parent, if at least half of those that name one do."""
    child, parent = (link.child.name, link.reference.name), (link.parent.name, link.key.name)
    try:
        count, matched = count_matches(_reader(database), child, parent)
    except QueryError:
        return 0
    return matched if 2 * matched >= count else 0
