from dataclasses import replace

import pytest

from sql_env import SQLEnvironment
from sql_env.errors import NotFoundError, UsageError
from sql_env.server.grading.audit import audit, fan_outs
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue

GOLDS = {
    "SELECT name FROM t WHERE n > 1": set(),
    "SELECT name FROM t WHERE name != 'now' AND date('2020-01-01') > '2019'": set(),
    "SELECT max(CAST(code AS INT)) FROM u": set(),
    "SELECT nope FROM t": {"broken"},
    "SELECT n FROM t WHERE name = 'z'": {"empty"},
    "SELECT count(*) FROM t WHERE name = 'z'": {"zero"},
    "SELECT max(n) FROM t WHERE name = 'z'": {"null"},
    "SELECT n FROM t WHERE n > 2 AND n < 1": {"empty", "always_empty", "no_variants"},
    "SELECT n, date('now') FROM t": set(),
    'SELECT "nope" FROM t': {"broken"},
    "SELECT name FROM t ORDER BY random() LIMIT 1": {"random", "no_variants"},
    "SELECT name FROM t ORDER BY n LIMIT 1": {"tie"},
    "SELECT n FROM t WHERE name = (SELECT name FROM t ORDER BY n LIMIT 1)": {"tie"},
    "SELECT name FROM t ORDER BY value LIMIT 1": {"null_minimum"},
    "SELECT name FROM t GROUP BY n": {"arbitrary"},
    "SELECT code FROM u ORDER BY code": {"text_numbers"},
    "SELECT code FROM u WHERE code > 50": {"text_numbers"},
    "SELECT 1": {"no_variants"},
    "SELECT max(n) >= min(n) FROM t": {"constant"},
    "SELECT name, row_number() OVER (ORDER BY n) FROM t": {"tie"},
}


@pytest.fixture(scope="module")
def file(make_tasks, small):
    return make_tasks(f"{small} CREATE TABLE u (code TEXT); INSERT INTO u VALUES (9), (10)", *GOLDS)


@pytest.mark.parametrize("gold", GOLDS)
def test_the_audit_finds_a_golds_faults_and_no_others(file, gold):
    task = load_catalogue([file]).at("own", list(GOLDS).index(gold))
    assert {finding.fault for finding in audit(PreparedTasks(), task)} == GOLDS[gold]


SALES = """
    CREATE TABLE orders (id INTEGER PRIMARY KEY, city TEXT, freight REAL);
    CREATE TABLE lines (order_id REFERENCES orders, item TEXT, quantity INT);
    INSERT INTO orders VALUES (1, 'Oslo', 5), (2, 'Oslo', 5), (3, 'Rome', 9);
    INSERT INTO lines VALUES (1, 'tea', 2), (1, 'jam', 3), (2, 'tea', 4), (3, 'tea', 1);
"""
JOINED = "FROM orders o JOIN lines l ON l.order_id = o.id"
FANS_OUT = {
    f"SELECT sum(o.freight) {JOINED}": True,
    f"SELECT city AS place, avg(freight) {JOINED} GROUP BY place": True,
    f"SELECT city, count(o.id) {JOINED} GROUP BY 1": True,
    f"WITH t AS (SELECT city, sum(freight) AS f {JOINED} GROUP BY city) SELECT max(f) FROM t": True,
    "SELECT sum(freight) FROM orders, lines WHERE order_id = id": True,
    f"SELECT sum(l.quantity) {JOINED}": False,
    f"SELECT sum(o.freight * l.quantity) {JOINED}": False,
    f"SELECT item, sum(o.freight) {JOINED} GROUP BY item": False,
    f"SELECT sum(o.freight) {JOINED} WHERE item = 'tea'": False,
    f"SELECT sum(CASE WHEN item = 'tea' THEN freight ELSE 0 END) {JOINED}": False,
    f"SELECT sum(freight) FILTER (WHERE item = 'tea') {JOINED}": False,
    f"SELECT sum(CASE WHEN city = 'Oslo' THEN 1 ELSE 0 END) {JOINED}": False,
    f"SELECT count(DISTINCT o.id), max(freight), count(*) {JOINED}": False,
    f"SELECT o.id, count(o.id) {JOINED} GROUP BY o.id": False,
}


def test_a_total_is_found_to_fan_out_only_where_a_join_repeats_its_rows(make_tasks):
    tasks, prepared = load_catalogue([make_tasks(SALES, *FANS_OUT)]).splits["own"], PreparedTasks()
    assert {task.gold: any(fan_outs(prepared, task)) for task in tasks} == FANS_OUT
    [finding] = audit(prepared, tasks[0])
    assert (finding.fault, finding.keeps_from_draws) == ("fan_out", False)
    assert not any(fan_outs(prepared, replace(tasks[0], question="Add up each line's freight.")))


def test_a_gold_that_its_rounding_makes_constant_is_weak(make_tasks, small):
    file = make_tasks(small, "SELECT avg(n) / 1000 FROM t", decimals=1)
    task, prepared = load_catalogue([file]).at("own", 0), PreparedTasks()
    assert [finding.fault for finding in audit(prepared, task)] == ["constant"]
    assert not kind_of(prepared, task).can_be_drawn()


def test_draws_leave_out_only_broken_random_wrong_and_weakly_graded_golds(file):
    env = SQLEnvironment(data=file)
    drawn = {env.reset(seed=seed).task_id for seed in range(150)}
    unfair = {"broken", "random", "no_variants", "constant", "null_minimum", "text_numbers"}
    assert drawn == {f"own/{n}" for n, faults in enumerate(GOLDS.values()) if not faults & unfair}


def test_by_id_only_a_broken_gold_is_refused_and_it_says_why(file):
    env = SQLEnvironment(data=file)
    for n, faults in enumerate(GOLDS.values()):
        if "broken" in faults:
            with pytest.raises(UsageError, match="no such column: nope"):
                env.reset(task_id=f"own/{n}")
        else:
            assert not env.reset(task_id=f"own/{n}").done


def test_a_draw_among_broken_golds_alone_says_so(make_tasks, small):
    with pytest.raises(NotFoundError, match="data check"):
        SQLEnvironment(data=make_tasks(small, "SELECT nope")).reset()
