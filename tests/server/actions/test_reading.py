import json
import random
import subprocess
import sys

import pytest

from sql_env.server.actions.names import asks_for_all, find_table, nearest_column, nearest_table
from sql_env.server.actions.reading import as_reply, parse_reply, typed_command
from sql_env.server.actions.table import Command
from sql_env.server.engines.schema import Column, Table

SQL = "SELECT count(*) FROM t"
TABLES = ["Students", "Courses", "Student_Course_Registrations", "People", "Addresses", "city"]

QUERIES = [
    "{}",
    "  {}\n",
    "QUERY {}",
    "query: {}",
    "QUERY\n{}",
    "QUERY `{}`",
    "`QUERY {}`",
    "**QUERY** {}",
    "**QUERY:** {}",
    "**Query**: {}",
    "**QUERY {}**",
    "1. QUERY {}",
    "Action: QUERY {}",
    "Let's count them. QUERY {}",
    "I'll count the table's rows.\r\nQUERY {}\r\n",
    "I'll use a SELECT statement.\nQUERY {}",
    "I'll use a SELECT here. QUERY {}",
    "I used DESCRIBE earlier.\nQUERY {}",
    "Sample rows show that it's small.\nQUERY {}",
    "Select the rows that matter.\nQUERY {}",
    "QUERY {}\nThis counts the rows.",
    "QUERY {}\n\nCounting every row gives the total.",
    "QUERY {}\n\n**Explanation:** it counts.",
    "QUERY {}\nANSWER SELECT 2",
    "QUERY {}\nDESCRIBE t",
    "QUERY {}\nObservation: 3",
    "QUERY {}<|im_end|>",
    "QUERY\n```sql\n{}\n```",
    "```sql\n{}\n```",
    "```SQLite\r\n{}\r\n```",
    "```\n{}\n```",
    "```sql {}```",
    "```{}```",
    "````sql\n{}\n````",
    "```sql\n{}",
    "```\nQUERY {}\n```",
    "Here's the answer:\n```sql\n{}\n```\nIt's simple.",
    "A draft:\n```sql\nSELECT 0\n```\nBetter:\n```sql\n{}\n```",
    "```sql\n{}\n```\nwhich gives\n```\n3\n```",
    "<sql>{}</sql>",
    "<SQL>\n{}\n</SQL>",
    "<sql>{}",
    "I'll put it in <sql> tags: <sql>{}</sql>",
    "<sql>\n```sql\n{}\n```\n</sql>",
    "Try `{}` first.",
    "Here it is:\n{}",
    "<think>ANSWER SELECT 2</think>{}",
    "<think>\n```sql\nDROP TABLE t\n</think>\n\nQUERY {}",
    "ANSWER SELECT 2 is what I'd say\n</think>\nQUERY {}",
    "QUERY {}\n<think>ANSWER SELECT 2",
    "[THINK]ANSWER SELECT 2[/THINK]QUERY {}",
    "<|channel|>analysis<|message|>ANSWER SELECT 2<|end|><|channel|>final<|message|>QUERY {}",
    "<tool_call>\n<function=query>\n<parameter=sql>\n{}\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>query\n<arg_key>sql</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>",
]
ANSWERS = [
    "ANSWER {}",
    "ANSWER: {}",
    "answer {}",
    "Final answer: {}",
    "**Final Answer:**\n```sql\n{}\n```",
    "### Answer\n\n```sql\n{}\n```",
    "ANSWER: this should do it.\n```sql\n{}\n```",
    "ANSWER <sql>{}</sql>",
    "That's it, so ANSWER {}",
    "```sql\nSELECT 0\n```\nANSWER {}",
    "```sql\nANSWER {}\n```",
    "<solution>{}</solution>",
    "<answer>\n```sql\n{}\n```\n</answer>",
    "<answer><sql>{}</sql></answer>",
    "<think>QUERY SELECT 2</think>\n<solution>{}",
]
STATEMENTS = [
    SQL,
    "select name\nfrom t\n\nwhere n > 1\n\norder by n",
    "WITH x AS (\n  SELECT 1\n)\nSELECT * FROM x",
    "SELECT rows FROM example",
    "SELECT q,\nanswer,\nsample\nFROM\nQuery",
    "SELECT\nName as n,\nNote as m\nFROM t",
    "SELECT 'a--b', 'it''s; ok' FROM t",
    "SELECT '<solution>SELECT 2</solution>', \"</sql>\", '<think>' FROM t",
    "SELECT '```sql', '\nANSWER SELECT 2\n\nThis is text' FROM t",
    "SELECT a -- it's ANSWER\nFROM t /* ``` ' */ WHERE b",
    "SELECT 1 FROM t; DROP TABLE t",
]


