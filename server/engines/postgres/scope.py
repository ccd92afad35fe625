"""The PostgreSQL types of a SQLite database's columns, and of a query's names and values.

Names are resolved here, since sqlglot's `qualify` passes over UPDATE and DELETE, and gives one
rewritten tree, while translating asks again after each edit.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import apsw
from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.schema import Table

_KIND_OF_CELL = """CASE
    WHEN typeof({c}) = 'integer' THEN
        iif({c} IN (0, 1), 'flag', iif({c} BETWEEN -1e9 AND 1e9, 'small', 'big'))
    WHEN typeof({c}) <> 'text' THEN typeof({c})
    WHEN {c} = CAST({c} AS NUMERIC) THEN 'numeral'
    WHEN {c} NOT GLOB '[1-9]???-??-??*' THEN 'text'
    WHEN {c} = date({c}, '+0 days') THEN 'date'
    WHEN {c} = datetime({c}, '+0 days') THEN 'timestamp'
    ELSE 'text' END"""
_SMALL = {"flag", "small"}
_NUMBERS = {*_SMALL, "big", "real"}
_FRACTIONAL = re.compile("REAL|FLOA|DOUB|NUM|DEC|MONEY")

Kind = Literal["integer", "number", "text", "mixed", "date", "boolean"] | None
"""`mixed` is text in which SQLite has numbers too. None is for NULL, and for what is not known."""

_KIND_OF_TYPE: dict[str, Kind] = {
    **dict.fromkeys(("integer", "bigint"), "integer"),
    **dict.fromkeys(("date", "timestamp"), "date"),
    "numeric": "number",
    "text": "text",
    "boolean": "boolean",
}
_AS_THEIR_ARGUMENT = (
    *(exp.Paren, exp.Alias, exp.Neg, exp.Abs, exp.Min, exp.Max, exp.AnyValue, exp.Nullif),
    *(exp.Window, exp.Filter, exp.Order, exp.Lag, exp.Lead, exp.FirstValue, exp.LastValue),
    *(exp.Bracket, exp.ArrayAgg, exp.Collate),
)
_INTEGERS = (exp.Count, exp.Length, exp.StrPosition, exp.RowNumber, exp.Rank, exp.DenseRank)
_TEXTS = (
    *(exp.DPipe, exp.Substring, exp.Lower, exp.Upper, exp.Trim, exp.Replace, exp.Right),
    *(exp.GroupConcat, exp.TimeToStr),
)
ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod)
_STATEMENTS = (exp.Select, exp.Update, exp.Delete, exp.Insert)


@dataclass(frozen=True, slots=True)
class ColumnType:
    """A column as it is loaded."""

    name: str
    has_nulls: bool = True
    is_mixed: bool = False
    """The column holds numbers beside text, so it is text here. SQLite sorts them as numbers."""
    holds_numerals: bool = False
    """The column is text, and each value spells a number."""


@dataclass(frozen=True, slots=True)
class Schema:
    """A SQLite database's tables, and their columns as they are loaded. Names are in lower case."""

    tables: Mapping[str, Table]
    types: Mapping[str, Mapping[str, ColumnType]]


class ResolvedColumn(NamedTuple):
    """Where a column comes from: a source of a FROM clause, and what that has under its name."""

    source: exp.Expr
    meaning: ColumnType | exp.Expr


