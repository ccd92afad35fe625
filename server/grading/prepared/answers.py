"""What is kept for an answer that is right on the real database: any rows that refute it."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, TypeVar

from sqlglot import exp

from sql_env.errors import DataError
from sql_env.options import Grading
from sql_env.server.blocking import uninterrupted
from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Database, Source
from sql_env.server.engines.lexer import tokens_in
from sql_env.server.engines.limits import Budget
from sql_env.server.engines.result import QueryError, Result
from sql_env.server.grading.compare.expected import narrowed
from sql_env.server.grading.compare.texts import Texts
from sql_env.server.grading.hidden.counterexample import find_counterexample
from sql_env.server.grading.hidden.names import Wording, wording_of
from sql_env.server.grading.hidden.search import Variant
from sql_env.server.grading.hidden.terms import is_manageable, rename_aliases, substance
from sql_env.server.grading.prepared.cache import name_of
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.graders import Answer, GoldSql, grader_for
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.processes import FOR_SEARCHING
from sql_env.server.tasks.task import Task

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Found = list[tuple[Source, Any]]
"""The source of one counterexample and what is expected there, or nothing."""

# sqlglot backtracks, so a short text can take it minutes. Each node that it tries counts.
_MOST_NODES = 3000
_BRIEF_CHARS, _BRIEF_NODES = 1500, 300
_GOLDS_KEPT = 10_000
_SHARES = 30
"""On a draft, SQL gets one of so many shares of the agent's budget."""
_MOST_COSTLY_RUNS = 4
_MOST_PARTS_RUN = 400
_SLIPS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class Candidate:
    """An answer, how it is graded, and what the task's variants have shown."""

    sql: str
    grading: Grading
    budget: Budget
    failed: tuple[int, ...]
    """The positions of the variants on which it differs from the gold."""


@dataclass(frozen=True, slots=True)
class _Request:
    """All that the search for one answer depends on."""

    gold: GoldSql
    wording: Wording
    condition_cols: tuple[int, ...]
    seed: int
    candidate: Candidate
    is_needed: bool
    """The answer has failed a variant, or is known to differ from the gold in substance."""


def counterexample(prepared: PreparedTasks, task: Task, candidate: Candidate) -> Variant | None:
    """Find plausible rows on which an answer differs from a task's one gold."""
    sql = candidate.sql
    if not candidate.failed and len(sql) <= _BRIEF_CHARS and _words(sql) == _gold_words(task.gold):
        return None  # This spares many right answers from being parsed.
    opened, key = prepared.open_for(task), prepared.key(task)
    if key.is_random or task.has_only_result:
        return None

    def search() -> _Found:
        differs = bool(candidate.failed) or _differs_at_a_glance(prepared, task, sql)
        if differs is False:
            return []
        gold, wording, counted = GoldSql.of(task), wording_of(task), task.condition_cols
        request = _Request(gold, wording, counted, prepared.seed, candidate, bool(differs))
        variants = [(each.database.source, each.expected) for each in prepared.hidden(task)]
        derived = key.expected, variants
        try:
            return opened.cached(
                _search, request, derived=derived, private=True, workers=FOR_SEARCHING
            )
        except DataError:
            raise
        except _SLIPS:
            # An agent may write any SQL, and none may end a training run. The variants decide.
            logger.exception("The search for rows against an answer to %s failed", task.id)
            return [variants[position] for position in candidate.failed[:1]]

    name = name_of(candidate, task.condition_cols)
    found = prepared.noted_of_answer(task, name, partial(uninterrupted, search))
    return next((Variant(opened.database.open_snapshot(s), e) for s, e in found), None)


def _words(sql: str) -> list[str]:
    """List a text's tokens in lower case, less its qualifiers and semicolons."""
    tokens = [text if text[0] in "'\"" else text.lower() for text in tokens_in(sql)]
    return [
        token
        for token, after in pairwise([*tokens, ""])
        if token not in (".", ";") and not (after == "." and token.isidentifier())
    ]


_gold_words = lru_cache(_GOLDS_KEPT)(_words)


