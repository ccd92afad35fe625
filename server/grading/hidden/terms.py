"""What a query is made of, whatever its spelling: its substance, and the terms that it computes."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.names import Mention, Names

Columns = Mapping[str, Collection[str]]
"""The names of each table's or view's columns, all in lower case."""

_ALIAS = "_alias_"
_SLOT = "\0"
_MOST_LEVELS, _MOST_NODES = 80, 5000
_MOST_IN_A_TERM = 100
_ONLY_SPELLING = (
    *(exp.Select, exp.From, exp.Where, exp.Subquery, exp.With, exp.CTE, exp.Star),
    *(exp.Alias, exp.TableAlias, exp.Identifier, exp.Paren, exp.And, exp.Order),
)
_NOT_OF_ONE_ROW = (exp.Query, exp.Window, exp.AggFunc, exp.Star, exp.Distinct, exp.Rand)
_OF_ONE_COLUMN = (exp.Sum, exp.Avg, exp.Min, exp.Max)
_CONDITIONS = (exp.Predicate, exp.Or)
_COMPUTED = (exp.Func, exp.Binary, exp.Unary)


def is_manageable(tree: exp.Expr) -> bool:
    """Whether a tree stays small and shallow once its aliases and WITH queries are written out."""
    named = {each.alias.lower(): each.this for each in tree.find_all(exp.Alias, exp.CTE)}
    waiting: list[tuple[exp.Expr, int, frozenset[str]]] = [(tree, 0, frozenset())]
    for node, depth, opened in waiting:  # The list grows as it is read.
        if depth > _MOST_LEVELS or len(waiting) > _MOST_NODES:
            return False
        waiting += [(child, depth + 1, opened) for child in node.iter_expressions()]
        name = node.name.lower() if isinstance(node, (exp.Column, exp.Table)) else ""
        if name in named and name not in opened:
            waiting.append((named[name], depth + 1, opened | {name}))
    return True


def rename_aliases(tree: exp.Expr, columns: Columns) -> None:
    """Number a tree's column aliases, so that none is taken for the stored column of its name."""
    ctes = {cte.alias.lower(): cte.this for cte in tree.find_all(exp.CTE)}
    for cte in tree.find_all(exp.CTE):  # `WITH t(a, b)` gives aliases too.
        names, outputs = cte.alias_column_names, syntax.branches(cte.this)[:1]
        for select in (each for each in outputs if names and not each.is_star):
            pairs = zip(select.expressions, names, strict=False)
            select.set("expressions", [exp.alias_(each.unalias(), name) for each, name in pairs])
            cte.args["alias"].set("columns", None)
    uses = [(use, _alias_of(use, ctes, columns)) for use in tree.find_all(exp.Column)]
    for alias, number in zip(list(tree.find_all(exp.Alias)), count()):
        alias.set("alias", exp.to_identifier(f"{_ALIAS}{number}"))
    for use, meant in uses:
        if isinstance(meant, exp.Alias):
            use.set("this", exp.to_identifier(meant.alias))


def _alias_of(use: exp.Column, ctes: Mapping[str, exp.Expr], columns: Columns) -> exp.Expr | None:
    """Find the alias that a name refers to, or else the table that stores it, if there is one."""
    name, qualifier = use.name.lower(), use.table.lower()
    is_key = isinstance(use.parent, exp.Ordered) and not use.find_ancestor(exp.Window)
    owner = use.find_ancestor(exp.Select, exp.SetOperation)
    select = next(iter(syntax.branches(owner)), None) if owner else None
    own = (output for output in select.expressions if _is_alias(output, name)) if select else ()
    alias = None if qualifier else next(iter(own), None)
    if alias is not None and is_key:
        return alias
    while select is not None:
        for source in syntax.sources(select):
            is_named = qualifier in ("", source.alias_or_name.lower())
            if is_named and (found := _provider(source, name, ctes, columns)):
                return found
        if alias is not None and use.find_ancestor(exp.Alias) is not alias:
            return alias
        select = select.parent_select
    return None


