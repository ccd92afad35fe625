import pytest

from sql_env import Scorer
from sql_env.errors import UsageError
from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.result import QueryError

SCRIPT = """
CREATE TABLE firms (name TEXT, country TEXT, "staff count" INT, since TEXT);
INSERT INTO firms VALUES ('Acme', 'USA', 9, '2001-02-03'), ('Brio', 'Italy', 4, '2010-11-12');
CREATE VIEW labelled AS SELECT name, "firm" AS label FROM firms;
"""
SLOW = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000) "


@pytest.fixture(scope="module")
def path(make_database):
    return make_database(SCRIPT)


@pytest.fixture(scope="module")
def database(path):
    return ENGINES["sqlite"].open(path)


@pytest.mark.parametrize(
    "sql",
    [
        'SELECT "company" FROM firms',
        'SELECT DISTINCT name, "company" AS c FROM firms',
        'SELECT count("company") FROM firms',
        'SELECT count(DISTINCT "company") FROM firms',
        'SELECT upper("company") FROM firms',
        'SELECT CAST("company" AS REAL) FROM firms',
        "SELECT strftime('%Y', \"company\") FROM firms",
        "SELECT \"company\" || ' ' || name FROM firms",
        'SELECT 2 * "company" FROM firms',
        "SELECT name FROM firms WHERE \"company\" = 'Acme'",
        'SELECT name FROM firms WHERE country = "USA" AND "company" = "Acme"',
        'SELECT name FROM firms WHERE since BETWEEN "2000" AND "2005" AND "company" > 1',
        "SELECT name FROM firms WHERE (\"company\" IN ('Acme') OR 1)",
        'SELECT name FROM firms WHERE "company" IS NULL',
        'SELECT name FROM firms WHERE "company" != CURRENT_DATE',
        'SELECT name FROM firms WHERE name IN (SELECT "company" FROM firms)',
        'SELECT name FROM firms GROUP BY "company"',
        'SELECT name FROM firms GROUP BY name HAVING 1 < avg("company")',
        'SELECT name FROM firms WHERE country = "USA" ORDER BY name, "company"',
        'SELECT CASE WHEN "company" > 1 THEN "a" END FROM firms',
        'SELECT CASE WHEN 1 THEN "a" END, "company" FROM firms',
        'SELECT sum(CASE WHEN country = "USA" THEN "company" ELSE 0 END) FROM firms',
        "SELECT printf('%.2f', \"company\") FROM firms",
        "SELECT instr(\"company\", 'a') FROM firms",
        'SELECT name FROM firms WHERE "company" > since',
        'SELECT name FROM firms WHERE "company" IN (SELECT name FROM firms)',
        'SELECT rank() OVER (PARTITION BY name, "company") FROM firms',
        'SELECT \'it\'\'s "\', /* " */ "company" -- "',
        SLOW + 'SELECT "company", max(i) FROM n',
    ],
)
def test_an_unknown_quoted_name_is_an_error(database, sql):
    with pytest.raises(QueryError, match="no such column: company"):
        database.run(sql)


@pytest.mark.parametrize(
    ("sql", "value"),
    [
        ('SELECT name FROM firms WHERE country = "USA"', "Acme"),
        ('SELECT name FROM firms WHERE "USA" = country', "Acme"),
        ('SELECT name FROM firms WHERE "2005-01-01" <= since', "Brio"),
        ('SELECT name FROM firms WHERE "2005-01-01" BETWEEN since AND "2006"', "Acme"),
        ('SELECT name FROM firms WHERE "Italy" IN (country, name)', "Brio"),
        ('SELECT "name" FROM "firms" WHERE "country"<>"USA"', "Brio"),
        ('SELECT name FROM firms WHERE country NOT IN ("Peru", "USA")', "Brio"),
        ('SELECT name FROM firms WHERE country IS NOT "USA"', "Brio"),
        ('SELECT name FROM firms WHERE country IS DISTINCT FROM "USA"', "Brio"),
        ('SELECT name FROM firms WHERE name LIKE "%" || "rio" || "%"', "Brio"),
        ('SELECT name FROM firms WHERE name BETWEEN "B" AND "C"', "Brio"),
        ('SELECT name FROM firms WHERE lower(name) = lower("BRIO")', "Brio"),
        ('SELECT name FROM firms WHERE (name, country) = ("Brio", "Italy")', "Brio"),
        ('SELECT name || ", " || "country" FROM firms', "Acme, USA"),
        ('SELECT CASE country WHEN "USA" THEN "home" ELSE "away" END FROM firms', "home"),
        ('SELECT strftime("%Y", "since") FROM firms', "2001"),
        ('SELECT date("now", "start of month", "-1 day")', "2024-12-31"),
        ('SELECT replace(name, "me", "e") FROM firms', "Ace"),
        ('SELECT coalesce(NULL, "none")', "none"),
        ('SELECT group_concat("name", " and ") FROM firms', "Acme and Brio"),
        ('SELECT printf("%d", "staff count") FROM firms', "9"),
        ('SELECT \'{"a": 1}\' ->> "$.a"', 1),
        ('SELECT name FROM pragma_table_info("firms")', "name"),
        ('PRAGMA table_info("firms")', 0),
        ('SELECT * FROM (VALUES ("a"), ("b"))', "a"),
        ('SELECT "label" FROM labelled', "firm"),
    ],
)
def test_a_quoted_value_is_still_a_string(database, sql, value):
    assert database.run(sql).rows[0][0] == value


def test_names_and_errors_keep_their_quotes(database):
    result = database.run('SELECT sum("staff count"), "name" AS "The firm" FROM firms')
    assert result.columns == ('sum("staff count")', "The firm")
    with pytest.raises(QueryError, match='near ""b"": syntax error'):
        database.run('SELECT 1 "a" "b"')


def test_a_name_that_holds_a_quote_is_no_string_either(database):
    for name in ('"a""b"', '"a`b"'):
        with pytest.raises(QueryError, match="no such column"):
            database.run(f"SELECT {name} FROM firms")
        result = database.run(f"SELECT max({name}) FROM (SELECT 7 AS {name})")
        assert (result.columns, result.rows) == ((f"max({name})",), [(7,)])


def test_a_write_follows_the_same_rule(database):
    assert database.write('UPDATE firms SET "name" = "Axe" WHERE country = "USA"').row_count == 1
    assert database.write('INSERT INTO firms ("name", since) VALUES ("a", "b")').row_count == 1
    with pytest.raises(QueryError, match="no such column: company"):
        database.write("DELETE FROM firms WHERE \"company\" != 'Acme'")
    with pytest.raises(QueryError, match='near ""b"": syntax error'):
        database.write('DELETE FROM firms "b"')


def test_neither_a_gold_nor_an_answer_passes_with_an_unknown_name(path):
    with pytest.raises(UsageError, match="no such column: company"):
        Scorer().score("SELECT 'company' FROM firms", db=path, gold='SELECT "company" FROM firms')
    grade = Scorer().score('SELECT "company" FROM firms', db=path, gold="SELECT name FROM firms")
    assert (grade.reward, grade.error.message) == (0, "no such column: company")
