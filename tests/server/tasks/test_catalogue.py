import json
import shutil
from collections import Counter

import pytest

from sql_env.errors import DataError, NotFoundError
from sql_env.server.tasks.catalogue import load_catalogue

BUILT_IN = ("ecommerce", "school")
EVERY_BUILT_IN = (*BUILT_IN, "dialogues", "repairs", "writes")


@pytest.fixture
def write_tasks(tmp_path, write_database):
    def write(name, db="shop.sqlite"):
        path = tmp_path / name
        if not (path.parent / "shop.sqlite").exists():
            write_database(path.parent / "shop.sqlite")
        path.write_text(json.dumps({"db": db, "question": "N?", "query": "SELECT n FROM t"}))
        return path

    return write


@pytest.fixture
def small_spider(tmp_path, make_spider):
    return make_spider(tmp_path / "data/spider_data")


@pytest.fixture
def fetched(tmp_path, make_spider, monkeypatch):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    return make_spider(tmp_path / "cache/spider")


def test_with_no_data_there_are_the_built_in_tasks_and_a_hint():
    catalogue = load_catalogue()
    assert (tuple(catalogue.splits), catalogue.default_splits) == (EVERY_BUILT_IN, BUILT_IN)
    assert tuple(database.name for database in catalogue.databases) == BUILT_IN
    assert "sql-env data fetch spider" in catalogue.spider_hint
    with pytest.raises(NotFoundError, match="sql-env data fetch spider"):
        catalogue.get("spider-dev/0")


def test_all_of_spider_loads_with_one_warning(spider, caplog):
    catalogue = load_catalogue([spider])
    sizes = {name: (len(tasks), catalogue.size(name)) for name, tasks in catalogue.splits.items()}
    assert sizes["spider-train"] == (6904, 7000)
    assert sizes["spider-others"] == (1659, 1659)
    assert sizes["spider-dev"] == (972, 1034)
    assert [task.index for task in catalogue.select(db_id="student_assessment")] == [
        *range(56, 109)
    ]
    (warning,) = caplog.messages
    assert "158" in warning and "baseball_1, soccer_1, wta_1" in warning


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_spider_is_found_in_a_folder_or_below_it(small_spider, levels_up):
    catalogue = load_catalogue([[small_spider, *small_spider.parents][levels_up]])
    assert tuple(catalogue.splits) == (*EVERY_BUILT_IN, "spider-train", "spider-dev", "spider-test")
    assert catalogue.default_splits == ("spider-train",)
    assert catalogue.spider_hint is None
    location = catalogue.get("spider-test/0").database.location
    assert location == small_spider / "test_database/zoo/zoo.sqlite"


def test_a_skipped_task_keeps_its_place_and_says_why(small_spider):
    catalogue = load_catalogue([small_spider])
    assert catalogue.splits["spider-dev"][:] == (catalogue.get("spider-dev/1"),)
    assert catalogue.at("spider-dev", 1).id == "spider-dev/1"
    for ask in (
        lambda: catalogue.get("spider-dev/0"),
        lambda: catalogue.at("spider-dev", 0),
        lambda: catalogue.select(db_id="lost"),
    ):
        with pytest.raises(NotFoundError, match=r"missing: .*database/lost/lost\.sqlite"):
            ask()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda c: c.get("spider-dev/2"), "from spider-dev/0 to spider-dev/1"),
        (lambda c: c.get("17"), "such as spider-train/0"),
        (lambda c: c.get("scool/1"), "Did you mean school?"),
        (lambda c: c.at("spider-dev", -1), "from 0 to 1"),
        (lambda c: c.at("spider-dev", 2), "from 0 to 1"),
        (lambda c: c.select(difficulty="tough"), "easy, medium, hard, expert"),
        (lambda c: c.select("spider-dev", "hard"), "No hard task in spider-dev. Choose from: easy"),
        (lambda c: c.select("spider-dev", db_id="zoo"), "'zoo' in spider-dev. Choose from: pets"),
    ],
)
def test_what_is_not_found_names_the_choices(small_spider, ask, message):
    with pytest.raises(NotFoundError, match=message):
        ask(load_catalogue([small_spider]))


def test_a_draw_leaves_the_default_splits_only_when_they_have_no_match(small_spider):
    catalogue = load_catalogue([small_spider])
    assert {task.split for task in catalogue.select(db_id="pets")} == {"spider-train"}
    assert {task.split for task in catalogue.select(db_id="zoo")} == {"spider-test"}
    assert {task.split for task in catalogue.select(difficulty="hard")} == set(BUILT_IN)
    assert catalogue.select(db_id="pets") is catalogue.select(db_id="pets")


def test_one_file_of_spider_keeps_its_name_and_is_not_trained_on(small_spider):
    catalogue = load_catalogue([small_spider / "dev.json"])
    assert tuple(catalogue.splits) == (*EVERY_BUILT_IN, "spider-dev")
    assert catalogue.default_splits == BUILT_IN


def test_a_file_in_spiders_style_is_named_by_its_stem(small_spider):
    mine = shutil.copy(small_spider / "dev.json", small_spider / "mine.json")
    assert load_catalogue([mine]).select()[0].id == "mine/1"