def _provider(
    source: exp.Expr, name: str, ctes: Mapping[str, exp.Expr], columns: Columns
) -> exp.Expr | None:
    """Find the alias or the table from which a source takes a column of this name."""
    table = source.name.lower() if isinstance(source, exp.Table) else ""
    inner = ctes.get(table, source.unnest())
    others = {key: query for key, query in ctes.items() if key != table}  # It may be recursive.
    for select in syntax.branches(inner)[:1]:
        if alias := next((each for each in select.expressions if _is_alias(each, name)), None):
            return alias
        if any(each.is_star or each.name.lower() == name for each in select.expressions):
            found = (_provider(each, name, others, columns) for each in syntax.sources(select))
            return next(filter(None, found), None)
    return source if name in columns.get(table, ()) else None


def _is_alias(output: exp.Expr, name: str) -> bool:
    return isinstance(output, exp.Alias) and output.alias.lower() == name


def substance(trees: Sequence[exp.Expr], columns: Columns) -> frozenset[Hashable]:
    """List the tables, columns, constants, operators, functions and grouping keys of some SQL.

    Its aliases must have been renamed.
    """
    return frozenset(part for tree in trees for n in tree.walk() for part in _parts(n, columns))


def _parts(node: exp.Expr, columns: Columns) -> Iterator[Hashable]:
    name = node.name.lower()
    match node:
        case exp.Table():
            yield from [("table", name)] * (name in columns)
        case exp.Column() if any(name in own for own in columns.values()):
            yield "column", name
        case exp.Column():
            # In double quotes, a name that is no column's is a string.
            is_string = node.this.args.get("quoted") and not name.startswith(_ALIAS)
            yield from [("constant", node.name)] * bool(is_string)
        case exp.Literal():
            yield "constant", node.name
        case exp.Anonymous() | exp.Var():
            yield "word", name
        case exp.DataType():
            yield node.this
        case exp.Join():
            yield from [node.side] * bool(node.side)
            yield from (("column", key.name.lower()) for key in node.args.get("using") or ())
        case exp.Ordered():
            yield "descends", bool(node.args.get("desc"))
        case exp.Group():
            keys = (key.name.lower() for key in node.find_all(exp.Column))
            yield frozenset(key for key in keys if not key.startswith(_ALIAS))
        case exp.Predicate() if not node.find(exp.Query) and node.find(exp.Literal):
            # A constant counts together with what it is compared with.
            leaves = (each for each in node.walk() if isinstance(each, (exp.Column, exp.Literal)))
            yield node.key, frozenset(part for each in leaves for part in _parts(each, columns))
        case exp.SetOperation():
            yield node.key, node.args.get("distinct")
        case _ if not isinstance(node, _ONLY_SPELLING):
            yield node.key


@dataclass(frozen=True, slots=True)
class Term:
    """A condition or a value that a query computes from single rows of one or more tables."""

    template: str
    tables: tuple[str, ...]
    columns: frozenset[tuple[int, str]]
    """Each has the position of its table."""
    is_condition: bool = False
    is_column: bool = False
    constants: tuple[Value, ...] = ()

    @classmethod
    def of_column(cls, place: ColumnRef, facts: Facts) -> "Term":
        template = f"{_SLOT}0.{facts.sql_name(place)}"
        return cls(template, place[:1], frozenset([(0, place[1])]), is_column=True)

    @property
    def places(self) -> set[ColumnRef]:
        return {(self.tables[at], column) for at, column in self.columns}

    def is_null(self) -> "Term":
        return Term(f"{self.template} IS NULL", self.tables, self.columns, is_condition=True)

    def sql(self, aliases: Sequence[str]) -> str:
        """Write the term for tables that go by these aliases."""
        text = self.template
        for at, alias in enumerate(aliases):
            text = text.replace(f"{_SLOT}{at}.", f"{alias}.")
        return f"CASE WHEN {text} THEN 1 ELSE 0 END" if self.is_condition else text


