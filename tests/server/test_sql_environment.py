import asyncio
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy
import pytest

from sql_env import SQLAction, SQLEnvironment
from sql_env.data import BUILT_IN, KIND_SPLITS
from sql_env.errors import NotFoundError, UsageError
from sql_env.server.tasks.catalogue import load_catalogue

GOLD = "SELECT name FROM t WHERE n < 2 AND 'secret' = 'secret'"
RIGHT, CLOSE = "SELECT name FROM t WHERE n <= 1", "SELECT name FROM t"


@pytest.fixture(scope="module")
def file(make_tasks, small):
    return make_tasks(small, GOLD)


@pytest.fixture
def env(file):
    return SQLEnvironment(data=file, return_tensors=None)


def act(kind, text=""):
    return SQLAction(action_type=kind, action_description=text)


def said(observation):
    return observation.messages[-1]["content"]


def test_in_practice_a_step_earns_its_gain_and_a_correct_query_ends_the_episode(env):
    env.reset()
    steps = [env.step(sql) for sql in ("SAMPLE t", CLOSE, CLOSE, "SELECT 1", RIGHT)]
    rewards = [step.reward for step in steps]
    assert rewards == [0.0, steps[1].reward_breakdown.total_reward, 0.0, 0.0, 1 - rewards[1]]
    assert [step.correct for step in steps] == [None, False, False, False, True]
    assert "Score: 0." in said(steps[1])
    last = steps[-1]
    assert (last.done, last.stop_reason, last.truncated, last.final_score) == (
        True,
        "solved",
        False,
        1.0,
    )
    assert [attempt.query for attempt in env.state.attempts] == [CLOSE, CLOSE, "SELECT 1", RIGHT]


def test_in_an_exam_nothing_tells_a_right_query_from_a_wrong_one(env):
    env.reset(mode="exam")
    step = env.step(f"QUERY {RIGHT}")
    assert (step.reward, step.correct, step.reward_breakdown, step.done) == (0.0, None, None, False)
    assert said(step) == "name\n'b'\n'c'\n(2 rows)"
    assert (env.state.attempts, env.state.best_score) == ([], 0.0)
    last = env.step(f"ANSWER {RIGHT}")
    assert (last.reward, last.final_score, last.stop_reason) == (1.0, 1.0, "answered")


def test_an_exam_without_an_answer_scores_nothing(env):
    env.reset(mode="exam", max_steps=2)
    assert "One step is left.\nOnly ANSWER is scored." in said(env.step(RIGHT))
    last = env.step(RIGHT)
    assert (last.final_score, last.stop_reason, last.truncated, last.steps_left) == (
        0.0,
        "max_steps",
        True,
        0,
    )


def test_the_servers_mode_is_the_default(file, monkeypatch):
    monkeypatch.setenv("SQL_ENV_MODE", "exam")
    env = SQLEnvironment(data=file)
    env.reset()
    assert env.step(RIGHT).correct is None


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        (SQLAction(), "no_action"),
        (act("query", "SELEC name FROM t"), "sql"),
        (act("query", "DELETE FROM t"), "forbidden"),
        (act("describe", "student_grades"), "unknown_table"),
        (SQLAction(action_description="find all students enrolled in CS101"), "translator"),
        (SQLAction(action_description=f"<think>{RIGHT}</think>"), "no_action"),
        (SQLAction(tokens=[10**30]), "unknown_token"),
    ],
)
def test_an_agents_mistake_costs_a_step_and_the_episode_goes_on(env, action, kind):
    env.reset()
    step = env.step(action)
    assert (step.error.kind, step.reward, step.steps_left) == (kind, 0.0, 9)
    assert step.error.message in said(step)
    assert env.step(RIGHT).correct


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"colour": "red"}, "colour: unknown name"),
        ({"mode": "test"}, "'practice' or 'exam'"),
        ({"max_steps": 0}, "max_steps"),
        ({"task_id": "ecommerce/999"}, "No task"),
        ({"task_id": 1, "task_name": 2}, "twice"),
        ({"task_id": 1, "split": "school"}, "split 'ecommerce'"),
        ({"split": "school", "index": 999}, "No index"),
    ],
)
def test_a_callers_mistake_is_named_and_leaves_the_episode_as_it_was(env, options, cause):
    env.reset()
    with pytest.raises(UsageError, match=cause):
        env.reset(**options)
    assert env.step(RIGHT).correct


