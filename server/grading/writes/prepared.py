"""A write's answer key and variants, each made on first use and kept as a query's are."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import TYPE_CHECKING

from sql_env.server.engines.changes import Changes
from sql_env.server.engines.limits import Budget, timeouts
from sql_env.server.engines.result import QueryError, Row
from sql_env.server.grading.entries import Entry, Plain
from sql_env.server.grading.memory import ENTRY_BYTES, Memory, rows_size
from sql_env.server.grading.opened import OpenDatabase
from sql_env.server.grading.translated import mistranslation, original_of
from sql_env.server.grading.values import as_number
from sql_env.server.grading.variants.wording import Wording, wording_of
from sql_env.server.grading.writes.expected import ExpectedChanges
from sql_env.server.grading.writes.variants import WriteVariant, expect, make_write_variants
from sql_env.server.tasks.task import Task

if TYPE_CHECKING:
    from sql_env.server.grading.prepared import PreparedTasks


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
        self._key = keys.behind(self._load_key, _of_a_write(prepared.gold_id), _key_size)
        variants_id = _of_a_write(prepared.variants_id)
        self.hidden = variants.behind(self._load_hidden, variants_id, _hidden_size)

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
        make = partial(_key_entry, opened, task)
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
        make = partial(opened.apart, _variants_entry, *what)
        made_from = self._variants_made_from(task)
        return tuple(
            WriteVariant(opened.database.open_snapshot(source), _expected_from(expected))
            for source, expected in opened.entry(made_from, make, private=not task.trusted).value
        )


def _of_a_write(name: Callable[[Task], tuple]) -> Callable[[Task], tuple]:
    """A name apart from that of the same gold as a query."""
    return lambda task: (*name(task), "write")


def _key_entry(opened: OpenDatabase, task: Task) -> Entry:
    before, database = timeouts(), opened.database
    try:
        expected = expect(opened, task.gold, trusted=task.trusted)
    except QueryError as error:
        return Entry({"failure": (error.kind, error.message)}, lasts=timeouts() == before)
    budget = database.budget_beside(expected.gold) if task.trusted else database.budget
    return Entry({"expected": _plain(expected), "budget": astuple(budget)}, lasts=True)


def _variants_entry(
    opened: OpenDatabase, sql: str, wording: Wording, real: Plain, seed: int
) -> Entry:
    with opened.learning():
        variants = make_write_variants(opened, sql, wording, _expected_from(real), seed)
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


def _key_size(key: WriteKey | QueryError) -> int:
    return ENTRY_BYTES if isinstance(key, QueryError) else _size(key.expected)


def _hidden_size(hidden: tuple[WriteVariant, ...]) -> int:
    return ENTRY_BYTES + sum(one.database.size + _size(one.expected) for one in hidden)
