import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sql_env.agents.runs.run_file import read_run


@pytest.mark.full
def test_under_use_vllm_two_processes_sample_from_vllm_for_unequal_turns(
    model_server, make_tasks, tiny_model, tokenizer, tmp_path
):
    tasks = make_tasks("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2)", "SELECT n FROM t")
    for part in tiny_model, tokenizer:
        part.save_pretrained(tmp_path / "model")
    look, answer = (
        tokenizer.encode(f"{text}<|im_end|>") for text in ("SAMPLE t", "ANSWER SELECT n FROM t")
    )

    def choice(prompt):
        ids = look if prompt.count(tokenizer.eos_token_id) == 2 else answer
        logprobs = {
            "tokens": [f"token_id:{id_}" for id_ in ids],
            "token_logprobs": [math.nan] + [-9.0] * (len(ids) - 1),
            "top_logprobs": [None] * len(ids),
        }
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}

    model_server.respond = lambda body: (
        200,
        json.dumps({"choices": [*map(choice, body["prompt"])]}),
        {},
    )
    program = Path(__file__).with_name("vllm_trainer.py")
    command = [sys.executable, "-P", program, tmp_path, model_server.url.removesuffix("/v1"), tasks]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    assert [len(request["prompt"]) for request in model_server.requests] == [4, 2]
    assert {(r["n"], r["max_tokens"], r["seed"]) for r in model_server.requests} == {(1, 32, 5)}
    short, long = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert short["completion_ids"] == [look] * 2
    assert math.isnan(short["logprobs"][0][0]) and set(short["logprobs"][0][1:]) == {-9.0}
    assert (short["final_score"], long["final_score"], long["reward"]) == ([0, 0], [1, 1], 0.5)
    assert (long["sql_env/accuracy"], long["sql_env/steps"]) == (0.5, 1.5)
    episodes = read_run(tmp_path / "run.jsonl").episodes.values()
    assert sorted(episode.outcome for episode in episodes) == ["correct"] * 2 + ["no_answer"] * 2
    assert math.isfinite(long["grad_norm"])
    assert "vllm_importance_sampling_correction=False" in long["refusal"]
