import json
from collections import Counter

import pytest

from sql_env.errors import DataError
from sql_env.server.tasks.statements import derive_difficulty, golds_in


@pytest.mark.parametrize(
    "text",
    [
        "SELECT 1;",
        "SELECT 1 ; ;",
        "SELECT 1; -- or; SELECT 2",
        "SELECT 'it''s; SELECT {a, b}', \"c;{d}\", [e;{f}], `g;{h}` /* ; SELECT {i} */",
        "CREATE VIEW v AS SELECT 1; SELECT * FROM v",
        "SELECT {a FROM t",
    ],
)
def test_one_query_or_a_script_is_left_as_it_is(text):
    assert golds_in(text) == [text]


@pytest.mark.parametrize(
    ("text", "golds"),
    [
        ("SELECT ';';select 2;\n", ["SELECT ';'", "select 2"]),
        ("SELECT 1; WITH a AS (SELECT 2) SELECT 3", ["SELECT 1", "WITH a AS (SELECT 2) SELECT 3"]),
        ("SELECT {a,b};SELECT a", ["SELECT a", "SELECT b", "SELECT a, b"]),
        (
            "SELECT {a, f(b, '}')}, n FROM t GROUP BY {};",
            [
                f"SELECT {columns}, n FROM t GROUP BY {columns}"
                for columns in ("a", "f(b, '}')", "a, f(b, '}')")
            ],
        ),
        ("SELECT {a}, {b, c}", ["SELECT a, b", "SELECT a, c", "SELECT a, b, c"]),
    ],
)
def test_semicolons_and_braces_give_each_gold(text, golds):
    assert golds_in(text) == golds


@pytest.mark.parametrize("text", ["SELECT {" + "a," * 500 + "b}", "SELECT 1;" * 65], ids=len)
def test_too_many_golds_are_refused_before_they_are_made(text):
    with pytest.raises(DataError, match="more than 64 queries"):
        golds_in(text)


@pytest.mark.parametrize(
    ("gold", "difficulty"),
    [
        ("SELECT count(*) FROM t", "easy"),
        ("SELECT a FROM t WHERE b = 'x, or (select' -- union", "easy"),
        ("SELECT round(a, 2) FROM t WHERE b BETWEEN 1 AND 2", "easy"),
        ("SELECT a, count(*) FROM t GROUP BY a", "medium"),
        ("SELECT a FROM t WHERE b IN (SELECT b FROM u)", "hard"),
        ("SELECT a FROM t UNION SELECT a FROM u", "hard"),
        ("SELECT a, rank() OVER (ORDER BY b) FROM t", "expert"),
        ("SELECT a FROM t JOIN u ON x = y GROUP BY a ORDER BY count(*) LIMIT 1", "expert"),
        (")) not sql ('", "easy"),
    ],
)
def test_difficulty_follows_the_clauses(gold, difficulty):
    assert derive_difficulty(gold) == difficulty


def test_spider_dev_has_nearly_its_published_counts(spider):
    """Spider has 248 easy and 174 hard. Its script overlooks a subquery in FROM, in two golds."""
    golds = [record["query"] for record in json.loads((spider / "dev.json").read_text())]
    counts = Counter(map(derive_difficulty, golds))
    assert counts == {"easy": 246, "medium": 446, "hard": 176, "expert": 166}
