import json
import pickle

import pytest

from sql_env.agents.runs.run_file import read_run
from sql_env.errors import UsageError
from sql_env.integrations.rewards import SQLReward, compute_score

GOLD = "SELECT n FROM t"
NEAR = "SELECT n FROM t WHERE n > 1"


@pytest.fixture(scope="module")
def own(make_tasks):
    return make_tasks("CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (3)", GOLD)


def test_trls_function_reads_each_kind_of_completion_and_row(own):
    call = {"type": "function", "function": {"name": "answer", "arguments": {"sql": GOLD}}}
    completions = [
        f"```sql\n{GOLD}\n```",
        [{"role": "assistant", "content": [{"type": "text", "text": GOLD}]}],
        [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "SELECT 0"},
            {"role": "assistant", "content": "Done."},
        ],
        [{"role": "assistant", "content": "No idea."}],
    ]
    reward = pickle.loads(pickle.dumps(SQLReward(own)))
    for row in (
        {"task_id": "own/0", "db_id": "db", "question": "What is it?"},
        {"db": str(own.with_name("db.sqlite")), "gold": GOLD},
        {"db_id": "db", "query": GOLD, "question": "What is it?"},
    ):
        columns = {name: [cell] * 4 for name, cell in row.items()}
        assert reward(completions=completions, trainer_state=None, **columns) == [1, 1, 1, 0]


def test_a_rows_options_apply_unless_the_caller_gave_their_own(own):
    binary = {"options": json.dumps({"reward": "binary", "style": "tags"})}
    columns = {"completions": [NEAR] * 2, "task_id": ["own/0"] * 2, "extra_info": [binary, {}]}
    nothing, partial = SQLReward(own)(**columns)
    assert 0 == nothing < partial < 1
    assert SQLReward(own, reward="shaped")(**columns) == [partial] * 2
    assert compute_score("own", NEAR, "own/0", binary, data=[own])["score"] == 0
    assert (
        compute_score("own", NEAR, "own/0", binary, data=own, reward="shaped")["score"] == partial
    )

    with pytest.raises(UsageError, match="Item 1: No task"):
        SQLReward(own)(**columns | {"task_id": ["own/0", "own/1"]})
    with pytest.raises(UsageError, match="Item 0: A row needs a task_id"):
        SQLReward(own)(completions=[GOLD])
    with pytest.raises(UsageError, match="Item 1: The row needs a JSON object"):
        SQLReward(own)(**columns | {"extra_info": [binary, {"options": "[]"}]})
    with pytest.raises(UsageError, match="format_penalty"):
        compute_score("own", GOLD, "own/0", {"options": '{"format_penalty": 0.1}'}, data=own)


def test_a_reply_is_graded_as_a_write_a_repair_or_one_turn_of_a_dialogue(own):
    write, row = "DELETE FROM t WHERE n > 1", {"db": str(own.with_name("db.sqlite"))}
    columns = {"db": [row["db"]] * 2, "gold": [write] * 2, "kind": ["write"] * 2}
    assert SQLReward()([f"So:\n```sql\n{write}\n```", "DELETE FROM t"], **columns) == [1, 0]
    assert compute_score("any", NEAR, GOLD, row | {"kind": "a label of my own"})["score"] > 0
    assert compute_score("any", NEAR, GOLD, row | {"faulty_query": NEAR})["score"] == 0

    cancelled = "FROM orders WHERE status = 'cancelled'"
    assert compute_score("any", f"DELETE {cancelled}", "writes/1")["acc"] == 1
    count = f"SELECT count(*) {cancelled}"
    first, second = SQLReward()([count] * 2, task_id=["dialogues/1"] * 2, turn=[0, 1])
    assert first == 1 > second == compute_score("any", count, "dialogues/1", {"turn": 1})["score"]
    with pytest.raises(UsageError, match="Item 0: dialogues/1 is a dialogue"):
        SQLReward()([count], task_id=["dialogues/1"])


def test_verls_function_takes_a_task_or_a_gold(own, server):
    by_id = compute_score(data_source="own", solution_str=GOLD, ground_truth="own/0", data=own)
    assert (by_id["score"], by_id["acc"]) == (1, 1)
    extra_info = {"db": str(own.with_name("db.sqlite")), "split": "train", "num_turns": None}
    assert compute_score("any", f"<answer>{GOLD}</answer>", GOLD, extra_info) == by_id
    wrong = compute_score("sql_env", "No idea", "ecommerce/1", url=server.url)
    assert wrong.keys() == by_id.keys()
    assert {name for name, value in wrong.items() if value} == {"steps", "errors", "miss/no_answer"}


