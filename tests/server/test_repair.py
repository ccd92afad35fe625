import pytest

from sql_env import Scorer, SQLEnvironment
from sql_env.errors import UsageError
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.task import Task

GOLD = "SELECT product_name, price FROM products WHERE stock > 0 AND price > 20"
FAULTY = "SELECT product_name, price, stock FROM products WHERE price > 20"


def grade(sql, **fields):
    return Scorer().score(sql, db_id="ecommerce", gold=GOLD, **fields).reward


def test_a_wrong_answer_earns_only_what_it_gains_over_the_faulty_query():
    half_mended = f"{FAULTY} AND stock > 0"
    assert grade(FAULTY) > 0.1
    assert grade(FAULTY, faulty_query=FAULTY) == 0
    assert grade(f"SELECT * FROM ({FAULTY})", faulty_query=FAULTY) == 0
    assert 0 < grade(half_mended, faulty_query=FAULTY) < grade(half_mended)
    assert grade(half_mended, faulty_query="SELEC") == grade(half_mended)
    assert grade(GOLD, faulty_query=FAULTY) == 1


@pytest.mark.parametrize(
    ("faulty", "gives"),
    [
        ("SELECT name FROM t WHERE n = 3", "name\n'a'\n(1 row)"),
        ("SELECT nme FROM t", "Error: no such column: nme"),
        (
            "DELETE FROM t",
            "Error: The database is read-only: only one SELECT statement can be run.",
        ),
    ],
)
def test_the_agent_sees_the_faulty_query_and_what_it_gives(make_tasks, small, faulty, gives):
    gold = "SELECT name FROM t WHERE n = 1"
    data = make_tasks(small, gold, kind="repair", faulty_query=faulty)
    opening = SQLEnvironment(data=data, return_tensors=None).reset(task_id="own/0")
    assert (opening.kind, opening.faulty_query, opening.faulty_result) == ("repair", faulty, gives)
    assert f"{faulty}\nIt gives:\n{gives}\n" in opening.messages[1]["content"]
    assert gold not in opening.model_dump_json()


def test_a_repair_of_a_right_query_is_audited_and_never_drawn():
    database = SQLEnvironment()._resources.catalogue.get("ecommerce/1").database
    task = Task("t/0", "t", 0, database, "Which?", GOLD, "easy", kind="repair", faulty_query=GOLD)
    kind = kind_of(PreparedTasks(), task)
    assert [finding.fault for finding in kind.audit()] == ["not_faulty"]
    assert not kind.can_be_drawn()


def test_a_repair_needs_its_faulty_query():
    with pytest.raises(UsageError, match="needs a faulty_query"):
        grade(GOLD, kind="repair")
