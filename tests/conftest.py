import gc
import json
import multiprocessing
import os
import shutil
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from sql_env.server.files import spider_folder
from sql_env.startup import skip_stock_web_ui

skip_stock_web_ui()
# TRL reports each trainer that is made to Hugging Face. The hub's client reads this on import.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Each httpx client would load every certificate again, which takes longer than most tests.
ssl.create_default_context = cache(ssl.create_default_context)

# Read on import, before `clean_environment` hides the variables. See docs/testing.md.
TEST_DATA = os.getenv("SQL_ENV_TEST_DATA")
FETCHED_SPIDER = spider_folder()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD_PETS = "SELECT name FROM pets WHERE age > 5"


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Spread the whole quick suite over the cores. Chosen tests start sooner in one process."""
    option = config.option
    is_whole = not option.file_or_dir and not option.keyword and option.markexpr.startswith("not")
    is_unset = getattr(option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if is_whole and is_unset and not (option.usepdb or option.collectonly):
        option.numprocesses, option.dist = min(os.cpu_count() or 1, 4), "worksteal"
    return (yield)


def pytest_collection_finish():
    """Collect garbage as a server does, so that no collection goes through all the imports."""
    gc.freeze()
    gc.set_threshold(10_000, 3, 3)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """Keep the developer's own settings and downloaded data out of every test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SQL_ENV_")]:
            patch.delenv(name)
        patch.setenv("SQL_ENV_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Each child process would otherwise compile the whole dependency tree again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session")
def public_data():
    if not TEST_DATA:
        pytest.skip("SQL_ENV_TEST_DATA is not set: see docs/testing.md")
    return Path(os.path.abspath(os.path.expanduser(TEST_DATA)))


@pytest.fixture(scope="session")
def cases(public_data):
    """The folder of small inputs, each with its right result, that lies beside the public data."""
    if not (folder := public_data.parent / "cases").is_dir():
        pytest.skip(f"there is no {folder}: see docs/testing.md")
    return folder


@pytest.fixture(scope="session")
def spider(request, tmp_path_factory):
    """Spider without its test split and its three largest databases, as the counts assume."""
    if not TEST_DATA and not FETCHED_SPIDER.is_dir():
        pytest.skip("Spider is absent: run `sql-env data fetch spider`, or set SQL_ENV_TEST_DATA")
    source = request.getfixturevalue("public_data") / "spider" if TEST_DATA else FETCHED_SPIDER
    left_out = shutil.ignore_patterns("test*", "wta_1", "baseball_1", "soccer_1")
    if not any(left_out(folder, os.listdir(folder)) for folder in (source, source / "database")):
        return source
    links = tmp_path_factory.mktemp("public") / "spider"
    return shutil.copytree(source, links, ignore=left_out, copy_function=os.symlink)


@pytest.fixture
def tokenizer():
    """A real chat model's, which a test may change."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture
def tiny_model(tokenizer):
    """That model's architecture, with a few random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    set_seed(0)
    sizes = {"hidden_size": 18, "head_dim": 2, "intermediate_size": 16, "num_hidden_layers": 2}
    config = AutoConfig.from_pretrained(SMOLLM2, **sizes)
    config.initializer_range = 0.5  # Wide weights, so that a wrong position or mask shows.
    return AutoModelForCausalLM.from_config(config, dtype="float32").eval()


@pytest.fixture(scope="session")
def make_database(tmp_path_factory):
    """make_database(script) gives the path of a new SQLite file, alone in its folder."""

    def make(script):
        path = tmp_path_factory.mktemp("data") / "db.sqlite"
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
        return path

    return make


@pytest.fixture(scope="session")
def make_tasks(make_database):
    """make_tasks(script, *golds) gives a task file whose ids are own/0, own/1 and so on."""

    def make(script, *golds, **fields):
        path = make_database(script).with_name("own.jsonl")
        tasks = [{"db": "db.sqlite", "question": "What is it?", "query": g} | fields for g in golds]
        path.write_text("".join(json.dumps(task) + "\n" for task in tasks))
        return path

    return make


