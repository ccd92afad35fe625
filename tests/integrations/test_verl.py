"""verl's own config, data set and agent loop worker, in this process. Ray is never started."""

import asyncio
from pathlib import Path

import pytest

from sql_env.agents.runs.run_file import read_run
from sql_env.errors import UsageError
from sql_env.server.chat.endpoint import EndpointError

pytestmark = pytest.mark.trainers

EXAMPLE = Path(__file__).parents[2] / "examples" / "verl_agent_loop.yaml"


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Many of Ray's functions would start it, and it would then look beyond this machine."""
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was about to start"))


class Sampler:
    """Stands in for the client of verl's vLLM servers."""

    def __init__(self, reply_to, stop_reason="completed"):
        self.reply_to, self.stop_reason, self.sampled = reply_to, stop_reason, {}

    async def generate(self, request_id, *, prompt_ids, sampling_params, priority):
        from verl.workers.rollout.replica import TokenOutput

        ids = self.reply_to(prompt_ids)
        assert ids[-1] in sampling_params["stop_token_ids"]
        ids = ids[: sampling_params["max_tokens"]]
        turns = self.sampled.setdefault(request_id, [])
        turns.append(ids)
        return TokenOutput(
            token_ids=ids,
            log_probs=[-id_ / 4 for id_ in ids] if sampling_params["logprobs"] else None,
            stop_reason=self.stop_reason,
            extra_fields={"min_global_steps": len(turns), "max_global_steps": len(turns)},
        )


@pytest.fixture
def play(model_folder, numbers, export, tmp_path):
    """play(sampler, *overrides, flags=..., **settings) gives verl's batch of the exported rows."""
    from hydra import compose, initialize_config_module
    from omegaconf import OmegaConf
    from verl import DataProto
    from verl.experimental.agent_loop import AgentLoopWorker
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn

    def play(sampler, *overrides, flags=(), **settings):
        [loop] = OmegaConf.load(EXAMPLE)
        OmegaConf.save([{**loop, "data": [str(numbers)], **settings}], tmp_path / "loop.yaml")
        usual = [
            f"actor_rollout_ref.model.path={model_folder}",
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={tmp_path}/loop.yaml",
            "actor_rollout_ref.rollout.name=vllm",
            "data.max_prompt_length=1024",
            "data.filter_overlong_prompts=false",
        ]
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = compose("ppo_trainer", [*usual, *overrides])
        worker = AgentLoopWorker(config, sampler)
        rows = RLHFDataset(str(export(*flags)), worker.tokenizer, config.data)
        batch = DataProto.from_single_dict(collate_fn([rows[n] for n in range(len(rows))]))
        return asyncio.run(worker.generate_sequences(batch))

    return play


@pytest.mark.parametrize("style", ["commands", "tags", "tools", "single_turn"])
def test_a_scripted_policy_earns_full_marks_and_trains_on_its_own_tokens(
    play, script, replies, style, tmp_path
):
    sampler = Sampler(script(replies[style]))
    out = play(
        sampler,
        "actor_rollout_ref.rollout.calculate_log_probs=true",
        flags=["--style", style],
        record=str(tmp_path / "run.jsonl"),
    )
    batch, own = out.batch, out.batch["response_mask"] == 1
    assert (batch["rm_scores"] * own).sum(1).tolist() == [1, 1, 1]
    sampled = [id_ for turns in sampler.sampled.values() for ids in turns for id_ in ids]
    assert batch["responses"][own].tolist() == sampled
    assert (batch["rollout_log_probs"] == -batch["responses"] * own / 4).all()
    fields = out.non_tensor_batch
    assert fields["acc"].tolist() == [1, 1, 1]
    assert fields["steps"].tolist() == [len(replies[style])] * 3
    episodes = read_run(tmp_path / "run.jsonl").episodes.values()
    assert [[step.reply for step in each.steps] for each in episodes] == [replies[style]] * 3
    assert (fields["min_global_steps"][0], fields["max_global_steps"][0]) == (
        1,
        len(replies[style]),
    )
    seen = sampler.reply_to.decode(batch["responses"][0])
    assert ("731" in seen) == (style != "single_turn")


@pytest.mark.parametrize("length", [4, 40, 70])
def test_an_episode_ends_within_the_response_length(play, script, replies, length):
    sampler = Sampler(script(replies["commands"]))
    batch = play(sampler, f"data.max_response_length={length}").batch
    sampled = [id_ for turns in sampler.sampled.values() for ids in turns for id_ in ids]
    assert batch["responses"].shape == (3, length)
    assert batch["responses"][batch["response_mask"] == 1].tolist() == sampled
    assert not batch["rm_scores"].any()


def test_verls_settings_and_the_loops_are_obeyed(play, script, replies):
    sampler = Sampler(script(replies["commands"]))
    overrides = [
        "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=1",
        "+data.apply_chat_template_kwargs.enable_thinking=false",
    ]
    batch = play(sampler, *overrides, max_new_tokens=7).batch
    assert [list(map(len, turns)) for turns in sampler.sampled.values()] == [[7]] * 3
    assert sampler.reply_to.decode(batch["prompts"][0]).endswith("<think></think>")


def test_a_dialogue_fits_in_verls_turns_and_is_correct_only_as_a_whole(play, script, dialogue):
    sampler = Sampler(script(["SAMPLE t", "ANSWER SELECT n FROM t"]))
    limit = "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=3"
    out = play(sampler, limit, data=[str(dialogue)])
    assert out.batch["rm_scores"].sum(1).tolist() == [0.5] * 3
    assert out.non_tensor_batch["acc"].tolist() == [0] * 3


def test_what_cannot_be_played_is_refused_and_never_scored(play, script, replies):
    reply_to = script(replies["commands"])
    with pytest.raises(UsageError, match="max_prompt_length"):
        play(Sampler(reply_to), "data.max_prompt_length=16")
    with pytest.raises(UsageError, match="max_step"):
        play(Sampler(reply_to), max_step=3, flags=["--force"])
    for stop_reason in ("aborted", "abort"):
        with pytest.raises(EndpointError, match="broke off"):
            play(Sampler(reply_to, stop_reason), flags=["--force"])


def test_verl_loads_the_reward_function_as_the_docs_say(numbers, export):
    from hydra import compose, initialize_config_module
    from pyarrow.parquet import read_table
    from verl.trainer.ppo.reward import get_custom_reward_fn

    overrides = [
        "reward.custom_reward_function.path=pkg://sql_env.integrations.rewards",
        f"+reward.custom_reward_function.reward_kwargs.data={numbers}",
    ]
    with initialize_config_module("verl.trainer.config", version_base=None):
        score = get_custom_reward_fn(compose("ppo_trainer", overrides))
    row = read_table(export()).to_pylist()[0]
    given = {name: row[name] for name in ("data_source", "extra_info")}
    given["ground_truth"] = row["reward_model"]["ground_truth"]
    scores = [score(solution_str=f"SELECT {n} FROM t", **given)["score"] for n in ("n", "oops")]
    assert scores == [1, 0]
