"""A snapshot of a live PostgreSQL database, taken by pg_dump in one read-only transaction."""

import json
import logging
import os
import re
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sql_env.errors import DataError, UsageError
from sql_env.server.engines.contract import snapshot_mark
from sql_env.server.engines.external.server import create_engine, failure
from sql_env.server.engines.external.stand_ins import StandIns
from sql_env.server.engines.lexer import quote, sql_literal
from sql_env.server.engines.postgres.programs import find_programs
from sql_env.server.engines.postgres.statements import Lines, read_statements
from sql_env.server.engines.schema import ColumnRef

logger = logging.getLogger(__name__)

_COLUMN_TYPES = """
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
        AND (contypid = ANY (domains) OR conrelid = relation AND number = ANY (conkey))),
    (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = relation AND adnum = number)
FROM typed JOIN pg_type t ON t.oid = type AND typtype <> 'd' AND typcategory <> 'A'
JOIN pg_class c ON c.oid = relation AND relkind IN ('r', 'p')
JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_attribute ON attrelid = relation AND attnum = number
"""
"""Each column: the type under its domains and arrays, its enum's labels, checks and default."""

_Replacer = Callable[[str], str]

_NAME = re.compile(r'"((?:[^"]|"")*)"|([^\s,.()]+)')
_CONSTANT = re.compile(r"'(?P<text>(?:[^']|'')*)'(::[^']*)?|(?P<number>[\d.]+)")
_ITEM = re.compile(r'^\[.*?\]=|"((?:[^"\\]|\\.)*)"|([^{},]+)', re.DOTALL)
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_ESCAPED = str.maketrans({character: f"\\{letter}" for letter, character in _ESCAPES.items()})
_BACKSLASH = re.compile(r"\\(.)", re.DOTALL)

_LEFT_OUT = (
    "owner",
    "privileges",
    "tablespaces",
    "publications",
    "subscriptions",
    "security-labels",
    "blobs",
)
_SETTINGS = """
SELECT current_setting('TimeZone'), datcollate FROM pg_database WHERE datname = current_database()
"""
# Each table, view and partition, with the table that it is a part of.
_RELATIONS = """
SELECT n.nspname, c.relname, rn.nspname, r.relname FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class r ON r.oid = coalesce(pg_partition_root(c.oid), c.oid)
JOIN pg_namespace rn ON rn.oid = r.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^(pg_|information_schema$)'
"""


def check_url(url: object) -> sa.URL:
    """Return the source of an import, or raise UsageError unless it is a PostgreSQL URL."""
    if not isinstance(url, sa.URL) or url.get_backend_name() != "postgresql":
        raise UsageError(
            "--engine postgres takes one URL, such as postgresql://user@host/name. A task may name "
            "a dump as it is, and any SQLite snapshot plays under reset(engine='postgres')"
        )
    return url


def write_dump(
    url: sa.URL,
    out: Path,
    schemas: Sequence[str],
    tables: Collection[tuple[str, str]],
    hidden: Collection[ColumnRef],
) -> None:
    """Dump these schemas and tables, or all where none is given, with stand-ins for `hidden`."""
    from psycopg.conninfo import make_conninfo

    options = url.translate_connect_args(username="user", database="dbname")
    options |= {name: ",".join(values) for name, values in url.normalized_query.items()}
    password = options.pop("password", None)  # Anyone can read a command's arguments.
    command = [
        str(find_programs().folder / "pg_dump"),
        *(f"--no-{part}" for part in _LEFT_OUT),
        *("--no-password", "--encoding=UTF8", "--extension=*"),
        # A stand-in may belong in another partition than its value.
        *["--load-via-partition-root"] * bool(hidden),
        *(f"--schema={quote(schema)}" for schema in schemas),
        # Unlike --table, this keeps the types and functions that the chosen tables need.
        *(f"--exclude-table={name}" for name in (_others(url, tables) if tables else ())),
        f"--dbname={make_conninfo('', **options)}",
    ]
    variables = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    out.write_text(f"-- {snapshot_mark(datetime.now(UTC))}\n")
    with out.open("ab") as file:
        done = subprocess.run(
            command, env=variables, stdout=file, stderr=subprocess.PIPE, errors="replace"
        )
    if done.returncode:
        advice = " Put a newer PostgreSQL on the PATH" * ("version mismatch" in done.stderr)
        raise failure(url, DataError(done.stderr + advice))
    if hidden:
        columns = (row for row in _rows(url, _COLUMN_TYPES) if not schemas or row[0] in schemas)
        _hide_in_dump(out, [row for row in columns if (row[1].lower(), row[2].lower()) in hidden])


