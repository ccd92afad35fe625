import json
import re
import tomllib
from pathlib import Path
from random import Random

import pytest

from sql_env import SQLAction, SQLEnvClient, SQLEnvironment
from sql_env.errors import DataError, UsageError
from sql_env.server.episode.styles import FIELDS
from sql_env.vocabulary import BUILT_IN_STYLES

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
WRONG = "SELECT count(*) FROM orders"
PAGE = (Path(__file__).parents[3] / "docs/episodes.md").read_text().partition("## Styles")[2]
[TERSE] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


IN_FORM = {
    "commands": ["DESCRIBE orders", f"QUERY {WRONG}", f"So:\nANSWER {RIGHT}"],
    "tags": ["<describe>orders</describe>", f"<sql>{WRONG}</sql>", f"So: <solution>{RIGHT}"],
    "tools": [call("describe"), call("query", sql=WRONG), "So:\n" + call("answer", sql=RIGHT)],
    "single_turn": [f"```sql\n{WRONG}\n```\nWith the filters:\n```sql\n{RIGHT}\n```"],
}


@pytest.fixture
def env():
    return SQLEnvironment(return_tensors=None)


def play(env, replies, **options):
    env.reset(**{"task_id": 1, "mode": "exam", **options})
    return [env.step(reply) for reply in replies]


def own_style(tmp_path, text, encoding="utf-8"):
    (tmp_path / "own.toml").write_bytes(text.encode(encoding))
    return SQLEnvironment(styles=tmp_path, return_tensors=None)


def test_the_default_style_says_what_it_always_has(env):
    [_, seen] = play(env, ["...", "SELECT 'a' AS n"], mode="practice", max_steps=3, hints=False)
    system, question, _, error, _, result = (message["content"] for message in seen.messages)
    assert system == (
        "You answer a question by writing SQL for a SQLite database. Reply with one action:\n"
        "DESCRIBE <table> shows its columns.\nSAMPLE <table> shows its first rows.\n"
        "QUERY <sql> runs a SELECT and shows the result.\n"
        "ANSWER <sql> submits your final query and ends the episode.\n"
        "Each query is scored, and a correct one ends the episode. Your query is also checked on "
        "other data, so a copied result will not pass."
    )
    assert question == (
        f"Tables:\n{seen.schema}\n\nQuestion: {seen.task_description}\nYou have 3 steps."
    )
    assert error == "Error: No action found. Reply with DESCRIBE, SAMPLE, QUERY or ANSWER."
    scores = r"Score: [\d.]+ \(columns [\d.]+, rows [\d.]+, values [\d.]+\)"
    assert re.fullmatch(rf"n\n'a'\n\(1 row\)\nNot correct\. {scores}\nOne step is left\.", result)
    assert seen.miss and seen.tools is None


@pytest.mark.parametrize("style", BUILT_IN_STYLES)
def test_replies_in_form_earn_full_marks_as_text_and_as_tokens_here_and_served(env, server, style):
    replies, options = IN_FORM[style], {"style": style, "format_penalty": 0.5, "episode_id": "e"}
    seen = play(env, replies, **options)
    assert (seen[-1].final_score, seen[-1].stop_reason) == (1.0, "answered")
    sampled = [SQLAction(tokens=[*reply.encode(), 258]) for reply in replies]
    as_tokens = play(env, sampled, **options)[-1]
    assert (as_tokens.tokens, as_tokens.messages) == (seen[-1].tokens, seen[-1].messages)
    with SQLEnvClient(server.url, return_tensors=None).sync() as client:
        assert [result.observation for result in play(client, replies, **options)] == seen


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        ("commands", f"<solution>{RIGHT}</solution>"),
        ("tags", f"ANSWER {RIGHT}"),
        ("tags", f"<answer>{RIGHT}</answer>"),
        ("tags", f"<solution>{RIGHT}</solution>\n<sql>{WRONG}</sql>"),
        ("tools", f"ANSWER {RIGHT}"),
        ("single_turn", RIGHT),
    ],
)
def test_a_reply_out_of_form_still_runs_and_pays_the_penalty(env, style, reply):
    [seen] = play(env, [reply], style=style, format_penalty=0.25)
    assert (seen.correct, seen.reward, seen.final_score) == (True, 0.75, 0.75)
    action = env.message_to_action({"role": "assistant", "content": reply})
    assert play(env, [action], style=style, format_penalty=0.25)[0].reward == 0.75


