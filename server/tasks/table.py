"""Keeps a task file's tasks in a SQLite table: in memory, or for a large file in the cache.

Each task is a row of JSON with a checksum, read when it is asked for. One more row holds a summary
by which tasks are found and filtered, and that stays in memory at 17 bytes a task. A table in the
cache is called an index. One that is missing, stale or damaged is made again.

If the cache cannot be written, each process makes its own index in the temporary folder.
"""

import hashlib
import io
import json
import logging
import os
import unicodedata
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, partial
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from pydantic_core import from_json, to_json

from sql_env.errors import DataError
from sql_env.server import files
from sql_env.server.blocking import fork_safe_lock
from sql_env.server.engines import lexer
from sql_env.server.engines.sqlite.bookkeeping import (
    BookkeepingError,
    Connection,
    open_bookkeeping,
    open_draft,
    open_immutable,
)
from sql_env.server.files import cache_folder, stamp
from sql_env.server.tasks.formats import TaskFile
from sql_env.server.tasks.records import Record, error_at, place, read_records
from sql_env.vocabulary import DIFFICULTIES, TASK_KINDS, Difficulty

logger = logging.getLogger(__name__)

LARGE_FILE_BYTES = 32 * 2**20
# Reading Spider again would take each of a trainer's workers as long as importing this package.
_INDEXED_PUBLISHED_BYTES = 2**18

# A draft that fails is thrown away, so it needs no journal.
_CREATE = """PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE tasks (position INTEGER PRIMARY KEY, checksum INTEGER, content BLOB)"""
_SUMMARY_POSITION = -1
_POSITIONS = 2**32
_TITLES = """SELECT position, concat(json ->> 1, ' ', json ->> '$[2].question') AS title
FROM (SELECT position, CAST(content AS TEXT) AS json FROM tasks) WHERE position >= ?"""
# A large file's titles are indexed by their trigrams, which find any part of a word. Two spaces
# follow each title, so that a shorter part is always the start of some trigram.
_INDEX_TITLES = f"""CREATE VIRTUAL TABLE trigrams
USING fts5(title, tokenize='trigram case_sensitive 1', content='', detail=none, columnsize=0);
INSERT INTO trigrams (trigrams, rank) VALUES ('hashsize', 16000000);
INSERT INTO trigrams (rowid, title) SELECT position, padded(title) FROM ({_TITLES});
CREATE VIRTUAL TABLE vocabulary USING fts5vocab(trigrams, row);
CREATE TABLE terms (term TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO terms SELECT term FROM vocabulary"""
_TERMS = "SELECT term FROM terms WHERE term BETWEEN ?1 AND ?1 || char(0x10FFFF, 0x10FFFF) LIMIT ?2"
_MOST_TERMS = 200  # A part that starts more trigrams is too common to narrow a search.
_INDEXED_TITLES = f"""{_TITLES} AND position IN
(SELECT rowid FROM trigrams WHERE rowid >= ?1 AND trigrams MATCH ?3 ORDER BY rowid LIMIT ?2)"""
_PLAIN = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u02bc\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2010\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys(["\u00ad", "\u200b", "\ufeff", *map(chr, range(0x300, 0x370))], "")
)
# A damaged file can make SQLite give any error, or text that is not UTF-8.
_DAMAGE = (BookkeepingError, UnicodeError)

_reading = fork_safe_lock()  # A child inherits the connections, so none may be in use at a fork.
_T = TypeVar("_T")


class DatabaseName(NamedTuple):
    """A database as a task names it."""

    name: str
    """Empty if each task holds its own database, as `db_sql`."""
    collection: str | None
    """The public set that it is from, in a file that mixes several."""
    engine: str | None = None
    """The engine's dialect, or None for the default one."""
    version: int = 1
    """The format version of its tasks, if they name an engine."""


class Row(NamedTuple):
    """A task as it is stored."""

    line: int
    id: str
    """The id without its split."""
    database: DatabaseName | str
    """The database, or the reason why the task cannot be graded."""
    difficulty: Difficulty
    fields: dict[str, Any]
    """The other attributes, by their names in `Task`."""
    has_unproven_alternatives: bool = False
    """Whether only the database can tell if its alternatives are queries."""


