import json
import pickle
from random import Random

import pytest

from sql_env import Scorer, SQLAction, SQLEnvironment
from sql_env.errors import UsageError
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue

TURNS = {
    "Which products cost over 100?": "SELECT product_name FROM products WHERE price > 100",
    "How many is that?": "SELECT count(*) FROM products WHERE price > 100",
    "And their stock, in all?": "SELECT sum(stock) FROM products WHERE price > 100",
}
QUESTIONS, GOLDS = list(TURNS), list(TURNS.values())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("dialogue") / "own.jsonl"
    turns = [{"question": question, "query": gold} for question, gold in TURNS.items()]
    broken = [turns[0], {"question": "And?", "query": "SELECT nothing"}]
    path.write_text("\n".join(json.dumps({"db": "ecommerce", "turns": t}) for t in (turns, broken)))
    return path


@pytest.fixture(scope="module")
def env(data):
    return SQLEnvironment(data=data, return_tensors=None)


def answer(sql):
    return SQLAction(action_type="answer", action_description=sql)


@pytest.mark.parametrize("style", ["commands", "tags", "tools"])
def test_each_question_comes_only_after_the_last_is_answered(env, style):
    seen = env.reset(task_id="own/0", style=style)
    for turn, gold in enumerate(GOLDS):
        assert (seen.turn, seen.turn_count, seen.task_description) == (turn, 3, QUESTIONS[turn])
        assert QUESTIONS[turn] in seen.messages[-1]["content"]
        known = env.step("SAMPLE products").model_dump_json() + env.state.model_dump_json()
        known += json.dumps(env.get_task("own", 0))
        assert not any(later in known for later in QUESTIONS[turn + 1 :])
        seen = env.step(answer(gold))
    assert (seen.done, seen.final_score) == (True, 1.0)


def test_the_rewards_sum_to_the_mean_of_the_turns_and_the_tokens_only_grow(env, data):
    random, scorer = Random(0), Scorer(data)
    for _ in range(20):
        mode = random.choice(["practice", "exam"])
        seen = env.reset(task_id="own/0", mode=mode, max_steps=random.randint(1, 3))
        best, total = [0.0] * 3, 0.0
        while not seen.done:
            verb, sql = random.choice(["QUERY", "ANSWER"]), random.choice([*GOLDS, "SELECT 1"])
            if verb == "ANSWER" or mode == "practice":
                alone = scorer.score(sql, "own/0", turn=seen.turn).reward
                best[seen.turn] = max(best[seen.turn], alone)
            before, seen = seen, env.step(f"{verb} {sql}")
            assert seen.tokens[: len(before.tokens)] == before.tokens
            total += seen.reward
        assert seen.turn == 2
        assert total == pytest.approx(seen.final_score) == pytest.approx(sum(best) / 3, abs=1e-6)


def test_a_turn_is_graded_on_hidden_data_and_an_exam_does_not_say_how_it_went(env):
    env.reset(task_id="own/0", mode="exam")
    count = env.step(answer(GOLDS[0])).result_row_count
    copied = env.step(answer(f"SELECT {count}"))
    assert (copied.miss, copied.reward, copied.steps_left) == ("hidden_data", 0, 10)
    assert "orrect" not in "".join(message["content"] for message in copied.messages[2:])


def test_one_step_a_turn_costs_no_penalty(env):
    env.reset(task_id="own/0", step_penalty=0.1)
    env.step("SAMPLE products")
    assert [env.step(answer(gold)).reward for gold in GOLDS] == [0, 0, 0.9]


def test_a_question_with_no_room_is_not_asked(env):
    room = len(env.reset(task_id="own/0").tokens) + 100
    env.reset(task_id="own/0", max_tokens=room)
    last = env.step(answer(GOLDS[0]))
    assert (last.stop_reason, last.final_score) == ("max_tokens", 0.333333)
    assert QUESTIONS[1] not in last.model_dump_json()


def test_a_copy_goes_on_from_the_same_turn(env):
    env.reset(task_id="own/0")
    env.step(answer(GOLDS[0]))
    assert pickle.loads(pickle.dumps(env)).step(answer(GOLDS[1])) == env.step(answer(GOLDS[1]))


def test_one_reply_cannot_answer_a_dialogue(env, data):
    with pytest.raises(UsageError, match="takes only one reply"):
        env.reset(task_id="own/0", style="single_turn")
    with pytest.raises(UsageError, match="say which turn"):
        Scorer(data).score(GOLDS[0], "own/0")
    with pytest.raises(UsageError, match="no turn 3"):
        Scorer(data).score(GOLDS[0], "own/0", turn=3)


def test_a_broken_turn_is_named_and_stops_the_dialogue_before_it_starts(env, data):
    with pytest.raises(UsageError, match="gold query fails"):
        env.reset(task_id="own/1")
    [finding] = kind_of(PreparedTasks(), load_catalogue([data]).get("own/1")).audit()
    assert finding.message.startswith("turn 2: it does not run")
    assert Scorer(data).score(GOLDS[0], "own/1", turn=0).correct


def test_the_step_that_brings_a_question_gives_the_parts_of_its_message(env):
    parts = {"feedback", "prompt", "evidence", "now"}
    opening = env.reset(task_id="own/0", now="2024-02-29")
    assert opening.model_dump(include=parts) == {"now": "2024-02-29"}
    assert env.step("SAMPLE products").model_dump(include=parts) == {}
    seen = env.step(answer(GOLDS[0]))
    assert seen.prompt == f"Next question: {QUESTIONS[1]}\nYou have 10 steps."
    assert seen.messages[-1]["content"] == f"{seen.feedback}\n\n{seen.prompt}"


def test_the_answer_to_an_earlier_turn_earns_nothing(tmp_path):
    golds = [f"SELECT product_name FROM products WHERE price > {n}" for n in (20, 50, 100)]
    turns = [{"question": "And dearer ones?", "query": gold} for gold in golds]
    (path := tmp_path / "own.jsonl").write_text(json.dumps({"db": "ecommerce", "turns": turns}))
    scorer, slip = Scorer(path), golds[2].replace(">", ">=")
    answers = [*golds[:2], slip, golds[2]]
    first, second, near, right = (scorer.score(sql, task_id="own/0", turn=2) for sql in answers)
    assert first.reward == second.reward == 0 < near.reward < right.reward == 1
    assert scorer.score(golds[1], db_id="ecommerce", gold=golds[2]).reward > 0.1
