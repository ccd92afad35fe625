"""A snapshot of a PostgreSQL server that is itself PostgreSQL: a plain SQL dump."""

from collections.abc import Sequence
from pathlib import Path

from sql_env.datatools.importing.from_sql import Selection, choose_schemas, choose_tables
from sql_env.datatools.output import new_file
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.external.pg_dump import check_url, warn_of_settings, write_dump
from sql_env.server.engines.external.server import open_server
from sql_env.server.engines.external.url import create_engine, may_hold_password, parse_url
from sql_env.server.engines.limits import Limits


def import_as_dump(
    sources: Sequence[str],
    out: Path,
    engine: Engine,
    selection: Selection,
    limits: Limits,
    *,
    force: bool = False,
) -> None:
    """The file appears only once it has been loaded, so it is known to work."""
    if may_hold_password(str(out)):
        raise UsageError("--out takes the path of a new file, not a URL")
    is_url = len(sources) == 1 and may_hold_password(sources[0])
    url = check_url(parse_url(sources[0]) if is_url else None)
    with new_file(out, force=force, suffix=engine.suffixes[0]) as draft:
        with open_server(create_engine(url)) as server:
            is_some = bool(selection.schemas)
            schemas = choose_schemas(server, selection.schemas) if is_some else server.own_schemas()
            tables = choose_tables(server, schemas, selection.tables) if selection.tables else []
        warn_of_settings(url)
        write_dump(url, draft, schemas if is_some else (), set(tables))
        try:
            engine.open(draft, limits).read_schema()
        except DataError as error:
            raise DataError(str(error).replace(str(draft), "The dump")) from None
