import json
from collections import Counter

import pytest

from sql_env.server.tasks.statements import derive_difficulty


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
