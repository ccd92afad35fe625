"""When two tasks are too alike for one to test what the other taught, and a split with no leak."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal

from sqlglot import exp

from sql_env.data.dice import Dice
from sql_env.errors import DataError
from sql_env.server.engines import syntax
from sql_env.server.engines.contract import ScriptError
from sql_env.server.engines.lexer import code_of
from sql_env.server.grading.hidden.terms import is_manageable, rename_aliases
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import Script, Task

Grouping = Literal["shape", "db"]

_CONSTANT = "?"
_UNORDERED = (exp.EQ, exp.NEQ, exp.Add, exp.Mul, exp.In, exp.Group)
_MIRRORED = {"lt": "gt", "lte": "gte"}
_QUOTES = str.maketrans(dict.fromkeys('\u2018\u2019“”"', "'"))


def plain_words(text: str) -> str:
    """Write a text without its case, spacing, style of quotes and closing punctuation."""
    return " ".join(text.casefold().translate(_QUOTES).split()).rstrip(" ?.!;")


def shape_of(sql: str, opened: OpenDatabase) -> str:
    """Describe a gold without its constants, the columns that it shows, and its spelling."""
    try:
        trees = syntax.statements(sql, opened.database.engine)
        for tree in filter(is_manageable, trees):
            rename_aliases(tree, opened.column_names)
        shapes = [_Shape(tree, _column_names(opened)).of(tree, is_shown=True) for tree in trees]
    except RecursionError:
        shapes = []
    return ";".join(shapes) or " ".join(re.findall(r"[^\W\d]\w*", code_of(sql).lower()))


@lru_cache(maxsize=16)
def _column_names(opened: OpenDatabase) -> frozenset[str]:
    return frozenset().union(*opened.column_names.values())


class _Shape:
    """Writes the parts of one statement. Aliases, and the order of joins and tests, are lost."""

    def __init__(self, tree: exp.Expr, columns: frozenset[str]) -> None:
        self._aliases = {node.alias.lower(): node.this for node in tree.find_all(exp.Alias)}
        self._columns = columns
        self._queries = {node.alias.lower() for node in tree.find_all(exp.CTE)}

    def of(self, node: exp.Expr, *, is_shown: bool = False) -> str:
        """`is_shown` says that the node is a query whose outputs are the statement's."""
        if isinstance(node, exp.Alias | exp.Paren | exp.Subquery | exp.CTE | exp.Neg):
            return self.of(node.this, is_shown=is_shown)
        if isinstance(node, exp.Literal | exp.Boolean):
            return _CONSTANT
        if isinstance(node, exp.Column):
            return self._column(node)
        if isinstance(node, exp.Table):
            return "query" if node.name.lower() in self._queries else node.name.lower()
        if isinstance(node, exp.Select):
            return self._select(node, is_shown=is_shown)
        if isinstance(node, exp.Connector):
            return f"{node.key}({','.join(sorted(set(map(self.of, _terms(node, type(node))))))})"
        if node.key in _MIRRORED:
            return f"{_MIRRORED[node.key]}({self.of(node.expression)},{self.of(node.this)})"
        if isinstance(node, exp.Count) and isinstance(node.this, exp.Star | exp.Literal | None):
            return "count()"
        is_shown &= isinstance(node, exp.SetOperation)
        parts = [self.of(part, is_shown=is_shown) for part in node.iter_expressions()]
        parts = sorted(set(parts)) if isinstance(node, _UNORDERED) else parts
        name = node.name.lower() if isinstance(node, exp.Anonymous | exp.Identifier) else node.key
        return f"{name}{'-' * bool(node.args.get('desc'))}({','.join(parts)})"

    def _column(self, column: exp.Column) -> str:
        if column.name.lower() in self._columns or column.is_star:
            return column.name.lower()
        if isinstance(renamed := self._aliases.get(column.name.lower()), exp.Column):
            return self._column(renamed)
        # Spider's strings are in double quotes. Any other name that is no column's is an alias.
        is_text = column.this.args.get("quoted") and not column.table
        return _CONSTANT if is_text and column.name.lower() not in self._aliases else "alias"

    def _select(self, select: exp.Select, *, is_shown: bool) -> str:
        joins = select.args.get("joins", [])
        tests = [join.args.get("on") for join in joins]
        tests += [where.this for where in [select.args.get("where")] if where]
        conjuncts = (term for test in filter(None, tests) for term in _terms(test, exp.And))
        parts = set(map(self.of, conjuncts)) - {_CONSTANT}
        parts |= {f"eq({n.name.lower()})" for join in joins for n in join.args.get("using") or ()}
        parts |= {f"{join.side} join" for join in joins if join.side}
        for name in ("with_", "group", "having", "order", "limit"):
            if clause := select.args.get(name):
                parts.add(self.of(self._spelt_out(clause, select)))
        sources = sorted(map(self.of, syntax.sources(select)))
        # `SELECT max(age) FROM pets` is nothing but what it shows, so there that counts.
        if not is_shown or (not parts and len(sources) < 2):
            outputs = {self.of(output) for output in select.selects}
            parts |= {f"shows {each}" for each in outputs if not is_shown or "(" in each}
        return f"select({','.join([*sources, *sorted(parts)])})"

    def _spelt_out(self, clause: exp.Expr, select: exp.Select) -> exp.Expr:
        """Put outputs in place of the positions and aliases by which a clause names them."""
        if isinstance(clause, exp.With):
            return clause
        clause = syntax.without_aliases(clause, select)
        for key in list(clause.expressions):
            key = key.this if isinstance(key, exp.Ordered) else key
            key.replace(syntax.without_position(key, select).copy())
        return clause


