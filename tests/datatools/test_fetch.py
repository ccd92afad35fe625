import hashlib
import io
import json
import shutil
import stat
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from filelock import FileLock

from sql_env.datatools import fetch as fetching
from sql_env.datatools.fetch import fetch_spider
from sql_env.errors import DataError, UsageError
from sql_env.server.tasks.catalogue import load_catalogue


class Host(HTTPServer):
    """Serves `content` with ranges. Each request first takes its cue from `script`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.content, self.script, self.offsets = b"", [], []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, size = self.server, len(self.server.content)
        cue = host.script.pop(0) if host.script else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        host.offsets.append(start)
        if cue == "redirect":
            self.reply(302, {"Location": "/elsewhere"})
        elif cue == "quota":
            self.reply(200, {"Content-Type": "text/html"}, b"Quota exceeded")
        elif isinstance(cue, int):
            self.reply(cue, {})
        elif start >= size:
            self.reply(416, {"Content-Range": f"bytes */{size}"})
        elif start and cue != "ignore range":
            headers = {"Content-Range": f"bytes {start}-{size - 1}/{size}"}
            self.reply(206, headers, host.content[start:], cut=cue == "cut")
        else:
            self.reply(200, {}, host.content, cut=cue == "cut")

    def reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:100] if cut else body)

    def log_message(self, *_):
        pass


def zipped(folder, extra=()):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, Path("spider_data", path.relative_to(folder)))
        for name, data in extra:
            archive.writestr(name, data)
    return content.getvalue()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(fetching, "SOURCES", ())  # No test may reach the real hosts.
    monkeypatch.setattr(fetching, "_PAUSES", (0, 0, 0))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, make_spider):
    return make_spider(tmp_path / "source")


@pytest.fixture
def host(folder, monkeypatch):
    """Stand in for both of Spider's hosts."""
    with Host() as host:
        host.content = zipped(folder)
        monkeypatch.setattr(fetching, "SOURCES", (f"{host.url}/official", f"{host.url}/copy"))
        monkeypatch.setattr(fetching, "SHA256", hashlib.sha256(host.content).hexdigest())
        threading.Thread(target=host.serve_forever, args=(0.005,)).start()
        yield host
        host.shutdown()


@pytest.fixture
def install(tmp_path):
    def install(content, **options):
        (tmp_path / "given.zip").write_bytes(content)
        return fetch_spider(str(tmp_path / "given.zip"), **options)

    return install


def left_in(cache):
    return [path.name for path in cache.iterdir() if path.name != "spider.lock"]


def test_a_fetched_spider_is_found_with_no_setting(host, cache):
    seen = []
    assert fetch_spider(on_progress=lambda *progress: seen.append(progress))
    assert load_catalogue().get("spider-test/0").database.name == "zoo"
    assert left_in(cache) == ["spider"]
    assert ("Downloading", len(host.content), len(host.content)) in seen
    assert seen[-1][0] == "Unpacking"
    assert not fetch_spider()
    assert host.offsets == [0]


@pytest.mark.full
def test_the_real_data_arrives_whole_over_a_broken_connection(host, spider, cache):
    host.content, host.script = zipped(spider), ["cut"]
    fetch_spider(host.url, sha256=hashlib.sha256(host.content).hexdigest().upper())
    assert len(load_catalogue().splits["spider-dev"]) == 972
    for path in spider.rglob("*.*"):
        assert (cache / "spider" / path.relative_to(spider)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("script", "offsets"),
    [
        (["cut"] * 4, [0, 100, 200, 300, 400]),
        (["cut", "redirect"], [0, 100, 100]),
        (["cut", "ignore range"], [0, 100]),
        ([503], [0, 0]),
        (["quota"], [0, 0]),
        (["cut", 403], [0, 100, 100]),
    ],
)
def test_a_download_survives_trouble_and_keeps_what_it_has(host, cache, script, offsets):
    host.script = list(script)
    assert fetch_spider()
    assert (host.offsets, left_in(cache)) == (offsets, ["spider"])


