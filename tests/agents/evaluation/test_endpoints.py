"""What real endpoints do, imitated on loopback. Only their own faults may leave a task out."""

import json

import pytest

from sql_env.agents.evaluation.text_report import summary_text
from sql_env.agents.runs.run_file import read_run

SQL = "SELECT count(*) FROM pets WHERE 5 < age"
RIGHT = f"ANSWER {SQL}"
VLLM = (
    "'max_tokens' or 'max_completion_tokens' is too large: 1024. This model's maximum context "
    "length is 2048 tokens and your request has 1500 input tokens (1024 > 2048 - 1500)."
)
GROQ = json.dumps({"error": {"message": "temperature " * 50, "code": "tool_use_failed"}})
GEMINI = {"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}
OPENROUTER = {"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}
NO_TEMPERATURE = 400, "Unsupported value: 'temperature' does not support 0 with this model.", {}


def completion(content, finish_reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice], "usage": usage}), {}


def counts(prompt_tokens):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": 7}


@pytest.fixture
def play(evaluate):
    """play(*flags) gives the run's summary, and the same as text."""

    def run(*flags):
        evaluate("--limit", 1, *flags)
        summary = read_run(evaluate.out).summary()
        return summary, summary_text("m", summary)

    return run


@pytest.mark.parametrize(
    ("reply", "kind", "requests"),
    [
        (completion(None, "length", reasoning_content="Let me"), "out_of_tokens", 1),
        (completion(f"<think>{RIGHT}", "length"), "out_of_tokens", 2),
        ((400, '{"code": "context_length_exceeded"}', {}), "out_of_context", 2),
        ((400, "the request exceeds the available context size", {}), "out_of_context", 2),
        (completion(None, "content_filter"), "no_reply", 1),
    ],
)
def test_a_model_that_does_not_finish_is_wrong(play, model_server, reply, kind, requests):
    model_server.script(RIGHT, reply)
    summary, text = play("--limit", 2, "--max-steps", 2)
    assert (summary.accuracy["robust"].value, summary.is_complete) == (0.5, True)
    assert summary.cut_short == summary.reasons == {kind: 1}
    assert "In 1 episode, counted as wrong, the model" in text
    assert len(model_server.requests) == 1 + requests


@pytest.mark.parametrize(
    "reply",
    [
        (400, GROQ, {}),
        (200, json.dumps({"choices": [GEMINI]}), {}),
        (200, json.dumps({"choices": [OPENROUTER | {"message": {"content": ""}}]}), {}),
        (500, '{"error": "error parsing tool call: raw=..."}', {}),
        (500, '{"error": "XML syntax error on line 8: unexpected EOF"}', {}),
    ],
)
def test_a_malformed_call_is_wrong_and_gets_no_second_chance(play, model_server, reply):
    model_server.script(reply, RIGHT)
    summary, text = play("--limit", 2, "--retries", 1, "--style", "tools")
    assert (summary.accuracy["robust"].value, summary.is_complete) == (0.5, True)
    assert (summary.reasons, len(model_server.requests)) == ({"malformed_call": 1}, 2)
    assert "counted as wrong, the model wrote a tool call" in text


@pytest.mark.parametrize("finish_reason", ["abort", "error", "insufficient_system_resource"])
def test_a_reply_that_the_server_broke_off_is_never_scored(play, model_server, finish_reason):
    fragment = completion(RIGHT[:20], finish_reason)
    model_server.script(RIGHT, fragment, fragment, RIGHT)
    summary, _ = play("--limit", 2)
    assert (summary.accuracy["robust"].value, summary.failures) == (1, {"server_error": 1})
    summary, _ = play("--limit", 2, "--retries", 1)
    assert (summary.accuracy["robust"].value, summary.graded) == (1, 2)


def test_a_fault_of_the_endpoint_leaves_a_task_out_and_says_what_that_may_hide(play, model_server):
    model_server.script(RIGHT, (400, "unknown field", {}))
    summary, text = play("--limit", 2)
    assert (summary.accuracy["robust"].value, summary.failures) == (1, {"rejected": 1})
    assert "If the failed episodes were all wrong, accuracy would be 50.0%" in text


@pytest.mark.parametrize(
    ("reply", "reasons"), [(RIGHT, {}), (completion(None, "length"), {"out_of_context": 1})]
)
def test_a_prompt_that_fits_gets_the_room_that_is_left(play, model_server, reply, reasons):
    model_server.script((400, VLLM, {}), reply)
    summary, _ = play()
    assert (summary.graded, summary.reasons) == (1, reasons)
    assert [key for key in model_server.requests[1] if key.startswith("max_")] == []


