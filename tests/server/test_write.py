"""How a write is graded. The requests and answers in this file are model-written."""

import pytest

from sql_env import Scorer, SQLEnvironment
from sql_env.errors import UsageError
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue

SHOP = """
CREATE TABLE maker (id INTEGER PRIMARY KEY, name TEXT UNIQUE, city TEXT, items INT);
CREATE TABLE item (id INTEGER PRIMARY KEY, maker_id INT NOT NULL REFERENCES maker,
    price REAL CHECK (price > 0), state TEXT DEFAULT 'new');
CREATE TABLE part (item_id INT REFERENCES item ON DELETE CASCADE, weight INT);
CREATE TABLE log (id INTEGER PRIMARY KEY, item_id INT, price REAL);
INSERT INTO maker VALUES (1, 'Acme', 'Oslo', 0), (2, 'Bolt', 'Rome', 0), (3, 'Cog', 'Oslo', 0),
    (4, 'Dyn', 'Lima', 0), (5, 'Elk', 'Rome', 0), (6, 'Fir', 'Kiev', 0);
WITH RECURSIVE c(x) AS (SELECT 1 UNION SELECT x + 1 FROM c LIMIT 40)
INSERT INTO item SELECT x, 1 + x % 5, 3.35 + x * 37 % 101, iif(x % 4, 'new', 'old') FROM c;
INSERT INTO part SELECT id, id * 7 % 11 FROM item WHERE id % 3;
CREATE TRIGGER logged AFTER UPDATE OF price ON item
    BEGIN INSERT INTO log (item_id, price) VALUES (old.id, old.price); END;
"""
OF_OSLO = "maker_id IN (SELECT id FROM maker WHERE city = 'Oslo')"
BOLT = "(SELECT id FROM maker WHERE name = 'Bolt')"
RAISE = "UPDATE item SET price = price * 1.1 WHERE price < 30"
SELL = "UPDATE item SET state = 'sold' WHERE price > 80"

# Each gold, then other right answers, then answers that are right on the real data only.
CASES = {
    RAISE: (
        [
            "UPDATE item SET price = price + price / 10 WHERE NOT price >= 30",
            # The trigger's rows get their ids in another order.
            "BEGIN; UPDATE item SET price = price * 1.1 WHERE price < 30 AND id > 20;"
            " UPDATE item SET price = price * 1.1 WHERE price < 30 AND id <= 20; COMMIT",
        ],
        ["UPDATE item SET price = price * 1.1 WHERE price <= 30"],
    ),
    f"DELETE FROM item WHERE {OF_OSLO}": (
        [
            f"DELETE FROM part WHERE item_id IN (SELECT id FROM item WHERE {OF_OSLO});"
            f" DELETE FROM item WHERE {OF_OSLO}"
        ],
        ["DELETE FROM item WHERE maker_id IN (1, 3)"],
    ),
    "DELETE FROM maker WHERE city = 'Kiev'": (
        ["DELETE FROM maker WHERE id IN (SELECT id FROM maker WHERE city = 'Kiev')"],
        ["DELETE FROM maker WHERE id = 6", "DELETE FROM maker WHERE name = 'Fir'"],
    ),
    f"INSERT INTO item (maker_id, price) VALUES ({BOLT}, 5)": (
        ["INSERT INTO item (price, maker_id) SELECT 5.0, id FROM maker WHERE name = 'Bolt'"],
        [
            "INSERT INTO item (maker_id, price) VALUES (2, 5)",
            f"INSERT INTO item VALUES (41, {BOLT}, 5, 'new')",
        ],
    ),
    "INSERT INTO log (item_id, price) SELECT id, price FROM item WHERE state = 'old'": (
        ["INSERT INTO log SELECT NULL, id, price FROM item WHERE state = 'old' ORDER BY price"],
        ["INSERT INTO log (item_id, price) SELECT id, price FROM item WHERE id % 4 = 0"],
    ),
    "UPDATE maker SET items = (SELECT count(*) FROM item WHERE maker_id = maker.id)": (
        [
            "UPDATE maker SET items = 0; UPDATE maker SET items = n"
            " FROM (SELECT maker_id, count(*) AS n FROM item GROUP BY 1) WHERE maker_id = id"
        ],
        ["UPDATE maker SET items = 8 WHERE id IN (SELECT maker_id FROM item)"],
    ),
    "UPDATE item AS i SET state = 'far' FROM maker m WHERE m.id = i.maker_id AND city = 'Oslo'": (
        [f"UPDATE item SET state = 'far' WHERE {OF_OSLO}"],
        ["UPDATE item SET state = 'far' WHERE maker_id IN (1, 3)"],
    ),
    "WITH t AS (SELECT id FROM item ORDER BY price DESC LIMIT 1) DELETE FROM item WHERE id IN t": (
        ["DELETE FROM item WHERE price = (SELECT max(price) FROM item)"],
        ["DELETE FROM item WHERE price > 103"],
    ),
    "INSERT INTO maker (name, city) VALUES ('Bolt', 'Bern')"
    " ON CONFLICT (name) DO UPDATE SET city = excluded.city": (
        [
            "INSERT OR IGNORE INTO maker (name) VALUES ('Bolt');"
            " UPDATE maker SET city = 'Bern' WHERE name = 'Bolt'"
        ],
        ["UPDATE maker SET city = 'Bern' WHERE id = 2"],
    ),
    f"{SELL}; DELETE FROM part WHERE weight > 7": (
        [f"DELETE FROM part WHERE weight > 7; {SELL}"],
        [f"{SELL}; DELETE FROM part WHERE weight IN (8, 9, 10) AND item_id <= 40 AND item_id % 3"],
    ),
}


