"""Items to be scored, and grading them in this process by the code that grades an exam."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, partial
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

from sql_env.errors import DataError, NotFoundError, UsageError
from sql_env.grades import Grade, StepError
from sql_env.options import Name, Natural, ResetOptions, ScoreOptions, Time
from sql_env.server import blocking
from sql_env.server.actions.reading import final_query, typed_command
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.engines.result import QueryError
from sql_env.server.episode.draw import task_named, unplayable
from sql_env.server.episode.perform import breakdown_of, mistake
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import SeenData
from sql_env.server.files import without_surrogates
from sql_env.server.kinds import Question, kind_of
from sql_env.server.tasks.catalogue import Catalogue
from sql_env.server.tasks.fields import MAX_ALTERNATIVES
from sql_env.server.tasks.task import DatabaseRef, Script, Task, rules_of_link
from sql_env.vocabulary import DIFFICULTIES, EngineName

MAX_REQUEST_ITEMS = 1024
"""The most items in one `POST /score`."""

_NO_SQL = StepError(kind="no_action", message="The reply holds no SQL query.")
# A run's variants are all made before its replies are graded, so they must fit in the cache.
_RUN_ITEMS = 128
_CORES = blocking.usable_cores()


def _whole_characters(text: Any) -> Any:
    return without_surrogates(text) if isinstance(text, str) else text


_Wording = Annotated[str, Field(max_length=100_000)]
# Whatever a model writes gets a grade, even half a character.
_Reply = Annotated[str, Field(max_length=1_000_000), BeforeValidator(_whole_characters)]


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
    condition_cols: tuple[Natural, ...] | None = Field(
        None, max_length=2000, description="Which of the gold's columns count, from 0"
    )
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
        elif not self.gold or len({"db", "db_id", "db_sql"} & set(given)) != 1:
            databases = "db, db_id or db_sql" if isinstance(self, LocalItem) else "db_id"
            raise ValueError(f"give a task_id, or else a gold and its {databases}")
        elif self.turn is not None:
            raise ValueError("turn goes with the task_id of a dialogue. A gold is one turn")
        elif self.kind in ("question", "repair") and bool(self.faulty_query) != (
            self.kind == "repair"
        ):
            raise ValueError("a repair needs a faulty_query, and a question takes none")
        elif self.kind == "write" and (self.ordered is not None or self.condition_cols):
            name = "condition_cols" if self.condition_cols else "ordered"
            raise ValueError(f"a write returns no rows, so {name} has no meaning")
        return self


class LocalItem(Item):
    """An item of a caller in this process, who may also give a database's file, or its SQL."""

    db: Path | None = None
    db_sql: _Reply | None = None


@contextmanager
def blaming(position: int) -> Iterator[None]:
    """Have an error name the position of its item."""
    try:
        yield
    except (UsageError, DataError) as error:
        error.item = position
        raise


@contextmanager
def renumbering(positions: Sequence[int | None]) -> Iterator[None]:
    """Have an error in part of a batch name its item's position in the whole, or none."""
    try:
        yield
    except (UsageError, DataError) as error:
        if error.item is not None:
            error.item = positions[error.item]
        raise


def grade_all(resources: Resources, items: Sequence[Item], options: ScoreOptions) -> list[Grade]:
    """Grade the items. The first that is at fault raises, before any reply is run."""
    blocking.may_block()
    asked: list[tuple[Question, SeenData]] = []
    for position, item in enumerate(items):
        blocking.stop_if_abandoned()
        # A group's replies to one task come together, and it is looked up once for them.
        if position and vars(items[position - 1]) | {"reply": item.reply} == vars(item):
            asked.append(asked[-1])
            continue
        with blaming(position):
            turn = _asked_by(resources, item, options)
            asked.append((turn, SeenData.of(resources.prepared, turn.task.database)))

    exam = _exam_options(options)
    at_once = min(_CORES, resources.settings.sandboxes)

    def grade(position: int) -> Grade:
        with blaming(position):
            (turn, seen), reply = asked[position], items[position].reply
            graded = _grade(turn, exam, reply, thinking=options.thinking)
            # Each read has checked the file, but another thread may have opened a newer one.
            seen.caught_up(resources.prepared, turn.task.database)
            return graded

    grades: list[Grade] = []
    for start in range(0, len(items), _RUN_ITEMS):
        run = range(len(items))[start : start + _RUN_ITEMS]
        if len(run) == 1:  # It has no other to wait beside.
            return [*grades, grade(start)]
        # A reply to a task with no variants yet would otherwise be run again, in a thread.
        for position in run if options.verifier == "robust" else ():
            blocking.stop_if_abandoned()
            with blaming(position):
                asked[position][0].prepare()
        grades += blocking.call_all([partial(grade, position) for position in run], at_once)
    return grades


