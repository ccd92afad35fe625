"""Training with TRL's `GRPOTrainer`, through either of its hooks. See docs/training.md."""

import os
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
from sql_env.agents.runs.recorder import TrainingRecorder, answer_action
from sql_env.agents.runs.records import EpisodeRecord
from sql_env.agents.targets import BlockingConnection, ListedTask, TaskFilter, target_for
from sql_env.errors import UsageError
from sql_env.integrations.settings import (
    FitTasks,
    run_to_record,
    trainable_tasks,
    with_template_variables,
)
from sql_env.integrations.trl_log import is_evaluating, log_batch, step_of, trainer_of
from sql_env.integrations.trl_sampling import longest_transcript, sampler
from sql_env.models import SQLAction, SQLObservation
from sql_env.server.actions.reading import as_reply, typed_text
from sql_env.server.actions.table import ACTIONS, BASIC_ACTIONS, Action, Command, declarations
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.episode.resources import Paths
from sql_env.server.episode.styles import for_tool_users
from sql_env.vocabulary import ActionType, EngineName, Miss, TaskKind

if TYPE_CHECKING:
    from datasets import Dataset
    from trl import GRPOTrainer

__all__ = ["SQLToolEnv", "episode_reward", "log_episodes", "make_rollout_func", "task_dataset"]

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
    docstring. Your own reward functions get the instances as `environments`, and may read each
    one's `correct`, `miss` and `difficulty`.

    Args:
        url: The server to play on. By default episodes are played in this process.
        api_key: That server's key.
        data: In process, Spider or BIRD folders, or task files.
        record: A run file, to which each episode is appended.
        **options: Reset options for every episode. `mode` is "exam" unless given.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        api_key: str | None = None,
        data: Paths | None = None,
        record: str | os.PathLike[str] | None = None,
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
        self._tools = declarations(engine.name, bool(options.get("search")))
        self._run = run_to_record(record)
        self._recorder: TrainingRecorder | None = None
        self._is_recorded = False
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
        prompt = f"{instructions}{more}\n\n{self._see(observation)}"
        shown = {"messages": [{"role": "user", "content": prompt}], "tools": self._tools}
        first = observation.model_copy(update=shown)
        self._recorder = TrainingRecorder(first, self._options | {"style": "tools"})
        self._is_recorded = False
        return prompt

    @property
    def correct(self) -> bool:
        """Whether every question has been answered rightly."""
        return self._recorder is not None and self._recorder.record().outcome == "correct"

    @property
    def miss(self) -> Miss | None:
        """Why an answer that ran is wrong."""
        return self._recorder.record().miss if self._recorder else None

    @property
    def difficulty(self) -> str:
        """The task's difficulty."""
        return self._recorder.progress.first.difficulty if self._recorder else ""

    def get_reward(self) -> float:
        """Return the episode's score. In an exam it is 0 until the model answers."""
        self._finish(trainer=None)
        return self._score

    def _finish(self, trainer: Any) -> EpisodeRecord | None:
        """Grade and record the episode. In TRL it also ends when the model calls no tool."""
        if self._fault is not None:
            raise self._fault
        if self._recorder is None:
            return None
        if self._options.get("unanswered") == "last_query" and not self._done:
            observation = self._connection.step(answer_action(""))
            self._recorder.add_submission(observation)
            self._see(observation)
            self._done = True
        episode = self._recorder.record()
        if self._run and not self._is_recorded and not is_evaluating(trainer):
            self._run.append([episode], step_of(trainer))
        self._is_recorded = True
        return episode

    def _act(self, action_type: ActionType, text: Any) -> str:
        # TRL goes on for as long as the model calls tools.
        if self._done or self._recorder is None:
            return _OVER
        try:
            action = SQLAction(
                action_type=action_type, action_description=typed_text(action_type, text)
            )
        except ValidationError as error:
            return f"Error: {error.errors()[0]['msg']}."
        try:
            observation = self._connection.step(action)
        except Exception as error:
            # TRL shows the model a tool's exception and goes on, which would score it as 0.
            self._done, self._fault = True, error
            raise
        result = self._see(observation)
        shown = observation.model_copy(update={"messages": [{"role": "tool", "content": result}]})
        self._recorder.add_step(as_reply(Command(action_type, text), "tools"), shown)
        return result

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
    *,
    generate: Generate | AsyncGenerate | None = None,
    record: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Callable[[list[Any], "GRPOTrainer"], _Columns]:
    """Make a token-exact `rollout_func`. Use it with `task_dataset` and `episode_reward`.

    Args:
        generate: Replaces sampling as the config says: from vLLM under `use_vllm`, and else
            from the trainer's model. There `max_completion_length` bounds each reply.
        record: A run file, to which each episode of training is appended.
        **options: Those of `rollout`: `url`, `api_key`, `data`, `system_prompt`, `styles` and
            the reset options. Unless given, `max_tokens` is what the model's context allows.
    """

    def rollout_func(prompts: list[Any], trainer: "GRPOTrainer") -> _Columns:
        if trainer.tools:
            raise UsageError(
                "With tools or an environment_factory, TRL drops a rollout_func's mask and would "
                "train on the environment's turns. Use one hook or the other"
            )
        run = None if is_evaluating(trainer) else run_to_record(record, trainer.model)
        task_ids = [_task_id(prompt) for prompt in prompts]
        tokenizer = with_template_variables(
            trainer.processing_class, trainer.chat_template_kwargs, options.get("url")
        )
        limit: dict[str, Any] = {"max_tokens": longest_transcript(trainer)}
        with sampler(trainer, tokenizer, generate) as sample:
            played = rollout(sample, tokenizer, task_ids, return_tensors=None, **limit | options)
        if run:
            run.append(played.records, step_of(trainer))
        columns = _columns(played)
        if trainer.mask_truncated_completions:
            _mask_truncated(columns, {*trainer.eos_token_ids, tokenizer.pad_token_id})
        return columns

    return rollout_func