@pytest.mark.parametrize(
    ("written", "total", "kind"),
    [
        (300, 1300, "out_of_context"),
        (1024, 2024, "out_of_tokens"),
        (3, 2021, "out_of_tokens"),
        (0, None, "out_of_tokens"),
    ],
)
def test_a_reply_cut_well_short_of_its_limit_filled_the_context(
    play, model_server, written, total, kind
):
    usage = {"prompt_tokens": 1000, "completion_tokens": written, "total_tokens": total}
    model_server.script(completion(None, "length", usage))
    assert play()[0].reasons == {kind: 1}


@pytest.mark.parametrize(
    ("refusal", "remedy"),
    [
        ('Invalid JSON payload received. Unknown name "seed": Cannot find field.', "out --seed"),
        ("Function tools with reasoning_effort are not supported for gpt-5.6", "--extra-body"),
    ],
)
def test_a_refused_setting_stops_the_run_with_its_remedy(
    play, model_server, caplog, refusal, remedy
):
    model_server.script((400, json.dumps({"error": {"message": refusal}}), {}))
    play("--limit", 3, "--seed", 1, "--style", "tools")
    assert len(model_server.requests) == 1
    assert remedy in caplog.text


def test_a_refused_default_temperature_is_left_out_and_recorded(play, model_server):
    def respond(body):
        if "max_tokens" in body:
            return 400, "Use 'max_completion_tokens' instead", {}
        return NO_TEMPERATURE if "temperature" in body else RIGHT

    model_server.respond = respond
    summary, text = play("--limit", 2)
    assert (summary.accuracy["robust"].value, summary.temperature_dropped) == (1, 2)
    assert "refused the temperature" in text
    assert len(model_server.requests) == 4


def test_a_temperature_that_was_asked_for_is_never_left_out(play, model_server):
    model_server.script(NO_TEMPERATURE, RIGHT)
    assert play("--temperature", 0)[0].failures == {"rejected": 1}


def test_native_tool_calls_and_content_in_parts_are_read(play, model_server):
    def call(name):
        return [{"function": {"name": name, "arguments": json.dumps({"sql": SQL})}}]

    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Done."}]
    model_server.script(
        completion(None, "tool_calls", tool_calls=call("query")),
        completion(parts, "tool_calls", tool_calls=call("answer")),
    )
    assert play("--style", "tools")[0].accuracy["robust"].value == 1
    last = model_server.requests[1]
    called, result = last["messages"][-2:]
    assert called["tool_calls"][0]["id"] == result["tool_call_id"]
    assert "answer" in [tool["function"]["name"] for tool in last["tools"]]


@pytest.mark.parametrize(("first", "second"), [(300, 152), (4096, 4096)])
def test_an_episode_whose_prompt_was_cut_gets_no_verdict(play, model_server, first, second):
    replies = [("SAMPLE pets", first), ("ANSWER SELECT 0", second)]
    model_server.script(*(completion(text, usage=counts(n)) for text, n in replies), RIGHT)
    summary, _ = play()
    assert (summary.graded, summary.failures) == (0, {"prompt_cut": 1})
    assert play()[0].accuracy["robust"].value == 1


@pytest.mark.parametrize(("first", "second", "cut"), [(300, 340, 0), (20, 20, 1), (None, 340, 0)])
def test_tokens_are_counted_and_too_few_are_warned_of(play, model_server, first, second, cut):
    model_server.script(
        completion("SAMPLE pets", usage=counts(first)), completion(RIGHT, usage=counts(second))
    )
    summary, text = play()
    assert summary.usage.prompt_tokens == (first or 0) + second
    assert summary.usage.completion_tokens == (14 if first else 7)
    assert (summary.prompts_cut, "may have cut the prompt" in text) == (cut, cut)


def test_sampling_fields_are_sent_and_recorded_and_each_sample_has_a_seed(evaluate, model_server):
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    model_server.script(RIGHT)
    evaluate(
        "--limit=1", "--samples=2", "--top-p=.9", "--seed=7", "--extra-body", json.dumps(extra)
    )
    first, second = model_server.requests
    assert first.items() >= (extra | {"top_p": 0.9, "seed": 7}).items()
    assert second["seed"] not in (7, 8)
    policy = read_run(evaluate.out).config.policy
    assert (policy.top_p, policy.seed, policy.extra_body) == (0.9, 7, extra)


def test_a_key_in_the_extra_body_is_sent_but_not_stored(evaluate, model_server):
    extra = {"api_key": "s3cret", "fallbacks": [{"hf_token": "s3cret", "stop_token": "end"}]}
    model_server.script(RIGHT)
    for _ in range(2):
        assert evaluate("--limit=1", "--extra-body", json.dumps(extra)).exit_code == 0
    [request] = model_server.requests
    assert request.items() >= extra.items()
    stored = {"api_key": "***", "fallbacks": [{"hf_token": "***", "stop_token": "end"}]}
    assert json.dumps(stored, separators=(",", ":")) in evaluate.out.read_text()
