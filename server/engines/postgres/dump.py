"""Loads a plain SQL dump, as an owner who can reach no file, program or other database.

That role's rights are the guard. The patterns here only pass over what a dump says about the
server that it came from, and what needs an extension that the role cannot have.
"""

import hashlib
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus

from sql_env.errors import DataError
from sql_env.server.blocking import stop_if_abandoned
from sql_env.server.engines.contract import ScriptError, Source, check_version, file_version
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.postgres import rewrites
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.statements import Lines, Statement, read_statements
from sql_env.server.engines.render import clip
from sql_env.server.engines.schema import Table
from sql_env.server.files import file_encoding, read_dump, read_start

logger = logging.getLogger(__name__)

_OF_ANOTHER_SERVER = re.compile(
    r"""(grant|revoke|reassign|security\ label|alter\ default\ privileges|vacuum|analy[sz]e)\b
    | (create|alter|drop|comment\ on)
        \ (role|user|group|database|tablespace|policy|publication|subscription
        |server|foreign|event\ trigger)\b
    | create\ (or\ replace\ )?(trusted\ )?(procedural\ )?language\ plpgsql\b
    | (drop|comment\ on)\ ((procedural\ )?language|large\ object)\b
    | comment\ on\ (extension|schema)\b
    | select\ \*\ from\ pg_catalog\.pg_restore_\w+_stats\(
    | alter\ .*\ owner\ to\ \S+$
    | (re)?set\ (?!(session\ |local\ )?(search_path|schema|datestyle|intervalstyle|time\ ?zone
        |standard_conforming_strings|check_function_bodies|session_replication_role|xmloption
        |constraints)\b)
    | \\(restrict|unrestrict|echo|encoding|timing|set\ on_error_stop)\b""",
    re.VERBOSE,
)
_NOT_KEPT = {
    "a foreign table": re.compile(r"create foreign table|import foreign schema"),
    "a large object": re.compile(r"select pg_catalog\.(lo_(create|open|close|unlink)|lowrite)\("),
    "a language": re.compile(r"create (or replace )?(trusted )?(procedural )?language (?!plpgsql)"),
}
_EXTENSION = re.compile(r'create\s+extension\s+(?:if\s+not\s+exists\s+)?"?([\w-]+)', re.IGNORECASE)
_NEEDS_ITS_SERVER = re.compile(
    r"create\s+(cast|operator\s+(class|family)|text\s+search)\b"
    r"|create\s+(or\s+replace\s+)?function\b.*'\$libdir/",
    re.IGNORECASE | re.DOTALL,
)
_HOLDS_NO_ROWS = re.compile(r"create (or replace |materialized )?(view|function|procedure)\b")
_OF_STORAGE = re.compile(r'tablespace "|.* (with oids|near "oids")', re.IGNORECASE)
_OF_COLUMNS = re.compile(r"(create|alter) (\w+ )?(table|domain|type)\b|insert\b|update\b")
_FILLS_TABLE = re.compile(r"^(insert|update)\b|\b(select|values|using)\b")
_OF_DATA = re.compile(r"create (\w+ )?table\b|(insert|update|delete|merge|copy|with|do|call)\b")
_ENCODING = re.compile(
    r"^(?:SET (?:client_encoding *(?:=|TO)|NAMES)|\\encoding) *'?([\w-]+)",
    re.IGNORECASE | re.MULTILINE,
)
_DUMPED_FROM = re.compile(r"^-- Dumped from database version (\d+)", re.MULTILINE)
_SELF_REFERENCES = """
SELECT format('ALTER TABLE %s ALTER CONSTRAINT %I', conrelid::regclass, conname),
    format('%s.%I', connamespace::regnamespace, conname)
FROM pg_constraint WHERE conrelid = confrelid AND contype = 'f'
    AND NOT condeferrable AND conparentid = 0
"""
_ALL_TRIGGERS = re.compile(r"alter table .* (disable|enable) trigger all")
_ADDS_FOREIGN_KEY = re.compile(r"alter table .* add constraint \S+ foreign key")
_AUTHORIZATION = re.compile(r"""\s+AUTHORIZATION\s+("[^"]*"|\w+)""", re.IGNORECASE)
_OF_ROWS = ("copy", "insert", "update", "delete", "merge", "refresh")
_NO_RIGHT = "A dump may not touch files, run programs, make random bytes or act as a superuser"
_OF_TRANSACTIONS = ("begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release")
_LEFT_OUT = (errors.UndefinedTable, errors.InvalidSchemaName)
_NOT_THERE = (*_LEFT_OUT, errors.UndefinedObject, errors.UndefinedFunction)
_TOO_NEW = (errors.SyntaxError, errors.FeatureNotSupported, errors.InvalidParameterValue)
_UNLOGGED = re.compile(r"(create( \w+)?|select .* into|alter .* set) unlogged\b")
_BLOCK_CHARS = 100_000
_HEADER_BYTES = 10_000
_SHOWN_CHARS = 50


