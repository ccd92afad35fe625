"""The private cluster, which the first process to need it starts and the others then join.

libfaketime stops the clock of a whole server. So each time that a task has gets its own cluster.
"""

import fcntl
import hashlib
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TypeAlias

import psycopg

from sql_env.errors import DataError
from sql_env.server.blocking import stop_if_abandoned
from sql_env.server.engines.limits import DEFAULT_NOW
from sql_env.server.engines.postgres import keeper
from sql_env.server.engines.postgres.keeper import Folder, account, home, try_lock
from sql_env.server.engines.postgres.programs import Programs, find_clock_library, find_programs
from sql_env.server.processes import child_environment, module_command

ADMIN, AGENT = "admin", "agent"
POLL_SECONDS = 0.005
Session: TypeAlias = psycopg.Connection[tuple]
ClusterKey = tuple[int, datetime]
"""What sets one of a process's clusters apart: its limit on memory, and its clock."""

_SOURCES = Path(__file__).parent
_MOST_SOCKET_BYTES = 107
_START_SECONDS = 120
# The caller's PGTZ and PGDATESTYLE would otherwise reach the server.
_SESSION = "SET timezone = 'UTC'; SET datestyle = 'ISO, MDY'; SET geqo = on"

_shares: dict[Folder, int] = {}
_keepers: list["subprocess.Popen[bytes]"] = []


class UnreachableError(Exception):
    """The cluster has gone, or is recovering, or is full. It says nothing of any query."""


def script(name: str) -> bytes:
    """Read one of this package's SQL files."""
    return (_SOURCES / name).read_bytes()


def join(memory_bytes: int, now: datetime = DEFAULT_NOW) -> Folder:
    """Return the running cluster, which then lasts until this process leaves it or ends."""
    programs, clusters = find_programs(), home()
    # A process id means something only to those in the same namespace.
    place = clusters, os.environ.get("SQL_ENV_CACHE"), os.readlink("/proc/self/ns/pid")
    key = ascii((place, programs, memory_bytes, now, _code_version()))
    folder = Folder(clusters / hashlib.sha256(key.encode()).hexdigest()[:12])
    with locked(clusters):
        if folder.is_running():
            _share(folder)
            return folder
        for other in map(Folder, clusters.iterdir()):
            # Its keeper was killed, or the process that started it. The new keeper deletes it.
            if other.path.suffix != keeper.SET_ASIDE and not other.is_running():
                other.set_aside()
        _keepers[:] = [process for process in _keepers if process.poll() is None]
        _start(folder, programs, memory_bytes, now)
    return folder


def leave(folder: Folder) -> None:
    """Stop using a cluster. Its keeper removes it if no other process uses it."""
    if (share := _shares.pop(folder, None)) is not None:
        os.close(share)


def connect(folder: Folder, database: str, role: str) -> Session:
    """Open a session, of which the keeper is told. Raises UnreachableError."""
    try:
        session = psycopg.connect(
            # Every address is given, so that no PG variable can lead to the user's own server.
            host=str(folder.data),
            hostaddr="",
            port=5432,
            dbname=database,
            user=role,
            options="-c search_path=pg_catalog" if role == ADMIN else "",
            client_encoding="UTF8",
            target_session_attrs="any",
            channel_binding="disable",
            autocommit=True,
            prepare_threshold=None,
        )
    except psycopg.OperationalError as error:
        raise UnreachableError(str(error)) from None
    try:
        (folder.clients / f"{os.getpid()}-{session.info.backend_pid}").touch()
        session.execute(_SESSION)
    except (psycopg.OperationalError, FileNotFoundError) as error:
        session.close()
        raise UnreachableError(str(error)) from None
    return session


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock for the length of a block. The wait for it ends if the call is abandoned."""
    while True:
        with try_lock(path) as is_held:
            if is_held:
                yield
                return
        stop_if_abandoned()
        time.sleep(POLL_SECONDS)


@cache
def _code_version() -> str:
    """Two versions of this package never share a cluster."""
    sources = sorted([*_SOURCES.rglob("*.py"), *_SOURCES.glob("*.sql")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _share(folder: Folder) -> None:
    """The lock is taken anew each time, as the folder may be a new one of the same name."""
    earlier, _shares[folder] = _shares.get(folder), os.open(folder.path, os.O_RDONLY)
    fcntl.flock(_shares[folder], fcntl.LOCK_SH)
    if earlier is not None:
        os.close(earlier)


def _start(folder: Folder, programs: Programs, memory_bytes: int, now: datetime) -> None:
    clock = find_clock_library(programs)
    if len(bytes(folder.data / ".s.PGSQL.5432")) > _MOST_SOCKET_BYTES or "," in str(folder.data):
        raise DataError(
            f"PostgreSQL cannot have a socket in {folder.data}. Set TMPDIR to a short, plain path"
        )
    try:
        folder.create()
        _share(folder)
        _initialize(folder, programs)
        with folder.log.open("ab") as log, folder.log.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The keeper inherits it, and the server does not.
            server = programs.folder / "postgres"
            arguments = folder.path, server, clock, now.isoformat(" "), str(memory_bytes)
            _keepers.append(
                subprocess.Popen(
                    [*module_command(keeper.__name__), *arguments],
                    stdin=lock,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    env=child_environment(),
                    start_new_session=True,  # Ctrl+C is for the caller.
                )
            )
        _guard(folder, now)
        folder.ready.touch()
    except BaseException:
        folder.remove()
        raise


def _initialize(folder: Folder, programs: Programs) -> None:
    # Text sorts by its bytes on every machine, and every alphabet has its upper and lower case.
    locale = "--locale=C", "--lc-ctype=C.UTF-8", "--encoding=UTF8"
    options = f"--username={ADMIN}", "--auth=trust", "--no-sync", *locale
    command = [str(programs.folder / "initdb"), "-D", str(folder.data), *options]
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd="/", env={}, **account())
        cause = done.returncode and (done.stderr.strip() or f"initdb gave {done.returncode}")
    except OSError as error:
        cause = str(error)
    if cause:
        advice = ". It runs as `nobody`, who must be able to reach its programs and TMPDIR"
        raise DataError(f"PostgreSQL could not be set up: {cause}{advice * bool(account())}")


def _guard(folder: Folder, now: datetime) -> None:
    """Wait for the server, take away the agent's rights, and check that the clock has stopped."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            session = connect(folder, "template1", ADMIN)
            break
        except UnreachableError as error:
            log = folder.log.read_text(errors="replace")
            if not folder.has_keeper() or keeper.ENDED in log or time.monotonic() > deadline:
                raise DataError(f"PostgreSQL did not start: {log[-1000:] or error}") from None
            time.sleep(10 * POLL_SECONDS)
    with session:
        session.execute(script("guard.sql"))
        session.execute(script("restrict.sql"))
        # Every database starts as a copy of this one, and most are little more.
        session.execute("DELETE FROM pg_description")
        session.execute("VACUUM (FULL, FREEZE)")
        if session.execute("SELECT now()").fetchall() != [(now.replace(tzinfo=UTC),)]:
            raise DataError(
                f"libfaketime did not stop PostgreSQL's clock. {folder.log.read_text()}"
            )
