"""Where prepared values are kept: in memory, and in a folder that processes share.

The folder is only a cache. A value that is missing or damaged reads as absent, and one that cannot
be written is dropped. Each is a file, named by a digest of all that it was made from.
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
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import sqlglot

from sql_env.server.blocking import fork_safe_lock, may_block, stop_if_abandoned
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import Changes, Result, Row
from sql_env.server.engines.schema import Column, ForeignKey, Table
from sql_env.server.files import raise_if_interrupt
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.expected import Expected, Ties

logger = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")

# Measured sizes of Python objects, with the canonical forms that grading keeps beside them.
ENTRY_BYTES = 3000
_CELL_BYTES = 150

_BLOCK_BYTES = 4096
_BRIEF_BYTES = 200_000
_KEPT_SHARE = 0.8
_FRESH_SECONDS = 600
_CLAIM_SECONDS = 60
_POLL_SECONDS = 0.01
_OUR_FILE = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32}\.draft)?")
_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        Table,
        Column,
        ForeignKey,
        Result,
        Changes,
        Expected,
        ExpectedChanges,
        Ties,
        Budget,
    )
}
"""The only classes that a stored value may hold, beside numbers, text, bytes and containers."""

_lock = fork_safe_lock()
_claims: dict[Path, int] = {}


class Memory:
    """A cache that several functions share. The value that was used longest ago goes first."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        # A step asks about ten times, and a hit in cachetools costs several times as much.
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def memoize(
        self, make: Callable[[K], V], key: Callable[[K], Hashable], size: Callable[[K, V], int]
    ) -> Callable[[K], V]:
        """Put `make` behind this cache. No other function of it may have the same keys."""
        kept = self._kept
        latest: tuple[Hashable, Any] = object(), None

        def get(of: K) -> V:
            nonlocal latest
            name, (latest_name, value) = key(of), latest
            if name == latest_name:  # A step asks for one value again and again.
                return value
            with _lock:
                if found := kept.get(name):
                    kept.move_to_end(name)
            value = found[0] if found else self._keep(name, made := make(of), size(of, made))
            latest = name, value
            return value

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


class Entry(NamedTuple):
    """A value that has just been made, packed."""

    packed: bytes
    lasts: bool
    """Making it again would give the same. It might not if a query ran out of time."""


def pack(value: object) -> bytes:
    """Turn a value into the bytes that a store or a pipe carries."""
    file = io.BytesIO()
    _Packer(file, protocol=5).dump(value)
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    """Read what `pack` wrote. Other bytes raise UnpicklingError, and can run no code."""
    return _Unpacker(io.BytesIO(packed)).load()


def _record(name: str, *values: object) -> object:
    return _RECORDS[name](*values)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_dataclass(value):
            return NotImplemented
        # A field that is not compared, such as a column's SQLAlchemy type, is not kept either.
        values = (getattr(value, f.name) if f.compare else None for f in fields(value))
        return _record, (type(value).__name__, *values)


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _record.__name__):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return _record


@dataclass(frozen=True, slots=True)
class Store:
    """Values by name, which is 32 hexadecimal digits. Past `capacity` bytes, the stalest go."""

    folder: Path
    capacity: int

    def read(self, name: str) -> Any:
        """Return the value of this name, or None if there is none."""
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size > _BRIEF_BYTES:
                    may_block()
                content = file.readall()
                if time.time() - status.st_mtime > _FRESH_SECONDS and os.access(file.name, os.W_OK):
                    os.utime(file.fileno())  # It is now the last to be dropped.
        except OSError as error:
            raise_if_interrupt(error)
            return None
        if content[:4] != _checksum(name, content[4:]):
            return None
        try:
            return unpack(content[4:])
        except (pickle.UnpicklingError, EOFError):
            return None

    def read_or_make(self, name: str, make: Callable[[], Entry]) -> tuple[Any, bool]:
        """Return a value and whether it lasts. Of processes that want it together, one makes it."""
        with self.claim(name):
            if (value := self.read(name)) is not None:
                return value, True
            packed, lasts = make()
            if lasts:
                self._write(name, packed)
            return unpack(packed), lasts

    def write(self, name: str, value: object) -> bool:
        """Keep a value if there is room for it, and say whether there was."""
        return self._write(name, pack(value))

    def _write(self, name: str, body: bytes) -> bool:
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
            raise_if_interrupt(error)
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
                    raise_if_interrupt(error)
                    if error.errno != errno.EAGAIN:
                        break
                    stop_if_abandoned()
                    time.sleep(_POLL_SECONDS)
                else:
                    held.callback(fcntl.lockf, claims, fcntl.LOCK_UN, 1, place)
                    break
            yield

    def size(self) -> int:
        """Count the bytes of disk that the store takes."""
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
        """List each file's last use, blocks and path. A killed writer's draft is listed too."""
        for path in self.folder.glob("??/*"):
            if _OUR_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield status.st_mtime_ns, _blocks(status.st_size), str(path)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _checksum(name: str, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(name.encode())).to_bytes(4)


def _claims_file(folder: Path) -> int:
    """Open the file of claims for good: closing it would end all of the process's locks on it."""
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


def _makers_version() -> str:
    """Digest the code that makes entries, so that a change to it outdates them all."""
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
    """Name an entry by all that it was made from."""
    return hashlib.sha256(ascii((VERSION, *map(_ordered, made_from))).encode()).hexdigest()[:32]


def _ordered(value: Any) -> object:
    """Sort the sets in a value, since their order differs between processes."""
    if is_dataclass(value):
        return [_ordered(getattr(value, field.name)) for field in fields(value)]
    return sorted(value) if isinstance(value, frozenset) else value