@pytest.mark.parametrize(
    ("form", "action_type"), [(f, "query") for f in QUERIES] + [(f, "answer") for f in ANSWERS]
)
def test_sql_comes_out_of_every_form_as_it_was_written(form, action_type):
    for sql in STATEMENTS:
        if "`{}" in form and "`" in sql and "```" not in form:
            continue  # A code span cannot hold a backtick.
        assert parse_reply(form.format(sql)) == Command(action_type, sql), sql


@pytest.mark.parametrize(
    "sql",
    [
        "-- note\nSELECT 'a--b';",
        "/* sample the columns */ select 1",
        "-- " + "long " * 1000 + "\nSELECT 1",
        "SELECT '</think>', x FROM t",
        "SELECT `a b`, [it's] FROM t",
        "(SELECT 1)",
        "VALUES (1), (2)",
        "EXPLAIN QUERY PLAN SELECT 1",
        "PRAGMA table_info(t)",
        "pragma hard_heap_limit=1000",
        "delete from example",
        "with x as (select 1) delete from t",
        "insert into sample values (1)",
        "INSERT INTO ANSWER SELECT 1",
        "update t set rows = 1",
        "drop table example",
        "attach 'x.db' as x",
        "vacuum",
        "VACUUM INTO 'x.db'",
        "SELECT 1; SELECT 2;",
        "SELEC name FROM t",
    ],
    ids=lambda sql: sql[:40],
)
def test_any_statement_is_sql_whether_bare_after_a_verb_or_typed(sql):
    assert parse_reply(sql) == Command("query", sql)
    assert parse_reply(as_reply(Command("answer", sql), "commands")) == Command("answer", sql)
    assert typed_command("query", sql) == Command("query", sql)


def test_prose_after_a_semicolon_is_left_out():
    assert parse_reply("QUERY SELECT 1; then I'll see.") == Command("query", "SELECT 1;")


def test_sql_ends_with_the_sentence_that_holds_it():
    assert parse_reply(f"The query is {SQL}.") == Command("query", SQL)


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("DESCRIBE t", Command("describe", "t")),
        ("DESCRIBE", Command("describe", "")),
        ("DESCRIBE\nt", Command("describe", "t")),
        ("<sql>SELECT 1 -- one</sql> Done.", Command("query", "SELECT 1 -- one")),
        ("describe t;", Command("describe", "t")),
        ("DESCRIBE `order items`", Command("describe", "`order items`")),
        ("**SAMPLE** t", Command("sample", "t")),
        ("**SAMPLE t**", Command("sample", "t")),
        ("SAMPLE: t", Command("sample", "t")),
        ("First I'll run `DESCRIBE t` to look.", Command("describe", "t")),
        ("Let me look. SAMPLE t.", Command("sample", "t")),
        ("```sql\nDESCRIBE t;\n```", Command("describe", "t")),
        ("SAMPLE t\nANSWER SELECT 1", Command("sample", "t")),
        ("SAMPLE t LIMIT 3\nANSWER SELECT 1", Command("sample", "t LIMIT 3", plain=True)),
        ('describe(table="t")', Command("describe", "t")),
        ('answer("SELECT max(n) FROM t")', Command("answer", "SELECT max(n) FROM t")),
        ("QUERY find the oldest student", Command("query", "find the oldest student", plain=True)),
        ("query(sql='SELECT 1 < 2')", Command("query", "SELECT 1 < 2")),
        ("ANSWER 42", Command("answer", "42")),
    ],
)
def test_a_verb_takes_its_argument(reply, command):
    assert parse_reply(reply) == command


