import re
import sqlite3
from contextlib import closing
from itertools import islice

import pytest

from sql_env.data import BUILT_IN
from sql_env.datatools.generate.generator import generate_writes
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.task import DatabaseRef, Task
from sql_env.vocabulary import DIFFICULTIES

pytestmark = pytest.mark.full

SERIES = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {})"


def image_of(script):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(script)
        return db.serialize()


def writes(image, count, seed=0):
    return list(islice(generate_writes(DatabaseRef("test", lambda: image), seed), count))


def after(image, write, query):
    """What a query gives once a write has really run, on another build of SQLite."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(image)
        db.executescript(f"PRAGMA foreign_keys = ON; {write}")
        return db.execute(query).fetchall()


def assert_sound(image, tasks):
    assert len({t.question for t in tasks}) == len({t.gold for t in tasks}) == len(tasks)
    prepared, database = PreparedTasks(), DatabaseRef("test", lambda: image)
    for each in tasks:
        task = Task("t/0", "t", 0, database, each.question, each.gold, "easy", kind="write")
        kind = kind_of(prepared, task)
        changes = kind.run(task.gold)
        assert kind.audit() == [], each
        assert kind.verify(task.gold, changes).correct, each
        assert changes.tables, each
        for name, own in changes.tables.items():
            assert len(own) <= prepared.open(database).tables[name].row_count / 2, each


def test_the_school_gives_sound_writes_of_every_form():
    image = BUILT_IN["school"]()
    tasks = writes(image, 60)
    assert [task.difficulty for task in tasks] == list(DIFFICULTIES) * 15
    assert_sound(image, tasks)
    for form in (
        r"^UPDATE \w+ SET \w+ = '",
        r"SET (\w+) = \1 \+ \d",
        r"^UPDATE .* WHERE \w+ IS NULL$",
        r"^UPDATE .* IN \(SELECT",
        r"^DELETE [^;]* IN \(SELECT[^;]*$",
        r"VALUES \([^(]*$",
        r"VALUES .*\(SELECT",
        r"^INSERT .*\) SELECT",
        r"^DELETE .*; DELETE",
    ):
        assert any(re.search(form, task.gold) for task in tasks), form
    first, other = ([task.gold for task in writes(image, 4, seed)] for seed in (0, 1))
    assert first == [task.gold for task in tasks[:4]] != other


def test_one_table_with_no_key_odd_names_and_a_secret_gives_every_difficulty():
    image = image_of(f"""
        CREATE TABLE "Order Lines" AS {SERIES.format(40)} SELECT 'O''Hara ' || (n % 4) AS "group",
            n * 1.25 AS "Unit Price ($)", n % 7 + 1 AS quantity, 'x' || n AS password FROM s
    """)
    tasks = writes(image, 24)
    assert {task.difficulty for task in tasks} == set(DIFFICULTIES)
    assert_sound(image, tasks)
    assert not any("password" in task.gold for task in tasks)


def test_keys_that_the_engine_does_not_enforce_or_number_are_kept_whole():
    image = image_of(f"""
        CREATE TABLE owners (id INT PRIMARY KEY, name TEXT, city TEXT);
        INSERT INTO owners {SERIES.format(12)} SELECT n, 'owner ' || n, 'c' || (n % 4) FROM s;
        CREATE TABLE pets AS {SERIES.format(30)}
            SELECT n AS pet_id, n % 9 + 1 AS owner_id, n % 11 AS age FROM s;
    """)
    faults = """
        SELECT 1 FROM pets WHERE owner_id NOT IN (SELECT id FROM owners) UNION ALL
        SELECT 2 FROM owners GROUP BY id HAVING id IS NULL OR count(*) > 1 UNION ALL
        SELECT 3 FROM pets GROUP BY pet_id HAVING pet_id IS NULL OR count(*) > 1
    """
    golds = [task.gold for task in writes(image, 60)]
    for form in ("INSERT INTO owners", "INSERT INTO pets", "DELETE FROM owners"):
        assert any(form in gold for gold in golds)
    assert [gold for gold in golds if after(image, gold, faults)] == []


def test_a_value_is_renamed_only_where_another_must_be_left_alone():
    image = image_of(f"""
        CREATE TABLE pets AS {SERIES.format(40)}
            SELECT iif(n % 3, 'dog', 'cat') AS species, 'c' || (n % 4) AS colour FROM s
    """)
    renamed = re.compile(r"SET (\w+) = '\w+' WHERE \1 = '\w+'$")
    found = (renamed.search(task.gold) for task in writes(image, 60))
    assert {match[1] for match in found if match} == {"colour"}


def test_a_write_to_a_long_table_changes_a_thousand_rows_at_most():
    image = image_of(f"""
        CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT, quantity INTEGER);
        INSERT INTO orders {SERIES.format(12_000)} SELECT n, 's' || (n % 4), n % 50 FROM s;
    """)
    counts = [after(image, task.gold, "SELECT total_changes()") for task in writes(image, 8)]
    assert len(counts) == 8
    assert all(0 < count <= 1000 for [(count,)] in counts)


@pytest.mark.parametrize("name", ["car_1", "concert_singer", "flight_2", "voter_1"])
def test_spiders_databases_give_sound_writes(spider, name):
    image = (spider / "database" / name / f"{name}.sqlite").read_bytes()
    tasks = writes(image, 12)
    assert len(tasks) == 12
    assert_sound(image, tasks)
