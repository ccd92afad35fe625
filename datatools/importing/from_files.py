"""Imports files that hold rows but declare no keys: CSV, Excel and Parquet."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sql_env.datatools.importing.excel import read_sheets
from sql_env.datatools.importing.from_csv import TextTable
from sql_env.datatools.importing.inputs import (
    Kind,
    OnRows,
    batch_rows,
    column_names,
    is_named,
    kind_of,
    require_extra,
    table_name,
)
from sql_env.datatools.importing.secrets import Secrets
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.external.source import Converter, decimal_type, whole_number_type
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.profile import guess_foreign_keys, id_names, plain_name
from sql_env.server.engines.schema import Column, Table
from sql_env.server.engines.sqlite.writer import SnapshotWriter
from sql_env.server.tasks.csv_file import CsvFile, CsvOptions
from sql_env.server.tasks.records import open_parquet

_Batches = Callable[..., Iterator[Any]]

_PLAIN_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")
_TYPES = {
    "boolean": "BOOLEAN",
    "integer": "INTEGER",
    "floating": "REAL",
    "timestamp": "DATETIME",
    "date": "DATE",
    "time": "TIME",
    **dict.fromkeys(("binary", "large_binary", "fixed_size_binary", "binary_view"), "BLOB"),
}
"""Column types, by the name of pyarrow's `is_...` test. Any other type is TEXT."""


class _ParquetTable:
    """Parquet data that is to be the table `name`."""

    def __init__(self, name: str, path: Path) -> None:
        require_extra(path, "pyarrow", "parquet")
        self.name, self.place, self._path = name, str(path), path

    def stage(self, snapshot: SnapshotWriter, on_rows: OnRows) -> Table:
        with _read_parquet(self._path, _int96_unit(self._path)) as (schema, batches):
            fields = list(schema)
            if not fields:
                raise DataError(f"{self.place} has no columns")
            names = column_names([field.name for field in fields], self.place)
            types = [self._type(batches, field) for field in fields]
            table = Table(self.name, tuple(map(Column, names, types)))
            snapshot.create(table, staged=True)
            converters = [Converter(f"{self.name}.{c.name}", c.type) for c in table.columns]
            done = 0
            for batch in batches(batch_size=batch_rows(len(fields))):
                columns = map(self._converted, converters, names, batch.columns)
                snapshot.insert(table, columns)
                done += batch.num_rows
                on_rows(self.name, done)
        return table

    def _converted(self, convert: Converter, name: str, array: Any) -> Iterable[Any]:
        try:
            return convert.each(_values(array))
        except (ValueError, OverflowError) as error:
            raise DataError(f"{self.place}: the column {name!r} cannot be read: {error}") from None

    def _type(self, batches: _Batches, field: Any) -> str:
        import pyarrow as pa

        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if pa.types.is_uint64(kind) or pa.types.is_decimal(kind):
            arrays = (batch.column(0) for batch in batches(columns=[field.name]))
            sizes = (abs(int(number or 0)) for array in arrays for number in array.to_pylist())
            choose = decimal_type if getattr(kind, "scale", 0) else whole_number_type
            return choose(f"{self.name}.{field.name}", max(sizes, default=0))
        fitting = (name for test, name in _TYPES.items() if getattr(pa.types, f"is_{test}")(kind))
        return next(fitting, "TEXT")


def import_files(
    paths: Sequence[Path],
    snapshot: SnapshotWriter,
    options: CsvOptions,
    sheets: Sequence[str],
    secrets: Secrets,
    on_rows: OnRows,
) -> None:
    """Write a table for each file or sheet, with the keys that its rows suggest."""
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
) -> Sequence[TextTable | _ParquetTable]:
    match kind_of(path):
        case Kind.PARQUET:
            return [_ParquetTable(table_name(path.stem), path)]
        case Kind.EXCEL:
            found = stack.enter_context(read_sheets(path, sheets, options))
            return [
                TextTable(table_name(s.name), s.place, s, options, secrets, s.formatting)
                for s in found
            ]
    return [TextTable(table_name(path.stem), str(path), CsvFile(path, options), options, secrets)]


