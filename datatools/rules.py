"""Says in words what hidden databases keep, and finds more rules for a database."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sqlglot import exp

from sql_env.datatools.importing.secrets import is_secret
from sql_env.server.chat.endpoint import Endpoint, ask
from sql_env.server.engines import render
from sql_env.server.engines.lexer import quote, sql_literal, tokens_in
from sql_env.server.engines.result import QueryError
from sql_env.server.files import without_surrogates
from sql_env.server.grading.hidden import relations, row_rules
from sql_env.server.grading.hidden.declared import evidence_for, with_rules
from sql_env.server.grading.hidden.draft import Constraint
from sql_env.server.grading.hidden.facts import Facts, TableFacts
from sql_env.server.grading.hidden.mends import names_in
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.grading.prepared.rules import (
    MOST_RULES,
    DeclaredRule,
    add_rules,
    prove,
    read_rules,
)

_COLUMNS_A_REQUEST = 60
_SAMPLE_ROWS = 6
_VALUE_CHARS = 60
_FEW_VALUES = 12
_SCHEMA_CHARS = 20_000
_RULE_START = re.compile(r"^\s*\[\[rule\]\]", re.MULTILINE)
_OBJECT_START = re.compile(r'\{\s*"(?:table|holds|says)"')
_PARTS_OF_A_DATE = {
    (0, 4): "year",
    (5, 7): "month",
    (8, 10): "day",
    (0, 7): "year and month",
    (0, 10): "date",
}
_PROMPT = """\
List the rules that every row of these {engine} tables must obey, now and in future. They are used \
to make realistic test data.

State derived columns, columns that are in order or NULL together, closed sets of values, valid \
formats, keys, foreign keys that are not declared, and values that are copied from another table. \
Leave out what is only true of these rows by chance, such as the largest amount or the latest date.

Reply with one JSON object a line, and nothing else. `holds` is a {engine} condition on one row of \
`table`, which it calls by that table's name. Like a CHECK, it may be NULL. It may have \
subqueries. Compare fractions with a tolerance. For example:

{{"table": "lines", "holds": "abs(total - price * quantity) < 0.01", "says": "total is derived"}}
{{"table": "lines", "holds": "item IN (SELECT id FROM items)", "says": "item refers to items"}}
{{"table": "items", "holds": "(SELECT count(*) FROM items o WHERE o.code = items.code) <= 1", \
"says": "code is unique"}}

The whole database:
{schema}

The tables to write rules for:
{tables}"""


def described(opened: OpenDatabase) -> Iterator[str]:
    """Yield lines that say what each table's hidden rows keep. Raises DataError for a bad rule."""
    (facts, mined), proven = opened.known(), opened.proven_rules()
    evidence = evidence_for(facts, mined, *facts.tables)
    # The facts also hold the keys and links that the declared rules state.
    keyless = {name: replace(table, keys=()) for name, table in facts.tables.items()}
    stated = with_rules(replace(facts, tables=keyless, links=()), proven.values())
    for name, table in facts.tables.items():
        words = _Words(facts, name)
        declared = stated.tables[name].keys
        keys = (key for key in evidence.keys[name] if tuple(sorted(key.columns)) not in declared)
        found = [f"{words.columns(key.columns)} is unique" for key in keys]
        found += [
            f"{words.columns(link.columns)} refers to {words.columns(link.referred, link.parent)}"
            for link in evidence.links
            if link.child == name and link not in stated.links
        ]
        found += _of_columns(table)
        found += [text for relation in mined[name] for text in words.relation(relation)]
        yield table.name
        yield from (f"  mined     {text}" for text in found)
        kept = facts.declared[name].conditions if name in facts.declared else ()
        for number, rule in enumerate(opened.rules, 1):
            own, holds = proven.get(number, (rule.table.lower(), ""))
            if own == name:
                label = "declared" if holds in kept else "NOT KEPT"
                yield f"  {label}  {one_line(rule.says, rule.holds)}"


def one_line(*parts: str) -> str:
    """Join some texts in a line, which holds nothing that a terminal would act on."""
    text = " ".join(": ".join(filter(None, parts)).split())
    return "".join(each if each.isprintable() else "?" for each in text)


def _of_columns(table: TableFacts) -> Iterator[str]:
    columns = table.columns.values()
    if filled := [column.name for column in columns if not column.has_nulls]:
        yield f"never NULL: {', '.join(filled)}"
    for column in columns:
        ends = zip(("at least", "at most"), column.scale, strict=True)
        if limits := [f"{words} {end:g}" for words, end in ends if end is not None]:
            yield f"{column.name} is {' and '.join(limits)}"


