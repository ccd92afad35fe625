import json
from itertools import count

import psutil
import pytest

from sql_env import SQLAction, SQLEnvironment
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.result import QueryError

ZOO = """
CREATE SCHEMA zoo;
SET search_path = zoo;
CREATE TYPE diet AS ENUM ('meat', 'plants');
CREATE TABLE keepers (id serial PRIMARY KEY, name text NOT NULL UNIQUE, is_senior boolean);
CREATE TABLE "Animals" (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    "Name" varchar(20) NOT NULL,
    keeper_id int REFERENCES keepers ON DELETE CASCADE,
    eats diet,
    weight numeric(6, 1) CHECK (weight > 0),
    born timestamp,
    tags text[]
);
COMMENT ON TABLE keepers IS 'Those who feed';
COMMENT ON COLUMN "Animals".weight IS 'In kilograms';
CREATE VIEW heavy AS SELECT "Name" FROM "Animals" WHERE weight > 100;
INSERT INTO keepers (name, is_senior) VALUES ('Ada', true), ('Bo', false), ('Cy', NULL);
INSERT INTO "Animals" ("Name", keeper_id, eats, weight, born, tags) VALUES
    ('Leo', 1, 'meat', 190.5, '2019-03-04 10:00', '{big,loud}'),
    ('Zed', 1, 'plants', 320, '2020-07-01 08:30', '{striped}'),
    ('Pip', 2, 'plants', 2.5, '2023-01-15 23:10', '{}'),
    ('Rex', 2, 'meat', 41, '2021-11-30 06:45', NULL),
    ('Moe', 3, 'plants', 77, '2021-11-02 12:00', '{slow}');
"""


@pytest.fixture(scope="session")
def zoo():
    return ZOO


@pytest.fixture(scope="session")
def make_dump(tmp_path_factory):
    def make(script):
        path = tmp_path_factory.mktemp("dump") / "db.sql"
        path.write_bytes(script if isinstance(script, bytes) else script.encode())
        return path

    return make


@pytest.fixture(scope="session")
def open_dump(make_dump):
    return lambda script=ZOO, **limits: ENGINES["postgres"].open(
        make_dump(script), Limits(**limits)
    )


@pytest.fixture(scope="session")
def database(open_dump):
    return open_dump()


@pytest.fixture(scope="session")
def variant_of():
    """variant_of(database) gives a hidden database that holds the real rows."""

    def make(database):
        tables = [table for table in database.read_schema() if not table.is_view]
        scratch = database.empty_copy()
        with scratch.holding({t.name.lower(): database.sample(t, 100, 300) for t in tables}):
            return scratch.snapshot()

    return make


@pytest.fixture(scope="session")
def failure():
    """failure(database.run, sql) gives the QueryError that it raises."""

    def catch(run, sql):
        with pytest.raises(QueryError) as caught:
            run(sql)
        return caught.value

    return catch


@pytest.fixture(scope="session")
def dump_tasks(make_dump):
    """dump_tasks(*tasks) gives a task file whose ids are own/0 and so on. A task may be a gold."""

    def make(*tasks, script=ZOO):
        path = make_dump(script).with_name("own.jsonl")
        usual = {"db": "db.sql", "engine": "postgres", "question": "What is it?"}
        records = (usual | ({"query": t} if isinstance(t, str) else t) for t in tasks)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return make


@pytest.fixture(scope="session")
def exam(dump_tasks):
    """exam(task) gives grade(sql), which answers that task in a new episode."""

    def for_task(task, **options):
        env = SQLEnvironment(data=dump_tasks(task, **options), return_tensors=None)

        def grade(sql):
            env.reset(task_id="own/0", mode="exam")
            return env.step(SQLAction(action_type="answer", action_description=sql))

        return grade

    return for_task


_clusters = count()


@pytest.fixture
def own_cluster(monkeypatch, tmp_path):
    """Limits that lead to a cluster which no other test uses, and which ends with this test."""
    from sql_env.server.engines.postgres.cluster import join

    limits = {"query_memory_bytes": 200_000_000 + next(_clusters), "cpu_seconds": 1}
    folder = join(limits["query_memory_bytes"])
    yield limits, folder
    folder.remove()


@pytest.fixture(scope="session")
def processes_of():
    """processes_of(folder) gives a cluster's processes, and `role` only those of its sessions."""
    from sql_env.server.engines.postgres.keeper import is_of_cluster

    def find(folder, role=""):
        own = [p for p in psutil.process_iter(["cmdline"]) if is_of_cluster(p, folder.name)]
        return [each for each in own if f" {role}" in " ".join(each.info["cmdline"] or ())]

    return find
