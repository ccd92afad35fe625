import pytest

from sql_env.data import BUILT_IN
from sql_env.datatools.generate import faults
from sql_env.datatools.generate.faults import Spelling
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.tasks.catalogue import load_catalogue

JOIN = "SELECT c.city FROM customers c {} orders AS o ON c.customer_id = o.{}"
WHERE = "SELECT city FROM customers WHERE {}"
DELETE = ("DELETE FROM orders WHERE product_id = 1", "DELETE FROM products WHERE product_id = 1")


@pytest.fixture(scope="module")
def guesses():
    schema = DEFAULT_ENGINE.open(BUILT_IN["ecommerce"]()).read_schema()
    tables = {table.name: table for table in schema}
    return lambda fault, gold: set(fault(Spelling(gold, tables)))


@pytest.mark.parametrize(
    ("fault", "gold", "faulty"),
    [
        ("join_key", JOIN.format("JOIN", "customer_id"), JOIN.format("JOIN", "order_id")),
        ("join_type", JOIN.format("LEFT OUTER JOIN", "x"), JOIN.format("JOIN", "x")),
        ("join_type", JOIN.format("INNER JOIN", "x"), JOIN.format("LEFT JOIN", "x")),
        ("join_type", JOIN.format("LEFT JOIN", "x AND y"), JOIN.format("LEFT JOIN", "x WHERE y")),
        ("missing_filter", WHERE.format("a GROUP BY 1"), "SELECT city FROM customers GROUP BY 1"),
        ("null_handling", WHERE.format("email IS NULL"), WHERE.format("email = NULL")),
        ("null_handling", WHERE.format("a AND email IS NOT NULL"), WHERE.format("a")),
        ("null_handling", "SELECT COALESCE(SUM(a), 0) FROM t", "SELECT SUM(a) FROM t"),
        ("grouping", "SELECT a FROM t GROUP BY a, f(b, c)", "SELECT a FROM t GROUP BY a"),
        ("grouping", "SELECT f() OVER (PARTITION BY a ORDER BY b)", "SELECT f() OVER (ORDER BY b)"),
        ("syntax", "SELECT a, b FROM t", "SELECT a, b, FROM t"),
        ("syntax", "SELECT a FROM t ORDER BY b LIMIT 3", "SELECT TOP 3 a FROM t ORDER BY b"),
        ("syntax", WHERE.format("a = 'O''Brien'"), WHERE.format("a = 'O'Brien'")),
        ("syntax", "SELECT a FROM t GROUP BY a HAVING b", "SELECT a FROM t WHERE b GROUP BY a"),
        ("wrong_name", "SELECT 1 FROM COUNTRY", "SELECT 1 FROM COUNTRIES"),
        ("boundary", WHERE.format("a BETWEEN 1 AND 2"), WHERE.format("a > 1 AND a < 2")),
        ("duplicates", "SELECT COUNT(DISTINCT a) FROM t", "SELECT COUNT(a) FROM t"),
        ("aggregate", "SELECT sum(a) FROM t", "SELECT count(a) FROM t"),
        (
            "sorting",
            "select a from t order by b limit 1",
            "select a from t order by b desc limit 1",
        ),
        ("logic", WHERE.format("(a OR b) AND c"), WHERE.format("a OR b AND c")),
        ("wrong_value", WHERE.format("a LIKE '%x%'"), WHERE.format("a LIKE 'x%'")),
        ("arithmetic", "SELECT 100.0 * a / b", "SELECT 100 * a / b"),
        ("arithmetic", "UPDATE t SET a = a + 5", "UPDATE t SET a = 5"),
        ("missing_statement", "; ".join(DELETE), DELETE[0]),
        ("statement_order", "; ".join(DELETE), "; ".join(DELETE[::-1])),
    ],
)
def test_a_fault_changes_one_thing_and_keeps_the_spelling(guesses, fault, gold, faulty):
    assert faulty in guesses(getattr(faults, fault), gold)


def test_a_condition_is_left_out_whole(guesses):
    parts = ["a BETWEEN 1 AND 2", "b = ' AND '", "c IN (SELECT d AND e)"]
    assert guesses(faults.missing_filter, WHERE.format(" AND ".join(parts))) == {
        WHERE.format(" AND ".join(part for part in parts if part != gone)) for gone in parts
    }


def test_no_key_is_grouped_by_twice_and_no_column_counted_twice(guesses):
    gold = "SELECT COUNT(*), COUNT(email) FROM customers GROUP BY city, last_name"
    found = guesses(faults.grouping, gold) | guesses(faults.null_handling, gold)
    assert gold.replace("city", "email") in found
    assert found.isdisjoint({gold.replace("city", "last_name"), gold.replace("*", "email")})


def test_comments_are_dropped_and_strings_are_not_taken_for_sql(guesses):
    gold = "SELECT '-- a > b' /* strictly */ FROM t -- not 5 itself\n  WHERE a > 5"
    assert guesses(faults.boundary, gold) == {"SELECT '-- a > b' FROM t\n  WHERE a >= 5"}


def test_a_gold_that_is_cut_off_anywhere_breaks_no_fault(guesses):
    gold = load_catalogue().get("ecommerce/7").gold
    found = [guesses(f, gold[:end]) for f in faults.FAULTS for end in range(0, len(gold), 23)]
    assert any(found)
