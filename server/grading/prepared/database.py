"""A database, opened once for every episode on it."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

from sql_env.errors import DataError
from sql_env.server import blocking
from sql_env.server.engines import render
from sql_env.server.engines.contract import Database, Source, Version
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.limits import DEFAULT_NOW, Limits, timeouts
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.engines.render import SchemaWriter
from sql_env.server.engines.result import Result
from sql_env.server.engines.schema import Table
from sql_env.server.files import stamp
from sql_env.server.grading.hidden.declared import Condition, keepable, with_rules
from sql_env.server.grading.hidden.facts import Facts, gather_facts, sample_tables
from sql_env.server.grading.hidden.relations import TableRules, mine_rules
from sql_env.server.grading.prepared.cache import Entry, Store, name_of, pack, text_size, unpack
from sql_env.server.grading.prepared.rules import proven_rules, read_rules
from sql_env.server.processes import FOR_SERVING, Preparers
from sql_env.server.tasks.descriptions import read_descriptions
from sql_env.server.tasks.task import DatabaseRef

logger = logging.getLogger(__name__)

Make = Callable[..., object]
"""Makes a value that is never None, from an `OpenDatabase` and more arguments."""

_OPEN_IN_A_PREPARER = 256
_NOT_KEPT = "%s: rule %d is not kept, as hidden rows could obey it only if most were dropped"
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
    rules: Path | None = None

    @classmethod
    def of(cls, ref: DatabaseRef, limits: Limits, now: datetime = DEFAULT_NOW) -> Self:
        source = ref.location.absolute() if isinstance(ref.location, Path) else ref.location()
        rules = ref.rules and ref.rules.absolute()
        return cls(ref.engine.dialect, source, ref.version(), limits, now, rules)

    def ref(self) -> DatabaseRef:
        location = self.source if isinstance(self.source, Path) else _Content(self.source)
        engine = ENGINES[self.dialect]
        return DatabaseRef(str(hash(self.source)), location, engine=engine, rules=self.rules)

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
        self.rules_file = ref.rules_file
        self.rules = read_rules(self.rules_file)
        # These three change no result.
        deciding = astuple(replace(limits, max_shown_rows=0, max_shown_chars=0, sandboxes=0))
        self._identity = store and name_of(
            ref.engine.dialect,
            ref.engine.version,
            self._fingerprint(store),
            deciding,
            now,
            [rule[:2] for rule in self.rules],
        )
        self._schema, self._is_certain = self._shared(self._name(_reflect), self._read_schema)
        schema = self._schema
        descriptions = read_descriptions(ref.descriptions, schema) if ref.descriptions else {}
        tables = [_described(table, descriptions) for table in schema] if descriptions else schema
        self.tables = {table.name: table for table in tables}
        self.views = {table.name.lower(): table.view_sql for table in tables if table.view_sql}
        self.column_names = {t.name.lower(): {c.name.lower() for c in t.columns} for t in tables}
        writer = SchemaWriter(ref.engine)
        self.schema_text = writer.overview(tables)
        self.table_names_text = writer.names(self.tables)
        self.table_texts = {table.name: writer.details(table) for table in tables}
        self._samples: dict[str, tuple[Result, str]] = {}
        self._known: tuple[Facts, dict[str, TableRules]] | None = None

    def sample(self, table: str) -> tuple[Result, str]:
        """Return a table's first rows, and their text. Raises QueryError past a limit."""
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
        """Return what is evidently true of the data, and each table's rules."""
        if self._known is None:
            with self._learning():
                schema, proven = list(self._schema), self.proven_rules()
                samples = sample_tables(self.database, schema)
                facts = gather_facts(self.database, schema, samples)
                rules = {name: mine_rules(facts, samples, name) for name in samples}
                if proven:
                    kept = self.cached(_keepable, derived=(facts, rules, proven), workers=None)
                    facts = with_rules(facts, kept)
                    for number in (number for number, rule in proven.items() if rule not in kept):
                        logger.warning(_NOT_KEPT, self.rules_file, number)
            self._known = facts, rules
        return self._known

    def proven_rules(self) -> dict[int, Condition]:
        """Return the declared rules as they run, by number. Raises DataError for a faulty one."""
        return self.cached(_prove, workers=None) if self.rules else {}

    def cached(
        self,
        make: Make,
        *inputs: Hashable,
        derived: tuple[object, ...] = (),
        private: bool = False,
        workers: Preparers | None = FOR_SERVING,
    ) -> Any:
        """Return `make(self, *inputs, *derived)` from the store, or make it once for all who ask.

        The entry is named by `make` and its `inputs`, from which `derived` must follow. A `private`
        one is never stored. A server leaves `make` to one of the `workers`, if there are any.
        """
        arguments = (*inputs, *derived)
        if workers is None:
            work = partial(_timed, make, self, *arguments)
        elif blocking.is_serving():
            work = partial(workers.call, _learn_there, self.address, self._store, make, arguments)
        else:
            work = partial(self._learn, make, arguments)
        return self._shared(self._name(make, *inputs), work, make.__name__, private=private)[0]

    def is_stored(self, make: Make, *inputs: Hashable) -> bool:
        """Whether another process would find this entry."""
        return self._store is not None and self._store.read(self._name(make, *inputs)) is not None

    def _name(self, make: Make, *inputs: Hashable) -> str:
        return name_of(self._identity, make.__name__, *inputs)

    def _shared(
        self, name: str, make: Callable[[], Entry], queue: str = "schema", *, private: bool = False
    ) -> tuple[Any, bool]:
        """Return a value and whether it lasts. Work in one `queue` never waits for another's."""
        store = None if private else self._store
        if store and (value := store.read(name)) is not None:
            return value, True
        work = partial(store.read_or_make, name, make) if store else partial(_unpacked, make)
        return blocking.shared((self.address, store, name), work, queue)

    def _learn(self, make: Make, arguments: tuple[object, ...]) -> Entry:
        """Make a value that may rest on `known`, and so lasts only while that is certain."""
        with self._learning():
            value = make(self, *arguments)
        return Entry(pack(value), self._is_certain)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        """Put `known` in doubt if a query times out, since another process might learn more."""
        before = timeouts()
        try:
            yield
        finally:
            self._is_certain &= timeouts() == before

    def _read_schema(self) -> Entry:
        if blocking.is_serving():
            return FOR_SERVING.call(_reflect_there, self.address)
        return _timed(_reflect, self.database)

    def _fingerprint(self, store: Store) -> str:
        """Digest the content. That takes seconds a gigabyte, so a large file's digest is stored."""
        path = self.address.source
        files = (path, Path(f"{path}-wal")) if isinstance(path, Path) else ()
        stamps = list(filter(None, map(stamp, files)))
        if sum(found.size for found in stamps) <= _QUICKLY_HASHED_BYTES:
            return self.database.fingerprint()

        def hashed() -> Entry:
            is_settled = time.time_ns() - max(found.changed for found in stamps) > _STAMP_STEP_NS
            return Entry(pack(self.database.fingerprint()), is_settled)

        name = name_of("fingerprint", str(path), self.address.version)
        return self._shared(name, hashed, "hashing")[0]