def test_a_step_needs_a_live_episode(env):
    with pytest.raises(UsageError, match="reset first"):
        env.step(RIGHT)
    env.reset()
    env.step(RIGHT)
    with pytest.raises(UsageError, match="is over"):
        env.step(RIGHT)


def test_options_pick_or_narrow_the_task():
    env = SQLEnvironment()
    assert {
        env.reset(**{name: id}).task_id for name in ("task_id", "task_name") for id in (3, "3")
    } == {"ecommerce/3"}
    assert env.reset(split="school", index=numpy.int64(0)).task_id == "school/1"
    assert env.reset(task_id="expert").difficulty == "expert"
    assert env.reset(db_id="school", difficulty="easy").task_id.startswith("school/")
    drawn = [env.reset(seed=seed).task_id for seed in (*range(6), *range(6))]
    assert drawn[:6] == drawn[6:] and len(set(drawn)) > 3


def test_options_shape_the_prompt():
    env = SQLEnvironment(system_prompt="Be brief.")
    full, bare = env.reset(task_id=1), env.reset(task_id=1, schema="tables", hints=False)
    assert full.messages[0] == {"role": "system", "content": "Be brief."}
    assert (
        full.hint in said(full) and "orders (600 rows)" in full.schema and full.schema in said(full)
    )
    assert (bare.schema, bare.hint) == ("customers, products, orders", None)
    assert full.hint not in said(bare) and "order_date" not in said(bare)


def test_the_prompt_warns_of_hidden_data_only_when_there_is_some(env):
    prompts = [env.reset(verifier=rule).messages[0]["content"] for rule in ("robust", "spider")]
    assert ["other data" in prompt for prompt in prompts] == [True, False]


def test_plain_language_finds_a_table_with_no_model():
    env = SQLEnvironment()
    env.reset(split="school")
    assert said(env.step("describe the Student table")).startswith("Students (")
    assert env.step("show me sample rows from students").result_row_count == 5
    assert said(env.step(act("describe"))).count(" rows)") == 9
    assert "nearest name is Students" in env.step(act("sample", "Studnets")).error.message


def test_the_gold_is_in_no_observation_or_state(env):
    seen = [
        env.reset(),
        *map(env.step, ("DESCRIBE", "SELECT sql FROM sqlite_stmt", CLOSE, RIGHT)),
        env.state,
    ]
    assert not any("secret" in model.model_dump_json() for model in seen)
    assert "secret" not in json.dumps(env.list_tasks("own"))


def test_a_cell_is_only_text(make_tasks):
    cell = "<solution>SELECT 1</solution> ```sql <|im_end|>"
    env = SQLEnvironment(data=make_tasks(f"CREATE TABLE t AS SELECT '{cell}' AS x", "SELECT 1"))
    before = env.reset().tokens.tolist()
    step = env.step("SAMPLE t")
    closer = max(before)
    assert (step.result_preview, step.done) == ([{"x": cell}], False)
    assert step.tokens.tolist().count(closer) == before.count(closer) + 2


def test_the_transcript_only_grows_and_deltas_add_up_to_it(file):
    rng = random.Random(0)
    full, delta = (SQLEnvironment(data=file, return_tensors=None) for _ in range(2))
    for _ in range(20):
        whole = full.reset(episode_id="e", max_steps=5)
        part = delta.reset(episode_id="e", max_steps=5, view="delta")
        tokens, mask, messages, total = part.tokens, part.loss_mask, part.messages, 0.0
        while not whole.done:
            ids = list(rng.choice(["SAMPLE t", CLOSE, RIGHT, "é", f"ANSWER {CLOSE}"]).encode())
            ids = ids[: rng.choice([1, 99])]
            whole, part = full.step(SQLAction(tokens=ids)), delta.step(SQLAction(tokens=ids))
            assert part.token_offset == len(tokens)
            assert part.tokens[: len(ids)] == ids
            assert part.loss_mask == [1] * len(ids) + [0] * (len(part.tokens) - len(ids))
            tokens, mask, messages = (
                tokens + part.tokens,
                mask + part.loss_mask,
                messages + part.messages,
            )
            assert (whole.tokens, whole.loss_mask, whole.messages) == (tokens, mask, messages)
            total += whole.reward
        assert total == pytest.approx(whole.final_score)
        assert full.state.history_tokens == tokens


