"""Running a SQL dump. It may change the database that it is run on, and nothing else."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import apsw

from sql_env.errors import DataError

# `.dump` writes a virtual table straight into the schema. The others affect only this database.
_PRAGMAS = ("writable_schema", "foreign_keys", "defer_foreign_keys", "user_version")
_MAY_END = re.compile(r";\s*(--.*|/\*.*\*/)?\s*$")
_COMMENT = re.compile(r"\s*(--.*)?\s*")
_DISPLAY_COMMAND = re.compile(r"\.(mode|headers?|echo|width|nullvalue|print|timer|bail|dbconfig)\b")
# `.schema` lists these, but only SQLite may create them.
_OWN_TABLE = re.compile(r"CREATE TABLE (IF NOT EXISTS )?[\"`]?sqlite_(sequence|stat\d)\b[^;]*;\s*")
_OTHER_DUMP = re.compile(r"-- (PostgreSQL|MySQL|MariaDB|phpMyAdmin)\b.*\bdump\b", re.IGNORECASE)
_USE_A_SERVER = "load it into its own server, and import that by its URL"
_NAME_IT = '. Or let a task name it as it is, with "engine": "postgres"'


def run_dump(connection: apsw.Connection, path: Path, lines: Iterable[str]) -> None:
    """Run each statement, outside any transaction of the caller's. Errors name their line."""
    connection.execute(
        "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE"
    ).fetchall()
    for option in (apsw.SQLITE_DBCONFIG_DQS_DML, apsw.SQLITE_DBCONFIG_DQS_DDL):
        connection.config(option, 1)
    connection.set_progress_handler(lambda: False, 1_000_000)  # Python sees Ctrl-C only when run.
    connection.authorizer = _authorize
    for line, sql in _statements(path, lines):
        try:
            for _ in connection.execute(sql, can_cache=False):
                pass
        except apsw.AuthError:
            raise DataError(
                f"{path}, line {line}: a dump may not open or write another file, as ATTACH and "
                "VACUUM INTO do"
            ) from None
        except apsw.Error as error:
            cause = str(error)[:200]  # After a stray quote, it holds the rest of the file.
            if "syntax error" in cause:
                cause += f". If the dump is another engine's, {_USE_A_SERVER}"
            raise DataError(f"{path}, line {line}: {cause}") from None
    connection.authorizer = None
    if connection.in_transaction:
        raise DataError(f"{path} ends before its COMMIT, so it may have been cut short")
    if not connection.execute("PRAGMA writable_schema = RESET; SELECT 1 FROM sqlite_master").get:
        raise DataError(f"{path} leaves no table")


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == apsw.SQLITE_ATTACH and first != "":  # A plain VACUUM attaches a nameless file.
        return apsw.SQLITE_DENY
    if action == apsw.SQLITE_PRAGMA and second is not None and str(first).lower() not in _PRAGMAS:
        return apsw.SQLITE_IGNORE
    return apsw.SQLITE_OK


def _statements(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield runs of whole statements, each with its first line."""
    start, pending, next_check = 0, list[str](), 0
    for number, line in enumerate(lines, start=1):
        if other := number < 10 and _OTHER_DUMP.match(line):
            way = _USE_A_SERVER + _NAME_IT * (other[1].lower() == "postgresql")
            raise DataError(f"{path} is a dump from {other[1]}, not SQLite: {way}")
        if not pending:
            if _COMMENT.fullmatch(line) or _DISPLAY_COMMAND.match(line):
                continue
            if line.startswith("."):
                raise DataError(
                    f"{path}, line {number}: {line.split()[0]} is a command of the sqlite3 shell, "
                    "and only SQL is run. Remove it"
                )
            start, next_check = number, 0
        pending.append(line)
        if len(pending) < next_check or not _MAY_END.search(line):
            continue
        if not apsw.complete(sql := "".join(pending)):
            # After a stray quote, nothing ever ends. Asking at each line would then take hours.
            next_check = len(pending) + len(pending) // 100
        else:
            pending.clear()
            if not _OWN_TABLE.fullmatch(sql):
                yield start, sql
    if pending:
        yield start, "".join(pending).rstrip("\x1a")
