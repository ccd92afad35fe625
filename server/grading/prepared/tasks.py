"""Databases and answer keys, each prepared on first use and kept within a memory bound.

What is not in memory is looked for in the store, and only then made.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, replace
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

from sql_env.server.blocking import may_block, uninterrupted
from sql_env.server.engines.changes import Changes
from sql_env.server.engines.contract import Database, Version
from sql_env.server.engines.limits import DEFAULT_NOW, Budget, Limits, timeouts
from sql_env.server.engines.result import QueryError, Result, Row
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.expected import Expected, is_blank
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.compare.values import as_number
from sql_env.server.grading.hidden.names import Wording, wording_of
from sql_env.server.grading.hidden.search import Variant, gives_one_result, make_variants
from sql_env.server.grading.hidden.writes import WriteVariant, expect, make_write_variants
from sql_env.server.grading.prepared.cache import (
    ENTRY_BYTES,
    AnswerKey,
    Entry,
    Memory,
    Plain,
    Store,
    key_from,
    plain_key,
    plain_variants,
    rows_size,
    variants_from,
)
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.meant import Slip, meant_entry
from sql_env.server.grading.prepared.played import mistranslation, original_of
from sql_env.server.tasks.task import DatabaseRef, Task
from sql_env.vocabulary import Rule

T = TypeVar("T")
_DatabaseId = tuple[DatabaseRef, Version, datetime]

_OPEN_DATABASES = 512
_MEANT_BYTES = 1000


@dataclass(frozen=True, slots=True)
class Meant:
    """What the real data shows of a gold's slips."""

    slips: Sequence[tuple[Slip, str]] = ()
    """Each has a sentence about it."""
    task: Task | None = None
    """The task with the repaired gold, whose answers are right too."""
    is_wrong: bool = False
    """The gold's own result is not the repaired gold's."""


