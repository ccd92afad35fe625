"""Replies in the forms that models use. Those in this file are model-written."""

import json

import pytest

from sql_env import SQLAction, SQLEnvironment
from sql_env.server.actions.reading import final_query, final_turn, parse_reply, typed_command
from sql_env.server.actions.table import Command

SQL = "SELECT count(*) FROM orders WHERE status IN ('completed')"
DRAFT = "SELECT 0 FROM orders"


def filled(form, verb="answer"):
    # The bars of DeepSeek's tokens are full-width.
    form = form.replace("¦", "\uff5c").replace("VERB", verb).replace("DRAFT", DRAFT)
    return form.replace("@J", json.dumps({"sql": SQL})).replace("@", SQL)


CALLS = [
    "<¦tool▁calls▁begin¦><¦tool▁call▁begin¦>VERB<¦tool▁sep¦>@J<¦tool▁call▁end¦>",
    '<¦DSML¦invoke name="VERB">\n<¦DSML¦parameter name="sql" string="true">@</¦DSML¦parameter>',
    "<|tool_call_begin|>functions.VERB:0<|tool_call_argument_begin|>@J<|tool_call_end|>",
    '<function_calls>\n<invoke name="VERB">\n<parameter name="sql">@</parameter>\n</invoke>',
    '<|tool_call>call:VERB{sql:<|"|>@<|"|>}<tool_call|>',
    "<start_function_call>call:VERB{sql:<escape>@<escape>}<end_function_call>",
    '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "VERB", "parameters": @J}]<|END_ACTION|>',
    '<|tools_prefix|>[{"VERB": @J}]<|tools_suffix|>',
    '[TOOL_CALLS] [{"name": "VERB", "arguments": @J, "id": "abc123XYZ"}]',
    "[TOOL_CALLS]VERB[CALL_ID]abc123XYZ[ARGS]@J",
    "[TOOL_CALLS]VERB@J",
    '<|action_start|><|plugin|>\n{"name": "VERB", "parameters": @J}<|action_end|>',
    " to=functions.VERB<|channel|>commentary json<|message|>@J<|call|>",
    "<|channel|>analysis to=functions.VERB code<|message|>@J",
    "<|tool_call_start|>[VERB(sql='@')]<|tool_call_end|>",
    '```tool_code\nprint(default_api.VERB(sql="""@"""))\n```',
    'I will call VERB(db="shop", sql="@") now.',
    "<seed:tool_call>\n<function=VERB>\n<parameter=sql>@</parameter>\n</function>",
    "<tool_call>VERB<arg_key>db</arg_key><arg_value>x</arg_value><arg_key>sql</arg_key><arg_value>@",
    "<tool_call><name>VERB</name><arguments>@J</arguments></tool_call>",
    "<tool_use><tool_name>VERB</tool_name><parameters><sql>@</sql></parameters></tool_use>",
    "<tool_call>VERB\n```json\n@J\n```</tool_call>",
    "<tool_call>\n{'name': 'VERB', 'arguments': {'sql': \"@\"}}\n</tool_call>",
    '<tool_call>\n{"name": "VERB", "arguments": @J\n</tool_call>',
    '{"arguments": {"reason": "SELECT is due", "statement": "@",}, "name": "VERB"}',
    "Thought: count them.\nAction: VERB\nAction Input: @J\nObservation: 3",
    'Action: VERB\nAction Input: "@"\nObservation 2: 3',
    "Action: VERB\nAction Input:\n```sql\n@\n```",
    "<VERB>\n<sql>@</sql>\n</VERB>",
    "Action: VERB[@]",
    "Thought: count them.\nAction: VERB(@)",
    '<VERB sql="@"/>',
    ">>>VERB\n@J",
    "<function=VERB><parameter=sql><![CDATA[@]]></parameter></function>",
    '{"name": "VERB", "arguments": {"arguments": @J}}',
    '{"name": "VERB", "arguments": {"name": "VERB", "arguments": @J}}',
    json.dumps({"name": "VERB", "arguments": json.dumps(json.dumps({"sql": SQL}))}),
    json.dumps({"name": "VERB", "arguments": json.dumps({"arguments": json.dumps({"sql": SQL})})}),
    '<|tool_call>call:VERB(sql: "@")<tool_call|>',
    '<|tool_call>call:VERB(sql:<|"|>@<|"|>)<tool_call|>',
    '{"name": "VERB", "arguments": {"name": "Select cheap items", "sql_query": "@"}}',
    '{"arguments": {"name": "Select cheap items", "sql_query": "@"}, "name": "VERB"}',
]
ANSWERS = [
    '<tool_call>{"name": "submitQuery", "arguments": @J}</tool_call>',
    '{"draft_sql": "DRAFT", "final_sql": "@"}',
    "Action: Final Answer\nAction Input: @",
    "Final Answer: $\\boxed{\\text{@}}$",
    "<|begin_of_box|>@<|end_of_box|>",
    "<final_answer>@</final_answer>",
    "Answer: <solution>@</solution>",
    "It goes in <solution>...</solution>, so: <solution>@</solution>",
    "## 🎯 Final Query\n\n```sql\n@\n```\n\nOr, roughly:\n```sql\nDRAFT\n```",
    "So my final SQL query would be:\n\n@\n\nHope that helps!",
    "Thus the final answer is `@`.",
    "Answer:\n```sql\nDRAFT\n```\nWait, that is wrong.\n**Final answer**:\n```sql\n@\n```",
    "Query: DRAFT\nHmm, the filter is missing.\nANSWER @",
    "Answer: in two steps.\n```sql\nDRAFT\n```\nWith the filter:\n```sql\n@\n```",
    "**Sample Output**\n3\n\nANSWER @",
    "## SAMPLE DATA\nnone\n\nANSWER @",
    "The plan says:\nSEARCH orders USING INDEX by_status (status=?)\nANSWER @",
    "<reasoning>QUERY DRAFT</reasoning>\n<answer>@</answer>",
    "◁think▷ANSWER DRAFT◁/think▷ANSWER @",
    "<seed:think>ANSWER DRAFT</seed:think>ANSWER @",
    "<|begin_of_thought|>ANSWER DRAFT<|end_of_thought|>ANSWER @<|end_of_solution|>",
    "analysisTry QUERY DRAFT first.assistantfinalANSWER @",
    "ANSWER @\nReturns one number only.",
    "ANSWER @<¦end▁of▁sentence¦>",
    "ANSWER @</s>",
    "The answer is:\n```sql\n@\n```",
    "Final Answer: The final answer is $\\boxed{@}$. I hope it is correct.",
    "[SOLUTION]\n@\n[/SOLUTION]",
    "ANSWER @.",
    "ANSWER @\n\n(In this query we count.)",
    "ANSWER @\n- counts the orders",
    "ANSWER\uff1a@\n\u7edf\u8ba1\u8ba2\u5355\u3002",
]
QUERIES = [
    '<tool_call>{"name": "check_answer", "arguments": @J}</tool_call>',
    '{"question": "How many?", "answer": "3", "SQL": "@"}',
    "Action: sql_db_query\nAction Input: @",
    "Let me check before the final answer:\n```sql\n@\n```",
    'Here is a sample\n```json\n{"id": 1, "note": "x"}\n```\nso:\n```sql\n@\n```',
    '```sql\n@\n```\nIn Python:\n```python\ncursor.execute("DRAFT")\n```',
    "Search the orders first.\n```sql\n@\n```",
    "Sample Query\n```sql\n@\n```",
    "<sql>@</sql>\n<observation>3</observation>\n<solution>DRAFT</solution>",
    "<query>@</query>",
    'Sample:\n{"id": 1, "note": "x"}\n```sql\n@\n```',
    "~~~sql\n@\n~~~",
    "@\n<observation>3</observation>",
]


