"""What is prepared for a task, kept in memory and in a folder that processes share.

A value that is missing or damaged reads as absent, and one that cannot be written is dropped.
Each is a file, named by a digest of all that it was made from, and renamed into place when whole.
"""

import errno
import fcntl
import hashlib
import io
import logging
import os
import pickle
import re
import sys
import time
import uuid
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import sqlglot

from sql_env.server.blocking import fork_safe_lock, may_block, stop_if_abandoned
from sql_env.server.engines.contract import Database
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.engines.schema import Column, ForeignKey, Table
from sql_env.server.grading.compare.expected import Expected, Ties
from sql_env.server.grading.hidden.search import Variant

K = TypeVar("K")
V = TypeVar("V")

# Measured sizes of Python objects, with the canonical forms that grading keeps beside them.
ENTRY_BYTES = 3000
_CELL_BYTES = 150

_lock = fork_safe_lock()


class Memory:
    """A cache that several functions share. The value that was used longest ago goes first."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        # A step asks about ten times, and a hit in cachetools costs several times as much.
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def memoize(
        self, make: Callable[[K], V], key: Callable[[K], Hashable], size: Callable[[V], int]
    ) -> Callable[[K], V]:
        """`make`, behind this cache. No other function of the cache may have the same keys."""
        kept = self._kept

        def get(of: K) -> V:
            name = key(of)
            with _lock:
                if found := kept.get(name):
                    kept.move_to_end(name)
                    return found[0]
            value = make(of)
            return self._keep(name, value, size(value))

        return get

    def _keep(self, name: Hashable, value: V, size: int) -> V:
        made = value, size
        with _lock:
            if (found := self._kept.setdefault(name, made)) is made:
                self._used += size
            # A value larger than the cache is still kept, alone: making it again would be worse.
            while self._used > self._capacity and len(self._kept) > 1:
                self._used -= self._kept.popitem(last=False)[1][1]
        return found[0]


def text_size(rows: Sequence[Row]) -> int:
    return sum(len(cell) for row in rows for cell in row if isinstance(cell, (str, bytes)))


def rows_size(rows: Sequence[Row]) -> int:
    return _CELL_BYTES * sum(map(len, rows)) + text_size(rows)


logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4096
_BRIEF_BYTES = 200_000
_KEPT_SHARE = 0.8
_FRESH_SECONDS = 600
_CLAIM_SECONDS = 60
_POLL_SECONDS = 0.01
_OUR_FILE = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32}\.draft)?")


class _PlainReader(pickle.Unpickler):
    """Reads numbers, text, bytes and containers. It can call nothing, and make no other object."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


@dataclass(frozen=True, slots=True)
class Store:
    """Values by name, which is 32 hexadecimal digits. Past `capacity` bytes, the stalest go."""

    folder: Path
    capacity: int

    def read(self, name: str) -> Any:
        """None if there is no such value."""
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size > _BRIEF_BYTES:
                    may_block()
                content = file.readall()
                if time.time() - status.st_mtime > _FRESH_SECONDS and os.access(file.name, os.W_OK):
                    os.utime(file.fileno())  # It is now the last to be dropped.
        except OSError as error:
            _raise_if_interrupt(error)
            return None
        if content[:4] != _checksum(name, content[4:]):
            return None
        try:
            return _PlainReader(io.BytesIO(content[4:])).load()
        except (pickle.UnpicklingError, EOFError):
            return None

    def write(self, name: str, value: object) -> bool:
        """Whether the value was kept."""
        body = pickle.dumps(value, protocol=5)
        if len(body) > self.capacity * (1 - _KEPT_SHARE):
            return False
        path = Path(self._path(name))
        draft = path.with_name(f"{name}.{uuid.uuid4().hex}.draft")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            blocks = _blocks(4 + len(body))
            if self._count(blocks) * _BLOCK_BYTES > self.capacity:
                self._make_room(blocks)
            draft.write_bytes(_checksum(name, body) + body)
            draft.replace(path)
        except OSError as error:
            _raise_if_interrupt(error)
            with suppress(OSError):
                draft.unlink()
            _warn_once(self.folder, error.strerror)
            return False
        return True

    @contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """Wait while another process makes this value. A claim ends when its process does.

        It only saves work, so one that cannot be had, or is held too long, is done without.
        """
        place, deadline = int(name[:15], 16), time.monotonic() + _CLAIM_SECONDS
        with ExitStack() as held:
            while time.monotonic() < deadline:
                try:
                    claims = _claims_file(self.folder)
                    fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                except OSError as error:
                    _raise_if_interrupt(error)
                    if error.errno != errno.EAGAIN:
                        break
                    stop_if_abandoned()
                    time.sleep(_POLL_SECONDS)
                else:
                    held.callback(fcntl.lockf, claims, fcntl.LOCK_UN, 1, place)
                    break
            yield

    def size(self) -> int:
        """The bytes of disk that it takes."""
        return _BLOCK_BYTES * sum(blocks for _, blocks, _ in self._files())

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name[:2]}/{name}"

    def _count(self, blocks: int) -> int:
        """Add to the blocks in use. The tally has a byte for each, so adding needs no lock."""
        with open(self.folder / "tally", "ab", buffering=0) as tally:
            tally.write(bytes(blocks))
            return tally.tell()

    def _make_room(self, blocks: int) -> None:
        files = sorted(self._files())
        used = blocks + sum(own for _, own, _ in files)
        for _, own, path in files:
            if used * _BLOCK_BYTES <= self.capacity * _KEPT_SHARE:
                break
            Path(path).unlink(missing_ok=True)
            used -= own
        os.truncate(self.folder / "tally", used)

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """When each was last used, its blocks and its path. A killed writer's draft is one too."""
        for path in self.folder.glob("??/*"):
            if _OUR_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield status.st_mtime_ns, _blocks(status.st_size), str(path)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _checksum(name: str, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(name.encode())).to_bytes(4)