@pytest.mark.parametrize("style", BUILT_IN_STYLES)
def test_a_typed_action_is_written_in_the_styles_form(env, style):
    typed = SQLAction(action_type="answer", action_description=RIGHT)
    [seen] = play(env, [typed], style=style, format_penalty=1, episode_id="e")
    assert seen.reward == 1.0
    written = seen.messages[2]["content"]
    assert play(env, [written], style=style, format_penalty=1, episode_id="e") == [seen]


def test_tags_wrap_every_response_and_correct_the_form(env):
    seen = play(env, ["<sql>SELECT 1 AS n</sql>", "SELECT 1 AS n"], style="tags")
    good, corrected = (step.messages[-1]["content"] for step in seen)
    assert good == "<observation>\nn\n1\n(1 row)\n</observation>"
    assert "<solution></solution>.\n" in corrected and corrected.endswith("\n</observation>")


def test_a_call_is_answered_as_a_tool_and_anything_else_as_the_user(env):
    *_, seen = play(env, [call("sample", table="nope"), "Hello!", "SAMPLE orders"], style="tools")
    assert [message["role"] for message in seen.messages[3::2]] == ["tool", "user", "user"]
    names = [tool["function"]["name"] for tool in seen.tools]
    assert names == ["describe", "sample", "query", "answer"]
    text = bytes(token for token in seen.tokens if token < 256).decode()
    assert all(json.dumps(tool) in text for tool in seen.tools)


@pytest.mark.parametrize("style", ["commands", "tools"])
@pytest.mark.parametrize("content", [None, "QUERY SELECT 1 would be a guess."])
@pytest.mark.parametrize("arguments", [{"sql": RIGHT}, json.dumps({"sql": RIGHT})])
def test_a_message_with_tool_calls_is_the_action_that_it_calls(env, style, content, arguments):
    env.reset(task_id=1, style=style)
    calls = [{"id": "x", "function": {"name": "answer", "arguments": arguments}}]
    action = env.message_to_action({"role": "assistant", "content": content, "tool_calls": calls})
    assert (action.action_type, env.step(action).final_score) == ("answer", 1.0)


def test_a_single_turn_ends_after_one_reply_whatever_it_holds(env):
    assert env.reset(task_id=1, style="single_turn", max_steps=5).steps_left == 1
    seen = env.step("DESCRIBE orders")
    assert (seen.done, seen.final_score, seen.error.kind) == (True, 0.0, "no_action")


