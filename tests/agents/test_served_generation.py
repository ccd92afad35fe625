import asyncio
import json
import pickle

import pytest

from sql_env import SGLangGenerate, VLLMGenerate, rollout
from sql_env.errors import UsageError
from sql_env.server.chat.endpoint import EndpointError

ANSWER = [*b"ANSWER SELECT count(*) FROM pets WHERE age > 5", 258]
LOGPROBS = [-n / 64 for n in range(len(ANSWER))]
NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


def vllm_reply(finish_reason="stop", **changes):
    logprobs = {"token_logprobs": LOGPROBS, "tokens": ["?"] * len(ANSWER)}
    choice = {"text": "?", "token_ids": ANSWER, "logprobs": logprobs, **changes}
    return 200, json.dumps({"choices": [choice | {"finish_reason": finish_reason}]}), {}


def sglang_reply(finish_reason="stop", matched=258, **counts):
    sampled = [[logprob, id_, None] for logprob, id_ in zip(LOGPROBS, ANSWER, strict=True)]
    info = {"finish_reason": {"type": finish_reason, "matched": matched}, **counts}
    info["output_token_logprobs"] = sampled
    return 200, json.dumps({"text": "?", "meta_info": info}), {}


def vllm(url, **arguments):
    return VLLMGenerate(url, "served", **arguments)


both = pytest.mark.parametrize(
    ("make", "reply"), [(vllm, vllm_reply), (SGLangGenerate, sglang_reply)]
)


@both
def test_ids_and_logprobs_reach_the_rollout_untouched(make, reply, model_server, pets):
    model_server.script(reply())
    generate = pickle.loads(pickle.dumps(make(model_server.url)))
    for _ in range(2):  # Each call has an event loop of its own.
        played = rollout(generate, None, ["own/0"] * 3, data=pets, return_tensors="np")
        assert played.rewards.tolist() == [1, 1, 1]
        assert played.tokens[played.loss_mask == 1].tolist() == ANSWER * 3
        assert played.logprobs[played.loss_mask == 1].tolist() == LOGPROBS * 3


def test_vllm_is_asked_for_ids_from_the_whole_distribution(model_server):
    model_server.script(vllm_reply(prompt_token_ids=[1, 2]))
    generate = vllm(model_server.url, max_new_tokens=9, sampling={"seed": 3}, api_key="secret")
    asyncio.run(generate([1, 2]))
    [request] = model_server.requests
    assert request.pop("headers")["Authorization"] == "Bearer secret"
    assert "secret" not in repr(generate)
    assert request == NEUTRAL | {
        "path": "/v1/completions",
        "model": "served",
        "prompt": [1, 2],
        "max_tokens": 9,
        "temperature": 1.0,
        "logprobs": 0,
        "return_token_ids": True,
        "seed": 3,
    }


@pytest.mark.parametrize("suffix", ["", "/", "/v1/"])
def test_sglang_is_asked_on_its_own_route(model_server, suffix):
    model_server.script(sglang_reply("length", prompt_tokens=2))
    url = model_server.url.removesuffix("/v1") + suffix
    asyncio.run(SGLangGenerate(url, temperature=0.5, sampling={"top_k": 5})([1, 2]))
    [request] = model_server.requests
    assert "Authorization" not in request.pop("headers")
    assert request == {
        "path": "/generate",
        "input_ids": [1, 2],
        "return_logprob": True,
        "sampling_params": NEUTRAL | {"max_new_tokens": 256, "temperature": 0.5, "top_k": 5},
    }


@pytest.mark.full
def test_a_busy_server_is_asked_again(model_server):
    model_server.script((503, "busy", {}), vllm_reply())
    assert asyncio.run(vllm(model_server.url)([1])) == (ANSWER, LOGPROBS)


@pytest.mark.parametrize(
    ("make", "reply", "cause"),
    [
        (vllm, vllm_reply("abort"), "broke off"),
        (SGLangGenerate, sglang_reply("abort"), "broke off"),
        (SGLangGenerate, sglang_reply(matched="NaN happened"), "broke off.*NaN"),
        (SGLangGenerate, sglang_reply(prompt_tokens=8), "changed the prompt"),
        (vllm, vllm_reply(token_ids=None), "lacks token ids.*token_ids"),
        (SGLangGenerate, (200, "<html>", {}), "lacks token ids"),
        (vllm, vllm_reply(prompt_token_ids=[0, 1]), "changed the prompt"),
        (vllm, (400, "maximum context length is 8 tokens", {}), "context length is 8"),
    ],
)
def test_a_servers_failure_is_raised_and_never_scored(make, reply, cause, model_server, pets):
    model_server.script(reply)
    with pytest.raises(EndpointError, match=cause):
        rollout(make(model_server.url), None, ["own/0"], data=pets)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": "localhost:8000"}, "http://"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"sampling": {"n": 2}}, "cannot set n"),
        ({"sampling": {"max_tokens": 2}}, "as arguments"),
    ],
)
def test_a_callers_mistake_is_named(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        vllm(**{"url": "http://127.0.0.1:8000"} | arguments)
