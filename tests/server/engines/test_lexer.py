import pytest

from sql_env.server.engines import lexer
from sql_env.server.engines.lexer import ANY_DIALECT, PSQL, SQLITE


def test_tokens_keep_their_positions_and_skip_comments():
    sql = """SELECT "a""b"||'it''s' /* c */ FROM [d e] -- f\nWHERE x>=1"""
    tokens = list(SQLITE.tokens(sql))
    assert [token for _, token in tokens] == [
        *("SELECT", '"a""b"', "||", "'it''s'", "FROM", "[d e]", "WHERE", "x", ">=", "1")
    ]
    assert all(sql.startswith(token, start) for start, token in tokens)


@pytest.mark.parametrize(
    ("sql", "in_sqlite", "in_psql"),
    [
        ("/* /* */ a */ b", "a * / b", "b"),
        ("-- a\rb\nc", "c", "b c"),
        (r"E'\' a '", r"E '\' a '", r"E '\' a '"),
        (r"like'\'a", r"like '\' a", r"like '\' a"),
        ("$x$;$x$[1]", "$ x $ ; $ x $ [1]", "$x$;$x$ [ 1 ]"),
    ],
)
def test_each_dialect_has_its_own_quotes_and_comments(sql, in_sqlite, in_psql):
    found = [" ".join(token for _, token in each.tokens(sql)) for each in (SQLITE, PSQL)]
    assert found == [in_sqlite, in_psql]


def test_statements_end_at_semicolons_outside_quotes_and_comments():
    script = "SELECT ';', E'\\';', $$;$$; /* ; */ ; DELETE FROM [;] -- ;"
    assert lexer.statements_in(script) == ["SELECT ';', E'\\';', $$;$$", "DELETE FROM [;] -- ;"]
    assert lexer.masked("a 'b' /**/c") == "a xxx     c"
    assert lexer.code_of("like'a'or/**/b") == "like or b"


@pytest.mark.parametrize(
    ("statement", "verb"),
    [
        ("/* delete */ (SELECT 1)", "select"),
        ("WITH a(b) AS (SELECT ')'), c AS (VALUES (1)) UPDATE t SET b = 1", "update"),
        ("-- nothing", ""),
    ],
)
def test_the_verb_comes_after_comments_and_a_with_clause(statement, verb):
    assert lexer.verb_of(statement) == verb


@pytest.mark.parametrize("opener", ["[", "/* ", "$a", "E'\\"])
def test_a_long_run_of_openers_loses_no_character(opener):
    text = opener * 200_000
    assert "".join(piece for _, _, piece in ANY_DIALECT.pieces(text)) == text
    assert lexer.tokens_in(text) == [token for _, token in ANY_DIALECT.tokens(text)]
