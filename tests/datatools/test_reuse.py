import json

import pytest
from typer.testing import CliRunner

from sql_env import rollout
from sql_env.cli.main import app
from sql_env.server.actions.reading import as_reply, with_tool_calls
from sql_env.server.actions.table import Command
from sql_env.vocabulary import BUILT_IN_STYLES

LOOK, PEEK = Command("sample", "t"), Command("query", "SELECT max(n) FROM t")
RIGHT, NEAR = Command("answer", "SELECT n FROM t"), Command("answer", "SELECT n FROM t LIMIT 2")
BROKEN = Command("answer", "SELECT oops")


@pytest.fixture(scope="module")
def own(make_tasks):
    script = "CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (3)"
    return make_tasks(script, *["SELECT n AS secret FROM t"] * 2)


@pytest.fixture
def play(own, tmp_path):
    """play(*replies) records an episode in `play.run`, and gives its whole conversation."""

    def play(*replies, task="own/0", style="commands", **options):
        replies = replies[-1:] if style == "single_turn" else replies
        texts = (each if isinstance(each, str) else as_reply(each, style) for each in replies)

        def generate(_):
            return [(ids := [*next(texts).encode(), 258], [0.0] * len(ids))]

        options = {"data": own, "record": play.run, "style": style, **options}
        played = rollout(generate, None, [task], **options)
        return with_tool_calls(played.observations[0].messages, json_text=False)[:-1]

    play.run = tmp_path / "run.jsonl"
    return play


@pytest.fixture
def demos(play, tmp_path):
    """demos(*flags) gives the lines that the command wrote, and keeps what else it `said`."""

    def demos(*flags):
        demos.out.unlink(missing_ok=True)
        words = ["demos", f"--run={play.run}", f"--out={demos.out}", *flags]
        demos.said = CliRunner().invoke(app, words).stderr
        lines = demos.out.read_text().splitlines() if demos.out.exists() else []
        return list(map(json.loads, lines))

    demos.out = tmp_path / "demos.jsonl"
    return demos


@pytest.mark.parametrize("style", BUILT_IN_STYLES)
def test_lines_hold_the_very_conversations_that_were_played(play, demos, style):
    play(LOOK, BROKEN, style=style)
    wrong = play(LOOK, NEAR, style=style)
    right = play(LOOK, "Hmm.", PEEK, RIGHT, style=style)
    [demo], [pair] = demos(), demos("--pairs")
    assert demo["messages"] == pair["prompt"] + pair["chosen"] == right
    assert pair["prompt"] + pair["rejected"] == wrong
    assert len(pair["rejected"]) == 1
    assert ("tools" in demo) == ("tools" in pair) == (style == "tools")
    assert "secret" not in json.dumps([demo, pair])


def test_a_pair_shares_its_task_and_its_prompt(play, demos):
    play(RIGHT)
    play(NEAR, task="own/1")
    play(NEAR, schema="tables")
    assert demos("--pairs") == [] and "both a right and a wrong" in demos.said


def test_repeats_and_episodes_that_never_answered_are_left_out(play, demos):
    for _ in range(2):
        play(RIGHT)
    play(Command("query", RIGHT.argument), max_steps=1, unanswered="last_query")
    assert len(demos()) == 1
    assert demos.said == "Left out: 1 that repeat another, 1 that never answered\n"


def test_a_dialogue_must_have_answered_each_question(play, demos, every_kind):
    first, second = (f"SELECT {what} FROM pets WHERE age > 5" for what in ("name", "count(*)"))
    options = {"task": "vets/chat", "data": every_kind, "max_steps": 1, "unanswered": "last_query"}
    play(f"QUERY {first}", f"ANSWER {second}", **options)
    answered = play(f"ANSWER {first}", f"ANSWER {second}", **options)
    assert [demo["messages"] for demo in demos()] == [answered]
    assert demos.said == "Left out: 1 that never answered\n"


def test_the_filters_apply_and_flags_that_cannot_are_refused(play, demos, own):
    play(RIGHT)
    play(RIGHT, task="own/1")
    assert len(demos("--db-id=db", f"--data={own}", "--difficulty=easy")) == 2
    assert len(demos("--limit=1")) == 1
    for flag, cause in [
        ("--difficulty=hard", "no matching episode"),
        ("--split=other", "no episode of other. It has own"),
        ("--style=tags", "keep their own prompts"),
        (f"--out={play.run}", "is a source"),
    ]:
        assert demos(flag) == [] and cause in demos.said
    assert "needs --run" in CliRunner().invoke(app, ["demos", "--split=school", "--pairs"]).stderr


def test_an_evaluation_gives_its_tools_and_an_older_one_can_be_given_them(
    own, play, demos, model_server
):
    model_server.script(as_reply(RIGHT, "tools"))
    command = ["eval", f"--data={own}", "--split=own", f"--out={play.run}", "--style=tools"]
    command += ["--policy=endpoint", f"--base-url={model_server.url}", "--model=m"]
    CliRunner().invoke(app, command)
    expected = demos()
    assert expected[0]["messages"][-1]["tool_calls"] and expected[0]["tools"]
    play.run.write_text(play.run.read_text().replace('"tools":[', '"unknown":['))
    assert demos() == [] and "repeat the `sql-env eval` command" in demos.said
    CliRunner().invoke(app, command)
    assert demos() == expected


@pytest.mark.full
@pytest.mark.parametrize("style", BUILT_IN_STYLES)
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_takes_a_step_on_the_file_as_it_is(
    play, demos, tiny_model, tokenizer, tmp_path, method, style
):
    from copy import deepcopy

    import trl
    from datasets import Dataset
    from trl.chat_template_utils import qwen2_5_chat_template

    right = play(LOOK, RIGHT, style=style, system_prompt="Go.")
    play(LOOK, NEAR, style=style, system_prompt="Go.")
    [line] = demos(*["--pairs"] * (method == "DPO"))
    tokenizer.chat_template = qwen2_5_chat_template
    settings = {"use_cpu": True, "bf16": False, "max_steps": 1, "save_strategy": "no"}
    settings |= {"max_length": None, "learning_rate": 0.01, "report_to": "none"}
    given = {"train_dataset": Dataset.from_json(str(demos.out), cache_dir=str(tmp_path))}
    given |= {"model": tiny_model, "processing_class": tokenizer}
    if method == "SFT":
        config = trl.SFTConfig(tmp_path, assistant_only_loss=True, **settings)
        trainer = trl.SFTTrainer(args=config, **given)
    else:
        config = trl.DPOConfig(tmp_path, **settings)
        trainer = trl.DPOTrainer(args=config, ref_model=deepcopy(tiny_model), **given)

    [row] = trainer.train_dataset
    ids = row["input_ids"] if method == "SFT" else row["prompt_ids"] + row["chosen_ids"]
    expected = tokenizer.apply_chat_template(right, tools=line.get("tools"), tokenize=False)
    assert tokenizer.decode(ids) == expected
    before = tiny_model.lm_head.weight.clone()
    trainer.train()
    assert not tiny_model.lm_head.weight.equal(before)