@pytest.mark.parametrize(
    "wrapper", ["{}", "<tool_call>\n{}\n</tool_call>", "So:\n```json\n{}\n```"]
)
@pytest.mark.parametrize(
    ("call", "command"),
    [
        ({"name": "query", "arguments": {"sql": "SELECT '\"}'"}}, Command("query", "SELECT '\"}'")),
        ({"name": "answer", "parameters": {"query": SQL}}, Command("answer", SQL)),
        ({"name": "describe", "arguments": {}}, Command("describe", "")),
        ({"name": "sample_rows", "arguments": {"n": 3, "table": "t"}}, Command("sample", "t")),
        ({"name": "run_sql", "arguments": {"sql": f"```sql\n{SQL}\n```"}}, Command("query", SQL)),
        ({"action_type": "answer", "action_description": SQL}, Command("answer", SQL)),
        ({"action": SQL}, Command("query", SQL)),
        ({"thought": "ANSWER SELECT 2", "sql": SQL}, Command("query", SQL)),
        (
            {"tool_calls": [{"function": {"name": "answer", "arguments": f'{{"sql": "{SQL}"}}'}}]},
            Command("answer", SQL),
        ),
    ],
)
def test_a_json_tool_call_is_read(wrapper, call, command):
    assert parse_reply(wrapper.format(json.dumps(call))) == command


@pytest.mark.parametrize(
    "reply",
    [
        "",
        " \n",
        "...",
        "QUERY",
        "```sql\n```",
        "<sql></sql>",
        "ANSWER\n```sql\n",
        "<think>ANSWER SELECT 1</think>",
        "<think>ANSWER SELECT 1",
        '<tool_call>{"name": "answer", "arguments": {"sql": "SELECT a FROM t',
        '<tool_call>{"name": "browse", "arguments": {}}</tool_call>',
        '{"name": "query", "arguments": {"sql": "SELECT \'\\ud800\'"}}',
        "<tool_call>" + '{"a":' * 5000,
    ],
    ids=lambda reply: reply[:40],
)
def test_a_reply_without_an_action_gives_none(reply):
    assert parse_reply(reply) is None


@pytest.mark.parametrize(
    "reply",
    [
        *("ANSWER", "ANSWER:", "answer", "**ANSWER**", "`ANSWER`.", '"ANSWER"', "ANSWER\n\n"),
        *("There are 6 rows.\nANSWER", "That is right. ANSWER", "<think>So.</think>ANSWER"),
        *("<solution></solution>", "Done.\n<solution>\n</solution>", "<solution>", "answer()"),
        '<tool_call>{"name": "answer", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "answer", "arguments": {"sql": ""}}</tool_call>',
    ],
)
def test_an_answer_may_have_no_sql(reply):
    assert parse_reply(reply) == Command("answer", "")


@pytest.mark.parametrize(
    "reply",
    [
        "I do not know the answer",
        "I should not yet use ANSWER",
        "Here is my final answer:",
        "Put your final query in <solution></solution>.",
        "ANSWER <sql> submits your final query and ends the episode.",
        "<solution>SQL</solution> submits your final query and ends the episode.",
    ],
)
def test_a_mention_of_an_answer_is_none(reply):
    command = parse_reply(reply)
    assert command is None or command.type != "answer"


def test_a_reply_stuck_in_a_loop_still_runs_its_first_command_and_never_its_reasoning():
    loop = "ANSWER SELECT 1\n" * 500
    assert parse_reply(loop) == Command("answer", "SELECT 1")
    assert parse_reply(f"{loop}</think>SAMPLE t") == Command("sample", "t")


def test_a_prefilled_think_block_must_be_closed_before_anything_runs():
    for draft in ("Maybe:\nANSWER SELECT 1", "ANSWER SELECT 1\nbut wait"):
        assert parse_reply(draft, thinking=True) is None
    assert parse_reply("ANSWER SELECT 1", thinking=True) == Command("answer", "SELECT 1")
    reply = "select 'x\nANSWER SELECT 1</think>QUERY SELECT '</think>'"
    assert parse_reply(reply, thinking=True) == Command("query", "SELECT '</think>'")


