"""What models are told. Nothing here depends on a task, so nothing here can leak an answer."""

from collections.abc import Iterable

from openai.types.chat import ChatCompletionToolParam

from long_context_retrieval.config import Limits
from long_context_retrieval.rubric.citations import MAX_EXCERPT_CHARACTERS
from long_context_retrieval.tools.toolbox import Tool

REPL_TOOL_NAME = "python"
REPL_TOOL: ChatCompletionToolParam = {
    "type": "function",
    "function": {
        "name": REPL_TOOL_NAME,
        "description": "Run a cell in your REPL. Returns what it prints and its last value.",
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "Python source."}},
            "required": ["code"],
        },
    },
}

_WORKSPACE = """\
You have a workspace of PDFs that is too long to read. Explore it by calling the `python` tool.

The REPL keeps its variables between cells. It runs a subset of Python: re, json, math, \
collections, itertools and statistics can be imported, while `yield`, open(), the network and \
other packages are not available. A cell may run for {seconds:g} s, and its output is cut to \
{characters} characters. You have {turns} turns, the last of which must be your reply.

These functions are already defined. Call them directly, without await:
{manuals}

The registry's tables, with pages counted from 1 by their position in the file:
- documents(document_id, path, title, page_count)
- pages(document_id, page, text)
- pages_fts(text, document_id, page), an FTS5 index: WHERE pages_fts MATCH ? ORDER BY rank
- artifacts(artifact_id, kind, name, path, content)
- provenance(artifact_id, source_id, page, method)
- namespaces(kind, name, writable)

{closing}"""

ANSWER = f"""\
When you know the answer, reply with one JSON object and no tool call:
{{"answer": "...", "citations": [{{"document_id": "...", "path": "...", "page": 1, \
"excerpt": "..."}}]}}

`answer` is one short value, such as a number or a name, with no explanation or alternatives. \
Cite each fact that the answer rests on, once. `excerpt` is the whole sentence that states the \
fact, copied from that page without gaps, in at most {MAX_EXCERPT_CHARACTERS} characters. The \
answer earns nothing without citations, or with one whose excerpt is not on its page. Citations \
that do not support it lower the score."""

REPORT = """\
You are helping another model with one part of its task. When you are done, reply to it briefly \
and with no tool call. Give the document_id, page and exact sentence for whatever you found."""

LAST_TURN = "\n[Your next turn is the last: reply without calling a tool.]"


def system_prompt(tools: Iterable[Tool], limits: Limits, turns: int, closing: str) -> str:
    return _WORKSPACE.format(
        seconds=limits.code_execution_timeout,
        characters=limits.max_output_length,
        turns=turns,
        manuals="\n".join(f"- {tool.manual}" for tool in tools),
        closing=closing,
    )