def _terms(node: exp.Expr, connector: type[exp.Connector]) -> Iterator[exp.Expr]:
    """Yield what a run of ANDs or of ORs joins, however it is parenthesised."""
    for part in node.walk(prune=lambda part: not isinstance(part, (connector, exp.Paren))):
        if not isinstance(part, (connector, exp.Paren)):
            yield part


def _opened(prepared: PreparedTasks, task: Task) -> OpenDatabase | None:
    """Open a task's database, unless that is its own SQL and fails, which spoils no other task."""
    try:
        return prepared.open(task.database)
    except ScriptError:
        if not isinstance(task.database.location, Script):
            raise
        return None


def database_of(prepared: PreparedTasks, task: Task) -> Hashable:
    """Know a database by its tables and columns, so that a copy under another name is the same."""
    if not (opened := _opened(prepared, task)):
        return task.database
    return _column_names(opened).union(opened.column_names)


def likenesses(prepared: PreparedTasks, task: Task) -> Iterator[tuple[Hashable, ...]]:
    """Yield what a task has in common with any that it leaks into. Each starts with its name."""
    opened, database = _opened(prepared, task), database_of(prepared, task)
    yield "question", database, plain_words(task.question), plain_words(task.faulty_query or "")
    if not opened or task.has_only_result:
        return
    for turn in task.turns():
        for one in turn.for_each_gold():
            yield "shape", database, shape_of(one.gold, opened)


def hold_out(
    prepared: PreparedTasks, tasks: Iterable[Task], share: float, by: Grouping, seed: int
) -> set[int]:
    """Choose the positions of about this share of the tasks, with none like any of the others."""
    groups = _groups(
        [database_of(prepared, task)] if by == "db" else likenesses(prepared, task)
        for task in tasks
    )
    if len(groups) < 2:
        cause = (
            "are on one database. Use --by shape"
            if by == "db"
            else "share a question or a similar gold query. Add more varied tasks"
        )
        raise DataError(f"These tasks cannot be split without a leak: all of them {cause}")
    wanted = share * sum(map(len, groups))
    held: set[int] = set()
    left = len(groups)
    for group in Dice(seed).shuffled(groups):
        if left > 1 and len(held) + len(group) / 2 < wanted:  # It brings the count nearer.
            held.update(group)
            left -= 1
    return held or {*min(groups, key=len)}


def _groups(keys_of_each: Iterable[Iterable[Hashable]]) -> Sequence[list[int]]:
    """Group the positions that share a key, directly or through others."""
    leaders: list[int] = []
    first_with: dict[Hashable, int] = {}

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    for position, keys in enumerate(keys_of_each):
        leaders.append(position)
        for key in keys:
            leaders[leader(position)] = leader(first_with.setdefault(key, position))
    groups = defaultdict(list)
    for position in range(len(leaders)):
        groups[leader(position)].append(position)
    return list(groups.values())