@pytest.mark.parametrize(
    ("text", "action_type", "table"),
    [
        ("describe the students table", "describe", "Students"),
        ("describe the Student table", "describe", "Students"),
        ("what columns does Course have", "describe", "Courses"),
        ("show me the schema", "describe", None),
        ("SHOW TABLES", "describe", None),
        ("show me sample rows from students", "sample", "Students"),
        ("give me example data", "sample", None),
        ("how many rows are in Courses", "sample", "Courses"),
        ("I'd like to see a few rows of city.", "sample", "city"),
        ("I am not sure of the names. Let me check the columns of city.", "describe", "city"),
        ("To answer this, I need the schema", "describe", None),
        ("Could you please list the tables?", "describe", None),
        ("Show me some rows of the city table", "sample", "city"),
        ("Which columns are in the Courses table?", "describe", "Courses"),
        ("Sample the city table", "sample", "city"),
        ("columns of city", "describe", "city"),
        ("<think>the schema?</think>some rows of city, please", "sample", "city"),
    ],
)
def test_plain_language_about_a_table_falls_to_keywords(text, action_type, table):
    command = parse_reply(text)
    assert (command.type, command.plain) == (action_type, True)
    assert find_table(command.argument, TABLES) == table
    assert asks_for_all(command.argument) == (table is None)


@pytest.mark.parametrize(
    "text",
    [
        "find all students enrolled in CS101",
        "what is the average score",
        "select the students who passed",
        "select all students enrolled in CS101",
        "list names from students where the score is > 3",
        "delete the oldest course",
        "Answer the question about scores",
        "students older than 20",
        "有多少学生",
        "The query returns 6 rows.",
        "There are 3 rows in the city table",
        "The city table has the columns id and name.",
        "This counts the rows of city, for example.",
        "Here are the rows from city",
        "We need to count the rows in city.",
        "Show the number of rows where the name is long",
        "What this shows is that city has 5 rows.",
        "Let me know if you need more rows.",
        "I see 6 rows in city.",
        "No rows were returned.",
        "Use the SELECT statement to retrieve the names from the city table.",
        "Sample rows are shown above.",
        "I used DESCRIBE to see the columns.",
    ],
)
def test_any_other_plain_language_is_a_plain_query(text):
    assert parse_reply(text) == typed_command("query", text) == Command("query", text, plain=True)


@pytest.mark.parametrize(
    "sql",
    ["select count(*) from students", "select name form t", "name FROM t", " SELECT 1; hi\n", ""],
)
def test_typed_sql_is_untouched_even_when_it_is_broken(sql):
    assert typed_command("answer", sql) == Command("answer", sql)


@pytest.mark.parametrize("form", ["```sql\n{}\n```", "```{}```", "```sql\n{}", "```\n{}\n```\nOK?"])
def test_a_fence_around_typed_sql_is_taken_off(form):
    for sql in ("SELECT\n'```' FROM t", SQL):
        assert typed_command("query", form.format(sql)) == Command("query", sql)


def test_a_typed_action_reads_as_a_model_would_write_it():
    assert as_reply(Command("query", "SELECT 1"), "commands") == "QUERY SELECT 1"
    assert as_reply(Command("describe", ""), "commands") == "DESCRIBE"


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("STUDENTS", "Students"),
        ('"students";', "Students"),
        ("main.[Students]", "Students"),
        ("students LIMIT 5", "Students"),
        ("person", "People"),
        ("address", "Addresses"),
        ("cities", "city"),
        ("StudentCourseRegistration", "Student_Course_Registrations"),
        ("studentcourseregistration", "Student_Course_Registrations"),
        ("rows of the student course registration table", "Student_Course_Registrations"),
        ("show me students enrolled in CS101", "Students"),
        ("student_grades", None),
        ("StudentGrades", None),
        ("student grades", None),
        ("describe the student grades table", None),
        ("the graduate students table", None),
        ("the graduate students", None),
        ("stud", None),
        ("", None),
    ],
)
def test_a_table_is_found_by_its_own_name_only(text, table):
    assert find_table(text, TABLES) == table


