"""Draw each form of task in turn, and keep the good drafts. Make repairs likewise.

A question's result has no column that is constant or mostly 0, and its filters leave over 60 rows,
or over an eighth of a smaller table. A larger count adds tasks after the same first ones, except
for repairs made from a database, whose questions depend on the count.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, repeat, starmap
from typing import Generic, NamedTuple, TypeVar

from sqlglot import exp

from sql_env.data.dice import Dice
from sql_env.datatools.generate import writes
from sql_env.datatools.generate.draw import MAX_ROWS, Draw, TaskDraft, UnsuitableError
from sql_env.datatools.generate.faults import ERRORS, FAULTS, Fault, Spelling
from sql_env.datatools.generate.forms import DEPTHS, FORMS, Form
from sql_env.datatools.generate.notes import Note
from sql_env.datatools.generate.picks import WriteDraft, WriteDraw
from sql_env.datatools.generate.query import Query
from sql_env.datatools.generate.star import Star, stars_of
from sql_env.datatools.generate.survey import Subset, survey
from sql_env.options import Grading
from sql_env.server.engines import syntax
from sql_env.server.engines.lexer import statements_in
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import Change, Changes, QueryError, Result, Row
from sql_env.server.episode.resources import store_for
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import Question, kind_of
from sql_env.server.tasks.task import DatabaseRef, Task
from sql_env.vocabulary import RULES, Difficulty, TaskKind

T = TypeVar("T")
D = TypeVar("D", bound=TaskDraft)
R = TypeVar("R", Result, Changes)

# A template is used up after this many draws in a row without a task. A draw that gets as far as
# running a query counts for more, and for more again in a large database.
_PATIENCE = 400
_ROWS_PER_EXTRA_MISS = 20_000
_STEPS_PER_ROW = 200
# In a large database, slow templates and difficulties are tried less often: each skips a turn for
# this many steps. Steps, unlike seconds, give a seed the same tasks on every machine.
_TEMPLATE_TURN_STEPS = 4_000_000
_DIFFICULTY_TURN_STEPS = 8_000_000
_FREE_STEPS = 1_000_000
_CACHE_BYTES = 16_000_000  # Each gold is audited once, and then waits in the store for its use.
_MAX_CHANGES = 1000
_WHOLE = Subset()
# A fault is used up after this many tasks in a row that it does not fit.
_REPAIR_PATIENCE = 2000
_TRIES_PER_TASK = 8
_REPAIR_CACHE_BYTES = 64_000_000
LITERAL = re.compile(r"'(?:[^']|'')*'|(?<![\w\"])-?\d+(?:\.\d+)?|[<>]=?")


class _Trial(NamedTuple):
    """What a draft gave, and the steps that it took."""

    answer: Hashable
    steps: int


Turns = Iterator[Task | None]
"""What is written on each turn. None is a skipped turn."""


def generate_tasks(
    database: DatabaseRef, seed: int, subset: Subset = _WHOLE, notes: Sequence[Note] = ()
) -> Iterator[Task]:
    """Yield questions until no form finds another. The difficulties take turns while they last."""
    return _QuestionWriter(database, seed, subset, notes).tasks()


def generate_writes(database: DatabaseRef, seed: int, subset: Subset = _WHOLE) -> Iterator[Task]:
    """Yield requests to change the data, until no template finds another."""
    return _RequestWriter(database, seed, subset).tasks()


def unread_tables(database: DatabaseRef, subset: Subset, tasks: Iterable[Task]) -> list[str]:
    """List the chosen tables that have rows, and that no task's gold names."""
    read: set[str] = set()
    for tree in (tree for task in tasks for tree in syntax.statements(task.gold, database.engine)):
        read |= {*syntax.tables_read(tree)} - {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
    tables = subset.of(PreparedTasks(store=store_for()).open(database))
    return [table.name for table in tables if table.row_count and table.name.lower() not in read]


def in_turn(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        for item in islice(stream, 1):
            yield item
            waiting.append(stream)


class _TaskWriter(ABC, Generic[D]):
    """Fills templates for one database, and remembers what it has asked."""

    kind: TaskKind

    def __init__(
        self, ref: DatabaseRef, seed: int, subset: Subset, notes: Sequence[Note] = ()
    ) -> None:
        self._ref, self._prepared = ref, PreparedTasks(cache_bytes=_CACHE_BYTES, store=store_for())
        opened = self._prepared.open(ref)
        self._database = database = opened.database
        self._tables, self._seed, self._notes = opened.tables, seed, notes
        self._model = survey(opened, subset)
        rows = sum(entity.row_count for entity in self._model.entities)
        self._budget = Budget(1_000_000 + _STEPS_PER_ROW * rows, database.trusted_budget.seconds)
        self._query_cost = 4 + min(rows // _ROWS_PER_EXTRA_MISS, _PATIENCE // 8)
        self._steps = 0
        self._tried: set[str] = set()
        self._asked: set[str] = set()
        self._answered: set[Hashable] = set()

    @abstractmethod
    def _bound_templates(self) -> dict[Difficulty, list[Callable[[], D]]]:
        """Each difficulty's templates, which share one seeded draw."""

    @abstractmethod
    def _trial(self, draft: D) -> _Trial | None:
        """Run a draft. None unless it is new, clear and has no idle part. Raises QueryError."""

    def tasks(self) -> Iterator[Task]:
        turns = starmap(self._difficulty_turns, self._bound_templates().items())
        return filter(None, in_turn(turns))

    def _difficulty_turns(self, difficulty: Difficulty, templates: list[Callable[[], D]]) -> Turns:
        owed, before = 0, self._steps
        for task in in_turn([self._template_turns(difficulty, one) for one in templates]):
            turns, owed = divmod(owed + self._steps - before, _DIFFICULTY_TURN_STEPS)
            if task:
                yield task
            yield from repeat(None, turns)
            before = self._steps

    def _template_turns(self, difficulty: Difficulty, template: Callable[[], D]) -> Turns:
        misses = owed = 0
        while misses < _PATIENCE:
            turns, owed = divmod(owed, _TEMPLATE_TURN_STEPS)
            yield from repeat(None, turns)
            draft, before = self._new_draft(template), self._steps
            if draft is None:
                misses += 1
                continue
            task = self._task(draft, difficulty)
            # Each draft in a row that fails costs more, as the next is likely to fail too.
            owed += (self._steps - before) * (1 if task else 2 + misses // self._query_cost)
            misses = 0 if task else misses + self._query_cost
            if task:
                yield task

    def _new_draft(self, template: Callable[[], D]) -> D | None:
        try:
            draft = template()
        except UnsuitableError:
            return None
        if draft.query in self._tried or draft.question in self._asked:
            return None
        self._tried.add(draft.query)
        return draft

    def _task(self, draft: D, difficulty: Difficulty) -> Task | None:
        """Make a task of a draft, if it passes its trial and the audit."""
        try:
            trial = self._trial(draft)
        except QueryError:
            return None
        if trial is None:
            return None
        number = len(self._asked) + 1
        task = Task(str(number), "", number, self._ref, draft.question, draft.query, difficulty)
        task = replace(task, hint=draft.hint, evidence=draft.evidence, kind=self.kind)
        self._spend(trial.steps)  # The audit runs it again.
        if kind_of(self._prepared, task).audit():
            return None
        self._asked.add(draft.question)
        self._answered.add(trial.answer)
        return task

    def _rows(self, query: str, most: int = MAX_ROWS) -> Counter[Row]:
        sql = f"SELECT * FROM ({query}) AS t LIMIT {most + 1}"
        return Counter(self._paid(self._database.run, sql).rows)

    def _paid(self, run: Callable[[str, Budget], R], sql: str) -> R:
        try:
            result = run(sql, self._budget)
        except QueryError as error:
            self._spend(self._budget.steps if error.kind == "limit" else 0)
            raise
        self._spend(result.steps)
        return result

    def _spend(self, steps: int) -> None:
        """Count a large query's steps. Those of a small one vary with the machine's load."""
        self._steps += steps if steps > _FREE_STEPS else 0


class _QuestionWriter(_TaskWriter[TaskDraft]):
    kind = "question"

    def _bound_templates(self) -> dict[Difficulty, list[Callable[[], TaskDraft]]]:
        model, draw = self._model, Draw(self._model, self._seed)

        def drafted(form: Form, stars: list[Star]) -> TaskDraft:
            return form(Query(draw, stars))

        templates: dict[Difficulty, list[Callable[[], TaskDraft]]] = {}
        for difficulty, forms in FORMS.items():
            stars = stars_of(model, DEPTHS[difficulty], self._notes)
            templates[difficulty] = [partial(drafted, form, stars) for form in forms]
        return templates

    def _trial(self, draft: TaskDraft) -> _Trial | None:
        if draft.support and not self._rows(draft.support):
            return None
        before = self._steps
        rows = self._rows(draft.query)
        trial = _Trial(_answer(draft, rows), self._steps - before)
        if trial.answer in self._answered or not _is_clear(draft, rows):
            return None
        return None if any(self._rows(foil) == rows for foil in draft.foils) else trial


class _RequestWriter(_TaskWriter[WriteDraft]):
    kind = "write"

    def _bound_templates(self) -> dict[Difficulty, list[Callable[[], WriteDraft]]]:
        draw = WriteDraw(self._model, self._seed, self._database, self._tables.values())
        return {
            difficulty: [partial(template, draw) for template in templates]
            for difficulty, templates in writes.TEMPLATES.items()
        }

    def _trial(self, draft: WriteDraft) -> _Trial | None:
        if draft.picks:
            picked = self._rows(draft.picks, _MAX_CHANGES)
            if not 0 < picked.total() <= _MAX_CHANGES:
                return None
            if any(self._rows(foil, picked.total()) == picked for foil in draft.foils):
                return None
        changes = self._paid(self._database.write, draft.query)
        changed = ((table, row) for table, own in changes.tables.items() for row in own)
        trial = _Trial(_answer(draft, changed), changes.steps)
        is_idle = len(changes.tables) < len(statements_in(draft.query))
        if trial.answer in self._answered or is_idle or changes.row_count > _MAX_CHANGES:
            return None
        return trial if all(starmap(self._is_modest, changes.tables.items())) else None

    def _is_modest(self, name: str, changes: list[Change]) -> bool:
        """Whether a write leaves half of a table alone, and gives each new row a key."""
        table = self._tables.get(name)
        if table is None:  # A trigger may write to one that no query can read.
            return False
        key = next((entity.key for entity in self._model.entities if entity.name == name), ())
        positions = [n for n, column in enumerate(table.columns) if column.name in key]
        new_rows = [after for before, after in changes if after and not before]
        has_keys = all(row[n] is not None for row in new_rows for n in positions)
        return has_keys and (not table.row_count or 2 * len(changes) <= table.row_count)


def _answer(draft: TaskDraft, rows: Iterable[Hashable]) -> Hashable:
    """`> 30` and `>= 31` are one task if they give the same rows."""
    return LITERAL.sub("?", draft.query), frozenset(rows)


def _is_clear(draft: TaskDraft, rows: Counter[Row]) -> bool:
    """Whether a result is of a size to read, and tells something.

    With a repeated row, the answer would hang on whether the reader thinks of DISTINCT.
    """
    columns = list(zip(*rows, strict=True))
    is_blank = any(2 * sum(cell in (None, "", 0) for cell in each) > len(rows) for each in columns)
    is_flat = any(len(set(each)) == 1 for each in columns) if len(rows) > 1 else (100,) in rows
    return draft.min_rows <= len(rows) == rows.total() <= MAX_ROWS and not (is_blank or is_flat)


@dataclass(frozen=True, slots=True)
class GeneratedRepair:
    """A task with a faulty query. It keeps the id of the task that it was made from."""

    task: Task
    fault: str


class RepairWriter:
    """Makes repairs from some tasks, with at most one of each fault from each."""

    def __init__(self, sources: Sequence[Task], seed: int) -> None:
        self._sources, self._dice = sources, Dice(seed)
        self._prepared = PreparedTasks(cache_bytes=_REPAIR_CACHE_BYTES, store=store_for())
        self._used: set[int] = set()
        self._written: set[tuple[DatabaseRef, str]] = set()
        self.unfair: set[str] = set()
        """The ids of the tasks that were passed over, as no draw would give them."""
        self.later_turns: dict[str, int] = {}
        """For each dialogue that was looked at, the turns that cannot be asked by themselves."""

    def repairs(self) -> Iterator[GeneratedRepair]:
        """Yield repairs until no fault fits another task. The faults take turns while they last."""
        order = self._dice.shuffled(range(len(self._sources)))
        # Each fault starts at a place of its own, so none is left with what the others refused.
        starts = [len(order) * number // len(FAULTS) for number in range(len(FAULTS))]
        return in_turn(
            self._with_fault(fault, chain(islice(order, start, None), islice(order, start)))
            for fault, start in zip(FAULTS, starts, strict=True)
        )

    def _with_fault(self, fault: Fault, order: Iterator[int]) -> Iterator[GeneratedRepair]:
        misses = 0
        for index in self._unused_first(order):
            if task := self._repair(self._sources[index], fault):
                misses = 0
                self._used.add(index)
                yield GeneratedRepair(task, fault.__name__)
            elif (misses := misses + 1) == _REPAIR_PATIENCE:
                return

    def _unused_first(self, order: Iterator[int]) -> Iterator[int]:
        later = []
        for index in order:
            if index in self._used:
                later.append(index)
            else:
                yield index
        yield from later

    def _repair(self, source: Task, fault: Fault) -> Task | None:
        task, *later = source.turns()
        if later:
            self.later_turns[source.id] = len(later)
        if source.id in self.unfair:
            return None
        sql = Spelling(task.gold, self._prepared.open(task.database).tables)
        guesses = [text for text in dict.fromkeys(fault(sql)) if text != sql.text]
        guesses = [text for text in guesses if (task.database, text) not in self._written]
        kind: TaskKind = "write" if task.kind == "write" else "repair"
        for text in self._dice.shuffled(guesses)[:_TRIES_PER_TASK]:
            repair = kind_of(self._prepared, replace(task, kind=kind, faulty_query=text))
            try:
                repair.check()
                if not _is_wrong(repair, text, must_fail=fault in ERRORS):
                    continue
                if repair.can_be_drawn():
                    self._written.add((task.database, text))
                    return repair.task
            except QueryError:  # The gold does not run.
                pass
            self.unfair.add(source.id)
            break
        return None


def _is_wrong(repair: Question, sql: str, *, must_fail: bool) -> bool:
    """Whether the SQL is wrong on the real database under every rule, in the intended way."""
    answer = repair.run(sql)
    if isinstance(answer, QueryError):
        if not must_fail or answer.kind != "sql":
            return False
    elif must_fail:
        return False
    gradings = (Grading(verifier=rule, reward="binary") for rule in RULES)
    verdicts = (repair.verify(sql, answer, grading) for grading in gradings)
    return not any(verdict.correct or verdict.miss == "hidden_data" for verdict in verdicts)
