from openai.types.chat import ChatCompletionMessage

from long_context_retrieval.conversation import MAX_CELLS_PER_TURN, converse


async def outputs_of(repl, calls):
    tool_calls = [
        {"id": str(index), "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]

    async def complete(messages):
        if not messages:
            return ChatCompletionMessage(role="assistant", tool_calls=tool_calls)
        said = "|".join(message["content"] for message in messages[1:])
        return ChatCompletionMessage(role="assistant", content=said)

    return (await converse(complete, repl, [], turns=3)).split("|")


async def test_a_garbled_tool_call_is_explained_and_the_rest_still_run(repl):
    garbled = [("python", text) for text in ("{", "[]", "{}", '{"code": 1}')]
    calls = [("sql_query", "{}"), *garbled, ("python", '{"code": "len(\'\\ud800\')"}')]
    unknown, *complaints, value = await outputs_of(repl, calls)
    assert "The only tool is `python`" in unknown
    assert ["must be a JSON object" in complaint for complaint in complaints] == [True] * 4
    assert value == "1"


async def test_a_turn_runs_only_so_many_cells(repl):
    outputs = await outputs_of(repl, [("python", '{"code": "7"}')] * (MAX_CELLS_PER_TURN + 1))
    assert outputs == ["7"] * MAX_CELLS_PER_TURN + ["Not run: a turn may have 16 cells."]
