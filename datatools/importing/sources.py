"""Works out what the user's sources are, and makes a SQLite snapshot of them."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from sql_env.datatools.importing.from_files import import_files
from sql_env.datatools.importing.from_sql import TableChoice, import_tables
from sql_env.datatools.importing.inputs import (
    Kind,
    OnRows,
    is_parquet_folder,
    kind_of,
    refuse_logged_table,
    require_extra,
)
from sql_env.datatools.importing.secrets import Secrets
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.external.duckdb_file import DUCKDB, open_duckdb
from sql_env.server.engines.external.server import (
    create_engine,
    may_hold_password,
    open_server,
    parse_url,
)
from sql_env.server.engines.external.source import SourceDatabase
from sql_env.server.engines.external.sqlite_file import hide_in_file
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.engines.sqlite.writer import (
    SnapshotWriter,
    record_time,
    source_engine,
    write_snapshot,
)
from sql_env.server.files import EncodingError, new_file, read_dump, visible_entries
from sql_env.server.tasks.csv_file import CsvOptions

logger = logging.getLogger(__name__)

_TABLE_FILES = {Kind.CSV, Kind.EXCEL, Kind.PARQUET}
_CSV_SUFFIXES = (".csv", ".tsv")
_TYPED_SUFFIXES = (".parquet", ".xlsx")


def import_data(
    sources: Sequence[str],
    out: Path,
    *,
    force: bool = False,
    csv_options: CsvOptions = CsvOptions(),  # noqa: B008
    selection: TableChoice = TableChoice(),  # noqa: B008
    secrets: Secrets = Secrets(),  # noqa: B008
    on_rows: OnRows = lambda table, rows: None,
) -> set[ColumnRef]:
    """Snapshot files of tables, or one database given by its URL, its file or its dump.

    Return the columns that were hidden.
    """
    if may_hold_password(str(out)):
        raise UsageError("--out takes the path of a new file, not a URL")
    found = [each for source in sources for each in _resolve(source)]
    files = [each for each in found if isinstance(each, Path)]
    kinds = {kind_of(each) if isinstance(each, Path) else Kind.SERVER for each in found}
    if len(found) > 1 and not (kinds <= _TABLE_FILES or kinds == {Kind.DUMP}):
        raise UsageError("Give either CSV, Parquet and Excel files, or one database")
    _check_options(kinds, csv_options, selection, len(found))

    moment, flows = datetime.now(UTC), []
    with new_file(out, force=force, sources=files) as draft:
        with _naming_encoding_option(), write_snapshot(draft, out) as snapshot:
            if kinds <= _TABLE_FILES:
                import_files(files, snapshot, csv_options, selection.tables, secrets, on_rows)
            elif kinds == {Kind.DUMP} and selection == TableChoice():
                _load_dumps(files, snapshot, csv_options.encoding)
            elif kinds == {Kind.SQLITE} and selection == TableChoice():
                DEFAULT_ENGINE.check_file(files[0])
                snapshot.copy_file(files[0])
            else:
                if kinds == {Kind.DUMP}:  # It is loaded whole, beside the draft, to choose from.
                    whole = draft.with_name(f"whole-{draft.name}")
                    with write_snapshot(whole, out) as loaded:
                        _load_dumps(files, loaded, csv_options.encoding)
                    found = [whole]
                with _open_database(found[0]) as source:
                    flows = import_tables(source, snapshot, selection, on_rows)
                if isinstance(found[0], Path):
                    moment = DEFAULT_ENGINE.snapshot_time(found[0]) or moment
            record_time(snapshot.run, moment)
        return hide_in_file(draft, secrets.choose, flows)


def _check_options(
    kinds: Collection[Kind], options: CsvOptions, selection: TableChoice, count: int
) -> None:
    """Refuse an option that would do nothing."""
    given = " and ".join(sorted(kind.value for kind in kinds))
    if set(kinds) <= _TABLE_FILES:
        if selection.schemas:
            raise UsageError(f"--schema is for a database, not for {given}")
        if selection.tables and (Kind.EXCEL not in kinds or count > 1):
            raise UsageError("--table is for a database or for one workbook")
    if Kind.CSV in kinds:
        return
    if Kind.EXCEL in kinds:
        if options != replace(options, delimiter=None, encoding=None, quotes=None, drop_nul=False):
            raise UsageError("--delimiter, --encoding, --quotes and --drop-nul are for CSV")
    elif options != CsvOptions(encoding=options.encoding if Kind.DUMP in kinds else None):
        raise UsageError(f"The options that say how to read cells are for CSV, not for {given}")


@contextmanager
def _naming_encoding_option() -> Iterator[None]:
    try:
        yield
    except EncodingError as error:
        raise DataError(f"{error}, or name its encoding with --encoding") from None


def _load_dumps(paths: Sequence[Path], snapshot: SnapshotWriter, encoding: str | None) -> None:
    for path in paths:
        snapshot.load_dump(path, read_dump(path, encoding))


@contextmanager
def _open_database(source: Path | sa.URL) -> Iterator[SourceDatabase]:
    if isinstance(source, sa.URL):
        with open_server(create_engine(source)) as server:
            yield server
    elif kind_of(source) is Kind.DUCKDB:
        require_extra(source, DUCKDB, DUCKDB)
        with open_duckdb(source) as file:
            yield file
    else:
        DEFAULT_ENGINE.check_file(source)
        with source_engine(source) as engine, open_server(engine) as server:
            yield server


def _resolve(source: str) -> Sequence[Path | sa.URL]:
    if not os.path.exists(source) and may_hold_password(source):
        url = parse_url(source)
        if url.get_backend_name() not in (DEFAULT_ENGINE.dialect, DUCKDB):
            return [url]
        source = url.database or ":memory:"  # Connecting by URL would create a missing file.
    path = Path(source).expanduser()
    if path.is_dir():
        refuse_logged_table(path)
        found = [path.resolve()] if is_parquet_folder(path) else _files_in(path)
        for folder in filter(Path.is_dir, found):
            refuse_logged_table(folder)
        return found
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if not path.is_file():
        raise DataError(f"{path} is a pipe or a device, but must be read twice. Save it to a file")
    return [path]


def _files_in(folder: Path) -> list[Path]:
    """List a folder's CSV files or else its other tables, which are often the same data again."""
    entries = visible_entries(folder)
    texts = [each for each in entries if each.suffix.lower() in _CSV_SUFFIXES]
    typed = [
        each
        for each in entries
        if each.suffix.lower() in _TYPED_SUFFIXES or is_parquet_folder(each)
    ]
    if texts and typed:
        names = ", ".join(each.name for each in typed)
        logger.warning("%s: took its CSV files. To import these too, name them: %s", folder, names)
    if not texts and not typed:
        raise DataError(f"{folder} holds no .csv, .tsv, .parquet or .xlsx file")
    return texts or typed
