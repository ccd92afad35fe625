"""A task of version 1 may use any later field's name for something of its own."""

import json
from dataclasses import replace

import pytest

from sql_env import SQLEnvironment
from sql_env.errors import DataError
from sql_env.server.tasks.catalogue import load_catalogue

GOLD = "SELECT count(*) FROM Students"
QUESTION = {"db": "school", "question": "How many students are there?", "query": GOLD}
SLOW = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
INVALID = [
    {"decimals": "two"},
    {"decimals": [2]},
    {"decimals": 2, "Decimals": 3},
    {"allow_extra_columns": "maybe"},
    {"allow_extra_columns": {"a": 1}},
    {"alternatives": [{"question": "Count them"}]},
    {"alternatives": "[draft] Count them"},
    {"alternatives": "\ud800"},
    {"alternatives": [GOLD] * 65},
    {"engine": "gpt-4"},
    {"kind": "aggregation"},
    {"kind": "writer"},
    {"kind": "write"},
    {"kind": "dialogue"},
    {"kind": "repair"},
    {"kind": "repair", "faulty_query": GOLD},
    {"kind": "repair", "faulty_query": True},
    {"turns": 3},
]
NOT_QUERIES = [
    "Count the students",
    ["Select the number of students"],
    ["Select all students"],
    ["Select everyone from the school"],
    ["SELECT 1", "DELETE FROM Students"],
    7,
]


@pytest.fixture
def write(tmp_path):
    def write(*records):
        (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, records)))
        return tmp_path / "tasks.jsonl"

    return write


def tasks_at(path):
    return list(load_catalogue([path]).select())


@pytest.mark.parametrize(
    "own",
    [*INVALID, {"faulty_query": "no"}, *({"alternatives": x} for x in NOT_QUERIES)],
    ids=ascii,
)
def test_an_own_value_is_passed_over_with_one_warning(write, caplog, own):
    expected = tasks_at(write(QUESTION, QUESTION))
    assert tasks_at(write(QUESTION | own, QUESTION | own)) == expected
    [warning] = caplog.messages
    assert f"ignored {next(iter(own))!r}" in warning


@pytest.mark.parametrize("own", INVALID, ids=ascii)
def test_version_2_refuses_the_same_value(write, own):
    with pytest.raises(DataError, match="line 1: "):
        tasks_at(write(QUESTION | own | {"version": 2}))


def test_a_task_with_a_paraphrase_plays(write):
    env = SQLEnvironment(data=write(QUESTION | {"alternatives": ["Select all students"]}))
    env.reset(task_id="tasks/0")
    assert env.step(f"ANSWER {GOLD}").final_score == 1.0


def test_valid_values_count_beside_own_ones(write):
    valid = {"alternatives": ["SELECT 1", SLOW], "decimals": 1, "allow_extra_columns": "maybe"}
    change = {"kind": "write", "query": "DELETE FROM Students", "alternatives": ["Remove them"]}
    paraphrased = {"alternatives": ["Count them"]}
    missing = {"db": "absent", **paraphrased}
    records = (QUESTION | extra for extra in (missing, paraphrased, valid, change))
    assert [(t.kind, t.alternatives, t.decimals) for t in tasks_at(write(*records))] == [
        ("question", (), None),
        ("question", ("SELECT 1", SLOW), 1),
        ("write", (), None),
    ]


def test_a_query_of_too_many_golds_spoils_no_other_task(write):
    many = QUESTION | {"query": "SELECT {a, b, c, d, e, f, g}"}
    assert [task.gold for task in tasks_at(write(many, QUESTION))] == [many["query"], GOLD]
    with pytest.raises(DataError, match="more than 64 queries"):
        tasks_at(write(many | {"version": 2}))


def test_another_sets_name_may_hold_what_is_not_text(write):
    odd = {"instructions": "\ud800", "external_knowledge": [1], "reward_model": 3, "prompt": {}}
    first, second = tasks_at(write(QUESTION, QUESTION | odd))
    assert second == replace(first, id="tasks/1", index=1)
