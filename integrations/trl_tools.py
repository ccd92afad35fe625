"""The actions as tools, for TRL's `environment_factory`."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from pydantic import ValidationError

from sql_env.agents.blocking_connection import BlockingConnection
from sql_env.agents.connect import Target
from sql_env.errors import UsageError
from sql_env.models import SQLAction, SQLObservation
from sql_env.server.actions.table import BASIC_ACTIONS, Action
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.episode.resources import Paths
from sql_env.vocabulary import ActionType, TaskKind

# The environment's own system prompt teaches the text commands, which are not the way here.
_INSTRUCTIONS = (
    "Answer the question by writing SQL for a {engine} database. Explore it with the "
    "tools if you need to, and end by calling `answer`. Your query must hold for any data with "
    "this schema."
)
# TRL reads the tools' descriptions once for all tasks, so the prompt says what differs.
_MORE_INSTRUCTIONS: dict[TaskKind, str] = {
    "write": " This task changes the data, so `query` and `answer` take statements that write.",
    "dialogue": " This task asks several questions: until the last, `answer` brings the next one.",
}
_OVER = "The episode is over. Call no more tools."


class SQLToolEnv:
    """Pass this class, or a `functools.partial` of it, as `environment_factory`.

    TRL makes a tool of every public method but `reset` and `get_reward`, and shows the model its
    docstring.

    Args:
        url: The server to play on. By default episodes are played in this process.
        api_key: That server's key.
        data: In process, Spider or BIRD folders, or task files.
        **options: Reset options for every episode. `mode` is "exam" unless given.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        api_key: str | None = None,
        data: Paths | None = None,
        **options: Any,
    ) -> None:
        if options.get("style") not in (None, "commands", "tools") or options.get("format_penalty"):
            raise UsageError(
                "Here TRL words the tools and reads the calls, so a style or a format_penalty "
                "would be ignored. Use make_rollout_func for those"
            )
        self._options = {"mode": "exam", **options, "view": "text"}
        engine = ENGINES.get(options.get("engine", ""), DEFAULT_ENGINE)
        if engine is not DEFAULT_ENGINE:
            for name, action in BASIC_ACTIONS.items():  # Their docstrings name the dialect.
                if getattr(type(self), name) is getattr(SQLToolEnv, name):
                    setattr(self, name, MethodType(_as_method(action, engine), self))
        self._done = True
        self._score = 0.0
        self._fault: Exception | None = None
        # TRL never closes an environment, and would make a tool of a `close`.
        self._connection = BlockingConnection(Target(url, api_key, data))

    def reset(self, task_id: str | None = None, **_: Any) -> str:
        """Start the task of a dataset's row, and return the text of its prompt."""
        if task_id is None:
            raise UsageError("A row has no task_id: make the trainer's dataset with task_dataset")
        observation = self._connection.reset(**self._options, task_id=task_id)
        self._score, self._fault = 0.0, None
        more = _MORE_INSTRUCTIONS.get(observation.kind, "")
        instructions = _INSTRUCTIONS.format(engine=ENGINES[observation.engine].name)
        return f"{instructions}{more}\n\n{self._see(observation)}"

    def get_reward(self) -> float:
        """The episode's score. In an exam it is 0 until the model answers."""
        if self._fault is not None:
            raise self._fault
        return self._score

    def _act(self, action_type: ActionType, text: Any) -> str:
        if self._done:  # TRL goes on for as long as the model calls tools.
            return _OVER
        try:
            action = SQLAction(action_type=action_type, action_description=text)
        except ValidationError as error:
            return f"Error: {error.errors()[0]['msg']}."
        try:
            return self._see(self._connection.step(action))
        except Exception as error:
            # TRL shows the model a tool's exception and goes on, which would score it as 0.
            self._done, self._fault = True, error
            raise

    def _see(self, observation: SQLObservation) -> str:
        self._done = observation.done
        self._score = observation.final_score or self._score + (observation.reward or 0.0)
        last = observation.messages[-1]
        return last["content"] if last["role"] != "assistant" else _OVER


def _as_method(action: Action, engine: Engine) -> Callable[..., str]:
    """TRL learns a tool from a method's name, signature and docstring, so each is set here."""

    def method(self: SQLToolEnv, text: str) -> str:
        return self._act(action.name, text)

    summary, argument = action.tool.summary, action.tool.argument.format(engine=engine.name)
    method.__name__, method.__qualname__ = action.name, f"SQLToolEnv.{action.name}"
    method.__doc__ = f"{summary}\n\nArgs:\n    {action.parameter}: {argument}"
    method.__code__ = method.__code__.replace(co_varnames=("self", action.parameter))
    method.__annotations__ = {action.parameter: str, "return": str}
    method.__defaults__ = ("",) if action.optional else None
    return method


for _action in BASIC_ACTIONS.values():
    setattr(SQLToolEnv, _action.name, _as_method(_action, DEFAULT_ENGINE))
