"""Files that hold rows but declare no keys: CSV, Excel and Parquet."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from sql_env.datatools.importing.batches import OnRows
from sql_env.datatools.importing.excel import read_sheets
from sql_env.datatools.importing.from_csv import CsvOptions, TextTable
from sql_env.datatools.importing.from_parquet import ParquetTable
from sql_env.datatools.importing.kinds import Kind, kind_of
from sql_env.datatools.importing.names import is_named, table_name
from sql_env.datatools.importing.secrets import Secrets
from sql_env.errors import UsageError
from sql_env.server.engines.links import guess_foreign_keys, id_names, plain_name
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.schema import Table
from sql_env.server.engines.sqlite.writer import SnapshotWriter
from sql_env.server.tasks.csv_file import CsvFile

_FileTable = TextTable | ParquetTable


def import_files(
    paths: Sequence[Path],
    snapshot: SnapshotWriter,
    options: CsvOptions,
    sheets: Sequence[str],
    secrets: Secrets,
    on_rows: OnRows,
) -> None:
    with ExitStack() as stack:
        sources = [each for path in paths for each in _open(path, options, sheets, secrets, stack)]
        _check_names(sources, options)
        # A table's keys are declared with it, but are learnt from its rows, so those come first.
        staged = [source.stage(snapshot, on_rows) for source in sources]
    tables = [replace(table, primary_key=_primary_key(snapshot, table)) for table in staged]
    primary_keys = {table.name: table.primary_key for table in tables}
    guesses = list(guess_foreign_keys(tables, snapshot.run))
    for table in tables:
        keys = [k for child, k in guesses if child is table and k.referred == primary_keys[k.table]]
        indexes = tuple(key.columns for key in keys if key.columns != table.primary_key)
        snapshot.publish(replace(table, foreign_keys=tuple(keys), indexes=indexes))


def _open(
    path: Path, options: CsvOptions, sheets: Sequence[str], secrets: Secrets, stack: ExitStack
) -> Sequence[_FileTable]:
    match kind_of(path):
        case Kind.PARQUET:
            return [ParquetTable(table_name(path.stem), path)]
        case Kind.EXCEL:
            found = stack.enter_context(read_sheets(path, sheets, options))
            return [
                TextTable(table_name(s.name), s.place, s, options, secrets, "row") for s in found
            ]
    return [
        TextTable(table_name(path.stem), str(path), CsvFile(path, options.form), options, secrets)
    ]


def _check_names(sources: Sequence[_FileTable], options: CsvOptions) -> None:
    by_name: dict[str, _FileTable] = {}
    for source in sources:
        if (other := by_name.setdefault(source.name.lower(), source)) is not source:
            raise UsageError(
                f"{other.place} and {source.place} would both be the table {source.name}"
            )
    texts = [source for source in sources if isinstance(source, TextTable)]
    for wanted in options.text_columns:
        if not any(
            is_named(wanted, text.name, column) for text in texts for column in text.columns
        ):
            raise UsageError(f"--text names the column {wanted!r}, which no file has")


def _primary_key(snapshot: SnapshotWriter, table: Table) -> tuple[str, ...]:
    """A column becomes the key if its name suggests it and its values agree."""
    names = {"id", *id_names(table.name)}
    for column in table.columns:
        if plain_name(column.name) in names and column.type in ("INTEGER", "TEXT"):
            is_key = f"SELECT count(*) = count(DISTINCT {quote(column.name)})"
            if snapshot.run(f"{is_key} FROM {quote(table.name)}") == [(1,)]:
                return (column.name,)
    return ()
