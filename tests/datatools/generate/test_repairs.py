from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from sql_env.datatools.generate.faults import FAULTS
from sql_env.datatools.generate.generator import RepairWriter
from sql_env.options import Grading
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.vocabulary import RULES


def repairs(sources, count=None, seed=0):
    return list(islice(RepairWriter(sources, seed).repairs(), count))


def asking(gold, **fields):
    return replace(load_catalogue().get("ecommerce/1"), gold=gold, **fields)


def assert_sound(found):
    prepared = PreparedTasks()
    for repair in found:
        kind, sql = kind_of(prepared, repair.task), repair.task.faulty_query
        assert kind.can_be_drawn(), repair
        for rule in RULES:
            verdict = kind.verify(sql, kind.run(sql), Grading(verifier=rule))
            assert not verdict.correct, repair
            assert verdict.mismatch.hidden is None, repair


def test_a_mistake_that_any_rule_forgives_or_the_real_rows_hide_is_not_used():
    """BIRD's rule ignores order and repeats, and no product costs exactly 101."""
    gold = "SELECT DISTINCT category FROM products WHERE price > 101 ORDER BY 1 DESC"
    found = {repair.fault for repair in repairs([asking(gold)])}
    assert found == {"missing_filter", "syntax", "logic", "wrong_name"}


@pytest.mark.full
@pytest.mark.parametrize("gold", ["SELECT nothing FROM orders", "SELECT 1 FROM orders LIMIT 1"])
def test_a_gold_that_fails_or_that_a_constant_passes_is_passed_over(gold):
    writer = RepairWriter([asking(gold)], 0)
    assert (list(writer.repairs()), writer.unfair) == ([], {"ecommerce/1"})


@pytest.mark.full
def test_a_mistake_that_gives_an_alternative_is_not_used():
    gold, other = (f"SELECT product_name FROM products WHERE price {c} 100" for c in (">", ">="))
    assert other in [each.task.faulty_query for each in repairs([asking(gold)])]
    found = repairs([asking(gold, alternatives=(other,))])
    assert other not in [each.task.faulty_query for each in found]


@pytest.mark.full
def test_the_faults_are_evenly_mixed_proven_and_fixed_by_the_seed():
    sources = load_catalogue().select(["ecommerce", "school"])
    found = repairs(sources, 42)
    counts = Counter(repair.fault for repair in found)
    assert set(counts) == {fault.__name__ for fault in FAULTS if "statement" not in fault.__name__}
    assert max(counts.values()) <= 4
    assert len({repair.task.id for repair in found}) > 35
    assert_sound(found)
    assert repairs(sources, 5) == found[:5] != repairs(sources, 5, seed=1)


@pytest.mark.full
def test_a_write_stays_a_write():
    found = repairs(load_catalogue().select("writes"), 30)
    assert {repair.task.kind for repair in found} == {"write"}
    assert {"missing_statement", "statement_order"} <= {repair.fault for repair in found}
    assert_sound(found)


@pytest.mark.full
def test_only_the_first_turn_of_a_dialogue_is_used():
    dialogue = load_catalogue().get("dialogues/1")
    writer = RepairWriter([dialogue], 0)
    found = {(each.task.kind, each.task.gold, each.task.follow_ups) for each in writer.repairs()}
    assert found == {("repair", dialogue.gold, ())}
    assert writer.later_turns == {dialogue.id: len(dialogue.follow_ups)}


@pytest.mark.full
def test_spider_gives_sound_repairs(spider):
    found = repairs(load_catalogue([spider]).select("spider-dev", db_id="dog_kennels"), 24)
    assert len(found) == 24
    assert_sound(found)
