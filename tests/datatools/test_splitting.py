import pytest

from sql_env.data import BUILT_IN
from sql_env.datatools.splitting import hold_out, likenesses, shape_of
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import DatabaseRef

JOINED = "FROM orders o JOIN products p ON p.product_id = o.product_id"
SHAPES = [
    [
        "SELECT product_name FROM products WHERE price > 5",
        "select p.stock, p.category from PRODUCTS as p where (p.price > -2.5);",
        "SELECT count(*) FROM products WHERE price > 7 -- dear",
        "SELECT stock FROM products WHERE 5 < price",
    ],
    ["SELECT product_name FROM products WHERE stock > 5"],
    ["SELECT product_name FROM products WHERE price < 5"],
    [
        "SELECT * FROM products WHERE category IN ('a', 'b') AND stock = 1",
        'SELECT price FROM products WHERE 2 = stock AND category IN ("Office")',
        "SELECT price FROM products WHERE (stock = 3 AND (category IN ('c') AND stock = 4))",
    ],
    [
        f"SELECT category, sum(quantity) AS sold {JOINED} GROUP BY 1 ORDER BY sold DESC LIMIT 3",
        "SELECT a.category FROM products a, orders b WHERE b.product_id = a.product_id "
        "GROUP BY a.category ORDER BY sum(b.quantity) DESC LIMIT 1",
        "SELECT category FROM products JOIN orders USING (product_id) "
        "GROUP BY 1 ORDER BY sum(quantity) DESC LIMIT 2",
    ],
    [f"SELECT category {JOINED} GROUP BY category ORDER BY sum(quantity) LIMIT 3"],
    ["SELECT max(price) FROM products"],
    ["SELECT count(*) FROM products", "SELECT count(1) FROM products"],
    [
        "SELECT * FROM (SELECT price AS p FROM products) WHERE p > 1",
        'SELECT * FROM (SELECT price AS "the price" FROM products) WHERE "the price" > 1',
        "SELECT * FROM (SELECT price AS stock FROM products) WHERE stock > 1",
        "SELECT * FROM (SELECT price FROM products) WHERE price > 2",
    ],
    [
        "SELECT * FROM (SELECT price * 2 AS stock FROM products) WHERE stock > 1",
        "SELECT * FROM (SELECT price * 3 AS p FROM products) WHERE p > 1",
    ],
    [
        "SELECT * FROM (SELECT stock FROM products) WHERE stock > 1",
        "SELECT * FROM (SELECT p.stock AS stock FROM products p) WHERE stock > 2",
    ],
    ["SELECT price FROM products", "SELECT stock, category FROM products"],
    ["DELETE FROM orders WHERE quantity > 1", "delete from orders where quantity > 3"],
    ["not SQL at all 1 (", "NOT sql at all 2 ("],
]


def test_golds_have_one_shape_if_they_differ_only_in_constants_outputs_and_spelling():
    opened = PreparedTasks().open(DatabaseRef("ecommerce", BUILT_IN["ecommerce"]))
    shapes = [{shape_of(sql, opened) for sql in group} for group in SHAPES]
    assert [len(group) for group in shapes] == [1] * len(SHAPES)
    assert len(set().union(*shapes)) == len(SHAPES)


@pytest.mark.parametrize(("seed", "share"), [(0, 0.2), (1, 0.5), (2, 0.001), (3, 0.999)])
def test_no_task_is_like_one_of_the_other_half_and_neither_half_is_empty(seed, share):
    prepared = PreparedTasks()
    tasks = load_catalogue([]).select(["ecommerce", "school", "dialogues", "repairs", "writes"])
    held = hold_out(prepared, tasks, share, "shape", seed)
    halves = set(), set()
    for position, task in enumerate(tasks):
        halves[position in held].update(likenesses(prepared, task))
    assert all(halves)
    assert halves[0].isdisjoint(halves[1])
    assert len(held) / len(tasks) == pytest.approx(share, abs=0.04)