class Dump:
    """An `Origin` that is SQL: pg_dump's plain format, a script that was typed, or a task's own."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._version = file_version(source) if isinstance(source, Path) else ()
        if isinstance(source, Path):
            self._place, self.name, self.size = str(source), source.name, source.stat().st_size
        else:
            self._place, self.name, self.size = "db_sql", "db_sql", len(source)
        self._encoding: str | None = None
        self._warned: set[str] = set()
        self._missing: dict[str, None] = {}
        """What has been passed over, and other statements may depend on."""

    def fingerprint(self) -> str:
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).hexdigest()
        with self._source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.check_unchanged()
        return digest

    def check_unchanged(self) -> None:
        check_version(self._source, self._version)

    def completed(self, table: Table) -> Table:
        return table

    def translate(self, sql: str) -> str:
        return sql

    def load(self, owner: Session, restrict: Callable[[], object], *, with_rows: bool) -> None:
        lines = enumerate(self._lines(owner), 1)
        owner.execute("SELECT setseed(0)")  # Rows that random() makes are then always the same.
        for statement in self._own_statements(lines):
            stop_if_abandoned()
            has_rows = statement.verb == "copy" and " from stdin" in statement.code
            rows = self._copied(statement, lines) if has_rows else None
            if with_rows:
                self._run(owner, statement, rows)
            elif statement.verb not in _OF_ROWS:
                with suppress(DataError):  # It has run with the rows, and may need them.
                    self._run(owner, statement, None)
            for _ in rows or ():
                pass
            if statement.code.startswith("create extension"):
                if _is_in_transaction(owner):
                    # Commit, so that the extension's random functions can be revoked.
                    owner.execute("COMMIT AND CHAIN")
                restrict()
        if _is_in_transaction(owner):
            raise ScriptError(f"{self._place} ends inside a transaction, so it may be cut short")

    def _lines(self, owner: Session) -> Iterable[str]:
        if isinstance(self._source, bytes):
            return io.StringIO(self._source.decode())
        if not self._encoding:  # Finding it may warn.
            self._encoding = file_encoding(self._source, self._declared_encoding(owner))
        return read_dump(self._source, self._encoding)

    def _header(self) -> str:
        return read_start(self._source, _HEADER_BYTES) if isinstance(self._source, Path) else ""

    def _own_statements(self, lines: Lines) -> Iterator[Statement]:
        """Yield the statements that make the database. Raises DataError for psql's own."""
        databases, restricted = set(), None
        for statement in read_statements(lines):
            verb = statement.verb
            if statement.is_cut:
                raise self._error(statement, "a quote or comment is never closed")
            if verb in ("\\restrict", "\\unrestrict"):
                restricted = statement if verb == "\\restrict" else None
            elif verb in ("\\c", "\\connect"):
                databases.add(statement.text.split()[-1].strip('";'))
                if len(databases - {"postgres", "template1"}) > 1:
                    raise self._error(statement, "this is a second database. Dump one at a time")
            elif lost := [what for what, start in _NOT_KEPT.items() if start.match(statement.code)]:
                if statement.verb != "select":  # Nothing depends on a large object.
                    self._missing[lost[0]] = None
                self._warn(statement, f"skipped {lost[0]}, and any others like it")
            elif not _OF_ANOTHER_SERVER.match(statement.code):
                if verb.startswith("\\"):
                    raise self._error(statement, f"{verb} is a command of psql. {_NO_RIGHT}")
                yield statement
        if restricted:
            raise self._error(restricted, "the dump that starts here is cut short")

    def _copied(self, copy: Statement, lines: Lines) -> Iterator[str]:
        block: list[str] = []
        size = 0
        for _, line in lines:
            if line.rstrip("\r\n") == "\\.":
                yield "".join(block)
                return
            block.append(line)
            if (size := size + len(line)) > _BLOCK_CHARS:
                stop_if_abandoned()
                yield "".join(block)
                block, size = [], 0
        raise self._error(copy, "the rows of this COPY are cut short")

    def _run(self, owner: Session, statement: Statement, rows: Iterator[str] | None) -> None:
        """Run a statement. If it needs what is not here, adapt it or else pass over it."""
        text = _as_ours(statement)
        # A savepoint keeps the dump's transaction alive, but would slow each of a million INSERTs.
        is_plain = statement.verb in _OF_TRANSACTIONS or (
            statement.verb in _OF_ROWS and not self._missing
        )
        has_savepoint = _is_in_transaction(owner) and not is_plain
        while True:
            try:
                with owner.transaction() if has_savepoint else nullcontext():
                    return _execute(owner, text, rows)
            except psycopg.Error as error:
                if owner.broken:
                    raise
                if not (adapted := self._adapted(statement, text, error)):
                    return self._pass_over(owner, statement, error)
                text = adapted

    def _adapted(self, statement: Statement, text: str, error: psycopg.Error) -> str | None:
        """Rewrite a statement so that it does without what the error is about, if it can."""
        said, at = error.diag.message_primary or "", int(error.diag.statement_position or 0) - 1
        if _OF_STORAGE.match(said):
            new, effect = rewrites.without_storage(text), ""
        elif isinstance(error, errors.SyntaxError):
            new, effect = rewrites.with_stored_columns(text), ""
        elif not isinstance(error, _NOT_THERE):
            return None
        elif isinstance(error, errors.InvalidSchemaName) and statement.verb == "create":
            # A dump of some tables leaves out their schema, and so does an extension that is gone.
            name = said.partition('"')[2].rpartition('"')[0]
            schema = f"CREATE SCHEMA {quote(name)};"
            new, effect = text if schema in text else schema + text, ""
        elif said.startswith("collation "):
            new, effect = rewrites.without_collation(text, said), "such text sorts by its bytes"
        elif not self._missing or at < 0 or not _OF_COLUMNS.match(statement.code):
            return None
        elif said.startswith("type "):
            new, effect = rewrites.with_text_type(text, at), "its values are text"
        elif said.startswith("function ") and not _FILLS_TABLE.search(statement.code):
            new, effect = rewrites.without_call(text, at), "a table's call of it gives NULL"
        else:
            return None
        if effect and new != text:
            self._warn(statement, f"{said}, so {effect}", topic=said)
        return new if new != text else None

    def _pass_over(self, owner: Session, statement: Statement, error: psycopg.Error) -> None:
        """Go on without a statement that has failed, or raise DataError if the data needs it."""
        is_absent, code = isinstance(error, _NOT_THERE), statement.code
        if is_absent and (_is_clean_up(statement) or statement.verb == "comment"):
            return
        cause = _said(error)
        if extension := _EXTENSION.match(statement.text):
            self._missing[f"the extension {extension[1]}"] = None
        elif _NEEDS_ITS_SERVER.match(statement.text) and not isinstance(error, errors.SyntaxError):
            self._missing[f"line {statement.line}"] = None
        elif _HOLDS_NO_ROWS.match(code) and (advice := self._version_advice(owner, error)):
            self._missing[f"line {statement.line}"], cause = None, f"{cause}. {advice}"
        elif code.startswith("create collation"):
            return  # Each column that has it gets a warning.
        elif not (is_absent and (_ADDS_FOREIGN_KEY.match(code) or self._is_dependent(code, error))):
            raise self._error(statement, self._cause(owner, error)) from None
        self._warn(statement, f"skipped ({_start_of(statement)}), as {cause}")

    def _is_dependent(self, code: str, error: psycopg.Error) -> bool:
        """Tell whether a statement may go with what is missing, and take no table's rows along."""
        if code.startswith(("copy", "insert into")) and not re.search(r"\bselect\b", code):
            return bool(self._missing) and isinstance(error, _LEFT_OUT)
        return bool(self._missing) and not _OF_DATA.match(code)

    def _cause(self, owner: Session, error: psycopg.Error) -> str:
        """Give the server's words, with the advice that applies."""
        parts = [_said(error)]
        if isinstance(error, errors.OutOfMemory):
            parts.append("To admit it, raise SQL_ENV_QUERY_MEMORY_BYTES")
        elif isinstance(error, errors.InsufficientPrivilege):
            parts.append(_NO_RIGHT)
        elif isinstance(error, _NOT_THERE) and self._missing:
            parts.append(f"It may need what was skipped: {', '.join(self._missing)}")
        elif isinstance(error, _LEFT_OUT) or (isinstance(error, _NOT_THERE) and _is_own(error)):
            parts.append("If this is a dump of some schemas or tables, it needs more of them")
        return ". ".join(filter(None, [*parts, self._version_advice(owner, error)]))

    def _version_advice(self, owner: Session, error: psycopg.Error) -> str | None:
        """Name both versions, if the dump's PostgreSQL is newer and may have what is lacking."""
        is_built_in = isinstance(error, _NOT_THERE) and not (
            isinstance(error, _LEFT_OUT) or _is_own(error)
        )
        dumped, installed = _DUMPED_FROM.search(self._header()), owner.info.server_version // 10_000
        if (is_built_in or isinstance(error, _TOO_NEW)) and dumped and int(dumped[1]) > installed:
            return (
                f"The dump is from PostgreSQL {dumped[1]}, and {installed} is installed. "
                "Put a newer one on the PATH"
            )
        return None

    def _declared_encoding(self, owner: Session) -> str | None:
        """Return Python's name for the encoding that the dump states, unless that says nothing."""
        if not (stated := _ENCODING.search(self._header())):
            return None
        owner.pgconn.exec_(f"SET client_encoding = '{stated[1]}'".encode())
        try:
            return None if owner.info.encoding in ("utf-8", "ascii") else owner.info.encoding
        except psycopg.NotSupportedError:
            raise DataError(
                f"{self._place} is in {stated[1]}. Dump it with --encoding=UTF8"
            ) from None
        finally:
            owner.pgconn.exec_(b"SET client_encoding = 'UTF8'")

    def _warn(self, statement: Statement, message: str, topic: str = "") -> None:
        """Warn once, though the dump is loaded for each of its copies."""
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            logger.warning("%s, line %d: %s", self.name, statement.line, message)

    def _error(self, statement: Statement, cause: str) -> DataError:
        return ScriptError(
            f"{self._place}, line {statement.line} ({_start_of(statement)}): {cause}"
        )


