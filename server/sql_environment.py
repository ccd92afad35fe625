"""The environment: reset, step and state."""

import uuid
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from typing import Any, Self

from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import EnvironmentMetadata

from sql_env.errors import UsageError
from sql_env.models import (
    ResetOptions,
    ReturnTensors,
    SQLAction,
    SQLObservation,
    SQLState,
    converter,
)
from sql_env.server import blocking
from sql_env.server.chat.messages import ChatMessage
from sql_env.server.chat.transcript import UnknownTokenError
from sql_env.server.engines.registry import installed_versions
from sql_env.server.episode import prompts
from sql_env.server.episode.draw import choose_task
from sql_env.server.episode.perform import Performer, mistake
from sql_env.server.episode.resources import Paths, Resources, load_resources, settings_for
from sql_env.server.episode.schemas import show_schema
from sql_env.server.episode.state import Episode, SeenData
from sql_env.server.episode.steps import Turn, Turns, advance, observation_of, state_of
from sql_env.server.episode.task_api import MOST_LISTED_BY_A_SERVER, TaskApi
from sql_env.server.files import without_surrogates
from sql_env.server.host.failures import validated
from sql_env.server.kinds import kind_of


class SQLMetadata(EnvironmentMetadata):
    """What `/metadata` gives. `engines` has the version of each engine that can run here."""

    tokenizer_id: str
    engines: dict[str, str]
    usual_engines: list[str]
    """Those on which an episode runs if its reset names none."""