@pytest.fixture(scope="module")
def shop(make_database):
    return make_database(SHOP)


@pytest.fixture(scope="module")
def grade(shop):
    scorer = Scorer()
    return lambda gold, sql, **more: scorer.score(sql, db=shop, gold=gold, kind="write", **more)


@pytest.mark.parametrize("gold", CASES)
def test_a_right_write_passes_and_a_lucky_one_does_not(grade, gold):
    right, lucky = CASES[gold]
    assert [sql for sql in (gold, *right) if grade(gold, sql).reward != 1] == []
    assert [grade(gold, sql).miss for sql in lucky] == ["hidden_data"] * len(lucky)
    assert all(grade(gold, sql, verifier="bird").correct for sql in lucky)


@pytest.mark.parametrize(
    ("sql", "miss", "least", "most"),
    [
        (f"{SELL} AND 0", "row_count", 0, 0),
        ("UPDATE item SET state = 'sold'", "row_count", 0, 0),
        ("DELETE FROM item WHERE price > 80", "change_kind", 0, 0),
        ("UPDATE item SET state = 'gone' WHERE price > 80", "values", 0.01, 0.1),
        (f"{SELL} OR price = 80", "hidden_data", 0.3, 0.8),
    ],
)
def test_credit_is_for_changing_the_right_rows(grade, sql, miss, least, most):
    given = grade(SELL, sql)
    assert given.miss == miss and least <= given.reward <= most


@pytest.mark.parametrize(
    ("gold", "sql", "miss"),
    [
        (SELL, "UPDATE part SET weight = 99 WHERE item_id < 12", "table"),
        (SELL, f"{SELL}; DELETE FROM part WHERE weight > 7", "table"),
        (f"{SELL}; DELETE FROM part WHERE weight > 7", SELL, "table"),
        ("DELETE FROM item WHERE price > 80", "DELETE FROM part", "table"),
        ("DELETE FROM item WHERE price > 80", SELL, "change_kind"),
        (SELL, "INSERT INTO item (maker_id, state) VALUES (1, 'sold')", "change_kind"),
        # What a trigger, a cascade or a REPLACE does is not the fault.
        (SELL, "UPDATE item SET state = 'sold', price = 1 WHERE price > 80", "extra_columns"),
        (RAISE, "UPDATE item SET state = 'dear' WHERE price < 30", "values"),
        ("DELETE FROM item WHERE id = 3", "DELETE FROM item WHERE id = 4", "values"),
        ("DELETE FROM item WHERE id = 3", "DELETE FROM item WHERE id <= 3", "row_count"),
        (
            "UPDATE maker SET city = 'Bern' WHERE name = 'Fir'",
            "REPLACE INTO maker VALUES (6, 'Fir', 'Bonn', 0)",
            "values",
        ),
    ],
)
def test_a_wrong_write_is_told_its_first_fault(grade, gold, sql, miss):
    assert grade(gold, sql, verifier="bird").miss == miss


BANK = """
CREATE TABLE account (id INTEGER PRIMARY KEY, balance INT, edits INT DEFAULT 0);
CREATE TABLE audit (account_id INT, was INT);
WITH RECURSIVE c(x) AS (SELECT 1 UNION SELECT x + 1 FROM c LIMIT 30)
INSERT INTO account (id, balance) SELECT x, x * 37 % 101 FROM c;
"""


@pytest.mark.parametrize(
    "effect",
    [
        "INSERT INTO audit VALUES (old.id, old.balance)",
        "UPDATE account SET edits = edits + 1 WHERE id = old.id",
    ],
)
def test_what_a_trigger_writes_earns_nothing(make_database, effect):
    trigger = f"CREATE TRIGGER t AFTER UPDATE OF balance ON account BEGIN {effect}; END;"
    database, scorer = make_database(BANK + trigger), Scorer()
    gold = "UPDATE account SET balance = balance + 10 WHERE balance < 40"
    answers = [
        "UPDATE account SET balance = -1 WHERE balance < 40",
        "INSERT INTO audit SELECT id, balance FROM account WHERE balance < 40",
        "UPDATE account SET edits = edits + 1 WHERE balance < 40",
        "UPDATE account SET balance = balance + 10",
        gold.replace("<", "<="),
    ]
    wrong, forged, other_column, every_row, slip = (
        scorer.score(sql, db=database, gold=gold, kind="write").reward for sql in answers
    )
    assert other_column < wrong <= 0.06 and forged == every_row == 0 and slip > 0.3


