import copy
import itertools
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from sql_env import Scorer, SQLAction, SQLEnvironment
from sql_env.errors import DataError, NotFoundError, RefusedError, ServerError, UsageError
from sql_env.server.engines.result import Result
from sql_env.server.grading.compare.values import result_key
from sql_env.server.tasks.catalogue import load_catalogue

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
REPLIES = [
    RIGHT,
    f"<think>SELECT 1</think>First ```sql\nSELECT 2\n``` No: <solution>{RIGHT}</solution>",
    "SELECT printf('%d', count(*)) FROM orders",  # It needs a sandbox.
    "SELECT 423",
    RIGHT.replace("count(*)", "count(*), 1"),
    "SELECT missing FROM orders",
    "DROP TABLE orders",
    f"{RIGHT}; SELECT 1",
    "I do not know.",
    "",
]
ITEM = {"reply": RIGHT, "task_id": "ecommerce/1"}
SLOW = (
    "WITH RECURSIVE r(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM r WHERE n < 50000)"
    " SELECT max(n) FROM r"
)


@pytest.fixture(params=["local", "url"])
def scorer(request, server):
    return Scorer(url=server.url if request.param == "url" else None)


@pytest.fixture(scope="module")
def strict_server(start_lasting_server):
    limits = {"SQL_ENV_VM_STEPS": 100_000, "SQL_ENV_MAX_MESSAGE_BYTES": 2000}
    return start_lasting_server(SQL_ENV_API_KEY="key", **limits)


@pytest.mark.parametrize(
    "options", [{}, {"reward": "binary"}, {"verifier": "bird"}, {"allow_extra_columns": True}]
)
def test_a_scorer_the_route_and_an_exam_give_the_same_reward(options, server, http):
    env, task = SQLEnvironment(return_tensors=None), load_catalogue().get("ecommerce/1")
    exams = []
    for reply in REPLIES:
        env.reset(task_id=task.id, mode="exam", **options)
        exams.append(env.step(SQLAction(action_type="answer", action_description=reply)))
    assert {0, 1} <= {exam.reward for exam in exams}

    by_gold = {"db_id": "ecommerce", "gold": task.gold, "question": task.question}
    for named in {"task_id": task.id}, by_gold:
        items = [{"reply": reply, **named} for reply in REPLIES]
        grades = Scorer(**options).score_many(items)
        assert [(g.reward, g.correct, g.reward_breakdown, g.miss) for g in grades] == [
            (e.reward, e.correct, e.reward_breakdown, e.miss) for e in exams
        ]
        assert Scorer(url=server.url, **options).score_many(items) == grades
        posted = http.post("/score", json={"items": items, **options}).json()
        assert posted == {"grades": [grade.model_dump() for grade in grades]}


def test_a_grade_says_what_was_run_and_why_it_failed(scorer):
    right, wrapped, _, lucky, _, broken, *_, prose, _ = (scorer.score(r, 1) for r in REPLIES)
    assert (wrapped.sql, wrapped.result_key) == (RIGHT, right.result_key)
    assert (lucky.miss, lucky.result_key) == ("hidden_data", right.result_key)
    assert "missing" in broken.error.message and broken.result_key is None
    assert (prose.reward, prose.sql, prose.error.kind) == (0, None, "no_action")
    assert scorer.score(f"{RIGHT} -- \ud800", 1).correct


def test_a_draft_in_reasoning_that_the_prompt_opened_is_no_answer():
    draft = f"Perhaps ```sql\n{RIGHT}\n``` but then"
    assert Scorer().score(draft, 1).correct
    assert Scorer(thinking=True).score(draft, 1).sql is None
    assert Scorer(thinking=True).score(f"Hm.</think>{RIGHT}", 1).correct


def test_any_file_and_gold_grade_as_their_task_does(make_database, small):
    path = make_database(small)
    task = {"question": "Which have n over 2?", "evidence": "Over 2 is n > 2", "ordered": False}
    task |= {"gold": "SELECT name FROM t WHERE n > 2", "alternatives": ["SELECT value FROM t"]}
    path.with_name("own.jsonl").write_text(json.dumps({"db": path.name, **task}))
    served = Scorer(data=path.with_name("own.jsonl"))
    replies = [task["gold"], "SELECT value FROM t", "SELECT 'a'", "SELECT name FROM t"]
    grades = [Scorer().score(reply, db=path, **task) for reply in replies]
    assert grades == [served.score(reply, "own/0") for reply in replies]
    assert [grade.correct for grade in grades] == [True, True, False, False]


def test_a_file_that_has_changed_is_read_afresh(write_database, tmp_path):
    scorer, path = Scorer(), write_database(tmp_path / "db.sqlite")
    item = {"reply": "SELECT 2", "db": path, "gold": "SELECT max(n) FROM t", "verifier": "bird"}
    assert not scorer.score(**item).correct
    write_database(tmp_path / "new.sqlite", "CREATE TABLE t (n); INSERT INTO t VALUES (2)")
    (tmp_path / "new.sqlite").replace(path)
    assert scorer.score(**item).correct


