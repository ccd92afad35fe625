"""Search for plausible rows on which one answer and the gold give different results.

Variants are made from the gold alone. So they miss what an answer adds, and may break a fact that
it relies on. This search knows both queries. Its random choices never depend on the answer's text.

It invents numbers and dates, but no zero, negative or NULL where the column has none, and never
another spelling of a real value. So `AND price > 0` and `IN ('USA', 'U.S.')` are not punished.
An answer that is too large or deep to parse meets drafts that are not aimed, and is not excused.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, cycle, islice
from random import Random
from typing import Protocol

from sqlglot import exp

from sql_env.server.engines.contract import Database
from sql_env.server.engines.result import QueryError, Result, Row, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.hidden.ambiguity import Standard, definite_result, standard_for
from sql_env.server.grading.hidden.bench import Bench
from sql_env.server.grading.hidden.cells import day_of, moved
from sql_env.server.grading.hidden.dispute import Dispute, Side
from sql_env.server.grading.hidden.draft import Draft, Record
from sql_env.server.grading.hidden.edits import Editor
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.frames import RealFamilies
from sql_env.server.grading.hidden.goals import Analysis, Twins
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.needs import MoreRows
from sql_env.server.grading.hidden.plausibility import Plausibility
from sql_env.server.grading.hidden.relations import TableRules
from sql_env.server.grading.hidden.rows import RECIPES, Recipe, RowGenerator
from sql_env.server.grading.hidden.search import Target, Variant

# The budget is in drafts, never in time, so that no verdict depends on the machine.
_FEWEST_DRAFTS, _DRAFTS_AN_AIM, _MOST_DRAFTS = 8, 4, 64
_ROWS_A_DRAFT = 150
"""A larger draft counts as several."""
_AIMS_A_BASE, _EDITS_AN_AIM = 4, 2
_CORRECTIONS = 8

_Edits = Callable[[Draft], Iterator[Draft]]


class Answer(Protocol):
    """An agent's SQL. All of it, and any part of it, runs only through these methods."""

    @property
    def queries(self) -> Sequence[exp.Query]:
        """Its tree, or those of a write's probes. There are none if it cannot be read."""

    @property
    def passed(self) -> Sequence[Variant]:
        """The task's variants on which it matches the gold."""

    @property
    def failed(self) -> Sequence[Variant]:
        """The task's other variants."""

    @property
    def is_spent(self) -> bool:
        """Whether it has used all the work that it may."""

    def fails(self, variant: Variant) -> bool:
        """Whether it gives another result there than is expected, or an error."""

    def run(self, database: Database, sql: str) -> Result:
        """Run a query that holds a part of it. Raises QueryError."""


def find_counterexample(
    facts: Facts,
    rules: Mapping[str, TableRules],
    wording: Wording,
    target: Target,
    answer: Answer,
    seed: int,
) -> Variant | None:
    """Return a plausible database on which the answer fails, if one can be found.

    A variant that it has failed comes first, and counts only for its plausible rows.
    """
    with closing(facts.database.empty_copy(facts.longest_value)) as scratch:
        try:
            golds = [
                Analysis(q.tree, facts, scratch.run, scratch.columns_read(q.sql))
                for q in target.queries
            ]
        except QueryError:
            golds = []
        if not any(query.tables for query in golds):
            return next(iter(answer.failed), None)
        on_real = partial(answer.run, facts.database)
        own = [Analysis(tree, facts, on_real) for tree in answer.queries]
        dispute = Dispute(facts, rules, wording, Side(golds, facts), Side(own, facts), on_real)
        gold = target.queries[0]
        standard = standard_for(gold, golds[0].names, wording, facts.database, target.real)
        trials = _Trials(
            Bench(scratch, gold, ()),
            replace(standard, admits=target.admits),
            target,
            answer,
            dispute,
            Random(f"{seed} {gold.sql}"),
        )
        return next(filter(None, map(trials.confirmed, answer.failed)), None) or trials.search()