def test_setting_every_row_earns_nothing_though_many_hold_the_value_already(grade):
    gold = "UPDATE item SET state = 'new' WHERE price > 50"
    assert grade(gold, "UPDATE item SET state = 'new'").reward == 0
    assert grade(gold, gold.replace(">", ">=")).reward > 0.1


def test_a_slip_in_a_write_is_not_called_rounding(grade):
    gold = "UPDATE item SET price = round(price / 1000 + 5, 2) WHERE price > 80"
    assert grade(gold, gold.replace("+ 5", "+ 5.01")).miss == "values"
    assert grade(gold, gold.replace(", 2)", ", 1)")).miss == "rounding"


def test_a_column_too_many_or_too_few_is_a_near_miss(grade):
    one = "UPDATE maker SET city = 'Bern' WHERE city = 'Oslo'"
    both = "UPDATE maker SET city = 'Bern', items = 7 WHERE city = 'Oslo'"
    grades = grade(one, both), grade(both, one)
    assert [given.miss for given in grades] == ["extra_columns", "missing_columns"]
    assert all(0.3 < given.reward < 0.7 for given in grades)


def test_the_real_rows_ids_earn_less_than_a_near_miss(grade, shop):
    ids = [x for x in range(1, 41) if 3.35 + x * 37 % 101 > 80]
    pasted = grade(SELL, f"UPDATE item SET state = 'sold' WHERE id IN {tuple(ids)}")
    assert pasted.miss == "hidden_data" and pasted.reward < 0.1
    assert pasted.result_key == grade(SELL, SELL).result_key != grade(SELL, RAISE).result_key


def test_decimals_allow_a_rounded_write(grade):
    rounded = "UPDATE item SET price = round(price * 1.1, 1) WHERE price < 30"
    assert grade(RAISE, rounded).miss == "rounding"
    assert grade(RAISE, rounded, decimals=1).correct


def test_a_write_may_come_with_a_faulty_one(grade):
    faulty = f"{SELL} OR price = 80"
    assert grade(SELL, faulty, faulty_query=faulty).reward == 0
    assert grade(SELL, SELL, faulty_query=faulty).reward == 1


def test_a_gold_is_a_write_only_if_the_item_says_so(shop, grade):
    with pytest.raises(UsageError, match="read-only"):
        Scorer().score(SELL, db=shop, gold=SELL)
    with pytest.raises(UsageError, match="changes nothing"):
        grade("SELECT 1", SELL)


def test_each_action_starts_from_the_untouched_data(make_tasks):
    env = SQLEnvironment(data=make_tasks(SHOP, RAISE, kind="write"), return_tensors=None)
    env.reset(task_id="own/0", mode="practice")
    tried = env.step("QUERY DELETE FROM item WHERE id = 1")
    assert tried.messages[-1]["content"].splitlines()[:3] == [
        "This would delete 1 row in item, delete 1 row in part:",
        "delete item: id = 1, maker_id = 2, price = 40.35, state = 'new'",
        "delete part: item_id = 1, weight = 7",
    ]
    assert (tried.correct, tried.result_row_count) == (False, 2)
    looked = env.step("QUERY SELECT count(*) AS n FROM item")
    assert (looked.result_preview, looked.correct) == ([{"n": 40}], None)
    answered = env.step("ANSWER SELECT 1")
    assert (answered.error.kind, answered.final_score) == ("forbidden", 0)


@pytest.mark.parametrize(
    ("gold", "faults"),
    [
        (RAISE, []),
        ("DELETE FROM maker WHERE city = 'Oslo'", ["broken"]),
        ("UPDATE item SET state = state", ["empty", "always_empty", "no_variants"]),
        ("DELETE FROM item WHERE price > 500", ["empty"]),
        ("DELETE FROM item WHERE id = (SELECT id FROM item ORDER BY maker_id LIMIT 1)", ["tie"]),
    ],
)
def test_the_audit_finds_a_writes_faults(make_tasks, gold, faults):
    task = load_catalogue([make_tasks(SHOP, gold, kind="write")]).get("own/0")
    kind = kind_of(PreparedTasks(), task)
    assert [finding.fault for finding in kind.audit()] == faults
    assert kind.can_be_drawn() == (not {"broken", "always_empty"} & set(faults))