def _differs_at_a_glance(prepared: PreparedTasks, task: Task, sql: str) -> bool | None:
    """Whether an answer differs from the gold in substance. None if it is too long to tell here."""
    opened = prepared.open_for(task)
    if len(sql) > _BRIEF_CHARS or not (own := _substance(opened, sql, _BRIEF_NODES)):
        return None
    return own != prepared.noted(task, "substance", lambda: _substance(opened, task.gold))


def _substance(opened: OpenDatabase, sql: str, nodes: int = _MOST_NODES) -> frozenset[Hashable]:
    return substance(_read(opened, sql, nodes), opened.column_names)


def _read(opened: OpenDatabase, sql: str, nodes: int = _MOST_NODES) -> list[exp.Expr]:
    trees = syntax.statements(sql, opened.database.engine, nodes)
    if not all(map(is_manageable, trees)):
        return []
    for tree in trees:
        rename_aliases(tree, opened.column_names)
    return trees if all(map(is_manageable, trees)) else []  # One name may have stood for several.


def _search(
    opened: OpenDatabase, request: _Request, real: Any, stored: list[tuple[Source, Any]]
) -> _Found:
    own = None if request.is_needed else _substance(opened, request.candidate.sql)
    if own and own == _substance(opened, request.gold.sql):
        return []
    variants = [Variant(opened.database.open_snapshot(source), each) for source, each in stored]
    grader: Any = grader_for(request.gold.writes)
    target = grader.target(opened, request.gold, real)
    answer = _GuardedAnswer(opened, request, real, variants)
    found = find_counterexample(*opened.known(), request.wording, target, answer, request.seed)
    return [(found.database.source, found.expected)] if found else []


class _GuardedAnswer:
    """Runs an answer, and parts of it, with an agent's guards and within one budget of work."""

    def __init__(
        self, opened: OpenDatabase, request: _Request, real: Any, variants: Sequence[Variant]
    ) -> None:
        self._request, self._candidate, self._imprecise = request, request.candidate, real.imprecise
        self._grader: Any = grader_for(request.gold.writes)
        self._texts = Texts(request.gold.sql, self._candidate.sql)
        self._parts_run = self._costly_runs = 0
        texts = self._grader.queries(opened, self._candidate.sql, _MOST_NODES)
        trees = (tree for sql in texts for tree in _read(opened, sql))
        self.queries = [tree for tree in trees if isinstance(tree, exp.Query)]
        self.failed = [variants[position] for position in self._candidate.failed]
        self.passed = [each for each in variants if each not in self.failed]
        # Which of its columns are meant is judged on all the variants together.
        self._others = [
            (self._counted(each), given)
            for each in (variants if self._candidate.grading.allow_extra_columns else ())
            if not isinstance(given := self._given(each), QueryError)
        ]

    @property
    def is_spent(self) -> bool:
        return self._costly_runs >= _MOST_COSTLY_RUNS

    def fails(self, variant: Variant) -> bool:
        if isinstance(given := self._given(variant), QueryError):
            return True
        pairs = [(self._counted(variant), given), *self._others]
        return 0 in self._grader.compare(pairs, self._texts, self._candidate.grading)[1]

    def run(self, database: Database, sql: str) -> Result:
        self._parts_run += 1
        if self.is_spent or self._parts_run > _MOST_PARTS_RUN:
            raise QueryError("limit", "The search has used its budget.")
        return self._metered(lambda budget: database.run(sql, budget))

    def _counted(self, variant: Variant) -> Any:
        """Give what is expected on a variant, as the task's own verdict would read it."""
        expected = replace(variant.expected, imprecise=self._imprecise)
        return narrowed(expected, self._request.condition_cols)

    def _given(self, variant: Variant) -> Answer:
        def run(budget: Budget) -> Answer:
            sql, golds = self._candidate.sql, [variant.expected]
            return self._grader.run(variant.database, sql, budget, golds, False)

        try:
            return self._metered(run)
        except QueryError as error:
            return error

    def _metered(self, run: Callable[[Budget], T]) -> T:
        """Run SQL on a share of the budget. If that is too little it gets all, but not often."""
        whole = self._candidate.budget
        try:
            return run(Budget(whole.steps // _SHARES, whole.seconds / _SHARES))
        except QueryError as error:
            if error.kind != "limit":
                raise
        self._costly_runs += 1
        return run(whole)
