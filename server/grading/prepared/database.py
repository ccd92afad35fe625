"""A database, opened once for every episode on it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

from sql_env.errors import DataError
from sql_env.server import blocking
from sql_env.server.engines import render
from sql_env.server.engines.contract import Database, Source, Version
from sql_env.server.engines.limits import DEFAULT_NOW, Limits, timeouts
from sql_env.server.engines.quoting import quote
from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.render import SchemaWriter
from sql_env.server.engines.result import Result
from sql_env.server.engines.schema import Table
from sql_env.server.files import stamp
from sql_env.server.grading.hidden.facts import Facts, gather_facts, sample_tables
from sql_env.server.grading.hidden.relations import TableRules, mine_rules
from sql_env.server.grading.prepared.cache import (
    Entry,
    Plain,
    Store,
    name_of,
    plain_schema,
    schema_from,
    stored_or_made,
    text_size,
)
from sql_env.server.processes import FOR_SERVING
from sql_env.server.tasks.descriptions import read_descriptions
from sql_env.server.tasks.task import DatabaseRef

_Make = Callable[..., Entry]

_OPEN_IN_A_PREPARER = 256
_SAMPLE_ROWS = 5
_MAX_KEPT_SAMPLE_BYTES = 10_000
_QUICKLY_HASHED_BYTES = 500_000
# Some file systems count time in steps this long, within which a write leaves a stamp as it was.
_STAMP_STEP_NS = 2_000_000_000


@dataclass(frozen=True, slots=True)
class _Content:
    """A location that, unlike a lambda, equals another with the same bytes."""

    image: bytes

    def __call__(self) -> bytes:
        return self.image


@dataclass(frozen=True, slots=True)
class DatabaseAddress:
    """An open database, as another process is told of it."""

    dialect: str
    source: Source
    version: Version
    limits: Limits
    now: datetime

    @classmethod
    def of(cls, ref: DatabaseRef, limits: Limits, now: datetime = DEFAULT_NOW) -> Self:
        source = ref.location.absolute() if isinstance(ref.location, Path) else ref.location()
        return cls(ref.engine.dialect, source, ref.version(), limits, now)

    def ref(self) -> DatabaseRef:
        location = self.source if isinstance(self.source, Path) else _Content(self.source)
        return DatabaseRef(str(hash(self.source)), location, engine=ENGINES[self.dialect])

    def check_unchanged(self) -> None:
        if isinstance(self.source, Path) and self.ref().version() != self.version:
            raise DataError(f"the database {self.source.name} has changed while it was in use")


class OpenDatabase:
    """A database with what every episode on it needs: its schema, as text too, and samples."""

    def __init__(
        self,
        ref: DatabaseRef,
        limits: Limits,
        store: Store | None = None,
        now: datetime = DEFAULT_NOW,
    ) -> None:
        self.address = DatabaseAddress.of(ref, limits, now)
        self.database = ref.engine.open(self.address.source, limits, now)
        self._store = store
        # These three change no result.
        deciding = astuple(replace(limits, max_shown_rows=0, max_shown_chars=0, sandboxes=0))
        self._identity = store and name_of(
            ref.engine.dialect, ref.engine.version, self._fingerprint(store), deciding, now
        )
        plain, self._is_certain = self.entry(("schema",), self._read_schema)
        self._schema = schema = schema_from(plain)
        descriptions = read_descriptions(ref.descriptions, schema) if ref.descriptions else {}
        tables = [_described(table, descriptions) for table in schema] if descriptions else schema
        self.tables = {table.name: table for table in tables}
        self.views = {table.name.lower(): table.view_sql for table in tables if table.view_sql}
        writer = SchemaWriter(ref.engine)
        self.schema_text = writer.overview(tables)
        self.table_names_text = writer.names(self.tables)
        self.table_texts = {table.name: writer.details(table) for table in tables}
        self._samples: dict[str, tuple[Result, str]] = {}
        self._known: tuple[Facts, dict[str, TableRules]] | None = None

    def sample(self, table: str) -> tuple[Result, str]:
        """A table's first rows, and their text. Raises QueryError if they are past a limit."""
        if table in self._samples:
            return self._samples[table]
        result = self.database.run(f"SELECT * FROM {quote(table)} LIMIT {_SAMPLE_ROWS}")
        sample = result, render.result_text(result, self.database.limits)
        if text_size(result.rows) <= _MAX_KEPT_SAMPLE_BYTES:
            self._samples[table] = sample
        return sample

    @property
    def facts(self) -> Facts:
        return self.known()[0]

    def known(self) -> tuple[Facts, dict[str, TableRules]]:
        """What is evidently true of its data, and each table's rules."""
        if self._known is None:
            with self.learning():
                schema = list(self._schema)
                samples = sample_tables(self.database, schema)
                facts = gather_facts(self.database, schema, samples)
                rules = {name: mine_rules(facts, samples, name) for name in samples}
            self._known = facts, rules
        return self._known

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Goes around work that adds to `known`, which is in doubt once a query has timed out."""
        before = timeouts()
        try:
            yield
        finally:
            self._is_certain &= timeouts() == before

    @property
    def is_certain(self) -> bool:
        """Whether `known` is what any other process would find."""
        return self._is_certain

    def stored(self, made_from: tuple[object, ...]) -> Plain:
        """What the store has that was made from this database and `made_from`, or None."""
        return self._store and self._store.read(name_of(self._identity, made_from))

    def entry(
        self, made_from: tuple[object, ...], make: Callable[[], Entry], *, private: bool = False
    ) -> Entry:
        """From the store, or else made once for all who ask. A `private` one is never stored."""
        if not private and (value := self.stored(made_from)) is not None:
            return Entry(value, lasts=True)
        store = None if private else self._store
        name = name_of(self._identity, made_from)
        work = partial(stored_or_made, store, name, make)
        return blocking.shared((self.address, store, name), work, queue=str(made_from[0]))

    def run_in_worker(self, make: _Make, *what: object) -> Entry:
        """`make(self, *what)`, which a server leaves to another process."""
        if blocking.is_serving():
            return FOR_SERVING.call(_make_there, self.address, self._store, make, *what)
        return make(self, *what)

    def _read_schema(self) -> Entry:
        if not blocking.is_serving():
            return _reflect(self.database)
        return FOR_SERVING.call(_reflect_there, self.address)

    def _fingerprint(self, store: Store) -> str:
        """Hashing takes seconds a gigabyte, so a large file's digest is kept under its version."""
        path = self.address.source
        if not isinstance(path, Path):
            return self.database.fingerprint()
        stamps = list(filter(None, map(stamp, (path, Path(f"{path}-wal")))))
        if sum(found.size for found in stamps) <= _QUICKLY_HASHED_BYTES:
            return self.database.fingerprint()

        def hashed() -> Entry:
            is_settled = time.time_ns() - max(found.changed for found in stamps) > _STAMP_STEP_NS
            return Entry(self.database.fingerprint(), is_settled)

        name = name_of("fingerprint", str(path), self.address.version)
        make = partial(stored_or_made, store, name, hashed)
        return store.read(name) or blocking.shared((store, name), make, "hashing").value


def _reflect(database: Database) -> Entry:
    before = timeouts()
    schema = database.read_schema()
    return Entry(plain_schema(schema), lasts=timeouts() == before)


def _reflect_there(address: DatabaseAddress) -> Entry:
    ref = address.ref()
    database = ref.engine.open(address.source, address.limits, address.now)
    entry = _reflect(database)
    address.check_unchanged()
    return entry


def _described(table: Table, descriptions: dict[tuple[str, str], str]) -> Table:
    columns = (
        replace(
            c, description=descriptions.get((table.name.lower(), c.name.lower()), c.description)
        )
        for c in table.columns
    )
    return replace(table, columns=tuple(columns))


@lru_cache(_OPEN_IN_A_PREPARER)
def _opened_there(address: DatabaseAddress, store: Store | None) -> OpenDatabase:
    return OpenDatabase(address.ref(), address.limits, store, address.now)


def _make_there(address: DatabaseAddress, store: Store | None, make: _Make, *what: object) -> Entry:
    entry = make(_opened_there(address, store), *what)
    address.check_unchanged()
    return entry