def _timed(make: Make, *arguments: object) -> Entry:
    """Make a value, which lasts unless one of its queries runs out of time."""
    before = timeouts()
    value = make(*arguments)
    return Entry(pack(value), lasts=timeouts() == before)


def _unpacked(make: Callable[[], Entry]) -> tuple[Any, bool]:
    packed, lasts = make()
    return unpack(packed), lasts


def _keepable(
    opened: OpenDatabase, facts: Facts, mined: dict[str, TableRules], proven: dict[int, Condition]
) -> list[Condition]:
    return keepable(facts, mined, list(proven.values()))


def _prove(opened: OpenDatabase) -> dict[int, Condition]:
    address, rules, path = opened.address, opened.rules, opened.rules_file
    if is_converted := address.ref().is_converted:
        original = DEFAULT_ENGINE.open(address.source, address.limits, address.now)
        proven_rules(original, original.read_schema(), rules, path)
    tables = opened.tables.values()
    return proven_rules(opened.database, tables, rules, path, is_converted=is_converted)


def _reflect(database: Database) -> tuple[Table, ...]:
    return database.read_schema()


def _described(table: Table, descriptions: dict[tuple[str, str], str]) -> Table:
    columns = (
        replace(
            c, description=descriptions.get((table.name.lower(), c.name.lower()), c.description)
        )
        for c in table.columns
    )
    return replace(table, columns=tuple(columns))


def _reflect_there(address: DatabaseAddress) -> Entry:
    entry = _timed(
        _reflect, ENGINES[address.dialect].open(address.source, address.limits, address.now)
    )
    address.check_unchanged()
    return entry


@lru_cache(_OPEN_IN_A_PREPARER)
def _opened_there(address: DatabaseAddress, store: Store | None) -> OpenDatabase:
    return OpenDatabase(address.ref(), address.limits, store, address.now)


def _learn_there(
    address: DatabaseAddress, store: Store | None, make: Make, arguments: tuple[object, ...]
) -> Entry:
    entry = _opened_there(address, store)._learn(make, arguments)
    address.check_unchanged()
    return entry