@dataclass(frozen=True, slots=True)
class _Words:
    """Puts one table's mined relations into words."""

    facts: Facts
    table: str

    def columns(self, columns: Sequence[str], table: str | None = None) -> str:
        owner = self.facts.tables[table or self.table]
        names = ", ".join(owner.columns[column].name for column in columns)
        return f"{owner.name}." * bool(table) + (f"({names})" if len(columns) > 1 else names)

    def relation(self, relation: Constraint) -> Iterator[str]:
        match relation:
            case row_rules.RowRules(rules=rules):
                yield from map(self._row_rule, rules)
            case relations.Dependency(source=source, dependent=dependent):
                yield f"{self.columns([source])} decides {self.columns([dependent])}"
            case relations.StoredTotal(link=link, column=column, summed=None):
                child = self.facts.tables[link.child].name
                yield f"{self.columns([column])} counts its rows in {child}"
            case relations.StoredTotal(link=link, column=column, summed=str(summed)):
                yield f"{self.columns([column])} adds up {self.columns([summed], link.child)}"
            case relations.Mirror(columns=pair):
                yield f"each {self.columns(pair)} also occurs the other way round"

    def _row_rule(self, rule: row_rules.RowRule) -> str:
        first, *rest = (self.columns([c], link.parent if link else None) for link, c in rule.fields)
        match rule:
            case row_rules.Same():
                return f"{first} equals {rest[0]}"
            case row_rules.Apart():
                return f"{first} differs from {rest[0]}"
            case row_rules.DatePart(start=start, stop=stop):
                return f"{first} is the {_PARTS_OF_A_DATE[start, stop]} of {rest[0]}"
            case row_rules.Formula(compute=compute):
                formula = str(compute(*map(exp.var, rest)))
                return f"{first} is {formula}"
            case row_rules.Order(strict=strict):
                return f"{first} is {'below' if strict else 'never above'} {rest[0]}"
            case row_rules.NullTogether():
                return f"where {first} is NULL, so is {rest[0]}"
        return f"{first} decides whether {rest[0]} is NULL"


@dataclass(slots=True)
class Sifted:
    """What became of some proposed rules."""

    added: list[DeclaredRule] = field(default_factory=list)
    refused: list[tuple[DeclaredRule, str]] = field(default_factory=list)
    """Each has the rest of a sentence that says why."""
    known: int = 0


def add_proven(opened: OpenDatabase, path: Path, proposed: Iterable[DeclaredRule]) -> Sifted:
    """Add to a file the new rules that every real row obeys, and that some row bears out."""
    tables = {name.lower(): table for name, table in opened.tables.items()}
    before, sifted = read_rules(path), Sifted()
    seen = set(map(_spelling, before))
    for rule in proposed:
        if _spelling(rule) in seen:
            sifted.known += 1
            continue
        seen.add(_spelling(rule))
        try:
            if len(before) + len(sifted.added) >= MOST_RULES:
                raise ValueError(f"would be past the limit of {MOST_RULES:,} rules")
            name, holds = prove(opened.database, tables, rule)
            if names_in(rule.holds).isdisjoint(c.name.lower() for c in tables[name].columns):
                raise ValueError("names no column of its table")
            sql = f"SELECT 1 FROM {quote(tables[name].name)} WHERE {holds} LIMIT 1"
            if not opened.database.run_trusted(sql).rows:
                raise ValueError("is true of no row")
        except (ValueError, QueryError) as error:
            sifted.refused.append((rule, str(error)))
        else:
            sifted.added.append(rule)
    add_rules(path, sifted.added)
    return sifted


def _spelling(rule: DeclaredRule) -> tuple[str, ...]:
    tokens = tokens_in(rule.holds)
    return rule.table.lower(), *(t if t[0] == "'" else t.lower().strip('"') for t in tokens)


def proposals(opened: OpenDatabase, endpoint: Endpoint) -> Iterator[list[DeclaredRule]]:
    """Ask a model about a few tables at a time. It sees sample values, but no task or secret."""
    batches: list[list[TableFacts]] = []
    for table in (table for table in opened.facts.tables.values() if table.rows):
        if not batches or sum(len(t.columns) for t in [*batches[-1], table]) > _COLUMNS_A_REQUEST:
            batches.append([])
        batches[-1].append(table)
    for batch in batches:
        prompt = _PROMPT.format(
            engine=opened.database.engine.name,
            schema=render.clip(opened.schema_text, _SCHEMA_CHARS),
            tables="\n\n".join("\n".join(_shown(opened, table)) for table in batch),
        )
        yield list(rules_in(ask(endpoint, [{"role": "user", "content": prompt}])))


def _shown(opened: OpenDatabase, table: TableFacts) -> Iterator[str]:
    def line(cells: Iterable) -> str:
        return ", ".join(render.clip(sql_literal(cell), _VALUE_CHARS) for cell in cells)

    columns = dict(enumerate(table.columns.values()))
    columns = {at: column for at, column in columns.items() if not is_secret(column.name)}
    yield opened.table_texts[table.name]
    yield f"Some rows of {', '.join(column.name for column in columns.values())}:"
    for row in table.rows[:: 1 + len(table.rows) // (_SAMPLE_ROWS + 1)]:
        yield line(row[at] for at in columns)
    for column in columns.values():
        if column.has_repeats and len(column.counts) <= _FEW_VALUES:
            yield f"Values of {column.name}: {line([*column.values, *[None] * column.has_nulls])}"


def rules_in(reply: str) -> Iterator[DeclaredRule]:
    """Find the rules in a reply, as JSON objects or as in the file, whatever stands around them."""
    reply, found = without_surrogates(reply.rpartition("</think>")[2]), []
    for start in _OBJECT_START.finditer(reply):
        with suppress(ValueError, RecursionError):
            found.append(json.JSONDecoder(strict=False).raw_decode(reply, start.start())[0])
    for block in _RULE_START.split(reply)[1:]:
        with suppress(ValueError, RecursionError):
            found.append(tomllib.loads(block.partition("```")[0]))
    for each in found:
        with suppress(ValueError):
            given = {key: each[key] for key in DeclaredRule._fields if each.get(key)}
            yield DeclaredRule(*map(without_surrogates, DeclaredRule.of(given)))
