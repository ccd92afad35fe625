"""The Dockerfiles' own steps, carried out by engine.py. No build here reaches Spider's hosts."""

import hashlib
import json
import shutil
import socket
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from sql_env import SQLAction, SQLEnvClient
from sql_env.server.chat.tokenizers import load_chat
from sql_env.tests.packaging.engine import BuildError, Engine

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's mount namespaces"),
]

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRANGER, NOBODY = 54321, 65534
WARNING = "WARNING: SPIDER WAS NOT FETCHED"


@pytest.fixture(scope="module")
def engine(root, find_python, tmp_path_factory):
    return Engine(root, partial(tmp_path_factory.mktemp, "image"), find_python)


@pytest.fixture(scope="module")
def image(engine, spider, tmp_path_factory):
    """With a tokenizer, and with Spider from a loopback server."""
    folder = tmp_path_factory.mktemp("mirror")
    archive = Path(shutil.make_archive(folder / "spider", "zip", spider.parent, spider.name))
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever).start()
        try:
            return engine.build(
                "Dockerfile",
                SPIDER_URL=f"http://127.0.0.1:{mirror.server_port}/spider.zip",
                SPIDER_SHA256=hashlib.sha256(archive.read_bytes()).hexdigest(),
                TOKENIZER=TOKENIZER,
            )
        finally:
            mirror.shutdown()


@pytest.fixture(scope="module")
def closed_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/spider.zip"


@pytest.fixture(scope="module")
def contain(serving):
    """Runs an image's command, on loopback in place of every address."""

    def contain(image, **options):
        loopback = {name: "127.0.0.1" for name, value in image.env.items() if value == "0.0.0.0"}
        assert loopback, "the image must listen beyond its own container"
        return serving(
            lambda port: image.start(image.command, loopback | {"PORT": port}, **options)
        )

    return contain


@pytest.fixture
def stage(checkout, tmp_path):
    """stage(project) gives the folder that `openenv push` would upload, and its Space's card."""
    from openenv.cli.commands import push

    def stage(project):
        source, staged = checkout / project, tmp_path / "staged"
        name, _ = push._validate_openenv_directory(source)
        push._prepare_staging_directory(source, name, staged, push.DEFAULT_PUSH_IGNORE_PATTERNS)
        return staged, yaml.safe_load((staged / "README.md").read_text().split("---")[1])

    return stage


def health(image, url, **options):
    return image.run(image.health_check, {"PORT": url.rpartition(":")[2]}, **options)[0]


def answer(url, task_id, sql):
    with SQLEnvClient(url, return_tensors=None).sync() as env:
        env.reset(task_id=task_id, mode="exam")
        return env.step(SQLAction(action_type="answer", action_description=sql)).observation


def test_the_context_holds_no_environment_secret_or_test(engine):
    parts = {file.name for file in engine.context.rglob("*")}
    assert {"uv.lock", "py.typed", "cache_env"} <= parts
    assert not parts & {".git", ".venv", ".gitignore", "tests", "long_context_retrieval"}


def test_the_image_is_slim_and_runs_as_uid_1000_on_port_7860(image):
    installed = {path.name for path in image.path("/app/venv").glob("lib/*/site-packages/*")}
    assert {"sql_env", "transformers"} <= installed
    assert not installed & {"torch", "gradio", "pandas", "pytest", "uv"}
    assert image.run(["id", "-u"]) == (0, "1000\n")
    assert image.ports == [image.env["PORT"]] == ["7860"]
    assert WARNING not in image.log


def test_any_uid_serves_the_baked_data_on_a_read_only_root_from_start_to_stop(
    image, contain, spider
):
    locked = {"uid": STRANGER, "read_only": True}
    with contain(image, **locked) as (process, url):
        assert health(image, url, **locked) == 0
        server = psutil.Process(process.pid)
        idle = sum(p.memory_info().rss for p in [server, *server.children(recursive=True)])
        print(f"Idle memory: {idle / 1e6:.0f} MB")
        assert idle < 400e6

        gold = json.loads((spider / "dev.json").read_text())[0]["query"]
        seen = answer(url, "spider-dev/0", gold)
        assert seen.final_score == 1.0
        assert seen.tokenizer_id == load_chat(TOKENIZER).fingerprint

        image.path("/app/data/spider/database/singer/singer.sqlite").unlink()
        assert health(image, url, **locked) == 1, "the check fails once a database has gone"

        with SQLEnvClient(url).sync() as env:
            env.reset()
            process.terminate()
            assert process.wait(60) == 0, "SIGTERM ends it cleanly, even with a session open"
    assert health(image, url, **locked) == 1


