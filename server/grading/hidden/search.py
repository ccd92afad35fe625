"""Make candidate variants for a gold, and keep the few that tell most mutants from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice
from random import Random

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Database, ScratchDatabase
from sql_env.server.engines.result import QueryError, Result, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.compare.expected import Expected, round_expected
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.ambiguity import (
    Bench,
    FairDraft,
    fair_rewrites,
    rows_taken_for_granted,
    without_needless_guards,
)
from sql_env.server.grading.hidden.clues import read_clues
from sql_env.server.grading.hidden.constraints import Plan, make_plan
from sql_env.server.grading.hidden.draft import Draft
from sql_env.server.grading.hidden.edits import Editor
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.goals import Aim, AtValue, Mutant, Mutator, Twins
from sql_env.server.grading.hidden.names import Names, Wording
from sql_env.server.grading.hidden.relations import TableRules
from sql_env.server.grading.hidden.rows import RARE_RECIPES, RECIPES, Recipe, RowGenerator

_SURE_TO_BE_KEPT = 3
_ROUNDS = 6
_BLANKS_A_ROUND = 2
_LOADS, _LOADS_A_MUTANT = 80, 8
"""The budget, in drafts loaded. It is not a time, so that variants never depend on the machine."""


def sharpened(bench: Bench, editor: Editor, candidates: Sequence[FairDraft]) -> list[FairDraft]:
    """Each round edits one candidate, and packs into it as many exposures as will go together."""
    bases = sorted((c for c in candidates if not c.is_blank), key=lambda c: -len(c.exposed))
    settled = bench.broken.union(*(base.exposed for base in bases[:_SURE_TO_BE_KEPT]))
    waiting = [mutant for mutant in bench.mutants if mutant.aim and mutant not in settled]
    budget = bench.loads + _LOADS + _LOADS_A_MUTANT * len(waiting)
    failed: set[Mutant] = set()
    found: list[FairDraft] = []
    for base in islice(cycle(bases), _ROUNDS):
        edited = _EditedDraft(bench, editor, base.draft)
        for mutant in list(waiting):
            if bench.loads <= budget and not edited.add(mutant):
                if mutant in failed:
                    waiting.remove(mutant)  # Most likely it means the same as the gold.
                failed.add(mutant)
        drafts = [edited.draft] * bool(edited.exposed) + edited.blanks[:_BLANKS_A_ROUND]
        for candidate in filter(None, (bench.judged(d, even_blank=True) for d in drafts)):
            found.append(candidate)
            waiting = [mutant for mutant in waiting if mutant not in candidate.exposed]
    return found


class _EditedDraft:
    """One draft, edited again and again. No edit may undo what an earlier one achieved."""

    def __init__(self, bench: Bench, editor: Editor, draft: Draft) -> None:
        self._bench = bench
        self._editor = editor
        self.draft = draft
        self.exposed: list[Mutant] = []
        self.blanks: list[Draft] = []
        """Drafts that expose a mutant only by leaving the gold nothing to find."""

    def add(self, mutant: Mutant) -> bool:
        """Whether any edit exposes this mutant, even one that must wait for another draft."""
        bench, is_possible, blank = self._bench, False, None
        for edit in self._edits(mutant):
            with suppress(QueryError), bench.holding(edit):
                if not any(bench.exposed(bench.result(), [mutant])):
                    continue
                if (expected := bench.firm_result()) is None:
                    continue
                wanted = [*self.exposed, mutant]
                if bench.finds_nothing(expected):
                    blank = edit
                elif list(bench.exposed(expected, wanted)) == wanted:
                    self.draft, self.exposed = edit, wanted
                    return True
                else:
                    is_possible = True
        if blank and not is_possible:
            self.blanks.append(blank)
        return is_possible or blank is not None

    def _edits(self, mutant: Mutant) -> Iterator[Draft]:
        yield self.draft
        if mutant.aim:
            yield from self._editor.edits(self.draft, mutant.aim)


def with_another_result(
    bench: Bench, editor: Editor, candidates: Sequence[FairDraft]
) -> Iterator[FairDraft]:
    """For a gold that has given one result so far, such as "yes" or 1: rows that give another."""
    for base in candidates[:2]:
        filters = base.draft.plan.clues.filters[:8]
        aims: list[Aim] = [AtValue(found, None, is_any_miss=True) for found in filters]
        for aim in [*aims, Twins()]:
            for edit in editor.edits(base.draft, aim):
                candidate = bench.judged(edit)
                if candidate and not base.expected.accepts(candidate.expected.gold):
                    yield candidate


_FEWEST, _MOST = 4, 9
_CANDIDATES = 12
_TRIES = 36
_LAST_TRIES, _LAST_ROWS = 36, 600


@dataclass(frozen=True, slots=True)
class Variant:
    """A hidden database, and what the gold gives on it."""

    database: Database
    expected: Expected


def make_variants(
    facts: Facts,
    rules: Mapping[str, TableRules],
    gold: Gold,
    wording: Wording,
    real: Result,
    seed: int = 0,
    admits: Callable[[ScratchDatabase], bool] | None = None,
) -> tuple[Variant, ...]:
    """The same for the same task and data. There are none if the gold is arbitrary on every try.

    `admits` has the last word on each set of rows, where the gold only stands for a write.
    """
    with closing(facts.database.empty_copy(facts.longest_value)) as scratch:
        try:
            search = _Search(scratch, facts, rules, gold, wording, real, seed, admits)
        except QueryError:
            return ()
        return tuple(search.finished(_best(search.candidates(), real)))


def gives_one_result(found: Sequence[Variant | FairDraft], decimals: int | None = None) -> bool:
    """Whether one constant would pass them all, as it would if there were none."""
    results = [each.expected for each in found]
    if decimals is not None:
        results = [round_expected(expected, decimals) for expected in results]
    return all(other.accepts(results[0].gold) for other in results[1:])


def _best(candidates: list[FairDraft], real: Result) -> list[FairDraft]:
    """Few that between them expose the most mutants, and on which the gold's result varies."""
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


