"""`sql-env eval`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sql_env.cli import options
from sql_env.cli.options import MaxNewTokens, Retries, Timeout, episode_options
from sql_env.cli.terminal import progress_bar
from sql_env.errors import UsageError
from sql_env.vocabulary import PolicyKind

if TYPE_CHECKING:
    from sql_env.agents.policies import Policy

_SET_ELSEWHERE = {
    "model": "use --model",
    "temperature": "use --temperature",
    "top_p": "use --top-p",
    "seed": "use --seed",
    "max_tokens": "use --max-new-tokens",
    "max_completion_tokens": "use --max-new-tokens",
    "n": "use --samples",
    "tools": "use --style tools",
    "messages": "they are the episode's",
    "stream": "replies are read whole",
}


@dataclass(frozen=True, slots=True)
class _PolicyFlags:
    """The flags that choose and set up the policy, as they were given."""

    kind: PolicyKind
    model: str | None
    base_url: str | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    extra_body: str | None
    max_new_tokens: int
    timeout: float
    retries: int

    def policy(self, samples: int) -> "Policy":
        from sql_env.agents.policies import HeuristicPolicy

        for name in ("temperature", "top_p"):
            if math.isnan(getattr(self, name) or 0):
                raise UsageError(f"{_flag(name)} must be a number")
        default = 0.0 if samples == 1 else 1.0
        temperature = default if self.temperature is None else self.temperature
        if self.kind == "endpoint":
            return self._served(temperature)
        if self.base_url:
            raise UsageError("--base-url needs --policy endpoint")
        if self.kind == "transformers":
            return self._local(temperature)
        for name in ("model", "top_p", "seed", "extra_body"):
            if getattr(self, name) not in (None, ""):
                raise UsageError(f"{_flag(name)} needs --policy endpoint or --policy transformers")
        return HeuristicPolicy()

    def _served(self, temperature: float) -> "Policy":
        from sql_env.agents.policies import EndpointPolicy
        from sql_env.server.chat.endpoint import Endpoint

        endpoint = Endpoint.from_environment(self.base_url, self.model)
        if endpoint is None:
            raise UsageError("Give --base-url and --model, or set API_BASE_URL and MODEL_NAME")
        endpoint = replace(
            endpoint,
            temperature=temperature,
            default_temperature=temperature if self.temperature is None else None,
            top_p=self.top_p,
            extra_body=self._fields(),
            max_tokens=self.max_new_tokens,
            timeout_s=self.timeout,
            retries=self.retries,
        )
        return EndpointPolicy(endpoint, self.seed)

    def _local(self, temperature: float) -> "Policy":
        from sql_env.agents.policies import TransformersPolicy

        if not self.model:
            raise UsageError("--policy transformers needs --model: a Hugging Face name or folder")
        fields = self._fields()
        variables = fields.pop("chat_template_kwargs", {})
        if fields or not isinstance(variables, dict):
            raise UsageError(
                'A local model takes only --extra-body {"chat_template_kwargs": {...}}'
            )
        return TransformersPolicy(
            self.model, temperature, self.max_new_tokens, self.top_p, self.seed, variables
        )

    def _fields(self) -> dict[str, Any]:
        from pydantic_core import from_json

        try:
            fields = from_json((self.extra_body or "{}").encode(), allow_inf_nan=False)
        except ValueError as error:
            raise UsageError(f"--extra-body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise UsageError('--extra-body must be a JSON object, such as {"top_k": 20}')
        for name, advice in _SET_ELSEWHERE.items():
            if name in fields:
                raise UsageError(f"--extra-body cannot set {name}: {advice}")
        return fields


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def evaluate(
    context: typer.Context,
    split: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="The split to play. May be repeated. Default: ecommerce."
        ),
    ] = None,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="The run file to write. If it exists, its answers are graded again and the "
            "run resumes.",
        ),
    ] = Path("run.jsonl"),
    policy: Annotated[
        PolicyKind,
        typer.Option(
            help="Who plays: a baseline with no model (heuristic), a model behind an "
            "OpenAI-compatible API (endpoint), or a local model (transformers)."
        ),
    ] = "heuristic",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The endpoint's model (default: MODEL_NAME), or a Hugging Face name or folder.",
        ),
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The OpenAI-compatible endpoint. Default: API_BASE_URL."),
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=100,
            metavar="T",
            help="The sampling temperature. Default: 0, or 1 with --samples.",
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="The top-p of nucleus sampling."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**63 - 1, metavar="N", help="Seeds the model's sampling."),
    ] = None,
    extra_body: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help='More fields for each request, such as {"chat_template_kwargs": {...}}.',
        ),
    ] = None,
    max_new_tokens: MaxNewTokens = 1024,
    timeout: Timeout = 120,
    retries: Retries = 4,
    samples: Annotated[
        int,
        typer.Option(
            min=1,
            max=10_000,
            metavar="K",
            help="Play each task K times, for pass@k and majority voting.",
        ),
    ] = 1,
    task: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="Play only these tasks. Separate ids by commas, or repeat this."
        ),
    ] = None,
    tasks_from: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Play only the tasks in this file, which has one id per line. May be repeated.",
        ),
    ] = None,
    difficulty: options.DifficultyOption = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Play only the first N tasks of each split."),
    ] = None,
    data: options.DataOption = None,
    url: options.UrlOption = None,
    concurrency: Annotated[
        int,
        typer.Option(min=1, max=100_000, metavar="N", help="How many episodes to play at once."),
    ] = 8,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help='Spread episodes over the Ray cluster at this address. "local" starts one on '
            "this machine.",
        ),
    ] = None,
    as_json: options.JsonOption = False,
    force: Annotated[
        bool, typer.Option("--force", help="Discard the run in --out, and start again.")
    ] = False,
) -> None:
    """Run a policy on a split, and report its accuracy.

    Every episode is saved in a run file, which `sql-env report` turns into a page. The default
    policy needs no model. For a served model, add --policy endpoint, --base-url and --model, and
    put its key, if any, in OPENAI_API_KEY or HF_TOKEN.

    \b
    Example:
      sql-env eval --split ecommerce --limit 10 --out run.jsonl
    """
    import asyncio
    from functools import partial

    from pydantic_core import to_json

    from sql_env.agents.evaluation.run import (
        check_options,
        digest_of,
        jobs_left,
        named_ids,
        play_run,
        regrade,
        regrading_text,
    )
    from sql_env.agents.evaluation.runner import open_player
    from sql_env.agents.evaluation.text_report import summary_text
    from sql_env.agents.policies import HeuristicPolicy
    from sql_env.agents.runs.records import RunConfig
    from sql_env.agents.runs.run_file import open_run
    from sql_env.agents.targets import splits_of
    from sql_env.integrations.ray_eval import open_ray_players

    agent = _PolicyFlags(
        policy,
        model,
        base_url,
        temperature,
        top_p,
        seed,
        extra_body,
        max_new_tokens,
        timeout,
        retries,
    ).policy(samples)
    shared, styles = episode_options(context)
    target = options.target_of(url, data, styles)
    splits = list(dict.fromkeys(split or ["ecommerce"]))
    if task or tasks_from:
        if difficulty:
            raise UsageError("Give task ids or --difficulty, not both")
        tasks = target.named_tasks(named_ids(task or [], tasks_from or [], splits))[:limit]
        splits = splits_of(one.task_id for one in tasks)
    else:
        tasks = [one for name in splits for one in target.tasks(name, difficulty, limit)]
    asyncio.run(check_options(target, shared, tasks))
    config = RunConfig(
        split=", ".join(splits),
        difficulty=difficulty,
        tasks=len(tasks),
        tasks_digest=digest_of(tasks),
        samples=samples,
        policy=agent.info(),
        options=shared,
        style_digest=target.style_digest(shared.style),
        engines=target.engine_versions(shared.engine),
    )
    open_players = partial(open_ray_players, ray, concurrency=concurrency) if ray else open_player

    with open_run(out.expanduser(), config, tasks, restart=force) as writer:
        try:
            if stored := writer.run.played():
                if (hints := writer.run.config.options.shows_hints) != shared.shows_hints:
                    typer.echo(f"Hints stay {'on' if hints else 'off'}, as in {out}", err=True)
                    shared = shared.model_copy(update={"hints": hints})
                    config = config.model_copy(update={"options": shared})
                # No policy is asked, so the one that needs no loading will do.
                graders = open_players(target, HeuristicPolicy(), shared)
                with progress_bar("Grading again", len(stored)) as bar:
                    changed = asyncio.run(regrade(graders, writer.run, concurrency, bar.advance))
                typer.echo(regrading_text(writer.run, changed), err=True)
                writer.revise(config, changed)
            jobs, planned = jobs_left(writer.run, tasks), len(tasks) * samples
            if stored:
                typer.echo(f"Resuming {out}: {len(jobs)} of {planned} episodes are left", err=True)
            with progress_bar(writer.run.title, planned) as bar:
                bar.advance(planned - len(jobs))
                if jobs:
                    players = open_players(target, agent, shared)
                    asyncio.run(play_run(players, jobs, writer, concurrency, bar.advance))
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. The same command resumes from {out}", err=True)
            raise typer.Exit(130) from None

    summary = writer.run.summary()
    typer.echo(to_json(summary, indent=2) if as_json else summary_text(writer.run.title, summary))
    if not summary.is_complete:
        typer.echo("The run is not complete. The same command plays what it lacks", err=True)
        raise typer.Exit(1)