def warn_of_settings(url: sa.URL) -> None:
    """Warn of the server's time zone and collation, which a dump loses and an answer may need."""
    [(zone, collation)] = _rows(url, _SETTINGS)
    if zone.removeprefix("Etc/") not in ("UTC", "GMT"):
        logger.warning("The server's time zone is %s, but episodes run in UTC", zone)
    if collation.partition(".")[0] not in ("C", "POSIX"):
        logger.warning("The server sorts text as %s, but episodes sort it by its bytes", collation)


def _others(url: sa.URL, tables: Collection[tuple[str, str]]) -> list[str]:
    found = _rows(url, _RELATIONS)
    return [f"{quote(row[0])}.{quote(row[1])}" for row in found if (row[2], row[3]) not in tables]


def _rows(url: sa.URL, sql: str) -> Sequence[sa.Row]:
    try:
        with create_engine(url).connect() as connection:
            # With these settings, an expression is written as pg_dump writes it.
            connection.exec_driver_sql("SET search_path = ''; SET datestyle = ISO")
            return connection.exec_driver_sql(sql).all()
    except sa.exc.SQLAlchemyError as error:
        raise failure(url, error) from None


def _hide_in_dump(path: Path, columns: Sequence[Sequence[Any]]) -> None:
    """Replace the values of `columns`, which are rows of `_COLUMN_TYPES`."""
    stand_ins = StandIns(check for *_, checks, _ in columns for check in checks)
    replacers, defaults = {}, {}
    for schema, table, column, kind, category, is_array, labels, _, default in columns:
        if not (replacer := _replacer(stand_ins, kind, category, labels)):
            raise UsageError(
                f"{table}.{column} is of the type {kind}, which has no stand-ins. "
                "Leave its table out with --table, or show its real values with --keep"
            )
        replacers[schema, table, column] = partial(_array, replacer) if is_array else replacer
        if default:  # A partition repeats it, so it is found by the column's name alone.
            name = f"(?:{re.escape(column)}|{re.escape(quote(column))})"
            stated = rf"(?:^ +|ALTER COLUMN ){name} .*?DEFAULT ({re.escape(default)})(?![\w.])"
            new = _default(default, replacers[schema, table, column], stand_ins)
            defaults[re.compile(stated, re.MULTILINE)] = new
    clean = path.with_name(f"clean-{path.name}")
    with (
        path.open(encoding="utf-8", newline="\n") as dump,
        clean.open("w", encoding="utf-8", newline="\n") as out,
    ):
        lines, read = enumerate(dump, 1), list[str]()
        for statement in read_statements(_noted(lines, read)):
            text = "".join(read)
            read.clear()
            for pattern, new in defaults.items() if statement.verb != "copy" else ():
                if found := pattern.search(text):
                    text = text[: found.start(1)] + new + text[found.end(1) :]
            out.write(text)
            if statement.verb == "copy":
                names = [q.replace('""', '"') or n for q, n in _NAME.findall(statement.text)]
                _, schema, table, *fields, _, _ = names  # COPY schema.table (fields) FROM stdin
                places = enumerate((schema, table, field) for field in fields)
                out.writelines(
                    _replaced_rows(lines, {n: replacers[c] for n, c in places if c in replacers})
                )
        out.writelines(read)
    clean.replace(path)


def _default(sql: str, replacer: _Replacer, stand_ins: StandIns) -> str:
    """Rewrite a hidden column's default, which may be a secret too."""
    if not (constant := _CONSTANT.fullmatch(sql)):
        return stand_ins.in_formula(sql)
    value = constant["text"].replace("''", "'") if constant["text"] else constant["number"]
    return sql_literal(replacer(value)) if value else sql


def _noted(lines: Lines, read: list[str]) -> Lines:
    for number, line in lines:
        read.append(line)
        yield number, line


def _replaced_rows(lines: Lines, replacers: Mapping[int, _Replacer]) -> Iterator[str]:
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
