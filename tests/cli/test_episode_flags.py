import json

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from sql_env import SQLEnvironment
from sql_env.agents.evaluation.baseline import main as inference
from sql_env.agents.runs.run_file import read_run
from sql_env.cli.main import app
from sql_env.options import EpisodeOptions, ResetOptions
from sql_env.vocabulary import BUILT_IN_STYLES

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
OWN = "base = 'tags'\nstrict = true\nsystem = 'Mine.'"


def called(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    message = {"content": None, "tool_calls": [{"id": "1", "function": function}]}
    return 200, json.dumps({"choices": [{"message": message}]}), {}


TAGS = ["<sql>SELECT 1</sql>", f"<think>So.</think><solution>{RIGHT}</solution>"]
SCRIPTS = {
    "commands": ["SAMPLE orders", f"ANSWER {RIGHT}"],
    "tags": TAGS,
    "tools": [called("sample", table="orders"), called("answer", sql=RIGHT)],
    "single_turn": [f"Count them:\n```sql\n{RIGHT}\n```"],
    "own.toml": TAGS,
}


@pytest.fixture(autouse=True)
def folder_with_a_style(tmp_path, monkeypatch, no_variables):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.toml").write_text(OWN)


def run(*words, input=None):
    return CliRunner().invoke(app, list(words), input=input, catch_exceptions=False)


def scripted(model_server, style):
    model_server.script(*SCRIPTS[style])
    model = ["--policy=endpoint", f"--base-url={model_server.url}", "--model=m"]
    return run("eval", *model, "--limit=1", "--format-penalty=1", "--json", f"--style={style}")


def test_every_command_that_plays_has_every_flag_with_resets_default():
    defaults = ResetOptions(mode="exam").model_dump(include=set(EpisodeOptions.model_fields))
    for name, mode in {"eval": "exam", "demos": None, "play": "practice", "mcp": "exam"}.items():
        flags = {flag.name: flag.default for flag in get_command(app).commands[name].params}
        assert {option: flags.get(option) for option in defaults} == defaults | {"mode": mode}


@pytest.mark.parametrize("style", SCRIPTS)
def test_a_scripted_model_earns_full_marks_in_each_style(model_server, tmp_path, style):
    result = scripted(model_server, style)
    assert (result.exit_code, json.loads(result.stdout)["mean_score"]) == (0, 1.0)
    assert read_run(tmp_path / "run.jsonl").config.options.style == style.removesuffix(".toml")
    assert ("tools" in model_server.requests[0]) == (style == "tools")


def test_an_endpoint_gets_each_call_and_its_result_under_one_id(model_server):
    scripted(model_server, "tools")
    *_, reply, result = model_server.requests[1]["messages"]
    [call] = reply["tool_calls"]
    assert call["function"] == {"name": "sample", "arguments": '{"table": "orders"}'}
    assert (reply["content"], result["role"], result["tool_call_id"]) == ("", "tool", call["id"])


def test_a_run_resumes_only_under_the_same_options_and_templates(tmp_path):
    flags = ["eval", "--limit=1", "--style=own.toml", "--decimals=2"]
    run(*flags)
    assert "0 of 1 episodes are left" in run(*flags).stderr
    assert "decimals was 2, not None" in run(*flags[:-1]).stderr
    run("report", "run.jsonl", "--out=report.html")
    assert "<li>style: own</li>" in (tmp_path / "report.html").read_text()
    (tmp_path / "own.toml").write_text(OWN.replace("Mine", "Edited"))
    assert "the style's templates have changed" in run(*flags).stderr


@pytest.mark.parametrize("command", [["eval"], ["demos", "--split=school"], ["play"], ["mcp"]])
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--style=tag", "Choose from"),
        ("--style=no.toml", "no style"),
        ("--step-penalty=nan", "step"),
    ],
)
def test_a_bad_flag_is_named_before_a_file_is_made(tmp_path, command, flag, message):
    result = run(*command, flag)
    assert (result.exit_code != 0, message in result.stderr) == (True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["own.toml"]


def test_the_heuristic_plays_alike_in_each_style_and_schema(tmp_path):
    def scores(*flags):
        run("eval", "--limit=4", "--force", "--format-penalty=1", *flags)
        return {key: e.score for key, e in read_run(tmp_path / "run.jsonl").episodes.items()}

    expected = scores()
    assert any(expected.values())
    assert scores("--style=tags", "--schema=ddl", "--example-values=2") == expected
    assert scores("--style=tools", "--example-values=2") == expected
    assert scores("--style=single_turn") == scores("--max-steps=1")


@pytest.mark.parametrize("style", BUILT_IN_STYLES)
def test_a_demonstration_replays_to_full_marks_in_its_style(tmp_path, style):
    run("demos", "--split=ecommerce", "--limit=1", f"--style={style}", "--schema=tables")
    demo, env = (
        json.loads((tmp_path / "demos.jsonl").read_text()),
        SQLEnvironment(return_tensors=None),
    )
    options = {"mode": "exam", "style": style, "schema": "tables", "format_penalty": 1}
    seen = env.reset(task_id=demo["task_id"], **options)
    assert (demo["messages"][:2], demo.get("tools")) == (seen.messages, seen.tools)
    for message in demo["messages"][2::2]:
        assert ("tool_calls" in message) == (style == "tools")
        seen = env.step(env.message_to_action(message))
    assert seen.final_score == 1.0


def test_the_game_plays_in_a_style():
    typed = f"sample orders\nanswer {RIGHT}\n/transcript\n"
    shown = run("play", "--task=1", "--style=own.toml", "--step-penalty=0.25", input=typed).stdout
    assert "Final score 0.75" in shown
    assert "<sample>orders</sample>" in shown


def test_the_baseline_script_takes_the_options_as_variables(server, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    variables = {"ENV_URL": server.url, "TASK_ID": "1", "SQL_ENV_STYLE": "tags"}
    numbers = {"SQL_ENV_STEP_PENALTY": "0.01", "SQL_ENV_DECIMALS": "2", "SQL_ENV_HINTS": "0"}
    for name, value in (variables | numbers).items():
        monkeypatch.setenv(name, value)
    assert inference() == 0
    results = json.loads((tmp_path / "results.json").read_text())
    read = {"step_penalty": 0.01, "decimals": 2, "hints": False}
    assert read.items() <= results["options"].items()
    assert results["episodes"][0]["steps"][0]["reply"].startswith("<sample>")
    monkeypatch.setenv("SQL_ENV_SCHEMA", "all")
    assert (inference(), "SQL_ENV_SCHEMA" in capsys.readouterr().err) == (2, True)
    monkeypatch.setenv("SQL_ENV_SCHEMA", "ddl")
    monkeypatch.setenv("SQL_ENV_DECIMALS", "99")
    assert (inference(), "SQL_ENV_DECIMALS" in capsys.readouterr().err) == (2, True)
