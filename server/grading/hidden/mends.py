"""The ways to mend a row that breaks a declared rule, each as a query that tries new values.

Only the engine can say what a rule means. So what is read from its text here is a guess, and each
query gives only the values with which the rule then holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import SCRATCH_ROWS
from sql_env.server.engines.lexer import quote, sql_literal, tokens_in
from sql_env.server.engines.profile import Link
from sql_env.server.engines.result import Row
from sql_env.server.grading.hidden.draft import Key, Record
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.names import Mention, Names

_REAL_ROWS = 24
_EQUALITIES = (exp.EQ, exp.NEQ, exp.Is, exp.NullSafeEQ, exp.NullSafeNEQ)
_ORDERS = (exp.LT, exp.LTE, exp.GT, exp.GTE)
_INVERSES = {
    exp.Add: ("{result} - {other}", "{result} - {other}"),
    exp.Sub: ("{result} + {other}", "{other} - {result}"),
    exp.Mul: ("1.0 * {result} / nullif({other}, 0)",) * 2,
    exp.Div: ("{result} * {other}", "1.0 * {other} / nullif({result}, 0)"),
}
"""What an operator's left side must be, and what its right side, to give a result."""


def names_in(sql: str) -> set[str]:
    """Collect the words and quoted names of some SQL, in lower case and without their quotes."""
    tokens = map(str.lower, tokens_in(sql))
    return {t[1:-1].replace('""', '"') if t[0] in '"`[' else t for t in tokens}


class _Digits(float):
    """A computed number that keeps all its digits, as an exact type may have more than a float."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Fix:
    """A way to mend rows, by new values for some columns."""

    columns: tuple[str, ...]
    sql: str
    """Gives each row that it mends, how many other rules that breaks, and the new values.

    The first of those comes once more, as text.
    """

    def cells(self, values: Row, facts: Facts, table: str) -> Record:
        """Read the new values of one result."""
        cells, first = dict(zip(self.columns, values, strict=False)), self.columns[0]
        if isinstance(number := cells[first], float):
            column, digits = facts.column((table, first)), str(values[-1])
            if number.is_integer() and all(type(value) is int for value in column.examples):
                cells[first] = int(number)
            elif len(digits) > len(repr(number)):
                cells[first] = exact = _Digits(number)
                exact.text = digits
        return cells


def parts_of_table(facts: Facts, table: str) -> list["Part"]:
    """List the parts of all of a table's rules."""
    declared = facts.declared[table]
    if not declared.parts:
        declared.parts[:] = [
            p for holds in declared.conditions for p in parts_of(facts, table, holds)
        ]
    return declared.parts


def parts_of(facts: Facts, table: str, rule: str) -> list["Part"]:
    """Split a rule at each AND, since its parts may need different columns changed."""
    engine = facts.database.engine
    tree = syntax.parse(f"SELECT 1 FROM {quote(facts.tables[table].name)} WHERE {rule}", engine)
    names = Names.for_trees(facts, [tree] if tree else [])
    terms = list(_terms(tree.args["where"].this, exp.And)) if tree else []
    if len(terms) < 2:
        return [Part(facts, table, rule, rule, names, *(terms[0] if terms else (exp.true(), True)))]
    texts = (f"({'NOT ' * (not sign)}({syntax.text(n.copy(), engine)}))" for n, sign in terms)
    return [Part(facts, table, rule, t, names, *term) for t, term in zip(texts, terms, strict=True)]


def _terms(
    node: exp.Expr, joiner: type[exp.Connector], sign: bool = True
) -> Iterator[tuple[exp.Expr, bool]]:
    """Yield what AND, or OR, joins in a condition, each with False if it is negated."""
    if isinstance(node, (exp.Paren, exp.Not)):
        yield from _terms(node.this, joiner, sign == isinstance(node, exp.Paren))
    elif isinstance(node, (exp.And, exp.Or)) and isinstance(node, joiner) == sign:
        for side in node.flatten(unnest=False):
            yield from _terms(side, joiner, sign)
    else:
        yield node, sign


