"""Replacing the secrets among the rows of a dump that pg_dump has just written."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

from sql_env.errors import UsageError
from sql_env.server.engines.external.stand_ins import StandIns
from sql_env.server.engines.postgres.statements import Lines, read_statements

COLUMN_TYPES = """
WITH RECURSIVE typed (relation, number, type, is_array, domains) AS (
    SELECT attrelid, attnum, atttypid, false, '{}'::oid[] FROM pg_attribute
    WHERE attnum > 0 AND NOT attisdropped AND attgenerated = ''
    UNION ALL SELECT relation, number, coalesce(nullif(typbasetype, 0), typelem),
        is_array OR typtype <> 'd', domains || type
    FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd' OR typcategory = 'A'
)
SELECT nspname, relname, attname, typname, typcategory::text, is_array,
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = type),
    ARRAY(SELECT pg_get_constraintdef(k.oid) FROM pg_constraint k WHERE contype = 'c'
        AND (contypid = ANY (domains) OR conrelid = relation AND number = ANY (conkey)))
FROM typed JOIN pg_type t ON t.oid = type AND typtype <> 'd' AND typcategory <> 'A'
JOIN pg_class c ON c.oid = relation AND relkind IN ('r', 'p')
JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_attribute ON attrelid = relation AND attnum = number
"""
"""Each column, with the type under its domains and arrays, its enum's labels and its checks."""

_Replacer = Callable[[str], str]

_NAME = re.compile(r'"((?:[^"]|"")*)"|([^\s,.()]+)')
_ITEM = re.compile(r'^\[.*?\]=|"((?:[^"\\]|\\.)*)"|([^{},]+)', re.DOTALL)
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_ESCAPED = str.maketrans({character: f"\\{letter}" for letter, character in _ESCAPES.items()})
_BACKSLASH = re.compile(r"\\(.)", re.DOTALL)


def hide_in_dump(path: Path, columns: Sequence[Sequence[Any]]) -> None:
    """Replace the values of `columns`, which are rows of `COLUMN_TYPES`."""
    stand_ins = StandIns(check for *_, checks in columns for check in checks)
    replacers = {}
    for schema, table, column, kind, category, is_array, labels, _ in columns:
        if not (replacer := _replacer(stand_ins, kind, category, labels)):
            raise UsageError(
                f"{table}.{column} is of the type {kind}, which has no stand-ins. "
                "Leave its table out with --table, or show its real values with --keep"
            )
        replacers[schema, table, column] = partial(_array, replacer) if is_array else replacer
    clean = path.with_name(f"clean-{path.name}")
    with (
        path.open(encoding="utf-8", newline="\n") as dump,
        clean.open("w", encoding="utf-8", newline="\n") as out,
    ):
        lines = enumerate(dump, 1)
        for statement in read_statements(_echoed(lines, out)):
            if statement.verb == "copy":
                names = [q.replace('""', '"') or n for q, n in _NAME.findall(statement.text)]
                _, schema, table, *fields, _, _ = names  # COPY schema.table (fields) FROM stdin
                places = enumerate((schema, table, field) for field in fields)
                out.writelines(_rows(lines, {n: replacers[c] for n, c in places if c in replacers}))
    clean.replace(path)


def _echoed(lines: Lines, out: IO[str]) -> Lines:
    for number, line in lines:
        out.write(line)
        yield number, line


def _rows(lines: Lines, replacers: Mapping[int, _Replacer]) -> Iterator[str]:
    for _, line in lines:
        if line == "\\.\n":
            yield line
            return
        cells = line.removesuffix("\n").split("\t")
        for place, replacer in replacers.items():
            if cells[place] != "\\N":
                value = _BACKSLASH.sub(lambda found: _ESCAPES[found[1]], cells[place])
                cells[place] = replacer(value).translate(_ESCAPED)
        yield "\t".join(cells) + "\n"


def _replacer(stand_ins: StandIns, kind: str, category: str, labels: list[str]) -> _Replacer | None:
    """Choose by the type's name, or by its category in `pg_type`."""
    if labels or kind == "bool":
        return partial(stand_ins.among, labels=labels or ["t", "f"])
    if kind == "bytea":
        return lambda text: "\\x" + stand_ins(bytes.fromhex(text[2:])).hex()
    if kind in ("json", "jsonb"):
        return lambda text: json.dumps(stand_ins(json.loads(text)))
    if category == "I":
        return stand_ins.address
    if category == "N":  # Money has a sign and commas. NaN and Infinity have no digit to hide.
        return lambda text: (
            stand_ins(format(Decimal(re.sub(r"[^-+.\de]", "", text)), "f"))
            if re.search(r"\d", text)
            else text
        )
    if category == "D":
        return lambda text: text if text.endswith("infinity") else stand_ins(text)
    return stand_ins if category == "S" or kind in ("uuid", "tsvector", "xml") else None


def _array(replacer: _Replacer, text: str) -> str:
    def replaced(item: re.Match[str]) -> str:
        if item.lastindex is None or item[2] == "NULL":
            return item[0]
        value = replacer(item[2] or _BACKSLASH.sub(r"\1", item[1]))
        return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'

    return _ITEM.sub(replaced, text)
