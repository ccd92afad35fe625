"""Run a model's SQL under an authorizer and a work budget. This runs in a `Worker`."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from long_context_retrieval.errors import ToolError
from long_context_retrieval.workspace.registry import BUSY_SECONDS, read_only_uri

Value = int | float | str | bytes | None
Params = Sequence[Value] | dict[str, Value]
Row = dict[str, Value]

# Counted in SQLite's own instructions, so a query that fits does so on a busy machine too.
MAX_STEPS = 50_000_000
STEPS_PER_CHECK = 10_000
MAX_ROWS = 10_000
MAX_RESULT_CHARACTERS = 8_000_000
MAX_DATABASE_BYTES = 64 << 20
MAX_HEAP_BYTES = 256 << 20
PAGE_BYTES = 4096

PRIVATE_TABLES = ("artifacts", "provenance", "namespaces")
# FTS5 asks for data_version by itself. The rest only describe the schema.
_PRAGMAS = {"data_version", "table_info", "table_xinfo", "table_list", "index_list", "index_info"}
_FUNCTIONS_REFUSED = {"load_extension", "fts3_tokenizer"}


@dataclass(frozen=True)
class Database:
    """A rollout's own file and, for the registry, the shared file that shows through it."""

    path: Path
    shared: Path | None = None


def query(database: Database, sql: str, params: Params) -> list[Row]:
    with _guarded(database, writable=False) as db:
        cursor = db.execute(sql, params)
        names = [column[0] for column in cursor.description or ()]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ToolError(f"more than one column is named {repeated[0]!r}: rename one with AS")
        rows: list[Row] = []
        size = 0
        for row in cursor:
            size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
            if len(rows) == MAX_ROWS or size > MAX_RESULT_CHARACTERS:
                cursor.close()
                raise ToolError(
                    f"the result is over {MAX_ROWS:,} rows or {MAX_RESULT_CHARACTERS:,} "
                    "characters: narrow it, or page with LIMIT and OFFSET"
                )
            rows.append(dict(zip(names, row, strict=True)))
        return rows


def write(database: Database, statements: Sequence[tuple[str, Params]]) -> int:
    """Apply all of the statements or none, and return how many rows changed."""
    with _guarded(database, writable=True) as db:
        before = db.total_changes
        for sql, params in statements:
            for _ in db.execute(sql, params):
                pass
        return db.total_changes - before


class _Guard:
    """SQLite's two callbacks. They can only say no, so the reason is kept here."""

    def __init__(self, database: Database) -> None:
        self._kept_tables = PRIVATE_TABLES if database.shared else ()
        self._steps = 0
        self.refusal: str | None = None

    def authorize(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        match action:
            case sqlite3.SQLITE_ATTACH | sqlite3.SQLITE_DETACH:
                self.refusal = "ATTACH, DETACH and VACUUM are not allowed"
            case sqlite3.SQLITE_TRANSACTION | sqlite3.SQLITE_SAVEPOINT:
                self.refusal = "each call is its own transaction"
            case sqlite3.SQLITE_PRAGMA if str(first).lower() not in _PRAGMAS:
                self.refusal = f"PRAGMA {first} is not allowed"
            case sqlite3.SQLITE_FUNCTION if second in _FUNCTIONS_REFUSED:
                self.refusal = f"{second}() is not allowed"
            case sqlite3.SQLITE_DROP_TABLE if first in self._kept_tables:
                self.refusal = f"the table {first} cannot be dropped"
            case sqlite3.SQLITE_ALTER_TABLE if second in self._kept_tables:
                self.refusal = f"the table {second} cannot be altered"
            case _:
                return sqlite3.SQLITE_OK
        return sqlite3.SQLITE_DENY

    def over_budget(self) -> bool:
        self._steps += STEPS_PER_CHECK
        if self._steps > MAX_STEPS:
            self.refusal = f"the statement spent its work budget of {MAX_STEPS:,} steps"
        return self._steps > MAX_STEPS


@contextmanager
def _guarded(database: Database, *, writable: bool) -> Iterator[sqlite3.Connection]:
    db, guard = _connect(database), _Guard(database)
    db.execute(f"PRAGMA query_only = {not writable}")
    db.execute("BEGIN")
    try:
        with db:
            db.set_authorizer(guard.authorize)
            db.set_progress_handler(guard.over_budget, STEPS_PER_CHECK)
            try:
                yield db
            finally:
                db.set_authorizer(None)
                db.set_progress_handler(None, 0)
    except (sqlite3.Error, MemoryError, OverflowError) as error:
        raise ToolError(guard.refusal or _describe(error, writable)) from None


def _describe(error: Exception, writable: bool) -> str:
    if isinstance(error, MemoryError):
        return f"the statement needs more than {MAX_HEAP_BYTES >> 20} MB of memory"
    match getattr(error, "sqlite_errorcode", None):
        case sqlite3.SQLITE_READONLY if writable:
            return "documents and pages are read-only: write to a table of your own"
        case sqlite3.SQLITE_READONLY:
            return "sql_query only reads: use sql_write"
        case sqlite3.SQLITE_FULL:
            return f"the database has reached its limit of {MAX_DATABASE_BYTES >> 20} MB"
    return str(error)


@cache
def _connect(database: Database) -> sqlite3.Connection:
    db = sqlite3.connect(
        database.path.as_uri(), uri=True, isolation_level=None, timeout=BUSY_SECONDS
    )
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RESULT_CHARACTERS)
    db.executescript(f"""
        PRAGMA hard_heap_limit = {MAX_HEAP_BYTES};
        PRAGMA page_size = {PAGE_BYTES};
        PRAGMA max_page_count = {MAX_DATABASE_BYTES // PAGE_BYTES};
        PRAGMA temp_store = MEMORY;
        PRAGMA synchronous = OFF;
    """)
    if database.shared is not None:
        db.execute("ATTACH ? AS corpus", (read_only_uri(database.shared),))
        _copy_private_tables(db)
    return db


def _copy_private_tables(db: sqlite3.Connection) -> None:
    """A bare name is looked up in `main` first, so these copies hide the shared tables."""
    if db.execute("SELECT 1 FROM main.sqlite_schema").fetchone():
        return
    with db:
        db.execute("BEGIN")
        for table in PRIVATE_TABLES:
            definition = db.execute("SELECT sql FROM corpus.sqlite_schema WHERE name = ?", (table,))
            db.execute(definition.fetchone()[0])
            db.execute(f"INSERT INTO main.{table} SELECT * FROM corpus.{table}")
