"""Where an answer and the gold differ, and what rows that test the difference may be like."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.profile import Link, sounds_like_key
from sql_env.server.engines.result import QueryError, Result, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.cells import day_of, position
from sql_env.server.grading.hidden.constraints import (
    MANY_ROWS,
    STRAY_SHARE,
    TaskEvidence,
    make_plan,
)
from sql_env.server.grading.hidden.draft import Constraint, Plan
from sql_env.server.grading.hidden.facts import MOST_KINDS, Facts, folded
from sql_env.server.grading.hidden.goals import Aim, Analysis, AtThreshold, AtValue
from sql_env.server.grading.hidden.names import Mention, Wording
from sql_env.server.grading.hidden.needs import (
    ColumnUse,
    Filter,
    GroupSize,
    Match,
    MoreRows,
    Need,
    Needs,
    Threshold,
    Use,
)
from sql_env.server.grading.hidden.relations import TableRules
from sql_env.server.grading.hidden.row_rules import Formula, RowRules
from sql_env.server.grading.hidden.terms import Term, find_terms

_SHAPING = (Use.GROUPED, Use.SORTED, Use.PERIOD)
"""The uses of a column that only shape its values. The others would loosen a constraint."""
_USUAL_CONSTANTS = {0, 1, 100, ""}
_MOST_OWN_CONSTANTS = 4
_MOST_FILTERS, _MOST_IN_A_GROUP = 24, 50


class Side:
    """The gold's queries, or the answer's, taken together."""

    def __init__(self, queries: Sequence[Analysis], facts: Facts) -> None:
        self.queries = queries
        self.needs = Needs(need for query in queries for need in query.needs.all)
        self.tables = list(dict.fromkeys(table for query in queries for table in query.tables))
        self.reads = list(dict.fromkeys(place for query in queries for place in query.reads))
        self.terms = [term for q in queries for term in find_terms(q.trees, q.names, facts)]
        self.places = {place for term in self.terms for place in term.places}
        self.totals = {
            (call.key, bool(call.find(exp.Distinct)), place)
            for query in queries
            for tree in query.trees
            for call in filter(syntax.is_aggregate, tree.find_all(exp.AggFunc))
            for place in query.names.places_in(call)
        }
        """Each column that is aggregated, and how."""
        self.joins = {link: m for query in queries for link, m in _joins(query, facts).items()}


def _joins(query: Analysis, facts: Facts) -> dict[Link, Match]:
    """Find a query's joins in which a row has one partner at most."""
    by_sources: dict[tuple[int, int], list[tuple[Mention, Mention, Match]]] = defaultdict(list)
    for match in (m for m in query.needs.of(Match) if m.operator == "="):
        for child, parent in ((match.left, match.right), (match.right, match.left)):
            by_sources[child.source, parent.source].append((child, parent, match))
    joins = {}
    for (one, other), pairs in by_sources.items():
        children, parents, matches = zip(*pairs, strict=True)
        columns, referred = (tuple(each.column for each in side) for side in (children, parents))
        found = facts.tables[parents[0].table].repeats(referred)
        if one != other and found.seen <= STRAY_SHARE * found.rows:
            joins[Link(children[0].table, columns, parents[0].table, referred)] = matches[0]
    return joins


