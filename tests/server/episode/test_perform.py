"""What a model is told when it slips, in every style and on every engine."""

import json

import pytest

from sql_env import SQLAction, SQLEnvClient, SQLEnvironment
from sql_env.server.actions.reading import as_reply
from sql_env.server.actions.table import Command

OLD_PETS = "SELECT name FROM pets WHERE age > 5"
DELETE = "DELETE FROM pets WHERE age > 5"
RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
SCORED = {"commands": "ANSWER", "tags": "<solution>", "tools": "`answer`"}
each_style = pytest.mark.parametrize("style", SCORED)


@pytest.fixture(scope="module")
def env(every_kind):
    return SQLEnvironment(data=every_kind, return_tensors=None)


def play(env, *replies, task_id="vets/fix", **options):
    """Play replies, of which a pair is written in the style's form. Give the last observation."""
    seen = env.reset(task_id=task_id, **{"mode": "exam", **options})
    for reply in replies:
        is_text = isinstance(reply, str)
        seen = env.step(
            reply if is_text else as_reply(Command(*reply), options.get("style", "commands"))
        )
    return seen


def said(seen):
    return seen.messages[-1]["content"]


@each_style
@pytest.mark.parametrize("words", ["You have 2 old pets.", "There are 2 rows in pets.", "2"])
def test_words_after_a_query_are_told_how_to_submit_it(env, style, words):
    seen = play(env, ("query", OLD_PETS), words, style=style, max_steps=3)
    advice = f"Only {SCORED[style]} is scored. To submit your last query"
    assert advice in seen.error.message and said(seen).count(advice) == 1
    assert seen.result_columns is None and "translator" not in seen.model_dump_json()
    assert env.step(as_reply(Command("answer", ""), style)).final_score == 1


@each_style
def test_words_before_any_query_are_told_that_only_an_answer_is_scored(env, style):
    text = said(play(env, "The columns of pets hold the answer.", style=style))
    assert f"Only {SCORED[style]} is scored." in text and "last query" not in text


@each_style
def test_an_exam_advises_an_agent_that_may_think_it_has_answered(env, style):
    query, other = ("query", OLD_PETS), ("query", "SELECT 1")
    assert "is scored" not in said(play(env, other, query, style=style))
    for replies in ([OLD_PETS], [query, query], [query, *[("sample", "pets")] * 2]):
        assert "To submit your last query" in said(play(env, *replies, style=style, max_steps=4))
    assert "is scored" not in said(play(env, other, other, style=style, mode="practice"))


def test_the_advice_is_the_same_for_a_right_query_and_a_wrong_one(env):
    right, wrong = (said(play(env, sql)) for sql in (OLD_PETS, f"{OLD_PETS} + 9"))
    assert right.splitlines()[-1] == wrong.splitlines()[-1]


@each_style
def test_an_empty_answer_submits_the_last_query_that_ran(env, style):
    steps = [("query", "SELECT 1"), ("query", OLD_PETS), ("query", "SELECT x"), ("sample", "pets")]
    seen = play(env, *steps, ("answer", ""), style=style, format_penalty=0.5)
    assert (seen.final_score, seen.stop_reason, seen.submitted_query) == (1, "answered", OLD_PETS)
    assert env.state.attempts[-1].query == OLD_PETS


@pytest.mark.parametrize("reply", ["ANSWER 2", "Answer: Tom and Max are old.", "ANSWER\nTom, Max"])
def test_an_answer_of_words_or_a_value_submits_it_too(env, reply):
    assert play(env, OLD_PETS, reply).correct


@pytest.mark.parametrize("form", ["{}\nANSWER", "```sql\n{}\n```\nANSWER", "ANSWER {}\nANSWER 2"])
def test_an_answer_below_some_sql_submits_that_sql(env, form):
    assert play(env, "SELECT 1", form.format(OLD_PETS)).correct


@pytest.mark.parametrize("sql", ["SELECT 2", "SELEC name FROM pets", "name FROM pets"])
def test_an_answer_with_sql_is_graded_as_it_stands_however_broken(env, sql):
    seen = play(env, OLD_PETS, f"ANSWER {sql}")
    assert (seen.correct, seen.done, seen.submitted_query) == (False, True, None)


@each_style
def test_an_empty_answer_with_nothing_to_submit_costs_only_a_step(env, style):
    seen = play(env, ("query", "SELECT x"), ("answer", ""), style=style)
    assert (seen.done, seen.correct, seen.error.kind) == (False, None, "no_action")
    assert "No query has run" in said(seen)


@pytest.mark.parametrize("words", ["ANSWER", "That is the SELECT for it.\nANSWER"])
def test_an_empty_answer_is_one_as_a_message_and_as_tokens(env, words):
    for before in ([], [OLD_PETS]):
        expected = play(env, *before, words, episode_id="e")
        assert expected.done is bool(before)
        play(env, *before, episode_id="e")
        assert env.step(env.message_to_action({"role": "assistant", "content": words})) == expected


