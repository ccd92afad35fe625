"""How much one query may take."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime

from sql_env.server.engines.result import QueryError

DEFAULT_NOW = datetime(2025, 1, 1)
"""The time that a query sees if its task has none. Like every such time, it is in UTC."""

_timeouts = ContextVar("timeouts", default=0)


@dataclass(frozen=True, slots=True)
class Limits:
    """Each field is a setting of the same name, described in docs/reference.md."""

    max_sql_chars: int = 50_000
    max_value_bytes: int = 1_000_000
    max_result_rows: int = 100_000
    max_result_bytes: int = 32_000_000
    max_shown_rows: int = 10
    max_shown_chars: int = 4_000
    vm_steps: int = 50_000_000
    cpu_seconds: float = 10.0
    query_memory_bytes: int = 256_000_000
    sandboxes: int = 12


@dataclass(frozen=True, slots=True)
class Budget:
    """A query's work. Steps decide, being the same under any load; seconds are the backstop."""

    steps: int
    seconds: float
    trusted: bool = False
    """The task author's SQL, which may call random() and gets a seeded one."""

    @staticmethod
    def largest(budgets: Sequence["Budget"]) -> "Budget":
        return Budget(max(b.steps for b in budgets), max(b.seconds for b in budgets))

    def advice(self, *limits: str) -> str:
        """Write a sentence for an error that names the settings to raise. An agent gets none."""
        names = " and ".join(f"SQL_ENV_{limit.upper()}" for limit in limits)
        return f" To admit it, raise {names}." if self.trusted else ""


def check_length(sql: str, limits: Limits, budget: Budget) -> None:
    if len(sql) > limits.max_sql_chars:
        message = f"The query is longer than {limits.max_sql_chars:,} characters."
        raise QueryError("limit", message + budget.advice("max_sql_chars"))


def check_size(rows: int, size: int, limits: Limits) -> None:
    """Raise QueryError if a write has changed too many rows, or too many bytes."""
    if rows > limits.max_result_rows:
        raise QueryError("limit", f"The write changes over {limits.max_result_rows:,} rows.")
    if size > limits.max_result_bytes:
        raise QueryError("limit", f"The write changes over {limits.max_result_bytes:,} bytes.")


def count_timeout() -> None:
    _timeouts.set(_timeouts.get() + 1)


def timeouts() -> int:
    """Count this thread's queries that ran out of seconds, as on another machine they may not."""
    return _timeouts.get()