def _queries_of(gold: Gold, facts: Facts) -> tuple[list[exp.Query], dict[str, exp.Query]]:
    """The trees of the gold and the views under it; and, by name, those and its WITH queries."""
    trees = [gold.tree] if gold.tree else []
    named = dict(zip([""], trees, strict=False))
    for tree in trees:  # grows as it goes
        named |= {cte.alias.lower(): cte.this for cte in tree.find_all(exp.CTE)}
        for name in syntax.tables_read(tree):
            is_new_view = name not in named and name in facts.views
            if is_new_view and (view := syntax.parse(facts.views[name], gold.engine)):
                trees.append(view)
                named[name] = view
    return trees, named


class _Search:
    def __init__(
        self,
        scratch: ScratchDatabase,
        facts: Facts,
        rules: Mapping[str, TableRules],
        gold: Gold,
        wording: Wording,
        real: Result,
        seed: int,
        admits: Callable[[ScratchDatabase], bool] | None,
    ) -> None:
        self._facts, self._rules, self._wording = facts, rules, wording
        self._random = Random(f"{seed} {gold.sql}")
        touched = scratch.columns_read(gold.sql)
        # SQLite does not report a table that is only joined with USING, nor a view only counted.
        trees, queries = _queries_of(gold, facts)
        named = [*(t for t, _ in touched), *(t for tree in trees for t in syntax.tables_read(tree))]
        self._tables = [table for table in dict.fromkeys(named) if table in facts.tables]
        self._reads = [place for place in touched if facts.has(place)]
        names = Names(facts, self._reads, trees, scratch.run)
        self._clues = read_clues(trees, names, facts)
        mutants = Mutator(gold.tree, names, self._clues, facts).mutants() if gold.tree else []
        self._bench = Bench(scratch, gold, fair_rewrites(gold, names, wording, real), mutants)
        self._bench.fewest_rows = rows_taken_for_granted(gold, real)
        self._bench.admits = admits
        self._bench.must_run = without_needless_guards(gold, facts.database)
        self._has_choices = bool(gold.readings)
        self._editor = Editor(queries, names, self._bench)

    def candidates(self) -> list[FairDraft]:
        """Random rows, then edits of the best of them.

        A gold may look for what the real data never has, such as a repeated name. Only if its
        result never varies otherwise do columns lose their rules: first those it does not show.
        """
        found: list[FairDraft] = []
        unshown = [place for place in self._reads if place not in self._clues.shown]
        for loosened in ([], unshown, self._reads) if self._tables else ():
            plan = self._plan(loosened)
            dealt = list(self._dealt(plan, RECIPES))
            if len(dealt) < _FEWEST or gives_one_result(dealt):
                dealt += self._dealt(plan, RARE_RECIPES)
            if gives_one_result(dealt) and self._accept_weaker_drafts():
                dealt += self._dealt(plan, RECIPES)
            if gives_one_result(dealt):
                dealt += list(islice(with_another_result(self._bench, self._editor, dealt), 1))
            found += dealt + sharpened(self._bench, self._editor, dealt)
            found += list(self._dealt_for_survivors(plan, found))
            if not gives_one_result(found):
                break
        return found

    def _accept_weaker_drafts(self) -> bool:
        """Settle for drafts with fewer rows or open choices. False if that would change nothing."""
        bench = self._bench
        before = bench.fewest_rows, bench.allows_choices
        bench.fewest_rows, bench.allows_choices = 0, self._has_choices
        return before != (bench.fewest_rows, bench.allows_choices)

    def _plan(self, loosened: Sequence[ColumnRef]) -> Plan:
        facts, clues = self._facts, self._clues
        return make_plan(
            facts, self._rules, clues, self._wording, self._tables, self._reads, loosened
        )

    def _dealt(self, plan: Plan, recipes: Sequence[Recipe]) -> Iterator[FairDraft]:
        telling = 0
        for recipe in islice(cycle(recipes), _TRIES):
            draft = self._deal(plan, recipe)
            for version in chain([draft], self._editor.rescues(draft)):
                if candidate := self._bench.judged(version):
                    yield candidate
                    if not candidate.is_blank:
                        telling += 1
                        break
            if telling == _CANDIDATES:
                return

    def _dealt_for_survivors(self, plan: Plan, found: list[FairDraft]) -> Iterator[FairDraft]:
        """More random rows, for mutants that no edit can aim at, such as another way to rank."""
        bench = self._bench
        exposed = bench.broken.union(*(candidate.exposed for candidate in found))
        alive = [mutant for mutant in bench.mutants if mutant not in exposed]
        rows_left = _LAST_ROWS if alive else 0
        for recipe in islice(cycle(RECIPES[::-1]), _LAST_TRIES):
            if rows_left <= 0:
                return
            draft = self._deal(plan, recipe)
            rows_left -= sum(map(len, draft.tables.values()))
            if bench.exposes_any(draft, alive) and (candidate := bench.judged(draft)):
                yield candidate
                if not (alive := [mutant for mutant in alive if mutant not in candidate.exposed]):
                    return

    def _deal(self, plan: Plan, recipe: Recipe) -> Draft:
        empty = Draft(plan, self._random, {})
        return RowGenerator(plan, recipe, self._random).fill(empty, plan.needed)

    def finished(self, chosen: list[FairDraft]) -> Iterator[Variant]:
        """Fill the tables that the gold does not read, as an answer may, and shuffle all rows."""
        for candidate, recipe in zip(chosen, cycle(RECIPES[:6]), strict=False):
            plan = candidate.draft.plan
            rest = [name for name in self._facts.tables if name not in plan.needed]
            variant = self._filled(candidate.draft, recipe, rest)
            if variant is None and self._bench.admits:
                # A write cannot delete a row that another refers to.
                children = _referring_to(self._tables, plan)
                variant = self._filled(
                    candidate.draft, recipe, [n for n in rest if n not in children]
                )
            if variant:
                yield variant

    def _filled(self, draft: Draft, recipe: Recipe, tables: list[str]) -> Variant | None:
        bench, random = self._bench, self._random
        draft = RowGenerator(draft.plan, recipe, random).fill(draft.copy(), tables)
        for rows in draft.tables.values():
            random.shuffle(rows)
        with suppress(QueryError), bench.holding(draft):
            if (expected := bench.firm_result()) is not None:
                return Variant(bench.scratch.snapshot(), expected)
        return None


def _referring_to(tables: Sequence[str], plan: Plan) -> list[str]:
    """These tables, and all that refer to them through any others."""
    found = list(tables)
    for name in found:  # grows as it goes
        found += {link.child for link in plan.links if link.parent == name}.difference(found)
    return found
