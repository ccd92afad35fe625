import json
import subprocess
import sys
from functools import partial

import pytest

from sql_env.agents.runs.run_file import read_run
from sql_env.errors import NotFoundError, UsageError
from sql_env.integrations.trl import (
    SQLToolEnv,
    episode_reward,
    log_episodes,
    make_rollout_func,
    task_dataset,
)

SCRIPT = "CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (3)"
GOLD = "SELECT n AS secret FROM t"
SMALLEST = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 1,
    "logging_steps": 1,
    "num_generations": 2,
    "learning_rate": 0.01,
    "save_strategy": "no",
    "report_to": "none",
    "per_device_train_batch_size": 2,
    "max_completion_length": 6,
}


@pytest.fixture(scope="module")
def own(make_tasks):
    return make_tasks(SCRIPT, GOLD, "SELECT missing FROM t", "SELECT random()", f"{GOLD} LIMIT 9")


def test_tools_explore_without_a_score_until_the_answer(own):
    env = SQLToolEnv(data=own)
    prompt = env.reset(task_id="own/0", prompt=[], question="A column of the row")
    assert "What is it?" in prompt and "secret" not in prompt
    assert "n INTEGER" in env.describe()
    assert "3" in env.sample("t")
    assert "Score" not in env.query("SELECT n FROM t")
    assert env.get_reward() == 0
    env.answer("SELECT n FROM t")
    assert "over" in env.answer("SELECT 0")
    assert env.get_reward() == 1
    env.reset(task_id="own/0")
    assert env.get_reward() == 0


def test_an_answer_with_no_sql_submits_the_last_query_as_the_tools_advise(own):
    env = SQLToolEnv(data=own, max_steps=2)
    env.reset(task_id="own/0")
    assert env.query("SELECT n FROM t").endswith("call it with no `sql`.")
    env.answer()
    assert env.get_reward() == 1


def test_a_model_that_stops_calling_tools_is_graded_on_its_last_query_if_asked(own):
    env = SQLToolEnv(data=own, unanswered="last_query")
    env.reset(task_id="own/0")
    env.query("SELECT n FROM t")
    assert env.get_reward() == env.get_reward() == 1
    env.reset(task_id="own/0")
    assert env.get_reward() == 0


def test_search_is_a_tool_only_on_request(own):
    env = SQLToolEnv(data=own, search=True)
    env.reset(task_id="own/0")
    assert "t.n holds 2" in env.search(text="2")
    assert not hasattr(SQLToolEnv(data=own), "search")


def test_tools_tell_how_an_episode_went_and_record_it_once(own, tmp_path):
    env = SQLToolEnv(data=own, record=tmp_path / "run.jsonl")
    for call, outcome in (env.answer, (False, "row_count")), (env.query, (False, None)):
        env.reset(task_id="own/0")
        call("SELECT 1")
        assert (env.correct, env.miss, env.difficulty) == (*outcome, "easy")
        assert env.get_reward() == env.get_reward()
    episodes = read_run(tmp_path / "run.jsonl").episodes.values()
    assert [episode.outcome for episode in episodes] == ["row_count", "no_answer"]


def test_tools_play_on_a_server_as_they_do_in_process(server):
    def play(env):
        texts = env.reset(task_id="ecommerce/1"), env.answer("SELECT count(*) FROM orders")
        return texts, env.get_reward()

    assert play(SQLToolEnv(url=server.url)) == play(SQLToolEnv())


def test_tools_obey_the_step_limit_and_show_a_models_mistakes(own):
    env = SQLToolEnv(data=own, max_steps=1)
    env.reset(task_id="own/0")
    assert env.query({"sql": 1}).startswith("Error")
    assert env.query("DROP TABLE t").startswith("Error")
    env.answer("SELECT n FROM t")
    assert env.get_reward() == 0


