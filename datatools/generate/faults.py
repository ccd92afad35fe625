"""The mistakes that people make in SQL. Each fault yields a gold with one such mistake in it.

A fault only guesses from the text. Whether a guess runs, and is wrong, is for the verifier to say.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import inflection

from sql_env.datatools.generate.entities import identifier, is_id, words_of
from sql_env.server.engines.lexer import masked, statements_in
from sql_env.server.engines.schema import Table

Span = tuple[int, int]

_NEXT_CLAUSE = re.compile(
    r"\s*(?:\b(?:FROM|WHERE|GROUP|HAVING|WINDOW|ORDER|LIMIT|UNION|INTERSECT|EXCEPT|RETURNING"
    r"|ROWS|RANGE|(?:(?:LEFT|RIGHT|FULL|INNER|CROSS|OUTER|NATURAL)\s+)*JOIN)\b|;|\Z)",
    re.IGNORECASE,
)
# A BETWEEN and a CASE own the ANDs inside them.
_CONNECTIVE = re.compile(
    r"\bBETWEEN\b.*?\bAND\b|\bCASE\b.*?\bEND\b|\s+(AND|OR)\s+", re.IGNORECASE | re.DOTALL
)
_COLUMN = r"\b(?:(?P<qualifier>\w+)\.)?(?P<column>\w+)\b(?![.(])"
_TYPOS = {"FROM": "FORM", "WHERE": "WERE", "DISTINCT": "DISTICT", "VALUES": "VALUE"}
_OTHER_AGGREGATES = {
    "SUM": ("COUNT", "AVG"),
    "AVG": ("SUM",),
    "MIN": ("MAX",),
    "MAX": ("MIN",),
    "RANK": ("ROW_NUMBER", "DENSE_RANK"),
    "DENSE_RANK": ("RANK",),
    "LAG": ("LEAD",),
    "LEAD": ("LAG",),
}


@dataclass(frozen=True, slots=True)
class Clause:
    """A clause such as WHERE. It starts at the space before its keyword."""

    start: int
    body: int
    end: int


class Spelling:
    """SQL without its comments. Patterns see a quoted name or string as one word of `x`s."""

    def __init__(self, sql: str, tables: Mapping[str, Table]) -> None:
        self.text = _without_comments(sql)
        self._mask = masked(self.text)
        self._tables = {name.lower(): table for name, table in tables.items()}
        self._is_lower_case = self.text.lstrip("( ")[:2].islower()

    def __getitem__(self, span: Span) -> str:
        return self.text[slice(*span)]

    def find(self, pattern: str, span: Span | None = None) -> Iterator[re.Match[str]]:
        compiled = re.compile(pattern, re.IGNORECASE | re.DOTALL)
        return compiled.finditer(self._mask, *span or ())

    def put(self, span: Span, text: str = "") -> str:
        """All of the SQL, with this text in place of a span."""
        return self.text[: span[0]] + text + self.text[span[1] :]

    def cased(self, keywords: str) -> str:
        return keywords.lower() if self._is_lower_case else keywords

    def swaps(self, pattern: str, *others: str) -> Iterator[str]:
        """The SQL with one match replaced by other keywords, in the same case."""
        for found in self.find(pattern):
            for other in others:
                is_lower = found[0].islower() or (self._is_lower_case and not found[0].isupper())
                yield self.put(found.span(), other.lower() if is_lower else other)

    def level(self, start: int) -> str:
        """The mask from here to the parenthesis that closes it, with nested ones blanked."""
        depth, seen = 0, []
        for character in self._mask[start:]:
            depth -= character == ")"
            if depth < 0:
                break
            seen.append("x" if depth else character)
            depth += character == "("
        return "".join(seen)

    def inside(self, start: int) -> Span:
        """Give the span from here to the closing parenthesis."""
        return start, start + len(self.level(start))

    def clauses(self, keyword: str) -> Iterator[Clause]:
        for found in self.find(rf"\s*\b(?:{keyword})\b\s*"):
            [end, *_] = _NEXT_CLAUSE.finditer(self.level(found.end()))
            yield Clause(found.start(), found.end(), found.end() + end.start())

    def commas(self, span: Span) -> list[Span]:
        """The separators of a list."""
        return self._outermost(re.compile(r"(\s*,\s*)"), span)

    def connectives(self, span: Span) -> list[Span]:
        """The ANDs and ORs between conditions."""
        return self._outermost(_CONNECTIVE, span)

    def _outermost(self, pattern: re.Pattern[str], span: Span) -> list[Span]:
        start, end = span
        matches = pattern.finditer(self.level(start), 0, end - start)
        return [(start + found.start(), start + found.end()) for found in matches if found[1]]

    def name(self, span: Span) -> str:
        return self[span].strip('"`[]').lower()

    def names(self, span: Span | None = None) -> set[str]:
        return {self.name(word.span()) for word in self.find(r"\w+", span)}

    def sources(self) -> Iterator[tuple[str, Table]]:
        """Each table that is named, with its alias or else its name, as that is spelt."""
        for found in self.find(r"(?:\b(?:FROM|JOIN|UPDATE)\s|,)\s*(\w+)(?=(?:\s+AS)?\s+(\w+)|)"):
            if table := self._tables.get(self.name(found.span(1))):
                is_alias = found[2] and re.search(
                    rf"\b{re.escape(found[2])}\.", self._mask, re.IGNORECASE
                )
                yield self[found.span(2 if is_alias else 1)], table

    def owner(self, column: re.Match[str]) -> Table | None:
        """The table of a match of _COLUMN, unless it is no table's."""
        qualifier = column["qualifier"] and self[column.span("qualifier")].lower()
        name = self.name(column.span("column"))
        owners = (
            table
            for alias, table in self.sources()
            if qualifier in (None, alias.lower())
            if any(each.name.lower() == name for each in table.columns)
        )
        return next(owners, None)


