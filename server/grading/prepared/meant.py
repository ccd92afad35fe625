"""What a gold was meant to say, where the real data shows that it says something else.

A gold may compare numbers that are stored as text, spell a value otherwise than the data does, or
take a NULL for the least value. Each of these has one evident repair.

There is none for a column with codes such as `007` or `12A`, for a value that the data spells in
two other ways, or where the gold says NULLS FIRST.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Literal

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.profile import SAMPLE_ROWS
from sql_env.server.engines.result import QueryError, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.compare.gold import Gold
from sql_env.server.grading.hidden.cells import number
from sql_env.server.grading.hidden.facts import folded
from sql_env.server.grading.hidden.names import Names
from sql_env.server.grading.prepared.database import OpenDatabase

Slip = Literal["text_numbers", "misspelt", "null_minimum"]

_COMPARISONS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_NUMERIC_USES = (exp.Min, exp.Max, exp.Avg, *_COMPARISONS)
_PLACEHOLDERS = frozenset({"", "null", "none", "nan", "na", "n/a", "unknown", "-", "?", "\\n"})
_CODE = re.compile(r"0\d")  # A number with a leading zero is a code, and sorts as text.
_DATE_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(\d\d)*")  # As in 20240131.
_AROUND_A_NUMBER = (exp.Alias, exp.Paren, exp.Neg, exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Round)
_NULLS_FIRST = re.compile(r"\bNULLS\s+FIRST\b", re.IGNORECASE)


def proofread(
    opened: OpenDatabase, sql: str, as_written: str
) -> tuple[list[tuple[Slip, str]], tuple[str, str] | None]:
    """Return the gold's slips, each with a sentence, and its SQL before and after their repair.

    Both texts are written from the trees, so that only the repair sets them apart.
    `as_written` is the gold before any translation, which spells out where NULLs sort.
    """
    engine = opened.database.engine
    trees = syntax.statements(sql, engine)
    proofreader = _Proofreader(opened, trees)
    for tree in trees:
        proofreader.respell(tree)
        proofreader.cast_numbers(tree)
        if not _NULLS_FIRST.search(as_written):
            proofreader.pass_over_nulls(tree)
    if not proofreader.edits or proofreader.is_beyond_repair:
        return list(proofreader.slips), None
    before, after = (
        ";\n".join(syntax.text(tree, engine) for tree in each)
        for each in (syntax.statements(sql, engine), trees)
    )
    return list(proofreader.slips), (before, after)


class _Proofreader:
    """Finds slips in a gold's trees, and repairs them in place."""

    def __init__(self, opened: OpenDatabase, trees: list[exp.Expr]) -> None:
        self.slips: dict[tuple[Slip, str], None] = {}
        self.edits = 0
        self.is_beyond_repair = False
        self._database, self._facts = opened.database, opened.facts
        self._names = Names.for_trees(self._facts, trees)
        # An alias such as `lower(name) AS name` hides the stored column.
        aliases = (alias for tree in trees for alias in tree.find_all(exp.Alias))
        self._computed = {a.alias.lower() for a in aliases if not isinstance(a.this, exp.Column)}
        self._placeholders = cache(self._find_placeholders)

    def respell(self, tree: exp.Expr) -> None:
        """Repair a value, or a join, that matches the data only but for case or outer spaces."""
        for left, right in list(_equated(tree)):
            first, second = self._place(left), self._place(right)
            if first and second:
                self._trim_join((left, first), (right, second))
            elif place := first or second:
                self._respell_value(place, right if first else left)

    def _respell_value(self, place: ColumnRef, node: exp.Expr) -> None:
        value = self._names.constant(node) if isinstance(node, exp.Literal | exp.Column) else None
        values = self._facts.column(place).values
        if not isinstance(value, str) or not value.strip() or value in values:
            return
        column, table = self._quoted(place)
        text, literal = f"CAST({column} AS TEXT)", sql_literal(value)
        if self._values(f"SELECT 1 FROM {table} WHERE {column} = {literal} LIMIT 1"):
            return
        is_alike = f"lower(trim({text})) = lower(trim({literal}))"
        spellings = self._values(f"SELECT DISTINCT {text} FROM {table} WHERE {is_alike} LIMIT 2")
        if len(spellings) == 1 and spellings != [value]:
            found = f"{self._label(place)} has no {literal}, but has {sql_literal(spellings[0])}"
            self.slips["misspelt", found] = None
            self._replace(node, exp.Literal.string(spellings[0]))

    def _trim_join(self, *sides: tuple[exp.Expr, ColumnRef]) -> None:
        padded = [(node, place) for node, place in sides if self._is_padded(place)]
        if not padded:
            return
        (one, one_table), (other, other_table) = (self._quoted(place) for _, place in sides)

        def meet(function: str) -> bool:
            others = f"SELECT {function}({other}) FROM {other_table}"
            sql = f"SELECT 1 FROM {one_table} WHERE {function}({one}) IN ({others}) LIMIT 1"
            return bool(self._values(sql))

        if not meet("") and meet("trim"):
            for node, place in padded:
                self.slips["misspelt", f"{self._label(place)} joins only once trimmed"] = None
                self._replace(node, exp.Trim(this=node.copy()))

    def _is_padded(self, place: ColumnRef) -> bool:
        values = self._facts.column(place).values
        return any(isinstance(value, str) and value != value.strip() for value in values)

    def cast_numbers(self, tree: exp.Expr) -> None:
        """Repair the order of numbers stored as text, and pass over words for a missing one."""
        for node, key in list(self._used_as_numbers(tree)):
            place = self._place(key)
            if place is None or not self._holds_numbers(place) or self._tests_a_prefix(node, place):
                continue
            values = self._facts.column(place).values
            is_text = all(isinstance(value, str) for value in values)
            is_ordered_as_text = is_text and not isinstance(node.parent, exp.Avg)
            words = self._placeholders(place)
            if is_ordered_as_text:
                found = "holds numbers as text, ordered as text"
            elif words:
                found = f"has {sql_literal(words[0])} for a missing number"
            else:
                continue
            self.slips["text_numbers", f"{self._label(place)} {found}"] = None
            if isinstance(node.parent, exp.Min | exp.Max) and _may_meet_text(node.parent):
                self.is_beyond_repair |= not self._has_one_width(place)
            elif words is not None:
                self._cast(node, key, words)

    def _cast(self, node: exp.Expr, key: exp.Expr, placeholders: list[str]) -> None:
        value = key.copy()
        for word in placeholders:
            value = exp.Nullif(this=value, expression=exp.Literal.string(word))
        if placeholders and isinstance(node.parent, exp.Ordered):
            node.parent.set("nulls_first", False)
        self._replace(node, exp.cast(value, "decimal"))

    def _used_as_numbers(self, tree: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
        """Each operand that is sorted, compared or averaged, with the expression that it names."""
        for node in tree.walk():
            if isinstance(node, exp.Ordered):
                yield node.this, _sort_key(node)
            elif isinstance(node, _NUMERIC_USES) or _picks_extreme(node):
                operands = list(node.iter_expressions())
                # A year that is compared with a whole date is meant as text.
                if all(number(each.name) is not None for each in operands if each.is_string):
                    yield from ((operand, operand) for operand in operands)

    def _holds_numbers(self, place: ColumnRef) -> bool:
        """Whether most of a column's values are numbers, and some are text. Dates are neither."""
        values = self._facts.column(place).values
        numbers = [value for value in values if number(folded(value)) is not None]
        if all(_DATE_DIGITS.fullmatch(str(value)) for value in numbers):
            return False
        return 2 * len(numbers) > len(values) and any(isinstance(value, str) for value in values)

    def _has_one_width(self, place: ColumnRef) -> bool:
        """Whether the column is sorted alike as text and as numbers, as years are."""
        values = [str(value) for value in self._facts.column(place).values]
        return all(map(str.isdigit, values)) and len(set(map(len, values))) == 1

    def _tests_a_prefix(self, node: exp.Expr, place: ColumnRef) -> bool:
        """Whether a comparison asks how a code starts, as `code >= '4' AND code < '5'` does."""
        if not isinstance(node.parent, _COMPARISONS):
            return False
        bounds = {each.name for each in node.parent.iter_expressions() if each.is_string}
        if self._has_one_width(place):
            width = len(str(self._facts.column(place).values[0]))
            return any(len(bound) < width for bound in bounds)
        around = node.find_ancestor(exp.And) or node.parent
        tests = around.find_all(exp.GTE, exp.LT)
        ends = {(type(t), number(t.right.name)) for t in tests if t.right.is_string}
        starts = [start for kind, start in ends if kind is exp.GTE and start is not None]
        return bool(bounds) and any((exp.LT, start + 1) in ends for start in starts)

    def _find_placeholders(self, place: ColumnRef) -> list[str] | None:
        """The words that stand for a missing number. None if there is other text, such as `12A`."""
        column, table = self._quoted(place)
        values = self._values(f"SELECT DISTINCT {column} FROM {table} LIMIT {SAMPLE_ROWS}")
        texts = [value for value in values if isinstance(value, str)]
        words = sorted(text for text in texts if number(text.strip()) is None)
        if any(map(_CODE.match, texts)) or not _PLACEHOLDERS.issuperset(map(folded, words)):
            return None
        return words

    def pass_over_nulls(self, tree: exp.Expr) -> None:
        """Repair each LIMIT that picks a row whose sort key is NULL."""
        engine = self._database.engine
        for query in reversed(syntax.limited_queries(tree)):  # Inner ones decide the outer's rows.
            order = query.args.get("order")
            if order and order.expressions[0].args.get("nulls_first"):
                with suppress(QueryError):  # A correlated subquery cannot run alone.
                    gold = Gold(syntax.text(query.copy(), engine), engine)
                    ties = gold.expect(self._database.run_trusted).ties
                    if ties and ties.picks_null:
                        found = "a LIMIT picks a row whose sort key is NULL"
                        self.slips["null_minimum", found] = None
                        order.expressions[0].set("nulls_first", False)
                        self.edits += 1

    def _place(self, node: exp.Expr) -> ColumnRef | None:
        """The stored column that a node is, if that is certain."""
        if not isinstance(node, exp.Column) or node.name.lower() in self._computed:
            return None
        place = self._names.place(node)
        return place if place and self._facts.has(place) else None

    def _replace(self, old: exp.Expr, new: exp.Expr) -> None:
        old.replace(new)
        self.edits += 1

    def _values(self, sql: str) -> list[Value]:
        with suppress(QueryError):
            return [row[0] for row in self._database.run_trusted(sql).rows]
        return []

    def _quoted(self, place: ColumnRef) -> tuple[str, str]:
        return quote(self._facts.column(place).name), quote(self._facts.tables[place[0]].name)

    def _label(self, place: ColumnRef) -> str:
        return f"{self._facts.tables[place[0]].name}.{self._facts.column(place).name}"


def _equated(tree: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    """The two sides of each `=`, `<>` and member of an IN. An UPDATE's SET tests nothing."""
    for node in tree.find_all(exp.EQ, exp.NEQ, exp.In):
        if isinstance(node, exp.In):
            query = node.args.get("query")
            selects = syntax.branches(query.unnest()) if query else []
            members = [*node.expressions, *(select.selects[0].unalias() for select in selects)]
            yield from ((node.this, member) for member in members)
        elif not isinstance(node.parent, exp.Update | exp.OnConflict):
            yield node.this, node.expression


def _sort_key(term: exp.Ordered) -> exp.Expr:
    """What a sort key stands for, if it is an output's position or alias."""
    query, key = term.parent and term.parent.parent, term.this
    if not isinstance(query, exp.Select):
        return key
    if isinstance(key, exp.Column) and not key.table:
        return syntax.aliases(query).get(key.name.lower(), key)
    return syntax.without_position(key, query)


def _picks_extreme(node: exp.Expr | None) -> bool:
    """Whether it is as in `x = (SELECT max(x) ...)`, whose two sides must have one type."""
    if not isinstance(node, exp.EQ | exp.NEQ | exp.In):
        return False
    sides = [side.unnest() for side in node.iter_expressions()]
    return any(isinstance(side, exp.Column | exp.Cast) for side in sides) and any(
        isinstance(side, exp.Select) and syntax.picks_extreme_row(side) for side in sides
    )


def _may_meet_text(extreme: exp.Expr) -> bool:
    """Whether a min() or max() goes on to where a number could not take the place of its text."""
    use = extreme.parent
    while isinstance(use, _AROUND_A_NUMBER):
        use = use.parent
    if isinstance(use, exp.Select):
        if not use.find_ancestor(exp.Select, exp.DML):
            return False
        use = use.parent and use.parent.parent
    return not (isinstance(use, (exp.Ordered, *_COMPARISONS)) or _picks_extreme(use))
