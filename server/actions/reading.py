"""From a model's reply to the action that it asks for, and from an action back to text.

SQL is never rewritten, except that a call in tags with an escape such as `&lt;` outside its quotes
is read as XML. A reply that is cut off at an empty fence or inside a call has no action.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from sql_env.server.actions.messages import Call, call_message, result_message, tagged_call
from sql_env.server.actions.replies import (
    END_OF_REASONING,
    FENCE,
    FoundCommand,
    Rank,
    Reply,
    command_for,
    without_markup,
)
from sql_env.server.actions.requests import request_in
from sql_env.server.actions.sql_text import (
    OPEN_ENDED,
    find_end,
    holds_no_sql,
    is_plain,
    is_sql,
    starts_sql,
)
from sql_env.server.actions.table import ACTIONS, SQL_VERBS, Command
from sql_env.vocabulary import ActionType, BuiltInStyle

_WORDS = re.compile(r"[^\W\d_]")
_OPENING_MARKUP = re.compile(r"(?:<(?!/)[^<>]{0,40}+>?|\[[A-Z_]{0,20}+\]?|```\w{0,9}+|\s){1,9}+\Z")
_EMPTY_COMMAND = re.compile(rf"(?:</?\w++>|\W|{SQL_VERBS}|sql)*+", re.I)
# A stop string may have cut off the closing tag. "Final answer:" may be a heading that was cut off.
_BARE_ANSWER = re.compile(
    r"""(?: (?:^|[.!:][ ]) [ *`"]*+ (?: ANSWER | <(?P<tag>solution|answer)> \s*+ (?:</(?P=tag)>)? )
          | \A [ *`"]*+ (?i:answer) ) [\s*`".:;!]*+\Z""",
    re.MULTILINE | re.VERBOSE,
)
_LAST_WORD = re.compile("(?i)answer|solution")  # It spares most replies the slower pattern.
_LAST_WORDS = 200
_USAGE = "submits your final"


def parse_reply(text: str, *, thinking: bool = False) -> Command | None:
    """Find the command in a model's reply, if it has one. SQL comes back as it was written.

    `thinking` says that the prompt opened a `<think>` block, which the reply must close.
    """
    reply = _read(text, thinking)
    found, bare_answer = reply.best(), _bare_answer(reply)
    if bare_answer and (found is None or found.command.plain):
        return bare_answer
    if found:
        command = found.command
        if command.type == "answer" and _USAGE in text and holds_no_sql(command.argument):
            return None  # It has only copied the prompt.
        if sum(other.rank == Rank.EXPLICIT for other in reply.found) > 1:
            return replace(command, is_alone=False, has_rivals=True)
        if bare_answer and command.type == "query" and found.rank != Rank.EXPLICIT:
            return replace(bare_answer, argument=command.argument)
        if command.type != "answer" and (bare_answer or _has_rivals(reply, found)):
            command = replace(command, has_rivals=True)
        # Words before an empty fence only announce the SQL that was cut off.
        is_words = found.rank == Rank.IN_PROSE and not is_sql(command.argument)
        if not (reply.has_empty_block and (command.plain or is_words)):
            return command
    prose = reply.prose
    if is_sql(prose):
        return Command("query", prose, form="bare")
    if reply.has_empty_block or not _WORDS.search(prose) or _EMPTY_COMMAND.fullmatch(prose):
        return None
    return request_in(prose) or Command("query", prose, plain=True, form="prose")


def _bare_answer(reply: Reply) -> Command | None:
    """Read an answer that has no SQL, if the reply ends with one."""
    ending = reply.prose[-_LAST_WORDS:]
    if _LAST_WORD.search(ending[-20:]) and (found := _BARE_ANSWER.search(ending)):
        return Command("answer", "", form="tag" if found["tag"] else "verb")
    return None


def _has_rivals(reply: Reply, chosen: FoundCommand) -> bool:
    """Tell whether the reply asks for more than the chosen command, other than in passing."""
    in_passing = "prose" if chosen.rank < Rank.IN_PROSE else None
    return any(
        other.type == "answer" or not (other.plain or other.form == in_passing)
        for other in (found.command for found in reply.found)
        if other != chosen.command
    )


def final_command(text: str, *, thinking: bool = False) -> Command | None:
    """Take a whole reply's last answer, or else its last query, as an answer."""
    reply = _read(text, thinking)
    if found := _final(reply):
        return Command("answer", found.command.argument, form=found.command.form)
    prose = reply.prose  # It may be joined from pieces, and then nobody wrote it.
    return Command("answer", prose, form="bare") if is_sql(prose) and prose in text else None


def _final(reply: Reply) -> FoundCommand | None:
    queries = [
        f
        for f in reply.found
        if f.command.action.parameter == "sql" and f.command.argument and not f.command.plain
    ]
    answers = list(filter(_is_answer, queries))
    blocks = [found for found in queries if found.rank <= Rank.DRAFT]
    bare = [found for found in queries if found.rank == Rank.BARE]
    in_prose = [found for found in queries if is_sql(found.command.argument)]
    finalists = answers or blocks or bare or in_prose
    # Tags around what is no SQL, such as `<sql>QUERY</sql>`, may only be mentioned.
    return max(reversed(finalists), key=lambda f: is_sql(f.command.argument), default=None)


def _is_answer(found: FoundCommand) -> bool:
    return found.command.action.ends_episode and found.rank <= Rank.FINAL


def final_turn(conversation: object) -> str | None:
    """Return the model's turn with its last answer, or else its last query, or else its last.

    This reads messages, and the response objects of chat APIs. It gives None for anything else.
    """

    def weight(turn: str) -> int:
        found = _final(Reply(turn))
        return 2 if found and _is_answer(found) else final_query(turn) is not None

    return max(reversed(_model_turns(conversation)), key=weight, default=None)


def _model_turns(value: object) -> list[str]:
    match value:
        case list():
            return [turn for each in value for turn in _model_turns(each)]
        case {"role": "assistant", **message}:
            content = message.get("content")
            parts = [content] if isinstance(content, str) else _model_turns(content)
            return ["\n".join([*parts, *_model_turns(message.get("tool_calls"))])]
        case {"role": _} | {"type": "reasoning" | "function_call_output"}:
            return [""]
        case {"name": str(name), **call}:
            arguments: Any = call.get("arguments") or call.get("input") or {}
            return [tagged_call(name, arguments)]
        case {"text": str(text)}:
            return [text]
        case {"choices": [first, *_]}:
            return _model_turns(first)
        case {"output": inner} | {"messages": inner} | {"message": inner} | {"function": inner}:
            return _model_turns(inner) or [""]
    return []


def final_query(text: str) -> str | None:
    """Find the query to grade in bare SQL or in a model's whole reply, if it holds one."""
    command = final_command(text)
    return command.argument if command else None


def typed_command(action_type: ActionType, text: str, *, thinking: bool = False) -> Command:
    """Make the command of an action whose type is given. `text` is its argument, or a reply."""
    action = ACTIONS[action_type]
    if action.parameter != "sql":
        command = command_for(action, _unfenced(text))
        found = parse_reply(text, thinking=thinking) if command.plain else None
        is_name = found and found.action.parameter == action.parameter
        return command_for(action, found.argument) if found and is_name else command
    if starts_sql(text):
        # It is run whole, mistakes and all, unless plain words or markup follow.
        rest = text[find_end(text, 0, OPEN_ENDED)[0] :].strip()
        if not rest or not (is_plain(rest) or "```" in rest or without_markup(rest) != rest):
            return Command(action_type, text)
    if final := final_command(text, thinking=thinking):
        return command_for(action, final.argument)
    if (bare := parse_reply(text, thinking=thinking)) and bare == Command(action_type, ""):
        return bare
    is_draft = thinking and final_command(text) is not None
    return command_for(action, "" if is_draft else _unfenced(text))


def typed_text(action_type: str, text: str) -> str:
    """Give the text to send with a tool's call, so that an answer with no SQL says so in words.

    With no query to submit, that costs only a step, whereas an empty text is graded.
    """
    return "ANSWER" if action_type == "answer" and text == "" else text


def as_reply(command: Command, style: BuiltInStyle) -> str:
    """Write a command as an agent would in this style."""
    action, text = command.action, command.argument
    if style == "tags":
        return f"<{action.tag}>{text}</{action.tag}>"
    if style == "tools":
        return tagged_call(action.name, {action.parameter: text})
    if style == "single_turn" and action.parameter == "sql":
        return f"```sql\n{text}\n```"
    return f"{action.name.upper()} {text}" if text else action.name.upper()


def as_call(command: Command) -> Call:
    """Write a command as a tool call."""
    return Call(command.type, command.action.parameter, command.argument)


def with_tool_calls(
    messages: Sequence[Mapping[str, Any]], *, json_text: bool
) -> list[dict[str, Any]]:
    """Put each call in `tool_calls`, as an endpoint or a chat template takes it.

    A reply is a call if a tool's result follows it. `json_text` is that of `call_message`.
    """
    shaped: list[dict[str, Any]] = [dict(message) for message in messages]
    for position, (reply, result) in enumerate(pairwise(messages)):
        if result["role"] == "tool" and (command := parse_reply(reply["content"])):
            said, call = _words_before_command(reply["content"]), as_call(command)
            shaped[position] = call_message(said, call, position, json_text=json_text)
            shaped[position + 1] = result_message(result["content"], call, position)
    return shaped


def _read(text: str, thinking: bool) -> Reply:
    """Read a reply. One that is only a command holds no reasoning, so it need not close any."""
    if thinking and not END_OF_REASONING.search(text):
        reply = Reply(text)
        if len(reply.found) == 1 and not reply.found[0].command.plain:
            around = text[: reply.found[0].start] + text[reply.end :]
            if not _WORDS.search(without_markup(around)):
                return reply
    return Reply(text, thinking=thinking)


def _unfenced(text: str) -> str:
    if fence := FENCE.match(text, len(text) - len(text.lstrip())):
        return text[fence.end() : find_end(text, fence.end(), "```")[0]].strip()
    return text


def _words_before_command(text: str) -> str:
    """Return what a reply says before its command, less the markup that opens the command."""
    found = Reply(text).best()
    return _OPENING_MARKUP.sub("", text[: found.start]).strip() if found else ""
