"""`data generate --model`, against a scripted endpoint on loopback."""

import json
import os
import re
import signal
import threading

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.server.tasks.catalogue import load_catalogue

PETS = """
CREATE TABLE pets (id INTEGER PRIMARY KEY, name TEXT, age INT, chip TEXT, password TEXT);
INSERT INTO pets VALUES (1, 'Rex', 3, 'chip-a', 'hunter1'), (2, 'Tom', 9, 'chip-b', 'hunter2'),
    (3, 'Kit', 1, 'chip-c', 'hunter3'), (4, 'Max', 7, 'chip-d', 'hunter4');
CREATE VIEW chipped AS SELECT chip AS code FROM pets;
"""


def older(age):
    return f"Which pets are older than {age}?", f"SELECT name FROM pets WHERE age > {age}"


def written(question, sql):
    return f"<think>Question: no</think>**Question:** {question}\n\n```sql\n{sql};\n```"


@pytest.fixture
def generate(model_server, make_database):
    """generate(replies, *flags) gives the writer those replies in turn. Attempts are right."""
    database = make_database(PETS)

    def generate(replies, *flags):
        left = list(replies)

        def respond(body):
            prompt = body["messages"][0]["content"]
            if "Answer this question" in prompt:
                age = re.search(r"older than (\d)", prompt)
                return f"```sql\nSELECT name FROM pets WHERE {age[1] if age else 0} < age\n```"
            reply = left.pop(0) if len(left) > 1 else left[0]
            return reply() if callable(reply) else reply

        model_server.respond = respond
        served = ["--model", "writer", "--base-url", model_server.url, "--retries", 0]
        arguments = [database, *served, "--out", generate.out, "--concurrency", 1, *flags]
        return CliRunner().invoke(app, ["data", "generate", *map(str, arguments)])

    generate.out = database.with_name("mine.jsonl")
    generate.records = lambda: [json.loads(line) for line in generate.out.read_text().splitlines()]
    return generate


def test_only_sound_new_tasks_that_are_solved_blind_are_kept(generate, model_server, tmp_path):
    (tmp_path / "notes").write_text("Ages are in years.\nolder: a higher age\nchurn = 1\n")
    replies = [
        written(*older(2)),
        "I would rather not.",
        written("Which?", "SELECT nope FROM pets"),
        written("Which go?", "DELETE FROM pets"),
        written("What is one?", "SELECT 1"),
        written(*older(9)),
        written("Name those past two.", "SELECT p.name FROM pets p WHERE p.age > 1"),
        written("Which pets are young?", "SELECT name FROM pets WHERE age < 4"),
        written("What does SELECT age FROM pets give?", "SELECT age FROM pets"),
        written("What are the passwords?", "SELECT password FROM pets"),
        written("What are the codes?", "SELECT code FROM chipped"),
        (400, "{}", {}),
        json.dumps(dict(zip(("question", "sql"), older(5), strict=True))),
    ]
    result = generate(replies, "--count", 2, "--exclude", "chip", "--notes", tmp_path / "notes")
    assert "3 real values of each column to 127.0.0.1" in result.stderr
    assert {cause: int(n) for n, cause in re.findall(r"(\d+)  (.*)", result.stdout)} == {
        "with no question or no query in the reply": 1,
        "with a query that does not run": 2,
        "with a query on none of the tables": 1,
        "with the fault `empty`": 1,
        "not new": 1,
        "that a separate attempt did not solve": 1,
        "with SQL in the question": 1,
        "with a table or column that is left out": 2,
        "with no reply from the endpoint": 1,
    }
    tasks = load_catalogue([generate.out]).splits["mine"]
    assert [(task.question, task.gold) for task in tasks] == [older(2), older(5)]
    assert tasks[0].evidence == "Ages are in years.\nolder: a higher age"
    assert {record["model"] for record in generate.records()} == {"writer"}
    prompts = [request["messages"][0]["content"] for request in model_server.requests]
    assert all("'Rex'" in prompt and "Ages are in years" in prompt for prompt in prompts)
    assert not re.search("hunter|chip-|password|WHERE", "".join(prompts))


@pytest.mark.parametrize("status", [401, 130])
def test_a_stop_loses_nothing_and_the_next_run_goes_on(generate, model_server, status, request):
    # A shell starts a background job with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        return model_server.SILENCE

    stop = interrupt if status == 130 else (status, "{}", {})
    result = generate([written(*older(2)), stop], "--count", 2)
    assert result.exit_code == (130 if status == 130 else 1)
    assert "Run it again to go on" in result.stderr
    with generate.out.open("a") as file:
        file.write('{"version": 1, "id": "2", "que')
    result = generate([written(*older(2)), written(*older(5))], "--count", 2)
    assert "1  not new" in result.stdout
    kept = [(record["id"], record["query"]) for record in generate.records()]
    assert kept == [("1", older(2)[1]), ("2", older(5)[1])]


def test_another_file_is_replaced_only_with_force_and_once_there_is_a_task(generate):
    generate.out.write_text("mine")
    assert "already exists" in generate([written(*older(2))], "--count", 1).stderr
    assert generate([(401, "{}", {})], "--force").exit_code == 1
    assert generate.out.read_text() == "mine"
    assert generate([written(*older(2))], "--count", 1, "--force").exit_code == 0
    assert len(generate.records()) == 1


def test_a_model_that_writes_nothing_of_use_is_given_up_on(generate, model_server):
    result = generate(["No."])
    assert (result.exit_code, len(model_server.requests)) == (1, 50)
    assert "No task was kept" in result.stderr
    assert not generate.out.exists()


def test_requests_run_side_by_side(generate):
    together, ages = threading.Barrier(3, timeout=60), [2, 5, 8]
    result = generate(
        [lambda: written(*older(ages[together.wait()]))], "--count", 3, "--concurrency", 3
    )
    assert result.exit_code == 0
    assert sorted(record["query"] for record in generate.records()) == [older(n)[1] for n in ages]


def test_with_a_log_the_model_writes_only_the_questions(generate, model_server, tmp_path):
    log = tmp_path / "log.sql"
    log.write_text(f"VACUUM; {older(2)[1]}; SELECT x FROM gone; {older(5)[1]};")
    replies = [written(older(2)[0], "SELECT 1"), older(5)[0]]
    result = generate(replies, "--from-queries", log)
    assert [(r["question"], r["query"]) for r in generate.records()] == [older(2), older(5)]
    assert "1  not a plain query" in result.stdout
    assert "the log has no more queries" in result.stderr
    generate(replies, "--from-queries", log)
    assert len(model_server.requests) == 4


@pytest.mark.full
def test_a_model_writes_postgresql_for_a_dump(model_server, tmp_path):
    dump, out = tmp_path / "pets.sql", tmp_path / "mine.jsonl"
    dump.write_text(PETS)
    gold = "SELECT count(*) FILTER (WHERE age > 2)::float / nullif(count(*), 0) FROM pets"
    model_server.script(
        written("What are the codes?", "SELECT code FROM chipped"),
        written("What share of the pets are over two?", gold),
        "SELECT avg((age > 2)::int) FROM pets",
    )
    flags = ["--model=m", "--base-url", model_server.url, "--exclude=chip", "--count=1"]
    result = CliRunner().invoke(app, ["data", "generate", str(dump), f"--out={out}", *flags])
    assert result.stdout.endswith("Dropped 1:\n      1  with a table or column that is left out\n")
    [task] = load_catalogue([out]).splits["mine"]
    assert (task.gold, task.database.engine.name) == (gold, "PostgreSQL")
