"""Search for drafts with a list of strategies, and keep the few that expose the most mutants."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from random import Random
from typing import Any

from sql_env.server.engines.contract import Database, ScratchDatabase
from sql_env.server.engines.result import QueryError, Result, Value
from sql_env.server.grading.compare.expected import is_blank, round_expected
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.ambiguity import Standard, definite_result, standard_for
from sql_env.server.grading.hidden.bench import Bench, FairDraft
from sql_env.server.grading.hidden.constraints import TaskEvidence, make_plan
from sql_env.server.grading.hidden.draft import Draft, Plan
from sql_env.server.grading.hidden.edits import Editor
from sql_env.server.grading.hidden.enforcer import with_fewer_rules
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.goals import Aim, Analysis, AtValue, Mutant, Twins
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.needs import Filter, Use
from sql_env.server.grading.hidden.relations import TableRules
from sql_env.server.grading.hidden.rows import RARE_RECIPES, RECIPES, Recipe, RowGenerator

_FEWEST, _MOST = 4, 9
_CANDIDATES = 12
_TRIES = 36
_LAST_TRIES, _LAST_ROWS = 36, 600
_SURE_TO_BE_KEPT = 3
_ROUNDS = 6
_BLANKS_A_ROUND = 2
_LOADS, _LOADS_A_MUTANT = 80, 8
"""The budget, in drafts loaded. It is not a time, so that variants never depend on the machine."""


@dataclass(frozen=True, slots=True)
class Variant:
    """A hidden database, and what the gold gives on it."""

    database: Database
    expected: Any
    """An `Expected` for a query, and an `ExpectedChanges` for a write."""


@dataclass(frozen=True, slots=True)
class Target:
    """What hidden rows must test: a gold query, or the probes that stand for a write."""

    queries: Sequence[Gold]
    real: Result
    """What the first gives on the real database."""
    admits: Callable[[ScratchDatabase], bool] | None = None
    """Has the last word on each set of rows."""
    expect: Callable[[Variant], Variant] = lambda variant: variant
    """Puts what the task expects in place of what the first query gives. Raises QueryError."""


def make_variants(
    facts: Facts,
    rules: Mapping[str, TableRules],
    gold: Gold,
    wording: Wording,
    real: Result,
    seed: int = 0,
    admits: Callable[[ScratchDatabase], bool] | None = None,
) -> tuple[Variant, ...]:
    """Make a gold's variants, which are the same for the same task and data.

    There are none if the gold is ambiguous on every draft. Where the gold only stands for a write,
    `admits` has the last word on each set of rows.
    """
    with closing(facts.database.empty_copy(facts.longest_value)) as scratch:
        try:
            query = Analysis(gold.tree, facts, scratch.run, scratch.columns_read(gold.sql))
        except QueryError:
            return ()
        if not query.tables:
            return ()
        task = TaskEvidence(facts, rules, query.needs, wording, query.tables, query.reads)
        standard = standard_for(gold, query.names, wording, facts.database, real)
        standard = replace(standard, admits=admits)
        bench, random = Bench(scratch, gold, query.mutants()), Random(f"{seed} {gold.sql}")
        editor = Editor(query.queries, query.names, bench.rows)
        search = _run_strategies(_Search(bench, editor, random, standard, make_plan(task)), task)
        variants = tuple(_finished(search, _best(search.found, real)))
    if facts.declared and gives_one_result(variants) and not is_blank(real):
        # The real rows obey the rules and give the gold something to find, but no draft did both.
        # On such variants any answer would pass.
        free = make_variants(with_fewer_rules(facts), rules, gold, wording, real, seed, admits)
        return variants if gives_one_result(free) else free
    return variants


def gives_one_result(found: Sequence[Variant | FairDraft], decimals: int | None = None) -> bool:
    """Whether one constant would pass them all, as it would if there were none."""
    results = [each.expected for each in found]
    if decimals is not None:
        results = [round_expected(expected, decimals) for expected in results]
    return all(other.accepts(results[0].gold) for other in results[1:])


@dataclass(frozen=True, slots=True)
class _Search:
    """The state of a search. A strategy takes one, and gives one with more drafts."""

    bench: Bench
    editor: Editor
    random: Random
    standard: Standard
    plan: Plan
    drafts: tuple[FairDraft, ...] = ()
    """The drafts that were found under this plan."""
    earlier: tuple[FairDraft, ...] = ()

    @property
    def found(self) -> tuple[FairDraft, ...]:
        return self.earlier + self.drafts

    def adding(self, drafts: Iterable[FairDraft]) -> "_Search":
        return replace(self, drafts=(*self.drafts, *drafts))

    def judged(self, draft: Draft, *, even_blank: bool = False) -> FairDraft | None:
        return self.bench.judged(draft, self.standard, even_blank=even_blank)

    def draw(self, recipe: Recipe) -> Draft:
        empty = Draft(self.plan, self.random, {})
        return RowGenerator(self.plan, recipe, self.random).fill(empty, self.plan.tables_needed)


def _run_strategies(search: _Search, task: TaskEvidence) -> _Search:
    """Try each strategy in turn, and again under a looser plan if the gold's result never varies.

    A gold may look for what the real data never has, such as a repeated name. The columns that it
    does not show lose their constraints first, and then all that it reads.
    """
    unshown = [place for place in task.reads if place not in task.needs.columns(Use.SHOWN)]
    for loosened in (None, unshown, task.reads):
        if loosened is not None:
            plan = make_plan(task.loosening(loosened))
            search = replace(search, plan=plan, drafts=(), earlier=search.found)
        for strategy in _STRATEGIES:
            search = strategy(search)
        if not gives_one_result(search.found):
            break
    return search


def _random_rows(search: _Search, recipes: Sequence[Recipe] = RECIPES) -> _Search:
    """Draw rows until the gold finds something in enough drafts, adding rows where it does not."""
    found, telling = [], 0
    for recipe in islice(cycle(recipes), _TRIES):
        draft = search.draw(recipe)
        for fair in filter(None, map(search.judged, chain([draft], search.editor.rescues(draft)))):
            found.append(fair)
            if not fair.is_blank:
                telling += 1
                break
        if telling == _CANDIDATES:
            break
    return search.adding(found)


def _rare_rows(search: _Search) -> _Search:
    """Try the rare recipes, if the usual ones gave too few drafts or only one result."""
    is_enough = len(search.drafts) >= _FEWEST and not gives_one_result(search.drafts)
    return search if is_enough else _random_rows(search, RARE_RECIPES)


def _lower_standard(search: _Search) -> _Search:
    """Accept drafts with fewer rows or open choices, if the gold has given only one result."""
    has_choices = bool(search.bench.gold.readings)
    lower = replace(search.standard, fewest_rows=0, allows_choices=has_choices)
    if lower == search.standard or not gives_one_result(search.drafts):
        return search
    return _random_rows(replace(search, standard=lower))


def _another_result(search: _Search) -> _Search:
    """Edit a draft until it gives another result, if the gold has given only one, such as "yes"."""
    filters = search.plan.needs.of(Filter)[:8]
    aims: list[Aim] = [*(AtValue(found, None, is_any_miss=True) for found in filters), Twins()]
    for base in search.drafts[:2] if gives_one_result(search.drafts) else ():
        edits = (edit for aim in aims for edit in search.editor.edits(base.draft, aim))
        for fair in filter(None, map(search.judged, edits)):
            if not base.expected.accepts(fair.expected.gold):
                return search.adding([fair])
    return search


def _aimed_edits(search: _Search) -> _Search:
    """Edit one draft each round, so that it exposes as many survivors as will go together."""
    bench = search.bench
    bases = sorted((d for d in search.drafts if not d.is_blank), key=lambda d: -len(d.exposed))
    waiting = [mutant for mutant in bench.survivors(bases[:_SURE_TO_BE_KEPT]) if mutant.aim]
    budget = bench.loads + _LOADS + _LOADS_A_MUTANT * len(waiting)
    failed: set[Mutant] = set()
    for base in islice(cycle(bases), _ROUNDS):
        edited = _EditedDraft(search, base.draft)
        for mutant in list(waiting):
            if bench.loads <= budget and not edited.add(mutant):
                if mutant in failed:
                    waiting.remove(mutant)  # Most likely it means the same as the gold.
                failed.add(mutant)
        drafts = [edited.draft] * bool(edited.exposed) + edited.blanks[:_BLANKS_A_ROUND]
        for fair in filter(None, (search.judged(draft, even_blank=True) for draft in drafts)):
            search = search.adding([fair])
            waiting = [mutant for mutant in waiting if mutant not in fair.exposed]
    return search


def _rows_for_survivors(search: _Search) -> _Search:
    """Draw more rows, for mutants that no edit can aim at, such as another way to rank."""
    alive, rows_left = search.bench.survivors(search.found), _LAST_ROWS
    for recipe in islice(cycle(RECIPES[::-1]), _LAST_TRIES):
        if not alive or rows_left <= 0:
            break
        draft = search.draw(recipe)
        rows_left -= sum(map(len, draft.tables.values()))
        if search.bench.exposes_any(draft, alive) and (fair := search.judged(draft)):
            search = search.adding([fair])
            alive = [mutant for mutant in alive if mutant not in fair.exposed]
    return search


_STRATEGIES: tuple[Callable[[_Search], _Search], ...] = (
    _random_rows,
    _rare_rows,
    _lower_standard,
    _another_result,
    _aimed_edits,
    _rows_for_survivors,
)


class _EditedDraft:
    """One draft, edited again and again. No edit may undo what an earlier one achieved."""

    def __init__(self, search: _Search, draft: Draft) -> None:
        self._search = search
        self.draft = draft
        self.exposed: list[Mutant] = []
        self.blanks: list[Draft] = []
        """Drafts that expose a mutant only by leaving the gold nothing to find."""

    def add(self, mutant: Mutant) -> bool:
        """Whether any edit exposes this mutant, even one that must wait for another draft."""
        bench, standard = self._search.bench, self._search.standard
        is_possible, blank = False, None
        for edit in self._edits(mutant):
            with suppress(QueryError), bench.holding(edit):
                if not bench.exposes(bench.result(), mutant):
                    continue
                if (expected := definite_result(bench.gold, bench.scratch, standard)) is None:
                    continue
                earlier = [] if edit is self.draft else self.exposed
                if bench.finds_nothing(expected):
                    blank = edit
                elif all(bench.exposes(expected, each) for each in (mutant, *reversed(earlier))):
                    self.draft, self.exposed = edit, [*self.exposed, mutant]
                    return True
                else:
                    is_possible = True
        if blank and not is_possible:
            self.blanks.append(blank)
        return is_possible or blank is not None

    def _edits(self, mutant: Mutant) -> Iterator[Draft]:
        yield self.draft
        if mutant.aim:
            yield from self._search.editor.edits(self.draft, mutant.aim)


def _best(candidates: Sequence[FairDraft], real: Result) -> list[FairDraft]:
    """Choose a few drafts that expose the most mutants, and on which the gold's result varies."""
    chosen: list[FairDraft] = []

    def worth(candidate: FairDraft) -> tuple[bool, int, bool, int]:
        new = candidate.exposed.difference(*(c.exposed for c in chosen))
        is_novel = all(c.expected.gold.rows != candidate.expected.gold.rows for c in chosen)
        return bool(new) and not candidate.is_blank, len(new), is_novel, len(candidate.exposed)

    while len(chosen) < _MOST:
        # One row says less than many, so such a gold gets one variant more.
        is_short = len(chosen) < _FEWEST + (len(real.rows) <= 1)
        scored = ((worth(c), c) for c in candidates if c not in chosen)
        options = [(w, c) for w, c in scored if w[1] or (is_short and not c.is_blank)]
        if not options:
            break
        chosen.append(max(options, key=lambda option: option[0])[1])
    # No constant may pass: neither the real result, nor one that is given only on hidden data.
    for constant in (real, *(c.expected.gold for c in chosen[:1])):
        if all(c.expected.accepts(constant) for c in chosen):
            others = [c for c in candidates if not c.expected.accepts(constant)]
            chosen += [max(others, key=lambda c: not c.is_blank)] if others else []
    # A pasted list would earn credit for any values that the gold always has, whatever their order.
    always = _values(real).intersection(*(_values(c.expected.gold) for c in chosen))
    others = [c for c in candidates if not c.is_blank]
    fewest = min(others, key=lambda c: len(always & _values(c.expected.gold)), default=None)
    if len(always) > 1 and fewest and not always <= _values(fewest.expected.gold):
        chosen.append(fewest)
    return chosen


