import json

import pytest

from sql_env.datatools.answers import read_answers
from sql_env.errors import DataError
from sql_env.server.tasks.catalogue import load_catalogue

A, B, C, D, E = (f"SELECT {n}" for n in range(5))
DIALOGUES = [(A, B, C), (D, E)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def split_of(make_tasks, *tasks):
    path = make_tasks("CREATE TABLE t (n)")
    path.write_text(lines(*({"db": "db.sqlite", **task} for task in tasks)))
    return load_catalogue([path]).split("own")


def dialogue(count, **fields):
    return {"turns": [{"question": "What?", "query": "SELECT n FROM t"}] * count, **fields}


@pytest.fixture(scope="module")
def dialogues(make_tasks):
    return split_of(make_tasks, dialogue(3), dialogue(2))


@pytest.fixture
def read(dialogues, tmp_path):
    def run(text, split=dialogues):
        (tmp_path / "answers").write_bytes(text.encode())
        return read_answers(tmp_path / "answers", split)

    return run


def by_turn(key, ids, first):
    return [
        {key: task, "turn": n, "pred": sql}
        for task, own in zip(ids, DIALOGUES, strict=True)
        for n, sql in enumerate(own, first)
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n{C}\n\n{D}\n{E}\n\n",
        f"\r\n{A}\tdb\r\n{B}\tdb\r\n{C}\tdb\r\n \r\n\r\n{D}\tdb\r\n{E}\tdb",
        f"{A}\n{B}\n{C}\n{D}\n{E}\n",
        json.dumps(DIALOGUES),
        json.dumps([A, B, C, D, E]),
        json.dumps({"1": DIALOGUES[1], "0": DIALOGUES[0]}),
        lines({"pred": DIALOGUES[0]}, {"pred": DIALOGUES[1]}),
        lines(*({"id": n, "pred": sql} for n, sql in enumerate([A, B, C, D, E]))),
        lines(*reversed(by_turn("task_id", ["own/0", "own/1"], 0))),
        lines(*reversed(by_turn("interaction_id", [0, 1], 1))),
    ],
)
def test_every_form_gives_the_same_dialogues(read, text):
    assert read(text) == DIALOGUES


def test_a_blank_line_inside_a_dialogue_is_a_missing_answer(read):
    assert read(f"{A}\n\n{C}\n\n\n{E}\n") == [(A, "", C), ("", E)]
    assert read(json.dumps([[A, None, C], None])) == [(A, "", C), ("", "")]


def test_a_skipped_dialogue_keeps_its_block_of_any_length(read, make_tasks):
    split = split_of(make_tasks, dialogue(2, db="lost"), dialogue(2))
    assert read(f"{A}\n{B}\n{C}\n\n{D}\n{E}\n", split) == [(), (D, E)]
    assert read(f"{A}\n{B}\n{C}\n\n\n{E}\n", split) == [(), ("", E)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A}\n{B}\n\n{C}\n{D}\n{E}\n", "line 1 starts 2 answers to own/0, which has 3 turns"),
        (f"{A}\n{B}\n{C}\n", "answers 1 dialogue, and own has 2"),
        (f"{A}\n{B}\n{C}\n\n{D}\n", "line 5 starts 1 answer to own/1"),
        (json.dumps([[A, B], [C, D, E]]), "answer 0 starts 2 answers"),
        (json.dumps([A, B, C]), "do not match the turns"),
        (lines(*by_turn("task_id", ["own/0", "own/0"], 0)), "line 4: line 1 is for the same turn"),
        (lines(*by_turn("task_id", ["own/0", "own/1"], 2)), "have the turns 2, 3, 4"),
        (lines(*reversed(by_turn("name", "ab", 0))), "out of order"),
        (lines({"turn": "last", "pred": A}), "a turn is a whole number"),
    ],
)
def test_answers_that_do_not_fit_the_turns_are_refused(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_a_write_may_be_a_list_of_statements_as_in_bird_critic(read, make_tasks):
    task = {"question": "Do it", "query": "DELETE FROM t", "faulty_query": "DELETE t"}
    repair = task | {"id": "r", "kind": "repair", "query": "SELECT n FROM t"}
    split = split_of(make_tasks, task | {"id": "w", "kind": "write"}, repair)
    both = ["DELETE FROM t", "INSERT INTO t VALUES (1)"]
    answers = [(";\n".join(both),), (A,)]
    records = {"instance_id": "r", "pred_sqls": [A]}, {"instance_id": "w", "pred_sqls": both}
    assert read(lines(*records), split) == answers
    assert read(lines(*({"sql": s, "faulty_query": B} for s in (both, A))), split) == answers
