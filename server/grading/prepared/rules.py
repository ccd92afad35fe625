"""A database's rules: reading their file, proving them on the real rows, and adding to the file."""

import json
import logging
import shutil
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from sqlglot import exp

from sql_env.errors import DataError
from sql_env.server.engines import render, syntax
from sql_env.server.engines.contract import Database
from sql_env.server.engines.lexer import WRITE_VERBS, quote, quote_all, sql_literal, tokens_in
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import Table
from sql_env.server.files import atomic_write, read_lines, stamp
from sql_env.server.grading.hidden.declared import Condition
from sql_env.server.grading.hidden.mends import names_in

logger = logging.getLogger(__name__)

MOST_RULES = 1000
_MOST_BYTES = 1_000_000
_MOST_CHARS = 5000
_FIRST_ROWS = 200
_LAST_DIGITS = 1e-13
_SHOWN_CHARS = 120
_FORM = 'Each rule is a line [[rule]], then table = "..." and holds = "..."'


class DeclaredRule(NamedTuple):
    """A SQL condition that no row of a table makes false."""

    table: str
    holds: str
    says: str = ""

    @classmethod
    def of(cls, given: Any) -> "DeclaredRule":
        """Read a rule's keys. Raises ValueError, with the rest of a sentence about it."""
        if not isinstance(given, dict):
            raise ValueError(f"is not a table of keys. {_FORM}")
        for key, value in given.items():
            if key not in cls._fields:
                raise ValueError(f"has the unknown key {key!r}. A rule has table, holds and says")
            if not isinstance(value, str):
                raise ValueError(f"needs text in quotes for {key!r}")
        if missing := [key for key in ("table", "holds") if not given.get(key, "").strip()]:
            raise ValueError(f"has no {missing[0]!r}")
        return cls(**{key: value.strip() for key, value in given.items()})


def read_rules(path: Path | None) -> tuple[DeclaredRule, ...]:
    """Read a file of rules. There are none if it does not exist. Raises DataError."""
    return () if path is None else _parsed(path, _text_of(path))


def _text_of(path: Path) -> str:
    if (found := stamp(path)) is None:
        if path.is_symlink():
            raise DataError(f"{path} is a link to a file that does not exist")
        return ""
    if found.size > _MOST_BYTES:
        raise DataError(f"{path} is too large: a file of rules has at most {_MOST_BYTES:,} bytes")
    try:
        return "".join(read_lines(path))
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None


def _parsed(path: Path, text: str) -> tuple[DeclaredRule, ...]:
    try:
        given = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DataError(f"{path} is not TOML: {error}. {_FORM}") from None
    listed, rules = given.pop("rule", []), []
    if given:
        raise DataError(f"{path} has the unknown key {next(iter(given))!r}. {_FORM}")
    listed = listed if isinstance(listed, list) else [listed]
    if len(listed) > MOST_RULES:
        raise DataError(f"{path} has {len(listed):,} rules, and may have at most {MOST_RULES:,}")
    for number, each in enumerate(listed, 1):
        try:
            rules.append(DeclaredRule.of(each))
        except ValueError as error:
            raise DataError(f"{path}: rule {number} {error}") from None
    return tuple(rules)


def add_rules(path: Path, rules: Iterable[DeclaredRule]) -> None:
    """Append rules to a file, which keeps all that it holds. Raises DataError if it is faulty."""
    text, rules = _text_of(path), tuple(rules)
    before = _parsed(path, text)
    blocks = [text.removesuffix("\n")] * bool(text) + list(map(_as_toml, rules))
    try:
        tomllib.loads(f"{text}\n[[rule]]")
    except tomllib.TOMLDecodeError:
        raise DataError(f"{path} cannot be added to in the form that it has. {_FORM}") from None
    if rules:
        new, real = "\n\n".join(blocks) + "\n", path.resolve()
        assert _parsed(path, new)[: len(before)] == before
        ending = "\r\n" if text and b"\r" in real.read_bytes() else "\n"
        with atomic_write(real) as draft:
            draft.write_text(new, encoding="utf-8", newline=ending)
            if text:
                shutil.copymode(real, draft)


def _as_toml(rule: DeclaredRule) -> str:
    """JSON's strings are TOML's, but for one control character."""
    lines = (f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in rule._asdict().items() if v)
    return "\n".join(["[[rule]]", *lines]).replace("\x7f", "\\u007f")