def test_a_fault_that_trl_swallows_comes_back_in_place_of_the_reward(own, monkeypatch):
    env = SQLToolEnv(data=own)
    env.reset(task_id="own/0")
    monkeypatch.setattr("sql_env.server.verifier.verify", lambda *_: 1 / 0)
    for call in partial(env.answer, "SELECT n FROM t"), env.get_reward:
        with pytest.raises(ZeroDivisionError):
            call()


def test_tools_carry_their_own_style_and_refuse_the_others(own):
    env = SQLToolEnv(data=own, style="tools", step_penalty=0.25)
    env.reset(task_id="own/0")
    assert "3" in env.sample("t")
    env.answer("SELECT n FROM t")
    assert env.get_reward() == 0.75
    for options in {"style": "tags"}, {"style": "single_turn"}, {"format_penalty": 0.1}:
        with pytest.raises(UsageError, match="make_rollout_func"):
            SQLToolEnv(data=own, **options)


def test_tools_play_a_dialogue_and_a_write():
    env, cancelled = SQLToolEnv(), "FROM orders WHERE status = 'cancelled'"
    assert "`answer` brings the next" in env.reset(task_id="dialogues/1")
    assert "How many different customers" in env.answer(f"SELECT count(*) {cancelled}")
    assert env.get_reward() == 0.5
    env.answer(f"SELECT count(DISTINCT customer_id) {cancelled}")
    assert env.get_reward() == 1

    assert "statements that write" in env.reset(task_id="writes/1")
    assert "This would delete" in env.query(f"DELETE {cancelled}")
    env.answer(f"DELETE {cancelled}")
    assert env.get_reward() == 1


def test_a_half_made_setup_is_named():
    with pytest.raises(UsageError, match="task_dataset"):
        SQLToolEnv().reset(prompt="Count the orders")
    with pytest.raises(UsageError, match="make_rollout_func"):
        episode_reward(prompts=["Count the orders"])


@pytest.mark.full
def test_a_program_that_never_closes_its_tools_still_exits(server):
    code = (
        "import sql_env.startup; sql_env.startup.skip_stock_web_ui();"
        "from sql_env.integrations.trl import SQLToolEnv;"
        f"env = SQLToolEnv(url={server.url!r}); env.reset(task_id='ecommerce/1')"
    )
    ended = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.full
def test_the_dataset_holds_no_gold_and_no_task_that_a_draw_leaves_out(own):
    rows = task_dataset("own", data=own).to_list()
    assert [row["task_id"] for row in rows] == ["own/0", "own/3"]
    assert "secret" not in json.dumps(rows)
    assert 0 < len(task_dataset("ecommerce", difficulty="easy")) < len(task_dataset("ecommerce"))
    with pytest.raises(NotFoundError, match="elsewhere"):
        task_dataset("own", data=own, db_id="elsewhere")


@pytest.mark.full
def test_a_servers_dataset_leaves_out_the_same_tasks(own, start_server):
    server = start_server(SQL_ENV_DATA=own, SQL_ENV_API_KEY="key")
    dataset = task_dataset("own", url=server.url, api_key="key")
    assert list(dataset["task_id"]) == ["own/0", "own/3"]


@pytest.fixture
def make_trainer(tiny_model, tokenizer, own, tmp_path, monkeypatch):
    from trl import GRPOConfig, GRPOTrainer

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    def make(hooks, **settings):
        config = GRPOConfig(tmp_path, **SMALLEST | settings)
        dataset = task_dataset("own", data=own)
        return GRPOTrainer(
            tiny_model, args=config, train_dataset=dataset, processing_class=tokenizer, **hooks
        )

    return make


def tokens_in_the_loss(trainer):
    """Take an optimizer step. For each episode, give the tokens that the gradient reached."""
    reached = []
    score = trainer._get_per_token_logps_and_entropies

    def watched(model, input_ids, attention_mask, completion_length, **options):
        logprobs, *rest = score(model, input_ids, attention_mask, completion_length, **options)
        completions = input_ids[:, -completion_length:]
        logprobs.register_hook(
            lambda gradient: reached.extend(
                ids[row != 0].tolist() for ids, row in zip(completions, gradient, strict=True)
            )
        )
        return logprobs, *rest

    trainer._get_per_token_logps_and_entropies = watched
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert trainer.state.global_step == 1
    assert not trainer.model.lm_head.weight.equal(before)
    return sorted(reached)


