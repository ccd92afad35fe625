from dataclasses import make_dataclass

import pytest

from sql_env.agents.runs.run_file import read_run
from sql_env.errors import UsageError

pytestmark = pytest.mark.trainers


@pytest.fixture
def make(numbers):
    """make(row, ...) makes an environment as SkyRL's generator does."""
    import skyrl_gym

    from sql_env.integrations.skyrl import register

    def make(row, max_turns=5, env_config=None, **settings):
        register(**settings or {"data": numbers})
        try:
            extras = {**row, "max_turns": max_turns}
            return skyrl_gym.make(row["env_class"], env_config=env_config or {}, extras=extras)
        finally:
            skyrl_gym.envs.deregister("sql_env")

    return make


ROW = {"env_class": "sql_env", "task_id": "own/0"}


def above_zero(metrics):
    return {name: value for name, value in metrics.items() if value}


@pytest.mark.parametrize("style", ["commands", "tags", "single_turn"])
def test_a_scripted_policy_earns_full_marks_on_an_exported_row(make, export, replies, style):
    from pyarrow.parquet import read_table

    row = read_table(export("--style", style)).to_pylist()[0]
    with make(row, max_turns=10) as env:
        prompt, _ = env.init(row["prompt"])
        *looks, last = map(env.step, replies[style])
    assert prompt == row["prompt"] and "secret" not in str(prompt)
    assert (last["reward"], last["done"], last["observations"]) == (1, True, [])
    for look in looks:
        [message] = look["observations"]
        assert (look["reward"], look["done"], message["role"]) == (0, False, "user")
        assert "731" in message["content"]
        assert message["content"].startswith("<observation>") == (style == "tags")
    means = env.aggregate_metrics([env.get_metrics()])
    turns = len(replies[style])
    assert above_zero(means) == {"correct": 1, "score": 1, "equal_groups": 1} | dict.fromkeys(
        ["steps", "turns"], turns
    )


def test_the_generators_max_turns_ends_an_episode(make):
    with make(ROW, max_turns=2) as env:
        env.init([])
        assert [env.step("SAMPLE t")["done"] for _ in range(2)] == [False, True]
        expected = {"truncated": 1, "miss/no_answer": 1, "steps": 2, "turns": 2, "task_id": "own/0"}
        assert above_zero(env.get_metrics()) == expected


def test_a_batch_reports_the_share_of_tasks_whose_episodes_scored_alike(make):
    metrics = []
    for task, column in (0, "n"), (0, "oops"), (1, "n"), (1, "n"):
        with make(ROW | {"task_id": f"own/{task}"}) as env:
            env.init([])
            env.step(f"ANSWER SELECT {column} FROM t")
            metrics.append(env.get_metrics())
    means = env.aggregate_metrics(metrics)
    assert (means["correct"], means["miss/did_not_run"], means["equal_groups"]) == (0.75, 0.25, 0.5)


def test_each_episode_is_recorded_once_even_if_skyrl_cuts_it_short(make, numbers, tmp_path):
    for reply in "ANSWER SELECT n FROM t", "SAMPLE t":
        with make(ROW, data=numbers, record=str(tmp_path / "run.jsonl")) as env:
            env.init([])
            env.step(reply)
    run = read_run(tmp_path / "run.jsonl")
    endings = [(episode.outcome, episode.ending) for episode in run.episodes.values()]
    assert endings == [("correct", "answered"), ("no_answer", "unfinished")]
    assert run.config.options.max_steps == 5


@pytest.mark.parametrize("is_right", [False, True])
def test_a_dialogue_fits_in_max_turns_and_is_correct_only_as_a_whole(make, dialogue, is_right):
    first = "ANSWER SELECT max(n) FROM t" if is_right else "SAMPLE t"
    with make(ROW, max_turns=5, data=dialogue) as env:
        assert "You have 2 steps" in env.init([])[0][-1]["content"]
        steps = [env.step(reply) for reply in ("SAMPLE t", first, "ANSWER SELECT n FROM t")]
        assert "All?" in steps[1]["observations"][0]["content"]
        assert [step["reward"] for step in steps] == [0, is_right / 2, 0.5]
        assert env.get_metrics()["correct"] == is_right
    with pytest.raises(UsageError, match="asks 2 questions"):
        make(ROW, max_turns=1, data=dialogue).init([])


@pytest.mark.parametrize("typed", [False, True])
def test_skyrls_config_can_name_the_data_and_options(make, numbers, typed):
    from omegaconf import OmegaConf

    given = {"data": [str(numbers)], "mode": "practice"}
    config = make_dataclass("Config", given)(**given) if typed else OmegaConf.create(given)
    with make(ROW, env_config=config, mode="exam") as env:
        env.init([])
        assert env.step("QUERY SELECT n FROM t")["reward"] == 1


def test_it_plays_on_a_server(make, numbers, start_server):
    server = start_server(SQL_ENV_DATA=numbers, SQL_ENV_API_KEY="key")
    with make(ROW, url=server.url, api_key="key") as env:
        env.init([])
        assert env.step("ANSWER SELECT n FROM t")["reward"] == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"style": "tools"}, "cannot carry the tools style"),
        ({"max_tokens": 4096}, "max_input_length"),
        ({"max_step": 3}, "max_step"),
    ],
)
def test_what_skyrl_cannot_carry_is_refused(make, numbers, settings, cause):
    with pytest.raises(UsageError, match=cause):
        make(ROW, data=numbers, **settings).init([])


def test_the_example_of_the_docs_registers_an_environment_that_plays(example):
    import skyrl_gym

    exec(example, {})
    try:
        env = skyrl_gym.make("sql_env", env_config={}, extras={"task_id": "ecommerce/1"})
    finally:
        skyrl_gym.envs.deregister("sql_env")
    prompt, _ = env.init([])
    env.close()
    assert "<solution>" in prompt[0]["content"]