Fault = Callable[[Spelling], Iterator[str]]


def join_key(sql: Spelling) -> Iterator[str]:
    """Tables are matched on another id."""
    equalities = sql.find(r"\b\w+\.\w+\s*=\s*\w+\.\w+")
    subqueries = sql.find(r"[\w.]+\s+(?:NOT\s+)?IN\s*\(\s*SELECT\s+[\w.]+")
    for found in (*equalities, *subqueries):
        for column in sql.find(_COLUMN, found.span()):
            if table := sql.owner(column):
                yield from _other_columns(sql, column, _ids(table))


def join_type(sql: Spelling) -> Iterator[str]:
    """Rows with no match are lost, or kept."""
    yield from sql.swaps(r"\bLEFT\s+(?:OUTER\s+)?JOIN\b", "JOIN")
    for found in sql.find(r"\b(LEFT\s+|OUTER\s+|CROSS\s+|RIGHT\s+|FULL\s+)?(?:INNER\s+)?JOIN\b"):
        if not found[1]:
            yield sql.put(found.span(), sql.cased("LEFT JOIN"))
    for clause in sql.clauses("ON"):  # The outer join's last condition is tested after it.
        for last in sql.connectives((clause.body, clause.end))[-1:]:
            yield sql.put(last, sql.cased(" WHERE "))


def missing_filter(sql: Spelling) -> Iterator[str]:
    for clause in sql.clauses("WHERE|HAVING"):
        yield from (text for _, text in _omissions(sql, clause, sql.connectives))