def _values(result: Result) -> set[Value]:
    return set(chain.from_iterable(result.rows))


def _finished(search: _Search, chosen: Sequence[FairDraft]) -> Iterator[Variant]:
    """Fill the tables that the gold does not read, as an answer may, and shuffle all rows."""
    for fair, recipe in zip(chosen, cycle(RECIPES[:6]), strict=False):
        plan = fair.draft.plan
        rest = [name for name in plan.facts.tables if name not in plan.tables_needed]
        variant = _filled(search, fair.draft, recipe, rest)
        if variant is None and search.standard.admits:
            # A write cannot delete a row that another refers to.
            children = _referring_to(plan.gold_tables, plan)
            variant = _filled(search, fair.draft, recipe, [n for n in rest if n not in children])
        if variant:
            yield variant


def _filled(search: _Search, draft: Draft, recipe: Recipe, tables: list[str]) -> Variant | None:
    bench = search.bench
    draft = RowGenerator(draft.plan, recipe, search.random).fill(draft.copy(), tables)
    for rows in draft.tables.values():
        search.random.shuffle(rows)
    with suppress(QueryError), bench.holding(draft):
        if (expected := definite_result(bench.gold, bench.scratch, search.standard)) is not None:
            return Variant(bench.scratch.snapshot(), expected)
    return None


def _referring_to(tables: Sequence[str], plan: Plan) -> list[str]:
    """List these tables, and all that refer to them through any others."""
    found = list(tables)
    for name in found:  # The list grows as it is read.
        found += {link.child for link in plan.links if link.parent == name}.difference(found)
    return found