def _raise_if_interrupt(error: OSError) -> None:
    """A signal handler's TimeoutError is an OSError too, but has no number from the system."""
    if error.errno is None:
        raise error


_claims: dict[Path, int] = {}


def _claims_file(folder: Path) -> int:
    """It stays open, since closing a file ends all of the process's locks on it."""
    if folder not in _claims:
        folder.mkdir(parents=True, exist_ok=True)
        _claims.setdefault(folder, os.open(folder / "claims", os.O_RDWR | os.O_CREAT, 0o666))
    return _claims[folder]


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logger.warning(
        "Prepared tasks cannot be kept in %s (%s), so each process prepares its own. "
        "SQL_ENV_CACHE names another folder",
        folder,
        cause,
    )


Plain = Any
"""Numbers, text, bytes and None, in tuples, lists and dicts."""


class Entry(NamedTuple):
    """A value that has just been made."""

    value: Plain
    lasts: bool
    """Making it again would give the same. It might not if a query ran out of time."""


@dataclass(frozen=True, slots=True)
class AnswerKey:
    """The gold's result on the real database."""

    expected: Expected
    budget: Budget
    is_random: bool
    """The gold calls a random function."""


def _makers_version() -> str:
    """A change to the code that makes entries outdates them all, with no number to forget."""
    server = Path(__file__).parents[2]
    patterns = ("grading/**/*.py", "engines/**/*.py", "engines/**/*.sql", "files.py")
    sources = sorted(path for pattern in patterns for path in server.glob(pattern))
    digest = hashlib.sha256(f"{sys.version_info[:2]} {sqlglot.__version__}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Read on import, so that it describes the code that runs even if the files are then upgraded.
VERSION = _makers_version()


def name_of(*made_from: object) -> str:
    return hashlib.sha256(ascii((VERSION, made_from)).encode()).hexdigest()[:32]


def stored_or_made(store: Store | None, name: str, make: Callable[[], Entry]) -> Entry:
    """Of processes that want the same entry, one makes it and the others then find it."""
    if store is None:
        return make()
    with store.claim(name):
        if (value := store.read(name)) is not None:
            return Entry(value, lasts=True)
        entry = make()
        if entry.lasts:
            store.write(name, entry.value)
        return entry


def plain_schema(tables: Sequence[Table]) -> Plain:
    return [
        _fields(
            table,
            columns=[_fields(column, reflected_type=None) for column in table.columns],
            foreign_keys=list(map(_fields, table.foreign_keys)),
        )
        for table in tables
    ]


def schema_from(plain: Plain) -> tuple[Table, ...]:
    return tuple(
        _restored(
            Table,
            table,
            columns=tuple(Column(**column) for column in table["columns"]),
            foreign_keys=tuple(ForeignKey(**key) for key in table["foreign_keys"]),
        )
        for table in plain
    )


def plain_key(key: AnswerKey | QueryError) -> Plain:
    if isinstance(key, QueryError):
        return {"failure": (key.kind, key.message)}
    return _fields(key, expected=_plain_expected(key.expected), budget=_fields(key.budget))


def key_from(plain: Plain) -> AnswerKey | QueryError:
    if "failure" in plain:
        return QueryError(*plain["failure"])
    expected, budget = _expected_from(plain["expected"]), Budget(**plain["budget"])
    return _restored(AnswerKey, plain, expected=expected, budget=budget)


def plain_variants(variants: Sequence[Variant]) -> Plain:
    return [
        _fields(one, database=one.database.source, expected=_plain_expected(one.expected))
        for one in variants
    ]


def variants_from(plain: Plain, real: Database) -> tuple[Variant, ...]:
    return tuple(
        _restored(
            Variant,
            one,
            database=real.open_snapshot(one["database"]),
            expected=_expected_from(one["expected"]),
        )
        for one in plain
    )


def _plain_expected(expected: Expected) -> Plain:
    return _fields(
        expected,
        gold=_fields(expected.gold),
        ties=expected.ties and _fields(expected.ties),
        readings=list(map(_fields, expected.readings)),
    )


def _expected_from(plain: Plain) -> Expected:
    return _restored(
        Expected,
        plain,
        gold=Result(**plain["gold"]),
        ties=plain["ties"] and Ties(**plain["ties"]),
        readings=tuple(Result(**reading) for reading in plain["readings"]),
    )


def _fields(value: Any, **nested: Plain) -> dict[str, Plain]:
    """A dataclass's fields. `nested` stands in for those that are not plain."""
    return {field.name: getattr(value, field.name) for field in fields(value)} | nested


def _restored(kind: type, plain: dict[str, Plain], **nested: object) -> Any:
    return kind(**plain | nested)