def episode_reward(final_score: Sequence[float] | None = None, **arguments: Any) -> list[float]:
    """Give each episode its final score. This is the reward function for `make_rollout_func`."""
    if final_score is None:
        raise UsageError("episode_reward needs rollout_func=make_rollout_func(...) on the trainer")
    log_episodes(**arguments)
    return list(final_score)


def log_episodes(**arguments: Any) -> list[float]:
    """Put a batch's episodes in TRL's log. This is a reward function that gives each 0.

    TRL lets only a reward function add to its log. So list this one in `reward_funcs` with
    `SQLToolEnv`, or with `make_rollout_func` if you leave out `episode_reward`.
    """
    episodes = arguments.get("episode_record")
    if episodes is None:
        episodes = [
            each._finish(trainer_of(arguments)) if isinstance(each, SQLToolEnv) else None
            for each in arguments.get("environments", ())
        ]
    elif prompts := arguments.get("prompts"):
        # TRL logs this very list, in which the dataset's prompts are blank.
        prompts[:] = [list(episode.prompt) for episode in episodes]
    if episodes:
        log_batch(episodes, arguments)
    return [0.0] * len(arguments.get("completions", episodes))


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
        "correct": [episode.outcome == "correct" for episode in played.records],
        "miss": [episode.miss for episode in played.records],
        "difficulty": [episode.difficulty for episode in played.records],
        "episode_record": list(played.records),
    }


def _mask_truncated(columns: _Columns, end_ids: set[int]) -> None:
    """Take an episode out of the loss if any reply was cut short. TRL checks only the last."""
    for ids, mask in zip(columns["completion_ids"], columns["env_mask"], strict=True):
        reply_ends = [n for n, pair in enumerate(pairwise([*mask, 0])) if pair == (1, 0)]
        if any(ids[n] not in end_ids for n in reply_ends):
            mask[:] = [0] * len(mask)