def _shown_column(node: exp.Expr) -> exp.Expr | None:
    """Give the column that a subquery selects, if that is all that it selects."""
    selected = node.selects if isinstance(node, exp.Subquery) else []
    return selected[0] if len(selected) == 1 and isinstance(selected[0], exp.Column) else None


@dataclass(frozen=True)
class Part:
    """A condition that a rule needs, and the ways to mend a row that breaks it."""

    facts: Facts
    table: str
    rule: str
    holds: str
    names: Names
    node: exp.Expr
    sign: bool

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns of the row itself that it reads."""
        if isinstance(self.node, exp.Boolean):  # It could not be parsed.
            named = names_in(self.holds)
            return tuple(c for c in self.facts.tables[self.table].columns if c in named)
        return tuple(dict.fromkeys(filter(None, map(self._own, self.node.find_all(exp.Column)))))

    def stated_links(self) -> Iterator[Link]:
        """Yield the foreign key that it states, as `a IS NULL OR a IN (SELECT id FROM b)` does."""
        terms = [
            (node, sign)
            for node, sign in _terms(self.node, exp.Or, self.sign)
            if not (isinstance(node, exp.Is) and isinstance(node.expression, exp.Null))
        ]
        if len(terms) == 1 and terms[0][1] and isinstance(terms[0][0], (exp.In, exp.Exists)):
            for column, other, is_equal in self._partners(terms[0][0]):
                is_key = not self.facts.column(other.place).has_repeats
                if is_equal and is_key and other.table != self.table:
                    yield Link(self.table, (column,), other.table, (other.column,))
                    return

    def stated_keys(self) -> Iterator[Key]:
        """Yield the key that it states: its subquery counts or forbids rows with the same cells."""
        same = [
            c
            for c, other, is_equal in self._partners(self.node)
            if is_equal and other.place == (self.table, c)
        ]
        table, key = self.facts.tables[self.table], tuple(sorted(set(same)))
        is_about_repeats = self.node.find(exp.Count) or (
            self.node.find(exp.Exists) and not self.sign
        )
        others = {column.name.lower() for column in self.node.find_all(exp.Column)} - {
            *key,
            "rowid",
        }
        is_plain = all(self.facts.is_key((self.table, column)) for column in others) and all(
            literal.name == "1" for literal in self.node.find_all(exp.Literal)
        )
        if key and is_about_repeats and is_plain and not table.repeats(key).seen:
            yield key

    @cached_property
    def partner(self) -> tuple[str, dict[str, str]] | None:
        """The table in which it needs a row, and the column that each of that row's must equal."""
        for node, sign in _terms(self.node, exp.Or, self.sign):
            is_copy = isinstance(node, _EQUALITIES) and any(
                map(_shown_column, node.iter_expressions())
            )
            is_needed = sign != isinstance(node, (exp.NEQ, exp.NullSafeNEQ))
            if is_needed and (is_copy or isinstance(node, (exp.In, exp.Exists))):
                pairs = list(self._partners(node))
                tables = {other.table for _, other, _ in pairs}
                if len(tables) == 1 and self.table not in tables:
                    return tables.pop(), {other.column: column for column, other, _ in pairs}
        return None

    @property
    def partner_table(self) -> str | None:
        return self.partner[0] if self.partner else None

    @cached_property
    def fixes(self) -> list[Fix]:
        """The ways to mend a row. Of two that change columns of one weight, the first is best."""
        table, fixes = self.facts.tables[self.table], []
        equations = [*self._equations()]
        fixes += [self._fix([column], [sql]) for column, sql, is_sure in equations if is_sure]

        partners = list(self._partners(self.node))
        for link in self.facts.links:
            if link.child == self.table and link.columns[0] in self.columns:
                partners.append(
                    (link.columns[0], Mention(-1, link.parent, link.referred[0]), False)
                )
        for column, (name, source) in dict.fromkeys((c, other.place) for c, other, _ in partners):
            fixes.append(self._from_table(name, {column: source}))
        # No parent can be added for a row of a hierarchy.
        above = {k.columns[0] for k in self.facts.links if k.child == k.parent == self.table}
        for column in (column for column in self.columns if column not in above):
            values = [*table.columns[column].examples, *[None] * ("null" in names_in(self.holds))]
            fixes.append(self._from_rows([column], [(value,) for value in values]))
        fixes += [self._fix([column], [sql]) for column, sql, is_sure in equations if not is_sure]

        copied: dict[tuple[int, str], dict[str, str]] = defaultdict(dict)
        for column, other, _ in partners:
            if other.source >= 0 and other.table != self.table:
                copied[other.source, other.table].setdefault(column, other.column)
        fixes += [self._from_table(name, own) for (_, name), own in copied.items() if len(own) > 1]
        # A real row obeys, so its cells do too if all that the rules tie together are taken.
        for columns in dict.fromkeys([self.columns, self._tied_columns()]):
            free = [c for c in table.columns if c in columns and not self._identifies(c)]
            if len(free) > 1 and table.rows:
                records = (
                    dict(zip(table.columns, row, strict=True))
                    for row in table.rows[table.edge_rows :]
                )
                rows = list(dict.fromkeys(tuple(record[c] for c in free) for record in records))
                fixes.append(self._from_rows(free, rows[:_REAL_ROWS]))
        return fixes

    def _own(self, node: exp.Expr) -> str | None:
        """Name the column of the row itself that a node is, if it is one."""
        mention = self.names.mention(node) if isinstance(node, exp.Column) else None
        outer = mention and self.names.sources[mention.source].parent_select
        return mention.column if mention and outer and outer.parent is None else None

    def _identifies(self, column: str) -> bool:
        is_linked = any(k.child == self.table and column in k.columns for k in self.facts.links)
        return is_linked or self.facts.is_key((self.table, column))

    def _tied_columns(self) -> tuple[str, ...]:
        tied, parts = set(self.columns), parts_of_table(self.facts, self.table)
        while more := {c for p in parts if tied & set(p.columns) for c in p.columns} - tied:
            tied |= more
        return tuple(sorted(tied))

    def _partners(self, node: exp.Expr) -> Iterator[tuple[str, Mention, bool]]:
        """Yield each column with one of a subquery that it is compared with, and if as equal."""
        for test in node.find_all(exp.Predicate):
            sides = list(test.iter_expressions())
            pairs: Iterable[tuple[exp.Expr, exp.Expr]] = ((a, b) for a in sides for b in sides)
            if isinstance(test, exp.In) and (query := test.args.get("query")):
                listed = test.this.expressions if isinstance(test.this, exp.Tuple) else [test.this]
                pairs = zip(listed, query.selects, strict=False)
            is_equal = isinstance(test, exp.EQ) or bool(test.args.get("query"))
            for one, other in pairs:
                column, mention = self._own(one), self.names.mention(_shown_column(other) or other)
                if column and mention and not self._own(other) and self.facts.has(mention.place):
                    yield column, mention, is_equal and not test.find_ancestor(exp.Case)

    def _equations(self) -> Iterator[tuple[str, str, bool]]:
        """Yield each column with SQL that makes two sides equal, and whether they must be."""
        tests = self.node.find_all(*_EQUALITIES, *_ORDERS)
        for test in (test for test in tests if test.parent_select is self.node.parent_select):
            is_sure = isinstance(test, _EQUALITIES)
            for side, other in ((test.left, test.right), (test.right, test.left)):
                is_gap = isinstance(side, exp.Abs)  # As in `abs(a - b) < 0.01`.
                if isinstance(other, exp.Null):
                    continue
                for column, sql in self._solved(side, "0" if is_gap else self._text(other)):
                    for text in self._rounded(column, sql):
                        yield column, text, is_sure or is_gap

    def _solved(self, node: exp.Expr, result: str) -> Iterator[tuple[str, str]]:
        """Yield each column of some arithmetic, with what it must be for this result."""
        if column := self._own(node):
            yield column, result
        elif isinstance(node, (exp.Paren, exp.Abs, exp.Round, exp.Cast)):
            yield from self._solved(node.this, result)
        elif isinstance(node, exp.Binary) and (inverses := _INVERSES.get(type(node))):
            sides = (node.left, node.right), (node.right, node.left)
            for (side, other), inverse in zip(sides, inverses, strict=True):
                yield from self._solved(
                    side, f"({inverse.format(result=result, other=self._text(other))})"
                )

    def _rounded(self, name: str, sql: str) -> Iterator[str]:
        """Yield a value with its column's decimal places, and then as it is, unless it has none."""
        column = self.facts.column((self.table, name))
        kinds = set(map(type, column.examples))
        if kinds <= {int, float}:
            yield f"round(CAST({sql} AS NUMERIC), {column.places})"
        if kinds != {int}:
            yield sql

    def _text(self, node: exp.Expr) -> str:
        return f"({syntax.text(node.copy(), self.facts.database.engine)})"

    def _name(self, table: str, column: str) -> str:
        return quote(self.facts.column((table, column)).name)

    def _select(self, table: str, columns: Iterable[str]) -> str:
        listed = (f"{self._name(table, column)} AS _new{n}" for n, column in enumerate(columns))
        return f"SELECT {', '.join(listed)} FROM {quote(self.facts.tables[table].name)}"

    def _from_table(self, table: str, columns: Mapping[str, str]) -> Fix:
        """Take these columns from one row that another table holds."""
        return self._fix(list(columns), options=self._select(table, columns.values()))

    def _from_rows(self, columns: Sequence[str], rows: Sequence[Row]) -> Fix:
        """Take these columns from one of some rows. An empty first query gives them their types."""
        selects = (f"SELECT {', '.join(map(sql_literal, row))}" for row in rows)
        typed = f"{self._select(self.table, columns)} WHERE 1 = 0"
        return self._fix(columns, options=" UNION ALL ".join([typed, *selects]))

    def _fix(self, columns: Sequence[str], values: Sequence[str] = (), options: str = "") -> Fix:
        """Write the query that tries values, or else each row of `options`, in the broken rows."""
        table = self.facts.tables[self.table]
        new = dict(zip(columns, values or [f"_new{n}" for n in range(len(columns))], strict=True))
        olds = [f"_old{n}" for n in range(len(table.columns))]
        tried = [
            *(
                f"{self._name(self.table, c)} AS {o}"
                for c, o in zip(table.columns, olds, strict=True)
            ),
            *(
                f"{new.get(column.name.lower(), quote(column.name))} AS {quote(column.name)}"
                for column in table.schema.columns
            ),
        ]
        others = (
            f"CASE WHEN NOT {part.holds} THEN 1 ELSE 0 END"
            for part in parts_of_table(self.facts, self.table)
            if part is not self and not new.keys().isdisjoint(part.columns)
        )
        given = [self._name(self.table, column) for column in columns]
        shown = [*olds, " + ".join(["0", *others]), *given, f"CAST({given[0]} AS TEXT)"]
        source = quote(table.name) + (f" CROSS JOIN ({options}) AS _options" if options else "")
        return Fix(
            tuple(columns),
            f"SELECT {', '.join(shown)}"
            f" FROM (SELECT {', '.join(tried)} FROM {source} WHERE NOT {self.holds})"
            f" AS {quote(table.name)} WHERE {self.holds} IS NOT FALSE LIMIT {SCRATCH_ROWS - 1}",
        )