class Scope:
    """Resolves names and infers types, in a tree whose names are already in lower case."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._asking: set[int] = set()

    def find(self, column: exp.Column) -> ResolvedColumn | None:
        for statement in _statements_around(column):
            for source in _sources_of(statement):
                is_meant = column.table in ("", source.alias_or_name)
                if is_meant and (meaning := self.columns_of(source).get(column.name)):
                    return ResolvedColumn(source, meaning)
        return None

    def stored(self, node: exp.Expr) -> ColumnType | None:
        """Return the type of the table's column that a node names, if it names one."""
        found = self.find(node) if isinstance(node, exp.Column) else None
        return found.meaning if found and isinstance(found.meaning, ColumnType) else None

    def columns_of(self, source: exp.Expr) -> Mapping[str, ColumnType | exp.Expr]:
        named = _with_query(source) or source
        if isinstance(named, exp.Table):
            return self.schema.types.get(named.name, {})
        selects = syntax.branches(named.this.unnest()) if named.this else []
        found: dict[str, ColumnType | exp.Expr] = {}
        for output in selects[0].expressions if selects else ():
            if not output.is_star:
                found.setdefault(output.alias_or_name or f" {len(found)}", output)
            for inner in _sources_of(selects[0]) if output.is_star else ():
                is_itself = _with_query(inner) is named
                if output.text("table") in ("", inner.alias_or_name) and not is_itself:
                    found = {**self.columns_of(inner), **found}
        renamed = named.alias_column_names
        return dict(zip(renamed, found.values(), strict=False)) if renamed else found

    def alias_named(self, column: exp.Column) -> exp.Expr | None:
        """Find the output that a name stands for. Only ORDER BY prefers it to a table's column."""
        select = column.parent_select
        clause = column.find_ancestor(exp.Select, exp.Where, exp.Group, exp.Having, exp.Order)
        if column.table or not select or not clause or clause.parent is not select:
            return None
        if isinstance(clause, exp.Select):
            return None
        output = syntax.aliases(select).get(column.name)
        is_own = any(column.name in self.columns_of(each) for each in syntax.sources(select))
        return output if isinstance(column.parent, exp.Ordered) or not is_own else None

    def kind(self, node: ColumnType | exp.Expr | None) -> Kind:
        if isinstance(node, ColumnType):
            return "mixed" if node.is_mixed else _KIND_OF_TYPE.get(node.name)
        if node is None or id(node) in self._asking:  # A recursive query refers to itself.
            return None
        self._asking.add(id(node))
        try:
            return self._kind(node)
        finally:
            self._asking.discard(id(node))

    def _kind(self, node: exp.Expr) -> Kind:
        if isinstance(node, exp.Column):
            found = self.find(node)
            return self.kind(self.alias_named(node) or (found.meaning if found else None))
        if isinstance(node, exp.Literal):
            return "text" if node.is_string else "integer" if node.is_int else "number"
        if isinstance(node, exp.Cast):
            return _kind_of_type(node.to)
        if isinstance(node, _AS_THEIR_ARGUMENT):
            return self.kind(node.this)
        if is_date_shift(node) or isinstance(node, exp.TimestampTrunc):
            return "date"
        if isinstance(node, (*ARITHMETIC, exp.Sum)):
            kinds = {self.kind(operand) for operand in operands_of(node)}
            return "integer" if kinds <= {"integer", "boolean"} else "number"
        if isinstance(node, (exp.Predicate, exp.Connector, exp.Not, exp.Boolean)):
            return "boolean"
        if isinstance(node, _INTEGERS):
            return "integer"
        if isinstance(node, _TEXTS):
            return "text"
        if isinstance(node, (exp.Avg, exp.Round, exp.Extract, exp.Trunc)):
            return "number"
        if isinstance(node, (exp.CurrentDate, exp.CurrentTimestamp)):
            return "date"
        options = {self.kind(option) for option in options_of(node)} - {None}
        return (
            "number"
            if options == {"integer", "number"}
            else min(filter(None, options), default=None)
        )


def column_types(source: apsw.Connection, table: Table) -> dict[str, ColumnType]:
    """Choose each column's type from its values. A view's are chosen from its declared types."""
    found: tuple = ("null",) * len(table.columns)
    if not table.is_view:
        kinds = (_KIND_OF_CELL.format(c=quote(column.name)) for column in table.columns)
        listed = ", ".join(f"group_concat(DISTINCT {kind})" for kind in kinds)
        [found] = source.execute(f"SELECT {listed} FROM {quote(table.name)}")
    types = {}
    for column, text in zip(table.columns, found, strict=True):
        held = set(text.split(",") if text else ())
        name = _type_name(column.type.upper(), held - {"null"})
        is_mixed = name == "text" and bool(held & _NUMBERS)
        types[column.name.lower()] = ColumnType(
            name, "null" in held, is_mixed, held <= {"numeral", "null"}
        )
    return types


