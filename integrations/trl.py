"""Training with TRL's `GRPOTrainer`, through either of its hooks. See docs/training.md."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy
from pydantic import ValidationError

from sql_env.agents.generation import AsyncGenerate, Generate
from sql_env.agents.rollouts import Rollouts, rollout, sampled_span
from sql_env.agents.targets import BlockingConnection, ListedTask, TaskFilter, target_for
from sql_env.errors import UsageError
from sql_env.integrations.settings import FitTasks, trainable_tasks, with_template_variables
from sql_env.integrations.trl_sampling import longest_transcript, sampler
from sql_env.models import SQLAction, SQLObservation
from sql_env.server.actions.table import ACTIONS, BASIC_ACTIONS, Action
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.episode.resources import Paths
from sql_env.server.episode.styles import for_tool_users
from sql_env.vocabulary import ActionType, EngineName, TaskKind

if TYPE_CHECKING:
    from datasets import Dataset
    from trl import GRPOTrainer

__all__ = ["SQLToolEnv", "episode_reward", "make_rollout_func", "task_dataset"]

_Columns = dict[str, list[Any]]
"""What TRL takes from a `rollout_func`: under each name, a value for each episode."""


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
        if options.get("search") and not hasattr(self, "search"):
            self.search = MethodType(_as_method(ACTIONS["search"], engine), self)
        self._done = True
        self._score = 0.0
        self._fault: Exception | None = None
        # TRL never closes an environment, and would make a tool of a `close`.
        self._connection = BlockingConnection(target_for(url, api_key, data))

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
        """Return the episode's score. In an exam it is 0 until the model answers."""
        if self._options.get("unanswered") == "last_query":
            self._act("answer", "")  # In TRL an episode also ends when the model calls no tool.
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
        return for_tool_users(last["content"]) if last["role"] != "assistant" else _OVER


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


def task_dataset(
    split: str,
    *,
    difficulty: str | None = None,
    db_id: str | None = None,
    url: str | None = None,
    api_key: str | None = None,
    data: Paths | None = None,
    engine: EngineName | None = None,
) -> "Dataset":
    """Make a split's tasks a `train_dataset` for either hook. A GRPO group shares one row.

    The columns are `prompt`, `task_id`, `db_id` and `question`; the gold query is in none. A task
    that a random draw would leave out is left out. Give the `engine` too, if the episodes name one.
    Of over 20,000 tasks, a row is made when it is read, from the first fit task at its `position`.
    """
    if find_spec("datasets") is None:
        raise UsageError("task_dataset needs `datasets`: install this package's trl extra")
    from datasets import Dataset

    target = target_for(url, api_key, data)
    tasks = trainable_tasks(target, TaskFilter(split, difficulty, db_id, engine))
    if isinstance(tasks, list):
        return Dataset.from_dict(_task_columns(tasks))
    positions = Dataset.from_dict({"position": numpy.arange(len(tasks))})
    return positions.with_transform(partial(_with_tasks, tasks))


def _with_tasks(tasks: FitTasks, rows: _Columns) -> _Columns:
    return rows | _task_columns([tasks[position] for position in rows["position"]])


def _task_columns(tasks: Sequence[ListedTask]) -> _Columns:
    # The environment writes the prompt's text. TRL shows a rollout_func nothing of a row but its
    # prompt, so the message also carries the task's id, under a key that templates ignore.
    return {
        "prompt": [[{"role": "user", "content": "", "task_id": task.task_id}] for task in tasks],
        "task_id": [task.task_id for task in tasks],
        "db_id": [task.db_id for task in tasks],
        "question": [task.question for task in tasks],
    }


def make_rollout_func(
    *, generate: Generate | AsyncGenerate | None = None, **options: Any
) -> Callable[[list[Any], "GRPOTrainer"], _Columns]:
    """Make a token-exact `rollout_func`. Use it with `task_dataset` and `episode_reward`.

    Args:
        generate: Replaces sampling as the config says: from vLLM under `use_vllm`, and else
            from the trainer's model. There `max_completion_length` bounds each reply.
        **options: Those of `rollout`: `url`, `api_key`, `data`, `system_prompt`, `styles` and
            the reset options. Unless given, `max_tokens` is what the model's context allows.
    """

    def rollout_func(prompts: list[Any], trainer: "GRPOTrainer") -> _Columns:
        if trainer.tools:
            raise UsageError(
                "With tools or an environment_factory, TRL drops a rollout_func's mask and would "
                "train on the environment's turns. Use one hook or the other"
            )
        task_ids = [_task_id(prompt) for prompt in prompts]
        tokenizer = with_template_variables(
            trainer.processing_class, trainer.chat_template_kwargs, options.get("url")
        )
        limit: dict[str, Any] = {"max_tokens": longest_transcript(trainer)}
        with sampler(trainer, tokenizer, generate) as sample:
            played = rollout(sample, tokenizer, task_ids, return_tensors=None, **limit | options)
        columns = _columns(played)
        if trainer.mask_truncated_completions:
            _mask_truncated(columns, {*trainer.eos_token_ids, tokenizer.pad_token_id})
        return columns

    return rollout_func


def episode_reward(final_score: Sequence[float] | None = None, **_: Any) -> list[float]:
    """Give each episode its final score. This is the reward function for `make_rollout_func`."""
    if final_score is None:
        raise UsageError("episode_reward needs rollout_func=make_rollout_func(...) on the trainer")
    return list(final_score)


def _task_id(prompt: Any) -> str:
    match prompt:
        case [*_, {"task_id": str(task_id)}]:
            return task_id
    raise UsageError("A prompt names no task: make the trainer's dataset with task_dataset")


def _columns(played: Rollouts) -> _Columns:
    spans = [sampled_span(observation.loss_mask) for observation in played.observations]

    def completions(rows: list[list[Any]]) -> list[list[Any]]:
        return [row[span] for row, span in zip(rows, spans, strict=True)]

    return {
        "prompt_ids": [row[: span.start] for row, span in zip(played.tokens, spans, strict=True)],
        "completion_ids": completions(played.tokens),
        "logprobs": completions(played.logprobs),
        "env_mask": completions(played.loss_mask),
        "final_score": [observation.final_score for observation in played.observations],
        "stop_reason": [observation.stop_reason for observation in played.observations],
    }


def _mask_truncated(columns: _Columns, end_ids: set[int]) -> None:
    """Take an episode out of the loss if any reply was cut short. TRL checks only the last."""
    for ids, mask in zip(columns["completion_ids"], columns["env_mask"], strict=True):
        reply_ends = [n for n, pair in enumerate(pairwise([*mask, 0])) if pair == (1, 0)]
        if any(ids[n] not in end_ids for n in reply_ends):
            mask[:] = [0] * len(mask)
