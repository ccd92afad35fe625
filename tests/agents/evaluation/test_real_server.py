"""`sql-env eval` against `transformers serve`, a real OpenAI-compatible server."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from sql_env.agents.runs.run_file import read_run

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 400


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")  # It would ask a registry for news.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--host=127.0.0.1"]
    flags = [f"--port={port}", "--device=cpu", "--dtype=float32", f"--max-model-len={CONTEXT}"]
    with subprocess.Popen([*command, *flags]) as process:
        try:
            deadline = time.monotonic() + 300
            while not is_up(f"http://127.0.0.1:{port}/health"):
                assert process.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.2)
            yield ["--base-url", f"http://127.0.0.1:{port}/v1", "--model", MODEL]
        finally:
            process.terminate()


def is_up(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def test_a_small_model_is_graded_counted_and_runs_out(served, evaluate):
    def episodes(*flags):
        result = evaluate(*served, "--max-steps=1", "--max-new-tokens=3", "--force", *flags)
        assert result.exit_code == 0, result.output
        return list(read_run(evaluate.out).episodes.values())

    # This server samples only if a field of its own says so.
    extra = json.dumps({"generation_config": json.dumps({"do_sample": True, "top_k": 50})})
    sampling = ["--limit=1", "--seed=3", "--top-p=0.99", "--temperature=3", "--extra-body", extra]
    first, second = episodes(*sampling, "--samples=2")
    assert first.steps[0].reply != second.steps[0].reply
    assert episodes(*sampling)[0].steps == first.steps
    assert (first.cut_short, first.usage.completion_tokens) == ("out_of_tokens", 3)
    assert 100 < first.usage.prompt_tokens < CONTEXT
    assert not first.prompt_cut

    [long] = episodes("--task=school/1", "--schema=ddl", "--example-values=5")
    assert (long.cut_short, long.is_correct("robust")) == ("out_of_context", False)
