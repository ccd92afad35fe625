import json

import pytest

from sql_env.errors import DataError, NotFoundError
from sql_env.server.engines.result import QueryError
from sql_env.server.files import spider_folder
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue


def turn(utterance, query):
    return {"utterance": utterance, "utterance_toks": [], "query": query, "sql": {"from": {}}}


TURNS = [
    turn("All?", "SELECT n FROM t"),
    turn("Big ones | Above 1? | yes", "SELECT n FROM t WHERE n > = 2 AND n !  = '< ='"),
]


def write(path, *interactions):
    path.parent.mkdir(parents=True, exist_ok=True)
    final = {"utterance": "Goal", "query": "SELECT 1"}
    records = [{"final": final, "database_id": "pets", "interaction": i} for i in interactions]
    path.write_text(json.dumps(records, indent=4))
    return path


@pytest.fixture
def downloads(tmp_path, write_database):
    for name in ("train", "dev"):
        write(tmp_path / f"sparc/{name}.json", TURNS, [], [turn("", "SELECT 1")])
        write(tmp_path / f"cosql_dataset/sql_state_tracking/cosql_{name}.json", TURNS)
    other = tmp_path / "cosql_dataset/user_intent_prediction/cosql_dev.json"
    other.parent.mkdir()
    other.write_text(json.dumps([{"utterance": "All?", "database_id": "pets"}]))
    for folder in ("sparc", "cosql_dataset"):
        write_database(tmp_path / folder / "database/pets/pets.sqlite")
        (tmp_path / folder / "tables.json").write_text('[{"db_id": "pets"}]')
    return tmp_path


@pytest.mark.parametrize(
    ("path", "splits"),
    [
        ("", "cosql-dev cosql-train sparc-dev sparc-train"),
        ("sparc", "sparc-dev sparc-train"),
        ("sparc/dev.json", "sparc-dev"),
        ("cosql_dataset", "cosql-dev cosql-train"),
        ("cosql_dataset/sql_state_tracking/cosql_dev.json", "cosql-dev"),
    ],
)
def test_the_downloads_load_as_they_are(downloads, path, splits):
    catalogue = load_catalogue([downloads / path])
    assert [name for name in catalogue.splits if "-" in name] == splits.split()
    training = tuple(name for name in splits.split() if "train" in name)
    assert catalogue.default_splits == (training or ("ecommerce", "school"))
    for name in splits.split():
        assert [(each.question, each.gold) for each in catalogue.at(name, 0).turns()] == [
            ("All?", "SELECT n FROM t"),
            (
                "Big ones\nYou asked: Above 1?\nThe user replied: yes",
                "SELECT n FROM t WHERE n >= 2 AND n != '< ='",
            ),
        ]


def test_an_incomplete_dialogue_is_skipped(downloads):
    catalogue = load_catalogue([downloads])
    for position, cause in [(1, "it has no turns"), (2, "one of its turns lacks its utterance")]:
        with pytest.raises(NotFoundError, match=f"was skipped because {cause}"):
            catalogue.get(f"sparc-dev/{position}")


def test_dialogues_beside_spider_change_no_draw(downloads, make_spider):
    make_spider(downloads / "spider")
    (downloads / "spider/train_spider.json").unlink()
    alone, together = load_catalogue([downloads / "spider"]), load_catalogue([downloads])
    for db_id in (None, "pets"):
        assert list(together.select(db_id=db_id)) == list(alone.select(db_id=db_id))


def test_a_copy_without_databases_uses_spiders(tmp_path, make_spider, monkeypatch):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path / "cache"))
    copy = write(tmp_path / "cosql/dev.json", TURNS).parent
    with pytest.raises(DataError, match="sql-env data fetch spider"):
        load_catalogue([copy])
    make_spider(tmp_path / "spider")
    given = load_catalogue([copy, tmp_path / "spider"]).get("cosql-dev/0")
    assert given.database.location.is_relative_to(tmp_path / "spider")
    make_spider(spider_folder())
    fetched = load_catalogue([copy]).get("cosql-dev/0")
    assert fetched.database.location.is_relative_to(spider_folder())


@pytest.mark.full
@pytest.mark.parametrize(("split", "count"), [("sparc-dev", 1144), ("cosql-dev", 948)])
def test_all_but_one_published_turn_runs(public_data, spider, split, count):
    tasks = load_catalogue([public_data / "dialogues", spider]).splits[split]
    prepared = PreparedTasks()
    turns, failures = [each for task in tasks for each in task.turns()], 0
    for each in turns:
        try:
            prepared.open(each.database).database.run_trusted(each.gold)
        except QueryError:
            failures += 1
    assert (len(turns), failures) == (count, 1)