@pytest.mark.parametrize("seed", range(20))
def test_rewards_are_never_negative_and_sum_to_the_score_less_its_penalties(seed):
    random = Random(seed)
    replies = random.choices([f"QUERY {WRONG}", WRONG, "SAMPLE orders", ""], k=random.randrange(5))
    mode, form, step = random.choice(["practice", "exam"]), random.random(), random.random() / 4
    options = {"mode": mode, "format_penalty": form, "step_penalty": step}
    seen = play(SQLEnvironment(return_tensors=None), [*replies, f"ANSWER {RIGHT}"], **options)
    broken = sum(reply in (WRONG, "") for reply in replies)
    expected = max(0, 1 - form * broken - step * len(replies))
    assert seen[-1].final_score == pytest.approx(expected, abs=1e-6)
    assert sum(s.reward for s in seen) == pytest.approx(expected, abs=1e-6)
    assert all(0 <= s.reward <= 1 for s in seen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"style": "tag"}, "Choose from: commands, tags, tools, single_turn"),
        ({"style": "/etc/own.toml"}, "No style"),
        ({"step_penalty": -0.1}, "step_penalty"),
        ({"format_penalty": float("nan")}, "format_penalty"),
        ({"example_values": 21}, "example_values"),
        ({"example_values": 1, "schema": "tables"}, "needs a schema that shows columns"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_episode_as_it_was(env, options, message):
    env.reset(task_id=1)
    with pytest.raises(UsageError, match=message):
        env.reset(task_id=2, **options)
    assert env.step(RIGHT).correct


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_documented_style_plays_however_it_is_saved(tmp_path, encoding, newline):
    env = own_style(tmp_path, TERSE.replace("\n", newline), encoding)
    replies = [f"ANSWER {RIGHT}", "<sql>SELECT 0 AS n</sql>", f"<solution>{RIGHT}</solution>"]
    refused, wrong, right = play(env, replies, style="own", mode="practice")
    assert refused.messages[1]["content"] == f"{right.schema}\n\n{right.task_description}"
    assert (refused.error.kind, right.final_score) == ("no_action", 1.0)
    assert wrong.messages[-1]["content"] == (
        f"<result>n\n0\n(1 row)</result>\nWrong ({wrong.miss}).\nYou have 8 turns left."
    )


def test_braces_in_a_template_or_in_a_result_stay_text(tmp_path):
    env = own_style(tmp_path, """system = '{"sql": {"a": {max_steps}}} {{sql}} {engine.x} {}'""")
    [seen] = play(env, ["QUERY SELECT '{verdict}' AS n"], style="own")
    assert seen.messages[0]["content"] == '{"sql": {"a": 10}} {sql} {engine.x} {}'
    assert seen.messages[-1]["content"] == "n\n'{verdict}'\n(1 row)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("system = unquoted", "not TOML.*line 1"),
        ("sytem = 'x'", "'sytem' is no part of a style"),
        ("system = 3", "must be text"),
        ("base = 'xml'", "base must be one of"),
        ("strict = 'no'", "true or false"),
        ("question = '{question} {gold}'", "question has no field {gold}"),
        ("question = '{schema}'", "shows {question}"),
        ("observation = '{verdict}'", "does not show {result}"),
        (r'system = "Use \boxed"', "single quotes"),
        pytest.param("#" * 1_000_001, "too large", id="large"),
    ],
)
def test_a_bad_style_is_refused_with_its_file_and_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=rf"own\.toml.*{message}"):
        own_style(tmp_path, text)


def test_a_style_cannot_take_a_name_that_is_in_use(tmp_path):
    files = [tmp_path / name for name in ("tags.toml", "a.toml", "a.txt")]
    for file in files:
        file.write_text(TERSE)
    for paths, message in [(files[0], "built-in"), (files[1:], "one name"), ("nope", "no style")]:
        with pytest.raises(DataError, match=message):
            SQLEnvironment(styles=paths)


def test_a_new_environment_reads_an_edited_style_from_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("SQL_ENV_STYLES", str(tmp_path))
    for words in ("Old", "Newer"):
        (tmp_path / "own.toml").write_text(f"system = '{words}'")
        assert SQLEnvironment().reset(task_id=1, style="own").messages[0]["content"] == words


@pytest.mark.full
def test_a_server_offers_the_styles_of_its_flag(tmp_path, start_server):
    (tmp_path / "terse.toml").write_text(TERSE)
    url = start_server("--styles", str(tmp_path / "terse.toml")).url
    with SQLEnvClient(url, return_tensors=None).sync() as client:
        [result] = play(client, [f"<solution>{RIGHT}</solution>"], style="terse")
    assert result.observation.messages[-1]["content"].startswith("<result>")


def test_every_template_and_field_is_documented():
    assert tomllib.loads(TERSE)["strict"]
    for name, fields in FIELDS.items():
        [row] = re.findall(rf"^\|[^|]*`{name}`.*", PAGE, re.MULTILINE)
        assert re.findall(r"`(\w+)`", row.split("|")[3]) == list(fields)
