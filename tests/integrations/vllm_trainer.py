"""One of several processes that take a GRPO step under `use_vllm`: FOLDER URL TASKS.

vLLM needs a GPU, so the server at URL stands in for it, and no weights are sent. The trainer,
its generation backend and its HTTP client are TRL's own.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock

import torch
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client, vllm_generation

from sql_env.errors import UsageError
from sql_env.integrations.trl import episode_reward, make_rollout_func, task_dataset
from sql_env.startup import skip_stock_web_ui

skip_stock_web_ui()
folder, url, tasks = sys.argv[1:]
rank = int(os.environ["RANK"])
# The processes meet through a file, where the default would listen on every interface.
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)

vllm_client.is_vllm_available = vllm_generation.is_vllm_available = lambda **_: True
client = vllm_client.VLLMClient
client.check_server = client.init_communicator = client._check_weight_transfer = Mock()
client._get = Mock(return_value={"data": [{"id": "served"}]})
client.get_server_info = Mock(
    return_value={"model_config": {"logprobs_mode": "processed_logprobs"}}
)
vllm_generation.VLLMGeneration.sync_weights = Mock()

# The first process's episodes end after one turn, and the second's after two.
play = make_rollout_func(data=tasks, max_steps=rank + 1, record=f"{folder}/run.jsonl")
played = []
trainer = GRPOTrainer(
    f"{folder}/model",
    episode_reward,
    GRPOConfig(
        f"{folder}/out",
        use_cpu=True,
        bf16=False,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        num_generations=4,
        per_device_train_batch_size=2,
        max_completion_length=32,
        generation_kwargs={"seed": 5},
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
    ),
    train_dataset=task_dataset("own", data=tasks),
    rollout_func=lambda *call: played.append(play(*call)) or played[-1],
)
trainer.train()

trainer.vllm_generation.return_sampling_mask = True
try:
    play([trainer.train_dataset[0]["prompt"]], trainer)
except UsageError as error:
    played[0]["refusal"] = str(error)
del played[0]["episode_record"]
Path(folder, f"{rank}.json").write_text(json.dumps(played[0] | trainer.state.log_history[0]))
torch.distributed.destroy_process_group()
