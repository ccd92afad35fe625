"""Hidden databases for a write, made from queries that select the rows which it changes.

Such a query is called a probe. Rows that test a probe also test the write that it stands for.

A variant is kept only if the gold runs on it, changes something, does not depend on the order of
rows, and writes NULL in no column where it writes none in the real data.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from typing import cast

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Database, Engine
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.result import Changes, QueryError, Result
from sql_env.server.engines.schema import Table
from sql_env.server.grading.compare.changes import ExpectedChanges
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.ambiguity import Fairness
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.names import Wording
from sql_env.server.grading.hidden.relations import TableRules
from sql_env.server.grading.hidden.search import Target, Variant, make_variants

_MOST_PROBES = 6
_MOST_VARIANTS = 18
# sqlglot does not read these two spellings, which only say what to do about a conflict.
_REPLACE = re.compile(r"\b(?:INSERT\s+OR\s+)?REPLACE\s+INTO\b", re.IGNORECASE)
_UPDATE_OR = re.compile(r"\bUPDATE\s+OR\s+\w+", re.IGNORECASE)

Values = list[tuple[str, exp.Expr]]
"""What a statement puts in each column, by the column's lower-cased name."""


def expect(
    database: Database, tables: Mapping[str, Table], sql: str, *, trusted: bool
) -> ExpectedChanges:
    """Run a gold on the real database. Raises QueryError."""
    changes = database.write(sql, database.trusted_budget if trusted else None)
    sizes = {name: table.row_count for name, table in tables.items()}
    write = ParsedWrite(sql, database.engine, tables)
    numbered = _numbered(write, tables, changes)
    return ExpectedChanges(changes, numbered, _spared(changes, sizes.get), write.columns_set())


def target_of_write(
    database: Database, tables: Mapping[str, Table], sql: str, real: ExpectedChanges
) -> Target:
    """Make the probes of a gold write, and the checks that turn their variants into its own."""
    probes = ParsedWrite(sql, database.engine, tables).probes()
    probes = probes or [f"SELECT count(*) FROM {quote(name)}" for name in real.gold.tables]
    golds = [Gold(probe, database.engine, ordered=False) for probe in probes[:_MOST_PROBES]]

    def expect_changes(variant: Variant) -> Variant:
        changes = variant.database.write(sql)
        spared = _spared(changes, partial(_row_count, variant.database))
        return Variant(variant.database, ExpectedChanges(changes, real.numbered, spared))

    first = _real(database, golds[0]) if golds else Result((), [])
    return Target(golds, first, Fairness(sql, real, golds).admits, expect_changes)


def make_write_variants(
    facts: Facts, rules: dict[str, TableRules], target: Target, wording: Wording, seed: int
) -> list[Variant]:
    """Make variants for each statement's probe, and take from each in turn."""
    found = [
        make_variants(facts, rules, gold, wording, _real(facts.database, gold), seed, target.admits)
        for gold in target.queries
    ]
    variants = []
    for variant in islice(filter(None, chain(*zip_longest(*found))), _MOST_VARIANTS):
        with suppress(QueryError):
            variants.append(target.expect(variant))
    return variants


def _spared(changes: Changes, size_of: Callable[[str], int | None]) -> dict[str, int]:
    """Count the rows left alone, in each table where others are updated or deleted."""
    touched = {
        name: sum(before is not None for before, _ in own) for name, own in changes.tables.items()
    }
    return {name: max((size_of(name) or 0) - count, 0) for name, count in touched.items() if count}


