"""Writes tasks as a new task file, with the user's own fields that their records had.

Loading keeps none of those fields, so that they cost it nothing and no policy can see them. They
are read here from the source files again.

JSON's values stay exact. A CSV cell becomes text, as does a Parquet value that JSON has no type
for. `data export` writes none of these fields, since one may hold the gold, as SynSQL's `cot` does.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from typing import Any

from sql_env.errors import DataError
from sql_env.server.tasks.catalogue import Catalogue
from sql_env.server.tasks.fields import (
    OUR_FIELDS,
    PUBLISHED_FIELDS,
    Fields,
    KindReader,
    Source,
    field_named,
    is_empty,
    is_parse_tree,
)
from sql_env.server.tasks.formats import TaskFile
from sql_env.server.tasks.records import Record, as_list, error_at, inner_record, json_text
from sql_env.server.tasks.table import DatabaseName, Row
from sql_env.server.tasks.task import DatabaseRef, Script, Task
from sql_env.server.tasks.task_file import as_record, read_row

_PREFIX = "source_"


def task_lines(
    catalogue: Catalogue, tasks: Iterable[Task], db_field: Callable[[DatabaseRef], str]
) -> Iterator[bytes]:
    """Yield a line of JSON for each task, in order. Each source file is read once."""
    order = [(task.split, task.index) for task in tasks]
    offsets: dict[str, dict[int, int]] = defaultdict(dict)
    for name, position in order:
        offsets[name][position] = 0
    # The tasks may be shuffled, and their records may not fit in memory.
    with tempfile.TemporaryFile() as lines:
        for name, wanted in offsets.items():
            split = catalogue.split(name)
            writer = _Writer(split.file)
            for position, record in split.records(wanted):
                task, wanted[position] = catalogue.at(name, position), lines.tell()
                is_own = isinstance(task.database.location, Script)
                ours = as_record(task, None if is_own else db_field(task.database))
                lines.write(writer.line(ours, record))
        for name, position in order:
            lines.seek(offsets[name][position])
            yield lines.readline()


class _Writer:
    """Adds to a task's record what else its record in one file holds."""

    def __init__(self, file: TaskFile) -> None:
        self._file, self._source = file, Source(file.path, quiet=True)

    def line(self, ours: dict[str, object], original: Record) -> bytes:
        record = json.loads(json.dumps(ours))  # Tuples become lists, as a reader would find them.
        fields = None if self._file.format.reader else Fields(self._source, original)
        if fields:
            self._read(fields)  # This finds out which fields are passed over.
        # A dialogue's evidence has moved to its first turn.
        written = {*record, "evidence"} - (fields.passed_over if fields else set())
        self._add(record, record, original, written)
        if fields and "turns" in written:
            turns = as_list(fields.values.get("turns")) or []
            for turn, each in zip(record["turns"], turns, strict=True):
                if inner := inner_record(each, original.line):
                    self._add(record, turn, inner, set(turn))
        try:
            return f"{json_text(record)}\n".encode(errors="backslashreplace")
        except RecursionError:
            cause = "a value is too deeply nested to be written"
            raise error_at(self._file.path, original.line, cause) from None

    def _add(
        self,
        record: dict[str, Any],
        part: dict[str, Any],
        original: Record,
        written: Container[str],
    ) -> None:
        """Add the other fields of `original` to `part`, which is `record` or one of its turns."""
        for name, value in zip(original.names, original.values, strict=True):
            field = field_named(name)
            if field in written and not is_parse_tree(original, name, value):
                continue
            if is_empty(value) and (not field or field in OUR_FIELDS):
                continue
            while name in part or self._would_count(record, part, name, value):
                name = _PREFIX + name
            part[name] = value

    def _would_count(
        self, record: dict[str, Any], part: dict[str, Any], name: str, value: object
    ) -> bool:
        """Tell whether a field that did not shape the task would do so in the new record."""
        field = field_named(name)
        if not (field in OUR_FIELDS or field in PUBLISHED_FIELDS):
            return False
        if record["version"] == 1 and field in ("alternatives", "engine"):
            return False  # The same database passes over them again.
        without = self._meaning(record)
        part[name] = value
        try:
            return self._meaning(record) != without
        finally:
            del part[name]

    def _meaning(self, record: dict[str, Any]) -> Row | None:
        """Return what a reader makes of a record, or None if it refuses or skips it."""
        with suppress(DataError):
            row = self._read(Fields(self._source, Record(0, tuple(record), list(record.values()))))
            if isinstance(row.database, DatabaseName):  # Its path finds it in any collection.
                return row._replace(database=row.database._replace(collection=None))
        return None

    def _read(self, fields: Fields) -> Row:
        return read_row(fields, KindReader(self._source, lambda: iter([fields])), 0)