class PreparedTasks:
    """What grading needs for each task, made on first use. Threads may share one.

    `open_for` gives a task's database, `key` the gold's result on it, and `hidden` its variants.
    `meant` gives the gold as it was meant. `writes` has the same for a gold that changes the data.
    """

    def __init__(
        self,
        limits: Limits | None = None,
        cache_bytes: int = 256_000_000,
        seed: int = 0,
        store: Store | None = None,
    ) -> None:
        """`seed` gives other variants. It is for measuring how much depends on chance."""
        self.seed = seed
        self.limits = limits or Limits()
        self.store = store
        self._versions: dict[DatabaseRef, Version] = {}
        keys, variants = Memory(cache_bytes // 2), Memory(cache_bytes // 2)
        self._opened = Memory(_OPEN_DATABASES).memoize(self._open, lambda key: key, lambda _: 1)
        self.hidden = variants.memoize(self._load_hidden, self.variants_id, _hidden_size)
        self._key = keys.memoize(self._load_key, self.gold_id, _key_size)
        self._noted = keys.memoize(lambda note: note[1](), itemgetter(0), _note_size)
        self.meant = keys.memoize(self._load_meant, self._meant_id, lambda _: _MEANT_BYTES)
        self.writes = PreparedWrites(self, keys, variants)

    def refresh(self, ref: DatabaseRef) -> Version:
        """Look at a database's file again. If it has changed, all is prepared anew from now on."""
        version = self._versions[ref] = ref.version()
        return version

    def version(self, ref: DatabaseRef) -> Version:
        """The state of a database's file when it was last looked at."""
        version = self._versions.get(ref)
        return self.refresh(ref) if version is None else version

    def open(self, ref: DatabaseRef, now: datetime | None = None) -> OpenDatabase:
        """Open a database with its clock at `now`, or else at the default time."""
        return self._opened(self._database_id(ref, now))

    def open_for(self, task: Task) -> OpenDatabase:
        """Open a task's database, with its clock at the task's time."""
        return self._opened(self._database_id(task.database, task.now))

    def _database_id(self, ref: DatabaseRef, now: datetime | None) -> _DatabaseId:
        return ref, self.version(ref), now or DEFAULT_NOW

    def gold_id(self, task: Task) -> tuple[Hashable, ...]:
        database = self._database_id(task.database, task.now)
        return database, task.gold, task.ordered, task.trusted, task.originals

    def variants_id(self, task: Task) -> tuple[Hashable, ...]:
        return self.gold_id(task), wording_of(task)

    def _meant_id(self, task: Task) -> tuple[Hashable, ...]:
        return *self.variants_id(task), task.kind == "write", task.decimals, "meant"

    def noted(self, task: Task, what: Hashable, make: Callable[[], T]) -> T:
        """A small value that depends on a task and its data. It is kept only in memory."""
        return self._noted(((task, self.version(task.database), what), make))

    def _open(self, database: _DatabaseId) -> OpenDatabase:
        ref, _, now = database
        return uninterrupted(lambda: OpenDatabase(ref, self.limits, self.store, now))

    def key(self, task: Task) -> AnswerKey:
        """Raises QueryError if the gold does not run, or has lost its meaning in translation."""
        key = self._key(task)
        if isinstance(key, QueryError):
            raise QueryError(key.kind, key.message)
        return key

    def budget(self, task: Task) -> Budget:
        """The work that an answer may do. Raises QueryError if any of the golds does not run."""
        if not task.alternatives:
            return self.key(task).budget
        return Budget.largest([self.key(one).budget for one in task.for_each_gold()])

    def right_readings(self, task: Task, rule: Rule) -> Iterator[Task]:
        """The task with each gold alone. Under `robust`, what each was meant to say comes next."""
        golds = task.for_each_gold()
        yield from golds
        if rule == "robust":
            yield from filter(None, (self.meant(one).task for one in golds))

    def has_wrong_gold(self, task: Task) -> bool:
        """Raises QueryError if a gold does not run."""
        return any(self.meant(one).is_wrong for one in task.for_each_gold())

    def is_playable(self, task: Task) -> bool:
        """Whether each gold runs, is not random, and finds something somewhere."""
        try:
            return not any(map(self._is_random_or_empty, task.for_each_gold()))
        except QueryError:
            return False

    def _is_random_or_empty(self, task: Task) -> bool:
        key = self.key(task)
        if key.is_random or not is_blank(key.expected.gold):
            return key.is_random
        return all(is_blank(variant.expected.gold) for variant in self.hidden(task))

    def can_be_drawn(self, task: Task) -> bool:
        """Whether a random draw may give it: it is playable and right, and no constant passes."""
        telling = map(self.is_telling, task.for_each_gold())
        return self.is_playable(task) and all(telling) and not self.has_wrong_gold(task)

    def _load_key(self, task: Task) -> AnswerKey | QueryError:
        opened = self.open_for(task)
        make = partial(_key_entry, opened.database, task)
        entry = opened.entry(self.key_made_from(task), make, private=not task.trusted)
        key = key_from(entry.value)
        if original := original_of(self, task):
            may_block()  # The results may be large.
            meant = self._key(original)
            if isinstance(meant, QueryError):
                return meant
            if not isinstance(key, QueryError) and not meant.expected.accepts(key.expected.gold):
                return mistranslation(task)
        return key

    def _load_hidden(self, task: Task) -> tuple[Variant, ...]:
        opened, key = self.open_for(task), self.key(task)
        if key.is_random:
            return ()
        wording = wording_of(task)
        what = task.gold, task.ordered, wording, key.expected.gold, self.seed
        make = partial(opened.run_in_worker, _variants_entry, *what)
        entry = opened.entry(self.variants_made_from(task), make, private=not task.trusted)
        return variants_from(entry.value, opened.database)

    def _load_meant(self, task: Task) -> Meant:
        keys: Any = self.writes if task.kind == "write" else self
        opened, real, made_from = self.open_for(task), keys.key(task), self.meant_made_from(task)
        make = partial(opened.run_in_worker, meant_entry, *made_from[1:])
        slips, sql = opened.entry(made_from, make, private=not task.trusted).value
        if sql is not None:
            meant = replace(task, gold=sql, alternatives=(), originals=())
            with suppress(QueryError):
                is_wrong = not keys.key(meant).expected.accepts(real.expected.gold)
                # A reading that changes no real result must not open a way to pass by luck.
                if is_wrong or keys.is_telling(meant):
                    return Meant(slips, meant, is_wrong)
        return Meant(slips)

    def is_telling(self, task: Task) -> bool:
        """Whether no constant passes on the variants of the task's first gold."""
        return not gives_one_result(self.hidden(task), task.decimals)

    def meant_made_from(self, task: Task) -> tuple[str, ...]:
        return "meant", task.gold, dict(task.originals).get(task.gold, task.gold)

    def key_made_from(self, task: Task) -> tuple[object, ...]:
        return "key", task.gold, task.ordered, task.trusted

    def variants_made_from(self, task: Task) -> tuple[object, ...]:
        wording = wording_of(task)
        parts = (getattr(wording, field.name) for field in fields(wording))
        # A set's order differs between processes.
        words = [sorted(part) if isinstance(part, frozenset) else part for part in parts]
        return "variants", task.gold, task.ordered, task.trusted, words, self.seed

    def is_stored(self, task: Task) -> bool:
        """Whether another process would find all that it needs for this gold."""
        needed = [self.key_made_from(task), self.meant_made_from(task)]
        needed += [] if self.key(task).is_random else [self.variants_made_from(task)]
        return all(self.open_for(task).stored(made_from) is not None for made_from in needed)


def _key_entry(database: Database, task: Task) -> Entry:
    before = timeouts()
    key = _make_key(database, task)
    return Entry(plain_key(key), lasts=timeouts() == before)


def _make_key(database: Database, task: Task) -> AnswerKey | QueryError:
    gold = Gold(task.gold, task.database.engine, task.ordered)
    run = database.run_trusted if task.trusted else database.run
    try:
        expected = gold.expect(run)
    except QueryError as error:
        return error
    readings = []
    for reading in gold.readings:
        with suppress(QueryError):
            if not expected.accepts(result := run(reading)):
                readings.append(result)
    budget = database.budget_beside(expected.gold) if task.trusted else database.budget
    any_choice = bool(readings) and gold.has_ordered_window
    expected = replace(expected, readings=tuple(readings), any_choice=any_choice)
    return AnswerKey(expected, budget, gold.is_random)


def _variants_entry(
    opened: OpenDatabase, sql: str, ordered: bool | None, wording: Wording, real: Result, seed: int
) -> Entry:
    facts, rules = opened.known()
    gold = Gold(sql, opened.database.engine, ordered)
    with opened.learning():
        variants = make_variants(facts, rules, gold, wording, real, seed)
    return Entry(plain_variants(variants), lasts=opened.is_certain)


def _expected_size(expected: Expected) -> int:
    rows = [*expected.gold.rows, *(expected.ties.rows if expected.ties else ())]
    rows += [row for reading in expected.readings for row in reading.rows]
    return ENTRY_BYTES + rows_size(rows)


def _key_size(key: AnswerKey | QueryError) -> int:
    if isinstance(key, QueryError):
        return ENTRY_BYTES
    return _expected_size(key.expected)


def _note_size(value: object) -> int:
    return ENTRY_BYTES + len(str(value))


def _hidden_size(hidden: Sequence[Variant]) -> int:
    return ENTRY_BYTES + sum(h.database.size + _expected_size(h.expected) for h in hidden)


@dataclass(frozen=True, slots=True)
class WriteKey:
    """The gold's changes to the real database, and the work that an answer may do."""

    expected: ExpectedChanges
    budget: Budget


class PreparedWrites:
    """`PreparedTasks.writes`. It shares that one's databases, store and memory."""

    def __init__(self, prepared: "PreparedTasks", keys: Memory, variants: Memory) -> None:
        self._prepared = prepared
        self._key_made_from = _of_a_write(prepared.key_made_from)
        self._variants_made_from = _of_a_write(prepared.variants_made_from)
        self._key = keys.memoize(self._load_key, _of_a_write(prepared.gold_id), _write_key_size)
        variants_id = _of_a_write(prepared.variants_id)
        self.hidden = variants.memoize(self._load_hidden, variants_id, _write_hidden_size)

    def key(self, task: Task) -> WriteKey:
        """Raises QueryError if the gold does not run."""
        key = self._key(task)
        if isinstance(key, QueryError):
            raise QueryError(key.kind, key.message)
        return key

    def budget(self, task: Task) -> Budget:
        """Raises QueryError if any of the golds does not run."""
        return Budget.largest([self.key(one).budget for one in task.for_each_gold()])

    def is_telling(self, task: Task) -> bool:
        """Whether the task's first gold changes something in a variant."""
        return not all(variant.expected.changes_nothing for variant in self.hidden(task))

    def is_stored(self, task: Task) -> bool:
        opened = self._prepared.open_for(task)
        made_from = self._key_made_from, self._variants_made_from, self._prepared.meant_made_from
        needed = [name(task) for name in made_from]
        return all(opened.stored(made_from) is not None for made_from in needed)

    def _load_key(self, task: Task) -> WriteKey | QueryError:
        opened = self._prepared.open_for(task)
        make = partial(_write_key_entry, opened, task)
        plain = opened.entry(self._key_made_from(task), make, private=not task.trusted).value
        if "failure" in plain:
            return QueryError(*plain["failure"])
        key = WriteKey(_expected_from(plain["expected"]), Budget(*plain["budget"]))
        if original := original_of(self._prepared, task):
            meant = self._key(original)
            if isinstance(meant, QueryError):
                return meant
            if not _across_engines(meant.expected).accepts(_across_engines(key.expected).gold):
                return mistranslation(task)
        return key

    def _load_hidden(self, task: Task) -> tuple[WriteVariant, ...]:
        opened, real = self._prepared.open_for(task), self.key(task).expected
        what = task.gold, wording_of(task), _plain(real), self._prepared.seed
        make = partial(opened.run_in_worker, _write_variants_entry, *what)
        made_from = self._variants_made_from(task)
        return tuple(
            WriteVariant(opened.database.open_snapshot(source), _expected_from(expected))
            for source, expected in opened.entry(made_from, make, private=not task.trusted).value
        )


def _of_a_write(name: Callable[[Task], tuple]) -> Callable[[Task], tuple]:
    """A name apart from that of the same gold as a query."""
    return lambda task: (*name(task), "write")


def _write_key_entry(opened: OpenDatabase, task: Task) -> Entry:
    before, database = timeouts(), opened.database
    try:
        expected = expect(database, opened.tables, task.gold, trusted=task.trusted)
    except QueryError as error:
        return Entry({"failure": (error.kind, error.message)}, lasts=timeouts() == before)
    budget = database.budget_beside(expected.gold) if task.trusted else database.budget
    return Entry({"expected": _plain(expected), "budget": astuple(budget)}, lasts=True)


def _write_variants_entry(
    opened: OpenDatabase, sql: str, wording: Wording, real: Plain, seed: int
) -> Entry:
    facts, rules = opened.known()
    with opened.learning():
        variants = make_write_variants(
            facts, rules, opened.tables, sql, wording, _expected_from(real), seed
        )
    plain = [(variant.database.source, _plain(variant.expected)) for variant in variants]
    return Entry(plain, lasts=opened.is_certain)


def _across_engines(expected: ExpectedChanges) -> ExpectedChanges:
    """Without what loading into another engine changes: a name's case, and a numeral's type."""

    def plain(row: Row | None) -> Row | None:
        return row and tuple(map(as_number, row))

    tables = {
        name.lower(): [(plain(before), plain(after)) for before, after in own]
        for name, own in expected.gold.tables.items()
    }
    return ExpectedChanges(Changes(tables), {n.lower(): at for n, at in expected.numbered.items()})


def _plain(expected: ExpectedChanges) -> Plain:
    return expected.gold.tables, dict(expected.numbered), expected.spared


def _expected_from(plain: Plain) -> ExpectedChanges:
    return ExpectedChanges(Changes(plain[0]), *plain[1:])


def _size(expected: ExpectedChanges) -> int:
    changes = (change for own in expected.gold.tables.values() for change in own)
    return ENTRY_BYTES + rows_size([row for change in changes for row in change if row])


def _write_key_size(key: WriteKey | QueryError) -> int:
    return ENTRY_BYTES if isinstance(key, QueryError) else _size(key.expected)


def _write_hidden_size(hidden: tuple[WriteVariant, ...]) -> int:
    return ENTRY_BYTES + sum(one.database.size + _size(one.expected) for one in hidden)