def test_a_typed_answer_with_no_text_submits_the_last_query_or_else_scores_nothing(env):
    for before, score in ([OLD_PETS], 1), ([], 0):
        play(env, *before)
        assert env.step(SQLAction(action_type="answer")).final_score == score


def test_a_single_turn_has_nothing_to_submit(env):
    seen = play(env, "ANSWER", style="single_turn", unanswered="last_query")
    assert (seen.final_score, seen.error.kind) == (0, "no_action") and "ANSWER" not in said(seen)


def test_a_dialogues_question_cannot_submit_the_query_of_the_one_before(env):
    seen = play(env, OLD_PETS, "ANSWER", task_id="vets/chat")
    assert (seen.turn, seen.correct) == (1, True) and "Correct" not in said(seen)
    assert "No query has run" in said(env.step("ANSWER"))


def test_a_write_submits_its_last_write_and_not_a_later_look(env):
    assert play(env, DELETE, "SELECT * FROM pets", "ANSWER", task_id="vets/drop").correct
    assert not play(env, "SELECT * FROM pets", "ANSWER", task_id="vets/drop").done


def test_a_pasted_result_is_no_better_for_being_the_last_query(env):
    assert play(env, "VALUES ('Tom'), ('Max')", "ANSWER").miss == "hidden_data"


@each_style
@pytest.mark.parametrize(("task_id", "sql"), [("vets/fix", OLD_PETS), ("vets/drop", DELETE)])
def test_an_unanswered_exam_is_graded_on_its_last_query_only_if_asked(env, style, task_id, sql):
    replies, options = [("query", sql), "Done."], {"style": style, "max_steps": 2}
    plain = play(env, *replies, task_id=task_id, **options)
    seen = play(env, *replies, task_id=task_id, unanswered="last_query", **options)
    assert (plain.final_score, plain.correct) == (0, None)
    assert (seen.reward, seen.final_score, seen.correct, seen.submitted_query) == (1, 1, True, sql)
    assert (seen.stop_reason, seen.messages[:-1]) == ("max_steps", plain.messages[:-1])


def test_an_exam_that_runs_out_of_tokens_is_graded_on_its_last_query(env):
    room = len(play(env, OLD_PETS).tokens) + 5
    seen = play(env, OLD_PETS, "Well.", max_tokens=room, unanswered="last_query", step_penalty=0.25)
    assert (seen.stop_reason, seen.reward, seen.final_score) == ("max_tokens", 0.75, 0.75)


def test_each_unanswered_question_of_a_dialogue_is_graded_on_its_own_query(env):
    seen = play(env, OLD_PETS, task_id="vets/chat", max_steps=1, unanswered="last_query")
    assert (seen.reward, seen.turn) == (0.5, 1) and "Correct" not in said(seen)
    seen = env.step("DESCRIBE pets")
    assert (seen.final_score, seen.correct) == (0.5, None)


def test_a_wrong_answer_is_not_rescued_by_the_query_before_it(env):
    assert not play(env, OLD_PETS, "ANSWER SELECT x", unanswered="last_query").final_score


@each_style
def test_of_several_commands_the_agent_is_told_which_ran(env, style):
    commands = [Command("sample", "visits"), Command("query", OLD_PETS)]
    seen = play(env, "\n".join(as_reply(each, style) for each in commands), style=style)
    assert seen.result_columns == ["pet", "cost"] and "only one ran: SAMPLE visits" in said(seen)
    assert "only one" not in said(env.step(as_reply(commands[0], style)))


@pytest.mark.parametrize(
    ("reply", "ran"),
    [
        ("SAMPLE pets; SAMPLE visits", "SAMPLE pets"),
        ("DESCRIBE pets and DESCRIBE visits", "DESCRIBE pets"),
        ("QUERY SELECT 1\nANSWER", "QUERY SELECT 1"),
        ("1. SELECT id FROM pets;\n2. SELECT age FROM pets;", "QUERY SELECT id FROM pets;"),
        ("QUERY SELECT 1\nANSWER 1", "QUERY SELECT 1"),
        ("```sql\nSELECT 1\n```\nThen:\n```sql\nSELECT 2\n```", "QUERY SELECT 2"),
    ],
)
def test_commands_of_any_form_do_not_vanish_unsaid(env, reply, ran):
    assert f"only one ran: {ran}\n" in said(play(env, reply)) + "\n"


def test_a_message_with_several_calls_is_told_which_ran(env):
    play(env, style="tools")
    calls = [
        {"function": {"name": "sample", "arguments": {"table": t}}} for t in ("pets", "visits")
    ]
    action = env.message_to_action({"role": "assistant", "tool_calls": calls})
    assert "only one ran: SAMPLE pets" in said(env.step(action))