def null_handling(sql: Spelling) -> Iterator[str]:
    yield from sql.swaps(r"\bIS\s+NULL\b", "= NULL", "= ''")
    yield from sql.swaps(r"\bIS\s+NOT\s+NULL\b", "!= NULL")
    yield from sql.swaps(r"\s+OR\s+[\w.]+\s+IS\s+NULL\b", "")
    for clause in sql.clauses("WHERE"):
        for part, text in _omissions(sql, clause, sql.connectives):
            if re.fullmatch(r"\S+\s+IS\s+NOT\s+NULL", sql[part], re.IGNORECASE):
                yield text
    for found in sql.find(r"\b(?:COALESCE|IFNULL)\s*\("):
        start, end = sql.inside(found.end())
        for comma, _ in sql.commas((start, end))[:1]:
            yield sql.put((found.start(), end + 1), sql[start, comma])
    for found in sql.find(r"\bCOUNT\s*\(\s*([\w.]+)\s*\)"):
        yield sql.put(found.span(1), "*")
    for found in sql.find(r"\bCOUNT\s*\(\s*(\*)\s*\)"):
        for alias, table in list(sql.sources())[-1:]:
            prefix = f"{alias}." if f"{alias}." in sql.text else ""
            counted = {sql.name(c.span(1)) for c in sql.find(r"\bCOUNT\s*\((?:\w+\.)?(\w+)\)")}
            unseen = [column for column in table.columns if column.name.lower() not in counted]
            nullable = [column.name for column in unseen if column.nullable]
            yield from (sql.put(found.span(1), prefix + identifier(n)) for n in nullable[-3:])
    for found in sql.find(r"\b(AVG|MIN)\s*\(\s*([\w.]+)\s*\)"):
        function = "coalesce" if found[1].islower() else "COALESCE"
        yield sql.put(found.span(2), f"{function}({sql[found.span(2)]}, 0)")


def grouping(sql: Spelling) -> Iterator[str]:
    """A key is left out, or is another column."""
    for clause in sql.clauses(r"(?:GROUP|PARTITION)\s+BY"):
        for _, text in _omissions(sql, clause, sql.commas):
            yield re.sub(r"(?i)(\bOVER\s*\() ", r"\1", text)
        keys = sql.names((clause.body, clause.end))
        for column in sql.find(_COLUMN, (clause.body, clause.end)):
            if table := sql.owner(column):
                shown = [each.name for each in table.columns if each.name.lower() in sql.names()]
                others = [name for name in (*shown, *table.primary_key) if name.lower() not in keys]
                yield from _other_columns(sql, column, others)


def syntax(sql: Spelling) -> Iterator[str]:
    for keyword, typo in _TYPOS.items():
        yield from list(sql.swaps(rf"\b{keyword}\b", typo))[:1]
    yield from sql.swaps(r"(?<=\b(?:GROUP|ORDER))\s+BY\b", "")
    yield from sql.swaps(r"(?<=\bINSERT)\s+INTO\b|(?<=\bDELETE)\s+FROM\b", "")
    for clause in sql.clauses("SELECT|SET"):
        if sql.commas((clause.body, clause.end)):
            yield sql.put((clause.end, clause.end), ",")
    for found in sql.find(r"\(\s*SELECT\b"):
        _, end = sql.inside(found.end())
        yield sql.put((end, end + 1))
    for span in _strings(sql):  # Its apostrophe is not doubled, or its closing quote is lost.
        text = sql[span]
        yield sql.put(span, f"'{text[1:-1]}'".replace("''", "'") if "''" in text else text[:-1])
    for first, second in zip(sql.clauses(r"GROUP\s+BY"), sql.clauses("HAVING"), strict=False):
        if first.end == second.start:
            test = sql.cased(" WHERE ") + sql[second.body, second.end]
            yield sql.put((first.start, second.end), test + sql[first.start, first.end])
    yield from _other_dialects(sql)


def _other_dialects(sql: Spelling) -> Iterator[str]:
    for found in sql.find(r"\A(SELECT\s+(?:DISTINCT\s+)?)(.*?)\s+LIMIT\s+(\d+)\s*;?\Z"):
        yield f"{sql[found.span(1)]}{sql.cased('TOP')} {found[3]} {sql[found.span(2)]}"
    for found in sql.find(r"\bstrftime\s*\(\s*(\w+)\s*,\s*"):
        if function := {"'%Y'": "YEAR(", "'%m'": "MONTH("}.get(sql[found.span(1)]):
            yield sql.put(found.span(), sql.cased(function))