def _check_names(sources: Sequence[TextTable | _ParquetTable], options: CsvOptions) -> None:
    by_name: dict[str, TextTable | _ParquetTable] = {}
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
    """Choose a column as the key if its name suggests it and its values agree."""
    names = {"id", *id_names(table.name)}
    for column in table.columns:
        if plain_name(column.name) in names and column.type in ("INTEGER", "TEXT"):
            is_key = f"SELECT count(*) = count(DISTINCT {quote(column.name)})"
            if snapshot.run(f"{is_key} FROM {quote(table.name)}") == [(1,)]:
                return (column.name,)
    return ()


@contextmanager
def _read_parquet(path: Path, int96_unit: str) -> Iterator[tuple[Any, _Batches]]:
    """Yield the schema, and a function that reads the rows."""
    import pyarrow as pa
    from pyarrow import dataset, fs

    if path.is_file():
        with open_parquet(path, int96_unit) as file:
            yield file.schema_arrow, partial(file.iter_batches, use_threads=False)
        return
    open_dataset = partial(
        dataset.dataset,
        path.absolute(),
        filesystem=fs.LocalFileSystem(),
        format=dataset.ParquetFileFormat(coerce_int96_timestamp_unit=int96_unit),
    )
    try:
        # Left alone, pyarrow would drop a column that the first part lacks.
        parts = list(open_dataset().get_fragments())
        stored = [pa.schema([]), *(part.physical_schema for part in parts)]
        schema = pa.unify_schemas(stored, promote_options="permissive")
        keys = _partition_keys(
            [Path(part.path).relative_to(path.absolute()) for part in parts], schema
        )
        schema = pa.unify_schemas([schema, keys])
        whole = open_dataset(schema=schema, partitioning=dataset.HivePartitioning(keys))
        yield schema, partial(whole.to_batches, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as the parts of one table: {error}") from None


def _partition_keys(parts: Sequence[Path], stored: Any) -> Any:
    """Return the schema of the columns that folders name. pyarrow would read zip=00123 as 123."""
    import pyarrow as pa

    keys: dict[str, Any] = {}
    for folder in (name for part in parts for name in part.parts[:-1] if "=" in name):
        name, _, value = folder.partition("=")
        keys.setdefault(name := unquote(name), pa.int64())
        if name in stored.names:
            keys[name] = stored.field(name).type
        elif not (_PLAIN_INTEGER.fullmatch(value) or value == "__HIVE_DEFAULT_PARTITION__"):
            keys[name] = pa.string()
    return pa.schema(keys)


def _int96_unit(path: Path) -> str:
    """Read INT96 timestamps in nanoseconds, unless one is too far from 1970 for those."""
    import pyarrow as pa

    with _read_parquet(path, "ns") as (fine, _), _read_parquet(path, "us") as (coarse, batches):
        for field in (field for field in coarse if field not in fine):
            try:
                for batch in batches(columns=[field.name]):
                    batch.column(0).cast(fine.field(field.name).type)
            except pa.ArrowInvalid:
                return "us"
    return "ns"


def _values(array: Any) -> list[object]:
    """List an array's values. Arrow prints times, as Python's lack nanoseconds and end in 9999."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if pa.types.is_timestamp(kind):
        array = array.cast(pa.timestamp(kind.unit))  # The stored value is in UTC.
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind) or pa.types.is_date(kind):
        array = pc.replace_substring_regex(array.cast(pa.string()), r"\.0*$|(\.\d*?)0*$", r"\1")
    elif pa.types.is_duration(kind):
        array = array.cast(pa.duration("us"), safe=False)
    elif pa.types.is_float32(kind):  # Widened directly, 0.1 would be 0.10000000149.
        array = array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_map(kind):
        return [pairs and {str(k): v for k, v in pairs} for pairs in array.to_pylist()]
    return list(array.to_pylist())
