"""Each wrong answer here gives the gold's result on the real database."""

import random

import pytest

from sql_env import SQLEnvironment
from sql_env.server.engines import syntax
from sql_env.server.grading.audit import audit
from sql_env.server.grading.hidden.goals import Analysis
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

SHOP = """
CREATE TABLE buyer (id INTEGER PRIMARY KEY, name TEXT, land TEXT, age INT);
CREATE TABLE sale (id INTEGER PRIMARY KEY, buyer_id INT REFERENCES buyer, day TEXT, units INT,
    price REAL, mode TEXT);
INSERT INTO buyer VALUES (1, 'Ann', 'NO', 30), (2, 'Bo', 'NO', 50), (3, 'Cy', 'SE', 30),
    (4, 'Di', 'SE', 70);
INSERT INTO sale VALUES (1, 1, '2024-12-30', 2, 10, 'air'), (2, 1, '2024-09-10', 9, 20, 'air'),
    (3, 2, '2024-09-20', 2, 10, 'sea'), (4, 3, '2024-03-05', 5, 50, 'rail'),
    (5, 1, '2024-03-05', 2, 5, 'sea');
"""
JOIN = "FROM sale s JOIN buyer b ON b.id = buyer_id"
MANY = (
    f"SELECT sum(price) {JOIN} WHERE land = 'NO' AND age BETWEEN 20 AND 60 AND units <= 1 + 10"
    " AND mode IN ('air', 'sea', 'road') AND day >= '2024-01-01'"
)
BEST = "SELECT name FROM buyer WHERE age = (SELECT max(age) FROM buyer)"
RANKED = "SELECT id, rank() OVER (ORDER BY age) FROM buyer WHERE land = 'NO'"


@pytest.mark.parametrize(
    ("gold", "changes"),
    [
        ("SELECT id FROM sale WHERE day >= date('now', '-10 days')", [("-10", "-11"), (">=", ">")]),
        (
            MANY,
            [
                ("land = 'NO' AND ", ""),
                ("20 AND", "21 AND"),
                ("AND 60", "AND 61"),
                ("<= 1", "< 1"),
                (", 'road'", ""),
                (">= '2024", "> '2024"),
            ],
        ),
        ("SELECT id FROM sale WHERE units * price > 30", [("> 30", ">= 30"), ("30", "34")]),
        (
            "SELECT buyer_id FROM sale GROUP BY 1 HAVING sum(price) < 30",
            [("<", "<="), ("sum(price) < 30", "max(price) < 15")],
        ),
        (
            "SELECT id FROM sale WHERE day >= '2024-09-01' AND day < '2024-10-01'",
            [("day >= '2024-09-01' AND day < '2024-10-01'", "strftime('%m', day) = '09'")],
        ),
        ("SELECT id FROM sale ORDER BY id DESC LIMIT 30", [(" LIMIT 30", ""), ("30", "29")]),
        (RANKED, [("rank", "row_number"), ("rank", "dense_rank")]),
        (
            "SELECT iif(count(*), 'YES', 'NO') FROM sale WHERE mode = 'air' AND units > 5",
            [("iif(count(*), 'YES', 'NO')", "DISTINCT 'YES'"), ("AND", "OR"), ("> 5", ">= 5")],
        ),
        ("SELECT count(*) FROM buyer WHERE name = 'Bo'", [("count(*)", "count(*) * 0 + 1")]),
    ],
)
def test_every_condition_constant_tie_and_limit_is_tested(grader, gold, changes):
    grade = grader(gold, SHOP)
    missed = {new: grade(gold.replace(old, new)).miss for old, new in changes}
    assert missed == dict.fromkeys(missed, "hidden_data")


def test_one_of_the_best_will_do_unless_the_question_asks_for_ties(grader):
    one = "SELECT name FROM buyer ORDER BY age DESC LIMIT 1"
    assert grader(BEST, SHOP)(one).correct
    with_ties = grader(BEST, SHOP, task={"question": "Who is oldest? Give all who tie."})
    assert with_ties(one).miss == "hidden_data"


@pytest.mark.parametrize("other", ["'NO'", "'YES'", "NULL"])
def test_recognising_the_real_database_earns_nothing(grader, other):
    grade = grader("SELECT iif(age > 40, 'YES', 'NO') FROM buyer WHERE id = 2", SHOP)
    observation = grade(f"SELECT iif((SELECT sum(age) FROM buyer) = 180, 'YES', {other})")
    assert (observation.miss, observation.reward <= 0.06) == ("hidden_data", True)


LONG_JSON = "json_object('a', 1, 'text', printf('%.400c', 'x'))"


