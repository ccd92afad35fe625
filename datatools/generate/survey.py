"""Looking over a database's tables. The engine does the scanning; only a sample reaches Python."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sql_env.datatools.generate import english
from sql_env.datatools.generate.english import Noun
from sql_env.datatools.generate.entities import ORDERED, Entity, Field, Role
from sql_env.datatools.generate.roles import role_of
from sql_env.datatools.importing.secrets import is_secret
from sql_env.server.engines.contract import Database
from sql_env.server.engines.profile import ColumnProfile, profile_table
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import Table

MAX_VALUE_CHARS = 200


def survey(database: Database, tables: Sequence[Table]) -> tuple[Entity, ...]:
    """The tables that have rows, less the columns that no question should show."""
    filled = [table for table in tables if table.row_count]
    nouns = [_row_noun(table) for table in filled]
    taken = Counter(nouns)
    entities = (
        _entity(database, table, noun if taken[noun] == 1 else english.record_noun(table.name))
        for table, noun in zip(filled, nouns, strict=True)
    )
    return tuple(entity for entity in entities if entity.fields)


def is_unique(database: Database, entity: Entity, field: Field) -> bool:
    if not field.complete or field.variety < len(field.values):
        return False
    if entity.key == (field.name,):
        return True
    sql = f"SELECT count(DISTINCT {field.sql}) FROM {entity.sql}"
    try:
        return database.run_trusted(sql).rows == [(entity.row_count,)]
    except QueryError:
        return False


def _row_noun(table: Table) -> Noun:
    references = {name for key in table.foreign_keys for name in key.columns}
    parents = {key.table.lower() for key in table.foreign_keys}
    only_joins = len(references) > 1 and (
        len(table.columns) == len(references)
        or references <= set(table.primary_key)
        or parents == set(table.name.lower().split("_"))
    )
    noun = english.table_noun(table.name)
    # A name that ends in one of its columns, as `area_code_state` does, does not name a row.
    *others, last = noun.one.split()
    ends_in_column = others and last in {"name", *(c.name.lower() for c in table.columns)}
    return english.record_noun(table.name) if only_joins or ends_in_column else noun


def _entity(database: Database, table: Table, noun: Noun) -> Entity:
    fields = list(_fields(database, table, noun))
    taken = Counter(field.noun.one for field in fields)
    for position, field in enumerate(fields):
        if taken[field.noun.one] > 1:
            fields[position] = replace(field, noun=english.value_noun(field.name))
    entity = Entity(table.name, noun, table.row_count or 0, tuple(fields), table.primary_key)
    if entity.key or not fields or fields[0].role is not Role.ID:
        return entity
    # A table that declares no key often starts with one.
    is_key = is_unique(database, entity, fields[0])
    return replace(entity, key=(fields[0].name,)) if is_key else entity


def _column_noun(table: Table, name: str, owner: Noun) -> Noun:
    """Keys are named for what they identify, however the schema shortens it: `StuID`."""
    if english.words_of(name)[-1:] != ["ID"]:
        return english.column_noun(name, owner)
    keys = [key for key in table.foreign_keys if key.columns == (name,)]
    if not keys and table.primary_key == (name,):
        return Noun("ID", "IDs")
    if keys and keys[0].referred == (name,) and len(name) > len("ID"):
        parent = english.table_noun(keys[0].table)
        return Noun(f"{parent} ID", f"{parent} IDs")
    return english.column_noun(name, owner)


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
    values = tuple(value for value in profile.values if 0 < len(str(value)) <= MAX_VALUE_CHARS)
    if unreadable or not values:
        return None
    role = role_of(name, values, is_key=is_key, is_numeric=numbers == present)
    if role is Role.DATE and (blank or not _all_dates(database, table, column)):
        role = Role.OTHER
    noun = _column_noun(table, name, owner)
    if noun.one == owner.one and role is Role.OTHER and numbers != present:
        role = Role.NAME  # A column named for its table, as `Airline`, holds the row's name.
        if not any({"name", "title"} & set(english.words_of(c.name)) for c in table.columns):
            noun = Noun("name", "names")
    if noun.one == owner.one:
        noun = english.value_noun(name)
    return Field(
        name,
        noun,
        role,
        values,
        variety=len(set(values)),
        complete=present == table.row_count and not blank,
        number_as_text=bool(texts) and role in ORDERED and role is not Role.DATE,
    )


def _all_dates(database: Database, table: Table, column: str) -> bool:
    sql = f"SELECT count({column}) = sum(date({column}) = substr({column}, 1, 10))"
    return database.run_trusted(f"{sql} FROM {quote(table.name)}").rows == [(1,)]