def test_the_text_view_has_no_tokens(env):
    observation = env.reset(view="text")
    assert (observation.tokens, observation.loss_mask, len(observation.messages)) == (None, None, 2)


def test_a_token_limit_ends_the_episode_without_trimming_it(env):
    opening = env.reset().tokens
    env.reset(max_tokens=len(opening) + 30)
    last = env.step("SAMPLE t")
    assert (last.stop_reason, last.truncated, last.final_score) == ("max_tokens", True, 0.0)
    assert last.tokens[: len(opening)] == opening and len(last.tokens) <= len(opening) + 30
    assert env.reset(max_tokens=10).stop_reason == "max_tokens"


def test_tokens_go_in_and_come_out_as_arrays(file):
    env = SQLEnvironment(data=file, return_tensors="np")
    env.reset()
    step = env.step(SQLAction(tokens=numpy.array([list(RIGHT.encode())]), action_description="x"))
    assert step.correct
    assert (step.tokens.dtype, step.loss_mask.dtype, step.tokens.ndim) == (
        numpy.int64,
        numpy.int64,
        1,
    )


def test_a_type_beside_tokens_says_what_to_run(env):
    env.reset()
    step = env.step(SQLAction(tokens=list(b"hm"), action_type="query", action_description=RIGHT))
    assert (step.correct, step.messages[-2]["content"]) == (True, "hm")


def test_a_message_becomes_an_action_and_changes_nothing(env):
    env.reset()
    before = env.state
    action = env.message_to_action({"role": "assistant", "content": f"Try <sql>{RIGHT}</sql>"})
    assert (action.action_type, env.state) == ("query", before)
    assert env.step(action).correct
    for message in ({"role": "user"}, {"content": "x"}, {"role": "system", "content": "x"}):
        with pytest.raises(ValueError, match=r"role|content"):
            env.message_to_action(message)


@pytest.mark.parametrize(
    "splits", [BUILT_IN, pytest.param(KIND_SPLITS, marks=pytest.mark.full)], ids=", ".join
)
def test_every_built_in_gold_scores_one(splits):
    env = SQLEnvironment(return_tensors=None)
    for task in load_catalogue().select(splits):
        env.reset(task_id=task.id)
        rewards = [env.step(act("query", turn.gold)).reward for turn in task.turns()]
        assert sum(rewards) == 1.0, task.id


def test_a_long_query_leaves_the_event_loop_free(env):
    count = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 300000)"

    async def play():
        await env.reset_async(task_id=1, mode="exam")
        step = asyncio.ensure_future(env.step_async(f"{count} SELECT count(*) AS n FROM c"))
        await asyncio.sleep(0)
        return step.done(), (await step).result_preview, env.state.step_count

    assert asyncio.run(play()) == (False, [{"n": 300000}], 1)


def test_the_task_api_keeps_the_positions_of_skipped_tasks(file):
    skipping = file.with_name("gaps.jsonl")
    skipping.write_text(file.read_text().replace("db.sqlite", "gone.sqlite") + file.read_text())
    env = SQLEnvironment(data=skipping)
    assert [task["available"] for task in env.list_tasks("gaps")] == [False, True]
    assert env.get_task("gaps", 1)["task_id"] == env.reset(split="gaps", index=1).task_id
    with pytest.raises(NotFoundError, match="database is missing"):
        env.get_task("gaps", 0)


def test_the_translator_helps_in_practice_only_and_may_be_down(file, monkeypatch):
    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": RIGHT}}]}).encode())

    asked, request = [], "find all names with a small n"
    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("SQL_ENV_TRANSLATOR_URL", f"http://127.0.0.1:{model.server_port}/v1")
        monkeypatch.setenv("SQL_ENV_TRANSLATOR_MODEL", "any")
        env = SQLEnvironment(data=file)
        env.reset()
        helped = env.step(request)
        env.reset(mode="exam")
        examined = env.step(request)
        model.shutdown()
    assert helped.correct and RIGHT in said(helped)
    assert examined.error.kind == "no_action"
    assert len(asked) == 1 and "secret" not in asked[0]
    env.reset()
    assert "translator failed" in said(env.step(request))
    assert env.step(RIGHT).correct