def wrong_name(sql: Spelling) -> Iterator[str]:
    """A name is remembered wrongly, is ambiguous, or is looked for in another table."""
    aliases = dict.fromkeys(alias for alias, _ in sql.sources())
    for found in sql.find(r"\b(?:FROM|JOIN|UPDATE|INTO)\s+(\w+)"):
        if (name := sql[found.span(1)]).isidentifier():
            for other in (inflection.singularize(name), inflection.pluralize(name)):
                yield sql.put(found.span(1), other.upper() if name.isupper() else other)
    for column in filter(sql.owner, sql.find(_COLUMN)):
        name = sql[column.span("column")]
        if "_" in name and name.isidentifier():
            yield sql.put(column.span("column"), name.replace("_", ""))
        if column["qualifier"]:
            yield sql.put(column.span(), name)
            yield from (sql.put(column.span("qualifier"), alias) for alias in aliases)


def boundary(sql: Spelling) -> Iterator[str]:
    """A value that is on a limit falls on its other side."""
    for found in sql.find(r"(?<![<>|-])[<>]=?(?![<>])"):
        yield sql.put(found.span(), found[0][0] if "=" in found[0] else f"{found[0]}=")
    for found in sql.find(r"\b(?<!NOT )([\w.]+)\s+BETWEEN\s+([\w.-]+)\s+(AND)\s+([\w.-]+)"):
        subject, low, both, high = (sql[found.span(n)] for n in range(1, 5))
        yield sql.put(found.span(), f"{subject} > {low} {both} {subject} < {high}")


def duplicates(sql: Spelling) -> Iterator[str]:
    """Repeats are counted, or are not."""
    yield from sql.swaps(r"\bDISTINCT\b\s*", "")
    yield from sql.swaps(r"\bUNION\s+ALL\b", "UNION")
    yield from sql.swaps(r"\bUNION\b(?!\s+ALL)", "UNION ALL")
    for found in sql.find(r"\b(?:COUNT|SUM)\s*\(\s*(?!DISTINCT\b)(?=\w)"):
        yield sql.put((found.end(), found.end()), sql.cased("DISTINCT "))


def aggregate(sql: Spelling) -> Iterator[str]:
    for name, others in _OTHER_AGGREGATES.items():
        # Nobody asks for the same aggregate twice.
        absent = [other for other in others if not any(sql.find(rf"\b{other}\s*\("))]
        yield from sql.swaps(rf"\b{name}(?=\s*\()", *absent)
    yield from sql.swaps(r"\bCOUNT(?=\s*\(\s*(?!DISTINCT\b)\w)", "SUM")


def sorting(sql: Spelling) -> Iterator[str]:
    """The wrong end is kept, or everything is."""
    yield from sql.swaps(r"\s+DESC\b", "")
    yield from sql.swaps(r"\bASC\b", "DESC")
    for clause in sql.clauses(r"ORDER\s+BY"):
        yield sql.put((clause.end, clause.end), sql.cased(" DESC"))
    yield from sql.swaps(r"\s+LIMIT\s+\d+", "")


def logic(sql: Spelling) -> Iterator[str]:
    """Conditions or sets are combined in another way, or a test is turned round."""
    for clause in sql.clauses("WHERE|HAVING"):
        for span in sql.connectives((clause.body, clause.end)):
            word = sql[span].strip()
            other = sql.cased("AND" if word.upper() == "OR" else "OR")
            yield sql.put(span, sql[span].replace(word, other))
    for found in sql.find(r"\b(?:WHERE|AND)\s+(\()(?!\s*SELECT\b)"):
        start, end = sql.inside(found.end())
        if sql.connectives((start, end)):
            yield sql.put((found.start(1), end + 1), sql[start, end])
    yield from sql.swaps(r"\bNOT\s+(?=IN\b|EXISTS\b|LIKE\b)", "")
    yield from sql.swaps(r"\bINTERSECT\b", "UNION")
    yield from sql.swaps(r"\bEXCEPT\b", "INTERSECT")
    for found in sql.find(r"(?<![<>|-])[<>](?![<>])"):
        yield sql.put(found.span(), "<" if found[0] == ">" else ">")


