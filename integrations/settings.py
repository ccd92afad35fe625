"""What the trainers' adapters share: which tasks to play, where, and with which options."""

import json
import logging
from collections.abc import Mapping, MutableSequence
from copy import copy
from dataclasses import asdict, dataclass, is_dataclass
from functools import lru_cache
from inspect import signature
from typing import TYPE_CHECKING, Any

from sql_env.agents.runs.run_file import TrainingRun
from sql_env.agents.targets import ListedTask, Target, TaskFilter, splits_of, target_for
from sql_env.errors import NotFoundError, UsageError
from sql_env.server.tasks.catalogue import MOST_CHECKED_AHEAD
from sql_env.vocabulary import EngineName

if TYPE_CHECKING:
    from sql_env.models import SQLObservation

logger = logging.getLogger(__name__)

_MAKE_ROWS = "make the data set with `sql-env data export`"
_OF_THE_TARGET = set(signature(target_for).parameters) - {"tokenizer"}
_MOST_UNFIT_IN_A_ROW = 1000

_passed_over: set[tuple[TaskFilter, int]] = set()


def plain(value: Any) -> Any:
    """Turn a trainer's config, which may hold dataclasses or OmegaConf types, into plain data."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {name: plain(part) for name, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, MutableSequence) else value


def target_and_options(
    settings: Mapping[str, Any], tokenizer: object = None
) -> tuple[Target, dict[str, Any]]:
    """Separate the settings that say where to play from the reset options."""
    options = plain(settings)
    where = {name: options.pop(name) for name in _OF_THE_TARGET & options.keys()}
    return target_for(tokenizer=tokenizer, **where), options


def run_to_record(path: Any, model: object = None) -> TrainingRun | None:
    """Open the run file that a hook's `record` names, if it names one."""
    return None if path is None else TrainingRun(path, model)


def exported_options(extra_info: object, row_name: str = "The row") -> dict[str, Any]:
    """Read the reset options that a row was exported with. A row made in another way has none."""
    text = extra_info.get("options") if isinstance(extra_info, Mapping) else None
    try:
        return {**json.loads(text or "{}")}
    except (TypeError, ValueError):
        raise UsageError(
            f"{row_name} needs a JSON object as text in extra_info.options: {_MAKE_ROWS}"
        ) from None


def options_of_row(
    row: Mapping[str, Any], configured: Mapping[str, Any], most_turns: int | None
) -> dict[str, Any]:
    """Merge the row's task and reset options with the `configured` ones, which win.

    `most_turns` is the trainer's own limit, if it has one. The lower of it and `max_steps` holds.
    """
    from sql_env.agents.rollouts import training_options  # A reward function needs no OpenEnv.

    info = row.get("extra_info") or {}
    task_id = row.get("task_id") or info.get("task_id")
    if not task_id:
        raise UsageError(f"A row has no task_id: {_MAKE_ROWS}")
    exported = exported_options(info, f"The row of {task_id}")
    options = training_options({**exported, **configured, "task_id": str(task_id)})
    if most_turns is not None:
        steps = options.get("max_steps", most_turns)
        # Reset explains a `max_steps` that is not a number.
        options["max_steps"] = min(steps, most_turns) if isinstance(steps, int) else steps
    return options


