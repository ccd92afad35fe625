import pytest

from sql_env.server.engines.advice import FUNCTIONS, SYNTAX, dialect_advice, unknown_name
from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.result import QueryError

SCRIPT = """
CREATE TABLE t (d TEXT, e TEXT, s TEXT, x REAL, y REAL);
INSERT INTO t VALUES ('2024-05-06', '2024-01-02', '12', 1.5, 2.5);
"""
FOREIGN = {
    "sqlite": [
        *("EXTRACT(MONTH FROM d)", "d - INTERVAL '1 day'", "s ILIKE 'a'", "s::int", "LEFT(s, 2)"),
        *("ISNULL(x, 0)", "x > ALL (SELECT y FROM t)", "DATE_FORMAT(d, '%Y')", "NOW()"),
    ],
    "postgres": [
        *(
            "strftime('%Y', d)",
            "IFNULL(x, 0)",
            "ROUND(CAST(x AS float), 2)",
            "`x`",
            "EXTRACT(YEAR FROM d)",
        ),
        *("GROUP_CONCAT(s)", "julianday(d)"),
    ],
}
ON_NEITHER = ["YEAR(d)", "month(d)", "TOP 5 x", "DATEDIFF(day, d, e)", "LEN(s)", "GETDATE()"]


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def database(request, make_database):
    return ENGINES[request.param].open(make_database(SCRIPT))


def advice_on(database, sql):
    with pytest.raises(QueryError) as failure:
        database.run(sql)
    return dialect_advice(database.engine, sql, failure.value.message)


def test_every_way_that_is_advised_runs(database):
    dialect = database.engine.dialect
    for way in (*FUNCTIONS[dialect].values(), *SYNTAX[dialect].values()):
        sql = f"SELECT x FROM t {way}" if way.startswith("ORDER") else f"SELECT {way} FROM t"
        assert None not in [value for (value,) in database.run(sql).rows], way


def test_another_dialects_sql_is_shown_this_ones_way(database):
    for expression in (*ON_NEITHER, *FOREIGN[database.engine.dialect]):
        advice = advice_on(database, f"SELECT {expression} FROM t")
        assert advice and advice.startswith(f"In {database.engine.name}, "), expression


def test_the_way_to_get_a_year_gives_the_year(database):
    way = advice_on(database, "SELECT YEAR(d) FROM t").partition(": ")[2]
    assert database.run(f"SELECT count(*) FROM t WHERE {way} = 2024").rows == [(1,)]


def test_other_errors_and_words_in_strings_get_none(database):
    for sql in ("SELECT 'select top 5' FROM t WHERE", "SELECT frob(x) FROM t", "SELECT zzz FROM t"):
        assert advice_on(database, sql) is None


def test_a_message_that_is_too_long_to_show_is_not_searched():
    assert unknown_name("no such column: x - should this be text?") == ("column", "x")
    assert unknown_name("no such column: x" + " - should this" * 3000) is None
