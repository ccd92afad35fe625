import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def run():
    """run(*command) gives its stdout, or fails the test with all that it printed."""

    def run(*command, cwd=None, **variables):
        done = subprocess.run(
            command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run


@pytest.fixture(scope="session")
def source_files(run):
    """What a clone would hold if everything were committed now."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [Path(name) for name in listed.split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="session")
def checkout(source_files, run, tmp_path_factory):
    """A git repository of those files, with nothing else in it."""
    folder = tmp_path_factory.mktemp("checkout")
    for file in source_files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, folder / file)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-nm", "Snapshot"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="session")
def find_python():
    """find_python("3.11") gives an installed interpreter: this one, uv's, PATH's or pyenv's."""

    def find(request):
        pyenv = Path(os.getenv("PYENV_ROOT", "~/.pyenv")).expanduser()
        # pyenv's shims hide every version but the selected one.
        folders = [
            Path(sys.base_prefix, "bin"),
            *sorted(pyenv.glob("versions/3.1[1-9]*/bin"))[::-1],
        ]
        path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
        found = subprocess.run(
            [shutil.which("uv") or "uv", "python", "find", "--system", "--no-project", request],
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert found.returncode == 0, f"Install one: uv python install '{request}'\n{found.stderr}"
        return Path(found.stdout.strip()).resolve()

    return find


@pytest.fixture(scope="session")
def serving():
    """`with serving(start) as (process, url)`, where start(port) gives a server's process."""

    @contextmanager
    def serving(start):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with start(str(port)) as process:
            try:
                deadline = time.monotonic() + 300
                while not _listening(port):
                    assert process.poll() is None, "the server stopped as it started"
                    assert time.monotonic() < deadline, "the server did not start"
                    time.sleep(0.1)
                yield process, f"http://127.0.0.1:{port}"
            finally:
                process.terminate()

    return serving


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def gold():
    """The answer to ecommerce/1."""
    return json.loads((ROOT / "data/ecommerce.jsonl").read_text().partition("\n")[0])["query"]
