"""Copies another database's tables with their keys, into a SQLite snapshot or a dump."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sql_env.datatools.importing.inputs import OnRows, batch_rows, chosen
from sql_env.datatools.importing.secrets import Secrets
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.external.pg_dump import check_url, warn_of_settings, write_dump
from sql_env.server.engines.external.server import (
    Server,
    create_engine,
    may_hold_password,
    open_server,
    parse_url,
)
from sql_env.server.engines.external.source import Converter, SourceDatabase
from sql_env.server.engines.external.stand_ins import Flow
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import engine_called
from sql_env.server.engines.schema import ColumnRef, ForeignKey, Table
from sql_env.server.engines.sqlite.writer import SnapshotWriter
from sql_env.server.files import new_file

logger = logging.getLogger(__name__)

_MOST_NAMES_SHOWN = 20


@dataclass(frozen=True, slots=True)
class TableChoice:
    """Which tables to copy. By default, all of the default schema."""

    schemas: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()


class _Origin(NamedTuple):
    schema: str
    name: str


def import_tables(
    source: SourceDatabase, snapshot: SnapshotWriter, selection: TableChoice, on_rows: OnRows
) -> list[Flow]:
    """Copy tables, and return what their columns were made from, which the snapshot cannot show."""
    schemas = _choose_schemas(source, selection.schemas)
    origins = _choose_tables(source, schemas, selection.tables)
    if not selection.tables:
        _report_left_out(source, schemas, others=not selection.schemas)
    names = _snapshot_names(origins)
    for origin, name in names.items():
        original = source.reflect(*origin)
        if not original.columns:
            raise DataError(f"The table {name} has no columns. Choose the others with --table")
        keys = tuple(_copied_keys(source, original, names))
        table = replace(original, name=name, foreign_keys=keys)
        snapshot.create(table, case_blind=source.case_blind(origin.schema, original))
        converters = [Converter(f"{name}.{column.name}", column.type) for column in table.columns]
        done = 0
        for batch in source.batches(origin.schema, original, batch_rows(len(converters))):
            columns = map(Converter.each, converters, zip(*batch, strict=True))
            snapshot.insert(table, columns)
            done += len(batch)
            on_rows(name, done)
        snapshot.index(table)
    if commented := [name for origin, name in names.items() if source.comment(*origin)]:
        logger.warning(
            "Only columns have descriptions. Left out the comments on these tables: %s",
            _listed(commented),
        )
    if source.other_engine:
        logger.warning(
            "The snapshot is SQLite. SQL that is written for %s can fail on it or answer "
            "differently, as in division, dates, letter case and the order of NULLs%s",
            source.other_engine,
            ". To keep it, add --engine postgres" * bool(engine_called(source.other_engine)),
        )
    return [flow for schema in schemas for flow in _copied_flows(source, schema, names)]


def import_as_dump(
    sources: Sequence[str],
    out: Path,
    engine: Engine,
    selection: TableChoice,
    limits: Limits,
    *,
    force: bool = False,
    secrets: Secrets = Secrets(),  # noqa: B008
) -> set[ColumnRef]:
    """Dump a server, and return the hidden columns. The file appears only once it has loaded."""
    if may_hold_password(str(out)):
        raise UsageError("--out takes the path of a new file, not a URL")
    is_url = len(sources) == 1 and may_hold_password(sources[0])
    url = check_url(parse_url(sources[0]) if is_url else None)
    with new_file(out, force=force, suffix=engine.suffixes[0]) as draft:
        with open_server(create_engine(url)) as server:
            is_some = bool(selection.schemas)
            schemas = (
                _choose_schemas(server, selection.schemas) if is_some else server.own_schemas()
            )
            tables = _choose_tables(server, schemas, selection.tables) if selection.tables else []
            hidden = _hidden_columns(server, schemas, tables, secrets)
        warn_of_settings(url)
        write_dump(url, draft, schemas if is_some else (), set(tables), hidden)
        try:
            engine.open(draft, limits).read_schema()
        except DataError as error:
            advice = ". If a stand-in is the cause, --keep its column" * bool(hidden)
            raise DataError(str(error).replace(str(draft), "The dump") + advice) from None
    return hidden


def _hidden_columns(
    server: Server,
    schemas: Sequence[str],
    chosen: Sequence[tuple[str, str]],
    secrets: Secrets,
) -> set[ColumnRef]:
    """Choose the columns to hide. A dump holds no view's rows, so only tables count."""
    tables, flows = [], list[Flow]()
    for schema in schemas:
        names = set(server.tables(schema)) - set(server.partitions(schema))
        names = {name for name in names if not chosen or (schema, name) in chosen}
        tables += [server.declared(schema, name) for name in names]
        flows += server.flows(schema, names)
    return secrets.choose(tables, flows)


