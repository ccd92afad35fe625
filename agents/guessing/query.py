"""From a question to SQL: each rule reads one clause from the words around a column."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile

from sql_env.agents.guessing.mentions import Mention, find_mentions, words_of
from sql_env.agents.guessing.schema import ShownColumn, ShownTable
from sql_env.server.engines.quoting import sql_literal

_HIGH = "highest|largest|greatest|biggest|longest|latest|most|maximum|max"
_LOW = "lowest|smallest|shortest|earliest|fewest|least|minimum|min"
_FUNCTIONS = {"avg": "average|mean", "sum": "total|sum", "max": _HIGH, "min": _LOW}
_ANY_FUNCTION = "|".join(_FUNCTIONS.values())
_OPERATORS = {
    ">=": "at least|no less than",
    "<=": "at most|no more than",
    ">": "(?:more|greater|higher|larger|bigger|longer|older|later) than|above|over|after",
    "<": "(?:less|fewer|lower|smaller|shorter|younger|earlier) than|below|under|before",
    "=": "equal to|exactly|is|of|in",
}
_QUOTED = re.compile(r"""(?<!\w)(['"])(.+?)\1(?!\w)""")
_POINTS_BACK = re.compile(r"\b(?:those|these|them|they|their|ones?|its?|that|also|only)\b", re.I)
_VALUE = r"""(?:(?P<number>\d+(?:\.\d+)?)|(['"])(?P<text>.+?)\2)(?!\w)"""


def guess_query(
    question: str,
    tables: Sequence[ShownTable],
    values: Mapping[str, ShownColumn],
    earlier: Sequence[str] = (),
) -> str:
    """A query on `tables[0]`, joined to neighbours as needed. `values` are texts seen in rows.

    A question that points back keeps the conditions of the `earlier` one, and so on backwards.
    """
    pairs = pairwise([question, *reversed(earlier)])
    linked = takewhile(lambda pair: _POINTS_BACK.search(pair[0]), pairs)
    kept = [_QueryBuilder(before, tables, values) for _, before in linked]
    return _QueryBuilder(question, tables, values).select(kept)


def guess_write(request: str, table: ShownTable, values: Mapping[str, ShownColumn]) -> str:
    """A DELETE, an UPDATE of one column, or else the INSERT of a row with the values named."""
    return _QueryBuilder(request, [table], values).write()


class _QueryBuilder:
    """Each clause takes the mentions that it explains. Those that are left are the output."""

    def __init__(
        self, question: str, tables: Sequence[ShownTable], values: Mapping[str, ShownColumn]
    ) -> None:
        self._question = question
        self._main = tables[0]
        self._joins = dict(_joins(tables))
        near = [table for table in tables if table is self._main or table.name in self._joins]
        unquoted = _QUOTED.sub(lambda match: " " * len(match[0]), question)
        self._mentions = find_mentions(unquoted, near)
        self._values = {
            text: column
            for text, column in values.items()
            if any(column.table == table.name for table in near)
        }
        self._taken: set[ShownColumn] = set()
        self._used = {self._main.name}

    def select(self, earlier: Sequence["_QueryBuilder"]) -> str:
        conditions = self._conditions()
        for builder in earlier:
            conditions += [one for one in builder._conditions() if one not in conditions]
            self._used |= builder._used
        group, order = self._group(), self._order()
        totals = [] if order and not group else list(self._totals())
        rest = dict.fromkeys(m.column for m in self._mentions if m.column not in self._taken)
        distinct = "DISTINCT " if self._says("distinct|different|unique") else ""

        if not totals and self._says(r"how many|(?:the|total) (?:number|count) of|^count"):
            counted = distinct + self._sql(next(iter(rest))) if distinct and rest else "*"
            totals = [f"count({counted})"]
        if rest and not order and (by_count := self._order_by_count()):
            group, order, totals = self._sql(next(iter(rest))), by_count, []
            outputs = list(map(self._sql, rest))
        elif totals:
            outputs = [group, *totals] if group else totals
        else:
            outputs, group = [self._sql(column) for column in rest or self._labels()], None

        clauses = [
            f"SELECT {'' if totals else distinct}{', '.join(outputs)} FROM {self._main.name}",
            *(join for table, join in self._joins.items() if table in self._used),
            conditions and f"WHERE {' AND '.join(conditions)}",
            group and f"GROUP BY {group}",
            order and f"ORDER BY {order}",
        ]
        return " ".join(clause for clause in clauses if isinstance(clause, str))

    def write(self) -> str:
        name = self._main.name
        if self._says("delete|remove|drop|purge"):
            statement = f"DELETE FROM {name}"
        elif self._says("add|insert|create|register|record"):
            given = {
                mention.column.name: _literal(found)
                for mention in self._mentions
                if (found := re.match(rf"(?: is| of|:)? {_VALUE}", self._question[mention.end :]))
            }
            row = f"({', '.join(given)}) VALUES ({', '.join(given.values())})"
            return f"INSERT INTO {name} {row if given else 'DEFAULT VALUES'}"
        else:
            column = self._mentions[0].column if self._mentions else self._main.columns[-1]
            found = re.search(rf"\b(?:to|as) {_VALUE}", self._question)
            statement = f"UPDATE {name} SET {column.name} = {_literal(found) if found else 'NULL'}"
            if found:  # The new value is no condition.
                self._question = self._question.replace(found[0], " " * len(found[0]), 1)
        conditions = self._conditions()
        return f"{statement} WHERE {' AND '.join(conditions)}" if conditions else statement

    def _conditions(self) -> list[str]:
        return [*self._text_conditions(), *self._number_conditions()]

    def _text_conditions(self) -> Iterator[str]:
        found = {
            text: column
            for text, column in self._values.items()
            if len(text) > 2 and self._says(re.escape(text))
        }
        for quoted in _QUOTED.finditer(self._question):
            known = any(text.lower() in quoted[2].lower() for text in found)
            if not known and (column := self._nearest(quoted.start(), is_number=False)):
                found[quoted[2]] = column
        for column in dict.fromkeys(found.values()):
            texts = [sql_literal(text) for text in found if found[text] == column]
            listed = ", ".join(texts)
            yield self._take(column) + (f" IN ({listed})" if texts[1:] else f" = {listed}")

    def _number_conditions(self) -> Iterator[str]:
        comparisons = "|".join(f"({words})" for words in _OPERATORS.values())
        for match in re.finditer(rf"\b(?:{comparisons}) (\d+(?:\.\d+)?)\b", self._question, re.I):
            *words, number = match.groups()
            operator = next(op for op, word in zip(_OPERATORS, words, strict=True) if word)
            dates = [c for c in self._main.columns if "date" in words_of(c.name)]
            if dates and re.fullmatch(r"(19|20)\d\d", number):
                yield f"substr(CAST({self._take(dates[0])} AS TEXT), 1, 4) {operator} '{number}'"
            elif column := self._nearest(match.start(), is_number=True):
                yield f"{self._take(column)} {operator} {number}"

    def _group(self) -> str | None:
        mention = self._following(r"each|every|per")
        if mention and self._says(f"how many|number of|count|{_ANY_FUNCTION}"):
            return self._take(mention.column)
        return None

    def _order(self) -> str | None:
        falling = " DESC" if self._says(r"descending|decreasing|high\w* to low\w*") else ""
        if mention := self._following(r"(?:order|ordered|sorted|sort)\b.*\b(?:by|of)"):
            is_also_shown = sum(m.column == mention.column for m in self._mentions) > 1
            return (self._sql if is_also_shown else self._take)(mention.column) + falling
        if self._mentions and self._says(r"alphabetic\w*|ascending|descending"):
            return self._sql(self._mentions[-1].column) + falling
        top = re.search(r"\b(?:top|the) (\d+)\b", self._question, re.I)
        for words, direction in ((_HIGH, " DESC"), (_LOW, "")):
            if mention := self._following(rf"(?:with|has|have|having|had) the (?:{words})"):
                return f"{self._take(mention.column)}{direction} LIMIT {top[1] if top else 1}"
        return None

    def _order_by_count(self) -> str | None:
        for words, direction in ((_HIGH, " DESC"), (_LOW, "")):
            if self._says(rf"(?:{words}) (?:common\w*|frequent\w*|popular|number of)|the most"):
                return f"count(*){direction} LIMIT 1"
        return None

    def _totals(self) -> Iterator[str]:
        for match in re.finditer(rf"\b(?:{_ANY_FUNCTION})\b(?! number)", self._question, re.I):
            function = next(f for f in _FUNCTIONS if match[0].lower() in _FUNCTIONS[f].split("|"))
            after = (m for m in self._mentions if 0 < m.start - match.end() < 40)
            if mention := next((m for m in after if m.column.is_number), None):
                yield f"{function}({self._take(mention.column)})"

    def _labels(self) -> Sequence[ShownColumn]:
        """What stands for a row, when the question names no column."""
        columns = self._main.columns
        return [c for c in columns if {"name", "title"} & set(words_of(c.name))][:1] or columns

    def _says(self, pattern: str) -> bool:
        return bool(re.search(rf"(?<!\w)(?:{pattern})(?!\w)", self._question, re.I))

    def _following(self, pattern: str) -> Mention | None:
        cue = re.compile(rf"\b(?:{pattern}) (?:the |their |its )?$", re.I)
        return next((m for m in self._mentions if cue.search(self._question[: m.start])), None)

    def _nearest(self, position: int, *, is_number: bool) -> ShownColumn | None:
        fitting = [m for m in self._mentions if m.column.is_number == is_number]
        nearest = min(fitting, key=lambda mention: abs(mention.end - position), default=None)
        return nearest.column if nearest else None

    def _take(self, column: ShownColumn) -> str:
        self._taken.add(column)
        return self._sql(column)

    def _sql(self, column: ShownColumn) -> str:
        self._used.add(column.table)
        return f"{column.table}.{column.name}"


def _literal(value: re.Match[str]) -> str:
    return value["number"] or sql_literal(value["text"])


def _joins(tables: Sequence[ShownTable]) -> Iterator[tuple[str, str]]:
    """Each table that one foreign key links with the first, and its JOIN clause."""
    main = tables[0].name
    for column in (column for table in tables for column in table.columns):
        if column.references and (column.table == main) != (column.references[0] == main):
            target, key = column.references
            other = target if column.table == main else column.table
            yield other, f"JOIN {other} ON {column.table}.{column.name} = {target}.{key}"
