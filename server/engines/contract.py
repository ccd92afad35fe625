"""What the environment and the grader need of a database engine. Each engine implements this."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from sql_env.errors import DataError
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import DEFAULT_NOW, Budget, Limits
from sql_env.server.engines.result import Changes, Excerpt, QueryError, Result, Row
from sql_env.vocabulary import EngineName

if TYPE_CHECKING:
    from sql_env.server.engines.schema import ColumnRef, Table

Source = Path | bytes
"""A database's file, or that file's content."""

Version = tuple[int, ...]
"""The state of a database's file, which any write changes. It holds on one machine only."""

TableRows = Mapping[str, Sequence[Row]]
"""Rows by lower-cased table name. A row has a value for each column that is not generated."""


SNAPSHOT_LABEL = "sql-env snapshot "
_SNAPSHOT_MARK = re.compile(SNAPSHOT_LABEL + r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)")

SCRATCH_ROWS = 2000
"""A result in a `ScratchDatabase` has fewer rows than this."""


class ScriptError(DataError):
    """The SQL that should make a database does not."""


class Engine(ABC):
    """A database system, with the few facts about its SQL that the grader must know."""

    name: str
    """The name that a prompt shows."""
    dialect: EngineName
    """sqlglot's name for it, which is also the value of the `engine` option."""
    suffixes: tuple[str, ...]
    """The endings of the files in which a task's `db_id` is looked for."""

    json_separator: str
    """What stands between the items of a JSON array."""
    has_bare_columns: bool
    """A grouped query may show a column that is neither grouped nor aggregated."""
    nulls_sort_first: bool
    has_case_blind_columns: bool
    """A column may be declared to sort without regard to case, which only a query can tell."""
    dividing_by_zero_fails: bool
    has_date_types: bool
    """Dates have a type of their own, and one is equal to the timestamp of its midnight."""
    single_float_types: tuple[str, ...]
    """The lower-cased names of its type of float with single precision, if it has one."""
    has_double_quoted_strings: bool
    """In a value's place, a double-quoted name that matches no column is a string."""

    @property
    @abstractmethod
    def version(self) -> str:
        """The installed version. Raises UsageError, saying what to install, if there is none."""

    @abstractmethod
    def check_file(self, path: Path) -> None:
        """Raise DataError, naming the cause, unless the file looks like one that `open` takes."""

    def file_version(self, path: Path) -> Version:
        """Return a file's state, cheaply enough for every step. Raises DataError if it has gone."""
        return file_version(path)

    @abstractmethod
    def snapshot_time(self, path: Path) -> datetime | None:
        """Return when `data import` made a file, in UTC, or None if the file does not say."""

    @abstractmethod
    def open(
        self, source: Source, limits: Limits | None = None, now: datetime = DEFAULT_NOW
    ) -> "Database":
        """Open a database so that no query can change it, with its clock stopped at `now`."""

    @abstractmethod
    def source_of(self, script: str, now: datetime) -> bytes:
        """Return what `open` takes for the database that some SQL makes, under a dump's guards.

        If the SQL fails, this raises ScriptError, or else reading the database does.
        """

    @abstractmethod
    def name_text(self, name: str) -> str:
        """Spell a table's or column's name for a query, with quotes only if it needs them."""


class Database(ABC):
    """A database that queries can read and nothing can harm. Threads may share one.

    Reading raises DataError if the file has changed since it was opened.
    """

    engine: Engine
    source: Source
    """What `engine.open` opens it from."""
    limits: Limits
    now: datetime
    """The time that its queries see. Its empty copies and their snapshots have the same."""
    size: int
    """About how many bytes it holds."""
    budget: Budget
    """The least work that an agent's query may do."""
    trusted_budget: Budget
    """The work that a gold, or a query of our own, may do."""

    @abstractmethod
    def run(self, sql: str, budget: Budget | None = None, excerpt: Excerpt | None = None) -> Result:
        """Run one query. Raises QueryError if it is at fault, and DataError if the database is."""

    @abstractmethod
    def write(self, sql: str, budget: Budget | None = None) -> Changes:
        """Find what INSERT, UPDATE and DELETE statements would change. Raises as `run` does.

        Constraints and triggers apply. Nothing is kept, no other query sees any of it, and the
        cost does not grow with the data that it leaves alone.
        """

    @abstractmethod
    def digest(self, sql: str, budget: Budget, function: Callable[[Result], str]) -> str:
        """Apply a picklable function to a query's whole result, which is not kept."""

    def run_trusted(self, sql: str) -> Result:
        """Run a gold, or a query of our own."""
        return self.run(sql, self.trusted_budget)

    def counted(self, table: "Table") -> "Table":
        """Add a table's number of rows, unless it is a view or they cannot be counted in time."""
        with suppress(QueryError):
            if not table.is_view:
                [(count,)] = self.run_trusted(f"SELECT count(*) FROM {quote(table.name)}").rows
                return replace(table, row_count=int(str(count)))
        return table

    @abstractmethod
    def budget_beside(self, gold: Result | Changes) -> Budget:
        """Return an answer's budget: the least one, or a multiple of the gold's cost if more."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that changes whenever the content does."""

    @abstractmethod
    def read_schema(self) -> tuple["Table", ...]:
        """List every readable table and view, in the order of their creation."""

    @abstractmethod
    def sample(self, table: "Table", count: int, value_chars: int) -> list[Row]:
        """Read up to `count` of a table's rows: its first, and then some from all over.

        They have the columns of `TableRows`, and long values are cut to `value_chars`.
        """

    @abstractmethod
    def empty_copy(self, longest_value: int = 0) -> "ScratchDatabase":
        """Make a database with the same tables, constraints, triggers and views, and no rows.

        `longest_value` is the length of the longest text that it will be given to hold.
        """

    def translate(self, sql: str) -> str:
        """Translate SQL from the dialect of the file that this database was converted from.

        The result may not run, or may mean something else. Only running both can tell.
        """
        return sql

    def open_snapshot(self, source: Source) -> "Database":
        """Open again, from its `source`, a snapshot of one of this database's empty copies."""
        return self.engine.open(source, self.limits, self.now)


