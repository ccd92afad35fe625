import subprocess
import sys

import pytest

from sql_env import SQLEnvironment
from sql_env.errors import UsageError
from sql_env.server.engines.postgres import programs


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """One with the extra, and with nothing but an empty folder in which to find programs."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "_PACKAGED", ())
    monkeypatch.setattr(programs, "_LIBRARY_FOLDERS", ())
    monkeypatch.setattr(programs, "find_spec", lambda name: True)
    return tmp_path


def install(folder, version):
    (folder / "postgres").write_text(f"#!/bin/sh\necho 'postgres (PostgreSQL) {version}'")
    (folder / "postgres").chmod(0o755)


def test_without_the_extra_a_reset_names_it_and_other_episodes_go_on(bare_machine, monkeypatch):
    monkeypatch.setattr(programs, "find_spec", lambda name: None)
    env = SQLEnvironment(return_tensors=None)
    with pytest.raises(UsageError, match="`postgres` extra"):
        env.reset(engine="postgres")
    assert env.reset().engine == "sqlite"
    assert list(env.get_metadata().engines) == ["sqlite"]


def test_without_the_programs_the_error_says_what_to_install(bare_machine):
    with pytest.raises(UsageError, match="apt-get install postgresql libfaketime"):
        SQLEnvironment(return_tensors=None).reset(engine="postgres")


def test_an_old_server_is_refused(bare_machine):
    install(bare_machine, "13.4")
    with pytest.raises(UsageError, match=r"13\.4, but 15 or later"):
        programs.find_programs()


@pytest.mark.skipif(sys.platform != "linux", reason="PostgreSQL episodes need Linux")
def test_without_libfaketime_the_error_names_it(bare_machine):
    install(bare_machine, "17.2")
    with pytest.raises(UsageError, match=r"libfaketime, which stops .*apt-get install"):
        programs.find_clock_library(programs.find_programs())


@pytest.mark.full
def test_a_sqlite_episode_loads_and_starts_nothing_of_postgres():
    program = """
import sys, psutil
from sql_env import SQLEnvironment
env = SQLEnvironment(return_tensors=None)
env.reset(task_id=1)
env.step("SELECT 1")
loaded = [name for name in sys.modules if "postgres." in name or "psycopg" in name]
print(sorted(name.rpartition(".")[2] for name in loaded))
commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
print([command for command in commands if "sqlite.worker" not in command])
"""
    said = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
    assert said.splitlines() == ["['engine', 'programs']", "[]"]