def test_a_fetched_spider_is_served_but_not_drawn_from(fetched):
    catalogue = load_catalogue()
    assert catalogue.get("spider-dev/1").database.location.is_relative_to(fetched)
    assert (catalogue.default_splits, catalogue.spider_hint) == (BUILT_IN, None)


def test_a_configured_spider_wins_over_the_fetched_one(fetched, small_spider):
    location = load_catalogue([small_spider]).get("spider-dev/1").database.location
    assert location.is_relative_to(small_spider)


def test_a_damaged_cache_says_how_to_mend_it(fetched):
    (fetched / "dev.json").write_text("[{")
    with pytest.raises(DataError, match=r"dev\.json, line 1.*fetch spider --force"):
        load_catalogue()


def test_own_files_are_drawn_from_unless_one_is_for_training(write_tasks):
    paths = [write_tasks("constraints.jsonl"), write_tasks("held_out.json")]
    assert load_catalogue(paths).default_splits == ("constraints", "held_out")
    assert load_catalogue([*paths, write_tasks("my_train.jsonl")]).default_splits == ("my_train",)


def test_a_folder_gives_its_task_files_and_not_its_data(tmp_path, write_tasks, caplog):
    path = write_tasks("tasks.jsonl")
    (tmp_path / "answers.csv").write_text("id,question_id\n1,2\n")
    (tmp_path / "._tasks.jsonl").write_bytes(b"\0\5question,")
    assert load_catalogue([tmp_path, path]).default_splits == ("tasks",)
    assert "no question field: answers.csv" in caplog.text


def test_a_path_that_cannot_be_used_says_why(tmp_path, write_tasks):
    (tmp_path / "empty").mkdir()
    for paths, message in [
        ([tmp_path / "typo"], "typo does not exist"),
        ([tmp_path / "empty"], "holds no tasks"),
        ([write_tasks("a.jsonl", db="gone.sqlite")], r"missing: .*gone\.sqlite"),
        ([write_tasks("long.jsonl", db="x" * 5000)], "its database is missing"),
        ([write_tasks("b.jsonl"), write_tasks("other/b.json")], "both be named 'b'"),
        ([write_tasks("school.jsonl")], "a built-in split"),
        ([tmp_path / "shop.sqlite"], "data generate"),
    ]:
        with pytest.raises(DataError, match=message):
            load_catalogue(paths)


def test_bird_mini_dev_loads_with_evidence_and_descriptions(public_data, tmp_path, write_database):
    folder = tmp_path / "minidev/MINIDEV"
    records = json.loads((public_data / "bird/mini_dev_sqlite.json").read_text())
    for name in {record["db_id"] for record in records}:
        write_database(folder / f"dev_databases/{name}/{name}.sqlite")
        (folder / f"dev_databases/{name}/database_description").mkdir()
    for dialect in ("sqlite", "mysql"):
        (folder / f"mini_dev_{dialect}.json").write_text(json.dumps(records))

    catalogue = load_catalogue([tmp_path])
    assert tuple(catalogue.splits) == (*EVERY_BUILT_IN, "bird-mini-dev")
    tasks = catalogue.splits["bird-mini-dev"]
    assert Counter(task.difficulty for task in tasks) == {"easy": 148, "medium": 250, "hard": 102}
    assert [(task.gold, task.evidence or "") for task in tasks] == [
        (record["SQL"].strip(), record["evidence"].strip()) for record in records
    ]
    assert {task.database.descriptions.name for task in tasks} == {"database_description"}


def test_birds_train_and_dev_load_from_their_parent(tmp_path, write_database):
    task = json.dumps([{"db_id": "a", "question": "N?", "evidence": "", "SQL": "SELECT n FROM t"}])
    write_database(tmp_path / "train/train_databases/train_databases/a/a.sqlite")
    write_database(tmp_path / "dev_20240627/dev_databases/a/a.sqlite")
    (tmp_path / "train/train.json").write_text(task)
    (tmp_path / "dev_20240627/dev.json").write_text(task)
    catalogue = load_catalogue([tmp_path])
    assert set(catalogue.splits) == {*EVERY_BUILT_IN, "bird-train", "bird-dev"}
    assert catalogue.default_splits == ("bird-train",)


def test_birds_inner_zip_is_pointed_out(tmp_path):
    (tmp_path / "dev.json").write_text("[]")
    (tmp_path / "dev_databases.zip").touch()
    with pytest.raises(DataError, match=r"dev_databases\.zip .* Unpack it"):
        load_catalogue([tmp_path])


def test_a_task_file_beside_spider_is_a_split_that_changes_no_draw(small_spider, caplog):
    before = load_catalogue([small_spider])
    task = {"db": "pets", "question": "N?", "query": "SELECT n FROM t"}
    for name in ("my_train.jsonl", "dev_tied_append.json", "school.jsonl"):
        (small_spider / name).write_text(json.dumps(task))
    (small_spider / "answers.jsonl").write_text(json.dumps({"question": "N?", "pred": "SELECT 1"}))
    after = load_catalogue([small_spider])
    assert set(after.splits) - set(before.splits) == {"my_train"}
    assert after.get("my_train/0").database.name == "pets"
    assert list(after.select()) == list(before.select())
    assert "answers.jsonl, line 1: a task needs a 'query'" in caplog.text
    named = load_catalogue([small_spider, small_spider / "my_train.jsonl"])
    assert "my_train" in named.default_splits
