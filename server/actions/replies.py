"""Finds the commands in a model's reply, in one pass from left to right.

Prose is searched for something that opens a command. SQL is then read as SQL up to its end, so a
tag, fence or verb inside one of its strings opens nothing.
"""

import re
from dataclasses import dataclass, replace
from enum import IntEnum

from sql_env.server.actions.requests import is_request
from sql_env.server.actions.sql_text import (
    OPEN_ENDED,
    STARTS_WRITE,
    find_end,
    is_plain,
    is_sql,
    starts_sql,
)
from sql_env.server.actions.table import ACTIONS, NAME_VERBS, SQL_VERBS, Action, Command, Form
from sql_env.server.actions.tool_calls import TAGGED_ARGUMENT, ParsedCall, action_named, read_call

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
  | (?:(?<!\.)|(?={_VERB}\()) (?P<function>{_TOOL}) (?=\(\s*+(?:\w++\s*+(?:=|:\s*+["'<])|["')]))
)"""
_FINAL_LABEL = r"""(?ai:
    \b(?: final (?>(?:[ ](?:sql(?:ite)?|query|answer|solution|statement)){1,3})
          (?:[ ](?:is|w\w++[ ]be))?
        | (?:the|my)[ ]answer[ ]is )
    (?=[*_ ]*+(?::|\r?$) | [ ](?:`|select\b|with\b))
)"""
_LINE_START = r"(?:^|(?<=think>)|(?<=thinking>)|(?<=THINK\])|(?<=\|>)|(?<=assistantfinal))"

_OPENER = re.compile(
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


_QUERY, _ANSWER = ACTIONS["query"], ACTIONS["answer"]

_AFTER_VERB = re.compile(
    r"(?:\*\*|__|`(?=[:\s]))?[ ]?(?P<colon>[:\uff1a]|->?(?=[ ]))?(?:\*\*|__)?[ \t]*+"
)
# Words between a verb and its SQL, as in "ANSWER The query is SELECT ...".
_LEAD_IN = re.compile(r"(?i)(?:the|my|here)\b[a-z' ]{0,40}?(?:\bis\b:?|:)[ ]*+(?=select\b)")
_SPACE = re.compile(r"\s*+")
_REST_OF_LINE = re.compile(r"[^\n<]*+")
_NEXT_COMMAND = re.compile(rf"(?:[,;]|\band|\bthen)?[ ]++(?=(?:{NAME_VERBS}|{SQL_VERBS})[ ]\w)")
_NAME = re.compile(r"""[\w.$*-]*+|"[^"]*+"|'[^']*+'|`[^`]*+`|\[[^\]]*+\]""")
_NAME_ON_NEXT_LINE = re.compile(r"\r?\n(\w++)[ ;\r]*+$", re.MULTILINE)
_PLACEHOLDER = re.compile(r"(?i:select|sql)?\s*+(?:\.{3,}+|…)")
_SIMPLE_TAG = re.compile(r"</?\w++>")
_OBJECT = re.compile(r"""\{\s*+["'}]""")
_IN_PARENTHESES = re.compile(r"\((.*)\)\s*+")
_DOES_SOMETHING = re.compile(
    rf"(?i:\bfrom\b) | \A\w++\s++(?:[\d'(]|\w++\() | \A{STARTS_WRITE}", re.VERBOSE
)
_ABOUT_SELECT = re.compile(r"(?:(?<=\b[Tt]he )|(?<=\b[Aa] ))SELECT (?:statement|query|clause)\b")
_NOT_YET = re.compile(r"(?i:\b(?:before|until|not|towards?)\b)[^.:\n]*+\Z")
_MARKUP = re.compile(r"<[^<>]*+>?|\[[A-Z_]++\]")
_SQL_ENDS = {
    "": OPEN_ENDED,
    "`": "`",
    "**": rf"\*\*(?!\*)|{OPEN_ENDED}",
    '"': rf'"(?=[ \t\r.]*+(?:\n|\Z))|{OPEN_ENDED}',
}

# A fence in a tag in a fence is as deep as replies go, and each level reads its text once more.
_MAX_DEPTH = 3
# A reply with more than this outside its reasoning is stuck in a loop, and is read no further.
_MAX_OPENERS = 5000
_MAX_COMMANDS = 100
_MAX_LINE = 1000


class Rank(IntEnum):
    """How surely a command is the one that the reply means, the surest first."""

    EXPLICIT = 0
    """A verb in capitals, a tag or a tool call. The first counts: later ones were written blind."""
    FINAL = 1
    """SQL that is labelled as the answer. The last counts: earlier ones were corrected."""
    DRAFT = 2
    """A fenced block, or SQL that is labelled as a query. The last counts."""
    BARE = 3
    IN_PROSE = 4


@dataclass(frozen=True, slots=True)
class FoundCommand:
    """A command in a reply, and where it starts."""

    rank: Rank
    command: Command
    start: int


@dataclass(frozen=True, slots=True)
class _Label:
    """A verb or heading, such as "Final answer:", whose SQL is still to come."""

    action: Action
    rank: Rank
    is_verb: bool
    start: int
    lasts: bool = False
    """The label heads a whole section, and so governs every query in it."""


class Reply:
    """One reply, read: its commands, and its prose outside any reasoning."""

    def __init__(self, text: str, *, thinking: bool = False, depth: int = 0) -> None:
        self.found: list[FoundCommand] = []
        self.end = 0
        """Where the last command ends."""
        self.has_empty_block = False
        """A fence, tag or call was opened and holds nothing, as when a reply is cut off."""
        self._text = text
        self._depth = depth
        self._prose: list[str] = []
        self._prose_start = self._opened_at = 0
        self._label: _Label | None = None
        self._read(self._skip_reasoning(0, 0) if thinking else 0)

    @property
    def prose(self) -> str:
        return "".join([*self._prose, self._text[self._prose_start :]]).strip()

    def best(self) -> FoundCommand | None:
        """Choose the command that the reply means."""
        if not self.found:
            return None
        rank = min(found.rank for found in self.found)
        alike = [found for found in self.found if found.rank == rank]
        return alike[-1] if rank in (Rank.FINAL, Rank.DRAFT) else alike[0]

    def _read(self, position: int) -> None:
        openers = _OPENER.finditer(self._text, position)
        for _ in range(_MAX_OPENERS):
            opener = next(openers, None)
            if opener is None:
                return
            self._opened_at, count = opener.start(), len(self.found)
            if (position := self._open(opener)) > opener.end():
                openers = _OPENER.finditer(self._text, position)
            if len(self.found) > count:
                self.end = position
            if len(self.found) > _MAX_COMMANDS:
                break
        # The reply is too long to read on, but a later end of reasoning makes all of it a draft.
        if ends := [end.end() for end in END_OF_REASONING.finditer(self._text, position)]:
            self._read(self._forget(ends[-1]))

    def _open(self, opener: re.Match[str]) -> int:
        """Read what `opener` opens, and return where to go on."""
        if opener["think"]:
            return self._skip_reasoning(*opener.span())
        if opener["end_think"]:  # The prompt opened it, so all so far was reasoning.
            return self._forget(opener.end())
        if opener["wrapper"]:
            self.has_empty_block = True  # Unless a call follows, and then it does not matter.
            return opener.end()
        if opener["tag"] or opener["square_tag"]:
            return self._tag(opener)
        if opener["box"]:
            return self._box(opener.end())
        if opener["fence"]:
            return self._fence(opener)
        if opener["tool"] or opener["function"] or opener["object"] is not None:
            return self._tool_call(opener)
        if opener["bracketed"]:
            return self._bracketed(opener)
        if opener["react"] or opener["final"] or opener["verb"] or opener["inline_verb"]:
            return self._verb(opener)
        return self._bare_sql(opener)

    def _skip_reasoning(self, start: int, inside: int) -> int:
        end = END_OF_REASONING.search(self._text, inside)
        return self._not_prose(start, end.end() if end else len(self._text))

    def _not_prose(self, start: int, end: int) -> int:
        self._prose.append(self._text[self._prose_start : start])
        self._prose_start = end
        return end

    def _forget(self, end: int) -> int:
        self.found, self._prose, self._label, self._prose_start = [], [], None, end
        self.has_empty_block = False
        return end

    def _tag(self, opener: re.Match[str]) -> int:
        name, start = (opener["tag"] or opener["square_tag"]).lower(), opener.end()
        end, after = find_end(self._text, start, rf"(?i:</?{name}>|\[/{name}\]|</think>)")
        if self._text[end:after].lower() not in (f"</{name}>", f"[/{name}]", ""):
            return end  # Prose that only mentions the tag.
        action, body = action_named(name) or _QUERY, self._text[start:end].strip()
        if _PLACEHOLDER.fullmatch(body):
            return after  # So does this.
        if action.parameter != "sql":
            if end == after and body.count(" ") > 2:
                return start  # A sentence after a tag that is never closed is prose too.
            command = command_for(action, _SIMPLE_TAG.sub("", body), "tag")
            self._add(Rank.EXPLICIT, command)
        elif body:
            command = self._inner(body) or command_for(_QUERY, body)
            kind = action.name if command.type == "query" else command.type
            rank = Rank.IN_PROSE if command.plain else Rank.EXPLICIT
            self._add(rank, replace(command, type=kind, form="tag"), governed=True)
        self.has_empty_block |= not body
        return after

    def _box(self, start: int) -> int:
        end, after = find_end(self._text, start, r"\}|<\|end_of_box\|>")
        body = self._text[start:end].strip()
        command = self._inner(body) or Command("query", body)
        if is_sql(command.argument):
            self._add(Rank.FINAL, Command("answer", command.argument, form="bare"))
        return after

    def _fence(self, opener: re.Match[str]) -> int:
        end, after = find_end(self._text, opener.end(), "```++|(?=</think>)")
        body = self._text[opener.end() : end].strip()
        language = (opener["language"] or "").lower()
        if inner := self._inner(body, Rank.FINAL):
            self._add(Rank.EXPLICIT, inner, governed=True)
        elif is_sql(body) or (body and language.startswith("sql")):
            self._add(Rank.DRAFT, Command("query", body, form="fence"), governed=True)
        self.has_empty_block |= not body
        return after

    def _tool_call(self, opener: re.Match[str]) -> int:
        name = opener["tool"] or opener["function"] or ""
        call, end = read_call(self._text, opener.end(), name)
        self.has_empty_block |= bool(name) and call is None
        self._add_call(call)
        return self._not_prose(opener.start(), end)

    def _bracketed(self, opener: re.Match[str]) -> int:
        """Read a call whose SQL has no quotes, such as `Finish[SELECT 1]`."""
        sql, end = self._sql(opener.end(), "")
        action = action_named(opener["bracketed"]) or _QUERY
        if is_sql(sql) and action.parameter == "sql":
            closer = ")" if opener[0].endswith("(") else "]"
            self._add_call((action, sql.removesuffix(closer)))
        return end

    def _verb(self, opener: re.Match[str]) -> int:
        group = next(name for name in ("react", "final", "verb", "inline_verb") if opener[name])
        verb, verb_start = opener[group], opener.start(group)
        action = _ANSWER if group == "final" else action_named(verb)
        before = self._text[max(verb_start - 80, 0) : verb_start]
        if action is None or (group == "final" and _NOT_YET.search(before)):
            return opener.end()
        after = next(_AFTER_VERB.finditer(self._text, opener.end()))
        start = after.end()
        # The emphasis or code span that the verb opened, if it is still open.
        mark = next((m for m in ("**", "`") if before.endswith(m) and m not in after[0]), "")
        line = self._text[start : start + _MAX_LINE].partition("\n")[0]
        if start == opener.end() and (called := _IN_PARENTHESES.fullmatch(line)):
            self._add_call((action, called[1]))
            return start + len(line)
        # A heading such as "Sample:" may stand over data, but a tool's name is in lower case.
        is_tool = group == "react" or (group == "verb" and verb.islower())
        if is_tool and _OBJECT.match(self._text, self._skip_space(start)):
            call, end = read_call(self._text, self._skip_space(start), verb)
            self._add_call(call)
            return end
        is_explicit = verb.isupper() or group == "react"
        if action.parameter != "sql":
            return self._name(action, opener, start, mark, is_explicit)
        rank = Rank.EXPLICIT if is_explicit else Rank.FINAL if action.ends_episode else Rank.DRAFT
        label = _Label(action, rank, group.endswith("verb"), opener.start())
        deliberate = group != "inline_verb" and bool(is_explicit or after["colon"])
        return self._labelled_sql(label, self._skip_space(start), mark, deliberate)

    def _labelled_sql(self, label: _Label, start: int, mark: str, deliberate: bool) -> int:
        if self._text.startswith(("```", "<sql>"), start):
            self._label = label
            return start
        if lead_in := _LEAD_IN.match(self._text, start):
            start = lead_in.end()
        opening = self._text[start : start + 1]
        if not mark and (opening == "`" or (opening == '"' and self._starts_sql(start + 1))):
            mark, start = opening, start + 1
        line = self._line(start).strip()
        form: Form = "verb" if label.is_verb else "bare"
        if self._starts_sql(start) or (deliberate and not is_plain(line)):
            sql, end = self._sql(start, mark)
            if is_sql(sql):
                self._add(label.rank, Command(label.action.name, sql, form=form))
                return end
            if sql:
                self._add(Rank.IN_PROSE, Command(label.action.name, sql, form=form))
            # What follows the label is no statement, so a tag, box or call may open in it.
            may_open = sql.startswith(("<", "{", "\\", "$", "[")) or "\\boxed{" in sql
            return start if may_open else end
        if deliberate:
            self._add(Rank.IN_PROSE, command_for(label.action, line, "prose"))
            self._label = replace(label, lasts=label.rank == Rank.FINAL)
        return start

    def _name(
        self, action: Action, opener: re.Match[str], start: int, mark: str, is_explicit: bool
    ) -> int:
        if is_explicit and (name := _NAME_ON_NEXT_LINE.match(self._text, start)):
            start = name.start(1)
        line = _NEXT_COMMAND.split(self._line(start), 1)[0]
        text = (line.partition(mark)[0] if mark else line).strip().removesuffix(".")
        command = command_for(action, text, "verb")
        is_last = opener["verb"] and self._skip_space(start + len(line)) == len(self._text)
        is_short = text.count(" ") < 3 or not command.plain
        if action.capitals_only and not (is_explicit and (is_short or is_last)):
            return start
        is_heading = "#" in (opener["lead"] or "") or text.endswith(":")
        is_terse = (opener["verb"] or "").islower() and command.argument and not command.plain
        if not opener["inline_verb"] and not is_heading and (is_explicit or is_terse):
            self._add(Rank.EXPLICIT, command)
            return start + len(line)
        is_name = command.argument and not command.plain
        if is_name or action.capitals_only or is_request(f"{action.name} {text}" if text else ""):
            self._add(Rank.IN_PROSE, command)
        return start

    def _bare_sql(self, opener: re.Match[str]) -> int:
        start = opener.end()
        if _ABOUT_SELECT.match(self._text, start) or not starts_sql(
            self._text, start, glance=start > 0
        ):
            return start
        before = self._text[start - 1 : start]
        sql, end = self._sql(start, before if before in ("`", '"') else "")
        if opener["inline"] is None:
            self._add(Rank.BARE, Command("query", sql, form="bare"), governed=True)
        elif _DOES_SOMETHING.search(sql):
            command = Command("query", sql.removesuffix("."), form="prose")
            self._add(Rank.IN_PROSE, command, governed=True)
        return end

    def _sql(self, start: int, mark: str) -> tuple[str, int]:
        """Return the SQL at `start`, up to `mark` if one was opened, and where it ends."""
        end, after = find_end(self._text, start, _SQL_ENDS[mark])
        return self._text[start:end].strip(), after if mark == "`" else end

    def _inner(self, body: str, worst: Rank = Rank.IN_PROSE) -> Command | None:
        """Find the command in the body of a tag or fence, unless the body is simply SQL."""
        if starts_sql(body) or self._depth == _MAX_DEPTH:
            return None
        found = Reply(body, depth=self._depth + 1).best()
        return found.command if found and found.rank <= worst else None

    def _add(self, rank: Rank, command: Command, *, governed: bool = False) -> None:
        """Note a command. If it is `governed`, a label before it may decide its action."""
        label, start = self._label, self._opened_at
        if governed and label and command.type == "query":
            form = "verb" if label.is_verb and label.rank == Rank.EXPLICIT else command.form
            command = replace(command, type=label.action.name, form=form)
            rank, start = min(rank, label.rank), label.start
        self._label = label if label and label.lasts and rank <= label.rank else None
        self.found.append(FoundCommand(rank, command, start))

    def _add_call(self, call: ParsedCall | None) -> None:
        if call:
            action, text = call
            inner = self._inner(text) if "```" in text else None
            argument = inner.argument if inner else text.strip()
            self._add(Rank.EXPLICIT, command_for(action, argument, "call"), governed=True)

    def _starts_sql(self, start: int) -> bool:
        return starts_sql(self._text, start, glance=True)

    def _line(self, start: int) -> str:
        return next(_REST_OF_LINE.finditer(self._text, start, start + _MAX_LINE))[0]

    def _skip_space(self, start: int) -> int:
        return next(_SPACE.finditer(self._text, start)).end()


def command_for(action: Action, text: str, form: Form | None = None) -> Command:
    """Make the command whose argument is all of `text`."""
    if action.parameter == "sql":
        return Command(action.name, text, is_plain(text), form)
    name = text.strip().rstrip(";").rstrip()
    return Command(action.name, name, not _NAME.fullmatch(name), form)


def without_markup(text: str) -> str:
    return _MARKUP.sub("", text).strip()