class _Trials:
    """Makes drafts that are aimed at a dispute, and tries the answer on them."""

    def __init__(
        self,
        bench: Bench,
        standard: Standard,
        target: Target,
        answer: Answer,
        dispute: Dispute,
        random: Random,
    ) -> None:
        self._bench, self._standard, self._target, self._answer = bench, standard, target, answer
        self._dispute, self._plan, self._random = dispute, dispute.plan, random
        self._editors = {q: Editor(q.queries, q.names, bench.rows) for q in dispute.gold.queries}
        self._editors |= {q: Editor(q.queries, q.names, self._rows) for q in dispute.answer.queries}
        self._is_blank = bench.finds_nothing(Expected(target.real))
        self._has_followed = False
        """The answer has matched the gold in a result that is neither blank nor the real one."""
        self._last_telling: Draft | None = None
        """The last draft tried, once corrected, if the gold found something in it."""

    def confirmed(self, failed: Variant) -> Variant | None:
        """Try the answer again on the plausible rows of a variant that it has failed."""
        draft = self._draft(self._tables_of(failed, self._plan.facts.tables))
        linked = {table for link in self._dispute.new_links for table in (link.child, link.parent)}
        references = (each for each in self._plan.references if each.tables <= linked)
        if orphaned := [each.table for each in references if not all(each.holds(draft))]:
            return self._exposing(draft.repair(orphaned))
        if corrected := self._plausibility.corrected(failed.database):
            return self._exposing(self._draft(draft.tables | corrected).repair(corrected))
        return failed

    def search(self) -> Variant | None:
        """Try as many drafts as the dispute earns, once every failed variant has been excused."""
        answer, (edits, budget) = self._answer, self._edits_and_budget()
        tried = 0
        for draft in self._drafts(edits):
            if found := self._exposing(draft):
                return found
            tried += 1 + sum(map(len, draft.tables.values())) // _ROWS_A_DRAFT
            if tried >= (_MOST_DRAFTS if self._is_suspect else budget) or answer.is_spent:
                break
        return answer.failed[0] if self._is_suspect else None

    @property
    def _is_suspect(self) -> bool:
        """An answer that has failed a variant is excused once it is seen to follow the gold."""
        return bool(self._answer.failed) and not self._has_followed

    # Trying the answer.

    def _exposing(self, draft: Draft) -> Variant | None:
        """Correct a draft's implausible rows for as long as the answer fails on it."""
        bench, expect, fails = self._bench, self._target.expect, self._answer.fails
        self._last_telling = None
        with suppress(QueryError):
            for _ in range(_CORRECTIONS):
                with bench.holding(draft):
                    result, database = bench.result(), bench.scratch.snapshot(compress=False)
                    self._last_telling = None if bench.finds_nothing(result) else draft
                    if not fails(expect(Variant(database, result))):
                        if self._last_telling and not self._has_followed:
                            self._has_followed = not result.accepts(self._target.real)
                        return None
                    if corrected := self._plausibility.corrected(database):
                        draft = self._draft(draft.copy().tables | corrected).repair(corrected)
                        continue
                    if not (self._last_telling or self._is_blank):
                        return None  # The answer may count on there being such rows.
                    definite = definite_result(bench.gold, bench.scratch, self._standard)
                    variant = definite and expect(Variant(bench.scratch.snapshot(), definite))
                    return variant if variant and fails(variant) else None
        return None

    @cached_property
    def _plausibility(self) -> Plausibility:
        """Nothing is forgiven where the gold finds nothing real, as any answer may then match."""
        dispute = self._dispute
        laws = [] if self._is_blank else dispute.laws()
        return Plausibility(
            self._plan.facts, dispute.gold.terms, laws, dispute.joins, self._answer.run
        )

    def _rows(self, draft: Draft, sql: str) -> list[Row]:
        """Run a part of the answer on a draft."""
        with suppress(QueryError), self._bench.holding(draft):
            return self._answer.run(self._bench.scratch.snapshot(compress=False), sql).rows
        return []

    # The drafts.

    def _edits_and_budget(self) -> tuple[list[_Edits], int]:
        """List the ways to edit a draft. Each that is aimed at a difference earns more drafts."""
        dispute, [gold, *_] = self._dispute, self._editors.values()
        disputed, shared = dispute.columns()
        aimed = [partial(self._editors[query].edits, aim=aim) for query, aim in dispute.aims()]
        aimed += [partial(self._cell_edits, place=place) for place in disputed * 2]
        others = [partial(self._cell_edits, place=place) for place in shared]
        budget = _FEWEST_DRAFTS + _DRAFTS_AN_AIM * len(aimed)
        if self._answer.failed or (aimed and self._plan.needs.of(MoreRows)):
            budget *= 2  # A correction may have removed a true difference, and a LIMIT hides most.
        edits: list[_Edits] = [*aimed, partial(gold.edits, aim=Twins()), self._thinned, *others]
        return edits, min(budget, _MOST_DRAFTS) if dispute.answer.queries else _MOST_DRAFTS

    def _drafts(self, edits: Sequence[_Edits]) -> Iterator[Draft]:
        """Yield drafts without end. One in which the gold finds something is then edited."""
        turns, golds = cycle(edits), cycle(self._dispute.gold.queries)
        for drawn in self._bases():
            for draft in chain([drawn], self._editors[next(golds)].rescues(drawn)):
                yield draft
                if base := self._last_telling:
                    for edit in islice(turns, min(len(edits), _AIMS_A_BASE)):
                        yield from islice(edit(base), _EDITS_AN_AIM)
                    break

    def _bases(self) -> Iterator[Draft]:
        """Take turns between random rows, a variant that the answer has passed, and real rows."""
        variants, needed = iter(self._answer.passed), self._plan.tables_needed
        for recipe in cycle(RECIPES):
            yield self._drawn(
                replace(recipe, whole_rows=recipe.whole_rows or not recipe.sized_groups)
            )
            if variant := next(variants, None):
                yield self._draft(self._tables_of(variant, needed)).repair(needed)
            real = self._real_families.draw(recipe.size, self._random)
            others = self._drawn(recipe).tables if real.keys() < set(needed) else {}
            yield self._draft(others | real).repair(needed)

    def _drawn(self, recipe: Recipe) -> Draft:
        generator = RowGenerator(self._plan, recipe, self._random)
        return generator.fill(self._draft({}), self._plan.tables_needed)

    @cached_property
    def _real_families(self) -> RealFamilies:
        dispute, run = self._dispute, self._plan.facts.database.run_trusted
        return RealFamilies(self._plan, dispute.joins, dispute.gold.terms, run)

    def _cell_edits(self, base: Draft, place: ColumnRef) -> Iterator[Draft]:
        """Put other values in one row, in many, or in new rows that are otherwise like old ones."""
        random, (table, column) = self._random, place
        while rows := base.tables[table]:
            draft, count = base.copy(), random.choice([1, (len(rows) + 1) // 2, len(rows)])
            value, adds = self._other_value(place, rows), random.random() < 0.4
            for row in random.sample(range(len(rows)), count):
                if adds:
                    draft.add(table, rows[row], {column: value})
                else:
                    draft.put(table, row, column, value)
                value = value if random.random() < 0.7 else self._other_value(place, rows)
            yield draft.repair(keep=place)

    def _other_value(self, place: ColumnRef, rows: Sequence[Record]) -> Value:
        """Pick another row's value, a real one, one at a filter's boundary, or an unusual one."""
        random, column = self._random, self._plan.facts.column(place)
        own = random.choice(rows)[place[1]]
        steps = 1, 4 * ((column.greatest or 0) - (column.least or 0))
        if column.has_compact_dates or day_of(own):
            steps = 1, -10_000 if column.has_compact_dates else -364  # The same weekday.
        unusual = (None, *(moved(own, step, column.places) for step in steps))
        options = [own, random.choice(column.examples)]
        options += [
            value for value in dict.fromkeys(unusual) if self._dispute.could_occur(place, value)
        ]
        for sides in self._plan.sides.get(place, ()):
            options += sides.missing[:1]
        return random.choice([v for v in options if not self._plan.is_a_name(place, v)] or [None])

    def _thinned(self, base: Draft) -> Iterator[Draft]:
        """Drop half of a table's rows, and so the row that may have hidden a difference."""
        while True:
            draft, table = base.copy(), self._random.choice(self._plan.gold_tables)
            rows = draft.tables[table]
            draft.tables[table] = self._random.sample(rows, (len(rows) + 1) // 2)
            draft.drop_orphans([table])
            yield draft.repair([table])

    def _draft(self, tables: dict[str, list[Record]]) -> Draft:
        return Draft(self._plan, self._random, tables)

    def _tables_of(self, variant: Variant, names: Iterable[str]) -> dict[str, list[Record]]:
        tables = {name: self._plan.facts.tables[name] for name in names}
        return {
            name: table.records(variant.database.run_trusted(table.all_rows_sql).rows)
            for name, table in tables.items()
        }