def proven_rules(
    database: Database,
    schema: Iterable[Table],
    rules: Sequence[DeclaredRule],
    path: Path | None,
    *,
    is_converted: bool = False,
) -> dict[int, Condition]:
    """Give each rule as it runs, by its number. Raises DataError for the first that is at fault.

    A converted database's rules are proven on the original too. So here one can only have lost its
    meaning in translation, and is passed over.
    """
    tables, proven = {table.name.lower(): table for table in schema}, {}
    for number, rule in enumerate(rules, 1):
        name = f"{path}: rule {number} ({render.clip(rule.says or rule.holds, _SHOWN_CHARS)})"
        try:
            try:
                proven[number] = prove(database, tables, rule)
            except TooCostlyError:
                proven[number] = prove(database, tables, rule, _FIRST_ROWS)
                logger.warning("%s is too slow to check on more than %d rows", name, _FIRST_ROWS)
        except ValueError as error:
            if not is_converted:
                raise DataError(f"{name} {error}") from None
            logger.warning("%s is ignored on %s, where it %s", name, database.engine.name, error)
    return proven


class TooCostlyError(ValueError):
    """A rule cannot be checked within the work that a gold may do."""


def prove(
    database: Database,
    tables: Mapping[str, Table],
    rule: DeclaredRule,
    first_rows: int | None = None,
) -> Condition:
    """Check a rule on the real rows, and give it as it runs.

    `tables` are by lower-cased name. Raises ValueError, with the rest of a sentence about the rule.
    """
    table, engine = _table_of(rule, tables), database.engine
    name, written = quote(table.name), _in_brackets(rule.holds)
    query = database.translate(asked := f"SELECT 1 FROM {name} WHERE {written}")
    tree, holds, how = syntax.parse(query, engine), written, ""
    if tree and query != asked:
        condition = tree.args["where"].this.transform(_with_tolerance)
        holds = f"({syntax.text(condition, engine)})"
    nodes = list(tree.walk()) if tree else []
    if any(map(syntax.is_random, nodes)):
        raise ValueError("calls a random function, so it says nothing of a row")
    if any(map(syntax.reads_clock, nodes)):
        how = f", with the clock at {database.now}"

    named = names_in(rule.holds) | {column.lower() for column in table.primary_key}
    shown = [c.name for c in table.columns if c.name.lower() in named] or [table.columns[0].name]
    source = f"(SELECT * FROM {name} LIMIT {first_rows}) AS {name}" if first_rows else name
    try:
        sql = f"SELECT {quote_all(shown)} FROM {source} WHERE NOT {holds} LIMIT 1"
        rows = database.run_trusted(sql).rows
    except QueryError as error:
        kind = TooCostlyError if error.kind == "limit" else ValueError
        raise kind(f"does not run{how}: {render.clip(error.message, 500)}") from None
    for row in rows:
        cells = (render.clip(sql_literal(cell), _SHOWN_CHARS) for cell in row)
        example = ", ".join(f"{column} = {cell}" for column, cell in zip(shown, cells, strict=True))
        raise ValueError(f"is broken by this row of {table.name}{how}: {example}")
    return table.name.lower(), holds


def _with_tolerance(node: exp.Expr) -> exp.Expr:
    """Let computed fractions be nearly equal, since a conversion may store them in another type."""
    if not isinstance(node, (exp.EQ, exp.NEQ)) or not any(
        isinstance(side.unnest(), (exp.Add, exp.Sub, exp.Mul, exp.Div))
        for side in (node.left, node.right)
    ):
        return node
    left, right = exp.paren(node.left), exp.paren(node.right)
    gap, slack = exp.func("abs", left - right), (exp.func("abs", left) + 1) * _LAST_DIGITS
    return exp.paren(gap <= slack if isinstance(node, exp.EQ) else gap > slack)


def _table_of(rule: DeclaredRule, tables: Mapping[str, Table]) -> Table:
    name = rule.table.lower()
    table = tables.get(name) or tables.get(name.rpartition(".")[2].strip('"`[]'))
    if table is None:
        near = (f" Did you mean {tables[n].name!r}?" for n in get_close_matches(name, tables, 1))
        raise ValueError(f"names {rule.table!r}, which is not a table.{''.join(near)}")
    if table.is_view:
        raise ValueError(f"names the view {table.name!r}. State it of a table that the view reads")
    return table


def _in_brackets(holds: str) -> str:
    """Bracket a condition, so that nothing in it can reach the query around it."""
    holds, depth, is_one = holds.rstrip("; \t\n"), 0, True
    if len(holds) > _MOST_CHARS:
        raise ValueError(f"has over {_MOST_CHARS:,} characters")
    tokens = [token.lower() for token in tokens_in(holds)]
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        # `replace` is a function too, and the other verbs may name a column.
        is_verb = token in WRITE_VERBS and before in ("", ";", "(", ")")
        if is_verb and (after in ("from", "into") or "set" in tokens):
            raise ValueError("tries to write. It must be a condition, as after WHERE")
        depth += (token == "(") - (token == ")")
        is_one &= depth >= 0 and token != ";"
    if depth or not is_one:
        raise ValueError("must be one condition, as after WHERE, with its brackets in pairs")
    return f"({holds}\n)"
