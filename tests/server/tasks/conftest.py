import json
import sqlite3
from contextlib import closing

import pytest


@pytest.fixture
def write_database():
    def make(path, script="CREATE TABLE t(n); INSERT INTO t VALUES (1)"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {script}")
        return path

    return make


@pytest.fixture
def make_spider(write_database):
    """Write a folder in Spider's layout, in which the first dev task has no database."""

    def make(folder):
        write_database(folder / "database/pets/pets.sqlite")
        write_database(folder / "test_database/zoo/zoo.sqlite")
        for name, databases in {
            "train_spider": ["pets", "pets"],
            "dev": ["lost", "pets"],
            "test": ["zoo"],
        }.items():
            tasks = [
                {"db_id": db, "query": "SELECT n FROM t", "question": "N?", "sql": {"from": {}}}
                for db in databases
            ]
            (folder / f"{name}.json").write_text(json.dumps(tasks, indent=4))
        (folder / "tables.json").write_text('[{"db_id": "pets"}]')
        return folder

    return make
