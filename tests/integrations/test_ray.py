"""One real cluster, on loopback, serves every test here."""

import asyncio
import io
import ipaddress
import re
import secrets
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack, nullcontext, redirect_stderr
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from sql_env import SQLEnvClient, SQLEnvironment
from sql_env.agents.runs.run_file import read_run
from sql_env.cli.main import app
from sql_env.errors import UsageError
from sql_env.integrations.ray_cluster import ray_cluster
from sql_env.integrations.ray_serve import application

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

ACTIONS = ["DESCRIBE pets", "QUERY SELECT 2", "SAMPLE pets", "ANSWER SELECT count(*) FROM pets"]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray saves one in the home folder
        patch.setenv("RAY_worker_niceness", "0")  # or on a busy machine its workers starve
        with ray_cluster("local", cpus=2) as address:
            yield address


@pytest.fixture(scope="module")
def pets(make_tasks):
    script = "CREATE TABLE pets (name TEXT); INSERT INTO pets VALUES ('Rex'), ('Tom')"
    return make_tasks(script, "SELECT count(*) FROM pets", "SELECT name FROM pets")


@pytest.fixture(scope="module")
def printed():
    return io.StringIO()


@pytest.fixture(scope="module")
def replicas_url(cluster, pets, printed):
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    with redirect_stderr(printed):
        replicas = application({"replicas": "2", "cpus": "0.01", "data": str(pets)})
    serve.run(replicas)
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def our_processes(title=""):
    import psutil

    found = psutil.Process().children(recursive=True)
    return [p for p in found if " ".join(p.as_dict(["cmdline"])["cmdline"] or ()).startswith(title)]


def evaluate(out, *flags):
    assert CliRunner().invoke(app, ["eval", "--out", str(out), *flags]).exit_code == 0
    return read_run(out)


def test_a_spread_run_of_every_kind_equals_a_local_one(cluster, every_kind, tmp_path):
    flags = ["--data", str(every_kind), "--split", "vets", "--samples", "2"]
    command = [sys.executable, "-P", "-m", "sql_env.cli.main", "eval", "--ray", cluster, *flags]
    subprocess.run([*command, "--out", tmp_path / "ray.jsonl"], check=True)
    spread = read_run(tmp_path / "ray.jsonl")
    assert spread == evaluate(tmp_path / "local.jsonl", *flags)
    assert len(spread.episodes["vets/talk", 1].turns) == 3


def test_a_spread_run_equals_a_local_one_though_a_worker_is_killed(cluster, tmp_path):
    out, flags = tmp_path / "ray.jsonl", ["--limit", "6", "--samples", "40", "--verifier", "bird"]
    command = [sys.executable, "-P", "-m", "sql_env.cli.main", "eval", "--ray", cluster, *flags]
    with subprocess.Popen([*command, "--out", out], stderr=subprocess.PIPE, text=True) as run:
        while run.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") > 1):
            time.sleep(0.01)
        # The worker that has used the most CPU is one that has started, and so holds episodes.
        max(our_processes("ray::_Worker"), key=lambda worker: worker.cpu_times().user).kill()
        _, stderr = run.communicate(timeout=300)
    assert run.returncode == 0, stderr
    assert "A Ray worker died" in stderr
    assert read_run(out) == evaluate(tmp_path / "local.jsonl", *flags)


def test_the_manuals_examples_run(cluster, tmp_path, capsys):
    """Serve runs once in a cluster, so this comes before the tests that share their replicas."""
    from ray import serve

    page = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
    line, program = re.findall(r"test_ray.py -->\n```\w+\n(.*?)```", page, re.DOTALL)
    flags = line.partition("sql-env")[2].replace("local", cluster).split()
    command = [sys.executable, "-P", "-m", "sql_env.cli.main", *flags, "--limit", "2"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert len(read_run(tmp_path / "run.jsonl").episodes) == 2

    program = program.replace('ray_cluster("local")', "running").replace("8000", str(free_port()))
    try:
        exec(program, {"running": nullcontext()})
    finally:
        serve.shutdown()
    assert "ecommerce/1" in capsys.readouterr().out.splitlines()


def test_replicas_give_the_run_that_one_process_does(replicas_url, pets, tmp_path):
    flags = ["--split", "own", "--samples", "8", "--concurrency", "16"]
    served = evaluate(tmp_path / "served.jsonl", *flags, "--url", replicas_url)
    assert served == evaluate(tmp_path / "local.jsonl", *flags, "--data", str(pets))


def test_replicas_refuse_http_episodes_and_serve_the_rest(replicas_url):
    refusal = httpx.post(f"{replicas_url}/reset")
    assert (refusal.status_code, refusal.json()["code"]) == (501, "WEBSOCKET_ONLY")
    assert httpx.get(f"{replicas_url}/health").json()["splits"]["own"] == 2


def test_replicas_share_the_key_that_guards_own_data(replicas_url, printed):
    def statuses(key):
        headers = {"X-Forwarded-For": "203.0.113.1", "X-API-Key": key}
        return {httpx.get(f"{replicas_url}/tasks", headers=headers).status_code for _ in range(30)}

    key = printed.getvalue().partition("API key: ")[2].split()[0]
    assert (statuses(""), statuses(key)) == ({401}, {200})


def test_a_session_that_is_asked_to_close_closes_cleanly(replicas_url):
    with connect(replicas_url.replace("http", "ws") + "/ws", proxy=None) as session:
        session.send('{"type": "close"}')
        with pytest.raises(ConnectionClosedOK):
            session.recv(60)


def test_the_cluster_keeps_to_loopback(replicas_url):
    addresses = [
        ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
        for process in our_processes()
        for connection in process.as_dict(["net_connections"])["net_connections"] or ()
        for end in (connection.laddr, connection.raddr)
        if end
    ]
    assert addresses
    assert not [address for address in addresses if not address.is_loopback]
    # This is the process that would ask the clouds' metadata services.
    commands = [p.as_dict(["cmdline"])["cmdline"] or () for p in our_processes()]  # some have ended
    assert any(commands)
    assert not [command for command in commands if "dashboard/dashboard.py" in " ".join(command)]


def test_killing_a_replica_in_mid_episode_loses_nothing(replicas_url, pets):
    options = {"task_id": "own/0", "episode_id": "e"}
    local = SQLEnvironment(data=pets, return_tensors=None)
    expected = [local.reset(**options), *map(local.step, ACTIONS)]

    async def play():
        async with AsyncExitStack() as stack:
            clients = [SQLEnvClient(replicas_url, return_tensors=None) for _ in range(24)]
            for client in clients:
                await stack.enter_async_context(client)
            turns = [await asyncio.gather(*(client.reset(**options) for client in clients))]
            sockets = [client._ws for client in clients]
            for number, action in enumerate(ACTIONS):
                if number == 2:
                    our_processes("ray::ServeReplica")[0].kill()
                turns.append(await asyncio.gather(*(client.step(action) for client in clients)))
            return turns, sum(c._ws is not was for c, was in zip(clients, sockets, strict=True))

    turns, moved = asyncio.run(play())
    assert 0 < moved < 24
    for turn, observation in zip(turns, expected, strict=True):
        assert all(result.observation == observation for result in turn)


@pytest.mark.parametrize(
    ("args", "message"),
    [({"replica": 2}, "Unknown argument 'replica'"), ({"replicas": "1.5"}, "a whole number")],
)
def test_a_bad_argument_is_named(cluster, args, message):
    with pytest.raises(UsageError, match=message):
        application(args)
