"""What every engine must do."""

from contextlib import closing

import pytest

from sql_env.server.engines.limits import Limits
from sql_env.server.engines.profile import SAMPLE_ROWS, guess_foreign_keys, profile_table
from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.render import SchemaWriter
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import ForeignKey

SHOP = """
CREATE TABLE categories (id INTEGER PRIMARY KEY, code VARCHAR(5) UNIQUE, shelf_no INT);
CREATE TABLE item (category_id INT, shelf_no INT, price INT CHECK (price > 0),
    twice INT GENERATED ALWAYS AS (price * 2) STORED);
CREATE VIEW dear AS SELECT category_id FROM item WHERE price > 5;
INSERT INTO categories VALUES (1, 'a', 7), (2, 'b', 8);
INSERT INTO item VALUES (1, 7, 3), (1, 9, 6), (NULL, 7, 9);
"""


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def engine(request):
    return ENGINES[request.param]


@pytest.fixture
def open_script(engine, make_database):
    return lambda script: engine.open(make_database(script))


def test_a_schema_has_its_keys_generated_columns_and_views(open_script):
    categories, item, dear = open_script(SHOP).read_schema()
    assert (categories.primary_key, categories.unique) == (("id",), (("code",),))
    assert [column.name for column in item.stored_columns] == ["category_id", "shelf_no", "price"]
    assert (item.row_count, dear.is_view, dear.row_count) == (3, True, None)


def test_a_description_has_the_checks(engine, open_script):
    _, item, dear = open_script(SHOP).read_schema()
    assert SchemaWriter(engine).details(item).endswith("\n  CHECK (price > 0)")
    assert dear.checks == ()


def test_a_broken_foreign_key_names_its_table(open_script):
    database = open_script(
        "CREATE TABLE pet (id INTEGER PRIMARY KEY); CREATE TABLE visit (of INT REFERENCES pet);"
        "INSERT INTO pet VALUES (1); INSERT INTO visit VALUES (1)"
    )
    for sql in ("DELETE FROM pet", "INSERT INTO visit VALUES (2)"):
        with pytest.raises(QueryError, match="visit"):
            database.write(sql)


def test_an_empty_copy_holds_the_rows_that_its_constraints_allow(open_script):
    with closing(open_script(SHOP).empty_copy()) as scratch:
        with scratch.holding({"item": [(1, 1, 4), (2, 1, -1), (3, 1, 8)]}):
            snapshot = scratch.snapshot()
            assert scratch.run_reversed("SELECT twice FROM item").rows == [(16,), (8,)]
        assert scratch.run("SELECT * FROM item").rows == []
        assert ("item", "price") in scratch.columns_read("SELECT * FROM dear")
    assert snapshot.run("SELECT * FROM dear").rows == [(3,)]


def test_a_foreign_key_is_guessed_only_where_the_name_and_the_rows_agree(open_script):
    database = open_script(SHOP)
    guessed = guess_foreign_keys(database.read_schema()[:2], lambda sql: database.run(sql).rows)
    assert [(table.name, key) for table, key in guessed] == [
        ("item", ForeignKey(("category_id",), "categories", ("id",)))
    ]


def test_columns_of_unlike_types_are_no_foreign_key(open_script):
    database = open_script(
        "CREATE TABLE shop (id INTEGER PRIMARY KEY); CREATE TABLE sale (shop_id TEXT);"
        "INSERT INTO shop VALUES (1); INSERT INTO sale VALUES ('north');"
    )
    assert not list(guess_foreign_keys(database.read_schema(), lambda sql: database.run(sql).rows))


def test_a_guess_that_meets_a_limit_says_so(engine, make_database):
    path = make_database(SHOP)
    tables, strict = (
        engine.open(path).read_schema()[:2],
        engine.open(path, Limits(max_sql_chars=20)),
    )
    with pytest.raises(QueryError) as caught:
        list(guess_foreign_keys(tables, lambda sql: strict.run(sql).rows))
    assert caught.value.kind == "limit"


def test_a_long_table_is_sampled_from_end_to_end(open_script):
    database = open_script(
        "CREATE TABLE t AS WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c"
        " WHERE x < 20000) SELECT x, nullif(x / 19000, 1) AS late FROM c"
    )
    profile = profile_table(database, database.read_schema()[0])
    assert not profile.is_whole and len(profile.rows) <= SAMPLE_ROWS
    assert profile.columns["late"].has_nulls and not profile.columns["x"].repeats


def test_a_database_opens_through_a_link(engine, make_database, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(make_database(SHOP))
    assert engine.open(link).run("SELECT count(*) FROM item").rows == [(3,)]


def test_a_write_is_seen_by_nothing_after_it(open_script):
    database = open_script(SHOP)
    changes = database.write("UPDATE item SET price = 4 WHERE price = 3")
    assert changes.tables == {"item": [((1, 7, 3, 6), (1, 7, 4, 8))]}
    assert database.run("SELECT min(price) FROM item").rows == [(3,)]


def test_an_empty_copy_fires_its_triggers_for_a_write_and_not_for_loading(engine, make_database):
    trigger = "CREATE TRIGGER t AFTER INSERT ON item BEGIN DELETE FROM categories; END"
    path = make_database(SHOP + trigger)
    if engine.dialect == "postgres":
        path = path.with_suffix(".sql")
        path.write_text(f"""{SHOP}
            CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN DELETE FROM categories; RETURN NULL; END';
            CREATE TRIGGER t AFTER INSERT ON item EXECUTE FUNCTION f()""")
    rows = {"categories": [(1, "a", 7)], "item": [(1, 1, 4)]}
    with closing(engine.open(path).empty_copy()) as scratch, scratch.holding(rows):
        for database in (scratch, scratch.snapshot()):
            changes = database.write("INSERT INTO item VALUES (1, 1, 1)")
            assert changes.tables["categories"] == [((1, "a", 7), None)]
