"""A table's relations, learnt once for each database, and those of them that span rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from math import isclose
from typing import Self

from sql_env.server.engines.profile import ColumnProfile, Link, TableProfile, sounds_like_key
from sql_env.server.engines.result import Row, Value
from sql_env.server.grading.hidden.draft import Constraint, Draft, Record, cells_of
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.row_rules import (
    FEWEST_ROWS,
    MAX_COLUMNS,
    RowRules,
    TableSample,
    sampled_cells,
    tied_fields,
)

_MAX_PAIRS_KEPT = 300
_FEWEST_REPEATS = 8

TableRules = list[Constraint]
"""All the relations that one table's real rows obey, in the order of their repair."""


def mine_rules(facts: Facts, samples: Mapping[str, TableProfile], name: str) -> TableRules:
    """Learn one table's relations."""
    if len(samples[name].rows) < FEWEST_ROWS:
        return []
    sample = TableSample(facts, samples, name)
    [row_rules] = RowRules.learn(sample)
    tied = tied_fields(row_rules.rules)
    dependencies = Dependency.learn(sample)
    untied = [d for d in dependencies if {(None, d.source), (None, d.dependent)} not in tied]
    return [*untied, row_rules, *Mirror.learn(sample), *StoredTotal.learn(sample)]


@dataclass(frozen=True)
class Dependency(Constraint[TableSample]):
    """One column fixes another in its table, as a city fixes its country."""

    source: str
    dependent: str
    pairs: Mapping[Value, Value]
    """Some real pairs. Ids have none, since a variant gives them to other rows."""

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        facts, name, profile = sample.facts, sample.name, sample.profiles[sample.name]
        columns = dict(islice(facts.tables[name].columns.items(), MAX_COLUMNS))
        linked = {c for link in facts.links if link.child == name for c in link.columns}
        ids = {c for c in columns if c in linked or sounds_like_key(f"_{c}")}
        varied = [c for c, column in columns.items() if max(column.counts, default=0) > 0]
        varied = [c for c in varied if max(columns[c].counts) <= 0.6 * len(profile.rows)]
        for source, column in columns.items():
            first: dict[int, int] = {}
            rows = ((first.setdefault(code, n), n) for n, code in enumerate(column.codes) if code)
            repeats = [(earlier, n) for earlier, n in rows if earlier != n]
            for dependent in varied if len(repeats) >= _FEWEST_REPEATS else ():
                if dependent != source and _agrees(columns[dependent].codes, repeats):
                    is_id = source in ids or dependent in ids
                    both = () if is_id else sampled_cells(profile, (source, dependent))
                    pairs = {key: value for key, value in both if key is not None}
                    yield cls(name, source, dependent, dict(islice(pairs.items(), _MAX_PAIRS_KEPT)))

    def holds(self, draft: Draft) -> Iterator[bool]:
        known = dict(self.pairs)
        for row in draft.tables[self.table]:
            source, own = row[self.source], row[self.dependent]
            yield source is None or known.setdefault(source, own) == own

    def repair(self, draft: Draft) -> None:
        """Change the dependent column, or the source if that matters less to the gold."""
        name, source, dependent = self.table, self.source, self.dependent
        if (name, dependent) in draft.plan.referred_to:
            return
        changes_source = draft.weight((name, source)) < draft.weight((name, dependent))
        known, rows = dict(self.pairs), draft.tables[name]
        for n, row in enumerate(rows):
            own = row[dependent]
            if row[source] is None or known.setdefault(row[source], own) == own:
                continue
            if changes_source:
                options = [key for key, value in known.items() if value == own]
                if options:
                    value = draft.random.choice(options)
                else:
                    value = draft.new_value((name, source), known)
                if known.setdefault(value, own) == own:
                    rows[n] = row | {source: value}
                    continue
            rows[n] = row | {dependent: known[row[source]]}