def test_a_column_is_suggested_for_its_words_in_another_order():
    table = Table("visitor", (Column("age", "INT"), Column("Level_of_membership", "INT")))
    assert nearest_column("membership_level", [table]) == (table, table.columns[1])
    assert nearest_column("height", [table]) is None


def test_the_closest_spelling_wins_between_similar_tables():
    tables = ["students", "Student", "plane"]
    assert find_table("student", tables) == "Student"
    assert find_table("the students table", tables) == "students"
    assert find_table("plans", tables) is None


@pytest.mark.parametrize(
    "forms",
    ["campus campuses", "cookie cookies", "cache caches", "shelf shelves"],
)
def test_a_singular_and_its_plural_find_each_other(forms):
    one, many = forms.split()
    assert (find_table(one, [many]), find_table(many, [one])) == (many, one)


def test_a_table_named_like_a_request_is_found_only_when_meant():
    assert find_table("show me the schema", ["show"]) is None
    assert find_table("show me rows from show", ["show"]) == "show"
    assert find_table("the show table", ["show"]) == "show"


def test_an_unknown_name_gets_the_nearest_table_as_a_suggestion():
    assert nearest_table("describe the studnets table", TABLES) == "Students"
    assert nearest_table("registrations", TABLES) == "Student_Course_Registrations"
    assert nearest_table("xyz", TABLES) is None


def test_a_request_is_for_all_tables_only_if_it_names_none():
    assert all(map(asks_for_all, ["", "*", "all tables", "What's in the database?"]))
    assert not any(map(asks_for_all, ["foo", "describe the foo table"]))


@pytest.mark.full
def test_every_spider_gold_survives_every_way_of_sending_it(spider):
    for file in ("dev.json", "train_spider.json", "train_others.json"):
        for sql in {task["query"].strip() for task in json.loads((spider / file).read_text())}:
            assert typed_command("query", sql) == Command("query", sql)
            for form in ("{}", "QUERY {}", "```sql\n{}\n```"):
                assert parse_reply(form.format(sql)) == Command("query", sql)


@pytest.mark.parametrize("tries", [500, pytest.param(4000, marks=pytest.mark.full)])
def test_fuzzed_replies_never_raise_and_never_yield_sql_that_was_not_written(tries):
    atoms = [
        *"'\"`;(){}[]*_:#\n\n\n  \r\t\0\ud800é\u017f\u0130",
        *("QUERY ", "ANSWER", "DESCRIBE ", "sample", "\u017fample", "descr\u0130be", "SELECT "),
        *("with x as (", " FROM t", "--", "/*", "*/", "```", "```sql\n", "**", "This is the"),
        *("<think>", "</think>", "<sql>", "</sql>", "<answer>", "</answer>", "<tool_call>"),
        *('{"name": "query", "arguments": ', '{"sql": "', "<\u017fql>"),
    ]
    rng = random.Random(0)
    for _ in range(tries):
        text = "".join(rng.choices(atoms, k=rng.randint(1, 14)))
        command = parse_reply(text, thinking=rng.random() < 0.1)
        if command and not command.plain and "think>" not in text:
            assert command.argument in text
        assert parse_reply(f"<think>{text.replace('</think>', '')}") is None
        assert typed_command("query", text).argument in text
        assert find_table(text, TABLES) in (*TABLES, None)
        assert nearest_table(text, TABLES) in (*TABLES, None)


def test_the_parser_imports_no_web_framework():
    code = "import sys, sql_env.server.actions.reading\n"
    code += "sys.exit({'fastapi', 'openenv'} & {*sys.modules} or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("words", ["The answer is", "the query is:", "Here is my final SQL:"])
def test_words_between_a_verb_and_its_sql_are_skipped(words):
    sql = "SELECT name FROM t"
    reply = f"ANSWER {words} {sql}"
    for command in (parse_reply(reply), typed_command("answer", reply)):
        assert (command.type, command.argument) == ("answer", sql)
