import json

import pytest

from sql_env.errors import DataError
from sql_env.server.tasks.catalogue import load_catalogue


@pytest.fixture
def database_of(tmp_path, write_database):
    write_database(tmp_path / "shop.sqlite")
    (tmp_path / "shop.sql").write_text("CREATE TABLE t (n int);")

    def load(**fields):
        task = {"db": "shop", "question": "N?", "query": "SELECT n FROM t"} | fields
        (tmp_path / "own.jsonl").write_text(json.dumps(task))
        found = load_catalogue([tmp_path / "own.jsonl"]).get("own/0").database
        return found.engine.dialect, getattr(found.location, "name", found.name)

    return load


@pytest.mark.parametrize("engine", ["postgres", " PostgreSQL"])
def test_a_task_for_postgres_takes_a_dump_or_a_sqlite_database(database_of, engine):
    assert database_of(engine=engine) == ("postgres", "shop.sql")
    assert database_of(engine=engine, db="shop.sqlite", version=2) == ("postgres", "shop.sqlite")
    assert database_of(engine=engine, db="school", version=2) == ("postgres", "school")


def test_a_version_1_task_on_a_sqlite_file_stays_on_sqlite(database_of, caplog):
    assert database_of(engine="postgres", db="shop.sqlite") == ("sqlite", "shop.sqlite")
    assert "passed over 'engine'" in caplog.text and "version 2" in caplog.text


@pytest.mark.parametrize("engine", [None, "", "SQLite", "gpt-4", {"name": "v8"}, 6])
def test_in_version_1_another_value_is_the_files_own_label(database_of, engine):
    assert database_of(engine=engine) == ("sqlite", "shop.sqlite")


def test_an_unknown_engine_or_a_dump_without_one_says_what_to_write(database_of):
    with pytest.raises(DataError, match=r"line 1: 'engine' is 'mysql', .* sqlite, postgres"):
        database_of(engine="mysql", version=2)
    with pytest.raises(DataError, match='needs "engine": "postgres"'):
        database_of(db="shop.sql")
