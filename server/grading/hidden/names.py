"""What a gold's names and constants stand for, and what the task's words add."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import QueryError, Result, Value
from sql_env.server.engines.schema import ColumnRef
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.tasks.task import Task

_CODE = re.compile(r"""\b(?:[\w-]*\d[\w-]*|[A-Z]{2,})\b|(?<=['"`])[\w-]{1,12}(?=['"`])""")
_ABOUT_TIES = re.compile(
    r"\b(tie[sd]?|tie?ing|tying|joint(ly)?|ex aequo|all of them|them all|if (several|multiple)"
    r"|if (there (is|are) )?(several|multiple|more than one)|shar(e|es|ing) th(e|at))\b",
    re.IGNORECASE,
)
_NUMBER_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_ROW_COUNT = re.compile(
    r"\b(?:list|name|give|show|find|return|are)(?: (?:down|out|me|the|any|top|first|at least))*"
    rf" ({'|'.join(_NUMBER_WORDS)}|[0-9]{{1,2}})\b",
    re.IGNORECASE | re.ASCII,
)


class Mention(NamedTuple):
    """A column of one of the gold's tables. A table that is named twice is two sources."""

    source: int
    table: str
    column: str

    @property
    def place(self) -> ColumnRef:
        return self.table, self.column


class Names:
    """Resolves columns forgivingly. A wrong guess only wastes a draft, as the gold runs on each."""

    def __init__(
        self,
        facts: Facts,
        reads: Sequence[ColumnRef],
        trees: Sequence[exp.Expr],
        run: Callable[[str], Result] | None = None,
    ) -> None:
        """`run` evaluates constants. Without it, only literals have a value."""
        self._facts = facts
        self._run = run
        self._by_name = {column: (table, column) for table, column in reversed(reads)}
        self._aliases = {
            alias.alias.lower(): alias.this for tree in trees for alias in tree.find_all(exp.Alias)
        }
        tables = (table for tree in trees for table in tree.find_all(exp.Table))
        self.sources = [table for table in tables if table.name.lower() in facts.tables]
        self._numbers = {id(table): number for number, table in enumerate(self.sources)}

    @classmethod
    def for_trees(cls, facts: Facts, trees: Sequence[exp.Expr]) -> Self:
        """Resolve names among all the columns of the tables that these trees name."""
        named = (name for tree in trees for name in syntax.tables_read(tree))
        tables = [name for name in dict.fromkeys(named) if name in facts.tables]
        return cls(
            facts, [(t, column) for t in tables for column in facts.tables[t].columns], trees
        )

    def source_number(self, table: exp.Expr) -> int | None:
        return self._numbers.get(id(table))

    def mention(self, node: exp.Expr | None) -> Mention | None:
        """The stored column that a node is, directly or through an alias."""
        node = self.meaning(node)
        if not isinstance(node, exp.Column):
            return None
        name, qualifier = node.name.lower(), node.table.lower()
        select = node.parent_select
        while select is not None:
            for found in self.namesakes(select, name):
                if qualifier in ("", self.sources[found.source].alias_or_name.lower()):
                    return found
            select = select.parent_select
        if name not in self._by_name:
            return None
        # The column comes out of a subquery, so its table is likelier to be there than beside it.
        table, here = self._by_name[name][0], node.parent_select
        options = [
            n
            for n, source in enumerate(self.sources)
            if self._facts.has((source.name.lower(), name))
        ]
        options.sort(key=lambda n: self.sources[n].parent_select is here)
        if not options:
            return Mention(-1, table, name)
        return Mention(options[0], self.sources[options[0]].name.lower(), name)

    def place(self, node: exp.Expr | None) -> ColumnRef | None:
        mention = self.mention(node)
        return mention.place if mention else None

    def namesakes(self, select: exp.Select, column: str) -> list[Mention]:
        """The columns of this name in the tables that a SELECT reads."""
        return [
            Mention(self._numbers[id(source)], source.name.lower(), column.lower())
            for source in syntax.sources(select)
            if id(source) in self._numbers
            and self._facts.has((source.name.lower(), column.lower()))
        ]

    def meaning(self, node: exp.Expr | None) -> exp.Expr | None:
        """A node without its parentheses, or the expression that it is an alias of."""
        for _ in range(8):  # aliases may refer to each other in a circle
            if isinstance(node, (exp.Paren, exp.Alias, exp.Collate)):
                node = node.this
            elif isinstance(node, exp.Column) and node.name.lower() not in self._by_name:
                if node.name.lower() not in self._aliases:
                    break
                node = self._aliases[node.name.lower()]
            else:
                break
        return node

    def mentions_in(self, node: exp.Expr | None, depth: int = 3) -> list[Mention]:
        """Every stored column that goes into an expression."""
        node = self.meaning(node)
        found: list[Mention] = []
        for column in node.find_all(exp.Column) if node else ():
            if mention := self.mention(column):
                found.append(mention)
            elif depth and (meant := self.meaning(column)) is not column:
                found += self.mentions_in(meant, depth - 1)
        return list(dict.fromkeys(found))

    def places_in(self, node: exp.Expr | None) -> list[ColumnRef]:
        return list(dict.fromkeys(mention.place for mention in self.mentions_in(node)))

    def constant(self, node: exp.Expr | None) -> Value:
        """The value of an expression that reads no table, or None."""
        node = self.meaning(node)
        if isinstance(node, exp.Literal):
            if node.is_string:
                return node.name
            whole = syntax.integer(node)
            return whole if whole is not None and whole < 2**62 else float(node.name)
        if node is None or not all(map(self._may_be_constant, node.walk())):
            return None
        if isinstance(node, exp.Column):
            return node.name
        try:
            sql = f"SELECT {syntax.text(node.copy(), self._facts.database.engine)}"
            rows = self._run(sql).rows if self._run else []
        except QueryError:
            return None
        return rows[0][0] if rows else None

    def _may_be_constant(self, node: exp.Expr) -> bool:
        if isinstance(node, exp.Column):
            # A double-quoted name that matches no column may be a string.
            is_string = self._facts.database.engine.has_double_quoted_strings
            is_quoted = not node.table and node.this.args.get("quoted")
            is_known = self.mention(node) or node.name.lower() in self._aliases
            return bool(is_string and is_quoted and not is_known)
        varies = isinstance(node, (exp.Table, exp.Window, exp.Rand)) or syntax.is_aggregate(node)
        return not varies


@dataclass(frozen=True, slots=True)
class Wording:
    """What a task's words say about its variants. Most paraphrases agree, and so share them."""

    stated: frozenset[str]
    """The numbers and codes in the text, any of which may be an id."""
    row_count: int | None
    """How many rows the question asks for, as in "list five names"."""
    asks_for_ties: bool


def wording_of(task: Task) -> Wording:
    """Read a task's question, evidence, hint and earlier turns."""
    return _read_wording(task.question, task.evidence, task.hint, *task.asked_before)


@lru_cache(maxsize=20_000)
def _read_wording(question: str, *also_told: str | None) -> Wording:
    text = "\n".join(filter(None, (question, *also_told)))
    counts = (word.lower() for word in _ROW_COUNT.findall(question))
    counted = (int(word) if word.isdecimal() else _NUMBER_WORDS.index(word) + 2 for word in counts)
    stated = frozenset(_CODE.findall(text))
    return Wording(stated, min(counted, default=None), bool(_ABOUT_TIES.search(text)))
