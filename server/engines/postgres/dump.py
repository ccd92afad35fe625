"""Loads a plain SQL dump, as an owner who can reach no file, program or other database.

That role's rights are the guard. The patterns here only pass over what a dump says about the
server that it came from.
"""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus

from sql_env.errors import DataError
from sql_env.server.blocking import stop_if_abandoned
from sql_env.server.engines.contract import check_version, file_version
from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.postgres.statements import Lines, Statement, read_statements
from sql_env.server.engines.render import clip
from sql_env.server.engines.schema import Table
from sql_env.server.files import file_encoding, read_dump

logger = logging.getLogger(__name__)

_OF_ANOTHER_SERVER = re.compile(
    r"""(grant|revoke|reassign|security\ label|alter\ default\ privileges|vacuum|analy[sz]e)\b
    | (create|alter|drop|comment\ on)
        \ (role|user|group|database|tablespace|policy|publication|subscription
        |server|foreign|event\ trigger)\b
    | comment\ on\ (extension|schema)\b
    | alter\ .*\ owner\ to\ \S+$
    | (re)?set\ (?!(session\ |local\ )?(search_path|schema|datestyle|intervalstyle|time\ ?zone
        |standard_conforming_strings|check_function_bodies|session_replication_role|xmloption
        |constraints)\b)
    | \\(restrict|unrestrict|echo|encoding|timing|set\ on_error_stop)\b""",
    re.VERBOSE,
)
_ALL_TRIGGERS = re.compile(r"alter table .* (disable|enable) trigger all")
_ADDS_FOREIGN_KEY = re.compile(r"alter table .* add constraint \S+ foreign key")
_AUTHORIZATION = re.compile(r"""\s+AUTHORIZATION\s+("[^"]*"|\w+)""", re.IGNORECASE)
_OF_ROWS = ("copy", "insert", "update", "delete", "merge", "refresh")
_NO_RIGHT = "A dump may not touch files, run programs, draw random bytes or act as a superuser"
_OF_TRANSACTIONS = ("begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release")
_NOT_THERE = (
    *(errors.UndefinedTable, errors.UndefinedObject),
    *(errors.UndefinedFunction, errors.InvalidSchemaName),
)
_UNLOGGED = re.compile(r"(create( \w+)?|select .* into|alter .* set) unlogged\b")
_BLOCK_CHARS = 100_000
_SHOWN_CHARS = 50


class Dump:
    """An `Origin` that is a file of SQL: pg_dump's plain format, or a script that was typed."""

    def __init__(self, path: Path) -> None:
        self._path, self._version = path, file_version(path)
        self.name, self.size = path.name, path.stat().st_size
        self._encoding: str | None = None
        self._warned: set[str] = set()

    def fingerprint(self) -> str:
        with self._path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.check_unchanged()
        return digest

    def check_unchanged(self) -> None:
        check_version(self._path, self._version)

    def completed(self, table: Table) -> Table:
        return table

    def translate(self, sql: str) -> str:
        return sql

    def load(self, owner: Session, restrict: Callable[[], object], *, with_rows: bool) -> None:
        self._encoding = self._encoding or file_encoding(self._path)  # It may warn.
        lines = enumerate(read_dump(self._path, self._encoding), 1)
        owner.execute("SELECT setseed(0)")  # Rows that random() makes are then always the same.
        for statement in self._own_statements(lines):
            stop_if_abandoned()
            has_rows = statement.verb == "copy" and " from stdin" in statement.code
            rows = self._copied(statement, lines) if has_rows else None
            if with_rows:
                self._run(owner, statement, rows, may_fail=_may_be_passed_over(statement))
            elif statement.verb not in _OF_ROWS:
                with suppress(DataError):  # It has run with the rows, and may need them.
                    self._run(
                        owner, statement, None, may_fail=statement.verb not in _OF_TRANSACTIONS
                    )
            for _ in rows or ():
                pass
            if statement.code.startswith("create extension"):
                if _is_in_transaction(owner):
                    # Commit, so that the extension's random functions can be revoked.
                    owner.execute("COMMIT AND CHAIN")
                restrict()
        if _is_in_transaction(owner):
            raise DataError(f"{self._path} ends inside a transaction, so it may be cut short")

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

    def _run(
        self, owner: Session, statement: Statement, rows: Iterator[str] | None, *, may_fail: bool
    ) -> None:
        """Run a statement. One that `may_fail` gets a savepoint, to keep its transaction alive."""
        try:
            if rows is None:
                with (
                    owner.transaction() if may_fail and _is_in_transaction(owner) else nullcontext()
                ):
                    owner.execute(_as_ours(statement).encode())
                return
            with owner.cursor().copy(statement.text.encode()) as copy:
                for block in rows:
                    copy.write(block)
        except psycopg.Error as error:
            if owner.broken:
                raise
            is_harmless = isinstance(error, _NOT_THERE) or statement.verb == "create"
            if not (is_harmless and _may_be_passed_over(statement)):
                raise self._error(statement, _cause(error)) from None
            if not _is_clean_up(statement):
                self._warn(f"{self.name}, line {statement.line}: passed over, as {_said(error)}")

    def _warn(self, message: str) -> None:
        """Warn once, though the dump is loaded for each of its copies."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _error(self, statement: Statement, cause: str) -> DataError:
        start = " ".join(statement.text[:200].split())[:_SHOWN_CHARS]
        return DataError(f"{self._path}, line {statement.line} ({start}): {cause}")


def _is_in_transaction(owner: Session) -> bool:
    return owner.info.transaction_status != TransactionStatus.IDLE


def _is_clean_up(statement: Statement) -> bool:
    """pg_dump --clean starts by dropping what a new database does not have."""
    return statement.verb == "drop" or (statement.verb == "alter" and " drop " in statement.code)


def _may_be_passed_over(statement: Statement) -> bool:
    """An extension may be beyond us, and a key may refer to a table that the dump left out."""
    is_extension = statement.code.startswith("create extension")
    return is_extension or _is_clean_up(statement) or bool(_ADDS_FOREIGN_KEY.match(statement.code))


def _as_ours(statement: Statement) -> str:
    """Rewrite a statement for an ordinary role, in a database that has a `public` schema."""
    if triggers := _ALL_TRIGGERS.fullmatch(statement.code):
        return (
            f"SET session_replication_role = {'replica' if triggers[1] == 'disable' else 'origin'}"
        )
    if _UNLOGGED.match(statement.code):  # Such a table would be empty after a crash.
        logged = "LOGGED" if statement.verb == "alter" else ""
        return re.sub(r"\bunlogged\b", logged, statement.text, count=1, flags=re.IGNORECASE)
    if statement.code.startswith("create schema"):
        text = _AUTHORIZATION.sub("", statement.text).strip()
        is_public = text.lower().split()[2:] in (["public"], ['"public"'])
        return "CREATE SCHEMA IF NOT EXISTS public" if is_public else text
    return statement.text


def _said(error: psycopg.Error) -> str:
    found = error.diag
    parts = (found.message_primary or str(error), found.message_detail, found.context)
    return ". ".join(clip(" ".join(part.split()), 300).rstrip(".") for part in parts if part)


def _cause(error: psycopg.Error) -> str:
    cause = _said(error)
    if isinstance(error, errors.OutOfMemory):
        return f"{cause}. To admit it, raise SQL_ENV_QUERY_MEMORY_BYTES"
    if isinstance(error, _NOT_THERE):
        return f"{cause}. If this is a dump of some schemas or tables, it needs more of them"
    return f"{cause}. {_NO_RIGHT}" if isinstance(error, errors.InsufficientPrivilege) else cause
