"""What `python inference.py` does. docs/evaluation.md lists the variables that it reads."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from sql_env.agents.evaluation.runner import Job, open_player
from sql_env.agents.evaluation.text_report import summary_text
from sql_env.agents.local_server import local_server
from sql_env.agents.log_lines import end_line, start_line, step_line
from sql_env.agents.policies import EndpointPolicy, HeuristicPolicy, Policy
from sql_env.agents.runs.records import EpisodeRecord, Problem, Step
from sql_env.agents.runs.summary import summarize
from sql_env.agents.targets import target_for
from sql_env.data import BUILT_IN
from sql_env.errors import DataError, ServerError, UsageError, validated
from sql_env.errors import summary as problem_of
from sql_env.models import SQLObservation
from sql_env.options import EpisodeOptions
from sql_env.server.chat.endpoint import Endpoint
from sql_env.server.tasks.catalogue import load_catalogue

RESULTS = Path("results.json")
RESULTS_VERSION = 1

_NO_MODEL = (
    "API_BASE_URL and MODEL_NAME are not set, so no model plays: this is the heuristic policy, "
    "which reads only the observations."
)


class _Variables(BaseModel, frozen=True, alias_generator=str.upper, str_strip_whitespace=True):
    task_id: str = ""
    episode_seed: int | None = Field(default=None, ge=0, lt=2**63)
    run_all_tasks: bool = False
    max_steps: int = Field(default=10, ge=1, le=1000)
    max_new_tokens: int = Field(default=1024, ge=1, le=1_000_000)
    env_url: str | None = None
    sql_env_api_key: str | None = None


def main() -> int:
    """Play the episodes. Return 0 if every one was graded, whatever it scored."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        variables = {k: v.strip() for k, v in os.environ.items() if v.strip()}
        given = validated(_Variables, variables)
        options = _options(variables, given)
        jobs, endpoint = _jobs(given), Endpoint.from_environment()
    except (UsageError, DataError) as error:
        _say(f"Error: {error}")
        return 2
    if endpoint:
        policy: Policy = EndpointPolicy(replace(endpoint, max_tokens=given.max_new_tokens))
    else:
        policy = HeuristicPolicy()
        _say(_NO_MODEL)

    log = _Log(policy.info().model, options)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        _play(jobs, given, policy, options, log)
    except KeyboardInterrupt:
        _say("Interrupted.")
    finally:
        log.abandon()

    summary = summarize(log.episodes, options, len(jobs))
    _say(summary_text(policy.info().model, summary))
    results = {
        "format": "sql-env-results",
        "version": RESULTS_VERSION,
        "policy": policy.info(),
        "options": options.model_copy(update={"hints": options.shows_hints}),
        "summary": summary,
        "episodes": log.episodes,
    }
    try:
        RESULTS.write_bytes(to_json(results, indent=2) + b"\n")
    except OSError as error:
        _say(f"Error: {RESULTS} cannot be written: {error.strerror}")
        return 1
    _say(f"Wrote {RESULTS}")
    return 0 if summary.graded == len(jobs) else 1


def _options(variables: dict[str, str], given: _Variables) -> EpisodeOptions:
    """Read each option from its variable, such as SQL_ENV_STYLE for `style`."""
    names = {f"SQL_ENV_{name.upper()}": name for name in EpisodeOptions.model_fields}
    values = {name: variables[key] for key, name in names.items() if key in variables}
    defaults = {"mode": "practice", "max_steps": given.max_steps}
    try:
        return EpisodeOptions.model_validate(defaults | values, strict=False)
    except ValidationError as error:
        problems = [{**p, "loc": [f"SQL_ENV_{p['loc'][0]}".upper()]} for p in error.errors()]
        raise UsageError(problem_of(problems)) from None


def _interrupt(*_: object) -> None:
    """End as on Ctrl-C, so that the server is stopped too. A second signal is ignored."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _jobs(given: _Variables) -> list[Job]:
    named = [name.strip() for name in given.task_id.split(",") if name.strip()]
    seed = given.episode_seed
    if given.run_all_tasks:
        if named:
            raise UsageError("Set TASK_ID or RUN_ALL_TASKS, not both")
        splits = load_catalogue().splits
        return [Job(task.id) for split in BUILT_IN for task in splits[split]]
    if named:
        return [Job(name, seed=seed) for name in named]
    if seed is not None:
        return [Job(None, seed=seed)]
    return [Job(f"ecommerce/{number}") for number in range(1, 9)]


def _play(
    jobs: list[Job], given: _Variables, policy: Policy, options: EpisodeOptions, log: "_Log"
) -> None:
    async def play_each(url: str) -> None:
        target = target_for(url, given.sql_env_api_key)
        async with open_player(target, policy, options) as play:
            for job in jobs:
                log.end(await play(job, log.watch))

    with ExitStack() as stack:
        try:
            url = given.env_url or stack.enter_context(local_server("sql_env.server.app"))
        except ServerError as error:
            failure = Problem(kind="environment", message=str(error))
            for job in jobs:
                log.end(EpisodeRecord(task_id=job.name, failure=failure))
        else:
            asyncio.run(play_each(url))


class _Log:
    """Writes stdout, where every episode has its [START] and its [END], however it went."""

    def __init__(self, model: str, options: EpisodeOptions) -> None:
        self._model = model
        self._rule = options.verifier
        self._task_id: str | None = None
        self._steps: list[Step] = []
        self.episodes: list[EpisodeRecord] = []

    def watch(self, observation: SQLObservation, step: Step | None) -> None:
        if step is None:
            self._start(observation.task_id)
            return
        self._steps.append(step)
        error = step.error.message if step.error else None
        line = step_line(len(self._steps), step.reply, step.reward, observation.done, error)
        print(line, flush=True)

    def end(self, episode: EpisodeRecord) -> None:
        if self._task_id is None:
            self._start(episode.task_id)
        rewards = [step.reward for step in episode.steps]
        print(end_line(episode.is_correct(self._rule), sum(rewards), rewards), flush=True)
        self._task_id, self._steps = None, []
        self.episodes.append(episode)
        if episode.failure:
            _say(f"Error: {episode.task_id} was not graded: {episode.failure.message}")

    def abandon(self) -> None:
        """End the episode that is under way, if one is."""
        if self._task_id is not None:
            failure = Problem(kind="interrupted", message="The script was stopped")
            self.end(
                EpisodeRecord(task_id=self._task_id, steps=tuple(self._steps), failure=failure)
            )

    def _start(self, task_id: str) -> None:
        self._task_id = task_id
        print(start_line(task_id, "sql_env", self._model), flush=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