def _choose_schemas(source: SourceDatabase, wanted: Sequence[str]) -> list[str]:
    known = source.schemas() if wanted else ()
    named = dict.fromkeys(chosen(name, known, "schema") for name in wanted)
    return list(named) or [source.default_schema]


def _choose_tables(
    source: SourceDatabase, schemas: Sequence[str], wanted: Sequence[str]
) -> list[_Origin]:
    tables = [_Origin(schema, name) for schema in schemas for name in sorted(source.tables(schema))]
    if not wanted:
        if not tables:
            views = [name for schema in schemas for name in source.views(schema)]
            raise DataError(
                f"The schema {', '.join(schemas)} has no tables. "
                f"Choose a --schema from: {', '.join(source.schemas())}"
                + f". Or copy views with --table: {_listed(views)}"
                * bool(views)
            )
        partitions = {schema: source.partitions(schema) for schema in schemas}
        return [table for table in tables if table.name not in partitions[table.schema]]

    tables += [_Origin(schema, name) for schema in schemas for name in source.views(schema)]
    counts = Counter(table.name for table in tables)
    full = {".".join(table): table for table in tables}
    known = {t.name if counts[t.name] == 1 else name: t for name, t in full.items()}
    found = (full.get(name) or known[chosen(name, known, "table")] for name in wanted)
    return list(dict.fromkeys(found))


def _snapshot_names(origins: Sequence[_Origin]) -> dict[_Origin, str]:
    """Name the tables. A snapshot has no schemas, so a shared name gets its schema as a prefix."""
    counts = Counter(origin.name.lower() for origin in origins)
    names = {o: o.name if counts[o.name.lower()] == 1 else "_".join(o) for o in origins}
    if renamed := [f"{'.'.join(o)} is {name}" for o, name in names.items() if name != o.name]:
        logger.warning("Some tables share a name, so %s", _listed(renamed))
    return names


def _report_left_out(source: SourceDatabase, schemas: Sequence[str], *, others: bool) -> None:
    if views := [name for schema in schemas for name in sorted(source.views(schema))]:
        logger.warning(
            "Left out these views: %s. To copy their rows, name all that you want with --table",
            _listed(views),
        )
    unchosen = (name for name in source.own_schemas() if name not in schemas)
    if others and (filled := list(filter(source.tables, unchosen))):
        logger.warning(
            "Left out these schemas: %s. To copy them, name all that you want with --schema",
            _listed(filled),
        )


def _copied_keys(
    source: SourceDatabase, table: Table, names: Mapping[_Origin, str]
) -> Iterator[ForeignKey]:
    for key in table.foreign_keys:
        parent = _Origin(key.schema or source.default_schema, key.table)
        if parent in names:
            yield replace(key, table=names[parent], schema=None)
        elif key.table not in source.partitions(parent.schema):
            logger.warning(
                "%s: dropped its foreign key to %s, which is not copied", table.name, key.table
            )


def _copied_flows(
    source: SourceDatabase, schema: str, names: Mapping[_Origin, str]
) -> Iterator[Flow]:
    own = {origin.name: name for origin, name in names.items() if origin.schema == schema}
    renamed = {old.lower(): new.lower() for old, new in own.items()}
    for (table, column), (other, made) in source.flows(schema, own):
        yield (renamed.get(table, table), column), (renamed.get(other, other), made)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