def test_replies_are_recorded_with_their_prompts_and_never_with_the_gold(own, tmp_path):
    path, gold = tmp_path / "run.jsonl", f"{GOLD} AS secret"
    picture = [{"role": "user", "content": [{"type": "image", "text": None}, {"text": "All?"}]}]
    reward = SQLReward(own, record=path)
    reward([GOLD, "SELECT 7 -- \ud83d"], task_id=["own/0"] * 2, prompts=[picture, "All?"])
    reward([GOLD], gold=[gold], db_id=["db"], prompts=["Which?"], decimals=[2])
    compute_score("any", "SELECT 7", "repairs/1", record=str(path))
    compute_score("any", "SELECT 7", "dialogues/1", {"turn": 1}, record=str(path))

    run = read_run(path)
    right, wrong, unnamed, repair, turn = run.episodes.values()
    assert (right.outcome, right.question, wrong.sample) == ("correct", "What is it?", 1)
    assert right.prompt == wrong.prompt == ({"role": "user", "content": "All?"},)
    assert wrong.miss == reward.grades(["SELECT 7"], task_id=["own/0"])[0].miss == "row_count"
    assert (unnamed.split, run.options_of(unnamed).decimals) == ("rows", 2)
    assert repair.faulty_query and turn.task_id == "dialogues/1#1"
    assert "secret" not in path.read_text()


@pytest.mark.full
def test_a_grpo_step_with_the_scorer_alone_favours_the_right_answer(
    own, tiny_model, tokenizer, tmp_path
):
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # A random model never writes SQL, so it first learns a right and a wrong answer, evenly.
    prompt = [{"role": "user", "content": "What is n?"}]
    chats = [[*prompt, {"role": "assistant", "content": sql}] for sql in (GOLD, "SELECT x FROM t")]
    ids = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])

    def logprobs():
        logits = tiny_model(ids, logits_to_keep=ids.shape[1] - start + 1).logits[:, :-1]
        return logits.log_softmax(-1).gather(-1, ids[:, start:, None]).sum((1, 2))

    optimizer = torch.optim.Adam(tiny_model.parameters(), lr=0.03)
    for _ in range(120):
        (-logprobs().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    before = logprobs().tolist()

    config = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        max_steps=1,
        logging_steps=1,
        num_generations=16,
        per_device_train_batch_size=16,
        max_completion_length=8,
        learning_rate=0.001,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        tiny_model,
        reward_funcs=SQLReward(data=own, record=tmp_path / "run.jsonl"),
        args=config,
        train_dataset=Dataset.from_list([{"prompt": prompt, "task_id": "own/0"}]),
        processing_class=tokenizer,
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert 0 < log["rewards/SQLReward/mean"] < 1
    recorded = read_run(tmp_path / "run.jsonl").summary()
    assert (recorded.graded, recorded.accuracy["robust"].value) == (16, log["sql_env/accuracy"])
    right, wrong = logprobs().tolist()
    assert right > before[0] and wrong < before[1]


TABLE = "CREATE TABLE t (n INTEGER, m REAL)"
ON_OWN = {"db_id": "db", "gold": "SELECT round(avg(n) / 3, 1), max(n) FROM t"}


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        (ON_OWN | {"decimals": 1.0}, "SELECT avg(n) / 3, max(n) FROM t"),
        (ON_OWN | {"condition_cols": [1]}, "SELECT max(n) FROM t"),
        ({"task_id": "own/0", "allow_extra_columns": True}, "SELECT n, 2 * n FROM t"),
        ({"db_name": "db", "gt_sql": f"{GOLD} ORDER BY n DESC", "ignore_order": True}, GOLD),
        ({"sql_prompt": "Which?", "sql_context": TABLE, "sql": NEAR}, NEAR),
        ({"question": "Drop them.", "context": TABLE, "answer": "DELETE FROM t"}, "DELETE FROM t"),
        pytest.param(
            {"db_id": "db", "sql": GOLD, "sql_dialect": "postgresql"},
            "SELECT n::int FROM t",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_rows_fields_count_as_in_a_task_file(own, row, reply):
    columns = {name: [cell] * 2 for name, cell in row.items()}
    right, wrong = SQLReward(own)([reply, "SELECT 7"], **columns)
    assert right == 1 > wrong
    if "answer" not in row:
        for truth in (row, json.dumps(row)):
            assert compute_score("any", reply, truth, {"index": 0}, data=own)["score"] == 1


def test_a_field_that_is_not_applied_is_named(own, caplog):
    reward = SQLReward(own)
    assert reward([GOLD], gold=[GOLD], db_id=["db"], decimals=["two"], order_matters=[1]) == [1]
    assert "'decimals' where it is not valid: " in caplog.text and "'order_matters'" in caplog.text
    with pytest.raises(UsageError, match="it is written for 'MySQL'"):
        reward([GOLD], gold=[GOLD], db_id=["db"], dialect=["MySQL"])
    with pytest.raises(UsageError, match="ground_truth must be"):
        compute_score("any", GOLD, [GOLD], data=own)
    assert reward.__name__ == "SQLReward"