@pytest.mark.full
def test_a_rollout_func_step_trains_on_exactly_what_the_model_sampled(
    make_trainer, own, monkeypatch
):
    from sql_env import TransformersGenerate

    turns, groups = [], []
    sample = TransformersGenerate.__call__
    monkeypatch.setattr(
        TransformersGenerate, "__call__", lambda *call: turns.append(sample(*call)) or turns[-1]
    )

    def tie_break(task_id, **_):
        """A random model scores 0 throughout, which would leave no advantage to learn from."""
        groups.extend(task_id)
        return [0.0, 1.0] * 2

    rollout_func = make_rollout_func(data=own, max_steps=2)
    hooks = {"rollout_func": rollout_func, "reward_funcs": [episode_reward, tie_break]}
    reached = tokens_in_the_loss(make_trainer(hooks, per_device_train_batch_size=4))
    assert reached == sorted(first.ids + second.ids for first, second in zip(*turns, strict=True))
    assert groups[0] == groups[1] != groups[2] == groups[3]


@pytest.mark.full
def test_a_rollout_func_step_learns_from_the_episodes_score(make_trainer, own, tokenizer):
    # Spelt a letter at a time, as encoding the text again never would.
    look, right, wrong = (
        [*(id_ for letter in text for id_ in tokenizer.encode(letter)), tokenizer.eos_token_id]
        for text in ("SAMPLE t", "ANSWER SELECT n FROM t", "ANSWER SELECT oops")
    )
    turns = iter([[look, wrong], [right]])

    def generate(prompts):
        return [(ids, [-1.0] * len(ids)) for ids in next(turns)]

    rollout_func = make_rollout_func(generate=generate, data=own)
    trainer = make_trainer({"rollout_func": rollout_func, "reward_funcs": episode_reward})
    assert tokens_in_the_loss(trainer) == sorted([look + right, wrong])
    assert trainer.state.log_history[0]["reward"] == 0.5


@pytest.mark.full
def test_the_log_shows_each_episode_and_only_training_is_recorded(
    make_trainer, own, tokenizer, tmp_path
):
    from pyarrow.parquet import read_table

    texts, given = ("ANSWER SELECT n FROM t", "ANSWER SELECT 1"), []

    def generate(prompts):
        replies = [tokenizer.encode(f"{text}<|im_end|>") for text in texts]
        return [(ids, [-1.0] * len(ids)) for ids in replies]

    def mine(correct, miss, difficulty, **_):
        given.append((correct, miss, difficulty))
        return [0.0, 0.0]

    hooks = hooks_for(own, generate=generate, record=tmp_path / "run.jsonl")
    hooks["reward_funcs"] = [mine, episode_reward, log_episodes]
    trainer = make_trainer(hooks, max_steps=2, log_completions=True, per_device_eval_batch_size=2)
    trainer.train()
    log = trainer.state.log_history[0]
    names = "accuracy", "miss/row_count", "errors", "steps"
    assert [log[f"sql_env/{name}"] for name in names] == [0.5, 0.5, 0, 1]
    assert log["frac_reward_zero_std"] == 0
    assert given[0] == ([True, False], [None, "row_count"], ["easy"] * 2)
    rows = read_table(tmp_path / "completions" / "completions_00001.parquet").to_pylist()
    assert [row["sql_env/outcome"] for row in rows] == ["correct", "row_count"]
    assert rows[0]["sql_env/task"].startswith("own/") and "What is it?" in str(rows[0]["prompt"])

    assert trainer.evaluate(trainer.train_dataset.select([0]))["eval_loss"] is not None
    assert trainer.state.log_history[-1]["eval_sql_env/accuracy"] == 0.5
    episodes = read_run(tmp_path / "run.jsonl").episodes.values()
    assert [episode.trainer_step for episode in episodes] == [0, 0, 1, 1]


