"""Describe a database for the templates. The engine scans it, and only a sample reaches Python."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date

from sql_env.datatools.generate.entities import (
    ORDERED,
    Entity,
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
from sql_env.datatools.importing.secrets import is_secret
from sql_env.server.engines.contract import Database
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.profile import (
    ColumnProfile,
    Link,
    ReadRows,
    count_matches,
    guess_foreign_keys,
    is_unique,
    link_of,
    profile_table,
)
from sql_env.server.engines.result import QueryError, Value
from sql_env.server.engines.schema import ForeignKey, Table

_AMOUNTS = frozenset({
    "amount", "area", "attendance", "balance", "bonus", "budget", "bytes", "capacity", "clicks",
    "cost", "count", "credits", "earnings", "enrollment", "fee", "freight", "goals", "hours",
    "income", "injured", "killed", "losses", "minutes", "passengers", "points", "population",
    "profit", "quantity", "revenue", "salary", "sales", "seats", "spent", "stock", "tax", "total",
    "units", "views", "votes", "wins", "worth",
})  # fmt: skip
_MEASURES = frozenset({
    "age", "average", "cylinders", "days", "depth", "discount", "distance", "duration",
    "elevation", "grade", "height", "highest", "horsepower", "length", "level", "lowest", "max",
    "milliseconds", "min", "mpg", "pages", "percent", "percentage", "position", "price", "rank",
    "rate", "rating", "ratio", "score", "seconds", "share", "size", "speed", "temperature",
    "weight", "width", "years",
})  # fmt: skip
_LABELS = frozenset({
    "address", "email", "fax", "isbn", "lat", "latitude", "lng", "lon", "longitude", "mobile",
    "phone", "postal", "postcode", "street", "url", "zip",
})  # fmt: skip
_PROSE = frozenset({"comment", "comments", "description", "details", "note", "notes", "text"})
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:[\d.]+)?(Z|\+00:00)?)?")
_MAX_CATEGORIES = 100
_MAX_VALUE_CHARS = 200


def survey(database: Database, tables: Sequence[Table]) -> tuple[Entity, ...]:
    """The tables that have rows, less the columns that no question should show."""
    filled = [table for table in tables if table.row_count]
    nouns = [_row_noun(table) for table in filled]
    taken = Counter(nouns)
    entities = (
        _entity(database, table, noun if taken[noun] == 1 else record_noun(table.name))
        for table, noun in zip(filled, nouns, strict=True)
    )
    return tuple(entity for entity in entities if entity.fields)


def find_links(
    database: Database, tables: Sequence[Table], entities: Sequence[Entity]
) -> tuple[Relationship, ...]:
    """Find the one-column keys that really join. A database that declares none has them guessed."""
    named = {entity.name.lower(): entity for entity in entities}
    keyed = {
        name: replace(table, primary_key=named[name].key)
        for table in tables
        if (name := table.name.lower()) in named
    }
    keys = [(table, key) for table in tables for key in table.foreign_keys]
    resolved = (link_of(table, key, keyed) for table, key in keys or _guessed(database, keyed))
    candidates = [found for link in resolved if link and (found := _relationship(named, link))]
    between = Counter(map(_tables_joined, candidates))
    links = []
    for link in candidates:
        is_only = link.child != link.parent and between[_tables_joined(link)] == 1
        role = _role(link, is_only=is_only)
        is_usable = role and identifies_rows(database, link.parent, link.key)
        if is_usable and (matched := _matched(database, link)):
            complete = matched == link.child.row_count
            links.append(replace(_aliased(link), role=role, complete=complete))
    return tuple(links)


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
    only_joins = len(references) > 1 and (
        len(table.columns) == len(references)
        or references <= set(table.primary_key)
        or parents == set(table.name.lower().split("_"))
    )
    noun = table_noun(table.name)
    # A name that ends in one of its columns, as `area_code_state` does, does not name a row.
    *others, last = noun.one.split()
    ends_in_column = others and last in {"name", *(c.name.lower() for c in table.columns)}
    return record_noun(table.name) if only_joins or ends_in_column else noun


def _entity(database: Database, table: Table, noun: Noun) -> Entity:
    fields = list(_fields(database, table, noun))
    taken = Counter(field.noun.one for field in fields)
    for position, field in enumerate(fields):
        if taken[field.noun.one] > 1:
            fields[position] = replace(field, noun=value_noun(field.name))
    entity = Entity(table.name, noun, table.row_count or 0, tuple(fields), table.primary_key)
    if entity.key or not fields or fields[0].role is not Role.ID:
        return entity
    # A table that declares no key often starts with one.
    is_key = identifies_rows(database, entity, fields[0])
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


def _fields(database: Database, table: Table, owner: Noun) -> Iterator[Field]:
    keys = {name.lower() for key in table.foreign_keys for name in key.columns}
    if len(table.primary_key) == 1:
        keys.add(table.primary_key[0].lower())
    # A generated column can be asked about like any other.
    # Questions quote real values, so secrets are left out.
    shown = tuple(replace(c, generated=False) for c in table.columns if not is_secret(c.name))
    columns = profile_table(database, replace(table, columns=shown)).columns if shown else {}
    for name, profile in columns.items():
        try:
            field = _field(database, table, profile, owner, is_key=name in keys)
        except QueryError:  # It holds a value too large to read.
            continue
        if field:
            yield field


def _field(
    database: Database, table: Table, profile: ColumnProfile, owner: Noun, *, is_key: bool
) -> Field | None:
    name, column = profile.column.name, quote(profile.column.name)
    [(present, blank, texts, numbers, unreadable)] = database.run_trusted(
        f"SELECT count({column}), sum({column} = ''), sum(typeof({column}) = 'text'),"
        f" sum({column} = CAST({column} AS NUMERIC)), sum(typeof({column}) = 'blob')"
        f" FROM {quote(table.name)}"
    ).rows
    values = tuple(value for value in profile.values if 0 < len(str(value)) <= _MAX_VALUE_CHARS)
    if unreadable or not values:
        return None
    role = _role_of(name, values, is_key=is_key, is_numeric=numbers == present)
    if role is Role.DATE and (blank or not _all_dates(database, table, column)):
        role = Role.OTHER
    noun = _column_noun(table, name, owner)
    if noun.one == owner.one and role is Role.OTHER and numbers != present:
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
        complete=present == table.row_count and not blank,
        number_as_text=bool(texts) and role in ORDERED and role is not Role.DATE,
    )


def _role_of(name: str, values: Sequence[Value], *, is_key: bool, is_numeric: bool) -> Role:
    """Judge what a column is, from its name and a sample of its values."""
    words = words_of(name)
    lowered = {word.lower() for word in words}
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


def _is_date(value: Value) -> bool:
    if not (isinstance(value, str) and _ISO_DATE.fullmatch(value)):
        return False
    try:
        date.fromisoformat(value[:10])
    except ValueError:
        return False
    return True


def _all_dates(database: Database, table: Table, column: str) -> bool:
    sql = f"SELECT count({column}) = sum(date({column}) = substr({column}, 1, 10))"
    return database.run_trusted(f"{sql} FROM {quote(table.name)}").rows == [(1,)]


def _tables_joined(link: Relationship) -> frozenset[str]:
    return frozenset((link.child.name, link.parent.name))


def _guessed(database: Database, tables: dict[str, Table]) -> Iterator[tuple[Table, ForeignKey]]:
    with suppress(QueryError):
        for table, key in guess_foreign_keys(
            [*tables.values()], _reader(database), least_share=0.5
        ):
            if key.referred == tables[key.table.lower()].primary_key:
                yield table, key


def _relationship(named: dict[str, Entity], link: Link) -> Relationship | None:
    child, parent = named.get(link.child), named[link.parent]
    if child and len(link.columns) == 1:
        column, target = child.field(link.columns[0]), parent.field(link.referred[0])
        if column and target:
            return Relationship(child, column, parent, target)
    return None


def _role(link: Relationship, *, is_only: bool) -> str:
    """What the child calls its parent. The name is empty if there is no clear way to say it."""
    words = words_of(link.reference.name)
    words = words[:-1] if is_id(words) else words
    role, parent = " ".join(words), link.parent.noun.one
    names_parent = role in parent or link.reference.name.lower() == link.key.name.lower()
    if is_only and (names_parent or not reads_as_noun(words)):
        return parent
    return role if reads_as_noun(words) and role != parent else ""


def _matched(database: Database, link: Relationship) -> int:
    child, parent = (link.child.name, link.reference.name), (link.parent.name, link.key.name)
    try:
        return count_matches(_reader(database), child, parent)[1]
    except QueryError:
        return 0


def _aliased(link: Relationship) -> Relationship:
    child_alias, parent_alias = _initial(link.child), _initial(link.parent)
    if parent_alias == child_alias:
        parent_alias += "2"
    return Relationship(
        link.child.aliased(child_alias),
        replace(link.reference, alias=child_alias),
        link.parent.aliased(parent_alias),
        replace(link.key, alias=parent_alias),
    )


def _initial(entity: Entity) -> str:
    letter = entity.noun.one[0].lower()
    return letter if "a" <= letter <= "z" else "t"
