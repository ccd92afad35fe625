import asyncio

import pytest

from sql_env.agents.targets import target_for
from sql_env.server.routes.mcp.stdio import ConnectedEpisode
from sql_env.server.routes.mcp.tools import StandaloneTools


@pytest.mark.parametrize(("style", "may_explore"), [("tags", True), ("single_turn", False)])
def test_a_client_is_told_to_explore_only_if_it_has_the_steps(style, may_explore):
    async def instructions():
        async with target_for().connect() as connection:
            episode = ConnectedEpisode(connection)
            tools = StandaloneTools(episode, {"task_id": "ecommerce/1", "style": style})
            await tools.start()
            return tools.instructions

    assert ("`sample`" in asyncio.run(instructions())) == may_explore


def test_a_question_that_a_style_asks_in_the_system_prompt_is_shown(tmp_path):
    style = tmp_path / "ahead.toml"
    style.write_text('system = "Asked: {question}"\nquestion = "{schema}"')

    async def question():
        async with target_for(styles=style).connect() as connection:
            options = {"task_id": "ecommerce/1", "style": "ahead"}
            tools = StandaloneTools(ConnectedEpisode(connection), options)
            await tools.start()
            return (await tools.call("question", {}))["content"][0]["text"]

    text = asyncio.run(question())
    assert text.startswith("Asked: How many orders")
    assert "order_date" in text


def test_a_call_after_the_end_is_told_of_next_question_and_no_other_words_are_changed():
    async def results():
        async with target_for().connect() as connection:
            tools = StandaloneTools(ConnectedEpisode(connection), {"task_id": "ecommerce/1"})
            await tools.start()
            await tools.call("answer", {"sql": "SELECT 1"})
            late = await tools.call("sample", {"table": "orders"})
            return late, await tools.call("next_question", {"split": "call reset"})

    late, unknown = (result["content"][0]["text"] for result in asyncio.run(results()))
    assert late == "The episode is over (answered): call next_question"
    assert "'call reset'" in unknown