def _numbered(
    write: "ParsedWrite", schema: Mapping[str, Table], changes: Changes
) -> dict[str, int]:
    """Find tables that only gain rows, with ids that neither the gold nor another new row names."""
    numbered = {}
    tables = [schema[name] for name in changes.tables if name in schema]
    gaining = [t for t in tables if all(before is None for before, _ in changes.tables[t.name])]
    referred_to = {key.table.lower() for table in tables for key in table.foreign_keys}
    for table in gaining:
        names = [column.name for column in table.columns]
        if len(table.primary_key) == 1 and not write.gives_ids_to(table):
            is_alone = len(changes.tables[table.name]) == 1
            if is_alone or table.name.lower() not in referred_to:
                numbered[table.name] = names.index(table.primary_key[0])
    return numbered


def _row_count(database: Database, table: str) -> int:
    return len(database.run_trusted(f"SELECT 1 FROM {quote(table)}").rows)


def _real(database: Database, probe: Gold) -> Result:
    try:
        return database.run_trusted(probe.sql)
    except QueryError:  # The probe has more rows than a result may.
        return Result((), [])


class ParsedWrite:
    """A gold's statements, parsed. If sqlglot cannot read them, there are no probes."""

    def __init__(
        self, sql: str, engine: Engine, tables: Mapping[str, Table], most_nodes: int = -1
    ) -> None:
        self._engine = engine
        self._tables = {name.lower(): table for name, table in tables.items()}
        plain = _UPDATE_OR.sub("UPDATE", _REPLACE.sub("INSERT OR REPLACE INTO", sql))
        try:
            trees = sqlglot.parse(plain, engine.dialect, max_nodes=most_nodes)
        except (SqlglotError, RecursionError):
            trees = []
        writes = (t for t in trees if isinstance(t, (exp.Insert, exp.Update, exp.Delete)))
        self._statements = [
            (tree, target, self._tables[target.name.lower()])
            for tree in writes
            if (target := tree.this.find(exp.Table)) and target.name.lower() in self._tables
        ]

    def probes(self) -> list[str]:
        """Write a query for each statement, which selects the rows that it changes."""
        found = (self._probe(tree.copy(), name, table) for tree, name, table in self._statements)
        return list(dict.fromkeys(syntax.text(probe, self._engine) for probe in found))

    def without_conditions(self) -> str:
        """Write the statements again without their WHERE, or that of the query that they insert."""
        trees = [tree.copy() for tree, _, _ in self._statements]
        for tree in trees:
            part = tree.expression if isinstance(tree, exp.Insert) else tree
            if part is not None:
                part.set("where", None)
        return "; ".join(syntax.text(tree, self._engine) for tree in trees)

    def tables_named(self) -> list[str]:
        """List the tables that the statements read or write, in lower case."""
        names = (name for tree, _, _ in self._statements for name in syntax.tables_read(tree))
        return [name for name in dict.fromkeys(names) if name in self._tables]

    def columns_set(self) -> dict[str, tuple[int, ...]]:
        """Map each table that is written to the positions of the columns that are given a value."""
        found: dict[str, tuple[int, ...]] = {}
        for tree, _, table in self._statements:
            names: set[str] = set()
            if isinstance(tree, exp.Insert):
                listed = tree.this.expressions if isinstance(tree.this, exp.Schema) else None
                names = {column.name.lower() for column in listed or table.stored_columns}
            setter = tree.args.get("conflict") or tree
            for pair in setter.expressions:  # One may set several, as in `(a, b) = (1, 2)`.
                names.update(column.name.lower() for column in pair.this.find_all(exp.Column))
            positions = (n for n, c in enumerate(table.columns) if c.name.lower() in names)
            found[table.name] = (*found.get(table.name, ()), *positions)
        return found

    def gives_ids_to(self, table: Table) -> bool:
        """Whether a statement says which id a new row of this table has."""
        return any(
            isinstance(tree, exp.Insert) and written is table
            for tree, _, written in self._statements
            for name, value in _values(tree, written)
            if name == table.primary_key[0].lower() and not isinstance(value, exp.Null)
        )

    def _probe(self, tree: exp.Expr, target: exp.Table, table: Table) -> exp.Query:
        values = _values(tree, table)
        probe: exp.Query
        if not isinstance(tree, exp.Insert):
            probe = _rows_changed(tree, target, table, values)
        elif isinstance(tree.expression, exp.Query):
            probe = cast(exp.Query, tree.expression.unnest())
        else:
            probe = _lookups(tree, table, values)
        if isinstance(probe, exp.Select):
            probe = probe.where(*self._parents_needed(table, values))
        for clause in filter(None, [tree.args.get("with_")]):
            own = probe.args.get("with_")
            clause.set("expressions", [*clause.expressions, *(own.expressions if own else ())])
            probe.set("with_", clause)
        return probe

    def _parents_needed(self, table: Table, values: Values) -> Iterator[exp.Expr]:
        """An id that is written into a foreign key must be there in the variant too."""
        for key in table.foreign_keys:
            parent = self._tables.get(key.table.lower())
            referred = key.referred or (parent.primary_key if parent else ())
            for name, value in values if parent and len(key.columns) == len(referred) == 1 else ():
                if name == key.columns[0].lower() and isinstance(value, exp.Literal):
                    yield exp.Exists(this=_holding(key.table, referred[0], value))