@pytest.mark.full
def test_a_prompt_that_fills_max_tokens_teaches_nothing_and_stops_nothing(make_trainer, own):
    rollout_func = make_rollout_func(data=own, max_tokens=5)
    trainer = make_trainer({"rollout_func": rollout_func, "reward_funcs": episode_reward})
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] == 0


def hooks_for(own, **options):
    return {"rollout_func": make_rollout_func(data=own, **options), "reward_funcs": episode_reward}


def play_one(trainer):
    return trainer.rollout_func([trainer.train_dataset[0]["prompt"]], trainer)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_p": 0.9}, "top_p"),
        ({"generation_kwargs": {"top_k": 5}}, "top_k"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"chat_template_kwargs": {"tokenize": False}}, "tokenize"),
        ({"chat_template_kwargs": {"effort": {1, 2}}}, "plain data"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(make_trainer, own, settings, cause):
    with pytest.raises(UsageError, match=cause):
        play_one(make_trainer(hooks_for(own), **settings))


@pytest.mark.full
@pytest.mark.parametrize("style", ["commands", "tags", "tools", "single_turn"])
def test_a_scripted_policy_earns_full_marks_in_each_style(
    make_trainer, own, tokenizer, script, replies, style
):
    from trl.chat_template_utils import qwen2_5_chat_template

    reply_to = script(replies[style])

    async def generate(prompt):
        return (ids := reply_to(prompt)), [-1.0] * len(ids)

    tokenizer.chat_template = qwen2_5_chat_template
    played = play_one(make_trainer(hooks_for(own, generate=generate, style=style)))
    assert episode_reward(**played) == [1]
    assert sum(played["env_mask"][0]) == sum(len(text) + 1 for text in replies[style])


@pytest.mark.full
def test_generation_kwargs_win_over_the_config(make_trainer, own):
    overrides = {"max_new_tokens": 3, "top_p": 1.0}
    trainer = make_trainer(hooks_for(own, max_steps=1), top_p=0.5, generation_kwargs=overrides)
    assert play_one(trainer)["env_mask"] == [[1, 1, 1]]


@pytest.mark.full
def test_chat_template_kwargs_give_the_prompt_that_trl_would(make_trainer, own, tokenizer):
    from trl.chat_template_utils import qwen3_chat_template

    from sql_env import SQLEnvironment

    tokenizer.chat_template = template = "{{ motto }}" + qwen3_chat_template
    variables = {"enable_thinking": False, "motto": 'It\'s "100%} {{ text }}" \\ é\n'}
    trainer = make_trainer(hooks_for(own, max_steps=1), chat_template_kwargs=variables)
    messages = SQLEnvironment(data=own).reset(task_id="own/0", mode="exam", max_steps=1).messages
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )
    assert tokenizer.decode(play_one(trainer)["prompt_ids"][0]) == expected
    assert expected.endswith("</think>\n\n") and tokenizer.chat_template == template

    trainer.rollout_func = make_rollout_func(url="http://127.0.0.1:1")
    with pytest.raises(UsageError, match="set enable_thinking = False"):
        play_one(trainer)


@pytest.mark.full
def test_a_model_that_also_takes_images_trains_through_its_processor(own, tokenizer, tmp_path):
    import transformers
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_vl_chat_template as template

    tokenizer.chat_template = None
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = {"model_type": "llama", "vocab_size": len(tokenizer), **sizes}
    config = transformers.LlavaConfig(text_config=text, vision_config=sizes, image_token_index=3)
    images = transformers.CLIPImageProcessorPil()
    trainer = GRPOTrainer(
        transformers.LlavaForConditionalGeneration(config),
        args=GRPOConfig(tmp_path, **SMALLEST),
        train_dataset=task_dataset("own", data=own),
        processing_class=transformers.LlavaProcessor(images, tokenizer, chat_template=template),
        **hooks_for(own, max_steps=2),
    )
    trainer.train()
    assert trainer.state.log_history[0]["completions/mean_length"] == 12


