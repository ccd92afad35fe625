"""The patterns that find where reasoning or a command begins in a reply."""

import re

from sql_env.server.actions.sql_text import STARTS_WRITE
from sql_env.server.actions.table import ACTIONS, NAME_VERBS, SQL_VERBS
from sql_env.server.actions.tool_calls import TAGGED_ARGUMENT

# Model families spell the same two marks in many ways. Those with channels are Gemma and gpt-oss.
_THOUGHT = r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|reasoning|analysis|scratchpad)"
_THINK = rf"""(?i:
    [<◁]{_THOUGHT}[>▷] | \[THINK\] | <\|(?:begin_of|start)_{_THOUGHT}\|>
  | <\|channel>thought | <\|channel\|>analysis(?![ ]to=)
)"""
_END_THINK = rf"""(?i:
    [<◁]/{_THOUGHT}[>▷] | \[/THINK\] | <\|(?:end_of|end)_{_THOUGHT}\|>
  | <channel\|> | <\|channel\|>final<\|message\|> | assistantfinal
)"""
END_OF_REASONING = re.compile(rf"{_END_THINK} | <\|end\|>(?=<\|start\|>)", re.VERBOSE)

_VERB = f"(?ai:{NAME_VERBS}|{SQL_VERBS})"
_LANGUAGE = rf"(?!(?i:select|with|{_VERB})\b)[\w+-]++(?=[ \t\r]*+\n)|(?i:sql(?:ite)?)\b"
FENCE = re.compile(rf"(?P<fence>```++)(?P<language>{_LANGUAGE})?")

_TAG = rf"(?ai:{NAME_VERBS}|(?:[a-z]{{1,10}}_)?(?:sql|solution|{SQL_VERBS}))"

_TOOL_WORDS = "|".join(word for action in ACTIONS.values() for word in action.tool_words)
_TOOL = rf"(?=[\w-]{{0,30}}?(?ai:{_TOOL_WORDS}))[\w-]{{1,60}}+"
# What templates put between a tool's name and its arguments.
_GLUE = r"""
    \s++ | <[|\uff5c][^<>\s]{1,40}+> | </?\w{0,10}?(?:name|arguments|parameters)> | ["']?> | :\d++
  | \[ARGS\] | \[CALL_ID\]\w*+ | ``` | (?:json|commentary|analysis|code)\b | Action[ _]Input:
"""
_ARGUMENTS = (
    re.sub(r"\?P<\w+>", "?:", TAGGED_ARGUMENT)
    + r"| \{ | (?<=[ ])(?:sql|query|table)=[\"'] | </[^<>]{0,20}?(?:function|invoke|tool_call)"
)
# A name that ends a sentence ("here is a sample") calls nothing, nor does `cursor.execute(...)`.
_CALL = rf"""(?<![\w-]) (?=[a-z]) (?:
    (?<!\w[ ]) (?P<tool>{_TOOL}) (?:{_GLUE}){{0,10}}+ (?={_ARGUMENTS})
  | (?:(?<!\.)|(?={_VERB}\()) (?P<function>{_TOOL}) (?=\(\s*+(?:\w++\s*+=|["')]))
)"""
_FINAL_LABEL = r"""(?ai:
    \b(?: final (?>(?:[ ](?:sql(?:ite)?|query|answer|solution|statement)){1,3})
          (?:[ ](?:is|w\w++[ ]be))?
        | (?:the|my)[ ]answer[ ]is )
    (?=[*_ ]*+(?::|\r?$) | [ ](?:`|select\b|with\b))
)"""
_LINE_START = r"(?:^|(?<=think>)|(?<=thinking>)|(?<=THINK\])|(?<=\|>)|(?<=assistantfinal))"

OPENER = re.compile(
    rf"""(?P<think>{_THINK}) | (?P<end_think>{_END_THINK})
      | (?P<wrapper><tool_call>)
      | <(?P<tag>{_TAG})> | \[(?P<square_tag>SQL|SOLUTION|{SQL_VERBS})\]
      | (?P<box>\\boxed\{{(?:\s*+\\text\w*+\{{)? | <\|begin_of_box\|>)
      | {FENCE.pattern}
      | (?P<object>) (?=\{{\s*+["']\w++["']\s*+:)
      | Action:[ ]*+ (?i:final[ ])? (?P<react>{_TOOL}) \s++ Action[ _]Input
      | {_CALL}
      | (?<![\w.-]) (?P<bracketed>{_TOOL}) [(\[] (?=(?i:select|with)\s|{STARTS_WRITE})
      | (?P<final>{_FINAL_LABEL})
      | {_LINE_START} (?:
            (?P<lead>[ \t>\#*_`-]{{0,12}}+ (?:\d\.[ ][*`]*+)?) (?P<verb>{_VERB}) (?!_*+[^\W_])
          | [ \t]*+ (?P<line>) (?=--[^-]|/\*|\(|[A-Za-z])
        )
      | \b(?P<inline_verb>{NAME_VERBS}|{SQL_VERBS})\b
      | (?:(?<=:[ ])|(?<=[`>"])|\b(?=SELECT|WITH)) (?P<inline>)
        (?=(?i:select|with)\b|{STARTS_WRITE})
    """,
    re.VERBOSE | re.MULTILINE,
)
