"""What is to be scored, how, and what comes back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from sql_env.errors import DataError, UsageError
from sql_env.models import Name, Natural, RewardBreakdown, StepError, Time
from sql_env.server.surrogates import without_surrogates
from sql_env.server.tasks.fields import MAX_ALTERNATIVES
from sql_env.vocabulary import MAX_DECIMALS, EngineName, Miss, RewardKind, Rule

MAX_REQUEST_ITEMS = 1024
"""The most items in one `POST /score`."""

_POSITION = re.compile(r"Item (\d+): ")


def _whole_characters(text: Any) -> Any:
    return without_surrogates(text) if isinstance(text, str) else text


_Wording = Annotated[str, Field(max_length=100_000)]
# Whatever a model writes gets a grade, even half a character.
_Reply = Annotated[str, Field(max_length=1_000_000), BeforeValidator(_whole_characters)]


class ScoreOptions(BaseModel):
    """How replies are read and graded. All but `thinking` are reset's options too."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # An older server refuses a field that it does not know.
    engine: EngineName | None = Field(
        None, exclude_if=not_, description="Where SQL runs. By default the task's own"
    )
    now: Time | None = Field(
        None, exclude_if=not_, description="The time that queries see. By default the task's own"
    )
    verifier: Rule = Field("robust", description="The rule by which a query is correct")
    reward: RewardKind = Field("shaped", description="Binary gives no partial credit")
    decimals: StrictInt | None = Field(
        None, ge=0, le=MAX_DECIMALS, description="Compare numbers rounded to this many places"
    )
    allow_extra_columns: StrictBool = Field(False, description="Ignore columns beside the gold's")
    thinking: StrictBool = Field(
        False, description="The prompt opened a <think> block, which a reply must close"
    )


class Item(BaseModel):
    """A reply, and either the served task that it answers or a served database and a gold."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    reply: _Reply = Field(description="Bare SQL, or a model's whole reply")
    task_id: Name | StrictInt | None = Field(None, description="A served task")
    turn: Natural | None = Field(None, description="Which question of a dialogue, from 0")
    db_id: Name | None = Field(None, description="A served database, for `gold` to run on")
    split: Name | None = Field(None, description="Whose `db_id` is meant, if two share that name")
    gold: _Wording | None = Field(None, description="The query that is right")
    kind: Literal["question", "repair", "write"] | None = Field(
        None, description="What `gold` is. By default a question, or a repair of `faulty_query`"
    )
    faulty_query: _Wording | None = Field(None, description="What the reply was to repair")
    alternatives: tuple[_Wording, ...] | None = Field(
        None, max_length=MAX_ALTERNATIVES, description="More golds, each as right as the first"
    )
    ordered: StrictBool | None = Field(None, description="Whether row order counts")
    question: _Wording | None = Field(None, description="What the gold answers")
    evidence: _Wording | None = Field(None, description="Facts that the question relies on")
    now: Time | None = Field(None, description="The date or time at which it is asked")

    @model_validator(mode="after")
    def _names_one_task(self) -> Self:
        given = [
            name for name, value in vars(self).items() if value is not None and name != "reply"
        ]
        if self.task_id is not None:
            if others := [name for name in given if name not in ("task_id", "turn", "now")]:
                raise ValueError(f"task_id names a whole task, so leave out {', '.join(others)}")
        elif not self.gold or len({"db", "db_id"} & set(given)) != 1:
            databases = "db or db_id" if isinstance(self, LocalItem) else "db_id"
            raise ValueError(f"give a task_id, or else a gold and its {databases}")
        elif self.turn is not None:
            raise ValueError("turn goes with the task_id of a dialogue. A gold is one turn")
        elif self.kind in ("question", "repair") and bool(self.faulty_query) != (
            self.kind == "repair"
        ):
            raise ValueError("a repair needs a faulty_query, and a question takes none")
        elif self.kind == "write" and self.ordered is not None:
            raise ValueError("a write returns no rows, so ordered has no meaning")
        return self


class LocalItem(Item):
    """An item of a caller in this process, who may also name a database's file."""

    db: Path | None = None


class Grade(BaseModel):
    """What an exam gives for an answer."""

    model_config = ConfigDict(frozen=True)

    reward: float = Field(description="From 0 to 1")
    correct: bool
    reward_breakdown: RewardBreakdown
    miss: Miss | None = Field(description="Why an answer that ran is wrong")
    error: StepError | None = Field(description="Why the answer did not run")
    sql: str | None = Field(description="The query that was graded, if the reply holds one")
    result_key: str | None = Field(
        description="Equal for answers with equal results on the real database"
    )


class Grades(BaseModel):
    """A grade for each item, in order."""

    grades: list[Grade]


@contextmanager
def blaming(position: int | None) -> Iterator[None]:
    """Put an item's position in front of its error. An item that came alone has none."""
    try:
        yield
    except (UsageError, DataError) as error:
        if position is not None:
            error.args = (f"Item {position}: {error}",)
        raise


@contextmanager
def renumbering(positions: Sequence[int | None]) -> Iterator[None]:
    """Have an error in part of a batch name its item's position in the whole."""
    try:
        yield
    except (UsageError, DataError) as error:
        found = _POSITION.match(str(error))
        if found is None:
            raise
        error.args = (str(error)[found.end() :],)
        with blaming(positions[int(found[1])]):
            raise
