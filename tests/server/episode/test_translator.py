import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sql_env.errors import UsageError
from sql_env.server.episode.translator import Translator, TranslatorError

KEY = "sk-secret"


class Endpoint(ThreadingHTTPServer):
    """A model on loopback. It sends `body`, and then stalls or trickles if told to."""

    status, body, then = 200, b"", None

    def says(self, content):
        self.body = json.dumps({"choices": [{"message": {"content": content}}]}).encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen = self.path, self.headers["Authorization"], payload
        with suppress(ConnectionError):
            self.send_response(self.server.status)
            self.end_headers()
            self.wfile.write(self.server.body)
            while self.server.then and not self.server.over.wait(0.01):
                self.wfile.write(b" " if self.server.then == "trickle" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with Endpoint(("127.0.0.1", 0), Handler) as server:
        server.url, server.over = f"http://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def translator(endpoint):
    return Translator(f"{endpoint.url}/v1/", "tiny", KEY)


def test_the_model_gets_the_request_the_schema_and_the_key(endpoint, translator):
    endpoint.says("<think>SELECT 0</think>Sure:\n```sql\nSELECT avg(n) FROM t\n```")
    assert translator.to_sql("the average {n}", "t(n INT)", "SQLite") == "SELECT avg(n) FROM t"
    path, authorization, payload = endpoint.seen
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (payload["model"], payload["temperature"]) == ("tiny", 0)
    assert "t(n INT)" in payload["messages"][0]["content"]
    assert payload["messages"][1] == {"role": "user", "content": "the average {n}"}


def test_ollamas_bare_address_works_without_a_key(endpoint):
    endpoint.says("SELECT 1")
    assert Translator(endpoint.url, "tiny").to_sql("one", "", "SQLite") == "SELECT 1"
    assert endpoint.seen[:2] == ("/v1/chat/completions", None)


def test_only_a_listed_table_is_ever_picked(endpoint, translator):
    for reply, table in [
        ("<think>Courses?</think>`students`.", "Students"),
        ("Teachers", None),
        ("NONE: it is not in Courses", None),
        ("<think>maybe it is Courses", None),
    ]:
        endpoint.says(reply)
        assert translator.pick_table("the pupils", ["Students", "Courses"]) == table


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (401, f"bad key {KEY}".encode(), "HTTP 401"),
        (200, b"<html>", "not a chat completion"),
        (200, b'{"choices": []}', "not a chat completion"),
        (200, b'{"choices": [{"message": {"content": null}}]}', "empty"),
        (200, b'{"choices": [{"message": {"content": "I cannot help."}}]}', "no SQL"),
        (200, b" " * (2 << 20), "too long"),
    ],
    ids=["refused", "html", "no choice", "no content", "no sql", "huge"],
)
def test_a_bad_reply_names_its_cause_and_no_secret(endpoint, translator, status, body, cause):
    endpoint.status, endpoint.body = status, body
    with pytest.raises(TranslatorError, match=cause) as raised:
        translator.to_sql("anything", "", "SQLite")
    assert KEY not in str(raised.value)
    assert "127.0.0.1" not in str(raised.value)


@pytest.mark.parametrize("then", ["stall", "trickle"])
def test_a_reply_that_never_ends_times_out(endpoint, then):
    endpoint.then = then
    translator = Translator(endpoint.url, "tiny", timeout_s=0.1)
    with pytest.raises(TranslatorError, match=r"within 0\.1 s"):
        translator.to_sql("anything", "", "SQLite")


def test_a_model_that_is_down_cannot_be_reached(endpoint, translator):
    endpoint.shutdown()
    endpoint.server_close()
    with pytest.raises(TranslatorError, match=r"^The endpoint cannot be reached$"):
        translator.pick_table("anything", ["t"])


@pytest.mark.parametrize(
    ("url", "key"),
    [("localhost:11434", None), ("http://h:port", None), ("http://127.0.0.1", "a\nb")],
)
def test_a_malformed_setting_is_refused_at_once(url, key):
    with pytest.raises(UsageError, match="translator's"):
        Translator(url, "tiny", key)
