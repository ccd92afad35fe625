"""What grading needs for each task: its open database, its answer key and its hidden databases.

Each is made on first use. What is not in memory is looked for in the store, and only then made.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from sql_env.server.blocking import may_block, uninterrupted
from sql_env.server.engines.contract import ScriptError, Source, Version
from sql_env.server.engines.limits import DEFAULT_NOW, Budget, Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.compare.expected import Expected, narrowed
from sql_env.server.grading.hidden.names import Wording, wording_of
from sql_env.server.grading.hidden.search import Variant
from sql_env.server.grading.prepared.cache import ENTRY_BYTES, Memory, Store, rows_size
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.graders import GoldSql, grader_for, grader_of
from sql_env.server.grading.prepared.meant import Slip, proofread
from sql_env.server.tasks.task import DatabaseRef, Task
from sql_env.vocabulary import Rule

T = TypeVar("T")
_DatabaseId = tuple[DatabaseRef, Version, datetime]

_OPEN_DATABASES = 512
_MEANT_BYTES = 1000


@dataclass(frozen=True, slots=True)
class AnswerKey:
    """What the gold gives on the real database, and the work that an answer may do."""

    expected: Any
    """An `Expected` for a query, and an `ExpectedChanges` for a write."""
    budget: Budget
    is_random: bool
    """The gold calls a random function."""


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
    """Prepares tasks, and keeps them within a bound on memory. Threads may share one.

    `open_for` gives a task's database, `key` what its first gold gives there, `hidden` that gold's
    variants, and `meant` its repaired reading. The last three raise QueryError if it does not run.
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
        self._opened = Memory(_OPEN_DATABASES).memoize(self._open, lambda key: key, lambda *_: 1)
        self._key = keys.memoize(self._load_key, self._gold_id, _key_size)
        self.hidden = variants.memoize(self._load_hidden, self._variants_id, _hidden_size)
        self.meant = keys.memoize(self._load_meant, self._meant_id, lambda *_: _MEANT_BYTES)
        self._noted = keys.memoize(lambda note: note[1](), itemgetter(0), _note_size)
        # New answers never stop coming, so they must not push out what is kept for tasks.
        answers = Memory(cache_bytes // 16)
        self._answers = answers.memoize(lambda note: note[1](), itemgetter(0), _note_size)

    def open(self, ref: DatabaseRef, now: datetime | None = None) -> OpenDatabase:
        """Open a database with its clock at `now`, or else at the default time."""
        return self._opened(self._database_id(ref, now))

    def open_for(self, task: Task) -> OpenDatabase:
        """Open a task's database, with its clock at the task's time."""
        return self._opened(self._database_id(task.database, task.now))

    def refresh(self, ref: DatabaseRef) -> Version:
        """Look at a database's file again. If it has changed, all is prepared anew from now on."""
        if version := ref.version():  # Only a file has one, and a split may have a million scripts.
            self._versions[ref] = version
        return version

    def version(self, ref: DatabaseRef) -> Version:
        """Return the state of a database's file when it was last looked at."""
        version = self._versions.get(ref)
        return self.refresh(ref) if version is None else version

    def key(self, task: Task) -> AnswerKey:
        """Raises QueryError if the gold does not run, or has lost its meaning in translation."""
        key = self._key(task)
        if isinstance(key, QueryError):
            raise QueryError(key.kind, key.message)
        if task.condition_cols and (last := max(task.condition_cols)) >= len(
            key.expected.gold.columns
        ):
            raise QueryError("sql", f"condition_cols has {last}, but the gold has no such column")
        return key

    def budget(self, task: Task) -> Budget:
        """Return the work that an answer may do. Raises QueryError if any gold does not run."""
        if not task.alternatives:
            return self.key(task).budget
        return Budget.largest([self.key(one).budget for one in task.for_each_gold()])

    def right_readings(self, task: Task, rule: Rule = "robust") -> Iterator[Task]:
        """Yield the task with each gold alone. Under `robust`, their repaired readings follow."""
        golds = task.for_each_gold()
        yield from golds
        if rule == "robust":
            yield from filter(None, (self.meant(one).task for one in golds))

    def is_telling(self, task: Task) -> bool:
        """Whether the first gold's variants fail every answer that reads nothing."""
        hidden, counted = self.hidden(task), task.condition_cols
        if counted:
            hidden = tuple(replace(one, expected=narrowed(one.expected, counted)) for one in hidden)
        return grader_of(task).is_telling(hidden, task.decimals)

    def noted(self, task: Task, what: Hashable, make: Callable[[], T]) -> T:
        """Return a small value that depends on a task and its data. It is kept only in memory."""
        return self._noted(((task, self.version(task.database), what), make))

    def noted_of_answer(self, task: Task, answer: Hashable, make: Callable[[], T]) -> T:
        """Return a small value that also depends on one answer."""
        return self._answers(((self._variants_id(task), answer), make))

    def is_stored(self, task: Task) -> bool:
        """Whether another process would find all that it needs for the first gold."""
        opened = self.open_for(task)
        if not opened.is_stored(proofread, *_spellings(task)):
            return False
        needed: list[tuple[Any, ...]] = []
        for reading in filter(None, (task, self.meant(task).task)):
            needed.append((_run_gold, gold := GoldSql.of(reading)))
            if not self.key(reading).is_random:
                needed.append((_make_variants, gold, wording_of(reading), self.seed))
        return all(opened.is_stored(*entry) for entry in needed)

    def _database_id(self, ref: DatabaseRef, now: datetime | None) -> _DatabaseId:
        return ref, self.version(ref), now or DEFAULT_NOW

    def _gold_id(self, task: Task) -> Hashable:
        database = self._database_id(task.database, task.now)
        sort = task.trusted, task.kind == "write", task.has_only_result
        return database, task.gold, task.ordered, sort, task.originals

    def _variants_id(self, task: Task) -> Hashable:
        return self._gold_id(task), wording_of(task)

    def _meant_id(self, task: Task) -> Hashable:
        return self._variants_id(task), task.decimals, task.condition_cols

    def _open(self, database: _DatabaseId) -> OpenDatabase:
        ref, _, now = database
        return uninterrupted(lambda: OpenDatabase(ref, self.limits, self.store, now))

    def _load_key(self, task: Task) -> AnswerKey | QueryError:
        try:
            opened = self.open_for(task)
        except ScriptError as error:
            if isinstance(task.database.location, Path):
                raise
            return QueryError("sql", f"the SQL of its database fails: {error}")
        opened.proven_rules()  # A faulty rule is told before an episode starts.
        if task.has_only_result:
            return _given_key(opened, task)
        found, failure = opened.cached(
            _run_gold, GoldSql.of(task), private=not task.trusted, workers=None
        )
        key = QueryError(*failure) if failure else AnswerKey(*found)
        return self._checked_translation(task, key) if task.originals else key

    def _checked_translation(
        self, task: Task, key: AnswerKey | QueryError
    ) -> AnswerKey | QueryError:
        """Return a translated gold's key only if the gold as it was written gives the same."""
        may_block()  # The results may be large.
        database = replace(task.database, engine=DEFAULT_ENGINE)
        self.refresh(database)
        written = dict(task.originals)[task.gold]
        original = self._key(replace(task, database=database, gold=written, originals=()))
        if isinstance(original, QueryError) or isinstance(key, QueryError):
            return original if isinstance(original, QueryError) else key
        if grader_of(task).survives_translation(original.expected, key.expected):
            return key
        engines = task.database.engine.name, DEFAULT_ENGINE.name
        message = "translated for {}, it does not give what it gives on {}".format(*engines)
        return QueryError("sql", message)

    def _load_hidden(self, task: Task) -> tuple[Variant, ...]:
        opened, key = self.open_for(task), self.key(task)
        if key.is_random or task.has_only_result:
            return ()
        inputs = GoldSql.of(task), wording_of(task), self.seed
        found = opened.cached(
            _make_variants, *inputs, derived=(key.expected,), private=not task.trusted
        )
        snapshot = opened.database.open_snapshot
        return tuple(Variant(snapshot(source), expected) for source, expected in found)

    def _load_meant(self, task: Task) -> Meant:
        real, opened = self.key(task).expected, self.open_for(task)
        if task.has_only_result:
            return Meant()
        slips, texts = opened.cached(proofread, *_spellings(task), private=not task.trusted)
        if texts is not None:
            same, meant = (replace(task, gold=sql, alternatives=(), originals=()) for sql in texts)
            with suppress(QueryError):
                is_wrong = not self.key(meant).expected.accepts(real.gold)
                if is_wrong and not self.key(same).expected.accepts(real.gold):
                    return Meant(slips)  # Writing the gold anew changed it, not the repair.
                # A reading that changes no real result must not open a way to pass by luck.
                if is_wrong or self.is_telling(meant):
                    return Meant(slips, meant, is_wrong)
        return Meant(slips)


def _spellings(task: Task) -> tuple[str, str]:
    """Return the gold, and the same as it was written before any translation."""
    return task.gold, dict(task.originals).get(task.gold, task.gold)


def _given_key(opened: OpenDatabase, task: Task) -> AnswerKey:
    """Read a gold that spells out its result. An answer may do the work that a gold may."""
    _, gold = _spellings(task)
    limits = replace(opened.database.limits, max_sql_chars=len(gold))
    blank = DEFAULT_ENGINE.source_of("CREATE TABLE t (n)", DEFAULT_NOW)
    result = DEFAULT_ENGINE.open(blank, limits).run_trusted(gold)
    budget = replace(opened.database.trusted_budget, trusted=False)
    return AnswerKey(Expected(result, bool(task.ordered)), budget, is_random=False)


def _run_gold(opened: OpenDatabase, gold: GoldSql) -> tuple[Any, Any]:
    """Make the fields of an `AnswerKey`, or else those of the gold's QueryError."""
    try:
        expected, is_random = grader_for(gold.writes).expect(opened, gold)
    except QueryError as error:
        return None, (error.kind, error.message)
    database = opened.database
    budget = database.budget_beside(expected.gold) if gold.trusted else database.budget
    return (expected, budget, is_random), None


def _make_variants(
    opened: OpenDatabase, gold: GoldSql, wording: Wording, seed: int, real: Any
) -> list[tuple[Source, Any]]:
    variants = grader_for(gold.writes).make_variants(opened, gold, wording, seed, real)
    return [(variant.database.source, variant.expected) for variant in variants]


def _key_size(task: Task, key: AnswerKey | QueryError | Variant) -> int:
    rows = [] if isinstance(key, QueryError) else grader_of(task).rows(key.expected)
    return ENTRY_BYTES + rows_size(rows)


def _hidden_size(task: Task, hidden: Sequence[Variant]) -> int:
    return ENTRY_BYTES + sum(one.database.size + _key_size(task, one) for one in hidden)


def _note_size(_: object, value: object) -> int:
    return ENTRY_BYTES + len(str(value))