class SQLEnvironment(TaskApi, Environment[SQLAction, SQLObservation, SQLState]):
    """An agent answers a question by exploring a database.

    An agent's mistake is an observation with `error`. A caller's mistake raises UsageError and
    leaves the episode as it was, as does an interrupt. If the database's file changes, a step
    raises DataError, and a reset sees the new data. Instances share their data and caches, so make
    as many as you like, and use each from one thread at a time.

    Args:
        system_prompt: Replaces the built-in one.
        tokenizer: A Hugging Face name or folder, or a tokenizer. By default `SQL_ENV_TOKENIZER`,
            or else a built-in byte-level one.
        data: Spider or BIRD folders, or task files. By default `SQL_ENV_DATA`.
        styles: Files of templates, or folders of them. By default `SQL_ENV_STYLES`.
        return_tensors: "pt", "np", None for lists, or "auto": torch if installed, else NumPy.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(
        self,
        system_prompt: str | None = None,
        tokenizer: object = None,
        data: Paths | None = None,
        *,
        styles: Paths | None = None,
        return_tensors: ReturnTensors = "auto",
    ) -> None:
        # OpenEnv's rubrics import the OpenAI client, which a server would load for nothing.
        from sql_env.server.episode.rubric import SQLRubric

        resources = load_resources(settings_for(data, styles), tokenizer)
        self._set_up(resources, system_prompt, return_tensors)
        self.rubric = SQLRubric()

    @classmethod
    def for_server(cls, resources: Resources) -> Self:
        """An environment for one client of a server. It returns lists, and has no rubric."""
        environment = cls.__new__(cls)
        environment._set_up(resources, system_prompt=None, return_tensors=None)
        environment._most_listed = MOST_LISTED_BY_A_SERVER
        return environment

    def _set_up(
        self, resources: Resources, system_prompt: str | None, return_tensors: ReturnTensors
    ) -> None:
        super().__init__()
        self._resources = resources
        self._system_prompt = system_prompt and without_surrogates(system_prompt)
        self._convert = converter(return_tensors)
        # All that changes. A server stores it between HTTP calls, and gives it to a new instance.
        self.episode: Episode | None = None

    def __copy__(self) -> Self:
        """A copy has an episode of its own, which goes on from where this one is."""
        return deepcopy(self)

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, **options: Any
    ) -> SQLObservation:
        """Start an episode. The options are those of `ResetOptions`."""
        resources = self._resources
        chosen = self._chosen({"seed": seed, "episode_id": episode_id, **options})
        task = choose_task(resources.catalogue, resources.prepared, chosen)
        seen = SeenData.of(resources.prepared, task.database)

        style, database = resources.styles[chosen.style], resources.prepared.open_for(task)
        kind = kind_of(resources.prepared, task)
        turn_count = len(kind.turns())
        if turn_count > 1 and style.base == "single_turn":
            raise UsageError(
                f"{task.id} asks {turn_count} questions in turn, but the {chosen.style} style "
                "takes only one reply. Choose another style or task"
            )
        schema = show_schema(database, task, chosen, can_act=style.base != "single_turn")
        system, question = prompts.opening(style, kind, schema, chosen)
        system = system if self._system_prompt is None else self._system_prompt
        episode_id = chosen.episode_id or uuid.uuid4().hex
        episode = Episode(episode_id, task.id, chosen, schema, seen, turn_count, kind.symptom())
        episode.append(self._turns(episode).chat.opening(system, question))
        # A client with only tools never sees the system prompt, where a style may ask the question.
        is_in_system = "question" not in style.templates["question"].fields
        episode.prompts.append(f"{system}\n\n{question}" if is_in_system else question)
        if not episode.has_room(1):
            episode.stop_reason = "max_tokens"
        observation = observation_of(resources, episode, self._convert, appended=1)
        self.episode = episode
        return observation

    def step(
        self, action: SQLAction | str, timeout_s: float | None = None, **_: Any
    ) -> SQLObservation:
        """Play one action. `timeout_s` is ignored: work is budgeted so that load cannot matter."""
        episode = self.episode
        if episode is None:
            raise UsageError("There is no episode to step: call reset first")
        if episode.stop_reason:
            raise UsageError(f"The episode is over ({episode.stop_reason}): call reset")
        if not isinstance(action, SQLAction):
            fields = {"action_description": action} if isinstance(action, str) else action
            action = validated(SQLAction, fields)

        task = self._resources.task_of(episode)
        # Another worker may have begun this episode, on a newer file than this one has seen.
        if self._resources.prepared.version(task.database) != episode.seen.version:
            version = self._resources.prepared.refresh(task.database)
            episode.seen.check(task.database)
            episode.seen = SeenData(version)
        turns = self._turns(episode)
        asked, *to_come = kind_of(self._resources.prepared, task).turns()[episode.turn :]
        try:
            turn = turns.read(action)
        except UnknownTokenError as error:
            turn = Turn(turns.chat.reply_from_text(""))
            outcome = mistake("unknown_token", str(error))
        else:
            wide = episode.schema.is_wide
            performer = Performer(self._resources, asked, episode.options, wide=wide)
            outcome = performer.perform(turn.command)

        episode.seen.check(task.database)

        # Nothing above has changed the episode, and only an interrupt can fail below.
        before = episode.copy()
        try:
            reward, feedback = advance(episode, turns, turn, outcome, to_come)
            shown = observation_of(
                self._resources, episode, self._convert, 2, outcome, reward, feedback
            )
            self._apply_rubric(action, shown)
            return shown
        except BaseException:
            self.episode = before
            raise

    def _chosen(self, given: Mapping[str, Any]) -> ResetOptions:
        """The options that the episode is played with."""
        settings, styles = self._resources.settings, self._resources.styles
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in given.items()}
        defaults = {name: plain.get(name) or getattr(settings, name) for name in ("mode", "engine")}
        chosen = validated(ResetOptions, plain | defaults)
        if chosen.style not in styles:
            raise UsageError(f"No style {chosen.style!r}. Choose from: {', '.join(styles)}")
        if chosen.example_values and chosen.schema == "tables":
            raise UsageError("example_values needs a schema that shows columns: full or ddl")
        if styles[chosen.style].base == "single_turn":
            return chosen.model_copy(update={"max_steps": 1})
        return chosen

    def _turns(self, episode: Episode | None) -> Turns:
        resources = self._resources
        if episode is None:
            return Turns(resources.chat, resources.styles["commands"])
        style = resources.styles[episode.options.style]
        return Turns.of(resources.chat, style, resources.task_of(episode), episode.schema.is_wide)

    async def reset_async(
        self, seed: int | None = None, episode_id: str | None = None, **options: Any
    ) -> SQLObservation:
        return await blocking.call(partial(self.reset, seed, episode_id, **options))

    async def step_async(
        self, action: SQLAction | str, timeout_s: float | None = None, **_: Any
    ) -> SQLObservation:
        """As `step`, but a long query does not hold up the event loop."""
        return await blocking.call(partial(self.step, action))

    @property
    def state(self) -> SQLState:
        return state_of(self.episode, self._convert)

    def message_to_action(self, message: Mapping[str, Any]) -> SQLAction:
        """The action that a chat message stands for, `tool_calls` and all. Nothing is changed."""
        if not isinstance(message.get("role"), str):
            raise UsageError("A message needs text under 'role'")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise UsageError("A message needs text under 'content', or tool_calls")
        if message["role"] not in ("assistant", "user"):
            raise UsageError(f"The role must be 'assistant' or 'user', not {message['role']!r}")
        return self._turns(self.episode).action_for(validated(ChatMessage, dict(message)))

    def get_metadata(self) -> SQLMetadata:
        usual = self._resources.engines()
        engines = " or ".join(engine.name for engine in usual)
        return SQLMetadata(
            name="sql_env",
            description=f"Answer a question by exploring a {engines} database",
            version=version("openenv-sql-env"),
            tokenizer_id=self._resources.chat.fingerprint,
            engines=installed_versions(),
            usual_engines=[engine.dialect for engine in usual],
        )
