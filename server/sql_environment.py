"""The environment: reset, step and state."""

import uuid
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from typing import Any, Self

from sql_env.errors import UsageError, validated
from sql_env.models import Message, ReturnTensors, SQLAction, SQLObservation, SQLState, converter
from sql_env.options import ResetOptions
from sql_env.server import blocking
from sql_env.server.actions.messages import ChatMessage
from sql_env.server.engines.registry import installed_versions
from sql_env.server.episode.conversation import Conversation, Move
from sql_env.server.episode.draw import MOST_LISTED_BY_A_SERVER, TaskApi, choose_task
from sql_env.server.episode.perform import Performer, mistake
from sql_env.server.episode.resources import Paths, Resources, load_resources, settings_for
from sql_env.server.episode.rubric import SQLRubric
from sql_env.server.episode.schemas import show_schema
from sql_env.server.episode.state import Episode, SeenData, messages_of
from sql_env.server.episode.steps import RecordedStep, observation_of, record, state_of
from sql_env.server.files import without_surrogates
from sql_env.server.kinds import Question, kind_of
from sql_env.server.tasks.task import Task
from sql_env.startup import openenv_in_part

with openenv_in_part():
    from openenv.core.env_server.interfaces import Environment
    from openenv.core.env_server.types import EnvironmentMetadata