class ScratchDatabase(ABC):
    """An empty copy of a database, in which hidden variants are tried. No agent's SQL runs here.

    Its budget is small, as its rows are few. One thread uses it, and then closes it.
    """

    @abstractmethod
    def holding(self, rows: TableRows) -> AbstractContextManager[bool]:
        """Hold these rows for the length of a block, less any that break a constraint.

        The block is given whether all of them are held. Loading them fires no trigger.
        """

    @abstractmethod
    def run(self, sql: str) -> Result:
        """Run a query on the rows that are held. Raises QueryError."""

    @abstractmethod
    def run_reversed(self, sql: str) -> Result:
        """Run a query on the rows in another order, which shows whether their order matters."""

    @abstractmethod
    def write(self, sql: str, *, reverse: bool = False) -> Changes:
        """Find what a write would change in the rows that are held, or in them reversed."""

    @abstractmethod
    def columns_read(self, sql: str) -> list["ColumnRef"]:
        """List the stored columns that a query reads, through views too."""

    @abstractmethod
    def snapshot(self, *, compress: bool = True) -> Database:
        """Copy the rows that are held into a database on which an agent's SQL can run.

        A copy that will not be kept need not be compressed.
        """

    @abstractmethod
    def close(self) -> None:
        """Free this copy. Its snapshots live on."""


def scratch_value_bytes(longest: int) -> int:
    """Limit a value in a `ScratchDatabase`, as a recursive mutant may grow a string for ever."""
    return 8192 + 8 * longest


def first_bytes(path: Path) -> bytes:
    """Read enough of a file to tell its kind."""
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error


def file_version(path: Path) -> Version:
    """Raises DataError if the file has gone or is empty, which SQLite would take for no tables."""
    name = str(path)
    try:
        file = os.stat(name)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise DataError(f"the database {path.name} cannot be read: {error.strerror}") from error
    if not file.st_size:
        raise DataError(f"the database {path.name} cannot be read: the file is empty")
    # Unlike the time of modification, the time of change cannot be set back, as `cp -p` does.
    return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, *log_version(name)


def check_version(source: Source, version: Version) -> None:
    """Raise DataError if a database's file is no longer at this version."""
    if isinstance(source, Path) and file_version(source) != version:
        raise DataError(f"the database {source.name} has changed while it was in use")


def log_version(database: str) -> Version:
    """Return the state of a database's write-ahead log, or () if the log is absent or empty."""
    if not os.access(f"{database}-wal", os.F_OK):  # Each query asks, and an exception is slow.
        return ()
    try:
        log = os.stat(f"{database}-wal")
    except FileNotFoundError:
        return ()
    # A reader that runs as root sets the log's owner, so its time of change says nothing.
    return (log.st_ino, log.st_size, log.st_mtime_ns) if log.st_size else ()


def snapshot_mark(moment: datetime) -> str:
    """Write the text by which a snapshot's file records when it was taken."""
    return f"{SNAPSHOT_LABEL}{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def snapshot_time_in(texts: Iterable[str]) -> datetime | None:
    """Read the first text that is a `snapshot_mark`."""
    for found in filter(None, map(_SNAPSHOT_MARK.match, texts)):
        with suppress(ValueError):
            return datetime.fromisoformat(found[1])
    return None
