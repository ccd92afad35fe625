"""Play scripted models through verifiers' own runner, all on this machine."""

import asyncio
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import typer
import verifiers.v1 as vf
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig

from long_context_retrieval import RetrievalEnv, RetrievalError, load_environment
from scripted_models import SCRIPTS, serve


async def play(env: RetrievalEnv, model: str, base_url: str) -> list[vf.Trace[Any]]:
    """One rollout for each question. verifiers' cloud inference and upload are both turned off."""
    with tempfile.TemporaryDirectory() as outputs:
        config = EvalConfig.model_validate(
            {
                "env": env.config,
                "model": model,
                "client": {"base_url": base_url, "api_key_var": "SCRIPTED_MODEL_KEY"},
                "push": False,
                "rich": None,
                "max_concurrent": 8,
                "output_dir": outputs,
            }
        )
        return [trace for episode in await run_eval(config) for trace in episode.traces]


def main(
    dataset_path: Annotated[Path | None, typer.Option(show_default="the built-in sample")] = None,
    workspace_dir: Annotated[Path | None, typer.Option(help="A folder of PDFs.")] = None,
    max_examples: Annotated[int, typer.Option(min=1)] = 20,
) -> None:
    """Print each scripted model's mean reward for each kind of question."""
    try:
        env = load_environment(
            dataset_path=dataset_path, workspace_dir=workspace_dir, max_examples=max_examples
        )
        kinds = list(dict.fromkeys(str(task.data.kind) for task in env.taskset))
    except RetrievalError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"{'model':16}", *(f"{kind:>13}" for kind in kinds))
    with serve() as base_url:
        for model in SCRIPTS:
            rewards = defaultdict(list)
            for trace in asyncio.run(play(env, model, base_url)):
                if not trace.ok:
                    raise SystemExit(f"Error: a rollout of {model} failed: {trace.last_error}")
                rewards[str(trace.task.data.kind)].append(trace.reward)
            print(f"{model:16}", *(f"{mean(rewards[kind]):13.2f}" for kind in kinds), flush=True)


if __name__ == "__main__":
    typer.run(main)