@pytest.mark.full
def test_an_episode_with_any_reply_cut_short_is_masked(make_trainer, own, tokenizer):
    cut, right = tokenizer.encode("SAMPLE t"), tokenizer.encode("ANSWER SELECT n FROM t<|im_end|>")
    turns = iter([[cut, tokenizer.encode("ANSWER SELECT oops<|im_end|>")], [right]])

    def generate(prompts):
        return [(ids, [-1.0] * len(ids)) for ids in next(turns)]

    trainer = make_trainer(hooks_for(own, generate=generate), mask_truncated_completions=True)
    masked, whole = tokens_in_the_loss(trainer)
    assert (masked, tokenizer.decode(whole)) == ([], "ANSWER SELECT oops<|im_end|>")


@pytest.mark.full
def test_a_sharded_model_is_refused_before_it_can_hang(make_trainer, own, monkeypatch):
    from trl.distributed import DistributedBackend

    trainer = make_trainer(hooks_for(own), ds3_gather_for_generation=False)
    for backend, cause in ("is_zero3", "ds3_gather_for_generation"), ("is_fsdp", "FSDP.*use_vllm"):
        monkeypatch.setattr(DistributedBackend, backend, True)
        with pytest.raises(UsageError, match=cause):
            play_one(trainer)


@pytest.mark.full
def test_both_hooks_at_once_are_refused(make_trainer, own, tokenizer):
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer.chat_template = qwen2_5_chat_template
    trainer = make_trainer(hooks_for(own) | {"environment_factory": partial(SQLToolEnv, data=own)})
    with pytest.raises(UsageError, match="one hook or the other"):
        trainer.train()


@pytest.mark.full
def test_an_environment_factory_step_trains_on_the_calls_and_not_their_results(
    make_trainer, own, tokenizer, tiny_model, monkeypatch, tmp_path
):
    import torch
    from trl.chat_template_utils import qwen2_5_chat_template

    def call(name, **arguments):
        body = json.dumps({"name": name, "arguments": arguments})
        return tokenizer.encode(f"<tool_call>\n{body}\n</tool_call><|im_end|>")

    look, right = call("sample", table="t"), call("answer", sql="SELECT n FROM t")
    wrong, bye = call("answer", sql="SELECT oops"), tokenizer.encode("Done.<|im_end|>")
    turns, shown = iter([[look, wrong], [right, bye], [bye]]), []

    def generate(input_ids, **_):
        """A random model never calls a tool, so its sampling alone is scripted."""
        shown.append(tokenizer.decode(input_ids[0]))
        replies = tokenizer.pad({"input_ids": next(turns)}, padding_side="right")["input_ids"]
        return torch.cat([input_ids, torch.tensor(replies)], dim=1)

    tokenizer.chat_template = qwen2_5_chat_template
    monkeypatch.setattr(tiny_model, "generate", generate)
    factory = partial(SQLToolEnv, data=own, record=tmp_path / "run.jsonl")
    hooks = {"environment_factory": factory, "reward_funcs": log_episodes}
    trainer = make_trainer(hooks, max_completion_length=256)

    assert tokens_in_the_loss(trainer) == sorted([look + right + bye, wrong + bye])
    assert trainer.state.log_history[0]["reward"] == 0.5
    log = trainer.state.log_history[0]
    assert [log[f"sql_env/{name}"] for name in ("accuracy", "errors", "steps")] == [0.5, 0.5, 1.5]
    assert [environment.correct for environment in trainer.environments] == [True, False]
    solved, failed = read_run(tmp_path / "run.jsonl").episodes.values()
    assert (solved.answer, failed.outcome) == ("SELECT n FROM t", "did_not_run")
    assert solved.prompt[0]["content"] in shown[0] and solved.trainer_step == 0
    assert {tool.__name__ for tool in trainer.tools} == {"describe", "sample", "query", "answer"}
    assert "What is it?" in shown[0] and "own/" not in shown[0]
    assert "(3 rows)" in shown[1].rpartition("<tool_response>")[2]
