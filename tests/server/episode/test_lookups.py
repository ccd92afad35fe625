"""Searching for values. The mends for errors are tested with the other actions."""

import pytest

from sql_env import SQLEnvironment
from sql_env.server.engines import value_search

SHOP = """
CREATE TABLE categories (id INTEGER PRIMARY KEY, name TEXT, "long note" TEXT, picture BLOB);
INSERT INTO categories VALUES (1, 'Seafood', 'Fish and other seafood', CAST('seafood' AS BLOB)),
    (2, 'Bob''s 50%_off!', 'São Paulo', NULL), (37, 'ЖИЛИЩ', 'New York City Hall Annex', NULL),
    (4, 'UK', 'Duke', NULL);
CREATE TABLE prices (amount REAL);
INSERT INTO prices VALUES (37), (370.5);
CREATE VIEW named AS SELECT name FROM categories;
"""
SEAFOOD = """\
categories.name holds 'Seafood'
categories."long note" holds 'Fish and other seafood'
(2 columns)"""
NOTHING = "No column has a name or a value like that."


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def searcher(request, make_tasks):
    def on(script):
        env = SQLEnvironment(data=make_tasks(script, "SELECT 1"), return_tensors=None)

        def search(text):
            env.reset(task_id="own/0", mode="exam", engine=request.param, search=True)
            return env.step(f"SEARCH {text}").messages[-1]["content"]

        return search

    return on


@pytest.fixture(scope="module")
def search(searcher):
    return searcher(SHOP)


@pytest.mark.parametrize("text", ["Seafood", "'Seafood'", '"SEAFOOD"', "%seafood%", "eafoo"])
def test_a_value_is_found_in_any_case_and_the_nearest_comes_first(search, text):
    assert search(text) == SEAFOOD


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("'Bob''s'", "'Bob''s 50%_off!'"),
        ("Bob's", "'Bob''s 50%_off!'"),
        ("50%_off!", "'Bob''s 50%_off!'"),
        ("жилищ", "'ЖИЛИЩ'"),
        ("SÃO", "'São Paulo'"),
        ("Sao Paulo", "'São Paulo'"),
        ("Seafod", "'Seafood'"),
        ("sea food", "'Seafood'"),
        ("new york city hall annex", "'New York City Hall Annex'"),
        ("uk", "'UK'"),
    ],
)
def test_a_value_is_found_as_people_type_it(search, text, value):
    assert search(text).endswith(f" holds {value}\n(1 column)")


def test_a_number_must_be_the_whole_value(search):
    first, second, count = search("37").splitlines()
    assert (first, count) == ("categories.id holds 37", "(2 columns)")
    assert second in ("prices.amount holds 37.0", "prices.amount holds 37")


@pytest.mark.parametrize(
    "text",
    ["zebra", "S_af__d", "Fish%food", "x' OR '1'='1", "\\", pytest.param("x" * 900, id="long"), ""],
)
def test_a_searchs_text_is_only_text(search, text):
    assert search(text) == NOTHING


def test_a_large_table_is_read_in_part_and_a_small_one_whole(searcher, monkeypatch):
    search = searcher("""
        CREATE TABLE large (word TEXT);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
        INSERT INTO large SELECT iif(i = 1000, 'needle', 'hay') FROM n;
        CREATE TABLE small AS SELECT CAST('needle' AS TEXT) AS word;
    """)
    assert search("needle") == "large.word holds 'needle'\nsmall.word holds 'needle'\n(2 columns)"
    monkeypatch.setattr(value_search, "_SCANNED_CELLS", 1000)
    assert search("needle") == (
        "small.word holds 'needle'\n(1 column)\nValues were searched in only part of: large."
    )
