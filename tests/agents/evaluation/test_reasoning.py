"""The `tools` style against endpoints that want their own messages back, imitated on loopback."""

import itertools
import json

import pytest

from sql_env.agents.evaluation.baseline import main as run_inference
from sql_env.agents.runs.run_file import read_run

SQL = "SELECT count(*) FROM pets WHERE 5 < age"
UNSIGNED = 400, "Function call is missing a thought_signature in functionCall parts.", {}


def call(name, id_="c1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id_, "type": "function", "function": function}


def reply(*calls, prompt_tokens=None, **fields):
    message = {"role": "assistant", "content": None, "tool_calls": calls, **fields}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 7}
    return 200, json.dumps({"choices": [{"message": message}], "usage": usage}), {}


LOOK, ANSWER = call("sample", table="pets"), call("answer", "c2", sql=SQL)


def gemini(mark):
    return {}, {"extra_content": {"google": {"thought_signature": mark}}}


def deepseek(mark):
    return {"reasoning_content": mark}, {}


def openrouter(mark):
    details = [{"type": "reasoning.encrypted", "data": mark, "id": None, "index": 0}]
    return {"reasoning": mark, "reasoning_details": details}, {}


def mistral(mark):
    return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": mark}]}]}, {}


class Reasoner:
    """Looks and then answers, and refuses a history that is not its own, whole and in order.

    Its replies also have null and output-only fields, which it does not take back.
    """

    def __init__(self, provider):
        self._provider, self._numbers, self._given = provider, itertools.count(), {}

    def __call__(self, body):
        said = [message for message in body["messages"] if message["role"] == "assistant"]
        ids = [message["tool_calls"][0]["id"] for message in said]
        answered = [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
        if answered != ids or (ids and self._given.get(ids[-1]) != said):
            return 400, "The history is not the one that this model wrote", {}

        mark = f"secret{next(self._numbers)}"
        fields, of_call = self._provider(mark)
        made = (ANSWER if len(said) % 2 else LOOK) | of_call | {"id": f"id-{mark}"}
        own = {"role": "assistant", "content": "", "tool_calls": [made], **fields}
        self._given[made["id"]] = [*said, own]
        unwanted = {"refusal": None, "annotations": [], "audio": None, "prefix": None}
        return reply(made | {"index": 0, "custom": None}, **fields, **unwanted)


@pytest.fixture
def play(evaluate):
    def run(*flags):
        evaluate("--style", "tools", "--limit", 1, *flags)
        return read_run(evaluate.out).summary()

    return run


@pytest.mark.parametrize("provider", [gemini, deepseek, openrouter, mistral])
def test_episodes_played_at_once_each_send_back_their_own_messages(
    play, evaluate, model_server, provider
):
    model_server.respond = Reasoner(provider)
    summary = play("--limit", 3, "--samples", 3, "--concurrency", 9)
    assert (summary.graded, summary.accuracy["robust"].value) == (9, 1)
    assert len(model_server.requests) == 18
    assert "secret" not in evaluate.out.read_text()


def test_a_dialogue_keeps_the_reasoning_of_its_earlier_questions(play, model_server):
    model_server.respond = Reasoner(deepseek)
    summary = play("--split=dialogues")
    assert (summary.graded, len(model_server.requests)) == (1, 4)


def test_a_reply_that_was_asked_for_again_leaves_no_trace(play, model_server):
    broken = {"message": {"content": "x", "reasoning_content": "lost"}, "finish_reason": "abort"}
    failures, reasoner = [None, (200, json.dumps({"choices": [broken]}), {})], Reasoner(deepseek)
    model_server.respond = lambda body: (failures and failures.pop()) or reasoner(body)
    assert play("--retries", 1).accuracy["robust"].value == 1
    assert len(model_server.requests) == 3


def test_the_baseline_script_sends_them_back_too(model_server, server, monkeypatch, tmp_path):
    model_server.respond = Reasoner(gemini)
    variables = {"API_BASE_URL": model_server.url, "MODEL_NAME": "m", "ENV_URL": server.url}
    for name, value in (variables | {"SQL_ENV_STYLE": "tools", "TASK_ID": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    assert (run_inference(), len(model_server.requests)) == (0, 2)


def test_each_of_several_calls_gets_a_result_and_the_one_that_ran_gets_its_own(play, model_server):
    signed = call("weather", "a", city="Oslo") | gemini("s")[1]
    calls = [signed, call("query", "b", sql="SELECT 6 * 7"), call("query", "c", sql="SELECT 1")]
    model_server.script(reply(*calls), reply(ANSWER))
    assert play().accuracy["robust"].value == 1
    said, *results = model_server.requests[1]["messages"][2:]
    assert said["tool_calls"] == calls
    assert [result["tool_call_id"] for result in results] == ["a", "b", "c"]
    assert ["not run" in result["content"] for result in results] == [True, False, True]
    assert "42" in results[1]["content"]


def test_a_call_that_cannot_be_read_is_answered_as_a_call(play, model_server):
    model_server.script(reply(call("weather", city="Oslo"), reasoning_content=""), reply(ANSWER))
    play()
    said, result = model_server.requests[1]["messages"][2:]
    assert (said["reasoning_content"], result["role"], result["tool_call_id"]) == ("", "tool", "c1")


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        ({"sql": "SELECT 1"}, {"sql": "SELECT 1"}),
        (json.dumps('{"sql": "SELECT 1"}'), {"sql": "SELECT 1"}),
        (None, {}),
        ('{"sql": "SELECT', {}),
    ],
)
def test_calls_go_back_with_json_arguments_and_ids_of_their_own(
    play, model_server, arguments, sent
):
    odd = {"function": {"name": "query", "arguments": arguments}}
    model_server.script(reply(odd, odd | {"id": ""}, LOOK, LOOK), reply(ANSWER))
    play()
    said, *results = model_server.requests[1]["messages"][2:]
    ids = [made["id"] for made in said["tool_calls"]]
    assert len(set(filter(None, ids))) == 4 and ids == [r["tool_call_id"] for r in results]
    assert json.loads(said["tool_calls"][0]["function"]["arguments"]) in (sent, {"sql": ""})


def test_a_call_written_as_text_keeps_its_reasoning_and_is_text_where_it_needs_a_signature(
    play, model_server
):
    written = '<tool_call>{"name": "sample", "arguments": {"table": "pets"}}</tool_call>'
    model_server.script(reply(content=written, reasoning="Hm"), UNSIGNED, UNSIGNED, reply(ANSWER))
    assert play().accuracy["robust"].value == 1
    as_call, as_text = (model_server.requests[n]["messages"][2:] for n in (1, -1))
    assert (as_call[0]["reasoning"], len(as_call[0]["tool_calls"])) == ("Hm", 1)
    assert as_text[0] == {"role": "assistant", "content": written, "reasoning": "Hm"}
    assert (as_call[1]["role"], as_text[1]["role"]) == ("tool", "user")


@pytest.mark.parametrize(
    ("refusal", "requests", "keeps_others"),
    [("property 'reasoning' is unsupported", 5, True), ("Invalid request", 6, False)],
)
def test_a_field_that_the_endpoint_does_not_take_back_is_left_out(
    play, model_server, refusal, requests, keeps_others
):
    def respond(body):
        if len(body["messages"]) == 2:
            return reply(LOOK, reasoning="Hm", reasoning_details=["kept"])
        return (400, refusal, {}) if "reasoning" in body["messages"][2] else reply(ANSWER)

    model_server.respond = respond
    assert play("--limit", 2).accuracy["robust"].value == 1
    assert len(model_server.requests) == requests
    assert ("reasoning_details" in model_server.requests[-1]["messages"][2]) == keeps_others


def test_a_refusal_with_another_cause_is_the_one_reported(play, model_server, caplog):
    model_server.script(reply(LOOK | gemini("s")[1]), (400, "Flagged by a filter", {}), UNSIGNED)
    assert play().failures == {"rejected": 1}
    assert "Flagged by a filter" in caplog.text


def test_with_no_tools_only_the_text_goes_back(play, model_server):
    model_server.script(reply(content="SAMPLE pets", reasoning_content="Hm"), f"ANSWER {SQL}")
    play("--style", "commands")
    said = model_server.requests[1]["messages"][2]
    assert said == {"role": "assistant", "content": "SAMPLE pets"}


@pytest.mark.parametrize(("last", "failures"), [(700, {}), (450, {"prompt_cut": 1})])
def test_reasoning_that_a_template_drops_is_not_a_cut_prompt(play, model_server, last, failures):
    model_server.script(
        reply(LOOK, reasoning="Hm", prompt_tokens=500),
        reply(content="Let me think.", reasoning="Hm", prompt_tokens=3000),
        reply(ANSWER, prompt_tokens=last),
    )
    assert play().failures == failures