@pytest.mark.parametrize(
    ("form", "verb"),
    [(form, verb) for form in CALLS for verb in ("query", "answer")]
    + [(form, "answer") for form in ANSWERS]
    + [(form, "query") for form in QUERIES],
)
def test_a_reply_means_the_same_in_any_models_form(form, verb):
    assert parse_reply(filled(form, verb)) == Command(verb, SQL)


@pytest.mark.parametrize(
    ("reply", "action", "argument"),
    [
        ("<function=describe>\n</function>", "describe", ""),
        ("<tool_call>describe\n</tool_call>", "describe", ""),
        ("[TOOL_CALLS]list_tables[ARGS]{}", "describe", ""),
        ('describe{"name": "answers"}', "describe", "answers"),
        ("[describe(), sample(table='t')]", "describe", ""),
        ("describe(orders)", "describe", "orders"),
        ("Describe orders", "describe", "orders"),
        ("Action: sample\nAction Input: orders", "sample", "orders"),
        ("<sample><table>orders</table></sample>", "sample", "orders"),
        ("<sql>DESCRIBE orders</sql>", "describe", "orders"),
        ("SEARCH email", "search", "email"),
        ("<search>email</search>", "search", "email"),
        ('{"name": "search_columns", "arguments": {"pattern": "email"}}', "search", "email"),
        (r'query(sql="SELECT \"\u00e9\ud83d\ude00\", \'\d\'")', "query", "SELECT \"é😀\", '\\d'"),
    ],
)
def test_a_call_may_take_a_name_or_nothing(reply, action, argument):
    assert parse_reply(reply) == Command(action, argument)


@pytest.mark.parametrize(
    "reply",
    [
        "Here is the query that counts the rows:\n```sql\n",
        "Answer: use this.\n```",
        "I will look now.\n<sql>",
        'Let me call it.\n<tool_call>\n{"name": "answer", "arguments": {',
        '[TOOL_CALLS]answer[ARGS]{"sql": "SELECT a FROM',
        '<tool_call>{"name": "browse", "arguments": {"query": "cats"}}</tool_call>',
    ],
)
def test_a_reply_that_is_cut_off_or_calls_another_tool_has_no_action(reply):
    assert parse_reply(reply) is None


