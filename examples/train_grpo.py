"""Train a model with GRPO, and evaluate it on a held-out split before and after.

    python examples/train_grpo.py warm --split ecommerce --test school --output_dir grpo

The folder gets the trained model and three run files: before.jsonl, training.jsonl and after.jsonl.
It also takes the flags of TRL's GRPOConfig.
"""

import json
import subprocess
import sys
from pathlib import Path

from trl import GRPOConfig, GRPOTrainer, TrlParser

from sql_env.integrations.trl import episode_reward, make_rollout_func, task_dataset

parser = TrlParser(GRPOConfig, usage=__doc__)
parser.add_argument("model", help="A Hugging Face name or folder")
parser.add_argument("--data", action="append", help="A task file or data set. May be repeated")
parser.add_argument(
    "--split", default="ecommerce", help="The split to train on. Default: ecommerce"
)
parser.add_argument("--test", metavar="SPLIT", help="The held-out tasks. Default: no evaluation")
parser.add_argument("--style", default="commands", help="A style or .toml file. Default: commands")
parser.add_argument("--engine", help="sqlite or postgres. Default: each task's own")
parser.add_argument("--turns", type=int, default=4, help="The most steps in an episode. Default: 4")
config, args = parser.parse_args_into_dataclasses()
if args.test == args.split:
    parser.error("--test must not be the split that is trained on. See `sql-env data split`")
folder = Path(config.output_dir)


def sql_env(*words: object) -> None:
    """Run a `sql-env` command, in the first process only."""
    command = [sys.executable, "-P", "-m", "sql_env.cli.main", *map(str, words)]
    if config.process_index == 0 and (status := subprocess.call(command)):
        sys.exit(status)


def evaluate(model: object, *flags: str) -> None:
    """Play the held-out tasks greedily, with the options of training."""
    sql_env(
        *("eval", "--policy=transformers", f"--model={model}", f"--split={args.test}", *flags),
        *(f"--data={path}" for path in args.data or []),
        *([f"--engine={args.engine}"] if args.engine else []),
        *(f"--style={args.style}", f"--max-steps={args.turns}", "--concurrency=32"),
        f"--max-new-tokens={config.max_completion_length}",
        f"--extra-body={json.dumps({'chat_template_kwargs': config.chat_template_kwargs or {}})}",
    )


tasks = task_dataset(args.split, data=args.data, engine=args.engine)
if args.test:
    evaluate(args.model, f"--out={folder}/before.jsonl")

trainer = GRPOTrainer(
    model=args.model,
    args=config,
    train_dataset=tasks,
    rollout_func=make_rollout_func(
        data=args.data,
        styles=args.style if args.style.endswith(".toml") else None,
        style=Path(args.style).stem,
        engine=args.engine,
        max_steps=args.turns,
        record=folder / "training.jsonl",
    ),
    reward_funcs=episode_reward,
)
trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
trainer.save_model()

if args.test:
    trainer.accelerator.free_memory()  # The evaluation loads the model again.
    evaluate(folder, f"--out={folder}/after.jsonl", "--force")
    runs = folder / "before.jsonl", folder / "after.jsonl"
    sql_env("report", *runs, f"--out={folder}/report.html")
