import json

import pytest
from fastapi.testclient import TestClient

from sql_env.server.app import create_app
from sql_env.server.routes import web as finder
from sql_env.server.tasks import split

QUESTIONS = {
    3: 'Which "Zebra" lives in ÉVORA?',
    41: "How many zebras\nare 50% grey?",
    50: "What is the okapi\u2019s \u201cbest\u201d Stra\u00dfe, 1990\u20131999?",
    52: "What is an okapi's caf\u0065\u0301?",
    78: "Is a zebra (斑马) in Évora?",
}


@pytest.fixture(scope="module")
def http(make_tasks):
    data = make_tasks("CREATE TABLE t(secret); INSERT INTO t VALUES (1)")
    tasks = [
        {
            "db": "gone.sqlite" if number == 5 else "db.sqlite",
            "question": QUESTIONS.get(number, "What is it?"),
            "query": f"SELECT {'broken' if number == 6 else 'secret'} FROM t",
            "hint": "Whisper",
            "difficulty": "hard" if number % 2 else "easy",
        }
        for number in range(80)
    ]
    data.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    with TestClient(create_app(data=[data])) as client:
        yield client


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr(split, "_SEARCHED_TASKS", 16)
    monkeypatch.setattr(finder, "_REQUEST_BLOCKS", 4)


def search(http, text, **more):
    ids, start = [], 0
    while start is not None:
        query = {"split": "own", "text": text, "start": start, **more}
        page = http.get("/web/search", params=query).json()
        ids, start = ids + [task["task_id"] for task in page["tasks"]], page["resume"]
    return ids


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("zebra", [3, 41, 78]),
        (" évora  ZEBRA ", [3, 78]),
        ('"zebra"', [3]),
        ("\u201czebra\u201d evora", [3]),
        ("okapi's", [50, 52]),
        ("okapi\u2019s", [50, 52]),
        ('"best" STRASSE 1990-1999', [50]),
        ("caf\u00e9\u00a0okapi\u200b", [52]),
        ("are 50% zebras", [41]),
        ("斑马", [78]),
        ("own zebras", [41]),
        ("own/41", [41]),
        ("own/5", [*range(50, 60)]),  # that task is skipped, so this is only the start of an id
        ("zebra unicorn", []),
        (".* zebra", []),
    ],
)
def test_a_task_is_found_by_all_its_words_or_its_id(http, text, numbers):
    assert search(http, text) == [f"own/{number}" for number in numbers]


def test_a_search_cannot_probe_the_gold_or_the_hint(http):
    assert search(http, "secret") == search(http, "whisper") == []


def test_a_short_id_comes_first_and_once_and_other_splits_come_last(http):
    found = search(http, "41")
    assert (found[0], found.count("own/41"), found[-1]) == ("own/41", 1, "school/41")


def test_no_words_list_the_splits_usable_tasks_of_the_difficulty(http):
    assert search(http, "") == [f"own/{n}" for n in range(80) if n != 5]
    assert search(http, "", difficulty="easy") == [f"own/{n}" for n in range(0, 80, 2)]


def test_one_request_reads_only_so_many_tasks(http):
    page = http.get("/web/search", params={"split": "own", "text": "unicorn"}).json()
    assert (page["tasks"], page["resume"]) == ([], 64)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, "own/0"),
        ({"after": "own/4"}, "own/7"),
        ({"after": "own/79"}, "own/0"),
        ({"after": "own/41", "difficulty": "hard"}, "own/43"),
    ],
)
def test_the_next_task_is_the_next_that_can_be_played(http, query, expected):
    assert http.get("/web/next", params={"split": "own", **query}).json()["task_id"] == expected
