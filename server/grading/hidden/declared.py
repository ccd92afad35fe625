"""Adds a database's declared rules to its facts, less any that no draft can keep."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from random import Random

from sql_env.server.engines.contract import ScratchDatabase
from sql_env.server.engines.result import QueryError
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.bench import Bench
from sql_env.server.grading.hidden.constraints import TaskEvidence, make_plan
from sql_env.server.grading.hidden.draft import Draft
from sql_env.server.grading.hidden.facts import Declared, Facts
from sql_env.server.grading.hidden.mends import names_in, parts_of
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.needs import Needs
from sql_env.server.grading.hidden.relations import TableRules
from sql_env.server.grading.hidden.rows import RECIPES, RowGenerator

Condition = tuple[str, str]
"""A rule as it runs: its table in lower case, and its SQL in brackets."""

_TRIAL_RECIPES = RECIPES[:4]
_LEAST_KEPT = 0.3
"""The share of a table's rows that must outlast a rule."""


def with_rules(facts: Facts, rules: Iterable[Condition]) -> Facts:
    """Add rules to the facts, with the keys and foreign keys that they state."""
    declared: dict[str, list[str]] = defaultdict(list)
    links, tables = list(facts.links), dict(facts.tables)
    for table, holds in rules:
        declared[table].append(holds)
        parts = parts_of(facts, table, holds) if _has_subquery(holds) else ()
        for key in (
            key for part in parts for key in part.stated_keys() if key not in tables[table].keys
        ):
            tables[table] = replace(tables[table], keys=(*tables[table].keys, key))
        for link in (link for part in parts for link in part.stated_links()):
            is_known = any(
                (each.child, each.columns) == (table, link.columns)
                or (each.child, each.parent) == (link.parent, table)
                for each in links
            )
            links += [link] * (not is_known)
    by_table = {
        table: Declared(tuple(own), tuple(dict.fromkeys([table, *_tables_read(facts, own)])))
        for table, own in declared.items()
    }
    return replace(facts, tables=tables, links=tuple(links), declared=by_table)


def evidence_for(facts: Facts, mined: Mapping[str, TableRules], *tables: str) -> TaskEvidence:
    """Make the evidence of a task that reads these tables, and asks nothing of them."""
    wording = Wording(stated=frozenset(), row_count=None, asks_for_ties=False)
    return TaskEvidence(facts, mined, Needs([]), wording, tables, [])


def keepable(
    facts: Facts, mined: Mapping[str, TableRules], rules: Sequence[Condition]
) -> list[Condition]:
    """Leave out each rule across rows that drafts can obey only by losing most of their rows.

    A stored score that must fit the goals of both teams is one. Dropping rows for it would empty
    every variant, and then any answer would pass.
    """
    across = [rule for rule in rules if _has_subquery(rule[1])]
    kept = [rule for rule in rules if rule not in across]
    linked = replace(with_rules(facts, across), declared={})
    order = make_plan(evidence_for(linked, mined)).parents_first if across else ()
    with closing(facts.database.empty_copy(facts.longest_value)) as scratch:
        for table in order:
            own = [rule for rule in across if rule[0] == table]
            if own and _share_kept(linked, mined, [*kept, *own], table, scratch) >= _LEAST_KEPT:
                kept += own
            elif own:
                least = _LEAST_KEPT * _share_kept(linked, mined, kept, table, scratch)
                for rule in own:
                    if _share_kept(linked, mined, [*kept, rule], table, scratch) >= least:
                        kept.append(rule)
    return [rule for rule in rules if rule in kept]


def _share_kept(
    facts: Facts,
    mined: Mapping[str, TableRules],
    rules: Sequence[Condition],
    table: str,
    scratch: ScratchDatabase,
) -> float:
    """Make a few drafts for a table obey, and give the share of rows left where most are lost."""
    plan = make_plan(evidence_for(with_rules(facts, rules), mined, table))
    bench, random = Bench(scratch, Gold("SELECT 1", facts.database.engine), ()), Random(table)
    drawn, left = Counter[str](), Counter[str]()
    for recipe in _TRIAL_RECIPES:
        draft = RowGenerator(plan, recipe, random).fill(Draft(plan, random, {}), plan.tables_needed)
        drawn.update({name: len(rows) for name, rows in draft.tables.items()})
        with suppress(QueryError), bench.holding(draft):
            left.update({name: len(rows) for name, rows in draft.tables.items()})
    return min((left[name] / count for name, count in drawn.items() if count), default=1.0)


def _has_subquery(holds: str) -> bool:
    return "select" in names_in(holds)


def _tables_read(facts: Facts, texts: Sequence[str]) -> list[str]:
    """List the tables that some conditions name, themselves or through views."""
    names = set().union(*map(names_in, texts))
    opened: set[str] = set()
    while views := names.intersection(facts.views) - opened:
        opened |= views
        names = names.union(*(names_in(facts.views[view]) for view in views))
    return [table for table in facts.tables if table in names]