class Dispute:
    """A gold and an answer, side by side."""

    def __init__(
        self,
        facts: Facts,
        rules: Mapping[str, TableRules],
        wording: Wording,
        gold: Side,
        answer: Side,
        run: Callable[[str], Result],
    ) -> None:
        """`run` queries the real database, with an agent's guards."""
        self._facts, self._rules, self._wording, self._run = facts, rules, wording, run
        self.gold, self.answer = gold, answer
        self.joins = list(dict.fromkeys([*facts.links, *gold.joins, *answer.joins]))
        known = [{link.child, link.parent} for link in (*facts.links, *gold.joins)]
        self.new_links = [
            link
            for link in answer.joins
            if len(link.columns) == 1 and {link.child, link.parent} not in known
            if not facts.orphan_share(link)
        ]
        """The answer's joins that every real row obeys, between tables that have no other."""

    @cached_property
    def plan(self) -> Plan:
        """Keep the gold's constraints. The answer only adds tables, links and values to aim at."""
        gold, answer = self.gold, self.answer
        others = answer.tables if answer.queries else self._facts.tables
        tables = list(dict.fromkeys([*gold.tables, *others]))
        own = Needs([*gold.needs.all, *(answer.joins[link] for link in self.new_links)])
        task = TaskEvidence(self._facts, self._rules_read(), own, self._wording, tables, gold.reads)
        added = filter(None, map(self._admitted, self._few_needs()))
        both = replace(task, needs=Needs([*gold.needs.all, *added]))
        return replace(make_plan(task), needs=both.needs, sides=both.sides_through(task.links))

    def aims(self) -> Iterator[tuple[Analysis, Aim]]:
        """Aim at each condition or LIMIT that only one side has, and name the query that has it."""
        for side, other in ((self.answer, self.gold), (self.gold, self.answer)):
            for query in side.queries:
                nodes = {id(node) for tree in query.trees for node in tree.walk()}
                for need in self.plan.needs.all:
                    if isinstance(need, (Filter, Threshold)) and id(need.node) in nodes:
                        terms = find_terms([need.node], query.names, self._facts)
                        if not (terms and terms[0].is_condition and terms[0] in other.terms):
                            yield from ((query, aim) for aim in _aims_at(need))
                limits = (n for n in query.needs.of(MoreRows) if n not in other.needs.of(MoreRows))
                yield from (
                    (query, MoreRows(limit.count + 1)) for limit in limits if limit.count > 1
                )

    def columns(self) -> tuple[list[ColumnRef], list[ColumnRef]]:
        """List the columns of the terms that only one side has, and then the others, but no key."""
        gold, answer, plan = self.gold, self.answer, self.plan
        free = (gold.places | answer.places) - plan.foreign_keys() - plan.referred_to
        own = {place for term in set(gold.terms) ^ set(answer.terms) for place in term.places}
        own |= {place for *_, place in gold.totals ^ answer.totals}
        return sorted(free & own), sorted(free - own)

    def could_occur(self, place: ColumnRef, value: Value, literal: Value = None) -> bool:
        """Whether a value that the gold does not suggest could be in a real row one day."""
        column = self._facts.column(place)
        if value is None:
            is_expected = place in self.gold.needs.columns(Use.NULL_AWARE)
            return column.has_nulls and (is_expected or place not in self.gold.reads)
        if value in column.values:
            return True
        if column.has_few_kinds or not column.format.fits(value):
            return False
        if not isinstance(value, str) or day_of(value):
            return column.has_usual_sign(value) and column.is_on_scale(value)
        # An answer may allow for another spelling, or for a placeholder, that the data never has.
        filters = (found for found in self.gold.needs.of(Filter) if found.mention.place == place)
        asked = [folded(found.sides.literal) for found in filters]
        if value == literal or folded(value) in (*asked, *map(folded, column.values)):
            return self._is_real(place, value)
        # No new name turns up among a few, and none holds the whole of a name of several words.
        is_extended = any(" " in name and name in folded(value) for name in asked)
        return (
            len(column.counts) > MOST_KINDS and len(column.codes) >= MANY_ROWS and not is_extended
        )

    def laws(self) -> list[Term]:
        """List the answer's terms that may rest on a fact of the data, and not on a look at it.

        `id IN (3, 7)` agrees with the gold's condition in every real row, but only by being copied.
        So may any constant of an answer that has many, or that only adds to the gold.
        """
        own = {term: self._own_constants(term) for term in self.answer.terms}
        unusual = set().union(*own.values()) - _USUAL_CONSTANTS
        is_suspect = len(unusual) > _MOST_OWN_CONSTANTS or self.gold.places <= self.answer.places

        def may_be_copied(term: Term) -> bool:
            picks_rows = term.is_condition and any(map(self._picks_rows, term.places))
            return bool(own[term] if picks_rows else is_suspect and own[term] & unusual)

        return [term for term in own if not may_be_copied(term)]

    def _own_constants(self, term: Term) -> set[Value]:
        """Give a term's constants, less those that hold one of the gold's or of the question's."""
        golds = (constant for term in self.gold.terms for constant in term.constants)
        told = {str(constant).strip("%") for constant in (*golds, *self._wording.stated)}
        return {
            constant
            for constant in term.constants
            if str(constant) not in told
            if not any(len(text) > 3 and text in str(constant) for text in told)
        }

    def _picks_rows(self, place: ColumnRef) -> bool:
        column = self._facts.column(place)
        is_name = position(column.examples[0]) is None and column.repeated is not None
        is_id = place in self.plan.foreign_keys() or sounds_like_key(f"_{place[1]}")
        is_shown = place in self.gold.needs.columns(Use.SHOWN)
        return (is_name or is_id or is_shown) and len(column.counts) > 2

    def _rules_read(self) -> dict[str, TableRules]:
        """Drop each formula with a column that neither query reads. It would only undo edits."""
        read = {*self.gold.reads, *self.answer.places}

        def trimmed(relation: Constraint) -> Constraint:
            if not isinstance(relation, RowRules) or not self.answer.queries:
                return relation
            kept = (
                rule
                for rule in relation.rules
                if not isinstance(rule, Formula) or rule.columns(relation.table) <= read
            )
            return replace(relation, rules=tuple(kept))

        return {name: list(map(trimmed, own)) for name, own in self._rules.items()}

    def _few_needs(self) -> Iterator[Need]:
        """Yield the answer's needs, less those that would make a draft as large as it likes."""
        needs = self.answer.needs
        yield from needs.of(Filter)[:_MOST_FILTERS]
        yield from needs.of(Threshold)[:_MOST_FILTERS]
        yield from (need for need in needs.of(GroupSize) if need.count <= _MOST_IN_A_GROUP)
        yield from (need for need in needs.of(ColumnUse) if need.use in _SHAPING)
        yield from needs.of(Match)
        yield from needs.of(MoreRows)

    def _admitted(self, need: Need) -> Need | None:
        """Trim one of the answer's needs to what real rows could meet."""
        if not isinstance(need, Filter):
            return need
        place, sides = need.mention.place, need.sides
        passing, missing = (
            tuple(value for value in side if self.could_occur(place, value, sides.literal))
            for side in (sides.passing, sides.missing)
        )
        admitted = replace(need, sides=replace(sides, passing=passing, missing=missing))
        return admitted if passing else None

    def _is_real(self, place: ColumnRef, value: Value) -> bool:
        table, column = quote(self._facts.tables[place[0]].name), self._facts.sql_name(place)
        with suppress(QueryError):
            sql = f"SELECT 1 FROM {table} WHERE {column} = {sql_literal(value)} LIMIT 1"
            return bool(self._run(sql).rows)
        return False


def _aims_at(need: Filter | Threshold) -> list[Aim]:
    if isinstance(need, Threshold):
        return [AtThreshold(need, side) for side in (0, 1, -1)]
    missing = [AtValue(need, value) for value in need.sides.missing[:2]]
    passing = [AtValue(need, value) for value in need.sides.passing[:3]]
    return [*(missing or [AtValue(need, None, is_any_miss=True)]), *passing]