def _is_in_transaction(owner: Session) -> bool:
    return owner.info.transaction_status != TransactionStatus.IDLE


def _is_clean_up(statement: Statement) -> bool:
    """pg_dump --clean starts by dropping what a new database does not have."""
    return statement.verb == "drop" or (statement.verb == "alter" and " drop " in statement.code)


def _execute(owner: Session, text: str, rows: Iterator[str] | None) -> None:
    if rows is not None:
        with owner.cursor().copy(text.encode()) as copy:
            for block in rows:
                copy.write(block)
    elif len(batches := rewrites.in_batches(text, _BLOCK_CHARS)) == 1:
        owner.execute(text.encode())
    else:
        with owner.transaction():
            # A row may refer to a later one of its own table, which was in the same statement.
            keys = owner.execute(_SELF_REFERENCES).fetchall()
            for alter, _ in keys:
                owner.execute(f"{alter} DEFERRABLE INITIALLY DEFERRED".encode())
            for batch in batches:
                stop_if_abandoned()
                owner.execute(batch.encode())
            for alter, name in keys:
                owner.execute(f"SET CONSTRAINTS {name} IMMEDIATE; {alter} NOT DEFERRABLE".encode())


def _as_ours(statement: Statement) -> str:
    """Rewrite a statement for an ordinary role, in a database that has a `public` schema."""
    if triggers := _ALL_TRIGGERS.fullmatch(statement.code):
        return (
            f"SET session_replication_role = {'replica' if triggers[1] == 'disable' else 'origin'}"
        )
    if _UNLOGGED.match(statement.code):  # Such a table would be empty after a crash.
        logged = "LOGGED" if statement.verb == "alter" else ""
        return re.sub(r"\bunlogged\b", logged, statement.text, count=1, flags=re.IGNORECASE)
    if re.match(r"(create|alter) (or replace )?function .*(?<!not) leakproof\b", statement.code):
        return rewrites.without_word(statement.text, "leakproof")  # Only a superuser may say so.
    if statement.code.startswith("create schema"):
        text = _AUTHORIZATION.sub("", statement.text).strip()
        is_public = text.lower().split()[2:] in (["public"], ['"public"'])
        return "CREATE SCHEMA IF NOT EXISTS public" if is_public else text
    return statement.text


def _said(error: psycopg.Error) -> str:
    found = error.diag
    parts = (found.message_primary or str(error), found.message_detail, found.context)
    return ". ".join(clip(" ".join(part.split()), 300).rstrip(".") for part in parts if part)


def _is_own(error: psycopg.Error) -> bool:
    """Tell whether the message names something with a schema, which is not PostgreSQL's own."""
    return bool(re.search(r"\b(?!pg_catalog\.)\w+\.\S", error.diag.message_primary or ""))


def _start_of(statement: Statement) -> str:
    return " ".join(statement.text[:200].split())[:_SHOWN_CHARS].rstrip()