def find_terms(trees: Sequence[exp.Expr], names: Names, facts: Facts) -> list[Term]:
    """List a query's conditions, the whole of each expression, and each column."""
    found: list[Term | None] = []
    for node in (node for tree in trees for node in tree.walk()):
        if isinstance(node, exp.Column) and (place := names.place(node)):
            column = Term.of_column(place, facts)
            found += [column, column.is_null()] if facts.column(place).has_nulls else [column]
        elif isinstance(node, exp.And) and not isinstance(node.parent, exp.And):
            found += [_term(both, names, facts, is_condition=True) for both in _ranges(node, names)]
        elif isinstance(node, _CONDITIONS) and not _is_join(node, names):
            found.append(_term([node], names, facts, is_condition=True))
        elif _is_value(node) and not _is_value(node.parent):
            found.append(_term([node], names, facts, is_condition=False))
    return list(dict.fromkeys(filter(None, found)))


def _is_value(node: exp.Expr | None) -> bool:
    if isinstance(node, exp.Paren):
        return _is_value(node.this)
    is_logic = isinstance(node, (exp.Predicate, exp.Connector, exp.Not))
    return isinstance(node, _COMPUTED) and not is_logic


def _is_join(node: exp.Expr, names: Names) -> bool:
    left, right = (names.mention(node.args.get(side)) for side in ("this", "expression"))
    return isinstance(node, exp.EQ) and bool(left and right and left.source != right.source)


def _ranges(node: exp.And, names: Names) -> list[list[exp.Expr]]:
    """Group the conditions that are on the same columns, as the two ends of a range are."""
    groups: dict[frozenset[Mention], list[exp.Expr]] = {}
    for part in node.flatten():
        groups.setdefault(frozenset(names.mentions_in(part)), []).append(part)
    return [parts for parts in groups.values() if len(parts) > 1]


def _term(parts: list[exp.Expr], names: Names, facts: Facts, *, is_condition: bool) -> Term | None:
    """Make a term of all these parts together. In a value, `sum(x)` stands for a row's x."""
    sources: dict[tuple[int, str], int] = {}
    columns, constants, nodes = set(), [], count()

    def rebuilt(node: exp.Expr) -> exp.Expr:
        if next(nodes) > _MOST_IN_A_TERM:
            raise _NoTermError
        meant = names.meaning(node) if isinstance(node, exp.Column) else node
        if isinstance(meant, _OF_ONE_COLUMN) and syntax.is_aggregate(meant) and not is_condition:
            return exp.Paren(this=rebuilt(meant.this))
        if meant is None or isinstance(meant, _NOT_OF_ONE_ROW):
            raise _NoTermError
        if mention := isinstance(meant, exp.Column) and names.mention(meant):
            at = sources.setdefault(mention[:2], len(sources))
            columns.add((at, mention.column))
            return exp.Var(this=f"{_SLOT}{at}.{facts.sql_name(mention.place)}")
        if isinstance(meant, (exp.Literal, exp.Column)):
            if (value := names.constant(meant)) is None:
                raise _NoTermError
            constants.append(value)
            return meant.copy() if isinstance(meant, exp.Literal) else exp.Literal.string(value)
        copy = _mapped(meant, rebuilt)
        return copy if meant is node else exp.Paren(this=copy)

    try:
        texts = [syntax.text(rebuilt(part), facts.database.engine) for part in parts]
    except _NoTermError:
        return None
    template, tables = " AND ".join(f"({t})" for t in texts), tuple(name for _, name in sources)
    own = (Term.of_column((tables[at], column), facts).template for at, column in columns)
    if not columns or template.strip("()") in own:
        return None
    return Term(template, tables, frozenset(columns), is_condition, constants=tuple(constants))


class _NoTermError(Exception):
    """An expression reads more than one row of a table, or is too long."""


def _mapped(node: exp.Expr, function: Callable[[exp.Expr], exp.Expr]) -> exp.Expr:
    """Make a node like this one, with a function applied to each of its children."""

    def mapped(value: object) -> object:
        if isinstance(value, list):
            return list(map(mapped, value))
        return function(value) if isinstance(value, exp.Expr) else value

    return type(node)(**{key: mapped(value) for key, value in node.args.items()})
