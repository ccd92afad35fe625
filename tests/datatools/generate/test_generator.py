import json
import re
import sqlite3
from contextlib import closing
from itertools import islice

import pytest

from sql_env.data import BUILT_IN
from sql_env.datatools.generate import generator
from sql_env.datatools.generate.generator import generate_tasks
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.grading.audit import audit
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import DatabaseRef
from sql_env.vocabulary import DIFFICULTIES


def database_of(script):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(script)
        image = db.serialize()
    return DatabaseRef("test", lambda: image)


def numbers(count):
    series = f"SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {count}"
    return f"(WITH RECURSIVE s(n) AS ({series}) SELECT n FROM s)"


def generate(database, count, seed=0):
    return list(islice(generate_tasks(database, seed), count))


def golds(tasks):
    return "\n".join(task.gold for task in tasks)


def assert_sound(database, tasks):
    assert (
        len({task.question for task in tasks}) == len({task.gold for task in tasks}) == len(tasks)
    )
    prepared = PreparedTasks()
    for task in tasks:
        rows = prepared.open(database).database.run(task.gold).rows
        assert 1 <= len(rows) == len(set(rows)) <= 100, task
        assert audit(prepared, task) == []


@pytest.fixture(scope="module")
def shop():
    return DatabaseRef("ecommerce", BUILT_IN["ecommerce"])


@pytest.fixture(scope="module")
def shop_tasks(shop):
    return generate(shop, 12)


def test_the_difficulties_take_turns(shop_tasks):
    assert [task.difficulty for task in shop_tasks] == list(DIFFICULTIES) * 3


def test_a_seed_fixes_the_tasks_and_a_larger_count_only_adds_to_them(shop, shop_tasks):
    assert generate(shop, 3) == shop_tasks[:3]
    assert generate(shop, 3, seed=1) != shop_tasks[:3]


@pytest.mark.full
def test_sound_tasks_reach_from_filters_to_windows(shop):
    tasks = generate(shop, 32)
    assert_sound(shop, tasks)
    for feature in ("JOIN", "LIMIT", "OVER", "WHEN"):
        assert f" {feature} " in golds(tasks)
    assert not re.search(r"(SUM|AVG)\((\w+\.)?\w+_id\)|SUM\((\w+\.)?price\)", golds(tasks))


def test_a_tie_for_the_last_place_is_never_asked_about():
    database = database_of("""
        CREATE TABLE dogs (name TEXT, age INTEGER);
        INSERT INTO dogs VALUES ('Rex', 9), ('Bo', 8), ('Cy', 5), ('Di', 5), ('Ed', 5), ('Ace', 2);
        INSERT INTO dogs VALUES ('Flo', 1), ('Gus', 3);
    """)
    questions = "\n".join(task.question for task in generate(database, 500))
    assert "Which 3 dogs have the lowest age?" in questions
    assert "Which 3 dogs have the highest age?" not in questions


@pytest.mark.full
def test_odd_names_and_quotes_in_values_survive():
    database = database_of(f"""
        CREATE TABLE "group" ("select" INTEGER PRIMARY KEY, "Name" TEXT, "a ""b"" c" TEXT);
        CREATE TABLE "Order Lines" (
            "línea id" INTEGER PRIMARY KEY, "group" INTEGER REFERENCES "GROUP",
            "Unit Price ($)" REAL, place TEXT
        ) WITHOUT ROWID;
        INSERT INTO "group" SELECT n, 'O''Hara ' || n, 'say "it''s"; --' || (n % 2)
            FROM {numbers(6)};
        INSERT INTO "Order Lines" SELECT n, n * n % 5 + 1, n * 1.25, 'p' || (n % 3)
            FROM {numbers(20)};
    """)
    tasks = generate(database, 32)
    assert_sound(database, tasks)
    assert {task.difficulty for task in tasks} == set(DIFFICULTIES)
    for text in ("'O''Hara ", '"a ""b"" c"', '"Unit Price ($)"', 'JOIN "group"'):
        assert text in golds(tasks)
    assert any("\"O'Hara " in task.question for task in tasks)


@pytest.mark.full
def test_numbers_stored_as_text_are_compared_as_numbers():
    database = database_of("""
        CREATE TABLE dogs (name TEXT, age TEXT);
        INSERT INTO dogs VALUES ('Rex', '9'), ('Bo', '10'), ('Ace', '2');
    """)
    tasks = generate(database, 500)
    [oldest] = [task for task in tasks if "3 dogs have the highest age" in task.question]
    rows = DEFAULT_ENGINE.open(database.location()).run(oldest.gold).rows
    assert [name for name, _ in rows] == ["Bo", "Rex", "Ace"]