@dataclass(frozen=True)
class StoredTotal(Constraint[TableSample]):
    """A parent's column counts its children, or adds up one of their columns."""

    link: Link
    column: str
    summed: str | None

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        for link in sample.facts.links:
            parent, child = sample.profiles[link.parent], sample.profiles[link.child]
            if link.parent == sample.name and child.is_whole:
                yield from cls._through(link, parent, child)

    @classmethod
    def _through(cls, link: Link, parent: TableProfile, child: TableProfile) -> Iterator[Self]:
        keys = list(islice(sampled_cells(parent, link.referred), 200))
        owners = list(sampled_cells(child, link.columns))
        counts = Counter(owners)
        totals: dict[str | None, list[float]] = {None: [counts[key] for key in keys]}
        numeric = [name for name, column in parent.columns.items() if _holds_amounts(column)]
        for name, column in islice(child.columns.items(), MAX_COLUMNS if numeric else 0):
            # With one child each, a sum is only a copy.
            if _holds_amounts(column) and len(counts) < len(owners):
                sums: dict[tuple, float] = defaultdict(float)
                for owner, cell in zip(owners, column.cells, strict=True):
                    sums[owner] += cell or 0  # type: ignore[operator]
                totals[name] = [sums[key] for key in keys]
        for name in (name for name in numeric if name not in link.referred):
            cells: Sequence = parent.columns[name].cells
            for summed, wanted in totals.items():
                pairs = zip(cells, wanted, strict=False)
                matches = (isclose(a or 0, b, abs_tol=0.005) for a, b in pairs)
                if len(set(wanted)) > 2 and all(matches):
                    yield cls(link.parent, link, name, summed)
                    break

    @property
    def tables(self) -> set[str]:
        return {self.table, self.link.child}

    def holds(self, draft: Draft) -> Iterator[bool]:
        return (row[self.column] == total for row, total in self._with_totals(draft))

    def repair(self, draft: Draft) -> None:
        draft.tables[self.table] = [row | {self.column: n} for row, n in self._with_totals(draft)]

    def _with_totals(self, draft: Draft) -> Iterator[tuple[Record, float]]:
        totals: dict[Row, float] = defaultdict(int)
        for row in draft.tables[self.link.child]:
            amount = 1 if self.summed is None else row[self.summed]
            if isinstance(amount, (int, float)):
                totals[cells_of(row, self.link.columns)] += amount
        for row in draft.tables[self.table]:
            yield row, round(totals[cells_of(row, self.link.referred)], 8)


@dataclass(frozen=True)
class Mirror(Constraint[TableSample]):
    """Each pair in two columns also occurs the other way round, as borders do."""

    columns: tuple[str, str]

    @classmethod
    def learn(cls, sample: TableSample) -> Iterator[Self]:
        profile = sample.profiles[sample.name]
        columns = islice(profile.columns.items(), MAX_COLUMNS if profile.is_whole else 0)
        for (first, one), (second, other) in combinations(columns, 2):
            ours, theirs = one.distinct, other.distinct
            if len(ours) == len(theirs) and set(ours) == set(theirs):
                pairs = {(a, b) for a, b in zip(one.cells, other.cells, strict=True) if a != b}
                if len(pairs) > FEWEST_ROWS and all((b, a) in pairs for a, b in pairs):
                    yield cls(sample.name, (first, second))
                    return

    def holds(self, draft: Draft) -> Iterator[bool]:
        rows = draft.tables[self.table]
        pairs = {cells_of(row, self.columns) for row in rows}
        return (cells_of(row, self.columns[::-1]) in pairs for row in rows)

    def repair(self, draft: Draft) -> None:
        first, second = self.columns
        pairs = {(row[first], row[second]): row for row in draft.tables[self.table]}
        for (a, b), row in pairs.items():
            if (b, a) not in pairs:
                draft.add(self.table, row, {first: b, second: a})


def _agrees(codes: Sequence[int], pairs: Sequence[tuple[int, int]]) -> bool:
    """Whether a column is the same in each pair of rows, and not just NULL there."""
    is_same = all(codes[one] == codes[other] for one, other in pairs)
    return is_same and sum(codes[one] != 0 for one, _ in pairs) >= _FEWEST_REPEATS


def _holds_amounts(column: ColumnProfile) -> bool:
    values = column.distinct
    return len(values) > 1 and all(isinstance(value, (int, float)) for value in values)
