import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sql_env.server.grading.prepared.cache import Store, _checksum, name_of

NAME = name_of("a value")
VALUE = {"rows": [(1, 2.5, "é", b"\0", None), (2**62, float("inf"), "", b"", None)]}

WRITER = """
import sys
from pathlib import Path
from sql_env.server.grading.prepared.cache import Store

store, name, mark = Store(Path(sys.argv[1]), 50_000_000), sys.argv[2], sys.argv[3]
with store.claim(name) if mark == "c" else memoryview(b""):
    assert store.write(name, mark * 2_000_000)
    print(flush=True)
    while True:
        store.write(name, mark * 2_000_000)
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "prepared", 50_000_000)


@pytest.fixture
def start_writer(store):
    """A process that writes one value over and over."""
    started = []

    def start(mark):
        command = [sys.executable, "-P", "-c", WRITER, store.folder, NAME, mark]
        started.append(writer := subprocess.Popen(command, stdout=subprocess.PIPE))
        assert writer.stdout.readline()
        return writer

    yield start
    for writer in started:
        writer.kill()
        writer.communicate()


def file_of(store, name=NAME):
    [path] = store.folder.glob(f"*/{name}")
    return path


def test_a_value_comes_back_as_it_was(store):
    assert store.read(NAME) is None
    assert store.write(NAME, VALUE)
    assert Store(store.folder, 1).read(NAME) == VALUE


def test_any_damage_reads_as_absent(store):
    store.write(NAME, VALUE)
    whole = (path := file_of(store)).read_bytes()
    for n in range(len(whole)):
        for damaged in (whole[:n], whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :]):
            path.write_bytes(damaged)
            assert store.read(NAME) is None


def test_a_file_under_another_name_reads_as_absent(store):
    store.write(NAME, VALUE)
    store.write(other := name_of("another"), 1)
    file_of(store).replace(file_of(store, other))
    assert store.read(other) is None


def test_only_plain_data_is_read(store):
    store.write(NAME, VALUE)
    body = pickle.dumps(Path("an object"))
    file_of(store).write_bytes(_checksum(NAME, body) + body)
    assert store.read(NAME) is None


def test_the_size_is_bounded_and_what_is_in_use_stays(tmp_path):
    store = Store(tmp_path, 200_000)
    (own := tmp_path / "ab" / "notes.txt").parent.mkdir()
    own.write_text("Not the store's.")
    store.write(NAME, VALUE)
    for n in range(120):
        assert store.write(name_of(n), bytes(5000))
        os.utime(file_of(store, name_of(n)), (n + 1, n + 1))
        os.utime(file_of(store), (0, 0))
        assert store.read(NAME) == VALUE
        assert store.size() <= store.capacity
    assert store.read(name_of(0)) is None
    assert store.read(name_of(119)) == bytes(5000)
    assert not store.write(name_of("too large"), bytes(100_000))
    assert own.exists()


def test_a_folder_that_cannot_be_made_keeps_nothing_and_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "prepared", 1_000_000)
    with store.claim(NAME):
        assert not store.write(NAME, VALUE)
        assert not store.write(NAME, VALUE)
    assert store.read(NAME) is None
    assert caplog.text.count("SQL_ENV_CACHE") == 1


@pytest.mark.full
def test_a_reader_sees_a_whole_value_while_two_processes_write(store, start_writer):
    start_writer("a"), start_writer("b")
    seen, deadline = [], time.monotonic() + 30
    while (len(seen) < 50 or not {"a", "b"} <= set(seen)) and time.monotonic() < deadline:
        value = store.read(NAME)
        assert value in ("a" * 2_000_000, "b" * 2_000_000)
        seen.append(value[0])
    assert {"a", "b"} == set(seen)


def test_a_writer_killed_in_mid_write_leaves_the_value_and_no_claim(store, start_writer):
    writer = start_writer("c")
    while True:
        writer.send_signal(signal.SIGSTOP)
        os.waitpid(writer.pid, os.WUNTRACED)
        if drafts := list(store.folder.glob("*/*.draft")):
            break
        writer.send_signal(signal.SIGCONT)
        time.sleep(0.001)
    writer.kill()
    with store.claim(NAME):
        assert store.read(NAME) == "c" * 2_000_000
    assert Store(store.folder, 100_000).write(NAME, VALUE)
    assert store.read(NAME) == VALUE
    assert store.size() <= 100_000, f"{drafts} must count, and go when room is needed"
