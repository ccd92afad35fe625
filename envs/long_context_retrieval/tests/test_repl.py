import asyncio

import pytest

from long_context_retrieval.config import Limits
from long_context_retrieval.repl import Repl
from long_context_retrieval.tools.toolbox import Tool


async def test_variables_and_functions_outlive_a_cell_even_one_that_fails(repl):
    assert await repl.run("def double(x): return 2 * x") == "[no output]"
    assert "ZeroDivisionError" in await repl.run("n = 21\n1 / 0")
    assert "SyntaxError" in await repl.run("def (")
    assert await repl.run("print('n is', n)\ndouble(n)") == "n is 21\n42"


async def test_the_modules_that_the_prompt_promises_import(repl):
    assert await repl.run("import re, json, math, collections, itertools, statistics\n1") == "1"


async def test_a_tool_is_a_plain_function(repl):
    code = "ask = sql_query\n[rows[0]['n'] for rows in map(ask, ['SELECT 1 n', 'SELECT 2 n'])]"
    assert await repl.run(code) == "[1, 2]"


async def test_a_cell_may_call_tools_thousands_of_times(repl):
    assert await repl.run("sum(write_file('a', 'x') for _ in range(1500))") == "1500"


async def test_the_sandbox_has_no_files_network_or_environment(repl, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("the-content")
    for code, error in {
        f"open({str(secret)!r}).read()": "PermissionError",
        f"open({str(secret)!r}, 'w').write('')": "PermissionError",
        f"import pathlib\npathlib.Path({str(secret)!r}).read_text()": "PermissionError",
        "import os\nos.environ": "not supported",
        "import time\ntime.sleep(9)": "not supported",
        "import socket": "ModuleNotFoundError",
        "import subprocess": "ModuleNotFoundError",
    }.items():
        assert error in await repl.run(code)
    assert secret.read_text() == "the-content"


async def test_running_out_of_memory_loses_only_that_cell(repl):
    await repl.run("kept = 1")
    assert "MemoryError" in await repl.run("kept = 2\nbig = 'x' * 10**8")
    assert await repl.run("kept") == "1"


@pytest.mark.parametrize("code", ["while True: pass", "while True: nap(0.01)"])
async def test_running_out_of_time_loses_only_that_cell(code):
    limits = Limits(code_execution_timeout=1)
    async with Repl([Tool("nap", "", asyncio.sleep)], limits) as repl:
        await repl.run("kept = 1")
        output = await repl.run(f"kept = 2\nprint('started')\nnap(0)\n{code}")
        assert output.startswith("started\n")
        assert "TimeoutError" in output
        assert await repl.run("kept") == "1"


async def test_waiting_for_an_untimed_tool_does_not_spend_the_limit():
    nap = Tool("nap", "", asyncio.sleep, timed=False)
    async with Repl([nap], Limits(code_execution_timeout=1)) as repl:
        assert await repl.run("nap(1.2, 'rested')") == "'rested'"


async def test_long_output_is_cut_and_keeps_its_traceback(repl):
    output = await repl.run("print('a' * 10**6)\nraise ValueError('last')")
    assert len(output) == 1000
    assert "cut: the output was 1,000," in output
    assert output.endswith("ValueError: last")


async def test_a_value_that_would_take_forever_to_walk_is_refused(repl):
    await repl.run("class Box:\n  pass\nx = [1]\nfor _ in range(28): x = [x, x]\nbox = Box()")
    assert "too large to show" in await repl.run("x")
    assert "too large to show" in await repl.run("box.x = x\nbox")
    assert "too large to show" in await repl.run("10**5000")
    assert "a value may have" in await repl.run("graph_query('add_nodes', nodes=x)")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sql_query()", "TypeError: sql_query: sql: Missing required argument"),
        ("text_search('a', k=0)", "TypeError: text_search: k: Input should be greater"),
        ("sql_query('SELECT nothing')", "ValueError: sql_query: "),
        ("class A:\n  pass\ngraph_query('stats', x=A())", "made of numbers, strings"),
        ("missing_tool()", "NameError"),
        ("#" * 100_001, "a cell may have 100,000 characters"),
    ],
    ids=range(6),
)
async def test_a_bad_call_is_explained_to_the_model(repl, code, message):
    assert message in await repl.run(code)


async def test_a_fault_in_a_tool_is_not_shown_as_the_models_mistake():
    async def broken():
        raise OSError("the disk is gone")

    async with Repl([Tool("broken", "", broken)], Limits()) as repl:
        with pytest.raises(OSError, match="the disk is gone"):
            await repl.run("try:\n  broken()\nexcept Exception:\n  pass")