def wrong_value(sql: Spelling) -> Iterator[str]:
    """Text is not spelt as it is stored, or a pattern is too narrow."""
    for span in _strings(sql):
        text = sql[span]
        if text[1] == text[-2] == "%":
            yield from (sql.put(span, text.replace("%", "", n)) for n in (1, 2))
        elif "%" not in text:
            yield sql.put(span, text.title() if text.islower() else text.lower())
    yield from sql.swaps(r"(?<!NOT )\bLIKE\b", "=")


def arithmetic(sql: Spelling) -> Iterator[str]:
    """A division is of whole numbers, numbers are compared as text, or a sum is mistaken."""
    yield from sql.swaps(r"(?<=\b100)\.0\b|\b1\.0\s*\*\s*|\s*\*\s*1\.0\b", "")
    for found in sql.find(r"\bCAST\s*\(\s*([\w.]+)\s+AS\s+\w+\s*\)"):
        yield sql.put(found.span(), sql[found.span(1)])
    for found in sql.find(r"\bSET\s+(\w+)\s*=\s*(\1\s*[+-]\s*)"):
        yield sql.put(found.span(2))
    for found in sql.find(r"\*\s*(1)\.\d*[1-9]"):  # An increase of 10% becomes 10%.
        yield sql.put(found.span(1), "0")


def missing_statement(sql: Spelling) -> Iterator[str]:
    for statement in statements_in(sql.text)[1:][-1:]:
        yield sql.text[: sql.text.rindex(statement)].rstrip("; \n")


def statement_order(sql: Spelling) -> Iterator[str]:
    """A row is deleted while others still refer to it."""
    statements = statements_in(sql.text)
    if len(statements) > 1:
        yield "; ".join([statements[-1], *statements[:-1]])


FAULTS: tuple[Fault, ...] = (
    join_key,
    missing_filter,
    null_handling,
    grouping,
    syntax,
    join_type,
    boundary,
    duplicates,
    aggregate,
    sorting,
    logic,
    wrong_name,
    wrong_value,
    arithmetic,
    missing_statement,
    statement_order,
)
"""The order of the faults decides which tasks a seed gives."""
ERRORS = (syntax, wrong_name, statement_order)
"""These faults must give an error. The others must run."""


def _omissions(
    sql: Spelling, clause: Clause, separators: Callable[[Span], list[Span]]
) -> Iterator[tuple[Span, str]]:
    """Each part of a clause, and the SQL without it. With its only part, the clause goes too."""
    gaps = separators((clause.body, clause.end))
    edges = [(clause.start, clause.body), *gaps, (clause.end, clause.end)]
    for position, (before, after) in enumerate(pairwise(edges)):
        part = before[1], after[0]
        gone = (part[0], after[1]) if gaps and not position else (before[0], part[1])
        yield part, sql.put(gone)


def _strings(sql: Spelling) -> Iterator[Span]:
    """Find the strings that a column is compared with."""
    for found in sql.find(r"(?:=|<>|\bLIKE|\bIN\s*\()\s*(x{3,})\b(?!\.)"):
        if sql.text[found.start(1)] in "'\"":
            yield found.span(1)


def _ids(table: Table) -> list[str]:
    keys = {*table.primary_key, *(name for key in table.foreign_keys for name in key.columns)}
    return [c.name for c in table.columns if c.name in keys or is_id(words_of(c.name))]


def _other_columns(sql: Spelling, column: re.Match[str], names: list[str]) -> Iterator[str]:
    span = column.span("column")
    for name in dict.fromkeys(names):
        if name.lower() != sql.name(span):
            spelt = identifier(name)
            yield sql.put(span, spelt.lower() if sql[span].islower() else spelt)


def _without_comments(sql: str) -> str:
    """A gold's comment could tell what it is that the faulty query lacks."""

    def plain(gap: re.Match[str]) -> str:
        text = sql[gap.start() : gap.end()]
        if text.isspace():
            return text
        indent = re.search(r"\n[ \t]*\Z", text)
        return indent[0] if indent else " "

    mask = masked(sql)
    return re.sub(
        r"(\s+)|\S+", lambda m: plain(m) if m[1] else sql[m.start() : m.end()], mask
    ).strip()
