"""Warm-start SmolLM2-135M, run GRPO, and evaluate on held-out tasks around each stage.

    python examples/warm_start_grpo.py FOLDER

It is sized for one CPU core: see docs/training.md. Each stage leaves its result in FOLDER, and a
second run goes on from there.
"""

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from sql_env import TransformersGenerate, rollout
from sql_env.data import BUILT_IN
from sql_env.integrations.trl import episode_reward, make_rollout_func, task_dataset
from sql_env.vocabulary import DIFFICULTIES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATED, KEPT, HELD_OUT, DEMOS, GRPO_STEPS = 3000, 750, 200, 128, 24

# On a CPU every token counts: one turn, table names only, and gradients for the top layers alone.
SYSTEM_PROMPT = "Reply ANSWER <sql>"
EPISODE: dict[str, Any] = {
    "system_prompt": SYSTEM_PROMPT,
    "schema": "tables",
    "hints": False,
    "max_steps": 1,
}
REPLY_TOKENS = 80
TRAINED_LAYERS = 8
TRAINER: dict[str, Any] = {
    "bf16": False,
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


def sql_env(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "sql_env.cli.main", *map(str, arguments)], check=True)


def generate_tasks() -> None:
    Path("shop.sqlite").write_bytes(BUILT_IN["ecommerce"]())
    sql_env("data", "generate", "shop.sqlite", "--count", GENERATED, "--out=all.jsonl", "--force")


def split_tasks() -> None:
    """Deal the easiest tasks into a held-out and a training split."""
    tasks = map(json.loads, Path("all.jsonl").read_text().splitlines())
    easy = sorted(tasks, key=lambda task: DIFFICULTIES.index(task["difficulty"]))[:KEPT]
    random.Random(0).shuffle(easy)
    for name, part in ("held-out", easy[:HELD_OUT]), ("train", easy[HELD_OUT:]):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in part))
    sql_env(
        *("demos", "--data=train.jsonl", "--split=train", "--limit", DEMOS, "--force"),
        *("--system-prompt", SYSTEM_PROMPT, "--schema=tables", "--no-hints", "--max-steps=1"),
    )


def load(name: str) -> tuple[Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model.requires_grad_(False)
    model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    return model, AutoTokenizer.from_pretrained(MODEL)


def evaluate(name: str) -> list[dict[str, Any]]:
    model, tokenizer = load(name)
    generate = TransformersGenerate(model, tokenizer, max_new_tokens=REPLY_TOKENS, temperature=0)
    task_ids = task_dataset("held-out", data="held-out.jsonl")["task_id"]
    played = rollout(generate, tokenizer, task_ids, data="held-out.jsonl", **EPISODE)
    return [
        {
            "task_id": last.task_id,
            "reply": last.messages[2]["content"],
            "correct": bool(last.correct),
            "score": last.final_score,
        }
        for last in played.observations
    ]


def warm_start() -> list[dict[str, float]]:
    model, tokenizer = load(MODEL)
    config = SFTConfig(
        "warm",
        assistant_only_loss=True,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=3e-4,
        **TRAINER,
    )
    demos = Dataset.from_json("demos.jsonl", keep_in_memory=True)
    return train(SFTTrainer(model, config, train_dataset=demos, processing_class=tokenizer))


def grpo() -> list[dict[str, float]]:
    model, tokenizer = load("warm")
    config = GRPOConfig(
        "grpo",
        max_steps=GRPO_STEPS,
        num_generations=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        max_completion_length=REPLY_TOKENS,
        learning_rate=4e-5,
        **TRAINER,
    )
    trainer = GRPOTrainer(
        model,
        episode_reward,
        config,
        train_dataset=task_dataset("train", data="train.jsonl"),
        processing_class=tokenizer,
        rollout_func=make_rollout_func(data="train.jsonl", **EPISODE),
    )
    return train(trainer)


def train(trainer: Any) -> list[dict[str, float]]:
    trainer.train()
    trainer.save_model()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


STAGES: dict[str, Callable[[], object]] = {
    "generate": generate_tasks,
    "split": split_tasks,
    "evaluate-base": partial(evaluate, MODEL),
    "warm-start": warm_start,
    "evaluate-warm": partial(evaluate, "warm"),
    "grpo": grpo,
    "evaluate-grpo": partial(evaluate, "grpo"),
}


def cpu_seconds() -> float:
    """Those of this process and of the commands that it has run."""
    return sum(os.times()[:4])


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for name, stage in STAGES.items():
        if not (record := Path(f"{name}.json")).exists():
            set_seed(0)
            start = cpu_seconds()
            result = stage()
            record.write_text(json.dumps({"cpu_seconds": cpu_seconds() - start, "result": result}))
        print(f"{name}: done", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