def test_a_name_that_two_databases_share_needs_a_split(make_tasks):
    first, second = (make_tasks(f"CREATE TABLE {t} (n)", "SELECT 1") for t in "ab")
    scorer = Scorer(data=[first, second.rename(second.with_name("other.jsonl"))])
    item = {"reply": "SELECT n FROM b", "db_id": "db", "gold": "SELECT n FROM b"}
    with pytest.raises(UsageError, match="give the split"):
        scorer.score(**item)
    assert scorer.score(**item, split="other").correct


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"reply": RIGHT, "task_id": "ecommerce/999"}, "No task 'ecommerce/999'"),
        ({"reply": RIGHT, "task_id": "easy"}, "a difficulty"),
        ({"reply": None, "task_id": 1}, "reply: Input should be a valid string"),
        ({"reply": RIGHT}, "give a task_id"),
        ({"reply": RIGHT, "task_id": 1, "gold": "SELECT 1"}, "leave out gold"),
        ({"reply": RIGHT, "task": 1}, "task: unknown name"),
        ({"reply": RIGHT, "db_id": "ecomerce", "gold": RIGHT}, "Did you mean ecommerce"),
        ({"reply": RIGHT, "db_id": "ecommerce", "gold": "SELECT x"}, "gold query fails.*column"),
        (RIGHT, "mapping"),
    ],
)
def test_a_bad_item_is_named_by_position_and_cause(scorer, bad, cause):
    with pytest.raises(UsageError, match=f"^Item 130: .*{cause}"):
        scorer.score_many([ITEM] * 130 + [bad])


def test_a_lone_items_error_keeps_its_kind_and_has_no_position(tmp_path):
    with pytest.raises(NotFoundError, match=r"^No task"):
        Scorer().score(RIGHT, "ecommerce/999")
    with pytest.raises(DataError, match=r"absent\.sqlite cannot be read"):
        Scorer().score(RIGHT, db=tmp_path / "absent.sqlite", gold=RIGHT)


def test_a_batch_past_its_limit_is_refused(scorer, http):
    assert scorer.score_many([]) == []
    with pytest.raises(UsageError, match="at most 100,000"):
        scorer.score_many(itertools.repeat(ITEM))
    response = http.post("/score", json={"items": [ITEM] * 1025})
    assert (response.status_code, "at most 1024" in response.text) == (422, True)


def test_a_client_names_no_file(server, http, make_database, small):
    item = {"reply": "SELECT 1", "gold": "SELECT 1"}
    path = str(make_database(small))
    with pytest.raises(UsageError, match="db_id"):
        Scorer(url=server.url).score(**item, db=path)
    for name, status in ("db", 422), ("db_id", 404):
        response = http.post("/score", json={"items": [item | {name: path}]})
        assert (response.status_code, response.json()["detail"][:7]) == (status, "Item 0:")
        assert response.json()["item"] == 0


@pytest.mark.full
def test_a_clients_gold_gets_an_agents_budget(strict_server, monkeypatch):
    monkeypatch.setenv("SQL_ENV_VM_STEPS", "100000")
    local, remote = Scorer(), Scorer(url=strict_server.url, api_key="key")
    slow = SLOW.replace("50000", "3000000")
    for gold, cause in (slow, "too much work"), ("SELECT random()", "random"):
        item = {"reply": "SELECT x", "db_id": "ecommerce", "gold": gold}
        assert local.score(**item).reward == 0
        with pytest.raises(RefusedError, match=f"gold query fails.*{cause}"):
            remote.score(**item)


def test_a_batch_is_split_to_fit_a_servers_limit(strict_server):
    scorer = Scorer(url=strict_server.url, api_key="key")
    assert [grade.reward for grade in scorer.score_many([ITEM] * 40)] == [1] * 40
    with pytest.raises(RefusedError, match="Item 1: The body is over 2,000 bytes"):
        scorer.score_many([ITEM, ITEM | {"reply": "x" * 2000}])


def test_a_wrong_address_or_key_is_named(strict_server, server):
    with pytest.raises(RefusedError, match="API key"):
        Scorer(url=strict_server.url).score(**ITEM)
    with pytest.raises(ServerError, match="check the URL"):
        Scorer(url=f"{server.url}/elsewhere").score(**ITEM)
    with pytest.raises(UsageError, match="not a server's URL"):
        Scorer(url="ftp://localhost")
    with pytest.raises(UsageError, match="not both"):
        Scorer("tasks.jsonl", url=server.url)


def test_a_request_that_meets_a_busy_proxy_is_sent_again(model_server, server):
    grades = httpx.post(f"{server.url}/score", json={"items": [ITEM]}).text
    model_server.script((502, "Bad gateway", {}), (200, grades, {}), (502, "Bad gateway", {}))
    scorer = Scorer(url=model_server.url, retry_timeout_s=0.2)
    assert scorer.score(**ITEM).correct
    with pytest.raises(ConnectionError, match="502"):
        scorer.score(**ITEM)


@pytest.mark.full
def test_threads_copies_and_forks_give_the_same_grades(scorer, in_fork):
    items = [{"reply": reply, "task_id": n} for reply in REPLIES for n in (1, 2)]
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(scorer.score_many, [items] * 4)
    others += [c.score_many(items) for c in (pickle.loads(pickle.dumps(scorer)), copy.copy(scorer))]
    others += [in_fork(lambda: scorer.score_many(items)), scorer.score_many(items)]
    assert others == [first] * 7


def test_a_results_key_depends_on_its_bag_of_rows_alone():
    def key(*rows):
        return result_key(Result(("c",) * len(rows[0]), list(rows)))

    dice = random.Random(0)
    for _ in range(100):
        rows = [[dice.choice([None, 1.5, "x", b"x", *range(5)]) for _ in range(3)] for _ in "abcd"]
        order = dice.sample(range(3), 3)
        assert key(*rows) == key(*([row[n] for n in order] for row in dice.sample(rows, 4)))
        assert key(*rows) != key(*rows, rows[0])
    assert key((2, 0.1 + 0.2, 0)) == key((2.0, 0.3, -0.0)) == key(("2", "0.3", 1e-17))
    assert key((1, 3), (2, 4)) != key((1, 4), (2, 3))
    cells = [None, "None", "x", b"x", "", 0, 0.3, 0.301, 2**60, 2**60 + 1, float("inf")]
    assert len({key((cell,)) for cell in cells}) == len(cells)
