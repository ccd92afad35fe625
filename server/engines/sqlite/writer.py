"""Writes a new SQLite file from rows, from a dump or from another such file."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any

import apsw
import sqlalchemy

from sql_env.errors import DataError, UsageError
from sql_env.server.engines.contract import ScriptError, snapshot_mark
from sql_env.server.engines.lexer import quote, quote_all
from sql_env.server.engines.result import Row, Value
from sql_env.server.engines.schema import Table
from sql_env.server.engines.sqlite.connection import SNAPSHOT_INDEXES, connect, in_memory
from sql_env.server.engines.sqlite.survey import descriptions_comment, sqlalchemy_engine

MAX_COLUMNS = 2000
_CELLS_AN_INSERT = 1200

# A virtual table takes no index, so it is left to one of the tables that hold its rows.
_INDEXABLE = (
    "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'shadow')"
    " AND name NOT LIKE 'sqlite!_%' ESCAPE '!' ORDER BY type = 'shadow', wr, name LIMIT 1"
)
# `.dump` writes a virtual table straight into the schema. The others affect only this database.
_PRAGMAS = ("writable_schema", "foreign_keys", "defer_foreign_keys", "user_version")
_MAY_END = re.compile(r";\s*(--.*|/\*.*\*/)?\s*$")
_COMMENT = re.compile(r"\s*(--.*)?\s*")
_DISPLAY_COMMAND = re.compile(r"\.(mode|headers?|echo|width|nullvalue|print|timer|bail|dbconfig)\b")
# `.schema` lists these, but only SQLite may create them.
_OWN_TABLE = re.compile(r"CREATE TABLE (IF NOT EXISTS )?[\"`]?sqlite_(sequence|stat\d)\b[^;]*;\s*")
_OTHER_DUMP = re.compile(r"-- (PostgreSQL|MySQL|MariaDB|phpMyAdmin)\b.*\bdump\b", re.IGNORECASE)
_USE_A_SERVER = "load it into its own server, and import that by its URL"
_NAME_IT = '. Or let a task name it as it is, with "engine": "postgres"'

_SCRIPT_SECONDS = 5
_SCRIPT_PAGES = 25_000
_SCRIPT_VALUE_BYTES = 1_000_000
_SCRIPT_FAULTS: dict[type, str] = {
    apsw.AuthError: "it may not open or write a file",
    apsw.InterruptError: f"it takes over {_SCRIPT_SECONDS} s of CPU",
    apsw.FullError: "it makes over 100 MB of data",
    apsw.TooBigError: "it has a value of over 1 MB",
}


class SnapshotWriter:
    """Fills an empty database."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection

    def create(
        self, table: Table, *, staged: bool = False, case_blind: Collection[str] = ()
    ) -> None:
        """Create a table. A `staged` one is temporary until `publish` puts it in the file."""
        parts = [
            f"{quote(column.name)} {column.type}{'' if column.nullable else ' NOT NULL'}"
            + " COLLATE NOCASE" * (column.name in case_blind)
            for column in table.columns
        ]
        if table.primary_key:
            parts.append(f"PRIMARY KEY ({quote_all(table.primary_key)})")
        parts += [f"UNIQUE ({quote_all(columns)})" for columns in table.unique]
        parts += [
            f"FOREIGN KEY ({quote_all(key.columns)}) "
            f"REFERENCES {quote(key.table)} ({quote_all(key.referred)})"
            for key in table.foreign_keys
        ]
        schema, body = "temp" if staged else "main", ",\n  ".join(parts)
        body += descriptions_comment(table)
        self.run(f"CREATE TABLE {schema}.{quote(table.name)} (\n  {body}\n)")

    def insert(self, table: Table, columns: Iterable[Iterable[Value]]) -> None:
        """Add a batch of rows, given by column. A statement for each row would be much slower."""
        width, batch = len(table.columns), list(map(list, columns))
        cells: list[Value] = [None] * (width * len(batch[0]))
        for position, column in enumerate(batch):
            cells[position::width] = column
        marks, step = f"({','.join('?' * width)})", width * max(_CELLS_AN_INSERT // width, 1)
        for start in range(0, len(cells), step):
            part = cells[start : start + step]
            rows = ",".join([marks] * (len(part) // width))
            self._connection.execute(f"INSERT INTO {quote(table.name)} VALUES {rows}", part)

    def index(self, table: Table) -> None:
        for number, columns in enumerate(table.indexes, start=1):
            name = quote(f"{table.name}_index_{number}")
            self.run(f"CREATE INDEX main.{name} ON {quote(table.name)} ({quote_all(columns)})")

    def publish(self, table: Table) -> None:
        """Move a staged table into the file, with the keys that `table` now has."""
        self.create(table)
        name = quote(table.name)
        self.run(f"INSERT INTO main.{name} SELECT * FROM temp.{name}")
        self.run(f"DROP TABLE temp.{name}")
        self.index(table)

    def copy_file(self, path: Path) -> None:
        """Copy a whole database page by page, so that its views and collations come along."""
        self.run("COMMIT")
        with closing(_open(path)) as source, self._connection.backup("main", source, "main") as job:
            job.step()
        self.run("BEGIN")

    def load_dump(self, path: Path, lines: Iterable[str]) -> None:
        """Run the SQL in `lines`, which were read from `path`."""
        self.run("COMMIT")
        _run_dump(self._connection, path, lines)
        self.run("BEGIN")

    def run(self, sql: str) -> list[Row]:
        return self._connection.execute(sql).fetchall()


@contextmanager
def write_snapshot(draft: Path, destination: Path) -> Iterator[SnapshotWriter]:
    """Write a draft that is to replace `destination`. A failed draft must be thrown away."""
    _refuse_if_in_use(destination)
    try:
        with closing(apsw.Connection(str(draft))) as connection:
            writer = SnapshotWriter(connection)
            writer.run("PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; BEGIN")
            yield writer
            writer.run("COMMIT; PRAGMA journal_mode = DELETE")  # A copy may have been in WAL.
    except (apsw.Error, UnicodeDecodeError) as error:
        raise DataError(f"{destination} could not be made: {error}") from error
    _refuse_if_in_use(destination)


@contextmanager
def source_engine(path: Path) -> Iterator[sqlalchemy.Engine]:
    """Open a file whose tables are to be copied one by one."""
    with closing(_open(path)) as source:
        yield sqlalchemy_engine(source)


def record_time(run: Callable[[str], Sequence[Row]], moment: datetime) -> None:
    """Record a snapshot's time in the database on which `run` runs SQL, unless it has one.

    The time is the name of an empty index, which is no table, and outlasts VACUUM and `.dump`.
    """
    if not run(SNAPSHOT_INDEXES):
        for (table,) in run(_INDEXABLE):
            name = quote(snapshot_mark(moment))
            run(f"CREATE INDEX main.{name} ON {quote(str(table))} (0) WHERE 0")


def _open(path: Path) -> apsw.Connection:
    with path.open("rb") as file:
        in_wal_mode = file.read(19)[18:] == b"\x02"
    if in_wal_mode:
        return connect(path)
    # `connect` takes no lock on such a file, and a writer could change it halfway through.
    connection = apsw.Connection(str(path.absolute()), apsw.SQLITE_OPEN_READONLY)
    connection.set_busy_timeout(5000)
    return connection


def _refuse_if_in_use(path: Path) -> None:
    for log in (path.with_name(path.name + suffix) for suffix in ("-wal", "-journal")):
        # SQLite would apply the old database's log to the new one.
        if log.exists() and log.stat().st_size:
            raise UsageError(f"{path} seems to be in use, as {log.name} is beside it")


def _run_dump(connection: apsw.Connection, path: Path, lines: Iterable[str]) -> None:
    """Run each statement, outside any transaction of the caller's. Errors name their line."""
    connection.execute(
        "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE"
    ).fetchall()
    for option in (apsw.SQLITE_DBCONFIG_DQS_DML, apsw.SQLITE_DBCONFIG_DQS_DDL):
        connection.config(option, 1)
    connection.set_progress_handler(lambda: False, 1_000_000)  # Python sees Ctrl-C only when run.
    connection.authorizer = _authorize
    for line, sql in _statements(path, lines):
        try:
            for _ in connection.execute(sql, can_cache=False):
                pass
        except apsw.AuthError:
            raise DataError(
                f"{path}, line {line}: a dump may not open or write another file, as ATTACH and "
                "VACUUM INTO do"
            ) from None
        except apsw.Error as error:
            cause = str(error)[:200]  # After a stray quote, it holds the rest of the file.
            if "syntax error" in cause:
                cause += f". If the dump is another engine's, {_USE_A_SERVER}"
            raise DataError(f"{path}, line {line}: {cause}") from None
    connection.authorizer = None
    if connection.in_transaction:
        raise DataError(f"{path} ends before its COMMIT, so it may have been cut short")
    if not connection.execute("PRAGMA writable_schema = RESET; SELECT 1 FROM sqlite_master").get:
        raise DataError(f"{path} leaves no table")


def script_image(script: str) -> bytes:
    """Run a task's own SQL in memory, as a dump but within limits. Its rows never vary."""
    random, deadline = Random(0), time.thread_time() + _SCRIPT_SECONDS
    with closing(in_memory()) as connection:
        connection.execute(
            f"PRAGMA temp_store = FILE; PRAGMA max_page_count = {_SCRIPT_PAGES}"
        ).fetchall()
        connection.config(apsw.SQLITE_DBCONFIG_DQS_DDL, 1)
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, _SCRIPT_VALUE_BYTES)
        connection.create_scalar_function("random", lambda *_: random.randrange(-(2**63), 2**63), 0)
        connection.create_scalar_function("randomblob", lambda *n: _random_blob(random, *n), 1)
        connection.set_progress_handler(lambda: time.thread_time() > deadline, 100)
        connection.authorizer = _authorize
        try:
            for _ in connection.execute(script, can_cache=False):
                pass
            if connection.in_transaction:
                raise ScriptError("it ends before its COMMIT")
            if not connection.execute(
                "PRAGMA writable_schema = RESET; SELECT 1 FROM sqlite_master"
            ).get:
                raise ScriptError("it makes no table")
            return connection.serialize("main")
        except (apsw.Error, ValueError) as error:
            raise ScriptError(_SCRIPT_FAULTS.get(type(error)) or str(error)[:200]) from None


def _random_blob(random: Random, size: Any) -> bytes:
    return random.randbytes(min(max(int(size or 1), 1), _SCRIPT_VALUE_BYTES + 1))


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == apsw.SQLITE_ATTACH and first != "":  # A plain VACUUM attaches a nameless file.
        return apsw.SQLITE_DENY
    if action == apsw.SQLITE_PRAGMA and second is not None and str(first).lower() not in _PRAGMAS:
        return apsw.SQLITE_IGNORE
    return apsw.SQLITE_OK


def _statements(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield runs of whole statements, each with its first line."""
    start, pending, next_check = 0, list[str](), 0
    for number, line in enumerate(lines, start=1):
        if other := number < 10 and _OTHER_DUMP.match(line):
            way = _USE_A_SERVER + _NAME_IT * (other[1].lower() == "postgresql")
            raise DataError(f"{path} is a dump from {other[1]}, not SQLite: {way}")
        if not pending:
            if _COMMENT.fullmatch(line) or _DISPLAY_COMMAND.match(line):
                continue
            if line.startswith("."):
                raise DataError(
                    f"{path}, line {number}: {line.split()[0]} is a command of the sqlite3 shell, "
                    "and only SQL is run. Remove it"
                )
            start, next_check = number, 0
        pending.append(line)
        if len(pending) < next_check or not _MAY_END.search(line):
            continue
        if not apsw.complete(sql := "".join(pending)):
            # After a stray quote, nothing ever ends. Asking at each line would then take hours.
            next_check = len(pending) + len(pending) // 100
        else:
            pending.clear()
            if not _OWN_TABLE.fullmatch(sql):
                yield start, sql
    if pending:
        yield start, "".join(pending).rstrip("\x1a")
