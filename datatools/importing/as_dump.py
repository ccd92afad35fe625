"""A snapshot of a PostgreSQL server that is itself PostgreSQL: a plain SQL dump."""

from collections.abc import Sequence
from pathlib import Path

from sql_env.datatools.importing.from_sql import Selection, choose_schemas, choose_tables
from sql_env.datatools.importing.secrets import Secrets
from sql_env.datatools.output import new_file
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.external.flows import Flow
from sql_env.server.engines.external.pg_dump import check_url, warn_of_settings, write_dump
from sql_env.server.engines.external.server import Server, open_server
from sql_env.server.engines.external.url import create_engine, may_hold_password, parse_url
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.schema import ColumnRef


def import_as_dump(
    sources: Sequence[str],
    out: Path,
    engine: Engine,
    selection: Selection,
    limits: Limits,
    *,
    force: bool = False,
    secrets: Secrets = Secrets(),  # noqa: B008
) -> set[ColumnRef]:
    """Return the hidden columns. The file appears only once it has been loaded, and so works."""
    if may_hold_password(str(out)):
        raise UsageError("--out takes the path of a new file, not a URL")
    is_url = len(sources) == 1 and may_hold_password(sources[0])
    url = check_url(parse_url(sources[0]) if is_url else None)
    with new_file(out, force=force, suffix=engine.suffixes[0]) as draft:
        with open_server(create_engine(url)) as server:
            is_some = bool(selection.schemas)
            schemas = choose_schemas(server, selection.schemas) if is_some else server.own_schemas()
            tables = choose_tables(server, schemas, selection.tables) if selection.tables else []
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
    """A dump holds no view's rows, so only tables count."""
    tables, flows = [], list[Flow]()
    for schema in schemas:
        names = set(server.tables(schema)) - set(server.partitions(schema))
        names = {name for name in names if not chosen or (schema, name) in chosen}
        tables += [server.declared(schema, name) for name in names]
        flows += server.flows(schema, names)
    return secrets.choose(tables, flows)