def test_a_failed_download_installs_nothing_and_the_next_run_resumes(host, cache):
    host.script = ["cut", 404, "quota"]
    with pytest.raises(DataError, match=r"official: HTTP 404.*copy: it sent a web page.*resume"):
        fetch_spider()
    assert load_catalogue().spider_hint
    assert fetch_spider()
    assert host.offsets[-1] == 100


@pytest.mark.parametrize("stale", [b"junk", b"junk" * 10_000], ids=["short", "too long"])
def test_a_stale_part_is_downloaded_again(host, cache, stale):
    cache.mkdir()
    (cache / f"spider-{fetching.SHA256[:16]}.zip.part").write_bytes(stale)
    assert fetch_spider()
    assert host.offsets == [len(stale), 0]


def test_a_download_with_another_hash_is_refused(host, cache, folder):
    host.content = zipped(folder, [("extra", "x")])
    with pytest.raises(DataError, match=f"should be {fetching.SHA256}"):
        fetch_spider()
    assert left_in(cache) == []


def test_an_oversized_download_is_refused(host, cache, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_ZIP_BYTES", 100)
    with pytest.raises(DataError, match="over the limit"):
        fetch_spider()
    assert left_in(cache) == []


def test_an_error_shows_no_credentials(host):
    host.script = [403]
    with pytest.raises(DataError, match="HTTP 403") as error:
        fetch_spider(host.url.replace("//", "//me:secret@") + "/a.zip?token=secret")
    assert "secret" not in str(error.value)


def test_a_given_zip_may_differ_from_the_release_unless_a_hash_is_named(install, folder, caplog):
    with pytest.raises(DataError, match="should be 0000"):
        install(zipped(folder), sha256="0" * 64)
    assert install(zipped(folder))
    assert "differs from the official release" in caplog.text


def test_macos_litter_is_left_out(install, folder, cache):
    litter = ["__MACOSX/spider_data/._dev.json", "spider_data/.DS_Store", "spider_data/._a"]
    install(zipped(folder, [(name, "x") for name in litter]))
    assert not list(cache.rglob(".*"))


@pytest.mark.parametrize("name", ["../../../x", "a/../../x", "..\\x", "C:/x", "{tmp}/x", "link"])
def test_no_entry_escapes(install, folder, cache, tmp_path, name):
    entry = zipfile.ZipInfo(name.format(tmp=tmp_path))
    entry.external_attr = stat.S_IFLNK << 16 if name == "link" else 0
    with pytest.raises(DataError, match=r"points outside|symbolic link"):
        install(zipped(folder, [(entry, "..")]))
    assert left_in(cache) == []
    assert not list(tmp_path.rglob("x"))


def test_an_archive_that_unpacks_too_large_is_refused(install, folder, cache, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_UNPACKED_BYTES", 100_000)
    with pytest.raises(DataError, match="over the limit of 100,000"):
        install(zipped(folder, [("zeros", bytes(100_000))]))
    assert left_in(cache) == []


def test_only_a_whole_spider_replaces_the_installed_one(install, folder, cache):
    whole = zipped(folder)
    install(whole)
    newer = json.dumps([{"db_id": "pets", "question": "New?", "query": "SELECT 1"}])
    (folder / "dev.json").write_text(newer)
    replacement = zipped(folder)
    shutil.rmtree(folder / "database")
    for broken in (b"<html>", whole[:-50], whole[:200] + bytes(200) + whole[400:], zipped(folder)):
        with pytest.raises(DataError, match=r"given\.zip cannot be used"):
            install(broken, force=True)
        assert left_in(cache) == ["spider"]
    assert load_catalogue().size("spider-dev") == 2
    assert install(replacement, force=True)
    assert load_catalogue().get("spider-dev/0").question == "New?"


def test_two_fetches_do_not_run_at_once(install, folder, cache):
    cache.mkdir()
    with FileLock(cache / "spider.lock"), pytest.raises(UsageError, match="Another process"):
        install(zipped(folder))
