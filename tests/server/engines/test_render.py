import json

from sql_env.server.engines import render
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.render import SchemaWriter
from sql_env.server.engines.result import Result


def test_spaces_nulls_and_empty_text_look_different():
    result = Result(("a", "b", "c", "d", "e"), [("Alton ", None, "NULL", "", "it's\nso")])
    assert render.result_text(result, Limits()).split("\n") == [
        "a | b | c | d | e",
        r"'Alton ' | NULL | 'NULL' | '' | 'it''s\nso'",
        "(1 row)",
    ]


def test_rows_keep_their_order_and_duplicates_and_say_when_they_are_cut():
    result = Result(("n",), [(2,), (1,), (1,), (3,)])
    assert render.result_text(result, Limits(max_shown_rows=3)) == "n\n2\n1\n1\n(3 of 4 rows)"


def test_a_huge_result_is_shown_briefly():
    result = Result(("x",) * 500, [("y" * 100_000,) * 500] * 20)
    assert len(render.result_text(result, Limits())) < 3 * Limits().max_shown_chars


def test_every_kind_of_cell_becomes_valid_json(make_database, small):
    result = DEFAULT_ENGINE.open(make_database(small)).run(
        "SELECT x'ff00fe' a, CAST(x'41ff' AS TEXT) a, 1e999 a_2, 9223372036854775807 a"
    )
    rows = render.preview(result, render.distinct_names(result.columns), Limits())
    assert json.loads(json.dumps(rows, allow_nan=False)) == [
        {"a": "x'ff00fe'", "a_3": "A\\xff", "a_2": "Infinity", "a_4": 9223372036854775807}
    ]


def test_a_schema_shows_keys_counts_and_names_as_a_query_must_write_them(make_database):
    path = make_database("""
        CREATE TABLE "order" (id INTEGER PRIMARY KEY, "unit price" REAL NOT NULL, note);
        CREATE TABLE line (o INT REFERENCES "order" (id), n INT, PRIMARY KEY (o, n));
        CREATE VIEW cheap AS SELECT id FROM "order";
        CREATE TABLE gone (x); CREATE VIEW broken AS SELECT x FROM gone; DROP TABLE gone;
        INSERT INTO "order" VALUES (1, 2.5, NULL);
    """)
    tables, writer = DEFAULT_ENGINE.open(path).read_schema(), SchemaWriter(DEFAULT_ENGINE)
    assert writer.overview(tables).split("\n") == [
        '"order" (1 row): id INTEGER PRIMARY KEY, "unit price" REAL, note',
        'line (0 rows): o INTEGER REFERENCES "order"(id), n INTEGER, PRIMARY KEY (o, n)',
        "cheap (view): id INTEGER",
    ]
    assert writer.details(tables[0]).endswith('"unit price" REAL NOT NULL\n  note')


def test_checks_are_shown_as_written_on_one_line_and_only_in_a_description(make_database):
    path = make_database(f"""
        CREATE TABLE "check" ( -- CHECK (not this)
            a TEXT DEFAULT 'CHECK (nor this)' check(a IN ('x  )', 'it''s', x'00')), check_in,
            [b c] REAL, CONSTRAINT sane CHECK /* why */ (
                [b c] >= -1.5e3 -- a bound
                AND length(a)<>2
            ), CHECK (check_in IN ({", ".join(map(str, range(1000)))}))
        )""")
    [table], writer = DEFAULT_ENGINE.open(path).read_schema(), SchemaWriter(DEFAULT_ENGINE)
    first, second, long = writer.details(table).split("\n  ")[4:]
    assert first == "CHECK (a IN ('x  )', 'it''s', x'00'))"
    assert second == "CHECK ([b c] >= -1.5e3 AND length(a)<>2)"
    assert long.endswith("more characters)") and len(long) < 1100
    assert "CHECK" not in writer.overview([table]) + writer.ddl([table])
