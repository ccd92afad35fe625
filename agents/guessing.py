"""From a question and the text of a schema to SQL, by rules of English."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, takewhile

import inflection

from sql_env.server.engines.lexer import sql_literal

_NAME = r'"(?:[^"]|"")*"|[^\W\d]\w*'
_HEADING = re.compile(rf"({_NAME})(?: \((?:\d+ rows?|view)\))?(?:: (.*))?")
_CREATE = re.compile(rf"CREATE TABLE ({_NAME}) \(.*")
_EXAMPLES = re.compile(r" \(e\.g\. (?:'[^']*+'|[^')])*+\)")
_DEFINITIONS = re.compile(r'(?:"(?:[^"]|"")*"|\([^()]*\)|[^,])+')
_REFERENCE = re.compile(rf"REFERENCES ({_NAME})\(({_NAME})\)")
_CELLS = re.compile(r"(?:^| \| )('(?:[^']|'')*'(?:\.\.\.)?|[^ ]*)")


Span = tuple[int, int]

_LONGEST_PHRASE = 4
_FILLERS = frozenset({"a", "and", "by", "for", "from", "in", "is", "of", "the", "to", "number"})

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


@dataclass(frozen=True, slots=True)
class ShownColumn:
    """A column as the agent sees it. Names are quoted where a query must quote them."""

    table: str
    name: str
    is_number: bool
    references: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class ShownTable:
    """A table as the agent sees it."""

    name: str
    columns: tuple[ShownColumn, ...]


def read_tables(text: str) -> list[ShownTable]:
    """Read the tables of a prompt, in either form, or of DESCRIBE. Names alone give none."""
    tables: dict[str, list[str]] = {}
    definitions: list[str] = []
    for line in text.splitlines():
        if line.startswith("  "):
            definitions.append(line)
        elif created := _CREATE.fullmatch(line):
            definitions = tables[created[1]] = []
        elif heading := _HEADING.fullmatch(_EXAMPLES.sub("", line)):
            definitions = tables[heading[1]] = _DEFINITIONS.findall(heading[2] or "")
    read = (ShownTable(name, tuple(_columns(name, lines))) for name, lines in tables.items())
    return [table for table in read if table.columns]


def _columns(table: str, definitions: list[str]) -> Iterator[ShownColumn]:
    for definition in map(str.strip, definitions):
        name = re.match(_NAME, definition)
        if name is None or definition.startswith(("PRIMARY KEY", "FOREIGN KEY")):
            continue
        rest = definition[name.end() :]
        is_number = bool(re.match(r" \w*(INT|REAL|NUM|DEC|FLOAT|DOUBLE)", rest, re.I))
        reference = _REFERENCE.search(rest)
        yield ShownColumn(table, name[0], is_number, reference and (reference[1], reference[2]))


def read_values(table: ShownTable, sample: str) -> Iterator[tuple[str, ShownColumn]]:
    """Yield each text in the rows that SAMPLE showed, with its column."""
    for line in sample.splitlines()[1:]:
        for column, cell in zip(table.columns, _CELLS.findall(line), strict=False):
            if len(cell) > 2 and cell[0] == cell[-1] == "'":
                yield cell[1:-1].replace("''", "'"), column


@dataclass(frozen=True, slots=True)
class _WordMatch:
    """A column, and the characters of the question that name it."""

    column: ShownColumn
    start: int
    end: int


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Split a name into singular words, so that `StudentCourses` equals "student course"."""
    words = re.findall(r"[^\W_]+", inflection.underscore(name))
    return tuple(map(inflection.singularize, words))


@lru_cache(maxsize=256)
def _phrases(question: str) -> Mapping[str, Sequence[Span]]:
    """Map each run of a few words, written without spaces, to where the question has it."""
    said = list(re.finditer(r"[^\W_]+", question))
    stems = ["".join(words_of(word[0])) for word in said]
    phrases = defaultdict(list)
    for first in range(len(said)):
        for last in range(first, min(first + _LONGEST_PHRASE, len(said))):
            span = said[first].start(), said[last].end()
            phrases["".join(stems[first : last + 1])].append(span)
    return phrases


