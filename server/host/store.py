"""HTTP episodes between calls, in a database so that several workers can share them."""

import os
import pickle
import re
import secrets
import time
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, Self

from starlette.requests import Request

from sql_env.errors import NotFoundError, UsageError
from sql_env.server.engines.sqlite.bookkeeping import open_bookkeeping
from sql_env.server.host.failures import CapacityError, ConflictError, ExpiredError

_PRIVATE = ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
_INTERNAL = tuple(map(ip_network, (*_PRIVATE, "127.0.0.0/8", "::1/128")))

_EXPIRED_IDS_KEPT = 100_000  # so that a client hears "expired" rather than "not found"
_RIVAL_SECONDS = 2  # resets this close together may come from two callers
_PROBE_BYTES = 256_000  # more than nearly any episode

_SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    caller TEXT,  -- who may reach it without naming it; NULL once it has been named
    cookie TEXT,  -- offered to that caller, and not yet returned
    task TEXT,
    started REAL,  -- NULL once it has been stepped
    used REAL NOT NULL,
    done INTEGER NOT NULL,
    version INTEGER NOT NULL,
    state BLOB  -- NULL once it has expired
);
CREATE INDEX IF NOT EXISTS unnamed ON episodes (caller) WHERE caller IS NOT NULL;
CREATE INDEX IF NOT EXISTS offered ON episodes (cookie) WHERE cookie IS NOT NULL;
CREATE INDEX IF NOT EXISTS unstepped ON episodes (caller, started) WHERE started IS NOT NULL;
CREATE INDEX IF NOT EXISTS live ON episodes (done, used) WHERE state IS NOT NULL;
CREATE TABLE IF NOT EXISTS probe (position INTEGER PRIMARY KEY, filling BLOB);
"""
_EXPIRE = "UPDATE episodes SET state = NULL"
_LIVE = "state IS NOT NULL"


@dataclass(frozen=True, slots=True)
class Caller:
    """A caller is known by the cookie that it returns, or else by its address."""

    id: str
    new_cookie: str | None = None
    """The cookie to offer to a caller that returned none."""

    @classmethod
    def of_request(cls, request: Request) -> Self:
        cookie = request.cookies.get(_cookie_name(request), "")
        if re.fullmatch("[0-9a-f]{32}", cookie):
            return cls(cookie)
        return cls(_address_of(request), new_cookie=secrets.token_hex(16))

    def cookie_header(self, request: Request) -> str:
        """Write `Set-Cookie`. The cookie only selects an episode: it never stands for the key."""
        # In another site's frame, as on a Space, a browser keeps only a partitioned cookie.
        is_https_page = request.headers.get("origin", "").startswith("https://")
        sites = "SameSite=None; Secure; Partitioned" if is_https_page else "SameSite=Strict"
        return f"{_cookie_name(request)}={self.new_cookie or self.id}; Path=/; HttpOnly; {sites}"


@dataclass(frozen=True, slots=True)
class Stored:
    """An episode as it was read. Its version lets `update` see if another call came between."""

    episode: Any
    version: int


class EpisodeStore:
    """Keeps up to `capacity` episodes, each until it has been idle for `idle_seconds`.

    Only the server writes the file, in a folder of its own, so its pickles can be trusted.
    """

    def __init__(self, capacity: int, idle_seconds: float, file: Path | None = None) -> None:
        self._capacity = capacity
        self._idle_seconds = idle_seconds
        self._db: Any = open_bookkeeping(file)
        self._db.execute(_SCHEMA)

    def add(self, episode: Any, caller: Caller | None, *, done: bool, task: str = "") -> None:
        """Keep a new episode, in place of any with its id. `caller` need not name it later."""
        owner = (caller.id, caller.new_cookie) if caller else (None, None)
        now, version = time.time(), secrets.randbits(62)
        row = episode.id, *owner, task, now, now, done, version, pickle.dumps(episode)
        with self._db as db:
            db.execute("DELETE FROM episodes WHERE id = ?", [episode.id])
            self._make_room()
            if caller:
                self._claim(caller)
            db.execute("INSERT INTO episodes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            oldest = db.last_insert_rowid() - _EXPIRED_IDS_KEPT
            db.execute("DELETE FROM episodes WHERE position < ? AND state IS NULL", [oldest])

    def _make_room(self) -> None:
        db, idle_since = self._db, time.time() - self._idle_seconds
        # Listing both values of `done` lets the index find the idle ones.
        db.execute(f"{_EXPIRE} WHERE {_LIVE} AND done IN (0, 1) AND used < ?", [idle_since])
        [(live,)] = db.execute(f"SELECT count(*) FROM episodes WHERE {_LIVE}")
        if live < self._capacity:
            return
        oldest_finished = (
            f"SELECT id FROM episodes WHERE {_LIVE} AND done = 1 ORDER BY used LIMIT 1"
        )
        db.execute(f"{_EXPIRE} WHERE id = ({oldest_finished})")
        if not db.changes():
            raise CapacityError(f"The server is at capacity, with {live} episodes. Try again soon")

    def check_room(self) -> None:
        """Raise if there is no room for an episode, as when the file's disk is full."""
        self._db.execute("REPLACE INTO probe VALUES (1, randomblob(?))", [_PROBE_BYTES])

    def get(self, episode_id: str | None, caller: Caller | None = None) -> Stored:
        """Read the named episode, or else the caller's newest that nobody has named."""
        found = self._newest_of(caller) if episode_id is None and caller else episode_id
        select = "SELECT used, version, state FROM episodes WHERE id = ?"
        if not (rows := self._db.execute(select, [found]).fetchall()):
            raise NotFoundError(f"No episode {found!r}: POST /reset to start one")
        [(used, version, state)] = rows
        if state is None or time.time() - used > self._idle_seconds:
            raise ExpiredError(f"Episode {found!r} has expired: POST /reset to start another")
        naming = "" if episode_id is None else ", caller = NULL, cookie = NULL"
        self._db.execute(f"UPDATE episodes SET used = ?{naming} WHERE id = ?", [time.time(), found])
        return Stored(pickle.loads(state), version)

    def _newest_of(self, caller: Caller) -> str:
        self._claim(caller)
        newest = "SELECT id, task, started FROM episodes WHERE caller = ? ORDER BY position DESC"
        if not (rows := self._db.execute(f"{newest} LIMIT 1", [caller.id]).fetchall()):
            raise UsageError("There is no episode: POST /reset first, or give an episode_id")
        [(episode_id, task, started)] = rows
        if caller.new_cookie and started:
            rival = "SELECT 1 FROM episodes WHERE caller = ? AND task != ? AND started >= ? LIMIT 1"
            if self._db.execute(rival, [caller.id, task, started - _RIVAL_SECONDS]).fetchall():
                raise ConflictError(
                    "This address has just started episodes of two tasks, and either may be yours. "
                    "Send the episode_id that /reset gave you, or return its cookie"
                )
        return episode_id

    def _claim(self, caller: Caller) -> None:
        """Move an episode from its address to the caller who has returned its cookie."""
        if not caller.new_cookie:
            claim = "UPDATE episodes SET caller = cookie, cookie = NULL WHERE cookie = ?"
            self._db.execute(claim, [caller.id])

    def expire(self, episode_id: str) -> None:
        """Drop an episode now, which frees its place. One that is not live raises, as in `get`."""
        self.get(episode_id)
        self._db.execute(f"{_EXPIRE} WHERE id = ?", [episode_id])

    def update(self, stored: Stored, *, done: bool) -> None:
        """Write back an episode that has been stepped."""
        self._db.execute(
            "UPDATE episodes SET state = ?, done = ?, used = ?, started = NULL,"
            " version = version + 1 WHERE id = ? AND version = ?",
            [pickle.dumps(stored.episode), done, time.time(), stored.episode.id, stored.version],
        )
        if not self._db.changes():
            raise ConflictError("Another call changed the episode first. This step was not played")


def _cookie_name(request: Request) -> str:
    """Name the port, since a client sends a host's cookies to all of its ports."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"caller_{port[1]}" if port else "caller"


def _address_of(request: Request) -> str:
    """Find the caller's address. Only on a Space is a proxy known to stand in front."""
    if not os.getenv("SPACE_ID"):
        return request.client.host if request.client else ""
    # There the peer changes with each request, so it says nothing. Each proxy adds to the end of
    # the header, and a caller can forge only what stands before its own, public address.
    hops = [hop.strip() for hop in ",".join(request.headers.getlist("x-forwarded-for")).split(",")]
    return next((hop for hop in reversed(hops) if not _is_internal(hop)), hops[0])[:64]


def _is_internal(hop: str) -> bool:
    try:
        return any(ip_address(hop) in network for network in _INTERNAL)
    except ValueError:
        return False