def _values(tree: exp.Expr, table: Table) -> Values:
    if isinstance(tree, exp.Update):
        pairs = [(one.this, one.expression) for one in tree.expressions if isinstance(one, exp.EQ)]
        return [(c.name.lower(), value) for c, value in pairs if isinstance(c, exp.Column)]
    source = tree.args.get("expression")
    if source is None:
        return []
    listed = tree.this.expressions if isinstance(tree.this, exp.Schema) else None
    names = [column.name.lower() for column in listed or table.stored_columns]
    rows = [row.expressions for row in source.expressions]
    if isinstance(source, exp.Query):
        rows = [[output.unalias() for output in source.selects]]
    return [pair for row in rows for pair in zip(names, row, strict=False)]


def _rows_changed(tree: exp.Expr, target: exp.Table, table: Table, values: Values) -> exp.Select:
    """Select each row's key and new values. A row that already has them would test nothing."""

    def column(name: str) -> exp.Column:
        return syntax.column_of(target, _spelt(table, name))

    key = table.primary_key or [table.columns[0].name]
    computed = [value.copy() for _, value in values if value.find(exp.Column)]
    probe = exp.select(*map(column, key), *computed).from_(target.copy())
    if others := tree.args.get("from_"):
        joins = others.this.args.pop("joins", None) or []
        probe.set("joins", [exp.Join(this=others.this), *joins])
    if where := tree.args.get("where"):
        probe = probe.where(where.this)
    differs = [exp.NullSafeNEQ(this=column(n), expression=exp.paren(v)) for n, v in values]
    return probe.where(exp.or_(*differs)) if differs else probe


def _lookups(tree: exp.Insert, table: Table, values: Values) -> exp.Select:
    """Select what given rows depend on: subqueries, the table's size and any conflicting row."""
    outputs = [value.copy() for _, value in values if value.find(exp.Query)]
    outputs.append(exp.select("count(*)").from_(exp.table_(table.name, quoted=True)).subquery())
    if tree.args.get("conflict") or tree.args.get("alternative"):
        keys = {name.lower() for key in (table.primary_key, *table.unique) for name in key}
        outputs += [
            exp.Exists(this=_holding(table.name, _spelt(table, name), value))
            for name, value in values
            if name in keys and isinstance(value, exp.Literal)
        ]
    return exp.select(*outputs)


def _spelt(table: Table, column: str) -> str:
    """Between quotes, a name must have the case that it was declared in."""
    return next((c.name for c in table.columns if c.name.lower() == column.lower()), column)


def _holding(table: str, column: str, value: exp.Expr) -> exp.Select:
    rows = exp.select("1").from_(exp.table_(table, quoted=True))
    return rows.where(exp.column(column, table, quoted=True).eq(value.copy()))
