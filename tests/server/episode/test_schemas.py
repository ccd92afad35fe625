import json
import re
import sqlite3
from contextlib import closing

import pytest

from sql_env import SQLEnvironment

SHOP = """
CREATE TABLE "order" (id INTEGER PRIMARY KEY, "the note" TEXT NOT NULL, gone TEXT, data BLOB);
CREATE TABLE line (order_id INT REFERENCES "order"(id), n INT, PRIMARY KEY (order_id, n));
CREATE VIEW notes AS SELECT "the note" FROM "order";
INSERT INTO "order" VALUES (1, 'it''s' || char(10) || ');', NULL, x'00'), (2, 'b', NULL, NULL),
    (3, 'b', NULL, NULL), (4, printf('%.90c', 'x'), NULL, NULL), (5, 'e', NULL, NULL);
"""
WIDE = "BEGIN;" + "".join(
    f"CREATE TABLE ledger_{n} (id INTEGER PRIMARY KEY, amount_{n} REAL, created_at TEXT);"
    for n in range(300)
)
WIDE += """
CREATE TABLE t_x (id INTEGER PRIMARY KEY, ContactEmail TEXT);
CREATE TABLE walruses (id INTEGER PRIMARY KEY, keeper INT REFERENCES t_x(id), tusk_length REAL);
INSERT INTO walruses VALUES (1, NULL, 2.5);
COMMIT;
"""


def env_on(path, question="What is it?", query="SELECT 1"):
    tasks = path.with_name(f"own{len(list(path.parent.iterdir()))}.jsonl")
    tasks.write_text(json.dumps({"db": path.name, "question": question, "query": query}))
    env = SQLEnvironment(data=tasks, return_tensors=None)
    return env, {"task_id": f"{tasks.stem}/0", "mode": "exam"}


@pytest.fixture(scope="module")
def wide(make_database):
    question, gold = "How long is each walrus's tusk?", "SELECT amount_299 FROM ledger_299"
    env, options = env_on(make_database(WIDE), question, gold)
    return env, options | {"max_schema_chars": 2000}


def said(env, reply):
    return env.step(reply).messages[-1]["content"]


def test_ddl_runs_and_shows_real_values_as_comments(make_database):
    env, options = env_on(make_database(SHOP))
    ddl = env.reset(**options, schema="ddl", example_values=3).schema
    assert ddl.splitlines()[:6] == [
        'CREATE TABLE "order" ( -- 5 rows',
        "  id INTEGER PRIMARY KEY, -- e.g. 1, 2, 3",
        f"""  "the note" TEXT NOT NULL, -- e.g. 'it''s\\n);', 'b', '{"x" * 50}'...""",
        "  gone TEXT,",
        "  data BLOB -- e.g. x'00'",
        ");",
    ]
    with closing(sqlite3.connect(":memory:")) as copy:
        copy.executescript(ddl)
        assert [row[5] for row in copy.execute("PRAGMA table_info(line)")] == [1, 2]
    assert "e.g." not in env.reset(**options, schema="ddl").schema
    assert "id INTEGER PRIMARY KEY (e.g. 1), " in env.reset(**options, example_values=1).schema


def test_ddl_holds_a_columns_description_on_its_line(tmp_path, write_database):
    write_database(tmp_path / "dev_databases/pets/pets.sqlite")
    (folder := tmp_path / "dev_databases/pets/database_description").mkdir()
    (folder / "t.csv").write_text('original_column_name,column_description\nn,"legs\nin all"\n')
    task = {"db_id": "pets", "question": "N?", "SQL": "SELECT n FROM t", "evidence": ""}
    (tmp_path / "dev.json").write_text(json.dumps([task]))
    seen = SQLEnvironment(data=tmp_path).reset(db_id="pets", schema="ddl")
    assert "\n  n -- legs in all\n" in seen.schema


@pytest.mark.parametrize("limit", [1000, 2345, 16_000])
@pytest.mark.parametrize(
    "detail", [{}, {"schema": "ddl"}, {"example_values": 2}, {"schema": "ddl", "example_values": 2}]
)
def test_a_wide_schema_is_bounded_and_counts_what_it_leaves_out(wide, limit, detail):
    env, options = wide
    seen = env.reset(**options | detail | {"max_schema_chars": limit})
    assert len(seen.schema) <= limit
    assert "SEARCH <text>" in seen.messages[0]["content"]
    *tables, note = seen.schema.splitlines()
    assert "The database has 302 tables. Left out here: " in note
    shown = re.findall(r"^(?:CREATE TABLE )?(\w+) \(", seen.schema, re.MULTILINE)
    assert shown[:2] == ["walruses", "t_x"]
    assert "amount_299" not in seen.schema
    named, *unnamed = map(int, re.findall(r"of (\d+)", note))
    assert named == len(tables[-1].split(", "))
    assert len(shown) + named + sum(unnamed) == 302


def test_names_alone_are_bounded_too(wide):
    env, options = wide
    schema = env.reset(**options, schema="tables").schema
    assert (schema.startswith("walruses, t_x, "), len(schema) <= 2000) == (True, True)
    assert len(said(env, "DESCRIBE")) <= 2000


def test_a_schema_that_fits_is_whole_and_offers_no_search(wide):
    env, options = wide
    seen = env.reset(**options | {"max_schema_chars": 100_000})
    assert len(seen.schema.splitlines()) == 302
    assert "SEARCH" not in seen.messages[0]["content"]


def test_a_table_of_very_many_columns_keeps_those_in_the_question(make_database):
    columns = ", ".join(f"c{n} INT" for n in range(600))
    path = make_database(f"CREATE TABLE t ({columns}, walrus_count INT)")
    env, options = env_on(path, "How many walruses?")
    schema = env.reset(**options, max_schema_chars=2000).schema
    assert f"Left out here: {601 - schema.count(' INT')} columns of the tables shown" in schema
    assert "walrus_count" in schema
    assert len(said(env, "DESCRIBE t")) < 2100


@pytest.mark.parametrize(
    "reply",
    [
        "SEARCH email",
        "SEARCH contact emails",
        "SEARCH t_x.contact_email",
        "SEARCH contactemial",
        "<search>EMAIL</search>",
        '{"name": "search", "arguments": {"column": "email"}}',
        "DESCRIBE email",
    ],
)
def test_a_column_that_was_left_out_is_found_by_name(wide, reply):
    env, options = wide
    env.reset(**options)
    assert said(env, reply).endswith("t_x.ContactEmail TEXT\n(1 column)")


def test_a_search_says_when_it_finds_too_much_or_nothing(wide):
    env, options = wide
    assert "search" in [
        tool["function"]["name"] for tool in env.reset(**options, style="tools").tools
    ]
    env.reset(**options)
    assert said(env, "SEARCH created_at").endswith("\n(40 of 300 columns)")
    assert said(env, "SEARCH amount_29").startswith("ledger_29.amount_29 REAL\nledger_290.")
    assert said(env, "SEARCH keeper birthday").startswith("walruses.keeper ")
    assert said(env, "SEARCH zebra") == "No column has a name or a value like that."