class Summary:
    """The columns by which a table's tasks are found and filtered.

    Ids are looked up here and not in an SQL index, where damage would pass for a missing id.
    """

    def __init__(self, content: bytes) -> None:
        file = io.BytesIO(content)
        sizes, first_lines, kinds, ungraded = json.loads(file.readline())
        columns = [array(code, file.read(size)) for code, size in sizes]
        self.database_codes = columns[0]
        """For each task, its position in `databases`, or `~n` if it is skipped for cause `n`."""
        self.difficulty_codes = columns[1]
        """For each task, its difficulty's position in DIFFICULTIES."""
        self.unproven = columns[2]
        """The positions of the rows that have unproven alternatives."""
        self._id_keys = columns[3]
        self.by_database = columns[4:]
        """The positions of each database's tasks."""
        self.databases = {DatabaseName(*name): int(line) for name, line in first_lines}
        """Each database, with the line that first names it."""
        self.kinds = tuple(kind for kind in TASK_KINDS if kind in kinds)
        self.ungraded: dict[str, int] = ungraded
        """How many tasks cannot be graded, by the cause."""

    def candidates(self, task_id: str) -> list[int]:
        """List the few positions at which an id may be."""
        keys, least = self._id_keys, _id_key(task_id, 0)
        found = keys[bisect_left(keys, least) : bisect_left(keys, least + _POSITIONS)]
        return [key % _POSITIONS for key in found]

    def possible_repeats(self) -> list[int]:
        """List the positions whose id may also be another's, in order."""
        pairs = [(a, b) for a, b in pairwise(self._id_keys) if a // _POSITIONS == b // _POSITIONS]
        return sorted({key % _POSITIONS for pair in pairs for key in pair})


class TaskTable:
    """A task file's tasks as they were when it was opened. Threads and forks may share one.

    Raises a DataError that names the line at fault.
    """

    def __init__(self, file: TaskFile, read_rows: Callable[[TaskFile], Iterable[Row]]) -> None:
        self._file, self._read_rows = file, read_rows
        self._path, self._stamp = file.path, stamp(file.path)
        size = self._stamp.size if self._stamp else -1
        self._is_large = size >= LARGE_FILE_BYTES
        if self._is_large or (file.is_published and size >= _INDEXED_PUBLISHED_BYTES):
            # The name begins with the file's path, and ends with all else that decides the content.
            self._prefix = _digest(os.path.realpath(file.path))
            version = _digest((self._stamp, *map(stamp, file.companions), _readers_source()))
            self._index = cache_folder() / "tasks" / f"{self._prefix}-{version}.index"
            self.summary = self._open_index(_summary)
        else:
            self.summary = self._read_into_memory()

    def row(self, position: int) -> tuple[int, str, dict[str, Any]]:
        """Return a row's line, id and fields."""
        return self._read(lambda connection: _row(connection, position))

    def titles(self, first: int, count: int, words: Iterable[str]) -> list[tuple[int, str]]:
        """List up to `count` positions from `first` on, each with its id and first question.

        Those that lack one of the `words`, which are `folded`, may be passed over.
        """
        parts = {word[at : at + 3] for word in words for at in range(max(len(word) - 2, 1))}
        indexed = parts - {""} if self._is_large else set()
        return self._read(lambda connection: _titles(connection, first, count, indexed))

    def records(self, positions: Collection[int]) -> Iterator[tuple[int, Record]]:
        """Read some records from the file again. Raises DataError if it has changed."""
        self._require_unchanged()
        for position, record in enumerate(islice(read_records(self._path), max(positions) + 1)):
            if position in positions:
                self._require_unchanged()
                yield position, record
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if stamp(self._path) != self._stamp:
            raise DataError(f"{self._path} has changed since it was loaded. Load it again")

    def _read(self, read: Callable[[Connection], _T]) -> _T:
        """Read from the table, and make the index again if it is damaged."""
        with suppress(*_DAMAGE):
            return read(self._connection)
        if stamp(self._path) != self._stamp:
            raise DataError(f"{self._path} has changed, and its index is damaged. Load it again")
        return self._open_index(read)

    def _open_index(self, read: Callable[[Connection], _T]) -> _T:
        """Connect to an index on which `read` succeeds, making one if need be."""
        with suppress(*_DAMAGE):
            return self._connect(self._index, read)
        from filelock import FileLock

        try:
            self._index.parent.mkdir(parents=True, exist_ok=True)
            # Workers that start together wait for the first, and then find its index.
            with FileLock(self._index.with_name(f"{self._prefix}.lock")):
                with suppress(*_DAMAGE):
                    return self._connect(self._index, read)
                for earlier in self._index.parent.glob(f"{self._prefix}-*"):  # Drafts too.
                    earlier.unlink()
                return self._connect(self._write(self._index), read)
        except (OSError, BookkeepingError, NotImplementedError) as error:  # The last: no locks.
            if not self._is_large:
                self._read_into_memory()
                return read(self._connection)
            logger.warning("No index of %s can be kept in the cache: %s", self._path, error)
        try:
            with TemporaryDirectory() as folder:
                return self._connect(self._write(Path(folder, "tasks.index")), read)
        except (OSError, BookkeepingError) as error:
            raise DataError(
                f"{self._path} is too large to hold in memory, and no index of it can be written: "
                f"{getattr(error, 'strerror', error)}. Set SQL_ENV_CACHE to a folder with room"
            ) from error

    def _read_into_memory(self) -> Summary:
        summary = self._fill(connection := open_bookkeeping(None))
        self._connection = connection
        return summary

    def _connect(self, index: Path, read: Callable[[Connection], _T]) -> _T:
        connection = open_immutable(index)
        result = read(connection)
        self._connection = connection
        return result

    def _write(self, index: Path) -> Path:
        if self._is_large:
            logger.warning("Indexing %s. For millions of tasks this takes minutes", self._path)
        draft = index.with_suffix(".draft")
        try:
            with closing(open_draft(draft)) as connection:
                self._fill(connection)
                if self._is_large:
                    connection.create_scalar_function("padded", _padded)
                    connection.execute(_INDEX_TITLES, [0])
            return draft.replace(index)
        finally:
            draft.unlink(missing_ok=True)

    def _fill(self, connection: Connection) -> Summary:
        """Store the file's tasks, and refuse an id that is repeated."""
        contents = _contents(self._read_rows(self._file))
        connection.execute(_CREATE).fetchall()
        with connection:
            connection.executemany(
                "INSERT INTO tasks VALUES (?, ?, ?)",
                ((position, _checksum(position, each), each) for position, each in contents),
            )
        summary, lines = _summary(connection), dict[str, int]()
        for position in summary.possible_repeats():
            line, task_id, _ = _row(connection, position)
            if task_id in lines:
                first = place(self._path, lines[task_id])
                note = ". A task with no id takes its position from 0" * task_id.isdigit()
                cause = f"the id {self._file.split}/{task_id} is already used on {first}{note}"
                raise error_at(self._path, line, cause)
            lines[task_id] = line
        return summary


def _contents(rows: Iterable[Row]) -> Iterator[tuple[int, bytes]]:
    """Yield each row's position and JSON, and last of all what `Summary` reads."""
    databases, difficulties, unproven, id_keys = array("i"), array("B"), array("i"), array("Q")
    by_database: dict[int, array] = defaultdict(partial(array, "i"))
    codes: dict[DatabaseName, int] = {}
    causes: dict[str, int] = {}
    first_lines, kinds, ungraded = [], set(), Counter[str]()
    for position, row in enumerate(rows):
        yield position, to_json((row.line, row.id, row.fields))
        id_keys.append(_id_key(row.id, position))
        difficulties.append(DIFFICULTIES.index(row.difficulty))
        if isinstance(row.database, str):
            databases.append(causes.setdefault(row.database, ~len(causes)))
            ungraded[row.database] += 1
            continue
        kinds.add(row.fields.get("kind", "question"))
        if row.has_unproven_alternatives:
            unproven.append(position)
        if row.database not in codes:
            codes[row.database] = len(codes)
            first_lines.append((row.database, row.line))
        databases.append(code := codes[row.database])
        by_database[code].append(position)

    columns = databases, difficulties, unproven, array("Q", sorted(id_keys)), *by_database.values()
    sizes = [(column.typecode, column.itemsize * len(column)) for column in columns]
    header = json.dumps([sizes, first_lines, sorted(kinds), ungraded]).encode()
    yield _SUMMARY_POSITION, b"".join([header, b"\n", *columns])


def folded(text: str) -> str:
    """Drop what a search passes over: case, accents, and the shape of quotes and dashes."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKD", text.replace("\u00b4", "'")).casefold().translate(_PLAIN)


def _padded(*title: object) -> str:
    return folded(str(*title)).replace("\0", " ") + "  "


def _summary(connection: Connection) -> Summary:
    return Summary(_content(connection, _SUMMARY_POSITION))


def _row(connection: Connection, position: int) -> tuple[int, str, dict[str, Any]]:
    line, task_id, fields = from_json(_content(connection, position))
    return line, task_id, fields


def _titles(connection: Connection, first: int, count: int, parts: set[str]) -> list[Any]:
    """List titles that may hold each of the `parts`, which have up to three characters."""
    conditions = []
    for part in filter(str.isprintable, parts):
        terms = [lexer.quote(term) for (term,) in _select(connection, _TERMS, part, _MOST_TERMS)]
        if not terms:
            return []
        if len(terms) < _MOST_TERMS:
            conditions.append(f"({' OR '.join(terms)})")
    if conditions:
        return _select(connection, _INDEXED_TITLES, first, count, " AND ".join(conditions))
    return _select(connection, f"{_TITLES} LIMIT ?", first, count)


def _content(connection: Connection, position: int) -> bytes:
    match _select(connection, "SELECT checksum, content FROM tasks WHERE position = ?", position):
        case [(checksum, bytes(content))] if checksum == _checksum(position, content):
            return content
    raise BookkeepingError(f"row {position} is not as it was written")


def _select(connection: Connection, sql: str, *parameters: int | str) -> list[Any]:
    with _reading:
        return connection.execute(sql, parameters).fetchall()


def _checksum(position: int, content: bytes) -> int:
    """Start from the position, and never from 0, so that neither another row nor zeros pass."""
    return crc32(content, position - _SUMMARY_POSITION + 1)


def _id_key(task_id: str, position: int) -> int:
    """Join an id's hash to its position, so that sorted keys lead from the one to the other."""
    return crc32(task_id.encode(errors="replace")) * _POSITIONS + position


@cache
def _readers_source() -> str:
    """Digest the readers' code, so that a change to any of them outdates every index."""
    own = sorted(Path(__file__).parent.glob("*.py"))
    readers = [*own, Path(files.__file__), Path(lexer.__file__)]
    return _digest([path.read_bytes() for path in readers])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