def steps_within(most_turns: int | None, first: "SQLObservation") -> int:
    """Find the `max_steps` with which a whole episode fits in a trainer's limit on replies.

    A dialogue has that many steps for each question, which only its first observation tells.
    """
    if most_turns is None:
        return first.steps_left
    if most_turns < first.turn_count:
        raise UsageError(
            f"{first.task_id} asks {first.turn_count} questions, but the trainer's limit on turns "
            f"is {most_turns}. Raise it to at least {first.turn_count}"
        )
    return min(first.steps_left, most_turns // first.turn_count)


def with_template_variables(
    tokenizer: Any, variables: Mapping[str, Any] | None, url: str | None
) -> Any:
    """Return a tokenizer whose template first sets `variables`, such as `enable_thinking`.

    The given one is not changed. A processor, which a model that also takes images has, gives
    its tokenizer with the processor's template.
    """
    if hasattr(tokenizer, "tokenizer"):
        processor, tokenizer = tokenizer, tokenizer.tokenizer
        if isinstance(template := processor.chat_template, dict):
            template = template.get("default")
        if template and template != tokenizer.chat_template:
            tokenizer = _with_template(tokenizer, template)
    if not variables:
        return tokenizer
    settings = "".join(_setting(tokenizer, name, value) for name, value in variables.items())
    if url is not None:
        raise UsageError(
            f"A server writes the transcript with its own template, so {', '.join(variables)} "
            "would be ignored. Play in process, or begin the chat template of both the server "
            f"and the model with {settings.strip()}"
        )
    return _with_template(tokenizer, settings + tokenizer.get_chat_template())


def _setting(tokenizer: Any, name: str, value: Any) -> str:
    if not name.isidentifier() or name in signature(tokenizer.apply_chat_template).parameters:
        raise UsageError(f"{name!r} is not a variable that a chat template can be given here")
    try:
        plain = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise UsageError(f"The template variable {name} must be plain data: {value!r}") from None
    return f"{{% set {name} = {plain!r} %}}\n"  # Jinja reads Python's spelling of plain data.


@lru_cache(maxsize=8)
def _with_template(tokenizer: Any, template: str) -> Any:
    """Copy a tokenizer once, since each copy has its template compiled and vocabulary hashed."""
    tokenizer = copy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def trainable_tasks(target: Target, wanted: TaskFilter) -> "list[ListedTask] | FitTasks":
    """List the matching tasks that a random draw may give, and warn of the others.

    Of a large split, no task is checked until it is asked for.
    """
    split, difficulty, db_id, _ = wanted
    if not (count := target.count(wanted)):
        target.tasks(split, difficulty, 1)  # It raises if the database is not the cause.
        raise NotFoundError(f"No {difficulty or 'usable'} task in {split} is on {db_id!r}")
    if count > MOST_CHECKED_AHEAD:
        return FitTasks(target, wanted, count)
    if not (kept := target.drawn_tasks(wanted, 0, count)):
        raise NotFoundError(
            f"No matching task in {split} has a sound gold query. `sql-env data check` says why"
        )
    if left_out := count - len(kept):
        logger.warning("Left out %d of %d tasks for an unsound gold query", left_out, count)
    return kept


@dataclass(frozen=True)
class FitTasks:
    """The matching tasks, in which one that a draw would pass over gives way to the next."""

    target: Target
    wanted: TaskFilter
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> ListedTask:
        for ahead in range(min(self.count, _MOST_UNFIT_IN_A_ROW)):
            position = (index + ahead) % self.count
            if fit := self.target.drawn_tasks(self.wanted, position, position + 1):
                return fit[0]
            _count_passed_over(self.wanted, position)
        raise NotFoundError(
            f"{ahead + 1:,} matching tasks in a row in {self.wanted.split} have an unsound gold "
            "query. `sql-env data check` says why"
        )


def is_unchecked(extra_info: object) -> bool:
    """Tell whether a row is from an export that was too large to check its tasks."""
    return isinstance(extra_info, Mapping) and bool(extra_info.get("unchecked"))


def fit_task_id(target: Target, task_id: str, extra_info: Any, engine: EngineName | None) -> str:
    """Check a row's task if its export did not, and return the id of the task to play."""
    if not is_unchecked(extra_info):
        return task_id
    [split], unchecked = splits_of([task_id]), extra_info["unchecked"]
    wanted = TaskFilter(split, unchecked["difficulty"] or None, unchecked["db_id"] or None, engine)
    return FitTasks(target, wanted, target.count(wanted))[target.count(wanted, task_id)].task_id


def _count_passed_over(wanted: TaskFilter, position: int) -> None:
    """Count each task once, and warn whenever the count has doubled."""
    if (wanted, position) not in _passed_over:
        _passed_over.add((wanted, position))
        if (count := len(_passed_over)).bit_count() == 1:
            logger.warning("Tasks skipped so far for an unsound gold query: %d", count)