def test_no_question_is_about_a_handful_of_rows_or_mostly_zeros():
    database = database_of(f"""
        CREATE TABLE claims AS SELECT n AS id, 'k' || (n % 3) AS kind, (n = 7) * 9 AS fee,
            CASE WHEN n < 4 THEN 'rare' ELSE 'c' || (n % 2) END AS channel FROM {numbers(80)}
    """)
    text = golds(generate(database, 500))
    assert "channel = 'c0'" in text
    assert "'rare'" not in text
    assert not re.search(r"\(fee\).*GROUP BY kind", text)


def test_secrets_and_blobs_stay_out_of_tasks():
    database = database_of(f"""
        CREATE TABLE users (id INTEGER PRIMARY KEY, name, age, password_hash, apiKey, photo);
        INSERT INTO users SELECT n, 'user' || n, n, 'hunter' || n, 'k' || n, x'ff00'
            FROM {numbers(4)};
    """)
    text = golds(generate(database, 500))
    assert "name" in text
    assert not re.search("password|apiKey|photo", text)


@pytest.mark.full
def test_a_question_says_when_rows_with_no_value_are_left_out():
    database = database_of(f"""
        CREATE TABLE pets (id INTEGER PRIMARY KEY, kind TEXT, weight REAL);
        INSERT INTO pets SELECT n, nullif('k' || (n % 4), 'k0'), nullif(n, 4) * 1.5
            FROM {numbers(16)};
    """)
    tasks = generate(database, 12)
    for use, column in ("GROUP BY kind", "kind"), ("AVG(weight)", "weight"):
        using = [task for task in tasks if use in task.gold]
        assert using
        for task in using:
            assert f"{column} IS NOT NULL" in task.gold
            assert f"Leave out pets with no {column}." in task.evidence


@pytest.mark.parametrize(("owner", "joins"), [("n % 3 + 1", True), ("n + 100", False)])
def test_an_undeclared_key_is_followed_if_its_values_match(owner, joins):
    database = database_of(f"""
        CREATE TABLE owners AS SELECT n AS id, 'owner' || n AS name FROM {numbers(4)};
        CREATE TABLE pets AS SELECT n AS pet_id, {owner} AS owner_id, n AS age FROM {numbers(9)};
    """)
    assert ("ON o.id = p.owner_id" in golds(generate(database, 8))) == joins


@pytest.mark.full
def test_two_keys_to_one_table_are_told_apart():
    database = database_of(f"""
        CREATE TABLE airports (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE flights (
            id INTEGER PRIMARY KEY, origin_id REFERENCES airports, dest_id REFERENCES airports
        );
        INSERT INTO airports SELECT n, 'airport' || n FROM {numbers(6)};
        INSERT INTO flights SELECT n, n % 4 + 1, n * n % 5 + 2 FROM {numbers(15)};
    """)
    linked = [task for task in generate(database, 20) if re.search("origin_id|dest_id", task.gold)]
    assert len(linked) > 5
    for task in linked:
        assert ("origin_id" in task.gold) == ("origin" in task.question), task
        assert ("dest_id" in task.gold) == ("destination" in task.question), task


@pytest.mark.full
def test_every_spider_dev_database_gives_tasks(spider):
    names = {record["db_id"] for record in json.loads((spider / "dev.json").read_text())}
    paths = [spider / "database" / name / f"{name}.sqlite" for name in sorted(names)]
    databases = [DatabaseRef(path.stem, path) for path in paths if path.exists()]
    assert len(databases) >= 19
    counts = [len({task.gold for task in generate(database, 4)}) for database in databases]
    assert all(counts)
    assert counts.count(4) >= 15


@pytest.mark.full
def test_costly_templates_write_fewer_tasks_and_the_same_ones_each_time(monkeypatch):
    columns = "n AS id, 'Kind ' || (n % 5) AS category, n * 7919 % 10007 / 10.0 AS amount"
    columns += ", date('2024-01-01', '+' || (n * n % 359) || ' days') AS day"
    database = database_of(
        f"CREATE TABLE orders AS SELECT {columns} FROM {numbers(4000)};"
        f"CREATE TABLE products AS SELECT {columns} FROM {numbers(40)}"
    )
    # Only a sandbox counts steps. With these, 4,000 rows stand for a million.
    monkeypatch.setattr("sql_env.server.engines.sqlite.quick.MAX_DATABASE_BYTES", 0)
    unrationed = generate(database, 24)
    for name in ("_FREE_STEPS", "_TEMPLATE_TURN_STEPS", "_DIFFICULTY_TURN_STEPS"):
        monkeypatch.setattr(generator, name, getattr(generator, name) // 250)
    tasks = generate(database, 24)
    assert tasks == generate(database, 24)
    assert {task.difficulty for task in tasks} == set(DIFFICULTIES)
    assert golds(tasks).count(" OVER ") < golds(unrationed).count(" OVER ")
