"""A Parquet file, or a folder of its parts, as a table with the types that it declares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sql_env.datatools.importing.batches import OnRows, batch_rows
from sql_env.datatools.importing.kinds import require_extra
from sql_env.datatools.importing.names import column_names
from sql_env.errors import DataError
from sql_env.server.engines.external.types import Converter, decimal_type, whole_number_type
from sql_env.server.engines.schema import Column, Table
from sql_env.server.engines.sqlite.writer import SnapshotWriter
from sql_env.server.tasks.parquet_file import open_parquet

_Batches = Callable[..., Iterator[Any]]

_TYPES = {
    "boolean": "BOOLEAN",
    "integer": "INTEGER",
    "floating": "REAL",
    "timestamp": "DATETIME",
    "date": "DATE",
    "time": "TIME",
    **dict.fromkeys(("binary", "large_binary", "fixed_size_binary", "binary_view"), "BLOB"),
}
"""By the names of pyarrow's tests of a type. Any other type is TEXT."""


class ParquetTable:
    """Parquet data that is to be the table `name`."""

    def __init__(self, name: str, path: Path) -> None:
        require_extra(path, "pyarrow", "parquet")
        self.name, self.place, self._path = name, str(path), path

    def stage(self, snapshot: SnapshotWriter, on_rows: OnRows) -> Table:
        with _opened(self._path) as (schema, batches):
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
                snapshot.insert(table, zip(*columns, strict=True))
                done += batch.num_rows
                on_rows(self.name, done)
        return table

    def _converted(self, convert: Converter, name: str, array: Any) -> Iterator[Any]:
        try:
            return map(convert, _values(array))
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


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, _Batches]]:
    """Yield the schema, and a function that reads the rows."""
    import pyarrow as pa
    from pyarrow import dataset, fs

    if path.is_file():
        with open_parquet(path) as file:
            yield file.schema_arrow, partial(file.iter_batches, use_threads=False)
        return
    open_parts = partial(
        dataset.dataset, path.absolute(), filesystem=fs.LocalFileSystem(), partitioning="hive"
    )
    try:
        parts = open_parts()
        # Left alone, pyarrow would drop a column that the first part lacks.
        schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        yield schema, partial(open_parts(schema=schema).to_batches, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as the parts of one table: {error}") from None


def _values(array: Any) -> list[object]:
    """Arrow prints times itself: Python's have no nanoseconds, and end with the year 9999."""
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
