"""Tasks for a trainer: rows of Parquet with no gold, and demonstrations built from golds."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sql_env.errors import UsageError
from sql_env.options import ResetOptions
from sql_env.server.actions.reading import as_reply, with_tool_calls
from sql_env.server.actions.table import Command
from sql_env.server.engines.syntax import parse, tables_read
from sql_env.server.episode.resources import Paths, Resources, load_resources, settings_for
from sql_env.server.episode.schemas import show_schema
from sql_env.server.grading.hidden.writes import ParsedWrite
from sql_env.server.kinds import kind_of
from sql_env.server.sql_environment import SQLEnvironment
from sql_env.server.tasks.records import NEEDS_EXTRA, has_pyarrow
from sql_env.server.tasks.task import Task

NAME = "sql_env"
"""What the trainers' registries call our environment, agent loop and reward."""

_GROUP_ROWS = 2000


FORMAT_VERSION = 1

_OVERVIEW = Command("describe", "")


def require_pyarrow() -> None:
    if not has_pyarrow():
        raise UsageError(NEEDS_EXTRA)


def trainer_rows(
    resources: Resources,
    tasks: Iterable[Task],
    options: Mapping[str, Any],
    unchecked: Mapping[str, str] | None = None,
) -> Iterator[dict[str, object]]:
    """Yield a row for each task, with the messages that a reset with these options opens with.

    If the tasks are `unchecked`, that holds the filters from which a trainer replaces an unfit one.
    """
    environment = SQLEnvironment.for_server(resources)
    # Parquet has no column for an object with no fields, or for one whose fields vary.
    options_text = json.dumps(options, sort_keys=True)
    for index, task in enumerate(tasks):
        yield {
            "data_source": NAME,
            "env_class": NAME,
            "agent_name": NAME,
            "prompt": environment.opening_messages(task, {"mode": "exam", **options}),
            "reward_model": {"style": "rule", "ground_truth": task.id},
            "reward_spec": {"method": "rule", "ground_truth": task.id},
            "task_id": task.id,
            "extra_info": {
                "index": index,
                "task_id": task.id,
                "split": task.split,
                "db_id": task.database.name,
                "difficulty": task.difficulty,
                "options": options_text,
                **({"unchecked": unchecked} if unchecked else {}),
            },
        }


def write_parquet(path: Path, rows: Iterator[dict[str, object]]) -> None:
    """Write the rows a group at a time."""
    from pyarrow import Table
    from pyarrow.parquet import ParquetWriter

    group = Table.from_pylist(list(islice(rows, _GROUP_ROWS)))
    with path.open("wb") as file, ParquetWriter(file, group.schema) as writer:
        while len(group):
            writer.write_table(group)
            group = Table.from_pylist(list(islice(rows, _GROUP_ROWS)), group.schema)


@dataclass(frozen=True, slots=True)
class Demo:
    """One task, played to full marks."""

    task_id: str
    messages: list[dict[str, Any]]
    """The conversation, up to the assistant's last answer."""
    tools: list[dict[str, Any]] | None = None
    """The declarations of the `tools` style, whose calls are in `tool_calls` for any template."""


class Demonstrator:
    """Plays tasks in exam mode, so that each prompt and result is the environment's own."""

    def __init__(
        self,
        data: Paths | None,
        system_prompt: str | None,
        options: ResetOptions,
        styles: Paths | None = None,
    ) -> None:
        resources = load_resources(settings_for(data, styles))
        self._resources = resources
        self.catalogue, self._prepared = resources.catalogue, resources.prepared
        self._environment = SQLEnvironment(
            system_prompt, data=data, styles=styles, return_tensors=None
        )
        self._options = options

    def play(self, task: Task) -> Demo | None:
        """Demonstrate a task, unless a draw would leave it out or it misses full marks."""
        task = self._resources.on_engine(task, self._options.engine, self._options.now)
        if not kind_of(self._prepared, task).can_be_drawn():
            return None
        options = self._options.model_dump(exclude_unset=True, exclude={"mode"})
        observation = self._environment.reset(task_id=task.id, mode="exam", view="text", **options)
        shown = show_schema(self._prepared.open(task.database), task, self._options)
        hides_columns = self._options.schema == "tables" or shown.is_wide
        played: list[Command] = []
        for turn in task.turns():
            spare, gold = observation.steps_left - 1, turn.gold.strip()
            looks = self._looks(turn, spare, played) if hides_columns else []
            # As text, each reply is parsed just as it will be when the model writes it.
            for command in [*[*looks, Command("query", gold)][:spare], Command("answer", gold)]:
                observation = self._environment.step(as_reply(command, observation.reply_style))
                played.append(command)
                if observation.error:
                    return None
            if not observation.correct:
                return None
        messages = with_tool_calls(observation.messages, json_text=False)
        return Demo(task.id, messages[:-1], observation.tools)

    def _looks(self, turn: Task, spare: int, played: list[Command]) -> list[Command]:
        """Look up what the prompt hides and no earlier turn showed, as far as the steps allow."""
        if _OVERVIEW in played:
            return []
        looks = [Command("describe", table) for table in self._tables_named(turn)]
        looks = [look for look in looks if look not in played]
        return [_OVERVIEW] if len(looks) > spare else looks

    def _tables_named(self, turn: Task) -> list[str]:
        """List the tables that the gold names, or every table if it cannot be parsed."""
        tables, engine = self._prepared.open(turn.database).tables, turn.database.engine
        if turn.kind == "write":
            named = ParsedWrite(turn.gold, engine, tables).tables_named() or None
        else:
            tree = parse(turn.gold, engine)
            named = None if tree is None else tables_read(tree)
        return [table for table in tables if named is None or table.lower() in named]