@pytest.fixture(scope="session")
def every_kind(make_database):
    """A task file with the tasks vets/talk, vets/chat, vets/fix and vets/drop."""
    path = make_database("""
        CREATE TABLE pets (id INTEGER PRIMARY KEY, name TEXT, age INT);
        CREATE TABLE visits (pet INT REFERENCES pets (id) ON DELETE CASCADE, cost INT);
        INSERT INTO pets VALUES (1, 'Rex', 3), (2, 'Tom', 9), (3, 'Kit', 1), (4, 'Max', 7);
        INSERT INTO visits VALUES (1, 30), (2, 45), (2, 10);
    """).with_name("vets.jsonl")
    turns = [
        {"question": "Name the pets with an age above 5.", "query": OLD_PETS},
        {"question": "How many of those are there?", "query": OLD_PETS.replace("name", "count(*)")},
        {"question": "What is the total cost of visits?", "query": "SELECT sum(cost) FROM visits"},
    ]
    tasks = [
        {"id": "talk", "kind": "dialogue", "turns": turns},
        {"id": "chat", "kind": "dialogue", "turns": turns[:2]},
        {"id": "fix", "kind": "repair", **turns[0], "faulty_query": OLD_PETS.replace(">", "<")},
        {
            "id": "drop",
            "kind": "write",
            "question": "Delete the pets with an age above 5.",
            "query": "DELETE FROM pets WHERE age > 5",
        },
    ]
    path.write_text("".join(json.dumps({"db": "db.sqlite", **task}) + "\n" for task in tasks))
    return path


@pytest.fixture
def in_fork():
    """in_fork(work) gives what `work()` returns in a forked child."""

    def run(work):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        child = context.Process(target=lambda: theirs.send(work()))
        child.start()
        theirs.close()
        try:
            assert ours.poll(60), "the child hangs"
            return ours.recv()
        finally:
            child.kill()
            child.join()

    return run


class Server:
    """The real `server` command, on loopback."""

    def __init__(self, flags, variables):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.ws_url = f"ws://127.0.0.1:{port}/ws"
        self.variables = {name: str(value) for name, value in variables.items()}
        self._command = [sys.executable, "-P", "-m", "sql_env.server.app", f"--port={port}", *flags]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, env=os.environ | self.variables)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                with socket.create_connection(("127.0.0.1", httpx.URL(self.url).port)):
                    httpx.get(f"{self.url}/health", timeout=120)
                    return
            except OSError:
                time.sleep(0.05)
        self.stop()
        pytest.fail("the server did not start")

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)


def _server_starter():
    with ExitStack() as stack:

        def start(*flags, **variables):
            server = Server(flags, variables)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture
def start_server():
    """start_server(*flags, **variables) gives a server that lasts for one test."""
    yield from _server_starter()


@pytest.fixture(scope="session")
def start_lasting_server(clean_environment):
    yield from _server_starter()


@pytest.fixture(scope="session")
def server(start_lasting_server):
    """A server with the default settings, which tests share."""
    return start_lasting_server()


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


@pytest.fixture
def write_database():
    def make(path, script="CREATE TABLE t(n); INSERT INTO t VALUES (1)"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {script}")
        return path

    return make


@pytest.fixture
def make_spider(write_database):
    """Write a folder in Spider's layout, in which the first dev task has no database."""

    def make(folder):
        write_database(folder / "database/pets/pets.sqlite")
        write_database(folder / "test_database/zoo/zoo.sqlite")
        for name, databases in {
            "train_spider": ["pets", "pets"],
            "dev": ["lost", "pets"],
            "test": ["zoo"],
        }.items():
            tasks = [
                {"db_id": db, "query": "SELECT n FROM t", "question": "N?", "sql": {"from": {}}}
                for db in databases
            ]
            (folder / f"{name}.json").write_text(json.dumps(tasks, indent=4))
        (folder / "tables.json").write_text('[{"db_id": "pets"}]')
        return folder

    return make
