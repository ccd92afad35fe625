import asyncio
import socket

import pytest

from sql_env.errors import UsageError
from sql_env.server.chat import endpoint
from sql_env.server.chat.endpoint import Endpoint, EndpointError

MESSAGES = [{"role": "user", "content": "Hello"}]


def ask(url, **settings):
    settings = {"retries": 2, "first_pause_s": 0.001} | settings
    return endpoint.ask(Endpoint(url, "m", **settings), MESSAGES)


@pytest.mark.parametrize(
    ("typed", "default_path", "reached"),
    [
        ("/v1/", "", "/v1/chat/completions"),
        ("/v1/chat/completions", "", "/v1/chat/completions"),
        ("", "", "/chat/completions"),
        ("/", "/v1", "/v1/chat/completions"),
        ("/api", "/v1", "/api/chat/completions"),
        ("/deployments/m?api-version=1", "", "/deployments/m/chat/completions?api-version=1"),
    ],
)
def test_each_form_of_address_reaches_its_route(model_server, typed, default_path, reached):
    model_server.script("Hi")
    ask(model_server.url.removesuffix("/v1") + typed, default_path=default_path)
    assert model_server.requests[0]["path"] == reached


def test_a_password_in_the_address_is_sent(model_server):
    model_server.script("Hi")
    ask(model_server.url.replace("//", "//me:pw@"))
    assert model_server.requests[0]["headers"]["Authorization"] == "Basic bWU6cHc="


@pytest.mark.parametrize("key", [None, "own"])
def test_the_librarys_variables_never_reach_an_endpoint(model_server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: secret\nX-Key: secret")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{model_server.url}/elsewhere")
    model_server.script("Hi")
    ask(model_server.url, api_key=key)
    [request] = model_server.requests
    assert request["path"] == "/v1/chat/completions"
    assert request["headers"]["Authorization"] == (key and f"Bearer {key}")
    assert "secret" not in str(request["headers"])


def test_a_redirect_is_not_followed(model_server):
    model_server.script((307, "", {"Location": f"{model_server.url}/elsewhere"}), "Hi")
    with pytest.raises(EndpointError, match="HTTP 307"):
        ask(model_server.url)


def test_a_reply_past_the_size_limit_is_refused(model_server):
    model_server.script("Hi" * 100)
    with pytest.raises(EndpointError, match="too long"):
        ask(model_server.url, max_reply_bytes=100)


def test_a_request_carries_the_model_the_messages_and_the_key(model_server):
    model_server.script("Hi")
    assert ask(model_server.url, api_key="k") == "Hi"
    [request] = model_server.requests
    assert request["path"] == "/v1/chat/completions"
    assert (request["model"], request["messages"]) == ("m", MESSAGES)
    assert request["headers"]["Authorization"] == "Bearer k"


@pytest.mark.parametrize(
    ("reply", "kind", "requests"),
    [
        ((429, "slow down", {}), "rate_limit", 3),
        ((503, "", {}), "server_error", 3),
        (" \n", "empty_reply", 3),
        (None, "empty_reply", 3),
        ((200, '{"choices": []}', {}), "empty_reply", 3),
        ((200, "<html>", {}), "empty_reply", 3),
        ("half a pair: \ud83d", "empty_reply", 3),
        ((400, "the prompt is too long", {}), "rejected", 1),
        ((401, "wrong key", {}), "no_access", 1),
    ],
)
def test_only_a_failure_that_may_pass_is_retried(model_server, reply, kind, requests):
    model_server.script(reply)
    with pytest.raises(EndpointError) as failure:
        ask(model_server.url)
    assert (failure.value.kind, len(model_server.requests)) == (kind, requests)


def test_pauses_grow_and_honour_retry_after(model_server, monkeypatch):
    pauses = []

    async def sleep(seconds):
        if seconds:
            pauses.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    busy = [(429, "", {"Retry-After": wait}) for wait in ("7", "soon", "86400")]
    model_server.script(*busy, "Hi")
    assert ask(model_server.url, retries=3, first_pause_s=1) == "Hi"
    assert pauses == [7, pytest.approx(1.5, abs=0.5), 60]


def test_silence_is_a_timeout(model_server):
    model_server.script(model_server.SILENCE)
    with pytest.raises(EndpointError) as failure:
        ask(model_server.url, timeout_s=0.05, retries=1)
    assert failure.value.kind == "timeout"


def test_a_closed_port_is_a_connection_failure():
    with socket.socket() as unused, pytest.raises(EndpointError) as failure:
        unused.bind(("127.0.0.1", 0))
        ask(f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
    assert failure.value.kind == "connection"


def test_the_key_is_kept_out_of_errors(model_server):
    model_server.script((401, "sk-secret is not a key", {}))
    with pytest.raises(EndpointError, match=r"HTTP 401: \*\*\* is not a key"):
        ask(model_server.url, api_key="sk-secret")


def test_the_length_limit_takes_its_new_name_when_asked_to(model_server):
    model_server.script((400, "Use 'max_completion_tokens' instead", {}), "Hi")
    assert ask(model_server.url, max_tokens=9, retries=0) == "Hi"
    assert model_server.requests[1]["max_completion_tokens"] == 9
    assert "max_tokens" not in model_server.requests[1]


def test_variables_name_an_endpoint_only_when_both_are_set(no_variables, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "second")
    assert Endpoint.from_environment() is None
    monkeypatch.setenv("API_BASE_URL", "http://localhost/v1")
    with pytest.raises(UsageError, match="MODEL_NAME is not set"):
        Endpoint.from_environment()
    monkeypatch.setenv("MODEL_NAME", "m")
    assert Endpoint.from_environment() == Endpoint("http://localhost/v1", "m", "second")


@pytest.mark.parametrize(
    ("address", "key"),
    [
        ("https://router.huggingface.co/v1", "hub"),
        ("https://Router.HuggingFace.co:443/v1", "hub"),
        ("https://x1.us-east-1.aws.endpoints.huggingface.cloud/v1", "hub"),
        ("https://api.openai.com/v1", "other"),
        ("https://api.groq.com/openai/v1", "other"),
        ("http://localhost:8000/v1", "other"),
        ("https://someones-app.hf.space/v1", "other"),
        ("https://nothuggingface.co/v1", "other"),
        ("https://huggingface.co.example.com/v1", "other"),
        ("https://huggingface.co@example.com/.huggingface.co", "other"),
    ],
)
def test_with_both_keys_only_the_hub_gets_its_token(no_variables, monkeypatch, address, key):
    monkeypatch.setenv("HF_TOKEN", "hub\n")
    assert Endpoint.from_environment(address, "m").api_key == "hub"
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    assert Endpoint.from_environment(address, "m").api_key == key


def test_an_address_needs_its_scheme():
    with pytest.raises(UsageError, match="must start with http"):
        Endpoint("localhost:8000/v1", "m")
