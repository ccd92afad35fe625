"""A task file's tasks, packed so that millions of them need little memory.

Each task is a row of JSON, read when it is asked for. What finds and filters tasks stays in memory,
at 21 bytes a task. The rows come first, then a footer with those columns, then the footer's place.
"""

import io
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import numpy as np
from pydantic_core import from_json, to_json

from sql_env.vocabulary import DIFFICULTIES, TASK_KINDS, Difficulty

_PLACE_BYTES = 8
_CHECKSUM_BYTES = 4

Read = Callable[[int, int], bytes]
"""Gives so many bytes, from an offset."""


class DamagedTableError(Exception):
    """The bytes are not those that were written."""


class DatabaseName(NamedTuple):
    """A database as a task names it."""

    name: str
    collection: str | None
    """The public set that it is from, in a file that mixes several."""
    engine: str | None = None
    """Unless it is the default one."""
    version: int = 1
    """That of its tasks' format, if they name an engine."""


class Row(NamedTuple):
    """A task as it is packed."""

    line: int
    id: str
    """Without its split."""
    database: DatabaseName | str
    """For a task that cannot be graded, the cause."""
    difficulty: Difficulty
    fields: dict[str, Any]
    """Its other attributes, by their names in `Task`."""
    has_unproven_alternatives: bool = False
    """Whether only the database can tell if its alternatives are queries."""


def write_table(rows: Iterable[Row], file: BinaryIO) -> None:
    starts, hashes, databases, difficulties = array("q", [0]), array("I"), array("i"), array("B")
    codes: dict[DatabaseName, int] = {}
    causes: dict[str, int] = {}
    first_lines, kinds, unproven = [], set(), array("i")
    for row in rows:
        starts.append(starts[-1] + file.write(_sealed(to_json((row.line, row.id, row.fields)))))
        hashes.append(_hash(row.id))
        difficulties.append(DIFFICULTIES.index(row.difficulty))
        if isinstance(row.database, str):
            databases.append(causes.setdefault(row.database, ~len(causes)))
            continue
        kinds.add(row.fields.get("kind", "question"))
        if row.has_unproven_alternatives:
            unproven.append(len(databases))
        if row.database not in codes:
            codes[row.database] = len(codes)
            first_lines.append(row.line)
        databases.append(codes[row.database])

    by_hash = np.argsort(hashes, kind="stable").astype(np.int32)
    footer = io.BytesIO()
    for column in (starts, databases, difficulties, np.asarray(hashes)[by_hash], by_hash, unproven):
        np.save(footer, column)
    footer.write(json.dumps([list(codes), first_lines, sorted(kinds), list(causes)]).encode())
    file.write(_sealed(footer.getvalue()) + _sealed(starts[-1].to_bytes(_PLACE_BYTES)))
    file.flush()


class TaskTable:
    """What `write_table` wrote. Raises DamagedTableError on meeting anything else."""

    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        end = max(size - _CHECKSUM_BYTES - _PLACE_BYTES, 0)
        start = int.from_bytes(_unsealed(read(size - end, end)))
        footer = io.BytesIO(_unsealed(read(max(end - start, 0), start)))
        self._starts = np.load(footer)
        self.database_codes = np.load(footer)
        """For each task, its position in `databases`, or `~n` if it is skipped for `causes[n]`."""
        self.difficulty_codes = np.load(footer)
        """For each task, its difficulty's position in DIFFICULTIES."""
        self._hashes, self._by_hash = np.load(footer), np.load(footer)
        self.unproven: list[int] = np.load(footer).tolist()
        """The positions of the rows that have unproven alternatives."""
        names, lines, kinds, causes = json.load(footer)
        self.causes: list[str] = causes
        """Why some tasks cannot be graded."""
        self.kinds = tuple(kind for kind in TASK_KINDS if kind in kinds)
        self.databases: dict[DatabaseName, int] = {
            DatabaseName(*name): line for name, line in zip(names, lines, strict=True)
        }
        """Each database, with the line that first names it."""

    def row(self, position: int) -> tuple[int, str, dict[str, Any]]:
        """A row's line, id and fields."""
        start, end = self._starts[position : position + 2].tolist()
        line, task_id, fields = from_json(_unsealed(self._read(end - start, start)))
        return line, task_id, fields

    def holding(self, first: int, end: int, pieces: Sequence[bytes]) -> list[int]:
        """The positions in a range whose packed row, in lower case, holds every piece."""
        starts = self._starts[first : end + 1]
        text = self._read(int(starts[-1] - starts[0]), int(starts[0])).lower()
        if not all(piece in text for piece in pieces):
            return []
        rows = list(enumerate(pairwise((starts - starts[0]).tolist()), first))
        for piece in pieces:
            rows = [(position, span) for position, span in rows if text.find(piece, *span) >= 0]
        return [position for position, _ in rows]

    def candidates(self, task_id: str) -> list[int]:
        """The few positions at which an id may be."""
        wanted = np.uint32(_hash(task_id))
        first, end = self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")
        return list(self._by_hash[first:end].tolist())

    def possible_repeats(self) -> Iterator[int]:
        """The positions whose id may also be another's, in order."""
        pairs = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
        return map(int, np.union1d(self._by_hash[pairs], self._by_hash[pairs + 1]))


def _hash(task_id: str) -> int:
    return crc32(task_id.encode(errors="replace"))


def _sealed(content: bytes) -> bytes:
    # The checksum starts from 1, so that a run of zeros does not pass for empty content.
    return crc32(content, 1).to_bytes(_CHECKSUM_BYTES) + content


def _unsealed(sealed: bytes) -> bytes:
    content = sealed[_CHECKSUM_BYTES:]
    if crc32(content, 1).to_bytes(_CHECKSUM_BYTES) != sealed[:_CHECKSUM_BYTES]:
        raise DamagedTableError
    return content
