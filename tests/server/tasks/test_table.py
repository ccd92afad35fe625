import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sql_env.errors import DataError, NotFoundError
from sql_env.server.tasks import table
from sql_env.server.tasks.catalogue import load_catalogue

LONG = "Old " * 500  # Such questions fill several pages, and opening does not read them all.


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Every file with more bytes than a built-in one counts as large."""
    monkeypatch.setattr(table, "LARGE_FILE_BYTES", 100_000)
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/tasks"


def write(path, word="Old", ids=range(30)):
    tasks = [
        {
            "id": name,
            "db": ("school", "ecommerce", "lost")[n % 3],
            "question": f"{word} café {n}?",
            "query": "SELECT 1; SELECT 2",
            "difficulty": ("easy", "hard")[n % 2],
            "cot": "x" * (120_000 // len(ids)),
        }
        for n, name in enumerate(ids)
    ]
    path.write_text(json.dumps(tasks, indent=1))
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "big.json")


def tasks_of(path):
    return list(load_catalogue([path]).splits["big"])


def builds(caplog):
    return caplog.text.count("Indexing")


def test_an_index_gives_the_tasks_that_memory_does(path, request, caplog):
    in_memory = tasks_of(path)
    assert (len(in_memory), builds(caplog)) == (20, 0)
    request.getfixturevalue("cache")
    assert tasks_of(path) == tasks_of(path) == in_memory
    assert builds(caplog) == 1
    catalogue = load_catalogue([path])
    assert catalogue.get("big/4") == catalogue.at("big", 4) == in_memory[3]
    assert [task.index for task in catalogue.select("big", "hard", "school")] == [3, 9, 15, 21, 27]


def test_those_that_start_together_make_one_index(path, cache, caplog):
    with ThreadPoolExecutor(4) as pool:
        assert len({tuple(tasks) for tasks in pool.map(tasks_of, [path] * 4)}) == 1
    assert builds(caplog) == 1


def test_an_edit_replaces_the_index_and_leaves_an_open_catalogue_whole(path, cache):
    old = load_catalogue([path])
    write(path, "New")
    assert tasks_of(path)[0].question == "New café 0?"
    assert old.get("big/27").question == "Old café 27?"
    assert len(list(cache.glob("*.index"))) == 1


def test_databases_are_looked_for_on_every_opening(path, cache, write_database, caplog):
    assert len(tasks_of(path)) == 20
    write_database(path.parent / "databases/lost/lost.sqlite")
    assert (len(tasks_of(path)), builds(caplog)) == (30, 1)


def test_any_damage_is_mended_whether_it_comes_before_or_after_opening(path, cache):
    whole, dice = tasks_of(write(path, LONG)), random.Random(0)
    (stored,) = cache.glob("*.index")
    good = stored.read_bytes()
    for turn in range(40):
        at = dice.choice([0, len(good) - 1, *dice.sample(range(len(good)), 6)])
        flipped = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        opened = load_catalogue([path]) if turn % 2 else None
        stored.write_bytes(dice.choice([flipped, good[:at], good[:at].ljust(len(good), b"\0")]))
        assert list((opened or load_catalogue([path])).splits["big"]) == whole


def test_a_row_that_was_changed_in_place_is_found_by_its_checksum(path, cache, caplog):
    whole = tasks_of(path)
    (stored,) = cache.glob("*.index")
    stored.write_bytes(stored.read_bytes().replace(b" 27?", b" 72?"))
    assert (tasks_of(path), builds(caplog)) == (whole, 2)


def test_a_search_mends_a_damaged_index(path, cache):
    split = load_catalogue([write(path, LONG)]).split("big")
    next(cache.glob("*.index")).write_bytes(b"")
    assert split.search("7? CAFÉ", 0, None) == ([7, 27], 30)


def test_a_search_of_an_index_finds_what_one_in_memory_does(path, request, caplog):
    write(path, 'İstanbul\'s "ΟΔΟΣ" 50%* 斑马线', ids=[f"Q/{n}" for n in range(30)])
    in_memory = load_catalogue([path]).split("big")
    request.getfixturevalue("cache")
    indexed, dice = load_catalogue([path]).split("big"), random.Random(0)
    title = f"{in_memory.at(13).id} {in_memory.at(13).question}"
    for _ in range(300):
        starts = dice.sample(range(len(title)), 2)
        text = " ".join(title[start : start + dice.randint(1, 9)] for start in starts)
        text += dice.choice(["", "", "", " café\0", " NOT", ' "*', " \ud800ab"])
        first, difficulty = dice.randrange(20), dice.choice([None, "hard"])
        assert indexed.search(text, first, difficulty) == in_memory.search(text, first, difficulty)
    assert indexed.search("big/q/13 ΟΔΟΣ", 0, None) == ([13], 30)
    assert builds(caplog) == 1


def test_a_search_of_an_index_passes_over_what_cannot_match(path, cache, monkeypatch):
    monkeypatch.setattr("sql_env.server.tasks.split._SEARCHED_TASKS", 2)
    split = load_catalogue([path]).split("big")
    assert split.search("café 27?", 0, None) == split.search("27", 0, None) == ([27], 30)
    assert split.search("zq", 0, None) == ([], 30)


def test_a_published_set_is_read_once_and_needs_no_cache(
    tmp_path, make_spider, monkeypatch, caplog
):
    monkeypatch.setattr(table, "_INDEXED_PUBLISHED_BYTES", 0)
    spider = make_spider(tmp_path / "spider")
    monkeypatch.setenv("SQL_ENV_CACHE", str(spider / "dev.json/no-folder"))
    tasks = list(load_catalogue([spider]).splits["spider-dev"])
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    load_catalogue([spider])
    monkeypatch.setattr("sql_env.server.tasks.split.read_rows", None)
    assert list(load_catalogue([spider]).splits["spider-dev"]) == tasks
    assert "ndex" not in caplog.text


@pytest.mark.parametrize("large", [100_000, 10**9], ids=["indexed", "in memory"])
@pytest.mark.full
def test_forks_read_while_a_thread_does(path, cache, monkeypatch, in_fork, large):
    monkeypatch.setattr(table, "LARGE_FILE_BYTES", large)
    tasks, whole, stop = load_catalogue([path]).splits["big"], tasks_of(path), threading.Event()
    shutil.rmtree(cache, ignore_errors=True)

    def read_on():
        while not stop.is_set():
            assert list(tasks) == whole

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_on)
        try:
            assert all(in_fork(lambda: list(tasks) == whole) for _ in range(3))
        finally:
            stop.set()
    reading.result()


def test_damage_is_not_mended_from_a_file_that_has_changed(path, cache):
    catalogue = load_catalogue([write(path, LONG)])
    next(cache.glob("*.index")).write_bytes(b"")
    write(path, "New")
    with pytest.raises(DataError, match="has changed, and its index is damaged"):
        catalogue.get("big/27")


def test_a_cache_that_cannot_be_written_costs_only_a_warning(path, cache, caplog):
    cache.parent.write_text("a file, where the folder should be")
    assert len(tasks_of(path)) == 20
    assert "can be kept in the cache" in caplog.text


def test_with_nowhere_to_write_the_error_names_the_setting(path, cache, monkeypatch):
    cache.parent.touch()
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    with pytest.raises(DataError, match="Set SQL_ENV_CACHE"):
        tasks_of(path)


def test_a_file_that_is_refused_leaves_no_index(path, cache):
    write(path, ids=["a", "b", "a"])
    with pytest.raises(DataError, match="line 18: the id big/a is already used on line 2"):
        tasks_of(path)
    assert [file.suffix for file in cache.iterdir() if file.suffix != ".lock"] == []


def test_ids_with_one_checksum_are_told_apart(path):
    catalogue = load_catalogue([write(path, ids=["plumless", "buckeroo"])])
    assert [catalogue.get(f"big/{name}").index for name in ("plumless", "buckeroo")] == [0, 1]
    with pytest.raises(NotFoundError):
        load_catalogue([write(path, ids=["plumless"])]).get("big/buckeroo")
