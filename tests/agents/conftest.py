import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app

MODEL_VARIABLES = ["API_BASE_URL", "MODEL_NAME", "HF_TOKEN", "OPENAI_API_KEY"]
SCRIPT_VARIABLES = ["ENV_URL", "TASK_ID", "EPISODE_SEED", "RUN_ALL_TASKS", "MAX_STEPS"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "headers": self.headers, **body})
        reply = self.server.respond(body)
        if reply is self.server.SILENCE:
            self.server.closing.wait(60)
            return
        if not isinstance(reply, tuple):
            reply = 200, json.dumps({"choices": [{"message": {"content": reply}}]}), {}
        status, text, headers = reply
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    """An OpenAI-compatible endpoint. A reply is text, (status, body, headers) or SILENCE."""

    SILENCE = object()
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.closing = threading.Event()

    def script(self, *replies):
        """Give these replies in turn, and then the last one for ever."""
        left = list(replies)
        self.respond = lambda _: left.pop(0) if len(left) > 1 else left[0]


@pytest.fixture
def no_variables(monkeypatch):
    for name in MODEL_VARIABLES + SCRIPT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def model_server(no_variables):
    with ModelServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(scope="session")
def pets(make_tasks):
    """Three tasks with one answer, on data where a query can pass by luck."""
    script = """
        CREATE TABLE pets (name TEXT, age INT);
        INSERT INTO pets VALUES ('Rex', 3), ('Tom', 9), ('Kit', 1), ('Max', 7);
    """
    return make_tasks(script, *["SELECT count(*) FROM pets WHERE age > 5"] * 3)


@pytest.fixture
def evaluate(tmp_path, pets, model_server):
    """evaluate(*flags) runs `sql-env eval` on `pets` with `model_server`, into `evaluate.out`."""

    def run(*flags):
        where = ["--data", pets, "--split", "own", "--out", run.out, "--concurrency", 1]
        who = ["--policy", "endpoint", "--base-url", model_server.url, "--model", "m"]
        words = ["eval", *where, *who, "--retries", 0, "--json", *flags]
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    run.out = tmp_path / "run.jsonl"
    return run