def test_a_failed_fetch_warns_and_the_built_in_tasks_play_with_nothing_writable(
    engine, closed_url, contain, gold
):
    image = engine.build("Dockerfile", SPIDER_URL=closed_url)
    assert WARNING in image.log
    locked = {"uid": STRANGER, "read_only": True, "shm": False}
    status, output = image.run(["python", "-c", "import tempfile; tempfile.mkdtemp()"], **locked)
    assert status and "No usable temporary directory" in output

    with contain(image, **locked) as (_, url):
        splits = httpx.get(f"{url}/health").json()["splits"]
        assert splits.keys() == {"ecommerce", "school", "dialogues", "repairs", "writes"}
        assert httpx.get(url, follow_redirects=True).url.path.startswith("/web")
        assert answer(url, "ecommerce/1", gold).final_score == 1.0
        endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
        assert answer(url, "ecommerce/1", endless).error.kind == "limit"


def test_postgres_can_be_built_in(engine, image, contain):
    assert not list(image.path("/app/venv").glob("lib/*/site-packages/psycopg*"))
    with_postgres = engine.build("Dockerfile", SPIDER="0", POSTGRES="1")
    with_postgres.env["SQL_ENV_ENGINE"] = "postgres"
    # The image's own user has a name only in the image's /etc, for which this machine's stands in.
    with contain(with_postgres, uid=NOBODY) as (_, url):
        seen = answer(url, "ecommerce/1", "SELECT count(*) FROM orders WHERE order_id::text = ''")
        assert (seen.engine, seen.error, seen.correct) == ("postgres", None, False)


def test_spider_can_be_left_out_and_a_bad_tokenizer_fails_the_build(engine, closed_url):
    with pytest.raises(BuildError, match="/no/such/tokenizer") as failure:
        engine.build(
            "Dockerfile", SPIDER="0", SPIDER_URL=closed_url, TOKENIZER="/no/such/tokenizer"
        )
    assert WARNING not in str(failure.value)


def test_the_space_that_is_staged_for_sqlenv_has_the_same_steps_and_files(engine, stage):
    staged, card = stage(".")
    steps = (staged / "Dockerfile").read_text().replace("ENV ENABLE_WEB_INTERFACE=true\n", "")
    assert steps == (engine.context / "Dockerfile").read_text()
    assert (card["app_port"], card["base_path"]) == (7860, "/web")
    files = [file.relative_to(engine.context) for file in engine.context.rglob("*.py")]
    assert [file for file in [*files, "uv.lock"] if not (staged / file).is_file()] == []


def test_the_space_that_is_staged_for_the_cache_environment_installs(stage, run):
    staged, _ = stage("envs/cache_env")
    run("uv", "sync", "--locked", "--extra", "dev", cwd=staged, UV_PROJECT_ENVIRONMENT=".venv")
    assert "--workers" in run(staged / ".venv/bin/cache-server", "--help")
    run(staged / ".venv/bin/python", "-c", "import inference, pytest", cwd=staged)


@pytest.mark.parametrize("context", ["root", "space"])
def test_the_cache_environments_image_plays_an_episode(
    context, engine, contain, stage, find_python, tmp_path_factory
):
    staged, card = stage("envs/cache_env")
    if context == "root":
        image = engine.build("envs/cache_env/Dockerfile")
    else:
        engine = Engine(staged, partial(tmp_path_factory.mktemp, "image"), find_python)
        image = engine.build("Dockerfile")
    assert image.ports == [image.env["PORT"]] == [str(card["app_port"])]
    locked = {"uid": STRANGER, "read_only": True, "shm": False}
    with contain(image, **locked) as (process, url), httpx.Client(base_url=url) as http:
        assert health(image, url, **locked) == 0
        assert http.get(card["base_path"]).status_code == 200
        http.post("/reset", json={"seed": 1})
        for _ in range(10):
            reply = http.post("/step", json={"action": {"type": "refresh", "key": "item_0"}}).json()
        assert reply["done"] and 0 <= reply["observation"]["final_score"] <= 1
        process.terminate()
        assert process.wait(60) == 0
    assert health(image, url) == 1
