"""The reward, against published systems' answers and their labels."""

import json
from collections import Counter

import pytest

from sql_env.options import Grading
from sql_env.server import verifier
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

pytestmark = pytest.mark.full

PASSES = {
    "c3": (783, 769),
    "codes_7b": (814, 807),
    "dail_sql": (808, 788),
    "din_sql": (799, 791),
    "graphix_3b_picard": (778, 762),
    "llama2_7b_pretrained": (195, 195),
    "resdsql_3b": (780, 770),
    "supersql": (839, 816),
}


@pytest.fixture(scope="module")
def dev(spider):
    return {task.index: task for task in load_catalogue([spider]).splits["spider-dev"]}


@pytest.fixture(scope="module")
def accepts():
    prepared = PreparedTasks()
    return lambda task, sql, rule: (
        verifier.verify(
            prepared, task, sql, verifier.run(prepared, task, sql), Grading(verifier=rule)
        ).correct
    )


@pytest.mark.parametrize("system", PASSES)
def test_the_published_rules_give_the_published_counts(public_data, dev, accepts, system):
    lines = (public_data / "predictions" / f"{system}.sql").read_text().split("\n")
    counts = (
        sum(accepts(task, lines[n], rule) for n, task in dev.items()) for rule in ("spider", "bird")
    )
    assert tuple(counts) == PASSES[system]


def test_lucky_answers_fail_and_right_ones_pass(public_data, dev, accepts):
    accepted, total = Counter(), Counter()
    for file in (public_data / "verdicts").glob("*.jsonl"):
        for case in map(json.loads, file.read_text().splitlines()):
            label = case.get("label", "agreed")
            total[label] += 1
            accepted[label] += accepts(dev[case["index"]], case["sql"], "robust")
    assert accepted["wrong"] <= 0.05 * total["wrong"] > 0
    assert accepted["right"] >= 0.98 * total["right"] > 0
    assert accepted["agreed"] >= 0.99 * total["agreed"] > 0


def test_the_reward_holds_beyond_spider(public_data, accepts):
    folder = public_data / "beyond_spider"
    cases = list(map(json.loads, (folder / "verdicts.jsonl").read_text().splitlines()))
    catalogue = load_catalogue([folder / s / f"{s}.jsonl" for s in {c["source"] for c in cases}])
    errors, total = Counter(), Counter()
    for case in cases:
        kind, is_right = (case["kind"], case["label"]), case["label"] == "right"
        total[kind] += 1
        errors[kind] += accepts(catalogue.get(case["task_id"]), case["sql"], "robust") != is_right
    assert errors["variants", "right"] <= 0.06 * total["variants", "right"] > 0
    assert errors["variants", "wrong"] <= 0.07 * total["variants", "wrong"] > 0
    assert errors["copy", "wrong"] == errors["real", "wrong"] == 0 < total["copy", "wrong"]
