import random

import pytest

from sql_env.server.engines.postgres.statements import read_statements, statements_in

WHOLE = [
    "SELECT ';', \"a;b\"",
    "SELECT 'it''s; here'",
    r"SELECT E'it\'s; here', 'a\'",
    "SELECT $$;$$, $a$ $$; $a$, a$b$c",
    "SELECT 1 /* a /* nested; */ comment; */ + 2",
    "SELECT 1 -- no end; here\n + 2",
    "SELECT 'two\nlines;\n\\.'",
    "CREATE RULE r AS ON INSERT TO t DO (DELETE FROM a; DELETE FROM b)",
    "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC\nSELECT CASE WHEN true THEN 1 END;\nEND",
    "BEGIN",
]


def test_any_statements_come_apart_as_they_were_joined():
    dice = random.Random(0)
    for _ in range(200):
        parts = dice.choices(WHOLE, k=4)
        script = "".join(p + dice.choice([";", ";\n", "; -- a;\n", ";;/* ; */ "]) for p in parts)
        by_line = read_statements(enumerate(script.splitlines(keepends=True), 1))
        assert [s.text for s in statements_in(script)] == [s.text for s in by_line] == parts


@pytest.mark.parametrize("script", ["SELECT 'a", 'SELECT "a', "SELECT $x$ $y$", "SELECT /* /* */"])
def test_a_script_that_ends_inside_a_quote_is_cut(script):
    assert [statement.is_cut for statement in statements_in(script)] == [True]


@pytest.mark.full
def test_a_record_tells_null_from_empty_text():
    from sql_env.server.engines.postgres.wire import decoder_of, read_record

    decoders = [decoder_of(type_id) for type_id in (23, 25, 25, 25, 16)]
    assert read_record('(1,,"","a ""b"", \\\\c",t)', decoders) == (1, None, "", 'a "b", \\c', True)
