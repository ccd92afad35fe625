"""The cookbook's own rollouts, with a scripted policy. No client of the paid service is made."""

import asyncio
import pickle

import pytest

from sql_env.agents.runs.run_file import read_run
from sql_env.errors import UsageError

pytestmark = pytest.mark.trainers


@pytest.fixture
def build(model_folder, numbers):
    from sql_env.integrations.tinker import SQLDatasetBuilder

    def build(options=None, **fields):
        options = options or {}
        options = options if "url" in options else {"data": numbers, **options}
        usual = {"model_name": str(model_folder), "split": "own", "group_size": 2}
        return asyncio.run(SQLDatasetBuilder(options=options, **usual | fields)())

    return build


def play(dataset, reply_to):
    from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
    from tinker_cookbook.rl.rollouts import do_group_rollout

    class Scripted(TokenCompleter):
        async def __call__(self, model_input, stop, **_):
            ids = reply_to(model_input.to_ints())
            assert ids[-1] in stop
            return TokensWithLogprobs(ids, [-1.0] * len(ids))

    group = pickle.loads(pickle.dumps(dataset.get_batch(0)[0]))
    return asyncio.run(do_group_rollout(group, Scripted()))


@pytest.mark.parametrize("style", ["commands", "tags", "tools", "single_turn"])
def test_a_scripted_policy_earns_full_marks_and_trains_on_its_own_tokens(
    build, script, replies, style
):
    from tinker_cookbook.rl.data_processing import trajectory_to_data

    group = play(build({"style": style})[0], script(replies[style]))
    assert group.get_total_rewards() == [1, 1]
    episode = group.trajectories_G[0]
    assert (episode.stop_reason, len(episode.transitions)) == ("completed", len(replies[style]))
    [datum] = trajectory_to_data(episode, 1.0)  # Only one, since the transcript only grows.
    targets, mask = (datum.loss_fn_inputs[name].tolist() for name in ("target_tokens", "mask"))
    sampled = [id_ for step in episode.transitions for id_ in step.ac.tokens]
    assert [id_ for id_, own in zip(targets, mask, strict=True) if own] == sampled


@pytest.mark.parametrize(("first", "reward"), [("max(n)", 1), ("oops", 0.5)])
def test_a_dialogue_is_correct_only_as_a_whole(build, script, dialogue, first, reward):
    answers = [f"ANSWER SELECT {columns} FROM t" for columns in (first, "n")]
    group = play(build({"data": dialogue})[0], script(answers))
    assert group.get_total_rewards() == [reward] * 2
    assert group.trajectories_G[0].transitions[-1].metrics["correct"] == (reward == 1)


def test_episodes_of_training_are_logged_and_recorded_and_tests_are_not(build, script, tmp_path):
    from tinker_cookbook.rl.metric_util import compute_trajectory_metrics

    train, test = build(record=str(tmp_path / "run.jsonl"), test_split="own")
    reply_to = script(["QUERY SELECT oops", "ANSWER SELECT 1"])
    group, _ = play(train, reply_to), play(test, reply_to)
    logged = compute_trajectory_metrics([group], [["sql_env"]])
    names = "correct", "steps", "errors", "miss/row_count"
    assert [logged[f"env/all/{name}"] for name in names] == [0, 2, 1, 1]
    episodes = read_run(tmp_path / "run.jsonl").episodes.values()
    assert [(episode.miss, episode.trainer_step) for episode in episodes] == [("row_count", 0)] * 2


def test_batches_hold_each_sound_task_once_in_the_seeds_order(build):
    def batches(dataset):
        return [[group.task_id for group in dataset.get_batch(n)] for n in range(len(dataset))]

    train, test = build(batch_size=2, test_split="own")
    assert batches(test) == [["own/0", "own/1"], ["own/2"]]
    assert batches(train) == batches(build(batch_size=2)[0]) != batches(test)
    assert sorted(id_ for batch in batches(train) for id_ in batch) == ["own/0", "own/1", "own/2"]
    assert [len(asyncio.run(d.get_batch(0)[0].make_envs())) for d in (train, test)] == [2, 1]


@pytest.mark.parametrize(
    ("options", "reason"), [({"max_steps": 1}, "max_turns"), ({"max_tokens": 5}, "max_tokens")]
)
def test_a_limit_is_reported_in_the_cookbooks_words(build, script, replies, options, reason):
    group = play(build(options)[0], script(replies["commands"]))
    assert (group.get_total_rewards(), group.trajectories_G[0].stop_reason) == ([0, 0], reason)


def test_template_variables_reach_the_prompt(build, script, replies):
    reply_to = script(replies["commands"])
    group = play(build(chat_template_kwargs={"enable_thinking": False})[0], reply_to)
    prompt = group.trajectories_G[0].transitions[0].ob.to_ints()
    assert reply_to.decode(prompt).endswith("<think></think>")


def test_a_servers_key_stays_out_of_the_logged_config(
    build, script, replies, numbers, model_folder, start_server, monkeypatch
):
    variables = {"SQL_ENV_DATA": numbers, "SQL_ENV_TOKENIZER": model_folder}
    server = start_server(SQL_ENV_API_KEY="key", **variables)
    with pytest.raises(UsageError, match="SQL_ENV_API_KEY"):
        build({"url": server.url, "api_key": "key"})
    monkeypatch.setenv("SQL_ENV_API_KEY", "key")
    group = play(build({"url": server.url})[0], script(replies["commands"]))
    assert group.get_total_rewards() == [1, 1]


def test_the_example_of_the_docs_builds_a_data_set(example, model_folder, numbers, monkeypatch):
    monkeypatch.setenv("SQL_ENV_DATA", str(numbers))
    code = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder))
    exec(code.replace("ecommerce", "own"), names := {})
    train, test = asyncio.run(names["builder"]())
    assert (len(train), test) == (1, None)