@lru_cache(64)
def _exam_options(options: ScoreOptions) -> ResetOptions:
    return ResetOptions.model_validate({"mode": "exam", **options.model_dump(exclude={"thinking"})})


def _grade(asked: Question, exam: ResetOptions, reply: str, *, thinking: bool) -> Grade:
    command = typed_command("answer", reply, thinking=thinking)
    answer = asked.run(command.argument)
    verdict, key, error = asked.verify(command.argument, answer, exam), None, None
    if isinstance(answer, QueryError):
        error = mistake(answer.kind, answer.message).error
    else:
        key = asked.result_key(command.argument, answer)
    has_sql = key is not None or bool(command.argument and final_query(reply))
    return Grade(
        reward=verdict.score.total,
        correct=verdict.correct,
        reward_breakdown=breakdown_of(verdict.score),
        miss=verdict.miss,
        error=error if has_sql else _NO_SQL,
        sql=command.argument if has_sql else None,
        result_key=key,
    )


def _asked_by(resources: Resources, item: Item, options: ScoreOptions) -> Question:
    """Find the task that an item answers, or the one turn of a dialogue."""
    if item.task_id in DIFFICULTIES:
        raise NotFoundError(f"{item.task_id!r} is a difficulty, and not a task's id")
    if item.task_id is None:
        engine = options.engine or resources.settings.engine
        task = _given(_database(resources.catalogue, item, engine, options.now or item.now), item)
    else:
        task = task_named(resources.catalogue, item.task_id)
    task = resources.on_engine(task, options.engine, options.now or item.now)
    turns = kind_of(resources.prepared, task).turns()
    if item.turn is None and len(turns) > 1:
        raise UsageError(
            f"{task.id} is a dialogue, so one reply cannot answer it. Play it as an episode, or "
            f"say which turn the reply answers, from 0 to {len(turns) - 1}"
        )
    if (turn := item.turn or 0) >= len(turns):
        raise UsageError(f"{task.id} has no turn {turn}. Its last is {len(turns) - 1}")
    try:
        turns[turn].check()
    except QueryError as error:
        if item.task_id is None:
            raise UsageError(f"The gold query fails on {task.database.name}: {error}") from None
        raise unplayable(task, error) from None
    return turns[turn]


def _database(
    catalogue: Catalogue, item: Item, engine: EngineName | None, now: datetime | None
) -> DatabaseRef:
    if isinstance(item, LocalItem) and item.db_sql is not None:
        script = Script(_as_in_a_file(item.db_sql), engine or DEFAULT_ENGINE.dialect, now)
        return DatabaseRef("db_sql", script, engine=ENGINES[script.dialect])
    path = item.db if isinstance(item, LocalItem) else None
    return _file(path, engine) if path else _for(engine, _served(catalogue, item))


def _given(database: DatabaseRef, item: Item) -> Task:
    """Make a task of a caller's gold, which is in the grading engine's dialect already."""
    gold, *alternatives = map(_as_in_a_file, (item.gold, *(item.alternatives or ())))
    return Task(
        id="",
        split="",
        index=0,
        database=database,
        question=_as_in_a_file(item.question),
        gold=gold,
        difficulty="medium",  # Grading does not read it.
        evidence=_as_in_a_file(item.evidence) or None,
        ordered=item.ordered,
        alternatives=tuple(filter(None, alternatives)),
        condition_cols=tuple(dict.fromkeys(item.condition_cols or ())),
        allow_extra_columns=bool(item.condition_cols),
        trusted=isinstance(item, LocalItem),
        kind=item.kind or ("repair" if item.faulty_query else "question"),
        faulty_query=_as_in_a_file(item.faulty_query) or None,
    )


def _as_in_a_file(text: str | None) -> str:
    """Clean the text as a task file's reader does, so that both get the same hidden variants."""
    return (text or "").strip().replace("\r\n", "\n")


def _file(path: Path, engine: EngineName | None) -> DatabaseRef:
    if "\0" in str(path):
        raise UsageError("db holds a NUL character, which no path may")
    given = Path(os.path.expanduser(path)).absolute()
    path = Path(os.path.realpath(given))
    ref = _for(engine, DatabaseRef(path.stem, path, rules=rules_of_link(given)))
    ref.engine.check_file(path)
    return ref


def _for(engine: EngineName | None, ref: DatabaseRef) -> DatabaseRef:
    return ref.on(ENGINES[engine]) if engine else ref


def _served(catalogue: Catalogue, item: Item) -> DatabaseRef:
    named = [database for database in catalogue.databases if database.name == item.db_id]
    if item.split is not None or not named:  # If there is none, this raises and lists the names.
        return catalogue.select(item.split, None, item.db_id)[0].database
    if len(named) > 1:
        raise UsageError(f"{len(named)} databases are named {item.db_id!r}: give the split too")
    return named[0]