@pytest.mark.parametrize("style", ["commands", "tags"])
def test_a_copy_of_the_prompts_lines_is_told_that_one_ran_and_ends_nothing(env, style):
    lines = play(env, style=style).messages[0]["content"].splitlines()[1:5]
    assert "only one ran: DESCRIBE" in said(env.step("\n".join(lines)))
    for start in range(4):
        assert not play(env, OLD_PETS, lines[start], style=style).done
        assert not play(env, OLD_PETS, "\n".join(lines[start:]), style=style).done


@pytest.mark.parametrize("engine", ["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ("SELECT nme FROM pets", "The nearest name is pets.name."),
        ("SELECT p.ages FROM pets AS p", "The nearest name is p.age."),
        ("SELECT T1.cost FROM pets T1 JOIN visits AS T2 ON id = pet", "name is T2.cost."),
        ("SELECT nme FROM pets LEFT JOIN visits ON id = pet", "The nearest name is pets.name."),
        ("SELECT pet_name FROM pets", "The nearest name is pets.name."),
        ("SELECT cost FROM pets", "is visits.cost. Select from visits, or join it."),
        ("SELECT zebra FROM visits", "visits has: pet, cost."),
        ("SELECT * FROM pet", "The nearest name is pets."),
        ("SELECT * FROM owners", "The tables are: pets, visits."),
        ("UPDATE pets SET agee = 1", "The nearest name is pets.age."),
        ("INSERT INTO pets (nam) VALUES ('a')", "The nearest name is pets.name."),
        ("SELECT TOP 5 name FROM pets", "write it like this: ORDER BY x LIMIT 5"),
    ],
)
def test_an_engines_error_comes_with_a_mend(env, engine, sql, advice):
    seen = play(env, ("query", sql), task_id="vets/drop", engine=engine)
    assert seen.error.kind == "sql" and seen.error.message.endswith(advice)


@pytest.mark.full
def test_postgresql_is_told_about_quotes_and_its_way_with_dates(env):
    for sql, advice in [
        ('SELECT 1 FROM pets WHERE name = "Page"', "Text goes in single quotes."),
        ("SELECT YEAR(name) FROM pets", "EXTRACT(YEAR FROM CAST(d AS timestamp))"),
    ]:
        assert play(env, sql, engine="postgres").error.message.endswith(advice)


def test_a_name_that_an_alias_hides_is_not_advised(env):
    assert play(env, "SELECT pets.age FROM pets p").error.message.endswith("name is p.age.")


def test_an_error_with_no_mend_stays_as_the_engine_gave_it(env):
    assert play(env, "SELECT zebra").error.message == "no such column: zebra"


@pytest.mark.parametrize("style", [*SCORED, "single_turn"])
def test_hints_are_off_in_an_exam_unless_asked_for(env, style):
    hint = env.reset(task_id=1, mode="practice", style=style).hint
    for options, is_shown in [
        ({"mode": "exam"}, False),
        ({"mode": "exam", "hints": True}, True),
        ({"mode": "practice"}, True),
        ({"mode": "practice", "hints": False}, False),
    ]:
        seen = env.reset(task_id=1, style=style, **options)
        assert (hint in said(seen), seen.hint == hint) == (is_shown, is_shown)


@each_style
def test_search_is_offered_on_request_and_finds_a_value(env, style):
    for search in (False, True):
        seen = play(env, style=style, search=search)
        assert ("search" in json.dumps([seen.messages[0], seen.tools]).lower()) is search
    assert "pets.name holds 'Rex'\n(1 column)" in said(
        env.step(as_reply(Command("search", "rex"), style))
    )


def test_a_style_of_your_own_keeps_its_words_and_inherits_the_advice(tmp_path):
    (tmp_path / "own.toml").write_text("not_sql = 'Pas du SQL.'\nsubmit_last = ''")
    env = SQLEnvironment(styles=tmp_path, return_tensors=None)
    error = play(env, "It is a long story.", task_id=1, style="own").error
    assert error.message.startswith("Pas du SQL. Only ANSWER is scored.")
    env.step(RIGHT)
    assert env.step("It is a long story.").error.message == "Pas du SQL."


def test_a_server_tells_the_same_over_a_socket_and_over_http(env, server, http):
    options = {"task_id": 1, "mode": "exam", "search": True, "unanswered": "last_query"}
    options |= {"max_steps": 4, "episode_id": "told", "view": "text"}
    for last in ("ANSWER", "SELECT YEAR(order_date) FROM orders"):
        replies = ["SEARCH electronics", RIGHT, "There are 423 rows.", last]
        here = play(env, *replies, **options)
        assert (here.final_score, here.submitted_query) == (1, RIGHT)
        with SQLEnvClient(server.url, return_tensors=None).sync() as client:
            assert play(client, *replies, **options).observation == here
        http.post("/reset", json=options)
        for reply in replies:
            action = SQLAction(action_description=reply).model_dump()
            sent = http.post("/step", json={"action": action, "episode_id": "told"}).json()
        assert sent["observation"]["messages"] == here.messages