def _runs(question: str, words: Sequence[str]) -> Sequence[Span]:
    return _phrases(question).get("".join(words), ())


def _spellings(column: ShownColumn) -> Iterator[tuple[str, ...]]:
    """Yield a column's names, the longest first: `product_name` may be called just "name"."""
    words, table = words_of(column.name), words_of(column.table)
    yield table + words
    yield words
    own = tuple(word for word in words if word not in table)
    yield from (part for part in (own, own[-1:], own[:1]) if not _FILLERS.issuperset(part))


def ranked_tables(question: str, tables: Sequence[ShownTable]) -> list[ShownTable]:
    """Sort the tables, with the one that the question is most about first."""

    def relevance(table: ShownTable) -> float:
        named = min(_runs(question, words_of(table.name)), default=None)
        columns = sum(any(_runs(question, words_of(column.name))) for column in table.columns)
        if named is None:
            return columns + any(_runs(question, words_of(table.name)[-1:]))
        return columns + 1 + len(words_of(table.name)) - named[0] / len(question) / 2

    return sorted(tables, key=relevance, reverse=True)


def _find_mentions(question: str, tables: Sequence[ShownTable]) -> list[_WordMatch]:
    """Find the columns named, in order. Where two overlap, the longer or earlier table's wins."""
    table_names = {span for table in tables for span in _runs(question, words_of(table.name))}
    readings = [
        (start - end, position, looseness, _WordMatch(column, start, end))
        for position, table in enumerate(tables)
        for column in table.columns
        for looseness, spelling in enumerate(_spellings(column))
        for start, end in _runs(question, spelling)
        if looseness < 2 or (position == 0 and (start, end) not in table_names)
        if position == 0 or (start, end) not in table_names
    ]
    mentions: list[_WordMatch] = []
    for *_, mention in sorted(readings, key=lambda reading: reading[:3]):
        if all(mention.end <= other.start or other.end <= mention.start for other in mentions):
            mentions.append(mention)
    return sorted(mentions, key=lambda mention: mention.start)


def guess_query(
    question: str,
    tables: Sequence[ShownTable],
    values: Mapping[str, ShownColumn],
    earlier: Sequence[str] = (),
) -> str:
    """Write a query on `tables[0]`, with joins as needed. `values` are texts seen in rows.

    A question that points back keeps the conditions of the `earlier` one, and so on backwards.
    """
    pairs = pairwise([question, *reversed(earlier)])
    linked = takewhile(lambda pair: _POINTS_BACK.search(pair[0]), pairs)
    kept = [_QueryBuilder(before, tables, values) for _, before in linked]
    return _QueryBuilder(question, tables, values).select(kept)


def guess_write(request: str, table: ShownTable, values: Mapping[str, ShownColumn]) -> str:
    """Write a DELETE, an UPDATE of one column, or else the INSERT of a row of the values named."""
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
        self._mentions = _find_mentions(unquoted, near)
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
        """Choose the columns that stand for a row, when the question names none."""
        columns = self._main.columns
        return [c for c in columns if {"name", "title"} & set(words_of(c.name))][:1] or columns

    def _says(self, pattern: str) -> bool:
        return bool(re.search(rf"(?<!\w)(?:{pattern})(?!\w)", self._question, re.I))

    def _following(self, pattern: str) -> _WordMatch | None:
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
    """Yield each table that one foreign key links with the first, and its JOIN clause."""
    main = tables[0].name
    for column in (column for table in tables for column in table.columns):
        if column.references and (column.table == main) != (column.references[0] == main):
            target, key = column.references
            other = target if column.table == main else column.table
            yield other, f"JOIN {other} ON {column.table}.{column.name} = {target}.{key}"