def is_date_shift(node: exp.Expr) -> bool:
    return isinstance(node, exp.Add) and node.right.is_type("interval")


def operands_of(node: exp.Expr) -> list[exp.Expr]:
    """List the operands of an operator, or of an aggregate with or without DISTINCT."""
    if isinstance(node, exp.Binary):
        return [node.left, node.right]
    first = node.this.this if isinstance(node.this, exp.Order) else node.this
    return list(first.expressions) if isinstance(first, exp.Distinct) else [first] * bool(first)


def options_of(node: exp.Expr) -> Iterator[exp.Expr]:
    """Yield the expressions from which a CASE, a COALESCE, a UNION or the like takes its value."""
    if isinstance(node, exp.Query):
        yield from (select.expressions[0] for select in syntax.branches(node.unnest()))
    elif isinstance(node, exp.Case):
        yield from (branch.args["true"] for branch in node.args["ifs"])
        yield from filter(None, [node.args.get("default")])
    elif isinstance(node, exp.If) and not isinstance(node.parent, exp.Case):
        yield from filter(None, [node.args.get("true"), node.args.get("false")])
    elif isinstance(node, (exp.Coalesce, exp.Greatest, exp.Least)):
        yield from (node.this, *node.expressions)


def _type_name(declared: str, held: set[str]) -> str:
    """Keep the declared type, as long as every value then reads back as it was."""
    if "BOOL" in declared and held <= {"flag"}:
        return "boolean"
    if re.search("DATE|TIMESTAMP", declared):
        for name in ("timestamp", "date") if "TIME" in declared else ("date", "timestamp"):
            if held <= {name}:
                return name
    if held == {"blob"} or (not held and "BLOB" in declared):
        return "bytea"
    if not held <= _NUMBERS:
        return "text"
    if "real" in held or _FRACTIONAL.search(declared):
        return "numeric"
    if not held and "INT" not in declared:
        return "text"
    return "integer" if held <= _SMALL and "BIG" not in declared else "bigint"


def _statements_around(node: exp.Expr) -> Iterator[exp.Expr]:
    """Yield statements from the inside out. A query in WITH or FROM cannot see its reader."""
    is_seen = True
    while parent := node.parent:
        if isinstance(parent, _STATEMENTS):
            yield from [parent] * is_seen
            is_seen = True
        elif isinstance(parent, (exp.With, exp.From, exp.Join)) and node.arg_key != "on":
            is_seen = False
        node = parent


def _sources_of(statement: exp.Expr) -> list[exp.Expr]:
    """List the tables and subqueries whose columns a statement's expressions can name."""
    if isinstance(statement, exp.Select):
        return syntax.sources(statement)
    clauses = [statement.this, statement.args.get("from_")]
    tables = [table for clause in filter(None, clauses) if (table := clause.find(exp.Table))]
    return [*tables, *(join.this for table in tables for join in table.args.get("joins") or ())]


def _with_query(source: exp.Expr) -> exp.CTE | None:
    named = source.root().find_all(exp.CTE) if isinstance(source, exp.Table) else ()
    return next((query for query in named if query.alias == source.name), None)


def _kind_of_type(type_: exp.DataType) -> Kind:
    families: tuple[tuple[set, Kind], ...] = (
        (exp.DataType.INTEGER_TYPES, "integer"),
        (exp.DataType.NUMERIC_TYPES, "number"),
        (exp.DataType.TEXT_TYPES, "text"),
        (exp.DataType.TEMPORAL_TYPES, "date"),
    )
    return next((kind for types, kind in families if type_.this in types), None)