@pytest.mark.parametrize(
    "odd",
    [
        f"CREATE TABLE odd (j TEXT); CREATE INDEX i ON odd (j ->> 'a');"
        f" INSERT INTO odd VALUES ({LONG_JSON})",
        f"CREATE TABLE odd (j TEXT, a AS (j ->> 'a') STORED); INSERT INTO odd VALUES ({LONG_JSON})",
        "CREATE TABLE odd (b BLOB NOT NULL) STRICT",
        f"CREATE TABLE odd (n INT /* {'A long comment. ' * 900} */); INSERT INTO odd VALUES (1)",
        "CREATE TABLE odd (t TEXT COLLATE NOCASE); INSERT INTO odd VALUES ('a'), ('B');"
        " PRAGMA writable_schema = ON;"
        " UPDATE sqlite_master SET sql = replace(sql, 'NOCASE', 'LOCALIZED')",
        "CREATE TABLE odd (t TEXT CHECK (t LIKE '%')); INSERT INTO odd VALUES ('a');"
        " PRAGMA writable_schema = ON;"
        " UPDATE sqlite_master SET sql = replace(sql, 'LIKE', 'REGEXP')",
    ],
    ids=["JSON index", "generated", "strict", "long", "collation", "regexp"],
)
@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection")
def test_an_odd_table_has_rows_in_the_variants_and_switches_nothing_off(grader, odd):
    for table in ("sale", "odd"):
        grade = grader(f"SELECT count(*) FROM {table}", SHOP + odd)
        [count] = grade(f"SELECT count(*) FROM {table}").result_preview[0].values()
        assert grade(f"SELECT {count}").miss == "hidden_data"


def test_a_weak_task_is_drawn_only_for_want_of_another_and_with_a_warning(make_tasks, caplog):
    env = SQLEnvironment(data=make_tasks(SHOP, "SELECT max(age) >= min(age) FROM buyer"))
    assert env.reset().task_id == "own/0"
    assert "data check" in caplog.text


CELLS = ["NULL", "0", "1", "-1", "2.5", "1e999", "9223372036854775807", "''", "'a'", "'7'", "x'00'"]
CELLS += ["'2024-02-29'", "'0001-01-01'", "'9999-12-31 23:59:59'", "'[1'", "'²'", "'a' || char(0)"]
CONDITIONS = ["{c} > {v}", "{c} = {v}", "{c} LIKE {v}", "{c} * b <= {v}", "substr({c}, 1, 2) = {v}"]
CONDITIONS += ["{c} BETWEEN {v} AND b", "strftime('%Y', {c}) < {v}", "{c} IN (SELECT a FROM u)"]


@pytest.mark.parametrize("seed", range(6))
def test_any_values_give_variants_on_which_the_gold_is_right(make_tasks, seed):
    rng = random.Random(seed)
    pools = [rng.sample(CELLS, rng.choice([2, 5, len(CELLS)])) for _ in "abc"]
    rows = ", ".join(f"({', '.join(map(rng.choice, pools))})" for _ in range(rng.choice([3, 40])))
    script = f"""CREATE TABLE u (a, b, c); CREATE TABLE t (a REFERENCES u (b), b, c TEXT);
        INSERT INTO u VALUES {rows}; INSERT INTO t SELECT * FROM u"""
    conditions = (text.format(c=rng.choice("abc"), v=rng.choice(CELLS)) for text in CONDITIONS)
    golds = [f"SELECT a, count(*) FROM t WHERE {where} GROUP BY a" for where in conditions]
    prepared = PreparedTasks()
    for task in load_catalogue([make_tasks(script, *rng.sample(golds, 2))]).splits["own"]:
        assert "broken" not in [finding.fault for finding in audit(prepared, task)]
        for variant in prepared.hidden(task):
            assert variant.expected.accepts(variant.database.run(task.gold))


def test_a_gold_that_is_always_arbitrary_still_has_variants(grader):
    gold = "SELECT id FROM buyer GROUP BY land HAVING count(*) > 1"
    grade = grader(gold, SHOP)
    assert grade(gold.replace("id", "max(id)")).correct
    assert not grade(f"SELECT * FROM ({gold}) WHERE (SELECT sum(age) FROM buyer) = 180").correct


def test_a_dumped_column_is_not_its_commonest_value(grader):
    grade = grader("SELECT name FROM buyer GROUP BY name ORDER BY count(*) DESC LIMIT 1", SHOP)
    assert grade("SELECT name FROM buyer").miss == "hidden_data"


def test_tied_rows_may_take_their_row_numbers_in_any_order_but_not_share_one(grader):
    gold = "SELECT name, row_number() OVER (ORDER BY age) FROM buyer"
    grade = grader(gold, SHOP)
    assert grade(gold.replace("age", "age, id DESC")).correct
    assert grade(gold.replace("row_number", "rank")).miss == "values"


def test_a_row_that_the_gold_picks_by_id_is_sometimes_absent(grader):
    assert not grader("SELECT count(*) FROM buyer WHERE id = 2", SHOP)("SELECT 1").correct


def test_a_gold_of_many_arms_gets_fewer_mutants_and_its_last_arm_still_counts(make_tasks, grader):
    arms = [f"SELECT name FROM buyer WHERE age = {age}" for age in range(30, 120)]
    short, long = " UNION ".join(arms[:30]), " UNION ".join(arms)
    opened = PreparedTasks().open_for(load_catalogue([make_tasks(SHOP, short)]).get("own/0"))

    def mutants(gold):
        tree = syntax.parse(gold, opened.database.engine)
        return Analysis(tree, opened.facts, opened.database.run).mutants()

    assert 2 * len(mutants(long)) < len(mutants(short))
    assert not grader(long, SHOP)(" UNION ".join(arms[:-1])).correct