class SQLMetadata(EnvironmentMetadata):
    """What `/metadata` gives. `engines` has the version of each engine that can run here."""

    tokenizer_id: str
    engines: dict[str, str]
    usual_engines: list[str]
    """The engines on which an episode runs if its reset names none."""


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

    episode: Episode | None
    """All that changes. A server stores it between HTTP calls, and gives it to a new instance."""

    def __init__(
        self,
        system_prompt: str | None = None,
        tokenizer: object = None,
        data: Paths | None = None,
        *,
        styles: Paths | None = None,
        return_tensors: ReturnTensors = "auto",
    ) -> None:
        resources = load_resources(settings_for(data, styles), tokenizer)
        self._set_up(resources, system_prompt, return_tensors)
        self.rubric = SQLRubric()

    @classmethod
    def for_server(cls, resources: Resources) -> Self:
        """Make an environment for one client of a server. It returns lists, and has no rubric."""
        environment = cls.__new__(cls)
        environment._set_up(resources, system_prompt=None, return_tensors=None)
        environment._most_listed = MOST_LISTED_BY_A_SERVER
        return environment

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, **options: Any
    ) -> SQLObservation:
        """Start an episode. The options are those of `ResetOptions`."""
        resources = self._resources
        chosen = self._checked_options({"seed": seed, "episode_id": episode_id, **options})
        task = choose_task(resources.catalogue, resources.prepared, chosen)
        episode = self._begin(task, chosen)
        observation = observation_of(resources, episode, task, self._convert)
        self.episode = episode
        return observation

    def step(
        self, action: SQLAction | str, timeout_s: float | None = None, **_: Any
    ) -> SQLObservation:
        """Play one action. `timeout_s` is ignored: work is budgeted so that load cannot matter."""
        # On an event loop, server/blocking.py stops a step with an exception when it is about to
        # wait, and starts it again. So a step is played on a copy, which is kept only at the end.
        episode = self._under_way().copy()
        action = _as_action(action)
        task = episode.task(self._resources)
        asked, *to_come = kind_of(self._resources.prepared, task).turns()[episode.turn :]
        conversation = self._conversation(episode, task)

        move = conversation.read(action)
        step = self._play(episode, conversation, move, asked, to_come)
        observation = observation_of(self._resources, episode, task, self._convert, step)

        self._keep(episode, action, observation)
        return observation

    async def reset_async(
        self, seed: int | None = None, episode_id: str | None = None, **options: Any
    ) -> SQLObservation:
        """Start an episode without letting a task's preparation hold up the event loop."""
        return await blocking.call(partial(self.reset, seed, episode_id, **options))

    async def step_async(
        self, action: SQLAction | str, timeout_s: float | None = None, **_: Any
    ) -> SQLObservation:
        """Play one action without letting a long query hold up the event loop."""
        return await blocking.call(partial(self.step, action))

    @property
    def state(self) -> SQLState:
        return state_of(self.episode, self._convert)

    def message_to_action(self, message: Mapping[str, Any]) -> SQLAction:
        """Make the action that a chat message stands for, `tool_calls` and all. Nothing changes."""
        if not isinstance(message.get("role"), str):
            raise UsageError("A message needs text under 'role'")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise UsageError("A message needs text under 'content', or tool_calls")
        if message["role"] not in ("assistant", "user"):
            raise UsageError(f"The role must be 'assistant' or 'user', not {message['role']!r}")
        if episode := self.episode:
            conversation = self._conversation(episode, episode.task(self._resources))
        else:
            conversation = Conversation(self._resources.chat, self._resources.styles["commands"])
        return conversation.action_for(validated(ChatMessage, dict(message)))

    def opening_messages(self, task: Task, options: Mapping[str, Any]) -> list[Message]:
        """Write the messages with which a reset would open a task, whose gold is not checked."""
        chosen = self._checked_options(options)
        played = self._resources.on_engine(task, chosen.engine, chosen.now)
        return messages_of(self._begin(played, chosen).segments)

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

    def __copy__(self) -> Self:
        """A copy has an episode of its own, which goes on from where this one is."""
        return deepcopy(self)

    def _set_up(
        self, resources: Resources, system_prompt: str | None, return_tensors: ReturnTensors
    ) -> None:
        super().__init__()
        self._resources = resources
        _ = resources.chat  # A tokenizer at fault raises now, and not at the first reset.
        self._system_prompt = system_prompt and without_surrogates(system_prompt)
        self._convert = converter(return_tensors)
        self.episode = None

    def _checked_options(self, given: Mapping[str, Any]) -> ResetOptions:
        """Check reset's options, and fill in those that the settings and the style decide."""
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

    def _begin(self, task: Task, options: ResetOptions) -> Episode:
        """Make an episode whose transcript holds the system prompt and the first question."""
        prepared = self._resources.prepared
        seen = SeenData.of(prepared, task.database)
        database, kind = prepared.open_for(task), kind_of(prepared, task)
        can_act = self._resources.styles[options.style].base != "single_turn"
        if (turn_count := len(kind.turns())) > 1 and not can_act:
            raise UsageError(
                f"{task.id} asks {turn_count} questions in turn, but the {options.style} style "
                "takes only one reply. Choose another style or task"
            )
        schema = show_schema(database, task, options, can_act=can_act)
        episode_id = options.episode_id or uuid.uuid4().hex
        episode = Episode(episode_id, task.id, options, schema, seen, turn_count, kind.symptom())

        conversation = self._conversation(episode, task)
        opening, prompt = conversation.opening(kind, schema, options, self._system_prompt)
        episode.append(opening)
        episode.prompts.append(prompt)
        if not episode.has_room(1):
            episode.stop_reason = "max_tokens"
        return episode

    def _under_way(self) -> Episode:
        if self.episode is None:
            raise UsageError("There is no episode to step: call reset first")
        if self.episode.stop_reason:
            raise UsageError(f"The episode is over ({self.episode.stop_reason}): call reset")
        return self.episode

    def _conversation(self, episode: Episode, task: Task) -> Conversation:
        style = self._resources.styles[episode.options.style]
        return Conversation.of(self._resources.chat, style, task, episode.offers_search)

    def _play(
        self,
        episode: Episode,
        conversation: Conversation,
        move: Move,
        asked: Question,
        to_come: list[Question],
    ) -> RecordedStep:
        """Perform a move and record it. Raise DataError if the database's file has changed."""
        resources, database = self._resources, asked.task.database
        episode.seen = episode.seen.caught_up(resources.prepared, database)
        performer = Performer(resources, asked, episode)
        if move.token_error:
            outcome = mistake("unknown_token", move.token_error)
        else:
            outcome = performer.perform(move.command)
        step = record(episode, conversation, move, outcome, to_come, performer.grade)
        episode.seen.check(database)
        return step

    def _keep(self, episode: Episode, action: SQLAction, observation: SQLObservation) -> None:
        """Make a step count. The rubric's hooks see the new state, and undo it if they raise."""
        before = self.episode
        try:
            self.episode = episode
            self._apply_rubric(action, observation)
        except BaseException:
            self.episode = before
            raise


def _as_action(action: SQLAction | str) -> SQLAction:
    if isinstance(action, SQLAction):
        return action
    fields = {"action_description": action} if isinstance(action, str) else action
    return validated(SQLAction, fields)
