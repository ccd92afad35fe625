"""A question, a database and a gold query, with what each kind of task adds."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from sql_env.errors import UsageError
from sql_env.server.engines.contract import Engine, Version
from sql_env.server.engines.limits import DEFAULT_NOW
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.files import stamp
from sql_env.vocabulary import Difficulty, TaskKind

RULES_SUFFIX = ".rules.toml"


@dataclass(frozen=True, slots=True)
class Script:
    """A task's own database, as the SQL that makes it. Calling it gives what an engine opens."""

    sql: str = field(repr=False)
    dialect: str
    now: datetime | None = None

    def __call__(self) -> bytes:
        return ENGINES[self.dialect].source_of(self.sql, self.now or DEFAULT_NOW)


@dataclass(frozen=True, slots=True)
class DatabaseRef:
    """Where a database is: a file, or a function that returns a serialized one."""

    name: str
    location: Path | Callable[[], bytes]
    descriptions: Path | None = None
    """A folder of BIRD's column descriptions, or LiveSQLBench's file of them."""
    engine: Engine = DEFAULT_ENGINE
    link: Path | None = field(default=None, compare=False)
    """The symbolic link through which a task named the file, and which gave it its name."""
    rules: Path | None = None
    """Its file of rules, if that is not the one beside `location`."""

    def __hash__(self) -> int:
        # Every step looks one up, and hashing a path is slow.
        return hash(self.location.sql if isinstance(self.location, Script) else self.name)

    @property
    def is_converted(self) -> bool:
        """Whether it is the default engine's file, played on another engine."""
        if self.engine is DEFAULT_ENGINE or not isinstance(self.location, Path):
            return False
        return Path(self.link or self.location).suffix in DEFAULT_ENGINE.suffixes

    def can_be_on(self, engine: Engine) -> bool:
        return self.engine.dialect in (engine.dialect, DEFAULT_ENGINE.dialect)

    def on(self, engine: Engine) -> "DatabaseRef":
        """Return the same data in another engine, or raise UsageError if that cannot convert it."""
        if not self.can_be_on(engine):
            raise UsageError(
                f"The database {self.name} is for {self.engine.name}, "
                f"so its tasks cannot be played on {engine.name}"
            )
        return replace(self, engine=engine)

    @property
    def rules_file(self) -> Path | None:
        """Where its rules are, or would be. A built-in database has none."""
        if not isinstance(self.location, Path):
            return None
        return self.rules or rules_beside(self.location)

    def version(self) -> Version:
        """Return the state of its file and its rules. A built-in database has only one."""
        if not isinstance(self.location, Path):
            return ()
        version, rules = self.engine.file_version(self.location), self.rules_file
        # Every step asks. Most databases have no rules, and an exception is slow.
        return version + (stamp(rules) or ()) if rules and os.access(rules, os.F_OK) else version


@lru_cache(4096)  # Every step asks.
def rules_beside(database: Path) -> Path:
    """Name the file of rules that belongs to a database's file."""
    return database.with_suffix(RULES_SUFFIX)


def rules_of_link(link: Path) -> Path | None:
    """Return the file of rules beside a link to a database, if there is one."""
    return rules_beside(link) if os.path.islink(link) and rules_beside(link).exists() else None


@dataclass(frozen=True, slots=True)
class FollowUp:
    """A dialogue's turn after the first. The fields are those of `Task`."""

    question: str
    gold: str = field(repr=False)
    hint: str | None = None
    evidence: str | None = None
    ordered: bool | None = None
    alternatives: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Task:
    """A question on a database, and the gold query that answers it.

    A dialogue is its first turn and its `follow_ups`, so code that shows a task's question cannot
    give a later one away.
    """

    id: str
    split: str
    index: int
    """The position in the split's file, from 0. Skipped tasks keep theirs."""
    database: DatabaseRef
    question: str
    gold: str = field(repr=False)
    difficulty: Difficulty
    hint: str | None = None
    evidence: str | None = None
    ordered: bool | None = None
    """Whether row order counts. None leaves that to the gold."""
    alternatives: tuple[str, ...] = field(default=(), repr=False)
    """More golds, each as right as the first."""
    decimals: int | None = None
    """Numbers are compared after rounding to this many places."""
    allow_extra_columns: bool = False
    condition_cols: tuple[int, ...] = ()
    """The positions of the gold's columns that count, if not all do."""
    has_only_result: bool = False
    """Whether its golds only spell out what the unknown query gives on the real database."""
    trusted: bool = True
    """False if a client sent the golds, which then get only an agent's budget."""
    kind: TaskKind = "question"
    faulty_query: str | None = None
    """What the agent is to repair. A write may have one too."""
    follow_ups: tuple[FollowUp, ...] = field(default=(), repr=False)
    asked_before: tuple[str, ...] = ()
    """In one of `turns`, the questions and evidence before it, on which an answer may rely."""
    golds_before: tuple[str, ...] = field(default=(), repr=False)
    """In one of `turns`, the golds before it. Giving one of them again earns nothing."""
    originals: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """If the task was written for another engine: each gold, with what it was translated from."""
    now: datetime | None = None
    """The time that the task's queries see, as naive UTC. A dialogue has one for all its turns."""

    def turns(self) -> tuple["Task", ...]:
        """Return what is graded by itself: a dialogue's turns as questions, or this task."""
        if self.kind != "dialogue":
            return (self,)
        turns = [replace(self, kind="question", follow_ups=())]
        for turn in self.follow_ups:
            last = turns[-1]
            told = (*last.asked_before, *filter(None, (last.question, last.evidence, last.hint)))
            golds = (*last.golds_before, last.gold, *last.alternatives)
            turns.append(replace(last, asked_before=told, golds_before=golds, **asdict(turn)))
        return tuple(turns)

    def for_each_gold(self) -> tuple["Task", ...]:
        """Return this task, then the same task with each alternative as its only gold."""
        return self, *[replace(self, gold=sql, alternatives=()) for sql in self.alternatives]
