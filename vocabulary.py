"""The words that the wire, the commands and the stored files share. Each is spelt here alone."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Literal, get_args

from typing_extensions import TypedDict

Difficulty = Literal["easy", "medium", "hard", "expert"]
DIFFICULTIES: tuple[Difficulty, ...] = get_args(Difficulty)

TaskKind = Literal["question", "repair", "write", "dialogue"]
TASK_KINDS: tuple[TaskKind, ...] = get_args(TaskKind)

EngineName = Literal["sqlite", "postgres"]
"""The database system on which an episode's SQL runs."""
ENGINE_NAMES: tuple[EngineName, ...] = get_args(EngineName)

Mode = Literal["practice", "exam"]
"""The mode of an episode. In practice every query is graded; in an exam, only the answer."""

Unanswered = Literal["zero", "last_query"]
"""What an exam's question earns if it ends with no answer."""

Rule = Literal["robust", "spider", "bird"]
"""What makes a query correct. It is the value of the `verifier` option."""
RULES: tuple[Rule, ...] = get_args(Rule)

RewardKind = Literal["shaped", "binary"]
"""The kind of reward. Only a shaped one gives a wrong query partial credit."""

Miss = Literal[
    "hidden_data",
    "table",
    "change_kind",
    "order",
    "column_order",
    "duplicates",
    "extra_columns",
    "missing_columns",
    "rounding",
    "row_count",
    "values",
]
"""Why a query that ran is not correct. The first that applies is given."""

MAX_DECIMALS = 15

SchemaDetail = Literal["full", "tables", "ddl"]
"""How the prompt shows the schema."""
MAX_EXAMPLE_VALUES = 20
MIN_SCHEMA_CHARS, DEFAULT_SCHEMA_CHARS = 1000, 16_000

BuiltInStyle = Literal["commands", "tags", "tools", "single_turn"]
"""How the agent writes its actions. A user's own style is based on one of these."""
BUILT_IN_STYLES: tuple[BuiltInStyle, ...] = get_args(BuiltInStyle)

View = Literal["full", "text", "delta"]
"""How much of the transcript an observation carries."""

ActionType = Literal["describe", "sample", "search", "query", "answer"]

PolicyKind = Literal["heuristic", "endpoint", "transformers"]
"""Who plays in an evaluation."""

StopReason = Literal["solved", "answered", "max_steps", "max_tokens"]

QueryErrorKind = Literal["sql", "forbidden", "limit"]
ErrorKind = Literal[QueryErrorKind, "no_action", "unknown_table", "unknown_token", "translator"]
"""The kinds of mistake that an agent can make."""


class Message(TypedDict):
    """One turn of the transcript."""

    role: str
    content: str


# `fromisoformat` alone would also take some plain numbers, and any character before the time.
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d($|[Tt ])")


def parse_time(value: str | date | datetime) -> datetime:
    """Read an ISO date or time as naive UTC, in whole seconds. Raises ValueError."""
    text = str(value).strip()
    if _ISO_START.match(text):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text.upper())
            in_utc = moment.astimezone(UTC) if moment.tzinfo else moment
            return in_utc.replace(tzinfo=None, microsecond=0)
    raise ValueError(
        f"{text[:40]!r} is not an ISO date or time, such as 2025-01-31 or 2025-01-31 14:30:00"
    )


def time_text(moment: datetime) -> str:
    """Write a time as `YYYY-MM-DD HH:MM:SS`, or as its date alone at midnight."""
    return moment.isoformat(" ", "seconds").removesuffix(" 00:00:00")