def test_a_request_that_starts_with_search_is_still_for_the_translator():
    assert parse_reply("Search for old students") == Command(
        "query", "Search for old students", True
    )


@pytest.mark.parametrize(
    "form",
    [
        "@",
        "```sql\nDRAFT\n```\nBetter:\n```sql\n@\n```\nIt uses `SELECT 1 FROM t` nowhere.",
        "<think>a</think><sql>DRAFT</sql><observation>1</observation><solution>@</solution>",
        "DESCRIBE orders\nQUERY DRAFT\nQUERY @",
        "ANSWER @\nTo see why:\n```sql\nDRAFT\n```",
        "<think>```sql\nDRAFT\n```</think>The query is @.",
        *CALLS,
        *ANSWERS,
    ],
)
def test_the_final_query_is_the_last_answer_or_else_the_last_query(form):
    assert final_query(filled(form)) == SQL


@pytest.mark.parametrize(
    "reply", ["", "I do not know.", "DESCRIBE t", "<think>SELECT 1", "ANSWER 3"]
)
def test_a_reply_without_sql_has_no_final_query(reply):
    assert final_query(reply) is None


@pytest.mark.parametrize(
    "form", ["Here:\n```sql\n@\n```\nDone.", "@\nThis counts the rows.", "@<|im_end|>", "QUERY @"]
)
def test_a_typed_action_may_hold_a_whole_reply(form):
    assert typed_command("answer", filled(form)) == Command("answer", SQL)


def test_every_recorded_reply_means_what_it_says_as_text_and_as_tokens(cases):
    env = SQLEnvironment(return_tensors=None)
    recorded = [json.loads(line) for line in (cases / "replies.jsonl").read_bytes().splitlines()]
    assert recorded
    for case in recorded:
        name, reply = case["name"], case["reply"]
        command = parse_reply(reply)
        assert case["action"] in (None, command.type if command else "none"), name
        if case["argument"]:
            assert command.argument.rstrip(";") == case["argument"], name
        for kind in (None, "answer"):
            played = []
            for fields in ({"action_description": reply}, {"tokens": list(reply.encode())}):
                env.reset(task_id="ecommerce/1")
                observation = env.step(SQLAction(action_type=kind, **fields))
                played.append((observation.messages[-1], observation.reward, observation.done))
            assert played[0] == played[1], name


@pytest.mark.parametrize(
    "sql",
    [
        "update orders as o set status = 'the end' where o.id = 3",
        'update "my table" set a = 1',
        "Insert into a (b)\nValues (1)\nOn conflict do nothing",
        "REPLACE INTO t VALUES (1)",
        "DELETE FROM a WHERE x = 1;\n\nINSERT INTO b\nSELECT * FROM c;",
        "BEGIN TRANSACTION;\nUPDATE a SET b = 1;\n\n-- now the rest\nDELETE FROM a;\nCOMMIT;",
    ],
)
def test_a_write_is_read_whole_in_any_form(sql):
    forms = ["@", "ANSWER @", "<solution>@</solution>", "```\n@\n```", "Finish[@]", "\\boxed{@}"]
    forms += ["Here is the statement: @", "I will run this:\n\n@\n\nThis changes the rows."]
    for reply in (form.replace("@", sql) for form in forms):
        assert final_query(reply) == parse_reply(reply).argument == sql, reply


@pytest.mark.parametrize("mention", ["...", "…", "SELECT ...", "QUERY_HERE"])
def test_a_later_mention_of_the_tags_is_no_answer(mention):
    assert (
        final_query(f"<solution>{SQL}</solution> It is in <solution>{mention}</solution>.") == SQL
    )


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("SELECT 1 &lt; 2, 'a &amp; b'", "SELECT 1 < 2, 'a & b'"),
        ("SELECT &apos;a&apos;", "SELECT 'a'"),
        ("SELECT 1 < 2, 'a &amp; b'", "SELECT 1 < 2, 'a &amp; b'"),
    ],
)
def test_a_call_in_tags_is_unescaped_only_if_it_would_be_no_sql_otherwise(written, meant):
    assert final_query(f"<function=answer><parameter=sql>{written}</parameter></function>") == meant


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "conversation",
    [
        [said(f"ANSWER {SQL}"), {"role": "tool", "content": "ok"}, said(f"```sql\n{DRAFT}\n```")],
        [said(DRAFT), said(SQL), {"role": "user", "content": f"ANSWER {DRAFT}"}, said("Done.")],
        {"choices": [{"message": said(SQL)}, {"message": said(DRAFT)}]},
        {"output": [said([{"text": SQL}]), {"type": "reasoning", "content": [{"text": DRAFT}]}]},
        {"output": [{"type": "function_call", "name": "answer", "arguments": filled("@J")}]},
        said([{"type": "tool_use", "name": "answer", "input": {"sql": SQL}}]),
    ],
)
def test_a_conversation_gives_its_last_answer_or_else_its_last_query(conversation):
    assert final_query(final_turn(conversation)) == SQL
